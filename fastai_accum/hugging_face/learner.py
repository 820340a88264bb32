"""A `Learner` that passes batches as keywords and reads the model's own loss"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper
from fastai.torch_core import default_device, get_model
from torch import Tensor, nn, optim

from fastai_accum.core.callback import WindowCallback, engine_of, for_every_learner
from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batches_in
from fastai_accum.core.setup import Setup
from fastai_accum.hugging_face.cutting import split_for, without_padding
from fastai_accum.hugging_face.keywords import ByBlocks, as_keywords, label_names, pairing, read_output, with_targets
from fastai_accum.hugging_face.metrics import counting_as_the_loss_does, shift_of_model
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX
from fastai_accum.measure.quantised import load_with_scales
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.torch_private import hook_registries
from fastai_accum.utils.trials import IN_TRIAL


class ReadOutputs(Callback):
    "Shows the loss function the model's loss, and everything after it the logits."

    order = -9  # ahead of all that read the prediction

    def __init__(self, has_own_loss: bool) -> None:
        self._has_own_loss = has_own_loss

    def after_pred(self) -> None:
        learn = self.learn
        loss, logits = read_output(learn.pred)
        learn.pred = {"loss": loss, "logits": logits} if self._has_own_loss else logits

    def after_loss(self) -> None:
        if self._has_own_loss:
            self.learn.pred = self.learn.pred["logits"]


def models_own_loss(pred: dict[str, Any], *_: Any, reduction: str = "mean") -> Tensor:
    "Return the loss that the model has computed. This is the learner's loss function."
    if reduction == "none":
        raise ValueError(
            "with_loss=True needs a loss for each sample, but the model's own loss is one number for the batch. "
            "Pass a loss_func to hf_learner, or leave with_loss out."
        )
    if pred["loss"] is None:
        raise ValueError(
            "The model returned no loss, so the batches seem to have no labels. Have the collator add them, as "
            "DataCollatorForLanguageModeling does, under the name that the model's forward takes."
        )
    return cast(Tensor, pred["loss"])


class WeighTokens(WindowCallback):
    "Has the losses that are shown count each token alike, where the labels are tokens."

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(shown_weight=self._tokens)

    def _tokens(self, learn: Learner) -> Tensor | None:
        shift = shift_of_model(learn) if learn.yb else None
        return None if shift is None else (learn.yb[0][:, shift:] != DEFAULT_IGNORE_INDEX).sum()


class _Loaders(DataLoaders):  # type: ignore[misc]
    def new_empty(self) -> DataLoaders:
        "Return empty loaders for `export`. fastai's own method needs fastai's datasets."
        return DataLoaders(pairing([]), pairing([]), path=self.path, device=self.device)


class KeywordLearner(Learner):
    "A learner whose batches are dictionaries, also in any loader that is given later, as to `get_preds`."

    @contextmanager
    def taking_keywords(self) -> Iterator[None]:
        "Have the model take a whole batch as its one argument within the block."
        model = unwrapped(self.model)
        is_hooked = as_keywords in hook_registries(model)[0].values()
        with (
            nullcontext() if is_hooked else model.register_forward_pre_hook(as_keywords, with_kwargs=True, prepend=True)
        ):
            yield

    def _with_events(self, *args: Any, **kwargs: Any) -> None:
        is_empty = args[1:2] == ("validate",) and batches_in(self.dl) == 0  # of which the progress bar would warn
        with self.taking_keywords(), ExitStack() as stack:
            if args[1:2] in (("train",), ("validate",)):
                stack.enter_context(counting_as_the_loss_does(self, self.loss_func is models_own_loss))
            if is_empty:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Your generator is empty")
            cast(Any, super())._with_events(*args, **kwargs)

    def load(self, *args: Any, **kwargs: Any) -> Any:
        model = get_model(self.model)
        with overridden(model, load_state_dict=partial(load_with_scales, model)):
            return cast(Any, super()).load(*args, **kwargs)

    def per_sample_grads(self, *args: Any, **kwargs: Any) -> Any:
        with self.taking_keywords():
            return cast(Any, super()).per_sample_grads(*args, **kwargs)

    def _split(self, b: Any) -> None:
        b = with_targets(b) if isinstance(b, Mapping) else b
        has_targets = label_names(b[0]) or not any(is_a(callback, "GatherPredsCallback") for callback in self.cbs)
        self.xb, self.yb = tuple(b[:1]), tuple(b[1:]) if has_targets else ()


def _only_what_is_read(learn: Learner, call: Callable[..., Any], *xb: Any) -> Any:
    "Leave out the outputs that `ReadOutputs` would drop, so that nothing has to join them."
    output, first = call(*xb), cast(Engine, engine_of(learn)).events.handlers("after_pred")[:1]
    if not first or not isinstance(reader := first[0].callback, ReadOutputs):
        return output
    loss, logits = read_output(output)
    if reader._has_own_loss and IN_TRIAL.get():
        logits = without_padding(unwrapped(learn.model), xb[0], logits)
    return {"loss": loss if reader._has_own_loss else None, "logits": logits}


@for_every_learner
def _cutting_keywords(learn: Learner) -> Setup:
    if not isinstance(learn, KeywordLearner):
        return Setup()
    return Setup(
        split_for=lambda xb: split_for(unwrapped(learn.model), xb), around_model=(partial(_only_what_is_read, learn),)
    )


def hf_learner(
    model: nn.Module,  # Takes a batch as keywords, and returns its loss
    train: Any,  # A torch or fastai loader of dictionaries or `BatchEncoding`s
    valid: Any = None,  # The same for validation
    **kwargs: Any,  # For `Learner`. A `loss_func` gets the logits and the labels, in place of the model's own loss
) -> Learner:
    "Make a `Learner` from a Hugging Face model and its loaders. `learn.model` is `model` itself."
    dls = _Loaders(pairing(train), pairing([] if valid is None else valid))
    dls.n_inp, dls.device = 1, getattr(train, "device", None) or default_device()
    has_own_loss = kwargs.get("loss_func") is None
    options = {"splitter": ByBlocks(model), **kwargs, **({"loss_func": models_own_loss} if has_own_loss else {})}
    maker = getattr(opt_func := kwargs.get("opt_func"), "func", opt_func)
    if isinstance(maker, type) and issubclass(maker, optim.Optimizer):
        options["opt_func"] = partial(OptimWrapper, opt=opt_func)
    return KeywordLearner(dls, model, **options).add_cbs([ReadOutputs(has_own_loss), *[WeighTokens()] * has_own_loss])
