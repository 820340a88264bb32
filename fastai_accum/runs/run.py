"""Take a fit's place in the folder, write its checkpoints, and keep its record up to date"""

from dataclasses import replace
from typing import Any, NamedTuple

from fastai_accum.core.engine import Engine
from fastai_accum.runs.folder import Folder, Name
from fastai_accum.runs.identity import (
    CALLBACKS,
    DATA,
    Label,
    differing,
    identity_of,
    label_of_place,
    outline_of,
    replaced,
    set_up_of,
)
from fastai_accum.runs.known_batch import compare_results, outputs_on, unsaved_parts
from fastai_accum.runs.matching import CACHES, VISITED, Matching, Record, Saved, Stop, weights_summary
from fastai_accum.runs.objects import Objects, by_name, is_users, with_repeats, without_repeats
from fastai_accum.runs.state import Weights, describe_optimizer, given_settings
from fastai_accum.runs.stopping import Divergence
from fastai_accum.runs.values import encode, fingerprint
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.messages import plural

State = tuple[dict[str, Any], dict[str, Any]]  # what all processes share, less the weights, and what is one's own


class Checkpoint(NamedTuple):
    "What a fit goes on from."

    name: Name
    shared: dict[str, Any]  # empty for a finished fit whose learner has moved on from its weights
    own: dict[str, Any]  # this process's
    processes: int  # that wrote it
    stop: Stop | None  # if this very learner has stopped in the fit
    has_sure_batches: bool  # whether its loader is known to give the same batches again


