"""Run a module on a few samples, with its noise off, and leave no trace"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastai_accum.batch.rows import Batch
from fastai_accum.loss.terms import counts_of
from fastai_accum.model.norms import Norms, batchnorm_layers, forward_with, uses_batch_statistics
from fastai_accum.model.recurrent import recurrent_cores
from fastai_accum.model.sums import hooks_held_back
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.deferred import Deferred, glimpse
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.nests import is_dense, leaves_in, map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import (
    WITH_GATHERED_PARAMETERS,
    WITH_MOVING_PARAMETERS,
    Place,
    RandomState,
    Snapshot,
    digest,
    leaving_no_trace,
    value_at,
)
from fastai_accum.utils.torch_private import (
    DisableTorchFunction,
    as_edges,
    is_in_place,
    is_sharded,
    lengths_of,
    registries,
    version,
)
from fastai_accum.utils.trials import SMALL, EqualNoise, SavedTensors, is_random, own_graph, trial_mode

_LOOKUPS = F.embedding, F.embedding_bag


def _address(tensor: Tensor) -> int:
    with DisableTorchFunction():
        is_plain = tensor.layout == torch.strided and not isinstance(tensor, Deferred)
        return tensor.untyped_storage().data_ptr() if is_plain else 0


class ParameterGuard(EqualNoise):
    "While it is entered, this makes noise equal, and copies any parameter of `model` before it is written to."

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        modules = [module for module in model.modules() if module not in WITH_GATHERED_PARAMETERS]
        self._places = {
            (module, name): (parameter, parameter.data)
            for module in modules
            for name, parameter in registries(module)[0].items()
            if parameter is not None and not is_lazy(parameter)
        }
        self._by_address = {_address(data): data for _, data in self._places.values()}
        self._copies: dict[int, Tensor] = {}
        self._looked_up: set[int] = set()
        self._plain: set[Any] = set()  # the functions that neither draw nor write
        self.counts_tokens = False  # whether an embedding scales its gradient by how often the batch has each token
        self.keeps_noise = False

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in self._plain and kwargs.get("out") is None:  # most calls, so this is kept quick
            return func(*args, **kwargs)
        name, written = getattr(func, "__name__", ""), [kwargs.get("out")]
        if name == "backward":
            raise RuntimeError("a trial must not go backward")
        if func in _LOOKUPS:
            self.counts_tokens |= bool(kwargs.get("scale_grad_by_freq") and args[1].requires_grad)
            if kwargs.get("max_norm") is not None:  # it shortens each row once, in any order
                written.append(args[1])
                self._looked_up.add(_address(args[1]))
        elif is_in_place(name):
            written += args[:1]
        elif not is_random(func):
            self._plain.add(func)
        for address in set(map(_address, tensors_in(written))) & self._by_address.keys() - self._copies.keys():
            self._copies[address] = self._by_address[address].clone()
        return func(*args, **kwargs) if self.keeps_noise else super().call(func, args, kwargs)

    def changed(self) -> set[Place]:
        "Return the parameters that have been written to, or been given other memory."
        written = self._copies.keys() - self._looked_up
        return {
            place
            for place, (parameter, data) in self._places.items()
            if (address := _address(data)) in written
            or value_at(place) is not parameter
            or _address(parameter) != address
        }

    def restore(self) -> None:
        for place in self.changed():
            parameter, data = self._places[place]
            parameter.data = data
        for address, values in self._copies.items():
            self._by_address[address].copy_(values)
        self._copies.clear()


class Run(NamedTuple):
    "What one call of a module did."

    batch: Batch
    output: Any  # with a few of the features of each large tensor
    sizes: list[float]  # the bytes of each of its leaves; infinite for one that is deferred
    counts: list[Any]  # what each leaf that is a number divides by; empty without a graph, and None if that is unclear
    gradients: list[Tensor] | None  # of a few small parameters, and then of the inputs
    state: dict[Place, Hashable]  # the digests of all that it changed
    saved_bytes: int
    is_random: bool
    changes_inputs: bool
    returns_leaf: bool  # that is no parameter and needs a gradient, as for a derivative in the loss
    has_vocabulary: bool


_FEATURES, _VOCABULARY = 256, 1000


def _thinned(tensor: Tensor) -> Tensor:
    "Return a copy of `tensor` with only some of its classes. Whole logits would outweigh a micro-batch."
    plain = glimpse(tensor).detach().as_subclass(Tensor)
    plain = plain.to_dense() if plain.is_sparse else plain
    is_wide = plain.ndim > 1 and plain.shape[-1] >= _VOCABULARY
    return (plain[..., :: plain.shape[-1] // _FEATURES] if is_wide else plain).clone()


@contextmanager
def _without_zeros(module: nn.Module) -> Iterator[None]:
    "Give the weights that are all zero another value for the block, since they hide what lies behind them."
    floats = [each for each in module.parameters() if not is_lazy(each) and each.is_floating_point() and each.numel()]
    floats *= not any(map(is_sharded, floats))  # the other processes compute with our shards
    # A single number that is not trained is more likely a flag than a gate. A large matrix shows by its first row.
    floats = [each for each in floats if each.requires_grad or each.numel() > 1]
    firsts = lengths_of([each.data[0] if each.ndim > 1 else each.data for each in floats]) if floats else []
    zeros = [each for each, first in zip(floats, firsts, strict=True) if not first and not each.data.any()]
    try:
        for parameter in zeros:
            parameter.data.fill_(0.1)
        yield
    finally:
        for parameter in zeros:
            parameter.data.zero_()


class Trial:
    "While it is entered, this can run `call`, which calls `module`, any number of times from the same state."

    def __init__(self, module: nn.Module, call: Callable[[Any], Any], norms: Norms) -> None:
        self.module, self._call, self.norms = module, call, norms
        self.norms_take_rows: list[bool] = []  # for each call of a BatchNorm layer, whether its input had 2 dimensions
        self.must_save = False  # for a model that takes gradients of its own

    @contextmanager
    def prepared(self, batch: Batch) -> Iterator["Trial"]:
        module = self.module
        with ExitStack() as stack:
            stack.enter_context(own_graph())
            self._initialise(batch)
            stack.enter_context(leaving_no_trace(module))
            for layer in filter(uses_batch_statistics, batchnorm_layers(module).values()):
                if self.norms.covers(layer):
                    stack.enter_context(
                        swapped(layer, forward=partial(forward_with, layer, partial(self._normalise, layer)))
                    )
            stack.enter_context(_without_zeros(module))
            self._start, self.guard = Snapshot(module), ParameterGuard(module)
            stack.callback(self.guard.restore)
            trained = [each for each in module.parameters() if each.requires_grad and not is_lazy(each)]
            # Only small ones, since comparing their gradients makes several copies of each.
            by_size, first = sorted(trained, key=Tensor.numel), [x for x in trained if x.numel() < 2**16][:1]
            self._small = list(dict.fromkeys([*by_size[:1], *(x for x in by_size[:4] if x.numel() < 2**16), *first]))
            self.spare = max(SMALL, bytes_in(each for each in trained if each.grad is None))  # gradients will take it
            yield self

    def _normalise(self, layer: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        "BatchNorm's statistics are seen to elsewhere, so here it treats each sample by itself."
        if not self.norms.is_asked_for(layer):
            self.norms_take_rows.append(x.ndim == 2)
        if layer.running_mean is None:
            return x.clone()
        return F.batch_norm(x, layer.running_mean, layer.running_var, weight, bias, eps=layer.eps)

    def _initialise(self, batch: Batch) -> None:
        "Lazy layers must get their real weights, which they would not under `EqualNoise`."
        lazy = [layer for layer in self.module.modules() if isinstance(layer, nn.modules.lazy.LazyModuleMixin)]
        if lazy:
            with leaving_no_trace(self.module), torch.no_grad(), ExitStack() as stack:
                for layer in [*lazy, *batchnorm_layers(self.module).values()]:
                    stack.enter_context(swapped(layer, training=False))
                self._call(map_tensors(torch.clone, batch.xb))

    def start_again(self) -> None:
        self.guard.restore()
        self._start.restore()

    def run(self, batch: Batch, room: float = 0, goes_on: bool = False) -> Run:
        "Run `batch`, and go backward if its graph fits into `room`. The state is reset, unless it `goes_on`."
        if not goes_on:
            self.start_again()
        for core in (cores := recurrent_cores(self.module)):
            core.reset()
        leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), batch.xb)
        xb, random_state = map_tensors(torch.clone, leaves), RandomState()
        given, draws = [(each, version(each)) for each in tensors_in(xb)], self.guard.draws
        saved = SavedTensors(math.inf, math.inf) if self.must_save else SavedTensors(room, min(room, self.spare))
        torch.clear_autocast_cache()
        with trial_mode(saved):
            with self.guard:
                output = self._call(xb)
            with DisableTorchFunction():
                tensors, own = tensors_in(output), leaves_in(output)
                sizes = [math.inf if isinstance(x, Deferred) else bytes_in(tensors_in(x)) for x in own]
                counts = [counts_of(x) if isinstance(x, Tensor) and not x.ndim and x.grad_fn else [] for x in own]
                thinned = map_tensors(_thinned, output)
                returns_leaf = any(type(each) is Tensor and each.is_leaf and each.requires_grad for each in tensors)
                has_vocabulary = any(each.ndim > 1 and each.shape[-1] >= _VOCABULARY for each in tensors)
                inputs = [each for each in tensors_in(leaves) if each.requires_grad]
                gradients = self._gradients(tensors, inputs) if room and saved.are_kept else None
        is_random = random_state.has_moved() or self.guard.draws > draws
        random_state.restore()
        written = self.guard.changed()
        WITH_MOVING_PARAMETERS.update(module for module, _ in written)
        changed = (self._start.changed() | written) - {(core, name) for core in cores for name in ("hidden", "bs")}
        changes_inputs = [(id(x), count) for x, count in given] != [(id(x), version(x)) for x in tensors_in(xb)]
        return Run(
            batch, thinned, sizes, counts, gradients, {place: digest(value_at(place)) for place in changed},
            0 if saved.are_recomputed else saved.nbytes, is_random, changes_inputs,
            returns_leaf, has_vocabulary,
        )  # fmt: skip

    def _gradients(self, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor] | None:
        "Return a few gradients of the model's own loss, or else of a sum to which each sample adds its own part."
        live = [
            each for each in outputs if each.grad_fn is not None and not isinstance(each, Deferred) and is_dense(each)
        ]
        live, wanted = [each for each in live if not each.ndim][:1] or live, [*self._small, *inputs]
        seeds = [each.detach().abs().add_(1).reciprocal_() if each.ndim else torch.ones_like(each) for each in live]
        # A reentrant checkpoint, or a layer without a derivative, refuses. Then only the forward pass is compared.
        with (
            suppress(RuntimeError),
            hooks_held_back(self._small),
            torch.autocast(device_of(self.module).type, enabled=False),
        ):
            found = torch.autograd.grad(as_edges(live), as_edges(wanted), seeds, allow_unused=True) if live else None
            pairs = zip(wanted, found, strict=True) if found else ()
            return [torch.zeros_like(x) if g is None else g.to_dense() for x, g in pairs] or None
        return None
