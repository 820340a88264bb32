"""Measure what a forward pass saves, and choose the parts to recompute"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, groupby
from typing import Any, TypeAlias

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fastai_accum.batch.rows import cut_rows
from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.loss.terms import stand_in_loss
from fastai_accum.measure.held import LoadingCost, usable_memory
from fastai_accum.measure.peaks import PeakMemory
from fastai_accum.model.norms import batchnorm_layers
from fastai_accum.model.recompute import Recomputed
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.attributes import overridden, swapped
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.nests import map_tensors, tensors_in
from fastai_accum.utils.sizes import show_bytes, show_need

Segment: TypeAlias = tuple[nn.Module, ...]
Storages: TypeAlias = dict[int, int]  # bytes, by a number that names the storage


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


class Profile:
    "What each module of `model` saves for backward on the inputs `xb`. Measuring it keeps none of that."

    def __init__(self, model: nn.Module, xb: Sequence[Any]) -> None:
        self.model = model
        self.saves: list[Storages] = []  # in the order of the forward pass
        self.calls: dict[nn.Module, list[tuple[int, int, Storages]]] = {}  # spans of `saves`, and the inputs
        names: Any = WeakIdKeyDictionary()
        numbers, entered = count(), []
        resident = {id(tensor.untyped_storage()) for tensor in [*model.parameters(), *model.buffers()]}

        def storages(nest: Any) -> Storages:
            dense = [
                each for each in tensors_in(nest) if each.layout == torch.strided and not isinstance(each, Deferred)
            ]
            found = [tensor.untyped_storage() for tensor in dense]
            return {names.setdefault(each, next(numbers)): each.nbytes() for each in found if id(each) not in resident}

        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            entered.append((len(self.saves), storages((args, kwargs))))

        def leave(module: nn.Module, *_: Any) -> None:
            start, inputs = entered.pop()
            self.calls.setdefault(module, []).append((start, len(self.saves), inputs))

        with ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave))
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(lambda t: self.saves.append(storages(t)), _never),
            ):
                model(*map_tensors(torch.clone, xb))
        seen: set[int] = set()
        self._before = [0]  # the bytes saved before each entry of `saves`
        for save in self.saves:
            self._before.append(self._before[-1] + sum(save[name] for name in save.keys() - seen))
            seen.update(save)
        self.total = self._before[-1]

    def _span(self, segment: Segment) -> tuple[int, int, Storages]:
        start, _, inputs = self.calls[segment[0]][0]
        return start, self.calls[segment[-1]][0][1], inputs

    def size(self, segment: Segment) -> int:
        start, stop, _ = self._span(segment)
        return self._before[stop] - self._before[start]

    def peak(self, segments: Sequence[Segment]) -> int:
        "Return the most bytes of saved activations that exist at once, if the `segments` are recomputed."
        held: Storages = {}
        peak = position = 0
        for start, stop, inputs in sorted(map(self._span, segments), key=lambda span: span[:2]):
            for save in [*self.saves[position:start], inputs]:
                held |= save
            own = {name: size for save in self.saves[start:stop] for name, size in save.items()}
            peak, position = max(peak, sum((held | own).values())), stop
        for save in self.saves[position:]:
            held |= save
        return max(peak, sum(held.values()))

    def _called_children(self, module: nn.Module) -> list[nn.Module]:
        "Return the children of `module` in the order of their calls, looking through any `ModuleList`."
        parts = [
            part
            for child in module.children()
            for part in ([child] if child in self.calls else self._called_children(child))
        ]
        return sorted(dict.fromkeys(parts), key=lambda part: self.calls[part][0][:2])

    def _place(self, module: nn.Module, target: float, segments: list[Segment], freed: list[int]) -> None:
        "Add segments within `module`. `freed[0]` is what the segments so far have freed."

        def fits(segment: Segment) -> bool:
            return self._before[self._span(segment)[0]] - freed[0] + self.size(segment) <= target

        def close(segment: Segment) -> None:
            if segment and (gain := self.size(segment) - sum(self._span(segment)[2].values())) > 0:
                segments.append(segment)
                freed[0] += gain

        joins = _is_sequence(module)
        run: Segment = ()
        for child in list(module._modules.values()) if joins else self._called_children(module):
            is_single = child is not None and len(self.calls.get(child, ())) == 1
            if child is not None and is_single and run and joins and fits((*run, child)):
                run = (*run, child)
                continue
            close(run)
            run = ()
            if child is not None and is_single and fits((child,)):
                run = (child,)
            elif child is not None and is_single:
                self._place(child, target, segments, freed)
        close(run)

    def plans(self) -> list[list[Segment]]:
        "Return the candidate plans, from recomputing nothing to recomputing nearly everything."
        plans: dict[tuple[Segment, ...], None] = {(): None}
        for step in range(1, 140):
            segments: list[Segment] = []
            self._place(self.model, self.total * 0.97**step, segments, [0])
            # The later segments can be left as they are if that fits: backward needs them first anyway.
            plans[tuple(segments)] = plans[tuple(segments[:-1])] = None
            plans |= {tuple(segments[: len(segments) * tenth // 10]): None for tenth in range(1, 10) if step % 20 == 0}
        return sorted(map(list, plans), key=lambda plan: sum(map(self.size, plan)))

    def lowest(self) -> list[Segment]:
        "Return the plan with the lowest peak."
        return min(self.plans(), key=self.peak)


def _never(_: Any) -> Tensor:
    raise RuntimeError("A model that calls backward within its forward pass cannot be measured. Name the modules.")


def profile_of(engine: Engine) -> Profile:
    "Return the profile of the learner's model on the first micro-batch of the batch that is running."
    learn, router, size = engine.learn, engine.router, engine.splitter.sizing.size
    told = engine.update.told if engine.update else None
    batch = router.read(tuple(learn.xb), tuple(learn.yb), told) if engine.counts_updates else None
    if batch and engine.setup.chunks:
        batch = engine.setup.chunks(batch)[0]
    elif batch and router.cut and engine.setup.exact is not None and not engine.is_one_by_one:
        batch = router.cut(batch.inputs() if router.cut is cut_rows else batch, size or 2)[0]
    with engine.aside(), torch.compiler.set_stance("force_eager"):
        for layer in batchnorm_layers(learn.model).values() if batch and batch.samples == 1 else ():
            layer.training = False  # it cannot take a single row
        return Profile(unwrapped(learn.model), batch.xb if batch else learn.xb)


def _in_turn(modules: Sequence[nn.Module], x: Any) -> Any:
    for module in modules:
        x = module(x)
    return x


def _sequence_forward(sequence: nn.Sequential, segment_of: dict[nn.Module, Recomputed], x: Any) -> Any:
    for recomputed, group in groupby(sequence, segment_of.get):
        run = partial(_in_turn, list(group))
        x = run(x) if recomputed is None else recomputed(run, x)
    return x


@contextmanager
def checkpointed(model: nn.Module, segments: Sequence[Segment]) -> Iterator[None]:
    "Have each of the `segments` of `model` recomputed in the backward pass, within the block."
    segment_of = {
        module: each for each in map(Recomputed, segments) if len(each.modules) > 1 for module in each.modules
    }
    forwards = {
        segment[0]: partial(Recomputed(segment), segment[0].forward) for segment in segments if len(segment) == 1
    }
    for module in model.modules():
        if isinstance(module, nn.Sequential) and not segment_of.keys().isdisjoint(module):
            forwards[module] = partial(_sequence_forward, module, segment_of)
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(overridden(module, forward=forward))
        yield


class Placed(WindowCallback):
    "Checkpoints that have been chosen, to be measured."

    _counts_updates = False

    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(contexts=(lambda _: checkpointed(self.learn.model, self._segments),))


def cheapest_within(budget: int, learn: Learner, callbacks: list[Callback], profile: Profile) -> list[Segment]:
    "Return the plan that recomputes least within `budget`. Its peak is measured, with a stand-in for the loss."

    def peak(plan: list[Segment], ceiling: float = budget) -> float:
        with swapped(learn, loss_func=stand_in_loss):
            return PeakMemory(learn, [*callbacks, Placed(plan)], ceiling, [(*learn.xb, *learn.yb)], LoadingCost()).peak

    plans = [(profile.peak(plan), plan) for plan in profile.plans()]
    lowest, best = min(plans, key=lambda pair: pair[0])
    if (floor := peak(best)) > budget:
        least = show_need(peak(best, usable_memory(learn)))
        raise ValueError(
            f"The lowest peak that checkpointing reaches is {least}, but memory is {show_bytes(budget)}. "
            "Add MicroBatch, or see learn.memory_report() for what else would help."
        )
    allowed = lowest + budget - floor
    while (choice := next(pair for pair in plans if pair[0] <= max(allowed, lowest)))[0] > lowest:
        if peak(choice[1]) <= budget:
            return choice[1]
        allowed = choice[0] - max(1, choice[0] // 10)
    return best
