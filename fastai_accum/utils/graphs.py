"""What a tensor was computed from"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from fastai_accum.utils.torch_private import function_of, without_python_dispatch


def nodes_behind(
    node: Any,  # a tensor's `grad_fn`, or a list of them
    stop_at: Callable[[Any], bool] | None = None,
) -> dict[Any, None]:  # a set that keeps its order
    "Return `node` and every node that a backward pass would reach from it, without going past those to `stop_at`."
    found: dict[Any, None] = {}
    pending = list(node) if isinstance(node, list) else [node]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = None
            if stop_at is None or not stop_at(node):
                pending += map(operator.itemgetter(0), node.next_functions)
    return found


def may_go_backward_itself(node: Any, known: type | tuple[type, ...]) -> bool:
    "Return whether `node` may start a backward pass of its own, as any custom Function but the `known` may."
    return isinstance(node, BackwardCFunction) and not issubclass(function_of(node), known)


def forget_failed_backward() -> None:
    "Autograd holds what a backward pass has left undone until it makes the next."
    with torch.inference_mode(False), torch.enable_grad(), without_python_dispatch():
        torch.zeros((), requires_grad=True, device="cpu").clone().backward()


class TrueGradient(torch.autograd.Function):
    "A Function whose backward is the derivative of the calls in its forward, so that a trace may go by those."
