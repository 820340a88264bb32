"""Running a loop in chunks"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from fastcore.basics import noop
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastai_accum.loss.terms import total
from fastai_accum.model.recompute import Recomputed
from fastai_accum.utils.devices import active_autocasts
from fastai_accum.utils.graphs import nodes_behind
from fastai_accum.utils.messages import AccumulationWarning, whole_number
from fastai_accum.utils.nests import map_tensors, tensors_in
from fastai_accum.utils.torch_private import FunctionMode, graph_number, next_graph_number
from fastai_accum.utils.trials import runs_plainly

Step: TypeAlias = Callable[[Any, int], tuple[Any, Tensor]]


def _run_steps(step: Step, times: range, state: Any) -> tuple[Tensor, Any]:
    losses = []
    for time in times:
        result = step(state, time)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Tensor) or result[1].ndim:
            raise ValueError("step must return (state, loss), where loss is a scalar tensor.")
        state, loss = result
        losses.append(loss)
    return total(losses), state


def _recomputing(step: Step, state: Any, chunks: list[range], cut: Callable[[Any], Any] = noop) -> tuple[Tensor, Any]:
    with_buffers: list[nn.Module] = []

    def note(module: nn.Module, _: Any) -> None:
        if module._buffers and module not in with_buffers:
            with_buffers.append(module)

    recomputed, losses = Recomputed(with_buffers, compares_always=True), []
    for times in chunks:
        run = partial(_run_steps, step, times)
        # The first chunk shows whose buffers must not move twice. Backward needs the last chunk first, so it is kept.
        with nn.modules.module.register_module_forward_pre_hook(note) if times is chunks[0] else nullcontext():
            loss, state = run(state) if times is chunks[-1] else recomputed(run, state)
        state = cut(state)
        losses.append(loss)
    return total(losses), state


class _Boundary(FunctionMode):
    "Swaps each tensor with a history from before the loop for a leaf, so that a chunk's backward stops there."

    def __init__(self) -> None:
        super().__init__()
        self.start = next_graph_number()
        self.leaf_of: dict[Tensor, Tensor] = {}
        self.saw_float16 = False

    def is_older(self, node: Any) -> bool:
        return node is not None and graph_number(node) < self.start

    def cut(self, state: Any) -> Any:
        "Return `state` without its graph. What it only passes along, such as the encoder's output, keeps its own."
        return map_tensors(
            lambda each: each if each.grad_fn is None or self.is_older(each.grad_fn) else each.detach(), state
        )

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        if not isinstance(value, Tensor) or not self.is_older(value.grad_fn):
            return value
        if value not in self.leaf_of:
            self.leaf_of[value] = value.detach().requires_grad_()
        return self.leaf_of[value]

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*map(self._swap, args), **{name: self._swap(value) for name, value in kwargs.items()})
        self.saw_float16 |= isinstance(result, Tensor) and result.dtype == torch.float16 and result.requires_grad
        return result


class _KnownGradients(torch.autograd.Function):
    "A loss whose gradients have been worked out already, up to the caller's scaling."

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)


def _truncating(step: Step, state: Any, chunks: list[range]) -> tuple[Tensor, Any]:
    boundary, summed = _Boundary(), None
    gradients: dict[Tensor, Tensor] = {}

    for times in chunks:
        torch.clear_autocast_cache()  # a cached cast belongs to another chunk's graph
        with boundary:
            loss, state = _run_steps(step, times, state)
        nodes = nodes_behind(loss.grad_fn, stop_at=boundary.is_older)
        if any(map(boundary.is_older, nodes)):
            raise ValueError(
                "step hands a tensor from before the loop straight to a custom Function or to compiled code, where "
                "truncate=True cannot follow it. Pass tensor.view_as(tensor) there instead."
            )
        if leaves := [node.variable for node in nodes if hasattr(node, "variable")]:
            with torch.autocast(loss.device.type, enabled=False):
                for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
                    if gradient is not None:
                        gradients[leaf] = gradients[leaf].add_(gradient) if leaf in gradients else gradient.clone()
        state, summed = boundary.cut(state), loss.detach() if summed is None else summed + loss.detach()
    torch.clear_autocast_cache()
    if boundary.saw_float16:
        message = (
            "step switches to float16 by itself, so truncate=True went backward before the loss could be scaled, and "
            "small gradients may be lost. Enter autocast around unroll, or give a float16 state."
        )
        warnings.warn(message, AccumulationWarning, stacklevel=3)
    source_of = {leaf: source for source, leaf in boundary.leaf_of.items()}
    return _KnownGradients.apply(
        summed, list(gradients.values()), *(source_of.get(leaf, leaf) for leaf in gradients)
    ), state


def _unrolled(step: Step, state: Any, chunks: list[range], truncate: bool) -> tuple[Tensor, Any]:
    if runs_plainly() or not torch.is_grad_enabled():
        return _run_steps(step, range(chunks[-1].stop), state)
    if not truncate:
        return _recomputing(step, state, chunks)
    if torch.float16 in (*active_autocasts().values(), *(each.dtype for each in tensors_in(state))):
        return _recomputing(step, state, chunks, _Boundary().cut)  # backward must wait for the loss's scale
    return _truncating(step, state, chunks)


def unroll(
    step: Step,  # `step(state, t) -> (state, loss)`. The state may be any nest of tensors
    state: Any,  # For the first step
    length: int,  # The number of steps
    *,
    chunk: int | None = None,  # Steps whose activations exist at once; by default √length
    truncate: bool = False,  # Stop the state's gradient between chunks, for flat memory and no recomputing
) -> tuple[Tensor, Any]:  # The sum of the losses, and the last state
    "Run `step` for `length` steps, keeping the activations of only a few steps at a time."
    length = whole_number("length", length)
    if truncate and chunk is None:
        raise ValueError("truncate=True needs chunk, the number of steps that the gradient reaches back. Try chunk=20.")
    size = math.ceil(math.sqrt(length)) if chunk is None else whole_number("chunk", chunk)
    chunks = [range(start, min(start + size, length)) for start in range(0, length, size)]
    return _unrolled(step, state, chunks, truncate)
