"""Find a batch's exact statistics without repeating whole passes"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastai_accum.batchnorm.normalising import Call, Normalise, Position, moments_of
from fastai_accum.batchnorm.program import Program, Read, Values, filled, output_of
from fastai_accum.batchnorm.schedule import Schedule, Step
from fastai_accum.batchnorm.statistics import Site, pool
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.nests import leaves_in
from fastai_accum.utils.snapshot import leaving_no_trace
from fastai_accum.utils.torch_private import DisableTorchFunction


def _gradients(outputs: Values, seeds: Values, leaves: list[Tensor]) -> list[Tensor | None]:
    numbers = [number for number in seeds if outputs[number].requires_grad]
    if not numbers or not leaves:
        return [None] * len(leaves)
    given = [outputs[number] for number in numbers], leaves, [seeds[number] for number in numbers]
    return list(torch.autograd.grad(*given, allow_unused=True))


class Solver:
    "Follows a `schedule` for the pieces of one batch, whose `programs` are given by the pieces' numbers."

    def __init__(self, model: nn.Module, programs: dict[int, Program], schedule: Schedule, position: Position) -> None:
        self.model, self.programs, self.schedule, self.position = model, programs, schedule, position
        self._held: dict[int, Values] = {}
        self._gradients: dict[int, Values] = {index: {} for index in programs}

    def release(self) -> None:
        "Let go of the activations that are held. The next step then starts from the model's inputs."
        self._held = {}

    @contextmanager
    def _running(self) -> Iterator[None]:
        "Run without autocast and leave no trace, since the recording holds its own casts and random draws."
        device = device_of(self.model)
        with leaving_no_trace(self.model), torch.autocast(device.type, enabled=False), DisableTorchFunction():
            yield

    def _normalise(self, site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        assert site.held is not None
        y: Tensor = Normalise.apply(x, weight, bias, None, Call(site, self.position, None, 0, site.held, eps))
        return y

    def _advance(self, index: int, step: Step) -> Values:
        "Return the activations at the step's target, and hold those that the step names on the way."
        program, first, held = self.programs[index], step.start * (index in self._held), self._held.get(index, {})
        values = {number: held[number] for number in program.live[first]}
        self._held[index] = held = {n: held[n] for cut in step.held if cut <= first for n in program.live[cut]}
        with torch.no_grad():
            for start, stop in pairwise([first, *(cut for cut in step.held if cut > first), step.target]):
                values = program.run(values, start, stop, self._normalise)
                held |= values if stop in step.held else {}
        return values

    def find_moments(self, share: Callable[[Site], None]) -> None:
        "Find each layer's mean and variance in turn. `share` adds the samples of the other processes."
        with self._running():
            for step in self.schedule.forward:
                for index, program in self.programs.items():
                    site, (x, *_) = program.at_layer(step.target)[:2]
                    x, dtype = filled(x, self._advance(index, step)), site.rows[index].mean.dtype
                    site.rows[index] = moments_of(x, dtype)
                    del x
                share(site)
                site.held = site.estimate = pool(site.rows.values())

    def output(self, index: int) -> Any:
        "Return what the model would for piece number `index`."
        with self._running():
            return output_of(self.programs[index], self._advance(index, self.schedule.output))

    def find_sums(self, seeds: list[list[Tensor | None]], share: Callable[[Site], None]) -> None:
        "Find each layer's backward sums in turn, from the gradients of each piece's outputs."
        for index, program in self.programs.items():
            reads = [each for each in leaves_in(program.output) if isinstance(each, Read)]
            for read, seed in zip(reads, seeds[index], strict=True):
                if seed is not None:
                    self._gradients[index][read.number] = seed + self._gradients[index].get(read.number, 0)
        with self._running():
            for step in self.schedule.backward:
                for index, program in self.programs.items():
                    site = program.at_layer(step.target).function
                    site.sum_rows[index] = self._sums(index, step)
                site.sums = torch.stack(list(site.sum_rows.values())).sum(0)
                share(site)

    def _sums(self, index: int, step: Step) -> Tensor:
        "Return one piece's backward sums for the step's layer. They are the gradients of its weight and its bias."
        program, values = self.programs[index], self._advance(index, step)
        target = program.at_layer(step.target).function
        affine: list[Tensor] = []

        def normalise(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
            if site is target:
                bias = torch.zeros_like(weight) if bias is None else bias
                affine.extend([weight.requires_grad_(), bias.requires_grad_()])
            return self._normalise(site, x, weight, bias, eps)

        run: Callable[..., Values] = partial(program.run, normalise=normalise)
        with torch.enable_grad():
            near = run(values, step.target, step.next_gradient)
            del values
            leaves = {n: value.detach().requires_grad_() for n, value in near.items() if value.is_floating_point()}
            far = run(near | leaves, step.next_gradient, step.gradient)
            found = zip(leaves, _gradients(far, self._gradients.pop(index), list(leaves.values())), strict=True)
            self._gradients[index] = seeds = {number: each for number, each in found if each is not None}
            del far
            sums = zip(_gradients(near, seeds, affine), affine, strict=True)
        return torch.stack([torch.zeros_like(like) if each is None else each for each, like in sums])
