"""The cases of `core/test_precision.py` that need a feature."""

import pytest
import torch
import torch.nn.functional as F
from fastai.learner import Learner
from loss_cases import CASES, PROBLEMS, info_nce
from support import (
    EXACT,
    CpuMixedPrecision,
    classes,
    error,
    learner,
    mlp,
    said,
    weights,
)
from test_precision import compiled_pair, in_float32
from torch import nn
from vision_models import cnn, images

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, CheckpointActivations, MicroBatch
from fastai_accum.sequences.unrolling import unroll
from fastai_accum.utils.devices import autocast_dtype
from fastai_accum.utils.trials import IN_TRIAL


@pytest.mark.parametrize("is_outside", [True, False])
def test_truncation_in_float16_waits_for_the_scale_or_says_so(is_outside):
    def gradient(dtype):
        def step(state, t):
            with torch.autocast("cpu", torch.float16, enabled=dtype is not None):
                state = cell(state + memory[t]).tanh()
            return state.float(), state.float().square().mean() * 1e-5

        memory = x.tanh()
        with torch.autocast("cpu", torch.float16, enabled=dtype is not None and is_outside):
            loss, _ = unroll(step, torch.zeros(64, 8), 6, chunk=2, truncate=True)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss * 2**20, [cell.weight, x])])

    cell, x = nn.Linear(8, 8), torch.randn(6, 64, 8, requires_grad=True)
    (halved, messages), full = said(gradient, torch.float16), gradient(None)
    assert (
        ((halved - full).norm() < 2e-3 * full.norm()) == is_outside != any("around unroll" in each for each in messages)
    )


REPLAYS = {
    "two denominators": lambda: (
        *PROBLEMS["tokens"](),
        CASES["own mean and sum, in place"][1],
        4,
        [AccumulateGradients(16)],
    ),
    "whole loss": lambda: (*PROBLEMS["real"](), info_nce, 16, [MicroBatch(4)]),
    "batchnorm": lambda: (cnn(), images(32), F.cross_entropy, 4, [AccumulateGradients(16), AccumulateBatchNorm(True)]),
    "checkpoints": lambda: (mlp(), classes(), F.cross_entropy, 16, [MicroBatch(4), CheckpointActivations("0")]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", REPLAYS)
def test_replays_run_under_the_same_autocast(name, dtype):
    model, data, loss, bs, cbs = REPLAYS[name]()
    learn, seen = (
        learner(model.float(), in_float32(data), bs, loss, [*cbs, CpuMixedPrecision(dtype, init_scale=8.0)]),
        [],
    )
    layer = next(module for module in learn.model.modules() if isinstance(module, nn.Linear | nn.Conv2d))
    layer.register_forward_pre_hook(
        lambda *_: None if IN_TRIAL.get() else seen.append(autocast_dtype(torch.device("cpu")))
    )
    learn.fit(1)
    assert set(seen) == {dtype} and not torch.is_autocast_enabled("cpu")
    assert not torch.equal(weights(learn.model), weights(model))


def test_a_compiled_model_with_batchnorm():
    model, cbs = cnn(), [AccumulateGradients(16), AccumulateBatchNorm(exact=True)]
    ours, reference, graphs = compiled_pair(model, images(16), F.cross_entropy, 8, cbs)
    assert error(ours, reference, model) < EXACT and graphs[1] == graphs[2] < 12


@pytest.mark.parametrize("measure", [Learner.memory_report, Learner.bs_find, lambda learn: learn.add_cb(MicroBatch())])
def test_a_compiled_model_is_still_compiled_after_it_was_measured(measure):
    torch.compiler.reset()
    learn, calls = learner(mlp(), classes(48), 8, F.cross_entropy), []
    learn.model = torch.compile(
        learn.model, backend=lambda graph, _: lambda *x: calls.append(learn.training) or graph(*x)
    )
    result = measure(learn)
    assert not calls and ("without torch.compile" in repr(result)) == (measure is Learner.memory_report)
    learn.fit(1)
    assert sum(calls) >= 3
