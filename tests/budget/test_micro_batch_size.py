import math

import pytest
import torch
import torch.nn.functional as F
from fastai.optimizer import Adam
from hypothesis import given
from hypothesis import strategies as st
from loss_cases import info_nce
from support import (
    EXACT,
    classes,
    error,
    learner,
    mlp,
    randn,
    trained_pair,
    weights,
)
from torch import nn

from fastai_accum import MicroBatch
from fastai_accum.measure.peaks import largest_fitting
from fastai_accum.utils.sizes import read_bytes
from fastai_accum.utils.trials import IN_TRIAL


def limit(learn, most, error=torch.OutOfMemoryError):
    "Fail on more than `most` samples, at the end of the forward pass. The model's test has room for two."
    calls, forward = [], learn.model.forward

    def checked(x):
        output = forward(x)
        calls.append(len(x))
        if len(x) > (2 if IN_TRIAL.get() and most == 1 else most):
            raise error("out of memory" if error is torch.OutOfMemoryError else "a fault of the model's")
        return output

    learn.model.forward = checked
    return calls


@pytest.mark.parametrize("loss", [F.mse_loss, info_nce])
@pytest.mark.parametrize("most", [1, 5, 11, 16])
def test_it_finds_the_largest_size_that_the_device_takes(most, loss):
    model, data = mlp(), (randn(96, 5), randn(96, 3))
    ours, reference = learner(model, data, 16, loss, [MicroBatch()]), learner(model, data, 16, loss)
    limit(ours, most)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT and ours.micro_batch.micro_size == most
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]))


@pytest.mark.parametrize("closes_over_it", [True, False])
def test_an_optimizer_that_is_made_for_one_model_is_not_tried(closes_over_it):
    def fit(learn):
        def make(_, lr):
            return Adam([list(layer.parameters()) for layer in learn.model[::2]], lr)

        learn.opt_func = make if closes_over_it else lambda given, lr: Adam([given[:2], [given[2], given[3]]], lr)
        learn.fit(1), learn.fit(1)

    model = mlp()
    assert error(*trained_pair(model, classes(), F.cross_entropy, [MicroBatch()], 16, fit=fit), model) < EXACT


def test_a_redone_window_draws_what_it_would_have_drawn():
    model, data = nn.Sequential(nn.Dropout(), mlp()), classes(16)
    redone, direct, alike = (learner(model, data, 16, F.cross_entropy, [MicroBatch(size)]) for size in ("auto", 4, 3))
    limit(redone, 4)
    for learn in redone, direct, alike:
        torch.manual_seed(1)
        learn.fit(1)
    assert redone.micro_batch.micro_size == 3 and error(redone, alike, model) < EXACT
    if torch.__version__ >= "2.10":  # in 2.6, the masks depend on where a batch is cut
        assert torch.equal(weights(redone.model), weights(direct.model))


@pytest.mark.parametrize(
    "size, raised, message",
    [
        ("auto", torch.OutOfMemoryError, "one sample at a time. Try"),
        ("auto", RuntimeError, "^a fault"),
        (4, torch.OutOfMemoryError, "^out of memory$"),
    ],
)
def test_errors_that_shrinking_cannot_mend(size, raised, message):
    model = mlp()
    learn = learner(model, classes(), 16, F.cross_entropy, [MicroBatch(size)])
    limit(learn, 0, raised)
    with pytest.raises(raised, match=message):
        learn.fit(1)
    assert torch.equal(weights(learn.model), weights(model))


@pytest.mark.parametrize(
    "text, size", [("2GB", 2e9), (" 1.5 GiB ", 1.5 * 2**30), ("512mb", 512e6), ("4096", 4096), (2e9, 2e9)]
)
def test_reading_a_budget(text, size):
    assert read_bytes(text) == size


@given(st.integers(0, 5000), st.integers(1, 3000), st.sampled_from([0.5, 1, 2]), st.integers(1, 3000))
def test_the_search_agrees_with_trying_every_size(budget, most, power, refused_above):
    probes = []

    def cost(size):
        return 100 + size**power if size <= refused_above else math.inf

    found = largest_fitting(lambda size: probes.append(size) or [cost(size)], budget, range(1, most + 1))
    assert found == sum(cost(size) <= budget for size in range(1, most + 1)) and len(probes) < 25


def test_cudnn_finding_no_engine_is_out_of_memory():
    def refuse(model, xb):
        if len(xb[0]) > 4:
            raise RuntimeError("GET was unable to find an engine to execute this computation")

    learn = learner(mlp(), classes(32), 16, F.cross_entropy, [MicroBatch()])
    learn.model.register_forward_pre_hook(refuse)
    learn.fit(1)
    assert learn.micro_batch.micro_size == 4
