"""The callback that defers the logits"""

from typing import Any

from torch import nn

from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.setup import Setup
from fastai_accum.logits.deferring import deferring, output_layer
from fastai_accum.model.blocks import select
from fastai_accum.model.shards import own_parameters
from fastai_accum.model.wrappers import is_fully_sharded, unwrapped


class ChunkOutputLayer(WindowCallback):
    "Run the output layer and the loss on a few tokens at a time, so that the full logits never exist."

    _conflicts = ("ParallelTrainer",)

    def __init__(
        self,
        layer: Any = "auto",  # The module or its name; "auto" is the one tied to an embedding, or else the last
    ) -> None:
        self._layer = None if isinstance(layer, str) and layer == "auto" else layer

    def _setup(self, is_fit: bool) -> Setup:
        self._find()  # refuse early
        return Setup(on_model=(lambda engine: deferring(engine, self._find()),))

    def _find(self) -> nn.Linear:
        model = unwrapped(self.learn.model)
        found = [output_layer(model)] if self._layer is None else select(model, self._layer, "layer")
        if len(found) != 1 or not isinstance(found[0], nn.Linear):
            raise ValueError(
                "ChunkOutputLayer could not find a single nn.Linear layer that makes the logits. Name it, as in "
                'ChunkOutputLayer(layer="lm_head"). learn.model.named_modules() lists the names.'
            )
        if is_fully_sharded(model) and found[0].weight not in own_parameters(model):
            raise ValueError(
                "ChunkOutputLayer needs the output layer's weight after its forward pass, when FSDP has freed it. "
                "Do not pass that layer through fully_shard: leave it to the whole model's call."
            )
        return found[0]
