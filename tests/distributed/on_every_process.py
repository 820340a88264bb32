"""Tests that every process of a gloo group runs in step. `test_distributed.py` launches them.

The reference is plain fastai in one process, on batches that hold every process's part of a window.
"""

import copy
import itertools
import os
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import keyword_models
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fastai.basics import SGD, Callback, CancelBatchException, DataLoader, F1Score, LossMetrics, OptimWrapper, accuracy
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.distributed import DistributedDL
from loss_cases import CASES, COUPLED, PROBLEMS, WEIGHT, info_nce
from pair_cases import OURS, Case
from resuming import assert_same, noisy_mlp, on, run, three_epochs
from streams import Augmented, OneShot, Stream
from support import (
    EXACT,
    EXACT_FLOAT32,
    ClassesFirst,
    CpuMixedPrecision,
    RaiseAt,
    Retrace,
    SkipValidation,
    Trained,
    Watch,
    classes,
    error,
    learner,
    loader,
    mlp,
    padded_tokens,
    randn,
    recorded_losses,
    said,
    weights,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from vision_models import cnn, images
from wording import refuses, warns

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ChunkOutputLayer,
    GradientNoiseScale,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    Resumable,
    RotateLayers,
    TokenNormalize,
    TruncateBPTT,
    UpdatesPerEpoch,
)
from fastai_accum.model import in_place

pytestmark = pytest.mark.long(one_in=13)

if not dist.is_initialized():  # both files may run in one launch
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
RANK, WORLD = dist.get_rank(), dist.get_world_size()


def _broadcast_on_the_cpu(self, indices, rank):
    indices = torch.tensor(indices)
    dist.broadcast(indices, rank)
    return indices.tolist()


DistributedDL._broadcast = _broadcast_on_the_cpu


def alone():
    return patch.dict(os.environ, WORLD_SIZE="0", RANK="0")


def batches_of(data, rows):
    return [tuple(tensor[each] for tensor in data) for each in rows]


def dealt(data, sizes):
    "The rows of each step, by rank, where rank r takes `sizes[r]` samples at a step and some are left over."
    sizes = torch.tensor(sizes[:WORLD])
    steps = torch.arange(len(data[0]) // sizes.sum() * sizes.sum()).split(int(sizes.sum()))
    return [step.split(sizes.tolist()) for step in steps]


def wrapped(model, data, steps, loss, cbs, ddp=None, **options):
    learn = learner(model, batches_of(data, [step[RANK] for step in steps]), None, loss, cbs, **options)
    learn.model = DistributedDataParallel(learn.model, **ddp or {})
    return learn


def reference_for(model, data, steps, per_window, loss, cbs=(), **options):
    windows = [steps[start : start + per_window] for start in range(0, len(steps), per_window)]
    rows = [torch.cat([part for step in window for part in step]) for window in windows]
    return learner(model, batches_of(data, rows), None, loss, cbs, **options)


def train(ours, reference, fit=lambda learn: learn.fit_one_cycle(2, 0.05)):
    fit(ours)
    with alone():
        fit(reference)


def assert_exact(ours, reference, model, tolerance=EXACT):
    assert error(ours, reference, model) < tolerance
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference), rtol=tolerance * 100, atol=0)
    everyones = [None] * WORLD
    dist.all_gather_object(everyones, weights(ours.model))
    assert all(torch.equal(each, everyones[0]) for each in everyones)


FILLINGS = {
    "gathered": ([1, 3, 2], 3, partial(AccumulateGradients, n_batches=3 * WORLD)),
    "split": ([5, 2, 4], 1, partial(MicroBatch, 2)),
}
fillings = pytest.mark.parametrize("sizes, per_window, filling", FILLINGS.values(), ids=FILLINGS)


def pair(model, data, loss, sizes, per_window, cbs, shared=list, **options):
    steps = dealt(data, sizes)
    ours = wrapped(model, data, steps, loss, [*cbs, *shared()], **options)
    options.pop("ddp", None)
    return ours, reference_for(model, data, steps, per_window, loss, shared(), **options)


@fillings
@pytest.mark.parametrize(
    "name", ["plain function", "LabelSmoothing weights", "own sum", "own masked", "own mean and sum, in place"]
)
def test_denominators_are_summed(name, sizes, per_window, filling):
    problem, loss, _ = CASES[name]
    model, data = PROBLEMS[problem]()
    ours, reference = pair(model, data, loss, sizes, per_window, [filling()])
    train(ours, reference)
    assert_exact(ours, reference, model)


@fillings
@pytest.mark.parametrize("idle", [0, 1])
def test_a_process_without_tokens(idle, sizes, per_window, filling):
    model, (x, y) = ClassesFirst(), padded_tokens(shortest=1)
    for step in dealt((x, y), sizes):
        y[step[idle]] = -100
    ours, reference = pair(model, (x, y), F.cross_entropy, sizes, per_window, [filling(), TokenNormalize()])
    train(ours, reference)
    assert_exact(ours, reference, model)
    with alone():
        used = torch.cat([rows for step in dealt((x, y), sizes) for rows in step])
        expected = F.cross_entropy(reference.model(x[used]), y[used]).item()
    assert ours.recorder.values[-1][1] == pytest.approx(expected)


