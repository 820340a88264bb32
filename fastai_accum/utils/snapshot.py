"""Put a model back, so that it can run again or as if it had not run"""

import io
import logging
import marshal
import math
import operator
import queue
import random
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastai_accum.utils.attributes import is_opaque
from fastai_accum.utils.devices import accelerator
from fastai_accum.utils.torch_private import (
    MODULE_MACHINERY,
    DisableTorchFunction,
    all_modules,
    buffers_of,
    parameter_spaces,
    registries,
    spaces_of,
    version,
)

_LATEST: dict[Any, Any] = {}


def _shared(name: Any, state: Any) -> Any:
    "`state`, or the equal one that was seen last under this name."
    if _LATEST.get(name) != state:
        _LATEST[name] = state
    return _LATEST[name]


def _accelerators() -> list[torch.device]:
    kind = accelerator()
    return (
        []
        if kind is None
        else [torch.device(kind.type, i) for i in range(torch.get_device_module(kind).device_count())]
    )


class RandomState:
    "The state of Python's, NumPy's and torch's generators: the CPU's and every accelerator's, or `only` one's."

    # Not `torch.random.fork_rng`, which knows torch's alone, and cannot be kept to be restored later.

    __slots__ = ("_devices", "_numpy", "_python", "_torch")

    def __init__(self, only: torch.device | None = None) -> None:
        numpy: Any = np.random.get_state()
        self._numpy = _shared("numpy", (numpy[0], numpy[1].tobytes(), *numpy[2:]))
        self._python = _shared("python", marshal.dumps(random.getstate(), 2))  # an eighth of the tuple's size
        self._devices = tuple(_accelerators() if only is None else [only] * (only.type != "cpu"))
        states = [torch.get_rng_state()]
        for device in self._devices:
            states.append(torch.get_device_module(device).get_rng_state(device))
            torch.get_device_module(device).set_rng_state(states[-1], device)
        self._torch = [_shared(index, state.numpy().tobytes()) for index, state in enumerate(states)]

    def has_moved(self) -> bool:
        "Whether anything has been drawn since."
        now = RandomState()
        return (self._python, self._numpy, self._torch) != (now._python, now._numpy, now._torch[: len(self._torch)])

    def restore(self, only: torch.device | None = None) -> None:
        "Set the generators back. A state from another process goes to the device `only`."
        random.setstate(marshal.loads(self._python))
        np.random.set_state((self._numpy[0], np.frombuffer(self._numpy[1], np.uint32).tolist(), *self._numpy[2:]))
        on_cpu, *others = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in self._torch)
        torch.set_rng_state(on_cpu)
        for device, state in zip([only] if only else self._devices, others, strict=False):
            torch.get_device_module(device).set_rng_state(state, device)


Place: TypeAlias = tuple[nn.Module, str]  # an attribute of a module
# Modules that have been seen to write to a parameter as they run. Their parameters are copied too.
WITH_MOVING_PARAMETERS: WeakSet[nn.Module] = WeakSet()
# Modules whose parameters FSDP exchanges as they run. Putting those back would confuse it.
WITH_GATHERED_PARAMETERS: WeakSet[nn.Module] = WeakSet()


MOST_BYTES, _MOST_ITEMS = 2**16, 256  # of a tensor or a container that is copied on suspicion


_CONTAINERS = (dict, list, set, deque)

_ATOMS = {type(None), bool, int, float, str, tuple, torch.dtype, torch.device, nn.Parameter}


def value_at(place: Place) -> Any:
    return getattr(*place, None)


class _Kept(NamedTuple):
    "One piece of state, with the means to compare it and to put it back."

    place: Place | None
    has_changed: Callable[[], bool]
    restore: Callable[[], Any]


def _differs(container: Any, saved: Any) -> bool:
    now, before = (container.values(), saved.values()) if isinstance(saved, dict) else (container, saved)
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _refill(container: Any, saved: Any) -> None:
    if _differs(container, saved):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _keep_container(place: Place | None, container: Any, most: float | None = None) -> _Kept | None:
    if (length := len(container)) <= (most or _MOST_ITEMS):
        saved = dict(container) if isinstance(container, dict) else list(container)
        return _Kept(place, partial(_differs, container, saved), partial(_refill, container, saved))
    if isinstance(container, list):  # a long one is taken to be appended to
        return _Kept(place, lambda: len(container) != length, partial(container.__delitem__, slice(length, None)))
    return None


