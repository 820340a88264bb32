"""The one place that freezes and thaws them"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastai.learner import Learner
from fastai.optimizer import Lookahead, OptimWrapper
from torch import Tensor

from fastai_accum.utils.fastai_private import KEPT_ON_CLEAR, optimized


def state_of(opt: Any, parameter: Tensor) -> dict[str, Any]:
    "A parameter's moments and step count, which a wrapped torch optimizer keeps apart from fastai's flags."
    if isinstance(opt, Lookahead):
        return state_of(opt.opt, parameter)
    state: dict[str, Any] = (opt.opt if isinstance(opt, OptimWrapper) else opt).state.setdefault(parameter, {})
    return state


def drop_state(opt: Any, parameter: Tensor) -> None:
    state = state_of(opt, parameter)
    for name in state.keys() - KEPT_ON_CLEAR:
        del state[name]


def move_state(opt: Any, parameter: Tensor, device: torch.device) -> None:
    state = state_of(opt, parameter)
    state.update({name: value.to(device) for name, value in state.items() if isinstance(value, Tensor) and value.ndim})


def slow_weights_of(opt: Any) -> dict[Tensor, Tensor]:
    if not isinstance(opt, Lookahead) or opt.slow_weights is None:
        return {}
    return dict(zip(optimized(opt), opt.slow_weights.concat(), strict=True))


class Freezer:
    "Freezes a parameter for as long as any reason holds it. One that the user froze is never thawed."

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.frozen: set[Tensor] = set()
        self.stilled: set[Tensor] = set()  # all whose gradient it has taken away, until someone empties this
        self._reasons: dict[str, set[Tensor]] = {}

    @property
    def is_warming_up(self) -> bool:
        return bool(self._reasons.get("warm-up"))

    def is_trainable(self, parameter: Tensor) -> bool:
        "Whether it would train without us."
        return parameter.requires_grad or parameter in self.frozen

    def hold(self, reason: str, parameters: Iterable[Tensor]) -> None:
        "Freeze these `parameters` for `reason`, and let go of any others that it held."
        self._reasons[reason] = held = set(parameters)
        slow = slow_weights_of(self.learn.opt)
        for parameter in held - self.frozen:
            # None, not zero: fastai's step moves every parameter that has a gradient tensor.
            parameter.grad = None
            self.stilled.add(parameter)
            if parameter in slow:  # Lookahead would pull it back
                slow[parameter].copy_(parameter.detach())
            if parameter.requires_grad:
                self.frozen.add(parameter.requires_grad_(False))
        for parameter in self.frozen.difference(*self._reasons.values()):
            self.frozen.remove(parameter.requires_grad_(True))

    def stop_frozen_from_drifting(self) -> None:
        "Stop what the user froze from drifting on momentum and weight decay."
        self.hold("user", [parameter for parameter in optimized(self.learn.opt) if not self.is_trainable(parameter)])
        del self._reasons["user"]  # who may thaw them at any time

    def release(self) -> None:
        self._reasons.clear()
        self.hold("nothing", ())

    @contextmanager
    def released(self) -> Iterator[None]:
        "Show the block the model as the user left it."
        reasons = dict(self._reasons)
        self.release()
        try:
            yield
        finally:
            for reason, parameters in reasons.items():
                self.hold(reason, parameters)
