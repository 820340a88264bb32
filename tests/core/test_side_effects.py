"""The user's code sees what it would see in plain fastai, and nothing of theirs is copied or put back."""

import gc
import itertools
import queue
import signal
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, CancelBatchException
from loss_cases import WEIGHT
from real_models import Wired
from support import EXACT, SkipValidation, classes, error, learner, mlp, profiled_peak, weights
from torch import nn
from wording import refuses

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.trials import IN_TRIAL


def per_sample(pred, y):
    return F.cross_entropy(pred, y, reduction="none")


# Each makes `effect(pred, y, index)`, which gives a term of the loss, and `seen()`, which gives its records.


BASES = {
    "stock": F.cross_entropy,
    "by len": lambda pred, y: per_sample(pred, y).sum() / len(y),
    "two denominators": lambda pred, y: F.cross_entropy(pred, y, WEIGHT) + pred.square().mean(),
}


WAYS = {"gathered": (4, lambda: AccumulateGradients(16)), "split": (16, lambda: MicroBatch(4))}
ways = pytest.mark.parametrize("bs, make", WAYS.values(), ids=WAYS)


@ways
def test_a_flag_that_a_signal_sets_stays_set(bs, make):
    class Preempt(Callback):
        stop = False

        def after_loss(self):
            if not self.stop:
                signal.raise_signal(signal.SIGINT)

    callback, stops = Preempt(), []
    previous = signal.signal(signal.SIGINT, lambda *_: stops.append(setattr(callback, "stop", True)))
    try:
        learner(mlp(), classes(), bs, BASES["by len"], [make(), callback]).fit(1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert callback.stop and len(stops) == 1


@ways
@pytest.mark.parametrize("holder", ["loss", "model", "callback"])
def test_what_the_users_objects_hold_is_not_copied(holder, bs, make):
    def most_traced(count):
        held = [np.ones(100_000) for _ in range(count)] + [torch.ones(100_000) for _ in range(count)]
        model = Wired(lambda m, x: m.net(x) + 0 * len(m.held), net=mlp(), held=[])
        learn = learner(model, classes(), bs, F.cross_entropy, [make()])
        learn.loss_func = lambda pred, y: BASES["by len"](pred, y) + 0 * len(held if holder == "loss" else ())
        learn.model.held, learn.model.table = (held, torch.cat(held[count:])) if holder == "model" else ([], None)
        learn.add_cb(callback := Callback(after_loss=lambda callback: len(callback.held)))
        callback.held = held if holder == "callback" else []
        tracemalloc.start()
        in_torch = profiled_peak(lambda: learn.fit(1))
        in_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return in_torch, in_python

    most_traced(1)
    assert all(large < small + 300_000 for small, large in zip(most_traced(1), most_traced(30), strict=True))


def logging(loss, seen):
    return lambda pred, y: seen.append(len(y)) or loss(pred, y)


def wide(loss, *cbs):
    torch.manual_seed(0)
    learn = learner(mlp(20_000), classes(128), 64, F.cross_entropy, [*cbs, SkipValidation()])
    learn.loss_func = loss
    return learn


def test_large_outputs_start_in_one_pass_and_each_sample_is_seen_once():
    seen = []
    ours, stock = wide(logging(BASES["by len"], seen), MicroBatch(4)), wide(F.cross_entropy, MicroBatch(4))
    peaks = [profiled_peak(lambda learn=learn: learn.fit(1)) for learn in (ours, stock)]
    assert sum(seen) == 128 and max(seen) == 4 and peaks[0] <= 1.05 * peaks[1]
    torch.testing.assert_close(weights(ours.model), weights(stock.model))


def test_a_coupled_loss_on_large_outputs_stops_and_the_advice_works():
    def root(pred, y):
        return F.cross_entropy(pred, y).sqrt()

    with refuses("loss needs the whole batch") as caught:
        wide(root, MicroBatch(4)).fit(1)
    seen, reference = [], wide(root)
    ours = wide(logging(root, seen), MicroBatch(4, whole_loss=True))
    for learn in ours, reference:
        learn.fit(1)
    assert "whole_loss=True" in str(caught.value) and seen == [64, 64]
    torch.testing.assert_close(weights(ours.model), weights(reference.model))


def test_a_teacher_that_the_loss_holds_gets_micro_batches():
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Sequential(mlp(20_000), nn.AdaptiveAvgPool1d(3)).requires_grad_(False)

        def forward(self, pred, y):
            return F.mse_loss(pred, self.teacher(F.pad(pred, (0, 2))))

    model, data, loss = mlp(), classes(128), Perceptual()
    ours, reference = (learner(model, data, 64, loss, cbs) for cbs in ([MicroBatch(4)], []))
    peaks = [profiled_peak(lambda learn=learn: learn.fit(1)) for learn in (ours, reference)]
    assert peaks[0] < peaks[1] / 4 and error(ours, reference, model) < EXACT


@pytest.fixture
def _busy_collector():
    "It collects all the time, and each time runs code that has a side effect."
    threshold, phases = gc.get_threshold(), []
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    gc.set_threshold(2, 10**6, 10**6)
    yield
    gc.set_threshold(*threshold)
    gc.callbacks.pop()


@pytest.mark.usefixtures("_busy_collector")
def test_a_loss_that_logs_moves_to_one_pass():
    learn, sizes = learner(mlp(), classes(64), 16, BASES["by len"], [MicroBatch(4), SkipValidation()]), []
    learn.loss_func = logging(learn.loss_func, seen := [])
    learn.model.register_forward_pre_hook(lambda _, xb: sizes.extend([len(xb[0])] * (not IN_TRIAL.get())))
    learn.fit(1)
    assert sizes == [4] * (8 + 12) and seen == [16] * 4


@pytest.mark.parametrize("width", [3, 4000])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_callback_that_skips_large_losses_judges_the_whole_batch(reduction, width):
    def skip(callback):
        if callback.learn.training and callback.learn.loss > limit:
            raise CancelBatchException

    model, (x, y), loss = mlp(width), classes(96), nn.CrossEntropyLoss(reduction=reduction)
    limit = (
        torch.stack([loss(model(a), b) for a, b in zip(x.split(16), y.split(16), strict=True)]).median().item() * 1.001
    )
    ours, reference = (
        learner(model, (x, y), 16, loss, [Callback(after_loss=skip), *cbs], lr=1e-4) for cbs in ([MicroBatch(4)], [])
    )
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


@pytest.mark.parametrize(("bs", "make"), [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))])
def test_a_queue_that_a_hook_fills_is_not_put_back(bs, make):
    model, waiting, numbers = mlp(), queue.Queue(), itertools.count()
    learn = learner(model, classes(), bs, F.cross_entropy, [make()])
    learn.model.register_forward_hook(lambda *_: waiting.put(next(numbers)))
    learn.fit(1)
    assert list(waiting.queue) == list(range(next(numbers)))
