"""ChunkOutputLayer: the reference's update, without the logits."""

import gc
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import (
    Callback,
    CrossEntropyLossFlat,
    DataLoader,
    DataLoaders,
    FocalLossFlat,
    LabelSmoothingCrossEntropyFlat,
    Perplexity,
    accuracy,
    load_learner,
)
from fastai.text.all import LMDataLoader
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import (
    EXACT,
    EXACT_FLOAT32,
    CpuMixedPrecision,
    Watch,
    error,
    learner,
    profiled_peak,
    recorded_losses,
    said,
    trained_pair,
)
from text_models import VOCABULARY, CausalLM, awd_lstm_learner, padded_ids, token_loss
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from wording import refuses

from fastai_accum import AccumulateGradients, CheckpointActivations, ChunkOutputLayer, MicroBatch, TokenNormalize
from fastai_accum.logits import deferring, projection, tensor
from fastai_accum.model import in_place

WORDS = 23
WAYS = {
    "alone": lambda: ([], 16),
    "gathered": lambda: ([AccumulateGradients(16)], 4),
    "split": lambda: ([MicroBatch(3)], 16),
    "checkpointed": lambda: ([MicroBatch(3), CheckpointActivations("body")], 16),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def _as_in_a_large_model(monkeypatch):
    monkeypatch.setitem(in_place.LEAST_BYTES, "cpu", 0)
    monkeypatch.setattr(projection, "FEWEST_ROWS", 4)


def unchanged(x):
    return x


class Words(nn.Module):
    def __init__(self, finish=unchanged, tied=False, bias=True, frozen=False, words=WORDS, width=6):
        super().__init__()
        self.embed, self.body = nn.Embedding(words, width), nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.head, self.finish = nn.Linear(width, words, bias).requires_grad_(not frozen), finish
        if tied:
            self.head.weight = self.embed.weight
        self.double()

    def forward(self, ids):
        return self.finish(self.head(self.body(self.embed(ids))))


def text(n=37, length=7, words=WORDS):
    ids, targets = torch.randint(words, (2, n, length))
    return ids, targets.where((torch.rand(n, length) < 0.5) | (torch.arange(length) == 1), -100)


def flat(pred, y, **options):
    return F.cross_entropy(pred.flatten(0, 1), y.flatten(), **options)


def chunked_pair(model, data, loss, way=WAYS["split"], **options):
    "Any warning is an error, so the logits were never needed."
    cbs, bs = way()
    return trained_pair(model, data, loss, [ChunkOutputLayer(), *cbs], bs, **options)


def assert_exact(ours, reference, model, tolerance=EXACT):
    assert error(ours, reference, model) < tolerance
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference), rtol=tolerance, atol=0)


MODELS = {
    "plain": {},
    "tied": {"tied": True, "bias": False},
    "frozen": {"frozen": True},
    "scaled": {"finish": lambda x: x * 0.3 / 2},
    "capped": {"finish": lambda x: torch.tanh(x / 2) * 2},
}


@pytest.mark.long(one_in=7)
@ways
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_models(way, options):
    model = Words(**options)
    assert_exact(*chunked_pair(model, text(), flat, way), model)


LOSSES = {
    "smoothed": partial(flat, label_smoothing=0.2),
    "weighted": partial(flat, weight=torch.linspace(0.5, 2, WORDS).double(), label_smoothing=0.1),
    "sum": lambda pred, y: flat(pred, y, reduction="sum") / 50,
    "by token": lambda pred, y: flat(pred, y, reduction="none").view(y.shape).square().mean(),
    "classes first": lambda pred, y: F.cross_entropy(pred.transpose(1, 2), y),
    "shifted": lambda pred, y: F.cross_entropy(pred[:, :-1].contiguous().view(-1, WORDS), y[:, 1:].reshape(-1)),
    "log_softmax": lambda pred, y: F.nll_loss(pred.log_softmax(-1).flatten(0, 1), y.flatten()),
    "z-loss": lambda pred, y: flat(pred, y) + 0.1 * pred.logsumexp(-1).square().mean(),
    "module": lambda pred, y: nn.CrossEntropyLoss()(pred.permute(0, 2, 1), y),
}


