"""Run a script to its end in one folder, and with interruptions in another."""

import contextlib
import itertools
import tempfile

import torch
import torch.nn.functional as F
from fastai.basics import Adam, Callback, set_seed
from support import learner
from torch import nn


def noisy_mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3)).double()


def on(dl, model, valid, cbs, loss=F.cross_entropy, **options):
    learn = learner(model, valid, 8, loss, cbs, **{"opt": Adam, **options})
    learn.dls.train = dl
    return learn


def run(build, train, folder, stop=None, event="before_step"):
    "`build()` makes a learner, and `train(learn)` is interrupted at the `stop`th `event`. Also gives how many fired."

    def tick(_):
        if next(events) == stop:
            raise KeyboardInterrupt

    set_seed(1)
    learn, events = build(), itertools.count(1)
    learn.path = type(learn.path)(folder)
    learn.add_cb(Callback(**{event: tick}))
    with contextlib.suppress(KeyboardInterrupt):
        train(learn)
    return learn, next(events) - 1


def three_epochs(learn):
    learn.fit_one_cycle(3, 0.02)


def history(learn):
    recorder = learn.recorder
    return [*map(float, recorder.losses)], [*map(float, recorder.lrs)], [*map(list, recorder.values)], recorder.iters


def assert_same(learn, other):
    torch.testing.assert_close(learn.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert history(learn) == history(other)


def resumed_pair(build, train=three_epochs, stops=(3, 2, 4, 3), event="before_step"):
    "The learners of the unbroken run and of the last resumed one."
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        unbroken, total = run(build, train, first, event=event)
        for stop in stops:
            assert run(build, train, second, stop, event)[1] == stop
        resumed, last = run(build, train, second, event=event)
    assert last < total
    return unbroken, resumed


def check_resuming(*args, **kwargs):
    assert_same(*(pair := resumed_pair(*args, **kwargs)))
    return pair
