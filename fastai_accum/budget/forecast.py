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
from fastai_accum.model.verdicts import forget_tests
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.text.padding import Sequences, count_positions
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.devices import training_device
from fastai_accum.utils.errors import OverBudget
from fastai_accum.utils.nests import tensors_in


class _SetSize(WindowCallback):
    "Sets the size in a dry run, which is to choose its route as if its batch were `scale` times as large."

    order, _counts_updates = 1000, False

    def __init__(self, size: int | None, scale: float, room: float | None) -> None:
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
        # Whether a few samples stand for the batch.
        self.is_cut = bool(batch and batch.samples > _FEW and batch.is_regular and batch.items_per_row == 1)
        self.kept = batch.take([*range(_FEW)]) if batch and self.is_cut else batch  # with None, it is loaded again

    def _load(self) -> Batch | None:
        raw = seeded_batch(self.learn, self.dl, self.loading, self.budget - self.resident)
        gc.collect(1)
        return None if raw is None else loaded(raw, batch_size(self.dl))

    def run(
        self, callbacks: Sequence[Callback], ceiling: float, size: int | None, samples: int, copies: int
    ) -> PeakMemory:
        "Return the memory of so many `samples`, run `size` at a time. With a size of 0, the callbacks decide."
        if self.kept is None or self.kept.samples < samples:
            self.kept = cast(Batch, self._load())
            self.kept = self.kept.take([*range(_FEW)]) if self.is_cut else self.kept
        some = self.kept.take([*range(samples)]) if samples < self.kept.samples else self.kept
        room, batches = self.budget - self.resident, [(*some.xb, *some.yb)] * copies
        sizing = [_SetSize(size, self.samples / some.samples, max(0, room - self.nbytes) or None)] * (size != 0)
        ceiling -= self.kept.nbytes * (some is not self.kept)
        cost = cost_in(self.loading, self.samples, room)
        if copies > 1:  # the large batch before is held too, and the meter sees this one being joined
            cost = cost._replace(peak=max(copies, cost.peak) + copies, kept=cost.kept + copies - 2)
        return PeakMemory(self.learn, [*callbacks, *sizing], ceiling, batches, cost, self.trains)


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


def _along(low: Peaks, high: Peaks, steps: int, least: float) -> Peaks:
    "Return the peaks so many `steps` beyond `high`, which is one step beyond `low`. Each step adds `least` or more."
    rising = {kind: peak + steps * max(least, peak - low.get(kind, peak)) for kind, peak in high.items()}
    # Only the first run has tested the model.
    return rising | {kind: max(peak + (steps + 1) * least, rising.get(kind, 0)) for kind, peak in low.items()}


class Forecast:
    "The peaks of a `stage` with these `callbacks`. They are about linear in the batch size and the micro-batch size."

    def __init__(self, stage: Stage, callbacks: Sequence[Callback]) -> None:
        self.stage, self._callbacks = stage, callbacks
        self.ceiling = math.inf  # a dry run that would go over it raises `OverBudget`
        self._runs: dict[tuple[int | None, int], Peaks] = {}  # those that have ended
        self.warnings: set[str] = set()
        self.to_come = 0  # the bytes of gradients and optimizer state that this stage will leave to the others

    def _run(self, size: int | None, samples: int, copies: int = 1) -> Peaks:
        if (size, samples) not in self._runs:
            if size == 0 or (size == 1 and samples == (2 if self.stage.is_cut else self.stage.samples)):
                forget_tests(self.stage.learn.model)  # the test takes memory too
            run = self.stage.run(self._callbacks, self.ceiling, size, samples, copies)
            self.warnings |= run.warnings
            if None in run.peaks:
                raise OverBudget
            self._runs[size, samples], self.to_come = run.peaks, run.to_come
        return self._runs[size, samples]

    def as_set(self, batches: int) -> Peaks:
        "Return the peaks of an update of so many `batches`, at the sizes that the user's callbacks set."
        self.stage.is_cut = False
        return self._run(0, self.stage.samples, batches)

    def _with_samples(self, size: int | None, samples: int) -> Peaks:
        "Return the peaks of a batch of so many `samples`, at this `size`."
        stage = self.stage
        if not stage.is_cut:
            return self._run(size, stage.samples)
        along = partial(_along, least=2 * stage.nbytes / stage.samples)
        low, high = self._run(size, 2), self._run(size, 3)
        # Some models reach their steady state only in a third micro-batch, so a steep rise gets another look.
        if size and max(along(low, high, stage.samples - 3).values()) > 1.1 * max(high.values()) + 2 * stage.nbytes:
            return along(along(low, high, 0), self._run(size, _FEW), samples - _FEW)
        return along(low, high, samples - 3)

    def at(self, size: int | None) -> Peaks:
        "Return the peaks with micro-batches of this `size`, or with None those of the unsplit batch."
        least = self._with_samples(size and 1, self.stage.samples)
        if size is None or size == 1:
            return least
        low = self._with_samples(1, few := _FEW if self.stage.is_cut else self.stage.samples)
        if is_fully_sharded(self.stage.learn.model) and 2 * max(low.values()) - self.stage.resident > self.stage.budget:
            raise OverBudget  # the other processes would wait for one that has been stopped
        # The model's test takes a few samples, whatever the size.
        high = {kind: x for kind, x in self._run(2, few).items() if not isinstance(kind, tuple) or kind[1] == "run"}
        rise = {kind: max(0, peak - low.get(kind, peak)) for kind, peak in high.items()}
        return least | {kind: least.get(kind, peak) + (size - 1) * rise[kind] for kind, peak in high.items()}
