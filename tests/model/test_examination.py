"""Models whose samples meet, or whose state moves."""

import copy
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, CrossEntropyLossFlat
from fastai.callback.training import GradientAccumulation
from random_models import MIXERS, STATEFUL, STEADY, Mixed
from real_models import WINDOW, Rows, Setup, Wired
from support import (
    EXACT,
    CpuMixedPrecision,
    Cropping,
    SkipValidation,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    profiled_peak,
    randn,
    said,
    trained_pair,
    uneven_loader,
    weights,
)
from torch import nn
from wording import refuses, warns

from fastai_accum import (
    AccumulateGradients,
    MicroBatch,
)


def setup_of(model, loss=F.cross_entropy, heavy=("body.0",), **options):
    return Setup(model.double(), list(zip(*classes(27), strict=True)), loss, heavy=heavy, lr=0.1, **options)


def around(middle):
    return setup_of(Wired(lambda m, x: m.head(m.middle(m.body(x))), body=mlp(4), middle=middle, head=nn.Linear(4, 3)))


def centred(h):
    return h - h.mean(0)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", [*MIXERS, *STATEFUL, *STEADY])
def test_micro_batch_is_exact(name, size):
    gap, rows = around((MIXERS | STATEFUL | STEADY)[name]()).error(WINDOW, MicroBatch(size))
    assert gap < EXACT and rows <= max(size, 2)


@pytest.mark.parametrize("bs", [1, 2, 4])
@pytest.mark.parametrize("name", [*MIXERS, *STATEFUL])
def test_accumulate_gradients_is_exact_where_it_can_join_the_batches(name, bs):
    gap, rows = around((MIXERS | STATEFUL)[name]()).error(bs, AccumulateGradients(WINDOW))
    assert gap < EXACT and rows <= max(bs, 2)


@pytest.mark.parametrize("bs", [1, 4])
@pytest.mark.parametrize("name", [*MIXERS, *STATEFUL])
def test_accumulate_gradients_stops_where_it_cannot(name, bs):
    model = Cropping(around((MIXERS | STATEFUL)[name]()).model)
    learn = learner(model, uneven_loader(classes(16), bs), None, F.cross_entropy)
    with refuses("model needs the whole batch", ""):
        learn.fit(1, cbs=AccumulateGradients(WINDOW))
    torch.testing.assert_close(learn.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    learn.fit(1, cbs=AccumulateGradients(WINDOW, exact=False))
    assert not torch.equal(weights(learn.model), weights(model))


@pytest.mark.parametrize("bs, make", [(2, lambda: AccumulateGradients(WINDOW)), (WINDOW, lambda: MicroBatch(2))])
@pytest.mark.parametrize("when", ["by the weights", "for large values"])
def test_a_layer_that_mixes_in_some_updates_only(when, bs, make):
    def mixed(m, h):
        is_time = int(m.body.bias[0].item() * 1e6) % 2 if when == "by the weights" else h.abs().max() > 20
        return centred(h) if is_time else h

    setup = setup_of(Wired(lambda m, x: m.head(mixed(m, m.body(x))), body=nn.Linear(5, 4), head=mlp(3, 4)), heavy=())
    setup.items[18] = (setup.items[18][0] * 100, setup.items[18][1])
    trained = [setup.trained(size, *cbs)[0] for size, cbs in ((bs, [make()]), (WINDOW, []))]
    torch.testing.assert_close(*map(weights, trained), rtol=0, atol=1e-12)


@pytest.mark.parametrize("bs", [1, 4])
@pytest.mark.parametrize("name", STEADY)
def test_state_that_is_free_of_the_data_moves_once_per_window(name, bs):
    assert around(STEADY[name]()).error(bs, AccumulateGradients(WINDOW))[0] < EXACT


@pytest.mark.parametrize("whole_loss", ["auto", True])
def test_spectral_norm_through_a_replay(whole_loss):
    setup = around(STEADY["spectral norm"]())
    setup.loss = lambda pred, y: F.cross_entropy(pred, y, torch.tensor([1, 9, 0.1]).double()) + pred.square().mean()
    assert setup.error(WINDOW, MicroBatch(3, whole_loss=whole_loss))[0] < EXACT


def test_a_model_that_returns_only_its_loss():
    def forward(m, x, y):
        return F.cross_entropy(m.head(centred(m.body(x))), y)

    setup = setup_of(Wired(forward, body=mlp(4), head=nn.Linear(4, 3)), lambda loss, y: loss, n_inp=2)
    setup.items = [(x, y, y) for x, y in setup.items]
    assert setup.error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=EXACT), 3)
    assert setup.error(4, AccumulateGradients(WINDOW))[0] < EXACT


