"""Offloading where the user's process group takes no tensors from main memory, as one with only NCCL does."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fastai.callback.training import GradientClip
from support import CpuMixedPrecision, SkipValidation, classes, learner, mlp

from fastai_accum import MicroBatch


def test_the_overflow_check_clipping_and_saving(tmp_path, monkeypatch):
    dist.init_process_group("cuda:gloo")
    model, (x, y) = mlp().float(), classes(16)
    cbs = [MicroBatch(2), GradientClip(0.1), CpuMixedPrecision(torch.float16, init_scale=64.0)]
    cbs += [SkipValidation()]  # fastai gathers the metrics from the device that computes, which here is the CPU
    ours = learner(model, (x.float(), y), 4, F.cross_entropy, cbs).to_sharded(offload=True)
    ours.fit(1)
    path = ours.save(tmp_path / "weights", with_opt=False)
    if not dist.get_rank():
        monkeypatch.setenv("WORLD_SIZE", "0")
        (reference := learner(model, (x.float(), y), 8, F.cross_entropy, [GradientClip(0.1)])).fit(1)
        moved, expected = (
            each["0.weight"] - model[0].weight for each in (torch.load(path), reference.model.state_dict())
        )
        assert (moved - expected).norm() < 1e-2 * expected.norm()
