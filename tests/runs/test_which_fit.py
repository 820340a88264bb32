"""A fit is known by what it is: the same one goes on, and another is never taken for it."""

import contextlib
import itertools
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import (
    SGD,
    Callback,
    CancelFitException,
    DataLoader,
    Datasets,
    RandomSplitter,
    load_learner,
    noop,
    params,
    set_seed,
)
from fastai.callback.all import EarlyStoppingCallback, GradientClip, TerminateOnNaNCallback
from hypothesis import given, settings
from hypothesis import strategies as st
from resuming import assert_same, on
from support import classes, said, weights
from torch import nn
from wording import refuses, warns

from fastai_accum import MicroBatch, Resumable, RotateLayers
from fastai_accum.runs.matching import VISITED

pytestmark = pytest.mark.long(one_in=17)

torch.manual_seed(0)
DATA = classes(40)


class Net(nn.Module):
    def __init__(self, activation, dropout, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.Dropout(dropout))
        self.head, self.activation = nn.Linear(width, 3), activation
        self.double()

    def forward(self, x):
        return self.head(self.activation(self.body(x)))


class Penalty(Callback):
    def __init__(self, strength):
        self.strength = strength

    def after_loss(self):
        self.learn.loss_grad = self.learn.loss_grad + self.strength * self.learn.pred.square().mean()


class Made(torch.utils.data.Dataset):
    "Holds nothing that shows its samples."

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.make(index)


def own_loss(strength):
    return lambda pred, y: F.cross_entropy(pred, y) + strength * pred.square().mean()


class Script:
    "One start of a script, whose fits have four updates in an epoch."

    def __init__(self, folder, seed=1, fold=0, scale=1, activation=torch.tanh, dropout=0.1, width=8, **options):
        set_seed(seed)
        rows = torch.arange(40).roll(8 * fold)
        items = [(DATA[0][row], DATA[1][row]) for row in rows[8:]]
        dataset = Made(lambda index: (items[index][0] * scale, items[index][1])) if options.pop("made", 0) else items
        cbs = [*options.pop("cbs", list)(), Resumable("run", options.pop("every", 2))]
        options = {"loss": own_loss(0.1), "splitter": lambda m: [params(m.body), params(m.head)], **options}
        valid, frozen = tuple(each[rows[:8]] for each in DATA), options.pop("frozen", False)
        self.learn = on(DataLoader(dataset, 8, shuffle=True), Net(activation, dropout, width), valid, cbs, **options)
        self.learn.path, self.updates, self.left = Path(folder), 0, None
        self.learn.add_cb(Callback(before_step=lambda _: self._count()))
        self.learn.freeze() if frozen else None

    def _count(self):
        if self.updates == self.left:
            self.left = None
            raise KeyboardInterrupt
        self.updates += 1

    def run(self, train=lambda learn: learn.fit(3, 0.02), stop=None):
        "Interrupt it after `stop` more updates."
        self.updates, self.left = 0, stop
        with contextlib.suppress(KeyboardInterrupt):
            train(self.learn)
        return self


def contents(folder):
    return {each.name: each.read_bytes() for each in Path(folder).glob("models/run/fit*")}


