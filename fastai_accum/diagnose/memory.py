"""Reports made from dry runs"""

import html
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import matplotlib.pyplot as plt
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastcore.basics import patch
from torch import nn

from fastai_accum.batch.axes import first_unaligned
from fastai_accum.batch.rows import Batch, loaded
from fastai_accum.checkpointing.activations import CheckpointActivations
from fastai_accum.core.loaders import batch_size, for_dry_run
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.diagnose.footprint import Footprint
from fastai_accum.diagnose.gradients import GradientNoiseScale
from fastai_accum.measure.dry_run import first_batch, gradient_callbacks
from fastai_accum.measure.held import LoadingCost, loading_cost, usable_memory
from fastai_accum.measure.peaks import WHAT_TO_TRY, PeakMemory, Timeline, largest_fitting, unfrozen
from fastai_accum.model.norms import batchnorm_layers
from fastai_accum.model.shards import refuse_shards
from fastai_accum.rotation.rotate import RotateLayers
from fastai_accum.utils.devices import host_memory, training_device
from fastai_accum.utils.errors import unless_out_of_memory
from fastai_accum.utils.sizes import bytes_in, read_bytes, show_bytes, show_need
from fastai_accum.utils.torch_private import is_compiled


@dataclass(frozen=True, repr=False)
class MemoryReport:
    "The memory of one update, in bytes."

    params: int
    grads: int
    optimizer: int
    activations: int  # Held when backward begins
    peak: int  # Of everything at once, the batch and temporaries included
    peak_phase: str  # "forward", "backward", "step" or "loading"
    by_module: dict[str, tuple[int, int, int, int]]  # The first four figures, for each part of the model
    forecasts: dict[str, int]  # The peak with each technique
    timeline: list[tuple[str, int]] = field(default_factory=list)  # The phase and the bytes held, at each allocation
    unfrozen: float | None = None  # For a frozen model, the peak after `unfreeze`
    is_compiled: bool = False  # If so, the figures are those of the model without `torch.compile`

    def _table(self) -> list[list[str]]:
        rows = {**self.by_module, "total": (self.params, self.grads, self.optimizer, self.activations)}
        header = ["module", "parameters", "gradients", "optimizer", "activations"]
        return [header, *([name, *map(show_bytes, sizes)] for name, sizes in rows.items())]

    def _notes(self) -> list[str]:
        notes = [
            f"With {name}: {show_bytes(peak)}, {peak / self.peak - 1:+.0%}." for name, peak in self.forecasts.items()
        ]
        later = [] if self.unfrozen is None else [f"After unfreezing: {show_need(self.unfrozen)}."]
        eager = ["Measured without torch.compile, whose kernels may need more or less."] * self.is_compiled
        return [f"Peak: {show_bytes(self.peak)}, during {self.peak_phase}.", *later, *notes, *eager]

    def __repr__(self) -> str:
        width = max(len(row[0]) for row in self._table())
        lines = [name.ljust(width) + "".join(cell.rjust(13) for cell in cells) for name, *cells in self._table()]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        header, *body = self._table()
        notes = "<br>".join(map(html.escape, self._notes()))
        rows = "".join(row(cells, "td") for cells in body)
        return f"<table><thead>{row(header, 'th')}</thead><tbody>{rows}</tbody></table><p>{notes}</p>"

    def plot(self, ax: Any = None) -> Any:
        "Draw the memory held over the update."
        ax = ax or plt.gca()
        for phase in "loading", "forward", "backward", "step":
            held = [size / 1e6 if each == phase else 0 for each, size in self.timeline]
            ax.stairs(held, fill=True, label=phase)
        ax.set(xlabel="allocations", ylabel="MB")
        ax.legend()
        return ax


_MOST_ROWS = 16


def _by_module(model: nn.Module, footprint: Footprint) -> dict[str, tuple[int, int, int, int]]:
    "Return rows for the model's parts, opening up the largest for as long as the table stays short."
    own: dict[str, Counter[int]] = {}
    counted: set[nn.Parameter] = set()
    for name, module in model.named_modules():
        own[name] = Counter({3: footprint.activations[module]})
        for parameter in set(module.parameters(recurse=False)) - counted:
            counted.add(parameter)
            own[name].update(
                {0: parameter.nbytes, 1: footprint.gradients[parameter], 2: footprint.optimizer[parameter]}
            )

    def within(root: str) -> Counter[int]:
        return sum((sizes for name, sizes in own.items() if f"{name}.".startswith(f"{root}.")), Counter())

    def parts(root: str) -> list[str]:
        return [name for name in own if name and name.rpartition(".")[0] == root and within(name)]

    rows, everything = parts(""), sum(own.values(), Counter())
    while large := [
        row
        for row in rows
        if within(row).total() > everything.total() / 4 and 0 < len(parts(row)) <= _MOST_ROWS - len(rows)
    ]:
        position = rows.index(large[0])
        rows[position : position + 1] = parts(large[0])
    table = {f"{row} ({type(model.get_submodule(row)).__name__})": within(row) for row in rows}
    table["the loss and the rest"] = everything - sum(table.values(), Counter())
    return {name: (sizes[0], sizes[1], sizes[2], sizes[3]) for name, sizes in table.items()}


