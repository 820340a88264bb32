"""Models whose samples meet

`MicroBatch` against the real batch, at a window of 8 micro-batches, with random weights, random data and plain SGD. It
finds the parts itself. The runs take turns of one update; the first, in which the model is tested, stands apart.
Memory is the peak of a whole fit of two updates by torch's profiler, and activations are that less the gradients.

- CLIP: Hugging Face's `CLIPModel(return_loss=True)`, 256 wide, with 10 layers on 224×224 images in patches of 16 and 3
  layers on 32 tokens. Window 64.
- RetinaNet: torchvision's, on a ResNet-18 with frozen BatchNorm and a feature pyramid, on 192×192 images. Window 16.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import megabytes, profiled_peak, quiet_learner, ratio, table
from fastai.basics import Callback
from models import ContrastiveModel
from peers import taking_turns
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from fastai_accum import MicroBatch

UPDATES = 4


def clip() -> tuple[nn.Module, Any, Any, int]:
    pairs = {"input_ids": torch.randint(3, 1000, (64, 32)), "pixel_values": torch.randn(64, 3, 224, 224)}
    return ContrastiveModel(256, 10, 3, 224, 16), (pairs, torch.zeros(64)), lambda output, _: output.loss, 64


def retinanet() -> tuple[nn.Module, Any, Any, int]:
    def target(count: int) -> dict[str, torch.Tensor]:
        corners = torch.rand(count, 2) * 120
        return {"boxes": torch.cat([corners, corners + 60], 1), "labels": torch.randint(1, 20, (count,))}

    pyramid = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256), "trainable_layers": 5}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **pyramid)
    targets = [target(1 + index % 5) for index in range(16)]
    batch = list(torch.rand(16, 3, 192, 192)), targets, targets
    return RetinaNet(backbone, 20, min_size=192, max_size=192), batch, lambda losses, _: sum(losses.values()), 16


def rows(name: str, make: Callable[[], tuple[nn.Module, Any, Any, int]]) -> list[list[str]]:
    model, batch, loss, window = make()
    gradients = sum(parameter.nbytes for parameter in model.parameters())

    def learner(size: int, updates: int) -> Any:
        return quiet_learner(
            copy.deepcopy(model), [batch] * updates, loss, [MicroBatch(size)] * (size < window), lr=1e-5
        )

    def train(size: int, tick: Callable[[], None]) -> None:
        learner(size, UPDATES).fit(1, cbs=Callback(after_step=lambda _: tick()))

    real, ours = (profiled_peak(partial(learner(size, 2).fit, 1)) for size in (window, window // 8))
    seconds = taking_turns({str(size): partial(train, size) for size in (window, window // 8)})
    (first, *times), (our_first, *our_times) = seconds.values()
    share = f"{(ours - gradients) / (real - gradients):.2f}×"
    return [
        [f"{name}, real batch", megabytes(real), "", "", f"{first:.1f} s"],
        [f"{name}, `MicroBatch({window // 8})`", megabytes(ours), share, ratio(our_times, times), f"{our_first:.1f} s"],
    ]


def run() -> list[str]:
    header = ["", "peak", "activations", "time", "first update"]
    return [table(header, [*rows("CLIP", clip), *rows("RetinaNet", retinanet)])]
