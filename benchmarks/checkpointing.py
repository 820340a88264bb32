"""CheckpointActivations

The deep network has 48 blocks of Linear, LayerNorm and GELU at width 256, and takes batches of 1,024 with SGD. Its peak
leaves out weights and gradients. Time is for 4 updates, without the planning that we do once per fit. The largest
batches are from `learn.bs_find` with Adam: ResNet-50 and a U-Net on ResNet-18 at 64×64, and distilgpt2
at 64 tokens.
"""

import copy
from typing import Any

import torch
import torchvision
from common import DEVICE, megabytes, now, quiet_learner, ratio, table
from fastai.vision.all import Adam, Callback, DynamicUnet, create_body
from models import CausalLM, collate_pair, noise_images, own_loss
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
    def before_train(self) -> None:
        self.seconds = -now()

    def after_train(self) -> None:
        self.seconds += now()


def deep_network() -> str:
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(48)))
    batches = [(torch.randn(1024, 256, device=DEVICE), torch.randint(256, (1024,), device=DEVICE))] * 4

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


def largest_batches() -> str:
    images, labels = noise_images(2, (3, 64, 64))
    text = collate_pair(list(torch.randint(50000, (2, 64))))[0]
    unet = DynamicUnet(create_body(torchvision.models.resnet18(), pretrained=False), 10, (64, 64))
    cases = {
        "ResNet-50": (torchvision.models.resnet50(), (images, labels), nn.CrossEntropyLoss(), "500MB"),
        "U-Net": (unet, (images, torch.randint(10, (2, 64, 64))), nn.CrossEntropyLoss(), "650MB"),
        "distilgpt2": (CausalLM(), (text, text["labels"]), own_loss, "1.9GB"),
    }
    rows = []
    for name, (model, batch, loss, budget) in cases.items():
        sizes = [
            quiet_learner(model, [batch] * 500, loss, cbs, opt_func=Adam).bs_find(budget)
            for cbs in ([], [CheckpointActivations()])
        ]
        rows.append([name, budget, *sizes])
    return table(["largest batch", "budget", "without", "with"], rows)


def run() -> list[str]:
    return [deep_network(), largest_batches()]
