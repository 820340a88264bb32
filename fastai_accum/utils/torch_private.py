"""Everything that we use of torch and that torch does not promise to keep"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias, cast

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from fastcore.basics import noop
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastai_accum.utils.messages import names

BatchNorm: TypeAlias = nn.modules.batchnorm._BatchNorm
TorchDispatchMode: TypeAlias = torch.utils._python_dispatch.TorchDispatchMode
dispatch_modes: Callable[[], list[Any]] = torch.utils._python_dispatch._get_current_dispatch_mode_stack
tree_leaves, tree_map_only = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map_only
DisableTorchFunction = torch._C.DisableTorchFunction
no_torch_function: Any = torch._C._disabled_torch_function_impl
multiply_all, zero_all = torch._foreach_mul_, torch._foreach_zero_
# A checkpoint raises this through the model, once it has recomputed all that it needs.
StopRecomputation = torch.utils.checkpoint._StopRecomputationError
next_graph_number = torch._C._autograd._get_sequence_nr
backward_pass_id = torch._C._current_graph_task_id  # -1 outside any
backward_fills_grad: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # False within `autograd.grad`
make_wrapper, without_python_dispatch = Tensor._make_wrapper_subclass, torch._C._DisableTorchDispatch
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
# A module calls this attribute, if it has one, in place of its hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
# What every module holds that is not its state.
MODULE_MACHINERY = frozenset(vars(nn.Module())) - {"training", "_buffers"}


def graph_number(node: Any) -> int:
    "When a tensor's `grad_fn` joined the graph, as `next_graph_number` counts."
    return int(node._sequence_nr())


def function_of(node: Any) -> type:
    "The custom Function whose node this is."
    return cast(type, node._forward_cls)


def unfolds_patches(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> bool:
    "Whether this convolution on a CPU copies out every patch. `settings` are `aten.convolution`'s, from the stride on."
    return str(torch._C._select_conv_backend(x, weight, None, *settings).name).startswith("Slow")


@cache
def only_makes_tensors(operation: Any) -> bool:
    "Whether a dispatched operation is one of torch's own that returns new tensors, and does nothing else."
    return getattr(operation, "namespace", None) == "aten" and not (operation.is_view or operation._schema.is_mutable)


@cache
def written_arguments(operation: Any) -> list[tuple[int, str]]:
    "Return the places and the names of the arguments that a dispatched operation changes."
    declared = enumerate(operation._schema.arguments)
    return [(index, each.name) for index, each in declared if each.alias_info and each.alias_info.is_write]


def has_own_dispatch(cls: Any) -> bool:
    "Whether a class of tensors carries out torch's operations itself."
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    "Return a dispatched operation's arguments by their names, with the default of its `dim`."
    declared = operation._schema.arguments
    defaults = {each.name: each.default_value for each in declared if each.name == "dim" and each.has_default_value()}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs


def python_kernel(operation: Any, tensors: list[Tensor]) -> Any:
    "The CPU's kernel of an operation that a package has written in Python, as bitsandbytes does. None for any other."
    if getattr(operation, "namespace", "aten") == "aten" or {(x.device.type, x.is_quantized) for x in tensors} != {
        ("cpu", False)
    }:
        return None
    keys = {f"{operation.name().replace('::', '/')}/{key}" for key in ("CPU", "CompositeExplicitAutograd")}
    is_python = not keys.isdisjoint(torch.library._impls)
    return partial(operation.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)) if is_python else None


def is_transforming() -> bool:
    "Whether `torch.func`, forward-mode differentiation or `jit.trace` is at work. Those need the model as it is."
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(torch._C._are_functorch_transforms_active() or is_forward_mode or torch._C._is_tracing())


def version(tensor: Tensor) -> int:
    "A number that grows when `tensor` is changed in place."
    return 0 if tensor.is_inference() else tensor._version


_WRITES = names("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __iand__ __ior__")


def is_in_place(name: str) -> bool:
    "Whether torch's function of this name changes its first argument."
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def local_part(tensor: Tensor) -> Tensor:
    "This process's shard of a `DTensor`, and any other tensor as it is."
    return cast(Tensor, getattr(tensor, "_local_tensor", tensor))


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and local_part(value) is not value


def fsdp_state(unit: Any) -> Any:
    "What FSDP's hooks on a module that has been through `fully_shard` are methods of."
    return unit._get_fsdp_state()


def begins_fsdp_backward(model: nn.Module, loss: Tensor) -> None:
    "FSDP waits for a gradient at the model's outputs, which a loss on deferred logits goes round."
    if loss.requires_grad:
        loss.register_hook(fsdp_state(model)._pre_backward)


def own_call(module: nn.Module) -> Callable[..., Any]:
    "What calling `module` does now, hooks included."
    call: Callable[..., Any] = vars(module).get(CALL_OVERRIDE) or module._call_impl
    return call


def is_compiled(module: nn.Module) -> bool:
    "Return whether `module` has been through `torch.compile(module)` or `module.compile()`."
    return "_orig_mod" in module._modules or hasattr(vars(module).get(CALL_OVERRIDE), "_torchdynamo_orig_callable")


def hook_registries(module: nn.Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    "Return the hooks that run before the `forward` of `module`, and those that run after it."
    return module._forward_pre_hooks, module._forward_hooks


def has_backward_hook(module: nn.Module) -> bool:
    return bool(module._backward_hooks)


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    "Where a module keeps its own parameters, buffers and children."
    return module._parameters, module._buffers, module._modules


def all_modules(model: nn.Module) -> list[nn.Module]:
    "Return the modules of `model`, in the order of `modules()`."
    found: dict[Any, None] = {}
    pending: list[Any] = [model]
    while pending:
        if (module := pending.pop()) is not None and module not in found:
            found[module] = None
            pending += list(module._modules.values())[::-1]
    return list(found)


def all_parameters(model: nn.Module) -> list[Tensor]:
    own = [module._parameters.values() for module in all_modules(model)]
    return list({id(each): each for values in own for each in values if each is not None}.values())


def module_settings(model: nn.Module, kinds: set[type]) -> tuple[Any, ...]:
    "Each module, its number of hooks, and its attributes of these `kinds`: a text as it is, and others by their truth."
    found: list[Any] = []
    for module in all_modules(model):
        found += module, len(module._forward_hooks) + len(module._forward_pre_hooks), "forward" in vars(module)
        for value in vars(module).values():
            if type(value) in kinds:
                found.append(value if type(value) is str else not value)
    return tuple(found)


add_all, subtract_all, negated = torch._foreach_add_, torch._foreach_sub_, torch._foreach_neg


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def gradient_hooks(parameter: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    "The hooks that see each gradient as it arrives, and those that see `.grad` afterwards."
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def gradient_hooks_of(parameters: Sequence[Tensor]) -> list[tuple[Any, Any]]:
    "Return what `gradient_hooks` does for each of the `parameters`, with None where it has never had a hook."
    return [(each._backward_hooks, each._post_accumulate_grad_hooks) for each in parameters]


def accumulator_hooks(parameters: list[Any]) -> list[list[dict[int, Any]]]:
    "Return the hooks on the node that adds to each parameter's `.grad`. Call it with torch functions disabled."
    found: list[list[Any]] = []
    for tensor in parameters:
        found.append([])
        if not tensor.requires_grad:
            continue
        # The node lives only while someone holds it, and a mark on it shows whether anyone does.
        tensor.view_as(tensor).grad_fn.next_functions[0][0].metadata["is_held"] = True
        node = tensor.view_as(tensor).grad_fn.next_functions[0][0]
        if "is_held" in node.metadata:
            with node.register_prehook(noop) as before, node.register_hook(noop) as after:
                found[-1] += before.hooks_dict_ref(), after.hooks_dict_ref()
    return found


def has_step_hooks(opt: torch.optim.Optimizer) -> bool:
    "Return whether any hook runs before or after the steps of a torch optimizer."
    module = import_module("torch.optim.optimizer")
    own = opt._optimizer_step_pre_hooks or opt._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


def is_step_counter(step: Any) -> bool:
    "Return whether `step` is the wrapper with which torch's schedulers count an optimizer's steps."
    return hasattr(step, "_wrapped_by_lr_sched")


def communication_hooks(wrapper: Any) -> list[tuple[Any, Any]]:
    "Each hook of a `DistributedDataParallel`, with its state."
    if not hasattr(wrapper, "_comm_hooks"):
        raise ValueError(
            f"A DistributedDataParallel's communication hooks cannot be read in torch {torch.__version__}, so they "
            "would be lost. Upgrade fastai_accum, or use an earlier torch."
        )
    return list(wrapper._comm_hooks)


def has_live_workers(dl: Any) -> bool:
    "Whether a loader's persistent workers have been started."
    return isinstance(dl, torch.utils.data.DataLoader) and dl.persistent_workers and dl._iterator is not None


def _with_l1_weight(function: Any, relevant: Any, *args: Any, **kwargs: Any) -> Any:
    "Hand a call to a mode as `torch.nn.functional` does, but with the `weight` that `l1_loss` leaves out."
    weight = {"weight": relevant[2]} if function is F.l1_loss and relevant[2:] else {}
    return torch.overrides.handle_torch_function(function, relevant, *args, **weight | kwargs)


class FunctionMode(TorchFunctionMode):
    "While it is entered, this hands every call of a torch function to `call`."

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def __enter__(self) -> Any:
        self._outer = [*vars(self).get("_outer", ()), vars(F)["handle_torch_function"]]
        vars(F)["handle_torch_function"] = _with_l1_weight
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        vars(F)["handle_torch_function"] = self._outer.pop()
        super().__exit__(*error)  # type: ignore[no-untyped-call]


def as_edges(tensors: Tensor | Sequence[Any]) -> list[Any]:
    "Return graph edges for `tensors`. Given tensors, `backward` would run with any function mode switched off."
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    return [torch.autograd.graph.get_gradient_edge(each) if isinstance(each, Tensor) else each for each in listed]


def saving_hooks() -> Any:
    "Return the pair of hooks that autograd now saves tensors through, or None. A checkpoint sets a pair of its own."
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved(node: Any, name: str) -> Any:
    "Return what a node of the autograd graph has saved under `name` for its backward pass, or None."
    return getattr(node, f"_saved_{name}", None)


def input_shape(node: Any) -> torch.Size:
    "Return the shape of the first argument with a gradient that the operation behind `node` was given."
    parent, index = next(edge for edge in node.next_functions if edge[0] is not None)
    return torch.Size(parent._input_metadata[index].shape)


def result_shape(node: Any) -> torch.Size:
    "Return the shape of the first result of the operation behind `node`."
    return torch.Size(node._input_metadata[0].shape)


def lengths_of(tensors: Sequence[Tensor], order: int = 1) -> list[Tensor]:
    "Return the norm of each of the `tensors`, in few kernels."
    return list(torch._foreach_norm(list(tensors), order))


def spaces_of(modules: list[nn.Module]) -> list[tuple[nn.Module, dict[Any, Any]]]:
    "Return the dictionaries in which the `modules` keep their attributes, their buffers and their forward hooks."
    return [
        (each, space)
        for each in modules
        for space in (vars(each), each._buffers, each._forward_pre_hooks, each._forward_hooks)
        if isinstance(space, dict)
    ]


def parameter_spaces(modules: list[nn.Module]) -> list[dict[str, Any]]:
    "Return the dictionaries in which the `modules` keep their own parameters."
    return [each._parameters for each in modules]


def buffers_of(modules: list[nn.Module]) -> list[tuple[tuple[nn.Module, str], Tensor]]:
    "Return each buffer of the `modules`, with its module and its name."
    return [((each, name), held) for each in modules for name, held in each._buffers.items() if held is not None]


def output_hooks(model: nn.Module) -> list[Any]:
    "Return the hooks that see the output of `model`, or of any module inside it."
    return [hook for each in all_modules(model) for hook in each._forward_hooks.values()]


function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