def test_a_window_of_one_batch_each():
    model, data = ClassesFirst(), padded_tokens(shortest=1)
    ours, reference = pair(model, data, F.cross_entropy, [1, 3, 2], 1, [TokenNormalize()])
    train(ours, reference)
    assert_exact(ours, reference, model)


@pytest.mark.parametrize("unit", ["n_samples", "n_tokens"])
def test_sizes_are_global(unit):
    model, data = ClassesFirst(), padded_tokens(60, shortest=1)
    steps, windows, held = dealt(data, [1, 3, 2]), [[]], 0
    for step in steps:
        rows = torch.cat(step)
        windows[-1].append(rows)
        held += len(rows) if unit == "n_samples" else int((data[1][rows] >= 0).sum())
        if held >= 23:
            windows, held = [*windows, []], 0
    ours = wrapped(model, data, steps, F.cross_entropy, [AccumulateGradients(**{unit: 23})])
    reference = learner(model, batches_of(data, [torch.cat(rows) for rows in windows if rows]), None, F.cross_entropy)
    train(ours, reference, lambda learn: learn.fit(2))
    assert_exact(ours, reference, model)


def counting(learn):
    calls = []
    learn.model.register_comm_hook(None, lambda group, bucket: calls.append(1) or allreduce_hook(group, bucket))
    return calls


