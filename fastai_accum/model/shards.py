"""Sharded weights and optimizer state, to and from whole tensors"""

from typing import Any

from fastcore.foundation import L
from torch import Tensor, nn

from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.torch_private import is_sharded


def laid_out_like(parameter: Any, tensor: Any) -> Tensor:
    "Return `tensor`, which every process has whole, sharded as `parameter` is. One of another shape stays whole."
    if is_sharded(parameter) and not is_sharded(tensor) and tensor.ndim:
        from torch.distributed.tensor import distribute_tensor  # it takes a second, which plain fits can save

        placements = parameter.placements if tensor.shape == parameter.shape else None
        tensor = distribute_tensor(tensor.detach(), parameter.device_mesh, placements, src_data_rank=None).clone()
    return tensor.to(parameter.device) if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def state_for_model(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    own = dict(model.named_parameters(remove_duplicate=False))
    return {name: laid_out_like(own[name], each) if name in own else each for name, each in state.items()}


def state_for_optimizer(parameters: list[Tensor], state: dict[str, Any]) -> dict[str, Any]:
    "Return an optimizer's `state`, laid out like its `parameters`. fastai keeps it in a list, and torch by index."

    def moved(index: Any, own: Any) -> Any:
        return map_tensors(lambda each: laid_out_like(parameters[index], each), own) if type(index) is int else own

    by_index = state["state"]
    if isinstance(by_index, dict):
        state = state | {"state": {index: moved(index, own) for index, own in by_index.items()}}
    else:
        state = state | {"state": [moved(*pair) for pair in enumerate(by_index)]}
    if (slow := state.get("slow_weights")) is not None:  # Lookahead's
        remaining = iter(parameters)
        state["slow_weights"] = L(L(laid_out_like(next(remaining), each) for each in group) for group in slow)
    return state


def own_parameters(unit: nn.Module) -> set[Tensor]:
    inner = [each for each in unit.modules() if each is not unit and is_fully_sharded(each)]
    return set[Tensor](unit.parameters()).difference(*(each.parameters() for each in inner))


def gathered_bytes(model: nn.Module) -> int:
    "Return the most that lies gathered at once. On a CPU, gloo makes two more copies, which no meter sees."
    sizes = [sum(each.nbytes for each in own_parameters(unit)) for unit in model.modules() if is_fully_sharded(unit)]
    copies = 2 * max(sizes) if sizes and device_of(model).type == "cpu" else 0
    return sum(sizes[:1]) + max(sizes[1:], default=0) + copies


def refuse_shards(model: nn.Module, name: str) -> None:
    if is_fully_sharded(model):
        raise ValueError(f"{name} cannot work with a sharded model. Call it before to_sharded, on one process.")
