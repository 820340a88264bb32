"""The four numbers that BatchNorm takes over the whole batch, gathered one micro-batch at a time"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastai_accum.loss.terms import Count, nonzero
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.replicas import Replicas

# A prior counts as so many windows, and moves by this share per window. Chosen on a small ResNet, where
# forward weights of 1 to 4 and backward weights from 2 up all came within a point of the real batch.
_FORWARD_WEIGHT, _FORWARD_MOMENTUM = 1.0, 0.5
_BACKWARD_WEIGHT, _BACKWARD_MOMENTUM = 4.0, 0.3
_RUNNING_WEIGHT = 0.25  # for running statistics, which may come from other data
_SAME_SAMPLES_WEIGHT = 2.0  # for those of the same micro-batches
ROWS_BEFORE_POOLING = 8
_POOLED, _OTHERS = -1, -2  # keys of the rows that stand for earlier micro-batches, and for the other processes


class Moments(NamedTuple):
    "The mean and biased variance, per channel, of `size` values."

    mean: Tensor
    variance: Tensor
    size: float

    def merge(self, other: "Moments") -> "Moments":
        "Return the moments of both sets of values. A negative size takes a set out."
        size = self.size + other.size
        share, gap = other.size / size, other.mean - self.mean
        spread = torch.addcmul(other.variance, gap, gap, value=1 - share)
        return Moments(torch.add(self.mean, gap, alpha=share), torch.lerp(self.variance, spread, share), size)


def pool(rows: Iterable[Moments]) -> Moments:
    "Return the moments of all the values that the `rows` stand for."
    means, variances, sizes = zip(*rows, strict=True)
    stacked = torch.stack(means)
    # Made on the device: a list of numbers would have to be sent there.
    shares = torch.cat([stacked.new_full((len(list(run)), 1), size / sum(sizes)) for size, run in groupby(sizes)])
    mean = (shares * stacked).sum(0)
    return Moments(mean, (shares * (torch.stack(variances) + (stacked - mean).square())).sum(0), sum(sizes))


class Site:
    "The statistics of one call of one layer."

    def __init__(self, running: Moments | None, keeps_rows: bool, processes: int = 1) -> None:
        self.keeps_rows, self._own_part = keeps_rows, 1 / processes  # of a window
        self._prior, self._prior_weight = running, _RUNNING_WEIGHT
        self.zeros: Tensor | None = None  # one for each channel, kept for the layer
        self._prior_sums: Tensor | None = None  # of dy and dy·x̂ over a window, without any loss scaling
        self.clear()

    @property
    def is_known(self) -> bool:
        "Return whether the prior comes from an earlier update of this fit."
        return self._prior_weight == _FORWARD_WEIGHT

    def clear(self) -> None:
        "Forget all that has been gathered in this update."
        self.rows: dict[int, Moments] = {}
        self.sum_rows: dict[int, Tensor] = {}
        self.sums: Tensor | None = None
        self.estimate: Moments | None = None
        self.held: Moments | None = None  # the window's moments, while they are taken as known
        self._sums_size = 0.0
        self._is_table = False

    def begin_replay(self) -> None:
        "Drop the prior, since the batch's own rows are all there now."
        self._is_table, self.estimate = True, self.held or pool(self.rows.values())
        self.sums = torch.stack(list(self.sum_rows.values())).sum(0) if self.sum_rows else None

    def forward(self, index: int, row: Moments, micro_batches: float) -> Moments:
        "Note the moments of piece `index`, one of about `micro_batches`, and return those to normalise it with."
        if self.held is not None:
            self.rows[index] = self.latest = row
            return self.held
        if self.estimate is None:
            self._window_size = row.size * micro_batches
            self.estimate = self._first_estimate(row)
        self.estimate, self.latest = self.estimate.merge(row), row
        if self._is_table and (old := self.rows.get(index)):
            mean, variance, size = self.estimate.merge(old._replace(size=-old.size))
            self.estimate = Moments(mean, variance.clamp(min=0), size)
        if not self.keeps_rows and len(self.rows) >= ROWS_BEFORE_POOLING and index not in self.rows:
            self.rows = {_POOLED: pool(self.rows.values())}
        self.rows[index] = row
        return self.estimate

    def _first_estimate(self, row: Moments) -> Moments:
        if self._prior is not None:
            return self._prior._replace(size=self._prior_weight * self._window_size * self._own_part)
        # Two made-up values of variance 1, so that a first micro-batch of one value is not divided by zero.
        return Moments(row.mean, torch.ones_like(row.variance), 2.0 if row.size < 8 else 0.0)

    def backward(
        self, index: int | None, sums: Tensor, size: float, loss_scale: Tensor | float
    ) -> tuple[Tensor, float]:
        "Note piece `index`'s sums of dy·x̂ and dy. Return those that stand for the whole batch's, and their count."
        if index is None:
            assert self.held is not None
            return sums * 0 if self.sums is None else self.sums, self.held.size
        old = self.sum_rows.get(index) if self._is_table else None
        if self.keeps_rows:
            self.sum_rows[index] = sums
        change = sums if old is None else sums - old
        self.sums = total = change if self.sums is None else self.sums + change
        if self._is_table:
            assert self.estimate is not None
            # The rows still to come will change much as this one has, so it counts twice.
            return total if old is None else total + change, self.estimate.size
        self._sums_size, weight = self._sums_size + size, _BACKWARD_WEIGHT * self._own_part
        if (prior := self._prior_sums) is not None:
            prior = prior * loss_scale if isinstance(loss_scale, Tensor) or loss_scale != 1 else prior
            total = torch.add(total, prior, alpha=weight)
        return total, self._sums_size + weight * self._window_size

    def take_as_prior(self) -> None:
        "Make what has been gathered the prior, for another pass over the same pieces."
        self._prior, self._prior_weight = self._as_prior(pool(self.rows.values())), _SAME_SAMPLES_WEIGHT
        self.clear()

    def _as_prior(self, window: Moments) -> Moments | None:
        return self.estimate if window.size < 8 else window  # very few values are a poor prior on their own

    def describe(self) -> dict[str, Any]:
        "Return what one update passes on to the next, for a checkpoint."
        prior = None if self._prior is None else list(self._prior)
        return {"prior": prior, "weight": self._prior_weight, "sums": self._prior_sums}

    def resume(self, state: dict[str, Any]) -> None:
        self._prior = None if state["prior"] is None else Moments(*state["prior"])
        self._prior_weight, self._prior_sums = state["weight"], state["sums"]

    def finish(self, window: Moments, to_true_scale: Tensor | float) -> None:
        "Move the priors towards a finished window whose moments are `window`."
        fullness = min(1.0, window.size / self._window_size)
        prior, share = self._prior, _FORWARD_MOMENTUM * fullness
        if prior is None or self._prior_weight != _FORWARD_WEIGHT:
            self._prior = self._as_prior(window)
        else:
            self._prior = prior._replace(size=1 - share).merge(window._replace(size=share))
        self._prior_weight = _FORWARD_WEIGHT
        if self.sums is not None:
            sums = self.sums * to_true_scale
            old = torch.zeros_like(sums) if self._prior_sums is None else self._prior_sums
            # Under float16 a gradient may overflow, which costs that update and must cost no more.
            self._prior_sums = old.lerp(sums, _BACKWARD_MOMENTUM * fullness).where(sums.isfinite(), old)
        self.clear()


def share_moments(sites: dict[Any, Site], replicas: Replicas, is_spare: bool) -> None:
    "Give each of the `sites` a row for the samples of the other processes."
    if replicas.count > 1:
        own = {key: pool(row for index, row in site.rows.items() if index != _OTHERS) for key, site in sites.items()}
        rows = {key: (torch.stack(row[:2]).cpu().numpy(), row.size) for key, row in own.items() if not is_spare}
        for key, theirs in _from_others(rows, sites, replicas).items():
            new = own[key].mean.new_tensor
            sites[key].rows[_OTHERS] = pool(Moments(new(both[0]), new(both[1]), size) for both, size in theirs)


def share_sums(sites: dict[Any, Site], replicas: Replicas, is_spare: bool, to_true_scale: Count = 1) -> None:
    "Add the backward sums of the other processes to those of the `sites`."
    if replicas.count > 1:
        rows = {
            key: [x for i, x in site.sum_rows.items() if i != _OTHERS] or tensors_in(site.sums)
            for key, site in sites.items()
        }
        own = {key: torch.stack(found).sum(0) for key, found in rows.items() if found}
        sent = {key: (each * to_true_scale).cpu().numpy() for key, each in own.items() if not is_spare}
        for key, theirs in _from_others(sent, own, replicas).items():
            sites[key].sum_rows[_OTHERS] = others = own[key].new_tensor(sum(theirs)) / nonzero(to_true_scale)
            sites[key].sums = own[key] + others


def _from_others(own: dict[Any, Any], keys: Iterable[Any], replicas: Replicas) -> dict[Any, list[Any]]:
    "Send `own` to the other processes, and return theirs by key. Arrays pickle far quicker than tensors."
    theirs = [part for rank, part in enumerate(replicas.exchange(own)) if rank != replicas.rank]
    return {key: found for key in keys if (found := [part[key] for part in theirs if key in part])}
