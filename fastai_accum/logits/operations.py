"""Tell from an operation's own description whether it treats each row of logits by itself"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.logits.projection import Given, Logits, Operand, Projection, Step
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.nests import operands
from fastai_accum.utils.torch_private import named_arguments, only_makes_tensors


class View(NamedTuple):
    "A view of `logits`, whose storage is taken to hold one row after another."

    logits: Logits
    like: Tensor  # on the meta device, with the view's shape, strides and type
    has_gradient: bool = False

    def rows(self) -> tuple[Tensor, int] | None:
        "Return the row behind each position, and the dimension of the classes. That is None if some are missing."
        return _rows(self.logits.count, self.logits.classes, self.like, self.logits.rows[0].device)


def _rows(count: int, classes: int, like: Tensor, device: torch.device) -> tuple[Tensor, int] | None:
    dims = [dim for dim in range(like.ndim) if like.shape[dim] > 1 and like.stride(dim) % classes]
    start, misfit = divmod(int(like.storage_offset()), classes)
    if len(dims) != 1 or misfit or (like.shape[dims[0]], like.stride(dims[0])) != (classes, 1) or not like.numel():
        return None
    shape = [1 if dim in dims else length for dim, length in enumerate(like.shape)]
    strides = [stride // classes for stride in like.stride()]
    return torch.arange(count, device=device).as_strided(shape, strides, start), dims[0]


_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_MOST_STEPS = 256
# Over several dimensions, these may take the classes first.
_IN_STAGES: dict[Any, Any] = {
    _aten.sum: torch.sum,
    _aten.mean: torch.mean,
    _aten.amax: torch.amax,
    _aten.amin: torch.amin,
    _aten.max: torch.amax,
    _aten.min: torch.amin,
    _aten.all: torch.all,
    _aten.any: torch.any,
}


class Reduction(NamedTuple):
    "Work that leaves a few numbers of each row."

    logits: Logits  # whose chunks are those numbers
    finish: Callable[[list[Tensor]], Any]

    def computed(self) -> Any:
        return self.finish(self.logits.by_row(noop, slice(None)))


def _on_meta(value: Any) -> Any:
    return value.like if isinstance(value, View) else value.to("meta") if isinstance(value, Tensor) else value


def _recipe(
    func: Any, given: dict[str, Any], shape: Sequence[int], dim: int, order: Any = slice(None)
) -> Logits | None:
    "Return the logits that `func` makes. `shape` has their positions, and a 1 at `dim`. `order` sorts their rows."
    sources: list[Projection | Given] = []
    rows: list[Tensor] = []
    first = next(each for each in given.values() if isinstance(each, View)).logits

    def number(source: Projection | Given, own: Tensor) -> int:
        for index, (known, its) in enumerate(zip(sources, rows, strict=True)):
            if known is source and torch.equal(its, own):
                return index
        sources.append(source)
        rows.append(own)
        return len(rows) - 1

    def operand(value: View | Tensor) -> Operand | None:
        if isinstance(value, Tensor):
            own = [1 if index == dim else value.shape[index] for index in range(-value.ndim, 0)]
            places = torch.arange(torch.Size(own).numel(), device=first.rows[0].device).view(own)
            # A copy of what is small, since the user may go on to change it.
            is_kept = value.requires_grad or (value.numel() > first.classes and value.numel() > places.numel())
            source = Given(value if is_kept else value.clone(), dim)
            index = number(source, places.expand(shape).flatten()[order])
            return Operand(Step(), (index,), value.requires_grad and torch.is_grad_enabled())
        logits, found = value.logits, value.rows()
        if (
            logits.values is not None
            or not found
            or (found[1] - value.like.ndim, logits.classes) != (dim, first.classes)
        ):
            return None
        taken = found[0].expand(shape).flatten()[order]
        numbers = (number(source, own[taken]) for source, own in zip(logits.sources, logits.rows, strict=True))
        return Operand(logits.step, tuple(numbers), value.has_gradient)

    made = {name: operand(each) for name, each in given.items() if isinstance(each, View | Tensor)}
    size = 1 + sum(each.step.size if each else _MOST_STEPS for each in made.values())
    return Logits(sources, rows, Step(_call, (func,), given | made, size)) if size <= _MOST_STEPS else None


def _call(func: Any, /, **arguments: Any) -> Any:
    return func(**arguments)


def _shaped(results: list[Tensor], shape: list[int], dim: int, likes: list[Tensor]) -> Any:
    positions = [length for index, length in enumerate(shape, -len(shape)) if index != dim]
    shaped = [
        result.view(*positions, -1).movedim(-1, dim).reshape(like.shape).contiguous()
        for result, like in zip(results, likes, strict=True)
    ]
    return tuple(shaped) if shaped[1:] else shaped[0]


def _in_stages(func: Any, given: dict[str, Any], dim: int, dims: list[int], like: Tensor) -> Reduction | None:
    reduce, shape = _IN_STAGES[func.overloadpacket], list(given["self"].like.shape)
    shape[dim], options = 1, {"dtype": given["dtype"]} if given.get("dtype") else {}
    logits = _recipe(partial(reduce, dim=-1, **options), {"input": given["self"]}, shape, dim)
    return Reduction(logits, lambda found: reduce(found[0].view(shape), dims).reshape(like.shape)) if logits else None


def by_rows(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> View | Reduction | None:
    "Return what a dispatched operation makes of the `View`s among its arguments, or None if it needs their values."
    if not only_makes_tensors(func) or torch.Tag.nondeterministic_seeded in func.tags or func is _aten.renorm.default:
        return None
    given, likes = named_arguments(func, args, kwargs), list[Tensor]()
    view = next((each for each in given.values() if isinstance(each, View)), None)
    is_nested = any(isinstance(item, View | Tensor) for each in given.values() if type(each) is list for item in each)
    if is_nested or view is None or not (found := view.rows()):
        return None
    given.pop("device", None)
    with may_fail():  # torch says what is wrong when it gets the values
        likes = operands([func(**{name: _on_meta(each) for name, each in given.items()})])
    dim, ndim, classes = found[1] - view.like.ndim, view.like.ndim, view.logits.classes
    shape = list(likes[0].shape if likes else ())
    if likes and torch.Tag.pointwise not in func.tags and func not in _COPIES:
        named = given.get("dim")
        dims = [each % ndim - ndim for each in ([named] if isinstance(named, int) else named or range(ndim))]
        if dim in dims and dims[1:] and func.overloadpacket in _IN_STAGES and not likes[1:]:
            return _in_stages(func, given, dim, dims, likes[0])
        shapes = [list(_on_meta(each).shape) for each in given.values() if isinstance(each, View | Tensor)]
        positions = [[1 if index == dim else n for index, n in enumerate(each, -len(each))] for each in shapes]
        if named is None or dims != [dim] or ndim == 1 or any(each != positions[0] for each in positions):
            return None
        given["dim"] = -1 if isinstance(named, int) else [-1]
        if all(each.numel() < view.like.numel() for each in likes):
            logits = _recipe(func, given, positions[0], dim)
            return Reduction(logits, partial(_shaped, shape=positions[0], dim=dim, likes=likes)) if logits else None
    if len(likes) != 1 or not (place := _rows(likes[0].numel() // classes, classes, likes[0], found[0].device)):
        return None
    given.pop("memory_format", None)
    shape[dim], order = 1, slice(None) if likes[0].is_contiguous() else place[0].flatten().argsort()
    logits = _recipe(func, given, shape, dim, order) if place[1] - len(shape) == dim else None
    return View(logits, likes[0]) if logits else None


def picked(func: Any, view: View, *args: Any) -> View | None:
    "Return the positions of `view` that an indexing operation picks, or None if it picks among the classes."
    ndim, logits = view.like.ndim, view.logits
    if func is _aten.index_select.default:
        keeps_classes = args[0] % ndim != ndim - 1
    else:
        is_mask = (torch.bool, torch.uint8)
        keeps_classes = sum(each.ndim if each is not None and each.dtype in is_mask else 1 for each in args[0]) < ndim
    if logits.values is not None or not keeps_classes or not (found := view.rows()) or found[1] != ndim - 1:
        return None
    taken = func(found[0], *args)
    rows = [own[taken.flatten()] for own in logits.rows]
    return View(replace(logits, rows=rows), view.like.new_empty(*taken.shape[:-1], logits.classes))


def joined(views: Sequence[Any], dim: int = 0) -> View | None:
    "Return the `views` as one, if they are results of one layer and have no graph."

    def form(view: Any) -> Any:
        found = view.rows() if isinstance(view, View) and not view.has_gradient else None
        if not found or found[1] != view.like.ndim - 1 or view.logits.values is not None or view.logits.sources[1:]:
            return None
        of = view.logits.projections[0]
        return id(of.weight), of.cast.dtype, view.like.dtype, view.logits.step

    forms = list(map(form, views))
    if None in forms or any(each != forms[0] for each in forms) or dim % views[0].like.ndim == views[0].like.ndim - 1:
        return None
    inputs = [view.logits.sources[0].inputs(view.logits.rows[0][view.rows()[0][..., 0]]) for view in views]
    with torch.no_grad():
        hidden, first = torch.cat(inputs, dim), views[0].logits
        source = replace(first.sources[0], hidden=hidden.flatten(0, -2))
    logits = Logits([source], [torch.arange(len(source.hidden), device=hidden.device)], first.step)
    return View(logits, views[0].like.new_empty(*hidden.shape[:-1], first.classes))
