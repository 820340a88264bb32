"""Exact BatchNorm

One window of 32 Fashion-MNIST images at 32×32, in float64, on torchvision's ResNets at their initial weights. This is
a fit's first window, which has no earlier statistics to start from. The error of each pass's gradient against the real
batch's, and the passes that `tol=1e-8` takes.
"""

import math

import torch
import torchvision
from common import DEVICE, loader, quiet_learner, table
from fastai.basics import Callback, CancelFitException
from models import fashion_mnist, in_colour
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients

SHOWN = [5, 10, 15, 20, 30]


def row(name: str, micro_batch: int) -> list[str]:
    torch.manual_seed(0)
    model, errors = torchvision.models.get_model(name, num_classes=10).double().to(DEVICE), []
    x, y = in_colour(fashion_mnist("train")[0][:32], 32).double(), fashion_mnist("train")[1][:32]
    parameters = list(model.parameters())
    reference = torch.autograd.grad(nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)), parameters)
    model.load_state_dict(
        {key: value.zero_() for key, value in model.state_dict().items() if "running_mean" in key}, strict=False
    )
    length, backwards = math.hypot(*(part.norm() for part in reference)), []

    def note_error(_: torch.Tensor) -> None:  # the first layer's gradient is the last to be made
        backwards.append(None)
        if len(backwards) % (32 // micro_batch) == 0:
            errors.append(
                math.hypot(*((p.grad - part).norm() for p, part in zip(parameters, reference, strict=True))) / length
            )

    def stop(_: Callback) -> None:
        raise CancelFitException

    parameters[0].register_post_accumulate_grad_hook(note_error)
    callbacks = [AccumulateGradients(32), AccumulateBatchNorm(exact=True, tol=1e-8), Callback(before_step=stop)]
    quiet_learner(model, loader([x, y], micro_batch), nn.CrossEntropyLoss(), callbacks).fit(1)
    shown = [f"{errors[count - 1]:.0e}" if count <= len(errors) else "" for count in SHOWN]
    return [name, str(micro_batch), *shown, str(len(errors)), f"{errors[-1]:.0e}"]


def run() -> list[str]:
    header = ["", "micro-batch", *(f"pass {count}" for count in SHOWN), "passes taken", "final error"]
    return [table(header, (row(name, size) for name in ("resnet18", "resnet50") for size in (2, 16)))]
