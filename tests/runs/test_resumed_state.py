"""Everything but the data: the optimizer, callbacks, our own findings, and scripts of several fits."""

import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, Adam, Callback, CrossEntropyLossFlat, DataLoader, OptimWrapper, accuracy, params, ranger
from fastai.callback.all import CSVLogger, EarlyStoppingCallback, MixUp, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.progress import ProgressCallback
from loss_cases import CASES, COUPLED, PROBLEMS
from resuming import assert_same, check_resuming, noisy_mlp, on, resumed_pair, run, three_epochs
from support import CpuMixedPrecision, classes, padded_tokens, said
from tagger import Tagger, deepen
from torch import nn
from wording import refuses, warns

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    MicroBatch,
    Resumable,
    RotateLayers,
    TokenNormalize,
    TruncateBPTT,
    UpdatesPerEpoch,
    widen,
)

pytestmark = pytest.mark.long(one_in=17)


def shuffled(data, bs):
    return DataLoader(list(zip(*data, strict=True)), bs, shuffle=True)


def simple(*cbs, model=noisy_mlp, dtype=torch.float64, every=1, **options):
    x, y = classes(37)
    data, cbs = (x.to(dtype), y), [MicroBatch(3), Resumable("run", every), *cbs]
    return on(shuffled(data, 8), model().to(dtype), data, cbs, **options)


@pytest.mark.parametrize(
    "opt", [Adam, partial(SGD, mom=0.9), ranger, partial(OptimWrapper, opt=torch.optim.AdamW)], ids=range(4)
)
def test_optimizers(opt):
    check_resuming(partial(simple, opt=opt, wd=0.1))


@pytest.mark.parametrize(("bs", "make"), [(8, partial(MicroBatch, 4)), (4, partial(AccumulateGradients, 8))])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("own") or "Entropy" in name] + [*COUPLED])
def test_the_first_window_is_summed_as_a_later_one_would_be(name, bs, make):
    def build():
        problem, loss = (CASES | COUPLED)[name][:2]
        model, data = PROBLEMS[problem]()
        model.register_forward_pre_hook(lambda module, xb: (F.dropout(xb[0], 0.1, module.training), *xb[1:]))
        return on(shuffled(data, bs), model, data, [make(), Resumable("run", 1)], loss, n_inp=1)

    assert_same(*said(resumed_pair, build, lambda learn: learn.fit(2, 0.01), stops=(2, 3))[0])


def broaden(model):
    widen(model.first, 6, model.blocks[0][0])


def sliding(*others):
    return [AccumulateGradients(8), AccumulateBatchNorm(), *others]


FEATURES = {
    "sliding": sliding,
    "exact": lambda: [AccumulateGradients(8), AccumulateBatchNorm(exact=True)],
    "frozen": lambda: [AccumulateGradients(8), AccumulateBatchNorm(freeze=True)],
    "rotation": lambda: sliding(RotateLayers(0.7, every=4)),
    "parked rotation": lambda: sliding(RotateLayers(0.7, park=True)),
    "tokens": lambda: [AccumulateGradients(n_tokens=20), AccumulateBatchNorm(), TokenNormalize(), UpdatesPerEpoch(4)],
    "scheduled window": lambda: [AccumulateGradients(lambda done: 4 + 6 * done), AccumulateBatchNorm()],
    "growth": lambda: sliding(GrowNetwork(deepen, [1, 6], warmup=3), RotateLayers(0.7)),
    "two growths": lambda: sliding(GrowNetwork(deepen, 4), GrowNetwork(broaden, 1, warmup=3)),
    "plateau": lambda: sliding(GrowNetwork(deepen, "plateau", min_delta=9, patience=1)),
    "the rest": lambda: sliding(CheckpointActivations(), TruncateBPTT(2), ExplainRetainGraph(), GradientNoiseScale()),
}


