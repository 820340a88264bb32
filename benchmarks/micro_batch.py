"""MicroBatch

The small CNN at micro-batch 8. Time is for 1,024 images in windows of 64, against a bare PyTorch accumulation loop that
reads batches of 8 from torch's own loader. Activation memory is the peak less the gradients, for one update on
112×112 images.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import DEVICE, bare_epoch, interleaved, loader, megabytes, peak_bytes, quiet_learner, ratio, table
from fastai.callback.training import GradientAccumulation
from models import noise_images, small_cnn
from torch import nn

from fastai_accum import MicroBatch


def coupled(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(pred, y).sqrt()


def times() -> str:
    data = noise_images(1024)

    def epoch(size: int, loss: Any, callback: Any) -> Any:
        return partial(quiet_learner(small_cnn(), loader(data, size), loss, [callback]).fit, 1)

    seconds = interleaved(
        {
            "bare": partial(bare_epoch, small_cnn().to(DEVICE), data, 8, 64),
            "stock": epoch(8, nn.CrossEntropyLoss(), GradientAccumulation(64)),
            "separable": epoch(64, nn.CrossEntropyLoss(), MicroBatch(8)),
            "coupled": epoch(64, coupled, MicroBatch(8)),
        },
        15,
    )
    rows = [
        ["`GradientAccumulation`", "bare loop", ratio(seconds["stock"], seconds["bare"])],
        ["`MicroBatch`", "bare loop", ratio(seconds["separable"], seconds["bare"])],
        ["`MicroBatch`, coupled loss", "separable loss", ratio(seconds["coupled"], seconds["separable"])],
    ]
    return table(["", "against", "time"], rows)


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


def run() -> list[str]:
    return [times(), memory()]
