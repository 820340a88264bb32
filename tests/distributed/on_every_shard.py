"""Tests of sharded models, which every process of a gloo group runs in step. `test_distributed.py` launches them.

The reference is plain fastai in one process, on batches that hold every process's part of a window.
"""

import copy
import gc
import os
import re
from collections import Counter
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import keyword_models
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fastai.basics import (
    SGD,
    Adam,
    Callback,
    CancelBatchException,
    DataLoader,
    F1Score,
    Lamb,
    OptimWrapper,
    accuracy,
    load_learner,
    params,
    ranger,
)
from fastai.callback.progress import ProgressCallback
from fastai.callback.training import GradientClip
from fastai.data.all import Datasets, RandomSplitter
from loss_cases import CASES, PROBLEMS, WEIGHT, info_nce
from pair_cases import OURS, Case
from resuming import run
from streams import Stream
from support import (
    EXACT,
    EXACT_FLOAT32,
    CpuMixedPrecision,
    RaiseAt,
    Watch,
    classes,
    learner,
    loader,
    padded_tokens,
    randn,
    recorded_losses,
    said,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.profiler._utils import traverse_dfs
from torch.utils.data import Subset
from wording import refuses

from fastai_accum import AccumulateGradients, ChunkOutputLayer, MicroBatch, Resumable, TokenNormalize, UpdatesPerEpoch
from fastai_accum.model import in_place
from fastai_accum.utils.sizes import read_bytes

pytestmark = pytest.mark.long(one_in=29)

if not dist.is_initialized():  # both files may run in one launch
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
RANK, WORLD = dist.get_rank(), dist.get_world_size()


def alone():
    return patch.dict(os.environ, WORLD_SIZE="0", RANK="0")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    "Its classes come second, as torch's losses want."

    def __init__(self, width=7, depth=3):
        super().__init__()
        self.first, self.last = nn.Linear(5, width), nn.Linear(width, 3)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.double()

    def forward(self, x):
        return self.last(self.blocks(self.first(x))).movedim(-1, 1).clone()


def weights(model):
    return torch.cat(
        [(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in model.parameters()]
    )


def error(ours, reference, start):
    moved = weights(reference.model) - weights(start)
    return float((weights(ours.model) - weights(reference.model)).norm() / moved.norm())


def two_epochs(learn):
    learn.fit_one_cycle(2, 0.05)


def train(ours, reference, fit=two_epochs):
    fit(ours)
    with alone():
        fit(reference)


def assert_exact(ours, reference, model, tolerance=EXACT):
    assert error(ours, reference, model) < tolerance
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference), rtol=tolerance * 100, atol=0)


# Each gives windows of 6 samples for a process.
FILLINGS = {
    "gathered": (2, lambda: [AccumulateGradients(6 * WORLD)]),
    "split": (6, lambda: [MicroBatch(2)]),
    "alone": (6, list),
}
fillings = pytest.mark.parametrize("bs, filling", FILLINGS.values(), ids=FILLINGS)


def pair(model, data, loss, bs, cbs, shared=list, **options):
    ours = learner(model, data, bs, loss, [*cbs, *shared()], **options).to_sharded()
    return ours, learner(model, data, 6 * WORLD, loss, shared(), **options)


# At 25 and 37 samples, the last batch of some process is nothing but repeats.
@fillings
@pytest.mark.parametrize("samples", [25, 29, 37])
def test_the_update_and_the_metrics_are_those_of_one_process(samples, bs, filling):
    def metrics():
        return [accuracy, F1Score(average="macro")]

    model, data = Net(), classes(samples)
    ours, reference = pair(model, data, F.cross_entropy, bs, filling(), lambda: [GradientClip(0.1)], metrics=metrics())
    train(ours, reference)
    assert_exact(ours, reference, model)
    found, predictions = [ours.recorder.values[-1][1:], ours.validate()], ours.get_preds()
    with alone():
        assert list(map(list, found)) == [pytest.approx(list(reference.validate()))] * 2
        torch.testing.assert_close(predictions, reference.get_preds())
    assert sum(each.to_local().numel() for each in ours.model.parameters()) < 1.35 * len(weights(model)) / WORLD


