"""Run an epoch update by update, for a fixed number of them or to the loader's end"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from fastai.callback.core import CancelFitException
from fastai.callback.progress import ProgressCallback

from fastai_accum.core.engine import Engine
from fastai_accum.core.epochs import Epochs
from fastai_accum.core.loaders import has_length, is_stream
from fastai_accum.core.updates import Loaded
from fastai_accum.runs.reader import Reader, own_loader
from fastai_accum.utils.attributes import is_fastais, overridden, swapped
from fastai_accum.utils.fastai_private import is_dry_run
from fastai_accum.utils.messages import plural


class CountedEpochs(Epochs):
    "Epochs of `length` updates each. With None, an epoch is one reading of the loader."

    keeps_place = False

    def __init__(self, engine: Engine, length: int | None, kept: list[Reader]) -> None:
        super().__init__(engine)
        self.length = length
        self._kept = kept  # the reader of the fit before, which this one replaces
        self.updates_done = self.batches_done = 0  # in this epoch
        self.is_dry = False

    def check(self) -> None:
        learn = self.learn
        if not is_fastais(cast(Any, learn).all_batches) and not is_dry_run(learn):
            raise ValueError(
                "This learner overrides Learner.all_batches, but UpdatesPerEpoch and Resumable read the batches "
                "themselves and would skip your version. Move that code into a Callback."
            )
        if self.length is None:
            super().check()
        may_skip = any(each.is_users for each in self.engine.events.handlers("before_validate"))
        if not may_skip and not all(map(has_length, getattr(learn.dls, "loaders", ())[1:2])):
            raise ValueError(
                "The validation loader has no length, and fastai needs one. Give it a list of batches, such as "
                "list(itertools.islice(loader, 100))."
            )

    def updates(self, dl: Any) -> int | None:
        return self.length or super().updates(dl)

    def fit(self, all_epochs: Callable[[], None]) -> None:
        with ExitStack() as stack:
            for bar in self.learn.cbs if self.length else ():
                if isinstance(bar, ProgressCallback):
                    stack.enter_context(overridden(bar, before_train=partial(self._with_updates, bar.before_train)))
            all_epochs()

    def _with_updates(self, launch_bar: Callable[[], None]) -> None:
        with swapped(self.learn, dl=range(self.length or 0)):
            launch_bar()

    def reader_of(self, dl: Any) -> Reader:
        "Return the reader of `dl`, which is a new one if a callback has changed the loader."
        own = own_loader(self.learn, dl)
        if not any(each.own is own and each.keeps_place == self.keeps_place for each in self._kept):
            self._kept[:] = [Reader(self.learn, dl, self.length is not None, self.keeps_place)]
        return self._kept[0]

    def begin(self) -> None:
        "Get ready for an epoch, after `before_train`."
        self.reader, self.updates_done, self.batches_done = self.reader_of(self.learn.dl), 0, 0
        self.learn.dl = dl = self.reader.dl
        if self.length is None and self.reader.may_deal and self.engine.replicas.count > 1:
            raise ValueError(
                "distrib_ctx cannot tell how many batches each process gets from an iterable dataset. Add "
                "UpdatesPerEpoch(n) to the callbacks."
            )
        if self.length is None:
            self.reader.start_again()
        if self.length is None or not is_stream(dl):
            self.refuse_uneven_loaders()

    @property
    def is_over(self) -> bool:
        return self.updates_done == self.length or (not self.length and self.reader.has_ended and self.batches_done > 0)

    def train(self, all_batches: Callable[[], None]) -> None:
        self.begin()
        engine, learn, reader = self.engine, self.learn, self.reader
        engine.begin_epoch(planned := self.updates(reader.dl), self.batches_done)
        while not self.is_over:
            was_at_start, done = reader.has_ended, self.batches_done
            for batch in engine.updates.of(engine.passed_on(self._read(), reader.dl)):
                learn.dl, learn.n_iter = reader.dl, planned or len(reader.dl)  # a callback may have validated
                learn.one_batch(self.updates_done, batch)
                self.updates_done += 1
                self.after_update()
            if was_at_start and done == self.batches_done:
                return self._run_dry()

    def _read(self) -> Iterator[Loaded]:
        while not self.is_over and (found := self.reader.read(self.engine)):
            self.batches_done += 1
            yield found

    def after_update(self) -> None:
        "Take note that an update is over, and all its events have fired."

    def _run_dry(self) -> None:
        "Warn that the data has run out. An epoch that has trained is still validated, and the next one ends the fit."
        if self.length is None:
            return
        if not self.is_dry:
            done, planned = self.learn.epoch * self.length + self.updates_done, self.learn.n_epoch * self.length
            self.engine.warnings.once(
                f"dry after {done}",
                f"The training data ran out after {plural(done, 'update')} of {planned}, so the fit ends before its "
                "schedule does. To repeat the data, use a dataset whose __iter__ starts from the beginning each time.",
            )
        self.is_dry = True
        if not self.updates_done:
            raise CancelFitException
