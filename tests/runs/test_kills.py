"""Real processes, killed at any moment, end with the unbroken run's weights. Run as a script, this does the killing."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.nn.functional as F
from fastai.basics import Adam, DataLoader, params, set_seed
from streams import Augmented, AugmentedStream
from support import learner
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    AccumulationWarning,
    MicroBatch,
    Resumable,
    UpdatesPerEpoch,
)


def by_len(pred, target):
    return F.cross_entropy(pred, target, reduction="sum") / len(target)


def script(case, folder, rank, processes, started):
    set_seed(0)
    data = torch.randn(74, 5), torch.randint(3, (74,))
    items, cbs = list(zip(*data, strict=True)), [Resumable("run", 2), AccumulateBatchNorm()]
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3))
    learn = learner(
        model, data, 37, by_len, cbs, Adam, path=folder, splitter=lambda _: [params(each) for each in halves]
    )
    halves = learn.model[:2], learn.model[2:]
    if processes > 1:
        learn.model = DistributedDataParallel(learn.model)
    set_seed(rank)
    if case == "stream":  # whose shares differ in length
        learn.dls.train = TorchLoader(AugmentedStream(items[rank * 44 :][:44]), 4)
        learn.add_cbs([AccumulateGradients(n_batches=2 * processes), UpdatesPerEpoch(4)])
    elif processes > 1:
        learn.dls.train = TorchLoader(Augmented(items), 8, sampler=DistributedSampler(items))
        learn.add_cbs([MicroBatch(4), UpdatesPerEpoch(4)])
    else:
        learn.dls.train = DataLoader(Augmented(items), 16, shuffle=True, num_workers=2)
        learn.add_cb(MicroBatch(4))
    os.write(started, b"!")
    learn.fine_tune(3)
    torch.save([learn.model.state_dict(), torch.stack(learn.recorder.losses)], folder / f"result{rank}.pt")


def launch(case, folder, processes):
    "Returns once the fit is about to begin."
    (ready, started), children, store = os.pipe(), [], tempfile.mktemp(dir=folder)
    for rank in range(processes):
        if not (child := os.fork()):
            status = 0
            try:
                if processes > 1:
                    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=processes)
                script(case, folder, rank, processes, started)
            except SystemExit as stop:
                status = stop.code
            except BaseException:
                status = 1
                with (folder / "errors").open("a") as log:
                    traceback.print_exc(file=log)
            os._exit(status)
        children.append(child)
    os.close(started), os.read(ready, 1), os.close(ready)
    return children


def statuses(children):
    return {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children}


def results(folder):
    return [torch.load(each) for each in sorted(folder.glob("result*.pt"))]


def kill_often(case, processes, kills, root):
    rng, counts = random.Random(0), Counter()
    (root / "unbroken").mkdir()
    children, start = launch(case, root / "unbroken", processes), time.monotonic()
    assert statuses(children) == {0}, (root / "unbroken/errors").read_text()
    seconds, expected = time.monotonic() - start, results(root / "unbroken")
    while counts["SIGKILL"] + counts["SIGTERM"] < kills:
        (folder := root / str(counts["runs"])).mkdir()
        for attempt in range(5):
            children, kind = launch(case, folder, processes), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
            if attempt < 4:
                time.sleep(rng.uniform(0, seconds * 0.6))
                first = rng.choice(children)
                os.kill(first, kind)
                time.sleep(rng.uniform(0, 0.05))  # the other may be half way through a save
                for child in set(children) - {first} if kind == signal.SIGKILL else ():
                    os.kill(child, kind)
            if (found := statuses(children)) == {0}:
                break
            # One fails when the other has gone: killed, or told to stop where no fit was running.
            assert attempt < 4 and (found == {143} or -kind in found), (found, (folder / "errors").read_text())
            counts[kind.name] += 1
            counts["in a save"] += any(folder.glob("models/run/fit*.draft")) or any(
                not each.with_suffix(".pt").exists() for each in folder.glob("models/run/*.tensors")
            )
        torch.testing.assert_close(results(folder), expected, rtol=0, atol=0)
        counts["runs"] += 1
    print(f"{case} on {processes}: {dict(counts)}")


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("case", ["indexed", "stream"])
def test_every_run_ends_the_same(case, processes, tmp_path, pytestconfig):
    arguments = [case, str(processes), str(pytestconfig.getoption("--kills")), tmp_path]
    subprocess.run([sys.executable, __file__, *arguments], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", AccumulationWarning)
    kill_often(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
