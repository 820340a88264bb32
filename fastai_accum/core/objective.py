"""The loss that is trained on, as `rescale` defines it, and the loss that is shown"""

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from fastai.learner import AvgLoss, Learner, Recorder
from torch import Tensor

from fastai_accum.core.setup import Rescale, Setup
from fastai_accum.loss.stock import is_stock, loss_setting
from fastai_accum.loss.terms import Count, declare, terms_behind, weighed
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.tolerances import wide_dtype

_ALREADY_A_MEAN = (
    'rescale="samples" is for a summed loss, but this loss is a mean and would be divided twice. '
    'Give it reduction="sum", or use rescale="auto".'
)


def read_rescale(rescale: Any) -> Rescale:
    if not callable(rescale) and rescale not in ("auto", "samples"):
        raise ValueError(f'rescale must be "auto", "samples" or a function f(pred, *yb), not {rescale!r}.')
    return cast(Rescale, rescale)


def _denominator(given: Any, loss: Tensor) -> float:
    is_number = isinstance(given, numbers.Real) or (isinstance(given, Tensor) and given.numel() == 1)
    if not is_number or not 0 <= (count := float(given.detach() if isinstance(given, Tensor) else given)) < math.inf:
        raise ValueError(f"rescale must return the loss's denominator, one number that is 0 or more, not {given}.")
    if count == 0 and loss.isfinite() and loss != 0:
        raise ValueError("rescale returned 0, but this batch has a loss. Return 0 only for a batch without targets.")
    return count


def check_loss(learn: Learner, setup: Setup) -> None:
    "Refuse a loss function that does not fit the settings."
    reduction, rescale = loss_setting(learn.loss_func, "reduction"), setup.rescale
    if rescale == "samples" and setup.is_per_token:
        raise ValueError('rescale="samples" divides by samples and TokenNormalize by tokens. Keep one of them.')
    if reduction == "none":
        raise ValueError(NOT_ONE_NUMBER)
    if rescale == "samples" and reduction in ("mean", "batchmean"):
        raise ValueError(_ALREADY_A_MEAN)
    if callable(rescale) and reduction == "sum" and is_stock(learn.loss_func):
        raise ValueError('rescale=f is for a mean, but the loss has reduction="sum". Use rescale="auto" or "samples".')


NOT_ONE_NUMBER = 'The loss is not a single number, so there is nothing to train on. Use reduction="mean" or "sum".'


def rescaled(rescale: Rescale, samples: float, loss_func: Any, pred: Any, *yb: Any) -> Tensor:
    "Return the loss as a mean over the `samples`, or marked with the count that the user's function gives."
    loss: Tensor = loss_func(pred, *yb)
    if loss.numel() != 1 or loss_setting(loss_func, "reduction") == "none":  # as for `get_preds(with_loss=True)`
        return loss
    if callable(rescale):
        count = _denominator(rescale(pred, *yb), loss)
        return declare(loss.reshape(()), count)
    terms = terms_behind(loss.grad_fn) if loss.grad_fn else None
    if terms and all(term.count is not None and not term.node.name().startswith("Sum") for term in terms):
        raise ValueError(_ALREADY_A_MEAN)
    return declare(loss.reshape(()) / samples, samples)


@contextmanager
def weighing_losses(learn: Learner, weight_of: Callable[[Learner], Count | None]) -> Iterator[None]:
    "Have `AvgLoss` and `Perplexity` weigh each batch by `weight_of` it, or by its samples where that returns None."

    def accumulate(metric: Any, learn: Learner) -> None:
        if (weight := weight_of(learn)) is None:
            AvgLoss.accumulate(metric, learn)
            return
        loss = learn.loss.detach().mean()
        metric.total += learn.to_detach(weighed(loss, weight))
        metric.count += learn.to_detach(torch.as_tensor(weight, device=loss.device).to(wide_dtype(loss)))

    with ExitStack() as stack:
        for metric in shown_metrics(learn):
            if type(metric).accumulate is AvgLoss.accumulate:
                stack.enter_context(overridden(metric, accumulate=partial(accumulate, metric)))
        yield


def shown_metrics(learn: Learner) -> list[Any]:
    "Return the learner's metrics, of which the validation loss is one."
    return [*(each.loss for each in learn.cbs if isinstance(each, Recorder)), *learn.metrics]
