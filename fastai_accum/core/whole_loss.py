"""Split the model's call, and leave the loss and the callbacks the whole batch"""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.batch.axes import Axis, axes_by_size
from fastai_accum.batch.rows import Batch
from fastai_accum.core.batches import show
from fastai_accum.core.events import LOSS_EVENTS
from fastai_accum.core.guessing import RealCall
from fastai_accum.loss.recording import Recording, unrecorded
from fastai_accum.model.examination import Verdict
from fastai_accum.model.later import Later, with_stand_ins, without_values
from fastai_accum.model.outputs import finished, prepared
from fastai_accum.model.parts import splitting, splitting_parts
from fastai_accum.model.splitter import Obstacle, joined_output
from fastai_accum.model.sums import GradientSums
from fastai_accum.utils.attributes import is_ours, swapped
from fastai_accum.utils.devices import active_autocasts, autocasts
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.nests import leaves_in, map_leaves, map_tensors, tensors_in
from fastai_accum.utils.snapshot import RandomState, Snapshot
from fastai_accum.utils.torch_private import all_modules

if TYPE_CHECKING:
    from fastai_accum.core.router import Router


class WholeLoss:
    "One batch that goes through fastai's own loop. Only the learner's call of the model is split."

    def __init__(self, router: "Router", batch: Batch, is_split: bool) -> None:
        self.router, self.engine, self.learn, self.batch = router, router.engine, router.learn, batch
        self._is_split, self._is_shared = is_split, router.replicas.count > 1
        self._whole, self._first_row = batch, 0  # the batch of all the processes, and where this one's begins
        self._stack, self._around_loss, self._around_backward = ExitStack(), ExitStack(), ExitStack()
        self._recording: Recording | None = None
        self._call: RealCall | None = None
        self._sums: GradientSums | None = None
        self._has_predicted = self._has_stepped = False

    def run(self, do_one_batch: Callable[[], None]) -> None:
        "Run fastai's work on the batch."
        events = self.engine.events
        hooks: dict[str, Any] = {
            "before": {
                "after_loss": self._around_loss.close,
                "after_backward": self._end_backward,
                "after_step": self._end_step,
            },
            "after": {"after_pred": self._begin_loss, "before_backward": self._begin_backward},
            "within": events.within | dict.fromkeys(LOSS_EVENTS, lambda _: self._recording or nullcontext()),
        }
        with self._stack, self._around_backward, self._around_loss, swapped(events, **hooks):
            self._stack.callback(self._end_step)
            if self._is_split or self.engine.splitter.sizing.may_shrink:
                self._stack.enter_context(self.router.answering(self._predict))
            do_one_batch()
        if self._is_shared:  # the metrics gather from every process themselves
            rows = slice(self._first_row, self._first_row + self.batch.samples)
            show(self.learn, self.batch, pred=_own_rows(self.learn.pred, rows, self._whole.samples))

    def _predict(self, call: Callable[[Any], Any]) -> Any:
        "Return the whole batch's prediction. This stands in for the learner's call of the model."
        router, splitter, model = self.router, self.engine.splitter, self.learn.model
        if self._is_shared:
            self._whole, self._first_row = self.engine.processes.joined_batch(self.batch, router.is_spare)
        found = [] if self._is_split or router.parts else splitter.whole(model, call, self.batch)
        output = found.pop() if found else self._output(call, may_drop=True)
        self._has_predicted = True
        # The user's code may call a part of the model, or a teacher. A sharded model splits its blocks by itself.
        if router.has_users_code and not self.engine.processes.is_sharded:
            self._stack.enter_context(splitting(splitter, teachers(self.learn)))
            self._stack.enter_context(splitting_parts(splitter, [model]))
        show(self.learn, self._whole)
        return output

    def _output(self, call: Callable[[Any], Any], may_drop: bool) -> Any:
        "Return the model's output, from one split call if it allows that, and otherwise from those of its parts."
        router, splitter, model, batch = self.router, self.engine.splitter, self.learn.model, self.batch
        splitter.were_split.clear()
        if self._is_shared and router.is_exact and (reason := router.tested(batch).verdict.obstacle):
            raise router.refusal(reason)  # no part of the model can have the other processes' samples
        may_fit = self._is_shared and not (router.parts or router.wants_pieces(batch) or router.has_norms)
        unsplit = splitter.whole(model, call, batch) if may_fit else []
        is_by_parts = bool(router.parts or unsplit)
        found = [] if is_by_parts else splitter.attempt(model, partial(self._split, call, may_drop), batch.samples)
        if found:
            return found[0]
        if self._is_shared and not is_by_parts and router.is_exact:
            raise router.refusal(splitter.reasons[model])
        self._stack.enter_context(splitting_parts(splitter, [] if is_by_parts else [model]))
        output = unsplit.pop() if unsplit else call(batch.xb)
        router.note_parts(batch)
        return (
            self._shared(prepared(axes, output, batch), axes)
            if self._is_shared and (axes := router.axes_of(output, batch))
            else output
        )

    def _shared(self, output: Any, axes: Any) -> Any:
        "Return the output of all the processes, as the model would have given it."
        output = self.engine.processes.joined_output(output, axes, self.router.is_spare) if self._is_shared else output
        return finished(axes, output)

    def _split(self, call: Callable[[Any], Any], may_drop: bool, size: int) -> Any:
        "Return the output of one split call of the whole model, in pieces of `size`, or raise `Obstacle`."
        router, splitter, model, batch = self.router, self.engine.splitter, self.learn.model, self.batch
        if router.is_watched:
            raise Obstacle("a forward hook sees its activations")
        if router.cut is None and router.wants_pieces(batch):
            raise Obstacle("the batch cannot be taken apart")
        known = router.tested(batch)
        if reason := splitter.obstacle(model, verdict := known.verdict, router.has_users_code):
            raise Obstacle(reason)
        dropped = [may_drop and router.may_drop(verdict, batch, each) for each in verdict.sizes]
        is_deferred = torch.is_grad_enabled() and any(
            x == math.inf and not drop for x, drop in zip(verdict.sizes, dropped, strict=True)
        )
        if verdict.axes is None or is_deferred or (verdict.has_objects and not may_drop):
            raise Obstacle("its output cannot be joined")
        passes = splitter.passes(
            model, call, known, router.pieces(batch, size, verdict, keeps_targets=True), router.cut
        )
        if has_stand_ins := any(dropped) or verdict.has_objects:
            passes.shrunk = partial(without_values, is_dropped=dropped)
        guess, count = None, len(passes.pieces) * router.replicas.count
        # BatchNorm's estimate needs every gradient at one scale, and `joined_output` multiplies only the true one.
        needs_true = passes.statistics.is_exact or (self._is_shared and passes.statistics.layers)
        if may_guess := self.learn.training and may_drop and not needs_true and not router.is_spare:
            guess = router.guesser.guess(verdict, self._whole, self._first_row, self.engine.loss_scale(), count)
        output = self._shared(
            joined_output(passes, splitter.run(passes, guess, True), finishes=False), passes.verdict.axes
        )
        router.route = "The loss sees the whole batch, and the model its micro-batches."
        if has_stand_ins:
            return with_stand_ins(
                output, self.engine.device, partial(self._compute_dropped, call, passes.start, active_autocasts())
            )
        if may_guess and not guess and router.guesser.wants_recording and self._whole.samples > 1:
            self._record(output, passes.verdict, size)
        return output

    def _compute_dropped(self, call: Callable[[Any], Any], start: Snapshot, casts: Any) -> Any:
        "Someone reads an output that has not been kept, so the model runs again. From now on it is kept."
        if self._has_stepped:
            raise ValueError(PREDICTIONS_NOT_KEPT)
        self.router.reads_outputs.add(self.learn.training)
        now = RandomState()
        start.restore()
        with unrecorded(), autocasts(casts), torch.set_grad_enabled(self.learn.training):
            output = self._output(call, may_drop=False)
        now.restore()
        return output

    def _record(self, output: Any, verdict: Verdict, size: int) -> None:
        "Get ready to record this batch's loss, and the gradient that it sends back, for later guesses."
        leaves = leaves_in(output)
        self._recording = Recording(tensors_in((output, self._whole.data)))
        copies = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in leaves]
        gradients: dict[int, Tensor] = {}
        self._call = RealCall(verdict, self._whole, size, copies, gradients)
        for place, each in enumerate(leaves):
            if isinstance(each, Tensor) and each.requires_grad:
                self._stack.enter_context(each.register_hook(partial(gradients.__setitem__, place)))

    def _begin_loss(self) -> None:
        if self._is_shared and not self._has_predicted:
            raise Refusal(
                "On several processes the learner must call the model as model(*xb). Do not override that call."
            )
        if self.engine.around_loss or self.engine.setup.rescale != "auto":
            self._around_loss.enter_context(swapped(self.learn, loss_func=self.engine.loss_function(self._whole)))
        if self._recording:
            self._around_loss.enter_context(self._recording)

    def _begin_backward(self) -> None:
        if self._is_shared or self.engine.processes.is_sharded:
            self._sums = self.router.new_sums(passes=1)
            self._around_backward.enter_context(self._sums.collecting())

    def _end_backward(self) -> None:
        self._around_backward.close()
        if self._sums:
            # Every process holds the whole gradient of the loss's own weights, and `joined_output` has made its part of
            # the model's count as often. So the mean over the processes is right.
            self.router.conclude(self._sums, 1 / self.router.replicas.count)
        self.engine.splitter.spare.give_back()
        recording, call, self._recording, self._call = self._recording, self._call, None, None
        if recording and call and call.gradients:
            self.router.guesser.learn(recording, self.learn.loss_grad, call)

    def _end_step(self) -> None:
        self._has_stepped = self.learn.training


