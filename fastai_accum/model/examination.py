"""Find out whether a module may be given its samples in pieces, by comparing a few with their halves"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from fastai_accum.batch.axes import Axis, has_rows
from fastai_accum.batch.rows import Batch, Cut, cut_rows, join_batches
from fastai_accum.loss.terms import nonzero, total
from fastai_accum.model.norms import Norms
from fastai_accum.model.outputs import Added, added_between, axis_between
from fastai_accum.model.recompute import NotRepeatable
from fastai_accum.model.recurrent import recurrent_cores
from fastai_accum.model.trial import Run, Trial
from fastai_accum.utils.attributes import is_opaque
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import autocast_dtype, device_of
from fastai_accum.utils.errors import may_fail, unless_out_of_memory
from fastai_accum.utils.nests import is_dense, leaves_in, map_leaves, map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import Place, Snapshot, value_at
from fastai_accum.utils.tolerances import rounds_to, tolerance
from fastai_accum.utils.torch_private import is_saved_buffer, registries

Named: TypeAlias = tuple[str, str]  # an attribute, by the name of its module. A verdict must not keep a module alive


@dataclass(frozen=True)
class Verdict:
    "What the test of one module has found."

    obstacle: str | None = None  # why its pieces would not give the whole batch's result
    axes: Any = None  # where the samples lie in its output; None if they could not be taken apart
    sizes: tuple[float, ...] = ()  # the bytes of each leaf of that output, for one sample
    saved_bytes: float = 0  # for the backward pass, for one sample
    note: str | None = None  # a value of the batch that it leaves on itself, and does not read again
    carried: str | None = None  # state with a row for each sample, which the next batch starts from
    moving: frozenset[Named] = frozenset()  # state that does not depend on the data, such as a count of calls
    changing: frozenset[Named] = frozenset()  # all that it changes
    input_bytes: float = 1  # of one of the samples that these figures are for
    has_cores: bool = False  # whether it holds one of fastai's AWD-LSTMs, whose state is split with the batch
    has_failed: bool = False  # whether it raised an error
    has_batchnorm_head: bool = False  # all of its BatchNorm layers take one row for each sample, as after pooling
    has_objects: bool = False  # in its output, which cannot be joined
    has_vocabulary: bool = False  # whether an output has a thousand classes or more
    changes_inputs: bool = False
    is_random: bool = False

    @cached_property
    def has_numbers(self) -> bool:
        "Whether the module returns a number that adds up over the samples, such as its own loss."
        return any(isinstance(axis, Added) for axis in leaves_in(self.axes))

    @property
    def defers(self) -> bool:
        return math.inf in self.sizes


def _allowed(run: Run, module: nn.Module) -> float:
    dtypes = [each.dtype for each in chain(tensors_in(run.output), islice(module.parameters(), 1))]
    return tolerance(autocast_dtype(device_of(module)), *dtypes).loss


def input_bytes(batch: Batch) -> int:
    "Return the size of the inputs. A tensor that stands in two places counts twice, as it does in a copy of some rows."
    return max(1, sum(bytes_in([each]) for each in tensors_in(batch.xb)))


def _axes_between(whole: Run, halves: list[Run], allowed: float) -> Any:
    "Return the axes of the output, or None if the halves do not give what the whole does."
    runs, places = [whole, *halves], count()

    def axis(leaf: Any, *others: Any) -> Axis | None:
        place = next(places)
        if isinstance(leaf, Tensor) and not leaf.ndim and leaf.is_floating_point():
            counts = [run.counts[place] for run in runs]
            return added_between([leaf, *others], counts, [run.batch for run in runs], allowed)
        return axis_between(leaf, others, whole.batch.samples, allowed)

    with may_fail():
        axes = map_leaves(axis, *(run.output for run in runs))
        return None if any(each is None for each in leaves_in(axes)) else axes
    return None


def _differ(first: Any, second: Any, allowed: float) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=False)
    return not all(a.shape == b.shape and _gap(a, b) <= allowed for a, b in pairs)


def _gap(first: Tensor, second: Tensor) -> float:
    a, b = (each.cpu().double().nan_to_num(0, 0, 0) for each in (first, second))
    return float((a - b).norm() / a.norm().clamp(min=1e-30))


def _rows_reach_others(trial: Trial, batch: Batch, axes: Any, allowed: float) -> bool:
    "Change half of the samples, and see whether the others' outputs change. The shapes and the noise stay the same."
    samples, whole = batch.samples, trial.run(batch).output
    for kept in [*range(samples // 2)], [*range(samples // 2, samples)]:
        other = trial.run(batch.take([row if row in kept else kept[0] for row in range(samples)])).output

        def own(axis: Axis, leaf: Any, kept: list[int] = kept) -> Any:
            return None if isinstance(axis, Added) else axis.take(leaf, kept, samples)

        with may_fail() as failure:
            is_same = not _differ(map_leaves(own, axes, whole), map_leaves(own, axes, other), allowed)
        if failure.name or not is_same:
            return True
    return False


def _gradients_differ(whole: Run, halves: list[Run], axes: Any, allowed: float) -> bool:
    pairs = list(zip(leaves_in(axes), whole.counts, *(each.counts for each in halves), strict=False))
    numbers = [(axis, counts) for axis, _, *counts in pairs if isinstance(axis, Added)]
    is_shared = any(
        axis.dim is None and not isinstance(axis, Added) and size
        for axis, size in zip(leaves_in(axes), whole.sizes, strict=False)
    )
    if (
        is_shared
        or not whole.gradients
        or not all(each.gradients for each in halves)
        or not all(all(own) for _, own in numbers)
    ):
        return False
    counts: list[Any] = [each[0] for each in numbers[0][1]] if numbers else [None] * len(halves)
    weights = [1 if each is None else each / nonzero(sum(counts)) for each in counts]
    found, expected = [], []
    for own, *parts in zip(whole.gradients, *(cast(list[Tensor], each.gradients) for each in halves), strict=False):
        parts = [part * weight for part, weight in zip(parts, weights, strict=True)]
        is_summed = all(part.shape == own.shape for part in parts)  # as that of a parameter is
        found.append(own.flatten() if is_summed else own.flatten().sort().values)
        expected.append(total(parts).flatten() if is_summed else torch.cat([x.flatten() for x in parts]).sort().values)
    return _differ(torch.cat(found), torch.cat(expected), allowed)


def _can_rewind(place: Place) -> bool:
    "Return whether an attribute is a number or a tensor. A flag may stand for work that cannot be undone."
    value = value_at(place)
    return type(value) in (int, float) or (isinstance(value, Tensor) and value.grad_fn is None)


def _state(trial: Trial, runs: list[Run], allowed: float) -> Verdict:
    "Sort what the module changes. The first of the `runs` is the latest that has been made."
    whole, paths = runs[0], {layer: path for path, layer in trial.module.named_modules()}
    changed = {
        place: f"{paths.get(place[0]) or type(place[0]).__name__}.{place[1]}" for run in runs for place in run.state
    }
    changed = dict(sorted(changed.items(), key=itemgetter(1)))
    varying = [place for place in changed if len({run.state.get(place) for run in runs}) > 1]
    rewound = [place for place in changed if place not in varying and _can_rewind(place)]
    trial.start_again()
    rewound = list(filter(_can_rewind, rewound))  # both as the module has left it, and as it was
    names = [
        frozenset((paths[owner], name) for owner, name in places if owner in paths) for places in (rewound, changed)
    ]
    found = Verdict(moving=names[0], changing=names[1])
    if len(rewound) == len(changed):
        return found
    moving = Snapshot(places=rewound)
    trial.run(whole.batch)
    moving.restore()
    again = trial.run(whole.batch, goes_on=True)
    is_read = _differ(whole.output, again.output, allowed)
    stored = [place for place in varying if place[1] in registries(place[0])[0] or is_saved_buffer(*place)]
    lasting = [place for place in varying if again.state.get(place) != whole.state.get(place)]
    by_row = [
        place for place in varying if any(whole.batch.samples in x.shape[:-1] for x in tensors_in(value_at(place)))
    ]
    if is_read and by_row and not stored and set(lasting) <= set(by_row):
        return replace(found, carried=changed[by_row[0]])
    if states := [*stored, *lasting, *(varying or list(changed)) * is_read]:
        return replace(found, obstacle=f"{changed[states[0]]} is updated from the data")
    # A term for the loss counts even while its weight is 0, and it is the same for all samples.
    notes = [
        name
        for place, name in changed.items()
        if any(place in varying or (x.grad_fn and not x.ndim) for x in tensors_in(value_at(place)))
    ]
    return replace(found, note=next(iter(notes), None))


def _with_other_values(batch: Batch, moves_them: bool = True) -> Batch:
    "Return a batch like `batch`, with inputs that are as valid. A list's items, such as boxes, are only scaled."

    def changed(axis: Axis, leaf: Any) -> Any:
        if moves_them and axis.dim is not None and isinstance(leaf, Tensor) and leaf.ndim > 1:
            leaf = leaf.roll(1, -1)
        return leaf if axis.dim is None else map_tensors(lambda x: x / 2 if x.is_floating_point() else x, leaf)

    return replace(batch, xb=map_leaves(changed, batch.axes[0], batch.xb))


def _with_first_labels(tensor: Tensor) -> Tensor:
    "Return labels of which no row's first is ignored. Only then does it show whether a model's loss shifts them."
    if tensor.dtype != torch.int64 or tensor.ndim != 2:
        return tensor
    return tensor.where((tensor != -100) | (torch.arange(tensor.shape[1], device=tensor.device) > 0), 0)


def _samples(batch: Batch, cut: Cut, count: int) -> tuple[Batch, list[Batch]]:
    "Return `count` of the samples, and their halves. If the batch has only one, a second is made up."
    if batch.samples == 1:
        batch = join_batches([batch, _with_other_values(batch)])
    count = min(count, batch.samples)
    if cut is not cut_rows:
        return (some := cut(batch, count)[0]), cut(some, math.ceil(some.samples / 2))
    # They go from end to end, since a sorted batch differs most there.
    some = batch.take([row * (batch.samples - 1) // (count - 1) for row in range(count)])
    some.xb = map_tensors(_with_first_labels, some.xb)
    return some, [some.take(slice(count // 2)), some.take(slice(count // 2, None))]


_MEETING = "its samples affect each other"


def _compare(trial: Trial, batch: Batch, cut: Cut, count: int, size: int, keeps_noise: bool = False) -> Verdict:
    "Compare `count` samples with their halves. The graph of `size` samples is known to fit."
    (some, parts), module = _samples(batch, cut, count), trial.module
    room = (math.inf if some.samples <= size else trial.spare) if torch.is_grad_enabled() else 0
    whole = trial.run(some, room)
    halves, allowed = [trial.run(part, room if whole.gradients else 0) for part in parts], _allowed(whole, module)
    axes = _axes_between(whole, halves, allowed)
    loose = max(allowed, tolerance(rounds_to(module)).loss) ** 0.5 if axes is None or whole.gradients else 0
    if axes is None and trial.norms.exact and _differ(whole.output, trial.run(some).output, loose):
        raise NotRepeatable(type(module).__name__)
    # Kernels for other shapes round otherwise, and their own noise differs. Runs of one shape have neither.
    if cut is cut_rows and (axes is None or keeps_noise):
        axes, trial.guard.keeps_noise = axes or _axes_between(whole, halves, loose), keeps_noise
        axes = None if axes is None or _rows_reach_others(trial, some, axes, allowed) else axes
        trial.guard.keeps_noise = False
    obstacle = _MEETING if axes is None else None
    if axes and (trial.guard.counts_tokens or _gradients_differ(whole, halves, axes, loose)):
        obstacle = f"{_MEETING} in the backward pass"
    if whole.returns_leaf:
        obstacle = "it returns a leaf tensor that requires grad"
    found = _state(trial, [whole, *halves], allowed)
    return replace(
        _described(found, trial, whole), obstacle=found.obstacle or (None if found.carried else obstacle), axes=axes
    )


def _described(found: Verdict, trial: Trial, run: Run) -> Verdict:
    return replace(
        found,
        sizes=tuple(size / run.batch.samples for size in run.sizes),
        saved_bytes=run.saved_bytes / run.batch.samples,
        input_bytes=input_bytes(run.batch) / run.batch.samples,
        has_cores=bool(recurrent_cores(trial.module)),
        has_batchnorm_head=bool(trial.norms_take_rows) and all(trial.norms_take_rows),
        has_objects=any(map(is_opaque, leaves_in(run.output))),
        has_vocabulary=run.has_vocabulary,
        changes_inputs=run.changes_inputs,
        is_random=run.is_random,
    )


def _attempted(trial: Trial, test: Callable[[], Verdict]) -> Verdict:
    for trial.must_save in False, True:
        with may_fail() as failure:
            return test()
    return Verdict(f"it raises {failure.name} on a few of the samples", has_failed=True)


_CHEAP = 2**20  # bytes of activations, below which the whole batch can be tested


def examine(module: nn.Module, call: Callable[[Any], Any], batch: Batch, cut: Cut, size: int, norms: Norms) -> Verdict:
    "Test `module` on a few samples of `batch`, whose pieces will have `size` samples."
    if any(is_a(each, "SentenceEncoder") for each in module.modules()):  # this shows only in a few batches
        return Verdict("its SentenceEncoder picks rows by their place in the batch")
    most = max(2, min(4, size, batch.samples // 4))
    count = min(most, max(2, size // 2))  # with its copies, the test of a whole piece would be the fit's peak
    with Trial(module, call, norms).prepared(_samples(batch, cut, 2)[0]) as trial:
        found = _attempted(trial, partial(_compare, trial, batch, cut, count, size))
        if found.obstacle == _MEETING and most > count:  # it may treat a single row otherwise
            found = _attempted(trial, partial(_compare, trial, batch, cut, count := most, size))
        if found.has_failed and size > count:  # it may want pairs, or more than one row
            found = _attempted(trial, partial(_compare, trial, batch, cut, count := min(2 * size, 8), size))
        if found.has_numbers and not torch.is_grad_enabled():  # only a graph tells which count it divides by
            with torch.enable_grad():
                trial.spare, axes = 0, _attempted(trial, partial(_compare, trial, batch, cut, count, 0)).axes
            found = replace(found, axes=axes if len(leaves_in(axes)) == len(leaves_in(found.axes)) else found.axes)
        # Some layers mix only larger groups. Without a graph there is room for more samples than a piece has.
        is_cheap = 0 < found.saved_bytes * batch.samples < _CHEAP
        many = batch.samples if is_cheap else min(batch.samples // 4, 4 * size)
        if many > count and torch.is_grad_enabled() and not (found.obstacle or found.has_vocabulary):
            with torch.no_grad(), unless_out_of_memory():
                more = _attempted(trial, partial(_compare, trial, batch, cut, many, 0))
                found = replace(found, obstacle=None if more.has_failed or found.has_numbers else more.obstacle)
    return found


def examine_again(
    module: nn.Module, call: Callable[[Any], Any], piece: Batch, cut: Cut, norms: Norms, keeps_noise: bool
) -> Verdict:
    "Test `module` on a `piece` for which it has taken a new path. That piece's graph is held, so this keeps none."
    with Trial(module, call, norms).prepared(piece) as trial:
        trial.spare = 0
        return _attempted(trial, partial(_compare, trial, piece, cut, max(2, piece.samples), 0, keeps_noise))


def _nudge(trial: Trial, batch: Batch) -> Verdict:
    whole = trial.run(batch)
    other, allowed = trial.run(_with_other_values(batch, moves_them=False)), _allowed(whole, trial.module)
    found, samples = (
        _described(_state(trial, [whole, other], allowed), trial, whole),
        batch.samples * batch.items_per_row,
    )
    if batch.samples == 1 < samples and any(whole.counts):  # in one packed row, only the graph tells of its own loss
        counts = iter(whole.counts)
        found = replace(
            found,
            axes=map_leaves(
                lambda x: Added(True, None) if next(counts) else Axis(0 if has_rows(x) else None), whole.output
            ),
        )
    floats = [each for each in tensors_in(batch.xb) if each.is_floating_point() and each.ndim and len(each) > 1]
    if floats and is_dense(floats[0]) and samples > 1:
        changed = torch.cat([floats[0][:1] / 2, floats[0][1:]])  # one sample's, however they are laid out
        nudged = trial.run(replace(batch, xb=map_tensors(lambda x: changed if x is floats[0] else x, batch.xb)))
        for a, b in zip(tensors_in(whole.output), tensors_in(nudged.output), strict=False):
            if a.ndim and a.shape == b.shape and len(a) >= samples:
                unchanged = torch.isclose(a, b, rtol=allowed, atol=0, equal_nan=True).reshape(len(a), -1).all(1)
                found = replace(found, obstacle=found.obstacle or (_MEETING if unchanged.sum() < samples - 1 else None))
    return found


def examine_whole(module: nn.Module, call: Callable[[Any], Any], batch: Batch, norms: Norms) -> Verdict:
    "Test `module` on a batch that cannot be taken apart, by changing one sample and watching the others' outputs."
    with Trial(module, call, norms).prepared(batch) as trial:
        return _attempted(trial, partial(_nudge, trial, batch))
