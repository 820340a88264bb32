"""Find what a fit would need, within the budget and without a step"""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastai.torch_core import norm_bias_params
from torch import Tensor

from fastai_accum.batch.rows import loaded
from fastai_accum.measure.dry_run import DryRun, StageOver
from fastai_accum.measure.held import HeldMemory, LoadingCost
from fastai_accum.measure.meter import Usage, measure_memory
from fastai_accum.utils.attributes import requiring_grad, swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.errors import OverBudget, unless_out_of_memory
from fastai_accum.utils.fastai_private import stock
from fastai_accum.utils.sizes import bytes_in

MARGIN = 1.02  # for the scratch space and the small tensors that the meter does not see


def timeline_of(usage: Usage, held: float) -> list[float]:
    "Return the bytes at each allocation, with the margin, on top of what was `held` already."
    return [held + MARGIN * size for size in (*(size for _, size in usage.timeline), usage.peak)]


class PeakMemory:
    "The memory of `learn` with `callbacks` on these `batches`. The dry run stops before it would go over `budget`."

    def __init__(
        self,
        learn: Learner,
        callbacks: Sequence[Callback],
        budget: float,
        batches: list[Any],
        loading: LoadingCost,
        trains: bool = True,  # or else it validates
    ) -> None:
        self.learn, self._budget, self._batch, self._loading = learn, budget, loaded(batches[0]), loading
        self.peaks: dict[Hashable, float] = {}  # by the kind of operation; infinite for a run that was stopped
        self.timeline: list[float] = []
        self.to_come = 0  # the bytes of gradients and optimizer state that the learner does not hold yet
        self._held, self._between, self._usage = 0, dict[str, float](), Usage()  # of the fit that is running
        start = Callback(before_batch=lambda _: self._begin())
        start.order = -1000  # ahead of any callback that makes tensors
        with DryRun(learn, [*callbacks, start], batches, lends_gradients=True) as run:
            run.replace({"all_batches": self._measure})
            run.train() if trains else run.validate(batches)
        self.warnings = set(run.warnings.given)
        del self._memory, self._batch  # this object is in a reference cycle

    @property
    def peak(self) -> float:
        return max(self.peaks.values())

    def _begin(self) -> None:
        "Count what is held, and set the ceiling. It waits for the first batch, as layers may be frozen just before."
        if not self._held:
            memory, batch = self._memory, self._memory.batch(self._batch)
            present = memory.present() + bytes_in(missing := memory.missing_gradients()) + batch
            self._held, self._usage.ceiling = memory.resident() + batch, (self._budget - present) / MARGIN
            self.to_come = max(self.to_come, memory.resident() - memory.present())
            self._between = memory.between_batches(self._batch)
            if present >= self._budget:
                raise OverBudget("Out of memory before the first batch.")
            with swapped(self._usage, is_paused=True):
                for parameter in missing:  # all but a fit's first micro-batch meet the gradients
                    parameter.grad = torch.zeros_like(parameter)

    def _measure(self, twin: Any) -> None:
        self._memory = memory = HeldMemory(twin, self._loading, self.learn)
        peaks: dict[Hashable, float] = {}
        with unless_out_of_memory(), measure_memory(memory.device, True, self._budget) as usage:
            self._usage, self._held = usage, 0
            stock(twin, "all_batches")()
            # The next batch starts with what this one has left, such as its prediction.
            held = self._held + (left := memory.left_by(usage))
            # In training, the model's test leaves out its runs without a graph if there is no room for them.
            needed = {kind: x for kind, x in usage.by_operation.items() if not (twin.training and kind[1] == "tested")}
            peaks = {kind: held + MARGIN * size for kind, size in needed.items()}
            peaks.update((cause, peak + left) for cause, peak in self._between.items())
            self.timeline += [*timeline_of(usage, held), *peaks.values()]
        self.peaks |= {kind: max(peak, self.peaks.get(kind, 0)) for kind, peak in peaks.items()}
        if not peaks:
            self.peaks[None], self.timeline = math.inf, [math.inf]
            raise StageOver


