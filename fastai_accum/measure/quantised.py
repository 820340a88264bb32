"""Find the scales that a quantised weight keeps, and load them"""

import copy
from typing import Any

from torch import Tensor, nn


def _under(name: str, state: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}


def load_with_scales(model: nn.Module, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    "Load `state` as `model.load_state_dict` does, with the scales of its quantised weights."
    rest = copy.copy(state)  # with its metadata
    weights: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        if hasattr(type(weight), "from_prequantized") and (scales := _under(name, state)):
            layer = model.get_submodule(name.rpartition(".")[0])
            new = weight.from_prequantized(state[name], scales, device=weight.device, module=layer)
            weight.data, weight.quant_state = new.data, new.quant_state  # in place, since the optimizer may hold it
            for key in _under(name, state):
                del rest[f"{name}.{key}"]
    return type(model).load_state_dict(model, rest, *args, **kwargs)


def scales_of(value: Any, depth: int = 3) -> list[Tensor]:
    "Return the tensors that a quantised weight keeps beside its values."
    is_plain = type(value) is nn.Parameter or isinstance(value, nn.Module) or not depth
    held = [] if is_plain else list(getattr(value, "__dict__", {}).values())
    own = [each for each in held if isinstance(each, Tensor) and each.is_floating_point()]
    return own + [tensor for each in held if not isinstance(each, Tensor) for tensor in scales_of(each, depth - 1)]
