import random

import pytest
import torch
import torch.nn.functional as F
import torchvision
from fastai.vision.all import DynamicUnet, GradientAccumulation, create_body
from support import (
    EXACT,
    CpuMixedPrecision,
    RaiseAt,
    SkipValidation,
    Watch,
    classes,
    error,
    learner,
    profiled_peak,
    randn,
    trained_pair,
    weights,
)
from text_models import CausalLM, padded_ids
from torch import nn
from vision_models import images

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, CheckpointActivations, MicroBatch


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1))

    def forward(self, x, *, extra):
        return (self.linear(x) * random.random() + extra["skip"]).tanh().sin()


class Awkward(nn.Module):
    "Dropout, BatchNorm, Python's generator, keyword arguments, and blocks that change an input which is used again."

    def __init__(self):
        super().__init__()
        blocks = [
            nn.Sequential(
                nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 4, 1)
            )
            for _ in range(6)
        ]
        self.stem, self.blocks, self.keywords = nn.Conv2d(2, 4, 1), nn.Sequential(*blocks), Keywords()

    def forward(self, x):
        x = self.stem(x)
        return self.keywords(self.blocks(x), extra={"skip": x}).mean((2, 3))


def same_draws(learn):
    random.seed(0)
    learn.fit(2)


def assert_same(ours, reference, model):
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())
    assert not any("forward" in vars(module) for module in ours.model.modules())


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("modules", ["auto", ["blocks.?", Keywords], "blocks", ["stem", nn.BatchNorm2d]])
def test_the_same_training(modules, frozen):
    model, checkpoints = Awkward().double(), CheckpointActivations(modules)
    for part in [model.stem, *model.blocks[:2]] * frozen:
        part.requires_grad_(False)
    keys = Watch("after_pred", lambda learn: list(learn.model.state_dict()))
    assert_same(*trained_pair(model, images(), F.cross_entropy, [checkpoints, keys], 16, fit=same_draws), model)
    assert checkpoints.plan.segments and keys.seen[-1] == list(model.state_dict())


def norm_stack(depth=6):
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*blocks).double()


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize(
    "bs, filling", [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4, whole_loss=True))]
)
def test_with_exact_batchnorm(bs, filling):
    model, cbs = norm_stack(), [CheckpointActivations(), AccumulateBatchNorm(exact=True), filling()]
    assert_same(*trained_pair(model, classes(), F.cross_entropy, cbs, bs), model)


@pytest.mark.parametrize(
    "others",
    [
        lambda: [AccumulateGradients(16), AccumulateBatchNorm()],
        lambda: [GradientAccumulation(16)],
        lambda: [CpuMixedPrecision(torch.bfloat16)],
    ],
)
def test_it_changes_nothing_beside_other_callbacks(others):
    model, (x, y) = norm_stack().float(), classes(32)
    pair = trained_pair(model, (x.float(), y), F.cross_entropy, [CheckpointActivations()], 4, 4, shared=others)
    assert_same(*pair, model)
    assert not torch.is_autocast_enabled("cpu")


def test_fastais_unet():
    def unet(*cbs):
        torch.manual_seed(0)
        body = create_body(torchvision.models.resnet18(), pretrained=False, cut=6)
        learn = learner(
            nn.Linear(1, 1),
            (randn(4, 3, 16, 16), torch.randint(2, (4, 16, 16))),
            2,
            F.cross_entropy,
            [*cbs, SkipValidation()],
        )
        learn.model = DynamicUnet(body, 2, (16, 16)).double()  # a copy's hooks would feed the original
        return learn

    start, ours, reference = unet(), unet(CheckpointActivations()), unet()
    for learn in ours, reference:
        learn.fit(1)
    assert_same(ours, reference, start.model)
    assert ours.checkpoint_activations.plan.after < 0.7 * ours.checkpoint_activations.plan.before


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("modules", ["auto", "gpt.transformer.h"])
def test_hugging_face_with_its_own_loss(modules):
    model, ids = CausalLM(own_loss=True, dropout=0.1), padded_ids()
    shared = lambda: [AccumulateGradients(16)]  # noqa: E731
    assert_same(
        *trained_pair(model, (ids, ids), lambda output, y: output.loss, [CheckpointActivations(modules)], 4, 4, shared),
        model,
    )


def tall():
    return nn.Sequential(nn.Linear(5, 32), *(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(48))).double()


def test_a_budget_is_met_with_no_more_recomputing_than_it_needs():
    recomputed, model = [], tall()
    for budget in 3.5e6, 5e6, 10e6:
        learn = learner(
            model, classes(1024), 512, F.cross_entropy, [CheckpointActivations(memory=budget), SkipValidation()]
        )
        calls = []
        for block in learn.model[1:]:
            block[0].register_forward_pre_hook(lambda *_, calls=calls: calls.append(None))
        learn.add_cb(Watch("before_batch", lambda learn, calls=calls: calls.clear()))
        peaks = []  # of the training itself, after the plan is made
        learn._do_fit = lambda train=learn._do_fit, peaks=peaks: peaks.append(profiled_peak(train))
        learn.fit(1)
        assert peaks[0] + weights(model).nbytes < 1.03 * budget
        recomputed.append(len(calls) - 48)
    assert 48 > recomputed[0] > recomputed[1] > recomputed[2] == 0


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"memory": "1MB"}, r"lowest peak .* is \d\.\d MB"),
        ({"modules": "encoder"}, "not in the model"),
        ({"modules": "1", "memory": "1GB"}, "auto"),
    ],
)
def test_what_cannot_be_done(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        learner(tall(), classes(512), 512, F.cross_entropy, [CheckpointActivations(**arguments)]).fit(1)


def test_an_interrupt_leaves_no_wrapper():
    learn = learner(
        tall(), classes(), 8, F.cross_entropy, [CheckpointActivations(), RaiseAt("after_batch", 2, KeyboardInterrupt)]
    )
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert not any("forward" in vars(module) or module._forward_hooks for module in learn.model.modules())
