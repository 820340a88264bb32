"""An epoch of n updates gives the weights of plain fastai on the same large batches."""

import itertools
from functools import partial

import datasets
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, DataLoader, DataLoaders, load_learner
from fastai.callback.schedule import LRFinder
from fastai.callback.tracker import EarlyStoppingCallback
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import OneShot, Stream
from support import EXACT, ClassesFirst, Watch, classes, error, learner, loader, mlp, padded_tokens, said
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler
from wording import refuses, warns

from fastai_accum import AccumulateGradients, CheckpointActivations, MicroBatch, UpdatesPerEpoch

pytestmark = pytest.mark.long(one_in=17)

WAYS = {"alone": (8, list), "split": (8, lambda: [MicroBatch(3)]), "gathered": (2, lambda: [AccumulateGradients(8)])}


def items_of(data):
    return list(zip(*data, strict=True))


def of_datasets(items, bs):
    rows = datasets.Dataset.from_dict({"index": range(len(items))}).to_iterable_dataset()
    return TorchLoader(
        rows, bs, collate_fn=lambda rows: torch.utils.data.default_collate([items[r["index"]] for r in rows])
    )


LOADERS = {
    "fastai": DataLoader,
    "torch": TorchLoader,
    "list": lambda items, bs: list(TorchLoader(items, bs)),
    "fastai stream": lambda items, bs: DataLoader(Stream(items), bs),
    "torch stream": lambda items, bs: TorchLoader(Stream(items), bs),
    "fastai stream, workers": lambda items, bs: DataLoader(Stream(items, bs), bs, num_workers=2),
    "torch stream, workers": lambda items, bs: TorchLoader(Stream(items, bs), bs, num_workers=2),
    "datasets": of_datasets,
}


def on(dl, model, data, cbs, loss=F.cross_entropy, **options):
    learn = learner(model, data, 8, loss, cbs, **options)
    learn.dls.train = dl
    return learn


def reference(model, data, n, epochs, loss=F.cross_entropy, batches=None):
    "Plain fastai, which is handed each epoch's large batches."
    batches = itertools.cycle(batches or loader(data, 8))

    def hand_out(callback):
        callback.learn.dls.train = list(itertools.islice(batches, n))

    learn = learner(model, data, 8, loss, [Callback(before_epoch=hand_out)])
    learn.fit_one_cycle(epochs, 0.1)
    return learn


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", LOADERS)
def test_the_data_goes_on_and_starts_again(kind, way):
    model, data, (bs, cbs) = mlp(), classes(37), WAYS[way]
    ours = on(LOADERS[kind](items_of(data), bs), model, data, [UpdatesPerEpoch(3), *cbs()], progress=True)
    ours.fit_one_cycle(4, 0.1)
    plain = reference(model, data, 3, 4)
    assert error(ours, plain, model) < EXACT
    assert ours.recorder.lrs == pytest.approx(plain.recorder.lrs)
    assert [*map(list, ours.recorder.values)] == [pytest.approx(list(row)) for row in plain.recorder.values]


@pytest.mark.long
@settings(max_examples=25)
@given(st.integers(2, 30), st.integers(1, 6), st.sampled_from(list(WAYS)), st.sampled_from(["mean", "sum"]))
def test_any_lengths(samples, n, way, reduction):
    model, data, (bs, cbs) = mlp(), classes(samples), WAYS[way]
    loss = partial(F.cross_entropy, reduction=reduction)
    ours = on(TorchLoader(Stream(items_of(data)), bs), model, data, [*cbs(), UpdatesPerEpoch(n)], loss)
    ours.fit_one_cycle(3, 0.1)
    assert error(ours, reference(model, data, n, 3, loss), model) < EXACT