@fillings
@pytest.mark.parametrize("name", list(CASES)[:: 1 if "EVERY_LOSS" in os.environ else 12])
def test_losses(name, bs, filling):
    problem, loss, *_ = CASES[name]
    model, data = PROBLEMS[problem]()
    ours, reference = pair(model, data, loss, bs, filling(), n_inp=1)
    _, warnings = said(train, ours, reference)
    assert not warnings
    assert error(ours, reference, model) < 1e-6


@fillings
@pytest.mark.parametrize("idle", [0, WORLD - 1])
def test_a_process_without_tokens(idle, bs, filling):
    model, (x, y) = Net(), padded_tokens(36, shortest=1)
    y[(torch.arange(36) // bs % WORLD == idle) & (torch.arange(36) % 6 > 4 * (WORLD == 1))] = -100
    y[:bs] = -100 if bs < 6 * WORLD else y[:bs]
    ours, reference = pair(model, (x, y), F.cross_entropy, bs, [*filling(), TokenNormalize()])
    train(ours, reference)
    assert_exact(ours, reference, model)


def by_hand(model, **options):
    mesh = init_device_mesh("cpu", (WORLD,))
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh, **options)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": True}, {"reshard_after_forward": False}])
@pytest.mark.parametrize("per_window", [1, 3])
def test_a_model_that_the_user_has_sharded_with_batches_of_uneven_sizes(per_window, options):
    model, data, sizes = Net(), padded_tokens(48, shortest=1), [5, 1, 3][:WORLD]
    steps = torch.arange(48 // sum(sizes) * sum(sizes)).split(sum(sizes))
    own = [tuple(each[step.split(sizes)[RANK]] for each in data) for step in steps]
    filling = MicroBatch(2) if per_window == 1 else AccumulateGradients(n_batches=per_window * WORLD)
    ours = learner(model, own, None, nn.CrossEntropyLoss(WEIGHT), [filling, GradientClip(0.1)])
    by_hand(ours.model, **options)
    used = tuple(each[: len(steps) * sum(sizes)] for each in data)
    reference = learner(model, used, per_window * sum(sizes), nn.CrossEntropyLoss(WEIGHT), [GradientClip(0.1)])
    train(ours, reference)
    assert_exact(ours, reference, model)


def test_a_coupled_loss_sees_every_process():
    model, data = Net(), (randn(25, 5), randn(25, 3))
    ours, reference = pair(model, data, info_nce, 6, [MicroBatch(2)])
    train(ours, reference)
    assert_exact(ours, reference, model)


def collectives(learn):
    with torch.profiler.profile() as profile:
        learn.fit(1)
    return Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))


def test_the_collectives_do_not_grow_with_the_micro_batches_and_the_blocks_see_just_those():
    counts, data = [], classes(32 * WORLD)
    for size in 8, 1:
        ours, seen = learner(Net(), data, 16, F.cross_entropy, [MicroBatch(size)]).to_sharded(), []
        ours.model.blocks[1].up.register_forward_pre_hook(lambda _, xb, seen=seen: seen.append(len(xb[0])))
        ours.fit(1)
        seen.clear()  # of the model's test
        counts.append(collectives(ours))
        assert set(seen) == {size}
    assert counts[0] == counts[1]


def wrapping(opt, **options):
    return partial(OptimWrapper, opt=opt, **options)


OPTIMIZERS = {
    "Adam": Adam,
    "Lamb": Lamb,
    "ranger": ranger,
    "torch's AdamW": wrapping(torch.optim.AdamW),
    "torch's SGD": wrapping(torch.optim.SGD, momentum=0.9),
}


def three_groups(model):
    return [params(model.first), params(model.blocks), params(model.last)]


@pytest.mark.long
@fillings
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_keep_their_state_and_follow_freezing(name, bs, filling):
    def fit(learn):
        learn.fit(1, 0.01)
        learn.freeze()
        learn.fit_one_cycle(1, 0.01)
        learn.unfreeze()
        learn.fit_one_cycle(1, slice(0.001, 0.01))

    model, data, options = Net(), classes(), {"opt": OPTIMIZERS[name], "splitter": three_groups, "wd": 0.1}
    ours = learner(model, data, 6 * WORLD, F.cross_entropy, **options)
    reference = learner(model, data, 6 * WORLD, F.cross_entropy, **options)
    with alone():
        ours.fit(1, 0.01), reference.fit(1, 0.01)
    ours.dls.loaders = [loader(data, bs)] * 2
    train(ours.add_cbs(filling()).to_sharded(), reference, fit)
    assert error(ours, reference, model) < 1e-8


