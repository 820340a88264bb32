"""`to_budget`, and `MicroBatch(memory=…)`, against torch's profiler over whole fits."""

import copy
import pickle
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    SGD,
    Adam,
    Callback,
    CategoryBlock,
    DataBlock,
    DataLoaders,
    GradientAccumulation,
    ImageBlock,
    IndexSplitter,
    Learner,
    MixUp,
    OptimWrapper,
    ProgressCallback,
    accuracy,
    aug_transforms,
    load_learner,
    noop,
    params,
)
from fastai.vision.gan import GANLearner
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from loss_cases import info_nce
from random_learners import allocations_peak
from real_models import Rows
from support import EXACT, ClassesFirst, Watch, classes, error, learner, profiled_peak, randn, weights
from torch import nn
from wording import refuses

from fastai_accum import (
    AccumulateGradients,
    CheckpointActivations,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    RotateLayers,
    StepInBackward,
)
from fastai_accum.utils.sizes import read_bytes

LIKE_ADAM = partial(Adam, eps=1e-3)  # a small eps would magnify rounding


def per_token(depth=8, width=32, norm=nn.Identity):
    "Its memory is activations."
    model = ClassesFirst()
    blocks = [nn.Sequential(nn.Linear(width, width), norm(), nn.Tanh(), nn.Linear(width, width)) for _ in range(depth)]
    model.body = nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 3)).double()
    return model


def sequences(n=32, length=200):
    return randn(n, length, 5), torch.randint(3, (n, length))


def tagger(model=None, data=None, bs=16, cbs=(), **options):
    return learner(model or per_token(), data or sequences(), bs, F.cross_entropy, cbs, **{"opt": LIKE_ADAM, **options})


def peak_of(learn, run):
    return weights(learn.model).nbytes + allocations_peak(run)


def figures(learn, memory=1):
    "The budgets that the refusal names, the least first."
    with refuses("nothing fits") as refusal:
        learn.to_budget(memory)
    return list(map(read_bytes, re.findall(r"would (?:is|be) ([\d.]+ \w+)", str(refusal.value))))


def fit_twice(learn):
    "The second examines the model with the optimizer's state in place."
    learn.fit(1)
    learn.fit(1)


def names(learn):
    return sorted(type(each).__name__ for each in learn.cbs if type(each).__module__.startswith("fastai_accum"))


class KeepsItsInput(nn.Module):
    "As a U-Net's hooks do."

    def forward(self, x):
        self.latest = x.detach().clone()
        return x


def test_the_forecast_counts_what_the_batch_before_has_left_on_the_model():
    learn = tagger(per_token(norm=KeepsItsInput))
    peak = peak_of(learn, lambda: learn.to_budget("40MB").fit(1))
    assert 0.98 < learn.within_budget.plan.peak / peak < 1.05


