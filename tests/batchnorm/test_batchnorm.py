import copy
import pickle
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    BnFreeze,
    Callback,
    CancelFitException,
    CancelStepException,
    CrossEntropyLossFlat,
    MixUp,
    create_head,
    params,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import CASES, WEIGHT
from real_models import RealRows, Wired
from sklearn.datasets import load_digits
from support import (
    EXACT,
    EXACT_FLOAT32,
    OPTIMIZERS,
    CpuMixedPrecision,
    RaiseAt,
    SkipValidation,
    Watch,
    classes,
    error,
    learner,
    recorded_losses,
    trained_pair,
    weights,
)
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.checkpoint import checkpoint
from vision_models import cnn, images

from fastai_accum import (
    AccumBatchNorm2d,
    AccumulateBatchNorm,
    AccumulateGradients,
    AccumulationWarning,
    MicroBatch,
    convert_batchnorm,
    revert_batchnorm,
)
from fastai_accum.utils.trials import IN_TRIAL

LOSS = nn.CrossEntropyLoss(weight=WEIGHT)


def exact(window=16, **options):
    return [AccumulateGradients(window), AccumulateBatchNorm(exact=True, **options)]


def sliding(window=16):
    return [AccumulateBatchNorm(), AccumulateGradients(window)]


class Twice(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.norm, self.mix, self.checkpointed = nn.BatchNorm2d(2).double(), nn.Conv2d(2, 2, 1).double(), checkpointed
        self.rest = cnn()

    def twice(self, x):
        return self.norm(self.mix(self.norm(self.mix(x).tanh())).tanh())

    def forward(self, x):
        return self.rest(checkpoint(self.twice, x, use_reentrant=False) if self.checkpointed else self.twice(x))


class Named(nn.BatchNorm2d):
    "A subclass that leaves `forward` alone."


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


MODELS = {
    "plain": cnn,
    "no affine": lambda: cnn(affine=False),
    "no running statistics": lambda: cnn(track_running_stats=False),
    "momentum None": lambda: cnn(momentum=None),
    "timm": lambda: cnn(BatchNormAct2d, act_layer=nn.SiLU),
    "subclass": lambda: cnn(Named),
    "own forward": lambda: cnn(Doubling),
    "called twice": Twice,
    "channels last": lambda: cnn().to(memory_format=torch.channels_last),
    "3d and 1d": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2)),
        nn.Conv3d(1, 3, 1),
        nn.Tanh(),
        nn.BatchNorm3d(3),
        nn.Flatten(2),
        nn.Tanh(),
        nn.BatchNorm1d(3),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
    ).double(),
}


def assert_same_training(ours, reference, model, tolerance=EXACT):
    assert error(ours, reference, model) < tolerance
    torch.testing.assert_close(
        dict(ours.model.named_buffers()), dict(reference.model.named_buffers()), rtol=tolerance, atol=tolerance
    )
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference), rtol=tolerance, atol=0)


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("bs, opt", [(1, "sgd"), (4, "adam")])
@pytest.mark.parametrize("name", MODELS)
def test_exact_mode_gives_the_references_weights_and_running_statistics(name, bs, opt):
    model, no_validation = MODELS[name](), lambda: [RaiseAt("before_validate", 1, CancelFitException)]
    ours, reference = trained_pair(
        model, images(), LOSS, exact(), bs, shared=no_validation, opt=OPTIMIZERS[opt], wd=0.1
    )
    assert_same_training(ours, reference, model)
    assert list(map(type, ours.model.modules())) == list(map(type, model.modules()))


def batch_dice(pred, y):
    pred, target = pred.softmax(1), F.one_hot(y, 3)
    return 1 - (2 * (pred * target).sum(0) / (pred + target).sum(0)).mean()


FILLINGS = {
    "gathered": lambda **options: ([AccumulateGradients(16, **options)], 4),
    "split": lambda **options: ([MicroBatch(4, **options)], 16),
}
fillings = pytest.mark.parametrize("filling", FILLINGS.values(), ids=FILLINGS)


