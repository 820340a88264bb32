"""Find the tensors and numbers that a callback or a loss holds, and put new values in their places"""

import datetime
import io
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor, nn

from fastai_accum.runs.generators import GENERATORS
from fastai_accum.runs.loader_pass import has_state
from fastai_accum.runs.values import NotStorable, encode, fingerprint
from fastai_accum.utils.attributes import own_attributes
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.nests import map_tensors, tensors_in, with_tensors
from fastai_accum.utils.torch_private import is_sharded, local_part, registries

Way: TypeAlias = tuple[str | int, ...]


class Place(NamedTuple):
    "A value that an object holds, directly or inside another."

    holder: Any
    value: Any
    kind: str | None  # None if the value can be stored
    stored: Any = None  # as a checkpoint holds it. Of a sharded tensor, that is this process's part

    def mark(self) -> int | str:
        "Return something small that changes when the value does."
        return self.kind or fingerprint(self.stored)


class _Entries(dict[Any, Any]):
    "The `state_dict` of `owner`, which takes it back whenever an entry is set."

    def __init__(self, owner: Any) -> None:
        super().__init__(owner.state_dict())
        self.owner = owner

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.owner.load_state_dict(dict(self))


ITERATOR = "an iterator"
_WEEK = 7 * 24 * 3600


def _is_passing(value: Any) -> bool:
    if isinstance(value, float):
        return abs(value - time.time()) < _WEEK
    if isinstance(value, Tensor):
        return (
            isinstance(value, Deferred) or (value.grad_fn is not None and value.ndim > 0) or nn.parameter.is_lazy(value)
        )
    return isinstance(value, datetime.date)


def kind_of(value: Any) -> str:
    "Return a name for a value that cannot be stored."
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return ITERATOR
    return str(value) if isinstance(value, Enum) else str(getattr(value, "__qualname__", type(value).__name__))


def members(value: Any) -> dict[Any, Any]:
    "Return what `value` holds, by name or by key. A key that is an object is replaced by its position."
    if isinstance(value, nn.Module):
        return {
            k: v for each in (own_attributes(value), *registries(value)) for k, v in each.items() if k != "_buffers"
        }
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, dict):
        return {key if isinstance(key, str | int) else at: each for at, (key, each) in enumerate(value.items())}
    return dict(enumerate(value)) if type(value) is L or isinstance(value, list | tuple | deque) else vars(value)


class _HoldsResource(Exception):
    "A helper object has more in it than state, such as a file or a connection."


_DEEPEST_HELPER, _MOST_CHECKED = 4, 1024