@pytest.mark.long(one_in=7)
@ways
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_losses(way, loss):
    model = Words(tied=True)
    assert_exact(*chunked_pair(model, text(), loss, way), model)


@pytest.mark.long(one_in=7)
@ways
@pytest.mark.parametrize("loss", [CrossEntropyLossFlat, LabelSmoothingCrossEntropyFlat, FocalLossFlat])
def test_fastais_losses(way, loss):
    model = Words().float()
    assert_exact(*chunked_pair(model, text(), loss(), way), model, EXACT_FLOAT32)


@pytest.mark.long(one_in=4)
@ways
def test_a_hugging_face_models_own_loss(way):
    model, ids = CausalLM(own_loss=True), padded_ids(37)
    way = WAYS["split"] if way is WAYS["checkpointed"] else way
    assert_exact(*chunked_pair(model, (ids, ids), lambda output, _: output.loss, way), model, EXACT_FLOAT32)


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("splitting", [list, lambda: [MicroBatch(3)]], ids=["alone", "split"])
@pytest.mark.parametrize("loss", [token_loss, CrossEntropyLossFlat()], ids=["torch's", "fastai's"])
def test_language_model_learner(splitting, loss):
    dl = LMDataLoader(list(torch.randint(VOCABULARY, (8, 25))), bs=8, seq_len=6, num_workers=0)
    ours, reference = awd_lstm_learner(dl, loss, [ChunkOutputLayer(), *splitting()]), awd_lstm_learner(dl, loss, [])
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, awd_lstm_learner(dl, loss, []).model) < (
        EXACT if loss is token_loss else EXACT_FLOAT32
    )


def test_autocast_is_as_near_the_truth_as_it_is_without_us():
    model, data = Words(tied=True).float(), text()
    ours, reference = chunked_pair(model, data, flat, shared=lambda: [CpuMixedPrecision(torch.bfloat16)])
    (truth := learner(model, data, 16, flat)).fit(2)
    assert 0 < error(ours, truth, model) < 2 * error(reference, truth, model)


def test_with_token_normalize_and_cut_padding():
    model, (ids, targets) = Words(), text()
    is_text = torch.arange(7) < torch.randint(2, 8, (37, 1))
    data = ids.clamp(min=1) * is_text, targets.where(is_text, -100)
    ours, reference = chunked_pair(model, data, flat, lambda: ([MicroBatch(3, pad_idx=0), TokenNormalize()], 16))
    assert error(ours, reference, model) < EXACT


def changed_in_place(x):
    x[..., 0] = -3
    return x


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 2)
    return x


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x.view_as(x)), staticmethod(lambda _, gradient: -gradient)


READERS = {
    "over the positions": (unchanged, lambda pred, y: flat(pred, y) + pred.softmax(1).square().mean()),
    "soft targets": (unchanged, lambda pred, y: F.cross_entropy(pred.mT, F.one_hot(y.abs() % WORDS, WORDS).mT * 1.0)),
    "some classes": (lambda x: x[..., :-1], lambda pred, y: flat(pred, y.clamp(max=WORDS - 2))),
    "in place": (changed_in_place, flat),
    "scaled in place": (lambda x: x.mul_(2), flat),
    "hook": (hooked, flat),
    "custom gradient": (Reversed.apply, flat),
    "numpy": (lambda x: x + float(x.detach().numpy().sum() * 0), flat),
}


@pytest.mark.parametrize("finish, loss", READERS.values(), ids=READERS)
def test_what_reads_the_logits_gets_them_and_is_named(finish, loss):
    model = Words(finish, tied=True)
    (ours, reference), messages = said(chunked_pair, model, text(), loss, WAYS["alone"])
    assert error(ours, reference, model) < EXACT
    assert len(messages) == 1 and "ChunkOutputLayer saves no memory" in messages[0]


def test_the_general_route_splits_what_lies_before_the_layer():
    model = Words()
    assert_exact(*chunked_pair(model, text(), flat, lambda: ([MicroBatch(3, whole_loss=True)], 16)), model)


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("way", [WAYS["alone"], WAYS["split"]], ids=["alone", "split"])
@pytest.mark.parametrize("event", ["after_backward", "after_step", "after_batch"])
def test_logits_that_are_read_late_are_those_from_before_the_step(way, event):

    def shared():
        return [Watch(event, lambda learn: learn.pred.detach())]

    (ours, reference), _ = said(chunked_pair, Words(), text(), flat, way, shared=shared)
    torch.testing.assert_close(torch.cat(ours.watch.seen), torch.cat(reference.watch.seen))
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours.watch.seen[0])), reference.watch.seen[0])