@fillings
@pytest.mark.parametrize("loss", [LOSS, batch_dice], ids=["mean", "coupled"])
def test_it_is_exact_with_nothing_added_and_one_line_says_what_that_costs(filling, loss, capsys):
    def fit(learn):
        learn.model[1].register_forward_pre_hook(RealRows() if rows.seen else rows)  # ours is trained first
        learn.fit(1), learn.fit(1)

    model, rows = cnn(), RealRows()
    assert_same_training(*trained_pair(model, images(), loss, *filling(), fit=fit), model)
    (line,) = capsys.readouterr().out.splitlines()
    assert rows.most == 4 and re.search(r"exact.* \d+ times as long.*AccumulateBatchNorm\(\)", line)


@pytest.mark.parametrize("cbs", [sliding, exact, lambda: [MicroBatch(16)]])
def test_nothing_is_printed_where_the_user_has_chosen_or_nothing_is_split(cbs, capsys):
    learner(cnn(), images(16), 4, LOSS, cbs()).fit(1)
    assert not capsys.readouterr().out


def test_batches_of_other_image_sizes_share_their_statistics():
    "They cannot be joined, so the reference takes all their pixels as one batch."
    layers = nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double()
    norm, head = nn.BatchNorm2d(4), nn.Sequential(nn.Tanh(), nn.Conv2d(4, 3, 1))
    model = nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), norm, head).double()
    nn.utils.vector_to_parameters(weights(model), layers.parameters())
    batches = [(images(2, side)[0], torch.randint(3, (2, side, side))) for side in (2, 5, 3)]
    pixels = [
        torch.cat(each)
        for each in zip(*((x.movedim(1, -1).flatten(0, 2), y.flatten()) for x, y in batches), strict=True)
    ]
    ours = learner(model, batches, None, LOSS, [AccumulateGradients(n_batches=3)])
    reference = learner(layers, [tuple(pixels)], None, LOSS)
    for learn in ours, reference:
        learn.fit(2)
    assert_same_training(ours, reference, model)


def test_a_backbone_with_batchnorm_inside_a_model_whose_samples_meet():
    blocks = [nn.Sequential(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.Tanh()) for _ in range(4)]
    body = nn.Sequential(nn.Linear(5, 96), *blocks, nn.Linear(96, 3))
    model = Wired(lambda m, x: m.body(x).softmax(0), body=body).double()
    ours, reference = trained_pair(model, classes(32), LOSS, [MicroBatch(4), AccumulateBatchNorm(exact=True)], 16)
    assert_same_training(ours, reference, model)
    assert ours.accumulate_batch_norm.passes == [3, 2, 2, 2]


@fillings
def test_exact_false_gives_each_micro_batch_its_own_statistics(filling, capsys):
    model, data = cnn(), images(32)
    in_fours = Wired(lambda m, x: torch.cat([m.net(each) for each in x.split(4)]), net=model)
    cbs, bs = filling(exact=False)
    ours, reference = learner(model, data, bs, LOSS, cbs), learner(in_fours, data, 16, LOSS)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT and not capsys.readouterr().out


@pytest.mark.long
@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=6), st.integers(0, 99))
def test_exact_mode_with_any_split(sizes, seed):
    torch.manual_seed(seed)
    sizes, model = [*sizes, 3], cnn()
    data = images(sum(sizes))
    ours = learner(
        model, data, sizes, LOSS, [AccumulateGradients(n_batches=len(sizes)), AccumulateBatchNorm(exact=True)]
    )
    reference = learner(model, data, sum(sizes), LOSS)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT


def test_sync_batchnorm():
    model = cnn(nn.SyncBatchNorm)
    ours, reference = trained_pair(model, images(32), F.cross_entropy)
    assert error(ours, reference, model) < EXACT and type(ours.model[1]) is nn.SyncBatchNorm
    assert "forward" not in vars(ours.model[1])


def test_exact_mode_in_float32_with_a_mean_far_above_the_spread():
    x, y = classes(16)
    model = nn.Sequential(nn.BatchNorm1d(5, momentum=1.0), nn.Linear(5, 3))
    ours, reference = trained_pair(
        model, ((x + 3e3).float(), y), F.cross_entropy, exact(), fit=lambda learn: learn.fit(1)
    )
    # The input itself is rounded to 1e-4 of its spread. E[x²] − E[x]² would be off by the whole variance.
    torch.testing.assert_close(ours.model[0].running_var, reference.model[0].running_var, rtol=1e-3, atol=0)
    assert error(ours, reference, model) < 1e-3
    estimated = learner(model, ((x + 3e3).float(), y), 1, F.cross_entropy, sliding())
    estimated.fit(1)
    torch.testing.assert_close(estimated.model[0].running_var, reference.model[0].running_var, rtol=1e-3, atol=0)


