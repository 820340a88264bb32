"""CheckpointActivations

The deep network has 48 blocks of Linear, LayerNorm and GELU at width 256, and takes batches of 1,024 with SGD. Its peak
leaves out weights and gradients. Time is for 4 updates, after a first one in which the checkpoints are placed.
"""

import copy
from typing import Any

import torch
from common import DEVICE, megabytes, now, quiet_learner, ratio, table
from fastai.vision.all import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from fastai_accum import CheckpointActivations


class InSegments(nn.Module):
    def __init__(self, blocks: nn.Sequential, segments: int) -> None:
        super().__init__()
        self.blocks, self.segments = blocks, segments

    def forward(self, x: torch.Tensor) -> Any:
        return checkpoint_sequential(self.blocks, self.segments, x, use_reentrant=False)


class Stopwatch(Callback):
    def after_batch(self) -> None:
        if self.training and not self.iter:
            self.seconds = -now()

    def after_train(self) -> None:
        self.seconds += now()


def deep_network() -> str:
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(48)))
    batches = [(torch.randn(1024, 256, device=DEVICE), torch.randint(256, (1024,), device=DEVICE))] * 5

    def learner(model: nn.Module, *callbacks: Any) -> Any:
        return quiet_learner(copy.deepcopy(model), batches, nn.CrossEntropyLoss(), callbacks)

    def peak(learn: Any) -> int:
        report = learn.memory_report(forecasts=False)
        return int(report.peak - report.params - report.grads)

    best = min([6, 8, 10, 12, 16, 24], key=lambda segments: peak(learner(InSegments(blocks, segments))))
    learners = {
        "no checkpoints": learner(blocks),
        f"`checkpoint_sequential`, at its best: {best} segments": learner(InSegments(blocks, best)),
        "`CheckpointActivations()`": learner(blocks, CheckpointActivations()),
    }
    seconds: dict[str, list[float]] = {name: [] for name in learners}
    for _ in range(4):
        for name, learn in learners.items():
            learn.fit(1, cbs=(watch := Stopwatch()))
            seconds[name].append(watch.seconds)
    return table(
        ["", "peak", "time"],
        (
            [name, megabytes(peak(learn)), ratio(seconds[name], seconds["no checkpoints"])]
            for name, learn in learners.items()
        ),
    )


def run() -> list[str]:
    return [deep_network()]
