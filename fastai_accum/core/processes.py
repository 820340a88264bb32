"""Where an update would be shared with other processes"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from fastai_accum.batch.rows import Batch
from fastai_accum.core.loaders import BatchPlace
from fastai_accum.loss.terms import Count
from fastai_accum.utils.torch_private import all_parameters


class Processes:
    "The processes that make each update together. This base class is for one that works alone."

    is_sharded = False  # whether every backward pass is averaged at once, so that none is a process's own
    has_loss_callbacks = False  # of the user's, on any process. All must then treat the loss alike

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def around_fit(self) -> AbstractContextManager[None]:
        "Return a context for the whole fit, its events included."
        return nullcontext()

    def around_epochs(self) -> AbstractContextManager[None]:
        return nullcontext()

    def parameters(self) -> list[Tensor]:
        "Return the model's parameters, as the optimizer knows them."
        return all_parameters(self.engine.learn.model)

    def real_part(self, batch: Batch, place: BatchPlace) -> tuple[Batch | None, bool]:
        "Return the samples that no other process has too, and whether any process has such repeats in this batch."
        return batch, False

    def agreed(self, divisor: Count) -> Count:
        "Return what this update's pieces are to divide by for now. Sharded processes must all take the same."
        return divisor

    def average(self, parameters: list[Tensor]) -> None:
        "Replace the gradients of the `parameters` by their means over the processes."

    def settle(self) -> None:
        "Get ready to average as if earlier updates had been made, for a fit that resumes."

    def can_join(self, batch: Batch) -> bool:
        "Return whether the processes' batches can be joined, so that the loss sees all of them."
        return True

    def joined_batch(self, batch: Batch, is_spare: bool) -> tuple[Batch, int]:
        "Return the batch of all the processes, and the row at which this one's begins."
        return batch, 0

    def joined_output(self, output: Any, axes: Any, is_spare: bool) -> Any:
        "Return the output of all the processes, from this one's `prepared` output."
        return output

    def before_step(self) -> None:
        "Take note that the gradient is complete."

    def end_batch(self) -> None:
        "Take note that `after_batch` is about to be fired."

    def validating(self, work: Callable[[int | None], None], told: int | None) -> AbstractContextManager[None]:
        "Do the `work` on a validation batch, and return a context for its `after_batch`."
        work(told)
        return nullcontext()