class Run:
    "A fit's dealings with its `folder`. Make it before any event of the fit."

    def __init__(self, engine: Engine, folder: Folder, length: int | None) -> None:
        self.engine, self.folder, self._length = engine, folder, length
        self.weights, self.objects = Weights(engine), Objects(engine.learn)
        self._identity, self._first_set_up = identity_of(engine, length), set_up_of(engine.learn)
        self._matching = Matching(engine, folder, self._identity, self.weights)
        self.fit: Saved | None = None  # until `choose`
        self.newest: Name | None = None  # of its checkpoints
        self.set_up = self._first_set_up  # until `begin`
        self.settings, self._outline = given_settings(engine.learn), outline_of(engine, length)
        self.divergence = Divergence(0)
        self._room: float | None = None  # that a budget leaves between two updates
        if not self._matching.candidates():
            self._matching.closest()

    @property
    def known(self) -> dict[str, Any]:
        "Return the known batch of this fit, which its record holds."
        assert self.fit is not None
        return self.fit.record.known

    def say(self, news: str) -> None:
        if not self.engine.replicas.rank:
            print(f"Resumable({self.folder.path.name!r}): {news}")

    def choose(self) -> Checkpoint | None:
        "Find the saved fit that this one is, and return its checkpoint. None means to train from the start."
        matching = self._matching
        for fit in matching.candidates():
            found, is_own, repeats = self.folder.newest(fit.usable), matching.is_own(fit), False
            if not found or not (found[0].updates or is_own):
                self._start_afresh(fit.number)
                return None
            if not (
                is_own and matching.history.stop and matching.history.stop.last_set_up == set_up_of(self.engine.learn)
            ):
                more, repeats = compare_results(
                    self.engine, fit.record.known, found[1], None if is_own else self.weights
                )
                matching.add(fit, more)
            if matching.accepts(fit):
                return self._go_on(fit, *found, repeats)
        closest, number = matching.closest(), matching.new_number()
        if closest and (differences := matching.found[closest.record.id]):
            self.say(
                f"fit {closest.number} had {differences[0]}, so this one trains afresh as fit {number}. "
                "The old files are kept."
            )
        self._start_afresh(number)
        return None

    def _new_record(self) -> Record:
        matching, path = self._matching, self.folder.path
        return Record(
            self.engine.replicas.exchange(self._identity),
            {},
            matching.start,
            matching.after,
            turn=1 + max((each.record.turn for each in matching.saved.values()), default=0),
            visited=list(VISITED[path]),
            state=list(matching.history.state | CACHES[path]),
        )

    def _start_afresh(self, number: int) -> None:
        self.fit = Saved(number, self._new_record(), [])
        self._matching.history.leave_stop()

    def _go_on(self, fit: Saved, name: Name, contents: dict[str, Any], repeats: bool) -> Checkpoint:
        matching, old, new, owns = self._matching, fit.record, self._new_record(), contents["own"]
        stop, is_own, shared = matching.history.stop, matching.is_own(fit), contents["shared"]
        if other := is_own and self.weights.difference(shared["weights"]):
            if not name.is_end:
                raise ValueError(
                    f"This learner has changed since {name} ({other}). Build it again, and run the same fit to resume."
                )
            shared = {}
        if old.start is None:  # from now on it is known by more than its order
            fit = fit._replace(record=replace(new, id=old.id, weights=old.weights, turn=new.turn * (not name.is_end)))
        elif not name.is_end:
            identities = old.identities if is_own else new.identities
            identities = [
                own | {k: v for k, v in now.items() if k[0] == "rate"}
                for own, now in zip(identities, new.identities, strict=True)
            ]
            fit = fit._replace(
                record=replace(old, identities=identities, turn=new.turn, visited=old.visited + new.visited)
            )
        if fit.record is not old:
            self.folder.write_record(fit.number, vars(fit.record))
        if not is_own:
            matching.history.leave_stop()
        self.fit, self.newest, self.divergence = fit, name, Divergence(name.updates)
        self._outline = contents["shared"]["outline"] | {"number of processes": self.engine.replicas.count}
        others = [each for each in matching.found[old.id] if each.topic != "set of starting weights"]
        state = (
            "had already finished, so it is skipped"
            if name.is_end
            else f"resumes after {plural(name.updates, 'update')}"
        )
        why = ", before it diverged" * (old.has_diverged and not name.is_end)
        self.say(f"fit {fit.number} {state}{why}." + (f" It had {others[0]}." if others else ""))
        own = owns[self.engine.replicas.rank % len(owns)]
        own["objects"] = with_repeats(own["objects"], owns[0]["objects"])
        return Checkpoint(
            name, shared, own, len(owns), stop if is_own and not name.is_end else None, repeats and not others
        )

    def begin(self, found: Checkpoint | None) -> None:
        "Take the learner as it is before the first epoch for what the script builds, less what it owes to a stop."
        learn, stop = self.engine.learn, found and found.stop
        self.objects.begin()
        self.set_up = set_up_of(learn) | (stop.first_set_up if stop else {})
        is_edited = found and stop and not found.shared.get("is_model_as_built")
        self._model_as_built = None if is_edited else unsaved_parts(learn.model)

    def describe(self) -> State:
        "Return what all processes share of the optimizer and the set-up, and this process's objects. Both are encoded."
        engine, learn = self.engine, self.engine.learn
        callbacks = {id(each): key for key, each in by_name(learn.cbs).items()}
        shared = {
            "outline": self._outline,
            "settings": {key: fingerprint(each) for key, each in self.settings.items()},
            "changes": [callbacks[id(each)] for each in engine.changes],
            "replaced": replaced(self.set_up, learn),
            "is_model_as_built": unsaved_parts(learn.model) == self._model_as_built,
            "optimizer": describe_optimizer(engine),
        }
        return encode(shared), self.objects.describe()

    def save(self, name: Name, state: State) -> bool:
        "Write a checkpoint of `state` and the model's weights, unless those have diverged. Return whether it is there."
        assert self.fit is not None
        (shared, own), engine, record, objects = state, self.engine, self.fit.record, state[1]["objects"]
        if not all(engine.replicas.exchange(self.weights.are_finite())):
            self.note_divergence()
            engine.warnings.once("not finite", _NOT_FINITE)
            return False
        record.known.update(engine.replicas.exchange({} if engine.replicas.rank else record.known)[0])
        if (sample := record.known.get("sample")) and all(engine.replicas.exchange(shared["is_model_as_built"])):
            shared = shared | {"outputs": outputs_on(sample, engine, {}, self._room)}
        weights, users = self.weights.describe(is_start=not name.updates), by_name(filter(is_users, engine.learn.cbs))
        record.weights, record.fits_any_count = weights | {"changed": {}}, shared["fits_any_count"]
        record.stateful = [each for each in users if each in objects["attributes"] or each in objects["states"]]
        record.good, record.has_diverged = self.divergence.good, self.divergence.is_found
        record.state = list({*record.state, *map(label_of_place, self.objects.touched)})
        own = own | {"objects": without_repeats(objects, engine.replicas)}
        if is_written := self.folder.write(name, shared | {"weights": encode(weights)}, own, vars(record)):
            self.newest, self.divergence.unjudged = name, name.updates
            self.folder.prune(name, Name(name.fit, name.updates if name.is_end else self.divergence.good))
        return is_written

    def note_divergence(self) -> None:
        "Record that the fit is to resume from its last good checkpoint, and not from its newest."
        assert self.fit is not None
        self.fit.record.good, self.fit.record.has_diverged = self.divergence.good, True
        self.folder.write_record(self.fit.number, vars(self.fit.record))

    def after_update(self) -> None:
        "If this is the first update after a checkpoint, judge that one by its loss."
        if self.divergence.unjudged is None or self.fit is None:
            return
        name, self._room = Name(self.fit.number, self.divergence.unjudged), self.engine.splitter.sizing.room()
        self.divergence.judge(float(self.engine.learn.loss.detach()))
        if self.divergence.is_found:
            self.note_divergence()
        elif self.divergence.unjudged is None:
            self.folder.prune(name, name)

    def _changed_labels(self) -> set[Label]:
        "Return what the fit has changed in its own identity, and note those parts that are state."
        assert self.fit is not None
        learn, record, history = self.engine.learn, self.fit.record, self._matching.history
        changed = set(differing(self._identity, identity_of(self.engine, self._length)))
        self.objects.changed()
        if all(part == self._first_set_up.get(name) for name, part in set_up_of(learn).items() if name != CALLBACKS):
            CACHES[self.folder.path] |= {label[1:] for label in changed if label[1] in DATA}
        record.state = list({*record.state, *map(label_of_place, self.objects.touched), *CACHES[self.folder.path]})
        history.state |= set(record.state)
        record.left = weights_summary(learn)
        return changed

    def finish(self, last: State | None) -> bool:
        "End the fit with its `last` state, or with None if it was skipped. Return False if its weights have diverged."
        assert self.fit is not None
        record, history, end = self.fit.record, self._matching.history, Name(self.fit.number)
        had_left = record.left is not None
        self._changed_labels()
        if last and not self.save(end, last) and record.has_diverged:
            return False
        if not last and not had_left:
            self.folder.write_record(self.fit.number, vars(record))
        history.finish((record.id, end.updates))
        VISITED[self.folder.path].add(record.id)
        return True

    def stop(self, updates: int, is_error: bool) -> None:
        "Leave the fit unfinished. After an error the processes may be out of step, so none waits for another here."
        assert self.fit is not None
        record, history = self.fit.record, self._matching.history
        with may_fail(even_for_memory=True):  # the device may be what has failed
            changed, undo, now = self._changed_labels(), self.objects.undo(), set_up_of(self.engine.learn)
            swapped = {name: part for name, part in self.set_up.items() if part != now.get(name)}
            if earlier := history.stop:
                changed, undo = changed | earlier.changed, undo | earlier.undo
            history.stop, history.repeated = Stop((record.id, updates), is_error, changed, undo, swapped, now), 0
            record.good, record.has_diverged = (
                self.divergence.good,
                record.has_diverged or not self.weights.are_finite(),
            )
            self.folder.write_record(self.fit.number, vars(record))
        if not (is_error or record.has_diverged):
            saved = plural(self.newest.updates if self.newest else 0, "update")
            self.say(f"fit {self.fit.number} was cancelled before its end. Run it again, and it resumes after {saved}.")


_NOT_FINITE = (
    "The weights hold NaN or inf, so no checkpoint is written. The last good one is kept. Run the fit again to "
    "resume from it, with a lower learning rate or with GradientClip."
)