@fillings
@pytest.mark.parametrize("ddp", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_one_all_reduce_per_update_replays_included(ddp, sizes, per_window, filling):
    model, loss = mlp(), CASES["LabelSmoothing weights"][1]
    ours, reference = pair(model, classes(), loss, sizes, per_window, [filling()], ddp=ddp)
    calls = counting(ours)
    train(ours, reference)
    assert_exact(ours, reference, model)
    assert len(calls) == len(reference.recorder.losses)


@fillings
def test_a_gradient_that_fills_several_buckets(sizes, per_window, filling):
    model, loss = blocks(), nn.CrossEntropyLoss(weight=WEIGHT)
    ours, reference = pair(model, classes(), loss, sizes, per_window, [filling()], ddp={"bucket_cap_mb": 1e-4})
    train(ours, reference)
    assert_exact(ours, reference, model)


class Reentrant(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


@fillings
def test_a_backward_pass_within_the_backward_pass(sizes, per_window, filling):
    model = Reentrant(mlp(5), mlp())
    ours, reference = pair(model, classes(), F.cross_entropy, sizes, per_window, [filling()])
    train(ours, reference)
    assert_exact(ours, reference, model)


@fillings
def test_without_exactness_batchnorms_buffers_are_still_those_of_the_first_process(sizes, per_window, filling):
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
    ours, _ = pair(model, classes(48), F.cross_entropy, [4] * 3, per_window, [filling(exact=False)])
    said(ours.fit, 2)
    everyones = [None] * WORLD
    dist.all_gather_object(everyones, ours.model.state_dict())
    torch.testing.assert_close(everyones[0], everyones[-1], rtol=0, atol=0)


def test_the_wrapper_keeps_its_settings_and_hooks():
    settings = {"bucket_cap_mb": 3, "static_graph": True, "broadcast_buffers": False}
    ours, _ = pair(blocks(), classes(), F.cross_entropy, [2] * 3, 1, [RotateLayers(0.5, layers="[0-3]")], ddp=settings)
    wrapper, calls = ours.model, []
    wrapper.register_forward_hook(lambda *_: calls.append(None))
    ours.fit(1)
    assert ours.model is wrapper and len(calls) >= len(ours.dls.train) + len(ours.dls.valid) and not wrapper.training
    assert (wrapper.bucket_bytes_cap, wrapper.static_graph, wrapper.broadcast_buffers) == (
        3 * 2**20,
        True,
        False,
    )


def test_a_torch_that_hides_its_communication_hooks_is_refused():
    ours, _ = pair(model := mlp(), classes(), F.cross_entropy, [2] * 3, 1, [MicroBatch(1)])
    del ours.model._comm_hooks
    with refuses("unknown hooks"):
        ours.fit(1)
    assert torch.equal(weights(ours.model), weights(model))


def sharded_steps(samples, bs, drop_last):
    "The rows that fastai's distributed loader gives each rank at each step, less its repeats."
    share = -(-samples // WORLD)
    shards = [torch.arange(rank * share, (rank + 1) * share).split(bs) for rank in range(WORLD)]
    steps = [step for step in zip(*shards, strict=True) if len(step[0]) == bs or not drop_last]
    return [[rows[rows < samples] for rows in step] for step in steps]


def in_distrib_ctx(model, data, bs, loss, cbs, per_window, drop_last=False, **options):
    dl = DataLoader(list(zip(*data, strict=True)), bs=bs, drop_last=drop_last)
    ours = learner(model, dl, None, loss, cbs, **options)
    reference = reference_for(model, data, sharded_steps(len(data[0]), bs, drop_last), per_window, loss)
    with ours.distrib_ctx(cpu=True):
        train(ours, reference)
    assert type(ours.model) is type(model)
    return ours, reference


# At 25 and 37 samples, the last process's last batch is nothing but repeats.
@pytest.mark.parametrize("samples, drop_last", [(25, False), (29, False), (37, False), (30, True)])
@pytest.mark.parametrize("bs, per_window", [(2, 3), (6, 1)])
def test_distrib_ctx_with_repeats_and_a_short_last_window(bs, per_window, samples, drop_last):
    model, loss = mlp(), nn.CrossEntropyLoss(weight=WEIGHT)
    filling = AccumulateGradients(6 * WORLD) if per_window > 1 else MicroBatch(2)
    ours, reference = in_distrib_ctx(
        model, classes(samples), bs, loss, [filling], per_window, drop_last, metrics=accuracy
    )
    assert_exact(ours, reference, model)


@pytest.mark.parametrize("name", OURS)
def test_every_callback_under_distrib_ctx(name):
    case, steps = Case([name]), sharded_steps(24, 2, False)
    ours = learner(case.model, case.data, 2, F.mse_loss, case.callbacks(2 * WORLD * case.batches_per_window))
    reference = reference_for(case.start, case.data, steps, case.batches_per_window, F.mse_loss, case.retrace())
    with ours.distrib_ctx(cpu=True):
        if name == "StepInBackward":
            with refuses("needs the whole gradient", "several processes"):
                ours.fit(1)
            return
        train(ours, reference)
    assert error(ours, reference, case.start) < EXACT


class Reporting(nn.Module):
    def forward(self, pred, y):
        self.size = pred.abs().mean()
        return F.cross_entropy(pred, y)


@pytest.mark.parametrize("samples", [25, 29, 31])
@pytest.mark.parametrize("bs, filling", [(2, lambda: AccumulateGradients(6 * WORLD)), (6, lambda: MicroBatch(2))])
def test_validation_leaves_out_the_repeats(bs, filling, samples):
    def metrics():
        return [accuracy, F1Score(average="macro"), *LossMetrics("size")]

    data = classes(samples)
    ours = learner(mlp(), data, bs, Reporting(), [filling()], metrics=metrics())
    with ours.distrib_ctx(cpu=True):
        ours.fit(1)
        found, predictions = [ours.recorder.values[0][1:], ours.validate()], ours.get_preds(reorder=False)[0]
    with alone():
        expected = learner(ours.model, data, samples, Reporting(), metrics=metrics()).validate()
    assert list(map(list, found)) == [pytest.approx(list(expected))] * 2 and len(predictions) == samples


def test_training_metrics_do_not_wait_for_a_process_with_repeats():
    ours = learner(mlp(), classes(25), 2, F.cross_entropy, [AccumulateGradients(6 * WORLD)], metrics=accuracy)
    ours.recorder.train_metrics = True
    with ours.distrib_ctx(cpu=True):
        ours.fit(1)
    assert 0 < ours.recorder.values[0][1] < 1


@pytest.mark.parametrize("name", ["dice", "info_nce", "rmse"])
@pytest.mark.parametrize("sizes", [[5, 2, 4], [1, 1, 1], [2, 2, 2]])
def test_a_coupled_loss_sees_every_process(name, sizes):
    problem, loss = COUPLED[name]
    model, data = PROBLEMS[problem]()
    ours, reference = pair(model, [tensor[:22] for tensor in data], loss, sizes, 1, [MicroBatch(2)])
    train(ours, reference)
    assert_exact(ours, reference, model)


@pytest.mark.parametrize("loss", [COUPLED["rmse"][1], F.mse_loss], ids=["coupled", "mean"])
def test_batchnorm_with_an_empty_process(loss):
    model, data = cnn(), (images(13)[0], randn(13, 3))
    del model[-2]  # the reference's last batch has one sample, too few for BatchNorm1d
    cbs, bs = [MicroBatch(2), AccumulateBatchNorm(exact=True)], 6 if WORLD == 2 else 4
    ours, reference = in_distrib_ctx(model, data, bs, loss, cbs, 1)
    assert_exact(ours, reference, model, 1e-8)


@fillings
@pytest.mark.parametrize("name", ["own unseen sum", "own masked by item", "own sum by len"])
def test_a_window_is_proved_or_checked_over_all_processes(name, sizes, per_window, filling):
    problem, loss, _ = CASES[name]
    model, data = PROBLEMS[problem]()
    ours, reference = pair(model, data, loss, sizes, per_window, [filling()])
    train(ours, reference)
    assert_exact(ours, reference, model)


@pytest.mark.parametrize("per_window", [1, 2])
def test_a_coupled_loss_sees_every_process_when_batches_are_gathered(per_window):
    model, data = PROBLEMS["real"]()
    cbs = [AccumulateGradients(n_batches=per_window * WORLD)]
    ours, reference = pair(model, data, info_nce, [2, 2, 2], per_window, cbs)
    train(ours, reference)
    assert_exact(ours, reference, model)


class WithTokenLoss(ClassesFirst):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(pred := super().forward(x), y), "pred": pred}


def test_a_models_scalar_and_a_callbacks_inputs_are_joined_over_all_processes():
    def add(callback):
        learn = callback.learn
        learn.loss_grad = learn.loss_grad + (learn.pred["pred"] * learn.xb[0][..., 0].unsqueeze(1)).std()

    model, (x, y) = WithTokenLoss(), padded_tokens(shortest=1)
    loss, shared = lambda output, y: output["loss"].sqrt(), lambda: [Callback(before_backward=add)]
    ours, reference = pair(model, (x, y, y), loss, [5, 2, 4], 1, [MicroBatch(2)], shared, n_inp=2)
    train(ours, reference)
    assert_exact(ours, reference, model)


def test_named_modules_with_a_coupled_loss():
    model, data = PROBLEMS["real"]()
    ours, reference = pair(model, data, info_nce, [5, 2, 4], 1, [MicroBatch(2, modules="0.0")])
    train(ours, reference)
    assert_exact(ours, reference, model)


class SampledContrast(nn.Module):
    "Holds a parameter, and draws random numbers."

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, pred, y):
        return info_nce(pred * self.temperature, y + 0.1 * torch.randn_like(y))


def test_a_whole_loss_with_a_parameter_and_random_draws():
    model, data = PROBLEMS["real"]()
    ours, reference = pair(model, data, SampledContrast(), [5, 2, 4], 1, [MicroBatch(2, whole_loss=True)])
    for learn, seed in (ours, RANK), (reference, 0):
        learn.splitter = lambda model, learn=learn: [*model.parameters(), learn.loss_func.temperature]
        torch.manual_seed(seed)
        with alone() if learn is reference else patch.dict(os.environ):
            learn.fit(1)
    assert_exact(ours, reference, model)
    torch.testing.assert_close(ours.loss_func.temperature, reference.loss_func.temperature)


@fillings
def test_exact_batchnorm_over_all_processes(sizes, per_window, filling):
    model = cnn()
    ours, reference = pair(model, images(24), F.cross_entropy, sizes, per_window, [filling()])
    train(ours, reference, lambda learn: learn.fit(1))
    assert_exact(ours, reference, model)
    torch.testing.assert_close(ours.model.module.state_dict(), reference.model.state_dict())


def test_sliding_batchnorm_moves_running_statistics_by_all_processes():
    model, data = nn.Sequential(nn.BatchNorm1d(5), mlp()).double(), classes(41)
    ours, reference = in_distrib_ctx(
        model, data, 2, F.cross_entropy, [AccumulateGradients(6 * WORLD), AccumulateBatchNorm()], 3
    )
    torch.testing.assert_close(dict(ours.model.named_buffers()), dict(reference.model.named_buffers()))
    assert type(ours.model[0]) is nn.BatchNorm1d


@pytest.mark.long
@pytest.mark.parametrize("is_general", [False, True])
def test_sliding_batchnorm_comes_to_the_windows_gradient_when_nothing_changes(is_general):
    "Every micro-batch is the same, and so is every window, so the priors become the window's own numbers."
    model, data = cnn(), tuple(each.repeat(2 * WORLD, *[1] * (each.ndim - 1)) for each in images(4))
    gradients = lambda: [Watch("before_step", lambda learn: learn.opt.param_lists[0][0].grad.clone())]  # noqa: E731
    cbs = [MicroBatch(4, whole_loss=is_general), AccumulateBatchNorm()]
    ours, reference = pair(model, data, F.cross_entropy, [8] * WORLD, 1, cbs, gradients)
    train(ours, reference, lambda learn: learn.fit(30, 0.0, cbs=SkipValidation()))
    assert (ours.watch.seen[-1] - reference.watch.seen[-1]).norm() < 0.01 * reference.watch.seen[-1].norm()


@pytest.mark.parametrize("bs, per_window", [(2, 2), (4, 1)])
def test_batchnorm_is_exact_under_distrib_ctx_with_nothing_added(bs, per_window):
    filling = AccumulateGradients(4 * WORLD) if per_window > 1 else MicroBatch(2)
    ours, reference = in_distrib_ctx(model := cnn(), images(24), bs, F.cross_entropy, [filling], per_window)
    assert_exact(ours, reference, model, 1e-8)
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())


