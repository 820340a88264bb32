"""Mixed precision, through a callback that does on the CPU what fastai's does on CUDA, and compiled models."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientClip
from support import (
    EXACT,
    ClassesFirst,
    CpuMixedPrecision,
    SkipValidation,
    Watch,
    classes,
    error,
    learner,
    mlp,
    padded_tokens,
    randn,
    trained_pair,
    weights,
)
from torch import nn

from fastai_accum import AccumulateGradients, MicroBatch

FILLINGS = [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))]


@pytest.mark.parametrize("bs, filling", FILLINGS)
@pytest.mark.parametrize("loss", [F.cross_entropy, lambda pred, y: F.cross_entropy(pred, y) + pred.tanh().mean()])
def test_float16_scales_between_windows_and_clips_unscaled(loss, bs, filling):
    model, (x, y) = ClassesFirst().float(), padded_tokens()

    def shared():
        return [CpuMixedPrecision(torch.float16, init_scale=64.0, growth_interval=2), GradientClip(0.1)]

    ours, reference = trained_pair(model, (x.float(), y), loss, [filling()], bs, shared=shared)
    assert error(ours, reference, model) < 5e-3
    assert ours.scaler.get_scale() == reference.scaler.get_scale() == 64 * 2**3
    assert ours.recorder.values[-1][0] == pytest.approx(reference.recorder.values[-1][0], rel=1e-3)


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_an_overflow_skips_its_own_window_only(bs, filling):
    model, (x, y) = mlp().float(), classes(48)
    x = x.float()
    x[21, 0] = 1e6
    kept, precision = [*range(16), *range(32, 48)], lambda: CpuMixedPrecision(torch.float16, init_scale=64.0)
    ours = learner(model, (x, y), bs, F.cross_entropy, [filling(), precision()])
    reference = learner(model, (x[kept], y[kept]), 16, F.cross_entropy, [precision()])
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < 5e-3 and ours.scaler.get_scale() == 32


def test_a_half_precision_sum_over_many_tokens_does_not_overflow():
    x, y = padded_tokens(4, 30_000, shortest=25_000)
    shown = Watch("before_step", lambda learn: float(learn.loss))
    learn = learner(ClassesFirst().half(), (x.half(), y), 1, F.cross_entropy, [AccumulateGradients(4), shown])
    expected = F.cross_entropy(copy.deepcopy(learn.model).double()(x), y).item()
    learn.fit(1)
    assert shown.seen == pytest.approx([expected], rel=2e-3) and weights(learn.model).isfinite().all()


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_bfloat16_is_as_close_as_its_rounding(bs, filling):
    model, (x, y) = ClassesFirst().float(), padded_tokens()
    pair = trained_pair(
        model, (x.float(), y), F.cross_entropy, [filling()], bs, shared=lambda: [CpuMixedPrecision(torch.bfloat16)]
    )
    assert error(*pair, model) < 2e-2


def float16_error(model, data, loss, cbs, bs):
    "Of one update against float64's, for ours and for stock float16."
    (exact := learner(model, data, len(data[0]), loss)).fit(1)
    errors = []
    for size, own in (bs, cbs), (len(data[0]), []):
        halved = learner(
            copy.deepcopy(model).float(), in_float32(data), size, loss, [*own, CpuMixedPrecision(torch.float16)]
        )
        halved.fit(1)
        errors.append(error(halved, exact, model))
    return errors


def test_a_whole_loss_is_scaled_before_it_goes_backward():
    def loss(pred, y):
        return F.mse_loss(pred, y).sqrt() / 100

    ours, stock = float16_error(mlp(), (randn(4096, 5), randn(4096, 3)), loss, [MicroBatch(512, whole_loss=True)], 4096)
    assert ours < 2 * stock < 1e-2


class WeighedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, pred, y):
        return F.cross_entropy(self.layer(pred).float(), y)


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_a_trial_leaves_no_cast_of_a_losss_weights_behind(bs, filling):
    def fit(learn):
        learn.splitter = lambda model: [*model.parameters(), *learn.loss_func.parameters()]
        learn.fit(1, cbs=CpuMixedPrecision(torch.bfloat16))

    loss = WeighedLoss()
    pair = trained_pair(mlp().float(), in_float32(classes(16)), loss, [filling()], bs, fit=fit)
    assert error(*(SimpleNamespace(model=learn.loss_func) for learn in pair), loss) < 2e-2


def in_float32(data):
    return tuple(tensor.float() if tensor.is_floating_point() else tensor for tensor in data)


def compiled_pair(model, data, loss, bs, cbs, window=16):
    "Ours compiled and the reference not, and how many graphs there were after each of our epochs."
    torch.compiler.reset()
    graphs = []
    counts = Watch("after_train", lambda learn: len(graphs))
    ours, reference = learner(model, data, bs, loss, [*cbs, counts]), learner(model, data, window, loss)
    ours.model = torch.compile(ours.model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for learn in ours, reference:
        learn.fit(3)
    return ours, reference, counts.seen


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_a_compiled_model_trains_alike_without_recompiling(bs, filling):
    model = ClassesFirst()
    ours, reference, graphs = compiled_pair(model, padded_tokens(32), F.cross_entropy, bs, [filling()])
    assert error(ours, reference, model) < EXACT and graphs == [1, 2, 2]  # training, and then validation


@pytest.mark.skipif(not shutil.which("c++"), reason="inductor needs a C++ compiler")
def test_with_inductors_kernels():
    torch.compiler.reset()
    model, data = ClassesFirst(), padded_tokens(32)
    ours, reference = (
        learner(model, data, 16, F.cross_entropy, [MicroBatch(4)]),
        learner(model, data, 16, F.cross_entropy),
    )
    ours.model = torch.compile(ours.model)
    with torch.profiler.profile() as profile:
        ours.fit(2, cbs=SkipValidation())
    reference.fit(2)
    names = [event.name for event in profile.events()]
    assert error(ours, reference, model) < EXACT and names.count("CompiledFunctionBackward") == 16


class WithOwnLoss(ClassesFirst):
    def forward(self, batch):
        return {"loss": F.cross_entropy(super().forward(batch["x"]), batch["y"])}


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_a_compiled_model_that_returns_its_own_loss(bs, filling):
    model, (x, y) = WithOwnLoss(), padded_tokens(32)

    def batches(size):
        return [
            ({"x": inputs, "y": targets}, targets) for inputs, targets in zip(x.split(size), y.split(size), strict=True)
        ]

    ours, _, graphs = compiled_pair(model, batches(bs), lambda output, _: output["loss"], None, [filling()])
    reference = learner(model, batches(16), None, lambda output, _: output["loss"])
    reference.fit(3)
    assert error(ours, reference, model) < EXACT and 0 < graphs[1] == graphs[2] < 8
