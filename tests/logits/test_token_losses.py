"""Preference, distillation and RL losses, as users write them. Any warning is an error, so no logits were needed."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, accuracy
from support import EXACT, error, learner, profiled_peak, recorded_losses, trained_pair
from test_output_layer import WAYS, WORDS, Words, chunked_pair, flat
from torch import nn
from torch.distributions import Categorical

from fastai_accum import ChunkOutputLayer, MicroBatch
from fastai_accum.logits import projection, tensor


@pytest.fixture(autouse=True)
def _as_in_a_large_model(monkeypatch):
    monkeypatch.setattr(projection, "FEWEST_ROWS", 4)
    monkeypatch.setattr(tensor, "MOST_ROWS", 16)


def texts(n=36, length=7, words=WORDS):
    return (torch.randint(words, (n, length)),) * 2


def scores(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)


def dpo(reference):
    def loss(logits, ids):
        with torch.no_grad():
            before = scores(reference(ids), ids).sum(1)
        chosen, rejected = (scores(logits, ids).sum(1) - before).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return loss


def grpo(reference):
    def selected(logits, ids):
        logits = logits[:, :-1] / 0.7
        return logits.gather(-1, ids[:, 1:, None]).squeeze(-1) - torch.stack([row.logsumexp(-1) for row in logits])

    def loss(logits, ids):
        rewards, mask, ours = ids.double().mean(1).view(-1, 4), ids[:, 1:] > 3, selected(logits, ids)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 0.1)).view(-1, 1)
        with torch.no_grad():
            theirs = selected(reference(ids), ids)
        ratio, gap = (ours - ours.detach()).exp(), theirs - ours
        each = 0.04 * (gap.exp() - gap - 1) - torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return (each * mask).sum() / mask.sum() - 0.01 * Categorical(logits=logits).entropy().mean()

    return loss


def distilling(compare):
    def make(teacher):
        def loss(logits, ids):
            with torch.no_grad():
                taught = teacher(ids)
            return compare(logits / 2, taught / 2, ids)

        return loss

    return make


def jensen_shannon(ours, theirs, ids):
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    mixed = torch.logaddexp(ours, theirs)
    each = sum(F.kl_div(mixed, side, reduction="none", log_target=True) for side in (ours, theirs))
    return each[ids > 3].sum() / (ids > 3).sum()


COUPLED = {"DPO": dpo, "GRPO": grpo}
SEPARABLE = {
    "KL": distilling(lambda x, y, _: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean")),
    "soft targets": distilling(lambda x, y, _: F.cross_entropy(x.flatten(0, 1), y.softmax(-1).flatten(0, 1))),
    "by hand": distilling(lambda x, y, ids: flat(x, ids) - (y.softmax(-1) * x.log_softmax(-1)).sum(-1).mean()),
    "squares": distilling(lambda x, y, _: (x - y).pow(2).mean()),
    "Jensen-Shannon": distilling(jensen_shannon),
}


def assert_exact(ours, reference, model):
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(recorded_losses(ours), recorded_losses(reference))


@pytest.mark.long(one_in=13)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("size", [None, 1, 3, 4])
@pytest.mark.parametrize("name", COUPLED)
def test_losses_that_compare_samples(name, size, frozen):
    model, cbs = Words(frozen=frozen), [MicroBatch(size)] if size else []
    assert_exact(*chunked_pair(model, texts(), COUPLED[name](Words()), lambda: (cbs, 16)), model)


@pytest.mark.long(one_in=7)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", SEPARABLE)
def test_distillation(name, way):
    model, teacher = Words(tied=True), Words(width=9)
    assert_exact(*chunked_pair(model, texts(), SEPARABLE[name](teacher), way), model)
    assert "forward" not in vars(teacher.head)


class Calibrated(Words):
    def __init__(self):
        super().__init__()
        self.temperature, self.offset = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(1, WORDS))
        self.double()

    def forward(self, ids):
        return 3 * torch.tanh(super().forward(ids) / self.temperature + self.offset)


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_learnt_temperature_and_bias(way):
    assert_exact(*chunked_pair(model := Calibrated(), texts(), flat, way), model)


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("name", ["DPO", "GRPO", "KL", "metric"])
def test_the_logits_of_the_batch_are_never_held(name, monkeypatch):
    monkeypatch.setattr(projection, "FEWEST_ROWS", 16)
    monkeypatch.setattr(projection, "MOST_ROWS", 16)
    model, data = Words(words=2000, width=4).float(), texts(8, 64, 2000)
    loss = flat if name == "metric" else (COUPLED | SEPARABLE)[name](copy.deepcopy(model))
    learn = learner(model, data, 8, loss, [MicroBatch(4), ChunkOutputLayer()], metrics=accuracy)
    assert profiled_peak(partial(learn.fit, 1)) < 0.6 * model(data[0]).nbytes
    assert learn.recorder.values[-1][-1] == pytest.approx(float(accuracy(learn.model(data[0]), data[1])))


def test_a_tensor_that_is_changed_before_the_reduction():
    x, weight, small, large = torch.randn(6, 3), torch.randn(5, 3), torch.ones(6, 1), torch.ones(6, 5)
    scaled, shifted = tensor.linear(x, weight, None) * small, tensor.linear(x, weight, None) + large
    small.zero_(), large.zero_()
    torch.testing.assert_close(scaled.sum(-1), (x @ weight.T).sum(-1))
    with pytest.raises(RuntimeError, match="changed in place"):
        shifted.sum(-1)
    with torch.no_grad():
        borrowed = tensor.linear(x, weight, None)
    weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        borrowed.sum(-1)


def test_a_callback_that_scores_the_batch_with_the_model_itself():
    def score(callback):
        with torch.no_grad():
            callback.learn.yb += (scores(callback.learn.model(*callback.xb), callback.yb[0]),)

    def loss(logits, ids, old):
        return -(scores(logits, ids) - old / 2).exp().mean()

    model, ours = Words(), [ChunkOutputLayer(), MicroBatch(3)]
    assert_exact(*trained_pair(model, texts(), loss, ours, 16, shared=lambda: [Callback(before_batch=score)]), model)
