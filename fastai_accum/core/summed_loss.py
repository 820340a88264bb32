"""Take each piece through the model and the loss, and weigh it by what its loss divides by"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.batch.axes import Axis
from fastai_accum.batch.rows import Batch
from fastai_accum.core.batches import joined_predictions, show
from fastai_accum.core.events import LOSS_EVENTS
from fastai_accum.core.objective import NOT_ONE_NUMBER
from fastai_accum.core.tallies import OneCount, ReadCounts
from fastai_accum.core.whole_loss import PREDICTIONS_NOT_KEPT
from fastai_accum.loss.reading import RecordedLoss
from fastai_accum.loss.terms import Count, total, weighed
from fastai_accum.model.later import Later
from fastai_accum.model.outputs import Added, CannotSplit, are_proportional, finished, numbers_in
from fastai_accum.model.passes import Passes
from fastai_accum.model.sums import GradientSums
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.deferred import Deferred, own_copy
from fastai_accum.utils.devices import autocast_dtype, autocasts, resume_autocast
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.fastai_private import BACKWARD
from fastai_accum.utils.nests import map_leaves, map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import Snapshot
from fastai_accum.utils.torch_private import DisableTorchFunction

if TYPE_CHECKING:
    from fastai_accum.core.router import Router


class _Done(NamedTuple):
    "What is kept of a piece until the update's weights are known."

    piece: Batch
    shown: dict[str, Tensor]  # its loss, and the numbers that the loss function keeps on itself
    again: Callable[[list[float]], list[Tensor]] | None  # it returns the loss to train on and the one to show


class SummedLoss:
    "One update, whose pieces each go through the model, the loss and the callbacks around that."

    def __init__(self, router: "Router", passes: Passes, pieces: float) -> None:
        self.router, self.engine, self.learn, self.passes = router, router.engine, router.learn, passes
        count = pieces * router.replicas.count
        self._tally: Any = ReadCounts(router, count) if router.records_loss else OneCount(router, count)
        self._device = self.engine.device
        self._pieces, self._autocast = pieces, autocast_dtype(self._device)
        self._done: list[_Done] = []
        self._held: list[Any] = []  # every piece's output, where BatchNorm needs all their gradients at once
        self._counts: list[list[Tensor | None]] = []  # of the numbers that the model returns
        self._sums: GradientSums | None = None
        self.has_called_loss = False

    @property
    def wants_uneven_pieces(self) -> bool:
        "Whether a piece should be cut in two, which tells `total / 4` from `total / len(x)`."
        return bool(self._tally.is_recorded and self.router.has_users_code and self.router.is_exact)

    @contextmanager
    def running(self) -> Iterator[None]:
        "Add the pieces within this block. After it, the gradient and the loss are those of the whole update."
        is_held, splitter = self.passes.statistics.is_exact, self.engine.splitter
        if is_held:
            self._held = splitter.run(self.passes)
        else:
            self.passes.settle()
        if self.learn.training:
            self._sums = self.router.new_sums(1 if is_held else self._pieces, has_own_node=is_held)
        is_summing = self.router.is_summing or self.learn.training
        with self._sums.collecting() if self._sums else nullcontext(), swapped(self.router, is_summing=is_summing):
            yield
            if not is_held:
                self.passes.end_forward()
            self._check_numbers()
            factor, weights = self._tally.settle()
            shown = self._again(weights) if factor is None or is_held else self._shown([each[0] for each in weights])
        if self._sums:
            self.router.conclude(self._sums, factor := 1 if factor is None or is_held else factor)
            if not is_held:
                self.passes.statistics.end_backward(factor)
        self._show(shown)

    def add_batch(self, batch: Batch, pieces: list[Batch], keeps_predictions: bool) -> None:
        "Add the `pieces` of one of the loader's batches, and then show the callbacks all of it again."
        learn, preds, ybs, losses = self.learn, list[Any](), [], []
        if len(pieces) == 1 and pieces[0] is batch:
            return self.add(batch)
        try:
            for piece in pieces:
                self.add(piece)
                losses.append(weighed(self._done[-1].shown["loss"], piece.samples / piece.chunks / batch.samples))
                size = (
                    bytes_in(tensors_in(learn.pred)) * len(pieces) * self.engine.splitter.sizing.scale
                    if not preds
                    else 0
                )
                if preds or (piece is pieces[0] and (keeps_predictions or size <= SMALL_PREDICTIONS)):
                    preds.append(map_tensors(own_copy, learn.pred))
                    ybs.append(learn.yb)
            last = learn.pred
        finally:
            show(learn, batch, pred=None)
        is_chunked = pieces[0].chunks > 1
        pred = joined_predictions(preds, pieces, is_chunked) if preds else map_tensors(partial(_not_kept, batch), last)
        vars(learn).update(pred=pred, loss=total(losses).to(self._done[-1].shown["loss"].dtype))
        if ybs and ybs[0] is not pieces[0].yb and pieces[0].padded is noop:  # a callback has changed the targets
            learn.yb = joined_predictions(ybs, pieces, is_chunked) or batch.yb

    def add(self, piece: Batch) -> None:
        "Take one piece forward and, unless that must wait, backward."
        learn, passes, index = self.learn, self.passes, len(self._done)
        show(learn, piece, pred=None, loss_grad=None)
        resume_autocast(self._device, self._autocast)
        start = passes.snapshot() if self._tally.is_recorded and self._tally.may_repeat and not self._held else None
        output = self._finished(self._held[index] if self._held else passes.first_run(index, piece))
        with torch.enable_grad():  # in validation too, only a graph tells what the loss divides by
            output = output if learn.training else map_tensors(with_graph, output)
            given = _with_output(piece, output, passes.verdict.axes) if self._tally.is_recorded else None
            recorded = RecordedLoss(tensors_in(given.data)) if given else None
            learn.pred, held = output, output if self._held else None
            del output
            loss = self._take_loss(piece, recorded.recording if recorded else nullcontext())
            again = self._for_later(index, piece, recorded, start, held, loss)
            with autocasts({self._device.type: self._autocast}) if recorded else nullcontext():
                weight = (
                    self._tally.weight_from(recorded, loss, piece, given)
                    if recorded
                    else self._tally.weight(loss, piece)
                )
        self._done.append(_Done(piece, self._numbers_shown(), again))
        del given, recorded
        if self._sums and not self._held and (isinstance(weight, Tensor) or weight):
            self._go_backward(weighed(loss, weight), piece)
        vars(learn).update(pred=map_tensors(Tensor.detach, learn.pred), loss=learn.loss.detach(), loss_grad=None)

    def _finished(self, output: Any) -> Any:
        if not self.passes.verdict.has_numbers:
            return output
        self._counts.append([each.counts for each in numbers_in(output)])
        return finished(self.passes.verdict.axes, output)

    def _take_loss(self, piece: Batch, recording: Any) -> Tensor:
        "Do what fastai does from the prediction up to the backward pass, and return the loss."
        learn, events, self.has_called_loss = self.learn, self.engine.events, True
        with swapped(events, within=dict.fromkeys(LOSS_EVENTS, lambda _: recording)):
            events.fire("after_pred")
            loss_func = self.engine.loss_function(piece)
            with recording:
                learn.loss_grad = loss_func(learn.pred, *learn.yb)
                learn.loss = learn.loss_grad.clone()
            events.fire("after_loss")
            if learn.training:
                events.fire("before_backward")
        if (loss := learn.loss_grad if learn.training else learn.loss).numel() != 1:
            raise Refusal(NOT_ONE_NUMBER)
        return loss

    def _go_backward(self, loss: Tensor, piece: Batch) -> None:
        self.learn.loss_grad = loss
        cast(GradientSums, self._sums).add(getattr(self.learn, BACKWARD), piece.samples)

    def _numbers_shown(self) -> dict[str, Tensor]:
        "Return the loss, and the numbers that the loss function keeps on itself, which `LossMetrics` reads."
        kept = getattr(self.learn.loss_func, "__dict__", {}) if self.router.has_users_code else {}
        numbers = {name: x.detach() for name, x in kept.items() if isinstance(x, Tensor) and not x.ndim and x.grad_fn}
        return numbers | {"loss": self.learn.loss.detach()}

    def _for_later(
        self, index: int, piece: Batch, recorded: RecordedLoss | None, start: Snapshot | None, held: Any, loss: Tensor
    ) -> Any:
        "Return a function that gives the piece's loss again with each term scaled, if that may be needed."
        if recorded is None or (start is None and held is None):
            both = loss, self.learn.loss.detach()
            return None if held is None else lambda _: both
        with DisableTorchFunction():
            wanted = list(map(recorded.recording.slot_of, (loss, self.learn.loss)))

        def again(ratios: list[float]) -> list[Tensor]:
            if start:
                start.restore()
            with autocasts({self._device.type: self._autocast}):
                output = held if start is None else finished_if_needed(self.passes, self.passes.run(index, piece))
                return recorded.weighed(tensors_in((output, piece.data)), ratios, wanted)

        return again

    def _check_numbers(self) -> None:
        "Raise unless one weight for each piece suits all the terms of the model's own loss."
        several = [own for own in zip(*self._counts, strict=False) if own[0] is not None and len(own[0]) > 1]
        for own in several if self.router.is_exact else ():
            everyones = self.router.replicas.exchange_tensors(list(own), self._device)
            if not are_proportional(list(chain(*everyones))):
                raise CannotSplit("its loss has terms that divide by different counts")

    def _shown(self, weights: Sequence[Count]) -> dict[str, Tensor]:
        names = set.intersection(*(set(each.shown) for each in self._done)) if self._done else ()
        return {
            name: total([weighed(each.shown[name], weight) for each, weight in zip(self._done, weights, strict=True)])
            for name in names
        }

    def _again(self, weights: list[list[Any]]) -> dict[str, Tensor]:
        "Go backward with each term's true weight. The user's code is not called again: its calls are replayed."
        now, losses, values = self.passes.snapshot(), [], []
        if self._sums and not self._held:
            self._sums.start_again()
            self.passes.statistics.start_again()
        for done, own in zip(self._done, weights, strict=True):
            # What does not depend on the batch must count once, so it goes by the samples.
            share = (
                done.piece.samples / self._tally.samples * (not self.router.is_spare)
                if self._tally.is_recorded
                else own[0]
            )
            loss, value = cast(Any, done.again)(
                [each / share if share else 0 for each in own] if self._tally.is_recorded else []
            )
            values.append(weighed(value.detach(), share))
            if self._held:
                losses.append(weighed(loss, share))
            elif self._sums and loss.requires_grad:
                self._go_backward(weighed(loss, share), done.piece)
        now.restore()
        if self._sums and losses:
            self._go_backward(total(losses), self._done[0].piece)
        return self._shown([each[0] for each in weights]) | {"loss": total(values)}

    def _show(self, shown: dict[str, Tensor]) -> None:
        replicas, like = self.router.replicas, self._done[-1].shown["loss"] if self._done else torch.zeros(())
        parts = replicas.exchange_tensors(shown.pop("loss", like * 0), self._device)
        self.learn.loss = self.learn.loss_grad = total(parts).to(like.dtype)
        getattr(self.learn.loss_func, "__dict__", {}).update(shown if replicas.count == 1 else {})


SMALL_PREDICTIONS = 2**20  # bytes. These are kept even if nothing is known to read them


def finished_if_needed(passes: Passes, output: Any) -> Any:
    return finished(passes.verdict.axes, output) if passes.verdict.has_numbers else output


def with_graph(tensor: Tensor) -> Tensor:
    "Return a prediction from validation as the start of a graph, from which the loss's terms can be read."
    return (
        tensor.detach().requires_grad_().view_as(tensor)
        if tensor.is_floating_point() and tensor.ndim and not isinstance(tensor, Deferred)
        else tensor
    )


def _with_output(piece: Batch, output: Any, axes: Any) -> Batch:
    "Return a batch of all that the loss may use, with the model's output as its first input."
    given = replace(piece, xb=(output, *piece.xb), known_axes=None)
    if axes is not None:
        given.known_axes = (
            (map_leaves(lambda x: Axis(None) if isinstance(x, Added) else x, axes), *piece.axes[0]),
            piece.axes[1],
        )
    return given


def _not_kept(batch: Batch, last: Tensor) -> Tensor:
    def refuse() -> Tensor:
        raise ValueError(PREDICTIONS_NOT_KEPT)

    shape = (batch.samples, *last.shape[1:]) if last.ndim else ()
    return Later(torch.empty(shape, dtype=last.dtype, device="meta"), last.device, refuse)
