"""Each process's part of a loader, such that together they read the batches of one process"""

import math
from typing import Any

import torch
import torch.distributed as dist
from fastai.data.load import DataLoader
from fastai.distributed import DistributedDL
from fastcore.basics import noop
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from fastai_accum.core.loaders import batch_size, is_stream
from fastai_accum.distributed.turns import host_group
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.replicas import Replicas


class SharedDL(DistributedDL):  # type: ignore[misc]
    "This process's share of `original`."

    def __init__(self, original: Any, rank: int, world_size: int) -> None:
        super().__init__(_as_fastai_loader(original), rank, world_size)
        self.original = original

    @property
    def _step(self) -> int:
        return int((self.bs or 1) * self.world_size)

    def __len__(self) -> int:
        if self.drop_last:
            return int(len(self.dl) // self.world_size)
        return math.ceil(len(self.dl) / self.world_size)  # type: ignore[no-any-return]

    def _first_processes(self, indices: list[Any]) -> list[Any]:
        return Replicas(host_group(dist.group.WORLD)).exchange([] if self.rank else indices)[0]  # type: ignore[no-any-return]

    def get_idxs(self) -> list[Any]:
        indices, step = self._first_processes(list(self.dl.get_idxs())), self._step
        indices = indices[: len(indices) // step * step] if self.drop_last else indices
        self.n, self.n_padded = len(indices), math.ceil(len(indices) / self.world_size) * self.world_size
        indices += [indices[number % self.n] for number in range(self.n_padded - self.n)]
        steps = (indices[start : start + step] for start in range(0, self.n_padded, step))
        return [index for each in steps for index in self._own(each)]

    def _own(self, indices: list[Any]) -> list[Any]:
        size = len(indices) // self.world_size
        return indices[self.rank * size :][:size]

    def real_samples(self, batch: int, samples: int) -> tuple[int, bool]:
        "Return how many `samples` of batch number `batch` are not repeats, and whether any process has a repeat there."
        left = self.n - batch * self._step
        if self.bs is None:  # each item is a whole batch
            return samples * (left > self.rank), left < self.world_size
        return max(0, min(left - self.rank * samples, samples)), left < samples * self.world_size

    def before_iter(self) -> None:
        super().before_iter()
        self._batches = 0

    def after_batch(self, b: Any) -> Any:
        self._batches += 1
        return self.dl.after_batch(b)

    def to_detach(self, b: Any, cpu: bool = True, gather: bool = True) -> Any:
        "Detach and gather as fastai does, but leave out the repeats, which come last."
        b = self._to_detach(b, cpu, gather)
        if not gather or vars(self).get("_batches") != len(self) or self.n == self.n_padded:
            return b
        real, filled = (count - (len(self) - 1) * self._step for count in (self.n, self.n_padded))
        return map_tensors(lambda each: each[: len(each) * real // filled] if each.ndim else each, b)


def _as_fastai_loader(dl: Any) -> Any:
    if isinstance(dl, DataLoader):
        return dl
    if isinstance(dl, list | tuple):
        return DataLoader(dl, bs=None, create_batch=noop, retain=noop)
    sampler = getattr(dl, "sampler", None)
    is_shuffled = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dl.dataset)
    is_usual = is_shuffled or type(sampler) is SequentialSampler
    if type(dl) is torch.utils.data.DataLoader and dl.batch_size and is_usual and dl.worker_init_fn is None:
        same = {name: getattr(dl, name) for name in ("num_workers", "pin_memory", "timeout", "drop_last")}
        return DataLoader(
            dl.dataset, dl.batch_size, shuffle=is_shuffled, create_batch=dl.collate_fn, retain=noop, **same
        )
    if is_stream(dl) and isinstance(dl, torch.utils.data.DataLoader):  # `UpdatesPerEpoch` reads the original
        return DataLoader(dl.dataset, dl.batch_size, indexed=False)
    raise ValueError(
        f"to_sharded cannot divide this {type(dl).__name__} among the processes. Give a fastai loader, a list of "
        "batches, or a torch loader with the default sampler or a DistributedSampler."
    )


def share_of(dl: Any) -> Any:
    "Return this process's share of `dl`. A loader that the user has shared out stays as it is."
    samplers = getattr(dl, "sampler", None), getattr(getattr(dl, "batch_sampler", None), "sampler", None)
    if isinstance(dl, DistributedDL) or any(isinstance(each, DistributedSampler) for each in samplers):
        return dl
    if isinstance(dl, DataLoader) and dl.bs and not batch_size(dl):
        raise ValueError(
            f"to_sharded cannot divide this {type(dl).__name__} among the processes, since it builds its own batches. "
            "Give a plain DataLoader or a list of batches."
        )
    return SharedDL(dl, dist.get_rank(), dist.get_world_size())