def test_a_streams_last_sample_is_one_sample():
    model, data = mlp(), classes(13)
    cbs = [AccumulateGradients(8, rescale="samples"), UpdatesPerEpoch(2)]
    summed = partial(F.cross_entropy, reduction="sum")
    ours = on(TorchLoader(Stream(items_of(data)), 4), model, data, cbs, summed)
    ours.fit_one_cycle(2, 0.1)
    assert error(ours, reference(model, data, 2, 2), model) < EXACT


def test_windows_in_tokens():
    model, data = ClassesFirst(), padded_tokens(30, shortest=1)
    windows, start = [], 0
    for end in range(2, 31, 2):
        if (data[1][start:end] != -100).sum() >= 20 or end == 30:
            windows.append(tuple(part[start:end] for part in data))
            start = end
    ours = on(
        TorchLoader(Stream(items_of(data)), 2), model, data, [AccumulateGradients(n_tokens=20), UpdatesPerEpoch(3)]
    )
    ours.fit_one_cycle(4, 0.1)
    assert error(ours, reference(model, data, 3, 4, batches=windows), model) < EXACT


def numbered(n):
    return [(torch.full((5,), float(index), dtype=torch.float64), torch.tensor(0)) for index in range(n)]


def shuffled_rows(items, bs):
    rows = datasets.Dataset.from_dict({"index": range(len(items))}).to_iterable_dataset(4).shuffle(0, buffer_size=8)
    return TorchLoader(
        rows, bs, collate_fn=lambda rows: torch.utils.data.default_collate([items[r["index"]] for r in rows])
    )


@pytest.mark.parametrize(
    "make",
    [
        partial(DataLoader, shuffle=True),
        partial(TorchLoader, shuffle=True),
        lambda items, bs: TorchLoader(items, bs, sampler=DistributedSampler(items, 1, 0)),
        shuffled_rows,
    ],
)
def test_each_reading_has_every_sample_once_in_a_new_order(make):
    watch = Watch("before_batch", lambda learn: learn.xb[0][:, 0].int().tolist())
    on(make(numbered(16), 4), mlp(), classes(8), [UpdatesPerEpoch(3), watch]).fit(4)
    readings = torch.tensor(watch.seen).view(3, 16).tolist()
    assert all(sorted(each) == list(range(16)) for each in readings) and len(set(map(tuple, readings))) == 3


@pytest.mark.parametrize("make", [DataLoader, TorchLoader])
def test_the_next_fit_goes_on_and_nothing_is_read_ahead(make):
    read, watch = [], Watch("before_batch", lambda learn: learn.xb[0][:, 0].int().tolist())
    stream = OneShot(read.append(index) or item for index, item in enumerate(numbered(99)))
    learn = on(make(stream, 2), mlp(), classes(8), [UpdatesPerEpoch(2), AccumulateGradients(4), watch])
    learn.fit(2), learn.fit(1)
    assert read == sum(watch.seen, []) == list(range(24))  # noqa: RUF017


def test_a_look_at_a_batch_between_two_fits():
    watch = Watch("before_batch", lambda learn: int(learn.xb[0][0, 0]))
    learn = on(DataLoader(Stream(numbered(20)), 2), mlp(), classes(8), [UpdatesPerEpoch(2), watch])
    learn.fit(1), learn.dls.train.one_batch(), learn.fit(1)
    assert watch.seen == [0, 2, 4, 6]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("samples", "updates", "epochs"), [(37, 5, 2), (24, 3, 1), (44, 6, 2)])
def test_a_stream_that_runs_dry(way, samples, updates, epochs):
    model, data, (bs, cbs) = mlp(), classes(samples), WAYS[way]
    ours = on(TorchLoader(OneShot(items_of(data)), bs), model, data, [UpdatesPerEpoch(3), *cbs()], progress=True)
    with warns("data ran dry", updates) as caught:
        ours.fit(5)
    (plain := learner(model, data, 8, F.cross_entropy)).fit(1)
    assert error(ours, plain, model) < EXACT and len(ours.recorder.values) == epochs and len(caught) == 1


