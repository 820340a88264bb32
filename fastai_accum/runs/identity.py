"""The settings, data and layers that tell one fit from another, and the changes that a fit makes to its own set-up"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixHandler
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner, Recorder
from torch import Tensor

from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.events import LOSS_EVENTS
from fastai_accum.core.loaders import batch_size, has_length, samples_in_epoch
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.runs.loader_pass import has_state
from fastai_accum.runs.objects import LOSS, Address, by_name, own_loss, places_of, show
from fastai_accum.runs.places import kind_of
from fastai_accum.utils.nests import leaves_in
from fastai_accum.utils.summaries import are_alike, summarise, summarise_data

Weight: TypeAlias = Literal["fixed", "setting", "rate", "free"]
Label: TypeAlias = tuple[Weight, str, str]  # then what the user would call it, and which part of that
Identity: TypeAlias = dict[Label, Any]


class Difference(NamedTuple):
    "One way in which two fits differ."

    weight: Weight
    topic: str
    detail: str = ""

    def __str__(self) -> str:
        return f"another {self.topic}" + f" ({self.detail})" * bool(self.detail)


def summary(value: Any) -> dict[str, Any]:
    "Return an entry that stands for `value`, and is compared with a tolerance."
    return {"summary": summarise(value)}


def _is_same(then: Any, now: Any) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return are_alike(then["summary"], now["summary"])
    return bool(then == now)


def differing(then: Identity, now: Identity) -> list[Label]:
    "Return the labels that both identities have, with other values."
    return [label for label, value in then.items() if label in now and not _is_same(value, now[label])]


def differences(then: Identity, now: Identity) -> list[Difference]:
    "Return one difference for each topic, with both values if they are short enough to show."
    found: dict[str, Difference] = {}
    for label in differing(then, now):
        detail = f"{then[label]}, where this one has {now[label]}"
        is_shown = not any(isinstance(each[label], dict) for each in (then, now)) and len(detail) < 160
        found.setdefault(label[1], Difference(label[0], label[1], detail * is_shown))
    return list(found.values())


def outline_of(engine: Engine, length: int | None) -> dict[str, Any]:
    learn, dl = engine.learn, engine.learn.dls.train
    size, per_update, opt = batch_size(dl), engine.updates.batches_per_update(dl), getattr(learn.opt, "opt", learn.opt)
    samples = samples_in_epoch(dl) or (len(dl) if has_length(dl) and not size else None)
    # Under AccumulateGradients the loader's batch is a micro-batch, which may change if the place can follow.
    is_free = size and per_update and not (has_state(dl) or getattr(dl, "drop_last", False))
    steps = [getattr(each, "func", each).__name__ for each in getattr(opt, "cbs", ())]
    has_shards = engine.processes.is_sharded
    count = engine.replicas.count if has_shards else 1
    return {
        "sharding": "FSDP" if has_shards else None,
        "number of processes": engine.replicas.count,
        "batch size": size * per_update * count if size and per_update else engine.updates.describe_size(),
        "batch size of the loader": None if is_free or not size else size if has_state(dl) else size * count,
        "dataset length": samples,
        "number of epochs": learn.n_epoch,
        "UpdatesPerEpoch": length,
        "optimizer": " ".join([type(learn.opt).__name__, *(steps or [type(opt).__name__])]),
        "parameter groups": [len(group) for group in learn.opt.param_lists],
    }


def outlined(outline: dict[str, Any]) -> Identity:
    "Return an outline as entries of an identity."
    return {("fixed", topic, ""): value for topic, value in outline.items()}


def label_of_hyper(name: str) -> Label:
    return ("rate", "learning rate", "") if name == "lr" else ("setting", f"optimizer setting {name}", "")


def _optimizer_settings(learn: Learner) -> Iterator[tuple[Label, Any]]:
    "Yield each setting's value for each group. A schedule is known by its values at eight places."
    schedules = {key: f for each in learn.cbs if isinstance(each, ParamScheduler) for key, f in each.scheds.items()}
    for name in learn.opt.hypers[0]:
        values = [group.get(name) for group in learn.opt.hypers]
        if name in schedules:
            values = [schedules[name](step / 8 + 1 / 16) for step in range(8)]
        if all(isinstance(each, float | np.floating | np.ndarray | Tensor) or type(each) is int for each in values):
            rounded = [
                float(f"{number:.6g}")
                for each in values
                for number in torch.as_tensor(each, dtype=torch.float64).flatten().tolist()
            ]
            yield label_of_hyper(name), rounded[0] if len(set(rounded)) == 1 else rounded


def _weight_of(callback: Callback) -> Weight | None:
    "Return the weight of a callback's settings, or None if it has no say in what is trained."
    if isinstance(callback, WindowCallback):
        return "setting" if callback._update_settings and not callback._is_for_budget else None
    if type(callback) in (Recorder, ProgressCallback, CSVLogger):
        return None
    events = (*LOSS_EVENTS, "after_backward", "before_step")
    return "setting" if isinstance(callback, MixHandler) or any(hasattr(callback, each) for each in events) else "free"


def label_of_place(address: Address) -> tuple[str, str]:
    "Return the label of a place's value, without its weight."
    return show(address), repr(address[1])


def _is_setting(owner: str, value: Any) -> bool:
    if owner.startswith("model."):  # such as a dropout's p. The rest shows in the weights and the outputs
        return type(value) is float
    has_numbers = any(
        isinstance(each, int | float | np.generic | np.ndarray | Tensor | list | tuple) for each in leaves_in(value)
    )
    # A callback's text may be a file's name with today's date in it.
    return has_numbers or (owner == LOSS and isinstance(value, str | None))


def _held_settings(learn: Learner) -> Iterator[tuple[Label, Any]]:
    callbacks = by_name(learn.cbs)
    for address, (_, value, kind, _) in places_of(learn).items():
        owner = address[0]
        is_trained = owner == LOSS or owner.startswith("model.")
        weight = _weight_of(callbacks[owner]) if owner in callbacks else "setting" if is_trained else None
        if weight and not kind and _is_setting(owner, value):
            is_plain = type(value) in (bool, int, float, str, type(None)) and value == value
            yield (weight, *label_of_place(address)), value if is_plain else summary(value)


def _callback_settings(learn: Learner) -> Iterator[tuple[Label, Any]]:
    listed: dict[Weight | None, list[str]] = {"setting": [], "free": [], None: []}
    for name, callback in by_name(learn.cbs).items():
        weight = _weight_of(callback)
        listed["free" if type(callback) is Callback else weight].append(name)  # that name tells nothing
        for key in callback._update_settings if weight and isinstance(callback, WindowCallback) else ():
            yield ("setting", f"{name} setting {key.strip('_')}", ""), str(getattr(callback, key))
        if isinstance(callback, MixHandler):
            yield ("setting", f"{name} setting alpha", ""), summary(callback.distrib.concentration0)
    yield ("setting", "set of callbacks that change the gradient", ""), sorted(listed["setting"])
    yield ("free", "set of callbacks", ""), sorted(listed["free"])


LAYERS: Label = ("fixed", "set of layers that train", "")
DATA = ("training set or split", "validation set or split")


def name_of_loss(learn: Learner) -> str:
    loss = own_loss(learn)
    return kind_of(loss.func if isinstance(loss, partial) else loss).rpartition(".")[2]


def identity_of(engine: Engine, length: int | None) -> Identity:
    "Return the identity of the fit that is about to begin, as this process sees it."
    learn = engine.learn
    trained = [name for name, each in unwrapped(learn.model).named_parameters() if engine.freezer.is_trainable(each)]
    averaging = "by samples" if engine.setup.rescale == "samples" else "as it is"
    identity = outlined(outline_of(engine, length))
    identity[LAYERS] = summary(" ".join(trained))
    identity["fixed", "loss function", ""] = name_of_loss(learn)
    identity["setting", "way to average the loss", ""] = "by tokens" if engine.setup.is_per_token else averaging
    for topic, dl in zip(DATA, getattr(learn.dls, "loaders", [learn.dls.train]), strict=False):
        identity |= {("fixed", topic, way): {"summary": each} for way, each in summarise_data(dl).items()}
    return identity | dict([*_optimizer_settings(learn), *_callback_settings(learn), *_held_settings(learn)])


CALLBACKS = "the set of callbacks"


def set_up_of(learn: Learner) -> dict[str, tuple[int, str]]:
    "Return the id and a description of each part of the learner that a callback might replace."
    callbacks = sorted(type(each).__name__ for each in learn.cbs if _weight_of(each))
    parts = {CALLBACKS: (0, ", ".join(callbacks)), "the loss function": (id(own_loss(learn)), name_of_loss(learn))}
    for name, dl in zip(("training", "validation"), getattr(learn.dls, "loaders", ()), strict=False):
        parts[f"the {name} loader"] = id(dl), f"{samples_in_epoch(dl)} samples in batches of {batch_size(dl)}"
    return parts | {"the optimizer": (id(learn.opt), type(learn.opt).__name__)}


def replaced(first: dict[str, tuple[int, str]], learn: Learner) -> dict[str, str]:
    "Return a description of each part that is no longer as `set_up_of` first found it."
    now = set_up_of(learn)
    found = {name: part[1] for name, part in now.items() if part != first.get(name)}
    if CALLBACKS in found:
        before, after = (set(each[CALLBACKS][1].split(", ")) for each in (first, now))
        found[CALLBACKS] = ", ".join(
            [
                *(f"without {each}" for each in sorted(before - after)),
                *(f"with {each}" for each in sorted(after - before)),
            ]
        )
    return found
