"""Which route a window takes, and that the general one is the reference in every setting."""

import gc
import pickle
from weakref import WeakSet

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, Datasets, ItemGetter, load_learner
from loss_cases import WEIGHT, info_nce
from real_models import Rows, Wired
from support import (
    EXACT,
    ClassesFirst,
    CpuMixedPrecision,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    one_by_one_pair,
    padded_tokens,
    randn,
    trained_pair,
    weights,
)
from torch import nn
from wording import refuses

from fastai_accum import (
    AccumulateGradients,
    MicroBatch,
)


def rmse(pred, y):
    return F.cross_entropy(pred, y).sqrt()


def largest_call(layer):
    layer.register_forward_pre_hook(rows := Rows())
    return lambda: rows.most


def each(pred, y):
    return F.cross_entropy(pred, y, reduction="none")


LOSSES = {
    "stock": nn.CrossEntropyLoss(weight=WEIGHT),
    "sum by len": lambda pred, y: each(pred, y).sum() / len(y),
    "guarded mask": lambda pred, y: each(pred, y).sum() / ((y >= 0).double().sum() + 1e-3),
    "einsum": lambda pred, y: torch.einsum("nt->", each(pred, y)),
    "root": rmse,
    "softmax over samples": lambda pred, y: F.cross_entropy(pred.softmax(0), y),
}


def table():
    return nn.Parameter(randn(4, 3))  # as many rows as a micro-batch


OUTPUTS = {
    "a mean over tokens": (
        lambda m, x, y: (m.net(x), F.cross_entropy(m.net(x).mT, y)),
        lambda out, y: out[1].sqrt() + out[0].std(),
    ),
    "a sum and its count": (
        lambda m, x, y: {"sum": each(m.net(x).mT, y).sum(), "count": (y >= 0).sum()},
        lambda out, y: (out["sum"] / out["count"]).sqrt(),
    ),
    "shared": (
        lambda m, x, y: (m.net(x), m.table.tanh(), m.table.mean().exp()),
        lambda out, y: (out[0] @ out[1].T * out[2]).std(),
    ),
    "flattened": (lambda m, x, y: m.net(x).flatten(0, 1), lambda out, y: rmse(out, y.flatten())),
    "flattened, time first": (
        lambda m, x, y: m.net(x).transpose(0, 1).flatten(0, 1),
        lambda out, y: rmse(out, y.T.flatten()),
    ),
    "time first": (
        lambda m, x, y: m.net(x)[:, :4].transpose(0, 1),
        lambda out, y: rmse(out.permute(1, 2, 0), y[:, :4]),
    ),
    "picked": (lambda m, x, y: m.net(x[y >= 0]), lambda out, y: rmse(out, y[y >= 0])),
    "listed by sample": (lambda m, x, y: list(m.net(x)), lambda out, y: rmse(torch.stack(out).mT, y)),
    "squeezed": (lambda m, x, y: m.net(x)[:, 0, :1].squeeze(), lambda out, y: (out - y[:, 0]).std()),
    "only with a graph": (
        lambda m, x, y: [m.net(x), *[m.net(-x)] * torch.is_grad_enabled()],
        lambda out, y: sum(rmse(pred.mT, y) for pred in out),
    ),
}


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("whole_loss", ["auto", True])
@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_of_any_layout(name, whole_loss, size):
    (forward, loss), (x, y) = OUTPUTS[name], padded_tokens(shortest=1)
    model, cbs = Wired(forward, net=mlp(), table=table()), [MicroBatch(size, whole_loss=whole_loss)]
    ours, reference = trained_pair(model, (x, y, y), loss, cbs, 16, n_inp=2, lr=0.01)
    assert error(ours, reference, model) < EXACT
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]), rel=1e-7)


def siamese(m, x):
    first, second = m.body(x * m.gain), m.body(x.flip(1))
    return m.head(first - first.mean(0)) + (first @ second.T).softmax(1) @ second[:, :3]


