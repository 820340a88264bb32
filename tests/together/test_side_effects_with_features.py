"""The cases of `core/test_side_effects.py` that need a feature."""

import io
import itertools
import queue
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, Callback, DataLoader, DataLoaders, Learner
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT, classes, error, learner, mlp, randn, weights
from test_side_effects import BASES, per_sample
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, CheckpointActivations, MicroBatch

SAMPLES, WINDOW = 40, 16


def iterator():
    stream = iter(randn(400, 3))
    return lambda pred, y, _: F.mse_loss(pred, torch.stack([next(stream) for _ in y])), lambda: len(list(stream))


def iterator_in_a_loop():
    stream = iter(randn(400))

    def effect(pred, y, _):
        return (pred[:, 0] * torch.stack([each for _, each in zip(y, stream, strict=False)])).mean()

    return effect, lambda: len(list(stream))


def counter_of_samples():
    count = itertools.count()

    def effect(pred, y, _):
        return (pred[:, 0] * torch.tensor([next(count) / 100 for _ in y], dtype=pred.dtype)).mean()

    return effect, lambda: next(count)


def counter_of_calls():
    state = {"calls": 0}

    def effect(pred, y, _):
        state["calls"] += 1
        return state["calls"] / 10 * pred.square().mean()

    return effect, state.copy


def numpy_generator():
    generator = np.random.RandomState(0)
    return lambda pred, y, _: (pred * torch.tensor(generator.rand(len(y), 3))).mean(), generator.rand


def torch_generator():
    generator = torch.Generator().manual_seed(0)

    def effect(pred, y, _):
        return (pred * torch.rand(len(y), 3, generator=generator, dtype=pred.dtype)).mean()

    return effect, lambda: float(torch.rand((), generator=generator))


def python_generator():
    generator = random.Random(0)

    def effect(pred, y, _):
        return (pred[:, 1] * torch.tensor([generator.random() for _ in y], dtype=pred.dtype)).mean()

    return effect, generator.random


def log_file():
    log = io.StringIO()
    return lambda pred, y, index: print(*index.tolist(), end=" ", file=log) or 0, log.getvalue


def history():
    losses = {index: [] for index in range(SAMPLES)}

    def effect(pred, y, index):
        for each, value in zip(index.tolist(), per_sample(pred, y).tolist(), strict=True):
            losses[each].append(value)
        return 0

    return effect, lambda: [len(each) for each in losses.values()]


def table_of_visits():
    visits = torch.zeros(SAMPLES)

    def effect(pred, y, index):
        visits[index] += 1
        return 0

    return effect, visits.tolist


def thread():
    waiting, done = queue.Queue(), []

    def work():
        while (item := waiting.get()) is not None:
            done.append(item)

    (worker := threading.Thread(target=work, daemon=True)).start()

    def seen():
        waiting.put(None)
        worker.join()
        return done

    return lambda pred, y, index: [waiting.put(each) for each in index.tolist()] and 0 * len(done), seen


def hook_on_the_prediction():
    rows = []

    def effect(pred, y, index):
        if pred.requires_grad:
            pred.register_hook(lambda _: rows.extend(index.tolist()))
        return 0

    return effect, lambda: sorted(rows)


EFFECTS = [
    iterator, iterator_in_a_loop, counter_of_samples, counter_of_calls, numpy_generator, torch_generator,
    python_generator, log_file, history, table_of_visits, thread, hook_on_the_prediction,
]  # fmt: skip


