"""How batches make windows, and the small cases that can be checked by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import SGD, DataLoader, GradientClip, Learner
from hypothesis import given
from hypothesis import strategies as st
from loss_cases import CASES, PROBLEMS, N
from support import (
    EXACT,
    EXACT_FLOAT32,
    OPTIMIZERS,
    ClassesFirst,
    Cropping,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    loader,
    mlp,
    one_by_one_pair,
    padded_tokens,
    randn,
    recorded_losses,
    trained_pair,
    uneven_loader,
    weights,
)
from torch import nn
from wording import refuses, warns

from fastai_accum import AccumulateGradients


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        return x * self.factor


def token_batch(losses, targets):
    "A batch on which `nll_loss` gives each token the loss asked for."
    return -torch.tensor(losses).double().expand(1, 2, -1), torch.tensor([targets])


def window_losses(batches, loss):
    watch, shown = (
        Watch("before_step", lambda learn: learn.loss.item()),
        Watch("after_batch", lambda learn: learn.loss.item()),
    )
    learn = learner(Scale(), batches, None, loss, [AccumulateGradients(n_batches=2), watch, shown])
    learn.fit(1)
    assert all(map(math.isfinite, [shown.seen[-1], learn.recorder.values[0][0], *weights(learn.model)]))
    return watch.seen


def test_tokens_weigh_the_same():
    assert window_losses([token_batch([1, 1, 1], [0, 0, 0]), token_batch([5], [0])], nn.NLLLoss()) == [2]


def test_class_weights():
    loss = nn.NLLLoss(weight=torch.tensor([1.0, 3.0]).double())
    assert window_losses([token_batch([1], [0]), token_batch([2], [1])], loss) == [1.75]


def test_a_batch_with_every_target_ignored():
    assert window_losses([token_batch([9], [-100]), token_batch([2, 4], [0, 0])], nn.NLLLoss()) == [3]


def gradients_stepped(gradients, *cbs):
    batches = [(torch.tensor([float(gradient)]).double(), torch.zeros(1)) for gradient in gradients]
    watch = Watch("before_step", lambda learn: learn.model.factor.grad.item())
    learner(Scale(), batches, None, lambda pred, y: pred.mean(), [*cbs, watch]).fit(1)
    return watch.seen


def test_a_short_last_window_has_full_weight():
    assert gradients_stepped([1] * 6, AccumulateGradients(n_batches=4)) == [1, 1]


def test_clipping_sees_the_whole_window():
    assert gradients_stepped([4, -3], AccumulateGradients(n_batches=2), GradientClip(1)) == [0.5]


@given(st.data(), st.sampled_from(list(CASES)), st.sampled_from(list(OPTIMIZERS)), st.integers(0, 99))
def test_any_split_of_any_loss(draw, name, opt, seed):
    torch.manual_seed(seed)
    problem, loss, tolerance = CASES[name]
    model, data = PROBLEMS[problem]()
    cuts = sorted(draw.draw(st.sets(st.integers(1, N - 1), min_size=1, max_size=12)))
    sizes, per_window = torch.tensor([0, *cuts, N]).diff().tolist(), draw.draw(st.integers(1, 6))
    windows = [sum(sizes[start : start + per_window]) for start in range(0, len(sizes), per_window)]
    if not all(0 < loss(model(x), *yb).abs() < torch.inf for x, *yb in loader(data, windows)) or "sum" in name:
        windows, per_window = [N], len(sizes)  # the reference cannot take a window without targets
    settings = {"opt": OPTIMIZERS[opt], "n_inp": 1}
    ours = learner(model, data, sizes, loss, [AccumulateGradients(n_batches=per_window)], **settings)
    reference = learner(model, data, windows, loss, **settings)
    for learn in ours, reference:
        learn.fit_one_cycle(3, 0.01)
    assert error(ours, reference, model) < tolerance


def test_float32():
    x, y = padded_tokens()
    assert accumulation_error(ClassesFirst().float(), (x.float(), y), F.cross_entropy) < EXACT_FLOAT32


def test_uneven_batches_by_samples_under_a_schedule():
    model, data = mlp(), classes()
    ours = learner(model, data, [3, 7, 1, 1, 9, 12, 2, 2], F.cross_entropy, [AccumulateGradients(10)])
    reference = learner(model, data, [10, 11, 12, 4], F.cross_entropy)
    for learn in ours, reference:
        learn.fit_one_cycle(2, 0.1)
    assert error(ours, reference, model) < EXACT


def test_n_samples_rounds_up_to_whole_batches_and_says_so():
    with warns("window rounded", 16):
        gap = accumulation_error(
            mlp(), classes(), F.cross_entropy, [AccumulateGradients(14)], fit=lambda learn: learn.fit_one_cycle(2, 0.1)
        )
    assert gap < EXACT


def test_an_epoch_shorter_than_a_window():
    assert accumulation_error(mlp(), classes(), F.cross_entropy, window=1000) < EXACT


def test_torchs_own_loader():
    model, data = mlp(), torch.utils.data.TensorDataset(*classes())
    ours = learner(model, torch.utils.data.DataLoader(data, 4), None, F.cross_entropy, [AccumulateGradients(16)])
    reference = learner(model, torch.utils.data.DataLoader(data, 16), None, F.cross_entropy)
    for learn in ours, reference:
        learn.fit_one_cycle(2, 0.1)
    assert error(ours, reference, model) < EXACT


def test_a_loader_that_ends_before_its_length():
    class Short(list):
        def __len__(self):
            return 99

    model, data = mlp(), classes()
    ours = learner(model, Short(loader(data, 4)), None, F.cross_entropy, [AccumulateGradients(n_batches=4)])
    reference = learner(model, data, 16, F.cross_entropy)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))


class Branching(nn.Module):
    "One layer serves the few samples with a large first input, and one serves none."

    def __init__(self):
        super().__init__()
        self.always, self.rarely, self.never = mlp(), mlp(), mlp()

    def forward(self, x):
        rare = x[:, :1] > 5
        return self.always(x) + (self.rarely(x) * rare if rare.any() else 0)


@pytest.mark.parametrize("opt", OPTIMIZERS)
def test_parameters_without_a_gradient(opt):
    x, y = classes()
    x[21, 0] = 6
    assert accumulation_error(Branching(), (x, y), F.cross_entropy, opt=OPTIMIZERS[opt], wd=0.1) < EXACT


def test_several_inputs_and_targets():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(), mlp(2)

        def forward(self, a, b):
            return self.first(a + b), self.second(a * b)

    def loss(pred, label, position):
        return F.cross_entropy(pred[0], label, ignore_index=0) + F.mse_loss(pred[1], position)

    assert accumulation_error(TwoHeads(), (randn(37, 5), *classes(), randn(37, 2)), loss, n_inp=2) < EXACT


def test_sparse_gradients():
    data = torch.randint(9, (37,)), torch.randint(3, (37,))
    assert accumulation_error(nn.Embedding(9, 3, sparse=True).double(), data, F.cross_entropy, opt=SGD) < EXACT


@pytest.mark.parametrize("make_pair", [trained_pair, one_by_one_pair])
def test_an_update_without_targets_steps_as_plain_fastai_does(make_pair):
    model, (x, y) = PROBLEMS["tokens"]()
    y[16:32] = -100
    assert error(*make_pair(model, (x, y), F.cross_entropy, wd=0.1), model) < EXACT


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({}, "exactly one"),
        ({"n_samples": 8, "n_batches": 2}, "n_samples and n_batches"),
        ({"n_samples": 0}, "n_samples must be at least 1"),
        ({"n_batches": -2}, "n_batches must be at least 1"),
        ({"n_tokens": 2.5}, "n_tokens must be a whole number"),
        ({"n_samples": True}, "whole number"),
        ({"n_samples": "8"}, "whole number"),
        ({"n_samples": 8, "rescale": "sum"}, "rescale must be"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        AccumulateGradients(**arguments)


def test_a_learner_with_a_loop_of_its_own():
    class Custom(Learner):
        def _do_one_batch(self):
            self.pred = self.model(*self.xb)
            self.loss = self.loss_grad = self.loss_func(self.pred, *self.yb).sqrt()
            if self.training:
                self._do_grad_opt()

    def fit(learn):
        learn.__class__ = Custom
        learn.fit(2)

    assert accumulation_error(mlp(), classes(), F.cross_entropy, fit=fit) < EXACT
    with refuses("loss needs the whole batch"):
        fit(learner(Cropping(mlp()), uneven_loader(classes(), 4), None, F.cross_entropy, [AccumulateGradients(16)]))


def test_batchnorm_with_frozen_statistics():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3).double())
    frozen = lambda: [Watch("before_train", lambda learn: learn.model[1].eval())]  # noqa: E731
    assert accumulation_error(model, classes(), F.cross_entropy, shared=frozen) < EXACT


def test_a_schedule_on_a_loader_of_unknown_sizes_is_refused_and_the_advice_works():
    dl, model = DataLoader(loader(classes(), [5, 9, 3, 20]), bs=None, shuffle=True), mlp()
    learn = learner(model, dl, None, F.cross_entropy)
    with refuses("rough schedule"):
        learn.fit_one_cycle(2, cbs=AccumulateGradients(10))
    assert torch.equal(weights(learn.model), weights(model))
    for callback in AccumulateGradients(n_batches=2), AccumulateGradients(10, exact=False):
        learn.fit_one_cycle(2, cbs=callback)
        assert learn.pct_train == pytest.approx(1)
