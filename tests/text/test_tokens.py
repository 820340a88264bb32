import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import (
    Callback,
    CrossEntropyLossFlat,
    FocalLoss,
    LabelSmoothingCrossEntropy,
    LMDataLoader,
    Perplexity,
)
from support import (
    EXACT,
    EXACT_FLOAT32,
    ClassesFirst,
    Watch,
    accumulation_error,
    error,
    learner,
    loader,
    mlp,
    padded_tokens,
    randn,
    recorded_losses,
    trained_pair,
)
from text_models import VOCABULARY, CausalLM, awd_lstm_learner, padded_ids, token_loss
from torch import nn
from wording import warns

from fastai_accum import AccumulateGradients, TokenNormalize


def unreduced(pred, y, ignore):
    return F.cross_entropy(pred, y, ignore_index=ignore, reduction="none")


def einsum(values):
    "A sum that the trace does not see."
    return torch.einsum("nt->", values)


# Each gives a loss and the `ignore_index` for TokenNormalize; all must train as the mean over tokens does.
WAYS = {
    "mean": lambda ignore: (nn.CrossEntropyLoss(ignore_index=ignore), None),
    "sum": lambda ignore: (nn.CrossEntropyLoss(ignore_index=ignore, reduction="sum"), None),
    "told twice": lambda ignore: (nn.CrossEntropyLoss(ignore_index=ignore), ignore),
    "told only here": lambda ignore: (nn.CrossEntropyLoss(), ignore),
    "own sum": lambda ignore: (lambda pred, y: unreduced(pred, y, ignore).sum(), None),
    "own sum by rows": lambda ignore: (lambda pred, y: unreduced(pred, y, ignore).sum() / len(y), None),
    "own mean with padding": lambda ignore: (lambda pred, y: unreduced(pred, y, ignore).mean(), None),
    "own renumbered": lambda ignore: (lambda pred, y: F.cross_entropy(pred, y.where(y != ignore, -100)), ignore),
    "unseen sum": lambda ignore: (lambda pred, y: einsum(unreduced(pred, y, ignore)), ignore),
    "unseen mean": lambda ignore: (
        lambda pred, y: einsum(unreduced(pred, y, ignore)) / einsum((y != ignore).double()),
        ignore,
    ),
}


@pytest.mark.parametrize("bs", [1, 4, 16])
@pytest.mark.parametrize("ignore", [-1, -100, 0])
@pytest.mark.parametrize("way", WAYS)
def test_updates_and_figures_are_per_token(way, ignore, bs):
    model, data, (loss, told) = ClassesFirst(), padded_tokens(ignore=ignore), WAYS[way](ignore)
    cbs = [TokenNormalize(told)] + [AccumulateGradients(16)] * (bs < 16)
    mean = nn.CrossEntropyLoss(ignore_index=ignore)
    ours, reference = trained_pair(model, data, loss, cbs, bs, reference_loss=mean, metrics=Perplexity)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))
    whole = mean(reference.model(data[0]), data[1])
    assert list(ours.recorder.values[-1][1:]) == pytest.approx([whole.item(), whole.exp().item()], rel=1e-9)
    assert list(ours.validate(dl=loader(data, 7))) == pytest.approx([whole.item(), whole.exp().item()], rel=1e-9)


@pytest.mark.parametrize("loss", [FocalLoss(), LabelSmoothingCrossEntropy()])
def test_a_mean_over_all_positions_leaves_out_the_ignored_ones(loss):
    def on_tokens(pred, y):
        return loss(pred.movedim(1, -1)[y >= 0], y[y >= 0])

    cbs = [TokenNormalize(), AccumulateGradients(16)]
    assert accumulation_error(ClassesFirst(), padded_tokens(), loss, cbs, reference_loss=on_tokens) < EXACT


def test_pixels_of_a_regression():
    y = randn(37, 3).where(torch.rand(37, 3) < 0.6, -1)
    masked = lambda pred, y: F.mse_loss(pred[y != -1], y[y != -1])  # noqa: E731
    cbs = [TokenNormalize(-1), AccumulateGradients(16)]
    assert accumulation_error(mlp(), (randn(37, 5), y), nn.MSELoss(), cbs, reference_loss=masked) < EXACT


