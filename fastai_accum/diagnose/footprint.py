"""Real updates under the meter, undone afterwards"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.core.parameters import move_state, state_of
from fastai_accum.measure.dry_run import DryRun
from fastai_accum.measure.meter import Usage, measure_memory
from fastai_accum.utils.fastai_private import BACKWARD, DO_FIT, STEP, optimized, stock
from fastai_accum.utils.sizes import bytes_in


@contextmanager
def _with_own_optimizer(learn: Learner, twin: Any) -> Iterator[None]:
    "Give `twin` a fresh optimizer, with the user's state out of its way."
    users = optimized(learn.opt) if learn.opt else []
    try:
        for parameter in users:
            if parameter.device.type != "cpu":
                move_state(learn.opt, parameter, torch.device("cpu"))
        if not callable(learn.opt_func):  # built already
            twin.opt_func = copy.deepcopy(learn.opt_func, {id(p): p for p in optimized(learn.opt_func)})
        twin.create_opt()
        vars(twin)["_has_real_optimizer"] = True
        yield
    finally:
        for parameter in users:
            if parameter.device.type != "cpu":
                move_state(learn.opt, parameter, parameter.device)


class Footprint:
    "The memory of `updates` updates that `learn` would make with `callbacks`, on `dl` or on its own loader."

    def __init__(self, learn: Learner, callbacks: Sequence[Callback], dl: Any = None, updates: int = 2) -> None:
        self.activations: Counter[nn.Module] = Counter()  # by the module that made them, when they were largest
        self.gradients: dict[Tensor, int] = {}
        self.optimizer: dict[Tensor, int] = {}
        self._updates_left = updates
        with DryRun(learn, callbacks, dl, moves_weights=True) as run, _with_own_optimizer(learn, run.twin):
            self.resident = bytes_in([*learn.model.parameters(), *learn.model.buffers()])
            run.replace({DO_FIT: self._measure, BACKWARD: self._backward, STEP: self._step})
            run.fit(updates, Callback(after_step=lambda _: self._count_update()))
        if self._updates_left == updates:
            raise ValueError(
                "No update was made, so there is nothing to measure. Check that the loader yields batches, and that "
                "no callback skips every step."
            )
        self.peak = self.resident + self.usage.peak

    def _measure(self, twin: Any) -> None:
        device = next(twin.model.parameters()).device
        with measure_memory(device, in_detail=True) as usage, ExitStack() as stack:
            self.usage = usage
            self._follow_modules(twin.model, usage, stack)
            stock(twin, DO_FIT)()

    @staticmethod
    def _follow_modules(model: nn.Module, usage: Usage, stack: ExitStack) -> None:
        running: list[nn.Module] = []

        def enter(module: nn.Module, _: Any) -> None:
            if module is model:
                usage.phase = "forward"
            running.append(module)
            usage.owner = module

        def leave(*_: Any) -> None:
            running.pop()
            usage.owner = running[-1] if running else model  # the loss's activations go to the model itself

        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))

    def _backward(self, twin: Any) -> None:
        usage = self.usage
        if (held := usage.held_from("forward")).total() >= self.activations.total():
            self.activations = held
        usage.phase = "backward"
        stock(twin, BACKWARD)()
        usage.phase = "loading"

    def _step(self, twin: Any) -> None:
        self.usage.phase = "step"
        stock(twin, STEP)()
        self.usage.phase = "loading"
        gradients = {parameter: bytes_in([parameter.grad]) for parameter in twin.model.parameters()}
        if sum(gradients.values()) >= sum(self.gradients.values()):
            self.gradients = gradients
            states = {parameter: state_of(twin.opt, parameter).values() for parameter in gradients}
            self.optimizer = {
                p: bytes_in(value for value in state if isinstance(value, Tensor)) for p, state in states.items()
            }

    def _count_update(self) -> None:
        "Count an update. `_step` cannot, since `StepInBackward` calls it for each block."
        self._updates_left -= 1
        if not self._updates_left:
            raise CancelFitException
        self.usage.timeline.clear()
