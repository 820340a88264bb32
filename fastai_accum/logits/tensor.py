"""A tensor that has a shape and a place in the graph, but no values until something needs them"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakSet

import torch
import torch.nn.functional as F
from fastcore.basics import noop
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import wrap_torch_function

from fastai_accum.logits.operations import Reduction, View, by_rows, joined, picked
from fastai_accum.logits.projection import MOST_ROWS, Given, Logits, Projection, class_loss_by_row
from fastai_accum.model.in_place import autocast_operands, product
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.graphs import nodes_behind
from fastai_accum.utils.messages import names
from fastai_accum.utils.nests import operands, tensors_in
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    make_wrapper,
    tree_map_only,
    without_python_dispatch,
)
from fastai_accum.utils.trials import IN_TRIAL


class DeferredLogits(Deferred):
    "A `View`, as a tensor."

    logits: Logits

    def __new__(cls, logits: Logits, like: Tensor) -> "DeferredLogits":
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        self: Any = cast(Any, make_wrapper)(cls, like.shape, dtype=like.dtype, device=logits.rows[0].device, **layout)
        self.logits = logits
        if logits.values is None:
            UNREAD.add(logits)
        return cast(DeferredLogits, self)

    def __init__(self, *_: Any) -> None:
        pass

    def glimpse(self) -> Tensor:
        with DisableTorchFunction():
            if not (found := _view(self).rows()):
                return _values(self, "a comparison")
            rows, dim = found
            if self.logits.values is not None:
                return _values(self, None).narrow(dim, 0, min(16, self.shape[dim]))
            return self.logits.glimpse(rows.flatten()).view(*rows.squeeze(dim).shape, -1).movedim(-1, dim)

    def computed(self) -> Tensor:
        with DisableTorchFunction():
            return _values(self, None)

    @staticmethod
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function in (F.cross_entropy, F.nll_loss):
            loss = _class_loss(function, **inspect.signature(function).bind(*args, **kwargs).arguments)
            if loss is not None:
                return loss
        return _with_reductions(function, args, kwargs)

    def bytes_kept(self, keeps_unread: bool) -> dict[Any, int]:
        "Return the bytes that these logits keep in memory. Unread ones need their values, or their layer's weight."
        logits, weight = self.logits, self.logits.projections[0].cast
        unread = min(logits.count, weight.shape[1]) * keeps_unread
        own = {logits: weight[:, 0].nbytes * unread if logits.values is None else logits.values.nbytes}
        return {**own, **{each: each.hidden.nbytes for each in logits.projections}}

    def as_subclass(self, cls: Any) -> Any:
        "Return this tensor itself. fastai's losses cast to a class that it cannot become."
        return self

    @classmethod
    def _before_cast(cls, tensor: Tensor) -> Any:
        "Keep a plain result plain, where fastai would cast it back to the class of its input."
        return SimpleNamespace(as_subclass=lambda _: tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with DisableTorchFunctionSubclass():
            if name in ("register_hook", "retain_grad"):
                for projection in args[0].logits.projections:
                    projection.is_watched = True
            if name in _NEED_MEMORY:
                return getattr(_values(args[0], name), name)(*args[1:], **kwargs)
            is_plain = name in ("__get__", "backward", "grad")  # no gradient is to be deferred
            return func(*args, **kwargs) if is_plain else cls.call(func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with DisableTorchFunction():
            if torch.Tag.inplace_view in func.tags:
                with without_python_dispatch():
                    return func(*args, **kwargs)
            if (result := _lazily(func, args, kwargs)) is not None:
                return result
            if call := _CALL.get():
                call.has_read = True
            real = tree_map_only(DeferredLogits, partial(_values, reader=func.overloadpacket.__name__), (args, kwargs))
            return func(*real[0], **real[1])


_NEED_MEMORY = names("numpy tolist __array__ __repr__ __reduce_ex__ __deepcopy__ __dlpack__ data_ptr")
UNREAD: WeakSet[Logits] = WeakSet()  # whose values were not known when they were made


def _view(tensor: DeferredLogits) -> View:
    like = torch.empty(tensor.logits.count * tensor.logits.classes, dtype=tensor.dtype, device="meta")
    has_gradient = tensor.requires_grad and (tensor.grad_fn is not None or bool(IN_TRIAL.get()))
    like = like.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return View(tensor.logits, like, has_gradient and torch.is_grad_enabled())


def _values(tensor: DeferredLogits, reader: str | None) -> Tensor:
    logits = tensor.logits
    if logits.values is None:
        # `generate` reads a few rows that have no graph.
        if reader and (logits.count > MOST_ROWS or any(each.has_graph for each in logits.projections)):
            logits.projections[0].on_read(reader)
        logits.values = logits.computed().contiguous()
    return logits.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass
class _Call:
    "One attempt at a function of the user's logits."

    answers: Iterator[Any]  # to its reductions, as far as they are known
    may_reduce: bool
    has_read: bool = False


class _Unanswered(Exception):
    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


def _attempt(call: _Call | None, function: Any, args: Any, kwargs: Any) -> Any:
    token = _CALL.set(call)
    try:
        return function(*args, **kwargs)
    finally:
        _CALL.reset(token)


def _with_reductions(function: Any, args: Any, kwargs: Any) -> Any:
    # Autograd would take the result for that of the operation, if an ordinary argument needed a gradient.
    others = [each for each in operands([*args, *kwargs.values()]) if not isinstance(each, DeferredLogits)]
    may_reduce = bool(IN_TRIAL.get()) or not (torch.is_grad_enabled() and any(each.requires_grad for each in others))
    answers: list[Any] = []
    while True:
        call = _Call(iter(tree_map_only(Tensor, lambda each: each.detach().clone(), answers)), may_reduce)
        try:
            result = _attempt(call, function, args, kwargs)
            break
        except _Unanswered as unanswered:
            reduction = unanswered.reduction
        answers.append(_attempt(None, reduction.computed, (), {}))
    if not answers or call.has_read or any(isinstance(each, DeferredLogits) for each in tensors_in(result)):
        return result  # it has autograd's own graph
    if not any(each.requires_grad for each in operands(answers)):
        return result
    return _attempt(_Call(iter(answers), True), function, *tree_map_only(DeferredLogits, Tensor.detach, (args, kwargs)))


_aten = torch.ops.aten


def _lazily(func: Any, args: Any, kwargs: Any) -> Any:
    "Return the result of a dispatched operation, or None if it needs the values."
    tensors, call = operands([*args, *kwargs.values()]), _CALL.get()
    deferred = [each for each in tensors if isinstance(each, DeferredLogits)]
    args, kwargs = tree_map_only(DeferredLogits, _view, (args, kwargs))
    first, device = args[0] if args else None, kwargs.get("device") or deferred[0].device
    if (
        isinstance(first, View)
        and (func.is_view or func is _aten._unsafe_view.default)
        and func is not _aten.view.dtype
    ):
        return tree_map_only(Tensor, partial(DeferredLogits, first.logits), func(first.like, *args[1:], **kwargs))
    if device != deferred[0].device:
        return func(first.like, *args[1:], **kwargs) if device.type == "meta" and isinstance(first, View) else None
    found: View | Reduction | None = None
    if func in (_aten.index_select.default, _aten.index.Tensor):
        found = picked(func, *args) if isinstance(first, View) and not deferred[1:] else None
    elif func is _aten.cat.default:
        found = joined(*args)
    elif call or not tensors[1:]:
        found = by_rows(func, args, kwargs)
    if not isinstance(found, Reduction):
        return found and DeferredLogits(found.logits, found.like)
    if not (call and call.may_reduce and all(map(_is_direct, deferred))):
        return None
    if (answer := next(call.answers, None)) is None:
        raise _Unanswered(found)
    return answer


def _is_direct(tensor: DeferredLogits) -> bool:
    logits = tensor.logits
    if logits.values is not None or any(each.is_watched for each in logits.projections):
        return False
    if not tensor.requires_grad or IN_TRIAL.get():
        return True
    marks, given = (
        [each.mark for each in logits.projections],
        [x.tensor for x in logits.sources if isinstance(x, Given)],
    )

    def is_source(node: Any) -> bool:
        is_given = any(node is each.grad_fn or getattr(node, "variable", None) is each for each in given)
        return is_given or getattr(node, "mark", None) in marks

    between = [node for node in nodes_behind(tensor.grad_fn, is_source) if not is_source(node)]
    is_plain = all(node.next_functions and not isinstance(node, BackwardCFunction) for node in between)
    return is_plain and tensor.grad_fn is not None


def _class_loss(function: Any, **arguments: Any) -> Tensor | None:
    "Return a loss on class indices without computing the rows that are ignored, or None for any other loss."
    tensor, target = arguments.pop("input"), arguments["target"]
    is_usual = all(arguments.get(name) is None for name in ("size_average", "reduce"))
    is_usual = is_usual and arguments.get("reduction") in ("none", "mean", "sum") and not target.is_floating_point()
    found = is_usual and isinstance(tensor, DeferredLogits) and _is_direct(tensor) and _view(tensor).rows()
    if not found or found[1] != 1 or found[0].squeeze(1).shape != target.shape:
        return None
    with torch.set_grad_enabled(torch.is_grad_enabled() and tensor.requires_grad):
        return class_loss_by_row(tensor.logits, found[0].squeeze(1), function, **arguments)


@wrap_torch_function(lambda x, *_, **__: (x,))
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, on_read: Callable[[str], None] = noop, pieces: int = 1
) -> Tensor:
    "Apply `F.linear` with a deferred result. A function mode sees this as one call."
    x, lowered, bias = autocast_operands(x, weight, bias)
    with DisableTorchFunction():
        hidden = x.reshape(-1, x.shape[-1]).clone()  # the model may go on to change its own in place
        projection = Projection(hidden, weight, bias, lowered, on_read, pieces)
        logits = Logits([projection], [torch.arange(len(hidden), device=x.device)])
        like = torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta")
        result = product(x, weight, bias, lowered, lambda *_: DeferredLogits(logits, like))
        if result.grad_fn is not None:
            vars(result.grad_fn)["mark"] = projection.mark
    return result


def settle(weight: Tensor) -> None:
    "Make the unread logits of the layer with this `weight` independent of that weight."
    own = [each for each in UNREAD if each.values is None and any(of.weight is weight for of in each.projections)]
    if sum(each.count for each in own) <= weight.shape[1]:
        for each in own:
            each.values = each.computed().contiguous()
        return
    copies: dict[torch.dtype, Tensor] = {}
    for of in {source for each in own for source in each.sources}:
        if isinstance(of, Given):
            of.keep(of.tensor.detach().clone() if of.is_trained else of.tensor)
        elif of.weight is weight:
            if (dtype := of.cast.dtype) not in copies:
                copies[dtype] = weight.detach().to(dtype, copy=True)
            of.weight = of.cast = copies[dtype]
            of.hidden, of.bias = of.hidden.detach(), None if of.bias is None else of.bias.detach().clone()