def parameter_groups(learn: Learner) -> list[list[Tensor]]:
    "Return the optimizer's groups of parameters, without making an optimizer."
    opt = learn.opt or (None if callable(learn.opt_func) else learn.opt_func)
    groups = list(opt.param_lists if opt else learn.splitter(learn.model))
    groups = [groups] if isinstance(groups[0], Tensor) else groups
    return [list(group["params"] if isinstance(group, dict) else group) for group in groups]


def training_only(learn: Learner, trained: Iterable[Tensor]) -> AbstractContextManager[None]:
    chosen = set(trained)
    return requiring_grad({parameter: parameter in chosen for parameter in learn.model.parameters()})


def unfrozen(learn: Learner) -> AbstractContextManager[None] | None:
    "Return a context with the model as `unfreeze` would leave it, or None if that would change nothing."
    grouped = [each for group in parameter_groups(learn) for each in group if each.is_floating_point()]
    if all(each.requires_grad for each in grouped) or any(is_a(callback, "GANTrainer") for callback in learn.cbs):
        return None
    return training_only(learn, [*grouped, *(each for each in learn.model.parameters() if each.requires_grad)])


def ways_to_freeze(learn: Learner) -> dict[str, list[Tensor]]:
    "Return the advice to freeze the model, with the parameters that would still train. It is empty if none can be."
    groups, trained = parameter_groups(learn), [each for each in learn.model.parameters() if each.requires_grad]
    if len(groups) > 1:
        name, kept = "learn.freeze()", {*groups[-1], *(norm_bias_params(learn.model, False) if learn.train_bn else ())}
    else:
        layers = [own for module in learn.model.modules() if (own := set[Tensor](module.parameters(recurse=False)))]
        name, kept = "all but the last layer frozen", layers[-1]
    is_gan = any(is_a(callback, "GANTrainer") for callback in learn.cbs)
    return (
        {name: [each for each in trained if each in kept]}
        if not is_gan and {*trained} > kept & {*trained} > set()
        else {}
    )


Timeline: TypeAlias = Sequence[float]  # the bytes that a run held, at each allocation; infinite if it was stopped


def _reach(runs: dict[int, Timeline], budget: float) -> tuple[float, bool]:
    "Return the size at which the two runs nearest to the budget would reach it, and whether their timelines match."
    small, large = sorted(sorted(runs, key=lambda size: (abs(max(runs[size]) - budget), -size))[:2])
    are_alike = len(runs[small]) == len(runs[large]) > 1
    lines = zip(runs[small], runs[large], strict=True) if are_alike else [(max(runs[small]), max(runs[large]))]
    ends = (large + (budget - high) * (large - small) / (high - low) for low, high in lines if high > low)
    return min(ends, default=math.inf), are_alike


def largest_fitting(
    run: Callable[[int], Timeline],
    budget: float,
    sizes: Sequence[int],  # rising
) -> int:  # 0 if none fits
    "Return the largest of `sizes` whose run stays within `budget`."
    fits, fails, runs = -1, len(sizes), dict[int, Timeline]()  # by their place in `sizes`
    index, probes = max(0, bisect_right(sizes, 2) - 1), 0  # BatchNorm may refuse a single sample
    while fails - fits > 1:
        span, peak, probes = fails - fits, max(moments := run(sizes[index])), probes + 1
        fits, fails = (index, fails) if peak <= budget and peak < math.inf else (fits, index)
        runs |= {sizes[index]: moments} if peak < math.inf else {}
        reach, is_sure = _reach(runs, budget) if len(runs) > 1 else (0.0, False)
        if not is_sure and fits >= 0:  # a first run does work of its own, so two more may be needed
            reach = 0 if len(runs) < 3 else min(reach, 8 * sizes[fits])
        index = bisect_right(sizes, reach) - 1
        if is_sure and index <= fits:
            break
        is_crawling = probes > 7 and 2 * (fails - fits) > span
        if fails < len(sizes) and (is_crawling or (index >= fails and sizes[fails] not in runs)):
            index = (fits + fails) // 2
        index = max(fits + 1, min(index, fails - 1))
    return sizes[fits] if fits >= 0 else 0


WHAT_TO_TRY = "Try CheckpointActivations(), learn.to_fp16(), smaller inputs, or learn.freeze()."
