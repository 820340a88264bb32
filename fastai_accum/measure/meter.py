"""Measure the memory of tensors, and stop an operation that would take too much"""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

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


def _described(values: Iterable[Any]) -> tuple[Any, ...]:
    "Return an operation's arguments in a form that can be hashed, and holds no memory."
    return tuple(
        [
            ((each.shape, each.stride(), each.dtype, each.is_cpu) if each.layout == torch.strided else None)
            if isinstance(each, Tensor)
            else _described(each)
            if isinstance(each, list)
            else each
            for each in values
        ]
    )


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return list(map(_on_meta, value))
    return "meta" if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value


def _new_tensors(result: Any, inputs: Iterable[Any], kind: str) -> list[Tensor]:
    "Return the tensors in `result` that have memory of their own, on this `kind` of device."
    given = {id(each.untyped_storage()) for each in operands(inputs)}  # `_unsafe_view` is not declared a view
    return [
        each
        for each in operands([result])
        if each.device.type == kind and not isinstance(each, Deferred) and id(each.untyped_storage()) not in given
    ]


def _foreseen(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, room: float) -> int:
    "Return the bytes that a call is about to take on `device`, or 0 if that is unknown or plainly less than `room`."
    tensors = operands(args)
    places = [kwargs["device"]] if kwargs.get("device") else [tensor.device for tensor in tensors]
    with may_fail(even_for_memory=True):  # the size may depend on the values
        is_small = torch.Tag.pointwise in operation.tags and 16 * torch.broadcast_tensors(*tensors)[0].numel() < room
        if not is_small and any(place.type == device.type for place in places):
            result = operation(*(given := _on_meta(args)), **{name: _on_meta(each) for name, each in kwargs.items()})
            made = _new_tensors(result, given, "meta")
            return sum(each.nbytes for each in made) + _scratch_bytes(operation, args, made, device)
    return 0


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


def _attention_scratch(args: Sequence[Any], is_layer: bool) -> int:
    "Outside training, torch's transformer layers run as one kernel, which holds every head's scores."
    x, heads, masks = args[0], args[2 if is_layer else 4], operands(args[18 if is_layer else 9 :])
    per_feature = x.nbytes // x.shape[-1]
    scores, hidden = heads * x.shape[1] * (2 if masks else 1), len(args[14]) if is_layer else 0
    return int(per_feature * max(scores + 5 * x.shape[-1], hidden + 2 * x.shape[-1]))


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


def _scratch_bytes(operation: Any, args: Sequence[Any], results: list[Tensor], device: torch.device) -> int:
    "Return about the most that a CPU's kernel holds beside its `results`. Other devices count that themselves."
    if device.type != "cpu" or not results:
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
        own = sum(each.nbytes for each in operands([*args, *results])) // 4 + 2**15  # its parts are aligned to pages
        own += (args[1].nbytes + args[2].nbytes) * (2 if torch.is_grad_enabled() or len(results) > 4 else 1)
        if operation is _aten.mkldnn_rnn_layer.default:  # the gates are a result only with a graph, and never on meta
            own += results[0].nbytes * (15 * results[0].is_meta if torch.is_grad_enabled() else 4)
    elif operation in (_aten._transformer_encoder_layer_fwd.default, _aten._native_multi_head_attention.default):
        own = _attention_scratch(args, is_layer=operation is _aten._transformer_encoder_layer_fwd.default)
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
    by_operation: dict[tuple[Any, str], int] = field(default_factory=dict)  # the most that was held during each kind
    alive: dict[int, tuple[int, str, Any, Any]] = field(default_factory=dict)

    def held_from(self, phase: str) -> Counter[Any]:
        "Return the bytes that were allocated in `phase` and are still held, by owner."
        held: Counter[Any] = Counter()
        for size, made_in, owner, _ in list(self.alive.values()):
            held[owner] += size * (made_in == phase)
        return held


_CALLS: dict[
    Hashable, tuple[int, int]
] = {}  # the bytes of the results and of the scratch space, of calls that have run
_MOST_CALLS = 2**14


class _StorageCounter(TorchDispatchMode):
    "Sees every operation of a fit under a budget, so a call that has run before takes a short path."

    def __init__(self, usage: Usage, device: torch.device, in_detail: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.usage, self.device, self.in_detail = usage, device, in_detail
        self._setting = device.type, torch.get_num_threads()

    def _follow(self, storage: torch.UntypedStorage) -> int:
        usage, key, size = self.usage, id(storage), storage.nbytes()
        if key in usage.alive:
            return 0

        def release(_: Any) -> None:
            usage.current -= size
            usage.alive.pop(key, None)

        usage.alive[key] = size, usage.phase, usage.owner, weakref.ref(storage, release)
        usage.current += size
        return size

    def _allow(self, size: int) -> None:
        if size > self.usage.ceiling:
            raise OverBudget(f"Out of memory: this needs {show_bytes(size)}, and the budget leaves less.")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(issubclass(cls, Deferred) for cls in types):  # what it computes comes here again
            return NotImplemented
        with DisableTorchFunction():
            if (
                self.usage.is_paused
                or getattr(func, "is_view", False)
                or (types and any(map(is_sharded, operands(args))))
            ):
                return func(*args, **kwargs or {})
            return self._counted(func, args, kwargs or {})

    def _counted(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        usage, key, known, kernel = self.usage, None, None, None
        usage.has_convolved |= func is _aten.convolution.default
        if only_makes_tensors(func):
            with suppress(RuntimeError, TypeError):  # an argument has no strides, or no hash
                # With a graph, a kernel may return more, as an LSTM does its gates.
                call = func, self._setting, torch.is_grad_enabled(), _described(args), _described(kwargs.values())
                known, key = _CALLS.get(call), call
            if (room := usage.ceiling - usage.current) < math.inf:
                self._allow(usage.current + (sum(known) if known else _foreseen(func, args, kwargs, self.device, room)))
        else:
            kernel = python_kernel(func, operands(args))
        with self if kernel else nullcontext():  # its scratch space is made of tensors
            result = (kernel or func)(*args, **kwargs)
        if known and known[0] and type(result) is Tensor and result.layout == torch.strided:
            made = [result]
        else:
            is_in_place = args and result is args[0]
            made = [] if is_in_place else _new_tensors(result, [*args, *kwargs.values()], self.device.type)
        size = sum([self._follow(each.untyped_storage()) for each in made])
        if key and not known:
            if len(_CALLS) >= _MOST_CALLS:
                _CALLS.clear()
            known = _CALLS[key] = size, _scratch_bytes(func, args, made, self.device)
        if size:
            self._note(func, usage.current + (known[1] if known else 0))
        return result

    def _note(self, func: Any, held: int) -> None:
        usage = self.usage
        if held > usage.peak:
            usage.peak, usage.peak_phase = held, usage.phase
        if self.in_detail:
            usage.timeline.append((usage.phase, held))
            test = "tested with a graph" if torch.is_grad_enabled() else "tested"
            kind = func, "run" if IN_TRIAL.get() is None else test
            usage.by_operation[kind] = max(held, usage.by_operation.get(kind, 0))
        self._allow(held)


def note_freed(tensors: Iterable[Tensor]) -> None:
    "Tell the running meters that these `tensors`, which may be older than they are, are about to be freed."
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
