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
EXACT, STOPS, WRONG = "Exact with both callbacks", "Where the fit stops", "What can go wrong unnoticed"
SECTIONS = {
    EXACT: "You get the same weights as with the real large batch, and have nothing to add.",
    STOPS: (
        "The error comes before the first wrong update, and gives the cause and the fix. Each fix below is tested too."
        "\n\nMost of these arise because `AccumulateGradients` [cannot join](core/accumulate.ipynb#batches-that-cannot-"
        "be-joined) batches of different widths. In *uneven text*, each batch is padded to its own longest sentence."
    ),
    WRONG: (
        "These are the known cases in which something goes wrong and you get no error."
        "\n\n[learn.check_accumulation()](guides/debugging.ipynb#is-my-update-exact) compares whole batches, so it "
        "finds a wrong update from a model or a loss if that shows in the first two updates. Here are two examples:"
    ),
}
LAST_COLUMNS = {STOPS: ["the fix"], WRONG: ["`check_accumulation`"]}
INTRODUCTION = """---
title: When is the result exact?
description: You get the large batch's update, or an error that says why not
---

By default, a fit makes the large batch's update or stops, apart from a few unusual cases that
[can go unnoticed](#what-can-go-wrong-unnoticed). *Exact* means that the change in the weights differs from the
real large batch's only by rounding: by less than 1e-5 of its size in float32, and 1e-9 in float64. To test your own
set-up, run [learn.check_accumulation()](guides/debugging.ipynb#is-my-update-exact). `to_budget` uses `MicroBatch`.

Every row below is a test. It trains for an epoch in float64, 2 samples at a time with an update every 8, and compares
the weights with those of plain fastai at a batch size of 8. RetinaNet, CLIP and Mixtral use float32 in places, so their
limits are 1e-7, 1e-5 and 1e-5.
"""
# It goes on from the last table, so its first headings belong to that section.
ENDING = """### In your model

Your model is [tested on a few samples](your_code.md#how-your-model-is-tested), which cannot show everything. If you
know of a layer like these, name the parts around it with `MicroBatch(modules=…)`.

- A layer that starts to mix samples later by the same operations as before, such as an expert's capacity limit that
  only some batches reach.
- A layer of a large model that mixes samples only in batches several times as large as a micro-batch.
- A layer that mixes samples only in the backward pass, if comparing gradients would raise the fit's peak memory. That
  can happen with activation checkpointing, or with a micro-batch of 1.
- A model that depends on a sample's position or on the batch size, if its batches have no row per sample, as with
  graphs. There we change one sample and check that the other predictions stay the same, which also needs
  floating-point inputs.

With [pad_idx](guides/text.ipynb#skip-the-padding), trimming is tested the first time that it is used. Leave it out for
a model that only later starts to depend on its padding.

[CheckpointActivations](guides/large_models.ipynb#recompute-activations) can miss two more. Give it other modules, or
leave `pieces` out.

- A part that only sometimes gives another result when it is recomputed. That is checked at calls 1, 2, 4, 8 and so on.
- With `pieces=`, a part that looks at distant positions only for some values. Each part is tested on two pieces of its
  first input, and again for a new shape or setting.

### In your loss

These arise only where [the loss cannot have the whole batch](your_code.md#when-the-loss-cannot-have-the-whole-batch),
so that we see only small ones. Where you can, load the large batch and use `MicroBatch(whole_loss=True)` instead.

- A divisor that changes its form with the size: `max(len(x), 8)` for batches of up to 8, or `len(x) ** 2` for batches
  of 1. With batches of 1, a constant divisor is also taken for a count if it equals one of the sample's sizes. For
  these you can say what the loss divides by, with `rescale=f`.
- A branch in Python on what the batch holds, such as `if (y == 3).any()`.
- A wrong `rescale=f`, since we take your word for it.

### Under a budget

A fit can take more memory than [its budget](budget/to_budget.ipynb#how-it-keeps-the-budget) where that memory is
forecast and not watched. The update is still exact.

- The optimizer's step is only forecast. With `StepInBackward`, that includes the backward pass.
- Loading a batch is measured on two samples and scaled up. The loading itself cannot be stopped.
- On a CPU, the memory used inside an operation is estimated, with a margin of 2%.
- Only the first batch of each epoch, and any larger one, is watched if the work has 32 times the room that it needs,
  if the model is compiled, or if the device is neither a CPU nor CUDA.
- A sharded model's whole budget is only a forecast.

### When you resume

[Resumable](runs/long_runs.ipynb#what-resumable-saves) does not save state that is in a closure or a global. It also
misses some changes to your script, so that a finished fit is skipped or an unfinished one resumes. Give the run
another name after these:

- new code inside a callback, or in a part of the model that only runs in training;
- new code inside a loss that keeps its name, if it is random, is used with `MixUp`, or gets more than 16 MB of
  predictions;
- a few changed samples in a large dataset, which is compared at evenly spaced places;
- other data behind a stream, or another transform on several processes, if the lists and tables that the dataset holds
  stay the same.

### When you add classes

If you swap in loaders with another vocabulary and then `widen` the head, the old classes may have moved, and would get
each other's weights. Use [learn.add_classes](growth/grow.ipynb#add-classes), which matches them by name.

## Different on purpose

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
the callbacks that do not combine.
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
