"""Put the loader's batches together into the batches of updates"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch

from fastai_accum.batch.axes import readings
from fastai_accum.batch.rows import Batch, cut_rows, join_batches, slices
from fastai_accum.core.loaders import BatchPlace, batch_size, batches_in, listed_batch_sizes
from fastai_accum.core.setup import Size
from fastai_accum.loss.terms import labelled
from fastai_accum.model.recurrent import recurrent_cores
from fastai_accum.model.verdicts import forget_tests
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import free_memory
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import split_batch
from fastai_accum.utils.messages import plural
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.trials import SMALL

if TYPE_CHECKING:
    from fastai_accum.core.engine import Engine


@dataclass
class Update:
    "What goes into one optimizer step, and what is known of it before any callback has acted."

    told: int | None  # its samples, by the loader
    batch: Batch | None = None  # if it differs from the one that the loader has yielded
    size: int | None = None  # of the largest of the loader's batches that have been joined
    ahead: list[Batch] = field(default_factory=list)  # the batches that have been read, if they go one by one
    rest: Iterator[Batch] = field(default_factory=lambda: iter(()))  # and those that have not
    why_apart: str = ""  # why they have not been joined
    expected: float = 1  # about how many they are
    batches: int = 1  # that have been taken from the loader
    is_spare: bool = False  # whether this process has only samples that the others have too
    has_repeats: bool = False  # on any process


Loaded: TypeAlias = tuple[Any, BatchPlace]


class Updates:
    "Makes an update of each of the loader's batches."

    has_no_fixed_size = False

    def __init__(self, engine: "Engine") -> None:
        self.engine, self.learn, self.replicas = engine, engine.learn, engine.replicas

    def check(self) -> None:
        "Raise or warn before a fit."

    def per_epoch(self, dl: Any) -> int | None:
        "Return the number of updates in an epoch on `dl`, or None if that cannot be known ahead."
        return batches_in(dl)

    def batches_per_update(self, dl: Any) -> int | None:
        "Return how many batches make a full update, or None if that varies."
        return 1

    def describe_size(self) -> str | None:
        return None

    def _read(self, loaded: Loaded, update: Update) -> Batch | None:
        "Return the samples of a loader's batch that count, on the model's device."
        batch = self.engine.router.read(*split_batch(self.learn, loaded[0]), loaded[1].told)
        real, has_repeats = self.engine.processes.real_part(batch, loaded[1])
        update.has_repeats |= has_repeats
        update.batch = update.batch or batch
        return real

    def of(self, batches: Iterator[Loaded]) -> Iterator[Any]:
        "Yield one of the `batches` for each update, having told the engine what that update holds."
        for loaded in batches:
            update = Update(loaded[1].told)
            if self.replicas.count > 1 and not self.engine.is_aside:
                real = self._read(loaded, update)
                update.is_spare, update.batch = real is None, real if update.has_repeats else None
                update.told = round(real.samples * real.items_per_row) if update.batch and real else update.told
            self.engine.update = update
            yield loaded[0]


_MANY_BYTES = 2**26


class GatheredUpdates(Updates):
    "Makes each update of as many batches as hold `size` of `unit`, and joins them where that is possible."

    def __init__(self, engine: "Engine", unit: str, size: Size) -> None:
        super().__init__(engine)
        self.unit, self.schedule, self.size = unit, size if callable(size) else None, 1 if callable(size) else size
        self.has_no_fixed_size = unit == "n_tokens" or callable(size)
        self._steps: tuple[Any, int | None] = None, None  # a loader, and how much of `unit` one round of it holds

    def follow_schedule(self, progress: float) -> None:
        if self.schedule:
            size: Any = self.schedule(min(progress, 1.0))
            if not hasattr(size, "__float__") or not 0 < (size := float(size)) < math.inf:
                raise ValueError(
                    f"The schedule for {self.unit} gave {size} at {progress:.0%} of the fit. It must stay above 0."
                )
            self.size = max(1, round(size))

    def _amount(self, batches: int, samples: int, tokens: int) -> int:
        return {"n_batches": batches, "n_samples": samples, "n_tokens": tokens}[self.unit]

    def _step_of(self, dl: Any) -> int | None:
        if self._steps[0] is not dl:
            amounts = self.replicas.exchange(self._amount(1, batch_size(dl) or 0, 0))
            self._steps = dl, sum(amounts) if all(amounts) else None
        return self._steps[1]

    def batches_per_update(self, dl: Any) -> int | None:
        return math.ceil(self.size / step) if (step := self._step_of(dl)) and not self.has_no_fixed_size else None

    def describe_size(self) -> str | None:
        return f"{self.unit}={'a schedule' if self.schedule else self.size}"

    def per_epoch(self, dl: Any) -> int | None:
        if per_update := self.batches_per_update(dl):
            return math.ceil(batches_in(dl) / per_update)
        if self.has_no_fixed_size or None in (sizes := self.replicas.exchange(listed_batch_sizes(dl))):
            return None
        updates = gathered = 0
        for step in map(sum, zip(*sizes, strict=False)):
            updates += gathered == 0
            gathered = 0 if gathered + step >= self.size else gathered + step
        return updates

    def check(self) -> None:
        self.follow_schedule(1.0)
        if self.schedule or not (step := self._step_of(self.learn.dls.train)):
            return
        count, given = self.replicas.count, f"{self.unit}={self.size}"
        name = "the batch size" if count == 1 else f"one batch from each of the {count} processes"
        if self.size < step:
            split = f"To split each batch instead, use MicroBatch({self.size})."
            fix = split if count == 1 else f"It is the total over all processes, so give at least {step}."
            raise ValueError(f"{given} is smaller than {name} ({step}), so nothing would accumulate. {fix}")
        if self.size % step:
            self.engine.warnings.once(
                "rounding",
                f"{given} is not a multiple of {name} ({step}), so each update is rounded up to "
                f"{step * math.ceil(self.size / step)} {self.unit.removeprefix('n_')}. Give a multiple of {step}.",
            )

    def _members(self, first: Loaded, batches: Iterator[Loaded], update: Update) -> Iterator[Batch]:
        "Yield the batches of one update. No batch of the next one is read."
        amount, update.batches = 0.0, 0
        step = self._step_of(self.learn.dl) if self.replicas.count > 1 and not self.engine.is_aside else None
        for loaded in chain([first], batches):
            batch, update.batches = self._read(loaded, update), update.batches + 1
            own = self._amount_in(batch, loaded[1].told) if batch else 0
            amount += step or sum(self.replicas.exchange(own))
            update.expected = math.ceil(self.size * update.batches / (amount or self.size))
            yield from filter(None, [batch])
            if amount >= self.size:
                return

    def _amount_in(self, batch: Batch, told: int | None) -> float:
        if self.unit == "n_tokens":
            return float(
                labelled(batch.yb[:1], ignored=self.engine.ignored_target)
                if tensors_in(batch.yb)[0].dtype == torch.int64
                else (tensors_in(batch.yb)[0] != self.engine.ignored_target).sum()
            )
        # A dataset whose items are whole batches is often loaded one at a time. Two rows may be a pair.
        is_unclear = batch.samples > 2 if told == 1 else told is None and not readings(batch.xb, batch.yb)[0].is_regular
        if self.unit == "n_samples" and is_unclear:
            doubt = (
                f"loads one item at a time, but this item has {batch.samples} rows"
                if told
                else "has no batch size, and the tensors in its batches differ in length"
            )
            self.engine.warnings.once(
                "count of samples",
                f"The loader {doubt}. This batch is counted as {plural(told or batch.samples, 'sample')}, which may be "
                "wrong and would change the size of each update. Count batches instead, with "
                "AccumulateGradients(n_batches=...).",
            )
        return self._amount(1, told or batch.samples, 0)

    def of(self, batches: Iterator[Loaded]) -> Iterator[Any]:
        for first in batches:
            self.follow_schedule(getattr(self.learn, "pct_train", 0))
            update = self.engine.update = Update(None)
            update.rest = self._members(first, batches, update)
            update.why_apart = self._read_ahead(update)
            if not update.ahead:
                update.ahead, update.is_spare = [cast(Batch, update.batch)], True
            update.batch, update.size = None, max(each.samples for each in update.ahead)
            if not update.why_apart:
                update.expected, (update.batch, update.why_apart) = len(update.ahead), self._joined(update.ahead)
            update.why_apart = next(filter(None, self.replicas.exchange(update.why_apart)), "")
            if update.batch and not update.why_apart:
                update.ahead, update.told = [], round(update.batch.samples * update.batch.items_per_row)
            raw, first = first[0], cast(Any, None)
            del update
            yield raw

    def _read_ahead(self, update: Update) -> str:
        "Read the update's batches, as far as they are needed and fit. Return why they are not to be joined, if so."
        norms, size = self.engine.splitter.norms, 0
        is_streamed = not self.engine.is_exact and self.replicas.count == 1 and not norms.layers_in(self.learn.model)
        for batch in update.rest:
            update.ahead.append(batch)
            if is_streamed:
                break
            is_large = (size := size + batch.nbytes) > _MANY_BYTES and self.replicas.count == 1
            if is_large and 4 * size > free_memory(self.engine.device) and not norms.is_exact_in(self.learn.model):
                return "the batches are too large to hold together"
        return "" if self.engine.is_exact else "AccumulateGradients has exact=False"

    def _joined(self, batches: list[Batch]) -> tuple[Batch | None, str]:
        "Return the large batch, or else why there is none."
        router = self.engine.router
        if len(batches) == 1 and not self.engine.setup.chunks:
            return batches[0], ""
        if self.engine.setup.chunks or any(is_a(each, "AWD_LSTM") for each in recurrent_cores(self.learn.model)):
            return None, "the model carries its state from one batch to the next"
        with may_fail() as failure:
            if all(each.is_regular and each.items_per_row == 1 for each in batches) and router.cut is cut_rows:
                whole = join_batches(batches)
            else:
                return None, "the batches do not have one row for each sample"
        if failure.name:
            return None, "the batches differ in shape"
        if whole.nbytes > SMALL:  # views let the loader's own batches go
            batches[:] = map(whole.take, slices([each.samples for each in batches]))
        router.look_at_code(whole)
        if self.engine.processes.is_sharded or router.is_watched:
            return whole, ""
        self.engine.splitter.sizing.size = max(each.samples for each in batches)
        # Checkpoints are placed later, so the graph of a loader's batch may not fit yet.
        with swapped(self.engine.splitter.sizing, size=1) if self.engine.setup.recomputes else nullcontext():
            verdict = router.tested(whole).verdict
        if verdict.has_failed:  # a callback may have to prepare the batch, or the model takes only the loader's size
            with swapped(router, cut=None):
                if not router.tested(batches[0]).verdict.has_failed:
                    return None, "the model takes only the loader's batch size"
            forget_tests(self.learn.model)
        if verdict.carried:
            return None, "the model carries its state from one batch to the next"
        if not verdict.obstacle and router.is_too_large(verdict, whole) and not router.has_norms:
            return None, "the outputs are too large to hold for the whole batch"
        return whole, ""
