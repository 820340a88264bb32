"""Sort a batch by length and cut padding, where that changes nothing"""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.batch.axes import SentRows
from fastai_accum.batch.rows import Batch, Spans, cut_rows, micro_batch_sizes, slices
from fastai_accum.core.callback import for_every_learner, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.core.setup import Grouping, Listener, Setup
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX, is_stock, loss_setting
from fastai_accum.model.examination import Verdict
from fastai_accum.model.sizing import Sizing
from fastai_accum.text.padding import Sequences, count_positions, covering, pack
from fastai_accum.utils.attributes import is_ours
from fastai_accum.utils.deferred import glimpse
from fastai_accum.utils.devices import autocast_dtype
from fastai_accum.utils.errors import Refusal, may_fail
from fastai_accum.utils.nests import leaves_in, map_tensors, tensors_in
from fastai_accum.utils.tolerances import agree, rounds_to
from fastai_accum.utils.torch_private import registries
from fastai_accum.utils.trials import EqualNoise


class TokenSizing(Sizing):
    "Takes as many samples at a time as make `tokens` positions with all their padding."

    def __init__(self, tokens: int) -> None:
        super().__init__(2)
        self._tokens = tokens

    def choose(self, batch: Batch) -> None:
        self.size = max(1, self._tokens // (sum(Sequences(batch).lengths) or 1))


class Trimming(Grouping):
    "Makes a batch's micro-batches from samples of like length, without the padding that they all share."

    def __init__(self, engine: Engine, pad_idx: int, n_tokens: int | None) -> None:
        self.engine, self.pad_idx, self.n_tokens = engine, pad_idx, n_tokens
        # By the batch's form, the sequence and the side of its padding. An entry is missing until it has been tested.
        self.is_safe: dict[tuple[Hashable, int, str, bool], bool] = {}
        self._cut_dims: dict[Hashable, dict[tuple[int, int], int]] = {}  # by the batch's form
        self._loss_reads_padding: bool | None = None  # for a loss of the user's; None until an update has shown it
        self._at_padding: list[Tensor] = []  # whether each of this update's pieces has got a gradient there
        self._was_cut = False
        engine.listeners.append(Listener(before_weights_go=self._check_gradients))

    @property
    def is_always_used(self) -> bool:  # type: ignore[override]
        return bool(self.engine.learn.training)

    def pieces(self, batch: Batch, size: int, verdict: Verdict, keeps_targets: bool) -> list[Batch]:
        "Return the micro-batches. The longest come first, so that running out of memory comes early."
        if not self.engine.learn.training or not batch.yb:
            return cut_rows(batch, size)
        sequences = Sequences(batch)
        if verdict.has_cores or not sequences.lengths:
            self._set_aside(
                "its hidden state carries over the padding" if sequences.lengths else "its inputs are not tokens"
            )
            return cut_rows(batch, size)
        sequences.cut_dims = self._cut_dims.setdefault(sequences.form, {})
        spans = self._safe_spans(batch, sequences, keeps_targets)
        needs_positions = keeps_targets and bool(sequences.cut_dims) and not self._gives_only_loss(batch, verdict)
        if needs_positions and (self._loss_reads_padding or verdict.defers):
            self._set_aside(
                "the loss depends on the padding" if self._loss_reads_padding else "the loss takes deferred logits"
            )
            return cut_rows(batch, size)
        self._was_cut = not needs_positions or self._loss_reads_padding is False
        order = sorted(range(batch.samples), key=lambda row: -count_positions(spans[row]))
        sizes, router = micro_batch_sizes(len(order), size, avoids_one=True), self.engine.router
        if router.why_summed and router.has_users_code and router.is_exact and min(sizes) == max(sizes) > 1:
            sizes[-1:] = sizes[-1] // 2, (sizes[-1] + 1) // 2
        groups = (
            pack([spans[row] for row in order], self.n_tokens) if self.n_tokens and self._was_cut else slices(sizes)
        )
        sent, pieces = torch.tensor(order, device=self.engine.device), []
        for group in groups:
            piece, kept = batch.take(SentRows(order[group], sent[group])), covering(spans[row] for row in order[group])
            cut = sequences.cut(piece, kept)
            padded = partial(self._padded, sequences, kept) if keeps_targets else partial(sequences.padded, kept=kept)
            pieces.append(
                replace(piece, trimmed=(cut if self._was_cut else piece).xb, padded=padded)
                if keeps_targets
                else replace(cut, padded=padded)
            )
        return pieces

    def _gives_only_loss(self, batch: Batch, verdict: Verdict) -> bool:
        "Return whether all outputs but the model's own loss are dropped. If one is read, new pieces are asked for."
        router, outputs = self.engine.router, zip(leaves_in(verdict.axes), verdict.sizes, strict=False)
        are_dropped = (router.may_drop(verdict, batch, size) for axis, size in outputs if size and axis.dim is not None)
        return verdict.has_numbers and not router.why_summed and all(are_dropped)

    def _safe_spans(self, batch: Batch, sequences: Sequences, keeps_targets: bool) -> list[Spans]:
        "Return where each sample's content lies, with all the padding that may not be cut counted as content."
        own = loss_setting(self.engine.learn.loss_func, "ignore_index")
        ignored = [*([DEFAULT_IGNORE_INDEX, self.pad_idx] if own is None else [own]), self.engine.ignored_target]
        spans = [list(sample) for sample in sequences.spans(self.pad_idx, ignored)]
        for (index, length), side in product(enumerate(sequences.lengths), ("trailing", "leading")):
            key, trailing = ((sequences.form, index, each, keeps_targets) for each in (side, "trailing"))
            padded = [(0, each[index][1]) if side == "leading" else (each[index][0], length) for each in spans]
            rows = sorted(
                (row for row, each in enumerate(spans) if each[index] != padded[row]),
                key=lambda row: -count_positions(tuple(spans[row])),
            )
            if rows and key not in self.is_safe:
                row = rows[len(rows) // 2]  # one of middling length has both content and padding to show
                short, some = tuple(spans[row]), batch.take([row] * (1 + self.engine.router.has_norms))
                long = (*short[:index], padded[row], *short[index + 1 :])
                self.is_safe[key] = self.is_safe.get(trailing, True) and self._is_same(
                    some, sequences, index, short, long, keeps_targets
                )
                if not self.is_safe[key] and side == "trailing" and not any(self.is_safe.values()):
                    self._set_aside("its output or its loss depends on the padding")
            for each, uncut in zip(spans, padded, strict=True):
                each[index] = each[index] if self.is_safe.get(key) and self.is_safe.get(trailing, True) else uncut
        return list(map(tuple, spans))

    def _is_same(
        self, some: Batch, sequences: Sequences, index: int, short: Spans, long: Spans, keeps_targets: bool
    ) -> bool:
        "Return whether the model, and a stock loss, give the same with and without one side's padding."
        with may_fail():
            (pred, layers), (long_pred, long_layers) = (
                self._outputs(sequences.cut(some, each), keeps_targets) for each in (short, long)
            )
            pairs = list(zip(pred, long_pred, strict=True))
            lowered = autocast_dtype(self.engine.device) or rounds_to(self.engine.learn.model)
            skipped = short[index][0] - long[index][0]
            dims = [
                (place, dim)
                for place, (a, b) in enumerate(pairs)
                for dim in range(a.ndim)
                if a.shape[dim] != b.shape[dim]
            ]
            is_same = all(agree(a, b, lowered) for a, b in pairs if a.shape == b.shape)
            for a, b in zip(layers, long_layers, strict=False):
                if a.shape[1:] == b.shape[1:] and len(a) != len(b):
                    # A layer may compute in float32, whatever it returns.
                    is_same &= agree(a, b[skipped:][: len(a)], lowered, torch.float32)
            sequences.cut_dims.update(dict.fromkeys(dims if is_same else (), index))
            return is_same
        return False

    def _outputs(self, batch: Batch, keeps_targets: bool) -> tuple[list[Tensor], list[Tensor]]:
        "Return the prediction's tensors with any stock loss, and a few features of each layer's output."
        engine, layers = self.engine, list[Tensor]()

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim == 3 and len(output) == batch.samples:
                layers.append(glimpse(output)[0, :, :16].clone())

        with engine.aside(), torch.no_grad(), ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in engine.learn.model.modules():
                if registries(layer)[0] and not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_hook(note))
            with EqualNoise():
                pred = engine.router.call_model(map_tensors(torch.clone, batch.xb))
            has_loss = (
                not keeps_targets
                and (is_stock(engine.learn.loss_func) or not engine.router.has_users_code)
                and not is_ours(engine.learn.loss_func)
            )
            loss = [engine.loss_function(batch)(pred, *batch.yb)] if has_loss else []
            return [*map(glimpse, tensors_in(pred)), *loss], layers

    def _padded(self, sequences: Sequences, kept: Spans, output: Any) -> Any:
        "Return a piece's output at the full length, and watch whether the loss sends a gradient to its padding."
        output = sequences.padded(output, kept) if self._was_cut else output
        for place, tensor in enumerate(tensors_in(output)):
            dims = {
                dim: sequences.gaps(kept)[index] for (own, dim), index in sequences.cut_dims.items() if own == place
            }
            if dims and tensor.requires_grad:
                tensor.register_hook(partial(self._note_gradient, dims))
        return output

    def _note_gradient(self, dims: dict[int, tuple[int, int]], gradient: Tensor | None) -> None:
        if gradient is not None:
            for dim, (before, after) in dims.items():
                self._at_padding += (
                    gradient.narrow(dim, 0, before).any(),
                    gradient.narrow(dim, gradient.shape[dim] - after, after).any(),
                )

    def _check_gradients(self) -> None:
        if not self._at_padding:
            return
        self._loss_reads_padding, self._at_padding = bool(torch.stack(self._at_padding).any()), []
        if self._loss_reads_padding and self._was_cut:
            raise Refusal(
                "The loss now depends on the model's output at padded positions, which pad_idx has cut off. Mask those "
                "positions in the loss, or leave pad_idx out."
            )

    def _set_aside(self, reason: str) -> None:
        self.engine.warnings.once(
            "padding",
            f"pad_idx is ignored for this model, because {reason}. The updates are not affected, but no time is "
            "saved. Mask the padding in the model and set the loss's ignore_index, or leave pad_idx out.",
        )


@for_every_learner
def _with_pad_idx(learn: Learner) -> Setup:
    if (splitting := running(learn, MicroBatch)) is None or splitting._pad_idx is None:
        return Setup()
    tokens = splitting._n_tokens
    grouping = partial(Trimming, pad_idx=splitting._pad_idx, n_tokens=tokens)
    return Setup(grouping=grouping, sizing=(lambda _: TokenSizing(tokens)) if tokens else None)