@pytest.mark.parametrize("loss", [F.mse_loss, info_nce])
def test_one_process_running_out_of_memory_goes_smaller(loss):
    model, data = mlp(), (randn(96, 5), randn(96, 3))
    ours, reference = pair(model, data, loss, [8, 8, 8], 1, [MicroBatch()])

    def limit(_, xb):
        if RANK == 1 and len(xb[0]) > 3:
            raise torch.OutOfMemoryError("out of memory")

    ours.model.module.register_forward_pre_hook(limit)
    train(ours, reference)
    assert_exact(ours, reference, model)
    assert (ours.micro_batch.micro_size <= 3) == (RANK == 1)


def test_each_process_keeps_to_its_own_memory():
    model, data = ClassesFirst(), padded_tokens(40, length=400)
    ours, reference = pair(model, data, F.cross_entropy, [10] * 3, 1, [MicroBatch(memory="900kB" if RANK else "1GB")])
    train(ours, reference)
    assert_exact(ours, reference, model)
    assert (ours.micro_batch.micro_size < 10) == (RANK > 0)


def test_to_budget_on_every_process():
    model, data = ClassesFirst(), padded_tokens(40, length=400)
    ours, reference = pair(model, data, F.cross_entropy, [10, 10, 10, 10], 1, [])
    train(ours.to_budget("1GB" if RANK else "900kB"), reference)
    assert_exact(ours, reference, model)
    assert ours.micro_batch.micro_size < 10