class Routed(Block):
    "One layer is used by the first process's samples only, and one by nobody's."

    def __init__(self, width):
        super().__init__(width)
        self.rare, self.never = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        is_rare = x.abs().amax(1, keepdim=True) > 50
        return super().forward(x) + (is_rare * self.rare(x).tanh() if is_rare.any() else 0)


@fillings
@pytest.mark.parametrize("name", ["Adam", "torch's AdamW"])
def test_parameters_that_some_processes_or_all_leave_unused(name, bs, filling):
    model, (x, y) = Net(), classes()
    model.blocks, x[0] = nn.Sequential(Routed(7), Routed(7)).double(), 1000
    ours, reference = pair(model, (x, y), F.cross_entropy, bs, filling(), opt=OPTIMIZERS[name], wd=0.1)
    train(ours, reference)
    assert error(ours, reference, model) < 1e-8


@pytest.mark.skipif(WORLD == 1, reason="it takes two to differ")
@pytest.mark.parametrize("kind", ["fastai", "torch"])
def test_processes_that_split_the_data_otherwise_are_stopped_and_a_seed_mends_that(kind):
    def new(seed):
        train, valid = RandomSplitter(seed=seed)(range(37))
        ours = learner(model, data, 6, F.cross_entropy)
        if kind == "fastai":
            getters = [[data[0].__getitem__], [data[1].__getitem__]]
            ours.dls = Datasets(range(37), getters, splits=(train, valid)).dataloaders(6, num_workers=0, device="cpu")
        else:
            whole = torch.utils.data.TensorDataset(*data)
            ours.dls.loaders = [torch.utils.data.DataLoader(Subset(whole, [*each]), 6) for each in (train, valid)]
        return ours.to_sharded()

    model, data = Net(), classes()
    with refuses("other samples", "training"):
        (ours := new(RANK)).fit(1)
    assert torch.equal(weights(ours.model), weights(model))
    (ours := new(42)).fit(1)
    assert not torch.equal(weights(ours.model), weights(model))


class Skipping(Net):
    "Leaves one block out, or runs it and drops its result, for some batches."

    def __init__(self, block, runs_it):
        super().__init__()
        self.block, self.runs_it = block, runs_it

    def forward(self, x):
        hidden = self.first(x)
        for index, block in enumerate(self.blocks):
            is_used = index != self.block or x.abs().max() < 50
            result = block(hidden) if is_used or self.runs_it else None
            hidden = result if is_used else hidden
        return self.last(hidden)


@pytest.mark.skipif(WORLD == 1, reason="it takes two to differ")
@fillings
@pytest.mark.parametrize(("block", "runs_it"), [(1, False), (2, False), (1, True)])
def test_processes_that_use_other_blocks_are_stopped_and_the_advice_works(block, runs_it, bs, filling):
    model, (x, y) = Skipping(block, runs_it), classes(12 * WORLD)
    x[6 * WORLD :][:bs, 0] = 100  # in the second update, for the first process
    ours = learner(model, (x, y), bs, F.cross_entropy, filling()).to_sharded()
    with refuses("other blocks", f"blocks.{block}"):
        ours.fit(1)
    ours = learner(model, (x, y), bs, F.cross_entropy, filling()).to_sharded(blocks="blocks.0")
    said(ours.fit, 1)
    assert weights(ours.model).isfinite().all() and len(ours.recorder.losses) == 2


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, pred, y):
        return F.cross_entropy(pred * self.temperature, y)


@fillings
def test_a_loss_with_a_parameter_that_each_process_has_drawn_otherwise(bs, filling):
    ours, reference = pair(model := Net(), classes(25), Tempered(), bs, filling())
    ours.loss_func.temperature.data += RANK
    for learn in ours, reference:
        learn.splitter = lambda model, learn=learn: [*model.parameters(), learn.loss_func.temperature]
    train(ours, reference)
    assert_exact(ours, reference, model)
    torch.testing.assert_close(ours.loss_func.temperature, reference.loss_func.temperature)


