"""AccumulateGradients

Time is for one epoch of 2,048 images of 28×28 at batch size 8 and window 64, against fastai's `GradientAccumulation`.
Memory is the peak over two windows on the small CNN at batch size 8.
"""

from functools import partial

import torch
from common import interleaved, loader, megabytes, peak_bytes, quiet_learner, ratio, table
from fastai.callback.training import GradientAccumulation
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from models import mlp, noise_images, small_cnn
from torch import nn

from fastai_accum import AccumulateGradients

LOSSES = {
    "`nn.CrossEntropyLoss`": nn.CrossEntropyLoss,
    "`CrossEntropyLossFlat`": CrossEntropyLossFlat,
    "a lambda": lambda: lambda pred, y: nn.functional.cross_entropy(pred, y),
    "`LabelSmoothingCrossEntropy`": LabelSmoothingCrossEntropy,
    "the same with class weights": lambda: LabelSmoothingCrossEntropy(weight=torch.rand(10) + 0.5),
}


def time_row(name: str) -> list[str]:
    row, dl = [name], loader(noise_images(2048), 8)
    for model in mlp, small_cnn:
        learners = {
            cb.__name__: quiet_learner(model(), dl, LOSSES[name](), [cb(64)])
            for cb in (GradientAccumulation, AccumulateGradients)
        }
        seconds = interleaved({label: partial(learn.fit, 1) for label, learn in learners.items()}, 7)
        row.append(ratio(seconds["AccumulateGradients"], seconds["GradientAccumulation"]))
    return row


def memory_row(batches: int) -> list[str]:
    dl = loader(noise_images(16 * batches), 8)
    callbacks = GradientAccumulation(8 * batches), AccumulateGradients(n_batches=batches)
    learners = [quiet_learner(small_cnn(), dl, nn.CrossEntropyLoss(), [callback]) for callback in callbacks]
    return [str(batches), *(megabytes(peak_bytes(partial(learn.fit, 1))) for learn in learners)]


def run() -> list[str]:
    return [
        table(["time against stock, by loss", "MLP", "small CNN"], map(time_row, LOSSES)),
        table(["micro-batches per window", "stock", "ours"], map(memory_row, [2, 20, 200])),
    ]
