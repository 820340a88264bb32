"""Climb a fixed ladder of ways to save memory, and take the first that fits"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L
from torch import nn

from fastai_accum.budget.forecast import Forecast, Peaks, Stage
from fastai_accum.checkpointing.activations import CheckpointActivations
from fastai_accum.core.accumulate import AccumulateGradients
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.distributed.turns import host_group
from fastai_accum.logits.deferring import output_layer
from fastai_accum.logits.output_layer import ChunkOutputLayer
from fastai_accum.measure.dry_run import NO_BATCH, gradient_callbacks
from fastai_accum.measure.held import LOADING, STEPPING, LoadingCost, bucket_bytes, usable_memory
from fastai_accum.measure.peaks import PeakMemory
from fastai_accum.model.in_place import can_be_exchanged
from fastai_accum.model.norms import batchnorm_layers, uses_batch_statistics
from fastai_accum.model.shards import own_parameters
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.sequences.bptt import TruncateBPTT
from fastai_accum.stepping.in_backward import StepInBackward, obstacle_in
from fastai_accum.stepping.obstacles import possible_readers
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.errors import may_fail, unless_out_of_memory
from fastai_accum.utils.replicas import Replicas


class Rung(NamedTuple):
    "One combination of the ways to save memory. All of them give the whole batch's update."

    chunks: bool = False  # the logits
    splits: bool = False
    checkpoints: bool = False
    steps: bool = False  # in the backward pass

    def callbacks(self) -> dict[str, Callback]:
        "Return the callbacks for all but the splitting, by the code that makes them."
        kinds = {ChunkOutputLayer: self.chunks, CheckpointActivations: self.checkpoints, StepInBackward: self.steps}
        return {f"{kind.__name__}()": kind() for kind, is_used in kinds.items() if is_used}


def users_callbacks(learn: Learner) -> list[Callback]:
    "Return the callbacks that shape the update, less those that `to_budget` has added."
    return [each for each in gradient_callbacks(learn) if not getattr(each, "_is_for_budget", False)]


def sets_size(callback: Callback) -> bool:
    "Return whether `callback` decides how much goes through the model at once."
    if isinstance(callback, MicroBatch):
        return bool(callback._size or callback._n_tokens)
    return isinstance(callback, AccumulateGradients | TruncateBPTT)


def _has_vocabulary(learn: Learner) -> bool:
    "Return whether the model reads tokens, and its logits are wider than its layers are likely to be."
    model, layer = learn.model, output_layer(learn.model)
    if layer is None or not can_be_exchanged(model) or not any(isinstance(x, nn.Embedding) for x in model.modules()):
        return False
    is_gathered = not is_fully_sharded(model) or layer.weight in own_parameters(model)
    return is_gathered and layer.out_features >= max(1000, 4 * layer.in_features)


def may_step_in_backward(learn: Learner) -> bool:
    "Return whether nothing is known to stand in the way of `StepInBackward`, other than the user's callbacks."
    users = L([each for each in learn.cbs if not getattr(each, "_is_for_budget", False)])
    is_taken = any(isinstance(each, StepInBackward) or is_a(each, *StepInBackward._conflicts) for each in users)
    with swapped(learn, cbs=users):
        return not (is_taken or is_fully_sharded(learn.model) or batchnorm_layers(learn.model) or obstacle_in(learn))


class Choice(NamedTuple):
    "A rung, with the size and the peaks that it is forecast to have."

    rung: Rung
    size: int | None
    peak: float
    cause: Hashable  # of the peak
    splits_batchnorm: bool = False


class Ladder:
    "The rungs that are open to `learn`, with their forecasts for one `budget`."

    def __init__(self, learn: Learner, budget: float) -> None:
        self.learn, self.budget, self._users = learn, budget, users_callbacks(learn)
        is_shared = dist.is_initialized() and (bucket_bytes(learn) or is_fully_sharded(learn.model))
        self.replicas = Replicas(host_group(dist.group.WORLD) if is_shared else None)
        self.budget = min(self.replicas.exchange(budget))
        self.training = Stage(learn, self.budget, trains=True)
        if not self.training.samples:
            raise ValueError(NO_BATCH)
        self.is_set, self.has_splitter = any(map(sets_size, self._users)), self._has(MicroBatch)
        self._may_chunk = _has_vocabulary(learn) and not self._has(ChunkOutputLayer)
        self._forecasts: dict[tuple[Stage, Rung], Forecast] = {}

    @cached_property
    def validation(self) -> Stage:
        return Stage(self.learn, self.budget, trains=False)

    def _has(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self._users)

    def rungs(self) -> Iterator[Rung]:
        "Yield the rungs from the quickest to the one that saves most."
        learn, splits = self.learn, not self.is_set
        may_checkpoint = not (
            self._has(CheckpointActivations) or self._has(StepInBackward) or is_fully_sharded(learn.model)
        )
        if not (splits and is_fully_sharded(learn.model)):  # a trial of the whole batch could not be stopped
            yield Rung()
            if self._may_chunk:
                yield Rung(chunks=True)
        if splits and may_checkpoint and any(map(uses_batch_statistics, batchnorm_layers(learn.model).values())):
            yield Rung(self._may_chunk, checkpoints=True)  # this is quicker than BatchNorm's extra passes
        if splits:
            yield Rung(self._may_chunk, splits)
        if may_checkpoint:
            yield Rung(self._may_chunk, splits, checkpoints=True)
        if may_step_in_backward(learn) and not possible_readers(learn):
            yield Rung(self._may_chunk, splits, steps=True)

    def _callbacks(self, rung: Rung, **options: Any) -> list[Callback]:
        splitter = [MicroBatch(1, **options)] * (not self.is_set and not self.has_splitter)
        return [*self._users, *splitter, *rung.callbacks().values()]

    def _forecast(self, stage: Stage, rung: Rung, ceiling: float) -> Forecast:
        rung = rung._replace(splits=False) if stage.trains else Rung(rung.chunks, steps=rung.steps)
        forecast = self._forecasts.setdefault((stage, rung), Forecast(stage, self._callbacks(rung)))
        forecast.ceiling = ceiling
        return forecast

    def _peaks(self, forecast: Forecast, size: int | None) -> Peaks:
        "Return the highest peak on any process, by its cause. A few samples stand for the batch, unless that fails."
        stage = forecast.stage

        def own() -> Peaks:
            with unless_out_of_memory():
                return (
                    forecast.as_set(self._batches_per_update() if stage.trains else 1)
                    if self.is_set
                    else forecast.at(size)
                )
            return {None: math.inf}

        with may_fail() as failure:
            peaks = own()
        if failure.name:
            stage.is_cut = False
            peaks = own()
        cause = max(peaks, key=peaks.__getitem__)
        named = cause if cause in (LOADING, STEPPING) else "training" if stage.trains else "validation"
        return dict([max(self.replicas.exchange((named, peaks[cause])), key=itemgetter(1))])

    def _batches_per_update(self) -> int:
        own = next((each for each in self._users if isinstance(each, AccumulateGradients)), None)
        if own is None or callable(own._size) or own._unit == "n_tokens":
            return 2 if own else 1
        return math.ceil(own._size / (self.training.samples if own._unit == "n_samples" else 1))

    def least_on(self, rung: Rung, ceiling: float) -> Choice:
        "Return the choice with the smallest size that `rung` allows. No dry run goes over `ceiling`."
        forecast, size = self._forecast(self.training, rung, ceiling), 1 if rung.splits else None
        peaks = self._peaks(forecast, size)
        if rung.chunks and any(self.replicas.exchange("logits" in forecast.warnings)):
            self._may_chunk = False  # something reads all the logits
            return self.least_on(rung._replace(chunks=False), ceiling)
        if max(peaks.values()) <= ceiling and all(self.replicas.exchange(self.validation.samples)):
            held = max(self.replicas.exchange(forecast.to_come))
            for cause, peak in self._in_validation(rung, ceiling, max(self.budget, *peaks.values()) - held).items():
                peaks[cause] = max(peak + held, peaks.get(cause, 0))
        cause = max(peaks, key=peaks.__getitem__)
        splits_batchnorm = (rung.splits or self.is_set) and "passes" in forecast.warnings
        return Choice(rung, size, peaks[cause], cause, any(self.replicas.exchange(splits_batchnorm)))

    def _largest(self, least: Choice, ceiling: float) -> Choice:
        "Return the choice with the largest size that fits, on the rung of `least`."
        forecast, most = (
            self._forecast(self.training, least.rung, ceiling),
            max(self.replicas.exchange(self.training.samples)),
        )
        # A size that splits the batch evenly needs no more passes than the larger ones up to the next such size.
        counts = range(1 if is_fully_sharded(self.learn.model) else 2, most + 1)
        sizes = sorted({1, *(math.ceil(most / count) for count in counts)})
        size = sizes[bisect_right(sizes, self.budget, 1, key=lambda n: max(self._peaks(forecast, n).values())) - 1]
        ((cause, peak),) = self._peaks(forecast, size).items()
        return least._replace(size=size, peak=peak, cause=cause) if peak > least.peak else least._replace(size=size)

    def _in_validation(self, rung: Rung, ceiling: float, allowed: float) -> Peaks:
        "Return the whole validation batch's peak if that is `allowed`, or else one sample's: it finds its own size."
        forecast = self._forecast(self.validation, rung, ceiling)
        peaks: Peaks = {None: math.inf} if rung.splits else self._peaks(forecast, None)
        peaks = peaks if self.is_set or max(peaks.values()) <= allowed else self._peaks(forecast, 1)
        self.validation.kept = None  # training's dry runs may need the room
        return peaks

    def _tried(self, ceiling: float) -> Iterator[Choice]:
        for rung in self.rungs():
            try:
                yield self.least_on(rung, ceiling)
            except ValueError:  # a callback refuses this model
                if rung == Rung() or is_fully_sharded(self.learn.model):
                    raise

    def first_that_fits(self) -> Choice | None:
        "Return the choice on the first rung that fits the budget."
        ceiling = math.inf if is_fully_sharded(self.learn.model) else self.budget
        least = next((each for each in self._tried(ceiling) if each.peak <= self.budget), None)
        return self._largest(least, ceiling) if least and least.size else least

    def least(self) -> Choice:
        "Return the choice with the lowest peak. Finding it takes that much memory."
        return min(self._tried(usable_memory(self.learn)), key=attrgetter("peak"))

    def pad_idx(self, choice: Choice) -> int | None:
        "Return the id of the batch's padding, if much of that can be cut without changing the result."
        found, cuts = self.training.padding, False
        is_open = not (self.is_set or self.has_splitter or choice.rung.steps or self._has(StepInBackward))
        if found and is_open and not (batchnorm_layers(self.learn.model) or is_fully_sharded(self.learn.model)):
            with may_fail():
                callbacks, batch = self._callbacks(choice.rung, pad_idx=found[0]), (*found[1].xb, *found[1].yb)
                run = PeakMemory(self.learn, callbacks, self.budget, [batch], LoadingCost())
                cuts = run.peak <= self.budget and "padding" not in run.warnings
        return found[0] if all(self.replicas.exchange(cuts)) and found else None