@fillings
@pytest.mark.parametrize("name", ["causal", "LoRA", "masked", "classification"])
def test_hugging_face_with_tied_weights_chunks_and_gradients_in_place(name, bs, filling, monkeypatch):
    monkeypatch.setitem(in_place.LEAST_BYTES, "cpu", 0)
    model, items = keyword_models.task(name, 25)
    cbs = [*filling(), *[ChunkOutputLayer()] * (name != "classification")]
    ours = keyword_models.ours(model, keyword_models.torch_loader(items, bs), cbs).to_sharded()
    reference = keyword_models.reference(model, keyword_models.torch_loader(items, 6 * WORLD))
    train(ours, reference)
    assert error(ours, reference, model) < EXACT_FLOAT32
    expected = reference.model(keyword_models.collate(items)).item()
    assert ours.recorder.values[-1][1] == pytest.approx(expected, rel=1e-5)


@fillings
def test_metrics_count_each_token_once(bs, filling):
    model, items = keyword_models.task("causal", 25)
    batch, metrics = keyword_models.collate(items), [accuracy, F1Score(average="micro")]
    rows = [{name: each[index] for name, each in batch.items()} for index in range(25)]  # of one width, to be gathered
    ours = keyword_models.ours(model, keyword_models.torch_loader(rows, bs), filling(), metrics=metrics).to_sharded()
    guesses, labels = model(**batch).logits[:, :-1].argmax(-1), batch["labels"][:, 1:]
    assert list(ours.validate()[1:]) == pytest.approx([(guesses == labels)[labels >= 0].float().mean().item()] * 2)


@fillings
def test_chunks_for_a_loss_outside_the_model_with_a_callback_that_reads_the_logits(bs, filling):
    model, data = nn.Sequential(nn.Linear(5, 7), Block(7), Block(7), nn.Linear(7, 3)).double(), classes(24)
    ours, reference = pair(model, data, F.cross_entropy, bs, [*filling(), ChunkOutputLayer()])
    train(ours, reference)
    assert_exact(ours, reference, model)
    watch, expected = Watch("after_batch", lambda learn: learn.pred.detach().clone() + 0), reference.model(data[0])
    said(ours.fit, 1, cbs=watch)
    torch.testing.assert_close(watch.seen[0], expected[: 6 * WORLD].view(-1, WORLD, bs, 3)[:, RANK].flatten(0, 1))


@fillings
def test_an_overflow_on_one_process_skips_the_window_on_all(bs, filling):
    model, (x, y), window = Net().float(), classes(), 6 * WORLD
    x, precision = x.float(), partial(CpuMixedPrecision, torch.float16, init_scale=64.0)
    x[2, 0] = 1e6  # not one of the first, which are repeated to fill the last batch
    ours = learner(model, (x, y), bs, F.cross_entropy, [*filling(), precision()]).to_sharded()
    reference = learner(model, (x[window:], y[window:]), window, F.cross_entropy, [precision()])
    train(ours, reference, lambda learn: learn.fit(1))
    assert error(ours, reference, model) < 5e-3 and ours.scaler.get_scale() == 32


@fillings
def test_one_process_calls_the_model_or_cancels_an_update(bs, filling):
    def predict(callback):
        with torch.no_grad():
            callback.learn.model(callback.learn.xb[0][:1])

    model, data = Net(), classes(36)
    own = [RaiseAt("after_pred", 1, CancelBatchException), Callback(before_batch=predict)] * (RANK == WORLD - 1)
    ours = learner(model, data, bs, F.cross_entropy, [*filling(), *own]).to_sharded()
    reference = learner(model, tuple(each[6 * WORLD :] for each in data), 6 * WORLD, F.cross_entropy)
    train(ours, reference, lambda learn: learn.fit(1))
    assert error(ours, reference, model) < EXACT


@pytest.mark.parametrize("event", ["after_pred", "before_step"])
def test_a_fit_after_an_interrupt(event):
    ours, reference = pair(model := Net(), classes(), F.cross_entropy, 6, [MicroBatch(2)])
    loaders = list(ours.dls.loaders)
    with pytest.raises(KeyboardInterrupt):
        ours.fit(1, cbs=RaiseAt(event, 1, KeyboardInterrupt))
    assert ours.dls.loaders == loaders and not any("forward" in vars(each) for each in ours.model.modules())
    train(ours, reference)
    assert error(ours, reference, model) < EXACT


