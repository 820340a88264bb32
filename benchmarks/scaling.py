"""Ten times the window, the layers and the data

An MLP of 4 layers of width 32, so small that the loop is most of its cost: 2,560 samples, micro-batch 8, window 32.
Each row makes one of those ten times as large, and gives the time per sample (per sample and layer, for the layers)
against the first. 5 rounds.

The long run makes 10,000 updates in one fit, on a network with BatchNorm, under `AccumulateGradients`,
`AccumulateBatchNorm`, `TokenNormalize`, `RotateLayers`, `CheckpointActivations` and `ExplainRetainGraph`, or with
`MicroBatch` in place of the first. It counts Python's live objects and the process's resident memory. fastai's
`Recorder`, which keeps every loss, is left out.
"""

import gc
from functools import partial
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from common import interleaved, loader, megabytes, quiet_learner, ratio, table
from fastai.basics import Adam, Callback, Recorder
from torch import nn

import fastai_accum as accum

SIZES = {"base": (32, 4, 2560), "window": (320, 4, 2560), "layers": (32, 40, 2560), "dataset": (32, 4, 25600)}


def network(layers: int, norm: Any = nn.Identity) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), norm(32), nn.Tanh()) for _ in range(layers)))


def learner(splits: bool, window: int, model: nn.Module, samples: int, *cbs: Any, **options: Any) -> Any:
    dl = loader((torch.randn(samples, 32), torch.randint(32, (samples,))), window if splits else 8)
    filling = accum.MicroBatch(8) if splits else accum.AccumulateGradients(window)
    return quiet_learner(model, dl, F.cross_entropy, [filling, *cbs], **options)


def times(splits: bool) -> list[str]:
    learners = {
        name: learner(splits, window, network(layers), samples) for name, (window, layers, samples) in SIZES.items()
    }
    seconds = interleaved({name: partial(learn.fit, 1) for name, learn in learners.items()}, 5)
    each = {name: [time / SIZES[name][1] / SIZES[name][2] for time in seconds[name]] for name in SIZES}
    return [ratio(each[name], each["base"]) for name in list(SIZES)[1:]]


def long_run(splits: bool) -> list[str]:
    cells = []

    def note(callback: Any) -> None:
        if callback.train_iter in (1000, 5000, 10000):
            gc.collect()
            cells.append(f"{len(gc.get_objects()):,} objects, {megabytes(psutil.Process().memory_info().rss)}")

    ours = [accum.AccumulateBatchNorm(), accum.TokenNormalize(), accum.RotateLayers(0.5), accum.ExplainRetainGraph()]
    cbs = [*ours, accum.CheckpointActivations("0"), Callback(after_epoch=note)]
    learner(splits, 16, network(2, nn.BatchNorm1d), 1600, *cbs, opt_func=Adam).remove_cb(Recorder).fit(100)
    return cells


def run() -> list[str]:
    names = ["`AccumulateGradients`", "`MicroBatch`"]
    return [
        table(["ten times the", *names], zip(list(SIZES)[1:], times(False), times(True), strict=True)),
        table(
            ["after updates", *names], zip(["1,000", "5,000", "10,000"], long_run(False), long_run(True), strict=True)
        ),
    ]
