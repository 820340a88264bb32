"""Deepen and widen a model without changing its outputs"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastai_accum.growth.growing import PREDECESSORS
from fastai_accum.utils.messages import whole_number
from fastai_accum.utils.torch_private import BatchNorm


class IdentityBlock(nn.Module):
    "`x + gate * block(x)`, with a learned gate that starts at 0."

    def __init__(
        self,
        block: nn.Module,  # Its output must have its input's shape
    ) -> None:
        super().__init__()
        self.block, self.gate = block, nn.Parameter(torch.zeros(()))

    def __getattr__(self, name: str) -> Any:
        "A model may ask its blocks for their settings."
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name not in vars(block := super().__getattr__("block")):
                raise
            return vars(block)[name]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        change = self.block(x.clone(), *args, **kwargs)  # the block may start with an in-place activation
        return (x + self.gate * change[0], *change[1:]) if type(change) is tuple else x + self.gate * change


_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _extend(layer: nn.Module, name: str, dim: int, count: int, values: Tensor | float) -> None:
    if (old := getattr(layer, name)) is None:
        return
    added = old.new_empty(*old.shape[:dim], count, *old.shape[dim + 1 :])
    added[:] = values
    new = torch.cat([old, added], dim)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
        PREDECESSORS[new] = PREDECESSORS.get(old, old)
    setattr(layer, name, new)


def _check_widening(layer: Any, readers: tuple[Any, ...]) -> None:
    for module in layer, *readers:
        kinds = _WEIGHTED if module is layer else (*_WEIGHTED, BatchNorm)
        if not isinstance(module, kinds) or getattr(module, "groups", 1) != 1 or "weight" not in module._parameters:
            raise ValueError(
                f"widen cannot keep the model's outputs the same with {module}. Give it a plain linear or ungrouped "
                "convolutional layer, followed by the BatchNorm, linear and convolutional layers that read its output."
            )
    for reader in readers:
        inputs, units = (
            reader.num_features if isinstance(reader, BatchNorm) else reader.weight.shape[1],
            len(layer.weight),
        )
        if inputs % units if isinstance(reader, nn.Linear) and not isinstance(layer, nn.Linear) else inputs != units:
            raise ValueError(
                f"{reader} takes {inputs} inputs, so it does not read the {units} outputs of {layer}. "
                "Give only the layers that come straight after it."
            )
    if readers and all(isinstance(reader, BatchNorm) for reader in readers):
        raise ValueError("After the BatchNorm, also give the linear or convolutional layer that reads the new units.")


@torch.no_grad()
def widen(
    layer: nn.Module,  # A linear or convolutional layer
    width: int,  # Its new number of outputs
    *readers: nn.Module,  # Every layer that reads them, BatchNorm included; none for a classifier
) -> None:
    "Add units to `layer` in place, so that the model's old outputs stay as they are."
    _check_widening(layer, readers)
    weighted: Any = layer
    units = len(weighted.weight)
    count = whole_number("width", width, least=units + 1) - units
    if readers:  # random going in and zero going out, so that they change nothing yet and still learn
        bound = 1 / math.sqrt(weighted.weight[0].numel())
        weight, bias = torch.empty(count, *weighted.weight.shape[1:]).uniform_(-bound, bound), 0.0
    else:  # a new class scores below the mean of the old ones, so that the loss barely rises
        weight, bias = weighted.weight.mean(0), 0.0 if weighted.bias is None else float(weighted.bias.mean()) - 3
    _extend(layer, "weight", 0, count, weight)
    _extend(layer, "bias", 0, count, bias)
    vars(layer)["out_features" if isinstance(layer, nn.Linear) else "out_channels"] = width
    reader: Any
    for reader in readers:
        if isinstance(reader, BatchNorm):
            for name, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
                _extend(reader, name, 0, count, value)
            reader.num_features = width
        else:
            _extend(reader, "weight", 1, reader.weight.shape[1] // units * count, 0.0)
            vars(reader)["in_features" if isinstance(reader, nn.Linear) else "in_channels"] = reader.weight.shape[1]
