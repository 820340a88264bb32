"""What `to_budget` has chosen, and the table that shows it"""

import html
import math
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from fastai.callback.core import Callback
from fastcore.imports import in_notebook

from fastai_accum.batchnorm.accumulate_batchnorm import AccumulateBatchNorm
from fastai_accum.budget.ladder import Choice, Ladder, Rung
from fastai_accum.budget.sizing import Limits
from fastai_accum.core.callback import running
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.measure.held import LoadingCost
from fastai_accum.utils.messages import plural
from fastai_accum.utils.sizes import show_bytes


@dataclass(frozen=True, repr=False)
class BudgetPlan:
    "What `to_budget` chose."

    budget: int
    peak: int  # The forecast, in bytes
    size: int | None  # Of a micro-batch; None if the batch is not split, or your own callbacks set it
    code: str  # The callbacks that give the same result
    rows: dict[str, str]  # The table

    def __repr__(self) -> str:
        return "\n".join(f"{name:15}{value}" for name, value in self.rows.items())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", html.escape(name)) + cell("td", html.escape(value)) for name, value in self.rows.items())
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


class Plan(NamedTuple):
    "What is added to a learner as it is now."

    table: BudgetPlan
    callbacks: list[Callback]
    rung: Rung
    limits: Limits
    loading: dict[bool, LoadingCost]  # by `learn.training`
    spare: float  # the room for the work, over what that needs


def _time(choice: Choice, is_estimated: bool) -> str:
    "This comes from the number of passes. Nothing is timed, so that the table is always the same."
    if choice.splits_batchnorm and not is_estimated:
        return "several times the unsplit batch's, for BatchNorm's extra passes. The fit prints the figure"
    ratio = 1 + (choice.rung.checkpoints or choice.rung.steps) / 3
    return (
        f"about {ratio:.1f}× the unsplit batch's"
        + f", and up to {ratio + 1 / 3:.1f}× if your loss or model needs a second pass" * bool(choice.size)
    )


def plan_of(ladder: Ladder, choice: Choice, exact: bool) -> Plan:
    "Return the callbacks for `choice`, with their table."
    stage, rung, size, pad_idx = ladder.training, choice.rung, choice.size, ladder.pad_idx(choice)
    size = None if size and size >= stage.samples else size
    if pad_idx is not None:  # only pieces of like length have padding to cut
        size = min(size or stage.samples, math.ceil(stage.samples / 4))
    added: dict[str, Callback] = {}  # by their code. One without any changes nothing as yet
    if not (ladder.is_set or ladder.has_splitter):
        code = f"MicroBatch({size}{f', pad_idx={pad_idx}' * (pad_idx is not None)})"
        added[code if size else ""] = MicroBatch(size or "auto", pad_idx=pad_idx)
    added |= rung.callbacks()
    is_estimated = choice.splits_batchnorm and not exact and not running(ladder.learn, AccumulateBatchNorm)
    if is_estimated:
        added["AccumulateBatchNorm()"] = AccumulateBatchNorm()
    code = f"[{', '.join(filter(None, added))}]"
    whole = "as your callbacks have it" if ladder.is_set else f"all {plural(stage.samples, 'sample')} at once"
    rows = {
        "budget": show_bytes(ladder.budget),
        "micro-batch": f"{size} of {stage.samples} samples at a time" if size else whole,
        "padding": "cut from each micro-batch" * (pad_idx is not None),
        "logits": "computed a piece at a time" * rung.chunks,
        "checkpoints": "activations are recomputed" * rung.checkpoints,
        "gradients": "each block's is freed after its own step" * rung.steps,
        "BatchNorm": "statistics are estimated, which approximates the update" * is_estimated,
        "forecast peak": f"{show_bytes(choice.peak)}, in {choice.cause}",
        "time": _time(choice._replace(size=size), is_estimated),
        "the same as": f"cbs={code}",
    }
    table = BudgetPlan(
        int(ladder.budget), math.ceil(choice.peak), size, code, {k: row for k, row in rows.items() if row}
    )
    spare = (ladder.budget - stage.resident) / max(1, choice.peak - stage.resident)
    limits = Limits(size, spare * ((choice.size or stage.samples) + 0.5) * stage.nbytes / stage.samples)
    loading = {True: stage.loading, False: ladder.validation.loading}
    return Plan(table, list(added.values()), rung, limits, loading, spare)


def show_plan(plan: BudgetPlan) -> None:
    if in_notebook():
        import_module("IPython.display").display(plan)
    else:
        print(plan)
