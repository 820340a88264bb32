"""Planning starts none of a loader's workers, which take seconds where they are spawned."""

import multiprocessing.process

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import DataLoader
from support import EXACT, classes, error, learner, mlp


class Samples(list):
    needs_workers = False

    def __getitem__(self, index):
        assert not self.needs_workers or torch.utils.data.get_worker_info()
        return super().__getitem__(index)


@pytest.mark.parametrize("needs_workers", [False, True])
@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
def test_workers_start_only_for_a_dataset_that_needs_them(loader, needs_workers, monkeypatch):
    model, data, started, start = mlp(), classes(16), [], multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda self: started.append(start(self)))
    samples = Samples(zip(*data, strict=True))
    samples.needs_workers = needs_workers
    ours = learner(model, loader(samples, 8, num_workers=1), None, F.cross_entropy).to_budget()
    assert bool(started) == needs_workers
    started.clear()
    for learn in ours, (reference := learner(model, data, 8, F.cross_entropy)):
        learn.fit(1)
    assert len(started) == 2 and error(ours, reference, model) < EXACT