@pytest.mark.slow
@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("times_least", [1, 1.5, 4, 30])
def test_it_holds_is_forecast_and_is_exact(times_least):
    model, data = per_token(), sequences(8)
    ours, reference = tagger(model, data), tagger(model, data)
    budget = int(times_least * figures(ours)[0])
    peak = peak_of(ours, lambda: fit_twice(ours.to_budget(budget)))
    fit_twice(reference)
    plan = ours.within_budget.plan
    assert peak <= budget and plan.peak == pytest.approx(peak, rel=0.1) and error(ours, reference, model) < EXACT
    assert ("Checkpoint" in plan.code) >= (times_least == 1) and (plan.code == "[]") == (times_least == 30)
    pasted = tagger(model, data, cbs=eval(plan.code))
    fit_twice(pasted)
    assert error(pasted, ours, model) < EXACT


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])
@given(st.integers(1, 6), st.integers(3, 12), st.floats(1, 6), st.sampled_from([SGD, LIKE_ADAM]), st.booleans())
@pytest.mark.long
def test_any_budget_from_the_least_up_holds(depth, bs, times_least, opt, is_coupled):
    torch.manual_seed(0)
    model = nn.Sequential(per_token(depth), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    data, loss = (randn(14, 300, 5), randn(14, 3)), info_nce if is_coupled else F.mse_loss
    ours, reference = (learner(model, data, bs, loss, opt=opt) for _ in range(2))
    budget = int(times_least * figures(ours)[0])
    assert peak_of(ours, lambda: ours.to_budget(budget).fit(1)) <= budget
    reference.fit(1)
    assert error(ours, reference, model) < EXACT


def test_a_refusal_harms_nothing():
    learn = tagger(nn.Sequential(nn.Dropout(), per_token(2)))
    learn.fit(1)
    twin, cbs, generators = copy.deepcopy(learn), list(learn.cbs), (torch.get_rng_state(), random.getstate())
    figures(learn, int(0.8 * figures(learn)[0]))
    assert list(learn.cbs) == cbs and torch.equal(generators[0], torch.get_rng_state())
    assert generators[1] == random.getstate()
    for each in learn, twin:
        torch.manual_seed(0)
        each.fit(1)
    assert torch.equal(weights(learn.model), weights(twin.model))


def test_an_unsplit_batch_keeps_one_set_of_gradients_after_its_backward_pass_was_tried():
    model = nn.Sequential(nn.Linear(5, 200), *(nn.Linear(200, 200) for _ in range(12)), nn.Linear(200, 3)).double()
    data = classes(96)
    ours, reference = (learner(model, data, 32, lambda pred, y: F.cross_entropy(pred, y)) for _ in range(2))
    budget = int(1.12 * peak_of(reference, lambda: reference.fit(1)))
    assert peak_of(ours, lambda: ours.to_budget(budget).fit(1)) <= budget
    assert ours.within_budget.plan.code == "[]" and error(ours, reference, model) < EXACT


def heavy(cbs=(), width=128, **options):
    "Its memory is weights and optimizer state."
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8)]
    model = nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 3)).double()
    splitter = lambda model: [params(model[:-2]), params(model[-2:])]  # noqa: E731
    return learner(model, classes(128), 32, F.cross_entropy, cbs, **{"opt": Adam, "splitter": splitter, **options})


@pytest.mark.long
def test_the_refusals_other_figures_can_be_had():
    least, frozen, rotated = figures(heavy())
    assert frozen < rotated < 0.7 * least
    learn = heavy()
    learn.freeze()
    assert peak_of(learn, lambda: learn.to_budget(frozen).fit(1)) <= frozen
    learn = heavy([RotateLayers(0.25)])
    assert peak_of(learn, lambda: learn.to_budget(rotated).fit(3)) <= rotated


@pytest.mark.parametrize("opt", [Adam, partial(OptimWrapper, opt=torch.optim.AdamW), partial(SGD, mom=0.9)])
@pytest.mark.long(one_in=3)
def test_the_optimizers_step_is_covered(opt):
    model = nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 3)).double()
    learn = learner(model, classes(16), 4, F.cross_entropy, opt=opt)
    least = figures(learn)[0]
    assert 0.8 * least < peak_of(learn, lambda: learn.to_budget(least).fit(1)) <= least


def test_a_step_that_cannot_fit_is_named():
    model = nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 3)).double()
    learn = learner(model, classes(16), 4, F.cross_entropy, [MicroBatch(memory="7MB")], opt=Adam)
    with pytest.raises(ValueError, match=r"the optimizer's step brings the fit to 7.*less state"):
        learn.fit(1)
    learn = learner(model, classes(16), 4, F.cross_entropy, [MicroBatch(memory="7MB")], opt=SGD)
    assert peak_of(learn, lambda: learn.fit(1)) <= 7e6


def test_it_plans_again_after_unfreezing_and_for_larger_inputs(capsys):
    splitter = lambda model: [params(model.body[:-1]), params(model.body[-1])]  # noqa: E731
    model, data, sizes = per_token(), sequences(), Watch("before_step", lambda learn: learn.micro_batch.micro_size)
    ours, reference = tagger(model, data, cbs=[sizes], splitter=splitter), tagger(model, data, splitter=splitter)
    ours.freeze()
    assert peak_of(ours, lambda: ours.to_budget("8MB").fine_tune(1)) <= 8e6
    reference.fine_tune(1)
    assert error(ours, reference, model) < EXACT and sizes.seen[0] == 16 > sizes.seen[-1]
    ours.fit(1)
    assert capsys.readouterr().out.count("to_budget now uses") == 1
    ours.dls, before = tagger(data=sequences(16, 800)).dls, sizes.seen[-1]
    assert 3 * weights(model).nbytes + peak_of(ours, lambda: ours.fit(1)) <= 8e6
    assert "forecast peak" in capsys.readouterr().out and sizes.seen[-1] <= max(before, 8)