def blocks():
    body = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*body, nn.Linear(5, 3)).double()


@fillings
def test_the_processes_rotate_alike_and_reduce_only_what_trains(sizes, per_window, filling):
    model, data, trained, sent = blocks(), classes(), Trained(), []
    steps = dealt(data, sizes)
    ours = wrapped(
        model, data, steps, F.cross_entropy, [filling(), RotateLayers(0.25, layers="[0-3]", seed=RANK), trained]
    )
    ours.model.register_comm_hook(
        None, lambda group, bucket: sent.append(bucket.buffer().numel()) or allreduce_hook(group, bucket)
    )
    reference = reference_for(model, data, steps, per_window, F.cross_entropy, [Retrace(trained)])
    train(ours, reference)
    assert_exact(ours, reference, model)
    assert sent == [30 + 18] * len(reference.recorder.losses)
    ours.remove_cbs([RotateLayers, MicroBatch, AccumulateGradients]).fit(1)  # the wrapper covers everything again
    assert sent[-1] == 4 * 30 + 18


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("by_fastai", [True, False])
def test_a_grown_model_has_the_first_processes_new_weights(by_fastai, in_place):
    def new_block(seed):
        torch.manual_seed(seed)
        return IdentityBlock(nn.Linear(5, 5)).double()

    def grow(model):
        return model.append(new_block(RANK)) and None if in_place else nn.Sequential(*model, new_block(RANK))

    model, data, trained = blocks()[:2], (randn(36, 5), randn(36, 5)), Trained()
    grown, cbs = (
        nn.Sequential(*model, new_block(0)),
        [AccumulateGradients(4 * WORLD), GrowNetwork(grow, 2, warmup=2), trained],
    )
    steps = sharded_steps(36, 2, False)
    reference = reference_for(grown, data, steps, 2, F.mse_loss, [Retrace(trained)])
    if by_fastai:
        ours = learner(model, data, 2, F.mse_loss, cbs)
        with ours.distrib_ctx(cpu=True):
            train(ours, reference)
    else:
        train(ours := wrapped(model, data, steps, F.mse_loss, cbs), reference)
    assert_exact(ours, reference, grown)


class Routed(nn.Module):
    "One branch is used by the first process's samples only, and one by nobody's."

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = mlp(), mlp(), mlp()
        self.embed = nn.Embedding(2, 3, sparse=True).double()

    def forward(self, x):
        is_rare = x[:, :1] > 5
        return self.common(x) + (is_rare * (self.rare(x) + self.embed(is_rare[:, 0].long())) if is_rare.any() else 0)


@pytest.mark.parametrize("sparse", [False, True])
def test_parameters_that_some_processes_or_all_leave_unused(sparse):
    model, (x, y) = Routed(), classes()
    model.embed.weight.requires_grad_(sparse)
    x[0, 0], options = 6, {"opt": SGD} if sparse else {"wd": 0.1}
    ours, reference = pair(
        model, (x, y), F.cross_entropy, [1, 3, 2], 2, [AccumulateGradients(n_batches=2 * WORLD)], **options
    )
    train(ours, reference)
    assert_exact(ours, reference, model)


def test_a_parameter_that_only_a_repeated_sample_uses_stays_as_it_is():
    model, (x, y) = Routed(), classes(25)
    model.embed.requires_grad_(False)
    x[0, 0], options = 6, {"opt": partial(OptimWrapper, opt=torch.optim.AdamW), "wd": 0.1}
    ours = learner(model, (x, y), 4, F.cross_entropy, [MicroBatch(2)], **options)
    reference = reference_for(model, (x, y), sharded_steps(25, 4, False), 1, F.cross_entropy, **options)
    with ours.distrib_ctx(cpu=True):
        train(ours, reference)
    assert_exact(ours, reference, model)


