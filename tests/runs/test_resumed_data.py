"""Every kind of loader comes back to its place, with the same random draws."""

import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, SkipItemException, TfmdDL, noop
from fastai.text.all import AWD_LSTM, LMDataLoader, awd_lstm_lm_config, language_model_learner
from hypothesis import given, settings
from hypothesis import strategies as st
from resuming import assert_same, check_resuming, noisy_mlp, on, resumed_pair, run, three_epochs
from streams import Augmented, AugmentedStream, OneShot, StatefulStream, jitter
from support import EXACT, classes, error, mlp
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler, default_collate
from torch.utils.data import DataLoader as TorchLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from wording import refuses, warns

from fastai_accum import AccumulateGradients, MicroBatch, Resumable, UpdatesPerEpoch

pytestmark = pytest.mark.long(one_in=17)

WAYS = {"alone": (8, list), "split": (8, lambda: [MicroBatch(3)]), "gathered": (2, lambda: [AccumulateGradients(8)])}
GLOBAL_RNG = np.random.RandomState()


def by_global_name(batch):
    return jitter(batch, GLOBAL_RNG)


def dropping(item):
    if random.random() < 0.1:
        raise SkipItemException
    return item


class Eager:
    "A batch sampler that draws its order in `__iter__`."

    def __init__(self, items, bs):
        self.count, self.bs = len(items), bs

    def __len__(self):
        return -(-self.count // self.bs)

    def __iter__(self):
        return iter([each.tolist() for each in torch.randperm(self.count).split(self.bs)])


def of_datasets(items, bs, make=TorchLoader, buffer=0, **options):
    rows = datasets.Dataset.from_dict({"index": range(len(items))}).to_iterable_dataset(4)
    rows = rows.shuffle(0, buffer_size=buffer) if buffer else rows
    return make(
        rows, bs, collate_fn=lambda rows: jitter(default_collate([items[r["index"]] for r in rows]), random), **options
    )


def indexed(make, **options):
    return lambda items, bs: make(Augmented(items), bs, **{"shuffle": True, **options})


SIZED = {
    "fastai": indexed(DataLoader),
    "torch": indexed(TorchLoader),
    "fastai, workers": indexed(DataLoader, num_workers=2, after_batch=by_global_name),
    "transformed, workers": indexed(TfmdDL, num_workers=2),
    "torch, workers": indexed(TorchLoader, num_workers=2),
    "dropped items": indexed(DataLoader, after_item=dropping),
    "dropped items, workers": indexed(DataLoader, after_item=dropping, num_workers=2),
    "persistent workers": lambda items, bs: TorchLoader(items, bs, True, num_workers=2, persistent_workers=True),
    "own generator": lambda items, bs: TorchLoader(
        Augmented(items), bs, True, generator=torch.Generator().manual_seed(0)
    ),
    "weighted": lambda items, bs: TorchLoader(Augmented(items), bs, sampler=WeightedRandomSampler([1] * 37, 37)),
    "batch sampler": lambda items, bs: TorchLoader(items, batch_sampler=BatchSampler(RandomSampler(items), bs, False)),
    "eager sampler": lambda items, bs: TorchLoader(Augmented(items), batch_sampler=Eager(items, bs)),
    "whole batches": lambda items, bs: TorchLoader(Augmented(list(TorchLoader(items, bs))), None, True),
    "list": lambda items, bs: list(TorchLoader(items, bs)),
    "torchdata": indexed(StatefulDataLoader),
    "torchdata, workers": indexed(StatefulDataLoader, num_workers=2),
}
STREAMS = {
    "stream": lambda items, bs: TorchLoader(AugmentedStream(items), bs),
    "fastai stream": lambda items, bs: DataLoader(AugmentedStream(items), bs),
    "stream, workers": lambda items, bs: TorchLoader(AugmentedStream(items, bs), bs, num_workers=2),
    "one shot": lambda items, bs: TorchLoader(OneShot(items * 9), bs),
    "stateful stream": lambda items, bs: TorchLoader(StatefulStream(items), bs),
    "stateful fastai stream": lambda items, bs: DataLoader(StatefulStream(items), bs),
    "torchdata stream": lambda items, bs: StatefulDataLoader(StatefulStream(items), bs),
    "datasets": of_datasets,
    "datasets, torchdata, workers": partial(of_datasets, make=StatefulDataLoader, num_workers=2),
}


def builder(make, way, length, every=1, model=noisy_mlp):
    def build():
        GLOBAL_RNG.seed(0)
        data, (bs, cbs) = classes(37), WAYS[way]
        cbs = [Resumable("run", every), *cbs(), *([UpdatesPerEpoch(length)] if length else [])]
        return on(make(list(zip(*data, strict=True)), bs), model(), data, cbs)

    return build


@pytest.mark.parametrize(("way", "length"), [("gathered", None), ("split", 4)])
@pytest.mark.parametrize("kind", SIZED)
def test_loaders(kind, way, length):
    def train(learn):
        learn.fit(3, 0.02)

    check_resuming(builder(SIZED[kind], way, length), train)


@pytest.mark.parametrize("way", ["split", "gathered"])
@pytest.mark.parametrize("kind", STREAMS)
def test_streams(kind, way):
    # The state of such workers is wrong if it is taken just after they have resumed. That is warned of.
    stops = (4, 3) if kind == "datasets, torchdata, workers" else (3, 2, 3, 2, 4)
    check_resuming(builder(STREAMS[kind], way, 4), stops=stops)


@pytest.mark.long
@settings(max_examples=12)
@given(
    st.sampled_from([name for name in SIZED | STREAMS if "workers" not in name and name != "dropped items"]),
    st.sampled_from(["split", "alone"]),
    st.integers(4, 6),
    st.integers(1, 3),
    st.lists(st.integers(1, 3), max_size=3),
    st.sampled_from(["before_step", "after_step"]),
)
def test_any_stops(kind, way, length, every, stops, event):
    check_resuming(builder((SIZED | STREAMS)[kind], way, length, every), stops=[4, *stops], event=event)


@pytest.mark.parametrize("event", ["before_validate", "after_epoch"])
@pytest.mark.parametrize(
    ("kind", "length"),
    [("fastai", None), ("torch, workers", None), ("own generator", 5), ("torchdata", None), ("stream", 5)],
)
def test_stops_at_an_epochs_end(kind, length, event):
    check_resuming(builder((SIZED | STREAMS)[kind], "gathered", length), stops=[2], event=event)


@pytest.mark.parametrize("kind", ["fastai", "torch", "eager sampler", "torch, workers", "fastai, workers"])
@pytest.mark.parametrize("way", WAYS)
def test_saving_does_not_change_the_run(kind, way, tmp_path):
    def without():
        return (learn := build()).remove_cb(learn.resumable)

    build, train = builder(SIZED[kind], way, None), lambda learn: learn.fit(2, 0.02)
    assert_same(run(build, train, tmp_path)[0], run(without, train, tmp_path)[0])


class Logged(Augmented):
    "Notes what any process loads."

    def __getitem__(self, index):
        with open("loaded", "a") as file:
            print(index, file=file)
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [DataLoader, TorchLoader])
def test_skipped_items_are_not_loaded(make, workers, tmp_path):
    "The unbroken part loads each item once. A later start also reads the first batch, which workers take as a cue."

    def loads(**options):
        run(build, lambda learn: learn.fit(1), tmp_path, **options)
        count = len((tmp_path / "loaded").read_text().split())
        (tmp_path / "loaded").unlink()
        return count

    build = builder(lambda items, bs: make(Logged(items * 8), bs, shuffle=True, num_workers=workers), "split", None, 30)
    assert 0 <= loads(stop=31) - 31 * 8 <= 2 * workers * 8
    assert 0 <= loads() - (37 - 30 + 1) * 8 <= 2 * workers * 8


