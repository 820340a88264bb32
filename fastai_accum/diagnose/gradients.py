"""Per-sample gradients, and the noise scale"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from fastai.learner import Learner
from fastai.losses import BaseLoss
from fastcore.basics import patch
from torch import Tensor

from fastai_accum.batch.axes import count_samples
from fastai_accum.core.callback import WindowCallback, engine_of
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.loss.terms import Count
from fastai_accum.measure.dry_run import first_batch
from fastai_accum.model.norms import batchnorm_layers, uses_batch_statistics
from fastai_accum.model.shards import refuse_shards
from fastai_accum.model.sums import Watcher
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.fastai_private import split_batch
from fastai_accum.utils.messages import whole_number
from fastai_accum.utils.nests import map_tensors, tensors_in
from fastai_accum.utils.tolerances import wide_dtype


@patch  # type: ignore[untyped-decorator]
def per_sample_grads(
    self: Learner,
    b: Any = None,  # A batch as the loader yields it; by default the first training batch
    chunk: int = 32,  # Samples whose activations exist at once
) -> dict[str, Tensor]:  # For each trainable parameter, a tensor with samples along its first dimension
    "The gradient of the loss on each sample alone, with the model in its current mode and no callbacks."
    refuse_shards(self.model, "per_sample_grads")
    model, loss_func, chunk = self.model, self.loss_func, whole_number("chunk", chunk)
    if coupling := [name for name, layer in batchnorm_layers(model).items() if uses_batch_statistics(layer)]:
        raise ValueError(
            f"BatchNorm in training mode ({coupling[0]}) mixes the samples, so none has a gradient of its own. "
            "Call learn.model.eval() first, or use GroupNorm."
        )
    batch = map_tensors(
        lambda tensor: tensor.as_subclass(Tensor), split_batch(self, first_batch(self) if b is None else b)
    )
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}

    def loss_of_one(weights: dict[str, Tensor], rows: list[Tensor]) -> Any:
        remaining = iter(rows)
        xb, yb = map_tensors(lambda tensor: next(remaining)[None] if tensor.ndim else tensor, batch)
        return loss_func(torch.func.functional_call(model, weights, xb), *yb)

    each = torch.func.vmap(torch.func.grad(loss_of_one), (None, 0), randomness="different")
    samples = count_samples(*batch)
    gradients = {name: parameter.new_empty(samples, *parameter.shape) for name, parameter in parameters.items()}
    with ExitStack() as stack:
        if isinstance(loss_func, BaseLoss):  # its cast to a tensor subclass cannot pass through torch.func
            stack.enter_context(swapped(loss_func, _contiguous=lambda x: x.transpose(loss_func.axis, -1).contiguous()))
        for start in range(0, samples, chunk):
            rows = [tensor[start : start + chunk] for tensor in tensors_in(batch) if tensor.ndim]
            for name, part in each(parameters, rows).items():
                gradients[name][start : start + chunk] = part
    return gradients


class _NoiseEstimate(Watcher):
    "With n samples, a gradient's squared length is that of the true one plus variance / n, on average."

    def __init__(self, engine: Engine, scales: list[float], smoothing: float) -> None:
        self.engine, self.scales, self.smoothing = engine, scales, smoothing
        self.variance = self.signal = 0.0
        self.begin()

    def begin(self) -> None:
        self.squares: Count = 0.0
        self.sizes: list[int] = []

    def _note(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.squares = self.squares + _squared_length(gradient)

    @contextmanager
    def piece(self, samples: int) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter in self.engine.learn.model.parameters():
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_hook(self._note))
            yield
        self.sizes.append(samples)

    def scaled(self, factor: Count) -> None:
        self.squares = self.squares * (factor / self.engine.replicas.count) ** 2

    def finish(self) -> None:
        "Add this update to the estimate. Call it once the gradient is complete."
        engine, unit = self.engine, float(self.engine.loss_scale()) ** -2
        shares = engine.replicas.exchange((self.sizes, unit * float(self.squares)))
        self.begin()
        if len(sizes := [size for own, _ in shares for size in own]) < 2:
            return
        samples, parts = sum(sizes), sum(squares for _, squares in shares)
        gradients = [each.grad for each in engine.learn.model.parameters() if each.grad is not None]
        whole = unit * float(sum(map(_squared_length, gradients)))
        signal = (whole - parts) / (1 - sum((size / samples) ** 2 for size in sizes))
        if abs(signal) < float("inf"):  # not after a float16 overflow
            self.signal = self.smoothing * self.signal + signal
            self.variance = self.smoothing * self.variance + samples * (whole - signal)
            self.scales.append(self.variance / self.signal if self.signal > 0 else float("inf"))


def _squared_length(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    length: Tensor = torch.linalg.vector_norm(values, dtype=wide_dtype(values))
    return length.square()


class GradientNoiseScale(WindowCallback):
    "Estimate the gradient noise scale, in samples, from each update of two or more micro-batches."

    order = -20  # ahead of any callback that changes the gradient
    _needs_whole_model = "it measures each micro-batch's gradient, and no process holds all of that. Leave it out."
    _needs_whole_gradient = "it measures each micro-batch's gradient. Leave one of the two out."

    def __init__(
        self,
        smoothing: float = 0.95,  # How much of the earlier updates each estimate keeps; 1 averages them all
    ) -> None:
        if not isinstance(smoothing, int | float) or not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must be between 0 and 1, not {smoothing!r}.")
        self._smoothing = smoothing
        self.noise_scales: list[float] = []  # For each update of the latest fit; inf where noise drowned the signal

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(contexts=(self._measuring,))

    @contextmanager
    def _measuring(self, engine: Engine) -> Iterator[None]:
        if engine.setup.modules:
            raise ValueError(
                "GradientNoiseScale needs the whole model's gradient on each micro-batch. Leave modules= out."
            )
        if engine.setup.exact is None and not engine.setup.chunks and engine.replicas.count == 1:
            raise ValueError("GradientNoiseScale compares micro-batches. Add AccumulateGradients or MicroBatch.")
        self.noise_scales = []
        engine.splitter.watcher = estimate = _NoiseEstimate(engine, self.noise_scales, self._smoothing)
        if state := engine.bookmark.keep("noise", lambda: [estimate.signal, estimate.variance]):
            estimate.signal, estimate.variance = state
        yield

    def after_backward(self) -> None:
        engine = cast(Engine, engine_of(self.learn))
        if not cast(_NoiseEstimate, engine.splitter.watcher).sizes and (
            reason := engine.splitter.reasons.get(self.learn.model)
        ):
            engine.warnings.once(
                "noise",
                f"GradientNoiseScale gives no estimate, because micro-batches have no gradients of their own here: "
                f"{reason}. Your training is not affected. Remove the callback.",
            )
        cast(_NoiseEstimate, engine.splitter.watcher).finish()
