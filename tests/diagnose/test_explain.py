import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import Callback, CrossEntropyLossFlat, GradientAccumulation, LMDataLoader
from support import classes, learner, mlp, randn, weights
from text_models import VOCABULARY, awd_lstm_learner
from torch import nn
from wording import refuses, warns

from fastai_accum import AccumulateGradients, AccumulationWarning, ExplainRetainGraph


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(5, 3).double(), {"layers": [None]}

    def forward(self, x):
        self.state["layers"][0] = hidden = self.cell(x, self.state["layers"][0])
        self.innocent = hidden * 2
        return hidden


class SmoothedLoss(nn.Module):
    average = 0.0

    def forward(self, pred, y):
        self.average = 0.5 * self.average + F.cross_entropy(pred, y)
        return self.average


class Consistency(Callback):
    previous = 0.0

    def after_loss(self):
        self.learn.loss_grad += (self.learn.pred - self.previous).square().mean()
        self.previous = self.learn.pred


@pytest.mark.parametrize("others", [list, lambda: [GradientAccumulation(8)], lambda: [AccumulateGradients(8)]])
@pytest.mark.parametrize(
    "model, loss, cbs, culprit",
    [
        (nn.Sequential(Cell()), F.cross_entropy, [], "model.0.state['layers'][0]"),
        (mlp(), SmoothedLoss(), [], "loss_func.average"),
        (mlp(), F.cross_entropy, [Consistency], "learn.consistency.previous"),
    ],
)
@pytest.mark.filterwarnings("ignore::fastai_accum.AccumulationWarning")
def test_the_culprit_alone_is_named(model, loss, cbs, culprit, others):
    learn = learner(model, classes(32), 4, loss, [ExplainRetainGraph(), *cbs, *others()])
    with refuses("graph held", culprit, error=RuntimeError):
        learn.fit(1)


def test_a_graph_held_elsewhere():
    shared = randn(3).requires_grad_().exp()
    learn = learner(mlp(), classes(), 4, lambda pred, y: F.cross_entropy(pred * shared, y), [ExplainRetainGraph()])
    with refuses("graph held elsewhere", error=RuntimeError):
        learn.fit(1)


@pytest.mark.parametrize("name", ["total", "history"])
def test_growth_without_a_failure(name):
    class Log(Callback):
        def __init__(self):
            self.total, self.history = 0, []

        def after_batch(self):
            setattr(self, name, getattr(self, name) + (self.learn.loss if name == "total" else [self.learn.loss]))

    with warns("graphs pile up", name) as caught:
        learner(mlp(), classes(), 2, F.cross_entropy, [Log(), ExplainRetainGraph()]).fit(1)
    assert [warning.category for warning in caught].count(AccumulationWarning) == 1


def test_the_misspelt_flag():
    learn = learner(mlp(), classes(), 4, F.cross_entropy, [ExplainRetainGraph()])
    learn.model[0].weight.require_grad = False
    with warns("idle flag", "model.0.weight.require_grad"):
        learn.fit(1)


def test_a_sound_model_trains_as_without_it():
    dl = LMDataLoader([torch.randint(VOCABULARY, (300,))], bs=4, seq_len=7)
    watched, plain = (awd_lstm_learner(dl, CrossEntropyLossFlat(), cbs) for cbs in ([ExplainRetainGraph()], []))
    for learn in watched, plain:
        learn.fit(2)
    assert torch.equal(weights(watched.model), weights(plain.model))
