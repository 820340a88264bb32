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
    return nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), nn.Tanh())


CASES = {
    "a mean loss": Case(plain),
    "a short last batch in the epoch": Case(short_epoch),
    "class weights": with_loss(nn.CrossEntropyLoss(WEIGHT)),
    "a summed loss": with_loss(nn.CrossEntropyLoss(reduction="sum")),
    "padded tokens": Case(text),
    "micro-batches whose targets are all ignored": Case(mostly_ignored),
    "label smoothing with class weights": with_loss(LabelSmoothingCrossEntropy(0.1, WEIGHT)),
    "a masked mean of your own": with_loss(masked_mean),
    "a loss that divides by a count taken with `.item()`": with_loss(counted_in_python),
    "a term that a callback adds": Case(plain, lambda: [adding_a_term("adding")]),
    "`GradientClip`": Case(plain, lambda: [GradientClip(0.05)]),
    "spectral norm": with_layer(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "BatchNorm with `AccumulateBatchNorm(exact=True)`": with_layer(batchnorm, ours=lambda: [AccumulateBatchNorm(True)]),
    "`CheckpointActivations`": Case(plain, ours=lambda: [CheckpointActivations("0")]),
    "the square root of a mean, as in RMSE": with_loss(root_of_mean),
    "a contrastive loss": with_loss(info_nce),
    "a loss that divides by a count made in Python, on text of uneven length": Case(hidden_mean),
    "attention across the batch": with_layer(MIXERS["attending"]),
    "state that changes with the data, such as a codebook": with_layer(STATEFUL["average"]),
    "Hugging Face's CLIP with its own loss": Case(clip),
    "Mixtral with its router's loss": Case(mixtral),
    "torchvision's RetinaNet": Case(retinanet),
    "a second backward pass at the update, as in sharpness-aware training": Case(plain, lambda: [second_pass()]),
    "a hook that clamps a weight's gradient": Case(plain, lambda: [clamping()]),
    "BatchNorm in a head or a tabular model": with_layer(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())),
    "other BatchNorm, without `AccumulateBatchNorm`": with_layer(batchnorm),
    "a layer that mixes samples only in batches of more than four": with_layer(
        lambda: Mixed(lambda h: h - h.mean(0) * (len(h) > 4))
    ),
    "a layer that mixes samples only in the backward pass": with_layer(lambda: Mixed(CentredInBackward.apply)),
    "a layer that mixes samples only after training has begun": with_layer(centred_once_trained),
    "a model that keeps state in a closure": with_layer(averaging_in_a_closure),
    "a model that depends on how far its batch is padded, as with padding on the left": Case(padded_on_the_left),
}
EXACT, WARNS, WRONG = "Exact with both callbacks", "You may get a warning", "Wrong without a warning"
SECTIONS = {
    EXACT: "You get the same weights as with the real large batch, and no warning.",
    WARNS: "Where the update may differ, an `AccumulationWarning` tells you the cause and the fix.",
    WRONG: (
        "Your model is [tested on a few samples](your_code.md#how-your-model-is-tested), and that test misses these "
        "cases. If you know of such a layer, name the parts around it with `MicroBatch(modules=…)`.\n\n"
        "[learn.check_accumulation()](guides/debugging.ipynb#is-my-update-exact) compares whole batches, and the last "
        "column shows whether it finds the problem. It looks at two updates, so it would miss one that starts later."
    ),
}
LAST_COLUMNS = {WRONG: ["`check_accumulation`"]}
INTRODUCTION = """---
title: When is the result exact?
description: Which set-ups give the large batch's update, which warn, and which can go wrong unnoticed
---

Most set-ups are exact, especially with `MicroBatch`, which is what `to_budget` uses. *Exact* means that the change in
the weights differs from the real large batch's only by rounding: by less than 1e-5 of its size in float32, and 1e-9 in
float64. To test your own set-up, run [learn.check_accumulation()](guides/debugging.ipynb#is-my-update-exact).

Every row below is a test. It trains for an epoch in float64, 2 samples at a time with an update every 8, and compares
the weights with those of plain fastai at a batch size of 8. RetinaNet, CLIP and Mixtral use float32 in places, so their
limits are 1e-7, 1e-5 and 1e-5.
"""
ENDING = """## Different on purpose

These differ from the large batch because you asked for them, so there is no warning.

- Dropout and other random layers draw different masks when a batch is split, much as if you had changed the seed.
- [AccumulateBatchNorm](batchnorm/accumulate_batchnorm.ipynb) estimates the large batch's statistics unless you pass
  `exact=True`. With `freeze=True` it keeps the pretrained ones.
- [RotateLayers](guides/large_models.ipynb#train-a-few-layers-at-a-time) trains only some layers at a time.
- [Truncated backpropagation](guides/sequences.ipynb) stops the gradient after a number of time steps.

See also [several GPUs](distributed/to_sharded.ipynb), and [compatibility](compatibility.md) for mixed precision and
pairs of callbacks.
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
    section, last = EXACT, []
    if "**wrong**" in words:
        wrong = itertools.compress(TOOLS.values(), (word == "**wrong**" for word in words))
        learners = [fresh(case).learner(bs, tool(), *case.shared(), *case.ours()) for bs, tool in wrong]
        is_missed = any(said(learn.check_accumulation)[0].exact for learn in learners)
        section, last = WRONG, ["misses it" if is_missed else "finds it"]
    elif "warns" in words:
        section = WARNS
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
