"""Measure the memory of tensors, and stop an operation that would take too much"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.errors import OverBudget, may_fail
from fastai_accum.utils.messages import names
from fastai_accum.utils.nests import operands
from fastai_accum.utils.sizes import show_bytes
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    TorchDispatchMode,
    dispatch_modes,
    is_sharded,
    only_makes_tensors,
    python_kernel,
    unfolds_patches,
)
from fastai_accum.utils.trials import IN_TRIAL


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def _described(value: Any) -> Any:
    "An argument, in a form that can be hashed and holds no memory."
    if isinstance(value, Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return "meta" if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Layout):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=4096)
def _results_on_meta(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    with may_fail(even_for_memory=True):  # the size depends on the values
        results = operands([operation(*(given := _on_meta(args)), **dict(_on_meta(kwargs)))])
        shared = [tensor.untyped_storage() for tensor in operands(given)]  # `_unsafe_view` is not declared a view
        return [each for each in results if not any(each.untyped_storage() is storage for storage in shared)]
    return []


def coming_results(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> list[Tensor]:
    "Meta tensors like those that the call would make on `device`. Empty where that cannot be told."
    places = [kwargs["device"]] if kwargs.get("device") else [tensor.device for tensor in operands(args)]
    if only_makes_tensors(operation) and any(place.type == device.type for place in places):
        with suppress(RuntimeError, TypeError):  # an argument has no strides, or no hash
            return _results_on_meta(operation, _described(args), _described(tuple(kwargs.items())))
    return []


def _blocked_bytes(tensor: Tensor) -> int:
    channels = max(1, tensor.shape[1])
    return tensor.nbytes // channels * math.ceil(channels / 16) * 16


def _convolution_scratch(x: Tensor, weight: Tensor, y: Tensor, settings: Sequence[Any]) -> int:
    stride, _, _, is_transposed, _, groups = settings
    if unfolds_patches(x, weight, settings):
        patches = x if is_transposed else y
        columns = patches.nbytes // max(1, patches.shape[1]) * math.prod(weight.shape[1:])
        return columns + (x.nbytes + y.nbytes if groups > 1 else 0)
    sides = (
        x.nbytes if x.shape[1] <= 3 and groups == 1 and weight.shape[-1] > 1 else _blocked_bytes(x),
        _blocked_bytes(y),
    )
    twice = 2 * sides[is_transposed] * (max(stride) > 1)
    return max(sum(sides), twice) + weight.nbytes


def _weight_gradient_scratch(x: Tensor, weight: Tensor, y: Tensor, settings: Sequence[Any]) -> int:
    "Without AVX-512, oneDNN has only its general kernel for some shapes, and that takes much room for each thread."
    _, _, dilation, is_transposed, _, groups = settings
    image, patches = (y, x) if is_transposed else (x, y)
    is_taller = any(kernel > side for kernel, side in zip(weight.shape[2:-1], image.shape[2:-1], strict=True))
    has_odd_groups = groups > 1 and weight.shape[1] > 1 and weight.shape[1] % 8
    is_unusual = is_taller or max(dilation) > 1 or weight.shape[-1] >= 14 or has_odd_groups
    if not is_unusual or torch.backends.cpu.get_cpu_capability() == "AVX512" or unfolds_patches(x, weight, settings):
        return 0
    places, threads = math.prod(patches.shape[2:]), torch.get_num_threads()
    columns = places * math.prod(weight.shape[1:]) * weight.element_size()
    return (4 * weight.nbytes + columns) * (threads if places < 256 * threads else 1)  # they share a large image


_aten = torch.ops.aten
_TAKE_ANY_STRIDES = names(
    "mm addmm bmm baddbmm clone _to_copy cat stack sum mean amax amin max min any all index index_select gather "
    "empty_like zeros_like ones_like new_zeros new_empty new_empty_strided _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward"
)


def _copied_bytes(operation: Any, args: Sequence[Any]) -> int:
    strided = [tensor for tensor in operands(args) if not tensor.is_contiguous()]
    if not strided or torch.Tag.pointwise in operation.tags or operation.overloadpacket.__name__ in _TAKE_ANY_STRIDES:
        return 0
    return sum(each.nbytes for each in strided if not each.is_contiguous(memory_format=torch.channels_last))


def scratch_bytes(operation: Any, args: Sequence[Any], results: list[Tensor]) -> int:
    "About the most that a CPU's kernel holds beside its `results`."
    if not only_makes_tensors(operation):
        return 0
    own = 0
    if operation is _aten.convolution.default:
        own = _convolution_scratch(args[0], args[1], results[0], args[3:9])
    elif operation is _aten.convolution_backward.default:
        call, trains_weight = (args[1], args[2], args[0], args[4:10]), args[10][1]
        own = max(_convolution_scratch(*call), _weight_gradient_scratch(*call) if trains_weight else 0)
    elif operation is _aten.native_batch_norm_backward.default:
        own = args[0].nbytes
    elif operation in (_aten.mkldnn_rnn_layer.default, _aten.mkldnn_rnn_layer_backward.default):
        own = sum(tensor.nbytes for tensor in operands([*args, *results])) // 2
    return own + _copied_bytes(operation, args)


@dataclass
class Usage:
    "Bytes of tensor memory, above what was held when the measurement began."

    current: int = 0
    peak: int = 0
    ceiling: float = math.inf  # an operation that would go over it raises `OverBudget`
    is_paused: bool = False
    has_convolved: bool = False
    # In detail: whoever measures sets the phase and the owner, and each new storage is labelled with them.
    phase: str = "loading"
    owner: Any = None
    peak_phase: str = "loading"
    timeline: list[tuple[str, int]] = field(default_factory=list)
    by_operation: dict[Hashable, int] = field(default_factory=dict)  # the most that was held during each kind
    alive: dict[int, tuple[int, str, Any, Any]] = field(default_factory=dict)

    def held_from(self, phase: str) -> Counter[Any]:
        "The bytes that were allocated in `phase` and are still held, by owner."
        held: Counter[Any] = Counter()
        for size, made_in, owner, _ in list(self.alive.values()):
            held[owner] += size * (made_in == phase)
        return held


def _storages(tensors: list[Tensor], device: torch.device) -> dict[int, torch.UntypedStorage]:
    storages = [
        Tensor.untyped_storage(tensor)
        for tensor in tensors
        if tensor.device.type == device.type and not isinstance(tensor, Deferred)
    ]
    return {id(storage): storage for storage in storages}


class _StorageCounter(TorchDispatchMode):
    def __init__(self, usage: Usage, device: torch.device, in_detail: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.usage, self.device, self.in_detail = usage, device, in_detail

    def _follow(self, key: int, storage: torch.UntypedStorage) -> None:
        usage, size = self.usage, storage.nbytes()

        def release(_: Any) -> None:
            usage.current -= size
            usage.alive.pop(key, None)

        usage.alive[key] = size, usage.phase, usage.owner, weakref.ref(storage, release)
        usage.current += size

    def _with_scratch(self, func: Any, args: Any, results: list[Tensor]) -> int:
        return self.usage.current + (scratch_bytes(func, args, results) if self.device.type == "cpu" else 0)

    def _allow(self, size: int) -> None:
        if size > self.usage.ceiling:
            raise OverBudget(f"Out of memory: this needs {show_bytes(size)}, and the budget leaves less.")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        usage, kwargs = self.usage, kwargs or {}
        if any(issubclass(cls, Deferred) for cls in types):  # it takes no memory, and what it computes comes here again
            return NotImplemented
        if usage.is_paused or getattr(func, "is_view", False) or (types and any(map(is_sharded, operands(args)))):
            return func(*args, **kwargs)
        usage.has_convolved |= func is _aten.convolution.default
        with DisableTorchFunction():
            if self.usage.ceiling < math.inf and (coming := coming_results(func, args, kwargs, self.device)):
                self._allow(self._with_scratch(func, args, coming) + sum(tensor.nbytes for tensor in coming))
            kernel = python_kernel(func, operands(args)) if self.device.type == "cpu" else None
        with self if kernel else nullcontext():  # its scratch space is made of tensors
            result = (kernel or func)(*args, **kwargs)
        with DisableTorchFunction():
            inputs, results = _storages(operands([*args, *kwargs.values()]), self.device), operands([result])
            made = _storages(results, self.device)
            if new := [key for key in made if key not in inputs and key not in usage.alive]:
                for key in new:
                    self._follow(key, made[key])
                if (held := self._with_scratch(func, args, results)) > usage.peak:
                    usage.peak, usage.peak_phase = held, usage.phase
                if self.in_detail:
                    usage.timeline.append((usage.phase, held))
                    kind = func, IN_TRIAL.get() is None
                    usage.by_operation[kind] = max(held, usage.by_operation.get(kind, 0))
                self._allow(held)
        return result


def note_freed(tensors: Iterable[Tensor]) -> None:
    "These are about to be freed. A measurement that began after they were made would not see that."
    counters = [each for each in dispatch_modes() if isinstance(each, _StorageCounter)]
    for counter, tensor in product(counters, tensors):
        if id(tensor.untyped_storage()) not in counter.usage.alive:
            counter.usage.current -= tensor.nbytes


@contextmanager
def measure_memory(device: torch.device, in_detail: bool = False, ceiling: float = math.inf) -> Iterator[Usage]:
    "Measure the tensors that the block makes on `device`. Read the result after the block."
    usage, is_cuda = Usage(ceiling=ceiling), device.type == "cuda"
    if is_cuda:
        before, highest = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    try:
        # The compiler skips code under a mode anyway, and torch 2.6 would then skip it for good.
        with torch.compiler.set_stance("force_eager"), _StorageCounter(usage, device, in_detail):
            yield usage
    finally:
        usage.alive.clear()
        # cuDNN tries its algorithms in whatever room is free, and would make do with less.
        has_tried_algorithms = usage.has_convolved and torch.backends.cudnn.benchmark
        if is_cuda and not has_tried_algorithms and torch.cuda.max_memory_allocated(device) > highest:
            usage.peak = torch.cuda.max_memory_allocated(device) - before
