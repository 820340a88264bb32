"""Which epochs a fit runs, and where their batches come from"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from fastai_accum.core.loaders import BatchPlace, batches_of, counting, has_length, reading_by

if TYPE_CHECKING:
    from fastai_accum.core.engine import Engine


class Epochs:
    "The epochs of one fit. Each reads the training loader once."

    first = 0  # the ones before this are left out, with their events

    def __init__(self, engine: "Engine") -> None:
        self.engine, self.learn = engine, engine.learn

    def check(self) -> None:
        "Raise before any event."
        if not has_length(self.learn.dls.train):
            raise ValueError(
                "The training loader has no length, so an epoch would have no end. Add UpdatesPerEpoch(n) to the "
                "callbacks, which makes an epoch n updates."
            )

    def updates(self, dl: Any) -> int | None:
        "Return the number of updates in an epoch on `dl`, or None if that cannot be known ahead."
        return self.engine.updates.per_epoch(dl)

    def around_fit(self) -> AbstractContextManager[None]:
        "Return a context for the whole fit, its events included."
        return nullcontext()

    def prepare_model(self) -> None:
        "This is called after `before_fit`, and before anything is put on the model."

    def fit(self, all_epochs: Callable[[], None]) -> None:
        all_epochs()

    def refuse_uneven_loaders(self) -> None:
        if len(set(lengths := self.engine.replicas.exchange(len(self.learn.dl)))) > 1:
            raise ValueError(
                f"The processes' training loaders have different lengths, {lengths}, so training would hang. Give "
                "every process the same number of batches; their sizes may differ."
            )

    def train(self, all_batches: Callable[[], None]) -> None:
        "Run one training epoch. fastai's `all_batches` is given one batch for each update."
        self.refuse_uneven_loaders()
        engine, planned = self.engine, self.updates(self.learn.dl)
        engine.begin_epoch(planned)
        with counting(self.learn.dl) as told:

            def read(dl: Any) -> Iterator[Any]:
                loaded = engine.passed_on(batches_of(self.learn, dl), dl)
                return engine.updates.of((batch, BatchPlace(index, told(index))) for index, batch in enumerate(loaded))

            with reading_by(self.learn, read, planned if engine.setup.gather or engine.replicas.count > 1 else None):
                all_batches()
