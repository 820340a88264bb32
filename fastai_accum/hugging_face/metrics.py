"""Show fastai's metrics the labels that the loss gets"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from fastai.learner import AvgMetric, Learner
from torch import Tensor, nn

from fastai_accum.core.callback import engine_of
from fastai_accum.hugging_face.keywords import skipped_labels
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX, is_stock, loss_setting
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.attributes import overridden, swapped
from fastai_accum.utils.fastai_private import SPLIT
from fastai_accum.utils.snapshot import leaving_no_trace

_SKIPPED: WeakKeyDictionary[nn.Module, int | None] = WeakKeyDictionary()


def shift_of_model(learn: Learner) -> int | None:
    "Return 1 if the model's own loss shifts the batch's labels, 0 if not, and None if those are not tokens."
    model, labels = unwrapped(learn.model), learn.yb[0]
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return None
    if model not in _SKIPPED:
        with engine.aside() if (engine := engine_of(learn)) else leaving_no_trace(model):
            _SKIPPED[model] = skipped_labels(model, learn.xb[0])
    return _SKIPPED[model]


def _shift(learn: Learner, has_own_loss: bool, ignored: int) -> int:
    ids, labels, shift = learn.xb[0].get("input_ids"), learn.yb[0], shift_of_model(learn)
    if shift and has_own_loss:
        return shift
    may_shift = (shift or learn.pred.shape[1] > labels.shape[1]) and not is_stock(learn.loss_func)
    is_alike = may_shift and getattr(ids, "shape", None) == labels.shape
    return int(bool(is_alike) and bool(((ids == labels) | (labels == ignored)).all()))


def _aligned_labels(learn: Learner, has_own_loss: bool) -> tuple[Tensor, int] | None:
    "Return the label for each row of the logits, and the one to ignore. None is for a batch that has no such labels."
    logits, labels = learn.pred, learn.yb[0]
    if learn.yb[1:] or not (isinstance(logits, Tensor) and isinstance(labels, Tensor)) or labels.is_floating_point():
        return None
    ignored = loss_setting(learn.loss_func, "ignore_index")
    ignored = DEFAULT_IGNORE_INDEX if ignored is None else ignored
    if (logits.ndim, labels.ndim) == (3, 2) and logits.shape[1] >= labels.shape[1]:
        shift = _shift(learn, has_own_loss, ignored)
        labels = F.pad(labels, (logits.shape[1] - labels.shape[1], shift), value=ignored)[:, shift:]
    return (labels, ignored) if logits.shape[:-1] == labels.shape else None


_MOST_POSITIONS = 256


def _average(metric: Any, learn: Learner, labels: Tensor, ignored: int) -> None:
    counted, total = (labels != ignored).nonzero(), torch.zeros((), device=labels.device)
    for part in counted.split(_MOST_POSITIONS) if len(counted) else ():
        places = part.view(-1, *[1] * (labels.ndim - 1), labels.ndim).unbind(-1)  # as many dimensions as before
        total += metric.func(learn.pred[places], labels[places]) * len(part)
    metric.total += learn.to_detach(total)
    metric.count += learn.to_detach(torch.full_like(total, len(counted)))


def _gather(metric: Any, learn: Learner, labels: Tensor, ignored: int) -> None:
    def by_samples(values: Tensor) -> Any:
        return to_detach(values.unflatten(0, labels.shape)).flatten(0, labels.ndim - 1)

    to_detach = learn.to_detach
    with swapped(learn, pred=learn.pred.flatten(0, -2), yb=(labels.flatten(),), to_detach=by_samples):
        type(metric).accumulate(metric, learn)
    is_counted = metric.targs[-1] != ignored
    metric.preds[-1], metric.targs[-1] = metric.preds[-1][is_counted], metric.targs[-1][is_counted]


def _by_sentence(metric: Any, learn: Learner, labels: Tensor, ignored: int) -> None:
    for logits, own in zip(learn.pred, labels, strict=True):
        with swapped(learn, pred=logits[own != ignored][None], yb=(own[own != ignored][None],)):
            type(metric).accumulate(metric, learn)


def _way_for(metric: Any) -> Callable[..., None] | None:
    "Return how `metric` is to be shown the labels, or None if it is not one of fastai's metrics for classes."
    from fastai import metrics  # it imports scikit-learn, which takes a second

    if type(metric) is AvgMetric:
        function = getattr(metric.func, "func", metric.func)
        return _average if function in (metrics.accuracy, metrics.error_rate, metrics.top_k_accuracy) else None
    if type(metric) is metrics.AccumMetric:
        return _gather if metric.to_np else None
    return _by_sentence if type(metric) is metrics.CorpusBLEUMetric else None


def _accumulate(metric: Any, way: Callable[..., None], has_own_loss: bool, learn: Learner) -> None:
    if aligned := _aligned_labels(learn, has_own_loss):
        way(metric, learn, *aligned)
    else:
        type(metric).accumulate(metric, learn)


@contextmanager
def counting_as_the_loss_does(learn: Learner, has_own_loss: bool) -> Iterator[None]:
    "Have fastai's own metrics among the learner's leave out ignored labels, and shift those of a causal model."

    def split(batch: Any) -> None:
        stock_split(batch)
        if learn.yb:  # now, since all the processes of a sharded model must run it together
            shift_of_model(learn)

    stock_split = getattr(learn, SPLIT)
    ways = [(metric, way) for metric in learn.metrics if (way := _way_for(metric))]
    with ExitStack() as stack:
        for metric, way in ways:
            stack.enter_context(overridden(metric, accumulate=partial(_accumulate, metric, way, has_own_loss)))
        if ways:
            stack.enter_context(overridden(learn, **{SPLIT: split}))
        yield
