"""Datasets for long runs: streams of several kinds, and items that are augmented at random."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Stream(IterableDataset):
    "Has no length. Workers take `run` items in turn, so that their batches come in the items' order."

    def __init__(self, items, run=1, endless=False):
        self.items, self.run, self.endless = items, run, endless

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        items = itertools.cycle(self.items) if self.endless else self.items
        return (item for index, item in enumerate(items) if index // self.run % workers == worker)


class OneShot(IterableDataset):
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self.items


def jitter(item, rng):
    noise = torch.randn(item[0].shape) + random.random() + np.random.rand() + rng.random()
    return item[0] + noise.to(item[0]) / 10, *item[1:]


class Augmented(Dataset):
    "Draws from all the global generators and one of its own, and notes what this process loads."

    def __init__(self, items):
        self.items, self.rng, self.loaded = items, np.random.default_rng(0), []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.loaded.append(index)
        return jitter(self.items[index], self.rng)


class AugmentedStream(Stream):
    rng = random

    def __iter__(self):
        return (jitter(item, self.rng) for item in super().__iter__())


class StatefulStream(IterableDataset):
    "Each reading has another order."

    def __init__(self, items):
        self.items, self.readings, self.at, self.loaded = items, 0, 0, []

    def __iter__(self):
        order = random.Random(self.readings).sample(range(len(self.items)), len(self.items))
        while self.at < len(order):
            self.at += 1
            self.loaded.append(order[self.at - 1])
            yield jitter(self.items[order[self.at - 1]], random)
        self.readings, self.at = self.readings + 1, 0

    def state_dict(self):
        return {"readings": self.readings, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)
