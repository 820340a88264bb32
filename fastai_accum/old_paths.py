"""Open the exports of earlier releases, which name classes by the modules that they were in then"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {  # by the old module: the new one, and the names
    "accumulate": ("core.accumulate", "AccumulateGradients"),
    "accumulate_batchnorm": ("batchnorm.accumulate_batchnorm", "AccumulateBatchNorm"),
    "batchnorm": (
        "batchnorm.layers",
        "_empty_layer AccumBatchNorm1d AccumBatchNorm2d AccumBatchNorm3d convert_batchnorm",
    ),
    "bptt": ("sequences.bptt", "TruncateBPTT"),
    "budget": ("budget.to_budget", "WithinBudget"),
    "callback": ("core.callback", "StageRunner"),
    "checkpointing": ("checkpointing.activations", "CheckpointActivations CheckpointPlan"),
    "explain": ("diagnose.explain", "ExplainRetainGraph"),
    "fit.pairing": ("hugging_face.keywords", "with_targets _collated"),
    "gradients": ("diagnose.gradients", "GradientNoiseScale"),
    "grow": ("growth.grow", "GrowNetwork"),
    "hugging_face": ("hugging_face.learner", "KeywordLearner ReadOutputs WeighTokens models_own_loss _Loaders"),
    "measure.plan_table": ("budget.choices", "BudgetPlan"),
    "micro_batch": ("core.micro_batch", "MicroBatch"),
    "model.keywords": ("hugging_face.keywords", "ByBlocks as_keywords"),
    "output_layer": ("logits.output_layer", "ChunkOutputLayer"),
    "plain.problems": ("utils.messages", "Warnings"),
    "rotate": ("rotation.rotate", "RotateLayers"),
    "sequences": ("sequences.unrolling", "unroll"),
    "surgery": ("growth.surgery", "IdentityBlock widen"),
    "tokens": ("text.tokens", "TokenNormalize"),
}


def _look_up(old: str, name: str) -> Any:
    new, moved = _MOVED[old]
    if name not in moved.split():
        raise AttributeError(f"module 'fastai_accum.{old}' has no attribute {name!r}")
    return getattr(import_module(f"fastai_accum.{new}"), name)


def keep_old_paths() -> None:
    "Let pickle find the moved names. Call this after importing the folders, since some have an old module's name."
    for old in _MOVED:
        module = sys.modules.setdefault(path := f"fastai_accum.{old}", ModuleType(path))
        vars(module)["__getattr__"] = partial(_look_up, old)
