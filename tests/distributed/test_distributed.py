"""Launches `on_every_process.py` and `on_every_shard.py` on real processes, and checks the refusals that need none."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from accelerate import DistributedType
from fastai.distributed import DistributedTrainer
from support import classes, learner, mlp
from torch import nn
from wording import refuses

from fastai_accum import AccumulateGradients

PYTEST = ["-m", "pytest", "-qx", "-p", "no:cacheprovider"]
TORCHRUN = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {}"
CAN_SHARD = torch.__version__ >= "2.10"


@pytest.fixture
def launch(pytestconfig):
    def launch(launcher, processes, files, chosen=""):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
        environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        paths = [str(Path(__file__).parent / f"on_every_{name}.py") for name in files]
        options = ["-k", chosen] * bool(chosen) + ["--long"] * pytestconfig.getoption("--long")
        command = [sys.executable, "-m", *launcher.split(), *PYTEST, *paths, *options]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
        assert result.returncode == 0 and result.stdout.count(" passed") == processes, result.stdout + result.stderr

    return launch


def accelerate_launch():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # --multi_gpu is the mode in which accelerate starts the processes itself.
    return f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"


@pytest.mark.slow
def test_two_processes_under_accelerate_launch(launch):
    launch(accelerate_launch(), 2, ["process", "shard"] if CAN_SHARD else ["process"])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(not CAN_SHARD, reason="sharding needs a newer torch")
def test_offloading_with_a_group_that_is_only_for_gpus(launch):
    launch(TORCHRUN.format(2), 2, ["gpu_group"])


@pytest.mark.slow
@pytest.mark.long
def test_three_processes_under_torchrun(launch):
    chosen = "repeats or without_tokens or global or info_nce or batchnorm or grown or rotate or all_reduce or cancels"
    launch(TORCHRUN.format(3), 3, ["process"], chosen)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(not CAN_SHARD, reason="sharding needs a newer torch")
def test_a_sharded_model_on_three_processes_then_two_then_one(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("RUN_FOLDER", str(tmp_path))
    chosen = "next_number or metrics or without_tokens or uneven"
    launch(TORCHRUN.format(3), 3, ["shard"], chosen)
    launch(TORCHRUN.format(2), 2, ["shard"], "next_number")
    launch(TORCHRUN.format(1), 1, ["shard"], chosen)


@pytest.mark.parametrize("kind, name", [("DEEPSPEED", "DeepSpeed"), ("FSDP", "FSDP"), ("MEGATRON_LM", "MEGATRON_LM")])
def test_accelerates_other_modes_are_refused_by_name(kind, name):
    trainer = DistributedTrainer.__new__(DistributedTrainer)
    trainer.accelerator = SimpleNamespace(distributed_type=DistributedType[kind])
    with refuses("unsupported", name):
        learner(mlp(), classes(), 4, F.cross_entropy, [AccumulateGradients(8), trainer]).fit(1)


def test_a_deepspeed_engine_is_refused_by_name(monkeypatch):
    engine = type("DeepSpeedEngine", (nn.Sequential,), {})(mlp())
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", SimpleNamespace(DeepSpeedEngine=type(engine)))
    with refuses("unsupported", "DeepSpeed"):
        learner(engine, classes(), 4, F.cross_entropy, [AccumulateGradients(8)]).fit(1)
