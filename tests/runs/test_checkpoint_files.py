"""What is on the disk, and what happens when that goes wrong."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.basics import SGD, Callback, DataLoader
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, scalar_dtypes
from resuming import assert_same, noisy_mlp, on, run, three_epochs
from support import classes, said
from torch import nn
from wording import refuses, warns

from fastai_accum import AccumulateGradients, Resumable, UpdatesPerEpoch
from fastai_accum.runs.values import decode, encode

pytestmark = pytest.mark.long(one_in=17)


def build(*cbs, every=2, keep=2, bs=8, samples=37, model=noisy_mlp, **options):
    model, data = model(), classes(samples)
    dl = DataLoader(list(zip(*data, strict=True)), bs, shuffle=True)
    return on(dl, model, data, [Resumable("run", every, keep), *cbs], **options)


def files(path):
    return {each.name: each.read_bytes() for each in sorted((path / "models" / "run").glob("*.pt"))}


def checkpoints(path):
    return [name for name in files(path) if name.startswith("fit") and "record" not in name]


@pytest.fixture
def unbroken(tmp_path):
    return run(build, three_epochs, tmp_path / "unbroken")[0]


@pytest.mark.parametrize("keep", [1, 3])
def test_the_files_are_safe_to_open_and_few(keep, tmp_path):
    run(partial(build, keep=keep), three_epochs, tmp_path, stop=12)
    assert [*files(tmp_path)] == ["fit1-record.pt", *(f"fit1-update{n:06}.pt" for n in (6, 8, 10)[-keep:]), "next0.pt"]
    assert all(torch.load(each, weights_only=True)["format"] == 1 for each in (tmp_path / "models/run").glob("*.pt"))


def flipped(data, share):
    at = int(len(data) * share)
    return data[:at] + bytes(each ^ 0xFF for each in data[at : at + 200]) + data[at + 200 :]


DAMAGE = [lambda data: b"", lambda data: data[:-99], *(partial(flipped, share=n / 8) for n in range(8))]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
def test_a_damaged_file_falls_back(damage, unbroken, tmp_path):
    run(build, three_epochs, tmp_path, stop=8)
    (file := tmp_path / "models/run/fit1-update000006.pt").write_bytes(damage(file.read_bytes()))
    with warns("damaged checkpoint", "update000006"):
        resumed, updates = run(build, three_epochs, tmp_path)
    assert updates == 11 and file.with_suffix(".pt.unread").exists()
    assert_same(resumed, unbroken)


def test_files_that_could_not_be_read_resume_once_they_can(unbroken, tmp_path, monkeypatch):
    def load(file, **options):
        raise RuntimeError("this torch cannot read it")

    run(build, three_epochs, tmp_path, stop=8)
    before = files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", load)
        said(run, build, three_epochs, tmp_path)
    assert before.items() - {("next0.pt", before["next0.pt"])} <= files(tmp_path).items()
    for each in (tmp_path / "models/run").glob("fit2-*"):
        each.unlink()
    resumed, updates = run(build, three_epochs, tmp_path)
    assert updates == 9
    assert_same(resumed, unbroken)


def test_only_its_own_files_are_deleted(tmp_path):
    names = ["fitted.tensors/a.bin", "fitness.draft", "fit1-update2.pt", "fit1-best.pt", "fit01-end.tensors/b", "a.pt"]
    mine, left = (tmp_path / "models/run" / each for each in names), ["fit1-update000003.draft", "fit1-end.tensors/c"]
    for each in [*(mine := list(mine)), *(tmp_path / "models/run" / name for name in left)]:
        each.parent.mkdir(parents=True, exist_ok=True)
        each.write_text("mine")
    run(build, three_epochs, tmp_path)
    assert all(each.read_text() == "mine" for each in mine)
    assert not any((tmp_path / "models/run" / name).exists() for name in left)


def test_a_file_that_cannot_be_deleted_waits(unbroken, tmp_path, monkeypatch):
    def rename(path, _):
        raise PermissionError(errno.EACCES, "another process has it open")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        run(build, three_epochs, tmp_path, stop=10)
    assert len(checkpoints(tmp_path)) == 5
    assert_same(run(build, three_epochs, tmp_path)[0], unbroken)
    assert len(checkpoints(tmp_path)) == 2


HOLDS_THE_FOLDER = """
import sys, time, torch
from fastai.basics import Callback
from fastai.test_utils import synth_learner
from fastai_accum import Resumable
def wait(_):
    print("training", flush=True)
    time.sleep(600)
learn = synth_learner(path=sys.argv[1], cbs=[Resumable("run"), Callback(after_step=wait)])
with learn.no_bar(), learn.no_logging():
    learn.fit(1)
