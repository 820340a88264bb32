import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import (
    Callback,
    CrossEntropyLossFlat,
    DataLoader,
    FocalLoss,
    LabelSmoothingCrossEntropy,
    LMDataLoader,
    Perplexity,
)
from real_models import RealRows, own_loss
from support import (
    EXACT,
    EXACT_FLOAT32,
    ClassesFirst,
    SkipValidation,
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
from torch.nn.utils.rnn import pad_sequence

from fastai_accum import AccumulateGradients, MicroBatch, TokenNormalize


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


@pytest.mark.long(one_in=10)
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


def test_a_mean_of_per_sample_means_is_refused():
    def loss(pred, y):
        return (unreduced(pred, y, -100).sum(1) / (y >= 0).sum(1)).mean()

    with pytest.raises(ValueError, match="cannot make them weigh the same"):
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


@pytest.mark.long(one_in=3)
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


def test_a_models_own_coupled_loss():
    class Contrastive(ClassesFirst):
        def forward(self, x):
            features = self.body(x)
            return {"loss": F.cross_entropy(features @ features.flip(1).T, torch.arange(len(x)))}

    assert accumulation_error(Contrastive(), (randn(16, 5), randn(16)), own_loss) < EXACT


def masked_sum(pred, y):
    return (-pred.log_softmax(1).gather(1, y.clamp(min=0)[:, None])[:, 0] * (y >= 0)).sum()


def logging(pred, y):
    logged.append((loss := F.cross_entropy(pred, y)).item())
    return loss


logged = []
TOKEN_MEANS = {
    "torch's": F.cross_entropy,
    "flattened": lambda pred, y: F.cross_entropy(pred.mT.flatten(0, 1), y.flatten()),
    "picked": lambda pred, y: F.cross_entropy(pred.mT[y >= 0], y[y >= 0]),
    "picked afterwards": lambda pred, y: unreduced(pred, y, -100)[y >= 0].mean(),
    "sum over a count": lambda pred, y: F.cross_entropy(pred, y, reduction="sum") / (y >= 0).sum(),
    "masked": lambda pred, y: masked_sum(pred, y) / (y >= 0).double().sum(),
    "Python's count": lambda pred, y: masked_sum(pred, y) / (y >= 0).sum().item(),
    "clamped count": lambda pred, y: masked_sum(pred, y) / (y >= 0).sum().clamp(min=1),
    "guarded count": lambda pred, y: masked_sum(pred, y) / ((y >= 0).double().sum() + 1e-8),
    "reciprocal": lambda pred, y: masked_sum(pred, y) * (1 / (y >= 0).double().sum()),
    "normalised mask": lambda pred, y: (unreduced(pred, y, -100) * ((y >= 0) / (y >= 0).double().sum())).sum(),
    "by rows first": lambda pred, y: unreduced(pred, y, -100).sum(1).sum() / (y >= 0).sum(1).sum(),
    "ratio of means": lambda pred, y: unreduced(pred, y, -100).mean() / (y >= 0).double().mean(),
    "logging": logging,
}


def uneven_loader(texts, bs):
    "Each batch is padded to its own longest text, so the batches cannot be joined."

    def collate(items):
        return tuple(
            pad_sequence(own, True, fill) for own, fill in zip(zip(*items, strict=True), (0, -100), strict=True)
        )

    return DataLoader(texts, bs=bs, create_batch=collate)


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("is_split", [False, True], ids=["gathered", "split"])
@pytest.mark.parametrize("loss", TOKEN_MEANS.values(), ids=TOKEN_MEANS)
def test_any_token_mean_on_uneven_text_is_exact_and_takes_one_pass(loss, is_split):
    model = ClassesFirst()
    texts = [(randn(length, 5), torch.randint(3, (length,))) for length in torch.randint(1, 12, (48,)).tolist()]
    cbs = [MicroBatch(4) if is_split else AccumulateGradients(16), SkipValidation()]
    ours = learner(model, uneven_loader(texts, 16 if is_split else 4), None, loss, cbs)
    reference = learner(model, uneven_loader(texts, 16), None, loss, [SkipValidation()])
    ours.model.register_forward_pre_hook(rows := RealRows())
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))
    assert sum(rows.seen) <= 48 + 16 * is_split  # `MicroBatch` learns the loss in its first update


@pytest.mark.parametrize("loss", [token_loss, CrossEntropyLossFlat(ignore_index=1)], ids=["torch's", "fastai's"])
def test_awd_lstm_with_padding_and_its_regulariser(loss):
    ids = padded_ids().clamp(min=1)
    data = ids[:, :-1], ids[:, 1:]
    forget = lambda: Watch("before_batch", lambda learn: learn.model.reset())  # noqa: E731
    ours = awd_lstm_learner(loader(data, 4), loss, [TokenNormalize(), AccumulateGradients(16), forget()])
    reference = awd_lstm_learner(loader(data, 16), loss, [forget()])
    start = copy.deepcopy(reference.model.state_dict())
    for learn in ours, reference:
        learn.fit_one_cycle(2)
    origin = awd_lstm_learner(loader(data, 4), token_loss, []).model
    origin.load_state_dict(start)
    assert error(ours, reference, origin) < EXACT_FLOAT32  # RNNRegularizer computes in float32


@pytest.mark.parametrize("normalize", [False, True])
def test_awd_lstm_on_a_stream(normalize):
    dl = LMDataLoader([torch.randint(VOCABULARY, (200,))], bs=4, seq_len=9)
    cbs = [AccumulateGradients(16), *[TokenNormalize()] * normalize]
    learn = awd_lstm_learner(dl, CrossEntropyLossFlat(), cbs, drop_mult=1)
    learn.fit(1)
    assert len(learn.recorder.losses) == 2
    is_same = learn.validate()[0] == pytest.approx(learn.validate(dl=dl.new(seq_len=49))[0], rel=1e-6)
    assert is_same == normalize
