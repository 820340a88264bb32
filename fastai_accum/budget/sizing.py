"""Keep every batch within a budget, by smaller micro-batches where the work has grown"""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import torch
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.batch.rows import Batch, Cut, cut_rows
from fastai_accum.budget.loading import cost_in, read_measuring, read_within
from fastai_accum.checkpointing.activations import CheckpointActivations
from fastai_accum.checkpointing.placement import checkpointed, profile_of
from fastai_accum.core.callback import for_every_learner, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.core.setup import Setup
from fastai_accum.measure.held import LOADING, HeldMemory, LoadingCost, usable_memory
from fastai_accum.measure.meter import Usage, measure_memory
from fastai_accum.measure.peaks import MARGIN, WHAT_TO_TRY, Timeline, largest_fitting, timeline_of
from fastai_accum.model.sizing import Sizing
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.devices import device_of, total_memory
from fastai_accum.utils.errors import OverBudget, Refusal, unless_out_of_memory
from fastai_accum.utils.fastai_private import is_dry_run
from fastai_accum.utils.nests import map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in, show_bytes, show_need
from fastai_accum.utils.torch_private import all_modules, all_parameters, is_compiled


@contextmanager
def cuda_limit(device: torch.device, room: float) -> Iterator[None]:
    "Have CUDA's allocator refuse more than `room` bytes beyond what it has handed out. Its setting is put back."
    before, total = torch.cuda.get_per_process_memory_fraction(device), total_memory(device)
    torch.cuda.set_per_process_memory_fraction(
        min(before, (torch.cuda.memory_allocated(device) + room) / total), device
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


@dataclass
class Limits:
    "What is known to fit, in training or in validation."

    samples: int | None = None  # in a micro-batch
    nbytes: float = math.inf  # of the batch, likewise, so that longer samples get a smaller size

    def size_for(self, batch: Batch) -> int | None:
        size = max(
            1, int(min(self.samples or math.inf, self.nbytes * batch.samples / (batch.nbytes or 1), batch.samples))
        )
        return size if size < batch.samples else None


_PLENTY = 32  # work that has this many times the room that it needs is not watched


def _with_copies(output: Tensor) -> Tensor:
    "Stand in for the memory of a user's loss, which must not be called for a trial, by saving copies of `output`."
    for _ in range(4 * (output.requires_grad and not isinstance(output, Deferred))):
        output = output.sigmoid()
    return output


class BudgetSizing(Sizing):
    "Runs each batch under a ceiling, and lowers the size on reaching that. With no `budget`, it takes what is free."

    def __init__(
        self,
        engine: Engine,
        budget: float | None,
        loading: Mapping[bool, LoadingCost],  # by `learn.training`
        planned: Limits | None = None,  # without these, the first batch is searched
        spare: float = 0,  # the plan's room for the work, over what that needs
        fixed: Sizing | None = None,  # the sizes of the user's own callbacks, which stay
    ) -> None:
        super().__init__(fixed.size if fixed else None)
        self.engine, self.learn, self._loading, self._fixed = engine, engine.learn, loading, fixed
        self._is_estimate, self.budget = budget is None, budget or usable_memory(engine.learn)
        self.may_shrink, self._searches = True, planned is None and fixed is None
        self._is_sure = spare > 1  # the plan has shown that the first backward pass fits
        self.is_tight, self._share = 0 < spare < 2, 1.0  # the share of the room that features may fill by choice
        self.limits = {True: replace(planned or Limits()), False: Limits(planned.samples if planned else None)}
        self._stack, self._usage, self._memory = ExitStack(), Usage(), HeldMemory(engine.learn, LoadingCost())
        self._batch = Batch((), (), 0)
        self._held = self._left = self._peak = self._failures = 0  # all for the latest batch
        self._validates_whole = False
        self._too_large = math.inf  # the least bytes of a micro-batch for which the device itself has had no room
        self._unwatched: dict[Hashable, float] = {}  # the largest batch of each kind that needs no meter, in bytes
        self._proved: dict[nn.Module, float] = {}  # the fullest forward pass whose backward pass has been seen to fit
        self._has_checkpoints = any(isinstance(each, CheckpointActivations) for each in engine.learn.cbs)

    def room(self) -> float:
        return self._share * (self.budget - self._held)

    def _kind(self) -> Hashable:
        trained = sum([each.requires_grad for each in all_parameters(self.learn.model)])
        return self.learn.training, self.learn.epoch, len(self.engine.changes), trained

    @contextmanager
    def running(self) -> Iterator[None]:
        # A callback may validate in the middle of a batch.
        own = {"_stack": ExitStack(), "_usage": Usage(is_paused=True), "_batch": Batch((), (), 0), "_peak": 0}
        # With BatchNorm the loss is never summed in training, so a test of the model would be wasted.
        if self.engine.router.has_norms if self.learn.training else self._validates_whole:
            own["is_tight"] = False
        with swapped(self._usage, is_paused=True), swapped(self, **own, _failures=0), self._stack:
            try:
                yield
            except OverBudget as error:
                raise self._refusal("The loss, or a layer that needs the whole batch,") from error
            self.before_step()
            if self._usage.ceiling < math.inf:
                self._left = self._memory.left_by(self._usage, tensors_in(vars(self.learn).get("pred")))

    def choose(self, batch: Batch) -> None:
        is_first, self._batch, limits = not self._batch.samples, batch, self.limits[self.learn.training]
        if self._fixed:
            self._fixed.choose(batch)
        if not self.engine.setup.gather:
            self.size = self._fixed.size if self._fixed else limits.size_for(batch)
        if is_first and batch.nbytes > self._unwatched.get(self._kind(), -1):
            self._watch()
        if is_first and self.engine.device.type == "cuda" and not self._is_estimate:
            self._limit = self._stack.enter_context(ExitStack())
            self._limit.enter_context(cuda_limit(self.engine.device, max(0, self.budget - self._present)))
        if self._searches and self.learn.training:
            self._searches = False
            self._search(batch, limits)
        self._tell_size()

    def _tell_size(self) -> None:
        if self.learn.training:
            self.engine.setup.on_size(min(self.size or self._batch.samples, self._batch.samples))

    def _watch(self) -> None:
        "Count what is held, and start the meter with the rest of the budget as its ceiling."
        batch, cost = self._batch, self._loading.get(self.learn.training, LoadingCost())
        memory = self._memory = HeldMemory(self.learn, cost)
        self.learn.pred = None  # the meter could not see that the previous batch's is freed
        resident = memory.resident()
        memory.loading = cost_in(cost, batch.samples, self.budget - resident)
        if self.engine.setup.gather and (share := (self.size or batch.samples) / batch.samples) < 1:  # it was joined
            memory.loading = cost._replace(peak=max(1, cost.peak * share), kept=cost.kept * share)
        memory.collect_garbage()
        self._held, self._present = resident + memory.batch(batch) + self._left, memory.present() + memory.batch(batch)
        for cause, peak in memory.between_batches(batch).items():
            if peak > self.budget and not self._is_estimate:
                raise Refusal(
                    f"The budget of {show_bytes(self.budget)} is too small: {cause} brings the fit to "
                    f"{show_need(peak)}. {advice_for(cause, batch.samples)}"
                )
        ceiling = (self.budget - self._held) / MARGIN + bytes_in(
            memory.missing_gradients()
        )  # those are made under the meter
        self._usage = self._stack.enter_context(measure_memory(memory.device, ceiling=ceiling))

    def _search(self, batch: Batch, limits: Limits) -> None:
        "Find the size from below, by running the model and a stock loss. A batch that plainly fits is not tried whole."
        router, usage, learn = self.engine.router, self._usage, self.learn
        router.look_at_code(batch)
        takes_loss = bool(batch.yb) and batch.is_regular and not router.has_users_code

        def call(yb: Any, xb: Any) -> Any:
            output = router.call_model(xb)
            return learn.loss_func(output, *yb) if takes_loss else map_tensors(_with_copies, output)

        @cache
        def run(size: int) -> Timeline:
            with unless_out_of_memory(), measure_memory(self.engine.device, in_detail=True) as own:
                piece = cast(Cut, router.cut)(
                    batch.inputs() if router.cut is cut_rows and not takes_loss else batch, size
                )[0]
                self.engine.splitter.try_backward(learn.model, partial(call, piece.yb), piece)
                return timeline_of(own, 0)
            return [math.inf]

        sizes = [size for size in range(1, batch.samples + 1) if size * batch.nbytes < self._too_large * batch.samples]
        may_split = router.cut and not router.parts and batch.samples > 2
        if may_split and (len(sizes) < batch.samples or max(run(2)) * batch.samples > usage.ceiling / 4):
            # A real pass also holds the other pieces' outputs, and its backward pass cannot be tried again.
            limits.samples = largest_fitting(run, 0.9 * (usage.ceiling - usage.current), sizes or [1]) or 1
            limits.nbytes = (limits.samples + 0.5) * batch.nbytes / batch.samples
            self.limits[False].samples = limits.samples if limits.samples < batch.samples else None
            self.size, self._is_sure, self.is_tight = limits.size_for(batch), True, True

    def begin_pass(self) -> None:
        self._peak, self._usage.peak = max(self._peak, self._usage.peak), self._usage.current

    def doubts(self, module: nn.Module) -> bool:
        peak, proved = self._usage.peak, self._proved.get(module, 0)
        share = peak / max(1, self._usage.ceiling)  # the ceiling comes down once the optimizer has its state
        if self._usage.is_paused or share <= MARGIN * proved or self.engine.processes.is_sharded:
            return False
        self._proved[module] = share
        return not self._is_sure and _PLENTY * peak > self.budget - self._held

    def before_step(self) -> None:
        usage, device, self._is_sure = self._usage, self.engine.device, False
        vars(self).pop("_limit", ExitStack()).close()
        if usage.is_paused:
            return
        usage.is_paused = True
        self._memory.collect_garbage()
        # CUDA's allocator keeps the ceiling by itself, and a compiled model would run eagerly under the meter.
        is_left_alone = device.type != "cpu" or any(map(is_compiled, all_modules(self.learn.model)))
        if is_left_alone or self._is_estimate or _PLENTY * max(self._peak, usage.peak) < self.room():
            self._unwatched[self._kind()] = self._batch.nbytes

    def shrink(self, size: int, error: Exception) -> None:
        engine, batch, limits = self.engine, self._batch, self.limits[self.learn.training]
        if engine.router.replicas.count > 1 and (engine.router.has_norms or engine.processes.is_sharded):
            raise self._refusal("This batch") from error  # the other processes are waiting in the middle of a pass
        size, self._failures, self._is_sure = min(size, self.size or size), self._failures + 1, False
        self.is_tight, share = True, self._share
        self._share = (
            share / 2 * (size > 1 and not self._fixed) if engine.router.has_norms else 1
        )  # exact BatchNorm fills what it is given
        self._proved.clear()
        self._unwatched.clear()
        if size > 1 and not self._fixed:
            self.size = max(1, size * 3 // 4 if self._failures == 1 else size // 2)
            limits.nbytes = (self.size + 0.5) * batch.nbytes / batch.samples
            self._tell_size()
            if self._is_estimate and self.learn.training and not isinstance(error, OverBudget):
                # The first such failure starts a search, at the next batch.
                self._searches |= self._too_large == math.inf
                self._too_large = min(self._too_large, size * batch.nbytes / batch.samples)
        elif self._is_estimate and isinstance(error, OverBudget):
            self.budget = self._usage.ceiling = math.inf  # only the system can tell whether one sample fits
            self.limits[False].samples = 1
        elif not (self.learn.training or self._validates_whole or self._fixed):  # the test may need more than the batch
            self.size, self.limits[False], self.is_tight, self._validates_whole = None, Limits(), False, True
        elif self._share == share and not self._add_checkpoints():
            if isinstance(error, OverBudget):
                raise self._refusal("A micro-batch of your size" if self._fixed else "One sample") from None
            raise torch.OutOfMemoryError(
                f"The model runs out of memory even one sample at a time. {WHAT_TO_TRY} The error was: {error}"
            ) from error

    def _add_checkpoints(self) -> bool:
        "Return whether checkpoints have been added. That is the last resort, and only for `to_budget`."
        may_add = self.learn.training and not self._has_checkpoints and "within_budget" in vars(self.learn)
        self._has_checkpoints |= may_add
        if may_add and (segments := profile_of(self.engine).lowest()):
            self.engine.put_on_model(checkpointed(unwrapped(self.learn.model), segments))
            return True
        return False

    def _refusal(self, what: str) -> Refusal:
        advice = f"{WHAT_TO_TRY} learn.to_budget(memory) tells the least that would do."
        return Refusal(
            f"{what} needs more than is left: the weights, gradients, optimizer state and the batch of "
            f"{self._batch.samples} take {show_bytes(self._held)}, but memory is {show_bytes(self.budget)}. "
            + (advice if self.learn.training else "A batch's predictions are held together, so lower this loader's bs.")
        )


def advice_for(cause: Hashable, samples: int) -> str:
    "Return what would lower a peak that has this `cause`, where a smaller micro-batch would not."
    if cause == LOADING:
        return f"The loader builds all {samples} samples at once. To avoid that, lower bs and add AccumulateGradients."
    return "A smaller micro-batch would not help. Train fewer layers, or use an optimizer with less state."


def sized_by(learn: Learner, budget: float | None, loading: dict[bool, LoadingCost], **options: Any) -> Setup:
    "Return what keeps `learn` within `budget`. What `loading` does not tell yet is measured on a real batch."

    def read(batches: Iterator[Any], dl: Any) -> Iterator[Any]:
        if (cost := loading.get(learn.training)) is None:
            return read_measuring(batches, dl, device_of(learn.model), partial(loading.__setitem__, learn.training))
        if budget and cost.sample_bytes and isinstance(dl, DataLoader):
            return read_within(batches, dl, cost, budget - HeldMemory(learn, cost).resident())
        return batches

    @contextmanager
    def resuming(engine: Engine) -> Iterator[None]:
        if isinstance(sizing := engine.splitter.sizing, BudgetSizing):
            limits = sizing.limits[True]
            if stored := engine.bookmark.keep("size", lambda: [limits.samples, limits.nbytes]):
                limits.samples, limits.nbytes = stored  # other sizes would draw other dropout masks
                sizing._searches = sizing._is_sure = False
        yield

    sizing = partial(BudgetSizing, budget=budget, loading=loading, **options)
    return Setup(sizing=sizing, read=None if is_dry_run(learn) else read, contexts=(resuming,))


@for_every_learner
def _with_automatic_size(learn: Learner) -> Setup:
    splitting = running(learn, MicroBatch)
    if splitting is None or splitting._size or splitting._n_tokens or splitting._is_for_budget:
        return Setup()
    return Setup() if "within_budget" in vars(learn) else sized_by(learn, splitting._memory, {})
