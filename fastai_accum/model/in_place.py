"""A linear layer and an embedding whose backward pass writes straight into `.grad`"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_accum.utils.attributes import is_ours, overridden
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import autocast_dtype
from fastai_accum.utils.graphs import TrueGradient
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    FunctionMode,
    accumulator_hooks,
    backward_fills_grad,
    gradient_hooks,
    has_backward_hook,
    is_sharded,
    is_transforming,
    saving_hooks,
)


def _destination(weight: Tensor) -> Tensor | None:
    "The weight's `.grad`, if all that autograd would do with a gradient is to add it there."
    is_plain = weight.is_leaf and backward_fills_grad() and not torch.is_grad_enabled()
    with DisableTorchFunction(), torch.enable_grad():
        on_node = (hook for hooks in accumulator_hooks([weight])[0] for hook in hooks.values())
        if not is_plain or any(gradient_hooks(weight)) or not all(map(is_ours, on_node)):
            return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad if weight.grad.layout == torch.strided and not weight.grad.requires_grad else None


def flipped_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    "Apply a linear layer whose weight is stored with its inputs first, as GPT-2's are."
    return torch.addmm(bias, x, weight)


_BLOCK = 2**21  # elements


class _Product(TrueGradient):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, cast: Tensor, call: Any) -> Any:
        ctx.weight, ctx.is_flipped = weight, call is flipped_linear
        ctx.save_for_backward(x if weight.requires_grad else None, cast)
        return call(x, cast, bias).detach()  # a view could not be changed in place afterwards

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, cast), (of_x, of_weight, of_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        cast = ctx.weight.to(cast.dtype) if torch.is_grad_enabled() else cast
        rows, for_weight = gradient.reshape(-1, gradient.shape[-1]), None
        if of_weight and ctx.weight.requires_grad:  # it may have been frozen since
            inputs = x.reshape(-1, x.shape[-1])
            left, right = (inputs.T, rows) if ctx.is_flipped else (rows.T, inputs)
            if (total := _destination(ctx.weight)) is None:
                for_weight = left @ right
            elif total.dtype == rows.dtype:
                total.addmm_(left, right)
            else:
                # A product of another type needs room, and on a CPU a copy too. A GPU would wait for each part.
                step = max(1, _BLOCK // total.shape[1]) if total.device.type == "cpu" else len(total)
                for part, own in zip(total.split(step), left.split(step), strict=True):
                    part.add_(own @ right)
        for_x = gradient @ (cast.T if ctx.is_flipped else cast) if of_x else None
        return for_x, for_weight, rows.sum(0) if of_bias else None, None, None


def autocast_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    "Return the operands as autocast would hand them to a product. The weight comes without a graph."
    dtype = autocast_dtype(x.device)

    def lowered(tensor: Tensor) -> Tensor:
        return tensor if dtype is None or tensor.dtype == torch.float64 else tensor.to(dtype)

    return lowered(x), lowered(weight.detach()), None if bias is None else lowered(bias)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, cast: Tensor, call: Any = F.linear) -> Tensor:
    "`call(x, cast, bias)`, where `cast` has the values of `weight`."
    result: Tensor = _Product.apply(x, weight, bias, cast, call)
    return result


class _Lookup(TrueGradient):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.weight, ctx.padding_idx = weight, padding_idx
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight, padding_idx).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.weight.requires_grad:
            return None, None, None
        ids, rows = ctx.saved_tensors[0].flatten(), gradient.reshape(-1, gradient.shape[-1])
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((ids == ctx.padding_idx % len(ctx.weight))[:, None], 0)
        if (total := _destination(ctx.weight)) is None:
            return None, torch.zeros_like(ctx.weight).index_add_(0, ids, rows), None
        total.index_add_(0, ids, rows)
        return None, None, None


def lookup(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    result: Tensor = _Lookup.apply(ids, weight, padding_idx)
    return result


class _Exchange(FunctionMode):
    "Stands in for the `forward` of one layer."

    def __init__(self, layer: nn.Module, replace: Callable[..., Tensor | None]) -> None:
        super().__init__()
        self._forward, self._replace = layer.forward, replace

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_transforming():
            return self._forward(*args, **kwargs)
        self._saving = saving_hooks()
        with self:
            return self._forward(*args, **kwargs)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A checkpoint within the layer would recompute without us, and save other tensors.
        is_ours = func in (F.linear, torch.addmm, F.embedding) and saving_hooks() == self._saving
        if is_ours and (result := self._replace(func, *args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def exchanging(layer: nn.Module, replace: Callable[..., Tensor | None]) -> AbstractContextManager[None]:
    "`replace(func, *args, **kwargs)` gives the result of the layer's product or lookup, or None to leave it."
    return overridden(layer, forward=partial(_Exchange.forward, _Exchange(layer, replace)))


def are_plain(x: Any, weight: Any, bias: Any = None, *others: Any) -> bool:
    "Whether these are the operands of an ordinary layer."
    if others or type(x) is not Tensor or type(weight) is not nn.Parameter or x.is_nested or x.is_meta:
        return False
    is_dense = x.layout == weight.layout == torch.strided and weight.is_floating_point() and weight.ndim == 2
    return is_dense and x.numel() > 0 and (bias is None or (type(bias) in (Tensor, nn.Parameter) and bias.ndim == 1))


def _in_place(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    args = (*args[1:], args[0]) if func is torch.addmm and args else args
    if len(args) < 2 or not (torch.is_grad_enabled() and are_plain(*args) and args[1].requires_grad):
        return None
    x, weight, bias = args[0], args[1], next(iter(args[2:]), None)
    if func is F.embedding:
        is_usual = kwargs["max_norm"] is None and not (kwargs["scale_grad_by_freq"] or kwargs["sparse"])
        # Half precision would lose a frequent token's sum, which torch's own kernel takes in float32.
        return lookup(x, weight, kwargs["padding_idx"]) if is_usual and weight.itemsize >= 4 else None
    if kwargs:
        return None
    x, lowered, bias = autocast_operands(x, weight, bias)
    return product(x, weight, bias, lowered, F.linear if func is F.linear else flipped_linear)


LEAST_BYTES = {"cpu": 2**20}
_ON_ACCELERATORS = 2**25


def can_be_exchanged(model: nn.Module) -> bool:
    "Copies of a layer on other devices would call the original's `forward`, and a compiler makes its own kernels."
    return not any(
        isinstance(each, nn.DataParallel | torch.jit.ScriptModule) or is_a(each, "OptimizedModule")
        for each in model.modules()
    )


@contextmanager
def gradients_in_place(model: nn.Module) -> Iterator[None]:
    def is_large(weight: Tensor) -> bool:
        least = LEAST_BYTES.get(weight.device.type, _ON_ACCELERATORS)
        is_plain = type(weight) is nn.Parameter or is_sharded(weight)  # the layer will meet a gathered one
        return is_plain and weight.ndim == 2 and weight.numel() * weight.itemsize >= least

    with ExitStack() as stack:
        for layer in model.modules() if can_be_exchanged(model) else ():
            is_plain = next(layer.children(), None) is None and not has_backward_hook(layer)
            if is_plain and any(map(is_large, layer.parameters())):
                stack.enter_context(exchanging(layer, _in_place))
        yield
