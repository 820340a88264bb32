"""Refuse before the frozen epochs, load within the budget, and ship a learner that does not need this library"""

import copy
import pickle
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fastai.learner import Learner, load_model
from fastai.torch_core import get_model
from fastcore.foundation import L
from fastcore.xtras import join_path_file
from torch import Tensor

from fastai_accum.budget.to_budget import WithinBudget
from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.measure.held import HeldMemory, LoadingCost, optimizer_tensors
from fastai_accum.measure.peaks import unfrozen
from fastai_accum.model.sums import Spare
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.devices import training_device
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import WITH_EVENTS
from fastai_accum.utils.nests import tensors_in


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


def _replaced_state(learn: Learner, path: Path, options: dict[str, Any]) -> list[Tensor]:
    "Return the tensors of the optimizer's state, if loading `path` is sure to replace them all."
    found: list[Any] = []
    reader = SimpleNamespace(load_state_dict=lambda state, **_: found.append(state))
    with may_fail(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real load gives them
        load_model(path, reader, reader, device="meta", **options)
        own = [get_model(learn.model).state_dict(), learn.opt.state_dict()]
        shapes = [[each.shape for each in tensors_in(side)] for side in (found, own)]
        return tensors_in(own[1]) * (found[0].keys() == own[0].keys() and shapes[0] == shapes[1])
    return []


@_around("load")
def _load(stock: Callable[..., Any], learn: Learner, file: Any, device: Any = None, **kwargs: Any) -> Any:
    "fastai reads the whole file beside what the learner holds. Under a budget, make room first, or else map the file."
    budget = running(learn, WithinBudget)
    if not (budget and budget.plan and isinstance(file, str | Path)) or is_fully_sharded(learn.model):
        return stock(learn, file, device, **kwargs)
    path = join_path_file(file, learn.path / learn.model_dir, ext=".pth")
    for each in _replaced_state(learn, path, kwargs):
        each.data = each.new_empty(0)
    (spare := Spare()).weights = learn.model.parameters
    spare.collect().clear()  # the gradients, if they are all zero
    try:
        if not path.exists() or HeldMemory(learn, LoadingCost()).present() + path.stat().st_size <= budget.plan.budget:
            return stock(learn, file, device, **kwargs)
        stock(learn, file, "cpu", **{"mmap": True} | kwargs)
        for each in optimizer_tensors(learn.opt):  # they must not depend on the file, which may be written again
            each.data = each.data.to((device or training_device(learn)) if each.ndim else each.device, copy=True)
        return learn
    finally:
        spare.give_back()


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