class Noting(list):
    "A dataset that notes what is read."

    def __init__(self, items):
        super().__init__(items)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def run_program(effects, base, has_batchnorm, bs, *ours):
    torch.manual_seed(0)
    model = nn.Sequential(mlp(), *[nn.BatchNorm1d(3).double()] * has_batchnorm)
    start, made = weights(model), [(place, *make()) for place, make in effects]
    hooked, scored, (x, y) = [], [], classes(SAMPLES)
    model[0][0].weight.register_hook(lambda gradient: hooked.append(1) or gradient.clamp(-0.05, 0.05))

    def at(place, *arguments):
        return sum(effect(*arguments) for own, effect, _ in made if own == place)

    def loss(pred, y, index):
        return BASES[base](pred, y) + at("loss", pred, y, index)

    def after_loss(callback):
        learn = callback.learn
        learn.loss_grad = learn.loss_grad + at("callback", learn.pred, *learn.yb)

    def metric(pred, y, index):
        scored.extend(index.tolist())
        return 0.0

    sets = [Noting(zip(x, y, torch.arange(SAMPLES), strict=True)) for _ in range(2)]
    dls = DataLoaders(*(DataLoader(each, bs=size) for each, size in zip(sets, (bs, WINDOW), strict=True)), device="cpu")
    dls.n_inp = 1
    learn = Learner(dls, model, loss, SGD, cbs=[Callback(after_loss=after_loss), *ours], metrics=metric)
    with learn.no_logging(), learn.no_bar():
        learn.fit(2, 0.1)
    return weights(model) - start, [[seen() for *_, seen in made], [each.read for each in sets], scored, len(hooked)]


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(["loss", "callback"]), st.sampled_from(EFFECTS)), min_size=1, max_size=3),
    st.sampled_from(list(BASES)),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["", "", "batchnorm", "checkpoints", "budget"]),
)
def test_a_program_sees_what_it_sees_in_plain_fastai(effects, base, size, extra):
    def run(bs, *ours):
        extras = {"batchnorm": [AccumulateBatchNorm(exact=True)], "checkpoints": [CheckpointActivations()]}
        return run_program(effects, base, extra == "batchnorm", bs, *ours, *extras.get(extra, []) * bool(ours))

    def gap(moved):
        return float((moved - reference).norm() / reference.norm())

    reference, records = run(WINDOW)
    splitter = MicroBatch(memory="200kB") if extra == "budget" else MicroBatch(size)
    for bs, callback in (WINDOW, splitter), (size, AccumulateGradients(WINDOW)):
        moved, seen = run(bs, callback)
        assert seen == records and gap(moved) < 10 * EXACT


class Stream(torch.utils.data.IterableDataset):
    "It gives each sample once, however often it is opened."

    def __init__(self, data):
        self.length, self.items = len(data[0]), zip(*data, strict=True)

    def __len__(self):
        return self.length

    def __iter__(self):
        return self.items


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize(
    "dry_run",
    [lambda learn: learn.to_budget("1MB"), Learner.check_accumulation, Learner.bs_find, Learner.memory_report],
)
def test_what_a_dry_run_reads_of_a_stream_is_trained(dry_run, kind):
    model, data = nn.Sequential(mlp(2000), nn.Tanh(), nn.Linear(2000, 3)).double(), classes(64)
    ours, reference = (learner(model, data, 16, F.cross_entropy, cbs) for cbs in ([MicroBatch()], []))
    ours.dls.loaders = [kind(Stream(data), 16) for _ in range(2)]
    dry_run(ours)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    assert list(ours.recorder.values[0]) == pytest.approx(list(reference.recorder.values[0]))


def test_dry_runs_fire_no_event_of_a_callback_without_a_part_in_the_loss():
    fired = []
    events = dict.fromkeys(["before_fit", "after_batch", "after_epoch", "after_fit"], lambda _: fired.append(1))
    learn = learner(mlp(), classes(), 16, F.cross_entropy, [Callback(**events)])
    learn.to_budget("1MB").memory_report()
    learn.bs_find("1MB")
    assert not fired


def test_a_fit_leaves_nothing_behind():
    def of_torch():
        return {
            (each, name): id(value)
            for each in (torch.autograd, torch.Tensor, nn.Module, F)
            for name, value in vars(each).items()
        }

    def of_model():
        return [
            {name: "hook" in name and repr(value) for name, value in vars(each).items()}
            for each in learn.model.modules()
        ]

    model = nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400), nn.BatchNorm1d(400), nn.Linear(400, 3)).double()
    during, cbs = [], [MicroBatch(4), AccumulateBatchNorm(), CheckpointActivations()]
    learn = learner(
        model, classes(), 16, F.cross_entropy, [*cbs, Callback(after_loss=lambda _: during.append(of_torch()))]
    )
    in_torch, in_model = of_torch(), of_model()
    learn.check_accumulation()
    learn.fit(1)
    assert of_model() == in_model
    assert in_torch.items() <= of_torch().items()
    del in_torch[F, "handle_torch_function"]  # while the loss is recorded, this hands on `l1_loss`'s weight
    assert all(in_torch.items() <= each.items() for each in during)
