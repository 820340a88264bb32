"""From its start, or from where an earlier process had got to"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastcore.basics import noop

from fastai_accum.core.loaders import batches_of, count_read_ahead, counting, is_stream
from fastai_accum.runs.generators import Generators
from fastai_accum.runs.values import NotStorable, encode
from fastai_accum.runs.workers import LoadedItems, WorkerStates
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.fastai_private import worker_loader
from fastai_accum.utils.torch_private import has_live_workers


def has_state(owner: Any) -> bool:
    "By its own methods: fastai's loaders and callbacks hand unknown names on to the dataset or the model."
    names = ("state_dict", "load_state_dict")
    return all(hasattr(type(owner), name) or name in getattr(owner, "__dict__", ()) for name in names)


def count_workers(dl: Any) -> int:
    return int(getattr(worker_loader(dl), "num_workers", 0))


def _holder_of_place(dl: Any) -> Any:
    "Workers read their own copies of a stream, so its state here says nothing."
    dataset = getattr(dl, "dataset", None)
    return dl if has_state(dl) else dataset if is_stream(dl) and has_state(dataset) and not count_workers(dl) else None


def _keeps_workers(dl: Any) -> bool:
    return isinstance(dl, torch.utils.data.DataLoader) and dl.persistent_workers


def _inner(dl: Any) -> Any:
    return dl.dl if is_a(dl, "DistributedDL") else dl


def _goes_by_indices(dl: Any) -> bool:
    if isinstance(inner := _inner(dl), DataLoader):
        names = ("__iter__", "sample", "create_batches", "chunkify")
        is_stock = all(getattr(getattr(inner, name), "__func__", None) is getattr(DataLoader, name) for name in names)
        return bool(is_stock and inner.indexed and inner.n is not None)
    is_stock = getattr(type(dl), "__iter__", None) is torch.utils.data.DataLoader.__iter__
    return is_stock and not is_stream(dl) and not _keeps_workers(dl)


class _Skipping:
    "A torch sampler without its first `count` entries."

    def __init__(self, sampler: Any, count: int, arrive: Callable[[], None]) -> None:
        self._sampler, self._count, self._arrive = sampler, count, arrive

    def __iter__(self) -> Iterator[Any]:
        return self._rest(iter(self._sampler))  # at once, so that it draws when it would have

    def _rest(self, entries: Iterator[Any]) -> Iterator[Any]:
        deque(islice(entries, self._count), maxlen=0)
        self._arrive()
        yield from entries


def _later_indices(
    dl: Any, get_idxs: Callable[[], Any], count: int, arrive: Callable[[], None], stack: ExitStack
) -> Any:
    "Stands in for a fastai loader's `get_idxs`."
    indices = list(get_idxs())[count * (dl.bs or 1) :] if count else get_idxs()
    # The workers' seed is drawn next, and belongs to the start.
    stack.enter_context(swapped(worker_loader(dl), generator=torch.default_generator.clone_state()))
    arrive()
    del dl.get_idxs  # before the workers take a copy
    return indices


class LoaderPass:
    "One pass over `dl`. With `generators` it keeps what is needed to return to its place."

    def __init__(self, learn: Learner, dl: Any, generators: Generators | None) -> None:
        self.dl, self.index, self._learn, self._generators = dl, 0, learn, generators
        self.told: Callable[[int], int | None] = noop  # a batch's size, by its index
        self._start: dict[str, Any] = {
            "random": generators.describe() if generators else {},
            "has_workers": has_live_workers(dl),
            "read_ahead": count_read_ahead(learn, dl),
        }
        self._items: LoadedItems | None = None
        self._workers: WorkerStates | None = None
        self._batches: Iterator[Any] = iter(())
        self._stream: Any = None
        self._has_ended = False

    def begin(self) -> Any:
        "The first batch, or None."
        with ExitStack() as stack:  # the loader's iterator takes along all that it needs
            self._open(stack, [], afresh=False)
            return self.next()

    def resume(self, place: dict[str, Any]) -> Any:
        "The batch that came after `describe` gave `place`, or None."
        assert self._generators is not None
        arrive = cache(partial(self._generators.resume, self._generators.describe()))  # only its first call counts
        self._start = place["start"]
        if place["has_ended"] and place["state"] is not None:  # which may be that of the next reading's start
            self.index, self._has_ended = place["index"], True
            return self.resume_at_end(place)
        if self._start["has_workers"] and not has_live_workers(self.dl):
            iter(self.dl)  # starting them draws a seed, which this reading did not
        self._generators.resume(self._start["random"])
        with ExitStack() as stack:
            if place["state"] is not None or place["by_indices"]:
                self._jump(stack, place, arrive)
            else:
                self._open(stack, [], afresh=not self._start["read_ahead"])
                while self.index < place["index"] and self.next() is not None:
                    pass
                arrive()
            return self.next()

    def resume_at_end(self, place: dict[str, Any]) -> None:
        "A stream's state may count its readings."
        if self._generators and place["state"] is not None:
            now = self._generators.describe()
            _holder_of_place(self.dl).load_state_dict(place["state"])
            iter(self.dl)  # which is when torchdata applies it
            self._generators.resume(now)

    def _jump(self, stack: ExitStack, place: dict[str, Any], arrive: Callable[[], None]) -> None:
        dl, self.index = self.dl, place["index"]
        skipped = self.index if place["state"] is None else 0
        if place["state"] is not None:
            _holder_of_place(dl).load_state_dict(place["state"])
        if isinstance(dl, DataLoader):
            stack.enter_context(swapped(dl, get_idxs=partial(_later_indices, dl, dl.get_idxs, skipped, arrive, stack)))
        elif skipped:
            name = "sampler" if dl.batch_sampler is None else "batch_sampler"
            self.told = stack.enter_context(counting(dl))  # so that it hears the skipped batches too
            early = noop if count_workers(dl) else arrive  # workers are sent their first indices at once
            stack.enter_context(swapped(dl, **{name: _Skipping(getattr(dl, name), skipped, early)}))
        self._open(stack, place["workers"], afresh=True)
        if not isinstance(dl, DataLoader) and (count_workers(dl) or not skipped):
            arrive()

    def _open(self, stack: ExitStack, workers: list[Any], afresh: bool) -> None:
        dl, count, is_held = self.dl, count_workers(self.dl), _holder_of_place(self.dl) is not None
        if self.told is noop:
            self.told = stack.enter_context(counting(dl))
        if self._generators and isinstance(dl, DataLoader):
            self._items = LoadedItems(_inner(dl).do_item)
            stack.enter_context(swapped(_inner(dl), do_item=self._items))
        elif self._generators and is_held and not has_state(dl) and isinstance(dl, torch.utils.data.DataLoader):
            self._items = LoadedItems(dl.collate_fn, dl.batch_size or 0)
            stack.enter_context(swapped(dl, collate_fn=self._items))
        if self._generators and count and (is_held or _goes_by_indices(dl)) and not _keeps_workers(dl):
            first_worker = self.index % count if is_held else 0
            self._workers = WorkerStates(worker_loader(dl), self.index, workers, first_worker, self._items)
            stack.enter_context(self._workers.starting(worker_loader(dl)))
        self._batches = batches_of(self._learn, dl, afresh)
        # If the iterator were collected in one cycle with its queues, torch would wait five seconds for each worker.
        weakref.finalize(self, noop, self._batches)

    def next(self) -> Any:
        "None at the end."
        if self._stream is not None:  # fastai keeps the stream on its loader, where `one_batch` deletes it
            self.dl.it = self._stream
        batch = next(self._batches, None)
        self._stream = vars(self.dl).get("it") if isinstance(self.dl, DataLoader) else None
        self.index += batch is not None
        return batch

    def describe(self) -> dict[str, Any]:
        holder, state = _holder_of_place(self.dl), None
        if holder is not None and self.index >= self._start["read_ahead"]:
            with suppress(NotStorable):  # then the slow way will do
                encode(found := holder.state_dict())
                state = found
        workers = self._workers.describe(self.index) if self._workers else []
        is_counted = holder is None and None not in workers and not (self._items and self._items.has_dropped)
        return {
            "index": self.index,
            "start": self._start,
            "state": state,
            "has_ended": self._has_ended or bool(self._items and self._items.has_ended),
            "by_indices": is_counted and _goes_by_indices(self.dl),
            "workers": workers,
        }
