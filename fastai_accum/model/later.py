"""Stand-ins for outputs that have not been kept, which get their values only if someone reads them"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import count
from typing import Any, cast

import torch
from torch import Tensor

from fastai_accum.utils.attributes import is_opaque
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.nests import leaves_in, map_leaves
from fastai_accum.utils.torch_private import DisableTorchFunctionSubclass, make_wrapper, tree_map_only

_ASKING = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_nested")}
_ASKING |= {getattr(Tensor, name).__get__ for name in ("requires_grad", "is_meta", "is_cpu", "is_cuda", "nbytes")}
_ASKING |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point}


class Later(Deferred):
    "A tensor with the shape of `like`, whose values and graph come from `compute` when they are first needed."

    compute: Callable[[], Tensor]

    def __new__(cls, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> "Later":
        self: Any = cast(Any, make_wrapper)(cls, like.shape, dtype=like.dtype, device=device)
        self.compute = cache(compute)
        return cast(Later, self)

    def __init__(self, *_: Any) -> None:
        pass

    def bytes_kept(self, keeps_unread: bool) -> dict[Any, int]:
        return {}

    def as_subclass(self, cls: Any) -> Any:
        return self.compute().as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ASKING:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func in (Tensor.float, Tensor.detach):  # fastai does these to every prediction, and reads none
            like = func(torch.empty(args[0].shape, dtype=args[0].dtype, device="meta"))
            return Later(like, args[0].device, lambda: func(args[0].compute()))
        args, kwargs = tree_map_only(Later, lambda each: each.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Later, lambda each: each.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)


class LaterObject:
    "The same for an object that each piece has made anew, such as a cache of keys and values."

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = cache(compute)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._compute(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def without_values(output: Any, is_dropped: Iterable[bool]) -> Any:
    "Return a piece's `output` with only the shapes of the leaves that are to be dropped, and without any object."
    remaining = iter(is_dropped)

    def shrunk(leaf: Any) -> Any:
        if next(remaining, False) and isinstance(leaf, Tensor):
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        return Ellipsis if is_opaque(leaf) else leaf

    return map_leaves(shrunk, output)


def with_stand_ins(output: Any, device: torch.device, compute: Callable[[], Any]) -> Any:
    "Return the joined `output` with a stand-in for all that has been dropped. `compute` gives the real one."
    places, whole = count(), cache(lambda: leaves_in(compute()))

    def filled(leaf: Any) -> Any:
        own = partial(lambda place: whole()[place], next(places))
        if leaf is Ellipsis:
            return LaterObject(own)
        return Later(leaf, device, own) if isinstance(leaf, Tensor) and leaf.is_meta else leaf

    return map_leaves(filled, output)
