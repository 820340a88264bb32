"""What this release saves, and what every earlier one saved, opens in a new process and trains on."""

import subprocess
import sys
from pathlib import Path

import pytest
import stored_files
import torch
from fastai.basics import DataLoaders, load_learner
from stored_files import CALLBACKS, INPUTS, TARGETS, budget_learner, deepen, keyword_learner, new_learner

FOLDERS = sorted((Path(__file__).parents[1] / "stored").glob("[0-9]*"))


def assert_predicts_as_it_did(learn, folder, name):
    batches = list(zip(INPUTS.split(4), TARGETS.split(4), strict=True))
    torch.testing.assert_close(learn.get_preds(dl=batches)[0], torch.load(folder / f"{name}_outputs.pt"))
    return batches


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("ignore:The fit resumes within a warm-up")  # from a file without a bookmark
def test_saved_weights_and_optimizers_load_and_resume(folder, name):
    learn = new_learner(name, folder)
    if name == "gathering":
        learn.grow(deepen)
    assert_predicts_as_it_did(learn.load(name), folder, name)
    learn.fit(2, 0.01, start_epoch=1)
    assert max(state.get("step", 0) for state in learn.opt.state.values()) > len(learn.recorder.losses)


def assert_the_keyword_learner_goes_on(learn, folder, **options):
    assert learn.validate()[0] == pytest.approx(float(torch.load(folder / "keywords_loss.pt")))
    norms = learn.model.norms[::2]
    before = [layer.running_mean.clone() for layer in norms]
    learn.fit(2, 0.01, **options)
    assert [torch.equal(layer.running_mean, old) for layer, old in zip(norms, before, strict=True)] == [True, False]


@pytest.mark.parametrize("folder", FOLDERS[2:], ids=lambda folder: folder.name)  # since 0.3.0
def test_a_saved_keyword_learner_resumes_with_its_frozen_layers(folder):
    assert_the_keyword_learner_goes_on(keyword_learner(folder).load("keywords"), folder, start_epoch=1)


def check_exports(folder):
    if folder not in FOLDERS[:2]:
        learn, fresh = load_learner(folder / "keywords.pkl"), keyword_learner()
        assert set(map(type, learn.cbs)) == set(map(type, fresh.cbs)) and learn.within_budget.plan.peak < 1e7
        learn.dls = fresh.dls
        assert_the_keyword_learner_goes_on(learn, folder)
    if folder not in FOLDERS[:3]:
        learn, fresh = load_learner(folder / "budget.pkl"), budget_learner()
        assert set(map(type, learn.cbs)) >= set(map(type, fresh.cbs)) and "Checkpoint" in learn.within_budget.plan.code
        assert_predicts_as_it_did(learn, folder, "budget")
        learn.dls = fresh.dls
        learn.fit(1)
        assert len(learn.recorder.losses) == 6 and learn.micro_batch.micro_size < 4
    for name, make in CALLBACKS.items():
        learn = load_learner(folder / f"{name}.pkl")
        assert {type(callback) for callback in make()} <= set(map(type, learn.cbs))
        batches = assert_predicts_as_it_did(learn, folder, name)
        learn.dls = DataLoaders(batches, batches, device="cpu")
        learn.fit(1)
        assert len(learn.recorder.losses) == (4 if name == "gathering" else 8)


@pytest.mark.slow
def test_exports_open_in_a_new_process(tmp_path):
    stored_files.write(tmp_path)
    subprocess.run([sys.executable, __file__, tmp_path, *FOLDERS], check=True)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        check_exports(Path(path))
