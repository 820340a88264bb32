"""An output layer's results, computed a few rows at a time"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from fastcore.basics import noop
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastai_accum.model.in_place import product
from fastai_accum.utils.graphs import TrueGradient
from fastai_accum.utils.tolerances import wide_dtype
from fastai_accum.utils.torch_private import version
from fastai_accum.utils.trials import own_graph, runs_plainly

_CHANGED = (
    "ChunkOutputLayer computes the logits late, and {} that they need was changed in place before then. Compute the "
    "loss before that change, or remove ChunkOutputLayer."
)


@dataclass(eq=False)
class Projection:
    "One call of an output layer."

    hidden: Tensor  # a row for each position
    weight: Tensor
    bias: Tensor | None
    cast: Tensor  # the weight's values, in the type of `hidden`
    on_read: Callable[[str], None] = noop  # told what has needed all the logits
    pieces: int = 1  # the micro-batches that its rows come from
    is_watched: bool = False  # something wants their gradient
    mark: object = field(default_factory=object)  # its node in the graph has this too

    def __post_init__(self) -> None:
        # A call without a graph may be made on borrowed weights, as a mean teacher's is.
        self._first_row = None if torch.is_grad_enabled() else self.cast[0].clone()

    @property
    def has_graph(self) -> bool:
        return self._first_row is None

    @property
    def is_trained(self) -> bool:
        return self.has_graph and any(x is not None and x.requires_grad for x in (self.weight, self.bias))

    def inputs(self, rows: Tensor) -> Tensor:
        if self._first_row is not None and not torch.allclose(self._first_row, self.cast[0], 0, 0, equal_nan=True):
            raise RuntimeError(_CHANGED.format("the weight"))
        return self.hidden[rows]

    def values(self, hidden: Tensor, classes: int | None) -> Tensor:
        if self.has_graph and torch.is_grad_enabled():
            return product(hidden, self.weight, self.bias, self.cast)
        bias = None if self.bias is None else self.bias.detach()[:classes]
        return torch.nn.functional.linear(hidden, self.cast[:classes], bias)


class Given:
    "An ordinary `tensor`, whose dimension `dim`, counted from the end, meets the classes."

    def __init__(self, tensor: Tensor, dim: int) -> None:
        self.dim = dim
        self.keep(tensor)

    def keep(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, version(tensor)

    @property
    def is_trained(self) -> bool:
        return self.tensor.requires_grad

    def inputs(self, rows: Tensor) -> Tensor:
        return rows

    def values(self, rows: Tensor, classes: int | None) -> Tensor:
        if version(tensor := self.tensor) != self._version:
            raise RuntimeError(_CHANGED.format("a tensor"))
        if not tensor.ndim:  # it has a lower rank when types are promoted
            return tensor
        tensor = tensor[(None,) * (max(1, -self.dim - tensor.ndim))].movedim(self.dim, -1)
        return tensor[torch.unravel_index(rows, tensor.shape[:-1])]


@dataclass(frozen=True)
class Step:
    "One operation on chunks of logits. Without a `function`, its result is its first source."

    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    size: int = 0  # with all the steps before it

    def __call__(self, sources: Sequence[Tensor]) -> Any:
        def value(argument: Any) -> Any:
            return argument(sources) if isinstance(argument, Operand) else argument

        if self.function is None:
            return sources[0]
        return self.function(*map(value, self.args), **{name: value(each) for name, each in self.kwargs.items()})


@dataclass(frozen=True)
class Operand:
    "An earlier `step`, on some of a later one's sources."

    step: Step
    sources: tuple[int, ...]
    has_gradient: bool

    def __call__(self, sources: Sequence[Tensor]) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.has_gradient):
            result = self.step([sources[index] for index in self.sources])
        return result if self.has_gradient else result.detach()


FEWEST_ROWS, MOST_ROWS = 128, 1024


@dataclass(eq=False)
class Logits:
    "A matrix, whose rows come from `step` on the `rows` of each of the `sources`."

    sources: Sequence[Projection | Given]
    rows: Sequence[Tensor]
    step: Step = field(default_factory=Step)
    values: Tensor | None = None  # once they have been read

    @property
    def count(self) -> int:
        return len(self.rows[0])

    @property
    def projections(self) -> list[Projection]:
        return [each for each in self.sources if isinstance(each, Projection)]

    @property
    def classes(self) -> int:
        return len(self.projections[0].cast)

    def _inputs(self, rows: Tensor | slice) -> list[Tensor]:
        return [source.inputs(own[rows]) for source, own in zip(self.sources, self.rows, strict=True)]

    def _chunk(self, inputs: Sequence[Tensor], classes: int | None = None) -> Any:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return self.step([source.values(own, classes) for source, own in zip(self.sources, inputs, strict=True)])

    @torch.no_grad()
    def computed(self) -> Any:
        return self._chunk(self._inputs(slice(None)))

    @torch.no_grad()
    def glimpse(self, rows: Tensor) -> Tensor:
        "Return a few numbers for each of the `rows`, to compare two runs by."
        if len(self.projections) < len(self.sources):
            return self.by_row(lambda chunk: chunk[:, :16].clone(), rows)[0]
        return torch.as_tensor(self._chunk(self._inputs(rows), classes=16))

    def by_row(self, reduce: Callable[..., Any], rows: Tensor | slice, *others: Tensor) -> list[Tensor]:
        "Return the results of `reduce(chunk, *others)` for `rows`. Only the last chunk is kept for backward."

        def run(*own: Tensor) -> tuple[Tensor, ...]:
            result = reduce(as_now._chunk(own[:count]), *own[count:])
            return (result,) if isinstance(result, Tensor) else tuple(result)

        # Backward needs the layer as it is now, and must not keep these logits from being dropped.
        as_now, inputs = Logits(list(map(copy.copy, self.sources)), (), self.step), self._inputs(rows)
        count = len(inputs)
        eighth = math.ceil(len(inputs[0]) / self.projections[0].pieces / 8)
        most = min(max(FEWEST_ROWS, eighth), MOST_ROWS) // len(self.projections) or 1
        # The last chunks are full, so that fewer rows never take more memory than a trial has seen.
        starts = list(range(len(inputs[0]) - most, 0, -most))[::-1]
        *early, last = zip(*(each.tensor_split(starts) for each in (*inputs, *others)), strict=True)
        moving = [index for index, each in enumerate(inputs) if each.requires_grad]
        is_trained = any(source.is_trained for source in self.sources)
        # A gradient in float16 must wait for the loss's scale.
        goes_ahead = moving == [0] and not is_trained and inputs[0].dtype != torch.float16
        results: list[tuple[Tensor, ...]] = []
        for own in early:
            if runs_plainly() or not (torch.is_grad_enabled() and (moving or is_trained)):
                results.append(run(*own))
            elif goes_ahead and (ahead := _with_gradient_ahead(run, *own)) is not None:
                results.append((ahead,))
            else:
                goes_ahead = False
                results.append(checkpoint(run, *own, use_reentrant=False, preserve_rng_state=False))
        return list(map(torch.cat, zip(*results, run(*last), strict=True)))


class _GradientAhead(TrueGradient):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, result: Tensor, ahead: Tensor, run: Callable[[Tensor], Any]) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(hidden, ahead)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, ahead = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            return torch.autograd.grad(ctx.run(hidden), hidden, gradient, create_graph=True)[0], None, None, None
        return (ahead * gradient.reshape(-1, 1)).to(ahead.dtype), None, None, None


def _with_gradient_ahead(run: Callable[..., Any], hidden: Tensor, *others: Tensor) -> Any:
    "Return the result of `run` with its gradient worked out already, or None unless each row gives one number."
    with own_graph(saves_tensors=True):
        result, *more = run(own := hidden.detach().requires_grad_(), *others)
        if more or result.numel() != len(hidden) or not result.requires_grad:
            return None
        (ahead,) = torch.autograd.grad(result.sum(), own)
    return _GradientAhead.apply(hidden, result.detach(), ahead, lambda again: run(again, *others))


def class_loss_by_row(logits: Logits, rows: Tensor, function: Any, target: Tensor, **options: Any) -> Tensor:
    "Return `cross_entropy` or `nll_loss` of the `logits`, a chunk at a time. `rows` has the shape of `target`."
    reduction, weight, targets = options.pop("reduction"), options["weight"], target.flatten()
    counted = (targets != options["ignore_index"]).nonzero().flatten()
    (losses,) = logits.by_row(partial(function, reduction="none", **options), rows.flatten()[counted], targets[counted])
    if reduction == "none":
        return losses.new_zeros(len(targets)).index_copy(0, counted, losses).view(target.shape)
    if reduction == "sum":
        return losses.sum()
    if weight is None:
        return losses.mean()
    wide = wide_dtype(losses)
    return torch.div(losses.sum(dtype=wide), weight[targets[counted]].sum(dtype=wide)).to(losses.dtype)
