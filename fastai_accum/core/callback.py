"""The base of our callbacks, and clean-up however a fit ends"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.basics import noop

from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.model.wrappers import is_copied_to_devices
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.fastai_private import WITH_EVENTS, stock
from fastai_accum.utils.messages import Warnings

_Kind = TypeVar("_Kind", bound=Callback)


def running(learn: Learner, kind: type[_Kind]) -> _Kind | None:
    "Return the learner's callback of this `kind`, unless it has none or that is switched off."
    return next((each for each in learn.cbs if isinstance(each, kind) and each.run), None)


_FOR_EVERY_LEARNER: list[Callable[[Learner], Setup]] = []


def for_every_learner(function: Callable[[Learner], Setup]) -> Callable[[Learner], Setup]:
    "Have `function` asked for its `Setup` before the callbacks are, which may override what it gives."
    _FOR_EVERY_LEARNER.append(function)
    return function


class StageRunner:
    "Stands in for one learner's `_with_events`, so that the engine can wrap a fit and tidy up however it ends."

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.warnings = Warnings()
        self.engine: Engine | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StageRunner, (self.learn,)

    def __call__(self, work: Callable[[], None], stage: str, cancel: type[Exception], final: Any = noop) -> None:
        def with_events(work: Callable[[], None]) -> None:
            stock(self.learn, WITH_EVENTS)(work, stage, cancel, final)

        if stage == "fit" or (stage in ("train", "validate") and self.engine is None):
            with swapped(self, engine=self._new_engine(is_fit=stage == "fit")):
                cast(Engine, self.engine).run_stage(stage, work, with_events)
        elif self.engine is None:
            with_events(work)
        else:
            self.engine.run_stage(stage, work, with_events)

    def _new_engine(self, is_fit: bool) -> Engine:
        learn = self.learn
        for callback in list(learn.cbs):
            if isinstance(callback, WindowCallback) and callback.run:
                callback._arrange(is_fit)
        ours = [callback for callback in learn.cbs if isinstance(callback, WindowCallback) and callback.run]
        for each in ours if is_fit else ():
            refuse(learn, type(each).__name__, *each._conflicts, *["GradientAccumulation"] * each._counts_updates)
        setups = [function(learn) for function in _FOR_EVERY_LEARNER]
        setups += [callback._setup(is_fit) for callback in sorted(ours, key=lambda each: each.order)]
        return Engine(learn, sum(setups, Setup()), self.warnings, is_fit, any(each._counts_updates for each in ours))


def engine_of(learn: Learner) -> Engine | None:
    "Return the engine of the fit or the validation that is running."
    return stages.engine if isinstance(stages := vars(learn).get(WITH_EVENTS), StageRunner) else None


class WindowCallback(Callback):
    "A callback that works through the `Setup` that it returns, so that its place among the others does not matter."

    _counts_updates = True  # if not, it also works beside fastai's own accumulation
    _sets_update = False  # whether it decides what goes into an update
    _is_for_budget = False  # whether `to_budget` has added it
    _needs_whole_gradient = ""  # if it does, the reason and the fix
    _needs_whole_model = ""  # likewise, if it cannot be sharded
    _frees_gradients = False
    _update_settings: tuple[str, ...] = ()  # the attributes that change what it trains, and not just the memory
    _conflicts: tuple[str, ...] = ()  # the names of fastai's callbacks that it is refused with

    @property
    def learn(self) -> Learner:
        return cast(Learner, vars(self).get("learn"))

    @learn.setter
    def learn(self, learn: Learner) -> None:
        old, vars(self)["learn"] = self.learn, learn
        if old is not None and not any(isinstance(other, WindowCallback) and other.learn is old for other in old.cbs):
            vars(old).pop(WITH_EVENTS, None)
        if learn is not None and not isinstance(vars(learn).get(WITH_EVENTS), StageRunner):
            vars(learn)[WITH_EVENTS] = StageRunner(learn)

    def _arrange(self, is_fit: bool) -> None:
        "Add or remove other callbacks, before their set-ups are gathered."

    def _setup(self, is_fit: bool) -> Setup:
        "Return what this callback asks of a fit or a validation. This is called before any event."
        raise NotImplementedError

    def _change_model(self) -> None:
        "Make again one of the changes that it made within `Engine.changing_model`, for a fit that resumes."
        raise NotImplementedError

    def _for_reference(self, batches: int) -> Callback | None:
        "Return the callback that gives `check_accumulation` the same loss, for an update of so many `batches`."
        return None


_REASONS = {
    "GradientAccumulation": "it would rescale and skip the updates a second time. Remove it with "
    "learn.remove_cb(GradientAccumulation), and use AccumulateGradients.",
    "GANTrainer": "it freezes and thaws whole networks at every switch. Train the GAN without {ours}.",
    "DistributedTrainer": "it would give every process the whole model. Leave out distrib_ctx.",
    "LRFinder": "it keeps the weights in a folder of each process's own. Call lr_find before to_sharded.",
    "NonNativeMixedPrecision": "it trains copies of the parameters that it makes once. Use learn.to_fp16().",
    "ParallelTrainer": "its copies of the model would share one layer's state. Use learn.distrib_ctx().",
    "TensorBoardProjectorCallback": "it takes every forward pass for a batch. Remove {ours} while you project.",
}


def refuse(learn: Learner, ours: str, *theirs: str) -> None:
    "Raise if `learn` has one of fastai's callbacks named `theirs`."
    for name in theirs:
        if any(is_a(callback, name) for callback in learn.cbs):
            raise ValueError(f"{ours} cannot work with fastai's {name}: {_REASONS[name].format(ours=ours)}")
    if "ParallelTrainer" in theirs and is_copied_to_devices(learn.model):
        raise ValueError(f"{ours} cannot work with nn.DataParallel: {_REASONS['ParallelTrainer']}")
