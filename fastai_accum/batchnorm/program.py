"""The operations of one micro-batch, any stretch of which can be run again"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastai_accum.utils.nests import leaves_in, map_leaves, map_tensors, operands
from fastai_accum.utils.snapshot import RandomState
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    TorchDispatchMode,
    has_own_dispatch,
    written_arguments,
)


class Read:
    "Stands for the activation with this number."

    def __init__(self, number: int, is_detached: bool) -> None:
        self.number, self.is_detached = number, is_detached


class Operation(NamedTuple):
    "One call. For a BatchNorm layer, `function` is its `Site`, and the arguments are its input, weight, bias and eps."

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[int]
    results: list[int]
    is_layer: bool = False
    random_state: RandomState | None = None


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Recorder(TorchDispatchMode):
    "While entered, notes every operation."

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        self.sizes: list[int] = []  # of each activation, in bytes
        self.is_sound = True  # False once it has met something that must not be run again
        self._known: WeakKeyDictionary[Any, tuple[int, dict[Any, int]]] = WeakKeyDictionary()
        self._is_paused = False

    @property
    def alive(self) -> int:
        "Return the bytes of the activations that still exist."
        return sum(size for size, _ in self._known.values())

    def _number(self, tensor: Tensor) -> int | None:
        known = self._known.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        number = known[1].get(_layout(tensor)) if known else None
        self.is_sound &= not (known and known[0] and number is None)  # to hold it would keep an activation alive
        return number

    def read(self, value: Any) -> Any:
        "Return an argument as an `Operation` holds it, with a `Read` in the place of each activation."
        if isinstance(value, list | tuple):
            return [self.read(each) for each in value]
        self.is_sound &= not isinstance(value, torch.Generator)  # it is the user's, and would move on
        if not isinstance(value, Tensor) or (number := self._number(value)) is None:
            return value
        # Within a custom Function nothing needs a gradient, though its result does.
        return Read(number, torch.is_grad_enabled() and not value.requires_grad)

    def _new(self, tensor: Tensor, is_view: bool) -> int:
        storage = tensor.untyped_storage()
        size, numbers = self._known.setdefault(storage, (0 if is_view else storage.nbytes(), {}))
        numbers[_layout(tensor)] = len(self.sizes)
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _add(self, function: Any, args: Any, kwargs: Any, results: list[Tensor], **more: Any) -> None:
        reads = [each.number for each in leaves_in([args, kwargs]) if isinstance(each, Read)]
        numbers = [self._new(each, getattr(function, "is_view", False)) for each in results]
        self.operations.append(Operation(function, args, kwargs, reads, numbers, **more))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or not self.is_sound:
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prim", "profiler") or any(map(has_own_dispatch, types)):
            self.is_sound = False
            return func(*args, **kwargs)
        random_state = RandomState() if torch.Tag.nondeterministic_seeded in func.tags else None
        with DisableTorchFunction():
            given = self.read(args), {name: self.read(each) for name, each in kwargs.items()}
        result = func(*args, **kwargs)
        with DisableTorchFunction():
            results = operands([result])
            is_alias = func.is_view and len(results) == 1 and _layout(results[0]) == _layout(args[0])
            if results and not is_alias:
                self._add(func, *given, results, random_state=random_state)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def add_layer(self, site: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, y: Tensor) -> None:
        with DisableTorchFunction():
            self._add(site, self.read([x, weight, bias, eps]), {}, [y], is_layer=True)

    def program(self, output: Any) -> "Program | None":
        "Return the program, or None if it cannot be run again. Call this while the pass's graph exists."
        with DisableTorchFunction():
            nest = map_tensors(self.read, output) if self.is_sound else None
        if not (self.is_sound and any(each.is_layer for each in self.operations)):
            return None
        return Program(self.operations, self.sizes, nest, self.alive)


Values = dict[int, Tensor]
CUTS_PER_LAYER = 3


def _needed(operations: list[Operation], outputs: Iterable[int]) -> list[Operation]:
    wanted, found = set(outputs), []
    for each in reversed(operations):
        if each.is_layer or not wanted.isdisjoint(each.results):
            wanted.update(each.reads)
            found.append(each)
    return found[::-1]


class Program:
    "The operations of one micro-batch that lead to a BatchNorm layer or to the `output`."

    def __init__(self, operations: list[Operation], sizes: list[int], output: Any, saved: int) -> None:
        outputs = [each.number for each in leaves_in(output) if isinstance(each, Read)]
        self.operations, self.sizes = _needed(operations, outputs), sizes
        self.saved_bytes = saved
        # An object in it might hold activations out of sight.
        is_plain = all(isinstance(each, Read | int | float | str | None) for each in leaves_in(output))
        self.output = output if is_plain else None
        end = len(self.operations)
        self._last_read = {number: place for place, each in enumerate(self.operations) for number in each.reads}
        self._last_read |= dict.fromkeys(outputs, end)
        live: list[frozenset[int]] = [frozenset()]
        for place, each in enumerate(self.operations):
            live.append(frozenset(n for n in (*live[-1], *each.results) if self._last_read.get(n, 0) > place))
        layers = [place for place, each in enumerate(self.operations) if each.is_layer]
        self.sites, self.places = [self.operations[place].function for place in layers], list[int]()
        for start, stop in zip([-1, *layers], [*layers, end], strict=True):
            self.places += min(range(stop, start, -1), key=lambda place: self.bytes_in(live[place])), stop, stop + 1
        self.places = [0, *self.places[1:-1]]
        self.live = [live[place] for place in self.places]
        made = [0, *accumulate(self.bytes_in(each.results) * _is_new(each) for each in self.operations)]
        self.made_before = [made[place] for place in self.places]

    def bytes_in(self, numbers: Iterable[int]) -> int:
        return sum(self.sizes[number] for number in numbers)

    def at_layer(self, cut: int) -> Operation:
        return self.operations[self.places[cut]]

    def run(
        self,
        values: Values,  # those at the cut `start`, which are left as they are
        start: int,
        stop: int,
        normalise: Callable[..., Tensor],  # stands for a layer, given its site and its arguments
    ) -> Values:  # those at the cut `stop`
        values, own = dict(values), set[int]()
        for place in range(self.places[start], self.places[stop]):
            operation = self.operations[place]
            made = _call(operation, values, own, normalise)
            values.update(zip(operation.results, made, strict=True))
            own.update(operation.results * (not getattr(operation.function, "is_view", False)))
            for number in (*operation.reads, *operation.results):
                if self._last_read.get(number, 0) <= place:
                    values.pop(number, None)
            del made
        return values


def _is_new(operation: Operation) -> bool:
    return operation.is_layer or not (operation.function.is_view or written_arguments(operation.function))


def filled(argument: Any, values: Mapping[int, Tensor]) -> Any:
    "Return an operation's `argument` with the `values` in the place of their numbers, and other tensors detached."
    if isinstance(argument, Read):
        return values[argument.number].detach() if argument.is_detached else values[argument.number]
    if isinstance(argument, list):
        return [filled(each, values) for each in argument]
    return argument.detach() if isinstance(argument, Tensor) else argument


def _call(operation: Operation, values: Values, own: set[int], normalise: Callable[..., Tensor]) -> list[Tensor]:
    args, kwargs = filled(operation.args, values), {k: filled(each, values) for k, each in operation.kwargs.items()}
    if operation.is_layer:
        return [normalise(operation.function, *args)]
    for index, name in written_arguments(operation.function):  # only what this run has made may be overwritten
        if name in kwargs:
            kwargs[name] = map_tensors(torch.clone, kwargs[name])
        elif index < len(args) and getattr(operation.args[index], "number", None) not in own:
            args[index] = map_tensors(torch.clone, args[index])
    if operation.random_state:
        operation.random_state.restore()
    return operands([operation.function(*args, **kwargs)])


def output_of(program: Program, values: Mapping[int, Tensor]) -> Any:
    "Return the program's output. A tensor in it requires grad if the recorded one did."

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, Read):
            return leaf
        return values[leaf.number].detach().requires_grad_(torch.is_grad_enabled() and not leaf.is_detached)

    return map_leaves(value, program.output)