def alone(*args, train=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        return Script(folder, *args, **options).run(*[train] * bool(train)).learn


# What the first script has, what the second has, and what the message calls that.
CHANGES = {
    "fold": ({}, {"fold": 1}, "training set or split"),
    "transform": ({"made": True}, {"made": True, "scale": 2}, "training set or split (its first batch"),
    "activation": ({}, {"activation": torch.relu}, "model (with the saved weights"),
    "dropout": ({}, {"dropout": 0.3}, "model.body.2.p (0.1, where this one has 0.3)"),
    "width": ({}, {"width": 9}, "base model"),
    "frozen": ({}, {"frozen": True}, "set of layers that train"),
    "term of the loss": ({}, {"loss": own_loss(0.2)}, "loss function (this one gives another value"),
    "stock loss": ({"loss": F.cross_entropy}, {"loss": F.nll_loss}, "loss function (cross_entropy"),
    "smoothing": (
        {"loss": nn.CrossEntropyLoss()},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
        "loss_func.label_smoothing",
    ),
    "class weights": (
        {"loss": nn.CrossEntropyLoss()},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).double())},
        "loss_func.weight",
    ),
    "weight decay": ({}, {"wd": 0.2}, "optimizer setting wd (0.01, where this one has 0.2)"),
    "optimizer": ({}, {"opt": SGD}, "optimizer"),
    "clipping": ({}, {"cbs": lambda: [GradientClip(0.1)]}, "set of callbacks that change the gradient"),
    "penalty": ({"cbs": lambda: [Penalty(0.1)]}, {"cbs": lambda: [Penalty(0.2)]}, "Penalty.strength"),
    "rotation": (
        {"cbs": lambda: [RotateLayers(0.9, layers="body.?", every=2)]},
        {"cbs": lambda: [RotateLayers(0.9, layers="body.?", every=3)]},
        "RotateLayers setting every",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_fit_after_a_finished_one_trains_afresh_beside_it(name, tmp_path, capsys):
    first, second, what = CHANGES[name]
    one = Script(tmp_path, **first).run().learn
    before = contents(tmp_path)["fit1-end.pt"]
    assert_same(Script(tmp_path, **second).run().learn, other := alone(**second))
    assert f"fit 1 had another {what}" in capsys.readouterr().out and contents(tmp_path)["fit1-end.pt"] == before
    for options, expected in (first, one), (second, other):
        again = Script(tmp_path, **options).run()
        assert again.updates == 0
        assert_same(again.learn, expected)


@pytest.mark.parametrize("name", CHANGES)
def test_another_fit_over_an_unfinished_one_stops_with_nothing_harmed(name, tmp_path):
    first, second, what = CHANGES[name]
    Script(tmp_path, **first).run(stop=7)
    before, script = contents(tmp_path), Script(tmp_path, **second)
    start = {key: each.clone() for key, each in script.learn.model.state_dict().items()}
    with refuses("another run", what):
        script.run()
    torch.testing.assert_close(script.learn.model.state_dict(), start, rtol=0, atol=0)
    assert contents(tmp_path) == before
    assert_same(Script(tmp_path, **first).run().learn, alone(**first))


def test_deleting_the_record_resumes_in_spite_of_a_difference(tmp_path):
    Script(tmp_path).run(stop=7)
    with pytest.raises(ValueError, match=r"delete fit1-record\.pt"):
        Script(tmp_path, loss=own_loss(0.2)).run()
    (tmp_path / "models/run/fit1-record.pt").unlink()
    assert Script(tmp_path, loss=own_loss(0.2)).run().updates == 6


TRAININGS = {
    "rate": lambda learn: learn.fit(3, 0.01),
    "schedule": lambda learn: learn.fit_flat_cos(3, 0.02),
    "epochs": lambda learn: learn.fit(4, 0.02),
}


@pytest.mark.parametrize("name", TRAININGS)
def test_so_does_another_rate_or_length(name, tmp_path):
    Script(tmp_path).run()
    assert_same(Script(tmp_path).run(TRAININGS[name]).learn, alone(train=TRAININGS[name]))


def test_each_seed_of_an_ensemble_is_trained_and_a_killed_one_goes_on(tmp_path):
    assert [Script(tmp_path, seed).run(stop=stop).updates for seed, stop in [(1, None), (2, None), (3, 5)]] == [
        12,
        12,
        5,
    ]
    again = [Script(tmp_path, seed).run() for seed in (1, 2, 3)]
    assert [each.updates for each in again] == [0, 0, 8]
    for seed, each in enumerate(again, 1):
        assert_same(each.learn, alone(seed))


def unseeded(folder, **options):
    script = Script(folder, **options)
    torch.seed()
    script.learn.model.head.reset_parameters()
    script.learn.dls.train.rng.seed()
    return script


def fine_tune(learn):
    learn.fine_tune(2, 0.02)


@pytest.mark.parametrize("made", [False, True])
def test_a_script_without_a_seed_resumes_and_is_then_skipped(made, tmp_path):
    assert unseeded(tmp_path, made=made).run(fine_tune, stop=9).updates == 9
    VISITED.clear()  # as in a new process
    first = unseeded(tmp_path, made=made).run(fine_tune)
    assert first.updates == 4
    VISITED.clear()
    second = unseeded(tmp_path, made=made).run(fine_tune)
    assert second.updates == 0
    assert_same(first.learn, second.learn)


def test_an_ensemble_without_seeds_has_different_members(tmp_path):
    members = [weights(unseeded(tmp_path).run().learn.model) for _ in range(2)]
    VISITED.clear()
    again = [weights(unseeded(tmp_path).run().learn.model) for _ in range(2)]
    assert not torch.equal(*members) and all(map(torch.equal, members, again))


def test_other_pretrained_weights_without_a_seed(tmp_path):
    unseeded(tmp_path, width=1000).run()
    VISITED.clear()
    (script := unseeded(tmp_path, width=1000)).learn.model.body[0].weight.data.mul_(0.5)
    assert script.run().updates == 12


@pytest.mark.parametrize("train", [fine_tune, lambda learn: learn.fit(3, 0.02)], ids=["fine_tune", "fit"])
@pytest.mark.parametrize("stop", [1, 5, 9])
def test_a_killed_cross_validation_skips_its_finished_folds(train, stop, tmp_path):
    for fold, last in enumerate([None, None, stop]):
        Script(tmp_path, fold=fold).run(train, last)
    VISITED.clear()
    again = [Script(tmp_path, fold=fold).run(train) for fold in range(4)]
    assert [each.updates for each in again] == [0, 0, 12 - stop // 2 * 2, 12]
    for fold, each in enumerate(again):
        assert_same(each.learn, alone(fold=fold, train=train))


def test_a_new_rate_keeps_the_finished_half_of_fine_tune(tmp_path, capsys):
    Script(tmp_path).run(fine_tune, stop=9)
    assert Script(tmp_path).run(lambda learn: learn.fine_tune(2, 0.01)).updates == 4
    assert "fit 2 resumes after 4 updates. It had another learning rate" in capsys.readouterr().out


def test_a_later_fit_is_trained_again_when_an_earlier_one_has_changed(tmp_path):
    def two_fits(first_rate):
        return lambda learn: (learn.fit(1, first_rate), learn.model.head.reset_parameters(), learn.fit(2, 0.02))

    Script(tmp_path).run(two_fits(0.01))
    assert_same(Script(tmp_path).run(two_fits(0.03)).learn, alone(train=two_fits(0.03)))


def test_a_script_that_loads_its_own_result_trains_on(tmp_path):
    def go_on(learn):
        if (tmp_path / "models/last.pth").exists():
            learn.load("last")
        learn.fit(1, 0.02), learn.save("last")

    assert [Script(tmp_path).run(go_on).updates for _ in range(3)] == [4, 4, 4]


def test_the_loss_and_the_data_see_each_sample_once(tmp_path):
    def loss(pred, y):
        seen.append(len(y))
        return F.cross_entropy(pred, y)

    script, seen, loads = Script(tmp_path, loss=loss, made=True), [], itertools.count()
    make = script.learn.dls.train.dataset.make
    script.learn.dls.train.dataset.make = lambda index: (next(loads), make(index))[1]
    script.run()
    assert sum(seen) == 3 * 40 and next(loads) == 3 * 32


# In a notebook


@pytest.mark.long
@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=2), st.sampled_from([1, 3, 500]), st.booleans())
def test_ctrl_c_and_the_same_cell(stops, every, is_fine_tune):
    train = fine_tune if is_fine_tune else lambda learn: learn.fit_one_cycle(3, 0.02)
    with tempfile.TemporaryDirectory() as folder:
        script = Script(folder, every=every)
        for stop in stops:
            assert script.run(train, stop).updates == stop
        assert_same(script.run(train).learn, alone(train=train))


