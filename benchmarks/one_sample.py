"""When one sample does not fit

Each learner makes two updates on one sample, with SGD. The peak is the profiler's over that whole fit, the search for
the pieces included, less the gradients. The time is the second update's. Both are given over those with
`CheckpointActivations()`, and for the Llama with `ChunkOutputLayer()` too. The error is that of the weights' movement
against plain fastai's, in float32.

- The Llama has 16 blocks of width 128, MLPs of 512 and 8,000 classes, with LoRA of rank 8 on every linear layer.
  Offloading is measured on the tests' stand-in for an accelerator, by this library's meter, so it has no time.
- The U-Net is fastai's `unet_learner` on an untrained ResNet-18, with BatchNorm in training mode.
- The 3D U-Net has three levels of 16, 32 and 64 channels, with two convolutions on each side and no normalisation.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import peft
import torch
from common import megabytes, now, profiled_peak, quiet_learner, table
from fastai.vision.all import Callback, CrossEntropyLossFlat, create_unet_model, resnet18
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaForCausalLM

from fastai_accum import CheckpointActivations, ChunkOutputLayer
from fastai_accum.measure.meter import measure_memory


def llama(tokens: int = 4096) -> Any:
    sizes = {"vocab_size": 8000, "hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, use_cache=False, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    ids = torch.randint(8000, (1, tokens + 1))
    return model, ids[:, :-1], ids[:, 1:], lambda out, y: nn.functional.cross_entropy(out.logits.flatten(0, 1), y[0])


def unet(side: int = 1024) -> Any:
    model = create_unet_model(resnet18, 4, (side, side), pretrained=False)  # as `unet_learner` does
    return model, torch.randn(1, 3, side, side), torch.randint(4, (1, side, side)), CrossEntropyLossFlat(axis=1)


class VolumeUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (1, 16, 32), (16, 32, 64)))
        self.up = nn.ModuleList(map(self.block, (96, 48), (32, 16)))
        self.classes = nn.Conv3d(16, 2, 1)

    @staticmethod
    def block(inputs: int, width: int) -> nn.Module:
        first, second = (nn.Conv3d(each, width, 3, padding=1) for each in (inputs, width))
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    def forward(self, x: Tensor) -> Any:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.classes(x)


def volume(shape: tuple[int, ...] = (256, 48, 48)) -> Any:
    return VolumeUNet(), torch.randn(1, 1, *shape), torch.randint(2, (1, *shape)), nn.CrossEntropyLoss()


def trained(make: Callable[[], Any], cbs: list[Any], device: Any = None) -> tuple[float, float, Tensor]:
    "Return the peak, the second update's seconds, and the movement of the weights."
    torch.manual_seed(0)
    (model, x, y, loss), ends = make(), list[float]()
    learn = quiet_learner(model, [(x, y)] * 2, loss, [*cbs, Callback(after_batch=lambda _: ends.append(now()))])
    weights = [each for each in model.parameters() if each.requires_grad]
    start, fit = parameters_to_vector(weights).detach().cpu(), partial(learn.fit, 1, 0.01)
    if device:
        learn.dls._device = device
        model.to(device)
        with measure_memory(device) as usage:
            fit()
    peak = usage.peak if device else profiled_peak(fit)
    return peak - start.nbytes, ends[1] - ends[0], parameters_to_vector(weights).detach().cpu() - start


def row(name: str, make: Callable[[], Any], others: Callable[[], list[Any]] = list) -> list[str]:
    plain, base, ours = (
        trained(make, cbs)
        for cbs in ([], [CheckpointActivations(), *others()], [CheckpointActivations(pieces=8), *others()])
    )
    error = float((ours[2] - plain[2]).norm() / plain[2].norm())
    return [
        name,
        megabytes(plain[0]),
        megabytes(base[0]),
        f"{ours[0] / base[0]:.2f}×",
        f"{ours[1] / base[1]:.2f}×",
        f"{error:.0e}",
    ]


def offloaded() -> list[str]:
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "together"))
    device = import_module("stand_in").DEVICE
    base, ours = (
        trained(llama, [CheckpointActivations(**options), ChunkOutputLayer()], device)
        for options in ({}, {"pieces": 8, "offload": True})
    )
    plain = trained(llama, [])[2]
    error = float((ours[2] - plain).norm() / plain.norm())
    return ["and offloaded: the device's peak", "", megabytes(base[0]), f"{ours[0] / base[0]:.2f}×", "", f"{error:.0e}"]


def run() -> list[str]:
    # The stand-in stays registered, so it gets a process of its own.
    on_stand_in = subprocess.check_output([sys.executable, __file__], text=True).splitlines()[-1].split("|")
    rows = [
        row("Llama with LoRA, 4,096 tokens", llama, lambda: [ChunkOutputLayer()]),
        on_stand_in,
        row("fastai's U-Net, 1,024 × 1,024", unet),
        row("3D U-Net, 256 × 48 × 48", volume),
    ]
    return [table(["", "plain fastai", "checkpoints", "`pieces=8`: peak", "time", "error"], rows)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(*offloaded(), sep="|")
