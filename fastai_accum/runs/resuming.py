"""When to save, and what finishes a fit"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastai.callback.core import CancelFitException
from fastcore.basics import noop

from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batch_size
from fastai_accum.runs.counting import CountedEpochs
from fastai_accum.runs.folder import Folder, Name
from fastai_accum.runs.identity import replaced
from fastai_accum.runs.known_batch import first_batch, noting_first_loss, one_sample
from fastai_accum.runs.loader_pass import count_workers
from fastai_accum.runs.objects import check_storable
from fastai_accum.runs.reader import Reader
from fastai_accum.runs.restoring import Restoring, generators_of, unopened_loaders
from fastai_accum.runs.run import Run, State
from fastai_accum.runs.state import describe_optimizer
from fastai_accum.runs.stopping import Cancellation, Termination
from fastai_accum.runs.values import encode, fingerprint
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.summaries import summarise
from fastai_accum.utils.torch_private import has_live_workers, is_sharded


class Interval(NamedTuple):
    "How often to save. One of the two is None."

    updates: int | None
    seconds: float | None


_BETWEEN_EPOCHS = (
    "after_train", "before_validate", "after_validate", "after_epoch",
    "before_epoch", "before_train", "before_batch", "after_batch",
)  # fmt: skip


class SavedEpochs(CountedEpochs):
    "Saves between two updates, and begins at the newest checkpoint."

    keeps_place = True

    def __init__(
        self, engine: Engine, length: int | None, kept: list[Reader], path: Path, every: Interval, keep: int
    ) -> None:
        super().__init__(engine, length, kept)
        mesh = getattr(next(filter(is_sharded, self.learn.model.parameters()), None), "device_mesh", None)
        self._folder, self._every = Folder(path, keep, engine.replicas, engine.warnings, mesh), every
        self._termination, self._cancellation = Termination(), Cancellation(engine)
        self._saved_at, self._name = time.monotonic(), Name(0, 0)
        self._restoring: Restoring | None = None  # until its checkpoint is back in full
        self._last_state: State | None = None
        self._before_validation: tuple[State, Any] | None = None  # and a summary of its tensors
        self._until_the_end = ExitStack()
        self.is_validated = False  # this epoch

    def check(self) -> None:
        super().check()
        check_storable(self.learn)

    @contextmanager
    def around_fit(self) -> Iterator[None]:
        "Wrap a fit and its events. Its last weights are those that `after_fit` leaves."
        with self._folder.locked(), self._cancellation.watched(), self._until_the_end:
            self._run = run = Run(self.engine, self._folder, self.length)
            try:
                yield
            except BaseException:
                if run.fit and not self._name.is_end:
                    run.stop(self._name.updates, is_error=True)
                raise
            self._close()
            if any(self.engine.replicas.exchange(self._termination.is_asked)):
                raise SystemExit(128 + signal.SIGTERM)

    def _close(self) -> None:
        run, last = self._run, self._last_state
        if self._name.is_end:
            if self._restoring:
                self._restoring.weights()
            run.finish(None)
        elif last and run.finish((last[0] | {"optimizer": encode(describe_optimizer(self.engine))}, last[1])):
            self.reader.on_next_batch.append(partial(self._folder.note_next_batch, Name(self._name.fit)))
        elif run.fit:
            run.stop(self._name.updates, is_error=False)

    def prepare_model(self) -> None:
        found, run = self._run.choose(), self._run
        assert run.fit is not None
        self._name = found.name if found else Name(run.fit.number, 0)
        if found and found.shared:
            self._restoring, self.first = Restoring(run, found), found.shared["epoch"]
            self._restoring.model()

    def fit(self, all_epochs: Callable[[], None]) -> None:
        run, restoring = self._run, self._restoring
        run.begin(restoring.found if restoring else None)
        self._until_the_end.enter_context(self._termination.held_back())
        if restoring:
            restoring.objects()
        if self._name.is_end:
            return self._skip()
        noting = nullcontext() if self._name.updates else noting_first_loss(self.engine, run.objects, run.known)
        try:
            with noting:
                super().fit(all_epochs)
        except CancelFitException:
            self._after_cancelling()
            raise
        else:
            self._end()
        finally:
            for reader in self._kept * (self.length is None):  # which stops its workers
                reader.start_again()

    def _skip(self) -> None:
        # `SaveModelCallback` would load its best model, from a file that a later fit may have replaced.
        self._until_the_end.enter_context(overridden(self.learn, load=noop))
        if self._restoring:
            self._restoring.to_the_end()
            self._restoring.data(self.reader_of(self.learn.dls.train))

    def _after_cancelling(self) -> None:
        learn, kept = self.learn, self._before_validation
        if (self.is_validated and learn.epoch == learn.n_epoch - 1) or self.is_dry or self._cancellation.is_early_stop:
            return self._end()
        if all(self.engine.replicas.exchange(bool(kept and kept[1] == self._summary_of(kept[0])))) and kept:
            self._save(kept[0])
        if not learn.loss.isfinite().all():  # as `TerminateOnNaNCallback` finds
            self._run.note_divergence()

    def _end(self) -> None:
        self.reader = vars(self).get("reader") or self.reader_of(self.learn.dls.train)
        self._restoring, self._last_state = None, self._describe()

    def begin(self) -> None:
        super().begin()
        self.is_validated = False
        if restoring := self._restoring:
            self.updates_done, self.batches_done = restoring.found.shared["updates"], restoring.into_epoch(self.reader)
            self._restoring = None
        elif not self._name.updates:
            self._save(self._describe())
        if not self._name.updates:
            self.reader.on_next_batch.append(self._note_first_batch)

    def _note_first_batch(self, batch: Any) -> None:
        learn, run, dl = self.learn, self._run, self.reader.dl
        is_own = dl is learn.dls.train and "the training loader" not in replaced(run.set_up, learn)
        run.known["sample"] = one_sample(batch, batch_size(dl))
        run.known["batch"] = first_batch(self.engine, self.reader, batch) if is_own else None

    def after_update(self) -> None:
        every, self._name = self._every, Name(self._name.fit, self._name.updates + 1)
        self._run.after_update()
        self._before_validation = None
        is_late = every.seconds is not None and time.monotonic() - self._saved_at >= every.seconds
        asked = self.engine.replicas.exchange((is_late, self._termination.is_asked, self._cancellation.is_asked))
        is_late, is_stopping, is_cancelled = map(any, zip(*asked, strict=True))
        if is_late or is_stopping or is_cancelled or (every.updates and not self._name.updates % every.updates):
            self._save(self._describe())
        if is_stopping:
            if not self.is_over:
                self.reader.read(self.engine)  # for its fingerprint
            raise SystemExit(128 + signal.SIGTERM)
        if is_cancelled:
            raise CancelFitException

    def train(self, all_batches: Callable[[], None]) -> None:
        "Run an epoch's batches, and keep the state at their end if a callback may cancel the fit before the next."
        super().train(all_batches)
        may_cancel = bool(self.engine.events.users(*_BETWEEN_EPOCHS))
        if any(self.engine.replicas.exchange(may_cancel)) and self._run.newest != self._name:
            self._before_validation = (state := self._describe()), self._summary_of(state)

    def _summary_of(self, state: State) -> Any:
        "Return something that changes if a tensor of `state` or of the model does. A state holds no copies of them."
        weights = list(self.learn.model.state_dict().values())
        return fingerprint(state[1]["objects"]), summarise([state[0]["optimizer"], weights])

    def _describe(self) -> State:
        engine, reader = self.engine, self.reader
        shared, objects = self._run.describe()
        place = {"epoch": self.learn.epoch, "updates": self.updates_done, "batches": self.batches_done}
        own = {
            "random": generators_of(engine, reader).describe(),
            "data": reader.describe(),
            "size": batch_size(reader.dl),
            "workers": count_workers(reader.dl),
            "have_workers": list(map(has_live_workers, unopened_loaders(engine, reader))),
            "bookmark": engine.bookmark.describe(),
        }
        return shared | place | {"fits_any_count": reader.is_share}, encode(own) | {"objects": objects}

    def _save(self, state: State) -> None:
        if self._run.save(self._name, state):
            self.reader.on_next_batch.append(partial(self._folder.note_next_batch, self._name))
        self._saved_at = time.monotonic()