@pytest.mark.parametrize("length", [600, 2500])
def test_longer_samples_later_on_get_smaller_micro_batches_and_then_checkpoints(length):
    model, batches = per_token(), [sequences(4, 100), sequences(4, length), sequences(4, 100)]
    ours, reference = tagger(model, batches), tagger(model, batches)
    assert batches[1][0].nbytes + peak_of(ours, lambda: ours.to_budget("8MB").fit(1)) <= 8e6
    reference.fit(1)
    assert error(ours, reference, model) < EXACT and "forward" not in vars(ours.model.body)


def test_growth_stays_within_the_budget():
    def grow(model):
        for _ in range(12):
            model.body.insert(1, IdentityBlock(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))).double())

    model, data, sizes = per_token(2), sequences(48), Watch("before_step", lambda learn: learn.micro_batch.micro_size)
    ours, reference = (tagger(model, data, cbs=[GrowNetwork(grow, at=1), *more]) for more in ([sizes], []))
    ours.to_budget("9MB")
    torch.manual_seed(0)
    assert peak_of(ours, lambda: ours.fit(1)) <= 9e6 and sizes.seen[0] == 16 > sizes.seen[-1]
    torch.manual_seed(0)
    reference.fit(1)
    torch.testing.assert_close(weights(ours.model), weights(reference.model), rtol=1e-9, atol=1e-11)


def with_batchnorm(cbs=(), data=None, depth=12):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), nn.Tanh()) for _ in range(depth)]
    model = nn.Sequential(nn.Conv1d(5, 16, 1), *blocks, nn.Conv1d(16, 3, 1)).double()
    return tagger(model, data or (randn(16, 5, 200), torch.randint(3, (16, 200))), cbs=cbs, opt=SGD)


@pytest.mark.parametrize("memory, added", [("20MB", []), ("8MB", ["CheckpointActivations"])])
def test_batchnorm_keeps_the_whole_batch_where_it_can(memory, added):
    ours, reference = with_batchnorm().to_budget(memory), with_batchnorm()
    assert names(ours) == [*added, "MicroBatch", "WithinBudget"]
    assert peak_of(ours, lambda: ours.fit(2)) <= read_bytes(memory)
    reference.fit(2)
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.long
def test_batchnorm_that_must_be_split_is_exact():
    ours, reference = with_batchnorm(), with_batchnorm()
    start = copy.deepcopy(reference.model)
    assert peak_of(ours, lambda: ours.to_budget("4MB").fit(1)) <= 4e6 and "extra passes" in repr(
        ours.within_budget.plan
    )
    reference.fit(1)
    assert error(ours, reference, start) < EXACT


def test_batchnorm_is_exact_at_the_least_budget_and_estimated_only_on_request():
    data = randn(6, 5, 200), torch.randint(3, (6, 200))
    ours, reference, estimated = (with_batchnorm(data=data, depth=2) for _ in range(3))
    least, start = figures(ours)[0], copy.deepcopy(reference.model)
    assert peak_of(ours, lambda: ours.to_budget(least).fit(1)) <= least
    reference.fit(1)
    assert error(ours, reference, start) < EXACT
    assert peak_of(estimated, lambda: estimated.to_budget(least, exact=False).fit(1)) <= least
    assert "approximates" in repr(estimated.within_budget.plan) and "AccumulateBatchNorm" in names(estimated)


def test_batchnorm_that_must_be_split_later_stays_exact():
    batches = [(randn(8, 5, length), torch.randint(3, (8, length))) for length in (20, 400)]
    ours, reference = with_batchnorm(data=batches).to_budget("4MB"), with_batchnorm(data=batches)
    start = copy.deepcopy(reference.model)
    assert ours.within_budget.plan.code == "[]" and peak_of(ours, lambda: ours.fit(1)) <= 4e6
    reference.fit(1)
    assert error(ours, reference, start) < EXACT and type(ours.model[1][1]) is nn.BatchNorm1d


