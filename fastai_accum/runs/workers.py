"""The random state of a loader's worker processes, before each batch"""

import os
import pickle
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from fastcore.basics import noop

from fastai_accum.runs.generators import Generators
from fastai_accum.utils.attributes import swapped


class LoadedItems:
    "Stands in for a fastai loader's `do_item`, or a torch loader's `collate_fn` for batches of `size`."

    def __init__(self, function: Any, size: int = 0) -> None:
        self._function, self._size = function, size
        self.has_dropped = False  # from then on, batches cannot be counted by indices
        self.has_ended = False  # a stream does so within its last batch, which is short

    def __call__(self, argument: Any) -> Any:
        self.has_ended = True  # if the function raises StopIteration
        result = self._function(argument)
        self.has_ended = bool(self._size) and len(argument) < self._size
        self.has_dropped |= result is None
        return result


_STATE_BYTES = 2**16


class WorkerStates:
    "For one pass of a torch `loader`, which begins at batch number `first`. Its workers take the batches in turn."

    def __init__(
        self,
        loader: Any,
        first: int,
        states: list[Any],  # before that batch and those after it; None is a worker's own first state
        first_worker: int,  # the one that gets that batch
        items: LoadedItems | None,
    ) -> None:
        self.count, self._first, self._first_worker, self._items = loader.num_workers, first, first_worker, items
        self._states = states if len(states) == self.count else [None] * self.count
        self._init, self._collate, self._made = loader.worker_init_fn or noop, loader.collate_fn, 0
        ring = (self.count, loader.prefetch_factor + 2, _STATE_BYTES)
        self._ring = torch.zeros(ring, dtype=torch.uint8).share_memory_()

    def starting(self, loader: Any) -> AbstractContextManager[None]:
        "Wrap the start of the workers."
        return swapped(loader, worker_init_fn=self._start_worker, collate_fn=self._finish_batch)

    def _start_worker(self, worker: int) -> None:
        self._init(worker)
        getattr(os, "setpgrp", noop)()  # torchrun signals the whole group, and the update needs its batches
        info: Any = torch.utils.data.get_worker_info()
        self._worker, self._generators = worker, Generators({"dataset": info.dataset, "collate": self._collate})
        self._generators.resume(self._states[(worker - self._first_worker) % self.count] or {})

    def _finish_batch(self, items: Any) -> Any:
        batch, self._made = self._collate(items), self._made + 1
        state = pickle.dumps(self._generators.describe())
        if len(state) > _STATE_BYTES or (self._items and self._items.has_dropped):
            state = pickle.dumps(None)
        ring = self._ring[self._worker].numpy()
        ring[self._made % len(ring), : len(state)] = np.frombuffer(state, np.uint8)
        return batch

    def describe(self, read: int) -> list[Any]:
        "The states before each worker's next batch, once so many have been `read`. None for one that is not known."
        states = []
        for number in range(read - self._first, read - self._first + self.count):
            made, turn = divmod(number, self.count)
            ring = self._ring[(turn + self._first_worker) % self.count].numpy()
            slot = ring[made % len(ring)]
            states.append(self._states[turn] if not made else pickle.loads(slot.tobytes()) if slot[0] else None)
        return states
