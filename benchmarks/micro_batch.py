"""The two routes

Time is for two epochs, against the one-pass route with `F.cross_entropy` or the model's own loss: the small
CNN on 1,024 images in windows of 64 at micro-batch 8, and a GPT-2 of 3 layers of 192 with a vocabulary of 4,000 on 64
texts of 64 tokens in windows of 16 at micro-batch 2.
"""

from functools import partial

import torch
import torch.nn.functional as F
from common import interleaved, loader, quiet_learner, ratio, table
from models import noise_images, small_cnn
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from fastai_accum import MicroBatch


class OwnLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT2LMHeadModel(GPT2Config(vocab_size=4000, n_embd=192, n_layer=3, n_head=4))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.gpt(ids, labels=ids, use_cache=False).loss


def each(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(pred, y, reduction="none")


def times() -> str:
    images, ids = loader(noise_images(1024), 64), torch.randint(4000, (64, 64))
    cnn = {
        "": F.cross_entropy,
        "one-pass, proved: a masked mean": lambda pred, y: (each(pred, y) * (y > 0)).sum() / (y > 0).sum(),
        "one-pass, checked: a sum by `einsum`": lambda pred, y: torch.einsum("n->", each(pred, y)) / 64,
        "general: the root of the loss": lambda pred, y: F.cross_entropy(pred, y).sqrt(),
    }
    gpt = {"": lambda loss, _: loss, "general: the root of the loss": lambda loss, _: loss.sqrt()}
    jobs = [("small CNN", small_cnn, images, 8, cnn), ("GPT-2", OwnLoss, loader((ids, ids), 16), 2, gpt)]
    rows = []
    for name, model, dl, size, losses in jobs:
        learners = {route: quiet_learner(model(), dl, loss, [MicroBatch(size)]) for route, loss in losses.items()}
        seconds = interleaved({route: partial(learn.fit, 2) for route, learn in learners.items()}, 5)
        rows += [[name, route, ratio(seconds[route], seconds[""])] for route in losses if route]
    return table(["model", "route", "time"], rows)


def run() -> list[str]:
    return [times()]
