"""A learner to try things on, which leaves the user's as it was"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from fastai.basics import DataLoader
from fastai.callback.core import Callback, CancelTrainException, TrainEvalCallback
from fastai.callback.fp16 import MixedPrecision
from fastai.learner import Learner
from fastai.optimizer import Optimizer
from fastai.torch_core import to_device
from fastcore.basics import chunked, noop
from fastcore.foundation import L
from torch import Tensor, nn

from fastai_accum.core.callback import StageRunner, WindowCallback
from fastai_accum.core.events import LOSS_EVENTS, PER_UPDATE, Events
from fastai_accum.core.loaders import batch_size, for_dry_run
from fastai_accum.loss.stock import loss_modules
from fastai_accum.model.wrappers import is_fully_sharded, passing_through, refuse_unsupported
from fastai_accum.utils.attributes import is_opaque, requiring_grad
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import autocast_dtype, device_of, leave_autocast, training_device
from fastai_accum.utils.fastai_private import (
    BACKWARD,
    CALL_ONE,
    DO_FIT,
    DO_VALIDATION,
    SET_DEVICE,
    STEP,
    WITH_EVENTS,
    optimized,
    stock,
)
from fastai_accum.utils.messages import Warnings
from fastai_accum.utils.snapshot import MOST_BYTES, RandomState, leaving_no_trace
from fastai_accum.utils.torch_private import local_part
from fastai_accum.utils.trials import EqualNoise

_GRADIENT_EVENTS = ("before_train", "before_batch", *LOSS_EVENTS, "after_backward", "before_step")
# The last of them would round the weights to half precision for good.
_LEFT_OUT = (*PER_UPDATE, "DistributedTrainer", "NonNativeMixedPrecision")


def gradient_callbacks(learn: Learner) -> list[Callback]:
    "Return the learner's callbacks, less those that count updates, log, save or distribute."

    def matters(callback: Callback) -> bool:
        is_fetched = not getattr(callback, "remove_on_fetch", False)
        if isinstance(callback, WindowCallback | TrainEvalCallback):
            return is_fetched
        reports = is_a(callback, *_LEFT_OUT) or not is_fetched
        return not reports and any(hasattr(callback, event) for event in _GRADIENT_EVENTS)

    return [callback for callback in learn.cbs if matters(callback)]


def followers(learn: Learner) -> list[Callback]:
    "Return the user's other callbacks that act after a batch or a step, and so may shape the next one."
    handlers = [handler for event in ("after_step", "after_batch") for handler in Events(learn).handlers(event)]
    shaping = gradient_callbacks(learn)
    found = [each.callback for each in handlers if each.is_users and not each.is_per_update]
    return [
        each for each in dict.fromkeys(found) if each not in shaping and not getattr(each, "remove_on_fetch", False)
    ]


def with_own_state(original: Any) -> Any:
    "Return a shallow copy of `original` that has its own containers and small tensors."

    def own(value: Any) -> Any:
        is_small = (
            type(value) in (Tensor, np.ndarray) and getattr(value, "is_leaf", True) and value.nbytes <= MOST_BYTES
        )
        if is_small and not getattr(value, "requires_grad", False):
            return value.clone() if isinstance(value, Tensor) else value.copy()
        return value.copy() if type(value) in (list, dict, set, deque) else value

    twin = copy.copy(original)
    vars(twin).update({name: own(value) for name, value in vars(twin).items()})
    return twin


def held_modules(learn: Learner, callbacks: Iterable[Callback]) -> list[nn.Module]:
    "Return the model, and the modules that the loss and the `callbacks` hold."
    held = [value for each in callbacks if not isinstance(each, WindowCallback) for value in vars(each).values()]
    return [
        learn.model,
        *(each for each in getattr(learn.loss_func, "__dict__", {}).values() if isinstance(each, nn.Module)),
        *loss_modules(learn.loss_func),
        *(each for each in held if isinstance(each, nn.Module)),
    ]


def _copy_callback(callback: Callback) -> Callback:
    twin: Callback = with_own_state(callback)
    vars(twin)["learn"] = None
    for name, value in vars(twin).items():
        if isinstance(value, MethodType) and value.__self__ is callback:  # from Callback(after_loss=f)
            vars(twin)[name] = MethodType(value.__func__, twin)
    if isinstance(twin, MixedPrecision):
        twin.kwargs["init_scale"] = 256.0  # the default is meant to overflow at first
    if is_a(twin, "GANTrainer"):
        vars(twin)["clip"] = None  # it would clamp the user's weights
    return twin


@contextmanager
def _borrowed(learn: Learner, lends_gradients: bool) -> Iterator[list[Tensor]]:
    "Yield the learner's parameters without their gradients, which are put back afterwards."
    modules = [learn.model, *loss_modules(learn.loss_func)]
    parameters = list(
        dict.fromkeys(
            [*(p for module in modules for p in module.parameters()), *(optimized(learn.opt) if learn.opt else [])]
        )
    )
    gradients = [each.grad for each in parameters]
    # Between fits they are zeros, and a second set would cost memory.
    dense = [each for each in gradients if lends_gradients and each is not None and not each.is_sparse]
    lent = {each for each in dense if not local_part(each).any()}
    if not is_fully_sharded(learn.model):
        learn.model.to(training_device(learn))
    device = device_of(learn.model)
    autocast = autocast_dtype(device)
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            requiring_grad({each: each.requires_grad for each in parameters}),
        ):
            for parameter in parameters:
                parameter.grad = parameter.grad if parameter.grad in lent else None
            yield parameters
    finally:
        if autocast is None:
            leave_autocast(device)  # if the run stopped in mid-batch
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.zero_() if gradient is not None and gradient in lent else gradient


@contextmanager
def same_shuffle_afterwards(dl: Any) -> Iterator[None]:
    "Put back the state of a torch loader's own generator when the block ends."
    generators = [getattr(owner, "generator", None) for owner in (dl, getattr(dl, "sampler", None))]
    seeds = [(generator, generator.get_state()) for generator in generators if isinstance(generator, torch.Generator)]
    try:
        yield
    finally:
        for generator, state in seeds:
            generator.set_state(state)


_REPLACED = (
    "all_batches",
    "one_batch",
    CALL_ONE,
    SET_DEVICE,
    DO_FIT,
    BACKWARD,
    STEP,
)  # by another dry run, if this one is inside it


def _cancel_training(_: Callback) -> None:
    raise CancelTrainException


class _Loaders:
    def __init__(self, dls: Any, train: Any, device: torch.device) -> None:
        self._dls, self.train, self.device = dls, train, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dls, name)


class StageOver(Exception):
    "A stage of a dry run has shown what it was run for."


class DryRun:
    "While entered, `twin` is a learner that trains `learn`'s model, with an optimizer that does nothing."

    def __init__(
        self,
        learn: Learner,
        callbacks: Sequence[Callback],
        dl: Any = None,  # in place of the training loader
        lends_gradients: bool = False,  # the zeros that a fit has left, so that a second set costs no memory
        moves_weights: bool = False,
    ) -> None:
        self.learn, self._callbacks, self._dl = learn, callbacks, learn.dls.train if dl is None else dl
        self._lends_gradients, self._moves_weights = lends_gradients, moves_weights
        self.warnings = Warnings(quiet=True)

    def __enter__(self) -> "DryRun":
        learn = self.learn
        refuse_unsupported(learn.model)
        with ExitStack() as stack:
            parameters = stack.enter_context(_borrowed(learn, self._lends_gradients))
            modules = held_modules(learn, self._callbacks)
            self.before = stack.enter_context(leaving_no_trace(*modules))
            if self._moves_weights:
                self.before.keep_weights(*modules, others=parameters)
            stack.enter_context(same_shuffle_afterwards(self._dl))
            stack.enter_context(passing_through(learn.model))
            self.twin = self._copy(parameters)
            stack.callback(vars(self.twin).clear)  # it is in reference cycles, and would hold its tensors for a while
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()
        del self.before

    def _copy(self, parameters: list[Tensor]) -> Any:
        learn, twin = self.learn, cast(Any, copy.copy(self.learn))
        for name, value in list(vars(twin).items()):
            if isinstance(value, Callback | StageRunner) or name in _REPLACED:
                del vars(twin)[name]
        twin.cbs, twin.metrics = L(), []
        twin.dls = _Loaders(learn.dls, for_dry_run(learn, self._dl), training_device(learn))
        if is_opaque(learn.loss_func) and not isinstance(learn.loss_func, partial):
            twin.loss_func = with_own_state(learn.loss_func)
        twin.opt, twin.lr, twin.wd = Optimizer(parameters, []), 0.0, None
        vars(twin).update({"_is_dry_run": True, DO_VALIDATION: noop, "save": noop, "export": noop})
        twin.add_cbs([_copy_callback(callback) for callback in self._callbacks])
        if stages := vars(twin).get(WITH_EVENTS):
            stages.warnings = self.warnings
        return twin

    def replace(self, methods: dict[str, Callable[..., None]]) -> None:
        "Put these in the place of the twin's methods. Each gets the twin as its first argument."
        vars(self.twin).update({name: partial(method, self.twin) for name, method in methods.items()})

    def fit(self, epochs: int = 1, cbs: Callback | None = None) -> None:
        "Train without validating, until something raises `StageOver` or cancels the fit."
        with suppress(StageOver):
            self.twin.fit(epochs, cbs=cbs)

    def train(self) -> None:
        "Run a fit, or for a GAN one that starts with each of its two kinds of step."
        gan = next((callback for callback in self.twin.cbs if is_a(callback, "GANTrainer")), None)
        for parameter in self.twin.model.parameters() if gan else ():  # each step meets the gradients of the other
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for is_generators in [False, True] if gan else [False]:
            if gan:
                gan.gen_first = is_generators
            self.fit()

    def validate(self, dl: Any) -> None:
        "Run a fit that only validates, on `dl`."
        twin = self.twin
        twin.metrics, vars(twin)[DO_VALIDATION] = self.learn.metrics, partial(stock(twin, DO_VALIDATION), dl=dl)
        self.fit(cbs=Callback(before_train=_cancel_training))


NO_BATCH = "The training loader yields no batch. With drop_last, the batch size must not exceed the dataset."


def first_batch(learn: Learner) -> Any:
    "Return a training batch, without moving the loader's shuffle or the random state."
    with DryRun(learn, []) as run:
        for batch in run.twin.dls.train:
            return batch
    raise ValueError(NO_BATCH)


class Collator(NamedTuple):
    "The steps by which a loader makes its batches."

    groups: Callable[[], list[Any]]  # the indices of an epoch's batches; this moves the random state
    load: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any]
    transform: Callable[[Any], Any] = noop


def collator_of(dl: Any) -> Collator | None:
    "Return the steps of `dl`, or None for a list of batches, a stream, or a loader with a way of its own."
    iterate = getattr(type(dl), "__iter__", None)
    if iterate is DataLoader.__iter__ and (size := batch_size(dl)) and dl.indexed:
        dl = (dl.dl if is_a(dl, "DistributedDL") else dl).new()
        dl.before_iter()

        def collate(items: list[Any]) -> Any:
            batch = dl.do_batch([item for item in items if item is not None])
            return batch if dl.device is None else to_device(batch, dl.device)

        return Collator(lambda: list(chunked(dl.get_idxs(), size, dl.drop_last)), dl.do_item, collate, dl.after_batch)
    is_stock = iterate is torch.utils.data.DataLoader.__iter__
    if is_stock and dl.batch_sampler is not None and not isinstance(dl.dataset, torch.utils.data.IterableDataset):
        return Collator(lambda: list(dl.batch_sampler), dl.dataset.__getitem__, dl.collate_fn)
    return None


def collated(collator: Collator, items: list[Any]) -> tuple[Any, bool]:
    "Return a batch of `items`, and whether making it drew random numbers that could not be made equal."
    random_state = RandomState()
    with EqualNoise():
        return collator.transform(collator.collate(copy.deepcopy(items))), random_state.has_moved()
