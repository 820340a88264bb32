"""What callbacks, hooks and losses do with the model in the middle of a fit."""

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback
from fastai.callback.hook import hook_output
from real_models import Wired
from support import (
    EXACT,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    randn,
    said,
    trained_pair,
)
from torch import nn

from fastai_accum import (
    AccumulateGradients,
    MicroBatch,
)

WAYS = {
    "gathered": (4, lambda: [AccumulateGradients(16)]),
    "split": (16, lambda: [MicroBatch(4)]),
    "one pass": (16, lambda: [MicroBatch(4, whole_loss=False)]),
    "general": (16, lambda: [MicroBatch(4, whole_loss=True)]),
}
ways = pytest.mark.parametrize("bs, make", WAYS.values(), ids=WAYS)
STATE = "dl iter n_iter epoch n_epoch pct_train train_iter xb yb loss loss_grad pred training"


class Evaluating(Callback):
    "Calls `evaluate(learn)` at each `event` of training, and puts back what fastai's validation overwrites."

    order, run_valid = 70, False

    def __init__(self, event, evaluate):
        self.evaluate, self.results = evaluate, []
        setattr(self, event, self.call)

    def call(self):
        learn = self.learn
        before = {name: getattr(learn, name, None) for name in STATE.split()}
        self.results.append(self.evaluate(learn))
        vars(learn).update(before)
        learn.model.train()


EVALUATIONS = {
    "validate": lambda learn: torch.tensor(learn.validate()[0]),
    "get_preds": lambda learn: learn.get_preds(inner=True)[0],
    "one batch": lambda learn: learn.get_preds(dl=[(torch.ones(1, 5).double(),)], inner=True)[0],
}


@ways
@pytest.mark.parametrize("event", ["before_batch", "after_loss", "before_step", "after_step", "after_batch"])
@pytest.mark.parametrize("name", EVALUATIONS)
def test_evaluating_in_mid_epoch_leaves_the_fit_alone(name, event, bs, make):
    model = mlp()
    ours, reference = trained_pair(
        model,
        classes(),
        F.cross_entropy,
        make(),
        bs,
        shared=lambda: [Evaluating(event, EVALUATIONS[name])],
        fit=lambda learn: learn.fit(1),
    )
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.evaluating.results[-1], reference.evaluating.results[-1])


def wide():
    "Its middle layer is large enough for gradients to be added in place."
    return nn.Sequential(nn.Linear(5, 384), nn.Tanh(), nn.Linear(384, 384), nn.Tanh(), nn.Linear(384, 3)).double()


@pytest.mark.parametrize("bs, make", [WAYS[name] for name in ("gathered", "split", "general")])
@pytest.mark.parametrize("first, then", [(True, False), (False, True)])
def test_a_layer_frozen_or_thawed_between_the_passes(first, then, bs, make):
    def shared():
        before = Callback(before_batch=lambda callback: callback.model[2].requires_grad_(first) and None)
        after = Callback(after_loss=lambda callback: callback.model[2].requires_grad_(then) and None)
        return [before, after]

    assert accumulation_error(wide(), classes(), F.cross_entropy, make(), bs, shared=shared) < EXACT


@ways
@pytest.mark.parametrize("layer", [0, 2])
def test_hooks_on_the_node_that_accumulates_see_the_whole_gradient_once(layer, bs, make):
    class Hooking(Callback):
        def before_fit(self):
            weight, self.seen = self.learn.model[layer].weight, []
            self.node = torch.autograd.graph.get_gradient_edge(weight).node
            self.node.register_prehook(lambda gradients: (gradients[0].clamp(-0.01, 0.01),))
            self.node.register_hook(lambda *_: self.seen.append(weight.grad.clone()))
            weight.register_post_accumulate_grad_hook(lambda own: self.seen.append(own.grad.clone()))

    ours, reference = trained_pair(model := wide(), classes(), F.cross_entropy, make(), bs, shared=lambda: [Hooking()])
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.hooking.seen, reference.hooking.seen)


