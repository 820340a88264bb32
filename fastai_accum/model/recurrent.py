"""Give each micro-batch its own rows of a recurrent model's hidden state"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastai_accum.batch.rows import Batch
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.nests import map_leaves, map_tensors


def recurrent_cores(model: nn.Module) -> list[Any]:
    "fastai's AWD-LSTMs that keep their state between batches."

    def named(name: str, root: nn.Module) -> list[nn.Module]:
        return [module for module in root.modules() if is_a(module, name)]

    resetting = [core for encoder in named("SentenceEncoder", model) for core in named("AWD_LSTM", encoder)]
    return [core for core in named("AWD_LSTM", model) if core not in resetting]


class HiddenState:
    "The state of the recurrent `cores` during one batch of `samples`, of which each micro-batch gets its own rows."

    def __init__(self, cores: list[Any], samples: int) -> None:
        self.cores, self._samples = cores, samples
        for core in cores:
            if core.bs != samples:
                core._change_hidden(samples)
        self._before = [core.hidden for core in cores]
        self._after: dict[int, list[Any]] = {}

    def _set(self, states: list[Any], samples: int) -> None:
        for core, hidden in zip(self.cores, states, strict=True):
            vars(core).update(hidden=hidden, bs=samples)

    @contextmanager
    def of_piece(self, index: int, piece: Batch) -> Iterator[None]:
        "Show the cores the rows of micro-batch number `index`, and keep the state that they leave."
        self._set(map_tensors(lambda state: state[:, piece.rows].contiguous(), self._before), piece.samples)
        yield
        self._after[index] = [core.hidden for core in self.cores]

    def join(self) -> None:
        "Give the cores the state that the whole batch would have left."
        self._set(map_leaves(lambda *states: torch.cat(states, 1), *self._after.values()), self._samples)