class Search:
    "Finds the places of objects. It goes into none of the `others`, and takes no tensor that shares their memory."

    def __init__(self, others: Iterable[Any]) -> None:
        self._seen = {id(each): each for each in others}
        self._memories = {_memory(each) for each in self._seen.values() if isinstance(each, Tensor)} - {None}

    def _stored(self, holder: Any, value: Any) -> Place | None:
        "Return the place of `value` if it can be stored as a whole."
        some = value[:: len(value) // _MOST_CHECKED + 1] if type(value) is list else value  # a history may be long
        tensors = tensors_in(some) if type(value) in _CONTAINERS or isinstance(value, Tensor | dict) else []
        if any(id(each) in self._seen or _memory(each) in self._memories or _is_passing(each) for each in tensors):
            return None
        with suppress(NotStorable):
            return Place(holder, value, None, map_tensors(local_part, encode(value)))
        return None

    def places(self, holder: Any, held: dict[Any, Any], is_deep: bool, helpers: int = 0) -> dict[Way, Place]:
        "Return the places of what `holder` has `held`. Unless `is_deep`, those are just the values that can be stored."
        found: dict[Way, Place] = {}
        for key, value in list(held.items()):
            if _is_passing(value):
                continue
            if place := self._stored(holder, value):
                found[key,] = place
            elif is_deep:
                found[key,] = Place(holder, value, kind_of(value))
                found |= {(key, *way): place for way, place in self._inside(value, helpers).items()}
        return found

    def _inside(self, value: Any, helpers: int) -> dict[Way, Place]:
        if id(value) in self._seen or isinstance(value, (type, ModuleType, Tensor, Enum, *GENERATORS)):
            return {}
        self._seen[id(value)] = value
        if isinstance(value, nn.Module | partial | MethodType | dict | list | tuple | deque) or type(value) is L:
            return self.places(value, members(value), True, helpers)
        if has_state(value):
            with suppress(AttributeError):  # its state may begin with the fit
                return self.places(entries := _Entries(value), entries, False)
        if hasattr(value, "__dict__") and helpers < _DEEPEST_HELPER:
            with suppress(*[_HoldsResource] * (not helpers)):
                return self.places(value, members(value), True, helpers + 1)
        if helpers and not callable(value):
            raise _HoldsResource
        return {}


_CONTAINERS = (list, tuple, deque, L)


def _memory(tensor: Tensor) -> torch.UntypedStorage | None:
    is_dense = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return local_part(tensor).untyped_storage() if is_dense else None


class Origin:
    "The objects that a place held when the fit began. Tensors are not kept alive."

    def __init__(self, value: Any) -> None:
        self._container = value if isinstance(value, list | dict | set | deque | np.ndarray) else None
        self._tensors = list(map(weakref.ref, tensors_in(value)))

    def shared_with(self, value: Any) -> tuple[bool, bool]:
        "Return whether `value` is still the same container, and whether it still has the same tensors."
        tensors = tensors_in(value) if self._tensors else []
        are_same = len(tensors) == len(self._tensors) and all(
            a is b() for a, b in zip(tensors, self._tensors, strict=True)
        )
        return value is self._container is not None, are_same and bool(tensors)


def _refilled(old: Any, new: Any, same_container: bool, same_tensors: bool) -> Any:
    olds = tensors_in(old)
    news = tensors_in(new) if olds else []
    must_stay = any(isinstance(each, nn.Parameter) or is_sharded(each) for each in olds)
    if (
        olds
        and (same_tensors or must_stay)
        and [local_part(each).shape for each in olds] == [each.shape for each in news]
    ):
        for own, value in zip(olds, news, strict=True):
            local_part(own).data.copy_(value)
        new = with_tensors(new, olds)
    elif must_stay:
        raise LookupError("its shape has changed")
    if same_container and isinstance(old, np.ndarray) and old.shape == np.shape(new):
        old[...] = new
    elif same_container and isinstance(old, list | dict | set | deque) and isinstance(new, list | dict | set | deque):
        old.clear()
        (old.update if isinstance(old, dict | set) else old.extend)(new)
    else:
        return new
    return old


def put(holder: Any, key: str | int, value: Any, shared: tuple[bool, bool]) -> None:
    "Give `holder` this `value` under `key`, or raise `LookupError` if it has no such place."
    is_container = isinstance(holder, dict | list | tuple | deque) or type(holder) is L
    if not (is_container or hasattr(holder, "__dict__")) or isinstance(holder, Tensor):
        raise LookupError("there is nothing to hold it")
    held = members(holder)
    if key not in held and is_container and not (isinstance(holder, dict) and isinstance(key, str)):
        raise LookupError("its container is shorter")
    value = _refilled(held.get(key), value, *shared)
    if value is held.get(key) and key in held and not isinstance(holder, _Entries):
        return
    if isinstance(holder, dict):
        holder[key if key in holder or key not in held else list(holder)[int(key)]] = value
    elif isinstance(holder, tuple | partial | MethodType):
        raise LookupError("its container cannot be changed")
    elif is_container:
        holder[key] = value
    elif isinstance(holder, nn.Module) and key not in vars(holder):
        setattr(holder, str(key), value)
    else:
        vars(holder)[key] = value  # not `setattr`: a callback's warns of names that the learner has too
