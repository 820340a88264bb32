"""Comparing a learner's updates with the reference"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import starmap
from typing import cast

import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixHandler
from fastai.callback.training import BnFreeze, GradientAccumulation
from fastai.learner import Learner
from fastcore.basics import patch
from torch import Tensor

from fastai_accum.batchnorm.window_norms import WindowNorms
from fastai_accum.core.accumulate import AccumulateGradients
from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.events import LOSS_EVENTS, Events
from fastai_accum.core.loaders import for_dry_run
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.diagnose.comparison import Epoch, FirstUpdates, Reloaded, Update, epoch_of, length_of
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX, loss_setting
from fastai_accum.measure.dry_run import followers, gradient_callbacks, same_shuffle_afterwards
from fastai_accum.model.norms import batchnorm_layers
from fastai_accum.model.recurrent import recurrent_cores
from fastai_accum.model.shards import refuse_shards
from fastai_accum.model.wrappers import find_wrapper
from fastai_accum.utils.errors import Refusal, unless_out_of_memory
from fastai_accum.utils.fastai_private import distributed_trainer
from fastai_accum.utils.messages import plural
from fastai_accum.utils.snapshot import leaving_no_trace
from fastai_accum.utils.tolerances import Precision, rounds_to, tolerance


@dataclass(frozen=True, repr=False)
class AccumulationCheck:
    "What `check_accumulation` found."

    error: float  # ‖g − g_reference‖ / ‖g_reference‖ over all parameters, of the first update that is off
    exact: bool  # Below 1e-9 in float64, 1e-5 in float32, 5e-3 in TF32 or 3e-2 in half, or within the reference's noise
    causes: list[str]  # Why not, each with its fix
    compared: str  # What was compared with what
    route: str = ""  # How the batch was run, and why
    not_covered: list[str] = field(default_factory=list)  # What was not checked

    def __repr__(self) -> str:
        verdict = f"{'Exact' if self.exact else 'Not exact'}: error {self.error:.2g}, {self.compared}."
        limits = f"\nNot covered: {'; '.join(self.not_covered)}." * bool(self.not_covered)
        return "\n- ".join([f"{verdict}\n{self.route}".strip(), *self.causes]) + limits


def _error(ours: Update, reference: Update) -> float:
    gap = length_of(a.double() - b.double() for a, b in zip(ours.gradient, reference.gradient, strict=True))
    length = length_of(part.double() for part in reference.gradient)
    return gap / length if length else math.inf if gap else 0.0


class _Comparison:
    "The learner's first updates, as it is set up and under the reference."

    def __init__(self, learn: Learner, epoch: Epoch, callbacks: list[Callback]) -> None:
        self.learn, self.epoch, self.callbacks = learn, epoch, callbacks
        self.stock = [callback for callback in callbacks if isinstance(callback, GradientAccumulation)]
        self.ours = [callback for callback in callbacks if isinstance(callback, WindowCallback)]
        self.others = [callback for callback in callbacks if callback not in self.stock + self.ours]
        self.real = FirstUpdates(
            learn,
            callbacks,
            Reloaded(epoch, [[index] for index in range(len(epoch.dl))]),
            count=2,
            notes_terms=bool(self.stock),
        )
        # Stock accumulation may carry a window on into the next epoch.
        self.updates = [
            each for each in self.real.updates if not each.epoch or each.batches == self.real.updates[0].batches
        ]

    def _twins(self, batches: int) -> list[Callback]:
        return [*self.others, *filter(None, (callback._for_reference(batches) for callback in self.ours))]

    def reference(self, seed: int | None = None) -> FirstUpdates:
        "Return plain fastai's updates. With a `seed`, they are summed in another order and rounded otherwise."
        windows = [update.batches for update in self.updates if not update.epoch]
        # As many as the epoch has, so that its progress is the same.
        windows += (
            windows[:1]
            * (math.ceil(len(self.epoch.dl) / len(windows[0])) - len(windows))
            * (not self.updates[-1].epoch)
        )
        return FirstUpdates(
            self.learn,
            self._twins(1),
            Reloaded(self.epoch, windows, seed),
            len(self.updates),
            self.updates,
            rounding_seed=seed,
        )

    def other_split(self) -> FirstUpdates:
        "Return the first update in micro-batches of another size: smaller, unless they are single already."
        window = self.updates[0].batches
        if splitting := next((each for each in self.ours if isinstance(each, MicroBatch)), None):
            size = self.real.size
            callbacks = [each for each in self._twins(2) if not isinstance(each, AccumulateGradients)]
            return FirstUpdates(
                self.learn, [*callbacks, splitting._resized((size or 1) // 2 or 2)], Reloaded(self.epoch, [window])
            )
        pieces = self.epoch.in_pieces(window, self.epoch.samples(window[:1]) // 2 or 2)
        callbacks = self._twins(len(pieces))
        if not any(isinstance(each, AccumulateGradients) for each in callbacks):
            callbacks.append(AccumulateGradients(n_batches=len(pieces)))
        return FirstUpdates(self.learn, callbacks, pieces)

    def _stock_causes(self) -> list[str]:
        samples, n_acc, terms = self.epoch.samples(self.updates[0].batches), self.stock[0].n_acc, self.real.terms
        is_ratio = any(
            isinstance(x.count, Tensor) and x.count != self.epoch.samples(self.updates[-1].batches[-1:]) for x in terms
        )
        causes = [
            (samples != n_acc, f"divides by n_acc={n_acc}, but the accumulation window holds {samples} samples"),
            (any(term.count is None for term in terms), "divides a sum-reduced loss as if it were a mean"),
            (is_ratio, "weighs batches by samples, but the loss divides by unignored tokens or class weights"),
            (self._has_norms, "shows BatchNorm one small batch at a time"),
            (not terms, "averages the batches' losses, but this loss does not add up over them"),
        ]
        return [f"GradientAccumulation {cause}: use AccumulateGradients." for holds, cause in causes if holds]

    @property
    def _has_norms(self) -> bool:
        layers = batchnorm_layers(self.learn.model).values()
        return bool(layers) and not any(isinstance(each, BnFreeze) for each in self.callbacks)

    def causes(self) -> list[str]:
        "Return every known reason for which the updates may differ, each with its fix."
        engine, window = self.real.engine, self.updates[0].batches
        causes, by_splitting = self._stock_causes() if self.stock else [], "load the large batch and use MicroBatch()"
        causes += [message for topic, message in self.real.warnings.given.items() if topic == "passes"]
        if engine and self._has_norms and not cast(WindowNorms, engine.splitter.norms).options.exact:
            causes.append(
                "AccumulateBatchNorm() only estimates the large batch's statistics. For the exact update, which is "
                "slower, leave it out."
            )
        if engine and engine.setup.exact is False:
            causes.append("exact=False accepts an approximation. Leave it out.")
        if self.real.is_random or self.epoch.is_random:
            causes.append(
                "The model, the loss, a callback or the collator draws random numbers that could not be made equal, "
                "so the two runs drew different ones. That does no harm in training. Switch them off to check the rest."
            )
        if window[1:] and (recurrent_cores(self.learn.model) or "carries its state" in self.real.route):
            causes.append(f"The model carries state from one batch to the next: {by_splitting}.")
        if self.epoch.is_ragged and not causes:
            causes.append(
                "The large batch is padded or packed to another length than the small ones, and the model or the loss "
                f"depends on that. Mask the padding and pad on the right, or {by_splitting}."
            )
        return causes


def _not_covered(learn: Learner, comparison: _Comparison, has_reference: bool, lowered: Precision) -> list[str]:
    events = (*LOSS_EVENTS, "before_fit", "before_epoch", "before_batch", "after_step", "after_batch")
    acting = [each.callback for event in events for each in Events(learn).handlers(event) if each.is_users]
    mixing = [callback for callback in learn.cbs if isinstance(callback, MixHandler)]
    left_out = dict.fromkeys(type(each).__name__ for each in [*acting, *mixing] if each not in comparison.callbacks)
    has_dropout = any(isinstance(getattr(module, "p", None), float) for module in learn.model.modules())
    limits = [
        (True, "later batches and the optimizer"),
        (comparison.real.has_noise or has_dropout, "dropout and other noise, which were made equal"),
        (left_out, f"{', '.join(left_out)}, which did not run"),
        (distributed_trainer(learn) or find_wrapper(learn.model), "the other processes"),
        (
            comparison.epoch.is_joined,
            "the loader's own large batch, which could not be had, so its small ones were joined",
        ),
        (lowered, f"errors below {tolerance(lowered).update:g}, since the device rounds float32 products to {lowered}"),
        (not has_reference, "a fault that both splits share"),
    ]
    return [str(limit) for holds, limit in limits if holds]


def _likely_cause(error: float, dtypes: set[torch.dtype], lowered: Precision) -> str:
    "Return a guess at why the updates differ, for when no cause has been found."
    if lowered:
        return (
            f"The device rounds float32 products to {lowered}, which can grow through a "
            "deep model. To check the rest, set torch.backends.cudnn.allow_tf32 = False and "
            'torch.set_float32_matmul_precision("highest").'
        )
    if error < 1e-3 and torch.float32 in dtypes:
        return "Probably rounding, grown through a deep model. Check in float64, on a CPU if need be, to be sure."
    return (
        "No cause was found. Probably a layer or a callback depends on the batch size, or on the other samples in the "
        "batch. Remove your callbacks one at a time and check again. If it is a layer, split only the parts around it "
        "with MicroBatch(modules=…)."
    )


_NOISE_RUNS, _NOISE_MARGIN, _MOST_NOISE = 4, 10, 3000  # the last, over the tolerance; more is no rounding


def _explaining_noise(comparison: _Comparison, reference: FirstUpdates, error: float, allowed: float) -> float:
    "Return how far the reference differs from itself, if that can account for `error`, and otherwise 0."
    # In a deep model, rounding flips a few ReLUs, by which it grows a thousandfold in some runs and not in others.
    for seed in range(_NOISE_RUNS if error < _MOST_NOISE * allowed else 0):
        noise = max(map(_error, comparison.reference(seed).updates, reference.updates))
        if error < _NOISE_MARGIN * noise and noise < _MOST_NOISE * allowed:
            return noise
    return 0.0


def _judge(comparison: _Comparison) -> AccumulationCheck:
    epoch, real, reference = comparison.epoch, comparison.real, None
    if not comparison.updates:
        if not comparison.stock or not epoch.has(0):
            raise ValueError(
                "A whole epoch made no update, so there is nothing to check. Look at learn.dls.one_batch(): the "
                "loader may be empty, or the loss may ignore all its targets."
            )
        cause = "GradientAccumulation makes no update in a whole epoch: use AccumulateGradients."
        return AccumulationCheck(1.0, False, [cause], "against the epoch as one batch")
    with unless_out_of_memory():
        reference = comparison.reference()
    against = "one batch each" if reference else "another split, since one batch did not fit"
    lowered = rounds_to(comparison.learn.model)
    not_covered = _not_covered(comparison.learn, comparison, reference is not None, lowered)
    has_reference, reference = reference is not None, reference or comparison.other_split()
    pairs = list(zip(comparison.updates, reference.updates, strict=False))
    samples = max(epoch.samples(update.batches) for update, _ in pairs)
    dtypes = reference.dtypes | {part.dtype for part in pairs[0][1].gradient}
    errors, allowed = list(starmap(_error, pairs)), tolerance(*dtypes, lowered).update
    error = next((each for each in errors if not each < allowed), max(errors))
    if not error < allowed:
        causes = comparison.causes()
        # Half precision's own tolerance is as wide as rounding gets.
        is_open = not causes and has_reference and allowed <= tolerance("TF32").update
        if is_open and (noise := _explaining_noise(comparison, reference, error, min(allowed, 1e-5))):
            not_covered.append(
                f"errors near {noise:.1g}, by which the large batch differs from itself through rounding"
            )
        else:
            causes = causes or [_likely_cause(error, dtypes, lowered)]
    elif samples < 2:
        causes = ["An update holds a single sample, so nothing was compared. Use a larger batch size."]
    elif not any(length_of(update.gradient) for _, update in pairs):
        causes = ["The gradient is zero, so nothing was compared. If the model is frozen, call learn.unfreeze()."]
    else:
        causes = []
    compared = f"for {plural(len(pairs), 'update')} of {plural(samples, 'sample')} against {against}"
    return AccumulationCheck(error, not causes, causes, compared, real.route, not_covered)


@contextmanager
def _noting(refusals: list[str]) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        refusals.append(str(refusal))
        raise


@patch  # type: ignore[untyped-decorator]
def check_accumulation(self: Learner) -> AccumulationCheck:
    "Check that the first two updates have the real large batch's gradient. Leaves the learner as it was."
    refuse_shards(self.model, "check_accumulation")
    callbacks = [callback for callback in gradient_callbacks(self) if not isinstance(callback, MixHandler)]
    ignored, comparison = loss_setting(self.loss_func, "ignore_index"), None
    with (
        same_shuffle_afterwards(self.dls.train),
        leaving_no_trace(),
        suppress(Refusal),
        _noting(refusals := list[str]()),
    ):
        epoch = epoch_of(for_dry_run(self, self.dls.train), DEFAULT_IGNORE_INDEX if ignored is None else ignored)
        if following := followers(self):
            with suppress(AttributeError):  # one of them reads what only a real fit has, such as the recorder
                comparison = _Comparison(self, epoch, [each for each in self.cbs if each in (*callbacks, *following)])
        return _judge(comparison or _Comparison(self, epoch, callbacks))

    return AccumulationCheck(math.nan, False, refusals, "since the fit would stop before its first update")
