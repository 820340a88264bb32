"""A loader's batches, one reading after another, in step with the other processes"""

from collections.abc import Callable
from typing import Any

from fastai.learner import Learner
from fastcore.basics import nested_attr

from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import BatchPlace, is_stream
from fastai_accum.runs.generators import Generators
from fastai_accum.runs.loader_pass import LoaderPass
from fastai_accum.runs.values import fingerprint
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.fastai_private import distributed_trainer
from fastai_accum.utils.nests import tensors_in


def own_loader(learn: Learner, dl: Any) -> Any:
    "Return the user's training loader, which `distrib_ctx` or `to_sharded` may have wrapped as `dl`."
    if is_a(dl, "SharedDL"):
        return dl.original
    trainer = distributed_trainer(learn)
    return trainer.old_dls[0] if trainer and dl is learn.dls.train else dl


def _with_set_epoch(dl: Any) -> list[Any]:
    "`DistributedSampler` and the streams of `datasets` shuffle by a number that they are told."
    if hasattr(type(dl), "set_epoch"):
        return [dl]
    parts = (nested_attr(dl, name) for name in ("sampler", "batch_sampler", "batch_sampler.sampler", "dataset"))
    return [each for each in parts if hasattr(type(each), "set_epoch")]


class Reader:
    "Gives the batches of `dl`. At their end it gives None, and then starts again."

    def __init__(self, learn: Learner, dl: Any, reshuffles: bool, keeps_place: bool) -> None:
        self.own, self.keeps_place = own_loader(learn, dl), keeps_place
        self.may_deal = self.own is not dl and is_stream(self.own)
        self.dl = self.own if self.may_deal else dl
        self._is_shared = is_a(dl, "SharedDL")
        self._deals: bool | None = None  # until several processes have compared their streams
        self.on_next_batch: list[Callable[[Any], None]] = []
        self.has_ended = True  # on every process
        self._readings, self._has_rows = 0, False
        self._first_epochs = [(each, int(getattr(each, "epoch", 0))) for each in _with_set_epoch(self.dl) * reshuffles]
        self._reading: LoaderPass | None = None
        self._wanted: dict[str, Any] | None = None  # a place that it has yet to go to
        self._generators: Generators | None = None

    @property
    def is_share(self) -> bool:
        "Whether any other number of processes would read the same samples by the same update."
        return self._is_shared and self._deals is not False

    @property
    def tells_epochs(self) -> bool:
        "Whether each reading has another order because `set_epoch` is called for it."
        return bool(self._first_epochs)

    def start_again(self) -> None:
        self.has_ended, self._reading = True, None

    def read(self, engine: Engine) -> tuple[Any, BatchPlace] | None:
        replicas, is_first = engine.replicas, self.has_ended
        batch = self._open(engine) if is_first or self._reading is None else self._reading.next()
        assert self._reading is not None
        if self.may_deal and replicas.count > 1:
            batch = self._dealt(engine, batch, is_first)
        has_batch = replicas.exchange(batch is not None) if is_stream(self.dl) else [batch is not None]
        self.has_ended, is_spare = not any(has_batch), batch is None
        if self.has_ended:
            return None
        while self.on_next_batch and not is_spare:
            self.on_next_batch.pop(0)(batch)
        if not all(has_batch):
            lender = has_batch.index(True)
            lent = replicas.exchange_tensors(batch if replicas.rank == lender else None, engine.device)[lender]
            batch = lent if is_spare else batch
        index = self._reading.index - 1
        return batch, BatchPlace(index, self._size(batch, self._reading.told(index)), is_spare, not all(has_batch))

    def _open(self, engine: Engine) -> Any:
        learn, wanted, self._wanted = engine.learn, self._wanted, None
        if self.keeps_place and self._generators is None:
            self._generators = Generators({"dl": self.dl}, engine.device, others=[learn, learn.model])
        if wanted and self.has_ended:
            LoaderPass(learn, self.dl, self._generators).resume_at_end(wanted)
        self._readings += self.has_ended
        for owner, first in self._first_epochs if self._readings > 1 else ():
            owner.set_epoch(first + self._readings - 1)
        self._reading = LoaderPass(learn, self.dl, self._generators)
        return self._reading.resume(wanted) if wanted and not self.has_ended else self._reading.begin()

    def _dealt(self, engine: Engine, first: Any, is_new: bool) -> Any:
        "Return this process's batch of the round that begins with `first`."
        replicas = engine.replicas
        assert self._reading is not None
        if is_new or self._deals is None:
            self._deals = len(set(replicas.exchange(fingerprint(first)))) == 1
        if not self._deals:
            engine.warnings.once(
                "own streams",
                "Each process's data stream starts with a different batch, so each is assumed to be its own share of "
                "the data. If they are the same data shuffled differently, every sample is trained on once per "
                "process. In that case, call set_seed with the same seed in every process, or give each its own part "
                "of the data.",
            )
            return first
        return [first, *(self._reading.next() for _ in range(replicas.count - 1))][replicas.rank]

    def _size(self, batch: Any, told: int | None) -> int | None:
        "A stream does not tell that its last batch is short, and a single row would pass for a packed one."
        rows = next((len(each) for each in tensors_in(batch) if each.ndim), 0) if is_stream(self.dl) else 0
        self._has_rows |= rows > 1
        return 1 if told and rows == 1 and self._has_rows else told

    def describe(self) -> dict[str, Any]:
        place = self._reading.describe() if self._reading else self._wanted
        flags = {"has_ended": self.has_ended, "deals": self._deals, "has_rows": self._has_rows}
        return {"readings": self._readings, "place": place, **flags}

    def resume(self, state: dict[str, Any]) -> None:
        "Nothing is read until a batch is wanted."
        self._readings, self._wanted, self._reading = state["readings"], state["place"], None
        self.on_next_batch = []
        self.has_ended, self._deals, self._has_rows = state["has_ended"], state["deals"], state["has_rows"]
