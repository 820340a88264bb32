"""Put together what a module returns for each piece of a batch"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fastai_accum.batch.axes import Axis, RaggedError
from fastai_accum.batch.rows import Batch
from fastai_accum.loss.terms import (
    Count,
    counts_of,
    declare,
    labelled,
    may_be_clamped,
    nonzero,
    terms_behind,
    total,
    weighed,
)
from fastai_accum.utils.attributes import is_opaque
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.nests import is_plain_list, map_leaves, tensors_in
from fastai_accum.utils.tolerances import agree, wide_dtype


class CannotSplit(ValueError):
    "A module must see the whole batch. The message says why."


class Weighted(NamedTuple):
    "A number that a module returns, such as its own loss, in a form that can be added over the pieces."

    total: Tensor
    counts: Tensor | None  # what each of its terms divides by; None for a plain sum

    def value(self, dtype: torch.dtype) -> Tensor:
        "Return the number itself, marked with what it has been divided by."
        count = None if self.counts is None else self.counts[0]
        return declare((self.total if count is None else self.total / nonzero(count)).to(dtype), count)


def numbers_in(output: Any) -> list[Weighted]:
    "Return the numbers that add up in an output that has been `prepared`."
    found: list[Any] = []
    map_leaves(found.append, output, is_leaf=lambda node: isinstance(node, Weighted) or is_plain_list(node))
    return [each for each in found if isinstance(each, Weighted)]


def are_proportional(counts: Sequence[Tensor | None]) -> bool:
    "Return whether one weight for each piece serves all the terms of a number."
    if counts[0] is None or len(counts[0]) == 1:
        return True
    stacked = torch.stack([cast(Tensor, each).to(counts[0].device) for each in counts])
    return agree(stacked * stacked.sum(0)[0], stacked[:, :1] * stacked.sum(0))


class Added(Axis):
    "The place of a number that adds up over the samples, as a model's own loss does."

    def __init__(self, reads_graph: bool, count_of: Callable[[Batch], Count | None] | None) -> None:
        super().__init__(None)
        self.dtype, self._reads_graph = torch.float32, reads_graph
        self.count_of = count_of  # from the inputs, for a number whose graph is missing or compiled

    def weighted(self, value: Tensor, piece: Batch) -> Weighted:
        self.dtype, counts = value.dtype, counts_of(value) if self._reads_graph else None
        if counts is None or len({each is None for each in counts}) > 1:
            if self.count_of is None:
                raise CannotSplit("it returns a number that may not add up over the samples")
            counts = [self.count_of(piece)]
        if counts[0] is None:
            return Weighted(value.to(wide_dtype(value)), None)
        own = torch.stack([_on_device(cast(Count, each), value) for each in counts])
        terms = terms_behind(value.grad_fn) if self._reads_graph and value.grad_fn else None
        if any(map(may_be_clamped, terms or ())) and not (self.count_of and self.count_of(piece) == 1):
            if value != 0:
                raise CannotSplit("its loss divides by a count that may have been raised from 0 to 1")
            own = own * (own != 1)
        # Any other scaling must be the same in every piece, which these entries show by staying in proportion.
        scaled = [own[:1] / _on_device(each, value) for term in terms or () for each in term.others]
        return Weighted(weighed(value, own[0]), torch.cat([own, *scaled]) if scaled else own)

    def join(self, first: Any, *others: Any) -> Any:
        totals, counts = zip(first, *others, strict=True)
        if not are_proportional(counts):
            raise RaggedError("Its loss has terms that divide by different counts.")
        return Weighted(total(totals), None if counts[0] is None else total(counts))


def _on_device(count: Count, like: Tensor) -> Tensor:
    "Return `count` on the device of `like`. A number is filled in, since sending it would make the host wait."
    if isinstance(count, Tensor) and count.device == like.device:
        return count.to(wide_dtype(like))
    return like.new_full((), float(count), dtype=wide_dtype(like))


def prepared(axes: Any, output: Any, piece: Batch) -> Any:
    "Return one piece's `output` in a form that `join` can put together."

    def prepare(axis: Axis, leaf: Any) -> Any:
        return axis.weighted(leaf, piece) if isinstance(axis, Added) else leaf

    return map_leaves(prepare, axes, output)


def finished(axes: Any, joined: Any) -> Any:
    "Return the output that the module would have given, from one that has been `prepared` and joined."
    return map_leaves(lambda axis, leaf: leaf.value(axis.dtype) if isinstance(axis, Added) else leaf, axes, joined)


def _is_close(first: Any, second: Any, allowed: float) -> bool:
    a, b = (
        tensors_in(map_leaves(lambda x: torch.as_tensor(x) if isinstance(x, np.ndarray) else x, each))
        for each in (first, second)
    )
    if [each.shape for each in a] != [each.shape for each in b]:
        return False
    pairs = ([each.cpu().double().nan_to_num(0, 0, 0) for each in pair] for pair in zip(a, b, strict=True))
    return all((x - y).norm() <= allowed * x.norm() for x, y in pairs)


def _axes_to_try(whole: Any, halves: Sequence[Any], samples: int) -> Iterator[Axis]:
    if isinstance(whole, list | tuple):
        yield Axis(0 if len(whole) == sum(map(len, halves)) else None)
        return
    shape = getattr(whole, "shape", ())
    for dim, length in enumerate(shape):
        # A dimension into which the samples have been flattened may begin with another one, such as time.
        each = length // samples * (length % samples == 0)
        yield from (Axis(dim, blocks, len(shape)) for blocks in range(1, max(1, each) + 1) if not each % blocks)
    yield Axis(None)


def axis_between(whole: Any, halves: Sequence[Any], samples: int, allowed: float) -> Axis | None:
    "Return the axis along which the outputs of the `halves` join to give that of the `whole`, or None if none does."
    if is_opaque(whole):
        return Axis(None)
    for axis in _axes_to_try(whole, halves, samples):
        with may_fail():
            if _is_close(whole, axis.join(*halves), allowed):
                return axis
    return None


_COUNTS: list[Callable[[Batch], Count | None]] = [
    lambda piece: labelled(piece.xb),
    lambda piece: labelled(piece.xb, shift=1),
    lambda piece: piece.samples,
    lambda piece: None,
]


def _add_up(counts: Sequence[Count | None], values: Sequence[Tensor]) -> bool:
    "Return whether the first count is the sum of the others, which one with a small number added to it is not."
    if counts[0] is None:
        return True
    # A count that has been clamped to 1 stands for none. That shows only where the whole has something to count.
    own = [
        0 if count == 1 and values[0] and not value else float(cast(Count, count))
        for count, value in zip(counts, values, strict=True)
    ]
    return agree(own[0], sum(own[1:]), values[0].dtype)


def added_between(
    values: Sequence[Tensor], counts: Sequence[Any], batches: Sequence[Batch], allowed: float
) -> Axis | None:
    "Return how the first of the `values` comes from the others, which are its halves'. `counts` are their graphs'."

    def fits(own: Sequence[Any]) -> bool:
        weights = [1 if own[0] is None else each / nonzero(sum(own[1:])) for each in own[1:]]
        return _is_close(values[0], total(list(map(weighed, values[1:], weights))), allowed)

    def explains(own: Sequence[Any]) -> bool:
        return (own[0] is None or 0 != own[0] == sum(own[1:])) and fits(own)

    has_graph, firsts = all(counts), [each and each[0] for each in counts]
    fitting = [count_of for count_of in _COUNTS if explains([count_of(each) for each in batches])]
    if has_graph and fits(firsts) and _add_up(firsts, values):
        same = [each for each in fitting if all(each(batches[0]) == own for own in counts[0])]
        return Added(True, next(iter(same), None))
    if all(_is_close(values[0], each, allowed) for each in values[1:]):
        return Axis(None)
    # If it divides by something that varies and has not been explained, another count can fit only by chance.
    if has_graph and len({each and float(each) for each in (*counts[0], *firsts)}) > 1:
        return None
    # Where several counts fit, these samples do not tell them apart. A graph that has not been made may yet.
    is_unread = all(each == [] for each in counts)
    return Added(is_unread, fitting[0]) if len(fitting) == 1 or (fitting and is_unread) else None
