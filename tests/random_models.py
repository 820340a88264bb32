"""Layers that mix samples or keep state, and batch layouts, from which set-ups are drawn at random."""

import torch
import torch.nn.functional as F
from torch import nn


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
    "average for evaluation": lambda: Stateful(_average, lambda m, h: h if m.training else _shifted(m, h), _ZEROS.clone()),
    "average as a number": lambda: Stateful(
        lambda m, h: setattr(m, "value", 0.7 * m.value + 0.3 * float(h.mean())), lambda m, h: h - m.value, 0.0, "attribute"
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