def test_nor_are_those_of_a_stream_with_a_state(tmp_path):
    build = builder(STREAMS["stateful stream"], "split", 4)
    run(build, lambda learn: learn.fit(1), tmp_path, stop=4)
    assert len(run(build, lambda learn: learn.fit(1), tmp_path)[0].dls.train.dataset.loaded) == 8


class Counting(Augmented):
    "Has state that nothing saves."

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + len(self.loaded), self.items[index][1]


@pytest.mark.parametrize(
    "make",
    [
        partial(of_datasets, buffer=16),
        indexed(TorchLoader, num_workers=2, persistent_workers=True),
    ],
)
def test_where_the_rest_is_not_the_same_it_says_so(make):
    with warns("data differs"):
        resumed_pair(builder(make, "split", 4), stops=[8])


def test_a_dataset_whose_state_is_lost_stops_the_fit_until_its_record_is_deleted(tmp_path):
    build = builder(lambda items, bs: TorchLoader(Counting(items), bs), "split", 4)
    run(build, three_epochs, tmp_path, stop=8)
    with refuses("cannot be put back", "the training data"):
        run(build, three_epochs, tmp_path)
    (tmp_path / "models/run/fit1-record.pt").unlink()
    with warns("data differs"):
        assert run(build, three_epochs, tmp_path)[1] == 5