@pytest.mark.parametrize("how", ["flag", "number", "hook", "layer", "mode"])
def test_a_model_is_examined_again_when_it_changes(how):
    def forward(m, x):
        h = m.middle(m.body(x))
        return m.head(h - m.strength * h.mean(0) if m.is_on and m.middle.training else h)

    def before_batch(callback):
        model, is_time = callback.learn.model, callback.learn.train_iter == 1
        model.middle.training = how != "mode" or callback.learn.train_iter > 0
        if is_time and how == "hook":
            model.middle._forward_hooks or model.middle.register_forward_hook(lambda _, xb, h: centred(h))
        elif is_time and how == "layer":
            model.middle = Mixed(centred)
        elif is_time:
            model.is_on, model.strength = True, 0.5

    first = {"flag": (False, 0.5), "mode": (True, 0.5)}.get(how, (True, 0.0))
    parts = {"body": mlp(4), "middle": nn.Identity(), "head": nn.Linear(4, 3).double()}
    model, shared = (
        Wired(forward, is_on=first[0], strength=first[1], **parts),
        lambda: [Callback(before_batch=before_batch)],
    )
    assert error(*trained_pair(model, classes(), F.cross_entropy, [MicroBatch(4)], 16, shared=shared), model) < EXACT
    assert accumulation_error(model, classes(), F.cross_entropy, shared=shared) < EXACT


def test_a_model_that_is_unchanged_is_examined_once():
    learn = learner(mlp(), classes(64), 4, F.cross_entropy, [AccumulateGradients(16)])
    learn.model.register_forward_pre_hook(rows := Rows())
    learn.fit(1)
    del rows.seen[:]
    learn.fit(2)
    assert list(rows.seen) == [4] * 64


@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        lambda h: torch.rand(len(h), 1),
        lambda h: F.gumbel_softmax(h),
        lambda h: torch.tensor([[random.random()] for _ in h]),
        lambda h: torch.distributions.Gamma(h.exp(), 1.0).rsample(),
    ],
)
def test_noise_is_not_taken_for_mixing_and_does_not_hide_it(noise):
    around(Mixed(lambda h: h + noise(h))).trained(WINDOW, MicroBatch(4, whole_loss=False))
    with refuses("model needs the whole batch", "its samples affect each other"):
        around(Mixed(lambda h: centred(h) + noise(h))).trained(WINDOW, MicroBatch(4, whole_loss=False))


def test_the_examination_leaves_no_trace():
    model = around(STATEFUL["average in a parameter"]()).model
    model.head = nn.LazyLinear(3).double()
    nn.init.zeros_(model.body[2].bias)
    learn = learner(model, classes(8), 8, F.cross_entropy, [MicroBatch(4)])
    learn.get_preds()
    assert learn.model.head.weight.std(0).min() > 0
    assert torch.equal(weights(learn.model.body), weights(model.body))


@pytest.mark.parametrize("bs", [1, 4])
def test_the_examination_takes_no_more_memory_than_a_micro_batch(bs):
    model, ids = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 4000)), torch.randint(9, (16, 64))
    loss = CrossEntropyLossFlat()
    learners = [learner(model, (ids, ids), bs, loss, [make(8)]) for make in (AccumulateGradients, GradientAccumulation)]
    ours, stock = (profiled_peak(lambda learn=learn: learn.fit(1)) for learn in learners)
    assert ours <= 1.05 * stock


class Posterior:
    def __init__(self, mean):
        self.mean = mean


def changes_an_input(m, x):
    changed = m.in_place(x := x.clone())
    return m.head(centred(m.body(x)) + changed[:, :4])


