"""A step for each block gives plain fastai's weights, and the whole gradient never exists."""

from functools import partial

import bitsandbytes as bnb
import keyword_models
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, Adam, Callback, CancelStepException, Lamb, OptimWrapper, RAdam, params, ranger
from fastai.callback.training import GradientClip
from hypothesis import given, settings
from hypothesis import strategies as st
from resuming import check_resuming
from support import (
    EXACT,
    EXACT_FLOAT32,
    CpuMixedPrecision,
    classes,
    error,
    learner,
    profiled_peak,
    trained_pair,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from wording import refuses, warns

from fastai_accum import AccumulateGradients, ChunkOutputLayer, MicroBatch, Resumable, StepInBackward
from fastai_accum.measure.held import optimizer_cost
from fastai_accum.utils.sizes import read_bytes

pytestmark = pytest.mark.long(one_in=13)

OPTIMIZERS = [SGD, partial(SGD, mom=0.9), Adam, RAdam, Lamb, partial(OptimWrapper, opt=torch.optim.AdamW)]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return x + self.layer(self.norm(x)).tanh()


class Net(nn.Module):
    "Runs its blocks in this `order`. The first layer's weight is used again at the end."

    def __init__(self, order=(0, 1, 2), width=6):
        super().__init__()
        self.first, self.order = nn.Linear(5, width), order
        self.blocks = nn.ModuleList(Block(width) for _ in range(max(order) + 1))
        self.double()

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            x = self.blocks[index](x)
        return x @ self.first.weight


def groups(model):
    return [params(model.first), params(model.blocks)]


def one_cycle(learn):
    learn.fit_one_cycle(2, slice(0.01, 0.05), wd=0.1)


def stepped_error(model, size=3, loss=F.cross_entropy, data=None, **options):
    cbs, options = [StepInBackward(), *([MicroBatch(size)] if size else [])], {"fit": one_cycle, **options}
    return error(*trained_pair(model, data or classes(37), loss, cbs, 16, splitter=groups, **options), model)


@pytest.mark.parametrize("size", [None, 3, 16, "auto"])
@pytest.mark.parametrize("opt", OPTIMIZERS, ids=range(len(OPTIMIZERS)))
def test_optimizers_with_schedules_groups_and_a_tied_weight(opt, size):
    assert stepped_error(Net(), size, opt=opt) < EXACT


@pytest.mark.long
@settings(max_examples=25)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=6), st.integers(1, 9), st.sampled_from([None, 1, 2, "inf"]))
def test_blocks_that_run_twice_or_never_with_any_clipping(order, size, norm):
    def clipping():
        return [GradientClip(0.05, float(norm))] if norm else []

    assert stepped_error(Net(order), size, shared=clipping) < EXACT


def test_a_block_that_runs_twice_and_one_that_never_does():
    assert stepped_error(Net([2, 0, 2]), 5, shared=lambda: [GradientClip(0.05, 1.0)]) < EXACT


def test_a_coupled_loss():
    assert stepped_error(Net(), loss=lambda pred, y: F.cross_entropy(pred - pred.mean(0), y).sqrt()) < EXACT


def test_batchnorm_in_the_blocks():
    model = Net()
    for block in model.blocks:
        block.norm = nn.BatchNorm1d(6).double()
    assert stepped_error(model) < EXACT


@pytest.mark.parametrize("opt", OPTIMIZERS[2::3], ids=range(2))
def test_a_block_that_drops_out_or_is_frozen_moves_on_as_in_plain_fastai(opt):
    def fit(learn):
        learn.fit(1, wd=0.1)
        learn.model.order = (0, 2)
        learn.model.blocks[0].requires_grad_(False)
        learn.fit(1, wd=0.1)

    assert stepped_error(Net(), fit=fit, opt=opt) < EXACT


def test_a_callbacks_own_backward_pass_counts():
    def penalty(callback):
        callback.learn.model.blocks[1].layer.weight.square().sum().backward()

    assert stepped_error(Net(), shared=lambda: [Callback(before_backward=penalty), GradientClip(0.1)]) < EXACT


def test_a_callback_may_still_set_the_rate_or_cancel_the_step():
    def meddle(callback):
        callback.learn.opt.set_hyper("lr", float(callback.learn.model.first.bias.detach().abs().sum()) / 20)
        if callback.learn.train_iter == 2:
            raise CancelStepException

    assert stepped_error(Net(), shared=lambda: [Callback(before_step=meddle)]) < EXACT


@pytest.mark.parametrize("clipping", [[], [0.05]])
def test_the_loss_scale_overflows_and_recovers_as_it_would(clipping):
    def shared():
        return [CpuMixedPrecision(torch.float16, init_scale=2.0**21), *map(GradientClip, clipping)]

    (x, y), model = classes(160), Net().float()
    ours, plain = trained_pair(
        model, (x.float(), y), F.cross_entropy, [MicroBatch(16), StepInBackward()], 16, shared=shared
    )
    assert ours.scaler.get_scale() == plain.scaler.get_scale() < 2**21 and error(ours, plain, model) < 1e-2


