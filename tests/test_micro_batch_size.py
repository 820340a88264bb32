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
    OPTIMIZERS,
    ClassesFirst,
    SkipValidation,
    Watch,
    classes,
    error,
    learner,
    mlp,
    profiled_peak,
    randn,
    trained_pair,
    weights,
)
from torch import nn
from vision_models import cnn, images

from fastai_accum import AccumulateBatchNorm, MicroBatch
from fastai_accum.measure.peaks import largest_fitting
from fastai_accum.utils.sizes import read_bytes


def limit(learn, most, error=torch.OutOfMemoryError, after=0):
    "Fail on more than `most` samples, at the end of the forward pass and once `after` passes have gone through."
    calls = []

    def check(model, xb, _):
        calls.append(len(xb[0]))
        if len(xb[0]) > most and len(calls) > after:
            raise error("out of memory" if error is torch.OutOfMemoryError else "a fault of the model's")

    learn.model.register_forward_hook(check)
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


@pytest.mark.parametrize("failing_call", [3, 8])
def test_running_out_in_mid_window_loses_and_repeats_nothing(failing_call):
    model, data = cnn(), images(32)
    ours = learner(model, data, 16, F.cross_entropy, [MicroBatch(), AccumulateBatchNorm(exact=True)])
    reference = learner(model, data, 16, F.cross_entropy)
    calls, failures = limit(ours, 8), iter([True])

    def fail_once(*_):
        if len(calls) == failing_call and next(failures, False):
            raise torch.OutOfMemoryError("out of memory")

    ours.model.register_forward_hook(fail_once)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())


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
    redone, direct = (learner(model, data, 16, F.cross_entropy, [MicroBatch(size)]) for size in ("auto", 4))
    limit(redone, 4)
    for learn in redone, direct:
        torch.manual_seed(1)
        learn.fit(1)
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


def wide():
    model = ClassesFirst()
    model.body = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).double()
    return model


def sequences(length, n=64):
    return randn(n, length, 5), torch.randint(3, (n, length))


def test_a_budget_holds_by_torchs_own_count_and_is_used():
    model, data = wide(), sequences(100)
    ours, reference = trained_pair(
        model, data, F.cross_entropy, [MicroBatch(memory="3MB")], 64, 64, opt=OPTIMIZERS["adam"]
    )
    assert error(ours, reference, model) < EXACT

    def peak(size):
        learn = learner(model, data, 64, F.cross_entropy, [MicroBatch(size)], opt=OPTIMIZERS["adam"])
        return profiled_peak(lambda: learn.fit(2, cbs=SkipValidation())) + weights(model).nbytes

    size = ours.micro_batch.micro_size
    assert peak(size) <= 3e6 < 1.07 * peak(size + 1)  # there is a margin


def test_longer_samples_are_measured_again():
    sizes = Watch("after_batch", lambda learn: learn.micro_batch.micro_size)
    learner(
        wide(), [sequences(50), sequences(200), sequences(50)], None, F.cross_entropy, [MicroBatch(memory="3MB"), sizes]
    ).fit(1)
    assert sizes.seen[0] > 3 * sizes.seen[1] and sizes.seen[2] == sizes.seen[1]


def test_a_budget_below_one_sample():
    learn = learner(wide(), sequences(100), 64, F.cross_entropy, [MicroBatch(memory="100kB")])
    with pytest.raises(ValueError, match=r"One sample needs .* but memory is 100\.0 kB\. Try"):
        learn.fit(1)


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


def test_a_budget_holds_for_text_that_is_longer_than_the_first_batchs():
    ids = torch.randint(1, 500, (64, 128))
    ids[1:32, 8:] = 0
    model, budget = nn.Sequential(nn.Embedding(500, 1024), nn.Linear(1024, 500)), 30e6
    cbs = [MicroBatch(memory=budget, pad_idx=0), SkipValidation()]
    learn = learner(model, (ids, ids), 32, lambda pred, y: F.cross_entropy(pred.mT, y, ignore_index=0), cbs)
    learn.fit(1)
    size = learn.micro_batch.micro_size
    learn = learner(model, (ids, ids), 32, learn.loss_func, [MicroBatch(size, pad_idx=0), SkipValidation()])
    assert 0.8 * budget < weights(model).nbytes + profiled_peak(lambda: learn.fit(1)) < 1.02 * budget


def test_cudnn_finding_no_engine_is_out_of_memory():
    def refuse(model, xb):
        if len(xb[0]) > 4:
            raise RuntimeError("GET was unable to find an engine to execute this computation")

    learn = learner(mlp(), classes(32), 16, F.cross_entropy, [MicroBatch()])
    learn.model.register_forward_pre_hook(refuse)
    learn.fit(1)
    assert learn.micro_batch.micro_size == 4
