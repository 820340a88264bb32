import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, CrossEntropyLossFlat
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import info_nce
from real_models import TINY, Wired, own_loss
from support import (
    EXACT,
    EXACT_FLOAT32,
    SkipValidation,
    Watch,
    error,
    learner,
    randn,
    recorded_losses,
    said,
    trained_pair,
)
from text_models import VOCABULARY, CausalLM, padded_ids
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from wording import refuses, warns

from fastai_accum import MicroBatch, TokenNormalize, hf_learner
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.trials import IN_TRIAL


def trained(model, batches, loss, *cbs, pad_idx=0):
    "Ours and the reference, and the shapes that our model saw in the last epoch."
    shapes = []

    def note(model, xb):
        if model.training and not IN_TRIAL.get():
            shapes.append(tuple((xb[0]["input_ids"] if isinstance(xb[0], dict) else xb[0]).shape))

    ours = learner(
        model,
        batches,
        None,
        loss,
        [MicroBatch(4, pad_idx=pad_idx), Watch("after_batch", lambda learn: learn.pred), *cbs],
    )
    reference = learner(
        model,
        batches,
        None,
        loss,
        [Watch("after_batch", lambda learn: learn.pred.detach() if torch.is_tensor(learn.pred) else None)],
    )
    ours.model.register_forward_pre_hook(note)
    for learn in ours, reference:
        learn.fit(2)
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))
    return ours, reference, shapes[-3:]


def ids_of_known_lengths():
    lengths = torch.tensor([2, 9, 3, 8, 2, 5, 6, 3, 7, 4, 2, 5])
    return torch.randint(1, VOCABULARY, (12, 10)) * (torch.arange(10) < lengths[:, None])


def trained_shapes(learn):
    "Return a list that gets the shapes of the model's inputs in each of its real training passes."

    def note(model, xb):
        if model.training and torch.is_grad_enabled() and not IN_TRIAL.get():
            shapes.append([tuple(each.shape) for each in tensors_in(xb)])

    shapes = []
    learn.model.register_forward_pre_hook(note)
    return shapes


CUT = [(4, 9), (4, 5), (4, 3)]


def test_a_causal_model():
    model, ids = CausalLM(own_loss=False), padded_ids(12)
    ours, reference, shapes = trained(
        model, [(ids[:, :-1], ids[:, 1:])], F.cross_entropy, TokenNormalize(), pad_idx=-100
    )
    assert error(ours, reference, model) < EXACT and shapes[-1][1] < 8
    content = (ids[:, None, :-1] >= 0).expand(-1, VOCABULARY, -1)
    torch.testing.assert_close(ours.watch.seen[-1][content], reference.watch.seen[-1][content])


def test_hugging_face_inputs_with_the_models_own_loss():
    class Wrapped(CausalLM):
        def forward(self, batch):
            return self.gpt(**batch, use_cache=False)

    model, ids = Wrapped(own_loss=True), ids_of_known_lengths()
    mask = ids != 0
    mask[0, 2] = True  # an end-of-text token that is the pad id too
    labels = ids.where(mask, -100)
    batch = {"attention_mask": mask.long(), "input_ids": ids, "labels": labels}
    ours, reference, shapes = trained(model, [(batch, labels)], lambda output, y: output["loss"])
    assert error(ours, reference, model) < EXACT_FLOAT32 and shapes == CUT


class Pooled(nn.Module):
    def __init__(self, masks=True, positions=False):
        super().__init__()
        self.embed, self.masks = nn.Embedding(VOCABULARY, 3).double(), masks
        self.positions = nn.Parameter(randn(10, 3)) if positions else torch.zeros(10, 3)

    def forward(self, ids):
        weight = (ids != 0 if self.masks else ids >= 0)[..., None]
        return ((self.embed(ids) + self.positions[: ids.shape[1]]).tanh() * weight).sum(1) / weight.sum(1)


@pytest.mark.parametrize("loss, y", [(F.cross_entropy, torch.arange(12) % 3), (info_nce, randn(12, 3))])
def test_a_classifiers_predictions_come_back_in_order(loss, y):
    model = Pooled()
    ours, reference, shapes = trained(model, [(ids_of_known_lengths(), y)], loss)
    assert error(ours, reference, model) < EXACT and shapes == CUT
    torch.testing.assert_close(ours.watch.seen, reference.watch.seen)


@pytest.mark.parametrize("positions, shapes", [(False, CUT), (True, [(4, 10)] * 3)])
def test_left_padding_is_cut_only_where_the_update_stays(positions, shapes):
    model = Pooled(positions=positions)
    ours, reference, seen = trained(model, [(ids_of_known_lengths().flip(1), torch.arange(12) % 3)], F.cross_entropy)
    assert error(ours, reference, model) < EXACT and seen == shapes