class Causal(nn.Module):
    def __init__(self, looks_ahead=False):
        super().__init__()
        self.embed, self.head, self.looks_ahead = nn.Embedding(50, 256), nn.Linear(256, 1000), looks_ahead

    def forward(self, ids):
        x = self.embed(ids)
        return self.head((x.mean(1, keepdim=True) + x if self.looks_ahead else x.cumsum(1)).tanh()).mT


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_padding_is_found_and_cut_only_where_that_changes_nothing(looks_ahead):
    ids = torch.randint(8, 50, (32, 96))
    is_token = torch.arange(96) < torch.tensor([96, *[6] * 31])[:, None]
    model, data = Causal(looks_ahead).double(), (ids.where(is_token, 7), ids.where(is_token, -100))
    ours, reference = tagger(model, data, 32).to_budget("1GB"), tagger(model, data, 32)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT and ("pad_idx=7" in ours.within_budget.plan.code) != looks_ahead


@pytest.mark.parametrize(
    "make, bs",
    [
        (lambda: MicroBatch(4), 16),
        (lambda: AccumulateGradients(16), 4),
    ],
)
@pytest.mark.parametrize("memory", ["3MB", "30MB"])
@pytest.mark.long(one_in=3)
def test_the_users_sizes_stay_and_get_checkpoints_if_they_need_them(make, bs, memory):
    model, data, own, rows = per_token(), sequences(16), make(), Rows()
    ours, reference = tagger(model, data, bs, [own]), tagger(model, data)
    ours.model.register_forward_pre_hook(rows)
    assert peak_of(ours, lambda: ours.to_budget(memory).fit(1)) <= read_bytes(memory)
    reference.fit(1)
    assert own in ours.cbs and rows.most == 4 and error(ours, reference, model) < EXACT
    assert ours.within_budget.plan.code == ("[CheckpointActivations()]" if memory == "3MB" else "[]")


def test_stock_accumulation_is_told_what_to_put_in_its_place():
    model, data = per_token(2), sequences(16)
    ours, reference = tagger(model, data, 4, [GradientAccumulation(16)]), tagger(model, data)
    with pytest.raises(ValueError, match=r"remove_cb.GradientAccumulation.*bs=16.*add AccumulateGradients.16"):
        ours.to_budget("30MB")
    ours.remove_cb(GradientAccumulation).add_cb(AccumulateGradients(16)).to_budget("30MB").fit(1)
    reference.fit(1)
    assert error(ours, reference, model) < EXACT


def test_the_users_open_micro_batch_gets_the_budget():
    learn = tagger(data=sequences(8), cbs=[own := MicroBatch(), checkpoints := CheckpointActivations()])
    assert peak_of(learn, lambda: learn.to_budget("3MB").fit(1)) <= 3e6
    assert (learn.micro_batch, learn.checkpoint_activations) == (own, checkpoints) and len(names(learn)) == 3


def test_calling_it_again_replaces_its_own():
    learn = tagger(data=sequences(2)).to_budget("1.5MB")
    assert "CheckpointActivations" in names(learn) and learn.to_budget("1GB") is learn
    assert names(learn) == ["MicroBatch", "WithinBudget"] and learn.within_budget.plan.budget == 1e9
    figures(learn)
    assert names(learn) == ["MicroBatch", "WithinBudget"] and learn.within_budget.plan.budget == 1e9


def test_a_window_given_later_takes_the_place_of_its_own():
    model, data = per_token(), sequences()
    ours, reference = tagger(model, data, 4).to_budget("30MB"), tagger(model, data)
    ours.add_cb(AccumulateGradients(16))
    assert ours.check_accumulation().exact and ours.validate()[0] == pytest.approx(reference.validate()[0])
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


def test_the_learners_other_methods_work_under_it(tmp_path):
    learn = tagger(data=sequences(4), bs=2, path=tmp_path).to_budget("1.5MB")
    assert learn.check_accumulation().exact and learn.memory_report(forecasts=False).peak < 1.5e6
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    assert pickle.loads(pickle.dumps(learn.within_budget.plan)) == learn.within_budget.plan
    learn.dls.new_empty = lambda: DataLoaders(device="cpu")
    learn.export()
    loaded = load_learner(tmp_path / "export.pkl")
    loaded.dls, loaded.logger = learn.dls, noop
    torch.testing.assert_close(loaded.get_preds()[0], learn.get_preds()[0])
    assert peak_of(loaded, lambda: loaded.fit(1)) <= 1.5e6


def test_without_a_figure_it_takes_the_free_memory_less_a_margin(monkeypatch):
    monkeypatch.setattr("fastai_accum.measure.held.free_memory", lambda _: 5e6)
    learn = tagger()
    assert 2.5e6 < peak_of(learn, lambda: learn.to_budget().fit(1)) < 4.5e6


