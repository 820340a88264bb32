"""The global ones, and those that a loader, a model or a callback holds"""

import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from threading import Thread
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from fastcore.xtras import ReindexCollection
from torch import Tensor

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator, ReindexCollection)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, ReindexCollection):
        return np.array(generator.idxs)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, np.uint32), gauss


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, ReindexCollection):
        getattr(generator.idxs, "items", generator.idxs)[:] = (
            state.tolist()
        )  # in place: the texts' lengths share this list
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))


_LONGEST_LIST, _MOST_OBJECTS = 64, 20_000
_ENDS = (type, types.ModuleType, Tensor, np.ndarray, str, bytes, int, float, type(None), random.SystemRandom, Thread)


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    "Yield the places within `value`, each as a container and a key."
    if isinstance(value, dict | list | tuple | L):
        if len(value) <= _LONGEST_LIST:
            keys = list(value) if isinstance(value, dict) else range(len(value))
            yield from ((value, key) for key in keys if isinstance(key, str | int))
        return
    own = getattr(value, "__dict__", {})
    if isinstance(value, types.MethodType):
        own = {"self": value.__self__, "function": value.__func__}
    elif isinstance(value, partial):
        own = {"function": value.func, "args": value.args, "keywords": value.keywords}
    yield from ((own, name) for name in list(own))


def _in_module_of(value: Any, seen: set[Any]) -> Iterator[tuple[Any, Any]]:
    "Yield the generators that are globals of the module which defines `value`, unless that has been `seen`."
    name = (value if isinstance(value, types.FunctionType) else type(value)).__module__
    if name not in seen and not str(name).startswith(("torch", "numpy", "fastai", "fastcore", "random")):
        seen.add(name)
        names = getattr(sys.modules.get(name), "__dict__", {})
        yield from (
            (names, key) for key, each in list(names.items()) if type(each) in GENERATORS and not key.startswith("__")
        )


class Generators:
    "The global ones, that of `device`, and those that can be reached from `roots` without passing through `others`."

    def __init__(self, roots: dict[str, Any], device: torch.device | None = None, others: Iterable[Any] = ()) -> None:
        self._device = device if device is not None and device.type != "cpu" else None
        # By container and key, since fastai's loader replaces its generator for each pass.
        shared = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        self._places: dict[str, tuple[Any, Any]] = {name: (shared, name) for name in shared}
        seen = {id(each): each for each in others}
        pending = deque((name, roots, name) for name in roots)
        modules: set[Any] = set()
        while pending and len(seen) < _MOST_OBJECTS:
            path, container, key = pending.popleft()
            # A loader's own thread may have removed it since.
            value = container.get(key) if isinstance(container, dict) else container[key]
            if isinstance(value, _ENDS) or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, GENERATORS):
                self._places[path] = container, key
            else:
                pending += (
                    (f"{path}.{name}", inner, name)
                    for inner, name in chain(_inside(value), _in_module_of(value, modules))
                )

    def describe(self) -> dict[str, Any]:
        states = {path: _state_of(container[key]) for path, (container, key) in self._places.items()}
        if self._device:
            states[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return states

    def resume(self, states: dict[str, Any]) -> None:
        for path, (container, key) in self._places.items():
            # A global has been found by another way in a checkpoint from 0.4.0.
            same = (
                [path]
                if path in states
                else [each for each in states.keys() - self._places.keys() if each.endswith(f".{key}")]
            )
            if len(same) == 1:
                _set_state(container[key], states[same[0]])
        if self._device and self._device.type in states:
            torch.get_device_module(self._device).set_rng_state(states[self._device.type], self._device)
