import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback
from loss_cases import CASES, COUPLED, PROBLEMS, WEIGHT
from support import (
    EXACT,
    OPTIMIZERS,
    ClassesFirst,
    Watch,
    accumulation_error,
    classes,
    error,
    learner,
    mlp,
    padded_tokens,
    randn,
    recorded_losses,
    trained_pair,
)
from torch import nn
from wording import warns

from fastai_accum import AccumulateGradients, AccumulationWarning, MicroBatch


@pytest.mark.parametrize("opt, counts_are_tensors", [("sgd", True), ("adam", False)])
@pytest.mark.parametrize("name", CASES)
def test_weights_and_recorded_losses_are_the_references(name, opt, counts_are_tensors, monkeypatch):
    if counts_are_tensors:  # as they are on a GPU
        monkeypatch.setattr("fastai_accum.loss.terms.READS_ARE_FREE", set())
    problem, loss, tolerance = CASES[name]
    model, data = PROBLEMS[problem]()
    ours, reference = trained_pair(model, data, loss, opt=OPTIMIZERS[opt], n_inp=1, lr=0.01)
    assert error(ours, reference, model) < tolerance
    torch.testing.assert_close(
        recorded_losses(ours), recorded_losses(reference).as_subclass(torch.Tensor), rtol=tolerance, atol=0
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
def test_a_loss_that_does_not_add_up_warns_once(name, bs):
    problem, loss = COUPLED[name]
    model, data = PROBLEMS[problem]()
    with warns("unproved loss") as caught:
        learner(model, data, bs, loss, [AccumulateGradients(16)], n_inp=1).fit(2)
    assert len([warning for warning in caught if warning.category is AccumulationWarning]) == 1


def unreadable_masked_mean(pred, y):
    return torch.einsum("nt->", F.cross_entropy(pred, y, reduction="none")) / torch.einsum("nt->", (y >= 0).double())


@pytest.mark.parametrize("bs", [1, 4])
def test_rescale_gives_the_denominator(bs):
    cbs = [AccumulateGradients(16, rescale=lambda pred, y: (y >= 0).sum())]
    assert accumulation_error(ClassesFirst(), padded_tokens(), unreadable_masked_mean, cbs, bs) < EXACT


@pytest.mark.parametrize("rescale", ["auto", lambda pred, y: y.numel()])
def test_a_missing_or_wrong_denominator_warns(rescale):
    cbs = [AccumulateGradients(16, rescale=rescale)]
    with warns("coupled loss"):
        learner(ClassesFirst(), padded_tokens(shortest=1), 4, unreadable_masked_mean, cbs).fit(1)


def test_an_unreadable_mask_that_first_shows_in_a_later_window_warns():
    x, y = padded_tokens(64, shortest=1)
    y[:16] = 1
    with warns("coupled loss"):
        learner(ClassesFirst(), (x, y), 4, unreadable_masked_mean, [AccumulateGradients(16)]).fit(1)


@pytest.mark.parametrize("name", ["own masked", "own indexed", "LabelSmoothingFlat"])
def test_padding_that_first_shows_in_a_later_window(name):
    problem, loss, tolerance = CASES[name]
    model, (x, y) = PROBLEMS[problem]()
    y[:24] = y[:24].clamp(min=0)
    assert accumulation_error(model, (x, y), loss) < tolerance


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
    "norm": lambda learn: 0.1 * learn.model.body[0].weight.norm(),
    "scaling": lambda learn: 2 * learn.loss_grad,
    "from the shown loss": lambda learn: 0.5 * learn.loss,
}


@pytest.mark.parametrize("event", ["after_loss", "before_backward"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("term", TERMS)
def test_a_callbacks_term_keeps_its_weight(term, reduction, event):
    model, loss = ClassesFirst(), nn.CrossEntropyLoss(reduction=reduction)
    ours, reference = trained_pair(model, padded_tokens(), loss, shared=lambda: [Add(TERMS[term], event)], lr=0.01)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))


def test_a_callbacks_term_may_start_late():
    def late(learn):
        return learn.pred.square().mean() if learn.epoch else 0

    shared = lambda: [Add(late, "after_loss")]  # noqa: E731
    assert accumulation_error(ClassesFirst(), padded_tokens(), F.cross_entropy, shared=shared) < EXACT


def test_a_callbacks_coupled_term_warns():
    cbs = [AccumulateGradients(16), Add(lambda learn: learn.pred.mean(0).square().sum(), "after_loss")]
    with warns("loss from a callback"):
        learner(mlp(), classes(), 4, F.cross_entropy, cbs).fit(1)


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
    assert [len(watcher.seen) for watcher in watchers] == [20, 20, 20, 20, 6, 20]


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
