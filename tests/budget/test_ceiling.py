"""The budget as a ceiling: work that grows, loading, resuming and the loader's own batch."""

import copy
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import Adam, Callback, DataLoader, DataLoaders, ProgressCallback, params
from fastai.vision.gan import GANLearner, basic_critic, basic_generator
from random_learners import outcome_of
from support import EXACT, classes, error, learner, profiled_peak, weights
from test_budget import Causal, augmented, figures, heavy, peak_of, per_token, sequences, tagger
from torch import nn

from fastai_accum import ChunkOutputLayer, Resumable, StepInBackward
from fastai_accum.measure.meter import _StorageCounter
from fastai_accum.model.watching import WeightWatch
from fastai_accum.utils.sizes import read_bytes
from fastai_accum.utils.torch_private import dispatch_modes


@pytest.mark.long(one_in=11)
@pytest.mark.parametrize("seed", range(42))
def test_a_random_learner_is_neither_over_nor_wrong(seed):
    outcome = outcome_of(seed)
    assert outcome.share <= 1 and not outcome.is_wrong


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it reads each tensor of a file just to tell its shape")
def test_lr_find_after_a_fit_holds_no_second_copy_and_puts_everything_back():
    ours, reference = heavy(), heavy()
    start = copy.deepcopy(ours.model)

    def run(learn):
        learn.fit(1, 1e-3)
        learn.lr_find(end_lr=1e-3, num_it=6, show_plot=False, suggest_funcs=None)
        learn.fit(1, 1e-3)

    assert peak_of(ours, lambda: run(ours.to_budget("5.5MB"))) <= 5.5e6 < peak_of(reference, lambda: run(reference))
    assert error(ours, reference, start) < EXACT


def test_a_file_that_cannot_be_loaded_leaves_the_optimizer_and_the_gradients():
    learn, other = (
        heavy().to_budget("5.5MB"),
        learner(nn.Linear(5, 3).double(), classes(), 8, F.cross_entropy, opt=Adam),
    )
    for each in learn, other:
        each.fit(1)
    other.save("other")
    before = copy.deepcopy(learn.opt.state_dict()["state"])
    for name, raised in ("other", RuntimeError), ("missing", FileNotFoundError):
        with pytest.raises(raised):
            learn.load(name)
    torch.testing.assert_close(learn.opt.state_dict()["state"], before)
    assert all(each.grad is not None for each in params(learn.model))


def test_a_file_too_large_for_the_room_is_mapped_and_then_let_go(monkeypatch):
    learn, options, load = heavy(), [], torch.load
    learn.freeze()
    learn.to_budget("2MB").fit(1)
    saved, before = weights(learn.model), copy.deepcopy(learn.opt.state_dict()["state"])
    learn.save("frozen")
    learn.fit(1)
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: options.append(kwargs) or load(*args, **kwargs))
    learn.load("frozen")
    (learn.path / "models/frozen.pth").write_bytes(bytes(2_000_000))
    assert options[-1]["mmap"] and torch.equal(weights(learn.model), saved)
    torch.testing.assert_close(learn.opt.state_dict()["state"], before)


@pytest.mark.parametrize("later", ["3MB", "30MB"])
def test_a_resumed_run_goes_on_with_its_plan_and_so_with_its_dropout(later, tmp_path):
    model, data, stops, updates = nn.Sequential(nn.Dropout(), per_token(2, norm=nn.Dropout)), sequences(24), [], []

    def interrupt(callback):
        updates.extend([None] * callback.learn.training)
        if callback.learn.iter == 2 and stops:
            raise stops.pop()

    def script(folder, memory):
        torch.manual_seed(1)
        cbs = [Resumable("run", every=1), Callback(after_batch=interrupt)]
        learn = tagger(model, data, 8, cbs, path=tmp_path / folder).to_budget(memory)
        learn.fit(1)
        return learn

    whole = script("whole", "3MB")
    stops.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        script("stopped", "3MB")
    resumed = script("stopped", later)
    assert whole.within_budget.plan.size and len(updates) < 9
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_augmentation_of_the_whole_batch_does_not_set_the_floor():
    plain, ours, shapes = augmented(), augmented(), set()
    ours.add_cb(Callback(after_batch=lambda cb: shapes.add(tuple(cb.learn.x.shape))))
    budget = 4.5e6  # six times the batch, which the transforms would take by themselves
    assert peak_of(ours, lambda: ours.to_budget(budget).fit(1)) <= budget < peak_of(plain, lambda: plain.fit(1))
    assert shapes == {(16, 3, 64, 64)}


