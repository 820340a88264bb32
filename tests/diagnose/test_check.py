import copy
import random

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import Adam, CrossEntropyLossFlat, CSVLogger, DataLoader, GradientAccumulation, LMDataLoader
from fastai.vision.all import Callback, MixUp, TensorImage, TfmdDL, Transform, aug_transforms
from loss_cases import COUPLED, PROBLEMS, WEIGHT
from random_models import STATEFUL, Mixed
from real_models import Setup, Wired, sentences
from support import ClassesFirst, accumulation_error, classes, learner, mlp, padded_tokens, randn, weights
from text_models import VOCABULARY, CausalLM, awd_lstm_learner, padded_ids
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    TokenNormalize,
)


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


@pytest.mark.parametrize("way", ["general route", "our checkpoint", "checkpoint", "reentrant checkpoint"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_dropout_is_set_aside_where_backward_recomputes_it(way):
    def forward(m, x):
        is_own = way.endswith("checkpoint") and way != "our checkpoint"
        return checkpoint(m.rest, m.first(x), use_reentrant="reentrant" in way) if is_own else m.rest(m.first(x))

    model = Wired(forward, first=mlp(5), rest=nn.Sequential(mlp(5), nn.Dropout(), mlp()))
    cbs = [MicroBatch(3, whole_loss=way == "general route"), *[CheckpointActivations("rest")] * way.startswith("our")]
    assert learner(model, classes(), 16, nn.CrossEntropyLoss(), cbs).check_accumulation().error < 1e-9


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


def test_batchnorm_is_named_where_it_is_not_exact():
    def check(*cbs):
        return learner(with_batchnorm(), classes(), 2, F.cross_entropy, cbs).check_accumulation()

    assert check(AccumulateGradients(16)).exact
    assert "BatchNorm one small batch at a time: use AccumulateGradients" in check(GradientAccumulation(16)).causes[0]
    assert "only estimates" in check(AccumulateGradients(16), AccumulateBatchNorm()).causes[0]


def test_a_coupled_loss_is_named_where_it_is_not_exact():
    problem, loss = COUPLED["dice"]
    assert learner(*PROBLEMS[problem](), 4, loss, [AccumulateGradients(16)]).check_accumulation().exact
    check = learner(*PROBLEMS[problem](), 4, loss, [GradientAccumulation(16)]).check_accumulation()
    assert not check.exact and any("does not add up" in each for each in check.causes)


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
    assert "state from one batch to the next" in check.causes[-1] and "random" not in str(check)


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


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_that_depends_on_padding_is_seen(side):
    def collate(batch):
        ids = pad_sequence(batch, batch_first=True, padding_value=-100, padding_side=side)
        return ids[:, :-1], ids[:, 1:].where(ids[:, :-1] >= 0, -100)

    setup = Setup(CausalLM(own_loss=False), [ids % VOCABULARY for ids in sentences(8)], collate=collate)
    check, (real, _) = (
        setup.learner(2, AccumulateGradients(8)).check_accumulation(),
        setup.error(2, AccumulateGradients(8)),
    )
    assert check.exact == (side == "right") and check.error == pytest.approx(real, abs=1e-9)
    assert side == "right" or "pad on the right, or load the large batch" in check.causes[0]
    assert setup.learner(8, MicroBatch(2)).check_accumulation().exact


class Teacher(Callback):
    "An average of the weights, that moves at `event`."

    def __init__(self, model, event):
        self.average = copy.deepcopy(model).requires_grad_(False)
        setattr(self, event, self.follow)

    def before_batch(self):
        self.learn.yb = (self.average(self.learn.x.flip(1)),)

    def follow(self):
        for old, new in zip(self.average.parameters(), self.learn.model.parameters(), strict=True):
            old.lerp_(new.detach(), 0.3)


@pytest.mark.parametrize("accumulate", [AccumulateGradients, GradientAccumulation])
@pytest.mark.parametrize("event", ["after_batch", "after_step"])
def test_the_second_update_shows_what_a_callback_does_between_them(event, accumulate):
    model = mlp()
    teacher = Teacher(model, event)
    check = learner(model, classes(), 4, F.mse_loss, [accumulate(16), teacher]).check_accumulation()
    assert "2 updates" in check.compared and check.exact == (event == "after_step" or accumulate is AccumulateGradients)
    assert torch.equal(weights(teacher.average), weights(model))


@pytest.mark.parametrize("samples", [16, 37])
def test_the_second_update_shows_state(samples):
    model = nn.Sequential(mlp(4), STATEFUL["average"](), nn.Linear(4, 3)).double()
    for bs, callback in (4, GradientAccumulation(16)), (4, AccumulateGradients(16)), (16, MicroBatch(4)):
        check = learner(model, classes(samples), bs, F.cross_entropy, [callback]).check_accumulation()
        assert check.exact != isinstance(callback, GradientAccumulation) and "2 updates" in check.compared


@pytest.mark.parametrize("samples, cbs", [(1, [AccumulateGradients(16)]), (9, []), (9, [MicroBatch(4)])])
def test_a_single_sample_never_passes(samples, cbs):
    check = learner(mlp(), classes(samples), 1, F.cross_entropy, cbs).check_accumulation()
    assert not check.exact and "single sample" in check.causes[0]


def test_what_was_not_covered_is_said():
    class Logger(Callback):
        def after_batch(self):
            self.last = self.learn.recorder.losses[-1]

    model, (x, y) = nn.Sequential(nn.Linear(5, 3), nn.Dropout()), classes()
    cbs = [AccumulateGradients(16), Logger(), MixUp()]
    check = learner(model, (x.float(), y), [4] * 9 + [1], CrossEntropyLossFlat(), cbs).check_accumulation()
    assert check.exact and check.not_covered[0] in repr(check)
    assert all(words in repr(check) for words in ("Logger, MixUp", "dropout", "small ones were joined"))


def diffusing(callback):
    x = callback.learn.x
    noise, time = torch.randn_like(x), torch.randint(1, 10, (len(x), 1))
    callback.learn.xb, callback.learn.yb = (x + noise * time / 10,), (noise,)


@pytest.mark.parametrize("bs, make", [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Identity,
        lambda: StochasticDepth(0.3, "row"),
        lambda: Mixed(lambda h: h * (0.7 + torch.rand(len(h), 1)).floor()),
        lambda: Mixed(lambda h: torch.normal(h, 0.1, generator=torch.Generator().manual_seed(len(h))) * h),
        lambda: Mixed(lambda h: torch.distributions.Normal(h, 0.5).rsample()),
    ],
)
def test_noise_is_made_equal(layer, bs, make):
    model, cbs = nn.Sequential(mlp(5), layer()), [make(), Callback(before_batch=diffusing)]
    assert learner(model, classes(), bs, F.mse_loss, cbs).check_accumulation().exact


@pytest.mark.parametrize("bs, make", [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))])
def test_a_loader_that_augments_at_random(bs, make):
    images = [(TensorImage(torch.rand(3, 12, 12)), torch.tensor(i % 3)) for i in range(40)]
    jitter = Transform(lambda x: x + random.random() if isinstance(x, TensorImage) else x)
    dl = TfmdDL(
        images, bs, shuffle=True, num_workers=0, after_item=jitter, after_batch=aug_transforms(min_scale=0.7, size=8)
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3))
    assert learner(model, dl, None, CrossEntropyLossFlat(), [make()]).check_accumulation().exact


