"""The rest of fastai sees updates, and nothing outlives a fit."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    Adam,
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelEpochException,
    CancelStepException,
    CancelTrainException,
    CrossEntropyLossFlat,
    CutMix,
    EarlyStoppingCallback,
    FetchPredsCallback,
    GradientClip,
    MixUp,
    OptimWrapper,
    SaveModelCallback,
    ShortEpochCallback,
    TerminateOnNaNCallback,
    accuracy,
    params,
)
from loss_cases import WEIGHT
from support import (
    EXACT,
    EXACT_FLOAT32,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    recorded_losses,
    trained_pair,
    weights,
)
from torch import nn

from fastai_accum import AccumulateGradients

LOSS = nn.CrossEntropyLoss(weight=WEIGHT)
FITS = {
    "one_cycle": lambda learn: learn.fit_one_cycle(3, 0.1),
    "flat_cos": lambda learn: learn.fit_flat_cos(3, 0.1, wd=0.1),
    "sgdr": lambda learn: learn.fit_sgdr(2, 1, 0.1),
    "fine_tune": lambda learn: learn.fine_tune(2, 0.1),
    "discriminative": lambda learn: learn.fit_one_cycle(2, slice(0.01, 0.1)),
    "start_epoch": lambda learn: learn.fit_one_cycle(3, 0.1, start_epoch=1),
    "short_epoch": lambda learn: learn.fit_one_cycle(2, 0.1, cbs=ShortEpochCallback(0.3)),
    "clipped": lambda learn: learn.fit_one_cycle(2, 0.1, cbs=GradientClip(0.1)),
    "fetching": lambda learn: learn.fit_one_cycle(2, 0.1, cbs=FetchPredsCallback()),
}


@pytest.mark.parametrize("opt", [Adam, partial(OptimWrapper, opt=torch.optim.AdamW)], ids=["fastai", "torch"])
@pytest.mark.parametrize("fit", FITS)
def test_schedules_and_records(fit, opt):
    model = mlp()
    ours, reference = trained_pair(
        model, classes(), LOSS, fit=FITS[fit], opt=opt, splitter=lambda m: [params(m[0]), params(m[2])]
    )
    assert error(ours, reference, model) < EXACT
    for name in "lrs", "iters", "hps":
        assert getattr(ours.recorder, name) == getattr(reference.recorder, name)
    assert (ours.train_iter, ours.pct_train) == (reference.train_iter, reference.pct_train)
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))


def test_plots_and_the_bar_count_updates():
    bar = Watch("after_batch", lambda learn: learn.progress.pbar.total)
    learn = learner(mlp(), classes(), 4, LOSS, [AccumulateGradients(16), bar], progress=True)
    learn.fit_one_cycle(2)
    assert len(learn.recorder.plot_loss(skip_start=0).lines[0].get_xdata()) == 6
    learn.recorder.plot_sched()
    assert len(learn.recorder.hps["lr"]) == 6
    assert bar.seen == [3] * 6


@pytest.mark.parametrize("stop_div", [False, True])
def test_lr_find_counts_updates(stop_div):
    model, advice = mlp(), []
    fit = lambda learn: advice.append(learn.lr_find(num_it=60, end_lr=1000, stop_div=stop_div, show_plot=False))  # noqa: E731
    ours, reference = trained_pair(model, classes(), LOSS, bs=2, fit=fit)
    assert ours.recorder.lrs == reference.recorder.lrs
    assert (len(ours.recorder.lrs) == 60) != stop_div
    assert advice[0] == advice[1]
    assert torch.equal(weights(ours.model), weights(model))


def test_training_metrics_see_every_batch():
    def fit(learn):
        learn.recorder.train_metrics = True
        learn.fit(2)

    ours, reference = trained_pair(mlp(), classes(), F.cross_entropy, fit=fit, metrics=accuracy)
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]))


def test_trackers():
    model, shared = mlp(), lambda: [SaveModelCallback(), EarlyStoppingCallback(min_delta=0.02)]
    ours, reference = trained_pair(model, classes(), F.cross_entropy, shared=shared, fit=lambda learn: learn.fit(30))
    assert len(ours.recorder.values) == len(reference.recorder.values) < 30
    assert error(ours, reference, model) < EXACT


def test_terminate_on_nan_stops_at_the_same_update():
    x, y = classes()
    x[21] = torch.nan
    ours, reference = trained_pair(mlp(), (x, y), LOSS, shared=lambda: [TerminateOnNaNCallback()])
    assert ours.train_iter == reference.train_iter < 3


@pytest.mark.parametrize("bs", [1, 8])
@pytest.mark.parametrize("mix", [MixUp, CutMix])
def test_mixing_draws_its_partners_from_the_large_batch(mix, bs):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), (torch.randn(37, 1, 4, 4), torch.randint(3, (37,)))
    loss = CrossEntropyLossFlat(weight=WEIGHT.float())
    assert accumulation_error(model, data, loss, bs=bs, shared=lambda: [mix()]) < EXACT_FLOAT32


class CancelRows(Callback):
    "Raises `exception` at `event` of the batch that holds the marked row."

    run_valid = False

    def __init__(self, event, exception):
        self.exception = exception
        setattr(self, event, self.cancel)

    def cancel(self):
        if (self.learn.x == 7).any():
            raise self.exception


@pytest.mark.parametrize(
    "event, exception, row, windows",
    [
        ("before_batch", CancelBatchException, 20, [(0, 16), [*range(16, 20), *range(24, 32)], (32, 37)]),
        ("after_pred", CancelBatchException, 28, [(0, 16), (16, 28), (32, 37)]),
        ("after_loss", CancelBatchException, 36, [(0, 16), (16, 32), (32, 36)]),
        ("before_backward", CancelBackwardException, 28, [(0, 16), (16, 28), (32, 37)]),
        ("before_step", CancelStepException, 28, [(0, 16), (32, 37)]),
        ("after_batch", CancelTrainException, 20, [(0, 16)]),
        ("after_loss", CancelEpochException, 24, [(0, 16)]),
    ],
)
def test_what_is_cancelled_leaks_nowhere(event, exception, row, windows):
    model, (x, y) = mlp(), classes()
    x[row, 0] = 7
    rows = [list(range(*window)) if isinstance(window, tuple) else window for window in windows]
    assert accumulation_error(model, (x, y), LOSS, shared=lambda: [CancelRows(event, exception)]) < EXACT
    # One by one, a callback sees and cancels the loader's own batches.
    ours = learner(model, (x, y), 4, LOSS, [AccumulateGradients(16, exact=False), CancelRows(event, exception)])
    reference = learner(model, [(x[window], y[window]) for window in rows], None, LOSS)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT


def test_stock_accumulation_fails_this_comparison():
    from fastai.callback.training import GradientAccumulation

    assert accumulation_error(mlp(), classes(), LOSS, [GradientAccumulation(16)]) > 0.1
