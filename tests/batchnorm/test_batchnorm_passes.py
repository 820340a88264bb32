"""The cheap passes of exact BatchNorm, and sliding mode's first estimate."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import AWD_LSTM, awd_lstm_clas_config, get_text_classifier
from real_models import RealRows, Wired
from support import EXACT, SkipValidation, Watch, classes, error, learner, profiled_peak, trained_pair
from torch import nn
from torch.utils.checkpoint import checkpoint
from vision_models import cnn, images

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, MicroBatch

ROUTES = {
    "gathered": lambda size: (size, AccumulateGradients(16)),
    "split": lambda size: (16, MicroBatch(size)),
    "summed": lambda size: (16, MicroBatch(size, whole_loss=False)),
}


def wide(depth=6, width=96):
    "Its gradients take more room than a window's activations."
    blocks = (nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 3)).double()


def exactly(model, data, route, size=4, prepare=lambda learn: None):
    "The learner, after an epoch that has ended where the reference does."
    bs, callback = ROUTES[route](size)
    ours = learner(model, data, bs, F.cross_entropy, [callback, AccumulateBatchNorm(exact=True), SkipValidation()])
    reference = learner(model, data, 16, F.cross_entropy, [SkipValidation()])
    prepare(ours)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())
    return ours


@pytest.fixture
def no_solver(monkeypatch):
    monkeypatch.setattr("fastai_accum.batchnorm.exact.ExactStatistics._plan", lambda *_: None)


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("route", ROUTES)
def test_repeated_passes_hand_the_gradient_over_once(route, no_solver):
    made = RealRows()
    hook = lambda weight: made(None, [weight])  # noqa: E731
    prepare = lambda learn: learn.model[0].weight.register_post_accumulate_grad_hook(hook)  # noqa: E731
    passes = exactly(wide(), classes(16), route, prepare=prepare).accumulate_batch_norm.passes
    assert passes[0] >= 7 and len(made.seen) == 1


def test_tol_stops_early(no_solver):
    model, cbs = wide(12), [AccumulateGradients(16), AccumulateBatchNorm(exact=True, tol=1e-2)]
    assert EXACT < error(*trained_pair(model, classes(16), F.cross_entropy, cbs), model) < 1e-2


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_sweeps_through_a_reentrant_checkpoint(route):
    def forward(m, x):
        return m.net[2:](checkpoint(m.net[1], m.net[0](x), use_reentrant=True) if m.checkpoints else m.net[:2](x))

    model = Wired(forward, net=wide(3), checkpoints=False)
    exactly(model, classes(16), route, prepare=lambda learn: setattr(learn.model, "checkpoints", True))


def test_gradients_that_are_views_of_one_buffer_stay_so():
    def flatten(learn):
        sizes = [parameter.numel() for parameter in learn.model.parameters()]
        learn.flat = torch.zeros(sum(sizes), dtype=torch.float64)
        for parameter, part in zip(learn.model.parameters(), learn.flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        learn.create_opt()
        learn.opt.zero_grad = learn.flat.zero_

    learn = exactly(wide(), classes(32), "gathered", prepare=flatten)
    assert {p.grad.untyped_storage().data_ptr() for p in learn.model.parameters()} == {learn.flat.data_ptr()}


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize(
    "make, data", [(partial(wide, 6, 256), lambda: classes(32)), (cnn, lambda: images(32, side=48))]
)
def test_exact_mode_takes_one_micro_batchs_memory_and_the_inputs(make, data):
    x, y = data()

    def peak(*cbs):
        return profiled_peak(partial(learner(make(), (x, y), 4, F.cross_entropy, [*cbs, SkipValidation()]).fit, 1))

    inputs = x[: 16 + 4].nbytes  # the joined batch, and the first of the loader's, which fastai's loop holds
    assert peak(AccumulateGradients(16), AccumulateBatchNorm(exact=True)) - inputs < 1.1 * peak()


def gradients():
    return [Watch("before_step", lambda learn: torch.cat([p.grad.flatten() for p in learn.model.parameters()]))]


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("route", ["gathered", "split"])
def test_a_text_classifiers_first_updates_are_of_the_right_length(route):
    "Its head normalises a single row for each sample, and two of them give no variance to speak of."
    bs, callback = ROUTES[route](2)
    data, found = (torch.randint(2, 50, (48, 9)), torch.randint(3, (48,))), []
    for size, cbs in (bs, [callback, AccumulateBatchNorm()]), (16, []):
        learn = learner(nn.Identity(), data, size, lambda pred, y: F.cross_entropy(pred[0], y), [*cbs, *gradients()])
        torch.manual_seed(0)
        config = awd_lstm_clas_config | {"emb_sz": 16, "n_hid": 16, "n_layers": 1}
        learn.model = get_text_classifier(AWD_LSTM, 50, 3, config=config, drop_mult=1e-12, ps=[0.0])
        learn.fit(1, 0.0, cbs=SkipValidation())
        found.append(torch.stack(learn.watch.seen).norm(dim=1))
    assert (found[0] / found[1]).max() < 4


@pytest.mark.parametrize("route", ["gathered", "split"])
def test_the_first_estimate_waits_for_32_samples_only_and_counts_each_once(route):
    "With a weight of zero the layer passes nothing on, so the rest of the model must train exactly."
    norm = nn.BatchNorm1d(5).double().requires_grad_(False)
    nn.init.zeros_(norm.weight)
    model, rows = Wired(lambda m, x: m.rest(x + m.norm(x)), norm=norm, rest=nn.Linear(5, 3).double()), RealRows()
    bs, callback = (4, AccumulateGradients(48)) if route == "gathered" else (48, MicroBatch(4))
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 5.0]).double(), label_smoothing=0.1)

    def fit(learn):
        learn.model.register_forward_pre_hook(rows)
        learn.fit(1, cbs=SkipValidation())

    pair = trained_pair(model, classes(96), loss, [callback, AccumulateBatchNorm()], bs, 48, fit=fit, train_bn=False)
    # Two updates of 12 pieces, the opening 8 three more times, and the first update again while its loss is learnt.
    assert error(*pair, model) < EXACT and rows.seen.count(4) <= 2 * 12 + 3 * 8 + 12
    torch.testing.assert_close(*(learn.model.norm.state_dict() for learn in pair))