def test_a_mean_of_per_sample_means_warns():
    def loss(pred, y):
        return (unreduced(pred, y, -100).sum(1) / (y >= 0).sum(1)).mean()

    with warns("not over tokens"):
        learner(ClassesFirst(), padded_tokens(shortest=1), 4, loss, [TokenNormalize()]).fit(1)


@pytest.mark.parametrize("extra", [[], [TokenNormalize()]])
def test_a_token_budget_closes_the_window(extra):
    model, data = ClassesFirst(), padded_tokens()
    windows, tokens = [0], 0
    for _, y in loader(data, 2):
        if tokens >= 20:
            windows, tokens = [*windows, 0], 0
        windows[-1] += len(y)
        tokens += int((y >= 0).sum())
    progress = Watch("before_step", lambda learn: learn.pct_train)
    ours = learner(model, data, 2, F.cross_entropy, [AccumulateGradients(n_tokens=20), progress, *extra])
    reference = learner(model, data, windows, F.cross_entropy)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT
    assert progress.seen[:2] == pytest.approx([0, windows[0] / 2 / 19 / 2])
    assert ours.pct_train == pytest.approx(1)


def test_hugging_face_logits():
    ids = padded_ids()
    cbs = [TokenNormalize(), AccumulateGradients(16)]
    assert accumulation_error(CausalLM(own_loss=False), (ids[:, :-1], ids[:, 1:]), F.cross_entropy, cbs) < EXACT


class UseModelsLoss(Callback):
    "The other common way to train on a model's own loss."

    def after_pred(self):
        self.own, self.learn.pred = self.pred.loss, self.pred.logits

    def after_loss(self):
        self.learn.loss_grad, self.learn.loss = self.own, self.own.clone()


@pytest.mark.parametrize("bs", [1, 4])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("by_callback", [False, True])
def test_a_model_that_returns_its_own_loss(by_callback, normalize, bs):
    model, ids = CausalLM(own_loss=True), padded_ids()
    loss = (lambda pred, y: torch.zeros(())) if by_callback else (lambda output, y: output.loss)
    cbs = [AccumulateGradients(16)] + [TokenNormalize()] * normalize
    ours, reference = trained_pair(model, (ids, ids), loss, cbs, bs, shared=lambda: [UseModelsLoss()] * by_callback)
    assert error(ours, reference, model) < EXACT_FLOAT32
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))
    if normalize:
        assert ours.validate()[0] == pytest.approx(reference.model(ids).loss.item(), rel=1e-6)


def test_a_models_own_coupled_loss_warns():
    class Contrastive(ClassesFirst):
        def forward(self, x):
            features = self.body(x)
            return {"loss": F.cross_entropy(features @ features.flip(1).T, torch.arange(len(x)))}

    learn = learner(
        Contrastive(), (randn(16, 5), randn(16)), 4, lambda output, y: output["loss"], [AccumulateGradients(16)]
    )
    with warns("coupled loss"):
        learn.fit(1)


def test_awd_lstm_with_padding_and_its_regulariser():
    ids = padded_ids().clamp(min=1)
    data = ids[:, :-1], ids[:, 1:]
    forget = lambda: Watch("before_batch", lambda learn: learn.model.reset())  # noqa: E731
    ours = awd_lstm_learner(loader(data, 4), token_loss, [TokenNormalize(), AccumulateGradients(16), forget()])
    reference = awd_lstm_learner(loader(data, 16), token_loss, [forget()])
    start = copy.deepcopy(reference.model.state_dict())
    for learn in ours, reference:
        learn.fit_one_cycle(2)
    origin = awd_lstm_learner(loader(data, 4), token_loss, []).model
    origin.load_state_dict(start)
    assert error(ours, reference, origin) < EXACT_FLOAT32  # RNNRegularizer computes in float32


def test_awd_lstm_on_a_stream_says_what_a_window_is():
    dl = LMDataLoader([torch.randint(VOCABULARY, (200,))], bs=4, seq_len=9)
    learn = awd_lstm_learner(dl, CrossEntropyLossFlat(), [TokenNormalize(), AccumulateGradients(16)], drop_mult=1)
    with warns("text streams"):
        learn.fit(1)
    assert len(learn.recorder.losses) == 2
    assert learn.validate()[0] == pytest.approx(learn.validate(dl=dl.new(seq_len=49))[0], rel=1e-6)
