"""Put the backward pass off until the step, and make the two as one"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastai_accum.core.engine import Engine
from fastai_accum.core.events import Handler
from fastai_accum.core.setup import Listener
from fastai_accum.measure.held import optimizer_cost
from fastai_accum.model.watching import WeightWatch
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.stepping.final_gradients import FinalGradients, hides_uses
from fastai_accum.stepping.obstacles import EVENTS_WITH_GRADIENTS, clips, wrapper_of_step
from fastai_accum.stepping.watching import with_gradients, without_gradients
from fastai_accum.utils.attributes import overridden, swapped
from fastai_accum.utils.fastai_private import BACKWARD, STEP, optimized, takes_steps
from fastai_accum.utils.torch_private import dispatch_modes, next_graph_number
from fastai_accum.utils.trials import IN_TRIAL, is_due


class Stepper:
    "Stands in for a learner's backward pass and its step, for one fit."

    def __init__(self, engine: Engine, zeroed: set[Tensor]) -> None:
        self.learn, self.engine, self.warnings = engine.learn, engine, engine.warnings
        self.zeroed = zeroed  # would have a gradient of zeros between updates, by which fastai's step moves them
        self._freezer = engine.freezer
        self._backward, self._step = getattr(self.learn, BACKWARD), getattr(self.learn, STEP)
        self._cost = optimizer_cost(self.learn)
        self._loss: Tensor | None = None
        self._norms: dict[Tensor, Tensor] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._earlier: dict[Tensor, Tensor] = {}
        self._stepped: set[Tensor] = set()
        self._first_reads: dict[Tensor, int] = {}
        self._watch, self._updates = ExitStack(), 0

    @contextmanager
    def attached(self) -> Iterator[Listener]:
        with ExitStack() as stack:
            stack.enter_context(overridden(self.learn, **{BACKWARD: self.go_backward, STEP: self.take_step}))
            events, engine = self.engine.events, self.engine
            stack.enter_context(swapped(events, call=partial(self._call, events.call)))
            stack.enter_context(swapped(engine, work=partial(self._go_forward, engine.work)))
            if (scaler := vars(self.learn).get("scaler")) is not None:
                stack.enter_context(overridden(scaler, unscale_=partial(self._on_norms, scaler.unscale_)))
            stack.callback(self._forget)
            yield Listener(before_update=self._forget, after_update=self._forget)

    def _go_forward(self, work: Callable[..., None], *args: Any) -> None:
        if not self.learn.training:
            return work(*args)
        self._first_reads.clear()
        with self._watch:
            self._watch.enter_context(WeightWatch(self._parameters(), self._note_read))
            work(*args)

    def _note_read(self, weight: Tensor) -> None:
        if not IN_TRIAL.get():
            self._first_reads.setdefault(weight, next_graph_number() - 1)

    def _call(self, call: Callable[[Handler, str], None], handler: Handler, event: str) -> None:
        if event == "before_step" and clips(handler.callback):
            self._on_norms(call, handler, event)
        elif event in EVENTS_WITH_GRADIENTS and handler.is_users:
            with without_gradients(
                self._parameters(), f"{type(handler.callback).__name__}.{event}", event == "after_step"
            ):
                call(handler, event)
        else:
            call(handler, event)

    def _parameters(self) -> list[Tensor]:
        return list(dict.fromkeys([*self.learn.model.parameters(), *optimized(self.learn.opt)]))

    def _forget(self) -> None:
        self._loss, self._norms, self._stand_ins, self._earlier = None, {}, {}, {}
        for parameter in self._parameters():
            parameter.grad = None

    def _pass(self, use: Callable[[list[Tensor]], None], go_backward: Callable[[], None]) -> None:
        assert self._loss is not None
        if hidden := hides_uses(self._loss):
            self.warnings.once(
                "hidden uses",
                "StepInBackward saves no memory: a reentrant checkpoint or a custom autograd Function may run its "
                "own backward pass, so every step waits until the end. The updates are exact. If you call torch's "
                "checkpoint, pass use_reentrant=False.",
            )
        with swapped(self.learn, loss_grad=self._loss):
            FinalGradients(self._parameters(), use, self._first_reads).run(self._loss, go_backward, not hidden)

    def go_backward(self) -> None:
        learn, self._loss = self.learn, self.learn.loss_grad
        if any(isinstance(mode, WeightWatch) for mode in dispatch_modes()[-1:]):  # it would only slow these passes
            self._watch.close()
        if not self._loss.requires_grad:
            self._backward()  # which raises torch's own error
        orders = {each.norm_type for each in learn.cbs if clips(each) and each.run}
        is_scaled = (scaler := vars(learn).get("scaler")) is not None and scaler.is_enabled()
        if orders or is_scaled:
            # From a callback that has gone backward itself.
            self._earlier = {each: each.grad.clone() for each in self._parameters() if each.grad is not None}
            self._pass(
                partial(self._take_norms, next(iter(orders), 2)), partial(self._loss.backward, retain_graph=True)
            )
        if not takes_steps(learn):
            self._pass(self._take_room_of_step, self._backward)
            self._loss = None

    def _take_room_of_step(self, parameters: list[Tensor]) -> None:
        "Take the memory that a step for these `parameters` would, for a dry run."
        if sizes := [each.nbytes for each in parameters]:
            room = self._cost.for_largest * max(sizes) + self._cost.for_all * sum(sizes)
            torch.empty(max(0, round(room)), dtype=torch.uint8, device=parameters[0].device)

    def _take_norms(self, order: float, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            assert parameter.grad is not None
            values = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
            self._norms[parameter] = torch.linalg.vector_norm(values, float(order)).reshape(1)
            self._stand_ins[parameter] = self._norms[parameter].clone()

    def _on_norms(self, scale: Callable[..., None], *args: Any) -> None:
        "Call `scale`, which multiplies gradients, while each of them is one number: its norm."
        weights = {parameter: parameter.data for parameter in self._stand_ins}
        with with_gradients(dict.fromkeys(self._parameters())):
            try:
                for parameter, norm in self._stand_ins.items():
                    parameter.data = torch.empty_like(norm)  # a gradient must have its weight's shape
                    parameter.grad = norm
                scale(*args)
            finally:
                for parameter, data in weights.items():
                    parameter.grad, parameter.data = None, data

    def _refuse_late_read(self, weight: Tensor) -> None:
        if weight in self._stepped:
            raise ValueError(
                f"A hook reads a weight of shape {tuple(weight.shape)} in the backward pass, after StepInBackward has "
                "updated it. Give the hook a copy that is made in the forward pass, with weight.detach().clone()."
            )

    def take_step(self) -> None:
        if wrapper := wrapper_of_step(self.learn.opt):  # a callback may have added it since the fit began
            raise ValueError(f"StepInBackward cannot work with {wrapper}. To clip, use GradientClip instead.")
        self._stepped, self._updates = set(), self._updates + 1
        self.zeroed -= self._freezer.stilled
        self._freezer.stilled.clear()
        try:
            for parameter, gradient in self._earlier.items():
                parameter.grad = gradient
            if self._loss is not None:
                watch = WeightWatch(self._parameters(), self._refuse_late_read)
                with watch if is_due(self._updates) else nullcontext():  # watching is slow
                    self._pass(self._step_some, self._backward)
            for parameter in [each for each in optimized(self.learn.opt) if each in self.zeroed - self._stepped]:
                parameter.grad = torch.zeros_like(parameter)
                self._step_some([parameter])
                parameter.grad = None
        except BaseException:  # Ctrl-C too
            self._say_how_far()
            raise

    def _step_some(self, parameters: list[Tensor]) -> None:
        with torch.no_grad():
            for parameter in filter(self._norms.__contains__, parameters):
                assert parameter.grad is not None
                parameter.grad.mul_((self._stand_ins[parameter] / self._norms[parameter]).nan_to_num(1)[0])
        try:
            self._step()
        finally:
            self._stepped.update(parameters)
        self.learn.opt.zero_grad()
        for parameter in parameters:
            # fastai steps through `.data`. This has torch refuse a later use of the old value.
            torch.autograd.graph.increment_version(parameter)
            (self.zeroed.discard if parameter.grad is None else self.zeroed.add)(parameter)

    def _say_how_far(self) -> None:
        named = {name: each for name, each in unwrapped(self.learn.model).named_parameters() if each.requires_grad}
        if moved := [name for name, each in named.items() if each in self._stepped]:
            self.warnings.given.pop("half an update", None)  # it is said every time
            self.warnings.once(
                "half an update",
                f"The fit stopped in the middle of an update: {len(moved)} of {len(named)} parameters were updated, "
                f"from {moved[0]} on, and the rest were not. For consistent weights, load a checkpoint with "
                "learn.load(name).",
            )
