"""See who reads a weight or a gradient, by the operations that really run"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from fastai_accum.model.watching import WeightWatch
from fastai_accum.utils.nests import operands
from fastai_accum.utils.torch_private import make_wrapper, no_torch_function


class MissingGradient(Tensor):
    "A placeholder for the gradient of `weight`, which calls `on_use` with any operation that needs its values."

    __torch_function__ = no_torch_function
    on_use: Callable[[Any], None]

    def __new__(cls, weight: Tensor, on_use: Callable[[Any], None]) -> "MissingGradient":
        self: MissingGradient = cast(Any, make_wrapper)(cls, weight.shape, dtype=weight.dtype, device=weight.device)
        self.on_use = on_use
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(each for each in operands([*args, *(kwargs or {}).values()]) if isinstance(each, cls))
        if func is torch.ops.aten.detach.default:
            return cls(first, first.on_use)
        first.on_use(func)
        return first


@contextmanager
def with_gradients(gradients: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    "Give each weight this gradient for the block, and then the one that it had."
    before = {weight: weight.grad for weight in gradients}
    try:
        for weight, gradient in gradients.items():
            weight.grad = gradient
        yield
    finally:
        for weight, gradient in before.items():
            weight.grad = gradient


@contextmanager
def without_gradients(weights: list[Tensor], name: str, has_stepped: bool) -> Iterator[None]:
    "Raise if the block, which runs the callback `name`, needs a gradient or spoils the backward pass to come."
    faults: list[str] = []

    def stop(fault: str) -> None:
        faults.append(fault)
        raise ValueError(f"StepInBackward cannot work with {name}, which {fault}")

    def on_use(func: Any) -> None:
        if not (has_stepped and func is torch.ops.aten.zero_.default):
            stop(_USES_GRADIENTS)

    missing = {each: MissingGradient(each, on_use) for each in weights if each.requires_grad}
    memories = [each.untyped_storage() for each in operands(weights)]
    watch = nullcontext() if has_stepped else WeightWatch(weights, on_write=lambda _: stop(_CHANGES_WEIGHTS))
    with with_gradients(missing), watch:
        yield
        if not has_stepped and any(each.grad is not own or not each.requires_grad for each, own in missing.items()):
            stop(_USES_GRADIENTS)
    if not has_stepped and memories != [each.untyped_storage() for each in operands(weights)]:
        stop(_CHANGES_WEIGHTS)
    if faults:  # the callback has caught the error
        stop(faults[0])


_USES_GRADIENTS = (
    "uses the gradients: they never exist all at once. To clip, use GradientClip. To see or change each gradient, "
    "register a hook on its parameter."
)
_CHANGES_WEIGHTS = "changes the weights before the backward pass has run. Move that code to after_step."