def test_exact_mode_in_float32():
    model, (x, y) = cnn().float(), images(16)
    ours, reference = trained_pair(
        model, (x.float(), y), F.cross_entropy, exact(), 2, fit=lambda learn: learn.fit(1, 1.0)
    )
    assert_same_training(ours, reference, model, EXACT_FLOAT32)


def test_exact_mode_with_two_denominators():
    model = cnn()
    assert_same_training(*trained_pair(model, images(), CASES["LabelSmoothing weights"][1], exact()), model)


def test_exact_mode_under_a_checkpoint():
    model, data = Twice(), images()
    ours, reference = learner(model, data, 4, LOSS, exact()), learner(model, data, 16, LOSS)
    ours.model.checkpointed = True
    for learn in ours, reference:
        learn.fit(1)
    assert_same_training(ours, reference, model)


class TapedDropout(nn.Module):
    "Draws a mask and notes it, or plays `mask` back."

    def __init__(self):
        super().__init__()
        self.mask, self.note = None, None

    def forward(self, x):
        if not self.training:
            return x
        return x * (self.note(F.dropout(torch.ones_like(x))) if self.mask is None else self.mask)


def test_replays_keep_dropout_masks_and_mixup_draws():
    model, (x, y), masks = cnn().float().insert(3, TapedDropout()), images(16), []
    mixer = MixUp()
    tape = Watch("before_batch", lambda learn: (learn.x, learn.y, mixer.yb1[0], mixer.lam))
    ours = learner(model, (x.float(), y), 8, CrossEntropyLossFlat(), [*exact(), mixer, tape])
    ours.model[3].note = lambda mask: mask if IN_TRIAL.get() else masks.append(mask) or mask
    ours.fit(1, 1.0)

    def mixed_loss(pred, y, other, lam):
        return torch.lerp(*(F.cross_entropy(pred, target, reduction="none") for target in (other, y)), lam).mean()

    reference = learner(model, tuple(map(torch.cat, zip(*tape.seen, strict=True))), 16, mixed_loss, n_inp=1)
    reference.model[3].mask = torch.cat(masks[:2])
    reference.fit(1, 1.0)
    assert len(masks) > 4 and error(ours, reference, model) < EXACT_FLOAT32


def test_passes_are_reported_and_watchers_see_each_update_once():
    watchers = [Watch(event) for event in ("before_batch", "after_pred", "after_loss", "after_backward", "after_batch")]
    learn = learner(cnn(), images(32), 4, LOSS, [*exact(), *watchers, SkipValidation()])
    learn.model.register_forward_pre_hook(rows := RealRows())
    learn.fit(1)
    learn.validate()
    passes = learn.accumulate_batch_norm.passes
    assert len(passes) == 2 and len(rows.seen) == 4 * sum(passes) > 16
    assert [len(watcher.seen) for watcher in watchers] == [2] * 5


def test_max_passes_warns():
    with pytest.warns(AccumulationWarning, match="approximate. Raise max_passes"):
        learner(cnn(), images(), 4, LOSS, exact(max_passes=2)).fit(1)


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("train_bn, freeze", [(True, []), (False, []), (False, [BnFreeze])])
def test_frozen_layers(train_bn, freeze):
    def fit(learn):
        learn.freeze()
        learn.fit(2, wd=0.1)

    model, split = cnn(), lambda model: [params(model[:3]), params(model[3:])]
    pair = trained_pair(
        model, images(), LOSS, exact(), shared=lambda: freeze, fit=fit, splitter=split, train_bn=train_bn
    )
    assert_same_training(*pair, model)


def test_a_converted_model_follows_fastais_weight_decay_rules():
    learn = learner(convert_batchnorm(cnn()), images(), 4, LOSS)
    learn.create_opt()
    assert learn.opt.state[learn.model[1].weight] == {"do_wd": False, "force_train": True}


