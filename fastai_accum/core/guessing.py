"""Guess the gradient that will reach the model's output, to save the second forward pass"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.batch.axes import Axis, Rows, index_for
from fastai_accum.batch.rows import Batch
from fastai_accum.loss.recording import Recording, Slot, Step, replay
from fastai_accum.loss.terms import Count, nonzero
from fastai_accum.model.examination import Verdict
from fastai_accum.model.node import Guess, matching_factor
from fastai_accum.model.outputs import Weighted, numbers_in
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.nests import leaves_in, map_leaves, tensors_in
from fastai_accum.utils.snapshot import leaving_no_trace
from fastai_accum.utils.tolerances import wide_dtype
from fastai_accum.utils.torch_private import DisableTorchFunction, DisableTorchFunctionSubclass, tree_leaves
from fastai_accum.utils.trials import is_random


class NumbersGuess:
    "The guess that the loss is the model's own: the sum of the numbers that it returns, and nothing else."

    is_strict = False  # it learns nothing from earlier batches

    def __init__(self, scale: Count, pieces: float, told: Callable[[bool], None]) -> None:
        self._scale, self._pieces, self.told = scale, pieces, told
        self._expected: Count | None = None

    def gradients(self, piece: Batch, output: Any) -> list[Tensor | None] | None:
        seeds: dict[int, Tensor] = {}
        for number in numbers_in(output):
            if number.counts is not None and self._expected is None:
                self._expected = expected_count(number.counts[0], piece) * self._pieces
            seeds[id(number.total)] = (
                torch.ones_like(number.total)
                * self._scale
                / (1 if number.counts is None else cast(Count, self._expected))
            )
        return [seeds.get(id(each)) for each in tensors_in(output)]


def expected_count(count: Count, piece: Batch) -> Count:
    "Return what each piece is likely to divide by. Few targets count as more, or float16 would overflow."
    if not isinstance(count, Tensor):
        return nonzero(count)
    ids = [each.numel() for each in tensors_in((piece.yb, piece.xb)) if each.dtype == torch.int64]
    return (count + (count == 0)).to(wide_dtype(count)).clamp(min=next(iter(ids), 0) / 16)


class Replay(NamedTuple):
    "The calls by which the loss came from the prediction and the batch, in an earlier update."

    steps: list[Step]
    inputs: list[Slot]
    loss: Slot
    samples: int
    is_random: bool


class ReplayedGuess:
    "The gradient that a `Replay` gives each piece's output, with the targets of the whole `batch`."

    def __init__(
        self, earlier: Replay, axes: Any, batch: Batch, first_row: int, is_strict: bool, told: Callable[[bool], None]
    ):
        self._earlier, self._axes, self._batch, self._first_row = earlier, axes, batch, first_row
        self.is_strict, self.told = is_strict, told
        self._data = tensors_in(batch.data)

    def gradients(self, piece: Batch, output: Any) -> list[Tensor | None] | None:
        with may_fail(even_for_memory=True), DisableTorchFunctionSubclass():
            return self._gradients(piece, output)
        self.told(False)
        return None

    def _gradients(self, piece: Batch, output: Any) -> list[Tensor | None]:
        earlier, samples, tensors = self._earlier, self._batch.samples, tensors_in(output)
        places = torch.arange(samples, device=tensors[0].device)
        own = places[self._first_row :][index_for(places, cast(Rows, piece.rows))]
        # The other pieces' rows are filled with copies. If the loss adds up, their values do not matter.
        spread, found = torch.zeros_like(places).index_copy_(0, own, places[: piece.samples]), []

        def whole(axis: Axis, leaf: Any) -> Any:
            if isinstance(leaf, Weighted):
                return leaf.value(leaf.total.dtype).detach()
            if not isinstance(leaf, Tensor):
                return leaf
            filled = axis.take(leaf.detach(), cast(Any, spread), piece.samples)
            found.extend([(axis, leaf, filled.requires_grad_())] if leaf.requires_grad else [])
            return filled

        inputs = [*tensors_in(map_leaves(whole, self._axes, output)), *self._data]
        with torch.enable_grad(), leaving_no_trace() if earlier.is_random else nullcontext():
            given = dict(zip(earlier.inputs, inputs, strict=True))
            loss = replay(earlier.steps, given, [earlier.loss], (earlier.samples, samples))[earlier.loss]
            gradients = torch.autograd.grad(loss, [filled for *_, filled in found], allow_unused=True)
        seeds = {
            id(leaf): axis.take(each, cast(Any, own), samples).reshape(leaf.shape)
            for (axis, leaf, _), each in zip(found, gradients, strict=True)
            if each is not None
        }
        return [seeds.get(id(each)) for each in tensors]


class RealCall(NamedTuple):
    "What a real call of the loss was given, and the gradient that it sent back."

    verdict: Verdict
    batch: Batch
    size: int  # of a piece
    leaves: list[Any]  # of the model's output
    gradients: dict[int, Tensor]  # by the leaf's place


_CHEAP = 2**20  # bytes of work that a replay may always take


class Guesser:
    "Makes the guesses of one fit, and stops making them where they do not pay."

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._earlier: Replay | None = None
        self._has_own_loss = True  # until a guess that it has turns out wrong
        self._misses = self._rest = 0  # in a row, and the updates for which it does not try

    def guess(self, verdict: Verdict, batch: Batch, first_row: int, scale: Count, pieces: float) -> Guess | None:
        "Return the guess for this `batch`, or None."
        if verdict.has_numbers and self._has_own_loss:
            return NumbersGuess(scale, pieces, lambda was_right: setattr(self, "_has_own_loss", was_right))
        self._rest = max(0, self._rest - 1)
        return self._earlier and ReplayedGuess(
            self._earlier, verdict.axes, batch, first_row, self._is_strict, self._told
        )

    def _told(self, was_right: bool) -> None:
        self._misses = 0 if was_right else self._misses + 1
        if not was_right:
            self._earlier, self._rest = None, 2 ** min(self._misses - 1, 10)

    @property
    def wants_recording(self) -> bool:
        return self._earlier is None and not self._rest

    def learn(self, recording: Recording, loss: Tensor, call: RealCall) -> None:
        "Keep the `recording` of a real call for the next updates, if it would have guessed that call's gradient."
        with DisableTorchFunction():
            steps = recording.steps_for([slot := recording.slot_of(loss)])
            holds_graph = any(
                isinstance(x, Tensor) and x.grad_fn for step in steps for x in tree_leaves(step.arguments)
            )
        is_costly = recording.work > max(_CHEAP, call.verdict.saved_bytes * call.size)
        if slot and not (recording.obstacle or holds_graph or is_costly):
            earlier = Replay(
                steps, recording.inputs, slot, call.batch.samples, any(is_random(x.function) for x in steps)
            )
            with may_fail(even_for_memory=True):
                self._earlier = earlier if self._would_have_guessed(earlier, call) else None
        if self._earlier is None:
            self._told(False)

    def _would_have_guessed(self, earlier: Replay, call: RealCall) -> bool:
        axes, samples, guessed, true = leaves_in(call.verdict.axes), call.batch.samples, list[Any](), list[Any]()
        guess = ReplayedGuess(earlier, axes, call.batch, 0, self._is_strict, noop)
        for rows in [*range(min(call.size, samples - 1))], [samples - 1]:  # two pieces must agree on the factor
            output = [
                axis.take(x, rows, samples) if isinstance(x, Tensor) else None
                for axis, x in zip(axes, call.leaves, strict=True)
            ]
            guessed += guess.gradients(Batch((), (), len(rows), rows=rows), output) or ()
            true += [
                axes[place].take(call.gradients[place], rows, samples) if place in call.gradients else None
                for place, each in enumerate(output)
                if each is not None
            ]
        is_by_rows = all(axes[place].dim is not None for place in call.gradients)
        return is_by_rows and matching_factor(guessed, true, self._is_strict) is not None