def reads_a_note(m, x):
    return m.head(centred(m.body(x)) + m.body.last.mean(0)[:4])


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.head(centred(m.wrap(m.body(x)).mean)),
        changes_an_input,
        reads_a_note,
    ],
)
def test_parts_that_pass_values_by_other_ways_are_not_split(forward):
    body = Wired(lambda m, x: setattr(m, "last", x.sin()) or m.net(x), net=mlp(4))
    wrap = Wired(lambda m, h: Posterior(m.layer(h)), layer=nn.Linear(4, 4))
    in_place = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 5))
    model = Wired(forward, body=body, wrap=wrap, in_place=in_place, head=nn.Linear(4, 3))
    assert setup_of(model, heavy=("body.net.0",)).error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=EXACT), 3)


def test_a_hook_that_hands_a_value_across_parts():
    stored = {}
    model = Wired(lambda m, x: m.head(centred(m.body(x)) + stored["h"][:, :4]), body=mlp(4), head=nn.Linear(4, 3))
    model.body[1].register_forward_hook(lambda layer, xb, h: stored.update(h=h))
    assert setup_of(model).error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=EXACT), 3)


def test_a_model_without_parts_is_exact_and_says_that_nothing_is_split():
    model = Wired(lambda m, x: centred(x @ m.weight), weight=nn.Parameter(randn(5, 3)))
    with warns("no part to split"):
        assert setup_of(model, heavy=()).error(WINDOW, MicroBatch(3))[0] < EXACT


def test_a_callbacks_own_call_finds_the_parts_too():
    def before_step(callback):
        F.cross_entropy(callback.learn.model(*callback.learn.xb), *callback.learn.yb).backward()

    setup = around(Mixed(centred))
    (ours, rows), (reference, _) = (
        setup.trained(WINDOW, Callback(before_step=before_step), *cbs) for cbs in ([MicroBatch(3)], [])
    )
    torch.testing.assert_close(weights(ours), weights(reference))
    assert rows == 3


def test_the_model_is_as_it_was_afterwards():
    setup = around(Mixed(centred))
    model, _ = setup.trained(WINDOW, MicroBatch(3))
    for layer, original in zip(model.modules(), setup.model.modules(), strict=True):
        assert vars(layer).keys() == vars(original).keys() and not layer._forward_hooks
    assert copy.deepcopy(model)(randn(9, 5)).shape == (9, 3)


def pooled_with_batchnorm():
    body = nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 2), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    return Wired(lambda m, x: m.head(m.body(x)), body=body, head=nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))


def test_batchnorm_in_a_head_sees_the_whole_batch():
    setup = setup_of(pooled_with_batchnorm(), heavy=("body.1",))
    assert setup.error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=EXACT), 3)


@pytest.mark.parametrize("whole_loss", ["auto", True])
def test_stock_batchnorm_is_not_left_with_one_row(whole_loss):
    learn = learner(
        nn.Sequential(mlp(), nn.Unflatten(1, (3, 1)), nn.BatchNorm1d(3), nn.Flatten()).double(),
        classes(9),
        9,
        F.cross_entropy,
        [MicroBatch(4, whole_loss=whole_loss, exact=False)],
    )
    sizes = []
    learn.model.register_forward_pre_hook(lambda model, xb: sizes.append(len(xb[0])))
    said(learn.fit, 1, cbs=SkipValidation())
    assert sizes[-3:] == [4, 3, 2]


def deep():
    blocks = nn.Sequential(*(nn.Sequential(mlp(4, 4), Mixed(centred) if i == 1 else nn.Tanh()) for i in range(3)))
    return setup_of(Wired(lambda m, x: m.blocks(m.body(x)), body=mlp(4), blocks=blocks))


def test_parts_under_autocast():
    setup, dtypes = replace(deep(), dtype=torch.float32), set()
    setup.items = [(x.float(), y) for x, y in setup.items]
    setup.model.body.register_forward_hook(lambda layer, xb, h: dtypes.add(h.dtype))
    (ours, rows), (reference, _) = (
        setup.trained(WINDOW, CpuMixedPrecision(torch.bfloat16), *cbs) for cbs in ([MicroBatch(3)], [])
    )
    assert (weights(ours) - weights(reference)).norm() < 0.03 * (weights(reference) - weights(setup.model)).norm()
    assert dtypes == {torch.bfloat16} and rows == 3


