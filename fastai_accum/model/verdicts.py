"""Remember each module's test for as long as the module lives, and test again when it takes a new path"""

from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fastai_accum.model.examination import Verdict
from fastai_accum.utils.torch_private import module_settings

_SETTINGS: set[type] = {bool, int, float, str, type(None)}
_AT_ONCE = 4  # new paths that are each tested. After that, the tests get rarer


class Tested:
    "The verdict on one module with one set of settings, and the paths that it covers."

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self._paths: set[int] = set()  # each is the number of autograd nodes that a piece has made
        self._tests = self._pieces = 0

    def wants_test(self, path: int) -> bool:
        "Take note of a real piece's path, and return whether the module must be tested on it."
        self._pieces += 1
        if path in self._paths or (self._tests >= _AT_ONCE and self._pieces < 2**self._tests):
            return False
        self._paths.add(path)
        self._tests, self._pieces = self._tests + 1, 0
        return self._tests > 1  # the first test has seen the first path


_TESTED: WeakKeyDictionary[nn.Module, dict[Hashable, Tested]] = WeakKeyDictionary()
_MOST_KEPT = 64


def tested(module: nn.Module, form: Hashable, test: Callable[[], Verdict]) -> Tested:
    "Return what is known of `module` as it is set now, for inputs of this `form`. If nothing is, `test` is called."
    known = _TESTED.setdefault(module, {})
    if (key := (hash(module_settings(module, _SETTINGS)), torch.is_grad_enabled(), form)) not in known:
        if len(known) >= _MOST_KEPT:
            del known[next(iter(known))]
        known[key] = Tested(test())
    return known[key]


def forget_tests(model: nn.Module) -> None:
    "Forget the tests of `model` and of its parts."
    for module in model.modules():
        _TESTED.pop(module, None)
