"""The cases of `core/test_with_fastai.py` that need a feature."""

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    CancelFitException,
)
from support import (
    EXACT,
    RaiseAt,
    classes,
    error,
    learner,
    mlp,
    trained_pair,
)
from test_with_fastai import LOSS

from fastai_accum import AccumulateGradients, TokenNormalize


@pytest.mark.parametrize("loss", [LOSS, F.cross_entropy, lambda pred, y, **kwargs: F.cross_entropy(pred, y, **kwargs)])
def test_get_preds(loss):
    ours, reference = trained_pair(mlp(), classes(), loss, [AccumulateGradients(16), TokenNormalize()])
    torch.testing.assert_close(ours.get_preds(with_loss=True), reference.get_preds(with_loss=True))


EVENTS = [
    "before_batch",
    "after_pred",
    "after_loss",
    "before_backward",
    "after_backward",
    "before_step",
    "after_step",
    "after_batch",
]


@pytest.mark.parametrize("exception", [RuntimeError, KeyboardInterrupt, CancelFitException])
@pytest.mark.parametrize("event", [*EVENTS, "before_fit", "before_train", "before_validate", "after_epoch"])
def test_the_fit_after_an_interrupted_one_is_a_fresh_learners(event, exception):
    data = classes()
    learn = learner(mlp(), data, 4, LOSS, [AccumulateGradients(16), TokenNormalize()])
    attached = learn._with_events
    try:
        learn.fit(2, cbs=RaiseAt(event, 2 if event in EVENTS else 1, exception))
    except (RuntimeError, KeyboardInterrupt):
        assert exception is not CancelFitException
    assert not any(parameter.grad is not None and parameter.grad.any() for parameter in learn.model.parameters())
    assert "accumulate" not in vars(learn.recorder.loss)
    assert learn._with_events is attached and attached.engine is None
    fresh = learner(learn.model, data, 16, LOSS)
    start = learner(learn.model, data, 16, LOSS).model
    learn.fit(1, reset_opt=True)
    fresh.fit(1)
    assert error(learn, fresh, start) < EXACT


def test_passed_to_fit_it_leaves_nothing_behind():
    model, data = mlp(), classes()
    ours, plain = learner(model, data, 4, LOSS), learner(model, data, 4, LOSS)
    ours.fit(1, cbs=[TokenNormalize(), AccumulateGradients(16)])
    plain.fit(1)
    assert vars(ours).keys() == vars(plain).keys()
