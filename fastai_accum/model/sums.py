"""Add up the gradients of a batch's pieces out of sight, and hand them over once"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastai_accum.loss.terms import Count
from fastai_accum.model.half_sums import HalfSums
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    accumulator_hooks,
    gradient_hooks_of,
    is_sharded,
    lengths_of,
    local_part,
    multiply_all,
    zero_all,
)


def _hook_registries(weights: Sequence[Tensor]) -> list[list[dict[int, Any]]]:
    "Return for each weight the dictionaries that hold hooks on its gradient."
    with DisableTorchFunction(), torch.enable_grad():
        found = zip(gradient_hooks_of(weights), accumulator_hooks(list(weights)), strict=True)
    return [[hooks for hooks in (*own, *on_node) if hooks] if any(own) or on_node else [] for own, on_node in found]


@contextmanager
def _emptied(registries: Iterable[dict[int, Any]]) -> Iterator[None]:
    kept = [(hooks, dict(hooks)) for hooks in registries]
    try:
        for hooks, _ in kept:
            hooks.clear()
        yield
    finally:
        for hooks, entries in kept:
            hooks.update(entries)


def hooks_held_back(weights: Sequence[Tensor]) -> AbstractContextManager[None]:
    "Return a context in which the hooks on the gradients of the `weights` are not called."
    return _emptied(chain.from_iterable(_hook_registries(weights)))


def has_hooks(weights: Sequence[Tensor]) -> list[bool]:
    return list(map(bool, _hook_registries(weights)))


class Spare:
    "The zeros that fastai leaves in `.grad`. The sums are made in those, which saves a copy of the gradient."

    def __init__(self) -> None:
        self.weights: Callable[[], Iterable[Tensor]] = tuple  # all that may lend theirs
        self.zeros: dict[int, Tensor] = {}  # by the weight's id, since hashing a tensor is a Python call
        self._lent: list[Tensor] | None = None

    def collect(self) -> dict[int, Tensor]:
        "Take away every gradient that is zero, unless that has been done, and return those that are still to be had."
        if self._lent is None:
            held = [
                each
                for each in self.weights()
                if each.grad is not None and each.requires_grad and not each.grad.is_sparse
            ]
            gradients: list[Any] = [each.grad for each in held]
            parts = (
                [part for part in map(local_part, gradients) if part.numel()]
                if held and is_sharded(held[0])
                else gradients
            )
            is_zero = not parts or not torch.stack([each.to(parts[0].device) for each in lengths_of(parts)]).any()
            self._lent = held * is_zero
            self.zeros = dict(zip(map(id, self._lent), gradients, strict=False))
            for weight in self._lent:
                weight.grad = None
        return self.zeros

    def take_back(self, zeros: dict[Tensor, Tensor | None]) -> None:
        "Keep those of the `zeros` that were lent, since no real gradient has been added to them."
        self.zeros |= {id(weight): own for weight in self._lent or () if (own := zeros.get(weight)) is not None}

    def give_back(self) -> None:
        "Give zeros to the weights that have got no gradient since. fastai's step moves those, and skips any with None."
        for weight in self._lent or ():
            if weight.grad is None:
                weight.grad = self.zeros[id(weight)] if id(weight) in self.zeros else torch.zeros_like(weight)
        self.zeros, self._lent = {}, None


class Watcher:
    "Is shown each piece's backward pass through the whole model. This base class does nothing."

    def begin(self) -> None:
        "Take note that the sums start from zero."

    def piece(self, samples: int) -> AbstractContextManager[None]:
        return nullcontext()

    def scaled(self, factor: Count) -> None:
        "Take note that the sums have been multiplied by `factor`."


class GradientSums:
    "The sums of the gradients of the `weights`, over about so many backward `passes`."

    def __init__(self, weights: Sequence[Tensor], spare: Spare, passes: float, watcher: Watcher) -> None:
        self.weights, self._hooks, self._watcher = weights, _hook_registries(weights), watcher
        # A hook must not be called for a weight that no piece has used, so there None must stay None.
        zeros = spare.collect()
        self.sums = [
            None if hooks else zeros.pop(id(each), None) for each, hooks in zip(weights, self._hooks, strict=True)
        ]
        self._halves = HalfSums(weights, passes)
        watcher.begin()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        "Within this block a backward pass adds to the sums, and calls no hook on the weights."
        earlier = [each.grad for each in self.weights]
        for weight, own in zip(self.weights, self.sums, strict=True):
            weight.grad = own
        try:
            with _emptied(chain.from_iterable(self._hooks)):
                yield
                self._halves.finish()
        finally:
            self.sums = [each.grad for each in self.weights]
            for weight, own in zip(self.weights, earlier, strict=True):
                weight.grad = own

    def add(self, go_backward: Callable[[], Any], samples: int) -> None:
        "Make one piece's backward pass. Call this while `collecting`."
        self._halves.before_backward()
        with self._watcher.piece(samples):
            go_backward()

    def start_again(self) -> None:
        "Make the sums zero. Call this while `collecting`."
        self._halves.forget()
        if gradients := [local_part(each.grad) for each in self.weights if each.grad is not None]:
            zero_all(gradients)
        self._watcher.begin()

    def scale(self, factor: Count) -> None:
        if (isinstance(factor, Tensor) or factor != 1) and (found := [each for each in self.sums if each is not None]):
            multiply_all(list(map(local_part, found)) if any(map(is_sharded, found[:1])) else found, factor)
        self._watcher.scaled(factor)

    def take(self) -> dict[Tensor, Tensor | None]:
        "Return the sums, and let go of them, so that autograd can put them into `.grad` without a copy."
        sums, self.sums = self.sums, []
        return dict(zip(self.weights, sums, strict=True))

    def hand_over(self) -> None:
        "Add the sums to `.grad`, and call each hook once, as one backward pass would."
        sums, self.sums = self.sums, []
        for weight, own, hooks in zip(self.weights, sums, self._hooks, strict=True):
            if own is not None and weight.requires_grad and (hooks or weight.grad is not None):
                torch.autograd.backward(weight, own)
            elif own is not None and weight.requires_grad:
                weight.grad = own