@pytest.mark.parametrize("stop", [1, 7])
def test_ctrl_c_unfreeze_and_another_fit(stop, tmp_path):
    script = Script(tmp_path, frozen=True).run(stop=stop)
    script.learn.unfreeze()
    plain = Script(tmp_path / "plain").learn
    plain.remove_cb(Resumable).model.load_state_dict(script.learn.model.state_dict())
    plain.dls.train.rng.setstate(script.learn.dls.train.rng.getstate())
    for learn in script.learn, plain:
        set_seed(2)
        learn.fit(3, 0.02, reset_opt=True)
    assert_same(script.learn, plain)


def test_that_other_fit_resumes_in_a_new_process(tmp_path):
    script = Script(tmp_path, frozen=True).run(stop=3)
    script.learn.unfreeze()
    script.run(stop=7)
    assert Script(tmp_path).run().updates == 6


def test_ctrl_c_other_weights_and_the_same_fit(tmp_path):
    script = Script(tmp_path).run(stop=7)
    script.learn.model.head.reset_parameters()
    assert script.run().updates == 12


def test_the_same_cell_after_it_has_finished_trains_on(tmp_path):
    script = Script(tmp_path)
    assert [script.run().updates for _ in range(2)] == [12, 12]


def test_deleting_the_folder_starts_over(tmp_path):
    script = Script(tmp_path).run(stop=7)
    shutil.rmtree(tmp_path / "models")
    assert script.run().updates == 12


