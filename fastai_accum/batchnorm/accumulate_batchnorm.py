"""Give BatchNorm the statistics of the large batch, in the memory of a small one"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

from fastai.callback.core import Callback
from torch import nn

from fastai_accum.batchnorm.exact import BatchNormOptions
from fastai_accum.batchnorm.layers import has_trained_statistics, statistics_frozen
from fastai_accum.batchnorm.window_norms import WindowNorms
from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.model.norms import batchnorm_layers
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.messages import whole_number
from fastai_accum.utils.torch_private import BatchNorm

_NEW_LAYERS: WeakSet[nn.Module] = WeakSet()  # whose statistics came from a fit with freeze=True


class AccumulateBatchNorm(WindowCallback):
    "Have the model's BatchNorm layers take their statistics over the large batch."

    _conflicts = ("ParallelTrainer",)
    _needs_whole_model = "its layers take passes of their own. Freeze them with BnFreeze, or use distrib_ctx."
    _needs_whole_gradient = "its layers learn from the backward pass. Freeze them with BnFreeze, or leave one out."
    _freeze = False  # for exports that lack it
    _new_layers: tuple[nn.Module, ...] = ()  # an export takes these along

    def __init__(
        self,
        exact: bool = False,  # Find the large batch's statistics exactly, instead of estimating them in one pass
        *,
        tol: float | None = None,  # They count as found once a pass changes them by less; None is 1e-5 in float32
        max_passes: int | None = None,  # Stop here anyway, with a warning
        freeze: bool = False,  # Layers that came with trained statistics keep them, and normalise with them
    ) -> None:
        if not isinstance(exact, bool):
            raise ValueError(f"exact must be True or False, not {exact!r}. Give the batch size to AccumulateGradients.")
        if not isinstance(freeze, bool):
            raise ValueError(f"freeze must be True or False, not {freeze!r}.")
        if not exact and (tol, max_passes) != (None, None):
            raise ValueError("tol and max_passes apply only to exact=True. Add that, or leave them out.")
        if tol is not None and not (isinstance(tol, int | float) and 0 < tol < math.inf):
            raise ValueError(f"tol must be a number above 0, not {tol!r}.")
        self._exact, self._tol, self._freeze = exact, tol, freeze
        self._max_passes = None if max_passes is None else whole_number("max_passes", max_passes)
        self.passes: list[int] = []  # With `exact=True`, the passes that each update of the latest fit took

    @property
    def _update_settings(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self._exact and not self._freeze else ("_freeze",)

    def _setup(self, is_fit: bool) -> Setup:
        self.passes = [] if is_fit else self.passes
        options = BatchNormOptions(True, self._exact, self._tol, self._max_passes, self.passes)
        return Setup(norms=partial(WindowNorms, options=options), contexts=(self._freezing,) * self._freeze)

    @contextmanager
    def _freezing(self, engine: Engine) -> Iterator[None]:
        def layers() -> dict[str, BatchNorm]:
            return batchnorm_layers(unwrapped(engine.learn.model))

        names = engine.bookmark.keep("frozen statistics", lambda: [k for k, each in layers().items() if each in frozen])
        trained = set(filter(has_trained_statistics, layers().values())) - {*_NEW_LAYERS, *self._new_layers}
        frozen: set[BatchNorm] = trained if names is None else {each for k, each in layers().items() if k in names}
        if layers() and not frozen:
            engine.warnings.once(
                "freeze", "No BatchNorm layer came with trained statistics, so none is frozen. Leave freeze=True out."
            )
        try:
            with statistics_frozen(frozen):
                yield
        finally:
            if engine.is_real_fit:
                self._new_layers = tuple(each for each in layers().values() if each not in frozen)
                _NEW_LAYERS.update(self._new_layers)

    def _for_reference(self, batches: int) -> Callback | None:
        return self if batches > 1 or self._freeze else None
