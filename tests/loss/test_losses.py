import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback
from loss_cases import CASES, COUPLED, PROBLEMS, WEIGHT
from support import (
    EXACT,
    OPTIMIZERS,
    ClassesFirst,
    Cropping,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    one_by_one_error,
    one_by_one_pair,
    padded_tokens,
    randn,
    recorded_losses,
    trained_pair,
    uneven_loader,
    weights,
)
from torch import nn
from wording import refuses

from fastai_accum import AccumulateGradients, MicroBatch

# Smoothing beside a class of weight 0, where a batch can have a loss and no count, and a loop over the samples.
NEED_THE_WHOLE_BATCH = {"CrossEntropyLoss-2", "cross_entropy-2", "own loop over samples"}


@pytest.mark.parametrize("make_pair, opt", [(trained_pair, "sgd"), (one_by_one_pair, "adam")])
@pytest.mark.parametrize("name", CASES)
def test_weights_and_recorded_losses_are_the_references(name, make_pair, opt):
    problem, loss, tolerance = CASES[name]
    model, data = PROBLEMS[problem]()
    if make_pair is one_by_one_pair and name in NEED_THE_WHOLE_BATCH:
        with refuses("loss needs the whole batch"):
            make_pair(model, data, loss, n_inp=1)
        make_pair = trained_pair
    ours, reference = make_pair(model, data, loss, opt=OPTIMIZERS[opt], n_inp=1, lr=0.01)
    assert error(ours, reference, model) < tolerance
    torch.testing.assert_close(
        *(recorded_losses(each).as_subclass(torch.Tensor) for each in (ours, reference)), rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("own")])
def test_own_losses_at_a_batch_size_of_one(name):
    problem, loss, tolerance = CASES[name]
    model, data = PROBLEMS[problem]()
    assert accumulation_error(model, data, loss, bs=1, n_inp=1, lr=0.01) < tolerance


class TimeFirst(ClassesFirst):
    def forward(self, x):
        return self.body(x).log_softmax(-1).transpose(0, 1)


@pytest.mark.parametrize("loss", [nn.CTCLoss(), F.ctc_loss, nn.CTCLoss(reduction="sum")])
@pytest.mark.parametrize("split", [False, True])
def test_ctc(loss, split):
    data = randn(21, 7, 5), torch.randint(1, 3, (21, 3)), torch.randint(5, 8, (21,)), torch.randint(1, 4, (21,))
    cbs, bs = ([MicroBatch(3)], 16) if split else ([AccumulateGradients(16)], 4)
    assert accumulation_error(TimeFirst(), data, loss, cbs, bs, n_inp=1, lr=0.01) < EXACT


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such loss")
def test_linear_cross_entropy():
    loss = nn.LinearCrossEntropyLoss(4, 3, weight=WEIGHT, ignore_index=0).double()
    assert accumulation_error(mlp(4), classes(), loss) < EXACT


@pytest.mark.parametrize("bs", [1, 4])
@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_does_not_add_up_is_exact_on_joined_batches_and_stops_on_others(name, bs):
    problem, loss = COUPLED[name]
    model, data = PROBLEMS[problem]()
    assert accumulation_error(model, data, loss, bs=bs) < EXACT
    learn = learner(Cropping(model), uneven_loader(data, bs), None, loss)
    with refuses("loss needs the whole batch"):
        learn.fit(1, cbs=AccumulateGradients(16))
    assert torch.equal(weights(learn.model), weights(model))
    learn.fit(1, cbs=AccumulateGradients(16, exact=False))
    assert weights(learn.model).isfinite().all() and learn.train_iter == 3


def masked_mean_by_einsum(pred, y):
    return torch.einsum("nt->", F.cross_entropy(pred, y, reduction="none")) / torch.einsum("nt->", (y >= 0).double())


@pytest.mark.parametrize("bs", [1, 4])
def test_rescale_gives_the_denominator(bs):
    cbs = [AccumulateGradients(16, rescale=lambda pred, y: (y >= 0).sum())]
    assert one_by_one_error(ClassesFirst(), padded_tokens(), masked_mean_by_einsum, cbs, bs) < EXACT


