"""What the rest of the library may ask of a tensor that is computed only where needed"""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastai_accum.utils.sizes import bytes_in


class Deferred(Tensor):
    "Has a shape and a place in the graph, but no memory until something reads it."

    def glimpse(self) -> Tensor:
        "A few of its values for each row."
        raise NotImplementedError

    def computed(self) -> Tensor:
        "All its values, without a graph. That does not count as a read."
        raise NotImplementedError

    @staticmethod
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        "One of torch's functions on such tensors, where torch's own handing over is switched off."
        raise NotImplementedError

    def bytes_kept(self, keeps_unread: bool) -> dict[Any, int]:
        "What keeping it over an optimizer's step takes, by what it shares that with."
        raise NotImplementedError


def glimpse(tensor: Tensor) -> Tensor:
    return tensor.glimpse() if isinstance(tensor, Deferred) else tensor


def bytes_kept(tensors: Sequence[Tensor], keeps_unread: bool = True) -> int:
    "What keeping them over an optimizer's step takes."
    deferred = ChainMap(*(each.bytes_kept(keeps_unread) for each in tensors if isinstance(each, Deferred)))
    return bytes_in(each for each in tensors if not isinstance(each, Deferred)) + sum(deferred.values())


def own_copy(tensor: Tensor) -> Tensor:
    "Return a copy without a graph. A forward pass may write into the same memory next time, as CUDA graphs do."
    is_plain = not isinstance(tensor, Deferred) and (tensor.layout != torch.strided or 0 not in tensor.stride())
    return tensor.detach().clone() if is_plain else tensor.detach()


def computed(tensor: Tensor) -> Tensor:
    "Return the values of `tensor` without a graph, computing them if it is deferred."
    return tensor.computed() if isinstance(tensor, Deferred) else tensor.detach()