def row(index):
    return DATA[0][index]


def label(index):
    return DATA[1][index]


@pytest.mark.parametrize("stop", [None, 7])
@pytest.mark.parametrize("seed", [0, 1], ids=["same data", "new data"])
def test_a_loaded_export_trains(stop, seed, tmp_path):
    def loaders(seed):
        sets = Datasets(range(40), [[row], [label]], splits=RandomSplitter(seed=seed)(range(40)))
        return sets.dataloaders(8, num_workers=0, device="cpu")

    script = Script(tmp_path, loss=F.cross_entropy, splitter=params)
    script.learn.dls = loaders(0)
    learn = script.run(stop=stop).learn
    learn.remove_cb(learn.callback).export()
    loaded = load_learner(tmp_path / "export.pkl")
    loaded.dls, loaded.logger, start = loaders(seed), noop, weights(loaded.model)
    loaded.fit(3, 0.02)
    resumes = stop and not seed
    assert not torch.equal(weights(loaded.model), start) and ("fit2-end.pt" in contents(tmp_path)) != bool(resumes)


# What finishes a fit


class TimeLimit(Callback):
    "Cancels the fit the `count`th time that `event` fires in a process."

    def __init__(self, event, count):
        ticks = itertools.count(1)

        def tick():
            if next(ticks) == count:
                raise CancelFitException

        setattr(self, event, tick)


@pytest.mark.parametrize(
    ("event", "count", "every", "kept"),
    [
        ("after_step", 3, 500, 3),
        ("after_batch", 3, 500, 3),
        ("after_batch", 5, 500, 4),  # in validation
        ("before_validate", 2, 500, 8),
        ("after_epoch", 2, 500, 8),
        ("before_epoch", 2, 500, 4),
        ("before_batch", 7, 500, 0),
        ("before_batch", 7, 2, 4),
        ("after_pred", 4, 2, 2),
        ("after_step", 12, 500, 12),
    ],
)
def test_a_time_limit_leaves_the_fit_to_go_on(event, count, every, kept, tmp_path, capsys):
    Script(tmp_path, every=every, cbs=lambda: [TimeLimit(event, count)]).run()
    assert f"it resumes after {kept} updates" in capsys.readouterr().out
    script = Script(tmp_path, every=every, cbs=lambda: [TimeLimit(event, 0)]).run()
    assert script.updates == 12 - kept
    assert_same(script.learn, alone())


def test_a_cancellation_keeps_later_callbacks_from_their_event_as_ever(tmp_path):
    seen = []
    Script(tmp_path, cbs=lambda: [TimeLimit("after_step", 3), Callback(after_batch=seen.append)]).run()
    assert len(seen) == 2