def test_get_preds_takes_a_larger_batch_in_pieces():
    model, batches = per_token(), [sequences(64)]
    ours, reference = tagger(model, sequences(4), 4).to_budget("6MB"), tagger(model, sequences(4), 4)
    assert ours.within_budget.plan.size is None
    assert (
        peak_of(ours, lambda: ours.get_preds(dl=batches))
        <= 6e6
        < profiled_peak(lambda: reference.get_preds(dl=batches))
    )
    torch.testing.assert_close(ours.get_preds(dl=batches), reference.get_preds(dl=batches))


def test_a_test_batch_whose_predictions_cannot_fit_is_named():
    ids = torch.randint(50, (64, 40))
    learn = learner(Causal().double(), (ids[:2], ids[:2]), 2, F.cross_entropy).to_budget("16MB")
    with pytest.raises(ValueError, match=r"batch of 64.*lower"):
        learn.get_preds(dl=[(ids, ids)])


@pytest.mark.slow
@pytest.mark.long
def test_two_processes_agree_on_one_plan():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    tests = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", str(Path(__file__).parent / "on_two_processes.py")]
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, *launcher.split(), *tests], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0 and result.stdout.count(" passed") == 2, result.stdout + result.stderr


def gan():
    torch.manual_seed(0)
    batches = [(torch.randn(32, 100), torch.randn(32, 3, 16, 16)) for _ in range(3)]
    losses = lambda fake, *_: -fake.mean(), lambda real, fake: fake.mean() - real.mean()
    dls = DataLoaders(DataLoader(batches, bs=None), DataLoader(batches[:1], bs=None))
    learn = GANLearner(dls, basic_generator(16, 3), basic_critic(16, 3), *losses, switch_eval=False)
    return learn.remove_cb(ProgressCallback)


@pytest.fixture(scope="module")
def least_for_gan():
    with pytest.raises(ValueError, match="No plan fits") as refusal:
        gan().to_budget(1)
    return read_bytes(re.search(r"that would is ([\d.]+ \w+)", str(refusal.value))[1])


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("share", [1.02, 1.06, 1.1, 1.14, 1.18, 1.22, 1.26, 1.3])
def test_a_tight_budget_holds_when_other_weights_train_and_the_plan_is_always_the_same(share, least_for_gan):
    learn, budget = gan(), int(share * least_for_gan)
    assert peak_of(learn, lambda: learn.to_budget(budget).fit(1, 1e-4)) <= budget
    assert gan().to_budget(budget).within_budget.plan.rows == gan().to_budget(budget).within_budget.plan.rows


def test_later_updates_of_a_plan_run_the_model_once():
    learn, calls = heavy(), []
    whole = learn.to_budget("100MB").within_budget.plan.peak
    learn.to_budget(int(1.2 * whole)).model.register_forward_pre_hook(lambda model, _: calls.append(model.training))
    learn.fit(1)
    assert sum(calls) == len(learn.dls.train)


@pytest.mark.parametrize("reads", [False, True])
def test_logits_are_not_kept_for_a_late_callback_where_that_would_break_the_budget(reads):
    ids = torch.randint(50, (16, 24))
    learn = tagger(Causal().double(), (ids, ids), 8, [ChunkOutputLayer(), StepInBackward()])
    least, late = figures(learn)[0], Callback(after_batch=lambda own: own.training and reads and own.pred.sum())
    with pytest.raises(ValueError, match=r"were not kept.*after_loss") if reads else nullcontext():
        assert peak_of(learn, lambda: learn.to_budget(least).fit(2, cbs=late)) <= least


def test_the_meter_and_the_watch_of_a_step_in_the_backward_pass_end_in_the_right_order():
    "Otherwise each would take the other off torch's stack, which crashes torch 2.10."
    ids, seen = torch.randint(50, (16, 24)), []
    learn = tagger(Causal().double(), (ids, ids), 8, [StepInBackward()])
    learn.to_budget(2 * figures(learn)[0])
    note = Callback(after_loss=lambda _: seen.append([type(mode) for mode in dispatch_modes()]))
    learn.fit(1, cbs=note)
    assert [_StorageCounter, WeightWatch] in seen and [WeightWatch, _StorageCounter] not in seen
