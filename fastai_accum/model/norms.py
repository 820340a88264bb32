"""What a split call must know of BatchNorm, and what it lets such layers ask for"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_accum.loss.terms import Count
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.torch_private import BatchNorm, FunctionMode


def uses_batch_statistics(layer: BatchNorm) -> bool:
    return layer.training or layer.running_mean is None


def batchnorm_layers(model: nn.Module) -> dict[str, BatchNorm]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}


class WindowNorm:
    "Marks a BatchNorm layer that `convert_batchnorm` has converted."


def is_accumulating(layer: nn.Module) -> bool:
    return isinstance(layer, WindowNorm)


Normalising: TypeAlias = Callable[
    [Tensor, Tensor | None, Tensor | None], Tensor
]  # of the input, the weight and the bias


class _Exchange(FunctionMode):
    "Takes the place of `F.batch_norm` within a layer that does more than normalise, as timm's do."

    def __init__(self, shape: torch.Size, normalise: Normalising) -> None:
        super().__init__()
        self._shape, self._normalise = shape, normalise

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is F.batch_norm and kwargs["training"] and args[0].shape == self._shape:
            return self._normalise(args[0], kwargs["weight"], kwargs["bias"])
        return func(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def forward_with(layer: BatchNorm, normalise: Normalising, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    "Run a BatchNorm `layer` with `normalise` in the place of its own normalisation. Its buffers stay as they are."
    if type(layer).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward):
        layer._check_input_dim(x)
        return normalise(x, layer.weight, layer.bias)
    with swapped(layer, num_batches_tracked=None), _Exchange(x.shape, normalise):
        return type(layer).forward(layer, x, *args, **kwargs)


class Statistics:
    "The statistics of the BatchNorm layers in one split call. This base class is for a call that has none."

    layers: Collection[nn.Module] = ()
    is_exact = False  # whether it needs every piece's gradient before any piece goes backward

    def settle(self, run: Callable[[int], None], samples: list[int]) -> None:
        "Prepare for the pass whose outputs count. `run(n)` takes the first n pieces, of so many `samples`, forward."

    def piece(self, index: int, run: Callable[[], Any]) -> Any:
        "Return the output of piece number `index`, which `run` computes."
        return run()

    def known_output(self, index: int) -> Any:
        "Return the output of piece number `index` if the model need not run for it, and otherwise None."

    def end_forward(self) -> None:
        "Move the running statistics, once every piece has gone forward."

    def start_again(self) -> None:
        "Take note that the pieces are about to run a second time."

    def backward(self, seeds: list[list[Tensor | None]], run: Callable[[Any], Any]) -> Any:
        "Go backward from each piece's `seeds`. `run(None)` is a full pass, and `run(sweep)` one that calls `sweep`."
        return run(None)

    def end_backward(self, factor: Count) -> None:
        "Take note that every piece has gone backward, with a gradient that is still to be multiplied by `factor`."


class Norms:
    "Decides which BatchNorm layers a split call may hold. This base class leaves all of them the whole batch."

    def __init__(self, exact: bool = True) -> None:
        self.exact = exact

    def describe(self) -> Hashable:
        "Return a value that is equal for two of these under which a model's test would find the same."
        return self.exact

    def covers(self, layer: BatchNorm) -> bool:
        "Return whether `layer` may be given micro-batches."
        return not self.exact

    def is_asked_for(self, layer: BatchNorm) -> bool:
        "Return whether the user wants `layer` to be given micro-batches, even where it could see the whole batch."
        return False

    def layers_in(self, module: nn.Module) -> list[BatchNorm]:
        "Return the layers of `module` that would take their statistics over all the pieces."
        return []

    def is_exact_in(self, module: nn.Module) -> bool:
        "Return whether those layers' statistics are exact, for which the whole batch must go forward first."
        return False

    def end_batch(self) -> None:
        "Take note that the learner's batch is over, however it has ended."

    def model_changed(self) -> None:
        "Take note that layers may have been added or widened."

    def over(self, module: nn.Module, pieces: float) -> Statistics:
        "Return the statistics for one call of `module` in about so many `pieces`."
        return Statistics()