def test_the_first_processes_weights_count_and_it_alone_prints():
    torch.manual_seed(0)
    first, data = Net(), classes()
    torch.manual_seed(RANK)
    ours = learner(Net(), data, 6, F.cross_entropy, progress=True).to_sharded(blocks="blocks.[01]", offload=True)
    assert any(isinstance(each, ProgressCallback) for each in ours.cbs) == (RANK == 0)
    train(ours, reference := learner(first, data, 6 * WORLD, F.cross_entropy))
    assert_exact(ours, reference, first)


@pytest.mark.parametrize("kind", ["torch", "torch, dropping", "list", "stream", "workers"])
def test_loaders(kind):
    model, data = Net(), classes(43)
    items, cbs = list(zip(*data, strict=True)), [UpdatesPerEpoch(2)] * (kind == "stream")
    make = {
        "torch": partial(torch.utils.data.DataLoader, items, collate_fn=lambda own: [*map(torch.stack, zip(*own))]),  # noqa: B905
        "torch, dropping": partial(torch.utils.data.DataLoader, items, drop_last=True),
        "list": lambda bs: list(loader(data, bs)),
        "stream": partial(torch.utils.data.DataLoader, Stream(items)),
        "workers": partial(DataLoader, items, num_workers=1),
    }[kind]
    ours, reference = pair(model, data, F.cross_entropy, 6, [MicroBatch(2)], lambda: copy.deepcopy(cbs))
    ours.dls.train, reference.dls.train = make(6), make(6 * WORLD)
    train(ours, reference)
    assert_exact(ours, reference, model)


@pytest.mark.skipif(WORLD == 1, reason="one process has the whole batch")
@fillings
@pytest.mark.parametrize("layer", [nn.Softmax(0), nn.BatchNorm1d(14)], ids=["softmax", "batchnorm"])
def test_samples_that_meet_are_refused_and_the_advice_works(layer, bs, filling):
    model = Net()
    model.blocks[0].up = nn.Sequential(nn.Linear(7, 14), layer).double()
    ours, _ = pair(model, classes(36), F.cross_entropy, bs, filling())
    with pytest.raises(ValueError, match=r"use one process.*exact=False"):
        ours.fit(1)
    assert torch.equal(weights(ours.model), weights(model))
    ours, _ = pair(model, classes(36), F.cross_entropy, 6, [MicroBatch(3, exact=False)])
    said(ours.fit, 1)
    assert not torch.equal(weights(ours.model), weights(model))


REFUSED = ["AccumulateBatchNorm", "CheckpointActivations", "GrowNetwork", "GradientNoiseScale", "StepInBackward"]


@pytest.mark.parametrize("name", OURS)
def test_every_callback_works_or_is_refused(name, shared_folder):
    case = Case([name])
    window = 2 * WORLD * case.batches_per_window
    ours = learner(case.model, case.data, 2, F.mse_loss, case.callbacks(window), path=shared_folder).to_sharded()
    if name in REFUSED:
        with refuses("needs the whole model", name):
            ours.fit(1)
        return
    train(ours, reference := learner(case.start, case.data, window, F.mse_loss, case.retrace()))
    assert error(ours, reference, case.start) < EXACT


def test_what_cannot_work_is_refused():
    def new(*cbs, model=None):
        return learner(model or Net(), classes(), 6, F.cross_entropy, cbs)

    for callback, name in [(MicroBatch(), "automatic micro-batch size"), (MicroBatch(2, pad_idx=0), "pad_idx")]:
        with refuses("needs the whole model", name):
            new(callback).to_sharded().fit(1)
    for name in "check_accumulation", "memory_report", "bs_find", "per_sample_grads":
        with refuses("not on shards", name):
            getattr(new().to_sharded(), name)()
    with refuses("needs the whole model", "distrib_ctx"), (ours := new().to_sharded()).distrib_ctx(cpu=True):
        ours.add_cb(type("DistributedTrainer", (Callback,), {})()).fit(1)
    with refuses("cannot shard", "temperature"):
        (ours := new(model=nn.Sequential(Net(), Tempered()))).to_sharded()
    assert not any(isinstance(each, DTensor) for each in ours.model.parameters())
    fully_shard((ours := new(MicroBatch(2))).model.blocks[0], mesh=init_device_mesh("cpu", (WORLD,)))
    with refuses("unsupported", "without a final fully_shard(model),"):
        ours.fit(1)
    (ours := new()).dls.train = torch.utils.data.DataLoader(range(9), batch_sampler=[[0], [1, 2]])
    with refuses("cannot share"):
        ours.to_sharded().fit(1)


