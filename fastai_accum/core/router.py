"""Decide for each batch whether its loss can see all of it, or is summed over its pieces"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import torch
from fastai.callback.core import CancelBackwardException, CancelStepException
from fastai.callback.fp16 import MixedPrecision
from fastai.learner import AvgLoss
from fastcore.basics import noop
from torch import nn

from fastai_accum.batch.axes import axes_by_size, readings
from fastai_accum.batch.rows import Batch, Cut, cut_rows
from fastai_accum.core.batches import batch_of, cut_by, show
from fastai_accum.core.events import LOSS_EVENTS
from fastai_accum.core.guessing import Guesser
from fastai_accum.core.setup import Grouping
from fastai_accum.core.summed_loss import SMALL_PREDICTIONS, SummedLoss
from fastai_accum.core.whole_loss import WholeLoss
from fastai_accum.loss.reading import Unsettled
from fastai_accum.loss.stock import has_one_denominator, is_stock, loss_setting
from fastai_accum.loss.terms import Count
from fastai_accum.loss.weights import Weights
from fastai_accum.model.examination import Verdict, input_bytes
from fastai_accum.model.norms import Statistics
from fastai_accum.model.outputs import CannotSplit
from fastai_accum.model.parts import SplitPart, splitting
from fastai_accum.model.passes import Passes
from fastai_accum.model.splitter import has_users_hook
from fastai_accum.model.sums import GradientSums, Spare, Watcher
from fastai_accum.model.verdicts import Tested
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.attributes import is_fastais, is_ours, overridden, swapped
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import autocast_dtype, free_memory, resume_autocast
from fastai_accum.utils.errors import Refusal, is_out_of_memory
from fastai_accum.utils.fastai_private import BATCH_LOOP, STEP, WITH_EVENTS
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.torch_private import CALL_OVERRIDE, all_parameters, is_transforming, own_call

if TYPE_CHECKING:
    from fastai_accum.core.engine import Engine

_LATER_EVENTS = ("after_backward", "before_step", "after_step", "after_batch")
_QUICKEST, _TOO_LARGE = "that is the quickest way", "the outputs are too large to hold for the whole batch"
_FEW_BYTES = 2**22  # of logits, that are never too many to hold


class Router:
    "Runs the learner's batches during one fit or validation, and holds what it learns about the loss."

    def __init__(self, engine: "Engine") -> None:
        self.engine, self.learn, self.setup = engine, engine.learn, engine.setup
        self.guesser, self.weights, self.proofs = Guesser(self.setup.is_repeatable), Weights(), Counter[Hashable]()
        self.reads_outputs: set[bool] = set()  # the values of `training` for which dropped outputs have been read
        self.parts: list[nn.Module] = []  # that are to be split in the place of the model
        self.grouping = Grouping()
        self.route = "The batch fits at once, so nothing is split."  # for `check_accumulation`
        self.cut: Cut | None = cut_rows  # for the batch that is running
        self.has_users_code = self.is_spare = self.is_settled = False  # likewise
        self.why_summed = ""  # likewise
        self.is_watched = False  # whether that code may read what a hook has kept, which a test would add to
        self.is_summing = False  # whether a training batch's gradient is being added up
        self._answer: Callable[[Callable[[Any], Any]], Any] | None = None
        self._wrapped: Callable[..., Any] = noop
        self._unsettled: set[int] = set()  # the losses that need the whole batch, although they are fastai's

    @property
    def is_exact(self) -> bool:
        return self.engine.is_exact

    @property
    def replicas(self) -> Replicas:
        return self.engine.replicas if self.learn.training else Replicas()

    def agreed(self, divisor: Count) -> Count:
        return self.engine.processes.agreed(divisor) if self.learn.training else divisor

    @contextmanager
    def attached(self) -> Iterator[None]:
        "Put a splitter in the place of the model's call, or of its named parts."
        model, splitter = self.learn.model, self.engine.splitter
        self.parts = self.setup.modules(unwrapped(model)) if self.setup.modules else []
        self.grouping = self.setup.grouping(self.engine) if self.setup.grouping else Grouping()
        call = own_call(model)
        self._wrapped = reduce(lambda inner, outer: partial(outer, inner), self.setup.around_model, call)
        other = call if self.parts else SplitPart(splitter, model, call, is_named=True)
        with ExitStack() as stack:
            stack.enter_context(splitting(splitter, [] if self.engine.processes.is_sharded else self.parts))
            stack.enter_context(overridden(model, **{CALL_OVERRIDE: _ModelCall(self, other)}))
            yield

    def call_model(self, xb: Any) -> Any:
        "Call the learner's model on the inputs `xb`, without splitting that call."
        return self._wrapped(*xb)

    def answering(self, answer: Callable[[Callable[[Any], Any]], Any]) -> AbstractContextManager[None]:
        "Return a context in which the learner's call of the model goes to `answer`."
        return swapped(self, _answer=answer)

    def read(self, xb: tuple[Any, ...], yb: tuple[Any, ...], told: int | None) -> Batch:
        "Return a loader's batch of `told` samples, and choose how it is to be cut."
        split = self.setup.split or (self.setup.split_for(xb) if self.setup.split_for and not self.parts else None)
        if split is None:
            self.cut = cut_rows
            batch = batch_of(
                xb,
                yb,
                told,
                lambda each: each.samples > 1 and not (self.is_watched or self.tested(each).verdict.obstacle),
            )
            self.cut = (
                cut_rows if batch.inputs().is_regular and (batch.samples > 1 or batch.items_per_row == 1) else None
            )
            return batch
        samples = (self.setup.split and told) or len(list(split((*xb, *yb), 1)))
        self.cut = partial(cut_by, split) if samples > 1 else None
        return Batch(xb, yb, samples, style=max(each.style for each in readings(xb, yb, samples)))

    def tested(self, batch: Batch) -> Tested:
        "Return the test of the model for batches like this one."
        splitter, inputs = self.engine.splitter, batch.inputs() if self.cut is cut_rows else batch
        return splitter.tested(
            self.learn.model, self.call_model, inputs, self.cut, splitter.sizing.size or batch.samples
        )

    def pieces(self, batch: Batch, size: int, verdict: Verdict, keeps_targets: bool) -> list[Batch]:
        "Return the micro-batches of at most `size` samples that `batch` is cut into."
        if self.cut is not cut_rows:
            return self.cut(batch, size) if self.cut else [batch]
        return self.grouping.pieces(batch if batch.is_regular else batch.inputs(), size, verdict, keeps_targets)

    def wants_pieces(self, batch: Batch) -> bool:
        "Return whether `batch` has to be split."
        size = self.engine.splitter.sizing.size
        return self.grouping.is_always_used or (size is not None and batch.samples * batch.items_per_row > size)

    @property
    def has_norms(self) -> bool:
        "Whether the model has BatchNorm layers that would take their statistics over the pieces."
        return bool(self.engine.splitter.norms.layers_in(self.learn.model))

    def look_at_code(self, batch: Batch) -> None:
        "Note whether any code of the user's runs between the prediction and the backward pass."
        learn, loss = self.learn, self.learn.loss_func
        is_known = not batch.yb or is_stock(loss) or is_ours(loss)
        has_own_loop = not all(is_fastais(getattr(learn, name)) for name in BATCH_LOOP)
        self.has_users_code = not is_known or has_own_loop or bool(self.engine.events.users(*LOSS_EVENTS))
        self.has_users_code |= self.engine.processes.has_loss_callbacks
        self.is_watched = self.has_users_code and has_users_hook(learn.model)

    @property
    def records_loss(self) -> bool:
        "Whether a summed loss has to be recorded, since it may be more than one sum or mean."
        handlers = [each for event in LOSS_EVENTS for each in self.engine.events.handlers(event)]
        casts = (MixedPrecision.after_pred, MixedPrecision.after_loss, MixedPrecision.before_backward)
        is_touched = not all(is_ours(each.code) or getattr(each.code, "__func__", None) in casts for each in handlers)
        loss = self.learn.loss_func
        # A callback may set the loss up from each batch, as one that balances the classes does.
        is_touched |= self.engine.is_one_by_one and self.is_exact and bool(self.engine.events.users("before_batch"))
        is_touched |= self.engine.processes.has_loss_callbacks
        return is_touched or not (has_one_denominator(loss) or is_ours(loss) or callable(self.setup.rescale))

    def _output_bytes(self, verdict: Verdict, batch: Batch, size: float) -> float:
        "Scale a size for one tested sample to this batch, whose samples may be longer."
        return size * self.engine.splitter.sizing.scale * input_bytes(batch) / verdict.input_bytes

    def is_too_large(self, verdict: Verdict, batch: Batch) -> bool:
        "Return whether the whole batch's outputs, of which a loss makes several copies, are too large to hold."
        size = self._output_bytes(verdict, batch, sum(each for each in verdict.sizes if each < math.inf))
        sizing, room = self.engine.splitter.sizing, self.engine.splitter.sizing.room()
        if size < min(_FEW_BYTES, (room or math.inf) / 4):
            return False
        held = bytes_in(all_parameters(self.learn.model)) + verdict.saved_bytes * (sizing.size or batch.samples)
        return 4 * size > (free_memory(self.engine.device) if room is None else room) or (
            verdict.has_vocabulary and 4 * size > held
        )

    def predictions_are_read(self) -> bool | None:
        "Return whether `learn.pred` is read after the backward pass, or None if only the user's code can tell."
        learn, events = self.learn, self.engine.events
        by_metrics = any(type(metric).accumulate is not AvgLoss.accumulate for metric in learn.metrics)
        if by_metrics and (not learn.training or any(vars(each).get("train_metrics") for each in learn.cbs)):
            return True
        later = [each for event in _LATER_EVENTS[-4 if learn.training else -1 :] for each in events.handlers(event)]
        others = [each for each in later if not (each.is_per_update or is_ours(each.code))]
        if not learn.training or self.setup.whole_loss:
            return bool(others)
        return None if any(each.is_users or each in events.handlers("after_batch") for each in others) else False

    def keeps_predictions(self, verdict: Verdict, batch: Batch) -> bool:
        are_read = self.predictions_are_read()
        return not self.is_too_large(verdict, batch) if are_read is None else are_read

    def may_drop(self, verdict: Verdict, batch: Batch, size: float) -> bool:
        "Return whether an output of this `size` may be left out until it is read, as the model has a loss of its own."
        is_small = self._output_bytes(verdict, batch, size) <= SMALL_PREDICTIONS
        if is_small or not verdict.has_numbers or self.learn.training in self.reads_outputs:
            return False
        return (
            self.predictions_are_read() is not True if size == math.inf else not self.keeps_predictions(verdict, batch)
        )

    def _reason_to_sum(self, batch: Batch) -> str:
        "Return why the loss is summed over the pieces, or nothing if it is to see the whole batch."
        learn, setup, is_shared = self.learn, self.setup, self.replicas.count > 1
        is_cut = self.cut is not None and (self.cut is not cut_rows or batch.is_regular)
        if setup.chunks and learn.training:
            return "TruncateBPTT cuts the batch along time"
        if (
            not learn.yb
            or loss_setting(learn.loss_func, "reduction") == "none"
            or not (is_shared or (is_cut and not self.parts))
        ):
            return ""
        is_asked = setup.whole_loss is False or (setup.whole_loss is None and (callable(setup.rescale) or setup.split))
        if self.is_watched and not (is_asked or is_shared):
            return ""
        verdict = self.tested(batch).verdict
        is_large = not (verdict.has_numbers or verdict.defers or verdict.obstacle) and self.is_too_large(verdict, batch)
        if not learn.training:
            return _TOO_LARGE * (is_large and not setup.whole_loss)
        if is_asked:
            return "MicroBatch has whole_loss=False, rescale= or split="
        if is_shared and not (self.engine.processes.can_join(batch) and is_cut and not verdict.defers):
            return "the batches of the processes cannot be joined"
        is_refused = self.is_watched or self.engine.splitter.obstacle(
            learn.model, verdict, has_readers=self.has_users_code
        )
        if (
            setup.whole_loss
            or is_refused
            or id(learn.loss_func) in self._unsettled
            or self.engine.splitter.norms.is_exact_in(learn.model)
        ):
            return ""
        if not self.has_users_code and (
            is_large or verdict.defers or has_one_denominator(learn.loss_func) or not is_stock(learn.loss_func)
        ):
            return _QUICKEST
        return _TOO_LARGE * is_large

    def run(self, batch: Batch, do_one_batch: Callable[[], None]) -> None:
        "Do fastai's work on the learner's `batch`, between `before_batch` and `after_batch`."
        self.look_at_code(batch)
        splitter, is_forced = (
            self.engine.splitter,
            self.replicas.count > 1 or bool(self.setup.chunks and self.learn.training),
        )
        # Where memory is tight, an unsplit batch is a sum of one piece, so that a loss that does not fit is mended too.
        while is_forced or self.wants_pieces(batch) or (splitter.sizing.is_tight and not self.has_users_code):
            try:
                reason = self._reason_to_sum(batch)
            except (RuntimeError, MemoryError) as error:  # in the model's test
                if not is_out_of_memory(error):
                    raise
                if is_forced or self.wants_pieces(batch) or not self.learn.training:
                    splitter.shrink(self._size_for(batch), error)
                else:  # an unsplit batch can do without the test
                    splitter.sizing.is_tight = False
                continue
            self.why_summed = next(filter(None, self.replicas.exchange(reason)), "")
            if not self.why_summed:
                break
            if self._sum(batch):
                return
        if not (is_split := is_forced or self.wants_pieces(batch)):
            self.route = "The batch fits at once, so nothing is split."
        WholeLoss(self, batch, is_split).run(do_one_batch)
        self._tell_size(batch)

    def _size_for(self, batch: Batch) -> int:
        return min(self.engine.splitter.sizing.size or batch.samples, batch.samples)

    def _tell_size(self, batch: Batch) -> None:
        if self.learn.training:
            self.setup.on_size(self._size_for(batch))

    def _sum(self, batch: Batch) -> bool:
        "Make the update with a summed loss. Return False if that has failed where nobody can tell, to try another way."
        is_choice = self.why_summed in (_QUICKEST, _TOO_LARGE) and not self.has_users_code
        try:
            while not self._try_sum(batch):
                pass
        except CancelBackwardException:
            self.engine.events.fire("after_cancel_backward")
        except (CannotSplit, Unsettled, RuntimeError, IndexError) as error:
            if is_choice and isinstance(error, Unsettled):
                self._unsettled.add(id(self.learn.loss_func))
            elif is_choice and self.replicas.count == 1 and not is_out_of_memory(error):
                self.engine.splitter.keep_whole(self.learn.model, error)
            elif isinstance(error, CannotSplit | Unsettled):
                raise self.refusal(error) from None
            else:
                raise
            return False
        self._tell_size(batch)
        if self.learn.training:
            self.take_step()
        return True

    def _try_sum(self, batch: Batch) -> bool:
        "Add up the gradient. If that runs out of memory, put all back, lower the size and return False."
        known, casts = self.tested_for_sum(batch), autocast_dtype(self.engine.device)
        pieces = self._pieces_to_sum(batch, self._size_for(batch), known.verdict)
        summed = self.summed(known, pieces)
        if summed.wants_uneven_pieces and self.cut and not self.setup.chunks and len({x.samples for x in pieces}) == 1:
            pieces[-1:] = halves_of(pieces[-1], self.cut)
        try:
            with summed.running():
                summed.add_batch(batch, pieces, self.keeps_predictions(known.verdict, batch))
        except (CannotSplit, Unsettled, RuntimeError, MemoryError, IndexError) as error:
            summed.passes.start.restore()
            show(self.learn, batch, pred=None, loss=None, loss_grad=None)
            resume_autocast(self.engine.device, casts)
            if not is_out_of_memory(error) or (self.has_users_code and summed.has_called_loss):
                raise
            self.engine.splitter.shrink(self._size_for(batch), error)
            return False
        return True

    def tested_for_sum(self, batch: Batch) -> Tested:
        "Return the model's test, or raise if its samples meet in it."
        if self.setup.chunks:
            self.cut, batch = None, self.setup.chunks(batch)[0]
        if self.cut is cut_rows and batch.inputs().samples != batch.samples:  # such as a row for each point
            self.cut = None
        known = self.tested(batch)
        is_one_batch = self.setup.chunks and not self.setup.gather and self.replicas.count == 1
        is_carried = known.verdict.carried and self.cut and not self.engine.is_one_by_one and self.wants_pieces(batch)
        reason = known.verdict.obstacle or (
            is_carried and f"it carries {known.verdict.carried} from one batch to the next"
        )
        if reason and ((self.is_exact and not is_one_batch) or is_carried):
            raise self.refusal(reason)
        return known

    def _pieces_to_sum(self, batch: Batch, size: int, verdict: Verdict) -> list[Batch]:
        if self.setup.chunks:
            return self.setup.chunks(batch)
        is_cut = not self.parts and self.wants_pieces(batch) and (self.cut is not cut_rows or batch.is_regular)
        return self.pieces(batch, size, verdict, keeps_targets=self.records_loss) if is_cut else [batch]

    def summed(self, known: Tested, pieces: list[Batch], count: float | None = None) -> SummedLoss:
        "Return the update of these `pieces`. With a `count`, they are the first of about so many batches."
        splitter, model = self.engine.splitter, self.learn.model
        if not all(is_fastais(getattr(self.learn, name)) for name in BATCH_LOOP):
            raise self.refusal(Unsettled("the learner overrides fastai's work on a batch"))
        if (
            self.is_exact
            and any(each.samples == 1 for each in pieces)
            and any(is_a(x, "RNNRegularizer") for x in self.learn.cbs)
        ):
            raise Unsettled("RNNRegularizer leaves a term out for a single row")
        self.route = f"Each micro-batch goes through the model and the loss, since {self.why_summed}."
        if self.parts:  # they split their own calls
            passes = Passes(model, self.call_model, known, pieces, Statistics(), None)
        else:
            is_in_turn = count or self.setup.chunks or pieces[0].rows is None
            passes = splitter.passes(
                model, self.call_model, known, pieces, self.cut, (count or len(pieces)) if is_in_turn else None
            )
        return SummedLoss(self, passes, count or len(pieces))

    def new_sums(self, passes: float, has_own_node: bool = False) -> GradientSums:
        "Return sums for every weight that trains. A node within them may be left the spare gradients."
        splitter = self.engine.splitter
        splitter.spare.collect()
        weights = [each for each in self.engine.parameters() if each.requires_grad]
        is_main = passes > 1 or (not has_own_node and not splitter.were_split)
        return GradientSums(
            weights, Spare() if has_own_node else splitter.spare, passes, splitter.watcher if is_main else Watcher()
        )

    def conclude(self, sums: GradientSums, factor: Count) -> None:
        "Scale the `sums`, add up those of all the processes, and hand the result over as the gradient."
        sums.scale(factor * self.replicas.count if self.replicas.count > 1 else factor)
        if self.replicas.count > 1 or self.engine.processes.is_sharded:
            with sums.collecting():
                self.engine.processes.average(list(sums.weights))
        sums.hand_over()
        self.is_settled = True

    def take_step(self) -> None:
        "Do what fastai does after the backward pass: fire the events, take the step and zero the gradients."
        self.engine.splitter.spare.give_back()
        self.engine.events.fire("after_backward")
        getattr(self.learn, WITH_EVENTS)(getattr(self.learn, STEP), "step", CancelStepException)
        self.learn.opt.zero_grad()

    def axes_of(self, output: Any, batch: Batch) -> Any:
        "Return where the samples lie in an output that has not been split."
        return self.tested(batch).verdict.axes or axes_by_size([output], [batch.samples])

    def note_parts(self, batch: Batch) -> None:
        "Say which parts have been split in the place of the model, and warn if none could be."
        splitter, model = self.engine.splitter, self.learn.model
        if not self.learn.training or not self.wants_pieces(batch):
            return
        paths = [path for path, part in unwrapped(model).named_modules() if part in splitter.were_split]
        listed = ", ".join(paths[:6]) + (f" and {len(paths) - 6} more" if paths[6:] else "")
        reason = "they have been named" if self.parts else splitter.reasons.get(model)
        self.route = f"The model is split by parts, which run twice, since {reason}. Split: {listed or 'nothing'}."
        if not paths and self.parts:
            fix = "Name layers that its forward calls on the batch; see learn.model.named_modules()."
            self.engine.warnings.once(
                "unsplit", f"None of the layers in modules= was split, so no memory is saved. {fix}"
            )
        elif not paths:
            self.engine.warnings.once(
                "unsplit",
                f"The updates are exact, but no memory is saved: the model must see the whole batch, because {reason}, "
                "and none of its submodules can be split. Move its per-sample work into modules of its own, outside "
                "torch.compile. For a batch with an unusual layout, pass MicroBatch(split=f).",
            )

    def refusal(self, cause: Exception | str) -> Refusal:
        "Return the error for a loss or a model that needs the whole batch, where it cannot have that."
        why = self.why_summed or "each process has only its own samples"
        whole = "use one process" if "process" in why else "pass whole_loss=True to MicroBatch"
        if self.engine.is_one_by_one or self.setup.chunks:
            whole = "load the large batch and use MicroBatch()"
        approximate = "To accept an approximate update, pass exact=False."
        if isinstance(cause, Unsettled):
            return Refusal(
                f"The loss has to be added up over parts of the batch, because {why}. But that may not give the large "
                f"batch's update: {cause}. If it is a mean, pass rescale=f, where f(pred, *yb) returns what it divides "
                f"by. If it needs the whole batch, {whole}. {approximate}"
            )
        whole = whole.replace("pass whole_loss=True to", "pass whole_loss=True, or nothing but a size, to")
        return Refusal(
            f"The model has to run on parts of the batch, because {why}. But that would not give the large batch's "
            f"update: {cause}. To fix this, {whole}. {approximate}"
        )


def halves_of(piece: Batch, cut: Cut) -> list[Batch]:
    "Return the halves of a piece, with their rows in the batch that it was taken from."
    if piece.samples < 2 or piece.padded is not noop or isinstance(piece.rows, list):
        return [piece]
    halves = cut(piece, math.ceil(piece.samples / 2))
    for half in halves:
        if piece.rows and isinstance(half.rows, slice):
            half.rows = slice(piece.rows.start + half.rows.start, piece.rows.start + half.rows.stop)
    return halves


class _ModelCall:
    "Stands in for the call of the learner's model."

    def __init__(self, router: Router, other: Callable[..., Any]) -> None:
        self.router, self.other = router, other

    def __deepcopy__(self, memo: Any) -> None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        router, xb = self.router, self.router.learn.xb
        if router._answer and not kwargs and len(args) == len(xb) and all(map(operator.is_, args, xb)):
            answer, router._answer = router._answer, None
            return answer(router.call_model)
        if router.is_settled and torch.is_grad_enabled() and not is_transforming():
            router.engine.refuse_second_pass()
        return self.other(*args, **kwargs)
