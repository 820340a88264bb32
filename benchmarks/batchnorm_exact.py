"""Exact BatchNorm

timm's pretrained ResNets after 12 updates on Fashion-MNIST, with a window of 32 and micro-batches of 4. Time is that of
the updates after a fit's first, in float32, in passes of stock BatchNorm under `AccumulateGradients`. The peak is the
profiler's over a whole fit of two updates with SGD and `tol=0.3`, less the window's inputs, against that of the same
stock fit. The error is that of one update against the real batch's: in float64 at 64 pixels, and in float32 at 160,
where it includes the rounding of both runs.
At 160 pixels the window does not fit a preview, so the means and variances take passes of their own.
"""

import copy
import statistics
from functools import partial
from typing import Any

import timm
import torch
from common import loader, profiled_peak, quiet_learner, table
from fastai.basics import Adam, Callback, Recorder
from models import fashion_mnist, in_colour
from peers import taking_turns
from torch import nn
from torch.nn.utils import parameters_to_vector

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

TOL = 1e-3


def row(name: str, side: int, dtype: torch.dtype, updates: int) -> list[str]:
    torch.manual_seed(0)
    model, (x, y) = timm.create_model(f"{name}.a1_in1k", pretrained=True, num_classes=10), fashion_mnist("t10k")
    x, y = in_colour(x[:512], side), y[:512]
    quiet_learner(model, loader([x[128:], y[128:]], 32), nn.CrossEntropyLoss(), opt_func=Adam).fit(1, 3e-4)

    def learner(windows: int, *cbs: Any, size: int = 4, dtype: torch.dtype = torch.float32) -> Any:
        dl, cbs = loader([x[: 32 * windows].to(dtype), y[: 32 * windows]], size), [AccumulateGradients(32), *cbs]
        return quiet_learner(copy.deepcopy(model).to(dtype), dl, nn.CrossEntropyLoss(), cbs[size == 32 :])

    def gradient(*cbs: Any, size: int = 4) -> torch.Tensor:
        learn, found = learner(1, *cbs, size=size, dtype=dtype).remove_cb(Recorder), []
        learn.fit(1, cbs=Callback(before_step=lambda _: found.extend(p.grad.clone() for p in learn.model.parameters())))
        return parameters_to_vector(found)

    def train(cbs: list[Any], tick: Any) -> None:
        learner(updates, *cbs).fit(1, cbs=Callback(after_step=lambda _: tick()))

    ways = {"stock": [], "tol": [AccumulateBatchNorm(True, tol=TOL)], "default": [AccumulateBatchNorm(True)]}
    turns = taking_turns({way: partial(train, cbs) for way, cbs in ways.items()})
    stock, *times = (statistics.median(each[1:]) for each in turns.values())
    ours, reference = gradient(AccumulateBatchNorm(True, tol=TOL)), gradient(size=32)
    plain, exact = (
        profiled_peak(partial(learner(2, *cbs).fit, 1)) for cbs in ([], [AccumulateBatchNorm(True, tol=0.3)])
    )
    return [
        f"{name}, {side} px",
        f"{float((ours - reference).norm() / reference.norm()):.0e}",
        *(f"{each / stock:.1f}" for each in times),
        f"{(exact - 32 * x[0].nbytes) / plain:.2f}×",
    ]


def run() -> list[str]:
    rows = [("resnet18", 64, torch.float64, 3), ("resnet50", 64, torch.float64, 2), ("resnet18", 160, torch.float32, 2)]
    header = ["", f"error with `tol={TOL:g}`", "its time, in passes", "time with the default `tol`", "peak"]
    return [table(header, [row(*each) for each in rows])]
