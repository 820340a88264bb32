"""Several processes

Two processes of one thread each on one machine's CPU, over gloo, with a model in `DistributedDataParallel`: an MLP of
8.4 million parameters, micro-batch 8, 8 micro-batches per process and update, 9 rounds of 8 updates. A communication
hook counts the gradient's bytes. The bare loop uses `no_sync`.

The accuracy is that of "BatchNorm from scratch", with each batch of 32 dealt out to the processes.
"""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from batchnorm_scratch import train
from common import interleaved, launched, over_seeds, quiet_learner, ratio, table
from fastai.callback.training import GradientAccumulation
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from fastai_accum import AccumulateGradients


def bare_epoch(model: Any, batches: list[Any]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for index, (x, y) in enumerate(batches, start=1):
        with model.no_sync() if index % 8 else nullcontext():
            (F.cross_entropy(model(x), y) / 8).backward()
        if not index % 8:
            optimizer.step()
            optimizer.zero_grad()


def speed() -> str:
    batches = [(torch.randn(8, 2048), torch.randint(2048, (8,))) for _ in range(64)]
    callbacks = {
        "stock `GradientAccumulation`": GradientAccumulation(64),
        "`AccumulateGradients`": AccumulateGradients(n_batches=16),
    }
    runs, sent = {}, {}
    for name in ["bare loop", *callbacks]:
        model = DistributedDataParallel(nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)))
        sent[name] = 0.0

        def count(name: str, bucket: Any, size: int = sum(p.numel() for p in model.parameters())) -> Any:
            sent[name] += bucket.buffer().numel() / size
            return allreduce_hook(None, bucket)

        model.register_comm_hook(name, lambda state, bucket, count=count: count(state, bucket))
        runs[name] = partial(bare_epoch, model, batches)
        if name in callbacks:
            runs[name] = partial(quiet_learner(model, batches, F.cross_entropy, [callbacks[name]]).fit, 1)
    seconds = interleaved(runs, 9)
    rows = [[name, f"{sent[name] / (10 * 8):.0f}", ratio(seconds[name], seconds["bare loop"])] for name in runs]
    return table(["", "all-reduces per update", "time against the bare loop"], rows)


def run() -> list[str]:
    rows = [[f"sliding, micro-batch 2, {count} processes", launched(__file__, count, "accuracy")] for count in (2, 4)]
    return [launched(__file__, 2, "speed"), table(["", "accuracy, %"], rows)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    result = speed() if sys.argv[1] == "speed" else over_seeds(partial(train, 2, True, nn.BatchNorm2d))
    if dist.get_rank() == 0:
        print("RESULT", result)
    dist.destroy_process_group()
