"""What the meter takes an operation to need, against torch's profiler."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import profiled_peak
from torch import nn

from fastai_accum.measure.meter import OverBudget, measure_memory

CPU = torch.device("cpu")
LAYERS = {
    "convolution": partial(nn.Conv2d, 32, 32, 3, padding=1),
    "strided": partial(nn.Conv2d, 32, 64, 3, stride=2),
    "few channels": partial(nn.Conv2d, 32, 3, 1),
    "transposed": partial(nn.ConvTranspose2d, 32, 16, 4, stride=2),
    "batchnorm": partial(nn.BatchNorm2d, 32),
    "linear": partial(nn.Linear, 24, 48),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_the_meters_peak_is_near_the_profilers(name, dtype):
    layer, x = LAYERS[name]().to(dtype), torch.randn(16, 32, 24, 24, dtype=dtype)

    def run():
        layer.zero_grad()
        layer(x.clone().requires_grad_()).tanh().sum().backward()

    with measure_memory(CPU) as usage:
        run()
    assert 0.95 < usage.peak / profiled_peak(run) < 1.5


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX2", reason="other CPUs have other kernels")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "make, side",
    [
        (partial(nn.Conv2d, 128, 128, 3, padding=1), 2),
        (partial(nn.Conv2d, 128, 128, 3, padding=1), 3),
        (partial(nn.Conv2d, 128, 128, 3, padding=2, dilation=2), 8),
        (partial(nn.Conv2d, 32, 32, 3, padding=2, dilation=2), 64),
        (partial(nn.Conv2d, 3, 192, 16, stride=16), 32),
        (partial(nn.Conv2d, 256, 256, 3, padding=1, groups=64), 4),
        (partial(nn.ConvTranspose2d, 128, 128, 4, stride=2, padding=1), 1),
    ],
)
def test_the_scratch_of_a_weights_gradient_is_counted(make, side, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    layer = make()

    def run():
        layer(torch.randn(4, layer.in_channels, side, side)).sum().backward()
        layer.zero_grad()

    with measure_memory(CPU) as usage:
        run()
    assert 0.95 < usage.peak / profiled_peak(run) < 1.5


@pytest.mark.parametrize("samples, length", [(1, 72), (16, 10), (32, 72)])
@pytest.mark.parametrize("trains", [False, True])
def test_the_scratch_of_an_lstm_is_counted(samples, length, trains):
    layer = nn.LSTM(200, 200, batch_first=True)

    def run():
        with torch.set_grad_enabled(trains):
            total = layer(torch.randn(samples, length, 200))[0].sum()
        if trains:
            total.backward()
            layer.zero_grad()

    with measure_memory(CPU) as usage:
        run()
    assert 0.95 < usage.peak / profiled_peak(run) < 1.5


@pytest.mark.parametrize("length", [10, 150])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("is_layer", [False, True])
def test_the_scratch_of_a_fused_transformer_layer_is_counted(length, is_masked, is_layer):
    layer, x = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True).eval(), torch.randn(8, length, 32)
    mask = torch.arange(length).expand(8, -1) > 7 if is_masked else None

    @torch.no_grad()
    def run():
        layer(x, src_key_padding_mask=mask) if is_layer else layer.self_attn(x, x, x, mask, need_weights=False)

    with measure_memory(CPU) as usage:
        run()
    assert 0.95 < usage.peak / profiled_peak(run) < 1.5


def test_nested_tensors_pass_through_the_meter():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, mask = torch.randn(2, 6, 8), torch.arange(6) > torch.tensor([[2], [4]])
    with torch.no_grad():
        with measure_memory(CPU, ceiling=1e6):
            measured = encoder(x, src_key_padding_mask=mask)
        assert torch.equal(measured, encoder(x, src_key_padding_mask=mask))


def test_logits_that_are_transposed_are_copied():
    logits, targets = torch.randn(4, 50, 1000).mT, torch.zeros(4, 50).long()
    with measure_memory(CPU) as usage:
        F.cross_entropy(logits, targets)
    assert usage.peak == pytest.approx(profiled_peak(lambda: F.cross_entropy(logits, targets)), rel=0.02)


def test_a_ceiling_stops_an_operation_before_it_allocates():
    def run():
        with pytest.raises(OverBudget), measure_memory(CPU, ceiling=1e6):
            torch.ones(1000, 1) @ torch.ones(1, 1000)

    assert profiled_peak(run) < 1e5
