"""Checkpoints of every format go on. Run with a folder's name, alone and under torchrun, this writes a set."""

import os
import pickle
import shutil
import sys
import zlib
from pathlib import Path, PosixPath

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fastai.basics import DataLoader
from resuming import on, run
from support import mlp, weights
from torch.nn.parallel import DistributedDataParallel

from fastai_accum import AccumulateGradients, Resumable, UpdatesPerEpoch
from fastai_accum.runs.folder import Folder
from fastai_accum.utils.messages import Warnings
from fastai_accum.utils.replicas import Replicas

STORED = sorted((Path(__file__).parents[1] / "stored").glob("checkpoints-*"))


def by_len(pred, target):
    return F.cross_entropy(pred, target, reduction="sum") / len(target)


def build():
    "Nothing in it is drawn by torch, whose random numbers may change with its release or the machine."
    model, x = mlp(), torch.linspace(0, 99, 100, dtype=torch.float64).sin().view(20, 5)
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).double().cos().view_as(parameter) / 3
    data, cbs = (x, torch.arange(20) % 3), [AccumulateGradients(8), UpdatesPerEpoch(4), Resumable("run", 3, keep=1)]
    learn = on(DataLoader(list(zip(*data, strict=True)), 4, shuffle=True), model, data, cbs, by_len, model_dir=".")
    learn.model = DistributedDataParallel(learn.model) if dist.is_initialized() else learn.model
    return learn


def train(learn):
    learn.fit_one_cycle(1, 0.02), learn.fit(2, 0.01)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_one_process(folder, tmp_path):
    shutil.copytree(folder / "1", tmp_path / "copy")
    (resumed, updates), (unbroken, _) = (run(build, train, tmp_path / name) for name in ("copy", "unbroken"))
    assert updates == 2
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model))


def second_fit_in(path):
    folder = Folder(path, 1, Replicas(), Warnings())
    return folder.newest(folder.fits()[2][1])


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_the_files_of_two_processes_open_in_one(folder):
    name, found = second_fit_in(folder / "2" / "run")
    assert (name.updates, len(found["own"])) == (6, 2)
    build().model.load_state_dict(found["shared"]["weights"]["changed"])


@pytest.mark.parametrize("cls", [b"pathlib\nPosixPath", b"pathlib._local\nPosixPath", b"pathlib\nWindowsPath"])
def test_whichever_python_and_system_wrote_them(cls, tmp_path, monkeypatch):
    monkeypatch.setattr(PosixPath, "__module__", "pathlib._local")  # as in Python 3.13
    shutil.copytree(STORED[0] / "2" / "run", copy := tmp_path / "run")
    index, file = copy / "fit2-update000006.tensors/.metadata", copy / "fit2-update000006.pt"
    with monkeypatch.context() as patch:
        patch.setattr(PosixPath, "__module__", "pathlib")
        written = pickle.dumps(pickle.loads(index.read_bytes()), protocol=2)
    assert b"pathlib\nPosixPath" in written
    index.write_bytes(written.replace(b"pathlib\nPosixPath", cls))
    contents = torch.load(file)
    contents["apart"][".metadata"] = zlib.crc32(index.read_bytes())
    torch.save(contents, file)
    assert second_fit_in(copy)[0].updates == 6


def test_a_fit_without_a_record_is_taken_for_one_fold_only(tmp_path):
    def other_data():
        learn = build()
        learn.dls.train.dataset.reverse()
        return learn

    shutil.copytree(STORED[0] / "1", tmp_path / "copy")
    run(build, train, tmp_path / "copy")
    (second, _), (alone, _) = (run(other_data, train, tmp_path / name) for name in ("copy", "alone"))
    assert torch.equal(weights(second.model), weights(alone.model))


if __name__ == "__main__":
    import conftest  # noqa: F401  for a float64 loss

    if (processes := os.environ.get("WORLD_SIZE", "1")) != "1":
        dist.init_process_group("gloo")
    os.chdir(sys.argv[1])  # so that no path of this machine is stored
    run(build, train, processes, stop=11)