def _loading(learn: Learner) -> LoadingCost:
    return loading_cost(learn.dls.train, training_device(learn))


def _forecasts(learn: Learner, callbacks: list[Callback]) -> dict[str, int]:
    quarter = math.ceil(loaded(first_batch(learn), batch_size(learn.dls.train)).samples / 4)
    techniques: dict[str, tuple[Callback, int]] = {
        f"MicroBatch({quarter})": (MicroBatch(quarter), 2),
        "CheckpointActivations()": (CheckpointActivations(), 2),
        "RotateLayers(0.25)": (RotateLayers(0.25), 5),  # until every layer has had its turn
    }
    peaks = {}
    for name, (technique, updates) in techniques.items():
        if not any(type(callback) is type(technique) for callback in callbacks):
            try:
                peaks[name] = Footprint(learn, [*callbacks, technique], updates=updates).peak
            except ValueError:  # it refuses this model or these callbacks
                continue
    return peaks


@patch  # type: ignore[untyped-decorator]
def memory_report(
    self: Learner,
    forecasts: bool = True,  # Also try micro-batching, checkpointing and rotation, which takes a dozen more updates
) -> MemoryReport:
    "Show where the memory goes in a training step. Leaves the learner as it was."
    refuse_shards(self.model, "memory_report")
    callbacks = gradient_callbacks(self)
    footprint, later = Footprint(self, callbacks), None
    if thawed := unfrozen(self):
        with thawed:
            later = PeakMemory(self, callbacks, usable_memory(self), [first_batch(self)], _loading(self)).peak
    return MemoryReport(
        bytes_in(self.model.parameters()),
        sum(footprint.gradients.values()),
        sum(footprint.optimizer.values()),
        footprint.activations.total(),
        footprint.peak,
        footprint.usage.peak_phase,
        _by_module(self.model, footprint),
        _forecasts(self, callbacks) if forecasts else {},
        [(phase, footprint.resident + size) for phase, size in footprint.usage.timeline],
        later,
        any(map(is_compiled, self.model.modules())),
    )


def _largest_batch(learn: Learner, batch: Batch, budget: int, sizes: range) -> int:
    callbacks = [
        callback
        for callback in gradient_callbacks(learn)
        if not isinstance(callback, GradientAccumulation | GradientNoiseScale)
        and not getattr(type(callback), "_sets_update", False)
    ]

    def run(size: int) -> Timeline:
        with unless_out_of_memory():
            copies = batch.take([row % batch.samples for row in range(size)])
            return PeakMemory(learn, callbacks, budget, [(*copies.xb, *copies.yb)], _loading(learn)).timeline
        return [math.inf]

    return largest_fitting(run, budget, sizes)


@patch  # type: ignore[untyped-decorator]
def bs_find(
    self: Learner,
    memory: int | str | None = None,  # Bytes, or text such as "2GB"; None is a GPU's free memory, or half the RAM
) -> int:
    "The largest batch that trains within `memory` at once, up to the size of the training set."
    refuse_shards(self.model, "bs_find")
    batch, device = loaded(first_batch(self), batch_size(self.dls.train)), next(self.model.parameters()).device
    if unaligned := first_unaligned(batch.axes):
        raise ValueError(
            f"bs_find cannot build larger batches by repeating samples: your batch holds {unaligned}, which has no "
            "row for each sample. Call learn.memory_report() at a few batch sizes instead."
        )
    budget = usable_memory(self) if memory is None else read_bytes(memory, training_device(self))
    if memory is None and device.type == "cpu":
        budget = min(budget, int(host_memory() / 2))
    has_batchnorm, dl = bool(batchnorm_layers(self.model)), self.dls.train
    sizes = range(1 + has_batchnorm, 1 + (getattr(dl, "n", None) or len(for_dry_run(self, dl)) * batch.samples))
    if not (size := _largest_batch(self, batch, budget, sizes)):
        if has_batchnorm:
            raise ValueError(
                f"Two samples do not fit {show_bytes(budget)}, and BatchNorm needs two. {WHAT_TO_TRY} "
                "Or train on one at a time, with MicroBatch(1) and AccumulateBatchNorm()."
            )
        raise ValueError(f"Not even one sample fits {show_bytes(budget)}. {WHAT_TO_TRY}")
    if thawed := unfrozen(self):
        with thawed:
            later = _largest_batch(self, batch, budget, sizes)
        print(f"After unfreezing, {f'the largest batch is {later}' if later else 'no batch fits'}.")
    return size