def test_the_table_is_always_the_same_in_a_terminal_and_a_notebook(capsys, monkeypatch):
    plan = tagger().to_budget("6MB").within_budget.plan
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("of 16 samples", "forecast peak", "× the unsplit", "cbs=[MicroBatch("))
    monkeypatch.setattr("fastai_accum.budget.choices.in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", (displayed := []).append)
    tagger().to_budget("6MB")
    assert displayed == [plan] and plan._repr_html_().count("<tr>") == len(plan.rows) and not capsys.readouterr().out


@pytest.mark.parametrize("memory", ["plenty", 0, True])
def test_a_budget_that_cannot_be_read(memory):
    with refuses("bad budget"):
        tagger().to_budget(memory)


def augmented(cbs=(), bs=16):
    images = np.random.default_rng(0).integers(256, size=(48, 64, 64, 3), dtype=np.uint8)
    blocks = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=images.__getitem__,
        get_y=lambda index: index % 3,
        splitter=IndexSplitter(range(16)),
        batch_tfms=aug_transforms(),
    )
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    dls = blocks.dataloaders(range(48), bs=bs, num_workers=0, device="cpu")
    learn = Learner(dls, model, cbs=list(cbs), metrics=accuracy).remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


@pytest.mark.parametrize("cbs", [list, lambda: [MixUp()]])
@pytest.mark.long(one_in=3)
def test_batch_transforms_are_covered(cbs):
    learn = augmented(cbs())
    least = figures(learn)[0]
    assert 0.7 * least < peak_of(learn, lambda: learn.to_budget(least).fit(3)) <= least


def test_batch_transforms_that_cannot_fit_are_named():
    with refuses("loading does not fit"):
        augmented().to_budget("3.3MB")
    with pytest.raises(ValueError, match=r"loading a batch.*AccumulateGradients"):
        augmented([MicroBatch(memory="3MB")]).fit(1)
    learn = augmented([AccumulateGradients(16)], bs=1)
    least = figures(learn)[0]
    assert peak_of(learn, lambda: learn.to_budget(least).fit(1)) <= least
    assert "loading" not in learn.within_budget.plan.rows["forecast peak"]


def gan(cbs=()):
    "The generator's step needs far more than the critic's."
    torch.manual_seed(0)
    wide = [nn.Sequential(nn.Conv1d(32, 32, 1), nn.Tanh()) for _ in range(10)]
    generator = nn.Sequential(nn.Conv1d(4, 32, 1), *wide, nn.Conv1d(32, 1, 1)).double()
    critic = nn.Sequential(nn.Flatten(), nn.Linear(200, 1)).double()
    dls = learner(critic, (randn(64, 4, 200), randn(64, 1, 200)), 16, F.mse_loss).dls
    losses = lambda fake, *_: -fake.mean(), lambda real, fake: fake.mean() - real.mean()
    learn = GANLearner(dls, generator, critic, *losses, clip=0.05, opt_func=LIKE_ADAM, cbs=list(cbs))
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


@pytest.mark.parametrize("is_planned", [False, True])
def test_both_steps_of_a_gan_are_covered(is_planned):
    ours, reference = gan([] if is_planned else [MicroBatch(memory="5MB")]), gan()
    start = copy.deepcopy(ours.model)
    if is_planned:
        ours.to_budget("5MB")
        assert torch.equal(weights(ours.model), weights(start)) and all(p.requires_grad for p in params(ours.model))
    peak = peak_of(ours, lambda: ours.fit(1))
    assert peak <= 5e6 < peak_of(reference, lambda: reference.fit(1)) and error(ours, reference, start) < EXACT
    assert not is_planned or ours.within_budget.plan.peak == pytest.approx(peak, rel=0.1)


@pytest.mark.long
def test_the_forecast_counts_the_images_that_a_gan_keeps():
    dls = learner(nn.Linear(1, 1), (randn(32, 4), randn(32, 20_000)), 16, F.mse_loss).dls
    losses = lambda fake, *_: -fake.mean(), lambda real, fake: fake.mean() - real.mean()
    learn = GANLearner(dls, nn.Linear(4, 20_000).double(), nn.Linear(20_000, 1).double(), *losses)
    with learn.no_bar(), learn.no_logging():
        assert peak_of(learn, lambda: learn.to_budget("50MB").fit(2)) <= learn.within_budget.plan.peak


