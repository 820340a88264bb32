"""Whatever a fit changes on a callback or the loss comes back, or the resumed fit stops and names it."""

import copy
import gc
import itertools
import logging
import weakref
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, DataLoader, OptimWrapper
from fastai.callback.training import GradientClip
from resuming import assert_same, check_resuming, noisy_mlp, run, three_epochs
from support import classes, weights
from test_resumed_state import simple
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from wording import refuses

pytestmark = pytest.mark.long(one_in=17)

ADAMW = partial(OptimWrapper, opt=torch.optim.AdamW)


def constant_rate(learn):
    learn.fit(3, 0.02)


SCHEDULERS = {
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: 0.8**step),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=16),
    "milestones": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 9]),
    "in turn": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.CosineAnnealingLR(opt, 9)], [5]
    ),
}


class Scheduling(Callback):
    def __init__(self, make):
        self.make = make

    def before_fit(self):
        self.scheduler = self.make(self.opt.opt)

    def after_step(self):
        self.scheduler.step()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_torch_scheduler(name):
    check_resuming(lambda: simple(Scheduling(SCHEDULERS[name]), opt=ADAMW), constant_rate)


class Shadow:
    "A helper that is no module and has no `state_dict`."

    def __init__(self, model):
        self.model, self.values = model, {name: each.detach().clone() for name, each in model.named_parameters()}

    def update(self):
        for name, each in self.model.named_parameters():
            self.values[name] = self.values[name].lerp(each.detach(), 0.1)


class Averages(Callback):
    "Keeps an average of the weights in every usual way."

    def before_fit(self):
        model = self.learn.model
        self.copied, self.averaged, self.shadow = copy.deepcopy(model), AveragedModel(model), Shadow(model)
        self.pairs = list(zip(self.copied.parameters(), model.parameters(), strict=True))
        self.by_weight = {each: each.detach().clone() for each in model.parameters()}

    def after_step(self):
        self.averaged.update_parameters(self.learn.model), self.shadow.update()
        for old, new in self.pairs:
            old.data.lerp_(new.detach(), 0.1)
            self.by_weight[new] = 0.5 * self.by_weight[new] + 0.5 * new.detach()

    def results(self):
        return [weights(self.copied), weights(self.averaged), self.shadow.values, [*self.by_weight.values()]]


@pytest.mark.parametrize("stop", [8, None])
def test_an_average_of_the_weights_after_a_stop_or_the_end(stop, tmp_path):
    unbroken, _ = run(lambda: simple(Averages()), three_epochs, tmp_path / "unbroken")
    run(lambda: simple(Averages()), three_epochs, tmp_path, stop)
    resumed, updates = run(lambda: simple(Averages()), three_epochs, tmp_path)
    assert updates == (8 if stop else 0)
    torch.testing.assert_close(resumed.averages.results(), unbroken.averages.results(), rtol=0, atol=0)


class Keeping(Callback):
    def __init__(self, shared):
        self.shared, self.first, self.logger_of_own = shared, torch.zeros(()), logging.getLogger("keeping")
        self.latest, self.recent, self.by_epoch, self.array = (
            self.first,
            deque(maxlen=3),
            defaultdict(list),
            np.zeros(2),
        )

    def after_step(self):
        self.latest = self.learn.loss.detach()
        self.shared.append(float(self.latest)), self.recent.append(self.epoch), self.by_epoch[self.epoch].append(1)
        self.array += 1
        self.calls = getattr(self, "calls", 0) + 1


@pytest.mark.parametrize("same_learner", [False, True])
@pytest.mark.parametrize("every", [3, 99])
def test_containers_are_refilled_and_replaced_values_are_replaced(same_learner, every, tmp_path):
    def build():
        return simple(Keeping(outside := []), every=every).add_cb(Callback(after_fit=lambda _: lists.append(outside)))

    lists = []
    unbroken, _ = run(build, three_epochs, tmp_path / "unbroken")
    resumed, _ = run(build, three_epochs, tmp_path, stop=8)
    three_epochs(resumed) if same_learner else (resumed := run(build, three_epochs, tmp_path)[0])
    ours, theirs = resumed.keeping, unbroken.keeping
    assert lists[0] == lists[1] and ours.first == 0 and ours.latest == theirs.latest and ours.calls == 15
    assert (ours.recent, ours.by_epoch, ours.array.tolist()) == (theirs.recent, theirs.by_epoch, [15, 15])


class Centred(nn.Module):
    "A loss with weights that train, a buffer that is not persistent, and a plain counter."

    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(3, 3).double(), 0
        self.register_buffer("centre", torch.zeros(3).double(), persistent=False)

    def forward(self, pred, y):
        self.calls, self.centre = self.calls + 1, self.centre.lerp(pred.detach().mean(0), 0.1)
        return F.cross_entropy(self.layer(pred - self.centre), y) / self.calls**0.1


def counting_loss(pred, y, state):
    state["calls"] += 1
    return F.cross_entropy(pred, y) / state["calls"]


@pytest.mark.parametrize("make", [Centred, lambda: partial(counting_loss, state={"calls": 0})])
def test_a_loss_with_state(make):
    def build():
        learn = simple(loss=make())
        learn.splitter = lambda model: [*model.parameters(), *getattr(learn.loss_func, "parameters", list)()]
        return learn

    check_resuming(build)


