"""The cost of sliding BatchNorm

Against stock BatchNorm under `AccumulateGradients(exact=False)`, with windows of 32. The runs take turns of one
update, and a ratio is the median over the turns after the first, with its quartiles. The first holds the first
estimate. The peak is the profiler's, over a whole fit of two updates with SGD.
"""

from functools import partial
from typing import Any

import torchvision
from common import loader, profiled_peak, quiet_learner, table
from fastai.basics import Callback
from models import noise_images, small_resnet
from peers import quartiles, taking_turns
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

TIMED = {
    "ResNet-18, 224×224, micro-batch 2": (torchvision.models.resnet18, (3, 224, 224), 2, 4),
    "ResNet-18, 64×64, micro-batch 4": (torchvision.models.resnet18, (3, 64, 64), 4, 12),
    "three-block ResNet, 28×28, micro-batch 2": (small_resnet, (1, 28, 28), 2, 80),
}


def row(name: str) -> list[str]:
    model, shape, size, turns = TIMED[name]
    batches = list(loader(noise_images(32, shape), size))

    def learner(slides: bool, updates: int) -> Any:
        cbs = [AccumulateGradients(32, exact=slides), *[AccumulateBatchNorm()] * slides]
        return quiet_learner(model(), batches * updates, nn.CrossEntropyLoss(), cbs)

    def train(learn: Any, tick: Any) -> None:
        learn.fit(1, cbs=Callback(after_step=lambda _: tick()))

    runs = {str(slides): partial(train, learner(slides, turns)) for slides in (False, True)}
    stock, sliding = taking_turns(runs).values()
    plain, ours = (profiled_peak(partial(learner(slides, 2).fit, 1)) for slides in (False, True))
    return [name, quartiles(sliding, stock), f"{sliding[0] / stock[0]:.1f}×", f"{ours / plain:.2f}×"]


def run() -> list[str]:
    return [table(["", "time", "first update", "peak"], map(row, TIMED))]
