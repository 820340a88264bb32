import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientAccumulation
from fastai.vision.all import SGD, Adam, DataLoader, OptimWrapper
from real_models import Wired, own_loss
from support import EXACT, SkipValidation, accumulation_error, classes, learner, mlp, profiled_peak, weights
from text_models import padded_ids
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from vision_models import cnn, images
from wording import refuses

from fastai_accum import AccumulateGradients, CheckpointActivations, MicroBatch, RotateLayers, TokenNormalize


def deep(width=64, depth=12):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 3)).double()


def real_peak(model, n, bs, cbs=(), opt=Adam):
    "By torch's profiler, over a fit of the same set-up."
    learn = learner(model, classes(n), bs, F.cross_entropy, [*cbs, SkipValidation()], opt=opt)
    return weights(model).nbytes + profiled_peak(lambda: learn.fit(1))


@pytest.mark.parametrize(
    "width, bs, opt, cbs, phase",
    [
        (64, 256, Adam, list, "backward"),
        (256, 2, Adam, list, None),
        (64, 256, partial(OptimWrapper, opt=torch.optim.Adam), list, "backward"),
        (64, 64, SGD, lambda: [AccumulateGradients(128)], "backward"),
    ],
)
@pytest.mark.long(one_in=5)
def test_the_peak_is_the_profilers(width, bs, opt, cbs, phase):
    model = deep(width)
    report = learner(model, classes(4 * bs), bs, F.cross_entropy, cbs(), opt=opt).memory_report(forecasts=False)
    assert report.peak == pytest.approx(real_peak(model, 4 * bs, bs, cbs(), opt), rel=0.1)
    assert report.params == report.grads == weights(model).nbytes
    assert report.optimizer == pytest.approx(0 if opt is SGD else 2 * report.params, rel=0.01)
    # Each block saves its Linear's output and its own.
    assert report.activations == pytest.approx(25 * bs * width * 8, rel=0.06)
    assert report.peak_phase == phase or (phase is None and report.peak_phase in ("backward", "step"))
    assert [sum(column) for column in zip(*report.by_module.values(), strict=True)] == [
        report.params,
        report.grads,
        report.optimizer,
        report.activations,
    ]


def test_the_forecasts_are_what_the_profiler_then_measures():
    model = deep()
    report = learner(model, classes(640), 128, F.cross_entropy, opt=Adam).memory_report()
    techniques = [MicroBatch(32), CheckpointActivations(), RotateLayers(0.25)]
    assert list(report.forecasts) == ["MicroBatch(32)", "CheckpointActivations()", "RotateLayers(0.25)"]
    for forecast, technique in zip(report.forecasts.values(), techniques, strict=True):
        assert (
            forecast == pytest.approx(real_peak(model, 640, 128, [technique]), rel=0.15)
            and forecast < 0.85 * report.peak
        )


def test_it_prints_and_plots_with_names_as_text():
    model = deep(8, 2)
    model.add_module("<b>&", nn.Linear(3, 3).double())
    report = learner(model, classes(), 4, F.cross_entropy).memory_report(forecasts=False)
    assert "<b>& (Linear)" in repr(report) and "Peak: " in repr(report)
    assert "&lt;b&gt;&amp; (Linear)" in report._repr_html_() and "<b>" not in report._repr_html_()
    drawn = max(patch.get_data().values.max() for patch in report.plot().patches)
    assert drawn == pytest.approx(report.peak / 1e6, rel=0.05)


def test_bs_find_gives_the_largest_batch_in_a_few_probes():
    model, sizes = deep(), set()
    learn = learner(model, classes(2000), 8, F.cross_entropy, [AccumulateGradients(64)], opt=Adam)
    learn.model.register_forward_pre_hook(lambda _, xb: sizes.add(len(xb[0])))
    size = learn.bs_find("5MB")
    assert len(sizes) <= 7
    assert real_peak(model, 2 * size, size) < 5e6 * 1.02 and real_peak(model, 4 * size, size + 15) > 5e6
    with refuses("no batch fits", "1.0 MB"):
        learn.bs_find("1MB")


def test_bs_find_without_a_budget_stops_at_the_device_or_the_dataset():
    learn = learner(deep(8, 1), classes(300), 8, F.cross_entropy)
    assert learn.bs_find() == 300

    def refuse(_, xb):
        if len(xb[0]) > 77:
            raise torch.OutOfMemoryError("out of memory")

    learn.model.register_forward_pre_hook(refuse)
    assert learn.bs_find() == 77


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.long(one_in=5)
def test_nothing_changes(built):
    dl = DataLoader(list(zip(*images(32), strict=True)), bs=8, shuffle=True)
    learn = learner(cnn().insert(3, nn.Dropout()), dl, None, F.cross_entropy, opt=Adam)
    if built:
        learn.opt_func = OptimWrapper(opt=torch.optim.AdamW(learn.model.parameters()))
    learn.fit(1)
    twin, generators = copy.deepcopy(learn), (torch.get_rng_state(), random.getstate())
    learn.memory_report()
    learn.bs_find("1MB")
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    for each in learn, twin:
        torch.manual_seed(0)
        each.fit(1)
    torch.testing.assert_close(learn.model.state_dict(), twin.model.state_dict(), rtol=0, atol=0)


def llama(vocabulary=8000):
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=64, intermediate_size=128, num_hidden_layers=3, num_attention_heads=4
    )
    return Wired(lambda m, ids: m.net(ids.clamp(min=0), ids >= 0, labels=ids), net=LlamaForCausalLM(config))


@pytest.mark.parametrize(
    "bs, make",
    [
        (1, lambda: AccumulateGradients(4)),
        (4, lambda: MicroBatch(1)),
        (1, TokenNormalize),
        (1, lambda: RotateLayers(0.5)),
    ],
)
@pytest.mark.long(one_in=5)
def test_a_fit_at_one_sample_takes_no_more_than_stock_accumulation(bs, make):
    model, ids = llama(), torch.randint(8000, (8, 128))

    def peak(bs, callback):
        learn = learner(model, (ids, ids), bs, own_loss, [callback, SkipValidation()], opt=SGD)
        return profiled_peak(lambda: learn.fit(1))

    assert peak(bs, make()) <= 1.05 * peak(1, GradientAccumulation(4))


def test_a_language_model_as_it_comes_with_its_cache():
    model, ids = llama(12).double(), padded_ids(8, 40)
    cbs = [CheckpointActivations("net.model.layers.?")]
    assert accumulation_error(model, (ids, ids), own_loss, cbs, 4, 4) < EXACT
    learn = learner(model, (ids, ids), 4, own_loss)
    assert len(learn.memory_report().forecasts) == 3 and learn.model.net.config.use_cache


def test_bs_find_names_batchnorm_if_two_samples_do_not_fit():
    model = nn.Sequential(mlp(2000), nn.BatchNorm1d(2000)).double()
    with refuses("two samples do not fit"):
        learner(model, classes(), 8, F.cross_entropy).bs_find("100kB")