@fillings
@pytest.mark.parametrize("event", ["before_batch", "after_pred"])
def test_an_update_that_one_process_cancels_is_skipped_by_all(event, sizes, per_window, filling):
    model, data = mlp(), classes()
    steps = dealt(data, sizes)
    ours = wrapped(
        model, data, steps, F.cross_entropy, [filling(), *[RaiseAt(event, 1, CancelBatchException)] * (RANK == 1)]
    )
    reference = reference_for(model, data, steps[per_window:], per_window, F.cross_entropy)
    train(ours, reference, lambda learn: learn.fit(1))
    assert error(ours, reference, model) < EXACT


@fillings
def test_an_overflow_on_one_process_skips_the_window_on_all(sizes, per_window, filling):
    model, (x, y) = mlp().float(), classes()
    x, steps = x.float(), dealt((x, y), sizes)
    x[steps[0][1][0], 0] = 1e6
    precision = partial(CpuMixedPrecision, torch.float16, init_scale=64.0)
    ours = wrapped(model, (x, y), steps, F.cross_entropy, [filling(), precision()])
    reference = reference_for(model, (x, y), steps[per_window:], per_window, F.cross_entropy, [precision()])
    train(ours, reference, lambda learn: learn.fit(1))
    assert error(ours, reference, model) < 5e-3 and ours.scaler.get_scale() == 32


def test_nan_on_one_process_stops_all():
    x, y = classes()
    x[1], steps = torch.nan, Watch("after_step")
    ours, _ = pair(
        mlp(), (x, y), F.cross_entropy, [1, 3, 2], 3, [FILLINGS["gathered"][2](), TerminateOnNaNCallback(), steps]
    )
    ours.fit(2)
    assert len(steps.seen) == 1


@pytest.mark.long
def test_checkpoints_truncation_and_compile():
    model, data = blocks(), (randn(24, 6, 5), randn(24, 6, 3))
    cbs = [AccumulateGradients(n_batches=2 * WORLD), CheckpointActivations("[01]"), TruncateBPTT(4)]
    ours, reference = pair(model, data, F.mse_loss, [1, 3, 2], 2, cbs)
    train(ours, reference)
    assert_exact(ours, reference, model)
    ours, reference = pair(model, data, F.mse_loss, [1, 3, 2], 2, [AccumulateGradients(n_batches=2 * WORLD)])
    ours.model = torch.compile(ours.model, backend="eager")
    train(ours, reference)
    assert_exact(ours, reference, model)


def test_the_noise_scale_is_that_of_one_process_with_the_same_micro_batches():
    model, data, scales = mlp(), classes(48), []
    ours, _ = pair(model, data, F.cross_entropy, [2] * 3, 2, [AccumulateGradients(4 * WORLD), GradientNoiseScale()])
    single = learner(model, data, 2, F.cross_entropy, [AccumulateGradients(4 * WORLD), GradientNoiseScale()])
    train(ours, single)
    scales = [learn.gradient_noise_scale.noise_scales for learn in (ours, single)]
    assert scales[0] == pytest.approx(scales[1]) and len(scales[0]) == 96 // (4 * WORLD)


def test_reports_run_on_one_process_without_waiting():
    ours, _ = pair(mlp(), classes(), F.cross_entropy, [2] * 3, 2, [AccumulateGradients(4 * WORLD)])
    if RANK == 1:
        assert ours.check_accumulation().exact and ours.memory_report(forecasts=False).peak > 0
    dist.barrier()


def test_an_interrupt_unwraps_the_model_and_the_loaders():
    ours = learner(mlp(), classes(), 2, F.cross_entropy, [AccumulateGradients(4 * WORLD)])
    model, loaders = ours.model, list(ours.dls.loaders)
    with pytest.raises(KeyboardInterrupt), ours.distrib_ctx(cpu=True):
        ours.fit(1, cbs=RaiseAt("after_backward", 3, KeyboardInterrupt))
    assert ours.model is model and ours.dls.loaders == loaders


@pytest.mark.long
def test_resuming_from_the_first_processes_file(tmp_path):
    def new_learner():
        cbs = [
            AccumulateGradients(n_batches=3 * WORLD),
            AccumulateBatchNorm(),
            RotateLayers(0.6, layers="[03]", seed=RANK),
        ]
        torch.manual_seed(0)
        return pair(cnn(), images(), F.cross_entropy, [2] * 3, 3, cbs)[0]

    unbroken, resumed, saved = new_learner(), new_learner(), [None]

    def save(_):
        saved[0] = saved[0] or copy.deepcopy((unbroken.model.state_dict(), unbroken.opt.state_dict()))

    with warns("layer above fraction"):
        unbroken.fit(2, cbs=Callback(after_epoch=save))
        dist.broadcast_object_list(saved, 0)
        resumed.create_opt()
        resumed.model.load_state_dict(saved[0][0])
        resumed.opt.load_state_dict(saved[0][1])
        resumed.fit(2, start_epoch=1)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=1e-10, atol=1e-12)


