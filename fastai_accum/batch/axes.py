"""Where the samples lie in each part of a batch"""

from collections.abc import Mapping, MutableSequence, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from fastai_accum.utils.attributes import is_opaque
from fastai_accum.utils.nests import is_plain_list, leaves_in, map_leaves, tensors_in
from fastai_accum.utils.tolerances import agree

Rows: TypeAlias = slice | list[int]


class SentRows(list[int]):
    "Rows that are on a device too, as `sent`. One upload then serves all the micro-batches and all their tensors."

    def __init__(self, rows: list[int], sent: Tensor) -> None:
        super().__init__(rows)
        self.sent = sent


def index_for(tensor: Tensor, rows: Rows) -> Any:
    return rows.sent if isinstance(rows, SentRows) and rows.sent.device == tensor.device else rows


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor | np.ndarray):
        return first is second or agree(torch.as_tensor(first), torch.as_tensor(second))
    return first is second or (not is_opaque(first) and bool(first == second))


class Axis:
    "Samples lie along `dim`, which is None if they all share the leaf. Flattening may have put `blocks` before them."

    def __init__(self, dim: int | None, blocks: int = 1, ndim: int = 0) -> None:
        self.dim, self.blocks, self._ndim = dim, blocks, ndim

    def _unsqueezed(self, leaf: Any) -> Any:
        "Put back the dimension of a single sample, which a model that ends in `squeeze()` drops."
        return leaf.unsqueeze(self.dim or 0) if isinstance(leaf, Tensor) and leaf.ndim < self._ndim else leaf

    def take(self, leaf: Any, rows: Rows, samples: int) -> Any:
        "The part of `leaf` that belongs to `rows`, of all its `samples`. A slice gives a view."
        if self.dim is None:
            return leaf
        if isinstance(rows, slice):
            return leaf[(slice(None),) * self.dim + (rows,)] if self.dim else leaf[rows]
        if not isinstance(leaf, Tensor):
            return leaf[rows] if isinstance(leaf, np.ndarray) else type(leaf)([leaf[row] for row in rows])
        by_sample = self._unsqueezed(leaf).unflatten(self.dim, (self.blocks, samples, -1))
        index = torch.as_tensor(index_for(leaf, rows), device=leaf.device)
        return by_sample.index_select(self.dim + 1, index).flatten(self.dim, self.dim + 2)

    def join(self, first: Any, *others: Any) -> Any:
        "Return the leaf that has the samples of all these, or raise `RaggedError`."
        if self.dim is None and not all(_is_same(first, other) for other in others):
            raise RaggedError("A value that all the samples share differs from one part of the batch to another.")
        if self.dim is None:
            return first
        if isinstance(first, tuple | MutableSequence):
            return cast(Any, type(first))([item for part in (first, *others) for item in part])
        parts = list(map(self._unsqueezed, (first, *others)))
        if len({(*part.shape[: self.dim], *part.shape[self.dim + 1 :]) for part in parts}) > 1:
            raise RaggedError(f"Tensors of shapes {[tuple(part.shape) for part in parts[:4]]} cannot be joined.")
        if not others:
            return first
        if isinstance(first, np.ndarray):
            return np.concatenate(parts, self.dim)
        if self.blocks == 1:
            return torch.cat(parts, self.dim)
        parts = [part.unflatten(self.dim, (self.blocks, -1)) for part in parts]
        return torch.cat(parts, self.dim + 1).flatten(self.dim, self.dim + 1)


class RaggedError(ValueError):
    "Batches differ in more than their first dimension."


class Unaligned(Axis):
    "The axis of a part that has no row for each sample. It is never cut, and is joined only for checks."

    def __init__(self, leaf: Any) -> None:
        super().__init__(0)
        self.found = f"a list of {len(leaf)}" if is_plain_list(leaf) else f"a tensor of shape {tuple(leaf.shape)}"

    def take(self, leaf: Any, rows: Rows, samples: int) -> Any:
        return leaf


def first_unaligned(axes: Any) -> str | None:
    return next((axis.found for axis in leaves_in(axes) if isinstance(axis, Unaligned)), None)


def holds_samples(axes: Any) -> bool:
    return any(axis.dim is not None and not isinstance(axis, Unaligned) for axis in leaves_in(axes))


def has_rows(leaf: Any) -> bool:
    return leaf.ndim > 0 if isinstance(leaf, Tensor | np.ndarray) else is_plain_list(leaf)


def _is_list_of(samples: int, node: Any) -> bool:
    return isinstance(node, tuple | MutableSequence) and not hasattr(node, "_fields") and len(node) == samples


