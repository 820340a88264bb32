"""Find the terms of a loss of the user's, and prove that they add up over the samples"""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.batch.rows import Batch
from fastai_accum.loss.recording import Recording, Slot, Step, replay
from fastai_accum.loss.terms import Count, Term, divisor_at, is_declared, is_linear, labelled, parents_of, terms_behind
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.nests import map_tensors, tensors_in
from fastai_accum.utils.snapshot import MOST_BYTES, digest, leaving_no_trace
from fastai_accum.utils.tolerances import agree, tolerance, wide_dtype
from fastai_accum.utils.torch_private import DisableTorchFunction, input_shape, result_shape, saved, tree_leaves
from fastai_accum.utils.trials import EqualNoise, trial_mode


class Unsettled(ValueError):
    "It could not be shown that a loss adds up over the pieces of a batch. The message says why."


class Divided(NamedTuple):
    "One term of one piece's loss, in plain numbers."

    by: float | None  # what its sum has been divided by, all scalings included; None if it has no gradient
    divisors: list[float]  # the single numbers that make that up
    is_empty: bool  # whether its sum is 0


class Reading(NamedTuple):
    "What one piece's loss tells about its weight in the whole batch. It can be sent to another process."

    terms: list[Divided]
    numbers: dict[str, float]  # every count of the piece that a term might divide by
    constants: dict[Hashable, Hashable]  # all that the loss took from outside the batch
    has_fixed_term: bool  # that does not depend on the batch, such as a penalty on the weights
    samples: int
    chunks: int
    tolerance: float


def _as_floats(values: Sequence[Any]) -> list[float]:
    "The device is waited for once."
    sent = [each for each in values if isinstance(each, Tensor) and not each.is_cpu]
    read = iter(torch.stack([each.detach().float().reshape(()) for each in sent]).tolist() if sent else ())
    is_sent = set(map(id, sent))
    return [
        next(read) if id(each) in is_sent else float(torch.as_tensor(each, dtype=torch.float64).detach())
        for each in values
    ]


def _normalising_count(weights: Any, least_rows: int) -> Tensor | None:
    "Return how many values are not 0, if they are equal and add up to 1, as those of `mask / mask.sum()` do."
    if not isinstance(weights, Tensor) or not weights.is_floating_point() or weights.shape[:1] < (least_rows,):
        return None
    count = torch.count_nonzero(weights)
    return (
        count if count > 1 and agree(weights.sum(), 1.0) and agree(weights.max() * count, 1.0, weights.dtype) else None
    )


def _if_constant(tensor: Tensor) -> Tensor:
    "Return what a proof's graph keeps of `tensor`. Divisors are read from single numbers and from masks."
    return torch.empty(0) if tensor.requires_grad and tensor.ndim else tensor.detach()


def _divisors_of(node: Any, inputs: Collection[Any], least_rows: int) -> list[Count]:
    "Return all that a reduction divides by: its own count, and whatever scales its elements before they are added."
    if not (terms := terms_behind(node)):
        raise Unsettled(f"it reduces the batch with {node.name().split('Backward')[0]}, which is no sum or mean")
    node, found = terms[0].node, [] if terms[0].count is None else [terms[0].count]
    while node not in inputs and not is_declared(node) and len(parents := parents_of(node)) == 1:
        name = (node := parents[0]).name()
        if name.startswith("Mean") and 0 in (saved(node, "dim") or [0]):
            found.append(input_shape(node).numel() / result_shape(node).numel())
        elif (divisor := divisor_at(node)) is not None:
            found.append(divisor)
        elif name.startswith("MulB") and len(parents_of(node)) == 1:
            count = _normalising_count(saved(node, "other" if node.next_functions[0][0] else "self"), least_rows)
            found += [] if count is None else [count]
        elif not (is_linear(node) or name.startswith(("Sum", "Mean"))):
            break
    return found


_PICKING = Tensor.__getitem__, Tensor.masked_select, torch.masked_select


