"""See who reads or writes a weight, by the operations that really run"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.nests import operands
from fastai_accum.utils.torch_private import DisableTorchFunction, TorchDispatchMode, written_arguments


class WeightWatch(TorchDispatchMode):
    "While entered, this tells `on_read` and `on_write` of each of the `weights` that an operation is about to use."

    supports_higher_order_operators = True

    def __init__(
        self,
        weights: Iterable[Tensor],
        on_read: Callable[[Tensor], None] = noop,
        on_write: Callable[[Tensor], None] = noop,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_read, self._on_write = on_read, on_write
        self._weights: dict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
        for weight in operands(weights):
            self._weights[weight.untyped_storage()].append(weight)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled block would run eagerly

    def _among(self, values: Iterable[Any]) -> list[Tensor]:
        return [weight for each in operands(values) for weight in self._weights.get(each.untyped_storage(), ())]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(issubclass(cls, Deferred) for cls in types):  # what it computes comes here again
            return NotImplemented
        if not getattr(func, "is_view", True):
            with DisableTorchFunction():
                for weight in self._among([*args, *kwargs.values()]):
                    self._on_read(weight)
                if written := written_arguments(func):
                    for weight in self._among(args[at] if at < len(args) else kwargs.get(key) for at, key in written):
                        self._on_write(weight)
        return func(*args, **kwargs)
