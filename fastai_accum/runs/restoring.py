"""The order in which a learner gets its weights, its objects' state and its place in the data"""

import math
from functools import partial
from typing import Any

import torch
from fastai.callback.progress import CSVLogger, ProgressCallback

from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batch_size
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.runs.generators import Generators
from fastai_accum.runs.identity import CALLBACKS, label_of_hyper, replaced
from fastai_accum.runs.loader_pass import count_workers
from fastai_accum.runs.objects import by_name
from fastai_accum.runs.reader import Reader
from fastai_accum.runs.run import Checkpoint, Run
from fastai_accum.runs.state import changed_settings, resume_optimizer
from fastai_accum.runs.values import decode, fingerprint
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.messages import Warnings
from fastai_accum.utils.torch_private import has_live_workers, registries


def generators_of(engine: Engine, reader: Reader) -> Generators:
    "Return the random generators of a fit: the global ones, and those of its loaders, loss, callbacks and layers."
    learn, model = engine.learn, unwrapped(engine.learn.model)
    roots = {"dl": reader.dl, "dls": learn.dls, "loss": learn.loss_func}
    roots |= by_name(each for each in learn.cbs if not type(each).__module__.startswith("fastai_accum"))
    roots |= {f"model.{name}": module for name, module in model.named_modules()}
    others = [learn, engine, *(each for module in model.modules() for each in registries(module))]
    return Generators(roots, engine.device, others)


def unopened_loaders(engine: Engine, reader: Reader) -> list[Any]:
    "Return the loaders whose next reading starts from their beginning."
    return [*getattr(engine.learn.dls, "loaders", ())[1:], *[reader.dl] * reader.has_ended]


class Restoring:
    "Puts the checkpoint that a `run` has `found` back into its learner."

    def __init__(self, run: Run, found: Checkpoint) -> None:
        self.run, self.found, self.engine, self.learn = run, found, run.engine, run.engine.learn
        self._lost: list[str] = []

    def _decoded(self, value: Any) -> Any:
        return decode(value, device_of(self.learn.model))

    def model(self) -> None:
        "Grow the model as it had grown, and load its weights. This is the first of three steps."
        engine, weights, shared = self.engine, self.run.weights, self.found.shared
        engine.changes = [by_name(self.learn.cbs).get(name) for name in shared["changes"]]
        for callback in engine.changes * (not weights.has_layout_of(shared["weights"]) and not self.found.stop):
            callback._change_model()
        if not weights.has_layout_of(shared["weights"]):
            raise ValueError(_OTHER_LAYERS.format(name=self.found.name))
        shared["weights"] = decode(shared["weights"], torch.device("cpu"))  # a second copy may not fit
        self.weights()
        engine.bookmark.resume(self._decoded(self.found.own["bookmark"]))

    def weights(self) -> None:
        "Load the weights and the optimizer's state."
        self.run.weights.resume(self.found.shared["weights"])
        self._optimizer()

    def _optimizer(self) -> None:
        shared, stop = self.found.shared, self.found.stop
        resume_optimizer(self.engine, shared["optimizer"])
        by_the_fit = stop.changed - {label_of_hyper("lr")} if stop else ()  # the script gives the rate anew
        changed = changed_settings(self.run.settings, shared["settings"])
        if new := {key: each for key, each in changed.items() if label_of_hyper(key) not in by_the_fit}:
            self.learn.opt.set_hypers(**{key: each[0] if len(set(each)) == 1 else each for key, each in new.items()})
            self.engine.warnings.once("settings", _OTHER_SETTINGS)

    def objects(self) -> None:
        "Put back the callbacks and the loss, and show the epochs that are left out. This is the second step."
        learn, self._lost = self.learn, self._put_objects_back(is_again=False)
        for bar in learn.cbs:
            if isinstance(bar, ProgressCallback) and "mbar" in vars(bar):
                bar.mbar.update(0)  # it cannot start later
        if "recorder" in vars(learn) and not any(isinstance(each, CSVLogger) and each.append for each in learn.cbs):
            for epoch, values in enumerate(learn.recorder.values):
                learn.logger([epoch, *values, *[""] * learn.recorder.add_time])

    def _put_objects_back(self, is_again: bool) -> list[str]:
        "Return the names of what is still not as it was when the checkpoint was written."
        found, now = self.found, replaced(self.run.set_up, self.learn)
        undo, then = found.stop.undo if found.stop else {}, found.shared.get("replaced", now)
        parts = [name for name in {**then, **now} if then.get(name) != now.get(name)]
        parts = [name for name in parts if not (found.name.is_end and name == CALLBACKS)]  # most end with their fit
        lost = self.run.objects.resume(found.own["objects"], self.engine.device, undo, is_again)
        return lost + [f"{name} ({then[name]})" if name in then else name for name in parts]

    def _complete_objects(self) -> None:
        everyones = self.engine.replicas.exchange(self._put_objects_back(is_again=True))
        if lost := next(filter(None, everyones), None):
            advice = "Build the learner again, and run the same fit." if self.found.stop else _TO_REDO
            raise ValueError(f"{self._refusal} {' and '.join(lost)}. {advice}")

    @property
    def _refusal(self) -> str:
        return f"{self.found.name} cannot be put back, because the fit had changed"

    def into_epoch(self, reader: Reader) -> int:
        "Put everything back once more, after `before_train`. Return how many of the epoch's batches are done."
        found, engine = self.found, self.engine
        if found.name.updates:
            engine.processes.settle()
        self.run.weights.put_back(found.shared["weights"])
        self._optimizer()
        self._complete_objects()
        if unsaved := found.own["objects"]["unsaved"]:  # only 0.4.0 left any
            engine.warnings.once("unsaved", _UNSAVED.format(names=", ".join(unsaved)))
        return self.data(reader)

    def to_the_end(self) -> None:
        "Leave the learner as the finished fit left it, but for its place in the data."
        self.learn.epoch = self.found.shared["epoch"]
        if any(self.engine.replicas.exchange(bool(self._lost))):
            self.engine.events.fire("before_epoch")
            self._complete_objects()

    def data(self, reader: Reader) -> int:
        "Put back the place in the data and the random state. Return how many of the epoch's batches are done."
        found, own, warnings, dl = self.found, self.found.own, self.engine.warnings, reader.dl
        data, size, batches = self._decoded(own["data"]), batch_size(dl), int(found.shared["batches"])
        then, now = found.processes, self.engine.replicas.count
        place, is_resized = data["place"], bool(size and own["size"] and (size, now) != (own["size"], then))
        if then != now and not found.name.is_end:
            warnings.once("processes", _OTHER_PROCESSES)
        if place and is_resized and size:
            # Every process reads all the batches of a stream.
            before, after = (1, 1) if reader.may_deal else (then, now)
            place["index"] = math.ceil(place["index"] * own["size"] * before / (size * after))
            batches = math.ceil(batches * own["size"] * then / (size * now))
        if place and count_workers(dl) and own["workers"] and (is_resized or own["workers"] != count_workers(dl)):
            warnings.once("workers", _OTHER_WORKERS)
        reader.resume(data)
        if not is_resized and (mark := self.run.folder.next_batches().get(str(found.name))) is not None:
            is_sure = found.has_sure_batches and not found.name.is_end
            refusal = _OTHER_BATCHES.format(refusal=self._refusal, fit=found.name.fit) if is_sure else None
            reader.on_next_batch.append(partial(_check_batch, mark, refusal, warnings))
        for loader, had_workers in zip(unopened_loaders(self.engine, reader), own["have_workers"], strict=False):
            if had_workers and not has_live_workers(loader):
                iter(loader)  # starting them draws a seed, which the unbroken run has done
        getattr(self.learn.dls, "n_inp", None)  # fastai loads an item to find this out, at the first batch of a process
        generators_of(self.engine, reader).resume(self._decoded(own["random"]))
        return batches


