import copy
import random

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import Adam, CrossEntropyLossFlat, CSVLogger, DataLoader, GradientAccumulation, LMDataLoader
from loss_cases import COUPLED, PROBLEMS, WEIGHT
from support import ClassesFirst, accumulation_error, classes, learner, mlp, padded_tokens, randn, weights
from text_models import VOCABULARY, CausalLM, awd_lstm_learner, padded_ids
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fastai_accum import AccumulateGradients, TokenNormalize


def with_batchnorm():
    return nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3), nn.BatchNorm1d(3)).double()


@pytest.mark.parametrize(
    "reduction, cbs",
    [
        ("mean", lambda: []),
        ("mean", lambda: [AccumulateGradients(16)]),
        ("sum", lambda: [AccumulateGradients(16, rescale="samples")]),
        ("sum", lambda: [AccumulateGradients(n_tokens=30), TokenNormalize()]),
    ],
)
def test_exact_set_ups_with_dropout(reduction, cbs):
    ids = padded_ids()
    model, loss = CausalLM(own_loss=False, dropout=0.3), nn.CrossEntropyLoss(reduction=reduction)
    check = learner(model, (ids[:, :-1], ids[:, 1:]), 4, loss, cbs()).check_accumulation()
    assert check.exact and check.error < 1e-9 and check.causes == []
    assert repr(check).startswith("Exact")


@pytest.mark.parametrize(
    "loss, cause",
    [(nn.CrossEntropyLoss(weight=WEIGHT), "class weights"), (nn.CrossEntropyLoss(reduction="sum"), "sum-reduced")],
)
def test_stock_accumulations_error_is_that_of_a_real_update(loss, cause):
    model, data = mlp(), classes(16)
    check = learner(model, data, 4, loss, [GradientAccumulation(16)]).check_accumulation()
    real = accumulation_error(model, data, loss, [GradientAccumulation(16)], fit=lambda learn: learn.fit(1))
    assert not check.exact and check.error == pytest.approx(real)
    assert cause in check.causes[0]


@pytest.mark.parametrize("n_acc, cause", [(16, None), (14, "window holds 16"), (64, "no update")])
def test_stock_accumulations_window(n_acc, cause):
    check = learner(mlp(), classes(), 4, nn.MultiMarginLoss(), [GradientAccumulation(n_acc)]).check_accumulation()
    assert check.exact if cause is None else cause in check.causes[0]


@pytest.mark.parametrize("accumulate", [AccumulateGradients, GradientAccumulation])
def test_batchnorm_is_named(accumulate):
    check = learner(with_batchnorm(), classes(), 2, F.cross_entropy, [accumulate(16)]).check_accumulation()
    assert not check.exact
    assert "2 BatchNorm layers see 2 samples" in check.causes[0] and "AccumulateBatchNorm()" in check.causes[0]


def test_a_coupled_loss_is_named():
    problem, loss = COUPLED["dice"]
    check = learner(*PROBLEMS[problem](), 4, loss, [AccumulateGradients(16)]).check_accumulation()
    assert not check.exact and "does not add up" in check.causes[0]


def test_noise_and_carried_state_are_named():
    class Noisy(ClassesFirst):
        def forward(self, x):
            return super().forward(x + random.random())

    assert (
        "random numbers"
        in learner(Noisy(), classes(), 4, F.cross_entropy, [AccumulateGradients(16)]).check_accumulation().causes[0]
    )
    dl = LMDataLoader([torch.randint(VOCABULARY, (200,))], bs=4, seq_len=9)
    check = awd_lstm_learner(dl, CrossEntropyLossFlat(), [AccumulateGradients(16)], drop_mult=1).check_accumulation()
    assert "carries state" in check.causes[-1] and "random" not in str(check)


@pytest.mark.parametrize("kind", ["fastai", "torch", "list"])
def test_batches_padded_to_their_own_lengths(kind):
    def collate(items):
        x, y = zip(*items, strict=True)
        return pad_sequence(x, batch_first=True), pad_sequence(y, batch_first=True, padding_value=-100)

    items = [(randn(length, 5), torch.randint(3, (length,))) for length in range(1, 21)]
    dl = (
        DataLoader(items, bs=4, create_batch=collate)
        if kind == "fastai"
        else torch.utils.data.DataLoader(items, 4, collate_fn=collate)
    )
    dl = list(dl) if kind == "list" else dl
    assert learner(ClassesFirst(), dl, None, F.cross_entropy, [AccumulateGradients(16)]).check_accumulation().exact
    assert not learner(ClassesFirst(), dl, None, F.cross_entropy, [GradientAccumulation(16)]).check_accumulation().exact


@pytest.mark.parametrize("accumulate, exact", [(AccumulateGradients, True), (GradientAccumulation, False)])
def test_two_splits_when_one_batch_does_not_fit(accumulate, exact):
    class Small(ClassesFirst):
        def forward(self, x):
            if len(x) > 4:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(x)

    check = learner(Small(), padded_tokens(), 4, F.cross_entropy, [accumulate(16)]).check_accumulation()
    assert check.exact == exact and "another split" in repr(check)


@pytest.mark.filterwarnings("ignore::fastai_accum.AccumulationWarning")
def test_nothing_changes(tmp_path):
    dl = DataLoader(list(zip(*classes(32), strict=True)), bs=4, shuffle=True)
    learn = learner(with_batchnorm(), dl, None, F.cross_entropy, [AccumulateGradients(16)], opt=Adam)
    learn.fit(1)
    twin, callbacks, losses = copy.deepcopy(learn), list(learn.cbs), list(learn.recorder.losses)
    generators = torch.get_rng_state(), random.getstate()
    with learn.added_cbs(CSVLogger()):
        learn.check_accumulation()
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    assert list(learn.cbs) == callbacks and learn.recorder.losses == losses and not learn.model.training
    assert not list(tmp_path.iterdir())
    for each in learn, twin:
        torch.manual_seed(0)
        each.fit(1)
    assert torch.equal(weights(learn.model), weights(twin.model))
    torch.testing.assert_close(learn.model.state_dict(), twin.model.state_dict(), rtol=0, atol=0)
