"""What only CUDA can show. `make cuda` runs these and `on_device.py`; without a GPU they are skipped."""

import gc

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientClip
from fastcore.basics import defaults
from support import EXACT, ClassesFirst, SkipValidation, error, learner, padded_tokens, randn
from torch import nn

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.measure.meter import measure_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = torch.device("cuda", 0)
fillings = pytest.mark.parametrize("bs, filling", [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))])


@pytest.fixture(autouse=True)
def _batches_stay_on_the_gpu(monkeypatch):
    monkeypatch.setattr(defaults, "use_cuda", None)


def on_gpu(model, data, bs, loss, cbs=(), **options):
    learn = learner(
        model.to(GPU), tuple(tensor.to(GPU) for tensor in data), [bs] * (len(data[0]) // bs), loss, cbs, **options
    )
    learn.dls._device = GPU
    return learn


@fillings
@pytest.mark.parametrize("precision, tolerance", [("to_fp16", 5e-3), ("to_bf16", 3e-2)])
def test_fastais_mixed_precision(precision, tolerance, bs, filling):
    model, (x, y) = ClassesFirst().float(), padded_tokens(48)
    options = {"init_scale": 64.0} if precision == "to_fp16" else {}
    ours = on_gpu(model, (x.float(), y), bs, F.cross_entropy, [filling(), GradientClip(0.1)])
    reference = on_gpu(model, (x.float(), y), 16, F.cross_entropy, [GradientClip(0.1)])
    for learn in ours, reference:
        getattr(learn, precision)(**options).fit(2)
    assert error(ours, reference, model) < tolerance


def wide():
    "Takes about 50 MB for each sample of `long_samples`."
    return nn.Sequential(nn.Linear(5, 2048), nn.Tanh(), nn.Linear(2048, 3)).double()


def long_samples():
    return randn(64, 1024, 5), randn(64, 1024, 3)


def test_recovery_from_a_real_out_of_memory_error():
    model, data = wide(), long_samples()
    ours, reference = on_gpu(model, data, 32, F.mse_loss, [MicroBatch()]), on_gpu(model, data, 32, F.mse_loss)
    reference.fit(2)
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(GPU) + 500e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(GPU).total_memory, GPU)
    try:
        ours.fit(2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    assert ours.micro_batch.micro_size < 32 and error(ours, reference, model) < EXACT


def test_the_meter_agrees_with_the_allocator():
    model, x = wide().to(GPU), long_samples()[0][:8].to(GPU)
    model(x).sum().backward()  # cuBLAS takes its workspace at first use
    with measure_memory(GPU, in_detail=True) as usage:
        model(x).sum().backward()
    assert max(size for _, size in usage.timeline) == pytest.approx(usage.peak, rel=0.05)


def test_the_report_gives_the_peak_of_a_real_fit():
    learn = on_gpu(wide(), long_samples(), 8, F.mse_loss, [SkipValidation()])
    report, before = learn.memory_report(forecasts=False), torch.cuda.memory_allocated(GPU)
    torch.cuda.reset_peak_memory_stats(GPU)
    learn.fit(1)
    assert report.peak == pytest.approx(torch.cuda.max_memory_allocated(GPU) - before, rel=0.1)
