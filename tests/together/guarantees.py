"""The cases of the manual's page of guarantees. `python guarantees.py` runs them and writes the page."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from fastai.callback.training import GradientClip
from fastai.losses import LabelSmoothingCrossEntropy
from loss_cases import WEIGHT
from random_models import MIXERS, STATEFUL, Mixed
from real_models import WINDOW, Setup, clip, mixtral, retinanet
from support import said, weights
from test_advice import adding_a_term, clamping, hidden_mean, plain, root_of_mean, second_pass, text
from torch import nn

from fastai_accum import AccumulateBatchNorm, AccumulateGradients, CheckpointActivations, MicroBatch

PAGE = Path(__file__).parents[2] / "nbs" / "guarantees.md"
TOOLS = {
    "`AccumulateGradients`": (2, lambda: AccumulateGradients(WINDOW)),
    "`MicroBatch`": (WINDOW, lambda: MicroBatch(2)),
}


@dataclass
class Case:
    make: Callable[[], Setup]
    shared: Callable[[], list] = list  # callbacks that the reference has too
    ours: Callable[[], list] = list


def with_loss(loss):
    return Case(lambda: plain(loss=loss))


def with_layer(make, **options):
    return Case(lambda: plain(make()), **options)


def short_epoch():
    return replace(setup := plain(), items=setup.items[:19])


def mostly_ignored():
    return replace(
        setup := plain(), items=[(x, y if i % 8 < 3 else y * 0 - 100) for i, (x, y) in enumerate(setup.items)]
    )


def masked_mean(pred, y):
    return (F.cross_entropy(pred, y, reduction="none") * (y > 0)).sum() / (y > 0).sum().clamp(min=1)


def counted_in_python(pred, y):
    return F.cross_entropy(pred, y, reduction="sum") / (y + 1).sum().item()


def info_nce(pred, y):
    return F.cross_entropy(pred @ pred.flip(1).T, torch.arange(len(y)))


class CentredInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def centred_once_trained():
    "It waits for the weights to have moved, which no flag shows."
    layer = nn.Linear(4, 4).double()
    start = layer.bias.detach().clone()
    layer.register_forward_hook(lambda m, _, h: h if torch.equal(m.bias, start) else h - h.mean(0))
    return layer


def averaging_in_a_closure():
    average = 0.0

    def shift(h):
        nonlocal average
        old, average = average, 0.5 * average + 0.5 * h.detach().mean(0)
        return h - old

    return Mixed(shift)


def padded_on_the_left():
    def collate(batch):
        return (nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_side="left"),) * 2

    by_place = Mixed(lambda h: h + torch.arange(h.shape[1])[:, None].sin())
    return replace(text(model=nn.Sequential(nn.Embedding(30, 4), by_place, nn.Linear(4, 30))), collate=collate)


def batchnorm():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())


CASES = {
    "a mean loss": Case(plain),
    "an epoch's short last window": Case(short_epoch),
    "class weights": with_loss(nn.CrossEntropyLoss(WEIGHT)),
    "a summed loss": with_loss(nn.CrossEntropyLoss(reduction="sum")),
    "padded tokens": Case(text),
    "micro-batches whose targets are all ignored": Case(mostly_ignored),
    "label smoothing with class weights, which has two denominators": with_loss(
        LabelSmoothingCrossEntropy(0.1, WEIGHT)
    ),
    "a masked mean of your own": with_loss(masked_mean),
    "a denominator taken with `.item()`": with_loss(counted_in_python),
    "a term that a callback adds": Case(plain, lambda: [adding_a_term("adding")]),
    "`GradientClip`": Case(plain, lambda: [GradientClip(0.05)]),
    "spectral norm": with_layer(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "BatchNorm with `AccumulateBatchNorm(exact=True)`": with_layer(batchnorm, ours=lambda: [AccumulateBatchNorm(True)]),
    "`CheckpointActivations`": Case(plain, ours=lambda: [CheckpointActivations("0")]),
    "a root of a mean, as in RMSE": with_loss(root_of_mean),
    "a contrastive loss": with_loss(info_nce),
    "a denominator taken in Python, on text of uneven length": Case(hidden_mean),
    "attention across the batch": with_layer(MIXERS["attending"]),
    "state that moves with the data, as a codebook does": with_layer(STATEFUL["average"]),
    "Hugging Face's CLIP with its own loss": Case(clip),
    "Mixtral with its router's loss": Case(mixtral),
    "torchvision's RetinaNet": Case(retinanet),
    "a second backward pass at the update, as in sharpness-aware training": Case(plain, lambda: [second_pass()]),
    "a hook that clamps a weight's gradient": Case(plain, lambda: [clamping()]),
    "stock BatchNorm": with_layer(batchnorm),
    "samples that meet only in batches of more than four": with_layer(
        lambda: Mixed(lambda h: h - h.mean(0) * (len(h) > 4))
    ),
    "samples that meet only in backward": with_layer(lambda: Mixed(CentredInBackward.apply)),
    "samples that meet only once training has moved the weights": with_layer(centred_once_trained),
    "state in a closure of the model's code": with_layer(averaging_in_a_closure),
    "a model that depends on how far its batch is padded, as with padding on the left": Case(padded_on_the_left),
}
SECTIONS = {
    "Exact": "The weights end where the real large batch takes them, and nothing is printed.",
    "Said": "Where the update may differ, an `AccumulationWarning` names the cause and a fix.",
    "Cannot be seen": (
        "The model is [examined](real_models.md#the-examination) on a few samples, and these slip past: the update is "
        "wrong, with no warning. If you know of such a place, name the parts around it with `MicroBatch(modules=…)`. "
        "[`learn.check_accumulation()`](diagnose/check.ipynb) compares whole windows, and the last column tells "
        "whether it finds the fault. It looks at two updates, so it would miss one that starts later."
    ),
}
LAST_COLUMNS = {"Cannot be seen": ["the check"]}
INTRODUCTION = """---
title: Exact, said or unseen
description: What each kind of set-up gets, as the tests find it
---

