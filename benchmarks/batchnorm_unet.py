"""A U-Net at batch size 1

fastai's `unet_learner` on the first two stages of `timm/resnet18.a1_in1k`, unfrozen. Each image is a 32×32 canvas with
two Fashion-MNIST items of 20×20 at random places, and its mask gives each item's pixels its class. 90 updates of 16
images, Adam, one cycle up to 0.003. The score is `DiceMulti` over the 11 classes on 500 canvases of test items, as mean
± standard deviation of 3 seeds. GroupNorm takes the place of each BatchNorm, with its weight and bias; its update does
not depend on the micro-batch.
"""

from functools import partial

import timm
import torch
from common import DEVICE, loader, over_seeds, table
from fastai.vision.all import CrossEntropyLossFlat, DataLoaders, DiceMulti, GradientAccumulation, unet_learner
from models import fashion_mnist
from torch import Tensor, nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

WAYS = {
    "real batch of 16": (16, lambda: []),
    "GroupNorm": (16, lambda: []),
    "sliding, batch size 1": (1, lambda: [AccumulateGradients(16), AccumulateBatchNorm()]),
    "stock `GradientAccumulation`, batch size 1": (1, lambda: [GradientAccumulation(16)]),
}


def canvases(part: str, count: int) -> tuple[Tensor, Tensor]:
    items, labels = fashion_mnist(part)
    images, masks = items.min().repeat(count, 1, 32, 32), torch.zeros(count, 32, 32, dtype=torch.long)
    for number, index in enumerate(torch.randperm(len(items))[: 2 * count]):
        item = nn.functional.interpolate(items[index, None], 20, mode="area")[0, 0]
        (top, left), is_item = torch.randint(13, (2,)), item > -0.6
        images[number // 2, 0, top : top + 20, left : left + 20][is_item] = item[is_item]
        masks[number // 2, top : top + 20, left : left + 20][is_item] = labels[index] + 1
    return images.expand(-1, 3, -1, -1), masks


def use_groupnorm(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, norm := nn.GroupNorm(8, layer.num_features))
            norm.weight, norm.bias = layer.weight, layer.bias


def train(way: str, seed: int) -> float:
    torch.manual_seed(seed)
    size, callbacks = WAYS[way]
    dls = DataLoaders(loader(canvases("train", 90 * 16), size), loader(canvases("t10k", 500), 50), device=DEVICE)
    learn = unet_learner(
        dls,
        lambda **_: timm.create_model("resnet18.a1_in1k", pretrained=True),
        normalize=False,
        n_out=11,
        cut=6,
        loss_func=CrossEntropyLossFlat(axis=1),
        metrics=DiceMulti(),
        cbs=callbacks(),
    )
    learn.unfreeze()
    if way == "GroupNorm":
        use_groupnorm(learn.model)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1, 3e-3)
    return 100 * float(learn.recorder.values[-1][-1])


def run() -> list[str]:
    return [table(["", "Dice, %"], ([way, over_seeds(partial(train, way))] for way in WAYS))]
