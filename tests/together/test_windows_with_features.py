"""The cases of `core/test_windows.py` that need a feature."""

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import GradientAccumulation
from support import (
    classes,
    learner,
    mlp,
    weights,
)
from torch import nn

from fastai_accum import AccumulateGradients, TokenNormalize


@pytest.mark.parametrize(
    "loss, cbs, cause",
    [
        (nn.CrossEntropyLoss(reduction="none"), [AccumulateGradients(8)], "not a single number"),
        (lambda pred, y: pred[:, 0], [AccumulateGradients(8, exact=False)], "not a single number"),
        (F.cross_entropy, [AccumulateGradients(8), GradientAccumulation(8)], "GradientAccumulation"),
        (F.cross_entropy, [GradientAccumulation(8), TokenNormalize()], "GradientAccumulation"),
        (F.cross_entropy, [AccumulateGradients(8), AccumulateGradients(16)], "Two callbacks"),
        (F.cross_entropy, [AccumulateGradients(3)], r"smaller than the batch size \(4\)"),
        (F.cross_entropy, [AccumulateGradients(8, rescale="samples")], "is a mean"),
        (lambda pred, y: F.cross_entropy(pred, y), [AccumulateGradients(8, rescale="samples")], "is a mean"),
        (F.cross_entropy, [AccumulateGradients(8, rescale=lambda pred, y: -1)], "0 or more"),
        (F.cross_entropy, [AccumulateGradients(8, rescale=lambda pred, y: y)], "one number"),
        (nn.CrossEntropyLoss(reduction="sum"), [AccumulateGradients(8, rescale=len)], "is for a mean"),
        (nn.CrossEntropyLoss(ignore_index=0), [TokenNormalize(1)], "the loss ignores 0"),
    ],
)
def test_bad_set_ups_are_refused_with_the_learner_unharmed(loss, cbs, cause):
    model = mlp()
    learn = learner(model, classes(), 4, loss)
    with pytest.raises(ValueError, match=cause):
        learn.fit(1, cbs=cbs)
    assert torch.equal(weights(learn.model), weights(model))
    assert all(parameter.grad is None for parameter in learn.model.parameters())
    assert "_with_events" not in vars(learn)
