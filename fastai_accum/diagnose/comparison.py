"""Make a few updates in a dry run, and keep their gradients"""

import functools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelFitException
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.batch.axes import Axis, RaggedError
from fastai_accum.batch.rows import Batch, cut_rows, join_batches, loaded, micro_batch_sizes, slices
from fastai_accum.core.callback import engine_of
from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batch_size, counting
from fastai_accum.loss.terms import Term, terms_behind
from fastai_accum.measure.dry_run import Collator, DryRun, collated, collator_of
from fastai_accum.utils.fastai_private import STEP, optimized, stock
from fastai_accum.utils.nests import map_leaves, map_tensors, tensors_in
from fastai_accum.utils.snapshot import RandomState
from fastai_accum.utils.torch_private import DisableTorchFunction, as_edges
from fastai_accum.utils.trials import EqualNoise

_STEP = 0.01  # of the weights' length


def _round_otherwise(weights: Iterable[Tensor], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for weight in (each for each in weights if each.is_floating_point()):
        steps = torch.randint(-1, 2, weight.shape, generator=generator, dtype=torch.int8).to(weight)
        weight.data.addcmul_(weight.data, steps, value=torch.finfo(weight.dtype).eps)


def length_of(tensors: Iterable[Tensor]) -> float:
    return math.hypot(
        *(float(tensor.detach().norm()) for tensor in tensors if tensor.is_floating_point() or tensor.is_complex())
    )


class _NotingPrecision(EqualNoise):
    "Adds to `dtypes` the types that the gradient passes through."

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.backward:
            func, kwargs = (
                torch.autograd.backward,
                {"grad_tensors" if key == "gradient" else key: each for key, each in kwargs.items()},
            )
        if func in (torch.autograd.backward, torch.autograd.grad):
            inputs = {"inputs": as_edges(kwargs["inputs"])} if kwargs.get("inputs") else {}
            with self:
                return func(*map(as_edges, args), **kwargs | inputs)
        result = super().call(func, args, kwargs)
        with DisableTorchFunction():
            if isinstance(result, Tensor) and result.requires_grad:
                self._dtypes.add(result.dtype)
        return result


class Update(NamedTuple):
    "One update of a dry run."

    gradient: list[Tensor]  # on the CPU
    batches: list[int]  # that it was made of, by their place in the epoch
    epoch: int


def _batches_in_update(learn: Learner) -> int:
    return engine.update.batches if (engine := engine_of(learn)) and engine.update else 1


class FirstUpdates:
    "The first `count` updates that `learn` would make on `dl` with `callbacks`, if its noise were equal."

    def __init__(
        self,
        learn: Learner,
        callbacks: Sequence[Callback],
        dl: Any,
        count: int = 1,
        steps: Sequence[Update] = (),  # whose gradients move the weights, in place of its own
        notes_terms: bool = False,
        rounding_seed: int
        | None = None,  # to round the weights' last digits otherwise, as other kernels would their sums
    ) -> None:
        self.updates: list[Update] = []  # fewer than `count` if an epoch made none
        self.dtypes = set[torch.dtype]()
        self.route, self.size = "", cast(int | None, None)
        self.engine: Engine | None = None  # if any of our callbacks took part
        self.has_noise = self.is_random = False  # that was made equal, and that could not be
        self.terms: list[Term] = []  # of the latest loss
        self._count, self._steps = count, steps or self.updates
        self._first = self._taken = 0  # the update's first batch, and the batches so far, in the epoch
        with DryRun(learn, callbacks, dl, moves_weights=True) as run:
            self._run, self.warnings = run, run.warnings
            run.replace({"all_batches": self._all_batches, "one_batch": self._one_batch, STEP: self._step})
            if rounding_seed is not None:
                _round_otherwise((each for each in run.before.weights if isinstance(each, nn.Parameter)), rounding_seed)
            run.fit(
                2,
                Callback(after_loss=lambda callback: self._note_terms(callback.learn.loss_grad))
                if notes_terms
                else None,
            )

    def _note_terms(self, loss: Tensor) -> None:
        self.terms = (loss.grad_fn and terms_behind(loss.grad_fn)) or []

    def _all_batches(self, twin: Any) -> None:
        if twin.epoch and not self.updates:
            raise CancelFitException
        twin.n_iter, self._first, self._taken = len(twin.dl), 0, 0
        for index, batch in enumerate(twin.dl):
            twin.one_batch(index, batch)

    def _one_batch(self, twin: Any, index: int, batch: Any) -> None:
        random_state, noise = RandomState(), _NotingPrecision(self.dtypes)
        try:
            with noise:
                stock(twin, "one_batch")(index, batch)
            self._taken += _batches_in_update(twin)
        finally:
            self.has_noise, self.is_random = (
                self.has_noise or noise.draws > 0,
                self.is_random or random_state.has_moved(),
            )

    def _step(self, twin: Any) -> None:
        parameters, end = optimized(twin.opt), self._taken + _batches_in_update(twin)
        gradient = [
            (torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).to("cpu", copy=True) for p in parameters
        ]
        self.updates.append(Update(gradient, [*range(self._first, end)], twin.epoch))
        self._first, self.engine = end, engine_of(twin)
        if self.engine:
            self.route, self.size = self.engine.router.route, self.engine.splitter.sizing.size
        if len(self.updates) == self._count:
            raise CancelFitException
        step = self._steps[len(self.updates) - 1].gradient
        if 0 < (length := length_of(step)) < math.inf:
            rate = _STEP * (length_of(parameters) or 1) / length
            self._run.before.keep_weights(others=parameters)  # those that were lazy
            for parameter, part in zip(parameters, step, strict=True):
                if parameter.is_floating_point() or parameter.is_complex():  # not a quantised one
                    parameter.data.sub_(part.to(parameter.device), alpha=rate)


class Epoch(ABC):
    "One epoch of `dl`, from which any batches can be had again, alone or as one large batch."

    def __init__(self, dl: Any, sizes: list[int] | None, ignore_index: int) -> None:
        self.dl, self.sizes = dl, sizes  # of the batches, if the loader tells them
        self.is_ragged = self.is_random = self.is_joined = False  # the last, if the collator did not make them
        self._ignore_index = ignore_index
        self._made: dict[tuple[int, ...], Any] = {}

    @abstractmethod
    def _make(self, indices: Sequence[int]) -> Any:
        "Return one batch with the samples of the batches at these `indices`."

    @abstractmethod
    def in_pieces(self, indices: Sequence[int], size: int) -> list[Any]:
        "Return the samples of the batches at these `indices`, in batches of another `size`."

    def has(self, index: int) -> bool:
        "Return whether there is a batch at `index`. A stream may be shorter than it says."
        return index < len(self.sizes or ())

    def batch(self, indices: Sequence[int]) -> Any:
        if (key := tuple(indices)) not in self._made:
            self._made[key] = map_tensors(Tensor.cpu, self._make(indices))
        return map_tensors(torch.clone, self._made[key])  # a callback or the model may change it in place

    def in_other_order(self, batch: Any, seed: int) -> Any:
        "Return `batch` with its samples shuffled, if every part of it has a row for each sample."
        whole = loaded(batch)
        if not whole.is_plain:
            return batch
        shuffled = whole.take(random.Random(seed).sample(range(whole.samples), whole.samples))
        return *shuffled.xb, *shuffled.yb

    def samples(self, indices: Sequence[int]) -> int:
        return sum(self.sizes[index] if self.sizes else self._read(index).samples for index in indices)

    def _read(self, index: int) -> Batch:
        return loaded(self.batch([index]), self.sizes[index] if self.sizes else None)

    def _joined(self, indices: Sequence[int]) -> Any:
        "Return the batches at these `indices` side by side, padded on the right if they differ in length."
        batches = list(map(self._read, indices))
        try:
            whole = join_batches(batches)
        except RaggedError:
            whole = join_batches([self._padded(batch, batches) for batch in batches])
        return *whole.xb, *whole.yb

    def _padded(self, batch: Batch, others: list[Batch]) -> Batch:
        def pad(value: int, axis: Axis, leaf: Any, *alike: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            gaps = [
                max(each.shape[d] for each in alike) - leaf.shape[d] if d != axis.dim else 0 for d in range(leaf.ndim)
            ]
            return F.pad(leaf, [side for gap in reversed(gaps) for side in (0, gap)], value=value)

        self.is_ragged = True
        xb = map_leaves(partial(pad, 0), batch.axes[0], batch.xb, *(other.xb for other in others))
        yb = map_leaves(partial(pad, self._ignore_index), batch.axes[1], batch.yb, *(other.yb for other in others))
        return batch.with_data((xb, yb, []), batch.samples)


class _Collated(Epoch):
    def __init__(self, dl: Any, collator: Collator, ignore_index: int) -> None:
        groups = collator.groups()
        super().__init__(dl, list(map(len, groups)), ignore_index)
        self._items = functools.cache(lambda index: list(map(collator.load, groups[index])))
        self._collated = partial(collated, collator)

    def _make(self, indices: Sequence[int]) -> Any:
        if len(indices) == 1:
            return self._collated(self._items(indices[0]))[0]
        try:
            batch, is_random = self._collated([item for index in indices for item in self._items(index)])
        except RuntimeError:  # its batches differ in length, and it does not pad
            self.is_joined = True
            return self._joined(indices)
        shapes = {
            tuple(tensor.shape[1:] for tensor in tensors_in(each))
            for each in (batch, *(self.batch([i]) for i in indices))
        }
        self.is_ragged |= len(shapes) > 1 and len(set(map(len, shapes))) == 1
        if is_random and len(shapes) == 1:  # the augmentation that the small batches got
            return self._joined(indices)
        self.is_random |= is_random
        return batch

    def in_pieces(self, indices: Sequence[int], size: int) -> list[Any]:
        items = [item for index in indices for item in self._items(index)]
        return [self._collated(items[rows])[0] for rows in slices(micro_batch_sizes(len(items), size))]


class _Taped(Epoch):
    def __init__(self, dl: Any, ignore_index: int) -> None:
        with counting(dl) as told:
            super().__init__(
                dl, [told(index) or 0 for index in range(len(dl))] if batch_size(dl) else None, ignore_index
            )
        self._remaining, self._tape = iter(dl), list[Any]()

    def has(self, index: int) -> bool:
        self._tape += islice(self._remaining, max(0, index + 1 - len(self._tape)))
        return index < len(self._tape)

    def _make(self, indices: Sequence[int]) -> Any:
        if len(indices) == 1:
            return self._tape[indices[0]]
        self.is_joined = True
        return self._joined(indices)

    def in_pieces(self, indices: Sequence[int], size: int) -> list[Any]:
        whole = loaded(self.batch(indices), self.samples(indices))
        return [(*each.xb, *each.yb) for each in cut_rows(whole, size)]


def epoch_of(dl: Any, ignore_index: int) -> Epoch:
    "Return an epoch of `dl`. This moves the random state, and a torch loader's generator."
    if collator := collator_of(dl):
        return _Collated(dl, collator, ignore_index)
    return _Taped(dl.new() if isinstance(dl, DataLoader) else dl, ignore_index)


class Reloaded:
    "A loader with one batch for each of the `groups` of an epoch's batches."

    def __init__(self, epoch: Epoch, groups: Sequence[Sequence[int]], order_seed: int | None = None) -> None:
        self._epoch, self._groups, self._seed = epoch, groups, order_seed
        self.batch_size = batch_size(epoch.dl) if all(len(group) == 1 for group in groups) else None
        self.batch_sampler = [range(epoch.samples(group)) for group in groups] if epoch.sizes else None
        self.sampler = range(sum(epoch.sizes or ()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._epoch.dl, name)

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Any]:
        for group in self._groups:
            if not self._epoch.has(group[-1]):
                return
            batch = self._epoch.batch(group)
            yield batch if self._seed is None else self._epoch.in_other_order(batch, self._seed)