def _keep_tensor(place: Place, tensor: Tensor) -> _Kept | None:
    # An expanded tensor cannot be written to, by us or by anyone.
    is_writable = tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference()
    if tensor.grad_fn is not None or not is_writable or is_lazy(tensor) or tensor.is_meta:
        return None
    saved = tensor.data.clone()

    def restore() -> None:
        if tensor.shape == saved.shape:
            tensor.data.copy_(saved)  # `.data`: a graph that is still to go backward may hold this tensor
        else:
            tensor.data = saved.clone()

    return _Kept(place, lambda: not (torch.equal(tensor, saved) or digest(tensor) == digest(saved)), restore)


def _keep_generator(place: Place, value: Any) -> _Kept:
    "Keep a generator's state. It never counts as changed, since noise does not depend on the data."
    if isinstance(value, np.random.Generator):
        return _Kept(place, bool, partial(setattr, value.bit_generator, "state", value.bit_generator.state))
    if isinstance(value, random.Random):
        return _Kept(place, bool, partial(value.setstate, value.getstate()))
    return _Kept(place, bool, partial(value.set_state, value.get_state()))


def _keep_value(place: Place, value: Any, depth: int = 2) -> Iterator[_Kept | None]:
    "Keep what an attribute holds: a small tensor or array, a generator, a container, or a helper object."
    if isinstance(value, Tensor):
        if value.layout == torch.strided and value.nbytes <= MOST_BYTES and not value.requires_grad:
            yield _keep_tensor(place, value)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= MOST_BYTES:
        copied = value.copy()
        yield _Kept(place, lambda: value.tobytes() != copied.tobytes(), partial(np.copyto, value, copied))
    elif type(value) in (torch.Generator, np.random.Generator, np.random.RandomState, random.Random):
        yield _keep_generator(place, value)
    elif isinstance(value, _CONTAINERS) or (depth and is_opaque(value) and not isinstance(value, _NOT_HELPERS)):
        held = value if isinstance(value, _CONTAINERS) else vars(value)
        yield _keep_container(place, held)
        for item in (held.values() if isinstance(held, dict) else held) if depth and len(held) <= _MOST_ITEMS else ():
            if type(item) not in _ATOMS and (held is value or not is_opaque(item)):
                yield from _keep_value(place, item, depth - 1)


_NOT_HELPERS = (ModuleType, Learner, Callback, queue.Queue, io.IOBase, logging.Logger)  # these are not the model's


def _keep_place(place: Place) -> _Kept:
    value = value_at(place)
    contents = value.detach().clone() if isinstance(value, Tensor) else None

    def restore() -> None:
        setattr(*place, value)
        if contents is not None and contents.shape == value.shape and 0 not in value.stride():
            value.data.copy_(contents)

    return _Kept(place, bool, restore)


def _keep_weight(tensor: Tensor) -> _Kept:
    "Keep a copy of a weight on the CPU, where there is room for it."
    data, values, is_trained = tensor.data, tensor.detach().to("cpu", copy=True), tensor.requires_grad

    def restore() -> None:
        tensor.data, tensor.requires_grad = data, is_trained
        if not torch.equal(data.cpu(), values):
            data.copy_(values)

    return _Kept(None, bool, restore)


