"""Weigh each piece's loss as it comes, and work out at the end what that has missed"""

import math
from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from fastai_accum.batch.rows import Batch
from fastai_accum.core.guessing import expected_count
from fastai_accum.loss.reading import Reading, RecordedLoss, Unsettled
from fastai_accum.loss.terms import Count, counts_of, nonzero
from fastai_accum.utils.devices import autocast_dtype
from fastai_accum.utils.tolerances import tolerance, wide_dtype
from fastai_accum.utils.trials import is_due

if TYPE_CHECKING:
    from fastai_accum.core.router import Router


class OneCount:
    "The weights of a loss that is known to be one sum or one mean. They are found without waiting for the device."

    is_recorded = False

    def __init__(self, router: "Router", pieces: float) -> None:
        self._router, self._pieces = router, pieces
        self._counts: list[Count | None] = []
        self._expected: Count | None = None

    def weight(self, loss: Tensor, piece: Batch) -> Count | None:
        "Return what this piece's `loss` is to go backward with."
        if not (counts := counts_of(loss) if loss.requires_grad else [0]):
            raise Unsettled("it is no sum or mean")
        own = counts[0].to(wide_dtype(loss)) if isinstance(counts[0], Tensor) else counts[0]
        if own is None:
            self._counts.append(None)
            return float(not self._router.is_spare)
        self._counts.append(count := own * (not self._router.is_spare))
        if self._expected is None:
            self._expected = self._router.agreed(expected_count(own, piece) * self._pieces)
        return count / self._expected

    def settle(self) -> tuple[Count | None, list[list[Count]]]:
        "Return the factor for the sums, or None if the pieces must run again, and each piece's true weights."
        replicas, counts = self._router.replicas, [each for each in self._counts if each is not None]
        own: Count = sum(counts)
        if replicas.count > 1 or self._router.engine.device.type == "cpu":
            found = replicas.exchange((float(own), self._expected and float(self._expected)))
            own, expected = sum(count for count, _ in found), next(filter(None, (each for _, each in found)), None)
            self._expected = float(self._expected or expected) if expected else None
        if self._expected is None:
            return 1, [[float(not self._router.is_spare)]] * len(self._counts)
        return self._expected / nonzero(own), [
            [(count or 0 if not isinstance(count, Tensor) else count) / nonzero(own)] for count in self._counts
        ]


class ReadCounts:
    "The weights of a loss of the user's, from a `Reading` of each piece's real call."

    is_recorded = True

    def __init__(self, router: "Router", pieces: float) -> None:
        self._router, self._pieces = router, pieces
        self.readings: list[Reading] = []
        self._used: list[float | None] = []  # None for a piece that has not gone backward
        self._first: Reading | None = None
        self._unit = 1.0
        self._doubt: str | None = None
        self._proved: set[Hashable] = set()  # in this update

    @property
    def may_repeat(self) -> bool:
        "Whether the pieces may have to run again, since the loss has several terms or is not known yet."
        return self._first is None or len(self._first.terms) + self._first.has_fixed_term > 1

    def weight_from(self, recorded: RecordedLoss, loss: Tensor, piece: Batch, given: Batch) -> Count | None:
        "Return what this piece's `loss` is to go backward with, or None if that must wait. `given` is all that it got."
        router = self._router
        try:
            reading = recorded.read(loss, piece, router.engine.ignored_target)
            # A term that is 0 proves nothing, so it is proved again where it is not.
            if (
                router.is_exact
                and any(term.by for term in reading.terms)
                and (key := (recorded.signature(), *(term.is_empty for term in reading.terms))) not in self._proved
            ):
                self._proved.add(key)
                router.proofs[key] += 1
                if is_due(router.proofs[key]):
                    recorded.prove(given, max(reading.tolerance, tolerance(autocast_dtype(router.engine.device)).loss))
        except Unsettled as doubt:
            self._doubt, reading = str(doubt), Reading([], {}, {}, False, piece.samples, piece.chunks, 0)
            router.proofs.clear()
            if router.is_exact and router.replicas.count == 1:
                raise
        self.readings.append(reading)
        self._used.append(0.0 if router.is_spare else self._used_weight(reading, loss))
        return self._used[-1]

    def _used_weight(self, reading: Reading, loss: Tensor) -> float | None:
        if self._doubt:
            return reading.samples / self.readings[0].samples / self._pieces
        if not (live := [(index, term.by) for index, term in enumerate(reading.terms) if term.by]):
            return 0.0
        if self._first is None:
            self._first = reading
            self._unit = float(self._router.agreed(live[0][1] * self._pieces)) / live[0][1]
        if not self.may_repeat:
            return live[0][1] / cast(float, self._first.terms[0].by) / self._unit
        firsts = dict(enumerate(term.by for term in self._first.terms))
        ratios = [by / (firsts.get(index) or math.nan) for index, by in live]
        is_mixed = len(set(self._router.weights.are_sums.get(len(reading.terms), ())) - {None}) > 1
        is_alike = all(math.isclose(each, ratios[0], rel_tol=reading.tolerance) for each in ratios)
        return (
            ratios[0] / self._unit if is_alike and not is_mixed and None not in self._used and loss.isfinite() else None
        )

    def settle(self) -> tuple[Count | None, list[list[Count]]]:
        "Return the factor for the sums, or None if the pieces must run again, and each piece's true weights."
        router = self._router
        everyones = router.replicas.exchange(
            ([] if router.is_spare else list(zip(self.readings, self._used, strict=True)), self._doubt)
        )
        readings, used = ([pair[side] for own, _ in everyones for pair in own] for side in (0, 1))
        try:
            if doubt := next(filter(None, (each for _, each in everyones)), None):
                raise Unsettled(doubt)
            weights = router.weights.of_pieces(readings)
        except Unsettled:
            if router.is_exact or (doubt and None in used):
                raise
            shares = [each.samples for each in readings] if None in used else used
            weights = [
                [share / (sum(shares) or 1)] * max(1, len(each.terms))
                for share, each in zip(shares, readings, strict=True)
            ]
        ends = list(accumulate((len(own) for own, _ in everyones), initial=0))
        factors = [
            _factor(readings[start:stop], used[start:stop], weights[start:stop]) for start, stop in pairwise(ends)
        ]
        has_fixed_share = not any(each.has_fixed_term for each in readings) or math.isclose(
            sum(x[0] for x in weights), 1, rel_tol=1e-4
        )
        own = weights[ends[router.replicas.rank] : ends[router.replicas.rank + 1]] or [[0.0]] * len(self.readings)
        self.samples = sum(each.samples for each in readings)
        if None in factors or not has_fixed_share:
            return None, cast(Any, own)
        return factors[router.replicas.rank] or next(filter(None, factors), 1.0), cast(Any, own)


def _factor(readings: list[Reading], used: list[Any], weights: list[list[float]]) -> float | None:
    "Return the one number that turns the `used` weights into the true ones: 0 if any will do, and None if none does."
    if None in used:
        return None
    found = [
        (true / weight, reading.tolerance)
        for reading, weight, own in zip(readings, used, weights, strict=True)
        for term, true in zip(reading.terms or cast(Any, [None]), own, strict=False)
        if weight and (term is None or (term.by and (true or not term.is_empty)))
    ]
    return (
        (found[0][0] if found else 0.0)
        if all(math.isclose(x, found[0][0], rel_tol=allowed + 1e-12) for x, allowed in found)
        else None
    )
