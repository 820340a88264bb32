"""Exact BatchNorm

timm's pretrained ResNets after 12 updates on Fashion-MNIST, with batches of 32 in micro-batches of 4, under SGD. Time
is that of the updates after a fit's first two, in passes. One pass is an update with stock BatchNorm and the same
micro-batches.

- *The least memory* is `AccumulateGradients(32)` with nothing added. Its peak is the profiler's
  over a fit of two updates, less the batch's inputs, against that of the same fit with stock BatchNorm.
- *Half* is `MicroBatch(4)` under `to_budget`. The budget is the weights, their gradients, and half of what
  else the real batch needs. The peak is given against the real batch's, both without weights and gradients.
  ResNet-18 at 64 pixels has no such plan on a CPU without AVX-512, where one convolution's scratch space is too large.
- The error is that of one update's gradient against the real batch's, in float64.
"""

import contextlib
import copy
import io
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

from fastai_accum import AccumulateGradients, MicroBatch


def row(name: str, side: int, updates: int) -> list[str]:
    torch.manual_seed(0)
    model, (x, y) = timm.create_model(f"{name}.a1_in1k", pretrained=True, num_classes=10), fashion_mnist("t10k")
    dl = loader([in_colour(x[-384:], 64), y[-384:]], 32)
    quiet_learner(model, dl, nn.CrossEntropyLoss(), opt_func=Adam).fit(1, 3e-4)
    x, weights = in_colour(x[:256], side), parameters_to_vector(model.parameters()).nbytes
    model.zero_grad()

    def learner(way: str, windows: int, dtype: torch.dtype = torch.float32) -> Any:
        size, cbs = {
            "real": (32, []),
            "stock": (4, [AccumulateGradients(32, exact=False)]),
            "least": (4, [AccumulateGradients(32)]),
            "half": (32, [MicroBatch(4)]),
        }[way]
        dl = loader([x[: 32 * windows].to(dtype), y[: 32 * windows]], size)
        learn = quiet_learner(copy.deepcopy(model).to(dtype), dl, nn.CrossEntropyLoss(), cbs)
        return learn.to_budget(2 * weights + real // 2) if way == "half" else learn

    def gradient(way: str) -> torch.Tensor:
        learn, found = learner(way, 1, torch.float64).remove_cb(Recorder), []
        learn.fit(1, cbs=Callback(before_step=lambda _: found.extend(p.grad.clone() for p in learn.model.parameters())))
        return parameters_to_vector(found)

    def train(learn: Any, tick: Any) -> None:
        learn.fit(1, cbs=Callback(after_step=lambda _: tick()))

    def peak(way: str) -> int:
        return profiled_peak(partial(learner(way, 2).fit, 1))

    real = peak("real") - weights
    turns = taking_turns({way: partial(train, learner(way, updates)) for way in ("stock", "least", "half")})
    stock, least, half = (statistics.median(each[2:]) for each in turns.values())
    ours, reference = gradient("least"), gradient("real")
    return [
        f"{name}, {side} px",
        f"{float((ours - reference).norm() / reference.norm()):.0e}",
        f"{least / stock:.1f}",
        f"{(peak('least') - 32 * x[0].nbytes) / peak('stock'):.2f}×",
        f"{half / stock:.1f}",
        f"{(peak('half') - weights) / real:.2f}×",
    ]


def run() -> list[str]:
    rows = [("resnet18", 96, 7), ("resnet50", 64, 5), ("resnet18", 160, 5), ("resnet50", 128, 4)]
    header = ["", "error", "passes at the least memory", "its peak", "passes at half", "its peak"]
    with contextlib.redirect_stdout(io.StringIO()):  # the plans, and the lines about the cost
        return [table(header, [row(*each) for each in rows])]
