"""The public names are still in the modules that earlier releases defined them in."""

import importlib

import pytest

import fastai_accum

MODULES = {
    "accumulate": "AccumulateGradients",
    "accumulate_batchnorm": "AccumulateBatchNorm",
    "batchnorm": "AccumBatchNorm1d AccumBatchNorm2d AccumBatchNorm3d convert_batchnorm revert_batchnorm",
    "batchnorm.layers": "AccumBatchNorm1d AccumBatchNorm2d AccumBatchNorm3d convert_batchnorm revert_batchnorm",
    "bptt": "TruncateBPTT",
    "checkpointing": "CheckpointActivations",
    "explain": "ExplainRetainGraph",
    "gradients": "GradientNoiseScale",
    "grow": "GrowNetwork",
    "hugging_face": "hf_learner",
    "micro_batch": "MicroBatch",
    "output_layer": "ChunkOutputLayer",
    "plain.problems": "AccumulationWarning",
    "problems": "AccumulationWarning",
    "rotate": "RotateLayers",
    "sequences": "unroll",
    "surgery": "IdentityBlock widen",
    "tokens": "TokenNormalize",
}


@pytest.mark.parametrize("module", MODULES)
def test_a_public_name_is_where_it_was(module):
    found = {}
    exec(f"from fastai_accum.{module} import *", found)
    assert all(found[name] is getattr(fastai_accum, name) for name in MODULES[module].split())


def test_an_old_module_holds_nothing_else():
    assert fastai_accum.micro_batch is importlib.import_module("fastai_accum.micro_batch")
    assert not hasattr(fastai_accum.micro_batch, "Splitting")