class Snapshot:
    "The random state, and all that the forward pass of the `models` may change."

    def __init__(
        self,
        *models: nn.Module,
        arguments: Sequence[Any] = (),  # lists and objects that the pass is given, such as a cache of keys and values
        closely: Collection[nn.Module] | None = None,  # the modules whose containers and helpers are kept; None is all
        places: Iterable[Place] | None = None,  # to keep just these attributes, and not the random state
    ) -> None:
        self._random = RandomState() if places is None else None
        self.weights: dict[Tensor, _Kept] = {}
        # A lazy module turns into another class on its first forward pass, which cannot be undone.
        everyones = dict.fromkeys(chain.from_iterable(map(all_modules, models)))
        modules = [module for module in everyones if not isinstance(module, nn.modules.lazy.LazyModuleMixin)]
        self._spaces = [(module, space, dict(space)) for module, space in spaces_of(modules)]
        close = modules if closely is None else [module for module in modules if module in closely]
        gathered = set(WITH_GATHERED_PARAMETERS)
        own = parameter_spaces([module for module in close if module not in gathered])
        # A quantised weight hands some of its own attributes to its layer, which must not be left without both.
        special = [each for held in own for each in held.values() if type(each) not in _ATOMS and not is_lazy(each)]
        # `torch.func.functional_call` takes its weights away again before the backward pass.
        own = parameter_spaces([module for module in modules if module not in gathered])
        self._parameters = [(each, dict(each)) for each in (*own, *map(vars, special)) if isinstance(each, dict)]
        kept = [_keep_container(None, each if isinstance(each, list) else vars(each)) for each in arguments]
        with DisableTorchFunction():
            self._buffers = [(place, each, version(each)) for place, each in buffers_of(modules)]
            kept += [_keep_tensor(place, each) for place, each, _ in self._buffers]
            kept += [*map(_keep_place, places or ()), *chain.from_iterable(map(_keep_closely, close))]
        self._kept = list(filter(None, kept))

    def keep_weights(self, *models: nn.Module, others: Iterable[Tensor] = ()) -> None:
        "Keep their weights and their layers too, for work that may change anything. That takes a copy."
        for module in (each for model in models for each in model.modules()):
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
                containers = [each for each in vars(module).values() if isinstance(each, dict | list)]
                self._kept += filter(None, (_keep_container(None, each, math.inf) for each in containers))
        tensors = [*others, *(each for model in models for each in chain(model.parameters(), model.buffers()))]
        for tensor in tensors:
            if tensor not in self.weights and not is_lazy(tensor):
                self.weights[tensor] = _keep_weight(tensor)

    def restore(self) -> None:
        "Put everything back. A snapshot can be restored any number of times."
        if self._random:
            self._random.restore()
        for _, space, saved in self._spaces:
            if len(space) != len(saved) or any(map(operator.is_not, space.values(), saved.values())):
                _refill(space, saved)
        for space, saved in self._parameters:
            space.update(saved)
        with DisableTorchFunction():
            for each in (*self.weights.values(), *self._kept):
                each.restore()

    def has_drawn(self) -> bool:
        "Return whether any random number has been drawn since."
        return self._random is not None and self._random.has_moved()

    def changed(self, by_value: bool = True) -> set[Place]:
        "Return what has been replaced or written to since. Without `by_value` this is quick, and misses some writes."
        found = {
            (module, name)
            for module, space, saved in self._spaces
            if len(space) != len(saved) or any(map(operator.is_not, space.values(), saved.values()))
            for name, value in space.items()
            if isinstance(name, str) and value is not saved.get(name)
        }
        with DisableTorchFunction():
            if by_value:
                return found | {each.place for each in self._kept if each.place and each.has_changed()}
            return found | {place for place, each, before in self._buffers if version(each) != before}


def _keep_closely(module: nn.Module) -> Iterator[_Kept | None]:
    for name, value in vars(module).items():
        # FSDP keeps its own state under a name with two underscores.
        is_own = name not in MODULE_MACHINERY and name != "_buffers" and not name.startswith("__")
        if type(value) not in _ATOMS and is_own and not callable(value):
            yield from _keep_value((module, name), value)
    for name, parameter in registries(module)[0].items() if module in WITH_MOVING_PARAMETERS else ():
        yield None if parameter is None else _keep_tensor((module, name), parameter)


def digest(value: Any, depth: int = 3) -> Hashable:
    "Return a small value that is equal for equal values. A tensor's is its shape and a checksum."
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_quantized or is_lazy(value):
            return None
        plain = value.detach().as_subclass(Tensor).cpu().flatten().clone(memory_format=torch.contiguous_format)
        return value.shape, zlib.crc32(plain.view(torch.uint8).numpy().data)
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, nn.Module) or callable(value) or not depth:
        return None
    value = value if isinstance(value, dict) else getattr(value, "__dict__", value)
    if isinstance(value, dict | list | tuple | deque):
        items = islice(reversed(value.values() if isinstance(value, dict) else value), _MOST_ITEMS)
        return len(value), *(None if isinstance(item, nn.Parameter) else digest(item, depth - 1) for item in items)
    return None


@contextmanager
def leaving_no_trace(*models: nn.Module, **options: Any) -> Iterator[Snapshot]:
    "Take a snapshot, and restore it on the way out."
    snapshot = Snapshot(*models, **options)
    try:
        yield snapshot
    finally:
        snapshot.restore()