@pytest.mark.parametrize("unpadded", [0, 16])
def test_a_masked_mean_by_einsum(unpadded):
    x, y = padded_tokens(64, shortest=1)
    y[:unpadded] = 1
    assert accumulation_error(ClassesFirst(), (x, y), masked_mean_by_einsum) < EXACT
    assert one_by_one_error(ClassesFirst(), (x, y), masked_mean_by_einsum) < EXACT


@pytest.mark.parametrize("name", ["own masked", "own indexed", "LabelSmoothingFlat"])
def test_padding_that_first_shows_in_a_later_window(name):
    problem, loss, tolerance = CASES[name]
    model, (x, y) = PROBLEMS[problem]()
    y[:24] = y[:24].clamp(min=0)
    assert accumulation_error(model, (x, y), loss) < tolerance
    assert one_by_one_error(model, (x, y), loss) < tolerance


def test_rescale_samples_is_the_mean_over_the_real_window():
    model, data = mlp(), classes()
    cbs = [AccumulateGradients(16, rescale="samples")]
    ours, reference = trained_pair(
        model, data, nn.CrossEntropyLoss(reduction="sum"), cbs, reference_loss=F.cross_entropy
    )
    assert error(ours, reference, model) < EXACT
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]), rel=1e-9)


class Add(Callback):
    run_valid = False

    def __init__(self, term, event):
        self.term = term
        setattr(self, event, self.add)

    def add(self):
        self.learn.loss_grad += self.term(self.learn)


TERMS = {
    "mean": lambda learn: 0.3 * learn.pred.square().mean(),
    "sum": lambda learn: learn.pred.square().sum() / 50,
    "penalty": lambda learn: 0.01 * sum(p.square().sum() for p in learn.model.parameters()),
    "norm": lambda learn: 0.1 * next(learn.model.parameters()).norm(),
    "scaling": lambda learn: 2 * learn.loss_grad,
    "from the shown loss": lambda learn: 0.5 * learn.loss,
}


@pytest.mark.parametrize("event", ["after_loss", "before_backward"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("make_pair", [trained_pair, one_by_one_pair])
def test_a_callbacks_term_keeps_its_weight(make_pair, term, reduction, event):
    model, loss = ClassesFirst(), nn.CrossEntropyLoss(reduction=reduction)
    ours, reference = make_pair(model, padded_tokens(), loss, shared=lambda: [Add(TERMS[term], event)], lr=0.01)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))


def test_a_callbacks_term_may_start_late():
    def late(learn):
        return learn.pred.square().mean() if learn.epoch else 0

    shared = lambda: [Add(late, "after_loss")]  # noqa: E731
    assert accumulation_error(ClassesFirst(), padded_tokens(), F.cross_entropy, shared=shared) < EXACT


def test_a_callbacks_coupled_term():
    def shared():
        return [Add(lambda learn: learn.pred.mean(0).square().sum(), "after_loss")]

    assert accumulation_error(mlp(), classes(), F.cross_entropy, shared=shared) < EXACT
    with refuses("loss needs the whole batch"):
        one_by_one_pair(mlp(), classes(), F.cross_entropy, shared=shared)


def test_a_replay_shows_watchers_each_batch_once_and_moves_buffers_once():
    class Counting(ClassesFirst):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.tensor(0))

        def forward(self, x):
            self.rows += len(x) * self.training
            return super().forward(x.mul_(2))  # in place, so a replay must not see the result

    events = ["before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "after_batch"]
    model, watchers = Counting(), [Watch(event) for event in events]
    cbs = [AccumulateGradients(16), *watchers]
    ours, reference = trained_pair(model, padded_tokens(), CASES["own two means"][1], cbs)
    assert error(ours, reference, model) < EXACT
    assert ours.model.rows == 2 * 37
    assert [len(watcher.seen) for watcher in watchers] == [6] * 6


def test_a_penalty_and_a_learned_weight_inside_the_loss():
    class Uncertain(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_variance = nn.Parameter(randn(1)[0])

        def forward(self, pred, y):
            return (-self.log_variance).exp() * F.cross_entropy(pred, y) + self.log_variance

    def fit(learn):
        learn.model.loss = learn.loss_func
        learn.fit(2)

    model = ClassesFirst()
    model.loss = Uncertain()
    assert accumulation_error(model, padded_tokens(), model.loss, fit=fit) < EXACT