def embedding(is_tied=False, **options):
    def forward(m, ids):
        hidden = m.embed(ids).tanh().mean(1)
        return F.linear(hidden, m.embed.weight.clone())[:, :3] if is_tied else m.head(hidden)

    return Wired(forward, embed=nn.Embedding(3000, 50, **options), head=nn.Linear(50, 3)).double()


@pytest.mark.parametrize("bs, make", list(WAYS.values())[:2])
@pytest.mark.parametrize(
    "options", [{"scale_grad_by_freq": True}, {"max_norm": 1.0}, {"max_norm": 1.0, "is_tied": True}]
)
def test_embeddings_that_depend_on_the_batchs_tokens(options, bs, make):
    model, data = embedding(**options), (torch.randint(40, (32, 4)), torch.randint(3, (32,)))
    gap, messages = said(accumulation_error, model, data, F.cross_entropy, make(), bs)
    assert gap < EXACT and all("no memory is saved" in each for each in messages)


@pytest.mark.parametrize("bs, make", list(WAYS.values())[:2])
@pytest.mark.parametrize("keeps", ["stored", "listed"])
@pytest.mark.parametrize("width", [3, 9000])
def test_a_feature_from_a_hook_in_the_loss(width, keeps, bs, make):
    def trained(bs, *cbs):
        learn, features = learner(model, data, bs, F.cross_entropy, cbs), []
        hook = hook_output(learn.model[0], detach=False)
        learn.model[1].register_forward_hook(lambda layer, inputs, output: features.append(output))

        def loss(pred, y):
            feature = hook.stored if keeps == "stored" else features[0]
            if keeps == "listed":
                features.clear()
            return F.cross_entropy(pred, y, ignore_index=1) + feature.abs().mean()

        learn.loss_func = loss
        learn.fit(2)
        return learn

    model, data = mlp(width), classes()
    assert error(trained(bs, *make()), trained(16), model) < EXACT


def test_a_loss_that_couples_a_hooks_features():
    def trained(*cbs):
        learn = learner(model, data, 16, F.cross_entropy, cbs)
        hook = hook_output(learn.model[1], detach=False)
        learn.loss_func = lambda pred, y: F.cross_entropy(pred, y) + hook.stored.std(0).mean()
        learn.fit(2)
        return learn

    model, data = nn.Sequential(mlp(4), nn.Tanh(), mlp(3, 4)), classes()
    assert error(trained(MicroBatch(4)), trained(), model) < EXACT


@pytest.mark.parametrize("bs, make", list(WAYS.values())[:2])
def test_a_derivative_in_the_loss(bs, make):
    def forward(m, x):
        with torch.enable_grad():
            return m.net(x := x.detach().requires_grad_()), x

    def loss(out, y):
        with torch.enable_grad():
            return F.mse_loss(torch.autograd.grad(out[0].sum(), out[1], create_graph=True)[0], y)

    x = randn(32, 5)
    assert accumulation_error(Wired(forward, net=mlp(1)), (x, x), loss, make(), bs) < EXACT


@pytest.mark.parametrize("event", ["before_step", "after_batch"])
def test_large_predictions_are_kept_for_a_callback_that_reads_them(event):
    def shared():
        return [Watch(event, lambda learn: learn.pred.detach().argmax(1))]

    ours, reference = trained_pair(mlp(9000), classes(32), F.cross_entropy, [MicroBatch(4)], 16, shared=shared)
    torch.testing.assert_close(ours.watch.seen, reference.watch.seen)


@pytest.mark.parametrize("has_targets", [True, False])
@pytest.mark.parametrize("width", [3, 9000])
def test_a_model_that_reuses_its_output_buffer(width, has_targets):
    def forward(m, x):
        return buffer[: len(x)].copy_(m.net(x))

    model, (x, y), buffer = Wired(forward, net=mlp(width)), classes(32), torch.empty(4, width).double()
    batches = list(zip(*(each.split(16) for each in (x, y)[: 1 + has_targets]), strict=True))
    learn = learner(model, (x, y), 16, F.cross_entropy, [MicroBatch(4)])
    torch.testing.assert_close(learn.get_preds(dl=batches)[0], model.net(x).detach())
