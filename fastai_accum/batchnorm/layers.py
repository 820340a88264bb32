"""Mark a model's BatchNorm layers for the estimate, or freeze their statistics"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.parameter import is_lazy

from fastai_accum.model.norms import WindowNorm, batchnorm_layers
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.torch_private import BatchNorm


class _AccumBatchNorm(WindowNorm):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_layer, (_STOCK_CLASSES.get(type(self), type(self)),), cast(Any, self).__getstate__()


class AccumBatchNorm1d(_AccumBatchNorm, nn.BatchNorm1d):
    "`nn.BatchNorm1d` that takes its statistics over the large batch while a learner accumulates."


class AccumBatchNorm2d(_AccumBatchNorm, nn.BatchNorm2d):
    "`nn.BatchNorm2d` that takes its statistics over the large batch while a learner accumulates."


class AccumBatchNorm3d(_AccumBatchNorm, nn.BatchNorm3d):
    "`nn.BatchNorm3d` that takes its statistics over the large batch while a learner accumulates."


_STOCK_CLASSES: dict[type, type] = {
    AccumBatchNorm1d: nn.BatchNorm1d,
    AccumBatchNorm2d: nn.BatchNorm2d,
    AccumBatchNorm3d: nn.BatchNorm3d,
}
_Model = TypeVar("_Model", bound=nn.Module)


def _accumulating_class(stock: Any) -> type:
    if issubclass(stock, _AccumBatchNorm):
        return cast(type, stock)
    if stock not in _STOCK_CLASSES.values():
        ours = next((each for each, base in _STOCK_CLASSES.items() if issubclass(stock, base)), _AccumBatchNorm)
        _STOCK_CLASSES[type(f"Accum{stock.__name__}", (ours, stock), {})] = stock
    return next(ours for ours, base in _STOCK_CLASSES.items() if base is stock)


def _empty_layer(stock: type) -> Any:
    "Return a converted layer for pickle to fill. Stored models name this function."
    cls: Any = _accumulating_class(stock)
    return cls.__new__(cls)


def convert_batchnorm(model: _Model) -> _Model:
    "Turn every BatchNorm layer of `model` into an accumulating one, in place."
    for layer in batchnorm_layers(model).values():
        layer.__class__ = _accumulating_class(type(layer))
    return model


def revert_batchnorm(model: _Model) -> _Model:
    "Turn every accumulating BatchNorm layer of `model` back into a stock one, in place."
    for layer in model.modules():
        layer.__class__ = _STOCK_CLASSES.get(type(layer), type(layer))
    return model


def has_trained_statistics(layer: BatchNorm) -> bool:
    "Return whether the running statistics of `layer` have moved from their first values."
    mean, variance = layer.running_mean, layer.running_var
    return (
        mean is not None
        and variance is not None
        and not is_lazy(mean)
        and bool((mean != 0).any() | (variance != 1).any())
    )


def _train_all_but_statistics(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)  # timm's layers have a dropout of their own
    layer.training = False
    return layer


@contextmanager
def statistics_frozen(layers: Iterable[nn.Module]) -> Iterator[None]:
    "Keep the `layers` in evaluation mode within the block, whatever mode the model is put in."
    with ExitStack() as stack:
        for layer in layers:
            layer.training = False
            stack.enter_context(overridden(layer, train=partial(_train_all_but_statistics, layer)))
        yield
