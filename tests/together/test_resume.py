"""Save at an epoch's end, be killed, and go on in another process. Run as a script, this is the process that dies."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Adam, Callback, OptimWrapper, ranger
from loss_cases import CASES
from support import learner, padded_tokens
from tagger import Tagger, deepen
from wording import refuses, warns

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    MicroBatch,
    RotateLayers,
    TokenNormalize,
    TruncateBPTT,
    widen,
)

EPOCHS, SAVED_AFTER = 4, 2  # an epoch is 3 windows of 8 samples
TORCH_ADAM = partial(OptimWrapper, opt=torch.optim.AdamW)


def broaden(model):
    torch.manual_seed(0)
    widen(model.first, 6, model.blocks[0][0])


def sliding(*others):
    return [AccumulateGradients(8), AccumulateBatchNorm(), *others]


# The callbacks, and what differs from the default: `grown` is a growth that comes before the save.
RUNS = {
    "sliding": (sliding, {}),
    "sliding, torch's optimizer": (sliding, {"opt": TORCH_ADAM}),
    "sliding, Lookahead": (sliding, {"opt": ranger}),
    "sliding, split": (lambda: [MicroBatch(2), AccumulateBatchNorm()], {"bs": 8}),
    "exact": (lambda: [AccumulateGradients(8), AccumulateBatchNorm(exact=True)], {}),
    "two denominators": (sliding, {"loss": CASES["own mean and sum, in place"][1]}),
    "rotation": (lambda: sliding(RotateLayers(0.7, every=4)), {}),
    "parked rotation": (lambda: sliding(RotateLayers(0.7, park=True)), {"opt": TORCH_ADAM}),
    "rotation by tokens": (
        lambda: [AccumulateGradients(n_tokens=20), TokenNormalize(), RotateLayers(0.7)],
        {"norms": 0},
    ),
    "grown": (lambda: sliding(GrowNetwork(deepen, 2, warmup=2)), {"grown": deepen}),
    "in a warm-up": (lambda: sliding(GrowNetwork(deepen, 5, warmup=3), RotateLayers(0.7)), {"grown": deepen}),
    "in a widening's warm-up": (lambda: sliding(GrowNetwork(broaden, 5, warmup=3)), {"grown": broaden}),
    "about to grow": (lambda: sliding(GrowNetwork(deepen, 6, warmup=2)), {}),
    "on a plateau": (lambda: sliding(GrowNetwork(deepen, "plateau", min_delta=9)), {}),
    "at a plateau's end": (lambda: sliding(GrowNetwork(deepen, "plateau", min_delta=9, patience=1)), {}),
    "the rest": (
        lambda: sliding(CheckpointActivations(), TruncateBPTT(2), ExplainRetainGraph(), GradientNoiseScale()),
        {},
    ),
}


def set_up(name, folder, seed):
    "`seed` is the process's own, which a rotation takes by default."
    make, options = RUNS[name]
    torch.manual_seed(0)
    (x, y), model = padded_tokens(24, length=4, shortest=1), Tagger(options.get("norms", 2)).float()
    loss, opt = options.get("loss", F.cross_entropy), options.get("opt", Adam)
    torch.manual_seed(seed)
    return learner(model, (x.float(), y), options.get("bs", 2), loss, opt=opt, path=folder), make()


def train_and_die(name, folder):
    def save_and_die(callback):
        if callback.epoch + 1 == SAVED_AFTER:
            callback.learn.save(name)
            os.kill(os.getpid(), signal.SIGKILL)

    learn, cbs = set_up(name, folder, seed=1)
    learn.fit_one_cycle(EPOCHS, 0.02, cbs=[*cbs, Callback(after_epoch=save_and_die)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    subprocess.run([sys.executable, __file__, folder], check=True)
    return folder


def loaded(name, folder):
    learn, cbs = set_up(name, folder, seed=2)
    if grow := RUNS[name][1].get("grown"):
        learn.grow(grow)
    return learn.load(name), cbs


@pytest.mark.slow
@pytest.mark.xdist_group("killed")
@pytest.mark.parametrize("name", RUNS)
def test_the_weights_are_those_of_an_unbroken_run(name, folder):
    unbroken, cbs = set_up(name, folder, seed=1)
    unbroken.fit_one_cycle(EPOCHS, 0.02, cbs=cbs)
    resumed, cbs = loaded(name, folder)
    resumed.fit_one_cycle(EPOCHS, 0.02, cbs=cbs, start_epoch=SAVED_AFTER)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.xdist_group("killed")
def test_without_the_optimizers_state_it_says_what_is_lost(folder):
    learn, cbs = loaded("in a warm-up", folder)
    with warns("warm-up skipped"):
        learn.fit(EPOCHS, cbs=cbs, start_epoch=SAVED_AFTER, reset_opt=True)
    learn, cbs = loaded("rotation by tokens", folder)
    with refuses("no bookmark"):
        learn.fit(EPOCHS, cbs=cbs, start_epoch=SAVED_AFTER, reset_opt=True)


@pytest.mark.xdist_group("killed")
def test_a_later_format_is_refused(folder):
    learn, cbs = loaded("sliding", folder)
    learn.opt.state[learn.model.first.weight]["fastai_accum"]["format"] += 1
    with refuses("later format"):
        learn.fit(EPOCHS, cbs=cbs, start_epoch=SAVED_AFTER)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for run in RUNS:
        if not (child := os.fork()):
            train_and_die(run, sys.argv[1])
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
