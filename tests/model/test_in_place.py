"""Gradients added in place: the same update, with no second copy of a weight's gradient."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, OptimWrapper
from hypothesis import given
from hypothesis import strategies as st
from support import (
    EXACT,
    CpuMixedPrecision,
    RaiseAt,
    accumulation_error,
    error,
    learner,
    profiled_peak,
    randn,
    trained_pair,
)
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.model import in_place

WAYS = {
    "gathered": lambda: ([AccumulateGradients(16)], 4),
    "split": lambda: ([MicroBatch(3)], 16),
    "general": lambda: ([MicroBatch(3, whole_loss=True)], 16),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def added(monkeypatch):
    "The weights whose gradient was added in place. Here that is done for the smallest too."
    found, destination = set(), in_place._destination

    def note(weight):
        total = destination(weight)
        found.update([weight] * (total is not None))
        return total

    monkeypatch.setattr(in_place, "_destination", note)
    monkeypatch.setattr(in_place, "_BLOCK", 9)
    monkeypatch.setitem(in_place.LEAST_BYTES, "cpu", 0)
    return found


class Tied(nn.Module):
    def __init__(self, run=lambda block, x: block(x), **options):
        super().__init__()
        self.embed, self.head, self.run = nn.Embedding(7, 4, **options), nn.Linear(4, 7), run
        self.blocks = nn.ModuleList(nn.Sequential(Conv1D(6, 4), nn.ReLU(True), nn.Linear(6, 4, False)) for _ in "ab")
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + self.run(block, x)
        return self.head(x).mT


def tokens():
    return torch.randint(7, (37, 5)), torch.randint(7, (37, 5))


def matrices(learn):
    return {each for each in learn.model.parameters() if each.ndim == 2}


@ways
@pytest.mark.parametrize(
    "model",
    [
        Tied,
        partial(Tied, padding_idx=-2),
        partial(Tied, partial(checkpoint, use_reentrant=False)),
        partial(Tied, lambda block, x: block(block(x))),
        partial(Tied, lambda block, x: block(x) + block[2].weight.sum()),
    ],
    ids=["tied", "padding_idx", "torch's checkpoint", "called twice", "read elsewhere"],
)
def test_the_update_is_the_large_batchs(way, model, added):
    (cbs, bs), model = way(), model()
    ours, reference = trained_pair(model, tokens(), F.cross_entropy, cbs, bs)
    assert error(ours, reference, model) < EXACT and added == matrices(ours)
    assert not any("forward" in vars(module) for module in ours.model.modules())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_near_the_truth_as_it_is_without_us(dtype, added):
    model, data = Tied().float(), tokens()

    def half():
        return [CpuMixedPrecision(dtype, init_scale=64)]

    ours, reference = trained_pair(model, data, F.cross_entropy, shared=half)
    (truth := learner(model, data, 16, F.cross_entropy)).fit(2)
    assert 0 < error(ours, truth, model) < 2 * error(reference, truth, model) and added == matrices(ours)


class Subclassed(nn.Parameter):
    pass


def subclass(layer):
    layer.weight = Subclassed(layer.weight.detach())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_backward_hook(lambda *_: None),
        parametrizations.weight_norm,
        subclass,
    ],
    ids=["module's hook", "parametrised", "subclassed"],
)
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_it_steps_aside_for_one_weight(change, added):
    def fit(learn):
        change(learn.model.blocks[0][2])
        learn.fit(2)

    model = Tied()
    ours, reference = trained_pair(model, tokens(), F.cross_entropy, fit=fit)
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict(), rtol=1e-9, atol=1e-12)
    assert added == matrices(ours) - set(ours.model.blocks[0][2].parameters())


def test_a_hook_on_a_weight_sees_the_sum_that_was_made_in_place(added):
    def fit(learn):
        learn.model.blocks[0][2].weight.register_hook(torch.sign)
        learn.fit(2)

    ours, reference = trained_pair(model := Tied(), tokens(), F.cross_entropy, fit=fit)
    assert error(ours, reference, model) < EXACT and added == matrices(ours)


@pytest.mark.parametrize("options", [{"max_norm": 9.0}, {"sparse": True}])
def test_an_unusual_embedding_is_left_to_torch(options, added):
    model = nn.Sequential(nn.Embedding(7, 4, **options), nn.Flatten(), nn.Linear(20, 7)).double()
    data = torch.randint(7, (37, 5)), torch.randint(7, (37,))
    ours, reference = trained_pair(model, data, F.cross_entropy, opt=partial(sgd, mom=0))
    assert error(ours, reference, model) < EXACT and added == {ours.model[2].weight}


def sgd(parameters, mom, **options):
    return OptimWrapper(parameters, torch.optim.SGD, momentum=mom, **options)


class InputGradient(nn.Module):
    "Returns a derivative, as a network for a differential equation does."

    def __init__(self, derivative):
        super().__init__()
        self.net, self.derivative = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double(), derivative

    def forward(self, x):
        with torch.enable_grad():
            return self.derivative(self.net, x.clone().requires_grad_()) + self.net(x)


@ways
@pytest.mark.parametrize(
    "derivative",
    [
        lambda net, x: torch.autograd.grad(net(x).sum(), x, create_graph=True)[0],
        lambda net, x: torch.func.vmap(torch.func.grad(lambda row: net(row).sum()))(x),
    ],
    ids=["create_graph", "torch.func"],
)
def test_a_model_that_differentiates(way, derivative):
    assert accumulation_error(InputGradient(derivative), (randn(37, 5), randn(37, 5)), F.mse_loss, *way()) < EXACT


def test_a_callback_that_asks_autograd_gets_the_gradient_and_adds_none():
    seen = []

    def ask(callback):
        seen.append(torch.autograd.grad(callback.loss_grad, callback.model.embed.weight, retain_graph=True)[0].norm())

    cbs = [AccumulateGradients(16), Callback(before_backward=ask)]
    assert accumulation_error(Tied(), tokens(), F.cross_entropy, cbs) < EXACT and min(seen) > 0


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_keeps_its_one_graph(in_place, added):
    graphs, model, data = [], Tied(), tokens()
    ours = learner(model, data, 4, F.cross_entropy, [AccumulateGradients(16)])

    def backend(graph, _):
        return graphs.append(graph) or graph

    torch.compiler.reset()
    if in_place:
        ours.model.compile(backend=backend, fullgraph=True)
    else:
        ours.model = torch.compile(ours.model, backend=backend, fullgraph=True)
    ours.fit(2)
    (reference := learner(model, data, 16, F.cross_entropy)).fit(2)
    assert error(ours, reference, model) < EXACT and graphs and not added


def test_the_layers_are_put_back_after_an_error():
    learn = learner(Tied(), tokens(), 4, F.cross_entropy, [AccumulateGradients(16), RaiseAt("after_loss", 3, KeyError)])
    with pytest.raises(KeyError):
        learn.fit(1)
    assert not any("forward" in vars(module) for module in learn.model.modules())


def test_no_second_gradient_is_made():
    model, data = nn.Sequential(nn.Linear(1000, 1000)), (torch.randn(8, 1000), torch.randn(8, 1000))

    def peak():
        learn = learner(model, data, 8, F.mse_loss, [MicroBatch(2)], opt=partial(sgd, mom=0))
        return profiled_peak(lambda: learn.fit(2)) / model[0].weight.nbytes

    with patch.dict(in_place.LEAST_BYTES, cpu=2**40):
        assert peak() > 2
    assert peak() < 1.2


@given(st.lists(st.integers(1, 3), max_size=3), st.booleans(), st.sets(st.integers(0, 2), min_size=1))
def test_a_layers_gradients_are_torchs(shape, has_bias, trained):
    layer, x = nn.Linear(3, 2, has_bias).double(), randn(*shape, 3)
    tensors = [each.requires_grad_(index in trained) for index, each in enumerate([x, *layer.parameters()])]
    if not (tensors := [each for each in tensors if each.requires_grad]):
        return
    expected = torch.autograd.grad(layer(x).sin().sum(), tensors)
    with in_place.gradients_in_place(layer):
        for _ in range(2):
            layer(x).sin_().sum().backward()
    torch.testing.assert_close([each.grad / 2 for each in tensors], list(expected))
