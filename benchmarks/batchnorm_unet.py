"""A U-Net at batch size 1

A U-Net whose encoder is the stem and two blocks of `timm/resnet18.a1_in1k`, with BatchNorm in its new decoder too. Each
image is a 40×40 collage of two Fashion-MNIST items, and its mask gives each item's pixels one of four classes. There
are 600 training collages, as many as a small segmentation dataset has. Training is 10 epochs in updates of 8 images,
with Adam and one cycle up to 0.01. The second row trains for twice as long, to show that the real batch has converged.

The score is `DiceMulti` on 1,000 collages of test items, as mean ± standard deviation of 5 seeds. A seed sets the new
weights, the collages and their order, and is the same in every row, so the difference is taken seed by seed. The last
four rows load one image at a time. GroupNorm takes the place of each BatchNorm, with its weight and bias; its update
does not depend on the micro-batch, so it is run on the real batch.
"""

import time
from typing import Any

import numpy as np
import timm
import torch
from common import loader, quiet_learner, table
from fastai.vision.all import Adam, CrossEntropyLossFlat, DiceMulti, GradientAccumulation
from models import fashion_mnist
from torch import Tensor, nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

BATCH, COLLAGES, EPOCHS, SEEDS = 8, 600, 10, 5
# Top or dress, trousers, shoe and bag, by Fashion-MNIST's label. 0 is the background.
GROUPS = torch.tensor([1, 2, 1, 1, 1, 3, 1, 3, 4, 3])
WAYS = {  # the loader's batch size, and the callbacks
    "the real batch": (BATCH, lambda: []),
    "twice as long": (BATCH, lambda: []),
    "GroupNorm": (BATCH, lambda: []),
    "stock `GradientAccumulation`": (1, lambda: [GradientAccumulation(BATCH)]),
    "`AccumulateBatchNorm()`": (1, lambda: [AccumulateGradients(BATCH), AccumulateBatchNorm()]),
    "with `freeze=True`": (1, lambda: [AccumulateGradients(BATCH), AccumulateBatchNorm(freeze=True)]),
    "exact statistics": (1, lambda: [AccumulateGradients(BATCH), AccumulateBatchNorm(exact=True)]),
}


def collages(part: str, count: int) -> tuple[Tensor, Tensor]:
    items, labels = fashion_mnist(part)
    images, masks = items.min().repeat(count, 1, 40, 40), torch.zeros(count, 40, 40, dtype=torch.long)
    for number, index in enumerate(torch.randperm(len(items))[: 2 * count]):
        item = nn.functional.interpolate(items[index, None], 22, mode="area")[0, 0]
        (top, left), is_item = torch.randint(19, (2,)), item > -0.6
        images[number // 2, 0, top : top + 22, left : left + 22][is_item] = item[is_item]
        masks[number // 2, top : top + 22, left : left + 22][is_item] = GROUPS[labels[index]]
    return images, masks


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        resnet: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1)
        stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1)
        self.down = nn.ModuleList([stem, nn.Sequential(resnet.maxpool, resnet.layer1[0]), resnet.layer2[0]])
        self.up = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, outputs, side, padding="same", bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
            )
            for inputs, outputs, side in [(128 + 64, 32, 3), (32 + 64, 16, 1), (16 + 1, 16, 3)]
        )
        self.classes = nn.Conv2d(16, 5, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        for stage in self.up:
            x = stage(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.classes(x)


def use_groupnorm(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, norm := nn.GroupNorm(8, layer.num_features))
            norm.weight, norm.bias = layer.weight, layer.bias


def train(way: str, seed: int) -> tuple[float, float]:
    "The score, and the processor's seconds."
    torch.manual_seed(0)
    valid, (size, callbacks) = loader(collages("t10k", 1000), 50), WAYS[way]
    torch.manual_seed(seed)
    model = UNet()
    if way == "GroupNorm":
        use_groupnorm(model)
    dl, loss = loader(collages("train", COLLAGES), size, shuffle=True), CrossEntropyLossFlat(axis=1)
    learn = quiet_learner(model, dl, loss, callbacks(), opt_func=Adam, metrics=DiceMulti())
    dl.rng.seed(seed)
    start = time.process_time()
    learn.fit_one_cycle(EPOCHS * (1 + (way == "twice as long")), 1e-2)
    seconds = time.process_time() - start
    return 100 * float(learn.validate(dl=valid)[1]), seconds


def run() -> list[str]:
    results = {way: np.array([train(way, seed) for seed in range(SEEDS)]).T for way in WAYS}
    real, real_seconds = results["the real batch"]

    def row(way: str) -> list[str]:
        scores, seconds = results[way]
        gap = f"{np.mean(scores - real):+.1f} ± {np.std(scores - real, ddof=1):.1f}" * (way != "the real batch")
        return [
            way,
            f"{scores.mean():.1f} ± {scores.std(ddof=1):.1f}",
            gap,
            f"{np.median(seconds / real_seconds):.1f}×",
        ]

    return [table(["", "Dice, %", "against the real batch", "time"], map(row, WAYS))]
