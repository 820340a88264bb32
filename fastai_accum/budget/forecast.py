"""Forecast the memory of a batch from dry runs on a few of its samples"""

import gc
import math
import random
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastai.torch_core import to_device

from fastai_accum.batch.rows import Batch, loaded
from fastai_accum.batchnorm.accumulate_batchnorm import AccumulateBatchNorm
from fastai_accum.batchnorm.exact import BatchNormOptions
from fastai_accum.batchnorm.window_norms import WindowNorms
from fastai_accum.budget.loading import cost_in, cost_of_loading, read_within
from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batch_size, for_dry_run
from fastai_accum.core.setup import Setup
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX
from fastai_accum.measure.dry_run import DryRun, same_shuffle_afterwards
from fastai_accum.measure.held import HeldMemory, LoadingCost
from fastai_accum.measure.peaks import PeakMemory
from fastai_accum.model.sizing import Sizing
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.text.padding import Sequences, count_positions
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.devices import training_device
from fastai_accum.utils.nests import tensors_in


class _SetSize(WindowCallback):
    "Sets the size in a dry run, which is to choose its route as if its batch were `scale` times as large."

    order, _counts_updates = 1000, False

    def __init__(self, size: int | None, scale: float, room: float) -> None:
        self._size, self._scale, self._room = size, scale, room

    def _sizing(self, engine: Engine) -> Sizing:
        sizing = Sizing(self._size)
        vars(sizing).update(scale=self._scale, room=lambda: self._room)
        return sizing

    def _setup(self, is_fit: bool) -> Setup:
        # One pass shows the memory of exact BatchNorm. Its solver would take whatever room there is.
        is_asked_for = bool(running(self.learn, AccumulateBatchNorm))
        norms = partial(WindowNorms, options=BatchNormOptions(is_asked_for, max_passes=1))
        return Setup(sizing=self._sizing, norms=norms)


def seeded_batch(learn: Learner, dl: Any, cost: LoadingCost, room: float) -> Any:
    "Return a batch of `dl`, or None if it has none. It is the same in every run of a script."
    with DryRun(learn, []), same_shuffle_afterwards(dl):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        own = for_dry_run(learn, dl)
        batches = read_within(iter(own), own, cost, room) if cost.sample_bytes else iter(own)
        return to_device(next(batches, None), training_device(learn))


_FEW = 4


class Stage:
    "Training or validation, as a plan for this `budget` sees it. Only a few samples of its batch are kept."

    def __init__(self, learn: Learner, budget: float, trains: bool) -> None:
        self.learn, self.budget, self.trains = learn, budget, trains
        self.dl = learn.dls.train if trains else next(iter(getattr(learn.dls, "loaders", ())[1:]), ())
        self.loading = cost_of_loading(self.dl, training_device(learn))
        with swapped(learn, training=True):
            self.resident = HeldMemory(learn, self.loading).resident()
        batch = self._load()
        self.samples, self.nbytes = (batch.samples, batch.nbytes) if batch else (0, 0)
        self.padding = likely_padding(batch) if batch and trains else None
        is_cut = batch and batch.samples > _FEW and batch.is_regular and batch.items_per_row == 1
        self._few = batch.take([*range(_FEW)]) if batch and is_cut else batch

    def _load(self) -> Batch | None:
        raw = seeded_batch(self.learn, self.dl, self.loading, self.budget - self.resident)
        gc.collect(1)
        return None if raw is None else loaded(raw, batch_size(self.dl))

    def run(
        self, callbacks: Sequence[Callback], ceiling: float, size: int | None, samples: int, copies: int = 1
    ) -> PeakMemory:
        "Return the memory of so many `samples`, which go through the model `size` at a time."
        few = cast(Batch, self._few)
        some = few.take([*range(samples)]) if samples < few.samples else few
        room, cost = (
            self.budget - self.resident - self.nbytes,
            cost_in(self.loading, self.samples, self.budget - self.resident),
        )
        sizing = [_SetSize(size, self.samples / some.samples, room)] * (size != 0)
        others = 0 if some is few else few.nbytes
        return PeakMemory(
            self.learn, [*callbacks, *sizing], ceiling - others, [(*some.xb, *some.yb)] * copies, cost, self.trains
        )

    def keep_whole(self) -> bool:
        "Go by the whole batch from now on, as for a loss that takes no other. Return False if that was so already."
        was_cut = cast(Batch, self._few).samples < self.samples
        self._few = self._load() if was_cut else self._few
        return was_cut

    @property
    def counts(self) -> tuple[int, int, int]:
        "The numbers of samples in a forecast's three runs."
        return (2, 3, _FEW) if cast(Batch, self._few).samples < self.samples else (self.samples,) * 3


