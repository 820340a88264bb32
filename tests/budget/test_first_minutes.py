"""`to_budget` on ordinary fastai jobs: what it picks for BatchNorm, what it says and when, and what it exports."""

import copy
import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.tabular.all import SGD, Categorify, CategoryBlock, TabularDataLoaders, tabular_learner
from fastai.vision.all import Callback, Datasets, Learner, ProgressCallback, create_head, load_learner, noop, params
from real_models import Rows
from support import EXACT, Watch, classes, error, learner, randn, weights
from test_budget import figures, heavy, names, peak_of, per_token, sequences, tagger
from torch import nn
from transformers import SegformerConfig, SegformerForSemanticSegmentation
from wording import refuses

import fastai_accum
from fastai_accum import AccumulateGradients, CheckpointActivations, MicroBatch, hf_learner
from fastai_accum.measure.meter import measure_memory
from fastai_accum.utils.devices import host_memory


def with_head(norm, cbs=()):
    "A body under fastai's head. One wide layer keeps checkpoints from helping."
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 32, 1), norm(32), nn.Tanh(), nn.Conv2d(32, 8, 1), nn.Tanh())
    model = nn.Sequential(body, create_head(8, 3, lin_ftrs=[8], ps=0.0)).double()
    return learner(model, (randn(32, 3, 16, 16), torch.randint(3, (32,))), 16, F.cross_entropy, cbs, opt=SGD)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_a_batch_that_must_be_split_is_still_exact(norm):
    ours, reference = with_head(norm).to_budget("2MB"), with_head(norm)
    plan, start = ours.within_budget.plan, copy.deepcopy(reference.model)
    assert plan.code == f"[MicroBatch({plan.size})]" and peak_of(ours, lambda: ours.fit(2)) <= 2e6
    reference.fit(2)
    assert error(ours, reference, start) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())


def test_an_estimate_is_the_same_as_the_callbacks_that_the_table_names():
    ours = with_head(nn.BatchNorm2d).to_budget("2MB", exact=False)
    assert peak_of(ours, lambda: ours.fit(1)) <= 2e6 and "AccumulateBatchNorm()" in ours.within_budget.plan.code
    pasted = with_head(nn.BatchNorm2d, eval(ours.within_budget.plan.code, vars(fastai_accum)))
    pasted.fit(1)
    assert torch.allclose(weights(pasted.model), weights(ours.model))


def test_checkpoints_are_found_for_a_frozen_body_whose_batchnorm_trains():
    blocks = [
        nn.Sequential(nn.Conv1d(16, 16, 1).requires_grad_(False), nn.BatchNorm1d(16), nn.Tanh()) for _ in range(12)
    ]
    model = nn.Sequential(nn.Conv1d(5, 16, 1).requires_grad_(False), *blocks, nn.Conv1d(16, 3, 1)).double()
    learn = tagger(model, (randn(16, 5, 200), torch.randint(3, (16, 200))), opt=SGD)
    assert learn.to_budget("8MB").within_budget.plan.code == "[CheckpointActivations()]"


def tabular(bs, cbs=()):
    torch.manual_seed(0)
    frame = pd.DataFrame({"kind": torch.randint(4, (48,)), "size": torch.randn(48), "label": torch.randint(2, (48,))})
    options = {"y_block": CategoryBlock, "valid_idx": list(range(16)), "shuffle": False, "device": "cpu"}
    dls = TabularDataLoaders.from_df(frame, ".", [Categorify], ["kind"], ["size"], "label", bs=bs, **options)
    to_double = Callback(before_batch=lambda cb: setattr(cb.learn, "xb", (cb.xb[0], cb.xb[1].double())))
    learn = tabular_learner(dls, [16, 8], opt_func=SGD, loss_func=lambda x, y: F.cross_entropy(x, y[:, 0].long()))
    learn.model.double()
    learn.logger = noop
    return learn.add_cbs([to_double, *cbs]).remove_cb(ProgressCallback)


@pytest.mark.parametrize("bs, make", [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4)), (16, None)])
def test_a_tabular_model_is_exact(bs, make):
    ours, reference = tabular(bs, [make()]) if make else tabular(bs).to_budget("1MB"), tabular(16)
    start = copy.deepcopy(reference.model)
    for learn in ours, reference:
        learn.fit(1, 0.1)
    assert error(ours, reference, start) < EXACT


def test_a_batch_that_plainly_fits_is_planned_on_a_few_samples_and_then_run_once():
    learn, rows = heavy(), Rows()
    learn.freeze()
    learn.model.register_forward_pre_hook(rows)
    learn.to_budget("1GB")
    assert sum(rows.seen) < 32
    del rows.seen[:]
    learn.fine_tune(1)
    assert list(rows.seen) == [32] * 2 * (len(learn.dls.train) + len(learn.dls.valid))