@pytest.fixture
def shared_folder(tmp_path):
    dist.broadcast_object_list(paths := [tmp_path], 0)
    yield paths[0]
    dist.barrier()


@pytest.mark.parametrize("name", ["Adam", "ranger", "torch's AdamW"])
def test_files_go_to_and_from_one_plain_process(name, shared_folder):
    def new():
        return pair(model, data, F.cross_entropy, 6, [MicroBatch(2)], opt=OPTIMIZERS[name], path=shared_folder)

    model, data = Net(), classes()
    (ours, reference), (again, plain) = new(), new()
    train(ours, reference)
    ours.save("sharded")
    with alone(), patch("fastai.learner.distrib_barrier"):
        plain.load("sharded", weights_only=False)
        plain.save(f"plain{RANK}")
    again.load(f"plain{RANK}", weights_only=False)
    train(again, reference)
    with alone():
        two_epochs(plain)
    assert max(error(again, reference, model), error(plain, reference, model)) < 1e-8


def test_an_export_is_a_plain_learner_and_training_goes_on(shared_folder):
    model, data = Net(), classes()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    ours, reference = pair(model, data, F.cross_entropy, 6, [], path=shared_folder)
    loaders, ours.dls = ours.dls, Datasets(data[0], splits=RandomSplitter()(data[0])).dataloaders(4)
    ours.export()
    ours.dls = loaders
    train(ours, reference)
    assert_exact(ours, reference, model)
    stored = (shared_folder / "export.pkl").read_bytes()
    assert b"torch.distributed" not in stored and b"fastai_accum" not in stored
    with alone(), patch("fastai.learner.distrib_barrier"):
        opened = load_learner(shared_folder / "export.pkl")
    assert opened.model.blocks[1].up.weight is opened.model.blocks[0].up.weight
    torch.testing.assert_close(opened.model(data[0]), model(data[0]))


@pytest.mark.parametrize("name", ["Adam", "torch's AdamW"])
def test_resuming_bit_for_bit(name, shared_folder):
    def build():
        model = Net()
        model.blocks[0].up = nn.Sequential(nn.Linear(7, 14), nn.Dropout()).double()
        model.first.requires_grad_(False)
        ours = learner(model, data := classes(50), 6, F.cross_entropy, [MicroBatch(2), Resumable("run", 2)])
        ours.dls.train, ours.opt_func = DataLoader(list(zip(*data, strict=True)), 6, shuffle=True), OPTIMIZERS[name]
        return ours.to_sharded()

    unbroken, _ = run(build, two_epochs, shared_folder / "unbroken")
    for stop in 4, 3:
        run(build, two_epochs, shared_folder, stop)
    assert torch.equal(weights(run(build, two_epochs, shared_folder)[0].model), weights(unbroken.model))


class Averaging(Callback):
    "Keeps an average of a sharded weight, and a large tensor that is the same in every process."

    def before_fit(self):
        self.shard, self.whole = self.learn.model.last.weight.detach().clone(), torch.zeros(20_000)

    def after_step(self):
        self.shard.lerp_(self.learn.model.last.weight.detach(), 0.5), self.whole.add_(1)


@pytest.mark.long
def test_a_sharded_fit_is_known_and_skipped_with_its_callbacks_state(shared_folder):
    def build(activation=nn.Tanh):
        model = Net()
        model.blocks[0].up = nn.Sequential(nn.Linear(7, 14), activation()).double()
        cbs = [MicroBatch(2), Resumable("run", 2), Averaging()]
        return learner(model, classes(24 * WORLD), 6, F.cross_entropy, cbs).to_sharded()

    def two_fits(learn):
        learn.fit(1), learn.fit(2)

    unbroken, _ = run(build, two_fits, shared_folder / "unbroken")
    run(build, two_fits, shared_folder, stop=10)
    with refuses("another run", "model (with the saved weights"):
        run(partial(build, nn.ReLU), two_fits, shared_folder)
    for expected in 4, 0:
        ours, updates = run(build, two_fits, shared_folder)
        assert updates == expected and torch.equal(weights(ours.model), weights(unbroken.model))
        assert torch.equal(ours.averaging.shard.full_tensor(), unbroken.averaging.shard.full_tensor())
        assert ours.averaging.whole.unique().tolist() == [8]
    assert (shared_folder / "models/run/fit2-end.pt").stat().st_size < 2 * 80_000


