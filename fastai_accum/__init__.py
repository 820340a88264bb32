"""fastai callbacks that give the large batch's update in the memory you have.

The names listed here are the public API. The modules they come from are internal.
"""

from importlib.metadata import version

from . import check as check  # adds Learner.check_accumulation
from .accumulate import AccumulateGradients
from .problems import AccumulationWarning
from .tokens import TokenNormalize

__version__ = version("fastai_accum")
__all__ = ["AccumulateGradients", "AccumulationWarning", "TokenNormalize"]