def test_a_teacher_is_not_written_but_a_copy_of_the_start_is(tmp_path):
    class Anchored(Callback):
        def __init__(self):
            self.teacher = nn.Linear(300, 300)
            nn.init.ones_(self.teacher.weight), nn.init.ones_(self.teacher.bias)

        def before_fit(self):
            self.start = self.learn.model[0].weight.detach().clone()

        def after_loss(self):
            self.learn.loss_grad = self.learn.loss_grad + (self.learn.model[0].weight - self.start).square().sum()

    def build():
        learn = simple(Anchored())
        torch.manual_seed(next(seeds))
        learn.model[0].reset_parameters()
        return learn

    seeds = iter([5, 5, 6])
    unbroken, _ = run(build, three_epochs, tmp_path / "unbroken")
    run(build, three_epochs, tmp_path, stop=8)
    assert_same(run(build, three_epochs, tmp_path)[0], unbroken)
    assert (tmp_path / "models/run/fit1-end.pt").stat().st_size < 100_000


def other_loader(learn):
    learn.dls.train = DataLoader(list(zip(*(each.flip(0) for each in learn.data), strict=True)), 8)


def other_loss(learn):
    learn.loss_func = nn.CrossEntropyLoss(label_smoothing=0.2)


def late_average(learn):
    learn.changing.late = getattr(learn.changing, "late", None) or copy.deepcopy(learn.model)


def late_hook(learn):
    if learn.changing.handle is None:
        learn.changing.handle = learn.model[0].register_forward_hook(lambda *call: 2 * call[-1])


def other_transform(learn):
    learn.dls.train.after_item = lambda item: (2 * item[0], item[1])


CHANGES = {
    "loader": (other_loader, "the training loader"),
    "loss": (other_loss, "the loss function"),
    "callback": (lambda learn: learn.remove_cb(GradientClip), "the set of callbacks (without GradientClip"),
    "module": (late_average, "Changing.late"),
    "hook": (late_hook, "Changing.handle"),
    "transform": (other_transform, "the training data"),
}


class Changing(Callback):
    def __init__(self, change, is_due):
        self.change, self.is_due, self.handle = change, is_due, None

    def before_epoch(self):
        if self.is_due(self.epoch):
            self.change(self.learn)


def changing(change, is_due):
    learn = simple(GradientClip(0.1), Changing(change, is_due))
    learn.data = classes(37)
    return learn


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_cannot_be_put_back_is_named_and_the_advice_works(name, tmp_path):
    change, what = CHANGES[name]
    once, from_then_on = (partial(changing, change, due) for due in (lambda at: at == 1, lambda at: at >= 1))
    unbroken, _ = run(once, three_epochs, tmp_path / "unbroken")
    run(once, three_epochs, tmp_path, stop=13)
    with refuses("cannot be put back", what):
        run(once, three_epochs, tmp_path)
    assert "reduction" not in vars(F.cross_entropy)  # the first loss must not get the second one's attributes
    assert_same(run(from_then_on, three_epochs, tmp_path)[0], unbroken)


@pytest.mark.parametrize("name", CHANGES)
def test_the_same_learner_has_made_it_already(name, tmp_path):
    once = partial(changing, CHANGES[name][0], lambda epoch: epoch == 1)
    learn, _ = run(once, three_epochs, tmp_path, stop=13)
    three_epochs(learn)
    assert_same(learn, run(once, three_epochs, tmp_path / "unbroken")[0])


def test_a_finished_fit_that_swapped_its_loader(tmp_path):
    once, from_then_on = (partial(changing, other_loader, due) for due in (lambda at: at == 1, lambda at: at >= 1))
    first, _ = run(once, three_epochs, tmp_path)
    with refuses("cannot be put back", "the training loader"):
        run(once, three_epochs, tmp_path)
    again, updates = run(from_then_on, three_epochs, tmp_path)
    assert updates == 0 and not again.dls.train.shuffle
    assert_same(again, first)


def test_a_configuration_that_a_callback_sets_for_each_batch():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.config = noisy_mlp(), SimpleNamespace(temperature=1.0)

        def forward(self, x):
            return self.body(x) / self.config.temperature

    def anneal(callback):
        callback.learn.model.config.temperature = 2 - callback.pct_train

    check_resuming(lambda: simple(Callback(before_batch=anneal), model=Tempered))


class Cycling(Callback):
    def before_fit(self):
        self.scales = itertools.cycle([1, 2, 3])

    def before_backward(self):
        self.learn.loss_grad = self.learn.loss_grad * next(self.scales)


def test_an_iterator_is_named(tmp_path):
    run(lambda: simple(Cycling()), three_epochs, tmp_path, stop=8)
    with refuses("cannot be put back", "Cycling.scales"):
        run(lambda: simple(Cycling()), three_epochs, tmp_path)


def test_a_callback_with_state_that_the_script_has_lost_is_named(tmp_path):
    run(lambda: simple(Averages()), three_epochs, tmp_path, stop=8)
    with refuses("another run", "set of callbacks (this one lacks Averages"):
        run(simple, three_epochs, tmp_path)


@pytest.mark.parametrize("stop", [None, 3])
def test_a_dropped_model_is_freed(stop, tmp_path):
    def build():
        class Local(Callback):
            def after_step(self):
                return model

        learn = simple(Local(), model=noisy_mlp, loss=lambda pred, y: F.cross_entropy(pred, y) + 0 * len(model))
        model = learn.model
        return learn

    trained = weakref.ref(run(build, three_epochs, tmp_path, stop)[0].model)
    gc.collect(), gc.collect()
    assert trained() is None
