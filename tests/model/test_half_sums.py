"""Weights in half precision: at any window, the gradient is as near the truth as the large batch's is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD
from support import Watch, learner, profiled_peak
from torch import nn

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.model import in_place

WAYS = {
    "gathered": lambda samples: (1, AccumulateGradients(samples)),
    "split": lambda samples: (samples, MicroBatch(1)),
    "general": lambda samples: (samples, MicroBatch(1, whole_loss=True)),
    "parts": lambda samples: (samples, MicroBatch(1, modules="1")),
}


def loss(pred, y):
    return F.cross_entropy(pred.to(torch.promote_types(pred.dtype, torch.float32)), y)


def gradient(model, data, bs, *cbs):
    watch = Watch("before_step", lambda learn: torch.cat([each.grad.flatten() for each in learn.model.parameters()]))
    learn = learner(model, (data[0].to(model[0].weight.dtype), data[1]), bs, loss, [*cbs, watch])
    learn.dls.valid = []
    learn.fit(1)
    return watch.seen[0].double()


@pytest.mark.parametrize("samples, least", [(3, 2**20), (4, 0), (37, 0), (300, 2**20)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_error_is_the_large_batchs(way, dtype, samples, least, monkeypatch):
    monkeypatch.setitem(in_place.LEAST_BYTES, "cpu", least)
    model = nn.Sequential(nn.Linear(8, 32), nn.Sequential(nn.Linear(32, 32), nn.Tanh()), nn.Linear(32, 3)).to(dtype)
    data = (torch.randn(samples, 8) + 1).to(dtype), torch.randint(2, (samples,))
    true = gradient(copy.deepcopy(model).double(), data, samples)
    assert (gradient(model, data, *way(samples)) - true).norm() < 2 * (gradient(model, data, samples) - true).norm()


@pytest.mark.parametrize("samples, copies", [(4, 0), (16, 1)])
def test_it_takes_one_copy_of_the_weights_and_none_for_a_short_window(samples, copies):
    def peak(dtype):
        data = torch.randn(samples, 256).to(dtype), torch.randint(3, (samples,))
        learn = learner(model.to(dtype), data, 1, F.cross_entropy, [AccumulateGradients(samples)], SGD)
        return profiled_peak(lambda: learn.fit(1)) / sum(each.nbytes for each in model.parameters())

    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(32)))
    assert peak(torch.bfloat16) - peak(torch.float32) == pytest.approx(copies, abs=0.25)
