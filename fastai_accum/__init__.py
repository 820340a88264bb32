"""fastai callbacks that give the large batch's update in the memory you have.

The names listed here are the public API. The modules they come from are internal.
"""

from importlib.metadata import version

import fastai.callback.schedule  # noqa: F401  adds the Learner.fine_tune that to_budget wraps

from . import old_paths
from .batchnorm.accumulate_batchnorm import AccumulateBatchNorm
from .batchnorm.layers import AccumBatchNorm1d, AccumBatchNorm2d, AccumBatchNorm3d, convert_batchnorm, revert_batchnorm
from .budget import learner as _learner  # noqa: F401  adds Learner.to_budget
from .checkpointing.activations import CheckpointActivations
from .core.accumulate import AccumulateGradients
from .core.micro_batch import MicroBatch
from .diagnose import check as _check  # noqa: F401  adds Learner.check_accumulation
from .diagnose import memory as _memory  # noqa: F401  adds Learner.memory_report and Learner.bs_find
from .diagnose.explain import ExplainRetainGraph
from .diagnose.gradients import GradientNoiseScale
from .distributed import sharing as _sharing  # noqa: F401  has fits share their windows among processes
from .distributed import to_sharded as _to_sharded  # noqa: F401  adds Learner.to_sharded
from .growth import adding as _adding  # noqa: F401  adds Learner.add_classes
from .growth import loading as _loading  # noqa: F401  has Learner.load grow the model first
from .growth.deepening import deepen
from .growth.grow import GrowNetwork
from .growth.surgery import IdentityBlock, widen
from .hugging_face.learner import hf_learner
from .logits.output_layer import ChunkOutputLayer
from .rotation.rotate import RotateLayers
from .runs.long_runs import Resumable, UpdatesPerEpoch
from .sequences.bptt import TruncateBPTT
from .sequences.unrolling import unroll
from .stepping.in_backward import StepInBackward
from .text import trimming as _trimming  # noqa: F401  serves MicroBatch(pad_idx=…)
from .text.tokens import TokenNormalize
from .utils.messages import AccumulationWarning

old_paths.keep_old_paths()

__version__ = version("fastai_accum")
__all__ = [
    "AccumBatchNorm1d",
    "AccumBatchNorm2d",
    "AccumBatchNorm3d",
    "AccumulateBatchNorm",
    "AccumulateGradients",
    "AccumulationWarning",
    "CheckpointActivations",
    "ChunkOutputLayer",
    "ExplainRetainGraph",
    "GradientNoiseScale",
    "GrowNetwork",
    "IdentityBlock",
    "MicroBatch",
    "Resumable",
    "RotateLayers",
    "StepInBackward",
    "TokenNormalize",
    "TruncateBPTT",
    "UpdatesPerEpoch",
    "convert_batchnorm",
    "deepen",
    "hf_learner",
    "revert_batchnorm",
    "unroll",
    "widen",
]
