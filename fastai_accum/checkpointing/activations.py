"""The callback that places checkpoints"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from fastai.callback.core import Callback, TrainEvalCallback

from fastai_accum.checkpointing.placement import Segment, cheapest_within, checkpointed, profile_of
from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.setup import Setup
from fastai_accum.model.blocks import called_modules
from fastai_accum.model.wrappers import refuse_unsupported, unwrapped
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.messages import plural
from fastai_accum.utils.sizes import read_bytes, show_bytes


@dataclass(frozen=True, repr=False)
class CheckpointPlan:
    "What was chosen, and the most bytes of the model's activations that exist at once."

    segments: list[str]
    before: int
    after: int

    def __repr__(self) -> str:
        saving = f"Activations: {show_bytes(self.before)} without, {show_bytes(self.after)} with"
        return f"{saving} {plural(len(self.segments), 'checkpoint')}: {', '.join(self.segments) or 'none would help'}"


class CheckpointActivations(WindowCallback):
    "Save memory by recomputing activations in the backward pass instead of storing them."

    order, run_valid = 100, False  # after every callback that may change the model's inputs
    _counts_updates = False
    _stateattrs = ("_place",)
    _place: Callable[[], None] | None = None  # until a fit's first batch
    _conflicts = ("ParallelTrainer",)

    _needs_whole_model = "MicroBatch already recomputes each sharded block. Use MicroBatch(size) instead."

    def __init__(
        self,
        modules: Any = "auto",  # Modules, classes or names such as "h.*"; "auto" chooses from measured sizes
        *,
        memory: int | str | None = None,  # For "auto": recompute as little as keeps an update's peak within this
    ) -> None:
        self._modules = None if isinstance(modules, str) and modules == "auto" else modules
        self._memory = None if memory is None else read_bytes(memory)
        if self._memory and self._modules is not None:
            raise ValueError("memory decides which modules are recomputed. Give it alone, and leave modules as 'auto'.")
        self.plan: CheckpointPlan | None = None  # Of the latest fit

    def _setup(self, is_fit: bool) -> Setup:
        refuse_unsupported(self.learn.model)
        if is_fit and self._modules is not None:
            called_modules(unwrapped(self.learn.model), self._modules)  # refuses before anything has acted
        return Setup(contexts=(self._checkpointing,), recomputes=True)

    @contextmanager
    def _checkpointing(self, engine: Engine) -> Iterator[None]:
        def place() -> None:
            self._place, segments = None, self._choose(engine)
            with engine.detached():
                stack.enter_context(checkpointed(unwrapped(self.learn.model), segments))

        with ExitStack() as stack, swapped(self, _place=place):
            yield

    def before_batch(self) -> None:
        if self._place:
            self._place()

    def _choose(self, engine: Engine) -> list[Segment]:
        "Return the segments to recompute, and note the plan. The model is measured on the batch that is running."
        learn, model = self.learn, unwrapped(self.learn.model)
        profile = profile_of(engine)
        if self._modules is not None:
            segments: list[Segment] = [
                (part,) for part in called_modules(model, self._modules) if part in profile.calls
            ]
            if not segments:
                raise ValueError(
                    f"modules={self._modules!r} holds nothing that the model calls, so no memory would be saved. "
                    "Pick names from learn.model.named_modules(), or leave modules out."
                )
        elif self._memory:
            ours: list[Callback] = [
                each for each in learn.cbs if isinstance(each, WindowCallback | TrainEvalCallback) and each is not self
            ]
            with swapped(engine.splitter, is_paused=True):
                segments = cheapest_within(self._memory, learn, ours, profile)
        else:
            segments = profile.lowest()
        names = {module: name for name, module in model.named_modules()}
        spans = [" to ".join(dict.fromkeys([names[segment[0]], names[segment[-1]]])) for segment in segments]
        self.plan = CheckpointPlan(spans, profile.total, profile.peak(segments))
        return segments

    def _for_reference(self, batches: int) -> Callback:
        return CheckpointActivations() if self._memory else self  # it changes no gradient, and helps one batch fit
