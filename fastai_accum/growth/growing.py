"""Change a model between two updates, and carry its optimizer along"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import ge
from typing import Any, TypeAlias

import torch
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner
from fastai.optimizer import Lookahead, OptimWrapper
from fastai.torch_core import norm_bias_params
from fastcore.foundation import L
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fastai_accum.core.parameters import Freezer, move_state, slow_weights_of, state_of
from fastai_accum.model.norms import batchnorm_layers
from fastai_accum.model.wrappers import find_wrapper, make_equal, unwrapped, wrap_again
from fastai_accum.utils.attributes import requiring_grad, swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.snapshot import Snapshot

PREDECESSORS: Any = WeakIdKeyDictionary()


def corner(old: Tensor) -> tuple[slice, ...]:
    "Return where the values of `old` lie in its widened successor."
    return tuple(slice(size) for size in old.shape)


def widened(old: Tensor, like: Tensor) -> Tensor:
    "Return zeros of the shape of `like`, with `old` in their corner."
    new = old.new_zeros(like.shape)
    new[corner(old)] = old
    return new


Grow: TypeAlias = Callable[[Any], nn.Module | None]


def _split(learn: Learner, known: Iterable[Tensor]) -> list[list[Tensor]]:
    "Return the splitter's groups. fastai's default one skips frozen parameters, which must stay for `unfreeze`."
    with requiring_grad(dict.fromkeys(known, True)):
        groups = list(learn.splitter(learn.model))
    groups = [groups] if isinstance(groups[0], Tensor) else groups
    return [list(group["params"] if isinstance(group, dict) else group) for group in groups]


def regroup(learn: Learner, new: set[Tensor]) -> list[int]:
    "Give the optimizer the model's parameters of today. For each group, returns the old one whose settings it took."
    opt = learn.opt.opt if isinstance(learn.opt, Lookahead) else learn.opt
    group_of = {parameter: index for index, group in enumerate(opt.param_lists) for parameter in group}
    origins: dict[Tensor, Tensor] = {
        parameter: PREDECESSORS[parameter] for parameter in new if parameter in PREDECESSORS
    }
    groups = _split(learn, [*group_of, *(parameter for parameter, old in origins.items() if old in group_of)])
    members = {parameter for group in groups for parameter in group}
    if missed := [
        name for name, p in learn.model.named_parameters() if p in new and p.requires_grad and p not in members
    ]:
        raise ValueError(
            f"The learner's splitter leaves out the new parameter {missed[0]}, so it would not train. Give Learner a "
            "splitter that returns the new layers too."
        )
    sources = list(range(len(groups)))
    if len(groups) != len(opt.param_lists):
        for index, group in enumerate(groups):
            old_groups = (
                group_of[old] for parameter in group if (old := origins.get(parameter, parameter)) in group_of
            )
            sources[index] = next(old_groups, sources[index - 1] if index else 0)

    slow = slow_weights_of(learn.opt)
    for parameter, old in origins.items():
        state_of(opt, parameter).update(
            {
                name: widened(value, parameter) if isinstance(value, Tensor) and value.shape == old.shape else value
                for name, value in state_of(opt, old).items()
            }
        )
        move_state(opt, parameter, parameter.device)  # the old one's may have been parked
    for parameter in (group_of.keys() | origins.values()) - members:
        opt.state.pop(parameter, None)
        getattr(opt, "opt", opt).state.pop(parameter, None)
    if isinstance(opt, OptimWrapper):
        old_settings = opt.opt.param_groups
        opt.opt.param_groups = [
            {**old_settings[source], "params": group} for source, group in zip(sources, groups, strict=True)
        ]
    else:
        opt.param_lists, opt.hypers = L(map(L, groups)), L(dict(opt.hypers[source]) for source in sources)
        opt.state = defaultdict(dict, opt.state)
    if slow:
        learn.opt.slow_weights = L(L(slow.get(p, p.detach().clone()) for p in group) for group in groups)
    for flag, value, applies in [("do_wd", False, not learn.wd_bn_bias), ("force_train", True, learn.train_bn)]:
        for parameter in norm_bias_params(learn.model, with_bias=flag == "do_wd") if applies else ():
            if parameter in new:
                opt.state[parameter][flag] = value
    return sources


@contextmanager
def _undone_on_error(learn: Learner) -> Iterator[None]:
    model, before = learn.model, Snapshot(learn.model)
    before.keep_weights(model)
    try:
        yield
    except BaseException:  # Ctrl-C too must not leave half a model
        learn.model = model
        before.restore()
        raise


def _by_group(values: Any, sources: list[int]) -> Any:
    "Return hyper-parameters for the new groups, from those for the old."
    values = L(values, use_list=None)
    return [values[source] for source in sources] if len(values) > 1 else values[0]


def _rescheduled(schedule: Callable[[float], Any], sources: list[int], position: float) -> Any:
    return _by_group(schedule(position), sources)


def _find_extended(before: dict[str, tuple[Any, Tensor]], now: dict[str, nn.Parameter]) -> dict[Tensor, Tensor]:
    "Return the parameters that have grown in place, with their old values. Note any that has replaced a smaller one."
    resized: dict[Tensor, Tensor] = {}
    for name in before.keys() & now.keys():
        (old, values), new = before[name], now[name]
        is_larger = new.ndim == values.ndim and new.shape != values.shape and all(map(ge, new.shape, values.shape))
        if is_larger and torch.equal(new.data[corner(values)].to(values), values):
            if new is old:
                resized[new] = values
            elif new not in PREDECESSORS and not any(old is each for each in now.values()):
                PREDECESSORS[new] = old
    return resized


def _extend_state(learn: Learner, parameter: Tensor, old: Tensor) -> None:
    state = state_of(learn.opt.opt if isinstance(learn.opt, Lookahead) else learn.opt, parameter)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == old.shape:
            state[name] = widened(value, parameter)
    if (slow := slow_weights_of(learn.opt).get(parameter)) is not None:
        slow.data, earlier = parameter.data.clone(), slow.data
        slow.data[corner(old)] = earlier
    parameter.grad = None
    # torch keeps the node that checks its gradient's shape, until its type changes.
    parameter.data, values = parameter.data.new_empty(0, dtype=torch.complex64), parameter.data
    parameter.data = values


def grow_model(learn: Learner, grow: Grow) -> dict[Tensor, Tensor | None]:
    "Returns the new parameters, each with the one that it widens, if any."
    shapes = {parameter: parameter.shape for parameter in learn.model.parameters()}
    before = {name: (each, each.data) for name, each in unwrapped(learn.model).named_parameters()}
    old_buffers, groups = set(learn.model.buffers()), len(learn.opt.param_lists)
    like, wrapper = next(iter(shapes)), find_wrapper(learn.model)
    with _undone_on_error(learn):
        result = grow(unwrapped(learn.model))
        if result is not None and not isinstance(result, nn.Module):
            raise ValueError(
                f"grow returned a {type(result).__name__}. Return the new model, or None after changing it in place."
            )
        if result is not learn.model and any(result is each for each in unwrapped(learn.model).modules()):
            result = None  # `resize_token_embeddings` returns the layer that it has changed
        if result is not None and unwrapped(learn.model) is learn.model:
            learn.model = result
        elif result is not None:
            (wrapper or learn.model).module = result
        now = set(learn.model.parameters())
        resized = _find_extended(before, dict(unwrapped(learn.model).named_parameters()))
        if any(parameter.shape != shapes[parameter] for parameter in (now & shapes.keys()) - resized.keys()):
            raise ValueError(
                "grow resized a parameter in place and changed its values, so its optimizer state no longer matches. "
                "Keep the old values first and append the new ones, as widen does, or use a new layer."
            )
        new: dict[Tensor, Tensor | None] = {parameter: PREDECESSORS.get(parameter) for parameter in now - shapes.keys()}
        new |= resized
        if not new:
            raise ValueError(
                "grow added no parameter. Attach the new layers to the model, or return a model that has them."
            )
        if not now & shapes.keys() and not any(origin in shapes for origin in new.values()):
            raise ValueError(
                "grow returned a module with none of the old parameters. Return the whole grown model, or None."
            )
        if any(origin in now for origin in new.values()):
            raise ValueError(
                "grow widened a tied weight in only one of the layers that share it. Tie them again in grow: "
                "other.weight = widened.weight."
            )
        for tensor in [*new, *(set(learn.model.buffers()) - old_buffers)]:
            tensor.data = tensor.data.to(like.device, like.dtype if tensor.is_floating_point() else None)
        if wrapper:
            make_equal(wrapper)
        # The splitter was written for the model that the learner was given.
        is_wrapped_for_fit = any(is_a(callback, "DistributedTrainer", "ParallelTrainer") for callback in learn.cbs)
        with swapped(learn, model=unwrapped(learn.model) if is_wrapped_for_fit else learn.model):
            sources = regroup(learn, set(new))
    for parameter, old in resized.items():
        _extend_state(learn, parameter, old)
    if wrapper:
        wrap_again(wrapper)
    for parameter in new:
        PREDECESSORS.pop(parameter, None)
    if len(sources) != groups:
        learn.lr = _by_group(learn.lr, sources)
        for scheduler in learn.cbs:
            if isinstance(scheduler, ParamScheduler):
                scheduler.scheds = {
                    name: partial(_rescheduled, each, sources) for name, each in scheduler.scheds.items()
                }
    return new


class WarmUp:
    "Holds everything still but what is `new`, for `updates` updates."

    def __init__(
        self,
        learn: Learner,
        freezer: Freezer,
        new: dict[Tensor, Tensor | None],
        old_modules: set[nn.Module],
        updates: int,
    ) -> None:
        self.learn, self.freezer, self.updates_left = learn, freezer, updates
        self._old_shapes = {parameter: None if old is None else list(old.shape) for parameter, old in new.items()}
        freezer.hold("warm-up", (parameter for parameter in learn.model.parameters() if parameter not in new))
        self._norms = [layer for layer in batchnorm_layers(learn.model).values() if layer in old_modules]
        self._stilled: set[nn.Module] = set()
        # A tensor cannot be frozen in part, so a widened one's old corner is written back after each step.
        self._corners: list[tuple[Tensor, str | None, tuple[slice, ...], Tensor]] = []
        self._hooks = []
        for parameter, old in new.items():
            if old is not None and parameter.requires_grad:
                where = corner(old)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_zero_corner, where)))
                for name, value in [(None, parameter), *state_of(learn.opt, parameter).items()]:
                    if isinstance(value, Tensor) and value.shape == parameter.shape:
                        self._corners.append((parameter, name, where, value.detach()[where].clone()))

    def describe(self) -> dict[str, Any]:
        model = unwrapped(self.learn.model)
        return {
            "updates": self.updates_left,
            "new": {name: self._old_shapes[p] for name, p in model.named_parameters() if p in self._old_shapes},
            "norms": [name for name, layer in batchnorm_layers(model).items() if layer in self._norms],
        }

    @classmethod
    def resumed(cls, learn: Learner, freezer: Freezer, state: dict[str, Any]) -> "WarmUp":
        model = unwrapped(learn.model)
        new: dict[Tensor, Tensor | None] = {
            model.get_parameter(name): None if shape is None else torch.empty(shape, device="meta")
            for name, shape in state["new"].items()
        }
        return cls(learn, freezer, new, set(map(model.get_submodule, state["norms"])), state["updates"])

    def before_update(self) -> None:
        for layer in self._norms:  # each epoch puts them back into training mode
            if layer.training:
                self._stilled.add(layer)
                layer.training = False

    def after_step(self) -> None:
        self.updates_left -= 1
        for parameter, name, where, values in self._corners:
            target = parameter if name is None else state_of(self.learn.opt, parameter).get(name)
            if target is not None:
                target.data[where] = values

    def end(self) -> None:
        self.freezer.hold("warm-up", ())
        for hook in self._hooks:
            hook.remove()
        for layer in self._stilled:
            layer.training = self.learn.model.training


def _zero_corner(where: tuple[slice, ...], parameter: Tensor) -> None:
    assert parameter.grad is not None
    parameter.grad[where] = 0