def test_bad_sizes_and_loaders_are_refused_on_every_process():
    ours = learner(mlp(), classes(), 4, F.cross_entropy, [AccumulateGradients(4)])
    with refuses("window below all batches", WORLD), ours.distrib_ctx(cpu=True):
        ours.fit(1)
    ours = learner(mlp(), classes(8 + 4 * RANK), 4, F.cross_entropy, [MicroBatch(2)])
    ours.model = DistributedDataParallel(ours.model)
    with refuses("uneven loaders"):
        ours.fit(1)


@fillings
def test_spectral_norm_moves_once_and_samples_that_meet_are_refused(sizes, per_window, filling):
    model, data = mlp(), classes(48)
    nn.utils.spectral_norm(model[0])
    ours, reference = pair(model, data, F.cross_entropy, sizes, per_window, [filling()])
    train(ours, reference)
    assert error(ours, reference, model) < EXACT
    model = nn.Sequential(mlp(), nn.Softmax(0))
    ours, _ = pair(model, data, F.cross_entropy, sizes, per_window, [filling()])
    with pytest.raises(ValueError, match=r"use one process.*exact=False"):
        ours.fit(1)
    assert torch.equal(weights(ours.model), weights(model))
    ours, _ = pair(model, data, F.cross_entropy, sizes, per_window, [filling(exact=False)])
    said(ours.fit, 1)
    assert not torch.equal(weights(ours.model), weights(model))


@pytest.mark.parametrize("options", [{"size": 8}, {"size": 1, "modules": "0"}])
def test_samples_that_meet_are_refused_where_the_whole_model_is_not_split(options):
    model = nn.Sequential(mlp(), nn.Softmax(0))
    ours, _ = pair(model, classes(), F.cross_entropy, [2] * 3, 1, [MicroBatch(**options)])
    with pytest.raises(ValueError, match="use one process"):
        ours.fit(1)
    assert torch.equal(weights(ours.model), weights(model))


@pytest.mark.long
@fillings
@pytest.mark.parametrize("name", ["causal", "LoRA", "classification"])
def test_hf_learner_with_chunks_and_gradients_in_place(name, sizes, per_window, filling, monkeypatch):
    monkeypatch.setitem(in_place.LEAST_BYTES, "cpu", 0)
    model, items = keyword_models.task(name, 36)
    steps = dealt([items], sizes)
    windows = [steps[start : start + per_window] for start in range(0, len(steps), per_window)]

    def batch(parts):
        return keyword_models.collate([items[row] for row in torch.cat(parts)])

    cbs = [filling(), *[ChunkOutputLayer()] * (name != "classification")]
    ours = keyword_models.ours(model, [batch([step[RANK]]) for step in steps], cbs)
    ours.model = DistributedDataParallel(ours.model)
    reference = keyword_models.reference(model, [batch([part for step in each for part in step]) for each in windows])
    train(ours, reference)
    assert error(ours, reference, model) < EXACT_FLOAT32


def test_hf_learner_shards_a_torch_loader_under_distrib_ctx():
    model, items = keyword_models.task("causal", 12 * WORLD)
    ours = keyword_models.ours(model, keyword_models.torch_loader(items, 4), [MicroBatch(2), ChunkOutputLayer()])
    rows = [torch.cat(step) for step in sharded_steps(len(items), 4, False)]
    reference = keyword_models.reference(model, [keyword_models.collate([items[row] for row in each]) for each in rows])
    with ours.distrib_ctx(cpu=True):
        train(ours, reference)
    assert error(ours, reference, model) < EXACT_FLOAT32
    expected = ours.model(**keyword_models.collate(items)).loss.item()
    assert ours.recorder.values[-1][1] == pytest.approx(expected, rel=1e-5)


# Long runs


def round_by_round(data, bs, per_window, updates):
    "The large batches that the processes' rounds of a stream make, going round it."
    return list(itertools.islice(itertools.cycle(loader(data, bs * WORLD * per_window)), updates))


@pytest.mark.parametrize("samples", [24, 25, 31])
@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("bs, per_window", [(1, 3), (4, 1)])
def test_distrib_ctx_shares_out_a_stream(bs, per_window, make, samples):
    model, data, loss = mlp(), classes(samples), nn.CrossEntropyLoss(weight=WEIGHT)
    filling = AccumulateGradients(3 * WORLD) if per_window > 1 else MicroBatch(3)
    ours = learner(model, data, 4, loss, [filling, UpdatesPerEpoch(3)], progress=True)
    ours.dls.train = make(Stream(list(zip(*data, strict=True))), bs)
    reference = learner(model, round_by_round(data, bs, per_window, 9), None, loss)
    with ours.distrib_ctx(cpu=True):
        ours.fit(2), ours.fit(1)
    with alone():
        reference.fit(1)
    assert error(ours, reference, model) < EXACT


