"""A sum over the large batch is never held in float16, where it would overflow although its mean does not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import CpuMixedPrecision, Watch, error, learner
from torch import nn

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ChunkOutputLayer,
    GradientNoiseScale,
    MicroBatch,
    StepInBackward,
    TokenNormalize,
)
from fastai_accum.model.recompute import are_alike, checksum


def convnet(norm):
    layers = [nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), norm(4), nn.ReLU()) for inputs in (3, 4, 4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def trained(model, data, bs, cbs, loss=F.cross_entropy):
    "The learner after four updates in float16, and how many of those it skipped."
    skipped = Watch("after_cancel_step")
    learn = learner(model, data, bs, loss, [*cbs, CpuMixedPrecision(torch.float16), skipped], lr=0.01)
    learn.fit(1)
    return learn, len(skipped.seen)


def alike_images():
    "All have one label, so their gradients add up where random ones would cancel."
    return torch.randn(128, 3, 8, 8), torch.zeros(128, dtype=torch.long)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("bs", "filling"), [(32, lambda: MicroBatch(4)), (4, lambda: AccumulateGradients(32))])
def test_batchnorm_skips_no_update_that_plain_fastai_takes(bs, filling, exact):
    model, data = convnet(nn.BatchNorm2d), alike_images()
    plain, by_plain = trained(model, data, 32, [])
    ours, by_ours = trained(model, data, bs, [filling(), AccumulateBatchNorm(exact)])
    assert by_ours == by_plain < 4
    assert not exact or error(ours, plain, model) < 2e-2


FEATURES = {
    "gathered": (4, lambda: [AccumulateGradients(32), GradientNoiseScale()]),
    "split": (32, lambda: [MicroBatch(4)]),
    "whole loss": (32, lambda: [MicroBatch(4, whole_loss=True)]),
    "checkpoints": (32, lambda: [MicroBatch(4), CheckpointActivations()]),
    "steps": (32, lambda: [MicroBatch(4), StepInBackward()]),
    "chunks": (32, lambda: [MicroBatch(4), ChunkOutputLayer(), TokenNormalize()]),
}


@pytest.mark.parametrize("name", FEATURES)
def test_nor_does_any_other_feature(name):
    model, data, (bs, cbs) = convnet(lambda width: nn.GroupNorm(1, width)), alike_images(), FEATURES[name]
    (plain, by_plain), (ours, by_ours) = trained(model, data, 32, []), trained(model, data, bs, cbs())
    assert by_ours == by_plain < 4 and error(ours, plain, model) < 2e-2


@pytest.mark.parametrize("size, cbs", [(1000, list), (4000, lambda: [ChunkOutputLayer()])], ids=["whole", "chunks"])
def test_class_weights_of_many_tokens_with_weights_in_float16(size, cbs):
    def loss_in(dtype):
        return nn.CrossEntropyLoss(torch.tensor([30.0, 40, 50], dtype=dtype))

    model, x, y = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)), torch.randn(8000, 5), torch.randint(3, (8000,))
    shown = Watch("before_step", lambda learn: float(learn.loss))
    cbs = [MicroBatch(size), *cbs(), shown]
    learner(copy.deepcopy(model).half(), (x.half(), y), 8000, loss_in(torch.float16), cbs).fit(1)
    assert shown.seen == pytest.approx([loss_in(torch.float32)(model(x), y).item()], rel=2e-3)


def test_large_outputs_in_float16_can_still_be_told_apart():
    outputs = torch.ones(200_000, dtype=torch.float16)
    assert not are_alike(checksum(outputs), checksum(2 * outputs), [torch.float16])
