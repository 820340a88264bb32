"""Split every call of a module on many samples, or else those of its largest parts that allow it"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from traceback import clear_frames
from typing import Any

import torch
from fastcore.foundation import L
from torch import nn

from fastai_accum.batch.axes import Axis, Style, Unaligned, count_samples, holds_samples, sample_axes
from fastai_accum.batch.rows import Batch, Cut, cut_rows, join_in_order
from fastai_accum.loss.terms import stand_in_loss
from fastai_accum.model.examination import Verdict, examine, examine_again, examine_whole
from fastai_accum.model.node import Guess, Shared, SplitCall
from fastai_accum.model.norms import Norms, batchnorm_layers
from fastai_accum.model.outputs import CannotSplit, finished
from fastai_accum.model.passes import Passes
from fastai_accum.model.sizing import Sizing
from fastai_accum.model.sums import GradientSums, Spare, Watcher
from fastai_accum.model.verdicts import Tested, tested
from fastai_accum.utils.attributes import comes_from, is_opaque, own_attributes
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.errors import Refusal, is_out_of_memory, may_fail
from fastai_accum.utils.graphs import forget_failed_backward
from fastai_accum.utils.nests import leaves_in, map_leaves, map_tensors, tensors_in
from fastai_accum.utils.snapshot import Snapshot, leaving_no_trace
from fastai_accum.utils.torch_private import (
    BatchNorm,
    DisableTorchFunction,
    StopRecomputation,
    all_modules,
    all_parameters,
    output_hooks,
    version,
)
from fastai_accum.utils.trials import is_due, own_graph


class Obstacle(CannotSplit):
    "The test of a module, as that is set now, shows that it must see the whole batch."


def _as_batch(arguments: tuple[Any, ...], samples: int) -> Batch:
    "Return a call's arguments as a batch. What has no row for each sample passes whole, and the test tells if it may."
    if not (shapes := [tensor.shape for tensor in tensors_in(arguments) if tensor.ndim]):
        return Batch(arguments, (), 0)
    style: Style = "time first" if samples and shapes[0][0] % samples and shapes[0][1:2] == (samples,) else "rows"
    rows = samples if style == "time first" else count_samples(arguments, (), samples)
    rows = rows if holds_samples(sample_axes((arguments, ()), rows, style)) else shapes[0][0]
    axes = map_leaves(
        lambda axis: Axis(None) if isinstance(axis, Unaligned) else axis, sample_axes((arguments, ()), rows, style)
    )
    return Batch(arguments, (), rows, style=style, known_axes=axes)


def has_users_hook(module: nn.Module) -> bool:
    "Return whether a hook that `module` does not hold itself sees an output inside it, and may keep that for others."
    if not (hooks := output_hooks(module)):
        return False
    modules = all_modules(module)
    # A Hugging Face model collects its hidden states by hooks, and returns them.
    inside = [hook for each in modules if is_a(each, "PreTrainedModel") for hook in output_hooks(each)]
    held = [value for each in modules for value in (each, *own_attributes(each).values())]
    held += [item for each in held if is_opaque(each) for item in vars(each).values()]
    held += [item for each in held if isinstance(each, list | tuple | L) for item in each]
    own = set(map(id, [*held, *(hook for hook in inside if comes_from(hook, "transformers"))]))
    return any(id(getattr(getattr(hook, "func", hook), "__self__", hook)) not in own for hook in hooks)


class Splitter:
    "Makes the split calls of one model during one fit."

    def __init__(self, norms: Norms, sizing: Sizing) -> None:
        self.norms, self.sizing, self.spare, self.watcher = norms, sizing, Spare(), Watcher()
        self.samples = 0  # in the learner's batch, while one is running
        self.is_paused = False  # while a piece runs
        self.prefers_parts = True  # to BatchNorm's extra passes, where those layers are only in the head
        self.reasons: dict[nn.Module, str] = {}  # why each module that has not been split was not
        self._failed: dict[tuple[nn.Module, bool], str] = {}  # the same where only a real call showed it, by mode
        self.were_split: set[nn.Module] = set()
        self._calls = 0

    def paused(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        "Make the `call` without splitting anything inside it."
        was_paused, self.is_paused = self.is_paused, True
        try:
            return call(*args, **kwargs)
        finally:
            self.is_paused = was_paused

    def tested(
        self, module: nn.Module, call: Callable[[Any], Any], inputs: Batch, cut: Cut | None, size: int
    ) -> Tested:
        "Return the test of `module` for such `inputs`. Without a `cut`, they cannot be taken apart."
        call, form = partial(self.paused, call), cut and len(inputs.xb)
        if cut is cut_rows and not inputs.is_plain:
            form = hash(tuple([axis.dim for axis in leaves_in(inputs.axes[0])]))
        test = (
            partial(examine, module, call, inputs, cut, size) if cut else partial(examine_whole, module, call, inputs)
        )
        with own_graph():  # a checkpoint around this call will recompute it without the test
            return tested(module, (form, cut is cut_rows, self.norms.describe()), partial(test, self.norms))

    def obstacle(self, module: nn.Module, verdict: Verdict, has_readers: bool) -> str | None:
        "Return why `module` must not be split. With `has_readers`, other code may use all that it leaves behind."
        if reason := verdict.obstacle or self._failed.get((module, module.training)):
            return reason
        if verdict.carried:
            return f"it carries {verdict.carried} from one batch to the next"
        if verdict.has_batchnorm_head and self.prefers_parts:
            return "its head has a BatchNorm layer"
        return f"it keeps a value from the batch in {verdict.note}" if has_readers and verdict.note else None

    def keep_whole(self, module: nn.Module, error: Exception) -> None:
        "Take note that `module` could not be split. Unless its test has shown that, it is not tried again in this fit."
        self.reasons[module] = (
            str(error) if isinstance(error, CannotSplit) else f"a micro-batch raises {type(error).__name__}"
        )
        if not isinstance(error, Obstacle):
            self._failed[module, module.training] = self.reasons[module]

    def passes(
        self,
        module: nn.Module,
        call: Callable[[Any], Any],
        known: Tested,
        pieces: list[Batch],
        cut: Cut | None = cut_rows,  # how a piece could be taken apart, to test a new path
        count: float | None = None,  # of the pieces, if they are batches that follow each other and are not all known
    ) -> Passes:
        "Return the runs of `module` on the `pieces` of one update."
        call = partial(self.paused, call)

        def retest(piece: Batch, has_drawn: bool) -> Verdict:
            if cut is None or (cut is not cut_rows and piece.samples == 1):
                return replace(known.verdict, obstacle=examine_whole(module, call, piece, self.norms).obstacle)
            return examine_again(module, call, piece, cut, self.norms, has_drawn)

        statistics = self.norms.over(module, count or len(pieces))
        streams = 0 if count else sum([piece.samples for piece in pieces])
        return Passes(module, call, known, pieces, statistics, None if known.verdict.obstacle else retest, streams)

    def run(self, passes: Passes, guess: Guess | None = None, is_whole_model: bool = False) -> list[Any]:
        "Make a split call, and return each piece's output. If that fails, the module is put back as it was."
        self._calls += 1
        compares = device_of(passes.module).type == "cpu" or is_due(self._calls)
        call = SplitCall(
            passes, Shared(self.spare, compares, self.watcher if is_whole_model else Watcher(), self.paused), guess
        )
        largest = max(passes.pieces, key=attrgetter("samples"))
        self.sizing.begin_pass()
        try:
            earlier, outputs = passes.verdict, call.forward()
            if (passes.verdict.note and not earlier.note) or (passes.verdict.carried and not earlier.carried):
                raise Obstacle("it has begun to keep a value from the batch")
            if self.sizing.may_shrink and call.will_run_again and self.sizing.doubts(passes.module):
                self.try_backward(passes.module, passes.call, largest)
        except Exception:
            passes.start.restore()
            raise
        self.were_split.add(passes.module)
        return outputs

    def try_backward(self, module: nn.Module, call: Callable[[Any], Any], piece: Batch) -> None:
        "Take `piece` forward and backward, leaving no trace, while there is still time to choose a smaller size."
        weights = [each for each in all_parameters(module) if each.requires_grad]
        xb = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad).clone(), piece.trimmed or piece.xb)
        sums = GradientSums(weights, self.spare, 1, Watcher())
        with ExitStack() as stack:
            stack.callback(lambda: self.spare.take_back(sums.take()))  # also if it does not fit
            for context in leaving_no_trace(module), sums.collecting(), own_graph(saves_tensors=True):
                stack.enter_context(context)
            stack.callback(sums.start_again)
            stack.callback(torch.clear_autocast_cache)
            for layer in batchnorm_layers(module).values() if piece.samples == 1 else ():
                layer.training = False  # it cannot take a single row
            torch.clear_autocast_cache()
            with may_fail():  # the real pass will raise any error of the user's
                self.paused(lambda: stand_in_loss(call(xb)).backward())

    def whole(self, module: nn.Module, call: Callable[[Any], Any], batch: Batch) -> list[Any]:
        "Return `[output]` if `module` has room for the whole `batch`. If it has not, lower the size and return `[]`."
        start, tensors = Snapshot(module, closely=()), tensors_in(batch.xb)
        versions = list(map(version, tensors))
        self.sizing.begin_pass()
        try:
            found = [self.paused(call, batch.xb)]
            has_graph = any(each.requires_grad for each in tensors_in(found))
            if has_graph and versions == list(map(version, tensors)) and self.sizing.doubts(module):
                found.clear()
                start.restore()
                self.try_backward(module, call, batch)
                found = [self.paused(call, batch.xb)]
            return found
        except Exception as error:
            if not is_out_of_memory(error) or versions != list(map(version, tensors)):
                raise
            start.restore()
            self.shrink(batch.samples, error)
        return []

    def shrink(self, size: int, error: Exception) -> None:
        clear_frames(error.__traceback__)  # they hold the tensors of the work that has failed
        forget_failed_backward()
        self.sizing.shrink(size, error)

    def attempt(self, module: nn.Module, split: Callable[[int], Any], samples: int) -> list[Any]:
        "Return `[split(size)]` at a size that fits. If `module` turns out to need the whole batch, return `[]`."
        while True:
            size = min(self.sizing.size or samples, samples)
            try:
                return [split(size)]
            except Exception as error:
                if isinstance(error, Refusal | StopRecomputation):
                    raise
                if not is_out_of_memory(error):  # an error of the user's comes again, from the whole batch
                    self.keep_whole(module, error)
                    return []
                self.shrink(size, error)

    def call(
        self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any, is_named: bool = False
    ) -> list[Any]:
        "Return `[output]` if this call of `module` has been split or needs no splitting, and otherwise `[]`."

        def run(xb: Any) -> Any:
            return call(*xb[:-1], **xb[-1]) if kwargs else call(*xb)

        arguments = (*args, kwargs) if kwargs else args
        while not (batch := self._if_too_large(arguments)):
            if not (is_named and self.sizing.may_shrink and self.samples):
                return [self.paused(run, arguments) if is_named else run(arguments)]
            if found := self.whole(module, run, Batch(arguments, (), self.samples)):
                return found
        if isinstance(module, BatchNorm) or any(map(is_opaque, leaves_in(batch.xb))) or has_users_hook(module):
            return []
        # There may be a row for each box or each point.
        scale = batch.samples / self.samples if batch.samples > 2 * self.samples > 0 else 1

        def split(size: int) -> Any:
            known = self.tested(module, run, batch, cut_rows, size := math.ceil(size * scale))
            verdict = known.verdict
            if reason := self.obstacle(module, verdict, has_readers=True):
                raise Obstacle(reason)
            if verdict.has_objects or verdict.changes_inputs or (verdict.defers and torch.is_grad_enabled()):
                raise Obstacle("its output cannot be joined, or it changes its inputs")
            passes = self.passes(module, run, known, cut_rows(batch, size))
            return joined_output(passes, self.run(passes))

        return self.attempt(module, split, batch.samples)

    def _if_too_large(self, arguments: tuple[Any, ...]) -> Batch | None:
        "Return a call's `arguments` as a batch, if that has more samples than may go through at once."
        size = self.sizing.size or math.inf
        with DisableTorchFunction():
            is_large = any(max(each.shape[:2], default=0) > size for each in tensors_in(arguments))
        return batch if is_large and (batch := _as_batch(arguments, self.samples)).samples > size else None


def joined_output(passes: Passes, outputs: list[Any], finishes: bool = True) -> Any:
    "Return the whole batch's output from those of the pieces."
    try:
        output = join_in_order(outputs, passes.pieces, passes.verdict.axes)
    except (ValueError, AttributeError, RuntimeError) as error:
        passes.start.restore()
        if is_out_of_memory(error):
            raise
        raise CannotSplit(f"its outputs cannot be joined ({error})") from None
    return finished(passes.verdict.axes, output) if finishes and passes.verdict.has_numbers else output