@pytest.mark.parametrize(
    "others", [list, lambda: [ChunkOutputLayer()], lambda: [ChunkOutputLayer(), GradientClip(0.1)]]
)
@pytest.mark.parametrize("name", ["causal", "LoRA", "masked", "sequence to sequence"])
def test_language_models(name, others):
    model, items = keyword_models.task(name)
    ours = keyword_models.ours(model, keyword_models.torch_loader(items), [MicroBatch(3), StepInBackward(), *others()])
    plain = keyword_models.reference(model, keyword_models.torch_loader(items), others()[1:])
    ours.fit_one_cycle(2, 0.05), plain.fit_one_cycle(2, 0.05)
    assert error(ours, plain, model) < EXACT_FLOAT32


def wide(*cbs, opt=SGD):
    torch.manual_seed(0)
    return learner(Net(range(16), 384), classes(32), 16, F.cross_entropy, cbs, opt, lr=1e-3)


@pytest.mark.parametrize("others", [[], [GradientClip()]])
def test_the_whole_gradient_never_exists(others):
    learn = wide(MicroBatch(4), StepInBackward(), *others)
    assert profiled_peak(lambda: learn.fit(1)) < 0.35 * weights(learn.model).nbytes


def test_the_budget_adds_it_when_nothing_else_fits():
    learn, plain = wide(opt=Adam), wide(opt=Adam)
    size, start = weights(learn.model).nbytes, wide().model
    assert "StepInBackward" not in learn.to_budget(5 * size).within_budget.plan.code
    assert "StepInBackward()" in learn.to_budget(int(3.5 * size)).within_budget.plan.code
    assert size + profiled_peak(lambda: learn.fit(1)) < 3.5 * size
    plain.fit(1)
    assert error(learn, plain, start) < EXACT


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "opt", "room"),
    [("an 8-bit Adam", bnb.optim.AdamW8bit, 1.3), ("torch's Adafactor", torch.optim.Adafactor, 1.05)],
)
def test_the_refusal_tells_what_another_optimizer_would_need(name, opt, room):
    "On a CPU, bitsandbytes needs scratch space for its step."

    def make(opt):
        x, y = classes(32)
        return learner(Net(range(16), 384).float(), (x.float(), y), 16, F.cross_entropy, opt=opt)

    with refuses("nothing fits") as refusal:
        make(Adam).to_budget("11MB")
    need = read_bytes(str(refusal.value).split(f"With {name} it would be about ")[1].split(". ")[0].rstrip("."))
    learn = make(partial(OptimWrapper, opt=opt)).to_budget(int(room * need))
    assert weights(learn.model).nbytes + profiled_peak(lambda: learn.fit(1, 1e-3)) < room * need


def test_an_8_bit_state_is_measured_at_the_real_sizes():
    learn = learner(
        Net(range(4), 384).float(), classes(8), 8, F.cross_entropy, opt=partial(OptimWrapper, opt=bnb.optim.AdamW8bit)
    )
    assert optimizer_cost(learn).state == pytest.approx(0.53, abs=0.03)


@pytest.mark.parametrize(
    ("cbs", "opt", "fix"),
    [
        ([AccumulateGradients(32)], SGD, "MicroBatch()"),
        ([MicroBatch(2, whole_loss=False)], SGD, "whole_loss=False"),
        ([GradientClip(), GradientClip(norm_type=1)], SGD, "Keep one"),
        ([], ranger, "this optimizer"),
    ],
)
def test_what_needs_the_whole_gradient_is_refused_before_any_event(cbs, opt, fix):
    with refuses("needs the whole gradient", fix):
        learner(
            Net(), classes(), 16, F.cross_entropy, [StepInBackward(), *cbs, Callback(before_fit=lambda _: 1 / 0)], opt
        ).fit(1)


def test_ctrl_c_in_mid_pass_is_announced_and_leaves_nothing_behind():
    def stop(_):
        raise KeyboardInterrupt

    learn = learner(Net(), classes(), 16, F.cross_entropy, [MicroBatch(4), StepInBackward()])
    with learn.model.first.bias.register_hook(stop), pytest.raises(KeyboardInterrupt), warns("half an update", 12, 14):
        learn.fit(1)
    assert all(each.grad is None for each in learn.model.parameters()) and "_step" not in vars(learn)
    learn.fit(1)


def test_a_reentrant_checkpoint_puts_the_steps_off():
    class Hiding(Net):
        def forward(self, x):
            return super().forward(checkpoint(lambda x: x + self.first.bias[0], x.requires_grad_(), use_reentrant=True))

    with warns("hidden uses"):
        assert stepped_error(Hiding()) < EXACT


def test_a_weight_that_a_block_reads_without_holding_it():
    def fit(learn):
        later = learn.model.blocks[2].layer
        learn.model.blocks[0].norm.register_forward_hook(lambda _, __, output: output @ later.weight)
        one_cycle(learn)

    assert stepped_error(Net(), fit=fit) < EXACT


def test_a_gradient_that_comes_after_its_step_is_refused():
    def add_late(_):
        with torch.enable_grad():
            learn.model.blocks[2].layer.weight.view(-1).backward(torch.ones(36).double())

    learn = learner(Net(), classes(), 16, F.cross_entropy, [StepInBackward()])
    learn.model.first.bias.register_hook(add_late)
    with refuses("weight of another block"), warns("half an update", 12, 14):
        learn.fit(1)


def test_check_accumulation_and_resuming():
    def build():
        return learner(
            Net(), classes(), 8, F.cross_entropy, [MicroBatch(3), StepInBackward(), Resumable("run", 1)], Adam
        )

    assert build().check_accumulation().exact
    check_resuming(build)