@pytest.mark.parametrize("name", FEATURES)
def test_our_callbacks(name):
    def build():
        data, model = padded_tokens(24, length=4, shortest=1), Tagger(2)
        model.blocks[1](torch.randn(4, 4, 4).double())  # so that one layer comes with statistics
        return on(shuffled(data, 2), model, data, [*FEATURES[name](), Resumable("run", 1)])

    def train(learn):
        learn.fit_one_cycle(3, 0.02), learn.fit(1, 0.01)

    pair = check_resuming(build, train, stops=(3, 2, 3, 2, 3, 3))
    public = (
        [{k: v for k, v in vars(cb).items() if k in ("noise_scales", "grown_at")} for cb in learn.cbs] for learn in pair
    )
    np.testing.assert_equal(*public)


def test_the_loss_scale():
    def build():
        return simple(CpuMixedPrecision(torch.float16, init_scale=2.0**18, growth_interval=3), dtype=torch.float32)

    unbroken, resumed = check_resuming(build, event="after_step")
    assert resumed.scaler.get_scale() == unbroken.scaler.get_scale() != 2**18


def test_fastais_callbacks_and_metrics():
    def build():
        trackers = [ReduceLROnPlateau(min_delta=9, patience=2), EarlyStoppingCallback(min_delta=9, patience=4)]
        learn = simple(*trackers, SaveModelCallback(), CSVLogger(), dtype=torch.float32, metrics=accuracy)
        learn.recorder.train_metrics = True
        return learn.add_cb(ProgressCallback())

    def train(learn):
        learn.fit(9, 0.01)
        logs.append(learn.csv_logger.read_log().drop(columns="time"))

    logs = []
    unbroken, _ = check_resuming(build, train, stops=(8, 7, 9))
    assert len(unbroken.recorder.values) == 5 and logs[0].equals(logs[1])


def test_mixup():
    check_resuming(lambda: simple(MixUp(), dtype=torch.float32, loss=CrossEntropyLossFlat()))


class Average(Callback):
    "Keeps an average of a weight, counts epochs, and scales the loss by its own noise."

    def before_fit(self):
        self.mean, self.epochs, self.rng = self.learn.model[0].weight.detach().clone(), 0, np.random.default_rng(0)

    def before_epoch(self):
        self.epochs += 1

    def before_backward(self):
        self.learn.loss_grad = self.learn.loss_grad * (self.epochs + self.rng.random())

    def after_step(self):
        self.mean.lerp_(self.learn.model[0].weight.detach(), 0.1)


class SavedAverage(Average):
    def state_dict(self):
        return {"mean": self.mean, "epochs": self.epochs}

    def load_state_dict(self, state):
        self.mean, self.epochs = state["mean"], state["epochs"]


def test_a_callback_with_a_state_dict():
    unbroken, resumed = check_resuming(lambda: simple(SavedAverage()))
    assert torch.equal(unbroken.saved_average.mean, resumed.saved_average.mean)


def test_one_without():
    unbroken, resumed = check_resuming(lambda: simple(Average()))
    assert torch.equal(unbroken.average.mean, resumed.average.mean)


class Reporting:
    latest = 0.0

    def __call__(self, pred, target):
        self.latest = F.cross_entropy(pred, target)
        return self.latest


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, pred, target):
        self.calls += 1
        return F.cross_entropy(pred, target) / self.calls


@pytest.mark.parametrize("loss", [Reporting, Annealed])
def test_a_loss_that_reports_or_counts(loss):
    def train(learn):
        learn.fit(1), learn.fit(2)

    check_resuming(partial(simple, loss=loss()), train, stops=[3, 5])


def test_a_state_that_cannot_be_stored_is_refused_early():
    class Odd(SavedAverage):
        def state_dict(self):
            return {"rest": itertools.count()}

    with refuses("not storable", "Odd", "count"):
        simple(Odd(), Callback(before_fit=lambda _: 1 / 0)).fit(1)


