"""Which they are, and what their means divide by"""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from fastai.callback.mixup import MixHandler
from fastai.losses import BaseLoss, LabelSmoothingCrossEntropy
from torch import Tensor, nn

from fastai_accum.utils.torch_private import FunctionMode


def _functions(*names: str) -> set[Any]:
    return {getattr(F, name) for name in names if hasattr(F, name)}  # older releases of torch lack some


CLASS_LOSSES = _functions("cross_entropy", "nll_loss", "linear_cross_entropy")
ELEMENT_LOSSES = _functions(
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss", "hinge_embedding_loss",
    "huber_loss", "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss",
    "soft_margin_loss",
)  # fmt: skip
ROW_LOSSES = _functions(
    "cosine_embedding_loss", "ctc_loss", "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss",
    "triplet_margin_loss", "triplet_margin_with_distance_loss",
)  # fmt: skip
TORCH_LOSSES = CLASS_LOSSES | ELEMENT_LOSSES | ROW_LOSSES
DEFAULT_IGNORE_INDEX = -100

_signature = cache(inspect.signature)


def _unwrap(loss: Any) -> tuple[Any, dict[str, Any]]:
    "The loss inside fastai's wrappers and any `partial`, with the keywords bound to it."
    keywords: dict[str, Any] = {}
    while True:
        if isinstance(loss, partial):
            keywords, loss = loss.keywords | keywords, loss.func
        elif type(loss).__call__ is BaseLoss.__call__:
            loss = loss.func
        elif type(loss) is MethodType and loss.__func__ is MixHandler.lf:
            loss = vars(loss.__self__)["old_lf"]
        else:
            return loss, keywords


def is_stock(loss: Any) -> bool:
    "Return whether `loss` is torch's or fastai's own. Each of those adds up over the samples."
    inner, keywords = _unwrap(loss)
    if type(inner) is FunctionType:
        return inner in TORCH_LOSSES and "distance_function" not in keywords
    code = type(inner).forward if isinstance(inner, nn.Module) else type(inner).__call__
    return getattr(code, "__module__", None) in ("torch.nn.modules.loss", "fastai.losses")


def has_one_denominator(loss: Any) -> bool:
    "Return whether `loss` is a stock loss that is one sum or one mean."
    # With smoothing, a sample of a class whose weight is 0 has a loss, but adds nothing to the count.
    is_uncounted = loss_setting(loss, "label_smoothing") and loss_setting(loss, "weight") is not None
    return is_stock(loss) and not (is_uncounted or isinstance(_unwrap(loss)[0], LabelSmoothingCrossEntropy))


def ignored_target(loss: Any) -> int:
    "Return the target value that `loss` leaves out."
    return DEFAULT_IGNORE_INDEX if (own := loss_setting(loss, "ignore_index")) is None else int(own)


def loss_setting(loss: Any, name: str) -> Any:
    "A loss's `reduction` or `ignore_index`, or None if it does not say."
    inner, keywords = _unwrap(loss)
    if name in keywords:
        return keywords[name]
    if inspect.isfunction(inner) and inner in TORCH_LOSSES:
        return getattr(_signature(inner).parameters.get(name), "default", None)
    return getattr(inner, name, None)


def loss_modules(loss: Any) -> list[nn.Module]:
    "The modules that hold a loss's buffers and parameters."
    inner, _ = _unwrap(loss)
    return [inner] if isinstance(inner, nn.Module) else []


class CountingLabels(FunctionMode):
    "While it is entered, this notes which labels the latest cross-entropy has counted."

    counted: Tensor | None = None

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self.counted = args[1] != kwargs["ignore_index"]
        return func(*args, **kwargs)
