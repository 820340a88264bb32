"""Normalise one piece with the statistics of the whole batch, forward and backward"""

from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastai_accum.batchnorm.statistics import Moments, Site
from fastai_accum.loss.terms import Count
from fastai_accum.utils.tolerances import wide_dtype
from fastai_accum.utils.torch_private import BatchNorm, DisableTorchFunction, backward_pass_id


class Call(NamedTuple):
    "One call of a layer on one micro-batch, with all that its backward pass needs."

    site: Site
    position: "Position"
    micro_batch: int | None  # None where the window's sums are known
    size: float
    moments: Moments
    eps: float


class Normalise(torch.autograd.Function):
    "BatchNorm with a given mean and variance, whose backward pass takes the whole batch's sums from a `Site`."

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, anchor: Tensor | None, call: Call) -> Tensor:
        mean, variance, _ = call.moments
        y, *ctx.kernel_state = torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, call.eps)
        ctx.save_for_backward(x, weight)
        ctx.call = call
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return (once_differentiable(_gradients) if torch.is_grad_enabled() else _gradients)(ctx, dy)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (site, position, index, size, (mean, variance, _), eps) = ctx.saved_tensors, ctx.call
    needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
    dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward.default(
        dy, x, weight, mean, variance, *ctx.kernel_state, False, eps, [needs_x, True, True]
    )
    if needs_x:
        sums, size = site.backward(index, torch.stack([dweight, dbias]), size, position.loss_scale)
        site.zeros = torch.zeros_like(mean) if site.zeros is None else site.zeros
        means = sums / size  # first: the last kernel's result may be in float16, where the batch's sum overflows
        # The means times weight / deviation, in one kernel.
        slope, shift = torch.native_batch_norm(means, weight, None, site.zeros, variance, False, 0.0, eps)[0].unbind()
        dx.sub_(torch.native_batch_norm(x, slope, shift, mean, variance, False, 0.0, eps)[0])
    return dx, dweight if needs_weight else None, dbias if needs_bias else None, None, None


class Position:
    "Where one split call stands. All of its layers share this."

    def __init__(self, keeps_rows: bool, micro_batches: float, processes: int, loss_scale: Count = 1) -> None:
        self.keeps_rows, self.processes, self.loss_scale = keeps_rows, processes, loss_scale
        self.micro_batches = micro_batches * processes  # in a full update, about
        self.index = 0  # of the piece that is running
        self.visit = 0  # counts the runs of pieces
        self.backward_pass = -1  # the one that the piece was started in
        self.anchor: Tensor | None = None  # in a sweep, which asks for its gradient so as to reach every layer
        self.recorder: Any = None  # while the operations of a pass are being noted


class LayerStatistics:
    "The sites of one layer in one split call: one for each time that a forward pass calls it."

    def __init__(self, layer: BatchNorm, position: Position, sites: list[Site]) -> None:
        self.layer, self.position, self.sites = layer, position, sites
        self._visit = self._calls = 0

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        "Stands in for the layer's own normalisation."
        if not x.numel():
            return x.clone()
        position, dtype = self.position, wide_dtype(x)
        unrecorded = position.recorder.paused if position.recorder else nullcontext
        with DisableTorchFunction(), unrecorded():
            row = moments_of(x.detach(), dtype)
            site, moments = self._site_for(row)
        if weight is None or weight.dtype != dtype:
            weight = torch.ones_like(moments.mean) if weight is None else weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        call = Call(site, position, position.index, row.size, moments, self.layer.eps)
        with unrecorded():
            y: Tensor = Normalise.apply(x, weight, bias, position.anchor if x.requires_grad else None, call)
        if position.recorder:
            position.recorder.add_layer(site, x, weight, bias, self.layer.eps, y)
        return y

    def _site_for(self, row: Moments) -> tuple[Site, Moments]:
        position = self.position
        if backward_pass_id() != position.backward_pass:  # a checkpoint is recomputing a call that has been counted
            sites = self.sites[: self._calls]
            site = (
                min(sites, key=lambda each: float((each.latest.mean - row.mean).abs().sum())) if sites[1:] else sites[0]
            )
            return site, cast(Moments, site.held or site.estimate)
        self._calls, self._visit = 1 + self._calls * (self._visit == position.visit), position.visit
        if len(self.sites) < self._calls:
            self.sites.append(Site(self._prior(row.mean.dtype), position.keeps_rows, position.processes))
        site = self.sites[self._calls - 1]
        return site, site.forward(position.index, row, position.micro_batches)

    def _prior(self, dtype: torch.dtype) -> Moments | None:
        "Return the running statistics, or None for a layer that has never seen data."
        mean, variance = self.layer.running_mean, self.layer.running_var
        if mean is None or variance is None or self.position.keeps_rows:
            return None
        if not (mean.any() & (mean + variance).isfinite().all()):
            return None
        return Moments(mean.to(dtype, copy=True), variance.to(dtype, copy=True), 1)

    def move(self, window: Moments) -> None:
        "Move the layer's running statistics, as the whole batch would have."
        layer = self.layer
        mean, variance, tracked = layer.running_mean, layer.running_var, layer.num_batches_tracked
        if not (layer.training and layer.track_running_stats) or mean is None or variance is None or tracked is None:
            return
        tracked += 1
        momentum = 1 / tracked.to(mean.dtype) if layer.momentum is None else layer.momentum
        mean.lerp_(window.mean.to(mean.dtype), momentum)
        if window.size > 1:
            variance.lerp_((window.variance * (window.size / (window.size - 1))).to(variance.dtype), momentum)


def moments_of(x: Tensor, dtype: torch.dtype) -> Moments:
    "Return the mean and the variance of each channel of `x`, in `dtype`."
    size = x.numel() // x.shape[1]
    if not (x.is_cpu or x.is_cuda):  # torch has its quicker kernel for those two
        variance, mean = torch.var_mean(x.to(dtype), [0, *range(2, x.ndim)], correction=0)
        return Moments(mean, variance, size)
    # The kernel works in float32 on a half-precision input only if it is given float32 buffers.
    scratch = (None, None) if dtype == x.dtype else x.new_zeros(2, x.shape[1], dtype=dtype).unbind()
    return Moments(*torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0), size)
