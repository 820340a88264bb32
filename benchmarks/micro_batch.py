"""What a loss of your own costs

A ViT of 4 blocks of width 192 on 32×32 images in patches of 4, with a batch of 64 at micro-batch 8, under `MicroBatch`.
Time is against a bare loop that adds up the same loss over the micro-batches, which for the last two is not the large
batch's update. The tools take 12 turns of one update; a ratio is the median over the turns after the first, with its
quartiles. Forward passes are the samples that the model has seen in a fit of 20 updates of a small MLP, over those
trained on.

The second table gives the cost of the model's test, in updates: the samples that went through the ViT in a fit's
tests, with a forward pass counted as a third of an update's work and a backward pass as two thirds.
"""

import copy
from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import loader, quiet_learner, table
from models import mlp, noise_images
from peers import Job, bare_loop, quartiles, splitting, taking_turns
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.trials import IN_TRIAL

LOG: list[float] = []


def two_terms_and_a_log(pred: Tensor, y: Tensor) -> Tensor:
    loss = F.cross_entropy(pred, y, ignore_index=0) + 0.1 * pred.square().mean()
    LOG.append(loss.item())
    return loss


LOSSES = {
    "`F.cross_entropy`": F.cross_entropy,
    "two terms, and it logs": two_terms_and_a_log,
    "the root of a mean": lambda pred, y: F.cross_entropy(pred, y).sqrt(),
    "contrastive": lambda pred, y: F.cross_entropy(pred @ pred.flip(1).T, torch.arange(len(y), device=y.device)),
}


def vit() -> nn.Module:
    return VisionTransformer(32, 4, num_classes=10, embed_dim=192, depth=4, num_heads=3)


def forward_passes(loss: Any) -> str:
    learn, rows = quiet_learner(mlp(), loader(noise_images(20 * 64), 64), loss, [MicroBatch(8)]), Counter()
    learn.model.register_forward_pre_hook(lambda _, xb: rows.update(seen=0 if IN_TRIAL.get() else len(xb[0])))
    learn.fit(1)
    return f"{rows['seen'] / (20 * 64):.2f}"


def losses() -> str:
    items, model, rows = list(zip(*noise_images(12 * 64, (3, 32, 32)), strict=True)), vit(), []
    for name, loss in LOSSES.items():
        tools = {"bare": bare_loop, "ours": splitting}
        job = Job(items, loss, 8, 64)
        seconds = taking_turns({key: partial(tool, job, copy.deepcopy(model)) for key, tool in tools.items()})
        rows.append([name, forward_passes(loss), quartiles(seconds["ours"], seconds["bare"])])
    return table(["loss", "forward passes", "time against the bare loop"], rows)


def tests(bs: int, callback: Any) -> list[str]:
    def note(_: nn.Module, xb: Any) -> None:
        if IN_TRIAL.get():
            work.update(thirds=len(xb[0]) * (3 if torch.is_grad_enabled() else 1))

    learn, cells = quiet_learner(vit(), loader(noise_images(64, (3, 32, 32)), bs), F.cross_entropy, [callback]), []
    learn.model.register_forward_pre_hook(note)
    for _ in range(2):
        work: Counter[str] = Counter()
        learn.fit(1)
        cells.append(f"{work['thirds'] / 3 / 64:.2f}")
    return cells


def run() -> list[str]:
    rows = [["`MicroBatch`", *tests(64, MicroBatch(8))], ["`AccumulateGradients`", *tests(8, AccumulateGradients(64))]]
    return [losses(), table(["tests of the model", "a learner's first fit", "a later one"], rows)]
