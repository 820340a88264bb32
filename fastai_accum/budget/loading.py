"""Measure what a loader takes, and give its batch transforms a few samples at a time where that is too much"""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch

from fastai_accum.batch.axes import Axis, count_samples
from fastai_accum.batch.rows import Batch, cut_rows
from fastai_accum.measure.dry_run import Collator, collator_of
from fastai_accum.measure.held import LoadingCost, loading_cost, measure_loading
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import worker_loader
from fastai_accum.utils.nests import map_leaves, map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import RandomState, leaving_no_trace
from fastai_accum.utils.tolerances import agree
from fastai_accum.utils.trials import EqualNoise


def in_pieces(transform: Callable[[Any], Any], size: int, raw: Any) -> Any:
    "Return `transform(raw)`, having given it `size` samples of the batch `raw` at a time."
    results = []
    for piece in cut_rows(Batch(tuple(raw), (), count_samples(raw, ())), size):
        results.append(transform(piece.xb))
        gc.collect(1)  # fastai's transforms leave their intermediate results in reference cycles
    return map_leaves(Axis(0).join, *results)


def _works_by_sample(collator: Collator) -> bool:
    "Return whether the batch transforms give a few samples the same, together or apart, if the random draws are equal."
    raw, start = collator.collate([collator.load(0), collator.load(1)]), RandomState()

    def transform(batch: Any) -> Any:
        start.restore()
        with EqualNoise():
            return collator.transform(map_tensors(torch.clone, batch))

    whole, joined = map(tensors_in, (transform(raw), in_pieces(transform, 1, raw)))
    return all(type(a) is type(b) and agree(a, b) for a, b in zip(whole, joined, strict=True))


def cost_of_loading(dl: Any, device: torch.device) -> LoadingCost:
    "Return what `dl` takes, by a dry run on two samples. That also shows whether its transforms can work in pieces."
    cost = loading_cost(dl, device)
    with leaving_no_trace(), may_fail(even_for_memory=True):
        if (collator := collator_of(dl)) and cost.peak > cost.kept + 2 and _works_by_sample(collator):
            batch = collator.transform(collator.collate([collator.load(0)]))
            return cost._replace(sample_bytes=bytes_in(tensors_in(batch)))
    return cost


def piece_size(cost: LoadingCost, samples: int, room: float) -> int:
    "Return how many of the `samples` to transform at once, if `room` is left for this batch and the two before it."
    fits = samples * cost.sample_bytes * (2 + cost.kept + cost.peak) <= room
    return samples if fits or not cost.sample_bytes else max(1, int(samples / cost.peak))


def cost_in(cost: LoadingCost, samples: int, room: float) -> LoadingCost:
    "Return what loading takes if it goes by `piece_size`. The pieces' results and their join exist together."
    size = piece_size(cost, samples, room)
    return cost._replace(peak=min(cost.peak, cost.kept + 1 + max(1, cost.peak * size / samples)))


def transformed(transform: Callable[[Any], Any], cost: LoadingCost, room: float, raw: Any) -> Any:
    "Return `transform(raw)`, made in pieces if the whole would not fit into `room`."
    size = piece_size(cost, samples := count_samples(raw, ()), room)
    return transform(raw) if size == samples else in_pieces(transform, size, raw)


def read_within(batches: Iterator[Any], dl: Any, cost: LoadingCost, room: float) -> Iterator[Any]:
    "Yield the `batches` of `dl`, whose transforms work in pieces if they must."
    while True:
        with swapped(dl, after_batch=partial(transformed, dl.after_batch, cost, room)):
            found = list(islice(batches, 1))
        if not found:
            return
        yield found.pop()


def read_measuring(
    batches: Iterator[Any], dl: Any, device: torch.device, on_cost: Callable[[LoadingCost], None]
) -> Iterator[Any]:
    "Yield the `batches` of `dl`, and tell `on_cost` what loading one of them has taken."
    if getattr(worker_loader(dl), "num_workers", 0):  # they start with the first batch, and would inherit the meter
        yield from islice(batches, 1)
    found, cost = measure_loading(lambda: [list(islice(batches, 1))], device)
    if found:
        on_cost(cost)
        yield found.pop()
    yield from batches
