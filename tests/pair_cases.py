"""A small problem on which any of our callbacks can be compared with plain fastai."""

import copy
import math

import torch
from support import Retrace, Trained, randn
from tagger import Tagger, deepen
from torch import nn

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ChunkOutputLayer,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    MicroBatch,
    Resumable,
    RotateLayers,
    StepInBackward,
    TokenNormalize,
    TruncateBPTT,
    UpdatesPerEpoch,
)

OURS = {
    "AccumulateGradients": lambda window: AccumulateGradients(window),
    "MicroBatch": lambda window: MicroBatch(3),
    "TokenNormalize": lambda window: TokenNormalize(),
    "AccumulateBatchNorm": lambda window: AccumulateBatchNorm(exact=True),
    "CheckpointActivations": lambda window: CheckpointActivations("*blocks"),
    "TruncateBPTT": lambda window: TruncateBPTT(3),
    "GrowNetwork": lambda window: GrowNetwork(deepen, 1, warmup=1),
    "RotateLayers": lambda window: RotateLayers(0.7, layers="*blocks.?", seed=0),
    "GradientNoiseScale": lambda window: GradientNoiseScale(),
    "ExplainRetainGraph": lambda window: ExplainRetainGraph(),
    "ChunkOutputLayer": lambda window: ChunkOutputLayer(),
    "UpdatesPerEpoch": lambda window: UpdatesPerEpoch(math.ceil(24 / window)),
    "Resumable": lambda window: Resumable("run", every=2),
    "StepInBackward": lambda window: StepInBackward(),
}


class WithLogits(nn.Module):
    "Adds to its input what cross-entropy would take from an output layer, so that this can be chunked."

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, 5).double()

    def forward(self, x):
        return x + self.layer(x).logsumexp(-1, keepdim=True) / 4


class Regressor(Tagger):
    "Takes (samples, length, 2, 3), which CutMix can read as images, and gives (samples, length, 3)."

    is_recurrent = False

    def __init__(self, norms, has_logits):
        super().__init__(norms, blocks=2)
        self.head = WithLogits(3) if has_logits else nn.Identity()

    def reset(self):
        pass

    def forward(self, x):
        output = self.head(super().forward(x.flatten(2)[..., :5]).mT)
        return (output, [output * 2], [output + 1]) if self.is_recurrent else output


class Case:
    "Our callbacks of these `names`, with accumulation added where they are about nothing else."

    def __init__(self, names, dtype=torch.float64):
        needs_window = {"AccumulateBatchNorm", "GradientNoiseScale"} & set(names)
        has_window = {"AccumulateGradients", "MicroBatch"} & set(names)
        self.names = [*names, *["AccumulateGradients"] * bool(needs_window and not has_window)]
        self.batches_per_window = 2 if "AccumulateGradients" in self.names else 1
        self.norms = int("AccumulateBatchNorm" in names)
        self.has_logits = "ChunkOutputLayer" in names
        self.model, self.trained = Regressor(self.norms, self.has_logits).to(dtype), Trained()
        self.data = randn(24, 4, 2, 3).to(dtype), randn(24, 4, 3).to(dtype)
        self._changes_what_trains = bool({"GrowNetwork", "RotateLayers"} & set(names))

    @property
    def start(self):
        "The reference's model."
        return deepen(copy.deepcopy(self.model)) if "GrowNetwork" in self.names else self.model

    def callbacks(self, window):
        return [OURS[name](window) for name in self.names] + [self.trained] * self._changes_what_trains

    def retrace(self):
        return [Retrace(self.trained)] * self._changes_what_trains
