"""Turn a loss into a mean over tokens"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from torch import Tensor

from fastai_accum.core.callback import WindowCallback, engine_of
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.core.summed_loss import with_graph
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX, ELEMENT_LOSSES, CountingLabels, is_stock, loss_setting
from fastai_accum.loss.terms import Count, declare, nonzero, terms_behind
from fastai_accum.model.outputs import Added
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.messages import whole_number
from fastai_accum.utils.nests import leaves_in, map_tensors, tensors_in
from fastai_accum.utils.tolerances import wide_dtype

_MEANS, _SUMS = {Tensor.mean, torch.mean}, {Tensor.sum, torch.sum}
_DIVISIONS = {Tensor.div, Tensor.__truediv__, torch.div, Tensor.div_, Tensor.__itruediv__}


class _LeavingOutPadding(CountingLabels):
    "While it is entered, a sum or a mean of the targets' losses leaves out those that are ignored."

    counted: Tensor

    def __init__(self, counted: Tensor, told: int | None, is_stock: bool) -> None:
        super().__init__()
        self.counted, self._told, self._is_stock = counted, told, is_stock
        self.has_ratio = False  # whether the loss has divided by a tensor, which is then its own count

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and self._told is not None:
            _check_ignored(self._told, kwargs["ignore_index"])
            # A loss of the user's own may have renumbered its targets.
            kwargs = kwargs | {"ignore_index": self._told} if self._is_stock else kwargs
        elif func in ELEMENT_LOSSES and kwargs.get("reduction") in ("mean", "sum"):
            elements = func(*args, **kwargs | {"reduction": "none"})
            return (
                self._reduced(elements, kwargs["reduction"] == "mean")
                if self._fits(elements)
                else func(*args, **kwargs)
            )
        elif func in _MEANS | _SUMS and not (args[1:] or kwargs) and args[0].requires_grad and self._fits(args[0]):
            return self._reduced(args[0], func in _MEANS)
        self.has_ratio |= func in _DIVISIONS and isinstance(args[1], Tensor) and not (args[0].ndim or args[1].ndim)
        return super().call(func, args, kwargs)

    def _fits(self, elements: Tensor) -> bool:
        is_flat = elements.shape == (self.counted.numel(),)
        return not isinstance(elements, Deferred) and (
            is_flat or elements.shape[: self.counted.ndim] == self.counted.shape
        )

    def _reduced(self, elements: Tensor, is_mean: bool) -> Tensor:
        by_target = elements.reshape(self.counted.numel(), -1)
        summed = by_target.where(self.counted.reshape(-1, 1), 0).sum(dtype=wide_dtype(elements))
        self.has_ratio |= is_mean
        if not is_mean:
            return summed
        return declare(summed / (nonzero(tokens := self.counted.sum(dtype=summed.dtype)) * by_target.shape[1]), tokens)


def _check_ignored(told: int | None, own: int | None) -> None:
    if told is not None and own not in (None, DEFAULT_IGNORE_INDEX, told):
        raise Refusal(
            f"TokenNormalize has ignore_index={told}, but the loss ignores {own}. "
            "Make them equal, or use TokenNormalize() to read it from the loss."
        )


def _as_token_mean(loss: Tensor, seen: _LeavingOutPadding, rows: int) -> tuple[Tensor, Count]:
    "Return `loss` as a mean over the tokens, and what it divides by."
    tokens, terms = seen.counted.sum(dtype=wide_dtype(loss)), terms_behind(loss.grad_fn) if loss.grad_fn else []
    if terms is None:  # the user says that it is one
        return declare(loss, tokens), tokens
    if terms and all(term.count is None for term in terms):
        return declare(loss / nonzero(tokens), tokens), tokens
    if len(terms) != 1:
        return loss, tokens
    node, count = terms[0].node, cast(Count, terms[0].count)
    if node.name().startswith("Sum") and not seen.has_ratio:  # Python has given the divisor
        is_count = float(count) in (rows, seen.counted.numel(), float(tokens))
        return declare(loss * (count if is_count else 1) / nonzero(tokens), tokens), tokens
    if node.name().startswith("Mean") and float(count) % float(nonzero(tokens)):
        raise Refusal(
            "The loss is neither a sum nor a mean over tokens, so TokenNormalize cannot make them weigh the same. Have "
            "your loss function return the sum of its token losses, or remove TokenNormalize."
        )
    return declare(loss, count := count * (tokens > 0)), count


class TokenNormalize(WindowCallback):
    "Average the loss over all the tokens of an update, and of the validation set, not counting padding."

    _stateattrs = ("_tokens",)
    _tokens: Count = 0  # in the batch that is running

    def __init__(
        self,
        ignore_index: int | None = None,  # The target value that marks padding; None reads it from the loss
    ) -> None:
        self._ignore_index = None if ignore_index is None else whole_number("ignore_index", ignore_index, least=None)

    def _setup(self, is_fit: bool) -> Setup:
        _check_ignored(self._ignore_index, loss_setting(self.learn.loss_func, "ignore_index"))
        return Setup(
            ignored=self._ignore_index,
            is_per_token=True,
            around_loss=(self._per_token,),
            shown_weight=lambda _: self._tokens,
        )

    def before_batch(self) -> None:
        self._tokens = 0

    def _per_token(self, loss_func: Any, pred: Any, *yb: Any) -> Tensor:
        learn, engine, targets = self.learn, cast(Engine, engine_of(self.learn)), tensors_in(yb)[0]
        seen = _LeavingOutPadding(targets != engine.ignored_target, self._ignore_index, is_stock(engine.own_loss))
        if loss_setting(engine.own_loss, "reduction") == "none" and not learn.training:
            return cast(Tensor, loss_func(pred, *yb))  # for `get_preds(with_loss=True)`
        has_graph = torch.is_grad_enabled()
        with torch.enable_grad():  # in validation too, only a graph tells a sum from a mean
            with seen:
                loss = loss_func(pred if has_graph else map_tensors(with_graph, pred), *yb)
            loss, count = _as_token_mean(loss, seen, len(targets))
        self._tokens = self._tokens + (count if loss.requires_grad else self._count_of_models_loss(engine, count))
        return loss if has_graph else loss.detach()

    def _count_of_models_loss(self, engine: Engine, tokens: Count) -> Count:
        "Return what the model's own loss divides by. Its test has shown whether it leaves out each row's first label."
        batch = engine.router.read(tuple(self.learn.xb), tuple(self.learn.yb), None)
        with torch.no_grad():
            numbers = [each for each in leaves_in(engine.router.tested(batch).verdict.axes) if isinstance(each, Added)]
        return (numbers and numbers[0].count_of and numbers[0].count_of(batch)) or tokens

    def _for_reference(self, batches: int) -> Callback:
        return TokenNormalize(self._ignore_index)
