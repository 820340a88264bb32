"""How many samples go through the model at once"""

from contextlib import AbstractContextManager, nullcontext

from torch import nn

from fastai_accum.batch.rows import Batch


class Sizing:
    "Says how many samples go through the model at once. This base class keeps to one `size`, and a budget does not."

    may_shrink = False  # whether running out of memory leads to a smaller size
    is_tight = False  # whether that is likely enough to prepare for
    scale = 1.0  # in a dry run on a few samples, how many times as large the real batch is

    def __init__(self, size: int | None) -> None:
        self.size = size  # None while nothing has to be split

    def running(self) -> AbstractContextManager[None]:
        "Return a context for all the work on one of the learner's batches."
        return nullcontext()

    def choose(self, batch: Batch) -> None:
        "Set the size for this batch of the learner's."

    def begin_pass(self) -> None:
        "Take note that a module is about to go forward."

    def doubts(self, module: nn.Module) -> bool:
        "Return whether the backward pass of `module` may not fit, now that it has gone forward."
        return False

    def before_step(self) -> None:
        "Take note that the optimizer's step is next, which must not be stopped half-way."

    def shrink(self, size: int, error: Exception) -> None:
        "Lower the size, since `size` samples have run out of memory. If that is not allowed, raise."
        raise error

    def room(self) -> float | None:
        "Return the bytes that a budget leaves for the work on a batch, or None if there is no budget."
        return None
