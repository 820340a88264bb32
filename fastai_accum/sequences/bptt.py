"""Cutting a batch along time"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.batch.rows import Batch, micro_batch_sizes, slices
from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.core.setup import Listener, Setup
from fastai_accum.utils.attributes import own_attributes
from fastai_accum.utils.messages import whole_number
from fastai_accum.utils.nests import map_tensors, tensors_in


def _chunks(batch: Batch, size: int) -> list[Batch]:
    "Return `batch` cut along time, into chunks of `size` steps."
    shapes = [tuple(tensors_in(part)[0].shape) for part in (batch.xb, batch.yb)]
    if len(shapes[0]) < 2 or shapes[0][:2] != shapes[1][:2]:
        raise ValueError(
            f"TruncateBPTT needs inputs and targets of shape (samples, time, …), but they are {shapes[0]} and "
            f"{shapes[1]}. For one target per sequence, use CheckpointActivations or unroll."
        )
    length = shapes[0][1]

    def chunk(span: slice) -> Batch:
        def cut(tensor: Tensor) -> Tensor:
            # Contiguous, since losses and models flatten with `view`.
            return tensor[:, span].contiguous() if tensor.shape[1:2] == (length,) else tensor

        return batch.with_data(map_tensors(cut, batch.data), batch.samples, chunks=len(spans))

    return list(map(chunk, spans := slices(micro_batch_sizes(length, size))))


def _with_detached_state(learn: Learner, call: Callable[..., Any], *xb: Any) -> Any:
    "Call the model on a chunk, having cut the graph behind every tensor that its modules hold."
    _detach_state(learn.model)
    return call(*xb)


def _detach_state(model: nn.Module) -> None:
    for module in model.modules():
        for name, value in own_attributes(module).items():
            if any(tensor.grad_fn is not None for tensor in tensors_in(value)):
                vars(module)[name] = map_tensors(lambda tensor: tensor if tensor.is_leaf else tensor.detach(), value)


class TruncateBPTT(WindowCallback):
    "Truncated backpropagation through time: train on long sequences a chunk of steps at a time."

    _needs_whole_gradient = "no gradient is final before the last chunk. Leave one of the two out."
    _update_settings = ("_chunk",)

    def __init__(
        self,
        chunk: int,  # Time steps at once, which is also how far the gradient reaches back
    ) -> None:
        self._chunk = whole_number("chunk", chunk)

    def _setup(self, is_fit: bool) -> Setup:
        if is_fit and running(self.learn, MicroBatch):
            raise ValueError(
                "MicroBatch cannot split the hidden state that TruncateBPTT carries from chunk to chunk. "
                "Use AccumulateGradients and a smaller batch size instead."
            )
        listener = Listener(after_update=lambda: _detach_state(self.learn.model))
        return Setup(
            chunks=partial(_chunks, size=self._chunk),
            around_model=(partial(_with_detached_state, self.learn),),
            contexts=(lambda _: nullcontext(listener),),
        )

    def _for_reference(self, batches: int) -> Callback:
        return self