@pytest.mark.long(one_in=4)
@ways
def test_metrics_and_get_preds_have_the_logits(way):
    model, data = Words(), (text()[0], text()[0])
    ours, reference = chunked_pair(model, data, flat, way, metrics=[accuracy, Perplexity()])
    assert list(ours.validate()) == pytest.approx(list(reference.validate()), rel=1e-6)
    preds, expected = (learn.get_preds()[0] for learn in (ours, reference))
    assert type(preds) is type(expected) and torch.allclose(preds, expected)


def test_a_parametrised_layer_is_named():
    model = Words()
    parametrizations.weight_norm(model.head)
    (ours, reference), (message,) = said(chunked_pair, model, text(), flat)
    assert error(ours, reference, model) < EXACT and "parametrised" in message


def test_a_layer_that_is_not_called_is_named_and_the_advice_works():
    model = Words()
    model.spare = nn.Linear(2, 2).double()
    _, (message,) = said(chunked_pair, model, text(), flat)
    assert "layer=" in message
    assert error(*trained_pair(model, text(), flat, [ChunkOutputLayer("head")], 16), model) < EXACT


def test_a_model_that_is_compiled_in_place_is_told_so():
    torch.compiler.reset()
    model, data = Words(), text()
    ours, reference = (learner(model, data, 16, flat, cbs) for cbs in ([ChunkOutputLayer()], []))
    ours.model.compile(backend="eager")
    _, (message,) = said(ours.fit, 1, 0.1)
    reference.fit(1, 0.1)
    assert error(ours, reference, model) < EXACT and "model.compile()" in message and "layer=" not in message


@pytest.mark.parametrize("layer", ["body", "nothing", ["head", "body.0"]])
def test_a_wrong_layer_is_refused(layer):
    with refuses("no output layer"):
        learner(Words(), text(), 16, flat, [ChunkOutputLayer(layer)]).fit(1)


def test_it_is_exported_and_leaves_the_model_as_it_was():
    learn = learner(Words(), text(), 16, flat, [ChunkOutputLayer()])
    learn.fit(1)
    learn.dls.new_empty = lambda: DataLoaders(DataLoader([]))
    assert type(learn.model(text()[0])) is torch.Tensor
    learn.export()
    assert load_learner("export.pkl").chunk_output_layer._layer is None


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("splitting", [list, lambda: [MicroBatch(2)]], ids=["alone", "split"])
def test_the_logits_take_no_room_in_training_or_validation(splitting):
    model, data = Words(words=4000, width=4).float(), (text(8, 128, 4000)[0],) * 2
    plain, chunked = (
        profiled_peak(partial(learner(model, data, 4, flat, [*splitting(), *cbs]).fit, 1))
        for cbs in ([], [ChunkOutputLayer()])
    )
    assert chunked < 0.2 * plain


