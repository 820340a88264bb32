"""fastai callbacks that give the large batch's update in the memory you have.

The names listed here are the public API. The modules they come from are internal.
"""

from importlib.metadata import version

from . import budget as budget  # adds Learner.to_budget
from . import callback as callback  # names the class that exports store
from . import check as check  # adds Learner.check_accumulation
from . import memory as memory  # adds Learner.memory_report and Learner.bs_find
from .accumulate import AccumulateGradients
from .accumulate_batchnorm import AccumulateBatchNorm
from .batchnorm.layers import AccumBatchNorm1d, AccumBatchNorm2d, AccumBatchNorm3d, convert_batchnorm, revert_batchnorm
from .bptt import TruncateBPTT
from .checkpointing import CheckpointActivations
from .explain import ExplainRetainGraph
from .gradients import GradientNoiseScale
from .grow import GrowNetwork
from .hugging_face import hf_learner
from .micro_batch import MicroBatch
from .output_layer import ChunkOutputLayer
from .plain.problems import AccumulationWarning
from .rotate import RotateLayers
from .sequences import unroll
from .surgery import IdentityBlock, widen
from .tokens import TokenNormalize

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
    "RotateLayers",
    "TokenNormalize",
    "TruncateBPTT",
    "convert_batchnorm",
    "hf_learner",
    "revert_batchnorm",
    "unroll",
    "widen",
]
