"""The user's losses, callbacks and hooks run as under the reference, or the fit stops."""

import copy
import gc
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, LossMetrics
from fastai.callback.mixup import CutMix, MixUp
from fastai.vision import gan
from loss_cases import WEIGHT
from support import (
    EXACT,
    EXACT_FLOAT32,
    OPTIMIZERS,
    SkipValidation,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    one_by_one_pair,
    randn,
    trained_pair,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel
from wording import refuses

from fastai_accum import AccumulateGradients, MicroBatch

SOURCES = {"gathered": (4, lambda: AccumulateGradients(16)), "split": (16, lambda: MicroBatch(4))}
sources = pytest.mark.parametrize("bs, source", SOURCES.values(), ids=SOURCES)


class Centres:
    def __init__(self):
        self.centres = randn(3, 3)

    def __call__(self, pred, y):
        offsets = pred - self.centres[y]
        self.centres.index_add_(0, y, 0.1 * offsets.detach())
        return F.cross_entropy(pred, y) + offsets.square().mean()


class LateByCount(Callback):
    run_valid, calls = False, 0

    def after_loss(self):
        self.calls += 1
        if self.calls > 3:
            self.learn.loss_grad = self.learn.loss_grad + self.learn.pred.square().mean()


@pytest.mark.parametrize(
    "loss, shared", [(Centres(), lambda: [SkipValidation()]), (F.cross_entropy, lambda: [LateByCount()])]
)
def test_state_that_reaches_the_loss_is_exact(loss, shared):
    assert accumulation_error(mlp(), classes(), loss, [MicroBatch(4)], 16, shared=shared) < EXACT
    assert accumulation_error(mlp(), classes(), loss, shared=shared) < EXACT
    with refuses("loss needs the whole batch"):
        one_by_one_pair(mlp(), classes(), loss, shared=shared)


@sources
@pytest.mark.parametrize("event", ["before_batch", "after_pred"])
def test_a_replay_calls_a_callback_that_only_prepares_something_for_another(event, bs, source):
    def ask(callback):
        callback.learn.soft = callback.learn.x[:, :3].sin()

    def use(callback):
        callback.learn.loss_grad = callback.learn.loss_grad + F.mse_loss(callback.learn.pred, callback.learn.soft)

    loss, shared = nn.CrossEntropyLoss(weight=WEIGHT), lambda: [Callback(**{event: ask}), Callback(after_loss=use)]
    assert accumulation_error(mlp(), classes(), loss, [source()], bs, shared=shared) < EXACT


@sources
def test_after_backward_sees_the_complete_gradient_once(bs, source):
    def shared():
        return [Watch("after_backward", lambda learn: learn.model[0].weight.grad.clone())]

    ours, reference = trained_pair(mlp(), classes(), F.cross_entropy, [source()], bs, shared=shared)
    torch.testing.assert_close(ours.watch.seen, reference.watch.seen)


def test_class_weights_that_a_callback_takes_from_each_batch():
    def reweigh(callback):
        callback.learn.loss_func.weight = 1 / (1 + torch.bincount(callback.learn.y, minlength=3).double())

    loss, shared = nn.CrossEntropyLoss(), lambda: [Callback(before_batch=reweigh)]
    assert accumulation_error(mlp(), classes(), loss, [MicroBatch(4)], 16, shared=shared) < EXACT
    assert accumulation_error(mlp(), classes(), loss, shared=shared) < EXACT
    with refuses("loss needs the whole batch"):
        one_by_one_pair(mlp(), classes(), loss, shared=shared)


@pytest.mark.parametrize("mix", [MixUp, CutMix])
def test_mixing_around_a_loss_of_ones_own(mix):
    class Loss:
        y_int, reduction = True, "mean"

        def __call__(self, pred, y):
            return F.cross_entropy(2 * pred, y, reduction=self.reduction)

    model, data = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), (torch.randn(32, 1, 4, 4), torch.randint(3, (32,)))
    assert accumulation_error(model, data, Loss(), bs=8, shared=lambda: [mix()]) < EXACT_FLOAT32


class Averaging(Callback):
    run_valid = False

    def __init__(self, way, event):
        self.way = way
        setattr(self, event, self.update)

    def before_fit(self):
        self.average, self.averaged = copy.deepcopy(self.learn.model), AveragedModel(self.learn.model)

    @torch.no_grad()
    def update(self):
        pairs = list(self.average.parameters()), list(self.learn.model.parameters())
        if self.way == "torch's":
            self.averaged.update_parameters(self.learn.model)
        elif self.way == "foreach":
            torch._foreach_lerp_(*pairs, 0.1)
        for old, new in zip(*pairs, strict=True):
            if self.way == "in place":
                old.mul_(0.9).add_(new, alpha=0.1)
            elif self.way == "assigned":
                old.data = 0.9 * old.data + 0.1 * new.data
            elif self.way == "by difference":
                old -= 0.1 * (old - new)
            elif self.way == "decay":
                new.mul_(0.99)


@pytest.mark.parametrize("way", ["torch's", "foreach", "in place", "assigned", "by difference", "decay"])
def test_work_after_each_batch_happens_once_per_update_or_the_fit_stops(way):
    with refuses("work per small batch", "weights"):
        one_by_one_pair(mlp(), classes(), F.cross_entropy, shared=lambda: [Averaging(way, "after_batch")])
    for event, make_pair in ("after_step", one_by_one_pair), ("after_batch", trained_pair):
        pair = make_pair(mlp(), classes(), F.cross_entropy, shared=lambda event=event: [Averaging(way, event)])
        torch.testing.assert_close(
            *([each.averaging.average.state_dict(), each.averaging.averaged.state_dict()] for each in pair)
        )


