"""The cases of `core/test_micro_batch.py` that need a feature."""

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import (
    AWD_LSTM,
    Perplexity,
    awd_lstm_clas_config,
    get_text_classifier,
    rnn_cbs,
)
from support import (
    EXACT,
    EXACT_FLOAT32,
    ClassesFirst,
    classes,
    error,
    learner,
    mlp,
    padded_tokens,
    weights,
)
from test_micro_batch import assert_same, split_pair
from text_models import VOCABULARY
from torch import nn
from vision_models import cnn, images

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, MicroBatch, TokenNormalize


def test_with_token_normalize():
    model, data = ClassesFirst(), padded_tokens()
    loss = nn.CrossEntropyLoss(reduction="sum")
    ours, reference = split_pair(
        model, data, loss, TokenNormalize(), MicroBatch(3), reference_loss=F.cross_entropy, metrics=Perplexity
    )
    assert error(ours, reference, model) < EXACT
    assert ours.validate()[1] == pytest.approx(F.cross_entropy(reference.model(data[0]), data[1]).exp().item())


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda pred, y: F.cross_entropy(pred, y).sqrt()])
def test_with_exact_batchnorm(loss):
    model = cnn()
    ours, reference = split_pair(model, images(), loss, AccumulateBatchNorm(exact=True), MicroBatch(3))
    assert_same(ours, reference, model)
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())


@pytest.mark.parametrize("whole_loss", [False, True])
def test_sliding_batchnorm_is_the_same_however_the_window_is_filled(whole_loss):
    model, data = cnn(), images(48)
    split = learner(model, data, 16, F.cross_entropy, [MicroBatch(4, whole_loss=whole_loss), AccumulateBatchNorm()])
    gathered = learner(model, data, 4, F.cross_entropy, [AccumulateGradients(16), AccumulateBatchNorm()])
    for learn in split, gathered:
        learn.fit(2)
    assert error(split, gathered, model) < EXACT


def test_awd_lstm_classifier():
    config = awd_lstm_clas_config | {"emb_sz": 6, "n_hid": 8, "n_layers": 2}
    model = get_text_classifier(AWD_LSTM, VOCABULARY, 3, 4, config, 1e-30, ps=[0.0])
    ids = torch.randint(2, VOCABULARY, (8, 12))
    ids[3:, :4] = ids[6:, :8] = 1  # as fastai pads them: whole chunks, in front
    learners = []
    for cbs in [MicroBatch(3), AccumulateBatchNorm(exact=True)], []:
        learn = learner(nn.Linear(1, 1), (ids, torch.arange(8) % 3), 8, F.cross_entropy, [*cbs, *rnn_cbs(2.0, 1.0)])
        learn.model = get_text_classifier(AWD_LSTM, VOCABULARY, 3, 4, config, 1e-30, ps=[0.0]).double()
        learn.model.load_state_dict(model.state_dict())
        learn.fit(2)
        learners.append(learn)
    assert_same(*learners, model, EXACT_FLOAT32)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"size": 0}, "at least 1"),
        ({"size": 2.5}, "whole number"),
        ({"size": "big"}, "whole number"),
        *(({"memory": memory}, "cannot be read") for memory in ["lots", "2 parsecs", "-1GB", 0, "1,5GB", True]),
        ({"size": 4, "memory": "1GB"}, "nothing for memory"),
        ({"whole_loss": "yes"}, "whole_loss must be"),
        ({"pad_idx": "<pad>"}, "pad_idx must be"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        MicroBatch(**arguments)


@pytest.mark.parametrize(
    "batch, cbs, cause",
    [
        (classes(8), [MicroBatch(4), AccumulateGradients(n_batches=2)], "Two callbacks"),
        (classes(8), [MicroBatch(4, pad_idx=0)], "needs token ids"),
    ],
)
def test_bad_set_ups(batch, cbs, cause):
    model = mlp()
    learn = learner(model, [batch], None, F.cross_entropy, cbs)
    with pytest.raises(ValueError, match=cause):
        learn.fit(1)
    assert torch.equal(weights(learn.model), weights(model))