PREDICTIONS_NOT_KEPT = (
    "A callback reads learn.pred after the optimizer's step, but the whole batch's predictions are so large that they "
    "were not kept. Read them in after_pred or after_loss, or pass MicroBatch(whole_loss=True) to keep them."
)


def _own_rows(pred: Any, rows: slice, samples: int) -> Any:
    def take(axis: Axis, leaf: Any) -> Any:
        is_even = axis.dim is not None and not isinstance(leaf, Later) and np.shape(leaf)[axis.dim] % samples == 0
        return axis.take(leaf, [*range(samples)][rows], samples) if is_even else leaf

    return map_leaves(take, axes_by_size([pred], [samples]), map_tensors(Tensor.detach, pred))


def teachers(learn: Learner) -> list[nn.Module]:
    "Return the frozen networks that the loss or a callback holds, such as a teacher or the VGG of a perceptual loss."
    owners = [learn.loss_func, *(each for each in learn.cbs if not is_ours(type(each)))]
    held = [each for owner in owners for each in (*getattr(owner, "__dict__", {}).values(), *_children(owner))]
    networks = [each for each in held if isinstance(each, nn.Module) and next(each.parameters(), None) is not None]
    own = set(all_modules(learn.model)) if networks else set()
    return [
        each
        for each in dict.fromkeys(networks)
        if each not in own and not any(x.requires_grad for x in each.parameters())
    ]


def _children(owner: Any) -> Iterable[nn.Module]:
    return owner.children() if isinstance(owner, nn.Module) else ()