def test_distrib_ctx_says_when_the_streams_differ():
    ours = learner(mlp(), data := classes(24), 4, F.cross_entropy, [UpdatesPerEpoch(2)])
    ours.dls.train = DataLoader(Stream(list(zip(*data, strict=True))[RANK::WORLD]), 4)
    with warns("own streams"), ours.distrib_ctx(cpu=True):
        ours.fit(1)


@pytest.mark.parametrize("filling", [lambda: AccumulateGradients(n_batches=WORLD), lambda: MicroBatch(1)])
def test_streams_of_different_lengths_are_trained_to_their_ends(filling):
    model, data, counts = mlp(), classes(30), [9, 4, 0][:WORLD]
    rows = [torch.arange(10 * rank, 10 * rank + count) for rank, count in enumerate(counts)]
    ours = learner(model, data, 4, F.cross_entropy, [filling(), UpdatesPerEpoch(3)])
    ours.model = DistributedDataParallel(ours.model)
    ours.dls.train = DataLoader(OneShot(zip(*(part[rows[RANK]] for part in data), strict=True)), 2)
    windows = [torch.cat([each[start : start + 2] for each in rows]) for start in range(0, 9, 2)]
    reference = learner(model, batches_of(data, windows), None, F.cross_entropy)
    with warns("data ran dry", 5):
        ours.fit(4)
    with alone():
        reference.fit(1)
    assert error(ours, reference, model) < EXACT


@pytest.fixture
def shared_folder(tmp_path):
    dist.broadcast_object_list(paths := [tmp_path], 0)
    yield paths[0]
    dist.barrier()


def test_under_distrib_ctx_the_processes_must_hold_the_same_samples():
    data = tuple(each.roll(RANK, 0) for each in classes())
    ours = learner(mlp(), data, 2, F.cross_entropy, [AccumulateGradients(4 * WORLD)])
    with refuses("other samples", "training"), ours.distrib_ctx(cpu=True):
        ours.fit(1)


def test_a_loss_starts_from_the_first_processes_weights():
    class Projected(nn.Linear):
        def forward(self, pred, y):
            return F.cross_entropy(super().forward(pred), y)

    model, data, loss = mlp(), classes(36), Projected(3, 3).double()
    steps = dealt(data, [2] * WORLD)
    ours, reference = wrapped(model, data, steps, loss, [MicroBatch(1)]), reference_for(model, data, steps, 1, loss)
    ours.loss_func.weight.data += RANK
    for learn in ours, reference:
        learn.splitter = lambda model, learn=learn: [*model.parameters(), *learn.loss_func.parameters()]
    train(ours, reference)
    assert_exact(ours, reference, model)


@pytest.mark.parametrize("is_stream", [False, True])
def test_resuming_under_distrib_ctx(is_stream, shared_folder):
    def build():
        items = list(zip(*(data := classes(50)), strict=True))
        dl = DataLoader(Stream(items), 2) if is_stream else DataLoader(Augmented(items), 2, shuffle=True)
        cbs = [AccumulateGradients(4 * WORLD), Resumable("run", 2), *[UpdatesPerEpoch(5)] * is_stream]
        return on(dl, noisy_mlp(), data, cbs)

    def fit(learn):
        torch.manual_seed(RANK)
        with learn.distrib_ctx(cpu=True):
            learn.fit_one_cycle(2, 0.02), learn.fit(1, 0.01)

    unbroken, _ = run(build, fit, shared_folder / "unbroken")
    for stop in 4, 6, 6:
        run(build, fit, shared_folder, stop)
    assert_same(run(build, fit, shared_folder)[0], unbroken)


@pytest.mark.long
@pytest.mark.parametrize("damaged", ["__1_0.distcp", ".metadata"])
def test_a_damaged_part_of_a_checkpoint(damaged, shared_folder):
    def build():
        data = classes(48)
        return wrapped(noisy_mlp(), data, dealt(data, [2] * WORLD), F.cross_entropy, [Resumable("run", 2)])

    unbroken, _ = run(build, three_epochs, shared_folder / "unbroken")
    run(build, three_epochs, shared_folder, stop=6)
    if not RANK:
        (shared_folder / "models/run/fit1-update000004.tensors" / damaged).write_bytes(b"lost")
    dist.barrier()
    with warns("damaged checkpoint", "update000004"):
        assert_same(run(build, three_epochs, shared_folder)[0], unbroken)
    run(build, three_epochs, shared_folder / "unfinished", stop=6)
    if not RANK:
        with alone(), refuses("another run", "number of processes"):
            plain = partial(learner, noisy_mlp(), classes(8), 8, F.cross_entropy, [Resumable("run")])
            run(plain, three_epochs, shared_folder / "unfinished")
