"""What planning costs

Three of fastai's own learners, each frozen at first, under Adam. The first budget fits the whole batch, and under the
second it does not fit once the model is unfrozen. ResNet-18 has 32 images of 128 pixels to a batch, and ViT-Tiny 16 of
224. The text classifier is an AWD-LSTM on 16 paragraphs of Python's documentation, so small that an update takes under
a tenth of a second: the cost of measuring each operation, and of testing that the model can be split, shows most there.
Only ResNet-18 has BatchNorm outside fastai's head.

- Planning is the call to `to_budget`, which also plans for unfreezing, in plain updates of the unfrozen model. A
  process's first plan also imports parts of torch, for a second or two; that is left out.
- `fine_tune` makes 10 frozen and 10 unfrozen updates. Its time includes `to_budget`, and is given over that of the same
  fits with the plans' callbacks pasted in.
- The stated time is that in the unfrozen plan's table, over the median that its forward and backward passes then took.
  A plan is timed on the first batch, which in fastai's text loader is the longest.
- The error is that of the unfrozen plan's first gradient against plain fastai's, in float32 and without dropout.
"""

import contextlib
import io
import re
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

from budget import first_gradient, in_short, pictures, quiet
from common import DEVICE, megabytes, now, table
from fastai.text.all import (
    AWD_LSTM,
    Categorize,
    Datasets,
    Numericalize,
    SortedDL,
    awd_lstm_clas_config,
    pad_input_chunk,
    text_classifier_learner,
)
from fastai.vision.all import Callback, CategoryBlock, accuracy, vision_learner

import fastai_accum

BATCHES = 10


def images(name: str, side: int, bs: int) -> Any:
    dls = pictures(CategoryBlock, lambda index: index % 10, side, bs, BATCHES)
    return vision_learner(dls, name, pretrained=False, metrics=accuracy)


def text() -> Any:
    found = {tuple(each.split()[:72]) for topic in topics.values() for each in topic.split("\n\n") if len(each) > 200}
    words = sorted(found)[: 16 * (BATCHES + 1)]
    transforms = [
        [lambda index: ["xxbos", *words[index]], Numericalize(min_freq=1)],
        [lambda index: index % 2, Categorize()],
    ]
    items = list(range(len(words)))
    dsets = Datasets(items, transforms, splits=[items[16:], items[:16]], dl_type=SortedDL)
    dls = dsets.dataloaders(bs=16, before_batch=pad_input_chunk, num_workers=0, device=DEVICE)
    config = awd_lstm_clas_config | {"emb_sz": 100, "n_hid": 200}
    return text_classifier_learner(dls, AWD_LSTM, pretrained=False, config=config, drop_mult=1e-12, metrics=accuracy)


JOBS = {
    "ResNet-18": (lambda: images("resnet18", 128, 32), 240e6),
    "ViT-Tiny": (lambda: images("vit_tiny_patch16_224", 224, 16), 170e6),
    "text classifier": (text, 42e6),
}


def frozen(make: Callable[[], Any]) -> Any:
    learn = quiet(make)
    learn.freeze()
    return learn


class Timer(Callback):
    "Of each update, without its step, and with that and the loading."

    def before_fit(self) -> None:
        self.passes, self.ends = list[float](), list[float]()

    def before_batch(self) -> None:
        self.start = now()

    def before_step(self) -> None:
        self.passes.append(now() - self.start)
        self.ends.append(now())


def row(name: str, budget: float, update: float) -> list[str]:
    make, plans = JOBS[name][0], list[Any]()
    learn, start = frozen(make), time.perf_counter()
    learn.to_budget(budget)
    planning = now() - start
    learn.add_cb(Callback(before_fit=lambda _: plans.append(learn.within_budget.plan))).fine_tune(1, 1e-4)
    ours, timer = now() - start, Timer()
    by_hand, start = frozen(make), now()
    by_hand.fit_one_cycle(1, 1e-4, cbs=eval(plans[0].code, vars(fastai_accum)))
    by_hand.unfreeze()
    by_hand.fit_one_cycle(1, 1e-4, cbs=[*eval(plans[1].code, vars(fastai_accum)), timer])
    theirs, stated = now() - start, re.findall(r"([\d.]+) s", plans[1].rows["time"])
    gradient, reference = first_gradient(make, int(budget)), first_gradient(make, None)
    return [
        f"{name}, {megabytes(budget)}",
        in_short(plans[1].code),
        f"{planning / update:.1f}",
        f"{ours / theirs:.2f}×",
        f"{float(stated[0]) / statistics.median(timer.passes):.2f}×" if stated else "",
        f"{float((gradient - reference).norm() / reference.norm()):.0e}",
    ]


def rows_of(name: str) -> list[list[str]]:
    make, budget = JOBS[name]
    learn = quiet(make, unfreezes=True)
    learn.fit(1, 1e-4, cbs=(timer := Timer()))
    update = (timer.ends[-1] - timer.ends[0]) / (BATCHES - 1)
    return [row(name, each, update) for each in (2e9, budget)]


def run() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):  # the plans' tables
        quiet(text).to_budget(2e9)
        rows = [each for name in JOBS for each in rows_of(name)]
    return [table(["", "unfrozen plan", "planning", "`fine_tune`", "stated time", "error"], rows)]
