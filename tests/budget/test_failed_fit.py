"""After running out of memory, `to_budget` works in the same process, and gives the update of a fresh learner."""

import os
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, CrossEntropyLossFlat
from fastai.callback.hook import hook_output
from fastai.callback.mixup import MixUp
from fastai.callback.rnn import rnn_cbs
from fastai.text.models import AWD_LSTM, awd_lstm_lm_config, get_language_model
from jupyter_client.manager import KernelManager
from support import EXACT, classes, error, learner, mlp


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("is_handled", [False, True])
def test_the_part_of_a_gradient_that_a_failed_fit_has_left_is_dropped(is_handled):
    model, data = mlp(), classes(16)
    ours, reference = (learner(model, data, 8, F.cross_entropy) for _ in range(2))
    ours.model.stored = hook_output(ours.model[0], detach=False)
    try:
        ours.fit(1, cbs=Callback(after_backward=run_out))
    except torch.OutOfMemoryError:
        assert ours.model[0].weight.grad.any() and ours.model.stored.stored.grad_fn
        if is_handled:
            ours.to_budget()
    if not is_handled:
        ours.to_budget()
    assert ours.pred is None and ours.model.stored.stored is None
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


def test_mixup_gets_the_loss_back_and_a_language_model_lets_go_of_its_outputs():
    model, (x, y) = mlp().float(), classes(16)
    ours, reference = (learner(model, (x.float(), y), 8, CrossEntropyLossFlat()) for _ in range(2))
    with pytest.raises(torch.OutOfMemoryError):
        ours.fit(1, cbs=[MixUp(), Callback(after_backward=run_out)])
    ours.to_budget()
    for learn in ours, reference:
        torch.manual_seed(1)
        learn.fit(1, cbs=MixUp())
    assert error(ours, reference, model) < 1e-5

    ids, sizes = torch.randint(2, 30, (8, 6)), {"emb_sz": 8, "n_hid": 8, "n_layers": 1}
    text = learner(model, (ids, ids), 4, CrossEntropyLossFlat(), rnn_cbs(2.0, 1.0))
    text.model = get_language_model(AWD_LSTM, 30, awd_lstm_lm_config | sizes)
    with pytest.raises(torch.OutOfMemoryError):
        text.fit(1, cbs=Callback(after_loss=run_out))
    output = weakref.ref(text.rnn.out)
    text.to_budget()
    assert output() is None


FIRST_CELL = """
import torch, stand_in, fastai_accum
from fastai.basics import *
gpu = stand_in.as_cuda(30_000_000)
gpu.__enter__()

def make():
    torch.manual_seed(0)
    layers = [each for _ in range(12) for each in (nn.Linear(128, 128), nn.Tanh())]
    dl = DataLoader(list(zip(torch.randn(64, 512, 5), torch.randn(64, 512, 3))), bs=32)
    model = nn.Sequential(nn.Linear(5, 128), *layers, nn.Linear(128, 3))
    return Learner(DataLoaders(dl, dl, device=stand_in.DEVICE), model, MSELossFlat(), SGD).to_fp16(init_scale=256.0)

learn = make()
learn.fit(1)
"""
LAST_CELL = """
stand_in.BACKEND.memory = 2**32
(plain := make()).fit(1, 0.1)
flat = lambda learner: torch.cat([each.detach().cpu().flatten() for each in learner.model.parameters()])
found, expected, start = flat(learn), flat(plain), flat(make())
assert (found - expected).norm() < 1e-2 * (expected - start).norm()
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python backend for a device")
def test_the_next_cell_works_in_a_jupyter_kernel():
    def run(cell):
        reply = client.execute_interactive(cell, timeout=300, output_hook=lambda _: None)["content"]
        return f"{reply['ename']}: {reply['evalue']}" if reply["status"] != "ok" else "ok"

    paths = [str(Path(__file__).parents[1] / "together"), os.environ["PYTHONPATH"]]
    manager = KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for failing, name in (FIRST_CELL, "learn"), ("learn = make(); learn.fit(1)", "make()"):
            assert "CUDA out of memory" in run(failing)
            assert run("import gc; gc.collect(); assert stand_in.BACKEND.allocated > 25_000_000") == "ok"
            assert run(f"learn = {name}.to_budget(); assert learn.within_budget.plan.size >= 4") == "ok"
            assert run("learn.fit(1, 0.1)") == "ok"
        assert run(LAST_CELL) == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
