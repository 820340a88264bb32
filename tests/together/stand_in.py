"""An accelerator made of host memory, which acts like a real one. Importing this registers it for the whole process.

Like CUDA it refuses to mix devices, has generators and a backward thread of its own, and makes the host wait for a
value, and its autocast follows CUDA's lists. Like MPS it has no float64, lacks some operators, and tells its memory
only as a recommendation. Within `as_cuda` it drops those ways of MPS, runs out of memory, and is fastai's own device.
"""

import re
import sys
import traceback
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from pathlib import Path
from unittest.mock import patch

import fastai.callback.fp16
import torch
from fastai.torch_core import default_device, defaults
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

LACKING = {"batch_norm_update_stats", "special_ndtri"}
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
TAKING_HOST_INDICES = {"index", "_index_put_impl_"}
PRODUCTS, CONVOLUTIONS = {"mm", "addmm", "addmm_", "bmm"}, {"convolution", "convolution_backward"}


class Backend(_DummyBackendModule):
    "What `torch.get_device_module` gives. Only the generators know of a second device."

    def __init__(self):
        self.generators, self.recurrent_generator = [torch.Generator(), torch.Generator()], None
        self.memory, self.in_tf32 = 2**33, set()
        self.transfers = None  # a list, while they are counted
        self.is_cuda, self.allocated, self.peak, self.fraction = False, 0, 0, 1.0

    def allocate(self, storage):
        if self.is_cuda and self.allocated + storage.nbytes() > self.fraction * self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.allocated -= size

    def device_count(self):
        return len(self.generators)

    def manual_seed_all(self, seed):
        for index, generator in enumerate(self.generators):
            generator.manual_seed(seed + 1 + index)
        self.recurrent_generator = None

    def _generator(self, device):
        return self.generators[device if isinstance(device, int) else torch.device(device).index or 0]

    def get_rng_state(self, device=0):
        return self._generator(device).get_state()

    def set_rng_state(self, state, device=0):
        self._generator(device).set_state(state)
        self.recurrent_generator = None

    def recurrent_mask(self, shape):
        "As cuDNN draws an RNN's dropout: from a state of its own, which is seeded anew once the generator's is set."
        if self.recurrent_generator is None:
            seed = torch.randint(2**31, (), generator=self.generators[0])
            self.recurrent_generator = torch.Generator().manual_seed(int(seed))
        return torch.empty(shape).bernoulli_(generator=self.recurrent_generator).to(DEVICE)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def recommended_max_memory(self):
        return self.memory

    def current_allocated_memory(self):
        return 0

    driver_allocated_memory = current_allocated_memory


class Guard(torch._C._acc.DeviceGuard):
    """torch asks this for the device's type even while an error unwinds a backward pass, and aborts if the call fails.

    Any call does fail while an error is pending, so the error is set aside here and raised again by `_run_backward`.
    """

    def type_(self, kind=torch._C._autograd.DeviceType.PrivateUse1, any_call=partial(int)):  # noqa: B008
        try:
            any_call()
        except SystemError as error:
            _SET_ASIDE.append(error.__cause__)
        return kind


def _run_backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
    try:
        return run(*args, **kwargs)
    except Exception:
        if not _SET_ASIDE:
            raise
    raise _SET_ASIDE.pop()


