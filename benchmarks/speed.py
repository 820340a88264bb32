"""Speed and memory beside the peers

Every tool gets the same model, micro-batch, torch `DataLoader` and fused AdamW, with no logging, clipping or
validation. Lightning runs in its `barebones` mode. The tools take turns of a few updates each;
a ratio is the median over the turns after the first, with its quartiles. The first turn, which includes each tool's
set-up and our test of the model, stands apart. Peak memory is over two updates, with
gradients and optimizer state but without the weights.

- MLP: 784-128-10, micro-batch 8, window 64; 40 turns of 10 updates.
- ResNet-18: 64×64 images, micro-batch 8, window 32, with `exact=False` for stock BatchNorm; 12 turns of one update.
"""

import copy
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
import torchvision
from common import megabytes, peak_bytes, table
from models import mlp, noise_images
from peers import OURS, PEERS, Job, gathering, quartiles, taking_turns
from torch import nn


def on_fastais_loader(job: Job, *arguments: Any) -> None:
    gathering(replace(job, fastai_loader=True), *arguments)


FASTAI_LOADER = {"`AccumulateGradients` on fastai's `DataLoader`": on_fastais_loader}


def compare(title: str, model: nn.Module, job: Job, tools: dict[str, Any], updates: int = 1) -> str:
    "A table against the first of `tools`."
    seconds = taking_turns({name: partial(tool, job, copy.deepcopy(model)) for name, tool in tools.items()}, updates)
    short, baseline, rows = replace(job, items=job.items[: 2 * job.window]), next(iter(tools)), []
    for name, tool in tools.items():
        rate = updates * job.window / statistics.median(seconds[name][1:])
        peak = peak_bytes(partial(tool, short, copy.deepcopy(model), lambda: None))
        against = quartiles(seconds[name], seconds[baseline]) if name != baseline else ""
        rows.append(
            [
                name,
                f"{rate:,.0f}" if rate > 99 else f"{rate:.3g}",
                against,
                f"{seconds[name][0]:.2f} s",
                megabytes(peak),
            ]
        )
    return table([title, "samples/s", f"time against the {baseline}", "first turn", "peak"], rows)


def run() -> list[str]:
    def images(count: int, shape: tuple[int, ...], window: int) -> Job:
        return Job(list(zip(*noise_images(count, shape), strict=True)), F.cross_entropy, 8, window)

    tools, stock_norms = PEERS | OURS, PEERS | {name: partial(tool, exact=False) for name, tool in OURS.items()}
    return [
        compare("MLP", mlp(), images(41 * 640, (1, 28, 28), 64), tools | FASTAI_LOADER, updates=10),
        compare(
            "ResNet-18", torchvision.models.resnet18(num_classes=10), images(13 * 32, (3, 64, 64), 32), stock_norms
        ),
    ]