@pytest.mark.parametrize("cbs", [sliding, exact])
def test_a_window_of_one_batch_is_stock(cbs):
    model = cnn()
    assert_same_training(*trained_pair(model, images(), LOSS, cbs(), bs=16), model, 1e-13)


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("name", MODELS)
def test_sliding_mode_takes_one_pass_at_a_batch_of_one(name):
    learn = learner(MODELS[name](), images(), 1, LOSS, [*sliding(), SkipValidation()])
    learn.model.register_forward_pre_hook(rows := RealRows())
    learn.fit(2)
    # The first window goes forward three more times.
    assert len(rows.seen) == 2 * 37 + 3 * 16 and weights(learn.model).isfinite().all()


@pytest.mark.long
def test_sliding_statistics_converge_to_the_windows_gradient_when_nothing_changes():
    "With the weights held still and one window repeated, the priors become that window's own statistics."
    model, data = cnn(), images(4)
    data = tuple(tensor.repeat(4, *[1] * (tensor.ndim - 1)) for tensor in data)

    def gradients():
        return [Watch("before_step", lambda learn: torch.cat([p.grad.flatten() for p in learn.model.parameters()]))]

    ours, reference = trained_pair(model, data, LOSS, sliding(), shared=gradients, fit=lambda learn: learn.fit(80, 0.0))
    torch.testing.assert_close(ours.watch.seen[-1], reference.watch.seen[-1], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_sliding_running_statistics_with_uneven_batches_and_image_sizes(momentum):
    model = cnn().insert(0, nn.BatchNorm2d(2, momentum=momentum).double())
    batches = [images(1 + index % 3, side=3 + index % 4) for index in range(90)]
    learn = learner(model, batches, None, LOSS, [AccumulateGradients(n_batches=40), AccumulateBatchNorm()])
    learn.fit(1)
    stock = nn.BatchNorm1d(2, momentum=momentum).double()
    for start in 0, 40, 80:
        stock(torch.cat([x.movedim(1, -1).flatten(0, 2) for x, _ in batches[start : start + 40]]))
    torch.testing.assert_close(
        dict(learn.model[0].named_buffers()), dict(stock.named_buffers()), rtol=EXACT, atol=EXACT
    )


@pytest.mark.long
def test_sliding_mode_learns_digits_one_at_a_time_through_fastais_head():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    data = (x / 16).float().view(-1, 1, 8, 8)[:640], y[:640]
    model = nn.Sequential(
        nn.Conv2d(1, 32, 5, bias=False), nn.BatchNorm2d(32), nn.ReLU(), create_head(32, 10, [32], ps=0.0)
    )
    fit = lambda learn: learn.fit_one_cycle(2, 0.02, cbs=SkipValidation())  # noqa: E731
    pair = trained_pair(model, data, F.cross_entropy, sliding(), 1, fit=fit, opt=OPTIMIZERS["adam"])
    ours, real = ((learn.model.eval()(data[0]).argmax(1) == data[1]).float().mean() for learn in pair)
    assert real > 0.9 and ours > real - 0.04


def test_a_pretrained_models_first_window_starts_from_its_running_statistics():
    pretrained = learner(cnn(), images(64), 32, LOSS)
    pretrained.fit(25, 0.0)
    data, watch = images(32), Watch("after_pred", lambda learn: learn.pred.detach())
    learner(pretrained.model, data, 1, LOSS, [*sliding(32), watch]).fit(1)
    real = pretrained.model.train()(data[0])
    assert (torch.cat(watch.seen) - real).norm() < 0.5 * (real - real.mean(0)).norm()


def test_check_accumulation_tells_the_modes_apart():
    model, data = cnn(), images(32)
    assert "estimates" in learner(model, data, 2, LOSS, sliding(32)).check_accumulation().causes[0]
    assert learner(model, data, 2, LOSS, exact(32)).check_accumulation().exact


def test_no_estimate_crosses_into_a_new_fit():
    data = images()
    used = learner(cnn(), data, 4, F.cross_entropy, sliding())
    used.fit(2)
    used.save("start")
    fresh = learner(used.model, data, 4, F.cross_entropy, sliding())
    fresh.load("start").fit(1)
    used.fit(1)
    assert torch.equal(weights(used.model), weights(fresh.model))


@pytest.mark.parametrize("cbs, poison", [(sliding, torch.nan), (sliding, torch.inf), (exact, torch.nan)])
def test_an_update_that_is_skipped_for_its_nan_does_not_spoil_the_later_ones(cbs, poison):
    def skip(callback):
        if not callback.loss.isfinite():
            raise CancelStepException

    model, (x, y) = cnn(), images(48)
    x[21] = poison
    kept = [*range(16), *range(32, 48)]
    ours, clean = learner(model, (x, y), 4, LOSS, cbs()), learner(model, (x[kept], y[kept]), 4, LOSS, cbs())
    for learn in ours, clean:
        learn.fit(1, cbs=[Callback(before_step=skip), SkipValidation()])
    assert error(ours, clean, model) < EXACT


@pytest.mark.parametrize("cbs", [sliding, exact])
def test_bfloat16_activations_have_float32_statistics(cbs):
    model, (x, y) = cnn().float(), images(16)
    shared = lambda: [CpuMixedPrecision(torch.bfloat16)]  # noqa: E731
    ours, reference = trained_pair(
        model, (x.float() + 5, y), F.cross_entropy, cbs(), shared=shared, fit=lambda learn: learn.fit(1)
    )
    torch.testing.assert_close(dict(ours.model[1].named_buffers()), dict(reference.model[1].named_buffers()))
    assert cbs is sliding or error(ours, reference, model) < 0.1


def test_sliding_priors_follow_the_loss_scale():
    model, (x, y) = cnn().float(), images(96)
    steady, growing = (
        learner(
            model,
            (x.float(), y),
            4,
            F.cross_entropy,
            [*sliding(), CpuMixedPrecision(torch.float16, init_scale=16.0, growth_interval=interval)],
        )
        for interval in (1000, 1)
    )
    for learn in steady, growing:
        learn.fit(1, 1e-3)
    assert growing.scaler.get_scale() == 16 * 2**6
    assert error(growing, steady, model) < 0.01


@pytest.mark.parametrize("name", MODELS)
def test_conversion_keeps_parameters_state_and_outputs(name):
    stock, (x, _) = MODELS[name](), images()
    model = copy.deepcopy(stock)
    before = list(map(id, model.parameters()))
    assert convert_batchnorm(model) is model and list(map(id, model.parameters())) == before
    model = pickle.loads(pickle.dumps(model))
    assert list(map(type, model.modules())) != list(map(type, stock.modules()))
    for training in True, False:
        assert torch.equal(model.train(training)(x), stock.train(training)(x))
    model.load_state_dict(stock.state_dict())
    stock.load_state_dict(model.state_dict())
    assert list(map(type, revert_batchnorm(model).modules())) == list(map(type, stock.modules()))


def test_layers_converted_by_hand_need_no_callback_and_stay_converted():
    model, data = cnn(), images()
    by_hand = learner(convert_batchnorm(copy.deepcopy(model)), data, 4, LOSS, [AccumulateGradients(16)])
    by_callback = learner(model, data, 4, LOSS, sliding())
    for learn in by_hand, by_callback:
        learn.fit(1)
    assert torch.equal(weights(by_hand.model), weights(by_callback.model))
    assert type(by_hand.model[1]) is AccumBatchNorm2d
    x = data[0]
    assert torch.allclose(torch.export.export(by_hand.model.eval(), (x,)).module()(x), by_callback.model(x))


def test_after_an_interrupt_the_model_is_stock_and_runs_without_the_library():
    learn = learner(cnn(), images(), 4, LOSS, exact())
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=RaiseAt("after_loss", 2, KeyboardInterrupt))
    torch.save(learn.model, "model.pt")
    script = """
import sys, torch
sys.modules["fastai_accum"] = None
torch.load("model.pt", weights_only=False)(torch.randn(2, 2, 4, 4).double())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"exact": 32}, "True or False"),
        ({"tol": 1e-3}, "exact=True"),
        ({"exact": True, "tol": 0}, "above 0"),
        ({"exact": True, "max_passes": 0}, "at least 1"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        AccumulateBatchNorm(**arguments)
