"""Record the torch calls of one real call of the loss, to replay them on other tensors"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from fastai.torch_core import TensorBase
from fastcore.basics import noop
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.nests import is_dense, tensors_in
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    FunctionMode,
    function_modes,
    has_own_dispatch,
    version,
)


class Slot:
    "Stands for a tensor that a recording was given, or that one of its calls has made."

    __slots__ = ("is_from_batch", "is_total")

    def __init__(self, is_from_batch: bool = False, is_total: bool = False) -> None:
        self.is_from_batch = is_from_batch
        self.is_total = is_total  # whether it is one number, or is made of such numbers alone


class Step(NamedTuple):
    "One call, with slots in the places of the tensors."

    function: Any
    arguments: tuple[Any, Any]
    reads: list[Slot]
    results: list[Slot]
    has_gradient: bool
    writes: bool


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)([_mapped(function, each) for each in value])
    return {name: _mapped(function, each) for name, each in value.items()} if type(value) is dict else function(value)


def _memory_and_layout(tensor: Tensor) -> tuple[Any, Any]:
    "Return what identifies `tensor`. Its `id` would not do, since fastai's losses rewrap it out of our sight."
    if tensor.layout != torch.strided or tensor.is_nested or has_own_dispatch(type(tensor)):
        return tensor, None
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    return tensor.untyped_storage(), layout


def _without_view(number: Tensor) -> Tensor:
    "Return a copy of `number`. fastai's classes make each result a view, and `+=` on a view would hide the graph."
    copied = torch.clone(number)
    copied.__class__ = type(number)
    return copied


_READING_A_NUMBER = {Tensor.item, Tensor.__float__, Tensor.__int__}
_ON_GRADIENTS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad, Tensor.register_hook}


class Recording(FunctionMode):
    "While it is entered, this notes every torch call, and which of them depend on the `inputs`."

    def __init__(self, inputs: Sequence[Tensor], on_step: Callable[[Step, list[Tensor], list[Tensor]], None] = noop):
        super().__init__()
        self.steps: list[Step] = []
        self.on_step = on_step  # it is told each step's tensors, and its results
        self.obstacle: str | None = None  # why a replay would not do what the real call did
        self.is_paused, self.work = False, 0  # the bytes that its calls have made
        self._known: Any = WeakIdKeyDictionary()  # by memory: whether it may be written to, and the slot of each layout
        self._numbers: dict[float, Slot] = {}  # that Python has read from a tensor
        with DisableTorchFunction():
            self.inputs = [self.slot_of(each) or self._add(each, Slot(True, not each.ndim), True) for each in inputs]

    def slot_of(self, tensor: Tensor) -> Slot | None:
        memory, layout = _memory_and_layout(tensor)
        return cast(Slot | None, self._known.get(memory, (False, {}))[1].get(layout))

    def _add(self, tensor: Tensor, slot: Slot, is_own: bool) -> Slot:
        memory, layout = _memory_and_layout(tensor)
        self._known.setdefault(memory, (is_own, {}))[1][layout] = slot
        return slot

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_paused:
            return func(*args, **kwargs)
        with DisableTorchFunction():
            given = tensors_in((args, kwargs))
            slots, versions = {id(each): self.slot_of(each) for each in given}, list(map(version, given))
        result = func(*args, **kwargs)
        with DisableTorchFunction():
            written = [each for each, before in zip(given, versions, strict=True) if version(each) != before]
            if isinstance(result, TensorBase) and not result.ndim and result.grad_fn is not None:
                result = written[0] if written else _without_view(result)
            if func in _ON_GRADIENTS or "c10d" in str(getattr(func, "__module__", "")):
                self.obstacle = f"it calls {func.__name__}"
            elif func in _READING_A_NUMBER and (slot := slots[id(args[0])]):
                self._numbers[result] = slot
            # What writes to the user's own tensors must not happen again.
            elif all(self._known.get(_memory_and_layout(each)[0], [False])[0] for each in written):
                self._note(func, (args, kwargs), given, slots, written or tensors_in(result), bool(written))
        return result

    def _note(
        self, func: Any, arguments: Any, given: list[Tensor], slots: dict[int, Any], made: list[Tensor], writes: bool
    ) -> None:
        if not made:
            return
        reads = list(filter(None, slots.values()))
        from_batch = [slot for slot in reads if slot.is_from_batch]
        of_totals, memories = all(slot.is_total for slot in from_batch), [_memory_and_layout(x)[0] for x in given]
        results = []
        for each in made:
            is_new = not any(_memory_and_layout(each)[0] is memory for memory in memories)
            results.append(self._add(each, Slot(bool(from_batch), of_totals or not each.ndim), is_new))
            self.work += is_new and is_dense(each) and each.nbytes

        def kept(value: Any) -> Any:
            if isinstance(value, Tensor):
                return slots.get(id(value)) or value
            is_read = type(value) in (int, float) and value in self._numbers and func in _SCALING
            return _Read(value, self._numbers[value]) if is_read else value

        arguments = _mapped(kept, (tuple(arguments[0]), {k: v for k, v in arguments[1].items() if k != "generator"}))
        reads += [each.slot for each in arguments[0] if isinstance(each, _Read)]
        self.steps.append(step := Step(func, arguments, reads, results, torch.is_grad_enabled(), writes))
        self.on_step(step, given, made)

    def steps_for(self, wanted: Iterable[Slot | None]) -> list[Step]:
        "Return the steps that lead to the `wanted` slots. One that writes in place may do so through a view."
        needed, found = set(wanted), []
        for step in reversed(self.steps):
            if step.writes or not needed.isdisjoint(step.results):
                needed.update(step.reads)
                found.append(step)
        return found[::-1]


_SCALING = {Tensor.div, Tensor.__truediv__, torch.div, Tensor.div_, Tensor.__itruediv__}


@dataclass
class _Read:
    "A divisor that equals a number which Python has read from a tensor, as in `loss / mask.sum().item()`."

    value: float
    slot: Slot


_SHAPING = {Tensor.view, Tensor.reshape, torch.reshape}
_SIZED = {*_SHAPING, Tensor.expand, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}
_SIZED |= {torch.zeros, torch.ones, torch.full, torch.empty, torch.rand, torch.randn, torch.arange}


def _with_first_size(function: Any, args: tuple[Any, ...], rows: tuple[int, int]) -> tuple[Any, ...]:
    "Fit the first size in a shape, which the user's code has computed in Python, to another number of `rows`."
    place = int(isinstance(args[0], Tensor))
    is_listed = isinstance(args[place], tuple | list)
    shape = list(args[place] if is_listed else args[place:])
    if function in _SHAPING and shape[1:] and -1 not in shape:
        shape[0] = -1
    elif shape and isinstance(shape[0], int) and shape[0] > 0 and (shape[0] == rows[0] or function in _SHAPING):
        shape[0] = shape[0] * rows[1] // rows[0] if shape[1:] or function not in _SHAPING else -1
    return (*args[:place], tuple(shape), *args[place + 1 :]) if is_listed else (*args[:place], *shape)


def replay(
    steps: Sequence[Step],
    values: dict[Slot, Any],  # of the inputs; the results are added
    keep: Collection[Slot | None],  # the results that are wanted; the others are dropped after their last use
    rows: tuple[int, int] = (1, 1),  # the samples in the real call, and those in this one
    change: Callable[[Slot, Tensor], Tensor] = lambda slot, tensor: tensor,  # applied to every result
) -> dict[Slot, Any]:
    "Make the recorded calls again. None of the user's Python code runs, and none of their tensors changes."

    def filled(value: Any) -> Any:
        if isinstance(value, Slot | _Read):
            return values[value] if isinstance(value, Slot) else values[value.slot].item()
        # BatchNorm moves its statistics without saying so.
        is_small = isinstance(value, Tensor) and step.function is F.batch_norm and not value.requires_grad
        return value.clone() if is_small else value

    if any(step.writes for step in steps):
        values = {slot: each if isinstance(each, Deferred) else each.clone() for slot, each in values.items()}
    last_use = {slot: step for step in steps for slot in step.reads if slot not in keep}
    for step in steps:
        args, kwargs = _mapped(filled, step.arguments)
        if step.function in _SIZED and args and not isinstance(args[-1], Tensor):
            args = _with_first_size(step.function, args, rows)
        with torch.set_grad_enabled(step.has_gradient):
            result = step.function(*args, **kwargs)
        made = tensors_in(result) or tensors_in(args)[:1]
        values.update({slot: change(slot, each) for slot, each in zip(step.results, made, strict=True)})
        for slot in step.reads:
            if last_use.get(slot) is step:
                values.pop(slot, None)
    return values


@contextmanager
def unrecorded(feeds_loss: bool = True) -> Iterator[None]:
    "Keep the block out of any recording. If the loss may use its results, that can then not be replayed."
    with ExitStack() as stack:
        for mode in function_modes():
            if isinstance(mode, Recording):
                mode.obstacle = "it calls a network" if feeds_loss and not mode.is_paused else mode.obstacle
                stack.enter_context(swapped(mode, is_paused=True))
        yield
