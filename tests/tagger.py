"""One small per-token model that every callback of ours can work on."""

import torch
from torch import nn

from fastai_accum import IdentityBlock


def block(norm=False):
    return nn.Sequential(nn.Conv1d(4, 4, 1, bias=not norm), nn.BatchNorm1d(4) if norm else nn.Identity(), nn.Tanh())


class Tagger(nn.Module):
    "From (samples, length, 5) to (samples, 3, length). The last `norms` blocks have BatchNorm."

    def __init__(self, norms=0, blocks=3):
        super().__init__()
        # A bias that BatchNorm takes out again has only rounding for a gradient, which Adam would magnify.
        self.first = nn.Conv1d(5, 4, 1, bias=norms < blocks)
        self.blocks = nn.Sequential(*(block(index >= blocks - norms) for index in range(blocks)))
        self.grown, self.last = nn.Identity(), nn.Conv1d(4, 3, 1)
        self.double()

    def forward(self, x):
        return self.last(self.grown(self.blocks(self.first(x.mT))))


def deepen(model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.grown = IdentityBlock(block()).to(model.last.weight.dtype)
    return model
