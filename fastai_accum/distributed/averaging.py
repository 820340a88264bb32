"""One all-reduce for each update"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastai_accum.model.wrappers import find_wrapper, passing_through, wrap_again
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.replicas import Replicas


class _Touch(torch.autograd.Function):
    "Reaches the parameters in backward, and adds nothing to their gradients."

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Touching(nn.Module):
    "Takes the place of `model` in its wrapper, which looks there for the buffers to send round."

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, groups: list[list[Tensor]]) -> Tensor | None:
        touches: list[Tensor] = [_Touch.apply(*group) for group in groups]
        return torch.stack([each.to(touches[0]) for each in touches]).sum() if touches else None


class Averaging:
    "Averages gradients over the `replicas`, through their `DistributedDataParallel` wrapper."

    def __init__(self, wrapper: Any, replicas: Replicas) -> None:
        self.wrapper, self.replicas = wrapper, replicas
        self._ordered: list[Tensor] = []  # the parameters whose order the wrapper has seen

    def _inside(self) -> list[Tensor]:
        return [parameter for parameter in self.wrapper.parameters() if parameter.requires_grad]

    def _touch(self, groups: list[list[Tensor]]) -> Any:
        wrapper, model = self.wrapper, self.wrapper.module
        wrapper.module = _Touching(model)
        try:
            with swapped(wrapper, require_forward_param_sync=True), torch.enable_grad():
                return DistributedDataParallel.forward(wrapper, groups)
        finally:
            wrapper.module = model

    def finish(self, parameters: list[Tensor]) -> None:
        "Average the gradients of the `parameters`, and send the first process's buffers round."
        inside = self._inside()
        known = set(inside)
        outside = [each for each in parameters if each.requires_grad and each not in known]  # such as a loss's own
        unused = self._fill_gaps(inside + outside)
        if inside:
            wrap_again(self.wrapper)
            # The wrapper orders its buckets by its first backward pass. One by one, they come last layer first.
            is_first, self._ordered = set(self._ordered) != known, inside
            self._touch([[each] for each in inside] if is_first else [inside]).backward()
        for parameter in outside:
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad.div_(self.replicas.count), group=self.replicas.group)
        for parameter in unused:
            parameter.grad = None  # not zero: fastai's step moves every parameter that has a gradient tensor

    def _fill_gaps(self, trained: list[Tensor]) -> list[Tensor]:
        "Give each parameter a gradient, as dense or sparse as on the other processes. Return those that none has used."
        layouts = self.replicas.exchange([None if each.grad is None else each.grad.is_sparse for each in trained])
        unused, sparse = [], {each.weight for each in self.wrapper.modules() if getattr(each, "sparse", False)}
        for parameter, *is_sparse in zip(trained, *layouts, strict=True):
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if any(is_sparse) or parameter in sparse else zeros
            if all(each is None for each in is_sparse):
                unused.append(parameter)
        return unused


@contextmanager
def averaging_on_demand(model: nn.Module, replicas: Replicas) -> Iterator[Averaging]:
    "Hold back the all-reduce of the wrapper around `model`."
    static_graph = (wrapper := find_wrapper(model)).static_graph
    wrap_again(wrapper, static_graph=False)  # it would count our micro-batches' passes, and then never reduce
    try:
        with passing_through(model):
            yield Averaging(wrapper, replicas)
    finally:
        wrap_again(wrapper, static_graph=static_graph)  # layers may have thawed
