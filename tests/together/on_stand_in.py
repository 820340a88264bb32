"""What users of a T4 do, on the stand-in device as CUDA: fastai's own `to_fp16`, and running out of memory.

`test_devices.py` runs this in a process of its own. The reference is plain fastai with the real large batch.
"""

import copy
import gc
import re
from functools import partial

import keyword_models
import pytest
import stand_in
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from fastai.basics import SGD, Callback, DataLoader, DataLoaders, Learner
from fastai.vision.all import CategoryBlock, DataBlock, Image, ImageBlock, Resize, resnet18, vision_learner
from keyword_models import quiet
from sklearn.datasets import load_digits
from support import randn, weights
from torch import nn

from fastai_accum import (
    AccumulateGradients,
    CheckpointActivations,
    ChunkOutputLayer,
    GradientNoiseScale,
    MicroBatch,
    Resumable,
    StepInBackward,
    hf_learner,
)
from fastai_accum.device_check.report import check_device
from fastai_accum.utils.sizes import read_bytes


@pytest.fixture(autouse=True)
def gpu():
    gc.collect()
    with stand_in.as_cuda() as backend:
        yield backend


def error(ours, reference, start):
    found, expected, before = (
        torch.cat([each.detach().cpu().double().flatten() for each in model.parameters()])
        for model in (ours.model, reference.model, start)
    )
    return float((found - expected).norm() / (expected - before).norm())


def peak_of(fit, gpu):
    gc.collect()
    gpu.reset_peak_memory_stats()
    fit()
    return gpu.peak


def test_autocast_follows_cudas_lists():
    x, labels = torch.ones(2, 2, device=stand_in.DEVICE), torch.zeros(2, dtype=torch.long, device=stand_in.DEVICE)
    with torch.autocast(stand_in.DEVICE.type, torch.float16):
        half = x @ x
        assert {each.dtype for each in (half, half.mean(), F.batch_norm(half, None, None, training=True))} == {
            torch.float16
        }
        assert {each.dtype for each in (half.sum(), half**2, F.cross_entropy(half, labels))} == {torch.float32}


def digits_learner(model=None):
    digits = load_digits()
    torch.manual_seed(0)
    dls = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=lambda i: Image.fromarray(15 * digits.images[i]).convert("RGB"),
        get_y=lambda i: digits.target[i],
        splitter=lambda items: (list(items[:32]), list(items[32:])),
        item_tfms=Resize(96),
    ).dataloaders(range(36), bs=32, shuffle=False, num_workers=0)
    learn = vision_learner(dls, resnet18, pretrained=False, ps=0, opt_func=SGD)
    if model is not None:
        learn.model.load_state_dict(model.state_dict())
    return quiet(learn)


@pytest.mark.parametrize("share", [0.93, pytest.param(0.83, marks=pytest.mark.long)])
def test_the_readmes_job(share, gpu):
    "A ResNet's gradient is far from the float32 one even in plain `to_fp16`, so that distance is the yardstick."
    start = copy.deepcopy((exact := digits_learner()).model)
    exact.fit(1, 0.01)
    exact.model.cpu()
    exact.opt = None
    plain = digits_learner(start).to_fp16(init_scale=256.0)
    peak, rounding = peak_of(partial(plain.fit, 1, 0.01), gpu), error(plain, exact, start)
    del plain
    ours, budget = digits_learner(start).to_fp16(init_scale=256.0), int(share * peak)
    assert peak_of(lambda: ours.to_budget(budget).fit(1, 0.01), gpu) <= budget
    assert ours.model[0][0].weight.device == stand_in.DEVICE
    assert 1e-4 < error(ours, exact, start) < 1.5 * rounding < 0.6


def text_task(name):
    model, items = keyword_models.task(name, 16)
    return model, [keyword_models.collate(items[start : start + 8]) for start in (0, 8)]


def on_cpu(make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastcore.basics.defaults.use_cuda", False)
        (learn := make()).fit(2)
    return learn


@pytest.mark.parametrize(
    "prepare",
    [
        lambda learn: learn.to_budget(learn.memory_report(forecasts=False).peak * 2 // 3),
        lambda learn: learn.add_cbs([MicroBatch(2, pad_idx=0), ChunkOutputLayer(), CheckpointActivations()]),
    ],
)
def test_lora_in_float16(prepare):
    model, batches = text_task("LoRA")
    ours = prepare(keyword_models.ours(copy.deepcopy(model).float(), batches).to_fp16())
    ours.fit(2)
    assert ours.micro_batch.micro_size < 8 and weights(ours.model).device == stand_in.DEVICE
    assert 1e-5 < error(ours, on_cpu(lambda: keyword_models.reference(model, batches)), model) < 1e-2


def regression(model, bs, cbs=(), samples=32, length=64):
    torch.manual_seed(1)
    dl = DataLoader(list(zip(*(randn(samples, length, n).float() for n in (5, 3)), strict=True)), bs=bs)
    dls = DataLoaders(dl, dl, device=stand_in.DEVICE)
    return quiet(Learner(dls, copy.deepcopy(model), F.mse_loss, SGD, 0.05, cbs=list(cbs)))


def wide():
    return nn.Sequential(nn.Linear(5, 256), nn.Tanh(), nn.Linear(256, 3))


@pytest.mark.parametrize("bs, callback", [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))])
def test_an_overflow_skips_the_same_updates_as_in_plain_fastai(bs, callback):
    model, scales = wide(), []
    ours, reference = regression(model, bs, [callback()]), regression(model, 16)
    for learn in ours, reference:
        note = Callback(after_train=lambda self: scales.append(self.learn.scaler.get_scale()))
        learn.to_fp16(init_scale=2.0**40, backoff_factor=2.0**-15).fit(3, cbs=note)
    assert scales == [2.0**10] * 6 and error(ours, reference, model) < 1e-2


class HungryBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(64, *gradient.shape).clone().mean(0)


class Hungry(nn.Module):
    "Takes 4 MB for each sample, but only in the backward pass."

    def forward(self, x):
        return HungryBackward.apply(x)


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda learn: learn.add_cb(MicroBatch()),
        lambda learn: learn.add_cb(MicroBatch(whole_loss=True)),
        lambda learn: learn.to_budget(),
    ],
)
def test_running_out_of_memory_in_the_backward_pass(prepare, is_half, gpu):
    model = nn.Sequential(nn.Linear(5, 256), Hungry(), nn.Tanh(), nn.Linear(256, 3))
    ours, reference = regression(model, 16), regression(model, 16)
    for learn in (ours, reference) * is_half:
        learn.to_fp16(init_scale=256.0)
    reference.fit(2)
    gpu.memory = gpu.allocated + 20_000_000
    with pytest.raises(torch.OutOfMemoryError):
        regression(model, 16).fit(1)
    gc.collect()
    prepare(ours).fit(2)
    assert error(ours, reference, model) < (1e-2 if is_half else 1e-5)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + self[0](x)


@pytest.mark.long
def test_the_smallest_budget_for_a_deep_model_keeps_its_inputs_in_main_memory(gpu):
    blocks = [nn.Sequential(nn.Linear(16, 32), nn.Softmax(1), nn.Linear(32, 16)) for _ in range(24)]
    model = nn.Sequential(nn.Linear(5, 16), *map(Residual, blocks), nn.Linear(16, 3))
    ours, reference = (regression(model, 2, samples=4, length=4096) for _ in range(2))
    with pytest.raises(ValueError, match="No plan fits") as refusal:
        ours.to_budget(1000)
    budget = read_bytes(re.search(r"would is (\S+ \w+),", str(refusal.value))[1], stand_in.DEVICE)
    del refusal  # its traceback holds a batch
    assert peak_of(lambda: ours.to_budget(budget).fit(2), gpu) <= budget
    reference.fit(2)
    assert "offload=True" in ours.within_budget.plan.code and error(ours, reference, model) < 1e-4


def spread(model):
    "Lay a Llama over two devices, as `device_map` does. The CPU stands for the second GPU."
    model.to(stand_in.DEVICE)
    for block in model.model.layers[1], model.model.norm:
        add_hook_to_module(block.cpu(), AlignDevicesHook("cpu", io_same_device=True))
    model.hf_device_map = {"model.layers.0": 0, "model.layers.1": 1}
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        lambda learn: learn,
        lambda learn: learn.add_cbs([MicroBatch(2), ChunkOutputLayer(), CheckpointActivations()]),
        lambda learn: learn.add_cbs([MicroBatch(1, whole_loss=True), GradientNoiseScale(), Resumable("run", 1)]),
        lambda learn: learn.add_cb(MicroBatch(2, pad_idx=0)).to_fp16(init_scale=256.0),
        lambda learn: learn.add_cb(MicroBatch(2)).to_budget(),
        lambda learn: learn.add_cbs([MicroBatch(2), StepInBackward()]).to_fp16(init_scale=256.0),
    ],
)
def test_a_model_with_a_device_map_stays_where_it_is(prepare):
    model, batches = text_task("causal")
    ours = keyword_models.quiet(
        hf_learner(
            spread(copy.deepcopy(model).float()), batches, batches, opt_func=keyword_models.OPTIMIZERS["sgd"], lr=0.05
        )
    )
    places = [each.device for each in ours.model.parameters()]
    prepare(ours).fit(1)
    ours.save("first")
    ours.load("first").fit(1)
    assert [each.device for each in ours.model.parameters()] == places and len(set(places)) == 2
    assert not hasattr(ours, "micro_batch") or "raises" not in repr(ours.check_accumulation())
    tolerance = 1e-2 if hasattr(ours, "mixed_precision") else 1e-4
    assert error(ours, on_cpu(lambda: keyword_models.reference(model, batches)), model) < tolerance


@pytest.mark.parametrize("precision", [torch.float16, torch.float32])
def test_uneven_batches_accumulate_on_two_devices(precision):
    model, items = keyword_models.task("causal", 16)
    small, large = ([keyword_models.collate(items[at : at + n]) for at in range(0, 16, n)] for n in (1, 8))
    options = {"opt_func": keyword_models.OPTIMIZERS["sgd"], "lr": 0.05, "cbs": AccumulateGradients(8)}
    ours = quiet(hf_learner(spread(copy.deepcopy(model).to(precision)), small, **options))
    ours.fit(2)
    reference = on_cpu(lambda: keyword_models.reference(model, large))
    assert error(ours, reference, model) < (0.1 if precision == torch.float16 else 1e-4)


def test_a_device_map_that_offloads_is_refused():
    model, batches = text_task("causal")
    model.model.layers[1].to("meta")
    model.hf_device_map = {"model.layers.0": 0, "model.layers.1": "disk"}
    with pytest.raises(ValueError, match="offloaded some layers"):
        hf_learner(model, batches)


@pytest.mark.long
def test_the_check_passes_in_float16(capsys):
    assert check_device(16), capsys.readouterr().out
    assert capsys.readouterr().out.count("| float16 ") == 8
