"""What the callbacks ask of a fit. This is how a feature reaches the engine"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias

from fastai.learner import Learner
from fastcore.basics import noop
from torch import Tensor, nn

from fastai_accum.batch.rows import Batch, cut_rows
from fastai_accum.core.processes import Processes
from fastai_accum.loss.terms import Count
from fastai_accum.model.examination import Verdict
from fastai_accum.model.norms import Norms
from fastai_accum.model.sizing import Sizing
from fastai_accum.utils.replicas import Replicas

Size: TypeAlias = int | Callable[[float], float]
Split: TypeAlias = Callable[[tuple[Any, ...], int], Iterable[Any]]
Rescale: TypeAlias = Literal["auto", "samples"] | Callable[..., Count]


@dataclass(frozen=True)
class Listener:
    "Something that follows the updates of a fit."

    before_update: Callable[[], None] = noop  # ahead of every callback's `before_batch`
    after_update: Callable[[], None] = noop  # straight after the step, or when it is clear that there is none
    before_weights_go: Callable[[], None] = noop  # they are about to be changed by a step, or to be freed by FSDP
    model_changed: Callable[[], None] = noop


class Grouping:
    "Decides which samples of a batch share a micro-batch. This base class keeps their order, and cuts no padding."

    is_always_used = False  # even for a batch that would fit at once

    def pieces(self, batch: Batch, size: int, verdict: Verdict, keeps_targets: bool) -> list[Batch]:
        "Return the micro-batches. With `keeps_targets`, the user's code must see the targets as the loader made them."
        return cut_rows(batch, size)


@dataclass(frozen=True)
class Setup:
    "What one callback asks of a fit, or what all of them do together."

    gather: tuple[str, Size] | None = None  # the unit and the size of an update that is made of several batches
    sizing: Callable[[Any], Sizing] | None = None  # it is given the engine, as the other functions here are
    exact: bool | None = None
    whole_loss: bool | None = None
    rescale: Rescale = "auto"
    split: Split | None = None
    split_for: Callable[[tuple[Any, ...]], Split | None] | None = None  # for inputs that cannot be cut by their rows
    modules: Callable[[nn.Module], list[nn.Module]] | None = None  # the parts to split in the place of the model
    on_size: Callable[[int], None] = noop
    grouping: Callable[[Any], Grouping] | None = None
    chunks: Callable[[Batch], list[Batch]] | None = None  # it cuts each batch along time
    norms: Callable[[Any], Norms] | None = None
    replicas: Callable[[Learner], Replicas] | None = None
    processes: Callable[[Any], Processes] = Processes
    epochs: Callable[[Any], Any] | None = None
    read: Callable[[Iterator[Any], Any], Iterator[Any]] | None = None  # it passes on the batches of a loader
    ignored: int | None = None  # a target value that does not count, beside the loss's own
    shown_weight: Callable[[Learner], Count | None] | None = None  # of a validation batch's loss; None is its samples
    recomputes: bool = False  # whether it places checkpoints, at the first batch
    is_per_token: bool = False  # whether the loss is made a mean over tokens
    is_repeatable: bool = False  # whether an update must not depend, even by rounding, on what earlier ones have shown
    around_loss: tuple[Callable[..., Tensor], ...] = ()  # each is given the loss function, and then its arguments
    around_model: tuple[Callable[..., Any], ...] = ()  # likewise for the model's call, where that is split
    contexts: tuple[Callable[[Any], AbstractContextManager[Listener | None]], ...] = ()  # around a fit's epochs
    on_model: tuple[Callable[[Any], AbstractContextManager[None]], ...] = ()  # in validation too; anew after growth

    def __add__(self, other: "Setup") -> "Setup":
        if self.exact is not None and other.exact is not None:
            raise ValueError(
                "Two callbacks set the size of an update. Keep one: look in both Learner(cbs=…) and fit(cbs=…)."
            )
        given = {each.name: value for each in fields(other) if (value := getattr(other, each.name)) != each.default}
        joined = {
            name: getattr(self, name) + getattr(other, name)
            for name in ("around_loss", "around_model", "contexts", "on_model")
        }
        return replace(self, **given | joined)
