"""A mounted Google Drive keeps deleted files in a trash, so `Resumable` empties its files before it deletes them."""

import errno
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from stat import S_ISREG

import pytest
import torch
from fastai.basics import DataLoader
from resuming import assert_same, noisy_mlp, on, run
from support import classes
from wording import warns

from fastai_accum import Resumable
from fastai_accum.runs.folder import Folder, Name
from fastai_accum.utils.messages import Warnings
from fastai_accum.utils.replicas import Replicas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="files are emptied only on Linux")

FINISHED = {"fit1-end.pt", "fit1-record.pt", "next0.pt"}


def build(cbs=None):
    model, data = noisy_mlp(), classes(24)
    dl = DataLoader(list(zip(*data, strict=True)), 8, shuffle=True)
    return on(dl, model, data, [Resumable("run", every=2, keep=1)] if cbs is None else cbs)


def train(path, stop=None):
    return run(build, lambda learn: learn.fit(2), path, stop)


def names(path):
    return {each.name for each in (path / "models/run").iterdir()} - {"lock"}


@pytest.fixture
def plain(tmp_path):
    return run(partial(build, cbs=[]), lambda learn: learn.fit(2), tmp_path / "plain")[0]


@pytest.fixture
def trash(monkeypatch):
    "The name and size of each file at the moment that it is deleted, or that another is renamed over it."
    found = []

    def noting(function, position):
        def call(*paths, **options):
            try:
                status = os.lstat(paths[position], dir_fd=options.get("dir_fd"))
            except FileNotFoundError:
                return function(*paths, **options)
            result = function(*paths, **options)
            if S_ISREG(status.st_mode):
                found.append((Path(paths[position]).name, status.st_size))
            return result

        return call

    for name, position in {"unlink": 0, "rename": 1, "replace": 1}.items():
        monkeypatch.setattr(Path, name, noting(getattr(Path, name), position))
    monkeypatch.setattr(os, "unlink", noting(os.unlink, 0))  # for `rmtree`
    return found


def holds_only_empty(trash, *starts):
    own = [(name, size) for name, size in trash if name.startswith(("fit", "next", "__", ".metadata"))]
    return all(any(name.startswith(each) for name, _ in own) for each in starts) and not any(size for _, size in own)


@pytest.mark.parametrize("maps", [False, True])
def test_only_empty_files_reach_the_trash(maps, plain, trash, tmp_path):
    train(tmp_path, stop=4)
    (tmp_path / "models/run/fit1-update000003.draft").write_text("half a save")
    config = pytest.importorskip("torch.utils.serialization.config")
    with config.patch("load.mmap", maps):  # the default of every `torch.load`
        assert_same(train(tmp_path)[0], plain)
    assert holds_only_empty(trash, "fit1-update000002.pt", "fit1-update000003.draft", "fit1-record", "next0")
    assert names(tmp_path) == FINISHED


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_folders_of_tensors_and_failed_saves_are_emptied(trash, tmp_path, monkeypatch):
    def save(value, file, **options):
        if isinstance(value, dict) and "shared" in value:
            file.write(b"the start of it")
            raise OSError(errno.ENOSPC, "No space left on device")
        stock(value, file, **options)

    folder, stock = Folder(tmp_path, 1, Replicas(), Warnings(), mesh=object()), torch.save
    for name in Name(1, 1), Name(1, 2):
        assert folder.write(name, {"weight": torch.ones(9)}, {}, {})
        folder.prune(name, name)
    monkeypatch.setattr(torch, "save", save)
    with warns("unwritten checkpoint"):
        assert not folder.write(Name(1, 3), {"weight": torch.ones(9)}, {}, {})
    assert holds_only_empty(trash, "__0_0.distcp", "fit1-update000003.draft")
    assert {each.stem for each in tmp_path.iterdir()} == {"fit1-record", "fit1-update000002"}


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("share", range(4))
def test_a_kill_at_any_moment_loses_nothing_and_leaves_nothing(share, plain, trash, tmp_path, monkeypatch):
    def copying(function):
        def call(path, *arguments):
            result = function(path, *arguments)
            if path.is_relative_to(live):  # a copy of the folder is what a kill would leave now
                copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
            return result

        return call

    live, copies = tmp_path / "live", []
    train(live, stop=3)
    with monkeypatch.context() as patch:
        for name in "rename", "replace", "write_bytes", "unlink":
            patch.setattr(Path, name, copying(getattr(Path, name)))
        train(live)
    assert any("fit1-record.pt" not in names(each) for each in copies)
    assert any(not file.stat().st_size for each in copies for file in each.glob("models/run/fit1-update*"))
    for path in copies[share::4]:
        with Folder(path / "models/run", 1, Replicas(), Warnings()).locked():
            assert "fit1-record.pt" in names(path)
        resumed, updates = train(path)
        assert updates <= 4
        assert_same(resumed, plain)
        for name in names(path) - FINISHED:  # a kill before the last pruning leaves complete saves
            assert name.endswith(".pt") and torch.load(path / "models/run" / name)["shared"]
    assert holds_only_empty(trash)


@pytest.mark.parametrize("name", ["fit1-update000002.pt", "fit1-record.pt"])
@pytest.mark.parametrize("link", ["hard", "symbolic"])
def test_a_linked_copy_is_kept(link, name, tmp_path):
    train(tmp_path, stop=4)
    file, copy = tmp_path / "models/run" / name, tmp_path / "copy.pt"
    if link == "hard":
        copy.hardlink_to(file)
    else:
        file.symlink_to(file.rename(copy))
    before = copy.read_bytes()
    train(tmp_path)
    assert copy.read_bytes() == before and names(tmp_path) == FINISHED


def test_links_to_and_in_a_folder_of_tensors_are_not_followed(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    (inner := tmp_path / "models/run/fit1-update000001.tensors").mkdir(parents=True)
    for name in "abc":
        (copy / name).write_text("mine")
    (inner / "a").hardlink_to(copy / "a")
    (inner / "b").symlink_to(copy / "b")
    inner.with_stem("fit1-update000003").symlink_to(copy)
    train(tmp_path)
    assert [each.read_text() for each in copy.iterdir()] == ["mine"] * 3 and names(tmp_path) == FINISHED


def test_a_run_behind_a_symlink_is_emptied_too(trash, tmp_path):
    (tmp_path / "drive").mkdir()
    (tmp_path / "models").symlink_to(tmp_path / "drive")
    train(tmp_path)
    assert holds_only_empty(trash, "fit1-update")


def test_tensors_that_the_user_has_mapped_stay_readable(trash, tmp_path):
    train(tmp_path, stop=4)
    file = tmp_path / "models/run/fit1-update000002.pt"
    mapped, read = (torch.load(file, mmap=each)["shared"]["weights"]["changed"] for each in (True, False))
    train(tmp_path)
    assert any(size for name, size in trash if name.startswith(file.name))  # or the next line would crash
    torch.testing.assert_close(mapped, read, rtol=0, atol=0)
    assert names(tmp_path) == FINISHED


def test_an_emptied_file_that_cannot_be_removed_goes_with_the_next_fit(plain, tmp_path, monkeypatch):
    def unlink(path, **_):
        raise PermissionError(errno.EACCES, "another process has it open")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink)
        train(tmp_path)
    assert names(tmp_path) > FINISHED
    assert_same(train(tmp_path)[0], plain)
    assert names(tmp_path) == FINISHED
