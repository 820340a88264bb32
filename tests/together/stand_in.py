"""An accelerator made of host memory, which acts like a real one. Importing this registers it for the whole process.

Like CUDA it refuses to mix devices, has generators and a backward thread of its own, and makes the host wait for a
value. Like MPS it has no float64, lacks some operators, and tells its memory only as a recommendation.
"""

import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

LACKING = {"batch_norm_update_stats"}
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
TAKING_HOST_INDICES = {"index", "_index_put_impl_"}
PRODUCTS, CONVOLUTIONS = {"mm", "addmm", "addmm_", "bmm"}, {"convolution", "convolution_backward"}


class Backend(_DummyBackendModule):
    "What `torch.get_device_module` gives. Only the generators know of a second device."

    def __init__(self):
        self.generators, self.recurrent_generator = [torch.Generator(), torch.Generator()], None
        self.memory, self.in_tf32 = 2**33, set()
        self.transfers = None  # a list, while they are counted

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


BACKEND = Backend()
_setup_privateuseone_for_python_backend("standin", BACKEND)
DEVICE, HOST = torch.device("standin", 0), torch.device("cpu")
_HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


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
        return view

    def to_device(value):
        if not isinstance(value, torch.Tensor) or (name == "copy_" and not _is_here(args[0])):
            return value
        if value.dtype == torch.float64:
            raise TypeError("The stand-in device does not support float64")
        if id(value) not in originals:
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
        if name in LACKING:
            raise NotImplementedError(f"The operator aten::{name} is not implemented for the stand-in device")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            if operator.is_view or name in ("set_", "is_set_to"):  # these never touch the memory
                return operator.redispatch(_HOST_KEYS, *args, **kwargs)
            _check_devices(operator, name, args, kwargs)
            return _compute(operator, name, args, kwargs)

    return run


def _in_half_precision(operator):
    def run(*args):
        dtype = torch.get_autocast_dtype(DEVICE.type)
        with torch.autocast(DEVICE.type, enabled=False):
            return operator(*(each.to(dtype) if _is_here(each) else each for each in args))

    return run


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    "As on CUDA, the usual case takes a kernel that never holds all the scores."
    aten, scale = torch.ops.aten, options.get("scale")
    if attn_mask is None and not dropout_p and query.ndim == 4 and query.shape == key.shape == value.shape:
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=scale)[0]
    return aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )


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
    library.impl("linear", _in_half_precision(torch.ops.aten.linear.default), "AutocastPrivateUse1")


def _loaded(storage, location):
    "torch would ask for an allocator."
    if location.startswith(DEVICE.type):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(DEVICE).untyped_storage()


torch.serialization.register_package(0, lambda _: None, _loaded)
_KERNELS, _FALLBACKS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register(_KERNELS)
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