class RecordedLoss:
    "One piece's real call of the loss, and of the callbacks around it. Enter `recording` for that, and then `read`."

    def __init__(self, inputs: list[Tensor]) -> None:
        self.recording = Recording(inputs, self._note)
        self.terms: list[Slot] = []
        self._least_rows = 2  # of a normalised mask. One row may be a soft target, unless a total has scaled it
        self._unproved: list[Slot] = []  # the terms whose count nobody has declared
        self._numbers: dict[str, Count] = {}
        self._fixed: set[Any] = set()  # the graph's nodes that do not depend on the batch
        self._totals: dict[
            Any, tuple[Slot, Tensor, bool]
        ] = {}  # by its node: a number, and whether a reduction made it
        with DisableTorchFunction():
            self._inputs = {each.grad_fn for each in inputs}
            for index, (slot, each) in enumerate(zip(self.recording.inputs, inputs, strict=True)):
                self._note_result(f"input {index}", slot, each, each, is_reduction=False)

    def _note(self, step: Step, given: list[Tensor], made: list[Tensor]) -> None:
        is_reduction = not all(slot.is_total for slot in step.reads if slot.is_from_batch)
        if not step.results[0].is_total and any(slot.is_total and slot.is_from_batch for slot in step.reads):
            self._least_rows = 1
        for slot, each in zip(step.results, made, strict=True):
            self._note_result(str(len(self.recording.steps)), slot, each, given[0] if given else each, is_reduction)
        if step.function in _PICKING and made[0].ndim and any(each.dtype == torch.bool for each in given[1:]):
            name = f"sum of the mask of {len(self.recording.steps)}"
            self._numbers |= {name: len(made[0]), f"{name}, in elements": made[0].numel()}

    def _note_result(self, name: str, slot: Slot, result: Tensor, source: Tensor, is_reduction: bool) -> None:
        if not slot.is_from_batch:
            self._fixed.add(result.grad_fn)
            return
        if not slot.is_total:
            self._numbers |= {f"size of {name}": result.numel(), f"rows of {name}": len(result)}
        elif result.grad_fn is not None:
            self._totals[result.grad_fn] = slot, result.detach().clone(), is_reduction
        is_counted = (slot.is_total and is_reduction) or (result is source and not source.is_floating_point())
        if is_counted and source.ndim and not source.requires_grad and not isinstance(source, Deferred):
            count = result if slot.is_total and not result.is_floating_point() and source.dtype == torch.int64 else None
            count = (
                source.sum(dtype=wide_dtype(source) if source.is_floating_point() else None) if count is None else count
            )
            self._numbers |= {f"sum of {name}": count, f"sum of the rest of {name}": source.numel() - count}

    def _terms_behind(self, node: Any, divisors: list[Count]) -> Iterator[tuple[Any, list[Count]]]:
        "Yield each term's node with the divisors on the way to it, and None for a term that all pieces share."
        if node in self._fixed or not node.next_functions:
            yield None, []
            return
        if node in self._totals and (is_declared(node) or self._totals[node][2]):
            yield node, divisors
            return
        name, parents = node.name(), parents_of(node)
        if name.startswith(("MulB", "DivB")):  # a weight that is learnt may scale a term
            parents = [each for each in parents if each not in self._fixed and each.next_functions]
            is_scaling = len(parents) == 1 and ("Mul" in name or parents[0] is node.next_functions[0][0])
        else:
            is_scaling = is_linear(node) or name.startswith(("Sum", "Mean", "Select"))
        if not is_scaling or node in self._inputs:
            raise Unsettled(f"it takes {name.split('Backward')[0]} of a value that depends on the whole batch")
        divisor = divisor_at(node)
        for parent in parents:
            yield from self._terms_behind(parent, divisors if divisor is None else [*divisors, divisor])

    def read(self, loss: Tensor, piece: Batch, ignored: int) -> Reading:
        "Return what each term of `loss` divides by, or raise `Unsettled`. This lets go of the graph."
        try:
            found = list(self._terms_behind(loss.grad_fn, [])) if loss.grad_fn else []
            return self._read(loss, {node: own for node, own in found if node}, len(found), piece, ignored)
        finally:
            self._fixed, self._totals, self._inputs = set(), {}, set()

    def _read(self, loss: Tensor, found: dict[Any, list[Count]], paths: int, piece: Batch, ignored: int) -> Reading:
        self.terms = [self._totals[node][0] for node in found]
        self._unproved = [self._totals[node][0] for node in found if not is_declared(node)]
        if self.recording.obstacle:
            raise Unsettled(self.recording.obstacle)
        settings = [step.arguments[1] for step in self.recording.steps]
        is_smoothed = any(each.get("label_smoothing") and each.get("weight") is not None for each in settings)
        if is_smoothed and not loss.isfinite() and labelled(piece.yb, 0, ignored):  # this is x/0, and not 0/0
            raise Unsettled("with label smoothing, a class of weight 0 has a loss but adds nothing to the count")
        edges = [torch.autograd.graph.GradientEdge(node, 0) for node in found]
        slopes = torch.autograd.grad(loss, edges, retain_graph=True) if edges else ()
        counts = self._numbers | {f"sum of labels from {n}": labelled(piece.yb, n, ignored) for n in (0, 1)}
        numbers, terms = dict(zip(counts, _as_floats(list(counts.values())), strict=True)), []
        for index, ((node, outer), gradient) in enumerate(zip(found.items(), slopes, strict=True)):
            inner = _divisors_of(node, self._inputs, self._least_rows)
            slope, value, *divisors = _as_floats([gradient, self._totals[node][1], *inner, *outer])
            by = math.prod(divisors[: len(inner)]) / slope if slope else math.nan
            terms.append(Divided(by if math.isfinite(by) and by else None, divisors, not value or math.isnan(value)))
            numbers[f"count of {index}"] = (terms_behind(node) or [Term(None, None)])[0].count is not None and divisors[
                0
            ]
        has_fixed = any(node is None for node, _ in self._terms_behind(loss.grad_fn, [])) if paths else False
        allowed = tolerance(loss.dtype, *(self._totals[node][1].dtype for node in found), torch.float32).loss
        constants = self._constants({each for term in terms for each in term.divisors})
        return Reading(
            terms, numbers | {"rows": piece.samples}, constants, has_fixed, piece.samples, piece.chunks, allowed
        )

    def _constants(self, divisors: set[float]) -> dict[Hashable, Hashable]:
        "Return the constants that the loss used. Python may have made them from the batch, so they must not vary."
        steps, found = self.recording.steps_for(self._unproved), list[Hashable]()
        for step in steps:
            for each in tree_leaves(step.arguments):
                if isinstance(each, Tensor) and each.grad_fn is not None:
                    raise Unsettled("it uses a custom Function, or a value that the model has not returned")
                if isinstance(each, Tensor) and not each.requires_grad and each.nbytes <= MOST_BYTES:
                    found.append(digest(each))
                elif type(each) is float and not any(
                    math.isclose(each, x) or math.isclose(each * x, 1) for x in divisors
                ):
                    found.append(each)
        return {(len(steps), len(found)): tuple(found)}

    def signature(self) -> Hashable:
        "Return a value that is equal for two recordings of the same calls."
        return tuple([getattr(step.function, "__name__", "") for step in self.recording.steps_for(self._unproved)])

    def _sums(self, batch: Batch, samples: int) -> list[float]:
        "Return each term's plain sum, when the calls are made on `batch`."
        inputs = tensors_in(batch.data)
        given, steps = dict(zip(self.recording.inputs, inputs, strict=True)), self.recording.steps_for(self._unproved)
        nodes, found = {each.grad_fn for each in inputs}, dict[Slot, float]()

        def note(slot: Slot, term: Tensor) -> Tensor:
            if slot in self._unproved:  # now, since a later `+=` changes it
                found[slot] = math.prod(_as_floats([term, *_divisors_of(term.grad_fn, nodes, self._least_rows)]))
            return term

        with EqualNoise():
            replay(steps, given, (), (samples, batch.samples), note)
        return [0 if math.isnan(found[slot]) else found[slot] for slot in self._unproved]

    def prove(self, batch: Batch, allowed: float) -> None:
        "Raise `Unsettled` unless each term is the sum of its halves'. The inputs of `batch` begin with the prediction."
        if not self._unproved:
            return
        with (
            may_fail() as failure,
            leaving_no_trace(),
            trial_mode(),
            torch.autograd.graph.saved_tensors_hooks(_if_constant, noop),
        ):
            sides = [[self._sums(each, batch.samples) for each in side] for side in _equal_in_sum(batch)]
        if failure.name:
            raise Unsettled(f"its calls could not be made on a part of the samples ({failure.name}: {failure.message})")
        for first, second in zip(*(zip(*side, strict=True) for side in sides), strict=True):
            if abs(sum(first) - sum(second)) > allowed * sum(map(abs, (*first, *second))):
                raise Unsettled("one sample's loss depends on the other samples")

    def weighed(self, inputs: list[Tensor], ratios: Sequence[float], wanted: list[Slot | None]) -> list[Tensor]:
        "Return the `wanted` results for these `inputs`, with each term multiplied by its ratio."
        by_slot = dict(zip(self.terms, ratios, strict=False))

        def change(slot: Slot, tensor: Tensor) -> Tensor:
            if slot in by_slot:
                return tensor * by_slot[slot] if by_slot[slot] else torch.zeros_like(tensor)
            return tensor.nan_to_num(0) if slot.is_total and tensor.is_floating_point() and 0 in ratios else tensor

        given = {slot: change(slot, each) for slot, each in zip(self.recording.inputs, inputs, strict=True)}
        values = replay(self.recording.steps_for(wanted), given, wanted, change=change)
        return [values[slot] if slot else torch.zeros(()) for slot in wanted]


def _halved(batch: Batch, rows: slice) -> Batch:
    "Return `batch` with other predictions in these rows."

    def changed(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Deferred) or not (tensor.ndim and tensor.requires_grad):
            return tensor
        scale = tensor.new_ones(len(tensor), *[1] * (tensor.ndim - 1))
        scale[slice(*(None if end is None else len(tensor) // 2 for end in (rows.start, rows.stop)))] = 0.5
        return tensor * scale

    return replace(batch, xb=(map_tensors(changed, batch.xb[0]), *batch.xb[1:]))


def _equal_in_sum(batch: Batch) -> tuple[list[Batch], list[Batch]]:
    "Return two groups of batches that hold the same samples, so that a loss which adds up gives both the same sum."
    first, second = slice(None, 1), slice(1, None)  # of two halves
    if not batch.is_regular:  # it cannot be cut, so the halves of its predictions are changed in turn
        return [batch, _halved(batch, slice(None))], [_halved(batch, first), _halved(batch, second)]
    whole = _halved(batch.take([0, 0]), second) if batch.samples == 1 else batch
    return [whole], [whole.take(slice(whole.samples // 2)), whole.take(slice(whole.samples // 2, None))]