@pytest.mark.long
def test_a_search_never_goes_over():
    "The weights' gradient hides the activations at first, so the first peaks point far too high."
    model = ClassesFirst()
    model.body = nn.Sequential(nn.Embedding(20_000, 16), *per_token(6, 16).body[1:]).double()
    data = torch.randint(20_000, (128, 300)), torch.randint(3, (128, 300))
    make = partial(learner, model, data, 128, F.cross_entropy, opt=SGD)
    learn = make([MicroBatch(memory="12MB")])
    assert 10e6 < peak_of(learn, lambda: learn.fit(2)) <= 12e6
    learn = make()
    assert 10e6 < peak_of(learn, lambda: learn.bs_find("12MB")) <= 12e6
    learn = learner(model, data, 16, F.cross_entropy, [CheckpointActivations(memory="10MB")], opt=SGD)
    assert peak_of(learn, lambda: learn.fit(1)) <= 10e6


def large_outputs(cbs=(), **options):
    data = torch.randint(50, (32, 40)), torch.randint(1000, (32, 40))
    learn = learner(Causal().double(), data, 4, F.cross_entropy, cbs, opt=SGD, **options)
    learn.dls.loaders[1] = [data] * 2
    return learn


def test_validation_is_covered_with_its_loss_and_its_metrics():
    learn = large_outputs([MicroBatch(memory="10MB")])
    assert peak_of(learn, lambda: learn.fit(1)) <= 10e6
    metric = partial(accuracy, axis=1)
    with pytest.raises(ValueError, match=r"batch of 32 .* but memory is 10.0 MB"):
        large_outputs([MicroBatch(memory="10MB")], metrics=metric).fit(1)
    learn = large_outputs(metrics=metric)
    least = figures(learn)[0]
    assert 0.7 * least < peak_of(learn, lambda: learn.to_budget(least).fit(1)) <= least


def test_a_frozen_model_is_told_what_unfreezing_will_need(capsys):
    learn, thawed = heavy(), heavy()
    learn.freeze()
    report = learn.memory_report(forecasts=False)
    assert report.unfrozen == pytest.approx(peak_of(thawed, lambda: thawed.fit(1)), rel=0.1)
    assert "After unfreezing: " in repr(report) and heavy().memory_report(forecasts=False).unfrozen is None
    assert learn.bs_find("5MB") > (later := heavy().bs_find("5MB"))
    assert capsys.readouterr().out == f"After unfreezing, the largest batch is {later}.\n"
    assert not learn.model[0].weight.requires_grad


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Embedding(10, 4096), nn.Tanh(), nn.Linear(4096, 3)).requires_grad_(False)

    def forward(self, pred, y):
        return F.mse_loss(pred, self.teacher(y))


def test_a_model_that_the_loss_holds_never_sees_the_whole_window():
    ids = torch.randint(10, (32, 32))

    def peak(bs, *cbs):
        learn = learner(nn.Embedding(10, 3), (ids, ids), bs, Distilling(), cbs)
        return profiled_peak(lambda: learn.fit(1))

    assert peak(4, AccumulateGradients(32)) < 0.3 * peak(32)


def test_planning_holds_one_set_of_gradients_beside_a_callback_around_the_loss():
    model = per_token(depth=1, width=512)
    learn = tagger(model, sequences(32, 40), cbs=[Callback(after_pred=lambda _: None)], opt=SGD)
    budget = 3.7 * weights(model).nbytes
    assert peak_of(learn, lambda: learn.to_budget(budget).fit(1)) <= budget and learn.within_budget.plan.size


@pytest.mark.parametrize("opt", [SGD, Adam])
def test_a_memory_report_shows_what_a_step_in_the_backward_pass_saves(opt):
    learn, plain = heavy([MicroBatch(8), StepInBackward()], 256, opt=opt), heavy([MicroBatch(8)], 256, opt=opt)
    before, reported = weights(learn.model), learn.memory_report(forecasts=False).peak
    assert torch.equal(weights(learn.model), before) and reported < 0.9 * plain.memory_report(forecasts=False).peak
    assert reported == pytest.approx(peak_of(learn, lambda: learn.fit(1)), rel=0.1)
