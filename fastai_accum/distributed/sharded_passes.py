"""Split each block inside FSDP's hooks, and keep track of the parameters that were used"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from fastai_accum.core.engine import Engine
from fastai_accum.distributed.turns import Turns
from fastai_accum.model.blocks import blocks_of
from fastai_accum.model.parts import SplitPart
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.fastai_private import BACKWARD
from fastai_accum.utils.graphs import nodes_behind
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    begins_fsdp_backward,
    fsdp_state,
    hook_registries,
    local_part,
    registries,
)


def blocks_to_split(model: nn.Module) -> list[nn.Module]:
    "Return the innermost sharded modules that are more than one layer."
    units = [each for each in model.modules() if is_fully_sharded(each)]
    innermost = [each for each in units[1:] if sum(map(is_fully_sharded, each.modules())) == 1]
    blocks = [each for each in innermost if next(each.children(), None) is not None] or blocks_of(model)
    return [each for each in blocks if sum(map(is_fully_sharded, each.modules())) == is_fully_sharded(each)]


_UNITS = "fastai_accum units"  # in a graph node's metadata: the names of those that returned its result


class ShardedPasses:
    "The passes through one learner's sharded model. Each block is split inside FSDP's hooks, so it is gathered once."

    def __init__(self, turns: Turns) -> None:
        self.turns, self.model = turns, turns.model
        self.model.reshard()
        self.parameters: list[Tensor] = list(self.model.parameters())
        self._numbers = {parameter: number for number, parameter in enumerate(self.parameters)}  # gathered ones too
        self._unseen = {
            (module, name): self._numbers[parameter]
            for module in self.model.modules()
            for name, parameter in module.named_parameters(recurse=False)
        }
        self._names = {module: name for name, module in self.model.named_modules()}
        self._without_gradient, self._used = set[int](), set[int]()  # by their numbers
        self._has_gradient = False  # from an update that has not been completed

    @contextmanager
    def attached(self, engine: Engine) -> Iterator[None]:
        self.turns.before_backward = self._note_missing
        with ExitStack() as stack:
            stack.enter_context(self.turns.attached())
            for block in blocks_to_split(self.model):
                stack.enter_context(
                    _with_forward(block, SplitPart(engine.splitter, block, block.forward, is_named=True))
                )
            for unit in filter(is_fully_sharded, self.model.modules()):
                stack.enter_context(_with_forward(unit, partial(self._forward, unit, unit.forward)))
                stack.enter_context(_hooks_unseen(unit))
            backward = partial(self._backward, engine.learn, getattr(engine.learn, BACKWARD))
            stack.enter_context(overridden(engine.learn, **{BACKWARD: backward}))
            yield

    def _forward(self, unit: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for module in unit.modules() if self._unseen else ():
            for name, parameter in registries(module)[0].items():
                if (module, name) in self._unseen and local_part(parameter) is parameter:
                    self._numbers[parameter] = self._unseen.pop((module, name))
        output = forward(*args, **kwargs)
        with DisableTorchFunction():
            nodes: list[Any] = [each.grad_fn for each in tensors_in(output) if each.grad_fn]
            for node in nodes:
                node.metadata.setdefault(_UNITS, []).append(self._names[unit])
        return output

    def _note_missing(self) -> None:
        self._has_gradient = True
        self._without_gradient |= {
            n for n, each in enumerate(self.parameters) if each.requires_grad and each.grad is None
        }

    def _backward(self, learn: Any, backward: Callable[[], None]) -> None:
        nodes = nodes_behind(learn.loss_grad.grad_fn)
        if learn.loss_grad.requires_grad:
            self.turns.wait_for_backward([name for node in nodes for name in node.metadata.get(_UNITS, ()) if name])
        begins_fsdp_backward(self.model, learn.loss_grad)
        with ExitStack() as stack:
            for node in nodes if self._without_gradient else ():
                if getattr(node, "variable", None) in self._numbers:
                    stack.enter_context(node.register_hook(self._hook_for(node.variable)))
            backward()

    def _hook_for(self, gathered: Tensor) -> Callable[..., None]:
        def hook(*_: Any) -> None:
            if gathered.grad is not None:
                self._used.add(self._numbers[gathered])

        return hook

    def drop_unused_gradients(self, replicas: Replicas, is_spare: bool) -> None:
        "Take away the zeros of the parameters that no process has used. This also hears if one has given up."
        self._used = set() if is_spare else self._used  # its samples count for nothing
        # A reentrant checkpoint hides its parameters from the hooks, but their gradient shows.
        gradients = {number: self.parameters[number].grad for number in self._without_gradient - self._used}
        own = self._used | {n for n, each in gradients.items() if each is not None and local_part(each).any()}
        for number in self._without_gradient.difference(*replicas.exchange(own)):
            self.parameters[number].grad = None
        self._without_gradient, self._used, self._has_gradient = set(), set(), False

    def drop_unfinished_gradients(self) -> None:
        "Drop the gradient of a cancelled update. This process has still got its shard of what the others computed."
        for number, parameter in enumerate(self.parameters) if self._has_gradient else ():
            if number in self._without_gradient:
                parameter.grad = None
            elif parameter.grad is not None:
                local_part(parameter.grad).zero_()
        self._without_gradient, self._used, self._has_gradient = set(), set(), False


@contextmanager
def _hooks_unseen(unit: nn.Module) -> Iterator[None]:
    "What FSDP does around `forward` is no part of the loss, and is no reading of the logits or the activations."

    def run(within: Any, hook: Any, *args: Any) -> Any:
        with within():
            return hook(*args)

    with ExitStack() as stack:
        own = []
        for hooks, within in zip(hook_registries(unit), (nullcontext, DisableTorchFunction), strict=True):
            for key, hook in hooks.items():
                if getattr(hook, "__self__", None) is fsdp_state(unit):
                    stack.callback(hooks.update, {key: hook})
                    hooks[key] = partial(run, within, hook)
                    own.append(hooks[key])
        with overridden(unit, _fsdp_hooks=tuple(own)):  # a hook that its module holds is not taken for the user's
            yield


def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> Any:
    "Return a context in which `module` has this `forward`. Its signature stays, since transformers reads that."
    return overridden(module, forward=update_wrapper(partial(forward), module.forward))
