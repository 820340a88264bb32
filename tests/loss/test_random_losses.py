"""Random losses against the reference. `RANDOM_LOSSES=10000 pytest tests/loss/test_random_losses.py` draws more."""

import os
import warnings

import pytest
import torch
from fastai.basics import SGD, DataLoaders, Learner, TrainEvalCallback
from random_losses import RandomLoss
from support import EXACT, SkipValidation, loader, randn, weights

from fastai_accum import AccumulateGradients, AccumulationWarning, MicroBatch
from fastai_accum.utils.errors import Refusal

WINDOW, SAMPLES = 16, 43
# In a summed loss: divisors that are more than a count, and branches that Python takes on what the batch holds.
MAY_STOP = {"rare, plus one", "all by a rare count", "torch's"}
UNSEEN = {"in large batches only", "by at least 8", "if a rare class is there"}


def trained(loss, seed, bs, *cbs):
    "How far the weights moved, our warnings, and how many samples the first layer saw at each call with a graph."
    torch.manual_seed(seed)
    model, loss_func, callback = loss.build()
    x, y, sizes, start = randn(SAMPLES, 5), torch.randint(3, (SAMPLES,)), [], weights(model)
    y[[21, 22, 41]] = 3  # a class that turns up late, and seldom
    dls = DataLoaders(loader((x, y, y), [bs] * (SAMPLES // bs) + [SAMPLES % bs] * bool(SAMPLES % bs)), [], device=None)
    dls.n_inp = 2
    cbs = [TrainEvalCallback(), SkipValidation(), callback, *cbs]
    model.net[0].register_forward_pre_hook(lambda _, xb: sizes.append(len(xb[0]) * torch.is_grad_enabled()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Learner(dls, model, loss_func, SGD, cbs=cbs, default_cbs=False).fit(1, 0.05)
    return weights(model) - start, [each.message for each in caught if each.category is AccumulationWarning], sizes


def gap(ours, reference):
    return float((ours - reference).norm() / reference.norm())


@pytest.mark.long(one_in=8)
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_LOSSES", 240))))
def test_a_random_loss(seed):
    loss = RandomLoss.draw(seed)
    while not (reference := trained(loss, seed, WINDOW)[0]).isfinite().all():  # plain fastai cannot train on it
        loss = RandomLoss.draw(seed := seed + 1_000_000)
    for bs, callback in (
        (loss.size, AccumulateGradients(n_batches=WINDOW // loss.size)),
        (WINDOW, MicroBatch(loss.size)),
    ):
        moved, said, sizes = trained(loss, seed, bs, callback)
        assert gap(moved, reference) < EXACT and not said, str(loss)
        assert max(sizes) <= max(loss.size, 2), str(loss)
    names = {name for each in loss.summands for name in (*each.operations, each.reduction)}
    try:
        moved = trained(loss, seed, WINDOW, MicroBatch(loss.size, whole_loss=False))[0]
    except Refusal:  # a model that computes a term must return it as one mean
        is_plain = all(each.is_plain for each in loss.summands) and not names & MAY_STOP
        assert loss.at("model", "model's attribute") or not is_plain, str(loss)
    else:  # single samples cannot tell a constant divisor from a size
        assert gap(moved, reference) < EXACT or loss.size == 1 or names & UNSEEN, str(loss)
