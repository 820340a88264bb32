"""A device's memory and its autocast"""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch
from fastai.learner import Learner
from fastai.torch_core import default_device, num_distrib
from torch import nn

from fastai_accum.utils.fastai_private import distributed_trainer
from fastai_accum.utils.torch_private import is_sharded


def device_of(model: nn.Module) -> torch.device:
    first: Any = next(chain(model.parameters(), model.buffers()), None)
    if is_sharded(first) and first.device.type != first.device_mesh.device_type:  # it is offloaded
        return torch.device(first.device_mesh.device_type, torch.accelerator.current_device_index())
    return torch.device("cpu") if first is None else first.device


def training_device(learn: Learner) -> torch.device:
    "Return the device on which a fit of `learn` would run in this process."
    if trainer := distributed_trainer(learn):
        return torch.device(trainer.accelerator.device)
    if any(map(is_sharded, learn.model.parameters())):
        return device_of(learn.model)
    chosen = getattr(learn.dls, "device", default_device())
    device = device_of(learn.model) if chosen is None else torch.device(chosen)
    if device.type != "cpu" and not device.index and num_distrib() > 1:
        rank = int(os.environ.get("LOCAL_RANK", 0))
        return torch.device(device.type, rank % max(1, torch.get_device_module(device).device_count()))
    return device


def accelerator() -> torch.device | None:
    "The kind of accelerator, once it is in use. Asking an idle one for anything would wake it."
    if not torch.accelerator.is_available():
        return None
    found = torch.accelerator.current_accelerator()
    backend = torch.get_device_module(found)
    return found if getattr(backend, "is_initialized", backend.is_available)() else None


CGROUP = Path("/sys/fs/cgroup")


def _container_room() -> tuple[float, float]:
    "Return the limit of a Linux container, and what is left of it. Files that it only caches can be dropped."
    with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        limit, used, details = ((CGROUP / f"memory.{name}").read_text() for name in ("max", "current", "stat"))
        cached = dict(map(str.split, details.splitlines())).get("inactive_file", 0)
        return int(limit), int(limit) - int(used) + int(cached)
    return math.inf, math.inf


def host_memory() -> float:
    "Return the bytes of memory that the machine has, or its container."
    return float(min(psutil.virtual_memory().total, _container_room()[0]))


def total_memory(device: torch.device) -> float:
    "The bytes of memory that `device` has."
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        return float(backend.mem_get_info(device)[1])
    return float(getattr(backend, "recommended_max_memory", host_memory)())


def free_memory(device: torch.device) -> float:
    "The bytes that new tensors on `device` could still take."
    backend, on_host = (
        torch.get_device_module(device),
        float(min(psutil.virtual_memory().available, _container_room()[1])),
    )
    if hasattr(backend, "mem_get_info"):
        return float(
            backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
        )
    if hasattr(backend, "recommended_max_memory"):  # it shares the host's, and would hand out more than there is
        most = min(backend.recommended_max_memory(), on_host + backend.driver_allocated_memory())
        return float(most - backend.current_allocated_memory())
    return on_host


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    "The dtype that autocast is casting to on `device`, or None if it is off."
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def active_autocasts() -> dict[str, torch.dtype | None]:
    "Return the dtype that autocast casts to on the CPU and on the accelerator, since code may use either."
    return {each.type: autocast_dtype(each) for each in (torch.device("cpu"), accelerator()) if each is not None}


def resume_autocast(device: torch.device, dtype: torch.dtype | None) -> None:
    "Enter autocast again if a callback has left it. The same callback will leave it again."
    if dtype is not None and autocast_dtype(device) is None:
        torch.autocast(device.type, dtype).__enter__()


def leave_autocast(device: torch.device) -> None:
    "Leave an autocast that a callback entered and, because the batch was cut short, never left."
    if autocast_dtype(device) is not None:
        torch.set_autocast_enabled(device.type, False)
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()


@contextmanager
def autocasts(dtypes: dict[str, torch.dtype | None]) -> Iterator[None]:
    "Set autocast for the block as `active_autocasts` has described it."
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            if dtype is not None or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield
