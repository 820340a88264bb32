import copy
import weakref
from collections import namedtuple
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import (
    Callback,
    CancelBatchException,
    CrossEntropyLossFlat,
    LMDataLoader,
    Perplexity,
    TensorImage,
    accuracy,
)
from fastai.vision.all import CutMix, MixUp
from hypothesis import given
from hypothesis import strategies as st
from loss_cases import CASES, COUPLED, PROBLEMS, WEIGHT, dice_over_batch, info_nce
from support import (
    EXACT,
    EXACT_FLOAT32,
    OPTIMIZERS,
    ClassesFirst,
    CpuMixedPrecision,
    RaiseAt,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    padded_tokens,
    randn,
    trained_pair,
    weights,
)
from text_models import VOCABULARY, CausalLM, awd_lstm_learner, padded_ids, token_loss
from torch import nn
from transformers import BatchEncoding
from wording import refuses

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.trials import IN_TRIAL


def split_pair(model, data, loss, *cbs, **options):
    return trained_pair(model, data, loss, list(cbs), bs=16, **options)


def assert_same(ours, reference, model, tolerance=EXACT):
    assert error(ours, reference, model) < tolerance
    assert list(ours.recorder.values[-1]) == pytest.approx(
        list(reference.recorder.values[-1]), rel=max(tolerance, 1e-7)
    )


def count_forwards(learn):
    "The list to which the sizes of the model's calls in training are added, its tests left out."
    sizes = []
    learn.model.register_forward_pre_hook(
        lambda model, xb: sizes.append(len(xb[0])) if model.training and not IN_TRIAL.get() else None
    )
    return sizes


@pytest.mark.parametrize("name", CASES)
def test_every_separable_loss(name):
    problem, loss, tolerance = CASES[name]
    model, data = PROBLEMS[problem]()
    assert_same(*split_pair(model, data, loss, MicroBatch(3), n_inp=1, lr=0.01), model, tolerance)


@pytest.mark.parametrize("size", [1, 5, 16])
@pytest.mark.parametrize("name", COUPLED)
def test_coupled_losses(name, size):
    problem, loss = COUPLED[name]
    model, data = PROBLEMS[problem]()
    assert_same(*split_pair(model, data, loss, MicroBatch(size), n_inp=1), model)


@pytest.mark.slow
@given(
    st.sampled_from([*CASES, *COUPLED]),
    st.integers(1, 20),
    st.sampled_from(["auto", True]),
    st.sampled_from(list(OPTIMIZERS)),
)
def test_any_size(name, size, whole_loss, opt):
    torch.manual_seed(size)
    problem, loss, tolerance = CASES.get(name) or (*COUPLED[name], EXACT)
    model, data = PROBLEMS[problem]()
    fit = lambda learn: learn.fit_one_cycle(2, 0.02)  # noqa: E731
    pair = split_pair(model, data, loss, MicroBatch(size, whole_loss=whole_loss), n_inp=1, fit=fit, opt=OPTIMIZERS[opt])
    assert error(*pair, model) < tolerance


@pytest.mark.parametrize("size", [1, 2])
def test_dice_over_the_batch(size):
    model = nn.Linear(3, 3).double()
    model.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    pred, masks = torch.tensor([[1.0, 0, 0], [0, 0, 0]]).double(), torch.tensor([[1.0, 0, 0], [1, 1, 1]]).double()
    learn = learner(model, (pred, masks), 2, dice_over_batch, [MicroBatch(size)])
    assert learn.validate()[0] == pytest.approx(0.6)
    learn.fit(1, 0.0)
    assert list(learn.recorder.values[0]) == pytest.approx([0.6, 0.6])


@pytest.mark.parametrize(
    "name, twice",
    [("plain function", 0), ("own masked", 16), ("own two means", 16), ("own unseen sum", 16), ("dice", 48)],
)
def test_the_model_runs_twice_only_when_needed(name, twice):
    problem, loss, *_ = CASES.get(name) or COUPLED[name]
    model, data = PROBLEMS[problem]()
    learn = learner(model, tuple(each[:16] for each in data), 16, loss, [MicroBatch(4)])
    sizes = count_forwards(learn)
    learn.fit(3, 1e-3)
    assert sum(sizes) == 48 + twice


def test_a_loss_that_couples_only_later_is_caught():
    def loss(pred, y):
        return (F.mse_loss(pred, y, reduction="none") / y.abs().max().clamp(min=10)).mean()

    x, y = randn(160, 5), randn(160, 3)
    y[107] = 50
    assert accumulation_error(mlp(), (x, y), loss, [MicroBatch(4)], 16) < EXACT


def test_a_loss_that_takes_only_whole_batches():
    loss = lambda pred, y: F.cross_entropy(pred @ y.T, torch.arange(16))  # noqa: E731
    assert accumulation_error(mlp(), (randn(32, 5), randn(32, 3)), loss, [MicroBatch(4)], 16) < EXACT


def with_side_term(reduce, bs, *cbs):
    "A loss that reads a term off the model, as a VAE's often does."
    learn = learner(ClassesFirst(), classes(), bs, F.cross_entropy, cbs)
    learn.model.body[1].register_forward_hook(lambda layer, _, out: setattr(layer, "term", reduce(out.square())))
    learn.loss_func = lambda pred, y: F.cross_entropy(pred, y) + 0.5 * learn.model.body[1].term
    return learn


@pytest.mark.parametrize(
    "reduce, bs, filling",
    [
        *((reduce, 4, lambda: AccumulateGradients(16)) for reduce in (torch.mean, torch.sum, torch.std)),
        *((reduce, 16, lambda: MicroBatch(5)) for reduce in (torch.mean, torch.sum, torch.std)),
        (torch.mean, 16, lambda: MicroBatch(4, whole_loss=True)),
    ],
)
def test_a_term_read_off_the_model_keeps_its_gradient(reduce, bs, filling):
    start, ours, reference = (
        torch.manual_seed(0) and with_side_term(reduce, *rest) for rest in ([16], [bs, filling()], [16])
    )
    ours.dls.valid = reference.dls.valid
    for learn in ours, reference:
        learn.fit(2, 0.01)
    assert_same(ours, reference, start.model)


def test_turning_the_whole_loss_off_stops_a_coupled_loss():
    with refuses("loss needs the whole batch"):
        learner(*PROBLEMS["real"](), 16, info_nce, [MicroBatch(4, whole_loss=False)]).fit(1)


def test_a_learned_temperature_gets_its_gradient_once():
    class Contrastive(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.tensor(2.0).double())

        def forward(self, pred, y):
            return info_nce(pred / self.temperature, y)

    def fit(learn):
        learn.model.loss = learn.loss_func
        learn.fit(2)

    model = ClassesFirst()
    model.loss = Contrastive()
    assert accumulation_error(model, (randn(37, 5), randn(37, 3)), model.loss, [MicroBatch(5)], 16, fit=fit) < EXACT


def test_the_replay_has_the_same_dropout_and_moves_buffers_once():
    class Noting(ClassesFirst):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.calls += self.training
            output = F.dropout(self.body(x), training=self.training)
            if self.training:
                self.seen(output.detach())
            return output

    learn, seen = learner(Noting(), (randn(16, 5), randn(16, 3)), 16, COUPLED["centred"][1], [MicroBatch(4)]), []
    learn.model.seen = seen.append
    learn.fit(2)
    assert torch.equal(torch.cat(seen[-8:-4]), torch.cat(seen[-4:]))
    assert not torch.equal(seen[-1] == 0, seen[-2] == 0) and learn.model.calls == 2


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(weight=WEIGHT), lambda pred, y: F.cross_entropy(pred, y).sqrt()])
def test_other_callbacks_see_one_batch(loss):
    def shared():
        state = lambda learn: copy.deepcopy([learn.xb, learn.yb, learn.pred.detach(), learn.loss.detach()])  # noqa: E731
        return [Watch("before_batch", lambda learn: learn.xb), Watch("before_step", state), Watch("after_batch", state)]

    def fit(learn):
        learn.recorder.train_metrics = True
        learn.fit(2)

    model = mlp()
    ours, reference = split_pair(model, classes(), loss, MicroBatch(5), shared=shared, fit=fit, metrics=accuracy)
    assert_same(ours, reference, model)
    torch.testing.assert_close(*([cb.seen for cb in learn.cbs if isinstance(cb, Watch)] for learn in (ours, reference)))


def test_validation_is_split_and_get_preds_is_whole():
    ours, reference = split_pair(mlp(), classes(), nn.CrossEntropyLoss(weight=WEIGHT), MicroBatch(5))
    sizes = []
    ours.model.register_forward_pre_hook(lambda model, xb: sizes.append(len(xb[0])))
    torch.testing.assert_close(*(learn.get_preds(with_input=True, with_loss=True) for learn in (ours, reference)))
    assert max(sizes) == 5
    for learn in ours, reference:
        learn.dls.n_inp = 1
    unlabelled = [(randn(12, 5),)]
    torch.testing.assert_close(ours.get_preds(dl=unlabelled)[0], reference.model(*unlabelled[0]))


@pytest.mark.parametrize("whole_loss", ["auto", True])
@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("mix", [MixUp, CutMix])
def test_mixing_under_the_same_seed(mix, size, whole_loss):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), (torch.randn(37, 1, 4, 4), torch.randint(3, (37,)))
    pair = split_pair(
        model, data, CrossEntropyLossFlat(), MicroBatch(size, whole_loss=whole_loss), shared=lambda: [mix()]
    )
    assert_same(*pair, model, EXACT_FLOAT32)


def test_what_a_callback_prepared_per_sample_is_sliced():
    class Distil(Callback):
        def before_batch(self):
            self.teacher = self.learn.x[:, :3].sin()

        def after_loss(self):
            self.learn.loss_grad += F.mse_loss(self.learn.pred, self.teacher)

    loss = nn.CrossEntropyLoss(weight=WEIGHT)
    assert accumulation_error(mlp(), classes(), loss, [MicroBatch(3)], 16, shared=lambda: [Distil()]) < EXACT


Pair = namedtuple("Pair", "first second")


def test_nested_batches_keep_their_types():
    class Nested(ClassesFirst):
        def forward(self, parts, text):
            assert type(parts["image"]) is TensorImage and type(parts["pair"]) is Pair and type(text) is BatchEncoding
            lengths = torch.tensor([len(name) for name in parts["names"]])[:, None]
            x = (
                parts["image"].as_subclass(torch.Tensor)
                + parts["pair"].second[0] * lengths
                + text["ids"] * parts["scale"]
            )
            return {"logits": self.body(x), "extra": [x]}

    class Nest(Callback):
        order = 20

        def before_batch(self):
            x = self.learn.x
            parts = {
                "image": x.as_subclass(TensorImage),
                "pair": Pair(x, [x.cos()]),
                "scale": 0.5,
                "names": [str(v) for v in x[:, 0].tolist()],
            }
            self.learn.xb = parts, BatchEncoding({"ids": x.sign()})

    model, loss = Nested(), lambda pred, y: F.cross_entropy(pred["logits"], y)
    ours, reference = split_pair(model, classes(), loss, MicroBatch(5), shared=lambda: [Nest()])
    assert_same(ours, reference, model)
    torch.testing.assert_close(ours.get_preds(reorder=False)[0], reference.get_preds(reorder=False)[0])


def test_a_model_that_returns_its_own_loss():
    model, ids = CausalLM(own_loss=True), padded_ids()
    assert_same(*split_pair(model, (ids, ids), lambda output, y: output.loss, MicroBatch(3)), model, EXACT_FLOAT32)


@pytest.mark.parametrize("whole_loss", ["auto", True])
@pytest.mark.parametrize("size", [1, 3])
def test_awd_lstm_keeps_each_rows_hidden_state(size, whole_loss):
    dl = LMDataLoader([torch.randint(VOCABULARY, (200,))], bs=8, seq_len=7)
    start, reference = (awd_lstm_learner(dl, token_loss, []) for _ in range(2))
    ours = awd_lstm_learner(dl, token_loss, [MicroBatch(size, whole_loss=whole_loss)])
    for learn in ours, reference:
        learn.fit_one_cycle(2)
    assert_same(ours, reference, start.model, EXACT_FLOAT32)  # RNNRegularizer computes in float32


class Remembering(ClassesFirst):
    def __init__(self, uses_it):
        super().__init__()
        self.uses_it, self.last = uses_it, 0

    def forward(self, x):
        out = self.body(x + self.last if self.uses_it else x)
        self.last = x
        return out


