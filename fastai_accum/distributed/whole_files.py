"""`save`, `load` and `export` for a sharded model, with files that one plain process opens"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch.distributed as dist
from fastai.learner import Learner
from fastcore.basics import noop
from fastcore.foundation import L
from torch import Tensor, nn

from fastai_accum.distributed.turns import host_group
from fastai_accum.model.shards import state_for_model, state_for_optimizer
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.utils.attributes import overridden, swapped
from fastai_accum.utils.fastai_private import optimized, stock
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.torch_private import MODULE_MACHINERY, is_sharded


def _whole(nest: Any) -> Any:
    @cache  # tied weights stay one tensor
    def gathered(tensor: Any) -> Tensor | None:
        whole: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
        return None if dist.get_rank() else whole.cpu()

    return map_tensors(gathered, nest)


@contextmanager
def _failing_together() -> Iterator[None]:
    "Wrap the first process's writing. The others wait, since they may go on to read the file."
    host = Replicas(host_group(dist.group.WORLD))
    try:
        yield
    except Exception as error:
        host.exchange(repr(error))
        raise
    if failure := next(filter(None, host.exchange(None)), None):
        raise OSError(f"The first process could not write the file: {failure}")


def save(learn: Learner, file: Any, with_opt: bool = True, **kwargs: Any) -> Any:
    weights = _whole(learn.model.state_dict(keep_vars=True))
    state = _whole(learn.opt.state_dict()) if with_opt and learn.opt else None
    if state and state.get("slow_weights") is not None:  # Lookahead's
        state["slow_weights"] = L(L(_whole(list(group))) for group in state["slow_weights"])
    with _failing_together(), ExitStack() as stack:
        stack.enter_context(overridden(learn.model, state_dict=lambda: weights))
        if state is not None:
            stack.enter_context(overridden(learn.opt, state_dict=lambda: state))
        return stock(learn, "save")(file, with_opt=with_opt, **kwargs)


def load(learn: Learner, file: Any, device: Any = "cpu", **kwargs: Any) -> Any:
    model: Any = learn.model
    model.reshard()
    if learn.opt is None:
        learn.create_opt()
    into_model, into_optimizer, parameters = model.load_state_dict, learn.opt.load_state_dict, optimized(learn.opt)
    with (
        overridden(
            model, load_state_dict=lambda state, **options: into_model(state_for_model(model, state), **options)
        ),
        overridden(learn.opt, load_state_dict=lambda state: into_optimizer(state_for_optimizer(parameters, state))),
    ):
        return stock(learn, "load")(file, device=device, **kwargs)


def _is_fsdps(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else [value]
    return any(str(getattr(each, "__module__", "")).startswith("torch.distributed") for each in values)


@contextmanager
def _unsharded(module: nn.Module, whole: dict[Tensor, nn.Parameter]) -> Iterator[None]:
    cls, space = type(module), vars(module)
    before = dict(space)
    for name, value in before.items():
        if name == "_parameters":
            space[name] = {key: whole.get(each, each) for key, each in value.items()}
        elif name in MODULE_MACHINERY and isinstance(value, dict) and name != "_modules":
            space[name] = type(value)((key, hook) for key, hook in value.items() if not _is_fsdps(hook))
        elif name not in MODULE_MACHINERY and _is_fsdps(value):
            del space[name]
    module.__class__ = cls.__bases__[-1] if is_fully_sharded(module) else cls
    try:
        yield
    finally:
        module.__class__ = cls
        space.clear()
        space.update(before)


def export(learn: Learner, ours: Any, *args: Any, **kwargs: Any) -> None:
    "Without the callback `ours`."
    model: Any = learn.model
    model.reshard()
    parameters = list(model.parameters())
    weights = _whole(parameters)
    with _failing_together(), ExitStack() as stack:
        if not dist.get_rank():
            whole = {each: nn.Parameter(own, each.requires_grad) for each, own in zip(parameters, weights, strict=True)}
            for module in model.modules():
                stack.enter_context(_unsharded(module, whole))
            stack.callback(learn.add_cb, ours)
            learn.remove_cb(ours)
            stack.enter_context(swapped(learn, opt=None))
            stack.enter_context(overridden(learn, create_opt=noop))
            stock(learn, "export")(*args, **kwargs)