@pytest.mark.parametrize("case", ["model", "loss", "later batch"])
def test_depending_on_padding_is_told_and_stays_exact(case):
    ids, labels = ids_of_known_lengths(), torch.arange(12) % 3
    model, batches, loss = Pooled(masks=False), [(ids, labels)], F.cross_entropy
    if case == "loss":  # it counts the padded positions too
        model, batches = nn.Embedding(VOCABULARY, 3).double(), [(ids, ids)]
        loss = lambda pred, y: pred.square().mean()  # noqa: E731
    if case == "later batch":
        batches.insert(0, (ids.clamp(min=1), labels))
    with warns("padding matters"):
        ours, reference, shapes = trained(model, batches, loss)
    assert error(ours, reference, model) < EXACT and shapes == [(4, 10)] * 3


def test_a_masked_mean_over_all_positions_keeps_its_denominator():
    model, ids = nn.Embedding(VOCABULARY, 3).double(), ids_of_known_lengths()
    ours, reference, shapes = trained(model, [(ids, ids)], lambda pred, y: (pred.square().sum(-1) * (y != 0)).mean())
    assert error(ours, reference, model) < EXACT and shapes == CUT


@pytest.mark.parametrize("least_bytes", [500, 2**20], ids=["dropped", "kept"])
def test_a_term_on_all_the_logits_beside_the_models_own_loss(least_bytes, monkeypatch):
    "Its gradient is zero where the logits are, so padding that had been filled in would not show."

    def forward(m, ids):
        return {"logits": (logits := m.embed(ids)), "loss": F.cross_entropy(logits.mT, ids, ignore_index=0)}

    monkeypatch.setattr("fastai_accum.core.router.SMALL_PREDICTIONS", least_bytes)
    monkeypatch.setattr("fastai_accum.core.router.Router.is_too_large", lambda *_: True)
    model, ids = Wired(forward, embed=nn.Embedding(VOCABULARY, VOCABULARY).double()), ids_of_known_lengths()
    with warns("padding matters"):
        pair = trained_pair(
            model,
            (ids, ids),
            lambda out, _: out["loss"] + out["logits"].square().mean(),
            [MicroBatch(4, pad_idx=0)],
            12,
        )
    assert error(*pair, model) < EXACT


def test_padding_that_the_loss_counts_is_kept():
    model, ids = nn.Embedding(VOCABULARY, VOCABULARY).double(), ids_of_known_lengths()
    model.register_forward_hook(lambda module, xb, out: out.mT)
    ours, reference, shapes = trained(model, [(ids, ids)], F.cross_entropy)
    assert error(ours, reference, model) < EXACT and shapes == [(4, 10)] * 3


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(1, 40), st.booleans())
@settings(max_examples=12)
def test_micro_batches_of_a_number_of_tokens(lengths, n_tokens, pads_left):
    torch.manual_seed(0)
    ids = torch.randint(1, VOCABULARY, (len(lengths), 9)) * (torch.arange(9) < torch.tensor(lengths)[:, None])
    ids = ids.flip(1) if pads_left else ids
    model, batches = nn.Embedding(VOCABULARY, VOCABULARY).double(), [(ids, ids)]

    def loss(pred, y):
        return F.cross_entropy(pred.mT, y, ignore_index=0)

    ours = learner(model, batches, None, loss, [MicroBatch(pad_idx=0, n_tokens=n_tokens)])
    reference = learner(model, batches, None, loss)
    shapes = trained_shapes(ours)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT
    assert ours.recorder.values[1][1] == pytest.approx(reference.recorder.values[1][1])
    assert all(rows == 1 or rows * length <= n_tokens for ((rows, length),) in shapes)


def test_short_samples_share_a_micro_batch_of_tokens():
    ids, cbs = ids_of_known_lengths(), [MicroBatch(pad_idx=0, n_tokens=36)]
    learn = learner(nn.Embedding(VOCABULARY, VOCABULARY), [(ids, ids)], None, CrossEntropyLossFlat(ignore_index=0), cbs)
    shapes = trained_shapes(learn)
    learn.fit(1)
    assert shapes == [[(3, 9)], [(4, 6)], [(5, 3)]]


@pytest.mark.parametrize("options", [{}, {"pad_idx": 0, "size": 4}, {"pad_idx": 0, "memory": "1GB"}])
def test_n_tokens_needs_pad_idx_and_no_other_size(options):
    with refuses("bad n_tokens"):
        MicroBatch(n_tokens=64, **options)


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooled = Pooled()

    def forward(self, *parts):
        chosen, rejected = parts[0].values() if len(parts) == 1 else parts
        return self.pooled(chosen) - self.pooled(rejected)


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=6, max_size=6), min_size=2, max_size=3),
    st.booleans(),
    st.sampled_from([{"size": 2}, {"n_tokens": 20}]),
)
@settings(max_examples=12)
def test_no_token_of_either_sequence_is_cut_in_any_batch(lengths, is_named, options):
    torch.manual_seed(0)

    def padded(own):
        return pad_sequence([torch.randint(1, VOCABULARY, (length,)) for length in own], batch_first=True)

    pairs = [[padded(own) for own in zip(*batch, strict=True)] for batch in lengths]
    batches = [(*([{"chosen": a, "rejected": b}] if is_named else (a, b)), torch.arange(6) % 3) for a, b in pairs]
    model = Margin()
    ours = learner(model, batches, None, F.cross_entropy, [MicroBatch(pad_idx=0, **options)], n_inp=2 - is_named)
    reference = learner(model, batches, None, F.cross_entropy, n_inp=2 - is_named)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


