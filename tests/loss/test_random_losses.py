"""Random losses against the reference. `RANDOM_LOSSES=10000 pytest tests/loss/test_random_losses.py` draws more."""

import os
import warnings

import pytest
import torch
from fastai.basics import SGD, DataLoaders, Learner, TrainEvalCallback
from random_losses import RandomLoss
from support import EXACT, SkipValidation, loader, randn, weights

from fastai_accum import AccumulateGradients, AccumulationWarning, MicroBatch

WINDOW, SAMPLES = 16, 43


def trained(loss, seed, bs, *cbs):
    "How far the weights moved, our warnings, and how many samples the first layer saw at each call."
    torch.manual_seed(seed)
    model, loss_func, callback = loss.build()
    x, y, sizes, start = randn(SAMPLES, 5), torch.randint(3, (SAMPLES,)), [], weights(model)
    y[[21, 22, 41]] = 3  # a class that turns up late, and seldom
    dls = DataLoaders(loader((x, y, y), [bs] * (SAMPLES // bs) + [SAMPLES % bs] * bool(SAMPLES % bs)), [], device=None)
    dls.n_inp = 2
    cbs = [TrainEvalCallback(), SkipValidation(), callback, *cbs]
    model.net[0].register_forward_pre_hook(lambda _, xb: sizes.append(len(xb[0])))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Learner(dls, model, loss_func, SGD, cbs=cbs, default_cbs=False).fit(1, 0.05)
    return weights(model) - start, [each.message for each in caught if each.category is AccumulationWarning], sizes


def gap(ours, reference):
    return float((ours - reference).norm() / reference.norm())


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_LOSSES", 60))))
def test_a_random_loss(seed):
    loss = RandomLoss.draw(seed)
    while not (reference := trained(loss, seed, WINDOW)[0]).isfinite().all():  # plain fastai cannot train on it
        loss = RandomLoss.draw(seed := seed + 1_000_000)
    is_plain = all(summand.is_plain for summand in loss.summands)

    moved, said, _ = trained(loss, seed, loss.size, AccumulateGradients(n_batches=WINDOW // loss.size))
    assert gap(moved, reference) < EXACT or said, str(loss)
    # Single samples cannot tell a count from a constant. The guess is then right, but said to be one.
    assert not (said and is_plain) or (loss.size == 1 and gap(moved, reference) < EXACT), str(loss)

    moved, said, sizes = trained(loss, seed, WINDOW, MicroBatch(loss.size))
    assert gap(moved, reference) < EXACT and not said, str(loss)
    assert max(sizes) <= max(loss.size, 2), str(loss)
