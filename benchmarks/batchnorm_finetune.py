"""BatchNorm in fine-tuning

`timm/resnet18.a1_in1k` on Fashion-MNIST at 56×56: 64 updates of 32 images, Adam, one cycle up to 0.001. Accuracy on
3,000 test images, as mean ± standard deviation of 5 seeds, or 3 for the second and last rows. With frozen
statistics the update does not depend on the micro-batch.
"""

from functools import partial

import timm
import torch
from common import accuracy, loader, over_seeds, quiet_learner, table
from fastai.basics import Adam
from models import fashion_mnist, in_colour
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

WAYS = {
    "real batch": (32, lambda: []),
    "frozen statistics": (32, lambda: [AccumulateBatchNorm(freeze=True)]),
    "sliding, micro-batch 2": (2, lambda: [AccumulateGradients(32), AccumulateBatchNorm()]),
    "stock BatchNorm, micro-batch 2": (2, lambda: [AccumulateGradients(32, exact=False)]),
}


def train(way: str, seed: int) -> float:
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    (x, y), chosen, (size, callbacks) = fashion_mnist("train"), torch.randperm(60000)[: 64 * 32], WAYS[way]
    dl = loader([in_colour(x[chosen], 56), y[chosen]], size)
    quiet_learner(model, dl, nn.CrossEntropyLoss(), callbacks(), opt_func=Adam).fit_one_cycle(1, 1e-3)
    x, y = fashion_mnist("t10k")
    return accuracy(model, [in_colour(x[:3000], 56), y[:3000]])


def run() -> list[str]:
    seeds = zip(WAYS, [5, 3, 5, 3], strict=True)
    return [table(["", "accuracy, %"], ([way, over_seeds(partial(train, way), count)] for way, count in seeds))]