def test_a_models_own_counter_and_generator():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.calls, self.generator = noisy_mlp(), 0, torch.Generator().manual_seed(0)
            self.register_buffer("shift", torch.zeros(3), persistent=False)

        def forward(self, x):
            self.calls += 1
            self.shift += torch.rand(3, generator=self.generator)
            return self.body(x) * min(1, self.calls / 20) + self.shift / 10

    def build():
        return (learn := simple(model=Warming)).remove_cb(learn.micro_batch)

    check_resuming(build)


def halves(model):
    return [params(model[0]), params(model[3])]


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("stops", [[3], [4], [6], [3, 5, 3]])
def test_fine_tune(stops, length):
    def train(learn):
        learn.fine_tune(3, cbs=[Resumable("run", 2), *[UpdatesPerEpoch(3)] * bool(length)])

    def build():
        return (learn := simple(splitter=halves)).remove_cb(learn.resumable)

    check_resuming(build, train, stops)


@pytest.mark.parametrize("with_opt", [False, True])
def test_a_later_fit_has_replaced_the_best_models_file(with_opt):
    def train(learn):
        learn.fine_tune(3, 0.5, freeze_epochs=2)

    check_resuming(lambda: simple(SaveModelCallback(with_opt=with_opt), splitter=halves, every=99), train, stops=[18])


def test_what_a_callback_did_in_an_earlier_epoch_stands():
    def thaw(callback):
        callback.learn.freeze() if callback.epoch == 0 else callback.learn.unfreeze() if callback.epoch == 1 else None

    check_resuming(lambda: simple(Callback(before_epoch=thaw), splitter=halves), stops=[13])


def test_a_frozen_layer_drifts_on_as_it_did():
    def train(learn):
        learn.fit(1, 0.01)
        learn.model[0].requires_grad_(False)
        learn.fit(2, 0.01)

    check_resuming(partial(simple, wd=0.1), train, stops=[8, 3])


def test_a_finished_script_is_not_trained_again_and_sees_each_fits_weights(tmp_path, capsys):
    def train(learn):
        for _ in range(3):
            learn.fit(1, 0.01)
            between.append(copy.deepcopy(learn.model.state_dict()))

    between = []
    (first, updates), (second, none) = (run(simple, train, tmp_path) for _ in range(2))
    assert (updates, none) == (15, 0) and capsys.readouterr().out.count("so it is skipped") == 3
    assert_same(first, second)
    torch.testing.assert_close(between[:3], between[3:], rtol=0, atol=0)


def test_a_script_without_a_seed(tmp_path):
    def build():
        data = classes(37)
        torch.manual_seed(next(seeds))
        return on(shuffled(data, 8), noisy_mlp(), data, [Resumable("run", 2)])

    seeds = iter([5, 5, 6])
    unbroken, _ = run(build, three_epochs, tmp_path / "unbroken")
    run(build, three_epochs, tmp_path, stop=8)
    assert_same(run(build, three_epochs, tmp_path)[0], unbroken)


def test_the_same_learner_goes_on_after_ctrl_c(tmp_path):
    unbroken, _ = run(simple, three_epochs, tmp_path / "unbroken")
    learn, _ = run(partial(simple, every=3), three_epochs, tmp_path, stop=8)
    three_epochs(learn)
    assert_same(learn, unbroken)


def test_another_learning_rate_is_used_and_said(tmp_path):
    run(simple, lambda learn: learn.fit(2, 0.01), tmp_path, stop=4)
    with warns("other settings"):
        learn, _ = run(simple, lambda learn: learn.fit(2, 0.02), tmp_path)
    assert learn.recorder.lrs == [0.01] * 3 + [0.02] * 7


def test_lr_find_and_dry_runs_write_nothing(tmp_path):
    learn = simple(loss=F.cross_entropy)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None), learn.memory_report(), learn.validate()
    assert not (tmp_path / "models" / "run").exists()


@pytest.mark.parametrize("start", [0.5, 1.25])
def test_a_fractional_start_epoch_is_refused(start):
    with refuses("fractional epoch"):
        simple().fit(2, start_epoch=start)