def test_the_bar_and_early_stopping_go_by_these_epochs():
    bar = Watch("after_batch", lambda learn: (learn.iter, learn.n_iter, learn.progress.pbar.total))
    cbs = [UpdatesPerEpoch(2), AccumulateGradients(4), EarlyStoppingCallback(min_delta=9, patience=2), bar]
    learn = on(TorchLoader(Stream(numbered(9), endless=True), 2), mlp(), classes(8), cbs, progress=True)
    learn.fit(9)
    assert bar.seen == [(0, 2, 2), (1, 2, 2)] * 3


def test_a_callback_may_change_the_loader_or_validate():
    def change(callback):
        callback.learn.dls.train = other if callback.epoch else callback.learn.dls.train

    def validate(callback):
        if callback.learn.training:
            callback.learn.validate()
            callback.learn.training = callback.learn.model.train() is not None

    other, watch = TorchLoader(numbered(40)[20:], 2), Watch("before_batch", lambda learn: int(learn.xb[0][0, 0]))
    learn = on(TorchLoader(numbered(20), 2), mlp(), classes(8), [UpdatesPerEpoch(2), watch])
    learn.fit(3, cbs=[Callback(before_epoch=change), Callback(after_step=validate)])
    assert watch.seen == [0, 2, 20, 22, 24, 26]


@pytest.mark.parametrize("cbs", [[MicroBatch(2)], [AccumulateGradients(8)], [CheckpointActivations("0")]])
@pytest.mark.parametrize("make", [DataLoader, TorchLoader])
def test_a_stream_without_it_is_refused_before_any_event(make, cbs):
    learn = on(make(Stream(numbered(9)), 4), mlp(), classes(8), [*cbs, Callback(before_fit=lambda _: 1 / 0)])
    with refuses("no length", "UpdatesPerEpoch"):
        learn.fit(1)


def test_so_is_a_validation_stream():
    learn = learner(mlp(), TorchLoader(Stream(numbered(9)), 4), 4, F.cross_entropy, [UpdatesPerEpoch(2)])
    with refuses("no length", "list of batches"):
        learn.fit(1)


@pytest.mark.parametrize("n", [0, -1, 2.5, "3", True, None])
def test_bad_lengths(n):
    with pytest.raises(ValueError, match="n must"):
        UpdatesPerEpoch(n)


@pytest.mark.parametrize("tool", ["to_budget", "check_accumulation", "memory_report", "bs_find"])
def test_dry_runs_on_a_stream_leave_its_samples_to_the_fit(tool):
    model, data = mlp(), classes(48)
    cbs = [UpdatesPerEpoch(3), *[MicroBatch(3)] * (tool != "to_budget")]
    ours = on(TorchLoader(OneShot(items_of(data)), 8), model, data, cbs)
    result, _ = said(getattr(ours, tool), *["1MB"] * (tool in ("to_budget", "bs_find")))
    ours.fit_one_cycle(2, 0.1)
    assert error(ours, reference(model, data, 3, 2), model) < EXACT and getattr(result, "exact", True)


def test_lr_find_does_not_move_the_place():
    watch = Watch("before_batch", lambda learn: None if learn._grab_cbs(LRFinder) else int(learn.xb[0][0, 0]))
    learn = on(TorchLoader(numbered(20), 2), mlp(), classes(8), [UpdatesPerEpoch(2), watch])
    learn.fit(1)
    learn.lr_find(num_it=7, stop_div=False, show_plot=False, suggest_funcs=None)
    learn.fit(1)
    assert [each for each in watch.seen if each is not None] == [0, 2, 4, 6] and watch.seen.count(None) >= 7


def test_an_export_leaves_the_stream_behind(tmp_path):
    learn = on(TorchLoader(OneShot(each for each in numbered(20)), 2), mlp(), classes(8), [UpdatesPerEpoch(2)])
    learn.fit(1)
    learn.dls.new_empty = DataLoaders
    learn.export()
    assert load_learner(tmp_path / "export.pkl").updates_per_epoch._kept == []
