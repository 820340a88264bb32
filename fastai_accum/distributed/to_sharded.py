"""Get the same update on several GPUs, or spread a model that is too large for one"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner
from fastcore.basics import noop, patch
from torch import nn

from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.distributed import whole_files
from fastai_accum.distributed.same_start import refuse_other_data
from fastai_accum.distributed.sharded_fit import refuse_old_torch
from fastai_accum.distributed.turns import host_group
from fastai_accum.model.blocks import blocks_of, called_modules
from fastai_accum.model.shards import state_for_optimizer
from fastai_accum.model.wrappers import find_wrapper, is_fully_sharded, refuse_unsupported, unsupported
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.devices import training_device
from fastai_accum.utils.fastai_private import is_dry_run, optimized
from fastai_accum.utils.replicas import Replicas


class ShareData(WindowCallback):
    "Has each process read its own share of the loaders, and `save`, `load` and `export` work on whole weights."

    order = -20  # ahead of all that look at the loader

    @WindowCallback.learn.setter  # type: ignore[attr-defined, untyped-decorator]
    def learn(self, learn: Learner) -> None:
        for name in ("save", "load", "export") if self.learn is not None else ():
            vars(self.learn).pop(name, None)
        WindowCallback.learn.fset(self, learn)  # type: ignore[attr-defined]
        if learn is not None and not is_dry_run(learn):
            vars(learn).update(
                save=partial(whole_files.save, learn),
                load=partial(whole_files.load, learn),
                export=partial(whole_files.export, learn, self),
            )

    def _share(self, dl: Any) -> Any:
        from fastai_accum.distributed.shares import share_of  # it imports accelerate, which takes a second

        return dl if is_dry_run(self.learn) else share_of(dl)

    def _setup(self, is_fit: bool) -> Setup:
        for dl in self.learn.dls.loaders[:2] * is_fit:
            self._share(dl)  # refuse early
        if is_fit and not is_dry_run(self.learn) and dist.get_world_size() > 1:
            refuse_other_data(self.learn, Replicas(host_group(dist.group.WORLD)))
        return Setup(contexts=() if is_dry_run(self.learn) else (self._sharing,))

    @contextmanager
    def _sharing(self, engine: Engine) -> Iterator[None]:
        dls = engine.learn.dls
        with swapped(dls, loaders=[self._share(dls.loaders[0]), *dls.loaders[1:]]):
            yield

    def before_validate(self) -> None:
        self.learn.dl = self._share(self.learn.dl)


def _join_processes(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)
    if not dist.is_initialized():
        backend = ",".join(f"{kind}:{dist.get_default_backend_for_device(kind)}" for kind in {"cpu", device.type})
        alone: Any = {} if "RANK" in os.environ else {"store": cast(Any, dist).HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(backend, **alone)


def _units(model: nn.Module, blocks: Any) -> list[nn.Module]:
    "Return the blocks to shard one by one. One that shares a weight with another place is sharded with the model."
    named = blocks_of(model) if isinstance(blocks, str) and blocks == "auto" else called_modules(model, blocks)

    def uses(module: nn.Module) -> Counter[Any]:
        return Counter(each for _, each in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    is_called = [each for each in named if each is not model and type(each).forward is not nn.Module.forward]
    return [each for each in is_called if all(everywhere[key] == count for key, count in uses(each).items())]


def _refuse_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet. Initialise the model before to_sharded.")
        if not parameter.ndim:
            raise ValueError(f"FSDP cannot shard {name}, which is a scalar. Give it the shape (1,).")
        if type(parameter) is not nn.Parameter:
            raise ValueError(f"FSDP cannot shard {name}, a {type(parameter).__name__}. Load the model unquantised.")


def _shard(learn: Learner, units: list[nn.Module], device: torch.device, offload: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    model, before = learn.model, list(learn.model.parameters())
    for tensor in [*before, *model.buffers()]:  # a new head has other random weights in each process
        dist.broadcast(first := tensor.detach().cpu().contiguous(), 0, host_group(dist.group.WORLD))
        tensor.detach().copy_(first)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy()
    for unit in [*units, model]:
        sharded_unit = fully_shard(unit, mesh=mesh, offload_policy=policy)
        # The first gather makes buffers that FSDP empties but keeps, and a budget's meter would count them as full.
        sharded_unit.unshard()
        sharded_unit.reshard()
    if learn.opt is not None:  # it keeps its groups, its settings and its state
        sharded, state = dict(zip(before, model.parameters(), strict=True)), learn.opt.state_dict()
        for group in learn.opt.param_lists:
            for index, parameter in enumerate(group):
                group[index] = sharded.get(parameter, parameter)
        learn.opt.load_state_dict(state_for_optimizer(optimized(learn.opt), state))
    for old, new in zip(before, model.parameters(), strict=True):
        new.grad = None if old.grad is None else torch.zeros_like(new)  # which fastai's step tells apart


@patch  # type: ignore[untyped-decorator]
def to_sharded(
    self: Learner,
    blocks: Any = "auto",  # The modules that are gathered one at a time, as modules, classes or names
    offload: bool = False,  # Keep the shards in host memory, and take the optimizer's step there
) -> Learner:
    "Shard the model over all the processes that run this script, and give each its share of the data."
    from torch.distributed.fsdp import FSDPModule  # it takes a second, which plain fits can save

    refuse_old_torch(FSDPModule)
    refuse_unsupported(self.model)
    if find_wrapper(self.model):
        raise unsupported("to_sharded on a DistributedDataParallel")
    device = training_device(self)
    if not is_fully_sharded(self.model):
        _refuse_parameters(self.model)
        units = _units(self.model, blocks)
        _join_processes(device)
        _shard(self, units, device, offload)
    elif offload or not (isinstance(blocks, str) and blocks == "auto"):
        raise ValueError("The model is sharded already, so blocks and offload can change nothing. Leave them out.")
    if device.type != "cpu" and all(hasattr(dl, "to") for dl in self.dls.loaders):  # torch's loaders have no device
        self.dls.to(device)
    if dist.get_rank():
        self.remove_cb(ProgressCallback).logger = noop
    return self if running(self, ShareData) else self.add_cb(ShareData())