@pytest.mark.parametrize("cbs", [list, lambda: [MicroBatch(4)]])
def test_jobs_with_a_time_limit_get_through_fine_tune(cbs, tmp_path):
    def job():
        def limit(_):
            if script.updates >= 3:
                raise CancelFitException

        script = Script(tmp_path, every=500, cbs=lambda: [*cbs(), Callback(after_step=limit)])
        return said(script.run, fine_tune)[0]

    *_, last = (job() for _ in range(6))
    assert last.updates == 0
    assert_same(last.learn, said(alone, train=fine_tune, cbs=cbs)[0])


def test_a_deadline_is_neither_a_setting_nor_state(tmp_path):
    class Deadline(Callback):
        def __init__(self):
            self.end = time.time() + 3600

        def before_step(self):
            self.latest = time.time()

    Script(tmp_path, cbs=lambda: [Deadline()]).run(stop=7)
    assert [Script(tmp_path, cbs=lambda: [Deadline()]).run().updates for _ in range(2)] == [6, 0]


class GoodEnough(EarlyStoppingCallback):
    def after_epoch(self):
        if self.epoch == 1:
            raise CancelFitException


@pytest.mark.parametrize(
    ("cbs", "updates"),
    [
        (lambda: [EarlyStoppingCallback(min_delta=9)], 8),
        (lambda: [GoodEnough()], 8),
        (lambda: [TimeLimit("after_epoch", 3)], 12),
    ],
    ids=["early stopping", "a subclass", "after the last epoch"],
)
def test_what_does_finish_it(cbs, updates, tmp_path):
    assert [Script(tmp_path, cbs=cbs).run().updates for _ in range(2)] == [updates, 0]


# Divergence


def spoiling(update, factor):
    def spoil(callback):
        if callback.train_iter == update - 1:
            callback.learn.model.head.weight.data.mul_(factor)

    return lambda: [Callback(after_step=spoil)]


@pytest.mark.parametrize("stop", [11, None])
@pytest.mark.parametrize("keep_going", [lambda: [], lambda: [TerminateOnNaNCallback()]], ids=["on", "terminated"])
def test_the_last_good_checkpoint_outlives_nan(stop, keep_going, tmp_path, capsys):
    with warns("not finite"):
        Script(tmp_path, cbs=lambda: spoiling(5, torch.nan)() + keep_going()).run(stop=stop)
    script = Script(tmp_path).run()
    assert script.updates == 8
    assert "resumes after 4 updates, before it diverged" in capsys.readouterr().out
    assert_same(script.learn, alone())


def test_and_weights_that_are_huge_but_finite(tmp_path):
    Script(tmp_path, every=1, cbs=spoiling(4, 1e6)).run(stop=10)
    script = Script(tmp_path, every=1).run()
    assert script.updates == 9
    assert_same(script.learn, alone())


@pytest.mark.parametrize("same_learner", [False, True])
def test_a_run_that_diverged_at_once_starts_again_at_a_lower_rate(same_learner, tmp_path):
    options = {"opt": SGD, "loss": lambda pred, _: pred.pow(4).mean(), "cbs": lambda: [TerminateOnNaNCallback()]}
    script = said(Script(tmp_path, **options).run, lambda learn: learn.fit(3, 1e4))[0]
    assert not weights(script.learn.model).abs().max() < 1e9
    script = said((script if same_learner else Script(tmp_path, **options)).run)[0]
    assert_same(script.learn, alone(**options))


def test_clipping_may_be_added_after_divergence(tmp_path):
    said(Script(tmp_path, cbs=spoiling(5, torch.nan)).run)
    assert Script(tmp_path, cbs=lambda: [GradientClip()]).run().updates == 8


def test_a_mask_of_minus_infinity_is_no_divergence(tmp_path):
    def masked():
        script = Script(tmp_path)
        script.learn.model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return script

    masked().run(stop=7)
    assert masked().run().updates == 6
