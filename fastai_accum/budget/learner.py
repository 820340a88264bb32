"""Refuse before the frozen epochs, load within the budget, and ship a learner that does not need this library"""

import copy
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

from fastai.learner import Learner
from fastcore.foundation import L

from fastai_accum.budget.to_budget import WithinBudget
from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.measure.held import optimizer_tensors
from fastai_accum.measure.peaks import unfrozen
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.devices import training_device
from fastai_accum.utils.fastai_private import WITH_EVENTS


def _around(name: str) -> Callable[[Callable[..., Any]], None]:
    "Put a function in the place of `Learner`'s method. It is given that method first."

    def replace(function: Callable[..., Any]) -> None:
        stock = getattr(Learner, name)
        setattr(Learner, name, wraps(stock)(lambda *args, **kwargs: function(stock, *args, **kwargs)))

    return replace


@_around("fine_tune")
def _fine_tune(stock: Callable[..., Any], learn: Any, *args: Any, **kwargs: Any) -> Any:
    if (budget := running(learn, WithinBudget)) and not is_fully_sharded(learn.model):
        with learn.added_cbs(kwargs.get("cbs")), unfrozen(learn) or nullcontext():
            budget._plan_for(learn, "fine_tune would stop when it unfreezes the model. ")
    return stock(learn, *args, **kwargs)


@_around("load")
def _load(stock: Callable[..., Any], learn: Learner, file: Any, device: Any = None, **kwargs: Any) -> Any:
    "fastai would read a second copy of the weights and the optimizer's state. Under a budget the file is mapped instead."
    if not running(learn, WithinBudget) or is_fully_sharded(learn.model) or not isinstance(file, str | Path):
        return stock(learn, file, device, **kwargs)
    stock(learn, file, "cpu", **{"mmap": True} | kwargs)
    for each in optimizer_tensors(learn.opt):  # they must not depend on the file, which may be written again
        each.data = each.data.to((device or training_device(learn)) if each.ndim else each.device, copy=True)
    return learn


_STORED = "_budget_callbacks"


@_around("export")
def _export(stock: Callable[..., Any], learn: Learner, *args: Any, **kwargs: Any) -> Any:
    ours = [each for each in learn.cbs if isinstance(each, WindowCallback) and each._is_for_budget]
    if not ours:
        return stock(learn, *args, **kwargs)
    others, copies = L([each for each in learn.cbs if each not in ours]), list(map(copy.copy, ours))
    for each in copies:
        vars(each)["learn"] = None
    names = [name for name, value in vars(learn).items() if any(value is each for each in ours)]
    names += [WITH_EVENTS] * (not any(isinstance(each, WindowCallback) for each in others))
    with swapped(learn, cbs=others, **{_STORED: pickle.dumps(copies)}, **dict.fromkeys(names)):
        for name in names:
            del vars(learn)[name]
        vars(learn).update({each.name: each for each in others if each.name in names})
        return stock(learn, *args, **kwargs)


@_around("__setstate__")
def _set_state(stock: Callable[..., Any], learn: Learner, state: dict[str, Any]) -> None:
    stock(learn, state)
    if stored := vars(learn).pop(_STORED, None):
        learn.add_cbs(pickle.loads(stored))