BACKEND, GUARD, _SET_ASIDE = Backend(), Guard(), []
_setup_privateuseone_for_python_backend("standin", BACKEND, device_guard=GUARD)
torch.autograd._engine_run_backward = _run_backward
DEVICE, HOST = torch.device("standin", 0), torch.device("cpu")
_HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@contextmanager
def as_cuda(memory=2**33):
    "Make this fastai's default device and that of `to_fp16`, with an allocator like CUDA's and so much free `memory`."
    backend = {
        "is_cuda": True,
        "memory": BACKEND.allocated + memory,
        "mem_get_info": lambda _=None: (BACKEND.memory - BACKEND.allocated, BACKEND.memory),
        "memory_allocated": lambda _=None: BACKEND.allocated,
        "memory_reserved": lambda _=None: BACKEND.allocated,
        "max_memory_allocated": lambda _=None: BACKEND.peak,
        "reset_peak_memory_stats": lambda _=None: setattr(BACKEND, "peak", BACKEND.allocated),
        "get_per_process_memory_fraction": lambda _=None: BACKEND.fraction,
        "set_per_process_memory_fraction": lambda fraction, _=None: setattr(BACKEND, "fraction", fraction),
    }
    precision = {
        "autocast": lambda _, **options: torch.autocast(DEVICE.type, **options),
        "GradScaler": lambda _, **options: torch.amp.GradScaler(DEVICE.type, **options),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(BACKEND, create=True, **backend))
        stack.enter_context(patch.multiple(fastai.callback.fp16, **precision))
        stack.enter_context(patch.object(defaults, "use_cuda", None))
        for name, module in list(sys.modules.items()):
            if name.startswith("fastai") and vars(module).get("default_device") is default_device:
                stack.enter_context(patch.object(module, "default_device", lambda: DEVICE))
        BACKEND.peak = BACKEND.allocated
        yield BACKEND


@contextmanager
def counting_transfers():
    'Yields a list that gets "sync" or "upload" for each, with the line that caused it.'
    BACKEND.transfers = []
    try:
        yield BACKEND.transfers
    finally:
        BACKEND.transfers = None


def _note(kind):
    if BACKEND.transfers is not None:
        frames = traceback.extract_stack()
        ours = [f"{Path(each.filename).name}:{each.lineno}" for each in frames if "fastai_accum" in each.filename]
        BACKEND.transfers.append((kind, ours[-1:]))


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _lay_over(tensor, source):
    "Make `tensor` a view of the memory of `source`, which is on the other device."
    memory = source.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    alias.owner = memory
    place = source.storage_offset(), source.shape, source.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_HOST_KEYS, tensor, alias, *place)


def _check_devices(operator, name, args, kwargs):
    strangers = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and not _is_here(each)]
    if name == "copy_":
        if strangers:
            _note("upload" if _is_here(args[0]) else "sync")
    elif name in TAKING_HOST_INDICES and _is_here(args[0]):
        for _ in filter(torch.Tensor.dim, strangers):
            _note("upload")
    elif any(each.ndim or name == "cat" or (each is args[0] and operator._schema.is_mutable) for each in strangers):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    has_mask = name in TAKING_HOST_INDICES and any(_is_here(each) and each.dtype == torch.bool for each in args[1])
    if name in WAITING or has_mask:
        _note("sync")


@contextmanager
def _drawing_here():
    state = torch.get_rng_state()
    torch.set_rng_state(BACKEND.generators[0].get_state())
    yield
    BACKEND.generators[0].set_state(torch.get_rng_state())
    torch.set_rng_state(state)