def is_list_of_records(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and all(isinstance(item, Mapping) for item in node)


def _is_listed(samples: int, node: Any) -> bool:
    if not _is_list_of(samples, node):
        return False
    lengths = {len(leaf) for leaf in leaves_in(list(node)) if has_rows(leaf)}
    return is_plain_list(node) or is_list_of_records(node) or samples not in lengths or not lengths <= {samples, 1}


Style: TypeAlias = Literal["rows", "lists", "time first"]


def _lists_in(batch: Sequence[Sequence[Any]], samples: int) -> list[Any]:
    "Return the lists in `batch` that have an item for each sample, and hold more than plain values."
    found: list[Any] = []
    for part in chain(*batch):
        map_leaves(found.append, part, is_leaf=lambda node: is_plain_list(node) or _is_list_of(samples, node))
    return [leaf for leaf in found if _is_list_of(samples, leaf) and not is_plain_list(leaf)]


def sample_axes(batch: Sequence[Sequence[Any]], samples: int, style: Style = "rows") -> tuple[Any, ...]:
    "A nest of `Axis` for the inputs and one for the targets."
    has_lists = style == "lists" or any(_is_listed(samples, each) for each in _lists_in(batch, samples))

    def is_leaf(node: Any) -> bool:
        return is_plain_list(node) or (has_lists and _is_list_of(samples, node))

    def axis(leaf: Any) -> Axis:
        if _is_list_of(samples, leaf):
            return Axis(0)
        if not has_rows(leaf):
            return Axis(None)
        if style == "time first" and getattr(leaf, "shape", ())[1:2] == (samples,):
            return Axis(1)
        return Axis(0) if len(leaf) == samples else Axis(None) if len(leaf) == 1 else Unaligned(leaf)

    return tuple(tuple(map_leaves(axis, part, is_leaf=is_leaf) for part in parts) for parts in batch)


class Counted(NamedTuple):
    "One way to read a batch."

    samples: int
    style: Style = "rows"
    is_regular: bool = True  # whether every part is either the samples' own or shared


def readings(xb: Sequence[Any], yb: Sequence[Any], told: int | None = None) -> list[Counted]:
    "The ways to read a batch of which the loader has `told` the size, the likeliest first."
    shapes = [part.shape if isinstance(part, Tensor) else torch.Size() for part in (*xb, *yb)]
    if shapes and all(shapes) and len({shape[0] for shape in shapes}) == 1 and shapes[0][1:2] != (told,):
        return [Counted(shapes[0][0])]  # far quicker
    first, by_rows = next(iter(tensors_in(xb)), None), _by_rows(xb, yb, told)
    if lists := _lists_in((xb, yb), by_rows.samples):
        is_clear = any(_is_listed(by_rows.samples, each) for each in lists)
        return [*[by_rows] * (not is_clear), by_rows._replace(style="lists")]
    if not told or first is None or first.shape[1:2] != (told,) or len(first) == 1:
        return [by_rows]
    if first_unaligned(sample_axes((xb, yb), told, "time first")):
        return [by_rows]
    by_time = Counted(told, "time first")
    if len(first) == told:
        return [by_rows, by_time]
    return [by_time, *[by_rows] * (by_rows.is_regular or len(first) % told == 0)]


def _by_rows(xb: Sequence[Any], yb: Sequence[Any], told: int | None) -> Counted:
    parts = (*yb, *xb)  # like fastai, this asks the targets first
    if len(lengths := {part.shape[:1] if isinstance(part, Tensor) else () for part in parts}) == 1 and all(lengths):
        return Counted(len(parts[0]))
    lists = [part for each in parts for part in (each.values() if isinstance(each, Mapping) else [each])]
    sizes = [
        *[told or 0] * bool(told),
        *(len(part) for part in lists if is_list_of_records(part)),
        *(len(leaf) for leaf in leaves_in(parts) if has_rows(leaf)),
        *(len(part) for part in lists if isinstance(part, list | tuple) and part),
    ]
    if not sizes:
        raise ValueError(
            "The batch has no tensor with a batch dimension, so its samples cannot be counted. Have the loader stack "
            "the samples along dimension 0, as torch.stack(samples) does."
        )
    is_single = told == 1 and any(has_rows(leaf) and len(leaf) == 1 for leaf in leaves_in((tensors_in(xb)[:1], yb)))
    for size in [1] if is_single else dict.fromkeys(sizes):
        if holds_samples(axes := sample_axes((xb, yb), size)) and not first_unaligned(axes):
            return Counted(size)
    return Counted(told or next((size for size in sizes if size > 1), 1), is_regular=False)


def count_samples(xb: Sequence[Any], yb: Sequence[Any], told: int | None = None) -> int:
    return _by_rows(xb, yb, told).samples


def axes_by_size(parts: Sequence[Any], sizes: Sequence[int], first_dim: int = 0) -> Any:
    "For each leaf, the first dimension from `first_dim` on in which the `parts` have these `sizes`, or else 0."

    def axis(*leaves: Any) -> Axis:
        if not has_rows(leaves[0]) and not isinstance(leaves[0], list | tuple):
            return Axis(None)
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        dims = range(first_dim, min(map(len, shapes)))
        found = (dim for dim in dims if [shape[dim] for shape in shapes] == list(sizes))
        return Axis(next(found, 0), ndim=len(shapes[0]))

    return map_leaves(axis, *parts)
