"""How many samples a loader puts into each batch"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import count, islice
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastcore.foundation import L

from fastai_accum.batch.axes import count_samples
from fastai_accum.batch.rows import loaded
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.nests import map_tensors


def batch_size(dl: Any) -> int | None:
    "Return the loader's batch size, or None if it makes its batches in a way of its own."
    if isinstance(dl, ReadAhead):
        return batch_size(dl.dl)
    if not isinstance(dl, DataLoader):
        return cast(int | None, getattr(dl, "batch_size", None))
    if is_a(dl, "DistributedDL"):
        return batch_size(dl.dl)
    makers = [getattr(getattr(dl, name), "__func__", None) for name in ("create_batches", "chunkify")]
    return dl.bs if makers == [DataLoader.create_batches, DataLoader.chunkify] else None


def listed_batch_sizes(dl: Any) -> list[int] | None:
    "The sizes of a loader's batches, where they can be read without loading anything."
    if isinstance(sampler := getattr(dl, "batch_sampler", None), Sequence):
        return [len(indices) for indices in sampler]
    is_listed = isinstance(dl, DataLoader) and not is_a(dl, "DistributedDL") and not dl.shuffle
    batches = dl.dataset if is_listed and dl.bs is None else dl
    if not isinstance(batches, list | tuple | L) or not all(
        isinstance(each, Mapping | list | tuple) for each in batches
    ):
        return None
    return [count_samples((each,), ()) if isinstance(each, Mapping) else loaded(each).samples for each in batches]


class BatchPlace(NamedTuple):
    "Where a training batch stands in its loader, and what the loader says about it."

    number: int  # in this reading of its loader
    told: int | None  # its size, by the loader
    is_spare: bool = False  # it is there only to keep this process in step, and counts for nothing
    has_spare: bool = False  # on any process


def has_length(dl: Any) -> bool:
    "Return whether `len(dl)` works. A loader has `__len__` even if its stream has none."
    with suppress(TypeError):
        return len(dl) >= 0
    return False


def batches_in(dl: Any) -> int:
    if is_a(dl, "DistributedDL") and dl.drop_last:
        return min(len(dl), int(math.ceil(dl.dl.n / dl.world_size) // dl.bs))
    return len(dl)


def samples_in_epoch(dl: Any) -> int | None:
    dl = dl.dl if isinstance(dl, ReadAhead) else dl
    if isinstance(dl, DataLoader):
        return cast(int | None, dl.dl.n and math.ceil(dl.dl.n / dl.world_size) if is_a(dl, "DistributedDL") else dl.n)
    is_one_stream = isinstance(dl, torch.utils.data.DataLoader) and is_stream(dl) and not dl.num_workers
    sampler = dl.dataset if is_one_stream else getattr(dl, "sampler", None)
    return len(sampler) if isinstance(sampler, Sized) else None


class _Overheard:
    "A batch sampler that notes the size of each batch."

    def __init__(self, sampler: Any, sizes: list[int]) -> None:
        self._sampler, self._sizes = sampler, sizes

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._sizes.clear()
        return self._noting(iter(self._sampler))  # at once, so that it draws its order when it would have

    def _noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for indices in batches:
            self._sizes.append(len(indices))
            yield indices


@contextmanager
def counting(dl: Any) -> Iterator[Callable[[int], int | None]]:
    "Wrap an epoch. Gives the number of samples in a batch by its index, or None if the loader does not tell."
    sizes: list[int] = []
    if size := batch_size(dl):
        samples = samples_in_epoch(dl) or 0
        yield lambda index: left if 0 < (left := samples - index * size) < size else size
        return
    if isinstance(sampler := getattr(dl, "batch_sampler", None), Sequence):
        sizes = [len(indices) for indices in sampler]
    # Workers that persist would keep the sampler that they first met.
    is_heard = not sizes and isinstance(dl, torch.utils.data.DataLoader) and not dl.persistent_workers
    is_heard = is_heard and vars(dl).get("batch_sampler") is not None
    with swapped(dl, batch_sampler=_Overheard(sampler, sizes)) if is_heard else nullcontext():
        yield lambda index: sizes[index] if index < len(sizes) else None


def is_stream(dl: Any) -> bool:
    "Whether a second reading may go on where the first stopped."
    if isinstance(dl, DataLoader):
        return not (dl.dl if is_a(dl, "DistributedDL") else dl).indexed
    if isinstance(dl, torch.utils.data.DataLoader):
        return isinstance(dl.dataset, torch.utils.data.IterableDataset)
    return not isinstance(dl, Sequence | L | ReadAhead) and not type(dl).__module__.startswith("fastai_accum.")


class ReadAhead:
    "Stands in for a stream in dry runs, which all get its first batches."

    def __init__(self, dl: Any) -> None:
        self.dl, self.batches = dl, deque[Any]()
        self._rest: Iterator[Any] = _lazily(dl)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dl"), name)

    def __len__(self) -> int:
        return len(self.dl) if has_length(self.dl) else 10_000  # more than any dry run reads

    def __iter__(self) -> Iterator[Any]:
        for index in count():
            self.batches += islice(self._rest, int(index == len(self.batches)))
            if index == len(self.batches):
                return
            yield map_tensors(torch.clone, self.batches[index])  # a callback may change it in place

    def for_real(self) -> Iterator[Any]:
        while self.batches:
            yield self.batches.popleft()
        yield from self._rest


def _lazily(dl: Any) -> Iterator[Any]:
    yield from dl


_READ_AHEAD: WeakKeyDictionary[Learner, dict[int, ReadAhead]] = WeakKeyDictionary()


def for_dry_run(learn: Learner, dl: Any) -> Any:
    "A loader like `dl`, whose reading leaves the next epoch of `learn` as it would have been."
    if is_stream(dl):
        return _READ_AHEAD.setdefault(learn, {}).setdefault(id(dl), ReadAhead(dl))
    return dl.new() if isinstance(dl, DataLoader) else dl  # a new one has a shuffle of its own


def batches_of(learn: Learner, dl: Any, afresh: bool = False) -> Iterator[Any]:
    "Return the batches of a real epoch, beginning with any that a dry run has read, unless it starts `afresh`."
    ahead = _READ_AHEAD.get(learn, {}).pop(id(dl), None)
    return iter(dl) if ahead is None or afresh else ahead.for_real()


def count_read_ahead(learn: Learner, dl: Any) -> int:
    ahead = _READ_AHEAD.get(learn, {}).get(id(dl))
    return 0 if ahead is None else len(ahead.batches)


class _ReadBy:
    "Stands in for a learner's loader until fastai begins to read it, so that callbacks see only the real one."

    def __init__(self, learn: Learner, read: Callable[[Any], Iterator[Any]], length: int | None) -> None:
        self._learn, self._dl, self._read, self._length = learn, learn.dl, read, length

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dl, name)

    def __len__(self) -> int:
        return len(self._dl) if self._length is None else self._length

    def __iter__(self) -> Iterator[Any]:
        self._learn.dl = self._dl
        return self._read(self._dl)


def reading_by(
    learn: Learner, read: Callable[[Any], Iterator[Any]], length: int | None
) -> AbstractContextManager[None]:
    "Return a context in which fastai's `all_batches` goes through `read(learn.dl)`, which has this `length`."
    return swapped(learn, dl=_ReadBy(learn, read, length))