@pytest.mark.parametrize("starts_frozen", [False, True])
@pytest.mark.parametrize("memory, changes", [("8MB", True), ("1GB", False)])
@pytest.mark.long(one_in=3)
def test_one_table_and_then_one_line_for_each_change_of_plan(starts_frozen, memory, changes, capsys):
    learn = tagger(data=sequences(16), splitter=lambda model: [params(model.body[:-1]), params(model.body[-1])])
    if starts_frozen:
        learn.freeze()
    learn.to_budget(memory)
    assert ("once unfrozen  cbs=[" in capsys.readouterr().out) == (starts_frozen and changes)
    learn.fine_tune(1)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:18] for line in lines] == ["to_budget now uses"] * changes * (2 - starts_frozen)


def test_a_callback_for_one_fit_does_not_bring_the_same_table_again(capsys):
    learn = tagger().to_budget("1GB")
    first = learn.within_budget.plan
    learn.fit(1, cbs=Callback(before_batch=noop))
    assert learn.within_budget.plan == first and capsys.readouterr().out.count("forecast peak") == 1


def test_fine_tune_refuses_before_its_frozen_epochs():
    least, frozen, _ = figures(heavy())
    learn = heavy([steps := Watch("after_batch", lambda _: None)])
    learn.freeze()
    assert peak_of(learn, lambda: learn.to_budget(frozen)) <= frozen
    assert "will not fit" in learn.within_budget.plan.rows["once unfrozen"]
    with refuses("nothing fits") as refusal:
        learn.fine_tune(1)
    assert "unfreezes" in str(refusal.value) and not steps.seen and not learn.model[0].weight.requires_grad
    learn.to_budget(1.1 * least).fine_tune(1)
    assert steps.seen


def test_an_export_opens_without_the_library_and_keeps_its_budget_with_it(tmp_path):

    x, y = sequences(16)
    dls = Datasets(list(range(16)), [[x.__getitem__], [y.__getitem__]], splits=[range(16), range(4)]).dataloaders(16)
    model = nn.Sequential(per_token().body, nn.Flatten(0, 1), nn.BatchNorm1d(3)).double()
    loss = lambda pred, y: F.cross_entropy(pred, y.flatten())  # noqa: E731
    learn = Learner(dls, model, loss, path=tmp_path).remove_cb(ProgressCallback).to_budget("3MB")
    learn.logger = noop
    learn.fit(1)
    before = list(learn.cbs), set(vars(learn))
    learn.export()
    assert before == (list(learn.cbs), set(vars(learn))) and names(learn)
    script = (
        "import sys, torch; sys.modules['fastai_accum'] = None; from fastai.learner import load_learner;"
        "learn = load_learner('export.pkl'); torch.save(learn.get_preds(dl=[(torch.ones(1, 2, 5).double(),)])[0], 'y')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    torch.testing.assert_close(torch.load(tmp_path / "y"), model.eval()(torch.ones(1, 2, 5).double()))
    loaded = load_learner(tmp_path / "export.pkl")
    assert names(loaded) == names(learn) and loaded.within_budget.plan == learn.within_budget.plan


def test_a_share_of_the_devices_memory():
    learn = learner(nn.Linear(5, 3).double(), classes(8), 4, F.cross_entropy)
    assert learn.to_budget("50%").within_budget.plan.budget == pytest.approx(host_memory() / 2, abs=2)
    for memory in "0%", "150%":
        with refuses("bad budget"):
            learn.to_budget(memory)


@pytest.mark.long
def test_segformer_from_its_least_budget_up():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    stages = {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    quiet = {"drop_path_rate": 0.0, "classifier_dropout_prob": 0.0}
    model = SegformerForSemanticSegmentation(
        SegformerConfig(decoder_hidden_size=64, **sizes, **stages, **quiet)
    ).double()
    batches = [{"pixel_values": randn(4, 3, 48, 48), "labels": torch.randint(2, (4, 48, 48))}]

    def make(*cbs):
        learn = hf_learner(copy.deepcopy(model), batches, batches, cbs=list(cbs), opt_func=SGD)
        learn.logger = noop
        return learn.remove_cb(ProgressCallback)

    least = figures(make())[0]
    reference = make()
    start = copy.deepcopy(reference.model)
    reference.fit(1, 0.1)
    for ours in make().to_budget(least), make().to_budget(2 * least), make(MicroBatch(1), CheckpointActivations()):
        ours.fit(1, 0.1)
        assert error(ours, reference, start) < EXACT


@pytest.mark.parametrize(
    "tries_algorithms, convolves, counted", [(True, True, False), (True, False, True), (False, True, True)]
)
def test_cudnns_search_for_an_algorithm_is_not_counted(tries_algorithms, convolves, counted, monkeypatch):
    "CUDA's own count is a stand-in here, which rises by a gigabyte."
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", tries_algorithms)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    peaks = iter([0, 10**9, 10**9])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: next(peaks))
    with measure_memory(torch.device("cuda")) as usage:
        F.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2)) if convolves else torch.ones(4)
    assert (usage.peak == 10**9) == counted
