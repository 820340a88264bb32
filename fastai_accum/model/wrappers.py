"""Find the model inside `DistributedDataParallel`, and keep that wrapper in step"""

import inspect
from contextlib import nullcontext
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.messages import names
from fastai_accum.utils.torch_private import MODULE_MACHINERY, communication_hooks, is_sharded

_REFUSED = {"FullyShardedDataParallel": "FullyShardedDataParallel (FSDP1)", "DeepSpeedEngine": "DeepSpeed"}


def unsupported(name: str) -> ValueError:
    return ValueError(
        f"{name} is not supported. Use one plain DistributedDataParallel around the whole model, or learn.to_sharded()."
    )


def find_wrapper(model: nn.Module) -> Any:
    "The `DistributedDataParallel` around `model`, perhaps under `torch.compile`, or None."
    outer = model._modules.get("_orig_mod", model)
    return outer if isinstance(outer, DistributedDataParallel) else None


def unwrapped(model: nn.Module) -> nn.Module:
    "The model as its user wrote it, whose names they know."
    wrapper = model if isinstance(model, nn.DataParallel) else find_wrapper(model)
    inner: nn.Module = model if wrapper is None else wrapper.module
    return inner


def is_fully_sharded(module: nn.Module) -> bool:
    "Whether it has been passed through `fully_shard`."
    return is_a(module, "FSDPModule")


def is_copied_to_devices(model: nn.Module) -> bool:
    "Return whether `nn.DataParallel` copies any part of `model`. With one device it only passes the call on."
    return any(isinstance(each, nn.DataParallel) and len(each.device_ids) > 1 for each in model.modules())


def refuse_unsupported(model: nn.Module) -> None:
    for module in unwrapped(model).modules():
        if is_a(module, *_REFUSED):
            raise unsupported(next(name for cls, name in _REFUSED.items() if is_a(module, cls)))
        if isinstance(module, DistributedDataParallel):
            raise unsupported("DistributedDataParallel around a part of the model")
        if is_fully_sharded(module) and not is_fully_sharded(model):
            raise unsupported("fully_shard on parts of the model, without a final fully_shard(model),")
    for parameter in filter(is_sharded, model.parameters()):
        if not is_fully_sharded(model) or sum(not each.is_replicate() for each in cast(Any, parameter).placements) > 1:
            raise unsupported("Tensor parallelism")
    if (wrapper := find_wrapper(model)) and (wrapper.mixed_precision or wrapper.parameters_to_ignore):
        raise unsupported(
            "DistributedDataParallel with its own mixed precision, or with delayed or ignored parameters,"
        )
    if wrapper:
        communication_hooks(wrapper)


_BUCKETED: WeakKeyDictionary[nn.Module, set[Tensor]] = WeakKeyDictionary()
_SETTINGS = names(
    "module device_ids output_device dim process_group find_unused_parameters gradient_as_bucket_view static_graph "
    "skip_all_reduce_unused_params batched_grad_copy"
)


def _arguments_of(wrapper: Any) -> dict[str, Any]:
    "Return the arguments that would construct `wrapper` again, as far as this release of torch takes them."
    accepted = inspect.signature(DistributedDataParallel.__init__).parameters
    given = {name: getattr(wrapper, name) for name in _SETTINGS & accepted.keys()} | {
        "forward_sync_buffers"
        if "forward_sync_buffers" in accepted
        else "broadcast_buffers": wrapper.broadcast_buffers,
        "bucket_cap_mb": None if wrapper.bucket_bytes_cap_default else wrapper.bucket_bytes_cap / 2**20,
        "bucket_cap_mb_list": [size / 2**20 for size in getattr(wrapper, "bucket_bytes_cap_list", ())] or None,
        "init_sync": False,
    }
    return {name: value for name, value in given.items() if name in accepted}


def wrap_again(wrapper: Any, **settings: Any) -> None:
    "Fit the wrapper's buckets to the parameters that train now, and change any `settings`."
    trained = {parameter for parameter in wrapper.parameters() if parameter.requires_grad}
    is_set = all(getattr(wrapper, name) == value for name, value in settings.items())
    if not trained or (is_set and _BUCKETED.get(wrapper) == trained):
        return
    kept = {name: vars(wrapper)[name] for name in (*MODULE_MACHINERY, "training")}  # such as hooks on the wrapper
    hooks = communication_hooks(wrapper)
    DistributedDataParallel.__init__(wrapper, **_arguments_of(wrapper) | settings)
    vars(wrapper).update(kept)
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
    _BUCKETED[wrapper] = trained


def make_equal(wrapper: Any) -> None:
    "Give every process the first one's weights and buffers."
    group = wrapper.process_group
    for tensor in [*wrapper.parameters(), *wrapper.buffers()]:
        dist.broadcast(tensor.detach(), dist.get_global_rank(group, 0), group)


def passing_through(model: nn.Module) -> Any:
    "A context in which the wrapper around `model`, if it has one, communicates nothing."
    wrapper = find_wrapper(model)
    return (
        overridden(wrapper, forward=lambda *args, **kwargs: wrapper.module(*args, **kwargs))
        if wrapper
        else nullcontext()
    )
