"""Losses drawn at random: operations × reductions × denominators × where a term lives × when it starts × width.

`PLAIN` holds what users usually write, which can be summed over micro-batches. `ODD` holds the rest.
"""

import random
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from fastai.basics import Callback
from torch import nn

WEIGHT = torch.tensor([0.2, 1.0, 5.0, 2.0], dtype=torch.float64)


def _assigned(p, y):
    p = p.clone()
    p[y == 1] = 0.5
    return p


def _first_row_assigned(p, y):
    p = p.clone()
    p[0] = 0.5
    return p


def _centred_in_place(p, y):
    p = p.clone()
    p.data -= p.detach().mean(0)
    return p


class _CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        return p.view_as(p)

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0) / 2


def _hooked(p, y):
    if (p := p * 1).requires_grad:
        p.register_hook(lambda gradient: gradient - gradient.mean(0) / 2)
    return p


# From (samples, width) and the targets to the same shape.
PLAIN_OPERATIONS = {
    "tanh": lambda p, y: p.tanh(),
    "square": lambda p, y: p**2,
    "softplus": lambda p, y: F.softplus(p),
    "softmax": lambda p, y: p.softmax(1),
    "log softmax": lambda p, y: F.log_softmax(p, dim=-1),
    "normalized": lambda p, y: F.normalize(p),
    "less the target": lambda p, y: p - y[:, None],
    "less its row's mean": lambda p, y: p - p.mean(1, keepdim=True) / 2,
    "class weights": lambda p, y: p * WEIGHT[y].unsqueeze(1),
    "where": lambda p, y: torch.where(p > 0, p, 0.1 * p),
    "kl": lambda p, y: -0.5 * (1 + p - p.pow(2) - p.exp()),
    "reshaped": lambda p, y: p.reshape(len(p), 2, -1).flip(1).flatten(1),
    "transposed": lambda p, y: p.T.softmax(0).T,
    "own class": lambda p, y: p + p[torch.arange(len(p)), y][:, None],
    "gathered": lambda p, y: p * p.gather(1, y[:, None]).sigmoid(),
    "stopped": lambda p, y: p * p.detach().sigmoid(),
    "assigned": _assigned,
}
ODD_OPERATIONS = {
    "centred": lambda p, y: p - p.mean(0) / 2,
    "softmax over samples": lambda p, y: p.softmax(0),
    "softmax from the end": lambda p, y: p.softmax(-2),
    "normalized over samples": lambda p, y: F.normalize(p, dim=0),
    "by the largest": lambda p, y: p / (1 + p.detach().abs().max()),
    "by the largest, in Python": lambda p, y: p / (1 + p.abs().max().item()),
    "by the length": lambda p, y: p / len(p),
    "rolled": lambda p, y: p * p.roll(1, 0).sigmoid(),
    "flipped": lambda p, y: p * p.flip(0).sigmoid(),
    "running sum": lambda p, y: p.cumsum(0) / 4,
    "sorted": lambda p, y: p.sort(0).values * (1 + y[:, None]),
    "attending": lambda p, y: (p @ p.T / p.shape[1]).softmax(1) @ p,
    "scrambled": lambda p, y: p.T.reshape(p.shape) * (1 + y[:, None]),
    "by place": lambda p, y: p * (1 + torch.arange(len(p)) / 8)[:, None],
    "by class frequency": lambda p, y: p / torch.bincount(y, minlength=4)[y][:, None],
    "less the first": lambda p, y: p - p[0] / 2,
    "in large batches only": lambda p, y: p - p.mean(0) if len(p) > 8 else p,
    "if a rare class is there": lambda p, y: 2 * p if (y == 3).any() else p,
    "through NumPy": lambda p, y: p - torch.from_numpy(p.detach().numpy().mean(0)) / 2,
    "first row assigned": _first_row_assigned,
    "centred in place": _centred_in_place,
    "centred in backward": lambda p, y: _CentredGradient.apply(p),
    "centred by a hook": _hooked,
    "einsum": lambda p, y: torch.einsum("nc,n->nc", p, WEIGHT[y]),
    "row by row": lambda p, y: torch.stack([row.tanh() for row in p]),
}

