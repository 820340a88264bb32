import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import accuracy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT, Watch, error, learner, loader, padded_tokens, profiled_peak, randn, weights
from torch import nn
from wording import refuses

from fastai_accum import AccumulateGradients, MicroBatch, TruncateBPTT, unroll


def plain_loop(step, state, length, chunk=None, truncate=False):
    total = 0
    for t in range(length):
        if truncate and t and t % chunk == 0:
            state = {**state, "cell": tuple(part.detach() for part in state["cell"])}
        state, loss = step(state, t)
        total = total + loss
    return total, state


class Seq2Seq(nn.Module):
    "The decoder closes over the encoder's output and over a function of it, and shares a layer with the encoder."

    def __init__(self, loop, noisy=False, width=5):
        super().__init__()
        self.shared, self.keys, self.cell = nn.Linear(5, 5), nn.Linear(5, 5), nn.LSTMCell(5, width)
        self.norm, self.loop, self.noisy, self.backwards = nn.BatchNorm1d(5) if noisy else None, loop, noisy, []
        self.double()

    def forward(self, x, y):
        memory = self.shared(x).tanh()
        if memory.requires_grad:
            memory.register_hook(lambda _: self.backwards.append(None))
        keys = self.keys(memory)

        def step(state, t):
            attention = torch.einsum("nc,ntc->nt", state["cell"][0][:, :5], keys).softmax(1)
            context = (attention[..., None] * memory).sum(1) + state["summary"]
            if self.noisy:
                context = F.dropout(self.norm(context), 0.3) * random.random()
            cell = self.cell(context, state["cell"])
            return {**state, "cell": cell}, F.mse_loss(self.shared(cell[0][:, :5]), y[:, t])

        first = F.pad(memory[:, -1], (0, self.cell.hidden_size - 5))
        return self.loop(step, {"cell": (first, first), "summary": memory.mean(1)}, y.shape[1])


@settings(max_examples=30)
@given(st.integers(1, 20), st.none() | st.integers(1, 25), st.booleans(), st.booleans())
def test_the_gradient_is_the_plain_loops(length, chunk, truncate, noisy):
    options, results = {"chunk": chunk, "truncate": truncate and chunk is not None}, []
    for loop in unroll, plain_loop:
        torch.manual_seed(0), random.seed(0)
        model, x, y = Seq2Seq(partial(loop, **options), noisy), randn(3, 4, 5), randn(3, length, 5)
        loss, state = model(x, y)
        assert all(parameter.grad is None for parameter in model.parameters())
        (1024 * loss).backward()
        assert len(model.backwards) == 1
        results.append(
            [loss, state, [p.grad for p in model.parameters()], list(model.buffers()), torch.rand(1), random.random()]
        )
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"chunk": 4, "truncate": True}])
def test_inside_a_window_and_in_validation(options):
    model, data = Seq2Seq(partial(unroll, **options)), (randn(21, 4, 5), randn(21, 9, 5), torch.zeros(21))
    ours = learner(model, data, 4, lambda output, _: output[0], [AccumulateGradients(16)])
    reference = learner(model, data, 16, lambda output, _: output[0])
    reference.model.loop = partial(plain_loop, **options)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]))


@pytest.mark.parametrize("options", [{}, {"chunk": 4, "truncate": True}])
def test_under_autocast(options):
    model, x, y, gradients = Seq2Seq(None).float(), randn(3, 4, 5).float(), randn(3, 12, 5).float(), []
    for model.loop in partial(unroll, **options), partial(plain_loop, **options):
        with torch.autocast("cpu", torch.bfloat16):
            loss, _ = model(x, y)
        gradients.append(torch.autograd.grad(loss, model.shared.weight)[0])
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()


@pytest.mark.slow
def test_memory_grows_as_the_root_or_not_at_all():
    def peak(loop, length):
        model, x, y = Seq2Seq(loop, width=32), randn(64, 4, 5), randn(64, length, 5)
        return profiled_peak(lambda: model(x, y)[0].backward())

    truncated = partial(unroll, chunk=5, truncate=True)
    assert peak(unroll, 100) < min(peak(plain_loop, 100) / 5, 2.2 * peak(unroll, 25))
    assert peak(truncated, 100) < 1.05 * peak(truncated, 20)


def test_bad_input():
    step, hidden = lambda state, t: (state, state.sum()), randn(2).requires_grad_().exp()

    class Opaque(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.sum()), staticmethod(lambda ctx, g: g.expand(2))

    for call, cause in [
        (lambda: unroll(step, hidden, 0), "at least 1"),
        (lambda: unroll(step, hidden, 5, chunk=0), "at least 1"),
        (lambda: unroll(step, hidden, 5, truncate=True), "needs chunk"),
        (lambda: unroll(lambda state, t: state, hidden, 5), r"must return \(state, loss\)"),
        (
            lambda: unroll(lambda state, t: (state, Opaque.apply(hidden)), None, 5, chunk=2, truncate=True),
            "cannot follow",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state = nn.LSTM(5, 3, batch_first=True).double(), None

    def forward(self, x):
        output, self.state = self.rnn(x, self.state)
        return output.mT


class Forget(Watch):
    def __init__(self):
        self.before_batch = lambda: setattr(self.learn.model, "state", None)


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("loss", [F.cross_entropy, lambda pred, y: F.cross_entropy(pred, y) + pred.square().mean()])
@pytest.mark.parametrize("bs, cbs", [(16, list), (4, lambda: [AccumulateGradients(16)])])
@pytest.mark.parametrize("chunk", [3, 7])
def test_truncate_bptt_against_a_plain_loop(chunk, bs, cbs, loss):
    model, data = Stateful(), padded_tokens(length=7)
    learn = learner(
        model, data, bs, loss, [TruncateBPTT(chunk), Forget(), *cbs()], metrics=lambda pred, y: accuracy(pred, y, 1)
    )
    learn.recorder.train_metrics = True
    learn.fit(1)
    plain, right = copy.deepcopy(model), 0
    optimizer = torch.optim.SGD(plain.parameters(), 0.05, 0.9)
    for x, y in loader(data, 16):
        outputs, plain.state = [], None
        for part in x.split(chunk, 1):
            outputs.append(plain(part))
            plain.state = tuple(state.detach() for state in plain.state)
        right += (torch.cat(outputs, 2).argmax(1) == y).sum()
        loss(torch.cat(outputs, 2), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(learn.model), weights(plain), rtol=EXACT, atol=EXACT)
    assert learn.recorder.values[0][1] == pytest.approx(right / data[1].numel())


def test_what_truncate_bptt_refuses():
    with refuses("no time axis"):
        learner(Stateful(), (randn(8, 7, 5), torch.zeros(8).long()), 4, F.cross_entropy, [TruncateBPTT(3)]).fit(1)
    with refuses("state cannot be split"):
        learner(Stateful(), padded_tokens(), 4, F.cross_entropy, [TruncateBPTT(3), MicroBatch(2)]).fit(1)
