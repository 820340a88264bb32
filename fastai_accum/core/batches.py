"""Read the learner's batch, cut it as the user asks, and show callbacks a part of it"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Any

from fastai.learner import Learner

from fastai_accum.batch.axes import Axis, RaggedError, axes_by_size, readings
from fastai_accum.batch.rows import Batch, join_in_order, micro_batch_sizes, slices
from fastai_accum.core.setup import Split
from fastai_accum.utils.attributes import set_attributes
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.messages import plural
from fastai_accum.utils.nests import map_leaves, map_tensors, tensors_in

OF_THE_BATCH = ("xb", "yb", "pred", "loss", "loss_grad")


def batch_of(xb: tuple[Any, ...], yb: tuple[Any, ...], told: int | None, is_apart: Callable[[Batch], bool]) -> Batch:
    "Return a loader's batch of `told` samples. Where it can be read in two ways, the model's test `is_apart` decides."
    # Other numbers of rows come from a collator that packs, stacks or drops samples.
    batches = [
        Batch(
            xb,
            yb,
            samples,
            style=style,
            items_per_row=told / samples if told and (samples == 1 or samples > told) else 1,
        )
        for samples, style, _ in readings(xb, yb, told)
    ]
    return next(filter(is_apart, batches), batches[0]) if batches[1:] else batches[0]


def show(learn: Learner, batch: Batch, **others: Any) -> None:
    "Make `batch` the one that the learner and its callbacks see."
    vars(learn).update(xb=batch.xb, yb=batch.yb, **others)
    set_attributes(batch.prepared)


def cut_by(split: Split, whole: Batch, size: int) -> list[Batch]:
    "Return the micro-batches that the user's function makes of `whole`."
    given, inputs = (*whole.xb, *whole.yb), len(whole.xb)
    found = split(given, size)
    pieces = list(found) if isinstance(found, Iterable) else []
    if not pieces or not all(isinstance(piece, tuple | list) and len(piece) == len(given) for piece in pieces):
        raise BadSplit(f"split(batch, size) must return micro-batches, each a tuple of {plural(len(given), 'part')}.")
    if len(pieces) != len(sizes := micro_batch_sizes(whole.samples, size)):
        raise BadSplit(
            f"split(batch, {size}) made {plural(len(pieces), 'piece')} of {whole.samples} samples, but should make "
            f"{len(sizes)}. Put {plural(size, 'sample')} into each piece but the last."
        )
    return [
        Batch(
            tuple(piece[:inputs]),
            tuple(piece[inputs:]),
            count,
            style=whole.style,
            rows=rows,
            prepared=[(owner, map_tensors(itemgetter(rows), own)) for owner, own in whole.prepared],
        )
        for piece, count, rows in zip(pieces, sizes, slices(sizes), strict=True)
    ]


class BadSplit(Refusal):
    "The user's `split` has not returned what it should."


def joined_predictions(preds: list[Any], pieces: list[Batch], along_time: bool = False) -> Any:
    "Return the whole batch's prediction from those of its `pieces`, or None if no large batch would have one."
    if along_time:
        axes = axes_by_size(preds, [tensors_in(each.xb)[0].shape[1] for each in pieces], first_dim=1)
    else:
        preds = [each.padded(pred) if each.trimmed is None else pred for pred, each in zip(preds, pieces, strict=True)]
        axes = axes_by_size(preds, [each.samples for each in pieces])

    def joined(axis: Axis, *leaves: Any) -> Any:
        if axis.dim is None:
            return leaves[-1]
        is_packed = (
            all(getattr(leaf, "shape", ())[:-1][:1] == (1,) for leaf in leaves) and max(x.samples for x in pieces) > 1
        )
        return join_in_order(leaves, pieces, Axis(1) if is_packed and not axis.dim else axis)

    with suppress(RaggedError):
        return map_leaves(joined, axes, *preds)
    return None