# From one loss for each sample, and the targets, to a scalar.
PLAIN_REDUCTIONS = {
    "mean": lambda e, y: e.mean(),
    "sum": lambda e, y: e.sum() / 16,
    "sum by 4": lambda e, y: torch.sum(e) / 4,
    "sum by len": lambda e, y: e.sum() / len(e),
    "sum by size": lambda e, y: e.sum() / y.size(0) / 2,
    "sum times an inverse": lambda e, y: (0.5 / len(e)) * e.sum(),
    "mean times len": lambda e, y: e.mean() * len(e) / 16,
    "masked": lambda e, y: (e * (y != 1)).sum() / (y != 1).sum(),
    "masked, plus epsilon": lambda e, y: (e * (y == 2)).sum() / ((y == 2).double().sum() + 1e-6),
    "rare, plus one": lambda e, y: (e * (y == 3)).sum() / ((y == 3).sum() + 1),
    "rare, clamped": lambda e, y: (e * (y == 3)).sum() / (y == 3).sum().clamp(min=1),
    "all by a rare count": lambda e, y: e.sum() / (2 * (y == 3).sum() + 3),
    "weighted": lambda e, y: (e * WEIGHT[y]).sum() / WEIGHT[y].sum(),
    "mean by mean": lambda e, y: (e * WEIGHT[y]).mean() / WEIGHT[y].mean(),
    "indexed": lambda e, y: e[y != 1].mean(),
    "torch's": lambda e, y: F.smooth_l1_loss(e, y.double()),
}
ODD_REDUCTIONS = {
    "by len plus one": lambda e, y: e.sum() / (len(e) + 1),
    "by len squared": lambda e, y: e.sum() / len(e) ** 2,
    "by the root of len": lambda e, y: e.sum() / len(e) ** 0.5,
    "by at least 8": lambda e, y: e.sum() / max(len(e), 8),
    "by a count in Python": lambda e, y: (e * (y == 2)).sum() / max((y == 2).sum().item(), 1),
    "by the number picked": lambda e, y: e[y == 3].sum() / max(len(e[y == 3]), 1),
    "by len as a tensor": lambda e, y: e.sum() / torch.tensor(len(e)),
    "by a count times len": lambda e, y: e.sum() / (WEIGHT[y].sum() * len(e)),
    "by classes present": lambda e, y: e.sum() / len(y.unique()) / 4,
    "by itself": lambda e, y: (e * y).sum() / (1 + e.abs().sum()),
    "by itself, stopped": lambda e, y: e.mean() / (1 + e.abs().mean().detach()),
    "root": lambda e, y: (1 + e.square().mean()).sqrt(),
    "product": lambda e, y: e.mean() * e.tanh().mean(),
    "hinge": lambda e, y: (e.mean() - 0.3).clamp(min=0),
    "the larger of two": lambda e, y: max(e.mean(), e.tanh().sum() / 16),
    "largest": lambda e, y: e.max(),
    "hardest half": lambda e, y: e.topk((len(e) + 1) // 2).values.mean(),
    "every other": lambda e, y: e[::2].mean(),
    "variance": lambda e, y: e.var(correction=0),
    "logsumexp": lambda e, y: e.logsumexp(0),
    "dot": lambda e, y: torch.dot(e, e) / 16,
    "stacked": lambda e, y: torch.stack([e.mean(), e.sum() / 16]).sum(),
    "per class": lambda e, y: sum(e[y == c].mean() for c in y.unique()) / 4,
}
ELEMENTS = {
    "square": lambda p, y: (p - 0.3).square().mean(1),
    "class": lambda p, y: F.cross_entropy(p, y, reduction="none"),
    "first": lambda p, y: (p[:, 0] - y).tanh(),
}
OPERATIONS, REDUCTIONS = PLAIN_OPERATIONS | ODD_OPERATIONS, PLAIN_REDUCTIONS | ODD_REDUCTIONS
PLACES = ["loss", "loss", "after_loss", "before_backward", "model", "model's attribute"]
# The term's weight after so many updates. None leaves the term out.
STARTS = {
    "at once": lambda updates: 0.5,
    "late": lambda updates: 0.5 if updates >= 1 else None,
    "from zero": lambda updates: 0.5 * (updates >= 1),
    "annealed": lambda updates: 0.1 * updates,
}


@dataclass(frozen=True)
class Summand:
    operations: tuple[str, ...]
    elements: str
    reduction: str
    place: str
    start: str

    @property
    def is_plain(self):
        return set(self.operations) <= PLAIN_OPERATIONS.keys() and self.reduction in PLAIN_REDUCTIONS

    @property
    def needs_a_large_batch(self):
        is_by_size = "in large batches only" in self.operations or self.reduction == "by at least 8"
        return is_by_size and self.place.startswith("model")

    def __call__(self, pred, y, updates):
        if (weight := STARTS[self.start](updates)) is None:
            return 0
        for operation in self.operations:
            pred = OPERATIONS[operation](pred, y)
        return weight * REDUCTIONS[self.reduction](ELEMENTS[self.elements](pred, y), y)


@dataclass(frozen=True)
class RandomLoss:
    summands: tuple[Summand, ...]
    base: str
    width: int
    size: int  # of a micro-batch

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        is_plain = rng.random() < 0.4

        def pick(plain, odd):
            return rng.choice(list(plain if is_plain or rng.random() < 0.7 else odd))

        summands = [
            Summand(
                tuple(pick(PLAIN_OPERATIONS, ODD_OPERATIONS) for _ in range(rng.randint(0, 2))),
                rng.choice(list(ELEMENTS)),
                pick(PLAIN_REDUCTIONS, ODD_REDUCTIONS),
                rng.choice(PLACES),
                rng.choice(["at once", *STARTS]),
            )
            for _ in range(rng.randint(1, 3))
        ]
        # No trial gives the model more than a micro-batch, so what it does to larger batches only cannot be seen.
        summands = [replace(each, place="loss") if each.needs_a_large_batch else each for each in summands]
        base = rng.choice(["mean", "class weights", "penalty"])
        return cls(tuple(summands), base, 9000 if rng.random() < 0.1 else 4, rng.choice([1, 2, 4, 4, 8]))

    def at(self, *places):
        return [summand for summand in self.summands if summand.place in places]

    def build(self):
        "A model, a loss function and a callback that share a count of updates."
        model, loss = _Model(self), self

        def loss_func(output, y):
            pred, inside = output if loss.at("model") else (output, 0)
            value = F.cross_entropy(pred[:, :4], y, weight=WEIGHT if loss.base == "class weights" else None)
            if loss.base == "penalty":
                value = value + 0.01 * model.net[0].weight.square().sum()
            return value + inside + model.kept + sum(each(pred, y, model.updates) for each in loss.at("loss"))

        def adding(place):
            def add(callback):
                learn = callback.learn
                pred = learn.pred[0] if loss.at("model") else learn.pred
                learn.loss_grad = learn.loss_grad + sum(each(pred, learn.y, model.updates) for each in loss.at(place))

            return add

        def before_batch(callback):
            model.updates = callback.learn.train_iter

        events = {place: adding(place) for place in ("after_loss", "before_backward") if self.at(place)}
        return model, loss_func, Callback(before_batch=before_batch, **events)


class _Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, loss.width)).double()
        self.loss, self.updates, self.kept = loss, 0, 0

    def forward(self, x, y):
        pred = self.net(x)
        self.kept = sum(each(pred, y, self.updates) for each in self.loss.at("model's attribute"))
        returned = self.loss.at("model")
        return (pred, sum(each(pred, y, self.updates) for each in returned)) if returned else pred
