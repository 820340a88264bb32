"""Exact BatchNorm, layer by layer: what it solves in two passes, and what it must leave to repeated ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from real_models import RealRows, Wired
from support import EXACT, SkipValidation, classes, error, learner, profiled_peak, randn, weights
from test_batchnorm_passes import ROUTES, exactly, wide
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, CheckpointActivations, MicroBatch
from fastai_accum.batchnorm import exact

FEWEST = [3, 2]  # in a fit's first update, one more pass checks the solver


def passes(learn):
    return learn.accumulate_batch_norm.passes


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def in_place_residual(m, x):
    out = m.b(m.a(x).relu_())
    out += x
    return out.relu_()


SOLVED = {
    "a residual in place": in_place_residual,
    "a skip over both": lambda m, x: torch.cat([m.b(m.a(x).tanh()), x], 1).view(len(x), 2, -1).amax(1),
    "side by side": lambda m, x: m.a(x) * m.b(x),
    "one layer twice": lambda m, x: m.b(m.a(m.a(x).tanh()).tanh()),
    "a detached branch": lambda m, x: m.b(m.a(x)) + m.a(x).detach() ** 2,
    "a custom Function": lambda m, x: m.b(Swish.apply(m.a(x))),
    "a shape changed in place": lambda m, x: m.b(m.a(x).tanh().clone().unsqueeze_(1).sum(1)),
    "chunks": lambda m, x: m.b(torch.cat(m.a(x).chunk(2, 1)[::-1], 1).tanh()),
}


def writes_into_a_view(m, x):
    out = m.a(x).clone()
    out[:, :8] *= 3
    return m.b(out.tanh())


def wired(middle):
    def block():
        return nn.Sequential(nn.Linear(96, 96), nn.BatchNorm1d(96))

    parts = {"first": wide(2)[:-1], "a": block(), "b": block(), "last": nn.Linear(96, 3)}
    return Wired(lambda m, x: m.last(middle(m, m.first(x))), **parts).double()


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", SOLVED)
def test_these_take_the_fewest_passes(name, route):
    assert passes(exactly(wired(SOLVED[name]), classes(26), route)) == FEWEST


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("route", ROUTES)
def test_a_recording_that_is_wrong_costs_only_time(route):
    assert min(passes(exactly(wired(writes_into_a_view), classes(32), route))) > 3


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("route", ROUTES)
def test_a_solver_that_runs_out_of_memory_costs_only_time(route, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(exact.Solver, "_sums", refuse)
    assert min(passes(exactly(wide(), classes(32), route))) > 3


@pytest.mark.long
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(list(SOLVED)), min_size=1, max_size=4), st.integers(1, 7), st.integers(0, 150_000))
def test_any_room_gives_the_real_batchs_update(monkeypatch, names, size, room):
    def middle(m, x):
        for name in names:
            x = SOLVED[name](m, x).tanh()
        return x

    torch.manual_seed(0)
    monkeypatch.setattr(exact.ExactStatistics, "_room", lambda _, program, __: program.saved_bytes + room)
    exactly(wired(middle), classes(16), "split", size)


def fit_exactly(model, route="gathered", cbs=()):
    bs, callback = ROUTES[route](4)
    learn = learner(model, classes(32), bs, F.cross_entropy, [callback, AccumulateBatchNorm(exact=True), *cbs])
    learn.fit(1, cbs=SkipValidation())
    return learn


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("route", ROUTES)
def test_dropout_draws_the_same_masks_in_the_recording(route):
    "Or the last pass would not bear its numbers out."
    model = wired(lambda m, x: m.b(F.dropout(m.a(F.dropout(x, 0.3)), 0.5)))
    assert passes(fit_exactly(model, route)) == FEWEST


def test_with_checkpoints_and_with_frozen_first_layers():
    model = wide(8, 256)
    model[:3].requires_grad_(False)
    assert passes(fit_exactly(model, cbs=[CheckpointActivations(modules=["4", "6"])])) == FEWEST
    assert passes(exactly(model, classes(32), "split")) == FEWEST


def test_under_autocast():
    x, y = classes(32)
    learn = learner(wide().float(), (x.float(), y), 4, F.cross_entropy, [AccumulateGradients(16)])
    with torch.autocast("cpu", torch.bfloat16):
        learn.fit(1, cbs=[batchnorm := AccumulateBatchNorm(exact=True), SkipValidation()])
    assert batchnorm.passes == FEWEST


def test_the_model_sees_micro_batches_only_and_a_generator_of_its_own_is_not_drawn_from_again():
    model, rows = wired(lambda m, x: m.b(m.a(x)) + 0 * torch.rand((), generator=m.generator)), RealRows()
    model.generator = torch.Generator()
    ours = exactly(model, classes(32), "gathered", prepare=lambda learn: learn.model.register_forward_pre_hook(rows))
    assert rows.most == 4 and min(passes(ours)) > 3


def test_an_interruption_leaves_zero_gradients(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    learn = fit_exactly(wide())
    monkeypatch.setattr(exact.Solver, "_sums", interrupt)
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert all(torch.equal(each.grad, torch.zeros_like(each)) for each in learn.model.parameters())


@pytest.mark.long
def test_a_larger_budget_buys_less_work():
    blocks = [nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), nn.Tanh()) for _ in range(16)]
    model = nn.Sequential(nn.Conv1d(5, 16, 1), *blocks, nn.Conv1d(16, 3, 1)).double()
    make = partial(learner, model, (randn(16, 5, 200), torch.randint(3, (16, 200))), 16, F.cross_entropy)
    reference, convolutions = make(), []
    reference.fit(1, cbs=SkipValidation())
    for budget in 3e6, 9e6:
        ours = make([MicroBatch(2), AccumulateBatchNorm(exact=True), SkipValidation()]).to_budget(budget)
        assert weights(model).nbytes + profiled_peak(partial(ours.fit, 1)) <= budget
        assert error(ours, reference, model) < EXACT and passes(ours) == FEWEST[:1]
        profile = torch.profiler.profile()
        ours.fit(2, cbs=Callback(before_epoch=lambda own, start=profile.start: own.epoch and start()))
        profile.stop()
        convolutions.append(sum(event.name == "aten::_convolution" for event in profile.events()) / (18 * 8))
    assert convolutions[1] < 4.5 and convolutions[1] < convolutions[0] - 0.2
