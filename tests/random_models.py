"""Layers that mix samples or keep state, and batch layouts, from which set-ups are drawn at random."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from real_models import Setup
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class Mixed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


class Gated(nn.Module):
    "Its gate starts at zero."

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, h):
        return h + self.gate * (h.mean(0) + h.roll(1, 0))


class Stateful(nn.Module):
    "`step(self, h)` moves its `value` in training, and `use(self, h)` gives the output."

    def __init__(self, step, use, value, keeps="buffer"):
        super().__init__()
        self.step, self.use = step, use
        if keeps == "buffer":
            self.register_buffer("value", value)
        else:
            self.value = nn.Parameter(value, requires_grad=False) if keeps == "parameter" else value

    def forward(self, h):
        output = self.use(self, h)
        if self.training:
            self.step(self, h.detach())
        return output


def _average(m, h):
    m.value.data.lerp_(h.mean(0).to(m.value.dtype), 0.3)


def _shifted(m, h):
    return h - m.value.clone()


def _initialise(m, h):
    m.value.copy_(torch.where(m.value == 0, h.mean(0), m.value))


def _cached(m, h):
    if m.value is None or m.value.shape != h.shape:
        m.value = torch.linspace(0, 1, h.shape[1]).expand_as(h)
    return h + m.value


def _reset(m, h):
    m.value = torch.zeros_like(h)
    m.value = m.value + h.tanh()
    return m.value


_ZEROS = torch.zeros(4, dtype=torch.float64)
MIXERS = {
    "centred": lambda: Mixed(lambda h: h - h.mean(0)),
    "slightly centred": lambda: Mixed(lambda h: h - 1e-5 * h.mean(0)),
    "centred without a gradient": lambda: Mixed(lambda h: h - h.detach().mean(0)),
    "spread of the batch": lambda: Mixed(lambda h: h + (h.var(0, correction=0) + 1e-3).sqrt()),
    "by the largest": lambda: Mixed(lambda h: h / (0.1 + h.abs().max())),
    "by the largest, in Python": lambda: Mixed(lambda h: h / (0.1 + h.abs().max().item())),
    "by the length": lambda: Mixed(lambda h: h / len(h)),
    "by place": lambda: Mixed(lambda h: h + torch.arange(len(h))[:, None] / 8),
    "attending": lambda: Mixed(lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None])[0]),
    "running sum": lambda: Mixed(lambda h: h.cumsum(0) / 3),
    "with a neighbour": lambda: Mixed(lambda h: 0.7 * h + 0.3 * h.roll(1, 0)),
    "with a random partner": lambda: Mixed(lambda h: 0.7 * h + 0.3 * h[torch.randperm(len(h))]),
    "behind a gate": Gated,
}
STATEFUL = {
    "average": lambda: Stateful(_average, _shifted, _ZEROS.clone()),
    "average in a parameter": lambda: Stateful(_average, _shifted, _ZEROS.clone(), "parameter"),
    "average in an attribute": lambda: Stateful(_average, _shifted, _ZEROS.clone(), "attribute"),
    "average for evaluation": lambda: Stateful(
        _average, lambda m, h: h if m.training else _shifted(m, h), _ZEROS.clone()
    ),
    "average as a number": lambda: Stateful(
        lambda m, h: setattr(m, "value", 0.7 * m.value + 0.3 * float(h.mean())),
        lambda m, h: h - m.value,
        0.0,
        "attribute",
    ),
    "set by the first batch": lambda: Stateful(_initialise, _shifted, _ZEROS.clone()),
    "queue": lambda: Stateful(
        lambda m, h: setattr(m, "value", torch.cat([h, m.value])[:12]),
        lambda m, h: h + (h @ m.value.T).tanh().mean(1, keepdim=True),
        torch.ones(12, 4),
    ),
}
STEADY = {
    "nothing": nn.Tanh,
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "spectral norm as a parametrization": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "count of calls": lambda: Stateful(lambda m, h: m.value.add_(1), lambda m, h: h / (1 + m.value), torch.tensor(0)),
    "count in an attribute": lambda: Stateful(
        lambda m, h: setattr(m, "value", m.value + 1), lambda m, h: h / (1 + m.value), 0, "attribute"
    ),
    "count of rows": lambda: Stateful(lambda m, h: m.value.add_(len(h)), lambda m, h: h, torch.tensor(0)),
    "cache": lambda: Stateful(lambda m, h: None, _cached, None, "attribute"),
    "reset each time": lambda: Stateful(lambda m, h: None, _reset, None, "attribute"),
    "note": lambda: Stateful(lambda m, h: setattr(m, "value", h), lambda m, h: h, None, "attribute"),
}


def _stacked(batch):
    return tuple(torch.stack(part) for part in zip(*batch, strict=True))


def _padded(batch, side="right"):
    return pad_sequence([x for x, _ in batch], batch_first=True, padding_side=side), _stacked([(y,) for _, y in batch])[
        0
    ]


def _concatenated(batch):
    sample = torch.cat([torch.full((len(x),), index) for index, (x, _) in enumerate(batch)])
    return {"points": torch.cat([x for x, _ in batch]), "sample": sample}, _padded(batch)[1]


def _pooled(embed, batch):
    return torch.zeros(int(batch["sample"].max()) + 1, 4).double().index_add(0, batch["sample"], embed(batch["points"]))


def _with_positions(batch):
    x, y = _padded(batch)
    return {"x": x, "positions": torch.arange(x.shape[1])[None, :, None] / 4, "scale": torch.tensor(0.5)}, y


def _masked(embed, x, shift=0):
    return (embed(x + shift) * (x != 0).any(-1, keepdim=True)).sum(1)


def _two_views(batch):
    x, y = _padded(batch)
    return torch.cat([x, -x]), y


class Layout(NamedTuple):
    "How sequences of 5 features are collated, and how a model takes them to one row of 4 for each sample."

    collate: Callable
    pool: Callable
    is_regular: bool = True  # whether its inputs have a row for each sample
    depends_on_padding: bool = False


LAYOUTS = {
    "padded": Layout(_padded, _masked),
    "padded on the left": Layout(
        partial(_padded, side="left"),
        lambda embed, x: _masked(embed, x, torch.arange(x.shape[1])[:, None] / 4),
        depends_on_padding=True,
    ),
    "with shared positions": Layout(
        _with_positions, lambda embed, b: _masked(embed, b["x"], b["positions"]) * b["scale"]
    ),
    "a list": Layout(
        lambda batch: ([x for x, _ in batch], _padded(batch)[1]),
        lambda embed, xs: _masked(embed, pad_sequence(xs, batch_first=True)),
    ),
    "a list of records": Layout(
        lambda batch: ([{"x": x, "name": "a"} for x, _ in batch], _padded(batch)[1]),
        lambda embed, records: _masked(embed, pad_sequence([each["x"] for each in records], batch_first=True)),
    ),
    "time first": Layout(
        lambda batch: (F.pad(x := _padded(batch)[0], (0, 0, 0, 13 - x.shape[1])).transpose(0, 1), _padded(batch)[1]),
        lambda embed, x: _masked(embed, x.transpose(0, 1)),
    ),
    "two rows each": Layout(
        _two_views, lambda embed, x: torch.mul(*_masked(embed, x).tanh().chunk(2)), is_regular=False
    ),
    "concatenated": Layout(_concatenated, _pooled, is_regular=False),
}
LOSSES = {
    "mean": F.cross_entropy,
    "class weights": lambda pred, y: F.cross_entropy(pred, y, torch.tensor([0.2, 1, 5], dtype=pred.dtype)),
    "sum by len": lambda pred, y: F.cross_entropy(pred, y, reduction="sum") / len(y),
    "root": lambda pred, y: F.cross_entropy(pred, y).sqrt(),
}


class _Model(nn.Module):
    def __init__(self, drawn):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(4, 4), (MIXERS | STATEFUL | STEADY)[name]()) for name in drawn.layers]
        self.embed, self.head = nn.Sequential(nn.Linear(5, 4), nn.Tanh()), nn.Linear(4, 3)
        self.layers, self.drawn = nn.ModuleList(layers), drawn

    def forward(self, batch, y=None):
        h = LAYOUTS[self.drawn.layout].pool(self.embed, batch)
        for layer in self.layers:
            h = h + layer(h)
        return self.head(h) if y is None else LOSSES[self.drawn.loss](self.head(h), y)


@dataclass(frozen=True)
class RandomModel:
    layout: str
    layers: tuple[str, ...]
    loss: str
    has_own_loss: bool
    size: int  # of a micro-batch

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        layers = [
            rng.choice(list(rng.choice([MIXERS, STATEFUL, STEADY, STEADY, STEADY]))) for _ in range(rng.randint(1, 3))
        ]
        return cls(
            rng.choice(list(LAYOUTS)),
            tuple(layers),
            rng.choice(list(LOSSES)),
            rng.random() < 0.25,
            rng.choice([1, 2, 4]),
        )

    def setup(self):
        items = [(torch.randn(int(length), 5).double(), torch.randint(3, ())) for length in torch.randint(3, 8, (19,))]
        collate, model = LAYOUTS[self.layout].collate, _Model(self).double()
        if not self.has_own_loss:
            return Setup(model, items, LOSSES[self.loss], collate, heavy=("head",))
        return Setup(model, items, lambda loss, y: loss, lambda b: (*collate(b), collate(b)[1]), 2, ("head",))