STEPS = [
    lambda x: x.transpose(0, 1),
    lambda x: x.transpose(-1, 0),
    lambda x: x.contiguous(),
    lambda x: x.reshape(-1, x.shape[-1]).unsqueeze(0),
    lambda x: x[:, -1:],
    lambda x: x[::2],
    lambda x: x[[0, 0]],
    lambda x: x.index_select(1, torch.tensor([0])),
    lambda x: x[:1].expand(2, -1, -1),
    lambda x: x[..., x.shape[-1] // 2 :],
    lambda x: x.log_softmax(-1),
    lambda x: x.log_softmax(0),
    lambda x: (2 - x).clamp(max=2.5),
    lambda x: x.float().double(),
    lambda x: x.clone().add_(1),
    lambda x: x.detach() * 2 + x,
    lambda x: x.detach(),
    lambda x: F.dropout(x, 0.5),
    lambda x: x.unbind(0)[-1][None],
    lambda x: x.softmax(-1) * x,
    lambda x: x - x[:1],
    lambda x: x - x.flip(0),
    lambda x: x.cumsum(-1),
    lambda x: x.renorm(2, -1, 0.5),
    lambda x: x * torch.rand(x.shape[1], 1) + torch.rand(x.shape[-1]),
    lambda x: torch.rand(x.shape).mT.contiguous().mT * x,
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: x.masked_fill(x > 0.5, 0.1),
    lambda x: F.normalize(x, dim=-1),
    lambda x: x[torch.ones(x.shape[:2], dtype=torch.bool)][None],
    lambda x: torch.cat([x.detach(), x.detach()], 1),
    lambda x: Reversed.apply(x) + 2 * x,
    lambda x: x + torch.no_grad()(torch.exp)(x / 9),
    lambda x: x * torch.no_grad()(Tensor.squeeze)(x[None], 0),
]
ENDS = [
    lambda x: F.cross_entropy(x.mT, torch.randint(-1, x.shape[-1], x.shape[:-1]), ignore_index=-1, reduction="sum"),
    lambda x: F.cross_entropy(x.flatten(0, 1), torch.rand(x.shape).double().flatten(0, 1), label_smoothing=0.1),
    lambda x: F.kl_div(x, (x / 9).log_softmax(-1), reduction="batchmean", log_target=True),
    lambda x: x.sum(-1),
    lambda x: x.sum(1),
    lambda x: x.mean((0, -1), keepdim=True),
    lambda x: x.mean(),
    lambda x: x.logsumexp(-1),
    lambda x: x.gather(-1, torch.randint(x.shape[-1], (*x.shape[:-1], 2))),
    lambda x: x.gather(-1, torch.zeros(1, 1, 1, dtype=torch.long)),
    lambda x: x.amax(-1) * x.max(-1, keepdim=True).values[..., 0].detach(),
    lambda x: (x + torch.rand(x.shape)).topk(min(2, x.shape[-1])).values,
    lambda x: x.norm(dim=-1),
]


@pytest.mark.long(one_in=10)
@pytest.mark.parametrize("turn", range(10))
def test_any_steps_on_deferred_logits_give_torchs_values_and_gradients(turn):
    cases = given(st.lists(st.sampled_from(STEPS), max_size=5), st.sampled_from(ENDS), st.booleans())
    seed(turn)(settings(max_examples=50)(cases(assert_as_torch)))()


def assert_as_torch(steps, end, is_frozen):
    tensors = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4, 2), (5, 2), (5,)]]

    tensors[1:] = [each.requires_grad_(not is_frozen) for each in tensors[1:]]

    def outcome(linear):
        torch.manual_seed(0)
        x = linear(*tensors)
        for step in steps:
            x = step(x)
        loss, trained = end(x).asinh().sum(), tensors[: 1 if is_frozen else 3]
        return loss, loss.requires_grad and torch.autograd.grad(loss, trained), x.tolist()

    torch.testing.assert_close(outcome(tensor.linear), outcome(F.linear), rtol=1e-5, atol=1e-6)


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_penalty_on_the_gradient(frozen):
    def penalise(callback):
        (gradient,) = torch.autograd.grad(callback.loss_grad, callback.model.body[0].weight, create_graph=True)
        callback.learn.loss_grad = callback.loss_grad + gradient.square().sum()

    def shared():
        return [Callback(before_backward=penalise)]

    model = Words(frozen=frozen)
    assert error(*chunked_pair(model, text(), flat, WAYS["alone"], shared=shared), model) < EXACT


@pytest.mark.long(one_in=4)
@ways
def test_the_weight_is_not_copied_for_logits_that_nothing_reads(way, monkeypatch):
    unread = []
    monkeypatch.setattr(deferring, "settle", lambda _: unread.extend(tensor.UNREAD))
    gc.collect()
    cbs, bs = way()
    learner(Words(), text(), bs, flat, [ChunkOutputLayer(), *cbs]).fit(1)
    assert not unread


def test_a_callback_that_adds_a_term_of_its_own():
    def penalise(callback):
        callback.learn.loss_grad = callback.loss_grad + callback.model.head.weight.square().sum()

    model = Words()
    ours, reference = chunked_pair(model, text(), flat, shared=lambda: [Callback(after_loss=penalise)])
    assert error(ours, reference, model) < EXACT
