"""Make one update of batches that cannot be joined, with fastai's events for each of them"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from fastai.callback.core import CancelBackwardException, CancelBatchException
from fastai.learner import Recorder
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.batch.rows import Batch
from fastai_accum.core.batches import show
from fastai_accum.core.events import Handler
from fastai_accum.core.router import halves_of
from fastai_accum.core.summed_loss import SummedLoss
from fastai_accum.core.updates import Update
from fastai_accum.loss.reading import Unsettled
from fastai_accum.model.outputs import CannotSplit
from fastai_accum.model.watching import WeightWatch
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.replicas import Setback

if TYPE_CHECKING:
    from fastai_accum.core.engine import Engine


class OneByOne:
    "Runs the batches of an `update`. Callbacks that count updates see only the first start and the last end."

    def __init__(self, engine: "Engine", update: Update) -> None:
        self.engine, self.learn, self.router, self.update = engine, engine.learn, engine.router, update
        self._summed: SummedLoss | None = None
        self._inputs = [each.xb for each in update.ahead]  # as BatchNorm's passes have seen them

    def run(self) -> None:
        "Run every batch, and take the step."
        events, update, router = self.engine.events, self.update, self.router
        router.why_summed = f"AccumulateGradients cannot join the batches ({update.why_apart})"
        batches = chain(update.ahead, update.rest)
        try:
            with ExitStack() as stack:
                batch, is_first = next(batches), True
                while True:
                    was_run = self._run_batch(batch, is_first, stack)
                    if (following := next(batches, None)) is None:
                        break
                    self._after_batch(was_run)
                    batch, is_first = following, False
            if self._summed is None:
                raise CancelBatchException
            router.take_step()
        except (CannotSplit, Unsettled) as error:
            raise router.refusal(error) from None
        except (CancelBatchException, Setback) as cancel:
            router.is_settled |= isinstance(cancel, Setback)
            if isinstance(cancel, Setback) and str(cancel):
                raise
            events.fire("after_cancel_batch")
        events.fire("after_batch")

    def _run_batch(self, loaded: Batch, is_first: bool, stack: ExitStack) -> bool:
        "Take one small batch from `before_batch` through its backward pass. Return False if it is cancelled."
        engine, router, events = self.engine, self.router, self.engine.events
        show(self.learn, loaded)
        try:
            changes = engine.attribute_changes()
            with swapped(events, within={} if is_first else {"before_batch": partial(self._watched, "before_batch")}):
                events.fire("before_batch", per_update=is_first)
            batch = engine.read_batch(changes, round(loaded.samples * loaded.items_per_row))
            router.look_at_code(batch)
            pieces = engine.setup.chunks(batch) if engine.setup.chunks else [batch]
            if self._summed is None:
                self._summed = self._begin(batch, pieces)
                stack.enter_context(self._summed.running())
            summed, verdict = self._summed, self._summed.passes.verdict
            if summed.passes.statistics.is_exact:
                self._check_inputs(batch, self._inputs.pop(0))
            elif (
                summed.wants_uneven_pieces
                and is_first
                and router.cut
                and batch.is_regular
                and not (verdict.carried or verdict.has_cores)
            ):
                pieces = halves_of(batch, router.cut)
            summed.add_batch(batch, pieces, keeps_predictions=router.predictions_are_read() is not False)
        except (CancelBatchException, CancelBackwardException) as cancel:
            if self._inputs and self._summed and self._summed.passes.statistics.is_exact:
                raise Unsettled("a callback cancels a batch that BatchNorm has counted") from None
            with swapped(events, before={}):  # the update goes on without it
                events.fire(
                    "after_cancel_batch" if isinstance(cancel, CancelBatchException) else "after_cancel_backward"
                )
            return False
        return True

    def _begin(self, batch: Batch, pieces: list[Batch]) -> SummedLoss:
        router, ahead = self.router, [batch, *self.update.ahead[1:]]
        if router.cut and router.tested(batch).verdict.has_failed:
            router.cut = None
        known = router.tested_for_sum(batch)
        if self.engine.setup.chunks:
            ahead = [piece for each in ahead for piece in self.engine.setup.chunks(each)]
        self._inputs[0] = batch.xb
        return router.summed(known, ahead, self.update.expected * len(pieces))

    @staticmethod
    def _check_inputs(batch: Batch, seen: Any) -> None:
        pairs = zip(tensors_in(batch.xb), tensors_in(seen), strict=False)
        if not all(
            a is b or (a.shape == b.shape and torch.equal(a.as_subclass(Tensor), b.as_subclass(Tensor)))
            for a, b in pairs
        ):
            raise CannotSplit("BatchNorm needs every batch's inputs at the start, but a callback changes them")

    def _after_batch(self, was_run: bool) -> None:
        "Fire `after_batch` for a batch that is not the update's last."
        learn, events = self.learn, self.engine.events
        for recorder in learn.cbs:
            if isinstance(recorder, Recorder) and recorder.train_metrics and was_run and not self.update.has_repeats:
                for metric in learn.metrics:
                    metric.accumulate(learn)
        vars(learn).setdefault(
            "smooth_loss", torch.zeros(()) if learn.loss is None else learn.loss.detach()
        )  # loggers read it
        with swapped(events, before={}, within={"after_batch": partial(self._watched, "after_batch")}):
            events.fire("after_batch", per_update=False)

    @contextmanager
    def _watched(self, event: str, handler: Handler) -> Iterator[None]:
        "Raise if a user's callback does something for each small batch that belongs once in each update."
        if not handler.is_users or not self.engine.is_exact:
            yield
            return

        def refuse(action: str, *_: Any) -> None:
            raise Refusal(
                f"{type(handler.callback).__name__}.{event} {action} after each small batch, but with the large batch "
                f"it would do so once per update. {self.router.why_summed}. Move that code to after_step, or load the "
                "large batch and use MicroBatch(), or pass exact=False."
            )

        hypers, on_read = (
            repr(self.learn.opt.hypers),
            partial(refuse, "reads the weights") if event == "after_batch" else noop,
        )
        with WeightWatch(self.engine.parameters(), on_read, partial(refuse, "changes the weights")):
            yield
        if hypers != repr(self.learn.opt.hypers):
            refuse("changes the optimizer's settings")
