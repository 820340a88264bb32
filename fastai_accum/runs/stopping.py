"""A signal, a callback that cancels the fit, and weights that diverge"""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from fastai.callback.core import CancelFitException
from fastai.callback.tracker import EarlyStoppingCallback

from fastai_accum.core.engine import Engine
from fastai_accum.core.events import Handler
from fastai_accum.utils.attributes import overridden, swapped


class Termination:
    "Holds `SIGTERM` back while it is entered."

    def __init__(self) -> None:
        self.is_asked, self._process = False, os.getpid()
        self._theirs: Any = signal.getsignal(signal.SIGTERM)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread() or self._theirs is None:  # Python allows no other
            yield
            return
        self._theirs = signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._note:  # or a callback has set its own
                signal.signal(signal.SIGTERM, self._theirs)
            if self.is_asked and callable(self._theirs):
                self._theirs(signal.SIGTERM, None)

    def _note(self, number: int, _: Any) -> None:
        self.is_asked = True
        if os.getpid() != self._process:  # a forked child has nothing to save
            signal.signal(number, self._theirs)
            signal.raise_signal(number)


class Cancellation:
    "Tells early stopping from other cancellations, and holds one back that comes when an update is all but complete."

    def __init__(self, engine: Engine) -> None:
        self.engine, self.is_asked, self.is_early_stop = engine, False, False

    @contextmanager
    def watched(self) -> Iterator[None]:
        events = self.engine.events
        with swapped(events, call=partial(self._call, events.call)), ExitStack() as stack:
            for each in self.engine.learn.cbs:
                if isinstance(each, EarlyStoppingCallback):
                    stack.enter_context(overridden(each, after_epoch=self._noting(each.after_epoch)))
            yield

    def _noting(self, after_epoch: Callable[[], None]) -> Callable[[], None]:
        @wraps(after_epoch)
        def run() -> None:
            try:
                after_epoch()
            except CancelFitException:
                self.is_early_stop = True
                raise

        return run

    def _call(self, call: Callable[[Handler, str], None], handler: Handler, event: str) -> None:
        try:
            call(handler, event)
        except CancelFitException:
            self.is_early_stop = isinstance(handler.callback, EarlyStoppingCallback)
            if self.is_early_stop or not self._can_wait(handler, event):
                raise
            self.is_asked = True

    def _can_wait(self, handler: Handler, event: str) -> bool:
        engine, events = self.engine, self.engine.events
        if (
            engine.is_aside
            or not engine.learn.training
            or not (event == "after_step" or (event == "after_batch" and not engine.router.is_summing))
        ):
            return False
        own = events.handlers(event)
        later = own[own.index(handler) + 1 :] if handler in own else own
        return not any(each.is_users for each in [*later, *events.handlers("after_batch") * (event == "after_step")])


class Divergence:
    "Follows whether a fit has diverged, and which of its checkpoints was the last one before that."

    def __init__(self, good: int) -> None:
        self.good, self.is_found = good, False
        self.unjudged: int | None = good  # the updates of a checkpoint whose loss is not known yet
        self._largest: float | None = None

    def judge(self, loss: float) -> None:
        "Take note of the loss of the update that has followed the `unjudged` checkpoint."
        if self.unjudged is None or not math.isfinite(loss):  # in float16 one batch may overflow, and do no harm
            return
        self.is_found = self._largest is not None and abs(loss) > 100 * self._largest
        if not self.is_found:
            self.good, self._largest = self.unjudged, max(1.0, abs(loss), self._largest or 0)
        self.unjudged = None
