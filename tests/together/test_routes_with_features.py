"""The cases of `core/test_routes.py` that need a feature."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback
from real_models import Wired
from support import (
    EXACT,
    ClassesFirst,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    padded_tokens,
    trained_pair,
    weights,
)
from test_routes import LOSSES, rmse
from text_models import CausalLM, padded_ids
from torch import nn
from vision_models import cnn, images
from wording import refuses, warns

from fastai_accum import (
    AccumulateBatchNorm,
    CheckpointActivations,
    GrowNetwork,
    MicroBatch,
)


@pytest.mark.parametrize("name", LOSSES)
def test_the_check_tells_the_route(name):
    check = learner(ClassesFirst(), padded_tokens(), 16, LOSSES[name], [MicroBatch(4)]).check_accumulation()
    assert check.exact and ("sees the whole batch" in check.route) == (name != "stock") and check.route in repr(check)


def test_hugging_faces_own_loss_is_exact_under_checkpoints():
    ids, cbs = padded_ids(), [MicroBatch(4), CheckpointActivations("gpt.transformer.h")]
    check = learner(CausalLM(own_loss=True), (ids, ids), 16, lambda out, y: out.loss, cbs).check_accumulation()
    assert check.exact


@pytest.mark.parametrize("checkpoints", [[], [CheckpointActivations("body.0")]])
def test_named_modules_with_exact_batchnorm_called_twice(checkpoints):
    forward = lambda m, x: m.norm(m.body(x) * m.body(x.flip(3)).mean(0))  # noqa: E731
    model = Wired(forward, body=cnn(), norm=nn.BatchNorm1d(3).double())
    cbs = [MicroBatch(4, modules="body"), AccumulateBatchNorm(exact=True), *checkpoints]
    ours, reference = trained_pair(model, images(32), F.cross_entropy, cbs, 16, fit=lambda learn: learn.fit(1))
    assert error(ours, reference, model) < 1e-8
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())


@pytest.mark.parametrize("modules", ["auto", "0"])
@pytest.mark.parametrize("event", ["after_pred", "before_step", "after_epoch"])
def test_a_copy_made_during_a_fit_is_an_ordinary_model(event, modules):
    copies, model = [], cnn()

    def copy_model(callback):
        saved = io.BytesIO()
        torch.save(callback.learn.model, saved)
        copies[:] = copy.deepcopy(callback.learn.model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        assert b"fastai_accum" not in saved.getvalue()

    cbs = [MicroBatch(4, whole_loss=True, modules=modules), CheckpointActivations("3"), AccumulateBatchNorm()]
    learner(model, images(16), 16, rmse, cbs).fit(1, cbs=Callback(**{event: copy_model}))
    for twin in copies:
        assert [(type(m), vars(m).keys()) for m in twin.modules()] == [
            (type(m), vars(m).keys()) for m in model.modules()
        ]
    assert len(copies) == 2


def test_outputs_too_large_to_hold_stop_a_coupled_loss_but_not_a_mean():
    def loss(pred, y):
        return torch.einsum("n->", F.cross_entropy(pred, y, reduction="none") * (y > 0)) / (y > 0).sum()

    with refuses("loss needs the whole batch"):
        learner(mlp(4000), classes(64), 64, rmse, [MicroBatch(memory="4MB")]).fit(1)
    for rescale in "auto", lambda pred, y: (y > 0).sum():
        cbs = [MicroBatch(memory="4MB", rescale=rescale)]
        assert accumulation_error(mlp(4000), classes(64), loss, cbs, 64, 64) < EXACT


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(9, 6).double(), nn.Sequential()

    def forward(self, ids):
        return self.mix(self.embed(ids).mT)


def test_trimmed_padding_is_tested_again_after_growth():
    ids = torch.randint(1, 6, (32, 9)) * (torch.arange(9) < torch.randint(2, 8, (32, 1)))
    convolution, loss = nn.Conv1d(6, 6, 3, padding=1).double(), nn.CrossEntropyLoss(ignore_index=0)

    def shared():
        return [GrowNetwork(lambda model: model.mix.append(copy.deepcopy(convolution)) and None, at=1)]

    with warns("padding matters"):
        ours, reference = trained_pair(Tagger(), (ids, ids), loss, [MicroBatch(4, pad_idx=0)], 16, shared=shared)
    torch.testing.assert_close(weights(ours.model), weights(reference.model), rtol=1e-10, atol=1e-12)


def test_a_budget_is_measured_again_after_growth():
    def grow(model):
        model.insert(2, nn.Sequential(nn.Linear(8, 400), nn.Tanh(), nn.Linear(400, 8)))

    sizes = Watch("after_batch", lambda learn: learn.micro_batch.micro_size)
    learner(mlp(), classes(512), 256, F.cross_entropy, [MicroBatch(memory="400kB"), GrowNetwork(grow, 1), sizes]).fit(1)
    assert sizes.seen[0] == 256 and sizes.seen[1] < 32
