"""fastai callbacks that give the large batch's update in the memory you have.

The names listed here are the public API. The modules they come from are internal.
"""

from importlib.metadata import version

from . import check as check  # adds Learner.check_accumulation
from .accumulate import AccumulateGradients
from .accumulate_batchnorm import AccumulateBatchNorm
from .batchnorm import AccumBatchNorm1d, AccumBatchNorm2d, AccumBatchNorm3d, convert_batchnorm, revert_batchnorm
from .explain import ExplainRetainGraph
from .grow import GrowNetwork
from .micro_batch import MicroBatch
from .problems import AccumulationWarning
from .rotate import RotateLayers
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
    "ExplainRetainGraph",
    "GrowNetwork",
    "IdentityBlock",
    "MicroBatch",
    "RotateLayers",
    "TokenNormalize",
    "convert_batchnorm",
    "revert_batchnorm",
    "widen",
]
