"""Turn state into what `torch.load(weights_only=True)` accepts, and tell whether it has changed"""

import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor

from fastai_accum.utils.nests import leaves_in
from fastai_accum.utils.torch_private import is_sharded

KIND = "__kind__"
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_COLLECTIONS: dict[str, Any] = {"L": L, "set": set}
_DEFAULTS: dict[str, Any] = {each.__name__: each for each in (int, float, list, set, dict)}  # of a `defaultdict`


class NotStorable(TypeError):
    "Its argument is the name of the type."


def _as_column(values: list[Any]) -> dict[str, Any] | None:
    "A history has a number for each update, and one tensor is far smaller and quicker than thousands."
    if len(values) < 8 or len(set(map(type, values))) > 1:
        return None
    if isinstance(values[0], float | np.floating):
        return {KIND: "floats" if type(values[0]) is float else "column", "value": encode(np.array(values))}
    if isinstance(values[0], Tensor) and not any(each.ndim for each in values):
        return {KIND: "column", "value": encode(torch.stack(values))}
    return None


def encode(value: Any) -> Any:
    "Its tensors are not copied, so write the result before they change."
    if type(value) in _PLAIN:
        return value
    if is_sharded(value):
        return value.detach()
    if isinstance(value, Tensor):
        tensor = value.detach().as_subclass(Tensor)
        if tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensor = tensor.clone()  # or all that it is a view of would be written
        return tensor if tensor.device.type == "cpu" else {KIND: "on device", "value": tensor}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {KIND: "numpy", "value": encode(value.tobytes()), "dtype": value.dtype.str, "shape": shape}
    if isinstance(value, bytes):
        return {KIND: "bytes", "value": torch.tensor(np.frombuffer(value, np.uint8))}
    if isinstance(value, Mapping):
        if odd := [key for key in value if type(key) not in (*_PLAIN, tuple)]:
            raise NotStorable(type(odd[0]).__name__)
        items = {key: encode(item) for key, item in value.items()}
        if isinstance(value, defaultdict) and value.default_factory in _DEFAULTS.values():
            return {KIND: "defaultdict", "value": items, "default": getattr(value.default_factory, "__name__", "")}
        return {KIND: "Counter", "value": items} if type(value) is Counter else items
    if isinstance(value, PurePath):
        return {KIND: "path", "value": str(value)}
    if type(value) is list:
        return _as_column(value) or list(map(encode, value))
    if type(value) is tuple:
        return tuple(map(encode, value))
    if type(value) is deque:
        return {KIND: "deque", "value": encode(list(value)), "maxlen": value.maxlen}
    if type(value) in _COLLECTIONS.values():
        return {KIND: type(value).__name__, "value": encode(list(value))}
    raise NotStorable(type(value).__name__)


def decode(value: Any, device: torch.device) -> Any:
    "Tensors that were on an accelerator go to `device`."
    if type(value) in (list, tuple):
        return type(value)(decode(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    if KIND not in value:
        return {key: decode(item, device) for key, item in value.items()}
    inner = decode(value["value"], device)
    match value[KIND]:
        case "on device":
            return inner.to(device)
        case "numpy":
            array = np.frombuffer(inner, value["dtype"]).copy()
            return array[0] if value["shape"] is None else array.reshape(value["shape"])
        case "bytes":
            return inner.numpy().tobytes()
        case "floats":
            return inner.tolist()
        case "column":
            return list(inner)
        case "deque":
            return deque(inner, value["maxlen"])
        case "defaultdict":
            return defaultdict(_DEFAULTS[value["default"]], inner)
        case "Counter":
            return Counter(inner)
        case "path":
            return Path(inner)
    return _COLLECTIONS[value[KIND]](inner)


def fingerprint(nest: Any) -> int:
    "Of the tensors, arrays, numbers and text in `nest`."
    checksum = 0
    for each in leaves_in(nest):
        leaf = each.detach().full_tensor() if is_sharded(each) else each  # the same on any number of processes
        data: Any = repr(leaf).encode() if isinstance(leaf, int | float | str | list | tuple) else b""
        if hasattr(type(leaf), "__tensor_flatten__"):  # a quantised tensor is made of others
            data = b"%d" % fingerprint([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            flat = leaf.detach().as_subclass(Tensor).to_dense().cpu().flatten()
            data = flat.as_strided((1,), (1,)) if flat.numel() == 1 else flat.contiguous()
            data = data.view(torch.uint8).numpy() if flat.numel() else b""
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = leaf.tobytes()
        checksum = zlib.crc32(data, checksum)
    return checksum
