"""One call of a module, run a piece at a time and seen by autograd as one operation"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple, Protocol, cast

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.batch.rows import Batch
from fastai_accum.loss.terms import total
from fastai_accum.model.outputs import CannotSplit
from fastai_accum.model.passes import Passes, dropping_graph
from fastai_accum.model.recompute import NotRepeatable, are_alike, checksum
from fastai_accum.model.sums import GradientSums, Spare, Watcher, has_hooks, hooks_held_back
from fastai_accum.utils.attributes import requiring_grad, swapped
from fastai_accum.utils.deferred import own_copy
from fastai_accum.utils.devices import active_autocasts, autocasts
from fastai_accum.utils.graphs import nodes_behind
from fastai_accum.utils.nests import map_tensors, tensors_in, with_tensors
from fastai_accum.utils.tolerances import wide_dtype
from fastai_accum.utils.torch_private import DisableTorchFunction, all_parameters, as_edges, graph_number, lengths_of


class Guess(Protocol):
    "Guesses the gradient that will reach a split call, so that each piece can go backward at once."

    is_strict: bool  # whether a guess counts only if the update comes out the same, bit for bit

    def gradients(self, piece: Batch, output: Any) -> list[Tensor | None] | None:
        "Return a gradient for each tensor of this piece's `output`, or None to stop guessing."

    def told(self, was_right: bool) -> None:
        "Take note of how the guess has turned out."


class SplitNode(torch.autograd.Function):
    "Puts the pieces' `outputs` into the graph, as made from the pieces' inputs and the weights."

    @staticmethod
    def forward(ctx: Any, call: "SplitCall", outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources[: len(sources) - len(call.weights)])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.backward(ctx.saved_tensors, gradients)


def matching_factor(guessed: Sequence[Tensor | None], true: Sequence[Tensor | None], is_strict: bool) -> float | None:
    "Return the one factor that turns the `guessed` gradients into the `true` ones, or None if there is none."
    pairs: list[tuple[Any, Any]] = [
        (a, b) for a, b in zip(guessed, true, strict=True) if a is not None or b is not None
    ]
    if not pairs or any(a is None or b is None or a.shape != b.shape for a, b in pairs):
        return None
    with DisableTorchFunction(), torch.no_grad():
        sent, arrived = ([each.to(wide_dtype(each)) for each in side] for side in zip(*pairs, strict=True))
        lengths = [torch.stack(lengths_of(side, 2)) for side in (sent, arrived)]
        sign = total([torch.linalg.vecdot(a.flatten(), b.flatten()) for a, b in zip(sent, arrived, strict=True)]).sign()
        factor = sign * lengths[1].sum() / lengths[0].sum()
        gaps = torch.stack(
            lengths_of([torch.addcmul(b, a, factor, value=-1) for a, b in zip(sent, arrived, strict=True)], 2)
        )
        # Each output has its own scale, and in float16 its smallest values are lost.
        allowed = (
            0
            if is_strict
            else max(8 * torch.finfo(each.dtype).eps / (1 + 3 * (each.itemsize < 4)) for _, each in pairs)
        )
        is_right, number = torch.stack([(gaps <= allowed * lengths[1]).all().to(factor), factor]).tolist()
    return number if is_right and math.isfinite(number) and not (is_strict and math.frexp(number)[0] != 0.5) else None


_NO_VALUES = torch.empty(0)


class Shared(NamedTuple):
    "What a split call gets from the fit that it is part of."

    spare: Spare
    compares: bool  # whether a second run is to be compared with the first
    watcher: Watcher
    paused: Callable[..., Any] = lambda call, *args: call(
        *args
    )  # it makes a call in which nothing is split, not even by a checkpoint


def _with_inputs(piece: Batch, tensors: Iterable[Tensor]) -> Batch:
    return replace(piece, xb=with_tensors(piece.xb, tensors))


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


class SplitCall:
    "One call of a module in pieces. `forward` runs them, and autograd calls `backward`."

    def __init__(self, passes: Passes, shared: Shared, guess: Guess | None = None) -> None:
        self._passes, self._shared, self._autocasts = passes, shared, active_autocasts()
        self._guess = guess if torch.is_grad_enabled() and not passes.statistics.is_exact else None
        parameters = all_parameters(passes.module) * torch.is_grad_enabled()
        self.weights = [each for each in parameters if each.requires_grad]
        self._frozen = [each for each in parameters if not each.requires_grad]
        self._unused = set(compress(self.weights, has_hooks(self.weights)))  # a hook must not be called for those
        self._needs: list[list[bool]] = []  # for each piece, which tensors of its output have a gradient
        self._checksums: list[Tensor] = []
        self._sums: GradientSums | None = None  # for the guess
        self._guessed: list[Tensor | None] = []
        self._for_inputs: list[Tensor | None] = []

    def forward(self) -> list[Any]:
        "Return each piece's `prepared` output, with this call as its place in the graph."
        passes = self._passes
        inputs = tensors_in([piece.xb for piece in passes.pieces])
        passes.pieces = [_with_inputs(piece, map(_as_leaf, tensors_in(piece.xb))) for piece in passes.pieces]
        with swapped(passes, on_graph=self._note_graph), ExitStack() as stack:
            passes.settle()
            outputs = [self._first_run(index, piece, stack) for index, piece in enumerate(passes.pieces)]
        passes.end_forward()
        self._for_inputs = [
            each.grad if each.requires_grad else None for each in tensors_in([x.xb for x in passes.pieces])
        ]
        passes.pieces = [_with_inputs(piece, repeat(_NO_VALUES)) for piece in passes.pieces]  # autograd holds them now
        self.weights = [each for each in self.weights if each not in self._unused]
        tensors, needs = tensors_in(outputs), list(chain(*self._needs))
        if not any(needs):
            return outputs
        attached = iter(SplitNode.apply(self, list(compress(tensors, needs)), *inputs, *self.weights))
        return cast(
            list[Any],
            with_tensors(outputs, [next(attached) if need else x for x, need in zip(tensors, needs, strict=True)]),
        )

    @property
    def will_run_again(self) -> bool:
        "Whether the outputs have a gradient for which no piece has gone backward yet."
        return self._sums is None and any(chain(*self._needs))

    def _first_run(self, index: int, piece: Batch, stack: ExitStack) -> Any:
        "Run one piece and return a copy of its output. With a guess, the piece goes backward at once."
        with nullcontext() if self._guess or not torch.is_grad_enabled() else dropping_graph():
            output = self._passes.first_run(index, piece)
        self._needs.append(needs := [each.requires_grad and not each.is_meta for each in tensors_in(output)])
        copied = map_tensors(own_copy, output)
        if self._shared.compares and any(needs):
            self._checksums.append(checksum(copied))
        if self._guess and any(needs):
            if (gradients := self._guess.gradients(piece, output)) is None:
                stack.close()
                self._guess, self._sums, self._guessed = None, None, []
                return copied
            if self._sums is None:
                self._sums = self._new_sums()
                stack.enter_context(self._sums.collecting())
            self._guessed += compress(gradients, needs)
            self._go_backward(self._sums, piece, output, needs, compress(gradients, needs))
        return copied

    def _note_graph(self, output: Any, first: int) -> None:
        "Find the weights that a piece has used. Some may lie outside the module."
        if self._needs and not self._unused:
            return
        own = {*self.weights, *tensors_in([piece.xb for piece in self._passes.pieces])}
        for node in nodes_behind([each.grad_fn for each in tensors_in(output)]):
            if (leaf := getattr(node, "variable", None)) is None and graph_number(node) < first:
                raise CannotSplit("it uses a tensor with a gradient that is not among its arguments")
            self._unused.discard(leaf)
            if leaf is not None and leaf not in own and not self._sums:
                self.weights.append(leaf)

    def _new_sums(self) -> GradientSums:
        return GradientSums(self.weights, self._shared.spare, len(self._passes.pieces), self._shared.watcher)

    @staticmethod
    def _pairs(output: Any, needs: list[bool], seeds: Iterable[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
        "Return the outputs to go backward from, and their gradients. Any that has been frozen since is left out."
        pairs = zip(compress(tensors_in(output), needs), seeds, strict=True)
        kept = [(each, seed) for each, seed in pairs if seed is not None and each.requires_grad]
        return [each for each, _ in kept], [seed for _, seed in kept]

    def _go_backward(self, sums: GradientSums, piece: Batch, output: Any, needs: list[bool], seeds: Any) -> None:
        outputs, gradients = self._pairs(output, needs, seeds)
        with autocasts(dict.fromkeys(self._autocasts)):
            sums.add(
                partial(self._shared.paused, torch.autograd.backward, as_edges(outputs), gradients)
                if outputs
                else noop,
                piece.samples,
            )

    def backward(self, inputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        "Return the gradients of the `inputs` and of the weights, given the true `gradients` of the outputs."
        guess, sums, guessed, for_inputs = self._guess, self._sums, self._guessed, self._for_inputs
        self._guess, self._sums, self._guessed, self._for_inputs = None, None, [], []
        if guess and sums:
            factor = None if torch.is_grad_enabled() else matching_factor(guessed, gradients, guess.is_strict)
            guess.told(factor is not None)
            if factor is not None:
                sums.scale(factor)
                self._passes.statistics.end_backward(factor)
                return [*(x if x is None else x * factor for x in for_inputs), *map(sums.take().get, self.weights)]
        del sums, guessed, for_inputs
        remaining = iter(gradients)
        seeds = [list(islice(remaining, sum(needs))) for needs in self._needs]
        now = self._passes.snapshot()
        try:
            with requiring_grad(dict.fromkeys(self._frozen, False)):  # what has been thawed since gets no gradient
                by_tensor = [
                    [next(own) if need else None for need in needs]
                    for needs, own in zip(self._needs, map(iter, seeds), strict=True)
                ]
                found = self._passes.statistics.backward(by_tensor, partial(self._run_again, inputs, seeds))
        finally:
            now.restore()
        self._passes.statistics.end_backward(1)
        return cast(list[Tensor | None], found)

    def _second_runs(self, inputs: list[Tensor]) -> Generator[tuple[int, Batch, Any], None, None]:
        "Yield each piece with its output, from the state that the first pass started in."
        passes, remaining, checksums = self._passes, iter(inputs), []
        passes.start.restore()
        for index, skeleton in enumerate(passes.pieces):
            piece = _with_inputs(skeleton, remaining)
            with torch.enable_grad(), autocasts(self._autocasts):
                output = [passes.run(index, piece)]
            if self._checksums and any(self._needs[index]):
                checksums.append(checksum(output))
            yield index, piece, output.pop()
        dtypes = [*self._autocasts.values(), *(each.dtype for each in self.weights[:1])]
        is_compared = checksums and not passes.statistics.layers
        if is_compared and not are_alike(torch.cat(self._checksums), torch.cat(checksums), dtypes):
            raise NotRepeatable(type(passes.module).__name__)

    def _run_again(self, saved: Sequence[Tensor], seeds: list[list[Tensor | None]], sweep: Any) -> list[Tensor | None]:
        "Run every piece again and go backward from its `seeds`. Return the inputs' and the weights' gradients."
        if torch.is_grad_enabled():
            return self._with_graph([each.view_as(each) if each.requires_grad else each for each in saved], seeds)
        inputs = list(map(_as_leaf, saved))
        sums = None if sweep else self._new_sums()
        with sums.collecting() if sums else nullcontext(), closing(self._second_runs(inputs)) as runs:
            for index, piece, output in runs:
                if sums:
                    self._go_backward(sums, piece, output, self._needs[index], seeds[index])
                else:
                    sweep(*self._pairs(output, self._needs[index], seeds[index]))
                del output
        found = sums.take() if sums else {}
        return [*(each.grad if each.requires_grad else None for each in inputs), *map(found.get, self.weights)]

    def _with_graph(self, inputs: list[Tensor], seeds: list[list[Tensor | None]]) -> list[Tensor | None]:
        "Return gradients that can be differentiated again, for which every piece's graph has to stay."
        pairs = [self._pairs(output, self._needs[i], seeds[i]) for i, _, output in self._second_runs(inputs)]
        outputs, gradients = (list(chain(*side)) for side in zip(*pairs, strict=True))
        wanted = [each for each in (*inputs, *self.weights) if each.requires_grad]
        with hooks_held_back([each for each in self.weights if each.requires_grad]):
            found = torch.autograd.grad(outputs, wanted, gradients, create_graph=True, allow_unused=True)
        return list(map(dict(zip(wanted, found, strict=True)).get, (*inputs, *self.weights)))
