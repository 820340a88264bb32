"""What a fit needs to go on from an epoch's end, stored with the optimizer"""

from collections.abc import Callable
from typing import Any

from fastai.learner import Learner, SkipToEpoch
from fastai.optimizer import Lookahead, OptimWrapper

from fastai_accum.core.parameters import state_of
from fastai_accum.utils.fastai_private import first_epoch, optimized

_KEY, _FORMAT = "fastai_accum", 1


def _places(opt: Any) -> list[dict[Any, Any]]:
    "Return the dictionaries that may hold the bookmark, starting with the one where it belongs."
    inner = opt.opt if isinstance(opt, Lookahead) else opt
    if isinstance(inner, OptimWrapper):
        return [inner.opt.state]
    return [state_of(inner, parameter) for parameter in optimized(inner)]


class Bookmark:
    "Gathers the state of a fit's parts after each epoch, and hands it back to a fit with that `start_epoch`."

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.start_epoch = max((first_epoch(cb) for cb in learn.cbs if isinstance(cb, SkipToEpoch)), default=0)
        if self.start_epoch % 1:
            raise ValueError(
                f"start_epoch must be a whole number, not {self.start_epoch}: fastai would skip the whole of that "
                "epoch. To resume in the middle of one, use Resumable(name)."
            )
        self._describers: dict[str, Callable[[], Any]] = {}
        self._found: dict[str, Any] = {}

    def read(self) -> None:
        stored = next((place[_KEY] for place in _places(self.learn.opt) if _KEY in place), None)
        if stored is not None and self.start_epoch and stored["format"] > _FORMAT:
            raise ValueError("The optimizer's state is from a newer version of fastai_accum. Upgrade to resume.")
        if stored is not None and stored["epochs"] == self.start_epoch:
            self._found = stored["parts"]

    def keep(self, name: str, describe: Callable[[], Any]) -> Any:
        "Have `describe()` stored from now on. Returns what it gave before `start_epoch`, or None."
        while name in self._describers:  # a second callback of one kind
            name += "+"
        self._describers[name] = describe
        return self._found.get(name)

    def describe(self) -> dict[str, Any]:
        return {name: describe() for name, describe in self._describers.items()}

    def resume(self, parts: dict[str, Any]) -> None:
        "Take the `parts` from a checkpoint, and not from the optimizer's state."
        self._found = parts

    def write(self) -> None:
        places = _places(self.learn.opt)
        for place in places:
            place.pop(_KEY, None)
        places[0][_KEY] = {"format": _FORMAT, "epochs": self.learn.epoch + 1, "parts": self.describe()}
