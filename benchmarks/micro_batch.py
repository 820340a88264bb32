"""MicroBatch

The small CNN at micro-batch 8. Time is for 1,024 images in windows of 64. Activation memory is the peak less the
gradients, for one update on 112×112 images. The output layer's memory is the peak of one micro-batch of hidden states
through a vocabulary of 50,257, less the layer's accumulated gradient.
"""

from functools import partial

import torch
import torch.nn.functional as F
from common import DEVICE, interleaved, loader, megabytes, peak_bytes, quiet_learner, ratio, table
from models import noise_images, small_cnn
from torch import nn

from fastai_accum import MicroBatch


def coupled(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(pred, y).sqrt()


def times() -> str:
    dl = loader(noise_images(1024), 64)
    learners = [quiet_learner(small_cnn(), dl, loss, [MicroBatch(8)]) for loss in (coupled, F.cross_entropy)]
    seconds = interleaved({str(index): partial(learn.fit, 1) for index, learn in enumerate(learners)}, 15)
    return table(["", "time against a separable loss"], [["a coupled loss", ratio(*seconds.values())]])


def memory() -> str:
    rows = []
    for name, size, callbacks in [
        ("batch of 8", 8, []),
        ("batch of 256", 256, []),
        ("256 with `MicroBatch(8)`", 256, [MicroBatch(8)]),
    ]:
        batch = tuple(tensor.to(DEVICE) for tensor in noise_images(size, (1, 112, 112)))
        learn = quiet_learner(small_cnn(), [batch], nn.CrossEntropyLoss(), callbacks)
        learn.fit(1)  # leaves the gradients in place
        rows.append([name, megabytes(peak_bytes(partial(learn.fit, 1))), megabytes(batch[0].nbytes)])
    return table(["", "activations", "inputs"], rows)


def output_layer(rows: int) -> list[str]:
    weight = torch.randn(50257, 768, device=DEVICE, requires_grad=True)
    hidden, y = torch.randn(rows, 768, device=DEVICE, requires_grad=True), torch.randint(50257, (rows,), device=DEVICE)
    weight.grad = torch.zeros_like(weight)
    peaks = [
        peak_bytes(lambda options=options: F.linear_cross_entropy(hidden, weight, y, options=options).backward())
        for options in (None, nn.LinearCrossEntropyOptions())
    ]
    return [str(rows), *map(megabytes, peaks)]


def run() -> list[str]:
    chunked = table(["tokens in a micro-batch", "plain output layer", "chunked"], map(output_layer, [512, 2048]))
    return [times(), memory(), chunked]
