"""Save whatever a fit has changed on them, and name what cannot be put back"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixHandler
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner, Recorder
from torch import nn

from fastai_accum.core.callback import WindowCallback
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.runs.loader_pass import has_state
from fastai_accum.runs.places import ITERATOR, Origin, Place, Search, Way, kind_of, members, put
from fastai_accum.runs.values import NotStorable, decode, encode, fingerprint
from fastai_accum.utils.attributes import is_fastais, own_attributes
from fastai_accum.utils.messages import names
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import MOST_BYTES
from fastai_accum.utils.torch_private import DisableTorchFunction, is_saved_buffer


def by_name(owners: Iterable[Any]) -> dict[str, Any]:
    "Return the `owners` by the names of their classes. A second one of a class gets a plus."
    named: dict[str, Any] = {}
    for owner in owners:
        name = type(owner).__name__
        while name in named:
            name += "+"
        named[name] = owner
    return named


def is_users(callback: Callback) -> bool:
    "Return whether a callback runs code of the user's."
    return type(callback) is Callback or not (is_fastais(type(callback)) or isinstance(callback, WindowCallback))


def own_loss(learn: Learner) -> Any:
    "Return the learner's loss function, even while MixUp has put a method of its own in that place."
    mixing = getattr(learn.loss_func, "__self__", None)
    return mixing.old_lf if isinstance(mixing, MixHandler) else learn.loss_func


LOSS = "the loss"
_OF_THE_LEARNER = names("pct_train train_iter smooth_loss final_record")
_NOT_STATE = names("learn training _buffers start_epoch __stored_args__")  # `start_epoch` is the Recorder's clock


def _owners(learn: Learner) -> dict[str, Any]:
    recorder = vars(learn).get("recorder")
    metrics = [recorder.smooth_loss, *learn.metrics * recorder.train_metrics] if recorder else []
    modules = {f"model.{name}": module for name, module in unwrapped(learn.model).named_modules()}
    return by_name([*learn.cbs, *metrics]) | modules | {LOSS: own_loss(learn), "learner": learn}


def _held(name: str, owner: Any) -> dict[Any, Any]:
    "Return the attributes of an owner that may be its state."
    if name.startswith("model."):  # the weights are saved apart
        buffers = owner.named_buffers(recurse=False)
        held = own_attributes(owner) | {key: each for key, each in buffers if not is_saved_buffer(owner, key)}
    elif isinstance(owner, Learner):
        held = {key: each for key, each in vars(owner).items() if key in _OF_THE_LEARNER}
    elif isinstance(owner, WindowCallback):  # their private state is in the bookmark
        held = {key: each for key, each in vars(owner).items() if not key.startswith("_")}
    else:
        held = members(owner) if hasattr(owner, "__dict__") else {}
    return {key: each for key, each in held.items() if key not in _NOT_STATE}


def _is_searched_deeply(name: str, owner: Any) -> bool:
    return name == LOSS or (isinstance(owner, Callback) and is_users(owner))


Address: TypeAlias = tuple[str, Way]  # the owner's name, and the way from there


_HISTORIES = (Recorder, ParamScheduler)  # they hold a value for each update, which is slow to go through


def places_of(learn: Learner, with_histories: bool = False) -> dict[Address, Place]:
    "Return every place in which the learner's callbacks, loss, metrics and layers may keep state."
    owners, model, loaders = _owners(learn), learn.model, getattr(learn.dls, "loaders", ())
    others = [*owners.values(), model, *model.state_dict(keep_vars=True).values(), learn.dls, *loaders]
    others += [learn.opt, vars(learn.opt).get("opt"), vars(learn).get("scaler"), *learn.metrics]
    with DisableTorchFunction():
        search = Search([*others, *(getattr(each, "dataset", None) for each in loaders)])
        return {
            (name, way): place
            for name, owner in owners.items()
            if with_histories or type(owner) not in _HISTORIES
            for way, place in search.places(owner, _held(name, owner), _is_searched_deeply(name, owner)).items()
        }


def marks_of(places: dict[Address, Place]) -> dict[Address, int | str]:
    "Return for each place a mark that changes whenever its value does."
    with DisableTorchFunction():
        return {address: place.mark() for address, place in places.items()}


def show(address: Address) -> str:
    "Return the name by which the user knows a place."
    return ".".join(map(str, (address[0], *address[1][:1]))).replace("..", ".").replace(f"{LOSS}.", "loss_func.")


def _with_own_state(learn: Learner) -> dict[str, Any]:
    loss = own_loss(learn)
    return by_name(
        filter(has_state, [*learn.cbs, *[loss] * (not isinstance(loss, nn.Module)), vars(learn).get("scaler")])
    )


def _state_of(name: str, owner: Any) -> Any:
    try:
        return encode(owner.state_dict())
    except NotStorable as error:
        raise ValueError(
            f"{name}.state_dict() holds a {error}, which a checkpoint cannot store safely. Return only tensors, "
            "arrays, numbers and strings, in lists and dicts."
        ) from None


def check_storable(learn: Learner) -> None:
    "Raise if a callback's `state_dict` holds something that no checkpoint can."
    for name, callback in by_name(filter(has_state, learn.cbs)).items():
        with suppress(AttributeError):  # its state may begin with the fit
            _state_of(name, callback)


# A place's first mark, and its first value if that was kept. The mark is None for an attribute that the fit has added.
Undo: TypeAlias = dict[Address, tuple[int | str | None, list[Any]]]


class Objects:
    "The state of a learner's objects during one fit. Make it before `before_fit`, and call `begin` after."

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self._before = self._first = marks_of(places_of(learn))
        self._origins: dict[Address, Origin] = {}
        self._small: dict[Address, Any] = {}
        self._always: set[Address] = set()
        self.touched: set[Address] = set()  # all that has been seen to change since before `before_fit`

    def begin(self) -> None:
        "Take the present values as those that the script builds by itself."
        places, owners = places_of(self.learn, with_histories=True), _owners(self.learn)
        is_built = {name: name == LOSS or isinstance(each, nn.Module | Callback) for name, each in owners.items()}
        self._first = {address: mark for address, mark in self._marks(places).items() if is_built[address[0]]}
        for address, place in places.items():
            if address in self._first and place.kind is None:
                self._origins[address], size = Origin(place.value), bytes_in(tensors_in(place.value))
                is_deep = _is_searched_deeply(address[0], owners[address[0]])
                if size and is_deep and self._before.get(address) != self._first[address]:
                    self._always.add(address)
                if size <= MOST_BYTES and (is_deep or address[0].startswith("model.")):
                    self._small[address] = copy.deepcopy(place.stored)

    def _marks(self, places: dict[Address, Place]) -> dict[Address, int | str]:
        marks = marks_of(places)
        self.touched |= {address for address, mark in self._before.items() if marks.get(address) != mark}
        return marks

    def changed(self) -> set[Address]:
        "Return the places that have changed since `begin`."
        now = self._marks(places_of(self.learn))
        return {address for address in now.keys() | self._first.keys() if now.get(address) != self._first.get(address)}

    def undo(self) -> Undo:
        "Return what it would take to set the user's objects and the model's layers back to the start of this fit."
        deep = {name for name, owner in _owners(self.learn).items() if _is_searched_deeply(name, owner)}
        undo: Undo = {}
        for address in self.changed():
            if address in self._small:
                undo[address] = self._first[address], [self._small[address]]
            elif address[0] in deep and (address in self._origins or not (address in self._first or address[1][1:])):
                undo[address] = self._first.get(address), []
        return undo

    def describe(self) -> dict[str, Any]:
        "Return the changes, encoded. `others` has the kinds of those that cannot be stored."
        with_own, places = _with_own_state(self.learn), places_of(self.learn, with_histories=True)
        left_out = {
            name for name, owner in _owners(self.learn).items() if any(owner is each for each in with_own.values())
        }
        values, shared, others = (defaultdict[str, dict[Way, Any]](dict) for _ in range(3))
        for (name, way), mark in self._marks(places).items():
            place, first = places[name, way], self._first.get((name, way))
            if name in left_out or (mark == first and mark != ITERATOR and (name, way) not in self._always):
                continue
            if place.kind or isinstance(first, str):
                others[name][way] = kind_of(place.value)
            if not place.kind:
                values[name][way] = place.stored
                shared[name][way] = self._origins.get((name, way), Origin(None)).shared_with(place.value)
        states = {name: _state_of(name, owner) for name, owner in with_own.items()}
        return {
            "states": states,
            "attributes": dict(values),
            "shared": dict(shared),
            "others": dict(others),
            "unsaved": [],
            "loss": type(own_loss(self.learn)).__name__,
        }

    def resume(self, saved: dict[str, Any], device: torch.device, undo: Undo, is_again: bool = False) -> list[str]:
        "Put back what `describe` gave, and return the names of what could not be. `saved` stays as it is."
        owners = _owners(self.learn)
        with_own = filter(has_state, [*self.learn.cbs, owners[LOSS], vars(self.learn).get("scaler")])
        for name, owner in by_name(with_own).items():
            if name in saved["states"]:
                owner.load_state_dict(decode(copy.deepcopy(saved["states"][name]), device))
        if saved.get("loss") not in (None, type(owners[LOSS]).__name__):  # that was another loss's state
            del owners[LOSS]
        return self._put_back(saved, device, undo, owners, is_again)

    def _put_back(
        self, saved: dict[str, Any], device: torch.device, undo: Undo, owners: dict[str, Any], is_again: bool
    ) -> list[str]:
        places, values = places_of(self.learn), addressed(saved["attributes"])
        shared, others = addressed(saved.get("shared", {})), addressed(saved.get("others", {}))
        behind = {each: kept for each, (mark, kept) in undo.items() if each in places and places[each].mark() != mark}
        lost = []
        for name, way in [each for each, kept in behind.items() if not (kept or each in values or each in others)]:
            if undo[name, way][0] is not None:
                lost.append((name, way))
            elif not is_again:  # by then it is one that `before_epoch` has set
                vars(owners[name]).pop(way[0], None)
        self._always |= values.keys()
        for (name, way), value in ({each: kept[0] for each, kept in behind.items() if kept} | values).items():
            owner, place, outer = owners.get(name), places.get((name, way)), places.get((name, way[:-1]))
            is_slow = is_again and type(owner) in _HISTORIES  # it is back already
            if owner is None or is_slow or (place and place.kind and (name, way) in others):
                continue
            holder = place.holder if place else outer.value if outer else None if way[1:] else owner
            try:
                in_place = shared.get((name, way), (isinstance(owner, WindowCallback) or (name, way) in behind,) * 2)
                put(holder, way[-1], decode(copy.deepcopy(value), device), in_place)
            except LookupError:
                lost.append((name, way))
        for (name, way), kind in others.items():
            place = places.get((name, way))
            is_same = place is not None and kind_of(place.value) == kind != ITERATOR
            if name in owners and not is_same and not (isinstance(owners[name], Callback) and has_state(owners[name])):
                lost.append((name, way))
        return list(dict.fromkeys(show(each) for each in lost))


def addressed(by_owner: dict[str, dict[Any, Any]]) -> dict[Address, Any]:
    "Return the entries of a checkpoint by their addresses. Those from 0.4.0 have a name in the place of a way."
    return {
        (name, way if isinstance(way, tuple) else (way,)): each
        for name, own in by_owner.items()
        for way, each in own.items()
    }


def without_repeats(saved: dict[str, Any], replicas: Replicas) -> dict[str, Any]:
    "Return what `Objects.describe` gave, less the large values that the first process has too."
    if replicas.count == 1:
        return saved
    values = addressed(saved["attributes"])
    marks = {each: fingerprint(value) for each, value in values.items() if bytes_in(tensors_in(value)) > MOST_BYTES}
    first = replicas.exchange(marks)[0]
    same = {each for each, mark in marks.items() if replicas.rank and first.get(each) == mark}
    own = {
        name: {way: each for way, each in held.items() if (name, way) not in same}
        for name, held in saved["attributes"].items()
    }
    return saved | {"attributes": own, "as_first": list(same)}


def with_repeats(saved: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    "Return a process's saved objects, completed from those of the `first`."
    for name, way in saved.get("as_first", ()):
        saved["attributes"][name][way] = first["attributes"][name][way]
    return saved