@pytest.mark.parametrize("most", [2, 3])
def test_parts_find_the_size_that_the_device_takes(most):
    def limit(layer, xb):
        if len(xb[0]) > most:
            raise torch.OutOfMemoryError("out of memory")

    setup, splitter = around(Mixed(centred)), MicroBatch()
    ours, reference = setup.learner(WINDOW, splitter), setup.learner(WINDOW)
    ours.model.body[0].register_forward_pre_hook(limit)
    for learn in ours, reference:
        learn.fit(2, 0.1)
    assert splitter.micro_size == most and error(ours, reference, setup.model) < EXACT


def test_a_compiled_model_is_examined_as_it_was_written():
    setup = around(Mixed(centred))
    ours, reference = setup.learner(WINDOW, MicroBatch(3)), setup.learner(WINDOW)
    ours.model = torch.compile(ours.model, backend="eager")
    with warns("parts are compiled"):
        ours.fit(1, 0.1)
    reference.fit(1, 0.1)
    assert error(ours, reference, setup.model) < EXACT


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part():
    setup = around(Mixed(centred))
    setup.model.head = torch.jit.script(setup.model.head)
    assert setup.error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=EXACT), 3)


def test_a_model_that_takes_one_sample_only_has_its_state_examined():
    def forward(m, x):
        assert len(x) == 1 or m.takes_more
        return m.net(x)

    model, data = Wired(forward, net=nn.utils.spectral_norm(nn.Linear(5, 3)).double(), takes_more=False), classes(16)
    ours, reference = (
        learner(model, data, 1, F.cross_entropy, [AccumulateGradients(8)]),
        learner(model, data, 8, F.cross_entropy),
    )
    reference.model.takes_more = True
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


@pytest.mark.parametrize(
    "finish, bs, make",
    [
        (lambda loss: loss, 2, lambda: AccumulateGradients(WINDOW)),
        (lambda loss: loss, WINDOW, lambda: MicroBatch(3)),
        (lambda loss: loss, WINDOW, lambda: MicroBatch(3, whole_loss=True)),
        (torch.sqrt, WINDOW, lambda: MicroBatch(3)),
    ],
)
def test_a_teacher_that_follows_its_student_within_forward(finish, bs, make):
    def forward(m, x):
        for old, new in zip(m.teacher.parameters(), m.body.parameters(), strict=True):
            old.data.lerp_(new.data, 0.3 * m.training)
        return finish(F.mse_loss(m.body(x), m.teacher(x.flip(1))))

    setup = setup_of(Wired(forward, body=mlp(), teacher=mlp().requires_grad_(False)), lambda loss, y: loss)
    assert setup.error(bs, make())[0] < EXACT


@pytest.mark.parametrize("bs", [1, 4])
def test_a_hook_that_collects_features_sees_each_sample_once(bs):
    model, collected = Wired(lambda m, x: {"logits": m.body(x), "scale": x.mean()}, body=mlp()), []
    model.body.register_forward_hook(lambda layer, xb, h: collected.append(len(h)))
    loss = lambda output, y: F.cross_entropy(output["logits"], y)  # noqa: E731
    learn = learner(model, classes(8), bs, loss, [AccumulateGradients(8)])
    learn.add_cb(Callback(after_loss=lambda callback: setattr(callback.learn, "pred", callback.learn.pred["logits"])))
    learn.get_preds()
    assert collected == [bs] * (8 // bs)


@pytest.mark.parametrize("key", ["new", "old"])
def test_a_part_that_writes_into_a_dictionary_it_is_given(key):
    def forward(m, x):
        h = m.body(x, found := {"old": torch.zeros(len(x), 4)})
        return m.head(centred(h) + found[key])

    body = Wired(lambda m, x, found: found.update({key: (h := m.net(x)).sin()}) or h, net=mlp(4))
    setup = setup_of(Wired(forward, body=body, head=nn.Linear(4, 3)), heavy=("body.net.0",))
    assert setup.error(WINDOW, MicroBatch(3)) == (pytest.approx(0, abs=EXACT), 3)