def _compute(operator, name, args, kwargs):
    originals = {}
    is_in_tf32 = name in BACKEND.in_tf32 and len(args[name.startswith("addmm")]) > 4  # small shapes get other kernels

    # CUDA adds up a product of half-precision numbers in float32. A CPU's own kernels for those are also very slow.
    is_widened = name in PRODUCTS | CONVOLUTIONS and args[1].element_size() == 2 and not operator._schema.is_mutable

    def to_host(value):
        if not _is_here(value):
            return HOST if isinstance(value, torch.device) else value
        view = torch.empty(value.shape if not value.numel() else 0, dtype=value.dtype)  # an empty one may be resized
        view = _lay_over(view, value) if value.numel() else view
        originals[id(view)] = view, value
        if (
            is_in_tf32
            and view.dtype == torch.float32
            and view.ndim > 1
            and not (operator._schema.is_mutable and value is args[0])
        ):
            return (view.view(torch.int32) & -(2**13)).view(torch.float32)
        return view.float() if is_widened and view.dtype == args[1].dtype else view

    def to_device(value):
        if not isinstance(value, torch.Tensor) or (name == "copy_" and not _is_here(args[0])):
            return value
        value = value.to(args[1].dtype) if is_widened else value
        if value.dtype == torch.float64 and not BACKEND.is_cuda:
            raise TypeError("The stand-in device does not support float64")
        if id(value) not in originals:
            BACKEND.allocate(value.untyped_storage())
            return _lay_over(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        original = originals[id(value)][1]
        return original if original.shape == value.shape else _lay_over(original, value)

    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return tree_map(to_device, operator(*host_args, **host_kwargs))
    with _drawing_here():
        return tree_map(to_device, operator(*host_args, **host_kwargs))


def _kernel(operator, name):
    def run(*args, **kwargs):
        if name in LACKING and not BACKEND.is_cuda:
            raise NotImplementedError(f"The operator aten::{name} is not implemented for the stand-in device")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            if operator.is_view or name in ("set_", "is_set_to"):  # these never touch the memory
                return operator.redispatch(_HOST_KEYS, *args, **kwargs)
            _check_devices(operator, name, args, kwargs)
            return _compute(operator, name, args, kwargs)

    return run


def _is_cast(value):
    return _is_here(value) and value.is_floating_point() and value.dtype != torch.float64


def _cast(tensor, dtype):
    "As on CUDA, a weight's copy in half precision is kept until autocast ends."
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    if not (is_weight and dtype != torch.float32 and torch.is_autocast_cache_enabled()):
        return tensor.to(dtype)
    if id(tensor) not in _CASTS:
        _CASTS[id(tensor)] = tensor, tensor.to(dtype)
    return _CASTS[id(tensor)][1]


def _clear_casts(clear=torch.clear_autocast_cache):
    _CASTS.clear()
    clear()


_CASTS, torch.clear_autocast_cache = {}, _clear_casts


def _autocast_kernel(operator, policy):
    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            dtype = torch.float32 if "FP32" in policy else torch.get_autocast_dtype(DEVICE.type)
            if policy == "PROMOTE":
                dtype = reduce(torch.promote_types, [each.dtype for each in tree_leaves(args) if _is_cast(each)], dtype)
            if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())) and "DTYPE" in policy:
                return operator(*args, **kwargs)
            args, kwargs = tree_map_only(_is_cast, lambda each: _cast(each, dtype), (args, kwargs))
            return operator(*args, **kwargs)

    return run


def _autocast_lists():
    "Yield each operator with its policy, from the header in which this release of torch lists them for CUDA."
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy in "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE":
        listed = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            yield getattr(getattr(torch.ops.aten, name), overload or "default"), policy


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    "As on CUDA, the usual case takes a kernel that never holds all the scores."
    aten, scale = torch.ops.aten, options.get("scale")
    if attn_mask is None and not dropout_p and query.ndim == 4 and query.shape == key.shape == value.shape:
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=scale)[0]
    return aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )


def _to_copy(tensor, **options):
    "A copy that does not block would ask for pinned memory."
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.ops.aten._to_copy.default.redispatch(_HOST_KEYS, tensor, **options | {"non_blocking": False})


def _register(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_left_to_backends = not overload and name in {"copy_", *CONVOLUTIONS}
        is_computed = has_kernel(full_name, "CPU") or is_left_to_backends
        if full_name.startswith("aten::") and is_computed and not has_kernel(full_name, "CompositeImplicitAutograd"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(operator, _kernel(operator, name), "PrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":  # `model.to` then keeps its parameters, as it does for a GPU
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
        library.impl("scaled_dot_product_attention", _attention, key)
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    for operator, policy in _autocast_lists():
        library.impl(operator, _autocast_kernel(operator, policy), "AutocastPrivateUse1")


def _loaded(storage, location):
    "torch would ask for an allocator."
    if location.startswith(DEVICE.type):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(DEVICE).untyped_storage()


def _cloned(storage, clone=torch.UntypedStorage.clone):
    "`deepcopy` would ask for an allocator too."
    if storage.device.type != DEVICE.type:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _cloned
torch.serialization.register_package(0, lambda _: None, _loaded)
_KERNELS, _FALLBACKS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register(_KERNELS)
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
