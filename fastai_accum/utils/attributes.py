"""Set an object's attributes for a while, and see which ones others have set"""

import copy
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fastai_accum.utils.torch_private import CALL_OVERRIDE, MODULE_MACHINERY, registries


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    "Set instance attributes for the block, and leave none behind."
    # fastcore's `replacing_yield` and mock's `patch` go through `setattr`, which modules and callbacks override.
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def overridden(owner: Any, **methods: Any) -> Iterator[None]:
    "Like `swapped`, but copies and pickles of `owner` are made without these."
    before = {name: vars(owner)[name] for name in (*methods, "__getstate__") if name in vars(owner)}
    get_state = getattr(owner, "__getstate__", lambda: vars(owner))

    def state_without() -> dict[str, Any]:
        state = {name: value for name, value in get_state().items() if name not in (*methods, "__getstate__")}
        return state | {name: before[name] for name in before.keys() - {"__getstate__", CALL_OVERRIDE}}

    with swapped(owner, __getstate__=state_without, **methods):
        yield


@contextmanager
def requiring_grad(wanted: dict[Tensor, bool]) -> Iterator[None]:
    "Freeze or thaw these parameters for the block."
    before = {parameter: parameter.requires_grad for parameter in wanted}
    try:
        for parameter, is_trained in wanted.items():
            parameter.requires_grad = is_trained
        yield
    finally:
        for parameter, was_trained in before.items():
            if parameter.requires_grad != was_trained:
                parameter.requires_grad = was_trained


def _plain_copy(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    vars(twin)["_modules"] = {
        name: None if each is None else _plain_copy(each) for name, each in registries(module)[2].items()
    }
    return twin


@contextmanager
def scriptable(model: nn.Module) -> Iterator[None]:
    "Have `torch.jit.script` compile a copy of `model` that shares its weights, and lacks what we have overridden."
    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(overridden(module, __prepare_scriptable__=partial(_plain_copy, module)))
        yield


Attributes: TypeAlias = list[tuple[Any, dict[str, Any]]]


def is_opaque(leaf: Any) -> bool:
    "Whether `leaf` is an object that may hold tensors out of sight."
    is_known = isinstance(leaf, Tensor | np.ndarray | Sequence | Enum | nn.Module | type | FunctionType | MethodType)
    return not is_known and hasattr(leaf, "__dict__")


def own_attributes(module: nn.Module) -> dict[str, Any]:
    "A module's attributes, less its parameters, children and hooks."
    return {name: value for name, value in vars(module).items() if name not in MODULE_MACHINERY}


def set_attributes(attributes: Attributes) -> None:
    for owner, values in attributes:
        owner.__dict__.update(values)


class AttributeChanges:
    "Finds what has been set on `owners` since the last `mark`, less the first one's `ignored`."

    def __init__(self, owners: Iterable[Any], ignored: Sequence[str] = ()) -> None:
        self._owners, self._ignored = list(owners), ignored
        self.mark()

    def mark(self) -> None:
        "Count from now on."
        self._before = [vars(owner).copy() for owner in self._owners]
        for name in self._ignored:
            self._before[0][name] = None  # or an old prediction would be kept alive

    def found(self) -> Attributes:
        changes = [
            (owner, {k: v for k, v in now.items() if v is not old.get(k) and k not in self._ignored})
            for owner, now, old in zip(self._owners, map(vars, self._owners), self._before, strict=True)
            if len(now) != len(old) or any(map(operator.is_not, now.values(), old.values()))
        ]
        return [(owner, values) for owner, values in changes if values]


def comes_from(code: Any, package: str) -> bool:
    "Return whether a function, a method or a class was defined in `package`."
    function = code.func if isinstance(code, partial) else code
    return str(getattr(function, "__module__", "")).partition(".")[0] == package


is_ours, is_fastais = (partial(comes_from, package=name) for name in ("fastai_accum", "fastai"))