@pytest.mark.long
@pytest.mark.parametrize("kind", ["split", "gathered", "stream"])
def test_resuming_on_the_next_number_of_processes(kind):
    "Each launch takes the run in this folder a little further, and the one with a single process ends it."

    def build(bs=12 // WORLD, is_sharded=True):
        model, items = Net(), list(zip(*(data := classes(103)), strict=True))
        model.first.requires_grad_(False)
        filling, bs = (AccumulateGradients(12), 2) if kind == "gathered" else (MicroBatch(2), bs)
        ours = learner(model, data, bs, F.cross_entropy, [filling, *[UpdatesPerEpoch(5)] * (kind == "stream")], Adam)
        ours.dls.train = DataLoader(Stream(items), bs) if kind == "stream" else DataLoader(items, bs, shuffle=True)
        return ours.add_cb(Resumable("run", 2)).to_sharded() if is_sharded else ours

    if not (folder := os.environ.get("RUN_FOLDER")):
        pytest.skip("it needs several launches")
    (resumed, updates), warnings = said(run, build, two_epochs, f"{folder}/{kind}", 4 if WORLD > 1 else None)
    assert ["another number of processes" in each for each in warnings] == [True] * (WORLD < 3)
    if WORLD == 1:
        unbroken, total = run(partial(build, is_sharded=False), two_epochs, folder)
        assert updates == total - 4
        torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), rtol=1e-8, atol=1e-10)


def profiled_peak(run):
    "The profiler misses what gloo's own threads free. Such a block counts until its place is given out again."
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = traverse_dfs(profile.profiler.kineto_results.experimental_event_tree())
    blocks = {}
    peak = 0
    for event in sorted((each for each in events if each.name == "[memory]"), key=lambda each: each.start_time_ns):
        start, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        if abs(size) >= 1024:
            blocks = {at: own for at, own in blocks.items() if at + own <= start or start + abs(size) <= at}
            blocks |= {start: size} if size > 0 else {}
            peak = max(peak, sum(blocks.values()))
    return peak


def wide():
    return Net(width=256, depth=12).float(), (torch.randn(32 * WORLD, 48, 5), torch.randint(3, (32 * WORLD, 48)))


@pytest.mark.long
def test_to_budget_is_kept_and_its_refusal_tells_the_truth():
    def new():
        return learner(model, data, 16, F.cross_entropy, opt=partial(SGD, mom=0.9))

    def figure(pattern, refusal):
        return read_bytes(re.search(pattern + r" ([\d.]+ \w+)", str(refusal.value))[1])

    model, data = wide()
    with refuses("nothing fits") as refusal:
        new().to_sharded().to_budget("1MB")
    least = torch.tensor(figure("would is", refusal))
    dist.all_reduce(least, dist.ReduceOp.MAX)
    ours = new().to_sharded().to_budget(budget := int(least * 1.08))
    held = sum(each.to_local().nbytes for each in ours.model.parameters())
    assert 1 < ours.micro_batch.micro_size < 16
    assert 0.8 * budget < held + profiled_peak(partial(ours.fit, 1, 1e-3)) <= budget
    with alone():
        (reference := learner(model, data, 16 * WORLD, F.cross_entropy, opt=ours.opt_func)).fit(1, 1e-3)
    assert error(ours, reference, model) < 1e-3


@pytest.mark.long
@pytest.mark.skipif(WORLD != 2, reason="the advice is for two")
def test_the_advice_to_take_more_processes():
    def new(*cbs):
        return learner(model, data, 2, F.cross_entropy, cbs, opt=Adam)

    model, data = Net(width=256, depth=24).float(), (torch.randn(8, 5), torch.randint(3, (8,)))
    with alone(), refuses("nothing fits") as refusal:
        new().to_budget("1MB")
    forecast = read_bytes(re.search(r"on 2 processes, for each, it would be about ([\d.]+ \w+)", str(refusal.value))[1])
    ours = new(MicroBatch(1)).to_sharded()
    held = sum(each.to_local().nbytes for each in ours.model.parameters())
    assert held + profiled_peak(partial(ours.fit, 1)) == pytest.approx(forecast, rel=0.1)
