"""Each warning and refusal is provoked, and its advice is followed to an exact run."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback
from fastai.callback.training import GradientAccumulation
from random_models import MIXERS, STATEFUL
from real_models import WINDOW, Setup, Wired, clip, sentences
from support import classes, mlp, randn, said
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, MicroBatch, TokenNormalize, TruncateBPTT


def plain(*layers, loss=F.cross_entropy):
    return Setup(nn.Sequential(mlp(4), *layers, nn.Linear(4, 3)).double(), list(zip(*classes(24), strict=True)), loss)


def with_loss(loss):
    return lambda: plain(loss=loss)


def root_of_mean(pred, y):
    return F.cross_entropy(pred, y).sqrt()


def per_token(pred, y):
    return F.cross_entropy(pred.mT, y, ignore_index=0)


def text(loss=per_token, model=None):
    model = model or nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 30))
    return Setup(model.double(), sentences(24), loss, lambda batch: (pad_sequence(batch, batch_first=True),) * 2)


def hidden_mean():
    "A mean over tokens that is taken in Python, on predictions of different lengths."
    return text(lambda pred, y: F.cross_entropy(pred.mT, y, ignore_index=0, reduction="sum") / int((y != 0).sum()))


def carrying():
    def forward(m, x):
        m.last = (h := m.body(x) + m.last).detach()
        return m.head(h)

    return replace(plain(), model=Wired(forward, body=mlp(4), head=nn.Linear(4, 3).double(), last=0))


def bare():
    return replace(plain(), model=Wired(lambda m, x: (x @ m.weight).softmax(0), weight=nn.Parameter(randn(5, 3))))


def unused_part():
    return replace(plain(), model=Wired(lambda m, x: m.body(x), body=mlp(), spare=mlp()))


def gather(**options):
    return 2, [AccumulateGradients(**options or {"n_samples": WINDOW})]


def split(*others, **options):
    return WINDOW, [MicroBatch(3, **options), *others]


def second_pass():
    return Callback(before_step=lambda cb: cb.learn.loss_func(cb.learn.model(*cb.learn.xb), *cb.learn.yb).backward())


def own_backward():
    def after_loss(callback):
        if callback.learn.training:
            callback.learn.pred.square().mean().backward(retain_graph=True)

    return Callback(after_loss=after_loss)


def counting_calls():
    def after_loss(callback):
        callback.calls = vars(callback).get("calls", 0) + callback.learn.training
        callback.learn.loss_grad = callback.learn.loss_grad / callback.calls

    return Callback(after_loss=after_loss)


mixing, codebook = (lambda: plain(MIXERS["centred"]())), (lambda: plain(STATEFUL["average"]()))
# The set-up, what provokes the message, the advice in it, and what follows that advice.
CASES = {
    "samples meet": (mixing, lambda: split(whole_loss=False), "nothing but a size", split),
    "state": (codebook, lambda: split(whole_loss=False), "whole_loss=True", lambda: split(whole_loss=True)),
    "coupled loss": (
        with_loss(root_of_mean),
        lambda: split(whole_loss=False),
        "whole_loss=True",
        lambda: split(whole_loss=True),
    ),
    "coupled loss on uneven batches": (
        lambda: text(lambda pred, y: per_token(pred, y).sqrt()),
        gather,
        r"load the large batch and use MicroBatch\(\)",
        split,
    ),
    "too few passes": (
        lambda: plain(nn.BatchNorm1d(4)),
        lambda: split(AccumulateBatchNorm(exact=True, max_passes=1)),
        "Raise max_passes",
        lambda: split(AccumulateBatchNorm(exact=True, max_passes=9)),
    ),
    "rounding": (plain, lambda: gather(n_samples=7), "Give a multiple of 2", gather),
    "window below the batch": (plain, lambda: (WINDOW, [AccumulateGradients(3)]), r"use MicroBatch\(3\)", split),
    "two sizes": (plain, lambda: split(AccumulateGradients(WINDOW)), "Keep one", split),
    "stock accumulation too": (plain, lambda: split(GradientAccumulation(8)), "use AccumulateGradients", gather),
    "chunks": (
        text,
        lambda: split(TruncateBPTT(3)),
        "Use AccumulateGradients",
        lambda: (2, [AccumulateGradients(WINDOW), TruncateBPTT(3)]),
    ),
    "part that is not called": (
        unused_part,
        lambda: split(modules="spare"),
        "Name layers",
        lambda: split(modules="body"),
    ),
    "no tokens": (plain, lambda: split(pad_idx=0), "Leave pad_idx out", split),
    "mean divided twice": (
        plain,
        lambda: gather(n_samples=WINDOW, rescale="samples"),
        'rescale="auto"',
        lambda: gather(n_samples=WINDOW, rescale="auto"),
    ),
    "another ignore_index": (
        text,
        lambda: split(TokenNormalize(ignore_index=1)),
        r"use TokenNormalize\(\)",
        lambda: split(TokenNormalize()),
    ),
}
# These need no advice.
QUIET = {
    "samples meet": (mixing, gather),
    "state": (codebook, gather),
    "coupled loss": (with_loss(root_of_mean), gather),
    "coupled inside the model": (clip, gather),
    "a count in Python": (hidden_mean, gather),
    "batchnorm": (lambda: plain(nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten())), split),
    "batchnorm on rows": (lambda: plain(nn.BatchNorm1d(4)), gather),
    "carried state": (carrying, split),
    "padding that counts": (
        lambda: text(lambda pred, y: (pred.square().sum(-1) * (y != 0)).mean()),
        lambda: split(pad_idx=0),
    ),
}


def messages_of(setup, bs, cbs):
    try:
        return said(setup.trained, bs, *cbs)[1]
    except ValueError as error:
        return [str(error)]


@pytest.mark.parametrize("name", CASES)
def test_advice_about_our_callbacks(name):
    make, provoke, advice, follow = CASES[name]
    setup, (bs, cbs) = make(), provoke()
    messages = messages_of(setup, bs, cbs)
    assert messages and all(re.search(advice, message) for message in messages)
    if isinstance(cbs[0], MicroBatch):
        assert not any("use MicroBatch()" in message for message in messages)
    bs, cbs = follow()
    assert setup.error(bs, *cbs)[0] < setup.tolerance


@pytest.mark.parametrize("name", QUIET)
def test_what_is_exact_gets_no_advice(name):
    setup, (bs, cbs) = (make() for make in QUIET[name])
    assert setup.error(bs, *cbs)[0] < setup.tolerance


@pytest.mark.parametrize("make", [second_pass, counting_calls, own_backward])
def test_the_users_callbacks_get_no_advice(make):
    setup, (bs, cbs) = plain(), gather()
    (ours, _), (reference, _) = setup.trained(bs, *cbs, make()), setup.trained(WINDOW, make())
    torch.testing.assert_close(ours.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)


def test_work_that_is_put_into_a_module_is_split():
    setup = bare()
    assert "modules of its own" in messages_of(setup, *split())[0]
    setup = replace(setup, model=Wired(lambda m, x: m.layer(x).softmax(0), layer=nn.Linear(5, 3)), heavy=("layer",))
    assert setup.error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=1e-9), 3)
