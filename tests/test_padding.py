import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, CrossEntropyLossFlat
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import info_nce
from support import EXACT, EXACT_FLOAT32, Watch, error, learner, randn, recorded_losses
from text_models import VOCABULARY, CausalLM, padded_ids
from torch import nn

from fastai_accum import AccumulationWarning, MicroBatch, TokenNormalize


def trained(model, batches, loss, *cbs, pad_idx=0):
    "Ours and the reference, and the shapes that our model saw in the last epoch."
    shapes = []

    def note(model, xb):
        if model.training:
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
    if case == "loss":  # a mean over all positions
        model, batches = nn.Embedding(VOCABULARY, 3).double(), [(ids, ids)]
        loss = lambda pred, y: (pred.square().sum(-1) * (y != 0)).mean()  # noqa: E731
    if case == "later batch":
        batches.insert(0, (ids.clamp(min=1), labels))
    with pytest.warns(AccumulationWarning, match="depends on the padding"):
        ours, reference, shapes = trained(model, batches, loss)
    assert error(ours, reference, model) < EXACT and shapes == [(4, 10)] * 3


def test_padding_that_the_loss_counts_is_kept():
    model, ids = nn.Embedding(VOCABULARY, VOCABULARY).double(), ids_of_known_lengths()
    model.register_forward_hook(lambda module, xb, out: out.mT)
    ours, reference, shapes = trained(model, [(ids, ids)], F.cross_entropy)
    assert error(ours, reference, model) < EXACT and shapes == [(4, 10)] * 3


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(1, 40), st.booleans())
@settings(max_examples=25)
def test_micro_batches_of_a_number_of_tokens(lengths, n_tokens, pads_left):
    torch.manual_seed(0)
    ids = torch.randint(1, VOCABULARY, (len(lengths), 9)) * (torch.arange(9) < torch.tensor(lengths)[:, None])
    ids, shapes = ids.flip(1) if pads_left else ids, []
    model, batches = nn.Embedding(VOCABULARY, VOCABULARY).double(), [(ids, ids)]

    def loss(pred, y):
        return F.cross_entropy(pred.mT, y, ignore_index=0)

    ours = learner(model, batches, None, loss, [MicroBatch(pad_idx=0, n_tokens=n_tokens)])
    reference = learner(model, batches, None, loss)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    assert ours.recorder.values[0][1] == pytest.approx(reference.recorder.values[0][1])
    ours.fit(1, cbs=Callback(after_pred=lambda cb: shapes.append(cb.x.shape)))
    assert all(rows == 1 or rows * length <= n_tokens for rows, length in shapes)


def test_short_samples_share_a_micro_batch_of_tokens():
    ids, shapes = ids_of_known_lengths(), Watch("after_pred", lambda learn: tuple(learn.x.shape))
    cbs = [MicroBatch(pad_idx=0, n_tokens=36), shapes]
    learner(nn.Embedding(VOCABULARY, VOCABULARY), [(ids, ids)], None, CrossEntropyLossFlat(ignore_index=0), cbs).fit(2)
    assert shapes.seen[-3:] == [(3, 9), (4, 6), (5, 3)]


@pytest.mark.parametrize("options", [{}, {"pad_idx": 0, "size": 4}, {"pad_idx": 0, "memory": "1GB"}])
def test_n_tokens_needs_pad_idx_and_no_other_size(options):
    with pytest.raises(ValueError, match="Give pad_idx, and neither"):
        MicroBatch(n_tokens=64, **options)
