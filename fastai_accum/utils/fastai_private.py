"""The parts of `Learner` and its callbacks that we use and that fastai does not promise to keep"""

from functools import partial
from typing import Any, cast

from fastai.learner import Learner
from fastai.optimizer import Optimizer
from torch import Tensor

from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.classes import is_a

WITH_EVENTS = "_with_events"  # every stage of a fit passes through it
SET_DEVICE, SPLIT, BACKWARD, STEP = "_set_device", "_split", "_backward", "_step"
DO_FIT, DO_VALIDATION = "_do_fit", "_do_epoch_validate"
BATCH_LOOP = ("_do_one_batch", "_do_grad_opt")  # a summed loss goes through these steps for each micro-batch
CALL_ONE = "_call_one"  # it fires one event
KEPT_ON_CLEAR = frozenset(Optimizer._keep_on_clear)  # flags that an optimizer holds among a parameter's state


def optimized(opt: Any) -> list[Tensor]:
    "The parameters of a fastai optimizer."
    return [parameter for group in opt.param_lists for parameter in group]


def takes_steps(learn: Any) -> bool:
    "Return False if `learn` is a dry run whose optimizer does nothing."
    return not is_dry_run(learn) or "_has_real_optimizer" in vars(learn)


def is_dry_run(learn: Learner) -> bool:
    "Whether `learn` is a copy that the user's own has made to try something on."
    return "_is_dry_run" in vars(learn)


def stock(learn: Learner, name: str) -> Any:
    "The method of that name as the learner's class has it, whatever stands in for it on `learn`."
    return partial(getattr(type(learn), name), learn)


def split_batch(learn: Any, batch: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    "The inputs and the targets of a loader's batch, on the model's device."
    with swapped(learn, xb=None, yb=None):
        learn._split(learn._set_device(batch))
        return tuple(learn.xb), tuple(learn.yb)


def first_epoch(skip: Any) -> float:
    "Return the epoch that a `SkipToEpoch` skips to."
    return cast(float, skip._skip_to)


def save_now(saver: Any) -> None:
    "Have a `SaveModelCallback` save the model at once."
    saver._save(saver.fname)


def distributed_trainer(learn: Learner) -> Any:
    "The callback that `distrib_ctx` adds, or None."
    return next((callback for callback in learn.cbs if is_a(callback, "DistributedTrainer")), None)


def worker_loader(dl: Any) -> Any:
    "What torch starts the workers from: a torch loader itself, or the stand-in that a fastai loader keeps."
    return getattr(dl, "__dict__", {}).get("fake_l", dl)
