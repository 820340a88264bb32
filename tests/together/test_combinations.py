"""Any of our callbacks together, in any order. `COMBINATIONS=10000 pytest -k combinations` draws more."""

import copy
import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientClip
from fastai.optimizer import OptimWrapper, RMSProp
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import CASES
from support import EXACT, OPTIMIZERS, Retrace, SkipValidation, Trained, error, learner, padded_tokens
from tagger import Tagger, deepen

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    MicroBatch,
    RotateLayers,
    TokenNormalize,
    TruncateBPTT,
)

SEPARABLE = {name: loss for name, (problem, loss, _) in CASES.items() if problem == "tokens"}
LOSSES = SEPARABLE | {"coupled": lambda pred, y: F.cross_entropy(pred - pred.mean(0) / 2, y).sqrt()}
OPTIMIZERS = OPTIMIZERS | {
    "rmsprop": partial(RMSProp, eps=1e-5),
    "torch": partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-5),
}


def draw_callbacks(draw, loss, size, batches, norms):
    "Ours, whether they split the batch, and whether they grow the model."
    splits = loss == "coupled" or draw(st.booleans())
    fillings = [AccumulateGradients(size * batches), AccumulateGradients(n_batches=batches)]
    if splits:
        fillings = [MicroBatch(size), MicroBatch(size, whole_loss=True), MicroBatch()]
    optional = [
        CheckpointActivations(draw(st.sampled_from(["auto", "blocks.0", "blocks"]))),
        ExplainRetainGraph(),
        GradientNoiseScale(),
        GrowNetwork(deepen, draw(st.integers(0, 1)), warmup=draw(st.integers(0, 2))),
        RotateLayers(0.7, every=draw(st.integers(1, 2)), seed=draw(st.integers(0, 9)), park=draw(st.booleans())),
        *[TruncateBPTT(draw(st.integers(2, 4)))] * (not splits),
        *[TokenNormalize()] * (loss == "plain function"),  # which it leaves as it is
    ]
    chosen = [callback for callback in optional if draw(st.booleans())]
    cbs = [draw(st.sampled_from(fillings)), *chosen, *[AccumulateBatchNorm(exact=True)] * bool(norms)]
    return draw(st.permutations(cbs)), splits, any(isinstance(callback, GrowNetwork) for callback in cbs)


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("COMBINATIONS", 40)))
@given(st.data(), st.sampled_from(list(LOSSES)) | st.just("plain function"), st.sampled_from(list(OPTIMIZERS)))
def test_any_combination_in_any_order(data, loss, opt):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 9999)))
    size, batches, norms = draw(st.integers(1, 4)), draw(st.integers(2, 3)), draw(st.sampled_from([0, 0, 0, 1, 2]))
    model = Tagger(norms, blocks=draw(st.integers(2, 3)))
    samples = padded_tokens(draw(st.integers(2, 2 * size * batches + 1)), length=4, shortest=1)
    cbs, splits, grows = draw_callbacks(draw, loss, size, batches, norms)
    clips, trained = draw(st.booleans()), Trained()
    start = deepen(copy.deepcopy(model)) if grows else model

    def fitted(model, bs, *cbs):
        cbs = [*cbs, SkipValidation(), *[GradientClip(0.3)] * clips]
        learn = learner(model, samples, bs, LOSSES[loss], cbs, opt=OPTIMIZERS[opt])
        learn.fit_one_cycle(2, 0.02, wd=0.1) if opt != "rmsprop" else learn.fit(2, 0.002)
        return learn

    ours = fitted(model, size * batches if splits else size, *cbs, trained)
    reference = fitted(start, size * batches, Retrace(trained))
    assert error(ours, reference, start) < EXACT
    torch.testing.assert_close(dict(ours.model.named_buffers()), dict(reference.model.named_buffers()))
