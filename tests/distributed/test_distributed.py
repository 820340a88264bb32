"""Launches `on_every_process.py` on real processes, and checks the refusals that need none."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.nn.functional as F
from accelerate import DistributedType
from fastai.distributed import DistributedTrainer
from support import classes, learner, mlp
from torch import nn
from wording import refuses

from fastai_accum import AccumulateGradients

ON_EVERY_PROCESS = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", str(Path(__file__).parent / "on_every_process.py")]


def launch(launcher, processes, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *launcher.split(), *ON_EVERY_PROCESS, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and result.stdout.count(" passed") == processes, result.stdout + result.stderr


@pytest.mark.slow
def test_two_processes_under_accelerate_launch():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # --multi_gpu is the mode in which accelerate starts the processes itself.
    launch(f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}", 2)


@pytest.mark.slow
def test_three_processes_under_torchrun():
    chosen = "repeats or without_tokens or global or info_nce or batchnorm or grown or rotate or all_reduce or cancels"
    launch("torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 3", 3, "-k", chosen)


@pytest.mark.parametrize("kind, name", [("DEEPSPEED", "DeepSpeed"), ("FSDP", "FSDP"), ("MEGATRON_LM", "MEGATRON_LM")])
def test_accelerates_other_modes_are_refused_by_name(kind, name):
    trainer = DistributedTrainer.__new__(DistributedTrainer)
    trainer.accelerator = SimpleNamespace(distributed_type=DistributedType[kind])
    with refuses("unsupported", name):
        learner(mlp(), classes(), 4, F.cross_entropy, [AccumulateGradients(8), trainer]).fit(1)


def test_a_deepspeed_engine_is_refused_by_name():
    engine = type("DeepSpeedEngine", (nn.Sequential,), {})(mlp())
    with refuses("unsupported", "DeepSpeed"):
        learner(engine, classes(), 4, F.cross_entropy, [AccumulateGradients(8)]).fit(1)
