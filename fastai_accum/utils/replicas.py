"""The processes that share each window, and how they agree"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.nests import map_tensors


class _Notice(NamedTuple):
    "What a process sends in the place of a value, when it has given up its batch."

    reason: str


class Setback(Refusal):
    "Another process has given up its batch. The message is its error, or empty if a callback has cancelled the batch."


class Replicas:
    "The processes of `group`. Without one, this process is alone and nothing is sent."

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.count, self.rank = (1, 0) if group is None else (dist.get_world_size(group), dist.get_rank(group))

    @contextmanager
    def alone(self) -> Iterator[None]:
        "Exchange nothing within the block, for work that the other processes do not do in step with this one."
        with swapped(self, count=1, rank=0):
            yield

    def _gather(self, value: Any) -> list[Any]:
        dist.all_gather_object(values := [value] * self.count, value, self.group)
        return values

    def exchange(self, value: Any) -> list[Any]:
        "Return every process's `value`, by rank."
        values = self._gather(value) if self.count > 1 else [value]
        if reasons := [each.reason for each in values if isinstance(each, _Notice)]:
            raise Setback(max(reasons))
        return values

    def exchange_tensors(self, nest: Any, device: torch.device) -> list[Any]:
        "Return every process's `nest` of tensors, on `device`. This process's own keep their graphs."
        if self.count == 1:
            return [nest]
        # A copy, since pickling a view would send all that it is a view of.
        nests = self.exchange(
            map_tensors(lambda tensor: tensor if tensor.is_meta else tensor.detach().to("cpu", copy=True), nest)
        )
        return [
            nest
            if rank == self.rank
            else map_tensors(lambda tensor: tensor if tensor.is_meta else tensor.to(device), each)
            for rank, each in enumerate(nests)
        ]

    def give_up(self, reason: str) -> None:
        "Make the exchange that the other processes are waiting in raise `Setback`."
        with suppress(Setback):
            self.exchange(_Notice(reason))
