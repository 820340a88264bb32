"""What accelerators and other systems do otherwise. `on_device.py` has the tests that need a second device."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import DataLoader, DataLoaders, Learner, defaults, noop
from fastai.distributed import DistributedTrainer
from support import EXACT, classes, error, learner, mlp, profiled_peak, randn, weights
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from wording import refuses

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, CheckpointActivations, MicroBatch
from fastai_accum.utils.devices import training_device


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python backend for a device")
def test_on_the_stand_in(request):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    tests = [Path(__file__).parent / name for name in ("on_device.py", "on_stand_in.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "--device", "standin"]
    command += ["--long"] * request.config.getoption("--long")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.fixture
def four_gpus(monkeypatch):
    "Has torch report four GPUs, which is enough for fastai to choose the first."
    monkeypatch.setattr(defaults, "use_cuda", None)
    for name, value in {"is_available": True, "current_device": 0, "device_count": 4}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr("fastai_accum.utils.devices.default_device", lambda: torch.device("cuda", 0))


def without_a_device(make_loader):
    dl = make_loader(list(zip(*classes(), strict=True)), 4)
    return Learner(DataLoaders(dl, dl), mlp(), F.cross_entropy)


@pytest.mark.parametrize(
    ("make_loader", "rank", "expected"),
    [(TorchLoader, None, "cuda:0"), (TorchLoader, 2, "cuda:2"), (DataLoader, None, "cpu"), (DataLoader, 2, "cpu")],
)
def test_the_device_is_the_one_that_fastai_would_move_the_model_to(make_loader, rank, expected, four_gpus, monkeypatch):
    for name, value in {"WORLD_SIZE": 4, "LOCAL_RANK": rank}.items() if rank else ():
        monkeypatch.setenv(name, str(value))
    assert training_device(without_a_device(make_loader)) == torch.device(expected)


def test_under_distrib_ctx_the_device_is_this_processes_own(four_gpus):
    trainer = DistributedTrainer.__new__(DistributedTrainer)
    trainer.accelerator = SimpleNamespace(device=torch.device("cuda", 3))
    assert training_device(without_a_device(TorchLoader).add_cb(trainer)) == torch.device("cuda", 3)


def test_to_sharded_takes_that_device_too(four_gpus, monkeypatch):
    chosen = []
    monkeypatch.setattr("fastai_accum.distributed.to_sharded.refuse_old_torch", noop)
    monkeypatch.setattr("fastai_accum.distributed.to_sharded._join_processes", chosen.append)
    monkeypatch.setattr("fastai_accum.distributed.to_sharded._shard", lambda _, __, device, ___: chosen.append(device))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    without_a_device(TorchLoader).to_sharded()
    assert chosen == [torch.device("cuda", 0)] * 2


def refusing(learn, most, message):
    def refuse(_, xb):
        if len(xb[0]) > most:
            raise RuntimeError(message)

    learn.model.register_forward_pre_hook(refuse)
    return learn


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 9.00 GB)",
        "Invalid buffer size: 12.00 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1073741824 bytes.",
    ],
)
def test_each_allocators_refusal_shrinks_the_micro_batch(message):
    model, data = mlp(), classes(32)
    ours = refusing(learner(model, data, 16, F.cross_entropy, [MicroBatch()]), 4, message)
    reference = learner(model, data, 16, F.cross_entropy)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT and ours.micro_batch.micro_size == 4


def test_a_refusal_that_no_size_mends_is_quoted():
    learn = refusing(learner(mlp(), classes(), 16, F.cross_entropy, [MicroBatch()]), 0, "CUDNN_STATUS_NOT_SUPPORTED")
    with refuses("refused at any size", error=torch.OutOfMemoryError):
        learn.fit(1)


@pytest.mark.parametrize("free", [6_000_000, 1000])
def test_with_no_budget_a_cpu_keeps_to_its_free_memory_or_to_one_sample(free, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free, total=2 * free))
    monkeypatch.delattr(os, "sysconf", raising=False)  # as on Windows
    model = nn.Sequential(nn.Linear(5, 256), nn.Tanh(), nn.Linear(256, 3)).double()
    data = randn(64, 100, 5), randn(64, 100, 3)
    ours, reference = learner(model, data, 32, F.mse_loss, [MicroBatch()]), learner(model, data, 32, F.mse_loss)
    peak = profiled_peak(lambda: ours.fit(2))
    assert profiled_peak(lambda: reference.fit(2)) > 6_000_000 > peak and error(ours, reference, model) < EXACT
    assert (ours.micro_batch.micro_size > 1) == (free > 1000)


@pytest.mark.parametrize("callback", [AccumulateBatchNorm, CheckpointActivations])
def test_a_bare_data_parallel_is_refused_if_it_copies_the_model(callback):
    learn = learner(nn.DataParallel(mlp()), classes(), 4, F.cross_entropy, [AccumulateGradients(8), callback()])
    learn.fit(1)
    learn.model.device_ids, before = [0, 1], weights(learn.model)
    with refuses("DataParallel"):
        learn.fit(1)
    assert torch.equal(weights(learn.model), before)
