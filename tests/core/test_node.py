"""A split model is one node in the graph, and a guess of its gradient costs time but never correctness."""

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, CancelBatchException
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT, SkipValidation, Watch, accumulation_error, classes, learner, mlp, trained_pair

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.trials import IN_TRIAL

WAYS = {"gathered": (4, lambda: AccumulateGradients(16)), "split": (16, lambda: MicroBatch(4))}
ways = pytest.mark.parametrize("bs, make", WAYS.values(), ids=WAYS)
LOSSES = {
    "mean": F.cross_entropy,
    "two terms": lambda pred, y: F.cross_entropy(pred, y, ignore_index=0) + pred.square().mean(),
    "scaled by the batch": lambda pred, y: F.cross_entropy(pred, y) * (1 + y.sum().item() / 9),
    "weighed in Python": lambda pred, y: F.cross_entropy(pred, y) + y.sum().item() / 9 * pred.square().mean(),
    "coupled": lambda pred, y: F.cross_entropy(pred - pred.mean(0), y),
    "without a gradient": lambda pred, y: pred.sum() * 0,
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(LOSSES)), min_size=5, max_size=5), st.sampled_from(list(WAYS.values())))
def test_a_loss_that_changes_from_one_update_to_the_next(names, way):
    def fit(learn):
        learn.loss_func = lambda pred, y: LOSSES[["mean", *names][learn.train_iter]](pred, y)
        learn.fit(2, cbs=SkipValidation())

    torch.manual_seed(0)
    assert accumulation_error(mlp(), classes(), F.cross_entropy, [way[1]()], way[0], fit=fit) < EXACT


@ways
@pytest.mark.parametrize("name, passes", [("two terms", 1.05), ("scaled by the batch", 1.05), ("coupled", 2)])
def test_how_often_the_model_and_the_loss_see_a_sample(name, passes, bs, make):
    learn, seen, logged = learner(mlp(), classes(320), bs, F.cross_entropy, [make(), SkipValidation()]), [], []
    learn.loss_func = lambda pred, y: logged.append(len(y)) or LOSSES[name](pred, y)
    learn.model.register_forward_pre_hook(lambda _, xb: None if IN_TRIAL.get() else seen.append(len(xb[0])))
    learn.fit(1)
    assert sum(seen) == passes * 320 and logged == [16] * 20


@ways
def test_a_callback_that_accumulates_by_cancelling_batches(bs, make):
    def every_other(callback):
        if callback.learn.iter % 2 == 0:
            raise CancelBatchException

    def shared():
        return [Callback(after_backward=every_other)]

    assert accumulation_error(mlp(), classes(64), LOSSES["two terms"], [make()], bs, shared=shared) < EXACT


@ways
def test_callbacks_see_the_large_batch_and_its_predictions(bs, make):
    def shared():
        return [Watch("after_batch", lambda learn: (learn.x, vars(learn)["pred"].detach(), learn.iter, learn.n_iter))]

    ours, reference = trained_pair(mlp(), classes(), F.cross_entropy, [make()], bs, shared=shared)
    torch.testing.assert_close(ours.watch.seen, reference.watch.seen)
