"""The cases of the manual's page of guarantees. `python guarantees.py` runs them and writes the page."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from fastai.basics import Callback
from fastai.callback.training import GradientClip
from fastai.losses import LabelSmoothingCrossEntropy
from loss_cases import WEIGHT
from random_models import MIXERS, STATEFUL, Mixed
from real_models import WINDOW, Setup, clip, mixtral, retinanet, sentences
from support import classes, mlp, said, weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fastai_accum import AccumulateGradients, CheckpointActivations, MicroBatch

PAGE = Path(__file__).parents[2] / "nbs" / "guarantees.md"


def gathered(**options):
    return 2, AccumulateGradients(WINDOW, **options)


def split(**options):
    return WINDOW, MicroBatch(2, **options)


TOOLS = {"`AccumulateGradients`": gathered, "`MicroBatch`": split}


@dataclass
class Fix:
    words: str  # on the page
    advice: str  # in the error
    apply: Callable  # from the case and the tool that has stopped, to those that are exact


@dataclass
class Case:
    make: Callable[[], Setup]
    shared: Callable[[], list] = list  # callbacks that the reference has too
    ours: Callable[[], list] = list
    fix: Fix | None = None


USE_MICRO_BATCH = Fix("load the large batch and use `MicroBatch`", "use MicroBatch()", lambda case, _: (case, split))


def plain(*layers, loss=F.cross_entropy):
    return Setup(nn.Sequential(mlp(4), *layers, nn.Linear(4, 3)).double(), list(zip(*classes(24), strict=True)), loss)


def per_token(pred, y, reduction="mean"):
    return F.cross_entropy(pred.mT, y, ignore_index=0, reduction=reduction)


def text(*layers, loss=per_token):
    model = nn.Sequential(nn.Embedding(30, 4), *layers, nn.Linear(4, 30)).double()
    return Setup(model, sentences(24), loss, lambda batch: (pad_sequence(batch, batch_first=True),) * 2)


def with_loss(loss):
    return Case(lambda: plain(loss=loss))


def with_layer(make, **options):
    return Case(lambda: plain(make()), **options)


def with_token_loss(loss, **options):
    return Case(lambda: text(loss=loss), **options)


def short_epoch():
    return replace(setup := plain(), items=setup.items[:19])


def mostly_ignored():
    return replace(
        setup := plain(), items=[(x, y if i % 8 < 3 else y * 0 - 100) for i, (x, y) in enumerate(setup.items)]
    )


def masked_mean(pred, y):
    return (per_token(pred, y, "none") * (y > 0)).sum() / (y > 0).sum().clamp(min=1)


def two_means(pred, y):
    return per_token(pred, y) + pred[:, 0].square().mean()


def counted_in_numpy(pred, y):
    return per_token(pred, y, "sum") / (y.numpy() ** 0.5).sum()


def info_nce(pred, y):
    return F.cross_entropy(pred @ pred.flip(1).T, torch.arange(len(y)))


def adding_a_term():
    def after_loss(callback):
        if callback.learn.training:
            callback.learn.loss_grad.add_(callback.learn.pred.square().mean())

    return [Callback(after_loss=after_loss)]


def second_pass():
    return [Callback(before_step=lambda cb: cb.learn.loss_func(cb.learn.model(*cb.learn.xb), *cb.learn.yb).backward())]


def clamping():
    def before_fit(callback):
        callback.learn.model[-1].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    return [Callback(before_fit=before_fit)]


def shrinking(event):
    return lambda: [Callback(**{event: lambda cb: cb.learn.training and cb.learn.model[-1].weight.data.mul_(0.99)})]


class CentredInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


class CentredOnceTrained(nn.Linear):
    "It waits for the weights to have moved, which no flag shows. With `hides`, its graph is the same before and after."

    def __init__(self, hides=False):
        super().__init__(4, 4)
        self.hides = hides
        nn.init.ones_(self.bias)

    def forward(self, x):
        h, has_moved = super().forward(x), bool((self.bias != 1).any())
        return h - h.mean(0) * has_moved if has_moved or self.hides else h


def averaging_in_a_closure():
    average = 0.0

    def shift(h):
        nonlocal average
        old, average = average, 0.5 * average + 0.5 * h.detach().mean(0)
        return h - old

    return Mixed(shift)


def batchnorm():
    return nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), nn.Tanh())


def centred_on_first_tokens():
    return text(Mixed(lambda h: h - h[:, :1].mean(0)))


CASES = {
    "a mean loss": Case(plain),
    "a short last batch in the epoch": Case(short_epoch),
    "class weights": with_loss(nn.CrossEntropyLoss(WEIGHT)),
    "a summed loss": with_loss(nn.CrossEntropyLoss(reduction="sum")),
    "micro-batches whose targets are all ignored": Case(mostly_ignored),
    "label smoothing with class weights": with_loss(LabelSmoothingCrossEntropy(0.1, WEIGHT)),
    "the square root of a mean, as in RMSE": with_loss(lambda pred, y: F.cross_entropy(pred, y).sqrt()),
    "a contrastive loss": with_loss(info_nce),
    "a term that a callback adds": Case(plain, adding_a_term),
    "`GradientClip`": Case(plain, lambda: [GradientClip(0.05)]),
    "a hook that clamps a weight's gradient": Case(plain, clamping),
    "a second backward pass at the update, as in sharpness-aware training": Case(plain, second_pass),
    "a callback that changes the weights in `after_batch`": Case(plain, shrinking("after_batch")),
    "`CheckpointActivations`": Case(plain, ours=lambda: [CheckpointActivations("0")]),
    "BatchNorm in the body of a model": with_layer(batchnorm),
    "BatchNorm in a head or a tabular model": with_layer(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())),
    "spectral norm": with_layer(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "attention across the batch": with_layer(MIXERS["attending"]),
    "state that changes with the data, such as a codebook": with_layer(STATEFUL["average"]),
    "a layer that mixes samples only in the backward pass": with_layer(lambda: Mixed(CentredInBackward.apply)),
    "a layer that starts to mix samples after training has begun": with_layer(CentredOnceTrained),
    "a layer of a small model that mixes samples only in batches of more than four": with_layer(
        lambda: Mixed(lambda h: h - h.mean(0) * (len(h) > 4))
    ),
    "Hugging Face's CLIP with its own loss": Case(clip, fix=USE_MICRO_BATCH),
    "Mixtral with its router's loss": Case(mixtral, fix=USE_MICRO_BATCH),
    "torchvision's RetinaNet": Case(retinanet, fix=USE_MICRO_BATCH),
    "uneven text, with `ignore_index`": Case(text),
    "uneven text, with a masked mean of your own": with_token_loss(masked_mean),
    "uneven text, with a count taken by `.item()`": with_token_loss(
        lambda pred, y: per_token(pred, y, "sum") / (y != 0).sum().item()
    ),
    "uneven text, with a mean over tokens plus a mean over samples": with_token_loss(two_means),
    "uneven text, with a denominator computed in NumPy": with_token_loss(
        counted_in_numpy,
        fix=Fix(
            "give the denominator as `rescale=f`",
            "rescale=f",
            lambda case, tool: (case, lambda: tool(rescale=lambda pred, y: (y.double() ** 0.5).sum())),
        ),
    ),
    "uneven text, with the square root of a mean": with_token_loss(
        lambda pred, y: per_token(pred, y).sqrt(), fix=USE_MICRO_BATCH
    ),
    "uneven text, with a model that mixes samples": Case(centred_on_first_tokens, fix=USE_MICRO_BATCH),
    "uneven text, with a second backward pass at the update": Case(text, second_pass, fix=USE_MICRO_BATCH),
    "uneven text, with a callback that changes the weights in `after_batch`": Case(
        text,
        shrinking("after_batch"),
        fix=Fix(
            "do it in `after_step`",
            "after_step",
            lambda case, tool: (replace(case, shared=shrinking("after_step")), tool),
        ),
    ),
    "a model that keeps state in a closure": with_layer(
        averaging_in_a_closure,
        fix=Fix("keep it in a buffer", "register_buffer", lambda _, tool: (with_layer(STATEFUL["average"]), tool)),
    ),
    "a layer that starts to mix samples later, by the same operations as before": with_layer(
        lambda: CentredOnceTrained(hides=True)
    ),
    "uneven text, with a sum divided by `max(len(y), 4)`, which is 4 for every small batch": with_token_loss(
        lambda pred, y: per_token(pred, y, "sum") / max(len(y), 4)
    ),
}
EXACT, STOPS, WRONG = "Exact with both callbacks", "Where the fit stops", "What the test can miss"
SECTIONS = {
    EXACT: "You get the same weights as with the real large batch, and have nothing to add.",
    STOPS: (
        "The error comes before the first wrong update, and gives the cause and the fix. Each fix below is tested too."
        "\n\nMost of these arise because `AccumulateGradients` [cannot join](core/accumulate.ipynb#batches-that-cannot-"
        "be-joined) batches of different widths. In *uneven text*, each batch is padded to its own longest sentence."
    ),
    WRONG: (
        "Your model is [tested on a few samples](your_code.md#how-your-model-is-tested), which cannot show everything. "
        "If you know of such a layer, name the parts around it with `MicroBatch(modules=…)`. A loss that never sees "
        "the large batch is judged by the small ones. If those cannot show what it divides by, give `rescale=f`.\n\n"
        "[learn.check_accumulation()](guides/debugging.ipynb#is-my-update-exact) compares whole batches, and the last "
        "column shows whether it finds the problem. It looks at two updates, so it would miss one that starts later."
    ),
}
LAST_COLUMNS = {STOPS: ["the fix"], WRONG: ["`check_accumulation`"]}
INTRODUCTION = """---
title: When is the result exact?
description: You get the large batch's update, or an error that says why not
---

