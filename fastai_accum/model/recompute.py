"""`torch.utils.checkpoint`, made safe for state and in-place changes"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fastai_accum.utils.attributes import is_opaque
from fastai_accum.utils.deferred import glimpse
from fastai_accum.utils.devices import active_autocasts, autocasts
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.nests import is_dense, leaves_in, map_tensors, tensors_in
from fastai_accum.utils.snapshot import Snapshot, leaving_no_trace
from fastai_accum.utils.tolerances import Precision, tolerance, wide_dtype
from fastai_accum.utils.torch_private import DisableTorchFunction, is_transforming, version
from fastai_accum.utils.trials import is_due, runs_plainly


def checksum(nest: Any) -> Tensor:
    "A number that tells one run's results from another's, left on their device."
    with DisableTorchFunction(), torch.no_grad():
        dense = [each for each in map(glimpse, tensors_in(nest)) if is_dense(each) and not each.is_meta]
        wide = [each if each.is_floating_point() or each.is_complex() else each.float() for each in dense]
        lengths = [
            torch.linalg.vector_norm(each.as_subclass(Tensor), 1, dtype=wide_dtype(each)).float() for each in wide
        ]
        return torch.stack([each.to(lengths[0].device) for each in lengths]) if lengths else torch.zeros(0)


def are_alike(first: Tensor, second: Tensor, dtypes: Iterable[Precision]) -> bool:
    "Return whether two checksums differ only by rounding. A GPU's kernels may add in another order each time."
    allowed = 10 * tolerance(torch.float32, *dtypes).loss
    return first.shape == second.shape and torch.allclose(first, second, rtol=allowed, atol=0, equal_nan=True)


class NotRepeatable(Refusal):
    "A module, or a step, gives another result each time that it is run."

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} gave a different result when it was run again on the same samples, so its gradient would be "
            "wrong. It has a random generator or state outside its modules. Use the global generator of torch, NumPy "
            "or Python, and keep state with register_buffer."
        )


def _saved_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


_MOST_OBJECTS = 1024


def _objects_in(arguments: Any) -> list[Any]:
    "Return the `arguments` that may keep state, with the lists and the objects that they hold."
    pending, found = [leaf for leaf in leaves_in(arguments) if is_opaque(leaf)], dict[int, Any]()
    while pending and len(found) < _MOST_OBJECTS:
        if id(each := pending.pop(0)) not in found:
            found[id(each)] = each
            held = each if isinstance(each, list) else vars(each).values()
            pending += [item for item in held if isinstance(item, list) or is_opaque(item)]
    return list(found.values())


class Recomputed:
    "Calls a function without keeping its activations. One instance serves all calls from one place."

    def __init__(self, modules: Sequence[nn.Module], compares_always: bool = False) -> None:
        self.modules, self._compares_always = modules, compares_always
        self._calls = 0
        self._is_random = False  # RReLU saves its noise before drawing it, so a run must not stop at its last save
        self._changes_inputs = True  # until a first call shows otherwise

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or is_transforming() or runs_plainly():
            return function(*args, **kwargs)
        tensors, copies_inputs = tensors_in((args, kwargs)), self._changes_inputs
        objects, casts = _objects_in((args, kwargs)), active_autocasts()
        start, versions = Snapshot(*self.modules, arguments=objects), list(map(version, tensors))
        # The first run gets the caller's own tensors, so that the caller sees any change to them as before.
        first_run, self._calls = [(args, kwargs)], self._calls + 1
        compares, expected = self._compares_always or is_due(self._calls), list[Tensor]()
        saved = map_tensors(_saved_copy if copies_inputs else lambda tensor: tensor, (args, kwargs))
        saved_versions = list(map(version, tensors_in(saved)))

        def run() -> Any:
            if first_run:
                positional, named = first_run.pop()
                return function(*positional, **named)
            if saved_versions != list(map(version, tensors_in(saved))):
                raise RuntimeError(
                    "The input of a checkpointed module was later changed in place, so the module cannot be "
                    "recomputed. Write x = x + y instead of x += y, or set inplace=False."
                )
            # torch's own autocast would go by the arguments, and take none for CUDA.
            with leaving_no_trace(*self.modules, arguments=objects), autocasts(casts):
                start.restore()
                positional, named = map_tensors(torch.clone, saved) if copies_inputs else saved
                again = function(*positional, **named)
                dtypes = [*casts.values(), *(each.dtype for each in tensors_in(again))]
                if compares and not are_alike(expected[0], checksum(again), dtypes):
                    name = "A step of unroll" if self._compares_always else type(self.modules[0]).__name__
                    raise NotRepeatable(name)
                return again

        with set_checkpoint_early_stop(not (compares or self._is_random)):
            result = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        if compares:
            expected.append(checksum(result))
            self._is_random |= start.has_drawn()
        self._changes_inputs = versions != list(map(version, tensors))
        if copies_inputs and not self._changes_inputs:
            saved, saved_versions, copies_inputs = (args, kwargs), versions, False
        return result
