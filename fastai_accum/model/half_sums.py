"""Add up many gradients of bfloat16 or float16 weights, and lose no more than the large batch does"""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from fastai_accum.utils.torch_private import add_all, local_part, negated, subtract_all

MOST_PLAIN = 4  # so many gradients are added without harm


class HalfSums:
    "Of the gradients of those `parameters` that are in half precision, over about so many backward `passes`."

    def __init__(self, parameters: Iterable[Tensor], passes: float) -> None:
        self._parameters = [each for each in parameters if each.requires_grad and each.itemsize < 4]
        self._totals: list[Tensor] = []
        self._passes = 0
        self._gradients: list[Tensor | None] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []  # totals and gradients, in pieces
        if passes > MOST_PLAIN:  # now, so that a trial of one micro-batch shows their memory
            self._make_totals()

    def _make_totals(self) -> None:
        self._totals = self._totals or [torch.zeros_like(local_part(each)) for each in self._parameters]

    def _grouped(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        "Return the totals and the gradients in groups of about a sixteenth, which bounds the scratch space."
        gradients = [each.grad for each in self._parameters]
        if len(gradients) != len(self._gradients) or any(map(operator.is_not, gradients, self._gradients)):
            self._gradients, self._groups = gradients, []
            room, most = 0, max(2**16, sum(map(Tensor.numel, self._totals)) // 16)
            for total, gradient in zip(self._totals, gradients, strict=True):
                if gradient is None or gradient.is_sparse or not total.numel():
                    continue
                rows = max(1, most * len(total := torch.atleast_1d(total)) // total.numel())
                for pair in zip(total.split(rows), torch.atleast_1d(local_part(gradient)).split(rows), strict=True):
                    if (room := room - pair[0].numel()) < 0:
                        self._groups.append(([], []))
                        room = most - pair[0].numel()
                    for group, piece in zip(self._groups[-1], pair, strict=True):
                        group.append(piece)
        return self._groups

    @torch.no_grad()
    def _carry(self) -> None:
        for totals, gradients in self._grouped():
            taken = negated(totals)
            add_all(totals, gradients)
            add_all(taken, totals)
            subtract_all(gradients, taken)

    def before_backward(self) -> None:
        if self._passes >= MOST_PLAIN:
            self._make_totals()
        if self._passes and self._totals:
            self._carry()
        self._passes += 1

    def forget(self) -> None:
        "The gradients have been dropped."
        self._passes, self._gradients, self._groups = 0, [], []
        for total in self._totals:
            total.zero_()

    def finish(self, factor: float = 1) -> None:
        "Leave the whole sum in `.grad`, whose rest the caller has multiplied by `factor`. So it is rounded once."
        for totals, gradients in self._grouped() if self._totals else ():
            add_all(gradients, totals, alpha=factor)
        self._totals, self._gradients, self._groups = [], [], []