By default, a fit makes the large batch's update or stops. *Exact* means that the change in the weights differs from the
real large batch's only by rounding: by less than 1e-5 of its size in float32, and 1e-9 in float64. To test your own
set-up, run [learn.check_accumulation()](guides/debugging.ipynb#is-my-update-exact). `to_budget` uses `MicroBatch`.

Every row below is a test. It trains for an epoch in float64, 2 samples at a time with an update every 8, and compares
the weights with those of plain fastai at a batch size of 8. RetinaNet, CLIP and Mixtral use float32 in places, so their
limits are 1e-7, 1e-5 and 1e-5.
"""
ENDING = """## Different on purpose

You get these only if you ask for them.

- `exact=False`, on either callback or on `to_budget`, accepts an approximation where the exact update is slow or
  impossible. See what that means for [MicroBatch](core/micro_batch.ipynb#accepting-an-approximation) and for
  [AccumulateGradients](core/accumulate.ipynb#accepting-an-approximation).
- [AccumulateBatchNorm()](batchnorm/accumulate_batchnorm.ipynb) estimates the large batch's statistics, which is
  quicker. With `freeze=True` it keeps the pretrained ones.
- [RotateLayers](guides/large_models.ipynb#train-a-few-layers-at-a-time) trains only some layers at a time.
- [Truncated backpropagation](guides/sequences.ipynb) stops the gradient after a number of time steps.

## Where there is no one large batch

- Dropout and other random layers draw different masks when a batch is split, much as if you had changed the seed.
- A model that reads its own padding, as one with padding on the left may, depends on how far its batch is padded. Under
  `AccumulateGradients` each sample counts as the loader padded it. `MicroBatch` keeps the large batch's padding.
- `LMDataLoader` lays out its text by the batch size, so 8 batches of 4 are not one batch of 32. Use `MicroBatch`.

See also [several GPUs](distributed/to_sharded.ipynb), and [compatibility](compatibility.md) for mixed precision and
pairs of callbacks.
"""


def fresh(case):
    "Each run has its own set-up, since a closure is not copied with its model."
    torch.manual_seed(0)
    return case.make()


def outcome(case, tool):
    setup, (reference, _) = fresh(case), fresh(case).trained(WINDOW, *case.shared(), validates=False)
    try:
        (ours, _), messages = said(setup.trained, *tool(), *case.shared(), *case.ours(), validates=False)
    except ValueError as refusal:
        if case.fix is None or case.fix.advice not in str(refusal):
            raise
        fixed, tool = case.fix.apply(case, tool)
        assert outcome(replace(fixed, fix=None), tool) == "exact"
        return "stops"
    assert not messages, messages
    error = (weights(ours) - weights(reference)).norm() / (weights(reference) - weights(setup.model)).norm()
    return "exact" if error < setup.tolerance else "**wrong**"


def row(name):
    "Its section, and its line there."
    case = CASES[name]
    words = {tool: outcome(case, tool) for tool in TOOLS.values()}
    section, last = EXACT, []
    if wrong := [tool for tool, word in words.items() if word == "**wrong**"]:
        learners = [fresh(case).learner(*tool(), *case.shared(), *case.ours()) for tool in wrong]
        is_missed = any(said(learn.check_accumulation)[0].exact for learn in learners)
        section, last = WRONG, ["misses it" if is_missed else "finds it"]
    elif "stops" in words.values():
        section, last = STOPS, [case.fix.words]
    return section, line([name, *words.values(), *last])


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
