"""Tensors inside tuples, lists, mappings and dataclasses"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from functools import lru_cache
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor


def _kind_of(cls: type) -> Any:
    "`Mapping`, `tuple` for any sequence, `dataclass`, or None for a leaf. Asking an abstract class is slow."
    if issubclass(cls, Mapping | tuple | MutableSequence):
        return Mapping if issubclass(cls, Mapping) else tuple
    return dataclasses.dataclass if dataclasses.is_dataclass(cls) and not issubclass(cls, Tensor) else None


_kind: Callable[[Any], Any] = lru_cache(maxsize=1024)(_kind_of)


def _fields(record: Any) -> dict[str, Any]:
    return getattr(record, "__dict__", None) or {
        each.name: getattr(record, each.name) for each in dataclasses.fields(record)
    }


def is_plain_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and bool(node) and all(map(isinstance, node, repeat(str | int | float)))


def map_leaves(
    function: Callable[..., Any], batch: Any, *others: Any, is_leaf: Callable[[Any], bool] = is_plain_list
) -> Any:
    "Apply `function` to the matching leaves of the batches, keeping the first one's container types."
    # torch's pytree takes a class that was not registered with it, such as `BatchEncoding` or `L`, for a leaf.
    if (kind := _kind(type(batch))) is None or is_leaf(batch):
        return function(batch, *others)
    if others and kind is not dataclasses.dataclass and not set(map(len, others)) <= {len(batch)}:
        return function(batch, *others)  # such as a list with an item for each sample
    if kind is Mapping:
        mapping: Any = batch.copy() if type(batch) is dict else copy.copy(batch)
        for key, value in batch.items():
            mapping[key] = map_leaves(function, value, *map(itemgetter(key), others), is_leaf=is_leaf)
        return mapping
    if kind is tuple:
        items = [map_leaves(function, *group, is_leaf=is_leaf) for group in zip(batch, *others, strict=True)]
        container: Any = type(batch)
        return container(*items) if hasattr(batch, "_fields") else container(items)
    record = copy.copy(batch)
    for name, value in map_leaves(function, _fields(batch), *map(_fields, others), is_leaf=is_leaf).items():
        object.__setattr__(record, name, value)
    return record


def leaves_in(batch: Any) -> list[Any]:
    if (kind := _kind(type(batch))) is None or (kind is tuple and is_plain_list(batch)):
        return [batch]
    items = batch if kind is tuple else (batch if kind is Mapping else _fields(batch)).values()
    return list(chain.from_iterable(map(leaves_in, items)))


def leaves_beside(structure: Any, batch: Any) -> list[Any]:
    "What `batch` has in the places of the leaves of `structure`."
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), structure, batch)
    return found


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    "Apply `function` to every tensor in `batch`."
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def tensors_in(batch: Any) -> list[Tensor]:
    "Every tensor in `batch`, in the order of `map_tensors`."
    if isinstance(batch, Tensor):
        return [batch]
    if (kind := _kind(type(batch))) is None:
        return []
    items = batch if kind is tuple else (batch if kind is Mapping else _fields(batch)).values()
    return list(chain.from_iterable(map(tensors_in, items)))


def with_tensors(batch: Any, tensors: Iterable[Any]) -> Any:
    "`batch` with these in the places of its tensors."
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def operands(values: Iterable[Any]) -> list[Tensor]:
    "Return the dense tensors among an operation's arguments or results."
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, Tensor) and each.layout == torch.strided]


def is_dense(tensor: Tensor) -> bool:
    "Return False for a sparse or nested tensor, and for an expanded one that stands for far more than it holds."
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.nbytes <= max(2**28, tensor.untyped_storage().nbytes())
