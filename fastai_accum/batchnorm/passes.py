"""Give the BatchNorm layers of one split call the statistics of all its pieces, or an estimate of them"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastai_accum.batchnorm.normalising import LayerStatistics, Position
from fastai_accum.batchnorm.statistics import Site, pool, share_moments, share_sums
from fastai_accum.core.engine import Engine
from fastai_accum.loss.terms import Count
from fastai_accum.model.norms import Statistics, forward_with
from fastai_accum.utils.torch_private import BatchNorm, backward_pass_id


class WindowStatistics(Statistics):
    "The statistics of these `layers` in one split call. While a piece runs, they stand in for each layer's own."

    layers: dict[BatchNorm, LayerStatistics]

    def __init__(self, engine: Engine, sites: dict[BatchNorm, list[Site]], position: Position) -> None:
        self.engine, self.position, self.replicas = engine, position, engine.router.replicas
        self.layers = {layer: LayerStatistics(layer, position, own) for layer, own in sites.items()}
        self._is_spare = engine.router.is_spare
        self._forwards = [
            (vars(layer), vars(layer).get("forward"), partial(forward_with, layer, each.normalise))
            for layer, each in self.layers.items()
        ]

    def sites(self) -> dict[tuple[int, int], Site]:
        "Return the sites that have been called, by the numbers of their layer and their call."
        numbered = enumerate(self.layers.values())
        return {(number, call): site for number, each in numbered for call, site in enumerate(each.sites) if site.rows}

    def piece(self, index: int, run: Callable[[], Any]) -> Any:
        # The layers stay like this after `run`, since a checkpoint may call them again in the piece's backward pass.
        for space, _, forward in self._forwards:
            space["forward"] = forward
        position = self.position
        position.index, position.visit, position.backward_pass = index, position.visit + 1, backward_pass_id()
        return run()

    def leave_layers(self) -> None:
        "Give the layers their own `forward` back."
        for space, own, forward in self._forwards:
            if space.get("forward") is forward:
                del space["forward"]
                space.update({"forward": own} if own else {})

    def end_forward(self) -> None:
        self.leave_layers()
        layers = list(self.layers.values())
        with torch.no_grad():
            for (number, _), site in self.sites().items():
                layers[number].move(site.held or pool(site.rows.values()))


_OPENING_SAMPLES, _OPENING_PASSES = 32, 3  # that a first estimate is made from


class EstimatedStatistics(WindowStatistics):
    "Each piece is normalised with an estimate, from the earlier updates and from the pieces so far."

    def settle(self, run: Callable[[int], None], samples: list[int]) -> None:
        self.start_again()
        if not all(each.sites and each.sites[0].is_known for each in self.layers.values()):
            count = 1 + sum(each < _OPENING_SAMPLES for each in accumulate(samples))
            for _ in range(_OPENING_PASSES):
                run(count)
                for site in self.sites().values():
                    site.clear() if site.is_known else site.take_as_prior()

    def start_again(self) -> None:
        for site in self.sites().values():
            site.clear()

    def end_forward(self) -> None:
        share_moments(self.sites(), self.replicas, self._is_spare)
        super().end_forward()

    def backward(self, seeds: list[list[Tensor | None]], run: Callable[[Any], Any]) -> Any:
        self.start_again()
        return run(None)

    def end_backward(self, factor: Count) -> None:
        self.leave_layers()
        sites, to_true_scale = self.sites(), factor / self.position.loss_scale
        share_moments(sites, self.replicas, self._is_spare)
        share_sums(sites, self.replicas, self._is_spare, to_true_scale)
        windows = [pool(site.rows.values()) for site in sites.values()]
        # One batch that overflows must not spoil the estimates for all the later ones.
        if windows and torch.cat([each.variance for each in windows]).isfinite().all():
            for site, window in zip(sites.values(), windows, strict=True):
                site.finish(window, to_true_scale)
