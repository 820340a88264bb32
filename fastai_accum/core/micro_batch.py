"""Keep your batch size, and run each batch through the model in pieces"""

from functools import partial
from typing import Any, Literal

from fastai.callback.core import Callback

from fastai_accum.core.accumulate import AccumulateGradients
from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.objective import read_rescale
from fastai_accum.core.setup import Rescale, Setup, Split
from fastai_accum.model.blocks import called_modules
from fastai_accum.model.sizing import Sizing
from fastai_accum.utils.messages import true_or_false, whole_number
from fastai_accum.utils.sizes import read_bytes


class MicroBatch(WindowCallback):
    "Split each batch into micro-batches, and make the update that the whole batch would give."

    _sets_update = True
    _conflicts = ("TensorBoardProjectorCallback",)
    # For exports that lack them:
    _n_tokens: int | None = None
    _modules: Any = None
    _rescale: Rescale = "auto"
    _split: Split | None = None
    _exact = True

    def __init__(
        self,
        size: int | Literal["auto"] = "auto",  # Samples at a time; "auto" finds the most that fit
        *,
        memory: int | str | None = None,  # A limit for "auto", in bytes or as "2GB"; None is what the device has free
        whole_loss: bool | Literal["auto"] = "auto",  # Give the loss the whole batch (True) or micro-batches (False)
        pad_idx: int | None = None,  # The padding token: sort by length, and trim each micro-batch's padding
        n_tokens: int | None = None,  # With `pad_idx`, instead of `size`: tokens at a time, padding included
        modules: Any = "auto",  # The parts to split, as modules, classes or names; the rest sees the whole batch
        rescale: Rescale = "auto",  # What the loss divides by: "auto", "samples", or a function `f(pred, *yb)`
        split: Split | None = None,  # Your own `split(batch, size)`, for batches with an unusual layout
        exact: bool = True,  # False accepts an approximation where the exact update is slow or impossible
    ) -> None:
        self._size = None if size == "auto" else whole_number('size, unless it is "auto",', size)
        self._memory = None if memory is None else read_bytes(memory)
        if self._size and self._memory:
            raise ValueError(
                f"size={size} leaves nothing for memory={memory!r} to decide. "
                f"Use either MicroBatch({size}) or MicroBatch(memory={memory!r})."
            )
        if whole_loss != "auto" and not isinstance(whole_loss, bool):
            raise ValueError(f'whole_loss must be True, False or "auto", not {whole_loss!r}.')
        self._whole_loss = None if whole_loss == "auto" else whole_loss
        self._pad_idx = None if pad_idx is None else whole_number("pad_idx", pad_idx, least=None)
        self._n_tokens = None if n_tokens is None else whole_number("n_tokens", n_tokens)
        if self._n_tokens and (pad_idx is None or self._size or self._memory):
            raise ValueError(
                "n_tokens sets each micro-batch's size from the length of its text. Give pad_idx, and neither size "
                f"nor memory: MicroBatch(n_tokens={n_tokens}, pad_idx=tokenizer.pad_token_id)."
            )
        self._modules = None if isinstance(modules, str) and modules == "auto" else modules
        if modules is None or (self._modules is not None and (whole_loss is False or pad_idx is not None)):
            raise ValueError(
                'modules must name parts of the model, as in MicroBatch(8, modules="encoder"), or be left out. '
                "It cannot be combined with whole_loss=False or pad_idx."
            )
        if split is not None and (not callable(split) or pad_idx is not None or self._modules is not None):
            raise ValueError(
                "split must be a function split(batch, size) that returns the micro-batches. "
                "It cannot be combined with pad_idx or modules."
            )
        self._rescale, self._split, self._exact = read_rescale(rescale), split, true_or_false("exact", exact)
        self.micro_size = self._size  # The size that the latest training batch was split by

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(
            sizing=(lambda _: Sizing(self._size)) if self._size else None,
            exact=self._exact,
            whole_loss=self._whole_loss,
            rescale=self._rescale,
            split=self._split,
            modules=None if self._modules is None else partial(called_modules, wanted=self._modules),
            on_size=lambda size: vars(self).update(micro_size=size),
        )

    def _resized(self, size: int) -> "MicroBatch":
        modules = "auto" if self._modules is None else self._modules
        return MicroBatch(size, modules=modules, rescale=self._rescale, split=self._split, exact=self._exact)

    def _for_reference(self, batches: int) -> Callback | None:
        return None if self._rescale == "auto" else AccumulateGradients(n_batches=batches, rescale=self._rescale)
