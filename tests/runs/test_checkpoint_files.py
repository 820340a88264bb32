"""What is on the disk, and what happens when that goes wrong."""

import errno
import itertools
import os
import signal
import threading
import time
from functools import partial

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


def build(*cbs, every=2, keep=2, bs=8, samples=37, model=noisy_mlp, **options):
    model, data = model(), classes(samples)
    dl = DataLoader(list(zip(*data, strict=True)), bs, shuffle=True)
    return on(dl, model, data, [Resumable("run", every, keep), *cbs], **options)


def files(path):
    return {each.name: each.read_bytes() for each in sorted((path / "models" / "run").iterdir())}


@pytest.fixture
def unbroken(tmp_path):
    return run(build, three_epochs, tmp_path / "unbroken")[0]


@pytest.mark.parametrize("keep", [1, 3])
def test_the_files_are_safe_to_open_and_few(keep, tmp_path):
    run(partial(build, keep=keep), three_epochs, tmp_path, stop=12)
    assert [*files(tmp_path)] == [*(f"fit1-update{n:06}.pt" for n in (6, 8, 10)[-keep:]), "next0.pt"]
    assert all(torch.load(each, weights_only=True)["format"] == 1 for each in (tmp_path / "models/run").iterdir())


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
    assert updates == 11
    assert_same(resumed, unbroken)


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
@pytest.mark.parametrize("stop", [6, None])
def test_another_run_is_refused_with_nothing_touched(what, changes, stop, tmp_path):
    run(partial(build, model=with_base), lambda learn: learn.fit(3), tmp_path, stop)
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
    assert [*files(tmp_path)][:-1] == [f"fit1-update{n:06}.pt" for n in (4, 8, 12)]


@pytest.mark.parametrize(
    "arguments", [("run", 0), ("run", 2.5), ("run", "soon"), ("run", "500"), ("run", "-3s"), ("run", 5, 0), ("",), (7,)]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"^(name|every|keep)"):
        Resumable(*arguments)


@pytest.mark.parametrize(
    ("event", "count", "saved"),
    [("after_pred", 3, "update000002"), ("before_validate", 1, "update000006"), ("before_validate", 3, "end")],
)
def test_sigterm_finishes_the_update_saves_and_exits(event, count, saved, tmp_path):
    def terminate(_):
        if next(events) == count:
            signal.raise_signal(signal.SIGTERM)

    def own_handler(*_):
        seen.append([*files(tmp_path)])

    make = partial(build, AccumulateGradients(8), bs=4, every=100)
    events, seen, before = itertools.count(1), [], signal.signal(signal.SIGTERM, own_handler)
    try:
        with pytest.raises(SystemExit, match="143"):
            run(partial(make, Callback(**{event: terminate})), three_epochs, tmp_path)
    finally:
        assert signal.signal(signal.SIGTERM, before) is own_handler
    assert len(seen) == 1 and seen[0][0] == f"fit1-{saved}.pt"
    assert_same(*(run(make, three_epochs, folder)[0] for folder in (tmp_path, tmp_path / "unbroken")))


def test_a_fit_in_another_thread(tmp_path):
    (thread := threading.Thread(target=said, args=(run, build, three_epochs, tmp_path))).start()
    thread.join()
    assert "fit1-end.pt" in files(tmp_path)


LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)


@given(
    st.recursive(
        LEAVES | st.lists(st.floats(allow_nan=False), min_size=8) | st.sets(st.integers()),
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
