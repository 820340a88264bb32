"""What each kind of problem must say. Other tests name the kind, with the values that go into the braces."""

import re

import pytest

from fastai_accum import AccumulationWarning

WARNINGS = {
    "coupled loss": "(does|may) not add up",
    "damaged checkpoint": "{}.pt is damaged.*before it",
    "data differs": "first batch after resuming is not",
    "data ran dry": "ran out after {} updates",
    "graphs pile up": r"learn\.log\.{}.* memory grows",
    "growth not reached": "at={} was not reached.*{} updates",
    "half an update": "middle of an update: {} of {} parameters",
    "hidden uses": "StepInBackward saves no memory.*use_reentrant=False",
    "idle flag": "{} .* freezes nothing",
    "layer above fraction": "One layer alone",
    "no noise estimate": "GradientNoiseScale gives no estimate",
    "no part to split": "exact, but no memory is saved.*modules of its own",
    "nothing to freeze": "No BatchNorm layer came with trained statistics",
    "other settings": "learning rate.*new ones",
    "other workers": "num_workers or batch size differs",
    "own streams": "own share",
    "idle block": "does not run.*num_hidden_layers",
    "padding matters": "depends on the padding",
    "parts are compiled": "no memory is saved.*outside torch.compile",
    "samples meet": "Samples affect each other inside",
    "second backward pass": "backward pass of its own.*MicroBatch",
    "not finite": "weights hold NaN.*last good one is kept",
    "unwritten checkpoint": "could not be written.*earlier saves are kept",
    "warm-up skipped": "warm-up is skipped",
    "window rounded": "rounded up to {}",
}
ERRORS = {
    "another run": "holds a run with another {}.*Nothing has been overwritten",
    "bad budget": "cannot be read as a budget",
    "bad freeze": "freeze must be True or False",
    "bad n_tokens": "Give pad_idx, and neither",
    "bad schedule": "must stay above 0",
    "bad split": "split must be a function",
    "callbacks conflict": "cannot work with|cannot split|Two callbacks",
    "cannot be put back": "cannot be put back, because the fit had changed .*{}.*before_epoch",
    "cannot shard": "FSDP cannot shard .*{}",
    "cannot share": "cannot divide this .* among the processes. Give",
    "carried state": "carries {}",
    "DataParallel": r"cannot work with nn\.DataParallel.*distrib_ctx",
    "folder in use": "Another script is training.*another name",
    "fractional epoch": "start_epoch must be a whole number.*Resumable",
    "graph held": "^{} still held.*detach",
    "graph held elsewhere": "global or a closure",
    "later format": "newer version of fastai_accum",
    "loading does not fit": "set by loading a batch.*AccumulateGradients",
    "loss needs the whole batch": "loss has to be added up.*rescale=f.*exact=False",
    "model needs the whole batch": "model has to run on parts.*{}.*exact=False",
    "work per small batch": "{} after each small batch.*after_step",
    "second backward pass": "runs the model with gradients.*MicroBatch",
    "needs the whole gradient": "StepInBackward cannot work with .*{}",
    "needs the whole model": "A sharded model cannot work with .*{}",
    "no batch fits": "Not even one sample fits {}",
    "no bookmark": "Load the optimizer's state",
    "no gradient per sample": r"BatchNorm in training mode \({}\).*eval",
    "no labels": "no labels",
    "no length": "no length.*{}",
    "no output layer": "layer",
    "no time axis": "one target per sequence",
    "no window": "Add AccumulateGradients",
    "nothing fits": "No plan fits.*smallest budget",
    "not on shards": "{} cannot work with a sharded model",
    "not repeatable": "different result.*global generator",
    "count in doubt": "unclear how many samples.*n_batches.*exact=False",
    "rough schedule": "schedule needs.*n_batches.*UpdatesPerEpoch.*exact=False",
    "not storable": "{}.state_dict.* holds a {}",
    "one sample does not fit": r"One sample needs .* but memory is {}\. Try",
    "other blocks": "must run the same blocks.*{}.*same seed",
    "other samples": "processes hold different {} samples.*seed",
    "refused at any size": "(?s)one sample at a time.*CUDNN_STATUS_NOT_SUPPORTED",
    "state cannot be split": "MicroBatch cannot",
    "two samples do not fit": "Two samples do not fit .*AccumulateBatchNorm",
    "uneven loaders": "different lengths",
    "unknown hooks": "communication hooks",
    "unsupported": "{} is not supported",
    "weight of another block": "not among its own parameters",
    "window below all batches": "each of the {} processes",
}


def _pattern(template, values):
    return template.format(*(re.escape(str(value)) for value in values))


def warns(kind, *values):
    return pytest.warns(AccumulationWarning, match=_pattern(WARNINGS[kind], values))


def refuses(kind, *values, error=ValueError):
    return pytest.raises(error, match=_pattern(ERRORS[kind], values))
