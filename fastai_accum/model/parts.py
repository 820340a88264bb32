"""Put a splitter in the place of the calls of a model's parts"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from fastai_accum.loss.recording import unrecorded
from fastai_accum.model.splitter import Splitter
from fastai_accum.utils.torch_private import CALL_OVERRIDE, is_compiled, is_transforming, own_call


class SplitPart:
    "Stands in for the call of one module. Where that cannot be split, its own parts are."

    def __init__(self, splitter: Splitter, module: nn.Module, call: Callable[..., Any], is_named: bool) -> None:
        self.splitter, self.module, self.call, self._is_named = splitter, module, call, is_named

    def __deepcopy__(self, memo: Any) -> None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.splitter.is_paused or is_transforming():
            return self.call(*args, **kwargs)
        return self._split(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _split(self, args: Any, kwargs: Any) -> Any:
        with unrecorded():
            found = self.splitter.call(self.module, self.call, args, kwargs, self._is_named)
        if found:
            return found[0]
        with splitting_parts(self.splitter, [self.module]) if self._is_named else nullcontext():
            return self.call(*args, **kwargs)


def _parts_of(module: nn.Module) -> Iterator[nn.Module]:
    "Yield the modules inside `module` that have weights, are not compiled, and do not split their calls yet."
    is_closed = (
        is_compiled(module)
        or isinstance(module, torch.jit.ScriptModule)
        or len(getattr(module, "__dict__", {}).get("device_ids") or ()) > 1
    )
    for child in () if is_closed else module.children():
        if next(child.parameters(), None) is not None:
            yield from [child] * (not isinstance(vars(child).get(CALL_OVERRIDE), SplitPart))
            yield from _parts_of(child)


@contextmanager
def splitting(splitter: Splitter, modules: Iterable[nn.Module], are_named: bool = True) -> Iterator[None]:
    "Split the calls of the `modules` within the block. torch leaves the attribute out of a module's copies."
    spaces = [
        (vars(each), vars(each).get(CALL_OVERRIDE), SplitPart(splitter, each, own_call(each), are_named))
        for each in modules
    ]
    try:
        for space, _, part in spaces:
            space[CALL_OVERRIDE] = part
        yield
    finally:
        for space, before, _ in spaces:
            space.pop(CALL_OVERRIDE, None)
            space.update({CALL_OVERRIDE: before} if before else {})


def splitting_parts(splitter: Splitter, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    "Return a context in which all that lies inside the `modules` splits its calls, where it gets a large batch."
    return splitting(splitter, dict.fromkeys(part for module in modules for part in _parts_of(module)), are_named=False)