def test_a_schedule_that_is_stepped_after_each_batch():
    def shared():
        return [Callback(after_batch=lambda own: own.learn.opt.set_hyper("lr", 0.9 * own.opt.hypers[0]["lr"]))]

    assert accumulation_error(mlp(), classes(), F.cross_entropy, shared=shared, fit=lambda learn: learn.fit(1)) < EXACT
    with refuses("work per small batch", "optimizer's settings"):
        one_by_one_pair(mlp(), classes(), F.cross_entropy, shared=shared)


def test_logging_the_weights():
    def log(learn):
        weight = learn.model[0].weight
        return weight.norm().item(), (weight - torch.ones_like(weight)).abs().mean(), weight.detach().clone()

    assert accumulation_error(mlp(), classes(), F.cross_entropy, shared=lambda: [Watch("after_batch", log)]) < EXACT


def second_pass(callback):
    learn = callback.learn
    nudges = [(parameter, 0.1 * parameter.grad) for parameter in learn.model.parameters()]
    for parameter, nudge in nudges:
        parameter.data += nudge
    learn.opt.zero_grad()
    learn.loss_func(learn.model(*learn.xb), *learn.yb).backward()
    for parameter, nudge in nudges:
        parameter.data -= nudge


def test_a_second_pass_is_exact_or_stops():
    shared = lambda: [Callback(before_step=second_pass)]  # noqa: E731
    assert accumulation_error(mlp(), classes(), F.cross_entropy, [MicroBatch(4)], 16, shared=shared) < EXACT
    assert accumulation_error(mlp(), classes(), F.cross_entropy, shared=shared) < EXACT
    with refuses("second backward pass"):
        one_by_one_pair(mlp(), classes(), F.cross_entropy, shared=shared)


def hooking(hook):
    return lambda: [Callback(before_fit=lambda callback: callback.learn.model[2].weight.register_hook(hook))]


def test_on_the_general_route_a_hook_sees_the_whole_gradient():
    model, cbs = mlp(), [MicroBatch(4, whole_loss=True)]
    model[2].unused = nn.Parameter(randn(2))
    unused = lambda: [Callback(before_fit=lambda callback: callback.learn.model[2].unused.register_hook(torch.neg))]  # noqa: E731
    shared = lambda: hooking(torch.sign)() + unused()  # noqa: E731
    assert accumulation_error(model, classes(), F.cross_entropy, cbs, 16, shared=shared) < EXACT


@sources
@pytest.mark.parametrize(
    "hook", [lambda grad: grad / 2, lambda grad: None, lambda grad: grad.clamp(-0.02, 0.02), torch.sign]
)
def test_a_hook_on_a_gradient_sees_the_large_batchs(hook, bs, source):
    assert accumulation_error(mlp(), classes(), F.cross_entropy, [source()], bs, shared=hooking(hook)) < EXACT


class Reporting:
    def __init__(self, finish):
        self.finish = finish

    def __call__(self, pred, y):
        self.fit, self.size = F.cross_entropy(pred, y, weight=WEIGHT), pred.square().sum() / len(pred)
        self.shown = self.finish(self.fit)
        return self.fit + 0.1 * self.size


@sources
@pytest.mark.parametrize("finish", [torch.neg, torch.exp])
def test_loss_metrics_are_the_large_batchs(finish, bs, source):
    def fit(learn):
        learn.metrics, learn.recorder.train_metrics = LossMetrics("fit,size,shown"), True
        learn.fit(2)

    ours, reference = trained_pair(mlp(), classes(), Reporting(finish), [source()], bs, fit=fit)
    compared = slice(None if bs == 16 else 4)  # a loader of small batches is validated in those
    assert list(ours.recorder.values[-1][compared]) == pytest.approx(
        list(reference.recorder.values[-1][compared]), 1e-7
    )


@sources
def test_a_gans_losses_are_the_large_batchs(bs, source):
    start, data = gan.GANModule(mlp(5), mlp(1)), (randn(64, 5), randn(64, 5))

    def trained(bs, *cbs):
        plain = learner(start, data, bs, F.mse_loss)
        seen = Watch(
            "after_step", lambda learn: [vars(learn.loss_func).get(name, 0) for name in ("gen_loss", "crit_loss")]
        )
        networks = plain.model.generator, plain.model.critic
        options = {
            "opt_func": OPTIMIZERS["sgd"],
            "cbs": [*cbs, seen, SkipValidation()],
            "switcher": gan.FixedGANSwitcher(),
        }
        learn = gan.GANLearner(plain.dls, *networks, gan._tk_mean, gan._tk_diff, **options)
        learn.logger = plain.logger
        learn.remove_cb(learn.progress).fit(1, 0.02)
        return learn

    ours, reference = trained(bs, source()), trained(16)
    assert error(ours, reference, start) < EXACT
    torch.testing.assert_close(ours.watch.seen, reference.watch.seen)
    assert list(ours.recorder.values[0][:3]) == pytest.approx(list(reference.recorder.values[0][:3]))


def test_a_micro_batch_kept_for_a_replay_holds_little_but_its_inputs():
    def held(micro_batches):
        def measure(learn):
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        watch = Watch("before_step", measure)
        loss = lambda pred, y: F.cross_entropy(pred, y, weight=WEIGHT) + pred.mean()  # noqa: E731
        cbs = [AccumulateGradients(n_batches=micro_batches), watch, SkipValidation()]
        learn = learner(mlp(), classes(2 * micro_batches), 2, loss, cbs)
        tracemalloc.start()
        try:
            learn.fit(1)
        finally:
            tracemalloc.stop()
        return watch.seen[0]

    held(10)
    assert (held(210) - held(10)) / 200 < 3000