def test_the_tolerance_is_that_of_the_arithmetic_that_ran():
    model = nn.Sequential(mlp(), Mixed(lambda h: (h.float() @ torch.ones(3, 3)).double() + h), nn.Linear(3, 3).double())
    check = learner(model, classes(), 4, nn.CrossEntropyLoss(WEIGHT), [AccumulateGradients(16)]).check_accumulation()
    assert check.exact and check.error > 1e-9
    x, y = classes()
    learn = learner(mlp().float(), (x.float(), y), 4, F.cross_entropy, [GradientAccumulation(16)])
    learn.loss_func = nn.CrossEntropyLoss(torch.tensor([1, 1.02, 1]))
    check = learn.to_fp16().check_accumulation()  # which does nothing on a CPU
    assert not check.exact and check.error < 3e-2


def test_growth_that_is_due_after_one_update_waits_for_a_real_fit():
    growth = GrowNetwork(lambda model: model.append(IdentityBlock(nn.Linear(3, 3).double())), at=1)
    learn = learner(mlp(), classes(), 4, F.cross_entropy, [AccumulateGradients(16), growth])
    assert learn.check_accumulation().exact and len(learn.model) == 3
    learn.fit(1)
    assert len(learn.model) == 4


def test_rounding_that_a_deep_model_grows_is_judged_against_the_references_own():
    def check(flaw):
        torch.manual_seed(0)
        layers = [
            layer
            for _ in range(12)
            for layer in (nn.Linear(16, 16), nn.LayerNorm(16), Wired(lambda m, h: (2.5 * h).sin()))
        ]
        model, data = nn.Sequential(*layers, nn.Linear(16, 3)), (torch.randn(32, 16), torch.randint(3, (32,)))
        scale = Callback(before_step=lambda cb: cb.model[0].weight.grad.mul_(1 + flaw * (len(cb.learn.y) < 16)) is None)
        accumulate = GradientAccumulation(16) if flaw else AccumulateGradients(16)  # only stock shows it small batches
        return learner(model, data, 1, F.cross_entropy, [accumulate, scale]).check_accumulation()

    sound = check(0)
    assert sound.exact and sound.error > 1e-5 and any("differs from itself" in each for each in sound.not_covered)
    assert not check(0.2).exact