@pytest.mark.parametrize("modules", ["body", nn.Sequential, ["body.0", "body.2"]])
def test_named_modules_are_split_and_the_rest_sees_the_batch(modules):
    model = Wired(siamese, body=mlp(8), head=nn.Linear(8, 3).double(), gain=nn.Parameter(randn(5)))
    ours = learner(model, classes(38), 16, F.cross_entropy, [MicroBatch(3, modules=modules)])
    reference, largest = learner(model, classes(38), 16, F.cross_entropy), largest_call(ours.model.body[0])
    reference.dls = ours.dls
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT and largest() == 3
    torch.testing.assert_close(ours.get_preds(), reference.get_preds())


@pytest.mark.parametrize("options", [{}, {"whole_loss": True}, {"modules": "net"}])
def test_an_output_that_pairs_samples(options):
    model = Wired(lambda m, x: m.net(x) @ m.net(x.flip(1)).T, net=mlp())
    loss = lambda pred, y: F.cross_entropy(pred, torch.arange(len(y)))  # noqa: E731
    assert accumulation_error(model, classes(), loss, [MicroBatch(4, **options)], 16) < EXACT


def test_a_hook_that_a_model_installs_on_first_use_is_installed_once():
    def forward(m, x):
        if not getattr(m, "is_hooked", False):
            m.net.register_forward_hook(lambda layer, inputs, output: 2 * output)
            m.is_hooked = True
        return m.net(x)

    assert accumulation_error(Wired(forward, net=mlp()), classes(), rmse, [MicroBatch(4)], 16) < EXACT


def test_a_gradient_penalty_goes_through_a_split_call():
    def penalty(callback):
        x = callback.learn.x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(callback.learn.model(x).square().sum(), x, create_graph=True)
        callback.learn.loss_grad = callback.learn.loss_grad + slope.square().mean().sqrt()

    def shared():
        return [Callback(before_backward=penalty)]

    assert accumulation_error(mlp(), classes(), F.cross_entropy, [MicroBatch(4)], 16, shared=shared) < EXACT


@pytest.mark.parametrize("event", ["before_batch", "after_batch", "after_epoch"])
def test_a_callbacks_own_call_of_the_model_is_split(event):
    x, model = randn(11, 5), mlp()
    ours, reference = (learner(model, classes(38), 16, F.cross_entropy, cbs) for cbs in ([MicroBatch(4)], []))
    reference.dls, largest, seen = ours.dls, largest_call(ours.model[0]), ([], [])
    for learn, own in zip((ours, reference), seen, strict=True):
        learn.fit(1, cbs=Callback(**{event: lambda callback, own=own: own.append(callback.learn.model(x).detach())}))
    torch.testing.assert_close(*seen)
    assert largest() == 4


def test_the_scaled_loss_goes_backward_in_float16():
    model, data = mlp().float(), (torch.randn(512, 5), torch.randn(512, 3))
    loss = lambda pred, y: 1e-3 * info_nce(pred, y)  # noqa: E731
    exact = learner(model, data, 512, loss, lr=100)
    ours = learner(model, data, 512, loss, [MicroBatch(64), CpuMixedPrecision(torch.float16)], lr=100)
    for learn in ours, exact:
        learn.fit(1)
    assert error(ours, exact, model) < 3e-3


class Exporting(Callback):
    def after_epoch(self):
        self.learn.export("during.pkl")


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_made_during_a_fit_predicts():
    learn, x = learner(mlp(), classes(), 16, rmse, [MicroBatch(4), Exporting()]), randn(9, 5)
    learn.dls = Datasets(
        list(zip(*classes(), strict=True)), [ItemGetter(0), ItemGetter(1)], splits=[range(32), range(32, 37)]
    ).dataloaders(16, num_workers=0)
    learn.fit(1)
    loaded = load_learner("during.pkl")
    assert vars(loaded.model).keys() == vars(mlp()).keys()
    torch.testing.assert_close(loaded.get_preds(dl=[(x, torch.zeros(9).long())])[0], learn.model(x).detach())
    assert pickle.loads(pickle.dumps(loaded.micro_batch)).micro_size == 4


