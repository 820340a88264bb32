"""Choose between resuming, skipping, training afresh and stopping"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch
from fastai.learner import Learner
from torch import nn

from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batch_size
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.runs.folder import Folder, Name
from fastai_accum.runs.identity import DATA, LAYERS, Difference, Identity, Label, differences, outline_of, outlined
from fastai_accum.runs.objects import Undo, by_name
from fastai_accum.runs.state import Weights, changed_settings, given_settings
from fastai_accum.runs.values import fingerprint
from fastai_accum.utils.summaries import Summary, are_alike, summarise
from fastai_accum.utils.torch_private import has_own_dispatch, local_part

Point = tuple[str, int]  # a fit's id, and the updates that it had made


@dataclass
class Record:
    "What is known of one fit in a folder."

    identities: list[Identity]  # of each process
    weights: dict[str, Any]  # what `Weights.describe` gives, less the values
    start: dict[str, Any] | None = None  # see `start_of`. None for a fit that had no record
    after: Point | None = None  # the fit that left the weights that this one began with
    id: str = field(default_factory=lambda: uuid4().hex)
    turn: int = 0  # the fit that was trained last has the highest
    visited: list[str] = field(default_factory=list)  # the fits that its script had been through before it
    state: list[tuple[str, str]] = field(default_factory=list)  # the labels that turned out to be state, not settings
    stateful: list[str] = field(default_factory=list)  # the user's callbacks whose state is in its checkpoints
    known: dict[str, Any] = field(default_factory=dict)  # see the known batch
    fits_any_count: bool = False  # whether another number of processes would read the same samples
    good: int = 0  # the updates of the last checkpoint from before any divergence
    has_diverged: bool = False
    left: Summary | None = None  # of the weights, when the fit last stopped


class Saved(NamedTuple):
    "A fit in the folder."

    number: int
    record: Record
    names: list[Name]

    @property
    def has_ended(self) -> bool:
        return self.names[-1].is_end

    @property
    def usable(self) -> list[Name]:
        "Return the checkpoints that it may resume from. The oldest always may, since a good one is always kept."
        if self.has_ended or not self.record.has_diverged:
            return self.names
        return [name for name in self.names if name.updates <= self.record.good] or self.names[:1]

    @property
    def has_trained(self) -> bool:
        return self.usable[-1].updates > 0


_SAMPLED = 4096


def weights_summary(learn: Learner) -> Summary:
    "Return a summary of this process's weights."
    return summarise(list(learn.model.parameters()))


def start_of(learn: Learner) -> dict[str, Any]:
    "Return what can be said of the weights and the seed with which a fit begins."
    parts = [local_part(each).detach() for each in learn.model.parameters() if not nn.parameter.is_lazy(each)]
    large = [
        each
        for each in parts
        if each.numel() >= _SAMPLED and each.is_floating_point() and not has_own_dispatch(type(each))
    ]
    return {
        "weights": weights_summary(learn),
        "scales": [
            float(each.flatten()[:: each.numel() // _SAMPLED].float().norm()) for each in large[:: len(large) // 32 + 1]
        ],
        "random": fingerprint(torch.get_rng_state()),
        "seed": torch.initial_seed() if torch.initial_seed() < 2**32 else None,  # torch's own choice is far larger
    }


def _are_same(first: Summary | None, second: Summary) -> bool:
    return first is not None and are_alike(first, second, 1e-9)


class Stop(NamedTuple):
    "How a fit that did not finish has left its learner."

    point: Point
    is_error: bool  # such as Ctrl-C, after which the cell may be run again. Otherwise the script has gone on
    changed: set[Label]
    undo: Undo
    first_set_up: dict[str, tuple[int, str]]  # of the parts that it has replaced
    last_set_up: dict[str, tuple[int, str]]


@dataclass
class History:
    "The fits of one folder that one model has been through in this process."

    chain: list[Point] = field(default_factory=list)
    stop: Stop | None = None
    repeated: int = 0  # how many of the chain a cell has gone through again since the stop
    has_abandoned: bool = False  # whether it has gone on from the middle of a fit
    state: set[tuple[str, str]] = field(default_factory=set)  # the labels that its fits have changed

    def leave_stop(self) -> None:
        "Take note that the model goes on to another fit than the one in which it stopped."
        if self.stop and self.stop.is_error:
            self.chain, self.has_abandoned = self.chain[: self.repeated or None], True
        elif self.stop:
            self.chain.append(self.stop.point)
        self.stop, self.repeated = None, 0

    def finish(self, point: Point) -> None:
        "Take note that the model has come to the end of a fit, for the first time or again."
        if point in self.chain:
            self.repeated = self.chain.index(point) + 1
        else:
            self.chain, self.stop, self.repeated = [*self.chain, point], None, 0


_HISTORIES: WeakKeyDictionary[nn.Module, dict[Path, History]] = WeakKeyDictionary()
VISITED: dict[Path, set[str]] = defaultdict(set)  # the fits that this process has finished or skipped
CACHES: dict[Path, set[tuple[str, str]]] = defaultdict(set)  # the labels of data that a fit has changed in place


def history_of(learn: Learner, path: Path) -> History:
    return _HISTORIES.setdefault(unwrapped(learn.model), {}).setdefault(path, History())


class Matching:
    "Compares the fit that is about to begin with those in its `folder`. All processes come to the same result."

    def __init__(self, engine: Engine, folder: Folder, identity: Identity, weights: Weights) -> None:
        self.engine, self.folder, self.identity, self.weights = engine, folder, identity, weights
        self.history, self.start = (
            history_of(engine.learn, folder.path),
            engine.replicas.exchange(start_of(engine.learn))[0],
        )
        self.found: dict[str, list[Difference]] = {}
        fits = folder.fits()
        self._highest = max(fits, default=0)
        self.saved = {each.record.id: each for number, fit in fits.items() if (each := self._saved(number, *fit))}
        history = self.history
        if (
            not {each for each, _ in [*history.chain, *([history.stop.point] if history.stop else [])]}
            <= self.saved.keys()
        ):
            vars(history).update(vars(History(has_abandoned=True)))  # the user has deleted them
        for each in self.saved.values():
            self.add(each, self._differences(each))

    def _saved(self, number: int, record: dict[str, Any] | None, names: list[Name]) -> Saved | None:
        if record:
            return Saved(number, Record(**{each.name: record[each.name] for each in fields(Record)}), names)
        if not (found := self.folder.newest(names)):
            return None
        shared = found[1]["shared"]
        identity = outlined({"number of processes": len(found[1]["own"])} | shared["outline"])
        made = Record(
            [identity], shared["weights"] | {"changed": {}}, fits_any_count=bool(shared.get("fits_any_count"))
        )
        self.found[made.id] = [Difference("rate", "learning rate")] * bool(
            changed_settings(given_settings(self.engine.learn), shared["settings"])
        )
        return Saved(number, made, names)

    def is_own(self, fit: Saved) -> bool:
        "Return whether this model has been through `fit`, or part of it."
        history = self.history
        return fit.record.id in dict(history.chain) or (
            history.stop is not None and history.stop.point[0] == fit.record.id
        )

    @property
    def after(self) -> Point | None:
        "Return the fit that this one follows, by the model's history or else by its weights."
        history = self.history
        if history.stop and not history.stop.is_error:
            return history.stop.point
        if history.chain:
            return history.chain[history.repeated - 1]
        ended = (
            each
            for each in self.saved.values()
            if each.has_ended and _are_same(each.record.left, self.start["weights"])
        )
        return next(((each.record.id, each.names[-1].updates) for each in ended), None)

    def _differences(self, fit: Saved) -> list[Difference]:
        record, replicas, state = fit.record, self.engine.replicas, set(fit.record.state)
        then, left_out = record.identities[replicas.rank % len(record.identities)], set[Label]()
        left_out |= {label for label in then if label[1:] in state}
        if record.fits_any_count and batch_size(self.engine.learn.dls.train):
            left_out.add(("fixed", "number of processes", ""))
        if record.weights["first_layout"] and self.weights.has_layout_of(record.weights):  # it has grown already
            left_out.update([("fixed", "parameter groups", ""), LAYERS])
        if self.is_own(fit) and self.history.stop:
            left_out |= self.history.stop.changed
        found = differences({label: each for label, each in then.items() if label not in left_out}, self.identity)
        if self.is_own(fit):
            return found
        missing = [name for name in record.stateful if name not in by_name(self.engine.learn.cbs)]
        found += [
            Difference("fixed", "set of callbacks", f"this one lacks {name}, whose state was saved") for name in missing
        ]
        other = self.weights.difference(record.weights)
        return [Difference("fixed", "base model", other or "")] * bool(other) + found + self._other_start(record)

    def _other_start(self, record: Record) -> list[Difference]:
        then, now = record.start, self.start
        if then is None:
            return []
        found = [Difference("fixed", "fit before it")] * (record.after != self.after)
        if then["seed"] != now["seed"] and self.after is None:
            return [*found, Difference("free", "seed", f"{then['seed']}, where this one has {now['seed']}")]
        if len(record.identities) != self.engine.replicas.count or self.after:
            return found
        must_be_same = (
            then["random"] == now["random"] or record.id in VISITED[self.folder.path] or self.history.has_abandoned
        )
        are_alike = all(math.isclose(a, b, rel_tol=0.1) for a, b in zip(then["scales"], now["scales"], strict=False))
        are_alike = _are_same(then["weights"], now["weights"]) if must_be_same else are_alike
        return found + [Difference("free", "set of starting weights")] * (not are_alike)

    def add(self, fit: Saved, found: list[Difference]) -> None:
        "Note more differences from `fit`. Those that any process has seen count."
        everyones = [each for own in self.engine.replicas.exchange(found) for each in own]
        self.found[fit.record.id] = list(dict.fromkeys([*self.found.get(fit.record.id, ()), *everyones]))

    @property
    def _unfinished(self) -> Saved | None:
        "Return the fit that was trained last, if it has not ended and this model has not gone on from it."
        latest = max(
            self.saved.values(),
            key=lambda each: (not (each.record.start or each.has_ended), each.record.turn, each.number),
            default=None,
        )
        if (
            not latest
            or latest.has_ended
            or self.is_own(latest)
            or _are_same(latest.record.left, self.start["weights"])
        ):
            return None
        return latest

    def _leading_to(self, fit: Saved) -> list[Saved]:
        if fit.record.start is None:
            return [each for each in self.saved.values() if each.number < fit.number]
        before = self.saved.get(fit.record.after[0]) if fit.record.after else None
        return [*self._leading_to(before), before] if before else []

    def accepts(self, fit: Saved) -> bool:
        "Return whether `fit` is this one, for all the differences that have been noted."
        last, allowed = self._unfinished if fit.has_ended else fit, set[str]()
        if self.is_own(fit) or (last and fit.record.id in last.record.visited):
            allowed.add("free")
        if last and (last is fit or (last.has_trained and fit in self._leading_to(last))):
            allowed |= {"rate", "free", *["setting"] * last.record.has_diverged}
        return all(each.weight in allowed for each in self.found[fit.record.id])

    def _own(self) -> list[Saved]:
        "Return the fits that this model may be going through again, the likeliest first."
        history = self.history
        if not history.stop:
            return []
        stopped, earlier = self.saved[history.stop.point[0]], [self.saved[each] for each, _ in history.chain]
        earlier = [each for each in earlier if history.stop.is_error]
        known = [
            weights
            for each in (*earlier, stopped)
            for weights in (each.record.left, (each.record.start or {}).get("weights"))
        ]
        if not any(_are_same(each, self.start["weights"]) for each in known):  # the user has loaded other weights
            return []
        earlier = [each for each in earlier[history.repeated :] if each.has_ended]
        return [*earlier[:1], stopped] if history.repeated else [stopped, *earlier]

    def candidates(self) -> list[Saved]:
        "Return the saved fits that may be this one, the likeliest first."

        def distance(fit: Saved) -> tuple[Any, ...]:
            found, is_visited = self.found[fit.record.id], fit.record.id in VISITED[self.folder.path]
            is_same_start = fit.record.start is not None and _are_same(
                fit.record.start["weights"], self.start["weights"]
            )
            return (
                len(found),
                not is_same_start,
                bool(found and fit.record.start and fit.has_ended),
                is_visited,
                fit.number,
            )

        others = [each for each in self.saved.values() if each.has_trained and not self.is_own(each)]
        return list(filter(self.accepts, self._own() + sorted(others, key=distance)))

    def closest(self) -> Saved | None:
        "Return the saved fit that is most like this one. Raise if that is the unfinished one, or led to it."
        others = [each for each in self.saved.values() if each.has_trained and not self.is_own(each)]
        last = self._unfinished
        waiting = [last, *self._leading_to(last)] if last and last.has_trained else []
        closest = min(
            others, key=lambda each: (len(self.found[each.record.id]), each not in waiting, -each.number), default=None
        )
        if last and closest and closest in waiting and (found := self.found[closest.record.id]):
            worst = min(found, key=lambda each: each.weight in ("rate", "free"))
            raise ValueError(
                f"{self.folder.path} holds a run with {worst}, and its fit {last.number} is unfinished. Nothing has "
                f"been overwritten. To resume it, undo that change{_ADVICE.get(worst.topic, '')}. To start a new run, "
                "give Resumable another name, or delete that folder."
                + f" If the difference does not matter, delete fit{closest.number}-record.pt there."
                * (
                    closest.record.start is not None
                    and worst.topic not in (*outline_of(self.engine, None), "base model")
                )
            )
        return closest

    def new_number(self) -> int:
        "Return the number for a fit that trains afresh, which is the last fit's if that has saved no update."
        last = next((each for each in self.saved.values() if each.number == self._highest), None)
        is_spare = (
            last
            and not last.has_trained
            and last.record.id not in dict(filter(None, [*self.history.chain, self.after]))
        )
        return self._highest + (not is_spare)


_SEED = ": if it comes from a random draw, give that a seed"
_ADVICE = {"base model": _SEED, **dict.fromkeys(DATA, f"{_SEED}, as in RandomSplitter(seed=42)")}
