"""Choose how a fit's BatchNorm layers get their statistics"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastai.learner import Learner
from torch import nn

from fastai_accum.batchnorm.exact import BatchNormOptions, ExactStatistics
from fastai_accum.batchnorm.normalising import Position
from fastai_accum.batchnorm.passes import EstimatedStatistics, WindowStatistics
from fastai_accum.batchnorm.statistics import Site
from fastai_accum.core.callback import for_every_learner
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.model.norms import Norms, Statistics, batchnorm_layers, is_accumulating, uses_batch_statistics
from fastai_accum.model.wrappers import is_copied_to_devices, unwrapped
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.torch_private import BatchNorm, all_modules


class WindowNorms(Norms):
    "The BatchNorm layers of one fit. They are exact, unless the user has asked for the estimate."

    def __init__(self, engine: Engine, options: BatchNormOptions | None = None) -> None:
        super().__init__(engine.is_exact)
        layers = batchnorm_layers(engine.learn.model).values()
        is_converted = bool(layers) and all(map(is_accumulating, layers))
        self.engine, self.options = engine, options or BatchNormOptions(is_converted, exact=not is_converted)
        # Copies of a layer on other devices would share its statistics, and FSDP's processes make other passes.
        self._can_serve = not (
            is_copied_to_devices(engine.learn.model)
            or engine.processes.is_sharded
            or (engine.setup.modules and engine.replicas.count > 1)
        )
        self._sites: dict[tuple[BatchNorm, int], list[Site]] = {}  # of the estimate, by layer and split call
        self._calls, self._open = Counter[BatchNorm](), list[WindowStatistics]()
        self._solved: dict[nn.Module, bool] = {}

    @property
    def _serves(self) -> bool:
        is_chunked = self.engine.setup.chunks is not None  # a chunk's statistics cannot wait for the later chunks
        return self._can_serve and (self.options.is_asked_for or (self.exact and not is_chunked))

    def describe(self) -> Hashable:
        return self._serves or not self.exact, self.options.is_asked_for

    def covers(self, layer: BatchNorm) -> bool:
        return self._serves or not self.exact

    def is_asked_for(self, layer: BatchNorm) -> bool:
        return self.options.is_asked_for

    def layers_in(self, module: nn.Module) -> list[BatchNorm]:
        layers = [each for each in all_modules(module) if isinstance(each, BatchNorm)] * self._serves
        return list(filter(uses_batch_statistics, layers))

    def is_exact_in(self, module: nn.Module) -> bool:
        return self.options.exact and bool(self.layers_in(module))

    def over(self, module: nn.Module, pieces: float) -> Statistics:
        engine = self.engine
        if pieces * engine.router.replicas.count <= 1 or not (layers := self.layers_in(module)):
            return Statistics()
        # The estimate learns from the backward pass.
        if self.options.exact or not (torch.is_grad_enabled() and engine.learn.training):
            self._open.append(ExactStatistics(engine, module, layers, self.options, self._solved))
            return self._open.pop() if not engine.splitter.samples else self._open[-1]
        self._calls.update(layers)
        sites = {layer: self._sites.setdefault((layer, self._calls[layer]), []) for layer in layers}
        self._open.append(
            EstimatedStatistics(engine, sites, Position(False, pieces, engine.replicas.count, engine.loss_scale()))
        )
        return self._open[-1]

    def end_batch(self) -> None:
        while self._open:
            self._open.pop().leave_layers()
        self._calls.clear()

    def model_changed(self) -> None:
        self._sites.clear()

    def state(self) -> dict[str, Any]:
        "Return the estimates, by the name of their layer."
        named = batchnorm_layers(unwrapped(self.engine.learn.model))
        keys = {(layer, call): name + "+" * (call - 1) for name, layer in named.items() for call in range(1, 9)}
        return {
            keys[key]: [x.describe() for x in sites if x.is_known] for key, sites in self._sites.items() if key in keys
        }

    def resume(self, state: dict[str, Any]) -> None:
        named = batchnorm_layers(unwrapped(self.engine.learn.model))
        for name, described in state.items():
            if (layer := named.get(name.rstrip("+"))) is not None:
                sites = self._sites[layer, 1 + len(name) - len(name.rstrip("+"))] = [
                    Site(None, False, self.engine.replicas.count) for _ in described
                ]
                for site, own in zip(sites, described, strict=True):
                    site.resume(map_tensors(lambda each: each.to(self.engine.device), own))


@contextmanager
def _resuming(engine: Engine) -> Iterator[None]:
    norms = engine.splitter.norms
    if (
        isinstance(norms, WindowNorms)
        and engine.counts_updates
        and (state := engine.bookmark.keep("batchnorm", norms.state))
    ):
        norms.resume(state)
    yield


@for_every_learner
def _for_any_batchnorm(learn: Learner) -> Setup:
    return Setup(norms=WindowNorms, contexts=(_resuming,))
