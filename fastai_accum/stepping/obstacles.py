"""The optimizers that a step in the backward pass cannot serve"""

from typing import Any

import torch
from fastai.callback.training import GradientClip
from fastai.learner import Learner
from fastai.optimizer import Optimizer, OptimWrapper
from torch import Tensor, nn

from fastai_accum.core.events import Events
from fastai_accum.stepping.watching import MissingGradient, with_gradients
from fastai_accum.utils.attributes import is_fastais
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import BACKWARD, STEP, optimized
from fastai_accum.utils.snapshot import leaving_no_trace
from fastai_accum.utils.torch_private import has_step_hooks, is_step_counter

EVENTS_WITH_GRADIENTS = ("after_backward", "before_step", "after_step")


def clips(callback: Any) -> bool:
    "Return whether the callback's `before_step` is that of fastai's `GradientClip`."
    return getattr(getattr(callback, "before_step", None), "__func__", None) is GradientClip.before_step


def possible_readers(learn: Learner) -> list[str]:
    "Return the names of the user's event methods that run while the gradients would exist."
    events = Events(learn)
    found = ((each, event) for event in EVENTS_WITH_GRADIENTS for each in events.handlers(event))
    return [f"{type(each.callback).__name__}.{event}" for each, event in found if each.is_users]


def wrapper_of_step(opt: Any) -> str | None:
    "Return a description of any hook or wrapper around the steps of the fastai optimizer `opt`."
    inner = opt.opt if isinstance(opt, OptimWrapper) else opt
    if isinstance(inner, torch.optim.Optimizer) and has_step_hooks(inner):
        return "a hook on the optimizer's step"
    steps = [vars(each)["step"] for each in (opt, inner) if "step" in vars(each)]
    return None if all(map(is_step_counter, steps)) else "a wrapper around the optimizer's step"


def _like_the_learners(learn: Learner, weights: list[nn.Parameter]) -> Any:
    "Return an optimizer for `weights` that works as the learner's does, or raise if there is no way to make one."
    own = learn.opt
    if type(own) is Optimizer:
        return Optimizer(weights, own.cbs, **own.hypers[0] | {"lr": 0.1})
    kind = type(vars(own).get("opt")) if own else type(None)
    if type(own) is OptimWrapper and kind.__module__.startswith("torch.optim."):  # it may have been built by hand
        return OptimWrapper(weights, kind, lr=0.1)
    opt = learn.opt_func(weights, lr=0.1)
    is_alike = not own or (type(opt), type(vars(opt).get("opt"))) == (type(own), kind)
    if set(optimized(opt)) != set(weights) or not is_alike:
        raise ValueError("opt_func does not make the learner's optimizer")
    return opt


_STEPS = 13  # Lookahead acts at every sixth


def _trained(learn: Learner, turns: list[list[int]]) -> list[nn.Parameter]:
    "Train two stand-in weights. Each update makes one step for each of the `turns`, which list the weights in it."
    values = torch.arange(32, device=device_of(learn.model)).sin().view(2, 4, 4)
    opt = _like_the_learners(learn, weights := [nn.Parameter(each.clone()) for each in values])
    for step in range(_STEPS):
        for turn in turns:
            for index, weight in enumerate(weights):
                gradient = (values[index] + step).cos() * 9**index * 10.0 ** (step - 6)
                weight.grad = gradient if index in turn else None
            opt.step()
    return weights


def obstacle_in_optimizer(learn: Learner) -> str | None:
    "Return what is wrong, and the fix, unless the learner's step is known to treat each parameter by itself."
    to_clip = "which would not get the whole gradient. To clip, use GradientClip instead."
    for name in BACKWARD, STEP:
        if not is_fastais(getattr(learn, name)):
            return f"a learner that overrides Learner.{name}, {to_clip}"
    used: list[Any] = []  # the model's own gradients, which a step can reach through a closure
    trained: list[Tensor] = [each for each in learn.model.parameters() if each.requires_grad]
    missing = {each: MissingGradient(each, used.append) for each in trained}
    with leaving_no_trace(), may_fail() as failure, with_gradients(missing):
        if wrapper := wrapper_of_step(learn.opt or _like_the_learners(learn, [nn.Parameter(torch.ones(4, 4))])):
            return f"{wrapper}, {to_clip}"
        if all(map(torch.allclose, _trained(learn, [[0, 1]]), _trained(learn, [[1], [0]]))) and not used:
            return None
    if failure.name and not used:
        return (
            "an optimizer that it cannot try on two small matrices, to see whether it updates each by itself. Have "
            "Learner create it from a list of parameters, as in Learner(…, opt_func=Adam)."
        )
    return "this optimizer, whose step for one parameter depends on the others. Use one such as Adam or SGD."
