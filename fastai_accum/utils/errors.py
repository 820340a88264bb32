"""Tell running out of memory from other errors"""

from typing import Any

import torch

_REFUSALS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",  # a CPU under Windows
    "Invalid buffer size",  # MPS
    "ALLOC_FAILED",  # cuBLAS, and cuDNN 8
    "ALLOCATION_FAILED",  # cuDNN 9
    "CUDNN_STATUS_NOT_SUPPORTED",  # no algorithm's workspace fits, as a rule
    "unable to find an engine",  # the same in cuDNN's newer interface
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException) -> bool:
    "Whether `error` is an allocator's refusal. Only CUDA's has a class of its own."
    # accelerate's `should_reduce_batch_size` knows fewer of these, and we do not depend on it.
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _REFUSALS)


class Refusal(ValueError):
    "An error of ours that is meant for the user, and that no other attempt would mend."


class may_fail:
    "Like `suppress(Exception)`, but it notes the error, and lets running out of memory pass unless told otherwise."

    def __init__(self, even_for_memory: bool = False) -> None:
        self._even_for_memory = even_for_memory
        self.name = self.message = ""  # not the error itself, whose frames hold tensors

    def __enter__(self) -> "may_fail":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if (
            not isinstance(error, Exception)
            or isinstance(error, Refusal)
            or (is_out_of_memory(error) and not self._even_for_memory)
        ):
            return False
        self.name, self.message = type(error).__name__, str(error)
        return True


class OverBudget(torch.OutOfMemoryError):
    "The next operation would have gone over a memory budget."


class unless_out_of_memory:
    "Like `suppress`, for running out of memory. Afterwards the failed work's tensors are gone."

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        return error is not None and is_out_of_memory(error)
