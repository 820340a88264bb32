"""Start small, and add layers, units or classes while you train"""

import math
import numbers
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from itertools import pairwise
from typing import Any, Literal

from fastai.callback.tracker import SaveModelCallback
from fastai.learner import Learner
from fastcore.basics import patch
from torch import nn

from fastai_accum.core.bookmark import Bookmark
from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Listener, Setup
from fastai_accum.growth.growing import Grow, WarmUp, grow_model
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.fastai_private import save_now
from fastai_accum.utils.messages import plural, whole_number


@contextmanager
def _reporting_idle(engine: Engine, old_modules: set[nn.Module]) -> Iterator[None]:
    "A model may call only as many of a list's blocks as its settings say, which leaves out a new one or an old one."
    model, called = engine.learn.model, set[nn.Module]()
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    blocks = {
        f"{name}.{key}": block
        for name, each in lists.items()
        for key, block in each.named_children()
        if each in old_modules and not old_modules.issuperset(each) and type(block).forward is not nn.Module.forward
    }

    def run(block: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        called.add(block)
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for block in blocks.values():
            stack.enter_context(
                overridden(block, forward=update_wrapper(partial(run, block, block.forward), block.forward))
            )
        yield
    if called and (idle := [name for name, block in blocks.items() if block not in called]):
        engine.warnings.once(
            "idle block",
            f"{idle[0]} did not run in the first update after the model grew, so it is not being trained. Make sure "
            "that the model calls all its blocks. In a Hugging Face model, add 1 to model.config.num_hidden_layers for "
            "each block that your grow function adds.",
        )


class GrowNetwork(WindowCallback):
    "Call `grow` on the model between two updates, then train only what is new for a while."

    order = -5  # it grows before layers are drawn for rotation, and judges a plateau before the epoch is saved
    _conflicts = ("GANTrainer", "NonNativeMixedPrecision")
    _stateattrs = ("_bookmark",)
    _update_settings = ("_due", "_warmup")
    _needs_whole_model = "FSDP cannot take in new layers. Grow the model first, and shard it then."
    _bookmark: Bookmark | None = None  # of a fit that is watching for a plateau

    def __init__(
        self,
        grow: Grow,  # Changes the model in place, or returns a new one that reuses its modules
        at: int | Sequence[int] | Literal["plateau"],  # After how many updates, or when the validation loss stalls
        *,
        warmup: int = 0,  # Updates for which only the new parameters train
        dl: Any = None,  # Batches for the warm-up, which then uses up neither the epoch nor the schedule
        patience: int = 2,  # For "plateau": epochs without improvement
        min_delta: float = 0.0,  # For "plateau": the least fall in the loss that is an improvement
        times: int = 1,  # For "plateau": how often to grow at most
    ) -> None:
        if not callable(grow):
            raise ValueError(f"grow must be a function of the model, not {grow!r}.")
        self._grow, self._warmup, self._dl = grow, whole_number("warmup", warmup, least=0), dl
        self._on_plateau = isinstance(at, str) and at == "plateau"
        points = [] if self._on_plateau else [at] if isinstance(at, str | numbers.Number) else at
        self._due = sorted(whole_number('at, unless it is "plateau",', point, least=0) for point in points)  # type: ignore[union-attr]
        if not self._on_plateau and not self._due:
            raise ValueError("at is empty, so the model would never grow. Give a number of updates, such as at=200.")
        if dl is not None and not warmup:
            raise ValueError("dl is only used during the warm-up. Give warmup too, or leave dl out.")
        if dl is None and any(later - earlier < warmup for earlier, later in pairwise(self._due)):
            raise ValueError(f"at={self._due} would grow again within warmup={warmup}. Space them further apart.")
        self._patience, self._min_delta = whole_number("patience", patience), min_delta
        self._times = whole_number("times", times)
        self._updates, self._best, self._stalled = 0, math.inf, 0
        self.grown_at: list[int] = []  # The updates, counted over all fits, after which the model grew

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(contexts=(lambda engine: self._growing(engine) if engine.is_real_fit else nullcontext(),))

    @contextmanager
    def _growing(self, engine: Engine) -> Iterator[Listener]:
        warm_up: WarmUp | None = None
        watching = ExitStack()

        def end_warm_up() -> None:
            nonlocal warm_up
            if warm_up:
                warm_up.end()
            warm_up = None

        def before_update() -> None:
            nonlocal warm_up
            while not engine.is_aside and not warm_up and self._due and self._due[0] <= self._updates:
                old_modules = set(engine.learn.model.modules())
                warm_up = self._grow_now(engine)
                watching.enter_context(_reporting_idle(engine, old_modules))
                if self._dl is not None:
                    engine.train_aside(self._dl, self._warmup)
            if warm_up:
                warm_up.before_update()

        def after_update() -> None:
            watching.close()
            self._updates += not engine.is_aside
            if warm_up:
                warm_up.after_step()
                if not warm_up.updates_left:
                    end_warm_up()

        def describe() -> dict[str, Any]:
            state = {
                "updates": self._updates,
                "grown_at": list(self.grown_at),
                "warm_up": warm_up and warm_up.describe(),
            }
            return state | {
                "best": self._best,
                "stalled": self._stalled,
                "is_due": self._on_plateau and bool(self._due),
            }

        engine.freezer.stop_frozen_from_drifting()
        self._best, self._stalled, self._bookmark = math.inf, 0, engine.bookmark if self._on_plateau else None
        if state := engine.bookmark.keep("growth", describe):
            warm_up = self._resume(engine, state)
        else:
            self._skip_to(engine)
        try:
            with watching:
                yield Listener(before_update=before_update, after_update=after_update)
        finally:
            self._bookmark = None
            end_warm_up()
        if self._due and not self._on_plateau:
            engine.warnings.once(
                f"at={self._due[0]}",
                f"at={self._due[0]} was not reached: training has stopped after {plural(self._updates, 'update')}, and "
                "the model did not grow there. at counts optimizer steps, not batches. Lower it, or fit again: the "
                "count carries over.",
            )

    def _resume(self, engine: Engine, state: dict[str, Any]) -> WarmUp | None:
        self._updates, self.grown_at = state["updates"], list(state["grown_at"])
        if self._on_plateau:
            self._best, self._stalled, self._due = state["best"], state["stalled"], [self._updates] * state["is_due"]
        else:
            self._due = [point for point in self._due if point >= self._updates]
        return WarmUp.resumed(self.learn, engine.freezer, state["warm_up"]) if state["warm_up"] else None

    def _skip_to(self, engine: Engine) -> None:
        "Without a bookmark, the model is taken to have grown as often as was due."
        if self._updates or not (skipped := engine.skipped_updates()):
            return
        self._updates, self.grown_at = skipped, [point for point in self._due if point < skipped]
        del self._due[: len(self.grown_at)]
        if self._dl is None and self.grown_at and self.grown_at[-1] + self._warmup > skipped:
            engine.warnings.once(
                "resume",
                "The fit resumes within a warm-up, and the rest of that warm-up is skipped, so the old layers start "
                "training again early. To avoid that, save with with_opt=True, or resume from before the growth.",
            )

    def _change_model(self) -> None:
        grow_model(self.learn, self._grow)

    def _grow_now(self, engine: Engine) -> WarmUp | None:
        learn = self.learn
        old_modules = set(learn.model.modules())
        with engine.freezer.released(), engine.changing_model(self):
            new = grow_model(learn, self._grow)
        del self._due[0]
        self.grown_at.append(self._updates)
        self._best = math.inf
        for saver in learn.cbs:
            # Its best model so far no longer fits, and it loads that when the fit ends.
            if isinstance(saver, SaveModelCallback) and not (saver.every_epoch or saver.at_end):
                saver.best = math.inf if saver.comp(0, 1) else -math.inf
                save_now(saver)
        return WarmUp(learn, engine.freezer, new, old_modules, self._warmup) if self._warmup else None

    def after_epoch(self) -> None:
        if self._bookmark is None or self._due or len(self.grown_at) >= self._times:
            return
        record = dict(zip(self.learn.recorder.metric_names, self.learn.recorder.log, strict=False))
        if (loss := record.get("valid_loss")) is None:
            return
        self._best, self._stalled = (
            (loss, 0) if loss < self._best - self._min_delta else (self._best, self._stalled + 1)
        )
        if self._stalled >= self._patience:
            self._due, self._stalled = [self._updates], 0
        self._bookmark.write()


@patch  # type: ignore[untyped-decorator]
def grow(self: Learner, grow: Grow) -> None:
    "Call `grow` on the model now, keeping the optimizer's state."
    if self.opt is None:
        self.create_opt()
    grow_model(self, grow)
