"""A schedule is refused where the number of updates is unknown, and `UpdatesPerEpoch` is the fix that it says it is."""

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, classes, error, learner, loader, mlp, weights
from torch.utils.data import DataLoader, TensorDataset
from wording import refuses

from fastai_accum import AccumulateGradients, UpdatesPerEpoch


class UnlistedSizes:
    "A batch sampler whose sizes are known only as it draws them. Ten samples or more make updates of 14, 11 and 12."

    sizes = (5, 9, 3, 8, 12)

    def __len__(self):
        return len(self.sizes)

    def __iter__(self):
        return (rows.tolist() for rows in torch.arange(sum(self.sizes)).split(self.sizes))


@pytest.mark.parametrize(("updates", "epochs"), [(3, 2), (2, 3)])
def test_updates_per_epoch_gives_the_schedule_of_the_large_batches(updates, epochs):
    model, data = mlp(), classes(37)
    dl = DataLoader(TensorDataset(*data), batch_sampler=UnlistedSizes())
    learn = learner(model, dl, None, F.cross_entropy, [AccumulateGradients(10)])
    with refuses("rough schedule"):
        learn.fit_one_cycle(epochs, 0.1)
    assert torch.equal(weights(learn.model), weights(model))

    learn.fit_one_cycle(epochs, 0.1, cbs=UpdatesPerEpoch(updates))
    reference = learner(model, loader(data, [14, 11, 12]), None, F.cross_entropy)
    reference.fit_one_cycle(2, 0.1)
    assert learn.recorder.lrs == pytest.approx(reference.recorder.lrs)
    assert error(learn, reference, model) < EXACT
