"""Read a budget, show a size, and add up tensors"""

import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

import torch
from fastai.torch_core import default_device
from torch import Tensor

from fastai_accum.utils.devices import total_memory
from fastai_accum.utils.torch_private import local_part

_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in [("b", 1000), ("ib", 1024)]
}


def read_bytes(memory: Any, device: torch.device | None = None) -> int:
    'From a number, or text such as "2GB" (powers of 1000), "1.5 GiB" (of 1024) or "50%" (of the device\'s memory).'
    size = memory
    if isinstance(memory, str) and (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]*|%)\s*", memory.lower())):
        is_share = match[2] == "%" and float(match[1]) <= 100
        unit = total_memory(device or default_device()) / 100 if is_share else _UNITS.get(match[2] or "b", math.nan)
        size = float(match[1]) * unit
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1 <= float(size) < math.inf:
        raise ValueError(f'memory={memory!r} cannot be read as a budget. Give bytes, or text such as "2GB" or "50%".')
    return int(float(size))


_DECIMALS = {"GB": 2, "MB": 1, "kB": 1, "B": 0}


def show_bytes(size: float) -> str:
    unit = next((unit for unit in _DECIMALS if abs(size) >= _UNITS[unit.lower()]), "B")
    return f"{size / _UNITS[unit.lower()]:.{_DECIMALS[unit]}f} {unit}"


def show_need(size: float) -> str:
    "Return `size` as text that is rounded up, so that it can be given back as a budget."
    if size == math.inf:
        return "more than the device has free"
    unit = show_bytes(size).split()[1]
    step = _UNITS[unit.lower()] // 10 ** _DECIMALS[unit]
    return show_bytes(math.ceil(size / step) * step)


def bytes_in(tensors: Iterable[Tensor | None], device: torch.device | None = None) -> int:
    "The size of the distinct `tensors`, or of those on `device`."
    distinct = {tensor for tensor in tensors if tensor is not None and device in (None, tensor.device)}
    return sum((tensor._values() if tensor.is_sparse else local_part(tensor)).nbytes for tensor in distinct)