def _check_batch(mark: int, refusal: str | None, warnings: Warnings, batch: Any) -> None:
    "Raise the `refusal`, or else warn, unless `batch` is the one that the saved run read next."
    if fingerprint(batch) == mark:
        return
    if refusal:
        raise ValueError(refusal)
    warnings.once("data", _OTHER_DATA)


_TO_REDO = (
    "Nothing has been overwritten. A resumed fit skips its earlier epochs, so have your callback make such a change in "
    "before_epoch, for every epoch from then on: `if self.epoch >= 2`, not `== 2`. A callback can also save its own "
    "state, with state_dict and load_state_dict methods."
)
_OTHER_BATCHES = (
    "{refusal} the training data: the next batch is not the one that the saved run read. "
    + _TO_REDO
    + " To go on with other batches, delete fit{fit}-record.pt."
)
_OTHER_LAYERS = (
    "The model's layers are not those of {name}. If this learner has grown since, build it again. If a callback of "
    "yours changes the layers, use GrowNetwork for that, or make the same change before the fit."
)
_OTHER_SETTINGS = (
    "The learning rate or another optimizer setting differs from the saved run's. Training goes on with the new ones, "
    "so the result will differ from an uninterrupted run's. If you did not mean that, pass the original values."
)
_UNSAVED = (
    "{names} changed during the saved run but was not saved by the version that wrote it, so it is reset. If it "
    "affects training, the result will differ from an uninterrupted run's."
)
_OTHER_WORKERS = (
    "The loader's num_workers or batch size differs from the saved run's. Training goes on with the same samples, "
    "but random augmentation in the workers will differ. To match an uninterrupted run, keep both as they were."
)
_OTHER_PROCESSES = (
    "The saved run had another number of processes. Training goes on with the same batches, but dropout and "
    "augmentation will use other random numbers. To match an uninterrupted run, use as many processes as before."
)
_OTHER_DATA = (
    "The first batch after resuming is not the one that the saved run read there, so samples may be repeated or "
    "skipped. Either the data has changed, or the loader has state that was not saved, such as a shuffle buffer or "
    "persistent workers. Give the loader state_dict and load_state_dict methods that cover it."
)