def test_each_sequence_is_cut_by_its_own_content():
    ids = ids_of_known_lengths()
    batches = [(ids, ids[:, :4].clone().index_fill(1, torch.tensor([2, 3]), 0), torch.arange(12) % 3)]
    shapes = trained_shapes(
        learn := learner(Margin(), batches, None, F.cross_entropy, [MicroBatch(4, pad_idx=0)], n_inp=2)
    )
    learn.fit(1)
    assert shapes == [[(4, 9), (4, 2)], [(4, 5), (4, 2)], [(4, 3), (4, 2)]]


class Attending(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.embed, self.read = nn.Embedding(VOCABULARY, VOCABULARY).double(), read

    def forward(self, batch):
        h = self.embed(batch["input_ids"])
        return self.read(h, batch).mT


def attend(h, mask):
    return F.scaled_dot_product_attention(h[:, None], h[:, None], h[:, None], mask)[:, 0]


def causal_mask(ids):
    return torch.ones(len(ids), 1, 10, 10).tril().bool()


# What a batch holds beside its ids, how the model reads it, its targets, and whether it is cut.
EXTRAS = {
    "labels shifted by one": (lambda ids: {}, lambda h, b: h[:, :-1], lambda ids: ids[:, 1:], True),
    "shared positions": (
        lambda ids: {"position_ids": torch.arange(10)[None]},
        lambda h, b: h * b["position_ids"][..., None],
        lambda ids: ids,
        True,
    ),
    "4-D mask": (
        lambda ids: {"attention_mask": causal_mask(ids)},
        lambda h, b: attend(h, b["attention_mask"]),
        lambda ids: ids,
        True,
    ),
    "4-D bias": (
        lambda ids: {"bias": causal_mask(ids).double().log()},
        lambda h, b: attend(h, b["bias"]),
        lambda ids: ids,
        False,
    ),
    "frames": (
        lambda ids: {"input_features": randn(12, VOCABULARY, 10)},
        lambda h, b: h + b["input_features"].mT,
        lambda ids: ids,
        False,
    ),
    "a prefix": (lambda ids: {}, lambda h, b: F.pad(h, (0, 0, 3, 0)), lambda ids: F.pad(ids, (3, 0)), False),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_what_stands_beside_the_ids_is_cut_or_left_whole(name):
    extras, read, target, is_cut = EXTRAS[name]
    model, ids = Attending(read), ids_of_known_lengths()
    batches = [({"input_ids": ids, **extras(ids)}, target(ids))]
    (ours, reference, shapes), messages = said(trained, model, batches, nn.CrossEntropyLoss(ignore_index=0))
    assert error(ours, reference, model) < EXACT and bool(messages) != is_cut
    assert shapes == (CUT if is_cut else [(4, 10)] * 3)


@pytest.mark.parametrize("kind", ["waveform", "spectrogram"])
def test_audio_models(kind):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, WhisperConfig, WhisperForConditionalGeneration

    labels = ids_of_known_lengths().where(ids_of_known_lengths() != 0, -100)
    if kind == "waveform":
        drops = dict.fromkeys(
            ["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"], 0.0
        )
        convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
        net = Wav2Vec2ForCTC(
            Wav2Vec2Config(vocab_size=VOCABULARY, apply_spec_augment=False, **convolutions, **drops, **TINY)
        )
        mask = torch.arange(120) < torch.randint(90, 120, (12, 1))
        batch = {"input_values": randn(12, 120) * mask, "attention_mask": mask.long(), "labels": labels}
    else:
        sizes = {
            f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
        }
        ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
        config = WhisperConfig(
            vocab_size=VOCABULARY, num_mel_bins=10, d_model=8, max_source_positions=8, **sizes, **ids
        )
        net, batch = WhisperForConditionalGeneration(config), {"input_features": randn(12, 10, 16), "labels": labels}
    model, batches = Wired(lambda m, batch: m.net(**batch), net=net.double()), [(batch, labels)]
    ours, reference = (
        learner(model, batches, None, own_loss, cbs, lr=1e-3) for cbs in ([MicroBatch(4, pad_idx=0)], [])
    )
    for learn in ours, reference:
        said(learn.fit, 2)
    assert error(ours, reference, model) < EXACT_FLOAT32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_leading_padding_that_shifts_positions_is_kept_in_half_precision(dtype):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 200, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(
        GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=1, eos_token_id=1, **sizes)
    )
    mask = torch.arange(24) >= torch.randint(20, (16, 1))
    ids = torch.randint(1, 200, (16, 24)) * mask
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask.cumsum(1) > 1, -100)}
    trained = [
        hf_learner(copy.deepcopy(model), [batch], opt_func=SGD, cbs=[SkipValidation(), *cbs])
        for cbs in ([MicroBatch(2, pad_idx=0)], [])
    ]
    for learn in trained:
        with torch.autocast("cpu", dtype, cache_enabled=False), learn.no_bar(), learn.no_logging():
            learn.fit(1, 1.0)
    assert error(*trained, model) < 0.03
