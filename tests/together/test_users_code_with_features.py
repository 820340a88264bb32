"""The cases of `core/test_users_code.py` that need a feature."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    SkipValidation,
    classes,
    learner,
    mlp,
)
from test_users_code import sources
from torch import nn


def by_len(pred, y):
    return F.cross_entropy(pred, y, reduction="sum") / len(y)


class CountingObject:
    samples = 0

    def __call__(self, pred, y):
        self.samples += len(y)
        return by_len(pred, y)


class CountingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("samples", torch.tensor(0))

    def forward(self, pred, y):
        self.samples += len(y)
        return by_len(pred, y)


@sources
@pytest.mark.parametrize("make", [CountingObject, CountingModule])
def test_a_loss_sees_each_sample_once_and_its_attributes_none_of_a_dry_run(make, bs, source):
    learn = learner(mlp(), classes(32), bs, make(), [source(), SkipValidation()])
    learn.check_accumulation()
    learn.fit(2)
    assert learn.loss_func.samples == 2 * 32
