"""Have a fit's output layers return deferred logits, and keep those right"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastai_accum.core.engine import Engine
from fastai_accum.core.events import LOSS_EVENTS
from fastai_accum.core.setup import Listener
from fastai_accum.logits.tensor import DeferredLogits, linear, settle
from fastai_accum.loss.stock import is_stock
from fastai_accum.model.in_place import are_plain, can_be_exchanged, exchanging
from fastai_accum.utils.attributes import is_ours
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.torch_private import registries
from fastai_accum.utils.trials import IN_TRIAL


def output_layer(model: nn.Module) -> nn.Linear | None:
    "Return the last linear layer that is tied to an embedding, or else the last of all."
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return next(reversed([layer for layer in linear if registries(layer)[0].get("weight") in tables] or linear), None)


class _Deferring:
    def __init__(self, engine: Engine, layer: nn.Linear) -> None:
        self.engine, self.layer, self._was_called = engine, layer, False
        self.others: list[nn.Linear] = []  # the output layers of other networks, such as a teacher
        self.stack, self.looking = ExitStack(), ExitStack()
        self._seen = set(engine.learn.model.modules())

    def note_network(self, module: nn.Module, _: Any) -> None:
        "Defer the logits of any other network that the user's code calls, if it has the same classes."
        if module not in self._seen:
            self._seen.update(module.modules())
            layer = output_layer(module) if can_be_exchanged(module) else None
            if layer and layer.out_features == self.layer.out_features and "forward" not in vars(layer):
                self.others.append(layer)
                self.stack.enter_context(exchanging(layer, self.deferred))

    def say(self, reason: str, fix: str = "Remove ChunkOutputLayer") -> None:
        if self.engine.learn.training and not IN_TRIAL.get():
            self.engine.warnings.once(
                "logits", f"ChunkOutputLayer saves no memory, because {reason}. The updates are not affected. {fix}."
            )

    def on_read(self, reader: str) -> None:
        fix = "Use only per-token operations on the logits, none in place, or remove ChunkOutputLayer"
        self.say(f"{reader.strip('_')} needs all the logits", fix)

    def deferred(self, func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        readers = self.engine.events.handlers("after_batch")  # as for `get_preds`
        is_read = not self.engine.learn.training and not all(each.is_per_update for each in readers)
        if is_read or func is not F.linear or kwargs or not are_plain(*args):
            return None
        x, weight, bias = (*args, None)[:3]
        splitter = self.engine.splitter  # outside a piece, the layer has the whole batch
        pieces = 1 if splitter.is_paused else math.ceil(splitter.samples / (splitter.sizing.size or math.inf))
        return linear(x, weight, bias, on_read=self.on_read, pieces=max(1, pieces))

    def replace(self, func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        self._was_called = True
        if (logits := self.deferred(func, *args, **kwargs)) is None:
            self.say("the layer's weight is parametrised, or its weight or input is not a plain tensor")
        return logits

    def before_step(self) -> None:
        if not self._was_called:
            self.say("the model does not call that layer, or is compiled", "Name the output layer with layer=")
        self.looking.close()  # it slows every module's call
        self.settle()

    def settle(self) -> None:
        "Make the logits that are still held independent of the weights, which are about to change."
        is_deferred = any(isinstance(each, DeferredLogits) for each in tensors_in(vars(self.engine.learn).get("pred")))
        if is_deferred and self.engine.router.predictions_are_read() is False:
            self.engine.learn.pred = None
        for weight in [each for layer in (self.layer, *self.others) for each in layer.parameters() if each.ndim == 2]:
            settle(weight)


@contextmanager
def deferring(engine: Engine, layer: nn.Linear) -> Iterator[None]:
    "Have `layer` return deferred logits within the block."
    this = _Deferring(engine, layer)
    engine.listeners.append(listener := Listener(before_weights_go=this.before_step))
    with this.stack, this.looking:
        this.stack.callback(this.settle)
        this.stack.callback(engine.listeners.remove, listener)
        if can_be_exchanged(engine.learn.model):
            this.stack.enter_context(exchanging(layer, this.replace))
            if engine.events.users("before_batch", *LOSS_EVENTS) or not (
                is_stock(engine.learn.loss_func) or is_ours(engine.learn.loss_func)
            ):
                this.looking.enter_context(nn.modules.module.register_module_forward_pre_hook(this.note_network))
        yield