@pytest.mark.parametrize("name", LOSSES)
def test_no_micro_batchs_activations_wait_for_the_garbage_collector(name):
    learn, alive, counts = learner(ClassesFirst(), padded_tokens(), 16, LOSSES[name], [MicroBatch(4)]), WeakSet(), []

    def note(layer, inputs, output):
        alive.add(output.untyped_storage())
        counts.append(len(alive))

    learn.model.body[1].register_forward_hook(note)
    gc.disable()
    try:
        learn.fit(1)
    finally:
        gc.enable()
    assert set(counts) == {1}


def test_rescale_samples_on_micro_batch():
    cbs, loss = [MicroBatch(3, rescale="samples")], nn.CrossEntropyLoss(reduction="sum")
    assert accumulation_error(mlp(), classes(), loss, cbs, 16, reference_loss=F.cross_entropy) < EXACT


@pytest.mark.filterwarnings("ignore::fastai_accum.AccumulationWarning")
@pytest.mark.parametrize("size", [1, 4])
def test_retinanets_mean_per_image_is_no_worse_than_under_stock_accumulation(size):
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8))
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    model = RetinaNet(backbone, 3, anchor_generator=anchors, min_size=32, max_size=32).double()
    pictures, corners = list(torch.rand(16, 3, 32, 32).double()), [torch.rand(1 + i % 3, 2) * 14 for i in range(16)]
    targets = [{"boxes": torch.cat([c, c + 12], 1).double(), "labels": torch.ones(len(c)).long()} for c in corners]

    def trained(bs, *cbs):
        batches = [(pictures[i : i + bs], targets[i : i + bs], targets[i : i + bs]) for i in range(0, 16, bs)]
        learn = learner(model, batches, None, lambda losses, _: sum(losses.values()), cbs, n_inp=2)
        learn.dls.valid = []
        learn.remove_cb(learn.recorder).fit(1, 0.01)
        return learn

    assert error(trained(size, AccumulateGradients(8)), trained(8), model) < EXACT


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: MicroBatch(4, rescale=lambda pred, y: None), "rescale must return"),
        (lambda: MicroBatch(4, rescale=lambda pred, y: 0), "rescale returned 0"),
        (lambda: AccumulateGradients(32, rescale=lambda pred, y: None), "rescale must return"),
        (lambda: AccumulateGradients(32, rescale=lambda pred, y: 0), "rescale returned 0"),
        (lambda: AccumulateGradients(lambda progress: None), "schedule for n_samples gave None"),
        (lambda: MicroBatch(4, rescale="mean"), "rescale must be"),
        (lambda: MicroBatch(4, modules="encoder"), "modules has 'encoder'"),
        (lambda: MicroBatch(4, modules=nn.Linear(1, 1)), "modules has Linear"),
        (lambda: MicroBatch(4, modules="0.weight"), "modules='0.weight' must name modules"),
        (lambda: MicroBatch(4, modules=[]), r"modules=\[\] must name"),
        (lambda: MicroBatch(4, modules="0", whole_loss=False), "modules must name"),
    ],
)
def test_bad_input_names_the_argument(make, cause):
    model = mlp()
    learn = learner(model, classes(), 16, F.cross_entropy)
    with pytest.raises(ValueError, match=cause):
        learn.fit(1, cbs=make())
    assert torch.equal(weights(learn.model), weights(model)) and vars(learn.model).keys() == vars(model).keys()


@pytest.mark.parametrize(
    "halves", [lambda p: p.chunk(2), lambda p: p.split(len(p) // 2), lambda p: p.view(2, -1).unbind()]
)
def test_halves_of_the_batch_are_not_proved_to_be_samples_of_their_own(halves):
    def loss(pred, y):
        return torch.sub(*halves(pred)).square().mean()

    assert accumulation_error(mlp(), classes(32), loss, [MicroBatch(4)], 16) < EXACT
    assert accumulation_error(mlp(), classes(32), loss) < EXACT
    with refuses("loss needs the whole batch"):
        one_by_one_pair(mlp(), classes(32), loss)
