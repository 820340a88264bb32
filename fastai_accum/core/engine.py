"""One fit or validation: what its callbacks have asked for, put around fastai's own stages"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from itertools import islice
from typing import Any, TypeAlias, cast

import torch
from fastai.callback.core import CancelBatchException
from fastai.learner import Learner
from fastai.torch_core import to_device
from torch import Tensor

from fastai_accum.batch.rows import Batch, with_a_row_each
from fastai_accum.core.batches import OF_THE_BATCH, show
from fastai_accum.core.bookmark import Bookmark
from fastai_accum.core.epochs import Epochs
from fastai_accum.core.events import Events
from fastai_accum.core.loaders import BatchPlace, batch_size, batches_of, count_read_ahead, counting, reading_by
from fastai_accum.core.objective import check_loss, rescaled, weighing_losses
from fastai_accum.core.one_by_one import OneByOne
from fastai_accum.core.parameters import Freezer
from fastai_accum.core.router import Router
from fastai_accum.core.setup import Listener, Setup
from fastai_accum.core.updates import GatheredUpdates, Loaded, Update, Updates
from fastai_accum.core.whole_loss import WholeLoss
from fastai_accum.loss.recording import unrecorded
from fastai_accum.loss.stock import ignored_target
from fastai_accum.loss.terms import Count
from fastai_accum.model.in_place import gradients_in_place
from fastai_accum.model.norms import Norms
from fastai_accum.model.sizing import Sizing
from fastai_accum.model.splitter import Splitter
from fastai_accum.model.wrappers import passing_through, unwrapped
from fastai_accum.utils.attributes import AttributeChanges, overridden, scriptable, swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import autocast_dtype, device_of, leave_autocast
from fastai_accum.utils.errors import Refusal
from fastai_accum.utils.fastai_private import CALL_ONE, SET_DEVICE, is_dry_run, optimized
from fastai_accum.utils.messages import Warnings
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.replicas import Replicas, Setback
from fastai_accum.utils.snapshot import leaving_no_trace

Work: TypeAlias = Callable[[], None]


class Engine:
    "Wraps the stages of one fit, or of one validation outside a fit."

    def __init__(self, learn: Learner, setup: Setup, warnings: Warnings, is_fit: bool, counts_updates: bool) -> None:
        self.learn, self.setup, self.warnings, self.is_fit = learn, setup, warnings, is_fit
        self.counts_updates = counts_updates  # if not, the batches are left to fastai altogether
        is_shared = is_fit and counts_updates and not is_dry_run(learn)
        self.replicas = setup.replicas(learn) if setup.replicas and is_shared else Replicas()
        self.events, self.processes = Events(learn), setup.processes(self)
        self.is_exact = bool(setup.chunks or self.processes.is_sharded) if setup.exact is None else setup.exact
        self.around_loss = list(setup.around_loss)
        norms = setup.norms(self) if setup.norms else Norms(self.is_exact)
        self.splitter = Splitter(norms, Sizing(None))
        self.splitter.prefers_parts = self.replicas.count == 1
        self.router, self.listeners = Router(self), list[Listener]()
        self.freezer, self.bookmark = Freezer(learn), Bookmark(learn)
        self.updates = GatheredUpdates(self, *setup.gather) if setup.gather else Updates(self)
        self.epochs: Epochs = setup.epochs(self) if setup.epochs and is_fit else Epochs(self)
        self.update: Update | None = None  # the one that is running, or about to
        self.is_aside = False  # whether it trains on another loader, while the epoch and the schedule wait
        self.is_one_by_one = self._has_stepped = False
        self.changes: list[Any] = []  # the callback behind each change to the model in this fit
        self._told: Callable[[int], int | None] = lambda index: None  # a validation batch's size
        self._on_model, self._waiting = ExitStack(), list[Listener]()
        self._planned: int | None = None  # updates in this epoch
        self._batches = 0  # of the loader's, so far in this epoch
        if setup.sizing:
            self.splitter.sizing = setup.sizing(self)
        if is_fit:
            self._check()

    @property
    def device(self) -> torch.device:
        return device_of(self.learn.model)

    @property
    def is_real_fit(self) -> bool:
        "Whether this is a fit whose updates will stand."
        return self.is_fit and not (is_dry_run(self.learn) or any(is_a(each, "LRFinder") for each in self.learn.cbs))

    @property
    def ignored_target(self) -> int:
        return ignored_target(self.learn.loss_func) if self.setup.ignored is None else self.setup.ignored

    def parameters(self) -> list[Tensor]:
        "Return the model's parameters, and any others that the optimizer trains."
        return list({id(each): each for each in (*self.processes.parameters(), *optimized(self.learn.opt))}.values())

    def loss_scale(self) -> Count:
        "Return what mixed precision multiplies the loss by."
        if (scaler := vars(self.learn).get("scaler")) is not None and scaler.is_enabled():
            return cast(Tensor, scaler.scale(torch.ones((), device=self.device)))
        return next((each.loss_scale for each in self.learn.cbs if is_a(each, "NonNativeMixedPrecision")), 1)

    def loss_function(self, batch: Batch) -> Callable[..., Tensor]:
        "Return the learner's loss function for `batch`, as `rescale` and the callbacks want it called."
        loss: Callable[..., Tensor] = self.learn.loss_func
        self.own_loss = loss  # while this one stands in its place
        if self.setup.rescale != "auto":
            loss = partial(rescaled, self.setup.rescale, batch.samples * batch.items_per_row, loss)
        return reduce(lambda inner, outer: partial(outer, inner), self.around_loss, loss)

    def _check(self) -> None:
        "Refuse what cannot work, before any callback has acted."
        if self.counts_updates:
            check_loss(self.learn, self.setup)
            self.updates.check()
            self.bookmark.read()
            if self.setup.modules:
                self.setup.modules(unwrapped(self.learn.model))
        self.epochs.check()
        for finder in self.learn.cbs if self.counts_updates else ():
            if is_a(finder, "LRFinder"):  # lr_find has planned its epochs in one process's batches
                updates = self.epochs.updates(self.learn.dls.train) or 1
                self.learn.n_epoch = finder.num_it * self.replicas.count // updates + 1

    def run_stage(self, stage: str, work: Work, with_events: Callable[[Work], None]) -> None:
        "Run one of fastai's stages. `with_events` fires its events around the work that it is given."
        if stage == "batch" and self.counts_updates:
            (self._train_batch if self.learn.training and self.update else self._validate_batch)(work, with_events)
        elif stage == "step":
            with_events(partial(self._step, work))
        elif stage in ("fit", "train", "validate"):
            with _tidy_after_error(self.learn, stage):
                {"fit": self._fit, "train": self._train, "validate": self._validate}[stage](work, with_events)
        elif stage != "epoch" or self.learn.epoch >= self.epochs.first:
            with_events(work)

    def _fit(self, all_epochs: Work, with_events: Callable[[Work], None]) -> None:
        "Run all the epochs, with the router and the features in place."

        def work() -> None:
            self.epochs.prepare_model()
            with ExitStack() as stack:
                stack.enter_context(self.processes.around_epochs())
                stack.callback(self.freezer.release)
                stack.callback(self._detach_results)
                # These come first, since what they put on the model must outlast any growth.
                self.listeners += filter(None, [stack.enter_context(context(self)) for context in self.setup.contexts])
                stack.enter_context(self._attached())
                if self.counts_updates and (state := self.bookmark.keep("sums", self._describe)):
                    self.router.weights.are_sums = dict(state)
                self.epochs.fit(all_epochs)

        with self.processes.around_fit(), self.epochs.around_fit():
            with_events(work)

    def _describe(self) -> list[Any]:
        return [*map(list, self.router.weights.are_sums.items())]

    def _detach_results(self) -> None:
        "Detach the last batch's results, since a graph that outlived the fit would keep the learner in memory."
        for name in "loss_grad", "loss", "pred":
            if vars(self.learn).get(name) is not None:
                setattr(self.learn, name, map_tensors(Tensor.detach, getattr(self.learn, name)))

    def _attached(self) -> ExitStack:
        "Put the router and the features on the model. Closing the stack that is returned takes them off."
        model, stack = self.learn.model, self._on_model
        stack.enter_context(scriptable(model))
        if self.counts_updates:
            for context in self.setup.on_model:
                stack.enter_context(context(self))
            if self.is_fit and (
                self.setup.exact is not None or self.setup.chunks
            ):  # after those, which have the first say
                stack.enter_context(gradients_in_place(model))
            stack.enter_context(self.router.attached())
        return stack

    @contextmanager
    def detached(self) -> Iterator[None]:
        "What the block puts on the model lies beneath all that the engine does, and may outlast it."
        self._on_model.close()
        yield
        self._attached()

    def put_on_model(self, context: AbstractContextManager[None]) -> None:
        "Enter `context`, and leave it when the model's modules change or the fit ends."
        self._on_model.enter_context(context)

    @contextmanager
    def changing_model(self, callback: Any) -> Iterator[None]:
        "Wrap any change to the model's modules, between two updates. A resumed fit asks `callback` to repeat it."
        with self.detached():
            yield
            self.changes.append(callback)
            self.splitter.norms.model_changed()
        for listener in self.listeners:
            listener.model_changed()

    @contextmanager
    def aside(self) -> Iterator[None]:
        "Wrap a call of the model that is to leave no trace, and is not split."
        with (
            leaving_no_trace(self.learn.model),
            swapped(self.splitter, is_paused=True),
            unrecorded(),
            swapped(self.router, is_settled=False),
        ):
            yield

    def skipped_updates(self) -> int:
        "Return the number of updates in the epochs before `start_epoch`, for a fit that has no bookmark."
        if not (epochs := self.bookmark.start_epoch):
            return 0
        if (planned := self.epochs.updates(self.learn.dls.train)) is None:
            raise ValueError(
                "The number of updates before start_epoch is unknown, so the schedule cannot resume. Load the "
                "optimizer's state from the end of the previous epoch with learn.load(name, with_opt=True), or use "
                "AccumulateGradients(n_batches=...) with a fixed number."
            )
        return int(epochs * planned)

    def passed_on(self, batches: Iterator[Any], dl: Any) -> Iterator[Any]:
        return self.setup.read(batches, dl) if self.setup.read else batches

    def _quick_events(self) -> AbstractContextManager[None]:
        quick: dict[str, Any] = {CALL_ONE: self.events.fire} if self.counts_updates else {}
        if getattr(getattr(self.learn, SET_DEVICE), "__func__", None) is getattr(Learner, SET_DEVICE):
            quick[SET_DEVICE] = partial(_to_device, self.device)  # fastai's asks CUDA about its devices every time
        return overridden(self.learn, **quick)

    def _train(self, all_batches: Work, with_events: Callable[[Work], None]) -> None:
        "Run one training epoch, and then store the bookmark."

        def work() -> None:
            with self._quick_events():
                self.epochs.train(all_batches)

        with_events(work)
        if self.counts_updates and self.is_real_fit:
            self.bookmark.write()

    def begin_epoch(self, planned: int | None, batches: int = 0) -> None:
        "Take note that an epoch has `planned` updates, or with None that it is counted in the loader's batches."
        self._planned, self._batches = planned, batches
        for bar in self.learn.cbs:
            if (
                is_a(bar, "ProgressCallback")
                and planned
                and (self.setup.gather or self.setup.epochs)
                and "pbar" in vars(bar)
            ):
                bar.pbar.total = planned
        if (
            planned is None
            and not self.updates.has_no_fixed_size
            and any(is_a(x, "ParamScheduler") and not is_a(x, "LRFinder") for x in self.learn.cbs)
        ):
            self.warnings.once(
                "schedule",
                "The loader's batch sizes are not known in advance, so the learning rate schedule follows the count "
                "of batches and may differ slightly from the large batch's. For an exact schedule, use "
                "AccumulateGradients(n_batches=...).",
            )

    def train_aside(self, dl: Any, updates: int) -> None:
        "Make `updates` updates on `dl`, going round it if need be. Call this between two updates."
        learn, size = self.learn, batch_size(dl)

        def endless() -> Iterator[Loaded]:
            while True:
                batch = None
                yield from (((batch := each), BatchPlace(0, size)) for each in dl)
                if batch is None:
                    raise ValueError(
                        "The warm-up's dl yields no batches. Give a loader that can be read more than once."
                    )

        with swapped(self, is_aside=True, update=None), swapped(learn, dl=dl, xb=learn.xb, yb=learn.yb):
            for batch in islice(self.updates.of(endless()), updates):
                learn.one_batch(learn.iter, batch)

    def _validate(self, all_batches: Work, with_events: Callable[[Work], None]) -> None:
        "Run one validation, and leave alone any training batch that it interrupts."

        def work() -> None:
            with ExitStack() as stack:
                # A callback may validate in the middle of an epoch, or of a batch.
                for owner, values in (
                    (self.events, ("before", "after", "within")),
                    (self.router, ()),
                    (self.splitter, ("is_paused",)),
                ):
                    stack.enter_context(swapped(owner, **{name: type(getattr(owner, name))() for name in values}))
                stack.enter_context(
                    swapped(
                        self.router,
                        is_settled=False,
                        _answer=None,
                        cut=self.router.cut,
                        has_users_code=self.router.has_users_code,
                        is_watched=self.router.is_watched,
                        why_summed=self.router.why_summed,
                    )
                )
                stack.enter_context(swapped(self.splitter, samples=0))
                stack.enter_context(unrecorded(feeds_loss=False))
                if not self.is_fit:  # here too the processes call the model different numbers of times
                    stack.enter_context(passing_through(self.learn.model))
                    stack.enter_context(self._attached())
                stack.enter_context(
                    swapped(self, _told=stack.enter_context(counting(self.learn.dl)), is_one_by_one=False)
                )
                stack.enter_context(weighing_losses(self.learn, self.setup.shown_weight or (lambda _: None)))
                stack.enter_context(self._quick_events())
                if self.setup.read or count_read_ahead(self.learn, self.learn.dl):
                    stack.enter_context(
                        reading_by(self.learn, lambda dl: self.passed_on(batches_of(self.learn, dl), dl), None)
                    )
                all_batches()

        with_events(work)

    def attribute_changes(self) -> AttributeChanges:
        "Return a watch on what `before_batch` sets. A tensor with a row for each sample is cut with the batch."
        handlers = self.events.handlers("before_batch")
        return AttributeChanges(
            [self.learn, *(each.callback for each in handlers if not each.is_per_update)], OF_THE_BATCH
        )

    def read_batch(self, changes: AttributeChanges, told: int | None) -> Batch:
        "Return the learner's batch as `before_batch` has left it."
        batch = self.router.read(tuple(self.learn.xb), tuple(self.learn.yb), told)
        batch.prepared = with_a_row_each(changes.found(), batch.samples)
        self.splitter.samples = batch.samples
        self.splitter.sizing.choose(batch)
        return batch

    def work(self, do_one_batch: Work, changes: AttributeChanges, told: int | None) -> None:
        "Do all that comes between `before_batch` and `after_batch`."
        if (
            self.setup.exact is None
            and not self.setup.chunks
            and self.router.replicas.count == 1
            and not self.splitter.sizing.size
        ):
            return WholeLoss(self.router, Batch((), (), 0), is_split=False).run(
                do_one_batch
            )  # there is nothing to split
        self.router.run(self.read_batch(changes, told), do_one_batch)

    def _validate_batch(self, do_one_batch: Work, with_events: Callable[[Work], None]) -> None:
        "Run one batch of a validation, from `before_batch` to `after_batch`."
        changes, told = self.attribute_changes(), self._told(self.learn.iter)
        with ExitStack() as stack:
            if self.setup.gather:
                stack.enter_context(swapped(self.splitter.sizing, size=None))

            def work() -> None:
                with self.splitter.sizing.running():
                    stack.enter_context(self.processes.validating(partial(self.work, do_one_batch, changes), told))
                self.processes.end_batch()

            with_events(work)

    def _train_batch(self, do_one_batch: Work, with_events: Callable[[Work], None]) -> None:
        "Run one update, from `before_batch` to `after_batch`."
        learn, update, router = self.learn, cast(Update, self.update), self.router
        for listener in self.listeners:
            listener.before_update()
        self._waiting, self.splitter.spare.weights = list(self.listeners), self.parameters
        self.splitter.spare.give_back()
        self._has_stepped = False
        if self.setup.gather:
            self.splitter.sizing.size = update.size
        with ExitStack() as stack:
            stack.enter_context(swapped(self, is_one_by_one=bool(update.why_apart), update=update))
            stack.enter_context(swapped(router, is_spare=update.is_spare, is_settled=False, why_summed=""))
            stack.enter_context(
                swapped(
                    self.events,
                    before={"after_cancel_batch": self._give_up, "after_batch": self.end_update},
                    is_aside=self.is_aside,
                )
            )
            stack.callback(self._end_batch)
            for recorder in (
                learn.cbs if update.has_repeats else ()
            ):  # the metrics gather equal shapes from every process
                stack.enter_context(
                    swapped(recorder, train_metrics=False) if is_a(recorder, "Recorder") else nullcontext()
                )
            with self._telling_others(), self.splitter.sizing.running():
                if update.why_apart:
                    return OneByOne(self, update).run()
                if update.batch:
                    show(learn, update.batch)
                changes, update.batch = self.attribute_changes(), None
                with_events(partial(self._told_of_setbacks, partial(self.work, do_one_batch, changes, update.told)))

    def _told_of_setbacks(self, work: Work) -> None:
        try:
            work()
        except Setback as setback:
            self.router.is_settled = True  # the others need no telling
            raise setback if str(setback) else CancelBatchException from None

    @contextmanager
    def _telling_others(self) -> Iterator[None]:
        "The other processes would wait for ever for one that has stopped."
        try:
            yield
        except Refusal as refusal:
            if not isinstance(refusal, Setback) and not self.router.is_settled:
                self.replicas.give_up(str(refusal))
            raise

    def _give_up(self) -> None:
        if self.replicas.count > 1 and not self.router.is_settled:
            self.router.is_settled = True
            self.replicas.give_up("")

    def refuse_second_pass(self) -> None:
        "Raise if a callback runs the model for a gradient of its own, where it can have only a part of the batch."
        if not self._has_stepped and (self.replicas.count > 1 or (self.is_one_by_one and self.is_exact)):
            where = "use one process" if self.replicas.count > 1 else "load the large batch and use MicroBatch()"
            raise Refusal(
                "A callback runs the model with gradients at the optimizer's step, as sharpness-aware training does. "
                f"It would see only a part of the large batch. To fix this, {where}. If it needs no gradient, use "
                "torch.no_grad()."
            )

    def _step(self, step: Work) -> None:
        "Take the optimizer's step, and tell those who follow the updates."
        self.splitter.spare.give_back()
        self.splitter.sizing.before_step()
        self.processes.before_step()
        for listener in self.listeners:
            listener.before_weights_go()
        step()
        self._conclude()

    def _conclude(self) -> None:
        self._has_stepped = True
        while self._waiting:
            self._waiting.pop(0).after_update()

    def end_update(self) -> None:
        "Finish the update, ahead of its `after_batch`."
        learn, update = self.learn, cast(Update, self.update)
        self._end_batch()
        self._conclude()
        self.processes.end_batch()
        if self._planned is None and self.setup.gather and not self.is_aside:  # the epoch is counted in batches
            self._batches += update.batches
            learn.iter = self._batches - 1
            learn.pct_train = getattr(learn, "pct_train", 0) + (update.batches - 1) / (learn.n_iter * learn.n_epoch)

    def _end_batch(self) -> None:
        self.splitter.spare.give_back()
        self.splitter.spare.weights, self.splitter.samples = tuple, 0
        self.splitter.norms.end_batch()


def _to_device(device: torch.device, batch: Any) -> Any:
    is_there = type(batch) in (list, tuple) and all(type(part) is Tensor and part.device == device for part in batch)
    return batch if is_there else to_device(batch, device)


@contextmanager
def _tidy_after_error(learn: Learner, stage: str) -> Iterator[None]:
    "Undo after an exception what fastai, MixUp and MixedPrecision undo only in events."
    loss_func, device = learn.loss_func, device_of(learn.model)
    was_autocasting = autocast_dtype(device) is not None
    try:
        yield
    except BaseException:  # Ctrl-C is how a notebook's user stops
        if stage == "train":
            learn.loss_func = loss_func
            learn.opt.zero_grad()
        if not was_autocasting:
            leave_autocast(device)
        raise
