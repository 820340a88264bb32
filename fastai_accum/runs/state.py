"""Put the weights and the optimizer into a checkpoint, and back into a learner"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper
from torch import Tensor, nn

from fastai_accum.core.engine import Engine
from fastai_accum.measure.quantised import load_with_scales
from fastai_accum.model.shards import state_for_optimizer
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.runs.values import decode, fingerprint
from fastai_accum.utils.fastai_private import optimized
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.torch_private import local_part


def _layout(state: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{list(each.shape)} {each.dtype}" if isinstance(each, Tensor) else "" for name, each in state.items()
    }


class Weights:
    "The weights of a learner's model, and what they were when the fit began."

    def __init__(self, engine: Engine) -> None:
        self.learn, self.freezer = engine.learn, engine.freezer
        self._first_layout = _layout(state := self._state())
        self._first = {name: fingerprint(each) for name, each in state.items() if not self._trains(each)}
        self._not_finite_at_first = self._not_finite()  # such as a mask of −inf

    def _state(self) -> dict[str, Any]:
        return dict(unwrapped(self.learn.model).state_dict(keep_vars=True))

    def _trains(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.freezer.is_trainable(value)

    def _not_finite(self) -> set[str]:
        model = unwrapped(self.learn.model)
        moving = [*(pair for pair in model.named_parameters() if self._trains(pair[1])), *model.named_buffers()]
        parts = {name: local_part(each).detach() for name, each in moving if each.is_floating_point()}
        dense = {name: each for name, each in parts.items() if each.layout == torch.strided and each.numel()}
        # The extremes show it too, and need no second tensor of the weight's size.
        return {
            name
            for name, each in dense.items()
            if each.itemsize > 1 and not (each.min().isfinite() & each.max().isfinite())
        }

    def are_finite(self) -> bool:
        "Return False if training has put NaN or inf into this process's weights or buffers."
        return self._not_finite() <= self._not_finite_at_first

    def describe(self, is_start: bool = False) -> dict[str, Any]:
        "Return what a checkpoint holds. One that `is_start` also has all that an update is likely to change."
        state = self._state()
        same = {k: mark for k, mark in self._first.items() if k in state and not self._trains(state[k])}
        if is_start:
            same = {k: mark for k, mark in same.items() if isinstance(state[k], nn.Parameter) and state[k].grad is None}
        same = {name: mark for name, mark in same.items() if fingerprint(state[name]) == mark}
        has_grown = (layout := _layout(state)) != self._first_layout
        return {
            "changed": {name: value for name, value in state.items() if name not in same},
            "unchanged": same,
            "first_layout": self._first_layout if has_grown else None,
            "layout": {name: each for name, each in layout.items() if name not in same or has_grown},
        }

    def has_layout_of(self, saved: dict[str, Any]) -> bool:
        layout = _layout(self._state())
        return layout.keys() == {*saved["layout"], *saved["unchanged"]} and saved["layout"].items() <= layout.items()

    def difference(self, saved: dict[str, Any]) -> str | None:
        "Return how this model differs from the one that `saved` was trained from, if it does."
        state, own = self._state(), self._first_layout
        if not self.has_layout_of(saved) and own != saved["first_layout"]:
            theirs = saved["first_layout"] or {name: own.get(name, "") for name in saved["unchanged"]} | saved["layout"]
            name = next(name for name in {**theirs, **own} if theirs.get(name) != own.get(name))
            return f"{name} was {theirs.get(name, 'missing') or 'there'}, and is {own.get(name, 'missing')}"
        marks = ((k, self._first.get(k) or fingerprint(state[k]), mark) for k, mark in saved["unchanged"].items())
        return next((f"its frozen {name} has other values" for name, now, then in marks if now != then), None)

    def resume(self, saved: dict[str, Any]) -> None:
        self._first = saved["unchanged"]
        self._first_layout = saved["first_layout"] or self._first_layout
        self._load(saved["changed"])

    def _load(self, changed: dict[str, Any]) -> None:
        load_with_scales(unwrapped(self.learn.model), self._state() | changed)

    @contextmanager
    def tried(self, saved: dict[str, Any]) -> Iterator[None]:
        "Give the model the `saved` weights for the block. Its own wait in main memory."
        own = {name: each for name, each in self._state().items() if name in saved["changed"]}
        own = map_tensors(lambda each: each.detach().to("cpu", copy=True), own)
        try:
            self._load(saved["changed"])
            yield
        finally:
            self._load(own)

    def put_back(self, saved: dict[str, Any]) -> None:
        "Copy the `saved` values in again. Loading them would make an accumulating BatchNorm forget its estimates."
        for name, value in self._state().items():
            if isinstance(value, Tensor) and name in saved["changed"]:
                value.detach().copy_(saved["changed"][name])


def _parameters(learn: Learner) -> list[Tensor]:
    return list(dict.fromkeys([*learn.model.parameters(), *optimized(learn.opt)]))


def describe_optimizer(engine: Engine) -> dict[str, Any]:
    opt, parameters = engine.learn.opt, _parameters(engine.learn)
    return {
        "state": opt.state_dict(),
        "frozen_idx": opt.frozen_idx,
        "trains": [engine.freezer.is_trainable(each) for each in parameters],
        "has_gradient": [each.grad is not None and not each.grad.is_sparse for each in parameters],
    }


def resume_optimizer(engine: Engine, saved: dict[str, Any]) -> None:
    "Put back the optimizer, and which parameters train, from `saved`, which is still encoded."
    opt, parameters = engine.learn.opt, _parameters(engine.learn)
    opt.clear_state()  # two may not fit
    # torch's optimizers move each tensor to its parameter themselves.
    device = torch.device("cpu") if isinstance(opt, OptimWrapper) else parameters[0].device
    opt.load_state_dict(state_for_optimizer(optimized(opt), decode(saved["state"], device)))
    opt.frozen_idx = saved["frozen_idx"]
    with engine.freezer.released():
        for parameter, trains in zip(parameters, saved["trains"], strict=True):
            parameter.requires_grad = trains
    for parameter, has_gradient in zip(parameters, saved["has_gradient"], strict=True):
        if has_gradient != (parameter.grad is not None):
            parameter.grad = torch.zeros_like(parameter) if has_gradient else None


def given_settings(learn: Learner) -> dict[str, list[Any]]:
    "Return the optimizer's settings that no schedule sets, with a value for each group."
    scheduled = {key for each in learn.cbs if isinstance(each, ParamScheduler) for key in each.scheds}
    return {key: [group.get(key) for group in learn.opt.hypers] for key in learn.opt.hypers[0] if key not in scheduled}


def changed_settings(given: dict[str, list[Any]], saved: dict[str, int]) -> dict[str, list[Any]]:
    "Return those of the `given` settings whose fingerprint is not the `saved` one."
    return {key: each for key, each in given.items() if saved.get(key, fingerprint(each)) != fingerprint(each)}
