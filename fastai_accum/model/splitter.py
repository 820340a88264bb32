"""Split every call of a module on many samples, or else those of its largest parts that allow it"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from fastcore.foundation import L
from torch import Tensor, nn

from fastai_accum.batch.axes import Axis, Style, Unaligned, count_samples, holds_samples, sample_axes
from fastai_accum.batch.rows import Batch, Cut, cut_rows, join_in_order
from fastai_accum.model.examination import Verdict, examine, examine_again, examine_whole
from fastai_accum.model.node import Guess, Shared, SplitCall
from fastai_accum.model.norms import Norms
from fastai_accum.model.outputs import CannotSplit, finished
from fastai_accum.model.passes import Passes
from fastai_accum.model.sums import Spare, Watcher
from fastai_accum.model.verdicts import Tested, tested
from fastai_accum.utils.attributes import comes_from, is_opaque, own_attributes
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.errors import Refusal, is_out_of_memory
from fastai_accum.utils.graphs import forget_failed_backward
from fastai_accum.utils.nests import leaves_in, map_leaves, tensors_in
from fastai_accum.utils.torch_private import BatchNorm, DisableTorchFunction, all_modules, output_hooks
from fastai_accum.utils.trials import is_due


class Sizing:
    "Says how many samples go through the model at once. This base class keeps to one `size`."

    def __init__(self, size: int | None) -> None:
        self.size = size  # None while nothing has to be split

    def choose(self, batch: Batch) -> None:
        "Set the size for this batch of the learner's."

    def watching(self, piece: Batch) -> AbstractContextManager[Any]:
        "Return a context for the work on one piece."
        return nullcontext()

    def shrink(self, size: int, error: Exception) -> None:
        "Lower the size, since `size` samples have run out of memory. If that is not allowed, raise."
        raise error

    @property
    def may_shrink(self) -> bool:
        "Whether the size is still in doubt, so that a backward pass must be tried before the loss is called."
        return False

    def room(self) -> float | None:
        "Return the bytes that a budget leaves for the work on a batch, or None if there is no budget."
        return None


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
        return tested(module, (form, cut is cut_rows, self.norms.describe()), partial(test, self.norms))

    def obstacle(self, module: nn.Module, verdict: Verdict, has_readers: bool) -> str | None:
        "Return why `module` must not be split. With `has_readers`, other code may use all that it leaves behind."
        if reason := verdict.obstacle or self._failed.get((module, module.training)):
            return reason
        if verdict.carried:
            return f"it carries {verdict.carried} from one batch to the next"
        if verdict.has_batchnorm_head and self.prefers_parts:
            return "its head has a BatchNorm layer"
        if has_readers and verdict.note:
            return f"it keeps a value from the batch in {verdict.note}"
        return "a forward hook sees its activations" if has_readers and has_users_hook(module) else None

    def keep_whole(self, module: nn.Module, error: Exception) -> None:
        "Take note that `module` could not be split. Unless its test has shown that, it is not tried again in this fit."
        self.reasons[module] = str(error) if isinstance(error, CannotSplit) else f"a micro-batch raises {error!r}"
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
        shared = Shared(self.spare, self.sizing.watching, compares, self.watcher if is_whole_model else Watcher())
        try:
            outputs = SplitCall(passes, shared, guess or (_TryBackward() if self.sizing.may_shrink else None)).forward()
        except Exception:
            passes.start.restore()
            raise
        self.were_split.add(passes.module)
        return outputs

    def attempt(self, module: nn.Module, split: Callable[[int], Any], samples: int) -> list[Any]:
        "Return `[split(size)]` at a size that fits. If `module` turns out to need the whole batch, return `[]`."
        while True:
            size = min(self.sizing.size or samples, samples)
            try:
                return [split(size)]
            except Exception as error:
                if isinstance(error, Refusal):
                    raise
                if not is_out_of_memory(error):  # an error of the user's comes again, from the whole batch
                    self.keep_whole(module, error)
                    return []
                self.sizing.shrink(size, error)
            forget_failed_backward()

    def call(
        self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any, is_named: bool = False
    ) -> list[Any]:
        "Return `[output]` if this call of `module` has been split or needs no splitting, and otherwise `[]`."
        size, is_large = self.sizing.size, False
        with DisableTorchFunction():
            is_large = size is not None and any(
                max(each.shape[:2], default=0) > size for each in tensors_in((args, kwargs))
            )
        batch = _as_batch((*args, kwargs) if kwargs else args, self.samples) if is_large else None
        if batch is None or batch.samples <= cast(int, size):
            return [self.paused(call, *args, **kwargs) if is_named else call(*args, **kwargs)]
        if isinstance(module, BatchNorm) or any(map(is_opaque, leaves_in(batch.xb))) or has_users_hook(module):
            return []
        # There may be a row for each box or each point.
        scale = batch.samples / self.samples if batch.samples > 2 * self.samples > 0 else 1

        def run(xb: Any) -> Any:
            return call(*xb[:-1], **xb[-1]) if kwargs else call(*xb)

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


class _TryBackward:
    "A guess of zeros for the first piece alone. If its backward pass does not fit, that shows before the loss is called."

    is_strict, _has_tried = False, False

    def gradients(self, piece: Batch, output: Any) -> list[Tensor | None] | None:
        has_tried, self._has_tried = self._has_tried, True
        return None if has_tried else [torch.zeros_like(x) if x.requires_grad else None for x in tensors_in(output)]

    def told(self, was_right: bool) -> None:
        pass
