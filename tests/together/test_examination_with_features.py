"""The cases of `model/test_examination.py` that need a feature."""

import pytest
import torch
import torch.nn.functional as F
from random_models import Mixed
from real_models import WINDOW, Wired
from support import (
    EXACT,
    learner,
    mlp,
)
from test_examination import around, centred, deep, setup_of
from torch import nn
from wording import warns

from fastai_accum import (
    AccumulateBatchNorm,
    CheckpointActivations,
    GradientNoiseScale,
    MicroBatch,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_not_taken_for_mixing(dtype):
    from torchvision.models import resnet18

    model = resnet18(num_classes=3, norm_layer=lambda channels: nn.GroupNorm(4, channels)).to(dtype)
    data = torch.randn(8, 3, 32, 32).to(dtype), torch.arange(8) % 3
    check = learner(model, data, 8, F.cross_entropy, [MicroBatch(4)]).check_accumulation()
    assert check.route.startswith("Each micro-batch goes through the model and the loss")


def test_a_model_that_takes_its_own_gradient_stays_on_one_pass():
    def forward(m, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(m.body(x).sum(), x, create_graph=True)[0]

    check = setup_of(Wired(forward, body=mlp())).learner(WINDOW, MicroBatch(3)).check_accumulation()
    assert check.exact and "Each micro-batch goes through" in check.route


def test_the_largest_parts_are_found():
    blocks = nn.ModuleList(nn.Sequential(mlp(4, 4), Mixed(centred) if index == 1 else nn.Tanh()) for index in range(3))
    model = Wired(lambda m, x: m.blocks[2](m.blocks[1](m.blocks[0](m.body(x)))), body=mlp(4), blocks=blocks)
    check = setup_of(model).learner(WINDOW, MicroBatch(3)).check_accumulation()
    assert check.exact
    assert check.route.endswith("samples affect each other. Split: body, blocks.0, blocks.1.0, blocks.2.")


def test_the_noise_scale_says_that_it_has_no_estimate():
    with warns("no noise estimate"):
        assert around(Mixed(centred)).error(WINDOW, MicroBatch(3), GradientNoiseScale())[0] < EXACT


@pytest.mark.parametrize("other", [lambda: CheckpointActivations("blocks.?"), CheckpointActivations])
def test_parts_with_checkpoints(other):
    assert deep().error(WINDOW, MicroBatch(3), other())[0] < EXACT


def test_parts_with_exact_batchnorm():
    setup = deep()
    setup.model.body.insert(1, nn.BatchNorm1d(8).double())
    setup.model.blocks[1].append(nn.BatchNorm1d(4).double())
    assert setup.error(WINDOW, MicroBatch(3), AccumulateBatchNorm(exact=True))[0] < EXACT


def test_parts_within_a_budget():
    setup = setup_of(
        Wired(lambda m, x: centred(m.body(x)), body=nn.Sequential(mlp(20_000), nn.Tanh(), nn.AdaptiveAvgPool1d(3)))
    )
    splitter = MicroBatch(memory="6MB")
    assert setup.error(WINDOW, splitter)[0] < EXACT and 1 <= splitter.micro_size < WINDOW
