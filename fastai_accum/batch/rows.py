"""A batch, and some of its samples"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.batch.axes import (
    Axis,
    Rows,
    Style,
    count_samples,
    first_unaligned,
    holds_samples,
    index_for,
    readings,
    sample_axes,
)
from fastai_accum.utils.attributes import Attributes
from fastai_accum.utils.nests import map_leaves, map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in

Spans: TypeAlias = tuple[tuple[int, int], ...]  # a start and a stop for each sequence


@dataclass(eq=False, slots=True)
class Batch:
    "A batch or a micro-batch, with all that it takes to run it."

    xb: tuple[Any, ...]
    yb: tuple[Any, ...]
    samples: int
    prepared: Attributes = field(default_factory=list)  # by callbacks, with a row for each sample: MixUp's `lam`
    style: Style = "rows"
    items_per_row: float = 1  # of the dataset, where a collator packs or stacks them
    known_axes: Any = None
    rows: Rows | None = None  # of the batch that it was taken from
    chunks: int = 1  # that its sequences were cut into, if it is one of them
    trimmed: tuple[Any, ...] | None = None  # what the model gets in the place of `xb`, without the padding
    padded: Callable[[Any], Any] = noop  # puts zeros into an output where padding was cut from the inputs

    @property
    def axes(self) -> Any:
        "A nest of `Axis` for the inputs, and one for the targets."
        self.known_axes = self.known_axes or sample_axes((self.xb, self.yb), self.samples, self.style)
        return self.known_axes

    @property
    def nbytes(self) -> int:
        return bytes_in(tensors_in((self.xb, self.yb)))

    @property
    def is_plain(self) -> bool:
        "Whether the batch is made of nothing but tensors with a row for each sample."
        rows: list[Any] = [part.shape[:1] if isinstance(part, Tensor) else None for part in (*self.xb, *self.yb)]
        return self.style != "time first" and rows.count((self.samples,)) == len(rows)

    @property
    def is_regular(self) -> bool:
        "Whether every part has a row for each sample, or is shared by all of them."
        return self.is_plain or (holds_samples(self.axes[0]) and not first_unaligned(self.axes))

    @property
    def data(self) -> tuple[Any, ...]:
        "The inputs, the targets, and the values that callbacks have prepared."
        return self.xb, self.yb, [values for _, values in self.prepared]

    def with_data(self, data: tuple[Any, ...], samples: int, **others: Any) -> "Batch":
        "Return a batch like this one, that holds other `data`."
        xb, yb, values = data
        prepared = [(owner, each) for (owner, _), each in zip(self.prepared, values, strict=True)]
        return Batch(xb, yb, samples, prepared, self.style, self.items_per_row, self.known_axes, **others)

    def take(self, rows: Rows) -> "Batch":
        "Return some of the samples. A slice gives views, and a list gives copies."
        samples = self.samples
        prepared = [map_tensors(lambda tensor: tensor[index_for(tensor, rows)], values) for _, values in self.prepared]
        if self.is_plain:  # far quicker
            xb, yb = [tuple([part[index_for(part, rows)] for part in parts]) for parts in (self.xb, self.yb)]
        else:
            xb, yb = map_leaves(lambda axis, leaf: axis.take(leaf, rows, samples), self.axes, (self.xb, self.yb))
        count = len(range(samples)[rows] if isinstance(rows, slice) else rows)
        return self.with_data((xb, yb, prepared), count, rows=rows)

    def inputs(self) -> "Batch":
        "Return the batch without its targets. If the inputs have other rows than those, their rows are the samples."
        if self.is_plain:
            return Batch(self.xb, (), self.samples)
        own = Batch(self.xb, (), self.samples, style=self.style, known_axes=(self.axes[0], ()))
        return own if own.is_regular else Batch(self.xb, (), count_samples(self.xb, (), self.samples))


Cut: TypeAlias = Callable[[Batch, int], list[Batch]]  # makes the micro-batches of a given size


def cut_rows(batch: Batch, size: int) -> list[Batch]:
    "Return the micro-batches of at most `size` samples that `batch` consists of, in their order."
    sizes = micro_batch_sizes(batch.samples, size, avoids_one=True)
    pieces = [batch.take(rows) for rows in slices(sizes)]
    if any(tensor.requires_grad for tensor in tensors_in(batch.xb)):
        # The backward pass of each slice would make a tensor of the whole batch's size. That of `split` makes one.
        def split(axis: Axis, leaf: Any, *own: Any) -> Iterator[Any]:
            return iter(torch.split(leaf, sizes) if isinstance(leaf, Tensor) and axis.dim == 0 else own)

        remaining = map_leaves(split, batch.axes[0], batch.xb, *(piece.xb for piece in pieces))
        for piece in pieces:
            piece.xb = map_leaves(next, remaining)
    return pieces


def micro_batch_sizes(samples: int, size: int, avoids_one: bool = False) -> list[int]:
    "Return the sizes of the micro-batches. Much code treats a single row otherwise, so the last two may share theirs."
    sizes = [min(size, samples - start) for start in range(0, samples, size)]
    return [*sizes[:-2], size - 1, 2] if avoids_one and size > 2 and sizes[1:] and sizes[-1] == 1 else sizes


def slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def loaded(batch: Sequence[Any], told: int | None = None) -> Batch:
    "A batch as a loader yields it, with the target last."
    xb, yb = tuple(batch[:-1]), tuple(batch[-1:])
    counted = readings(xb, yb, told)[0]
    return Batch(xb, yb, counted.samples, style=counted.style)


def with_a_row_each(attributes: Attributes, samples: int) -> Attributes:
    "Return the `attributes` in which every tensor has a row for each of the `samples`."

    def fits(value: Any) -> bool:
        tensors = tensors_in(value) if isinstance(value, Tensor | tuple | list | dict) else []
        return bool(tensors) and all(tensor.shape[:1] == (samples,) for tensor in tensors)

    found = [(owner, {name: value for name, value in values.items() if fits(value)}) for owner, values in attributes]
    return [(owner, values) for owner, values in found if values]


def join(parts: Sequence[Any], axes: Any) -> Any:
    "One nest with the samples of all `parts`. `axes` is a nest of `Axis`."
    return map_leaves(lambda axis, *leaves: axis.join(*leaves), axes, *parts)


def join_batches(batches: Sequence[Batch]) -> Batch:
    "Return one batch with the samples of all the `batches`, or raise `RaggedError`."
    first, samples = batches[0], sum(batch.samples for batch in batches)
    # In a small batch, an unaligned or a shared part may look like the samples' own by chance.
    odd = [batch for batch in batches if not batch.is_plain and first_unaligned(batch.axes)]
    axes = max(odd or batches, key=attrgetter("samples")).axes
    xb, yb = join([(batch.xb, batch.yb) for batch in batches], axes)
    prepared = join([batch.data[2] for batch in batches], map_leaves(lambda _: Axis(0), first.data[2]))
    joined = first.with_data((xb, yb, prepared), samples)
    joined.known_axes = axes
    return joined


def join_in_order(parts: Sequence[Any], batches: Sequence[Batch], axes: Any) -> Any:
    "Join what came of `batches`, which may have been sorted, in the order of the large batch."
    order = [row for batch in batches if isinstance(batch.rows, list) for row in batch.rows]
    unsort = sorted(range(len(order)), key=order.__getitem__)

    def in_order(axis: Axis, *leaves: Any) -> Any:
        joined = axis.join(*leaves)
        lengths = [leaf.shape[axis.dim or 0] if isinstance(leaf, Tensor) and leaf.ndim else 0 for leaf in leaves]
        is_even = len({length / batch.samples for length, batch in zip(lengths, batches, strict=False)}) == 1
        is_listed = isinstance(joined, list | tuple) and len(joined) == len(order)
        return axis.take(joined, unsort, len(order)) if order and (is_listed or (is_even and lengths[0])) else joined

    return map_leaves(in_order, axes, *parts)
