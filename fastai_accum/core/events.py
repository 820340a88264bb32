"""Fire fastai's events quickly, and to some of the callbacks only"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fastai.callback.core import Callback
from fastai.learner import Learner

from fastai_accum.utils.attributes import is_fastais, is_ours
from fastai_accum.utils.classes import is_a

PER_UPDATE = (
    "TrainEvalCallback", "Recorder", "ParamScheduler", "ShortEpochCallback",
    "ProgressCallback", "TerminateOnNaNCallback",
    "FixedGANSwitcher", "AdaptiveGANSwitcher", "GANDiscriminativeLR",
)  # fmt: skip


LOSS_EVENTS = ("after_pred", "after_loss", "before_backward")  # those that can change the gradient


class Handler(NamedTuple):
    "A callback that answers an event."

    callback: Callback
    code: Any
    is_per_update: bool  # whether it counts updates, so that it hears of only one of an update's batches
    is_users: bool  # whether the code that answers is neither fastai's nor ours


class Events:
    "Calls a learner's callbacks. fastai sorts and asks all of them for every event, while this remembers who answers."

    def __init__(self, learn: Learner, per_update: tuple[str, ...] = PER_UPDATE) -> None:
        self.learn, self._per_update = learn, per_update
        self.before: dict[str, Callable[[], Any]] = {}  # by event: what is done ahead of all the callbacks
        self.after: dict[str, Callable[[], Any]] = {}
        self.within: dict[str, Callable[[Handler], AbstractContextManager[Any]]] = {}  # a context for each callback
        self.is_aside = False  # whether the update is to count for neither the epoch nor the schedule
        self._callbacks: list[Callback] = []
        self._handlers: dict[str, list[Handler]] = {}

    def handlers(self, event: str) -> list[Handler]:
        "Return the callbacks that answer `event`, in their order."
        if self.learn.cbs.items != self._callbacks:
            self._callbacks, self._handlers = list(self.learn.cbs), {}
        if event not in self._handlers:
            self._handlers[event] = [
                Handler(each, code, is_a(each, *self._per_update), not (is_fastais(code) or is_ours(code)))
                for each in self.learn.cbs.sorted("order")
                if (code := getattr(each, event, None) if type(each).__call__ is Callback.__call__ else each.__call__)
            ]
        return self._handlers[event]

    def users(self, *events: str) -> list[Handler]:
        "Return those of the user's callbacks that answer these `events` in the stage that is running."
        stage = "run_train" if self.learn.training else "run_valid"
        found = [each for event in events for each in self.handlers(event) if each.is_users]
        return [each for each in found if getattr(each.callback, stage)]

    def call(self, handler: Handler, event: str) -> None:
        "Have one callback answer `event`. A feature wraps this to watch what callbacks do."
        handler.callback(event)

    def fire(self, event: str, per_update: bool = True) -> None:
        "Call every callback that answers `event`, or without `per_update` those that do not count updates."
        if event in self.before:
            self.before[event]()
        within, per_update = self.within.get(event), per_update and not (self.is_aside and event == "after_batch")
        for handler in self.handlers(event):
            if per_update or not handler.is_per_update:
                with within(handler) if within else nullcontext():
                    self.call(handler, event)
        if event in self.after:
            self.after[event]()