def likely_padding(batch: Batch) -> tuple[int, Batch] | None:
    "Return the id that most rows end in a run of, if that fills a quarter of the batch, and the two rows that show it."
    tokens = next((each for each in tensors_in(batch.xb) if each.ndim == 2 and not each.is_floating_point()), None)
    if tokens is None or tokens.shape[1] < 2 or not len(ends := tokens[:, -1][tokens[:, -1] == tokens[:, -2]]):
        return None
    pad_idx = Counter(map(int, ends.tolist())).most_common(1)[0][0]
    with suppress(ValueError, RuntimeError):  # they are no sequences
        sequences = Sequences(batch)
        lengths = list(map(count_positions, sequences.spans(pad_idx, [DEFAULT_IGNORE_INDEX, pad_idx])))
        if sum(lengths) < 0.75 * batch.samples * sum(sequences.lengths):
            return pad_idx, batch.take([lengths.index(max(lengths)), lengths.index(min(filter(None, lengths)))])
    return None


Peaks: TypeAlias = dict[Hashable, float]


def _slopes(low: Peaks, high: Peaks, distance: int) -> Peaks:
    "Return by how much each kind of operation rises in one step, between two runs that lie `distance` apart."
    return {kind: max(0, high[kind] - low[kind]) / distance for kind in high.keys() & low.keys()} if distance else {}


def _along(peaks: Peaks, slopes: Peaks, steps: float) -> Peaks:
    return {kind: peak + steps * slopes.get(kind, 0) for kind, peak in peaks.items()}


class Forecast:
    "The peaks of a `stage` with these `callbacks`. They are about linear in the samples of the batch and of a micro-batch."

    def __init__(self, stage: Stage, callbacks: Sequence[Callback], ceiling: float) -> None:
        self.stage, self._callbacks, self._ceiling = stage, callbacks, ceiling
        self._runs: dict[tuple[int | None, int], Peaks] = {}
        self.warnings: set[str] = set()

    def _run(self, size: int | None, samples: int, copies: int = 1) -> Peaks:
        if (size, samples) not in self._runs:
            run = self.stage.run(self._callbacks, self._ceiling, size, samples, copies)
            self._runs[size, samples], self.warnings = run.peaks, self.warnings | run.warnings
        return self._runs[size, samples]

    def _for_all(self, size: int | None) -> Peaks:
        "Return the peaks of the whole batch at this `size`, from the first two runs."
        first, second, _ = self.stage.counts
        low = self._run(size, first)
        if None in low or None in (high := self._run(size, second)):
            return {None: math.inf}
        return low | _along(high, _slopes(low, high, second - first), self.stage.samples - second)

    def as_set(self, batches: int) -> Peaks:
        "Return the peaks of an update of so many `batches`, at the sizes that the user's callbacks set."
        self.stage.keep_whole()
        return self._run(0, self.stage.samples, batches)

    def whole(self) -> Peaks:
        "Return the peaks of the unsplit batch."
        return self._for_all(None)

    def split(self, size: int) -> Peaks:
        "Return the peaks with micro-batches of this `size`."
        least, (_, second, third) = self._for_all(1), self.stage.counts
        if size == 1 or None in least:
            return least
        low = self._run(1, second)
        if 2 * max(low.values()) - self.stage.resident > self._ceiling and is_fully_sharded(self.stage.learn.model):
            return {None: math.inf}  # the other processes would wait for one that has been stopped
        if None in (high := self._run(2, third)):
            return high
        by_batch = _slopes(self._run(1, self.stage.counts[0]), low, second - self.stage.counts[0])
        slopes = _slopes(_along(low, by_batch, third - second), high, 1)
        return high | _along(least, slopes, size - 1)