"""


def test_a_second_live_script_is_refused_and_a_killed_one_holds_nothing(unbroken, tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_FOLDER, tmp_path], stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"training\n"
            before = files(tmp_path)
            with refuses("folder in use"):
                run(build, three_epochs, tmp_path)
            assert files(tmp_path) == before
        finally:
            first.kill()
    assert_same(run(build, three_epochs, tmp_path)[0], unbroken)


def test_a_file_that_would_run_code_is_not_opened(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    run(build, three_epochs, tmp_path, stop=8)
    torch.save({"format": 1, "shared": Maker()}, tmp_path / "models/run/fit1-update000006.pt")
    with warns("damaged checkpoint", "update000006"):
        run(build, three_epochs, tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_later_format_is_refused(tmp_path):
    run(build, three_epochs, tmp_path, stop=8)
    torch.save({"format": 2}, tmp_path / "models/run/fit1-update000006.pt")
    with refuses("later format"):
        run(build, three_epochs, tmp_path)


def test_a_full_disk_leaves_the_last_good_one(unbroken, tmp_path, monkeypatch):
    def save(value, file):
        file.write(b"the start of it")
        raise OSError(errno.ENOSPC, "No space left on device")

    run(build, three_epochs, tmp_path, stop=6)
    before = files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save)
        with warns("unwritten checkpoint"):
            assert run(build, three_epochs, tmp_path, stop=7)[1] == 7
    assert files(tmp_path) == before
    assert_same(run(build, three_epochs, tmp_path)[0], unbroken)


def with_base(seed=0, width=8):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        base = nn.Sequential(nn.Linear(5, 300), nn.Linear(300, 300), nn.Linear(300, width)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(width, 3)).double()


@pytest.mark.parametrize(
    ("what", "changes"),
    [
        ("base model (its frozen 0.0.weight", {"model": partial(with_base, seed=1)}),
        ("base model (", {"model": partial(with_base, width=9)}),
        ("base model (", {"model": noisy_mlp}),
        ("batch size (8, where this one has 4)", {"bs": 4}),
        ("batch size (8, where this one has 16)", {"cbs": [AccumulateGradients(16)]}),
        ("dataset length (37, where this one has 38)", {"samples": 38}),
        ("optimizer", {"opt": SGD}),
        ("UpdatesPerEpoch", {"cbs": [UpdatesPerEpoch(5)]}),
        ("number of epochs", {"epochs": 4}),
    ],
)
def test_another_run_is_refused_with_nothing_touched(what, changes, tmp_path):
    run(partial(build, model=with_base), lambda learn: learn.fit(3), tmp_path, stop=6)
    before, changes = files(tmp_path), {"model": with_base, **changes}
    epochs, cbs = changes.pop("epochs", 3), [*changes.pop("cbs", []), Callback(before_fit=lambda _: 1 / 0)]
    with refuses("another run", what):
        run(partial(build, *cbs, **changes), lambda learn: learn.fit(epochs), tmp_path)
    assert files(tmp_path) == before


def test_a_frozen_weight_is_written_only_if_it_has_changed(tmp_path):
    def nudge(callback):
        callback.learn.model[0][1].weight.data.mul_(0.99)

    def script(folder, *cbs, stop=None):
        return run(partial(build, *cbs, model=with_base), three_epochs, tmp_path / folder, stop)[0]

    script("still"), script("moved", Callback(after_step=nudge), stop=8)
    assert_same(*(script(folder, Callback(after_step=nudge)) for folder in ("moved", "unbroken")))
    still, moved = (len(files(tmp_path / folder)["fit1-end.pt"]) for folder in ("still", "moved"))
    assert still < 100_000 and moved > 300 * 300 * 8


def test_saves_by_time(tmp_path, monkeypatch):
    def a_minute_passes(_):
        clock[0] += 60

    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    run(partial(build, Callback(after_step=a_minute_passes), every="4min", keep=9), three_epochs, tmp_path, stop=14)
    assert checkpoints(tmp_path) == [f"fit1-update{n:06}.pt" for n in (4, 8, 12)]


@pytest.mark.parametrize(
    "arguments", [("run", 0), ("run", 2.5), ("run", "soon"), ("run", "500"), ("run", "-3s"), ("run", 5, 0), ("",), (7,)]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"^(name|every|keep)"):
        Resumable(*arguments)


@pytest.mark.parametrize(
    ("event", "count", "saved"),
    [("after_pred", 2, "update000002"), ("before_validate", 1, "update000006"), ("before_validate", 3, "end")],
)
def test_sigterm_finishes_the_update_saves_and_exits(event, count, saved, tmp_path):
    def terminate(_):
        if next(events) == count:
            signal.raise_signal(signal.SIGTERM)

    def own_handler(*_):
        seen.append(checkpoints(tmp_path))

    def make():
        return build(AccumulateGradients(8), Callback(**{event: terminate}), bs=4, every=100)

    events, seen, before = itertools.count(1), [], signal.signal(signal.SIGTERM, own_handler)
    try:
        with pytest.raises(SystemExit, match="143"):
            run(make, three_epochs, tmp_path)
    finally:
        assert signal.signal(signal.SIGTERM, before) is own_handler
    assert len(seen) == 1 and f"fit1-{saved}.pt" in seen[0]
    assert_same(*(run(make, three_epochs, folder)[0] for folder in (tmp_path, tmp_path / "unbroken")))


def test_a_fit_in_another_thread(tmp_path):
    (thread := threading.Thread(target=said, args=(run, build, three_epochs, tmp_path))).start()
    thread.join()
    assert "fit1-end.pt" in files(tmp_path)


LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)


@given(
    st.recursive(
        LEAVES
        | st.lists(st.floats(allow_nan=False), min_size=8)
        | st.sets(st.integers())
        | st.sampled_from([Counter("aab"), defaultdict(list, a=[1]), Path("a/b")]),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=8,
    ),
    arrays(scalar_dtypes(), (2, 1)),
)
def test_values_come_back_as_they_were(value, array):
    torch.save(encode([value, array]), "values.pt")
    back, same = decode(torch.load("values.pt", weights_only=True), torch.device("cpu"))
    assert back == value and type(back) is type(value)
    assert (same.dtype, same.shape, same.tobytes()) == (array.dtype, array.shape, array.tobytes())
