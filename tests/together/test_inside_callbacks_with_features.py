"""The cases of `core/test_inside_callbacks.py` that need a feature."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keyword_models import task
from real_models import Wired
from support import (
    EXACT,
    SkipValidation,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    randn,
    trained_pair,
)
from test_inside_callbacks import WAYS, Evaluating, wide
from torch import nn
from wording import refuses

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    MicroBatch,
    hf_learner,
    unroll,
)


@pytest.mark.parametrize("bs, make", [(2, lambda: AccumulateGradients(8)), (8, lambda: MicroBatch(2))])
def test_generating_in_mid_epoch(bs, make):
    def generate(learn):
        return learn.model.eval().generate(prompts, max_new_tokens=3, do_sample=False, use_cache=True, pad_token_id=0)

    model, _ = task("causal")
    prompts, trained = torch.randint(3, 20, (5, 4)), []
    for size, cbs in (bs, [make()]), (8, []):
        ids = torch.stack([torch.arange(3, 9).roll(index) for index in range(16)])
        batches = [{"input_ids": part, "labels": part} for part in ids.split(size)]
        trained.append(
            learn := hf_learner(
                copy.deepcopy(model), batches, cbs=[*cbs, Evaluating("after_step", generate), SkipValidation()]
            )
        )
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, 1e-3)
        assert not learn.model._forward_pre_hooks
    assert error(*trained, model) < 1e-3
    torch.testing.assert_close(*(learn.evaluating.results for learn in trained))


def saved(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def jacobian(model, x):
    def call(own):
        return torch.func.functional_call(model, own, (x,)).sum()

    return torch.func.grad(call)({name: each.detach() for name, each in model.named_parameters()})["2.weight"]


TRANSFORMS = {
    "script": lambda model, x: saved(torch.jit.script(model))(x),
    "script a part": lambda model, x: torch.jit.script(model[2])(model[0](x)),
    "trace": lambda model, x: saved(torch.jit.trace(model, x))(x[:7]),
    "grad": jacobian,
    "vmap": lambda model, x: torch.func.vmap(model)(x[:, None]),
    "other weights": lambda model, x: torch.autograd.grad(
        torch.func.functional_call(
            model, {"2.weight": (own := model[2].weight.detach().sin().requires_grad_())}, (x,)
        ).sum(),
        own,
    )[0],
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "bs, make", [*WAYS.values(), (16, lambda: [CheckpointActivations(["2"])])], ids=[*WAYS, "checkpoints"]
)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforming_the_model_from_a_callback(name, bs, make):
    model, x = wide(), randn(9, 5)
    ours, reference = trained_pair(
        model,
        classes(32),
        F.cross_entropy,
        make(),
        bs,
        shared=lambda: [Watch("after_step", lambda learn: TRANSFORMS[name](learn.model, x).detach())],
    )
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.watch.seen, reference.watch.seen)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_with_accumulating_batchnorm():
    watch, x = Watch("after_train", lambda learn: torch.jit.script(learn.model).eval()(x)), randn(9, 5)
    learn = learner(
        nn.Sequential(mlp(), nn.BatchNorm1d(3)).double(),
        classes(),
        16,
        F.cross_entropy,
        [MicroBatch(4), AccumulateBatchNorm(), watch],
    )
    learn.fit(1)
    torch.testing.assert_close(watch.seen[0], learn.model.eval()(x))


def test_a_checkpoint_that_ends_in_rrelu():
    model = nn.Sequential(*(nn.Sequential(mlp(5), nn.RReLU()) for _ in range(3)))
    assert accumulation_error(model, classes(96), F.cross_entropy, [CheckpointActivations("?")], 16) < EXACT


@pytest.mark.parametrize("make", [lambda: CheckpointActivations("net"), lambda: MicroBatch(4, modules="net")])
def test_a_second_run_that_gives_another_result_stops(make):
    generator = np.random.default_rng(0)
    noisy = Wired(lambda m, x: (m.layer(x) * generator.random()).tanh(), layer=mlp())
    with refuses("not repeatable"):
        learner(Wired(lambda m, x: m.net(x), net=noisy), classes(), 16, F.cross_entropy, [make()]).fit(1)


def test_a_step_with_its_own_generator_stops_and_the_advice_works():
    def gradient(coin, is_ours):
        def step(state, _):
            state = (state * weight + (coin() < 0.5)).tanh()
            return state, state.sum()

        torch.manual_seed(0)
        weight, state, loss = torch.ones(3, dtype=torch.float64, requires_grad=True), torch.ones(3).double(), 0
        for time in range(0 if is_ours else 25):
            state, term = step(state, time)
            loss = loss + term
        return torch.autograd.grad(unroll(step, state, 25)[0] if is_ours else loss, weight)

    with refuses("not repeatable"):
        gradient(np.random.default_rng(0).random, True)
    torch.testing.assert_close(*(gradient(lambda: torch.rand(()), is_ours) for is_ours in (True, False)))
