"""Train on a stream, resume after a crash, and save or export the result"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

from pandas import Timedelta

from fastai_accum.core.callback import WindowCallback, engine_of, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.epochs import Epochs
from fastai_accum.core.setup import Setup
from fastai_accum.runs.counting import CountedEpochs
from fastai_accum.runs.reader import Reader
from fastai_accum.runs.resuming import Interval, SavedEpochs
from fastai_accum.utils.messages import whole_number


class UpdatesPerEpoch(WindowCallback):
    "End each epoch after `n` updates. The next epoch continues from the same place in the data."

    remove_on_fetch = True
    _stateattrs = ("_readers",)

    def __init__(
        self,
        n: int,  # Optimizer steps in an epoch
    ) -> None:
        self._length = whole_number("n", n)

    @property
    def _kept(self) -> list[Reader]:
        "The place in the data, which goes on from fit to fit but into no export."
        kept: list[Reader] = vars(self).setdefault("_readers", [])
        return kept

    def _setup(self, is_fit: bool) -> Setup:
        if running(self.learn, UpdatesPerEpoch) is not self:
            raise ValueError(
                "Two callbacks set the epoch's length. Keep one UpdatesPerEpoch: look in Learner(cbs=…) and fit(cbs=…)."
            )
        return Setup(epochs=self._epochs)

    def _epochs(self, engine: Engine) -> Epochs:
        return CountedEpochs(engine, self._length, self._kept if engine.is_real_fit else [])


def _read_interval(every: int | str) -> Interval:
    if not isinstance(every, str):
        return Interval(whole_number('every, unless it is a time such as "15min",', every), None)
    seconds = math.nan
    with suppress(ValueError):
        seconds = Timedelta(every).total_seconds() if re.search(r"\d\s*[a-z]", every) else seconds
    if not seconds > 0:
        raise ValueError(
            f'every={every!r} cannot be read as a time. Give one such as "90s", "15min" or "2h", or a number of '
            "updates such as every=500."
        )
    return Interval(None, seconds)


class Resumable(WindowCallback):
    "Save the run as it goes. Run the same script again, and it continues from the last save."

    order, remove_on_fetch = UpdatesPerEpoch.order + 1, True  # so its epochs take the place of those
    _conflicts = ("GANTrainer", "NonNativeMixedPrecision")

    def __init__(
        self,
        name: str,  # Of the run's folder, in `learn.path / learn.model_dir`
        every: int | str = 500,  # Updates between saves, or a time such as "15min"
        keep: int = 2,  # Checkpoints to keep, besides each fit's last and the last before a divergence
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not Path(name).name:
            raise ValueError(f'name must be the name of a folder, such as "run", not {name!r}.')
        self._name, self._every, self._keep = name, _read_interval(every), whole_number("keep", keep)

    def _setup(self, is_fit: bool) -> Setup:
        if running(self.learn, Resumable) is not self:
            raise ValueError(
                "Two callbacks would resume this fit. Keep one Resumable: look in Learner(cbs=…) and fit(cbs=…)."
            )
        return Setup(epochs=self._epochs, is_repeatable=True)

    def _epochs(self, engine: Engine) -> Epochs:
        learn, counting = engine.learn, running(engine.learn, UpdatesPerEpoch)
        if not engine.is_real_fit:  # lr_find is neither saved nor resumed
            return counting._epochs(engine) if counting else Epochs(engine)
        length, kept = (counting._length, counting._kept) if counting else (None, [])
        return SavedEpochs(
            engine, length, kept, Path(learn.path, learn.model_dir, self._name).absolute(), self._every, self._keep
        )

    def after_validate(self) -> None:
        engine = engine_of(self.learn)
        if engine and isinstance(engine.epochs, SavedEpochs) and "reader" in vars(engine.epochs):
            engine.epochs.is_validated = engine.epochs.is_over  # or a callback has validated in the middle of it

    after_cancel_epoch = after_validate