def test_other_workers_are_warned_of(tmp_path):
    run(builder(SIZED["torch, workers"], "split", None), three_epochs, tmp_path, stop=4)
    with warns("data differs"), warns("other workers"):
        run(builder(indexed(TorchLoader, num_workers=1), "split", None), three_epochs, tmp_path)


@pytest.mark.parametrize("make", [partial(DataLoader, shuffle=True), partial(TorchLoader, shuffle=True)])
@pytest.mark.parametrize("stop", [3, 6, 8])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((8, MicroBatch, 2), (8, MicroBatch, 3)),
        ((2, AccumulateGradients, 8), (4, AccumulateGradients, 8)),
        ((4, AccumulateGradients, 8), (8, MicroBatch, 3)),
        ((8, MicroBatch, 3), (1, AccumulateGradients, 8)),
    ],
)
def test_another_micro_batch_is_exact(make, before, after, stop, tmp_path):
    def build(bs, kind=None, size=None):
        return on(
            make(list(zip(*data, strict=True)), bs), model, data, [kind(size), Resumable("run", 1)] if kind else []
        )

    model, data = mlp(), classes(37)
    run(partial(build, *before), three_epochs, tmp_path, stop)
    ours, updates = run(partial(build, *after), three_epochs, tmp_path)
    assert updates == 16 - stop and error(ours, run(partial(build, 8), three_epochs, tmp_path)[0], model) < EXACT


def test_a_budget_on_a_stream():
    def build():
        return builder(STREAMS["stateful stream"], "alone", 4)().to_budget("1MB")

    check_resuming(build, stops=(2, 3, 4))


@pytest.mark.long
def test_a_language_model_with_its_hidden_state():
    def build():
        texts = [torch.randint(20, (length,)) for length in range(10, 22)]
        dls = DataLoaders(*(LMDataLoader(texts, bs=4, seq_len=8, shuffle=each) for each in (True, False)), device="cpu")
        dls.vocab, dls.n_inp = list(range(20)), 1
        config = awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 8, "n_layers": 2}
        learn = language_model_learner(dls, AWD_LSTM, config, pretrained=False, cbs=Resumable("run", 1))
        learn.logger = noop
        return learn.add_cb(MicroBatch(2)).remove_cb(learn.progress)

    check_resuming(build, stops=(3, 6, 7))


def test_a_stream_needs_its_epochs(tmp_path):
    with refuses("no length", "UpdatesPerEpoch"):
        run(builder(STREAMS["stream"], "alone", None), three_epochs, tmp_path)