@pytest.mark.parametrize("uses_it", [True, False])
def test_other_carried_state_and_a_mere_note(uses_it):
    assert accumulation_error(Remembering(uses_it), classes(32), F.cross_entropy, [MicroBatch(4)], 16) < EXACT


def test_carried_state_stops_a_summed_loss():
    learn = learner(
        model := Remembering(uses_it=True), classes(32), 16, F.cross_entropy, [MicroBatch(4, whole_loss=False)]
    )
    with refuses("carried state", "Remembering.last"):
        learn.fit(1)
    assert torch.equal(weights(learn.model), weights(model))


def test_large_logits_are_not_kept_in_training_or_validation():
    alive, counts = weakref.WeakSet(), []

    def note(model, xb, logits):
        alive.add(logits.untyped_storage())
        counts.append(len(alive))

    learn = learner(mlp(20_000), classes(32), 16, F.cross_entropy, [MicroBatch(2)], metrics=Perplexity)
    learn.model.register_forward_hook(note)
    learn.fit(1)
    assert set(counts) == {1}


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such loss")
def test_a_chunked_output_layer():
    model, data = ClassesFirst(), padded_tokens()
    model.head = nn.Linear(3, 3, bias=False).double()
    ours, reference = (
        learner(model, data, 16, F.cross_entropy, [MicroBatch(4)]),
        learner(model, data, 16, F.cross_entropy),
    )
    options = nn.LinearCrossEntropyOptions()
    ours.loss_func = lambda hidden, y: F.linear_cross_entropy(
        hidden.mT.flatten(0, 1), ours.model.head.weight, y.flatten(), options=options
    )
    reference.loss_func = lambda hidden, y: F.cross_entropy(reference.model.head(hidden.mT).mT, y)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


@pytest.mark.parametrize("whole_loss", [False, True])
def test_autocast_stays_on_for_every_micro_batch_and_ends_off(whole_loss):
    model, (x, y), dtypes = mlp().float(), classes(), set()
    model.register_forward_hook(lambda model, xb, out: dtypes.add(out.dtype))
    shared = lambda: [CpuMixedPrecision(torch.bfloat16)]  # noqa: E731
    pair = split_pair(
        model, (x.float(), y), F.cross_entropy, MicroBatch(4, whole_loss=whole_loss), shared=shared, lr=0.3
    )
    assert error(*pair, model) < 0.02
    assert dtypes == {torch.bfloat16} and not torch.is_autocast_enabled("cpu")


def test_a_cancelled_batch_is_cancelled_whole():
    model, (x, y) = mlp(), classes(32)
    ours = learner(
        model,
        (x, y),
        16,
        F.cross_entropy,
        [MicroBatch(4, whole_loss=False), RaiseAt("after_loss", 3, CancelBatchException)],
    )
    reference = learner(model, (x[16:], y[16:]), 16, F.cross_entropy)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


class SumsTokens(nn.Module):
    "It gives each position the sum of the tokens so far, so the padding at a row's end does not matter."

    def __init__(self, mixes):
        super().__init__()
        self.embed, self.mixes = nn.Embedding(9, 3), mixes

    def forward(self, ids):
        x = self.embed(ids).cumsum(1).tanh()
        return (x - x.mean(0) if self.mixes else x).mT


@pytest.mark.parametrize("whole_loss", ["auto", True])
@pytest.mark.parametrize("mixes", [False, True])
def test_a_split_may_sort_and_trim_the_rows(mixes, whole_loss):
    def by_length(batch, size):
        lengths = (batch[0] > 0).sum(1)
        return [tuple(each[rows, : lengths[rows].max()] for each in batch) for rows in lengths.argsort().split(size)]

    is_token = torch.arange(16) < torch.randperm(16)[:, None] + 1
    data = torch.randint(1, 9, (16, 16)) * is_token, torch.randint(3, (16, 16)).where(is_token, -100)
    model, callback = SumsTokens(mixes).double(), MicroBatch(3, split=by_length, whole_loss=whole_loss)
    ours, reference = (learner(model, data, 8, F.cross_entropy, cbs) for cbs in ([callback], []))
    with pytest.raises(ValueError, match="affect each other") if mixes and whole_loss == "auto" else nullcontext():
        for each in ours, reference:
            each.fit(2)
        assert error(ours, reference, model) < EXACT