Each row is a test: an epoch with windows of 8 and micro-batches of 2, against plain fastai with batches of 8.
*Exact* is an error below 1e-9 in float64. RetinaNet, CLIP and Mixtral compute in float32 in places, and are held to
1e-7, 1e-5 and 1e-5. `make docs` writes this page from `tests/together/guarantees.py`, and `make test` fails
if a row is untrue.
"""
ENDING = """## Different by design

These give no warning, since you asked for them.

- Dropout and other random layers draw other masks for a split batch. The update is the same in distribution.
- [Sliding BatchNorm](batchnorm/accumulate_batchnorm.ipynb) estimates the window's statistics. Frozen ones ignore it.
- [Rotation](rotation/rotate.ipynb) trains some layers at a time.
- [Truncation](sequences/bptt.ipynb) cuts the gradient in time.

[Several processes](distributed.md), [half precision and devices](precision.md) and
[pairs of callbacks](compatibility.md) have pages of their own.
"""


def fresh(case):
    "Each run has its own set-up, since a closure is not copied with its model."
    torch.manual_seed(0)
    return case.make()


def outcome(case, bs, tool):
    setup, (reference, _) = fresh(case), fresh(case).trained(WINDOW, *case.shared(), validates=False)
    (ours, _), messages = said(setup.trained, bs, tool(), *case.shared(), *case.ours(), validates=False)
    error = (weights(ours) - weights(reference)).norm() / (weights(reference) - weights(setup.model)).norm()
    return "warns" if messages else "exact" if error < setup.tolerance else "**wrong**"


def row(name):
    "Its section, and its line there."
    case = CASES[name]
    words = [outcome(case, *tool) for tool in TOOLS.values()]
    section, last = "Exact", []
    if "**wrong**" in words:
        wrong = itertools.compress(TOOLS.values(), (word == "**wrong**" for word in words))
        learners = [fresh(case).learner(bs, tool(), *case.shared(), *case.ours()) for bs, tool in wrong]
        is_missed = any(said(learn.check_accumulation)[0].exact for learn in learners)
        section, last = "Cannot be seen", ["misses it" if is_missed else "finds it"]
    elif "warns" in words:
        section = "Said"
    return section, line([name, *words, *last])


def line(cells):
    return "| " + " | ".join(cells) + " |"


def page(rows):
    parts = [INTRODUCTION]
    for title, words in SECTIONS.items():
        header = ["set-up", *TOOLS, *LAST_COLUMNS.get(title, [])]
        lines = [line(header), line(["---"] * len(header)), *(own for section, own in rows if section == title)]
        parts.append(f"## {title}\n\n{words}\n\n" + "\n".join(lines) + "\n")
    return "\n".join([*parts, ENDING])


if __name__ == "__main__":
    PAGE.write_text(page([row(name) for name in CASES]), encoding="utf-8")
