"""Finding the tensor that ties two batches' graphs together"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.utils.attributes import own_attributes
from fastai_accum.utils.graphs import nodes_behind
from fastai_accum.utils.messages import Warnings

_LAST_ITEMS, _DEEPEST = 8, 4  # of a list: the search must stay quick while a leak grows
_BATCHES_OF_GROWTH = 3


def _graphs_in(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    "Yield the graphs held in `value`, each with the expression that reaches it."
    if isinstance(value, Tensor):
        if value.grad_fn is not None:
            yield name, value.grad_fn
    elif depth < _DEEPEST and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _graphs_in(f"{name}[{key!r}]", item, depth + 1)
    elif depth < _DEEPEST and isinstance(
        items := getattr(value, "__dict__", {}).get("items", value), list | tuple | deque
    ):
        for index in range(max(0, len(items) - _LAST_ITEMS), len(items)):
            yield from _graphs_in(f"{name}[{index}]", items[index], depth + 1)


def _held_graphs(learn: Learner) -> dict[str, Any]:
    owners = {f"learn.{callback.name}": callback for callback in learn.cbs if not isinstance(callback, WindowCallback)}
    owners["loss_func"] = learn.loss_func
    for root, module in ("model", learn.model), ("loss_func", learn.loss_func):
        owners |= dict(module.named_modules(prefix=root)) if isinstance(module, nn.Module) else {}
    held = dict(_graphs_in("learn.xb", learn.xb)) | dict(_graphs_in("learn.yb", learn.yb))
    for path, owner in owners.items():
        attributes = own_attributes(owner) if isinstance(owner, nn.Module) else dict(getattr(owner, "__dict__", {}))
        attributes |= attributes.pop("_buffers", {})
        for name, value in attributes.items():
            held |= _graphs_in(f"{path}.{name}", value)
    return held


class _Search:
    "Notes which attributes hold a graph as each batch begins."

    def __init__(self, learn: Learner, warnings: Warnings) -> None:
        self.learn, self.warnings = learn, warnings
        self.held: dict[str, Any] = {}
        self._growth: Counter[str] = Counter()

    def look(self) -> None:
        before, self.held = self.held, _held_graphs(self.learn)
        growing = {}
        for name, node in self.held.items():
            old = before.get(name)
            attribute = name.split("[")[0]
            if attribute not in self.warnings.given and node is not old and (old is None or old in nodes_behind(node)):
                growing[attribute] = name
        self._growth = Counter({attribute: self._growth[attribute] + 1 for attribute in growing})
        for attribute, name in growing.items():
            if self._growth[attribute] >= _BATCHES_OF_GROWTH:
                self.warnings.once(
                    attribute,
                    f"{name} keeps the graphs of earlier batches, so memory grows with every batch. "
                    "Store tensor.detach() there, or tensor.item() for a number.",
                )

    def culprits(self) -> list[str]:
        graph = nodes_behind(self.learn.loss_grad.grad_fn)
        return [name for name, node in self.held.items() if node in graph]

    def explanation(self) -> str:
        if culprits := self.culprits():
            return (
                f"{' and '.join(culprits)} still held an earlier graph when this batch began, so backward ran into "
                "one that was already freed. Detach it between batches (tensor = tensor.detach()), or compute it anew "
                "in each forward pass. retain_graph=True would only trade this error for growing memory."
            )
        return (
            "Backward ran into a graph that was already freed, but no attribute of the model, the loss or a callback "
            "held it. Look for a tensor in a global or a closure, or for a second call of backward() in one batch."
        )


def _warn_of_idle_flags(model: nn.Module, warnings: Warnings) -> None:
    flags = [
        f"{name}.require_grad"
        for name, parameter in model.named_parameters(prefix="model")
        if "require_grad" in vars(parameter)
    ]
    for name, module in model.named_modules(prefix="model"):
        flags += [f"{name}.{flag}" for flag in ("require_grad", "requires_grad") if flag in vars(module)]
    if flags:
        more = f" (and {len(flags) - 1} more)" if flags[1:] else ""
        warnings.once(
            "flags",
            f"{flags[0]}{more} is an attribute that torch never reads, so it freezes nothing and those weights "
            "still train. Call .requires_grad_(False) instead.",
        )


class ExplainRetainGraph(WindowCallback):
    "Name what holds an earlier batch's graph, when backward fails on it or memory grows with it."

    order, run_valid = -20, False  # before any callback can replace what the last batch left
    _counts_updates = False
    _stateattrs = ("_search",)
    _search: _Search | None = None

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(contexts=(self._explaining,))

    @contextmanager
    def _explaining(self, engine: Engine) -> Iterator[None]:
        _warn_of_idle_flags(self.learn.model, engine.warnings)
        self._search = search = _Search(self.learn, engine.warnings)
        try:
            yield
        except RuntimeError as error:
            # With retain_graph, the same fault shows as weights that the optimizer has changed since.
            is_stale = "modified by an inplace" in str(error) and search.culprits()
            if is_stale or "backward through the graph a second time" in str(error):
                raise RuntimeError(search.explanation()) from error
            raise
        finally:
            self._search = None

    def before_batch(self) -> None:
        if self._search:
            self._search.look()
