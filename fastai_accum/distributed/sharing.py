"""Make one update from the batches of all the processes, under `distrib_ctx` or `DistributedDataParallel`"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from fastai.learner import AvgLoss, AvgMetric, Learner
from fastai.metrics import LossMetric
from fastai.torch_core import to_detach
from torch import Tensor, nn

from fastai_accum.batch.axes import axes_by_size
from fastai_accum.batch.rows import Batch, join, join_batches
from fastai_accum.core.batches import batch_of, show
from fastai_accum.core.callback import for_every_learner
from fastai_accum.core.events import LOSS_EVENTS
from fastai_accum.core.loaders import BatchPlace
from fastai_accum.core.objective import shown_metrics
from fastai_accum.core.processes import Processes
from fastai_accum.core.setup import Setup
from fastai_accum.distributed.averaging import Averaging, averaging_on_demand
from fastai_accum.distributed.same_start import refuse_other_data, share_other_weights
from fastai_accum.loss.terms import total
from fastai_accum.model.wrappers import find_wrapper, refuse_unsupported, unsupported
from fastai_accum.utils.attributes import overridden, swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.fastai_private import distributed_trainer
from fastai_accum.utils.nests import map_leaves, map_tensors, tensors_in
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.snapshot import RandomState
from fastai_accum.utils.torch_private import BatchNorm


def find_replicas(learn: Learner) -> Replicas:
    "Return the processes that share the updates of a fit of `learn`. Its model need not be wrapped yet."
    refuse_unsupported(learn.model)
    if wrapper := find_wrapper(learn.model):
        return Replicas(wrapper.process_group)
    trainer = distributed_trainer(learn)
    kind = "NO" if trainer is None else trainer.accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise unsupported({"DEEPSPEED": "DeepSpeed"}.get(kind, kind))
    return Replicas(None if kind == "NO" else dist.group.WORLD)


@contextmanager
def around_trainer(learn: Learner, allow_sync_batchnorm: bool) -> Iterator[None]:
    "Wrap a whole fit. The trainer unwraps the model and the loaders only if the fit ends well."
    if (trainer := distributed_trainer(learn)) is None:
        yield
        return
    model, loaders = learn.model, list(learn.dls.loaders)
    try:
        with swapped(trainer, sync_bn=trainer.sync_bn and allow_sync_batchnorm):
            yield
    finally:
        if learn.model is not model and (wrapper := find_wrapper(learn.model)):
            learn.model, learn.dls.loaders = wrapper.module, loaders


def real_samples(dl: Any, batch: int, samples: int) -> tuple[int, bool]:
    "Return how many `samples` of batch number `batch` are not repeats, and whether any process has a repeat there."
    if not is_a(dl, "DistributedDL") or dl.n == dl.n_padded:
        return samples, False
    if hasattr(type(dl), "real_samples"):
        return cast(tuple[int, bool], dl.real_samples(batch, samples))
    share, step = dl.n_padded // dl.world_size, dl.bs or 1
    own, last = (dl.n - rank * share - batch * step for rank in (dl.rank, dl.world_size - 1))
    if dl.bs is None:  # each item is a whole batch
        return samples * (own > 0), last <= 0
    return max(0, min(own, samples)), last < samples


_AVERAGING = AvgLoss.accumulate, AvgMetric.accumulate, LossMetric.accumulate


def _own_sums(learn: Learner, metrics: list[Any]) -> list[tuple[Any, Any]]:
    "Return the total and the count that the learner's batch adds to each of the `metrics`, in this process alone."
    sums = []
    with swapped(learn, to_detach=partial(to_detach, gather=False)):
        for metric in metrics:
            with swapped(metric, total=0.0, count=0):
                metric.accumulate(learn)
                sums.append((metric.total, metric.count))
    return sums


def _filled_up(nest: Any, real: int, samples: int) -> Any:
    rows = [row % real for row in range(samples)]
    return map_leaves(lambda axis, leaf: axis.take(leaf, rows, real), axes_by_size([nest], [real]), nest)


@contextmanager
def _adding(metrics: list[Any], sums: list[tuple[Any, Any]]) -> Iterator[None]:
    def add(metric: Any, own: tuple[Any, Any], _: Learner) -> None:
        # fastai adds the processes' mean for every other batch.
        totals, counts = zip(*Replicas(dist.group.WORLD).exchange(own), strict=True)
        metric.total, metric.count = metric.total + sum(totals) / len(totals), metric.count + sum(counts) / len(counts)

    with ExitStack() as stack:
        for metric, own in zip(metrics, sums, strict=True):
            stack.enter_context(overridden(metric, accumulate=partial(add, metric, own)))
        yield


def _with_gradient_times(factor: int, tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.clone()
        tensor.register_hook(lambda gradient: None if gradient is None else gradient * factor)
    return tensor


class SharedProcesses(Processes):
    "The processes of `DistributedDataParallel`, or of fastai's distributed loader. There may be just one."

    averaging: Averaging | None = None
    _makes_up = 1.0  # the factor for this process's gradient, where the mean includes processes that add nothing
    _own_random: RandomState | None = None  # while this process draws the first one's numbers

    @property
    def _splits(self) -> bool:
        "Whether the processes may make different numbers of passes, in which torch's `SyncBatchNorm` would hang."
        return (
            self.engine.setup.exact is not None or self.engine.is_exact or self.engine.splitter.norms.is_asked_for(None)
        )

    def around_fit(self) -> AbstractContextManager[None]:
        learn, replicas = self.engine.learn, self.engine.replicas
        if replicas.count > 1 and distributed_trainer(learn):
            refuse_other_data(learn, replicas)
        return around_trainer(learn, allow_sync_batchnorm=not self._splits)

    @contextmanager
    def around_epochs(self) -> Iterator[None]:
        learn, replicas = self.engine.learn, self.engine.replicas
        with ExitStack() as stack:
            if replicas.count > 1:
                self._start_alike(replicas)
                self.averaging = stack.enter_context(averaging_on_demand(learn.model, replicas))
            for layer in learn.model.modules():
                if type(layer) is nn.SyncBatchNorm and self._splits:
                    stack.enter_context(overridden(layer, forward=partial(BatchNorm.forward, layer)))
            yield

    def _start_alike(self, replicas: Replicas) -> None:
        "Agree with the other processes before a fit. One of them may have a callback of its own, such as a logger."
        handlers = [each for event in LOSS_EVENTS for each in self.engine.events.handlers(event)]
        self.has_loss_callbacks = any(replicas.exchange(any(each.is_users for each in handlers)))
        share_other_weights(self.engine.learn, replicas)

    def average(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if self.engine.router.is_spare:  # its samples count for nothing, even through BatchNorm's shared sums
                parameter.grad = None
            elif parameter.grad is not None and self._makes_up != 1:
                parameter.grad.mul_(self._makes_up)
        cast(Averaging, self.averaging).finish(parameters)

    def settle(self) -> None:
        if self.averaging:
            self.averaging.finish([])  # the first averaging has other buckets, so it adds in another order

    def _first_rows(self, batch: Batch, real: int, samples: int) -> Batch:
        "Return the batch without its repeats, which come last."
        if batch.is_regular and batch.samples == samples:
            return batch.take(slice(real))
        if self.engine.is_exact and self.engine.learn.training:
            raise Refusal(
                "The distributed loader repeats samples to fill the epoch's last batch. This batch does not have one "
                "row per sample, so the repeats cannot be removed. Make the dataset's length a multiple of the number "
                "of processes, or pass exact=False to count them twice."
            )
        return batch

    def real_part(self, batch: Batch, place: BatchPlace) -> tuple[Batch | None, bool]:
        samples = round(batch.samples * batch.items_per_row)
        real, has_repeats = real_samples(self.engine.learn.dl, place.number, samples)
        real, has_repeats = real * (not place.is_spare), has_repeats or place.has_spare
        if real == samples:
            return batch, has_repeats
        return replace(self._first_rows(batch, real, samples), rows=None) if real else None, has_repeats

    @contextmanager
    def validating(self, work: Callable[[int | None], None], told: int | None) -> Iterator[None]:
        learn, dl = self.engine.learn, self.engine.learn.dl
        if not is_a(dl, "DistributedDL") or dl.n == dl.n_padded or not learn.yb:
            work(told)
            yield
            return
        whole = batch = batch_of(tuple(learn.xb), tuple(learn.yb), told, lambda _: True)
        real, has_repeats = real_samples(dl, learn.iter, samples := round(whole.samples * whole.items_per_row))
        if 0 < real < samples:
            show(learn, batch := self._first_rows(whole, real, samples))
        work(told if batch is whole else real)
        metrics = [each for each in shown_metrics(learn) if type(each).accumulate in _AVERAGING] * has_repeats
        sums = _own_sums(learn, metrics) if real else [(0, 0)] * len(metrics)
        if batch is not whole:
            show(learn, whole, pred=_filled_up(learn.pred, real, samples), loss=_filled_up(learn.loss, real, samples))
        with _adding(metrics, sums):
            yield

    def can_join(self, batch: Batch) -> bool:
        shapes = [each.shape[1:] for each in tensors_in(batch.data)] if batch.is_plain or batch.style == "rows" else []
        everyones = self.engine.replicas.exchange(batch.is_regular and batch.items_per_row == 1 and [shapes])
        return all(each and each == everyones[0] for each in everyones)

    def joined_batch(self, batch: Batch, is_spare: bool) -> tuple[Batch, int]:
        engine = self.engine
        own = batch if self.has_loss_callbacks else replace(batch, xb=(), known_axes=((), batch.axes[1]))
        parts = engine.replicas.exchange_tensors(None if is_spare else (own.data, own.samples), engine.device)
        whole = join_batches([own.with_data(*part) for part in parts if part])
        first_row = sum(part[1] for part in parts[: engine.replicas.rank] if part) * (not is_spare)
        return replace(whole, xb=whole.xb or batch.xb), first_row

    def joined_output(self, output: Any, axes: Any, is_spare: bool) -> Any:
        replicas = self.engine.replicas
        parts = replicas.exchange_tensors(None if is_spare else output, self.engine.device)
        # FSDP has averaged by the time that a spare process could drop its gradient, so there all of them count.
        counted = replicas.count if self.is_sharded else sum(part is not None for part in parts)
        self._makes_up = replicas.count / counted
        if self.engine.router.has_users_code:
            self._draw_alike()
        if is_spare:  # its backward pass must run too, since the processes meet in it
            nothing = total([0 * each.sum() for each in tensors_in(output) if each.requires_grad] or [torch.zeros(())])
            joined = join([part for part in parts if part is not None], axes)
            return map_tensors(
                lambda x: x + nothing.to(x.dtype) if x.is_floating_point() and not x.is_meta else x, joined
            )
        # Every process has the whole gradient of what the loss itself holds, so its own part must count as often.
        parts[replicas.rank] = map_tensors(partial(_with_gradient_times, counted), output)
        return join([part for part in parts if part is not None], axes)

    def _draw_alike(self) -> None:
        "Take the first process's random state until the batch ends, since every process computes the same loss."
        replicas, device = self.engine.replicas, self.engine.device
        first = replicas.exchange(None if replicas.rank else RandomState(device))[0]
        if replicas.rank:
            self._own_random = self._own_random or RandomState()
            first.restore(device)

    def end_batch(self) -> None:
        if self._own_random:
            self._own_random.restore()
        self._own_random, self._makes_up = None, 1.0


@for_every_learner
def _on_any_processes(learn: Learner) -> Setup:
    return Setup(replicas=find_replicas, processes=SharedProcesses)
