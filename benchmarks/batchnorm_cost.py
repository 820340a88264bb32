"""The cost of sliding BatchNorm

Time is for two windows of 32, against stock BatchNorm under `AccumulateGradients` and under fastai's
`GradientAccumulation`. Memory is for fastai's `unet_learner` on ResNet-50 with SGD: 64×64 images, batch size 1, window
16. At that size the gradients are most of it, so the table also gives the peak without them.
"""

from functools import partial

import torch
import torchvision
from common import DEVICE, interleaved, loader, megabytes, peak_bytes, quiet_learner, ratio, table
from fastai.vision.all import SGD, CrossEntropyLossFlat, DataLoaders, GradientAccumulation, unet_learner
from models import noise_images, small_resnet
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

TIMED = {
    "ResNet-18, 224×224, micro-batch 2": (torchvision.models.resnet18, (3, 224, 224), 2),
    "ResNet-18, 64×64, micro-batch 4": (torchvision.models.resnet18, (3, 64, 64), 4),
    "three-block ResNet, 28×28, micro-batch 2": (small_resnet, (1, 28, 28), 2),
}


def time_row(name: str) -> list[str]:
    model, shape, size = TIMED[name]
    dl = loader(noise_images(64, shape), size)
    ways = {
        "sliding": [AccumulateGradients(32), AccumulateBatchNorm()],
        "ours": [AccumulateGradients(32)],
        "stock": [GradientAccumulation(32)],
    }
    seconds = interleaved(
        {way: partial(quiet_learner(model(), dl, nn.CrossEntropyLoss(), cbs).fit, 1) for way, cbs in ways.items()}, 5
    )
    return [name, ratio(seconds["sliding"], seconds["ours"]), ratio(seconds["sliding"], seconds["stock"])]


def memory_row(sliding: bool, steps: int) -> list[str]:
    dl = loader([torch.randn(steps, 3, 64, 64), torch.randint(3, (steps, 64, 64))], 1)
    dls = DataLoaders(dl, dl.new(dataset=dl.dataset[:1]), device=DEVICE)
    callbacks = [AccumulateGradients(16)] + [AccumulateBatchNorm()] * sliding
    learn = unet_learner(
        dls,
        torchvision.models.resnet50,
        normalize=False,
        n_out=3,
        pretrained=False,
        loss_func=CrossEntropyLossFlat(axis=1),
        opt_func=SGD,
        cbs=callbacks,
    )
    with learn.no_bar(), learn.no_logging():
        peak = peak_bytes(partial(learn.fit, 1, 1e-3))
    gradients = sum(parameter.nbytes for parameter in learn.model.parameters())
    first, last = (float(learn.recorder.losses[index]) for index in (0, -1))
    return [
        "sliding" if sliding else "stock BatchNorm",
        str(steps),
        megabytes(peak),
        megabytes(peak - gradients),
        f"{first:.3f} → {last:.3f}",
    ]


def run() -> list[str]:
    return [
        table(
            ["time of sliding mode", "against `AccumulateGradients`", "against `GradientAccumulation`"],
            map(time_row, TIMED),
        ),
        table(
            ["U-Net", "micro-batches", "peak", "without gradients", "loss"],
            [memory_row(False, 17), memory_row(True, 17), memory_row(True, 170)],
        ),
    ]
