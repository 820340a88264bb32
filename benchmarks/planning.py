"""What planning costs

Every learner uses Adam. A process's first plan also imports parts of torch, which is left out.

- The first table gives the time from the call of `to_budget` to the end of the first update, over that of a later
  update. SmolLM2-135M has LoRA of rank 16 on every linear layer, and 16 pairs of paragraphs from Python's manual to a
  batch, each cut at 48 tokens. The image models are unfrozen.
- The second gives the seconds that `to_budget` takes, as the median of three calls. The tabular learner is fastai's,
  with 20 columns and 64 rows to a batch. The text classifier is a small AWD-LSTM, with 16 paragraphs to a batch. It is
  frozen, so it is planned for unfreezing too.
- The third is that classifier's three stages of unfreezing, with one epoch of 40 updates each. The time includes
  `to_budget` and each later plan, and is given over that of the same fits with the plans' callbacks pasted in.
"""

import contextlib
import io
import statistics
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pandas as pd
import peft
from budget import in_short, loaders, pictures, quiet
from common import DEVICE, megabytes, now, table
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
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
from fastai.vision.all import Callback, CancelFitException, CategoryBlock, Learner, accuracy, vision_learner
from models import CausalLM, collate_pair, own_loss, paragraphs
from torch import cat

import fastai_accum

SMOL = "HuggingFaceTB/SmolLM2-135M"


def with_lora() -> Any:
    model, texts = CausalLM(SMOL).train(), paragraphs(48, SMOL)
    model.gpt = peft.get_peft_model(model.gpt, peft.LoraConfig("CAUSAL_LM", r=16, target_modules="all-linear"))
    items = list(map(cat, zip(texts[:64], texts[64:128], strict=True)))
    return Learner(loaders(items, 16, create_batch=collate_pair), model, own_loss)


def images(name: str, side: int) -> Any:
    dls = pictures(CategoryBlock, lambda index: index % 10, side, 32)
    learn = vision_learner(dls, name, pretrained=False, metrics=accuracy)
    learn.unfreeze()
    return learn


def tabular() -> Any:
    draw = np.random.default_rng(0)
    kinds, sizes = ([f"{name}{index}" for index in range(10)] for name in ("kind", "size"))
    columns = {name: draw.integers(8, size=640) for name in [*kinds, "label"]}
    frame = pd.DataFrame(columns | {name: draw.normal(size=640) for name in sizes})
    options = {"y_block": CategoryBlock, "valid_idx": list(range(128)), "device": DEVICE}
    dls = TabularDataLoaders.from_df(frame, ".", [Categorify, Normalize], kinds, sizes, "label", **options)
    return tabular_learner(dls, metrics=accuracy)


def text(batches: int = 40) -> Any:
    found = {tuple(each.split()[:72]) for topic in topics.values() for each in topic.split("\n\n") if len(each) > 100}
    words = sorted(found)[: 16 * (batches + 1)]
    transforms = [
        [lambda index: ["xxbos", *words[index]], Numericalize(min_freq=1)],
        [lambda index: index % 2, Categorize()],
    ]
    items = list(range(len(words)))
    dsets = Datasets(items, transforms, splits=[items[16:], items[:16]], dl_type=SortedDL)
    dls = dsets.dataloaders(bs=16, before_batch=pad_input_chunk, num_workers=0, device=DEVICE)
    config = awd_lstm_clas_config | {"emb_sz": 100, "n_hid": 200}
    learn = text_classifier_learner(dls, AWD_LSTM, pretrained=False, config=config, metrics=accuracy)
    learn.freeze()
    return learn


FIRST_UPDATES = [
    ("SmolLM2-135M with LoRA", with_lora, 1.5e9),
    ("ResNet-50, 32 × 96 px", partial(images, "resnet50", 96), 2e9),
    ("ResNet-50, 32 × 96 px", partial(images, "resnet50", 96), 700e6),
    ("ViT-Tiny, 32 × 224 px", partial(images, "vit_tiny_patch16_224", 224), 2e9),
    ("ViT-Tiny, 32 × 224 px", partial(images, "vit_tiny_patch16_224", 224), 300e6),
]
ROOMY, TIGHT = 2e9, 60e6  # for the text classifier


def first_update(name: str, make: Callable[[], Any], budget: float) -> list[str]:
    learn, ends = quiet(make), list[float]()

    def note(_: Callback) -> None:
        ends.append(now())
        if len(ends) == 3:
            raise CancelFitException

    start = now()
    learn.to_budget(budget)
    planned = now()
    learn.fit(1, 1e-4, cbs=Callback(after_step=note))
    later, code = (ends[2] - ends[0]) / 2, in_short(learn.within_budget.plan.code)
    return [
        name,
        megabytes(budget),
        code,
        *(f"{(end - start) / later:.2f}" for end in (planned, ends[0])),
        f"{later:.1f} s",
    ]


def planning(make: Callable[[], Any], budget: float) -> str:
    def seconds() -> float:
        learn, start = quiet(make), now()
        with contextlib.suppress(ValueError):
            learn.to_budget(budget)
        return now() - start

    return f"{statistics.median(seconds() for _ in range(3)):.2f} s"


def in_stages(learn: Any, callbacks: Callable[[int], list[Any]]) -> None:
    for stage, first_trained in enumerate((-1, -2, 0)):
        learn.freeze_to(first_trained)
        learn.fit_one_cycle(1, 1e-4, cbs=callbacks(stage))


def stages(budget: float) -> list[str]:
    ours, by_hand, codes = quiet(text), quiet(text), list[str]()
    note, start = Callback(before_fit=lambda _: codes.append(ours.within_budget.plan.code)), now()
    in_stages(ours.to_budget(budget), lambda _: [note])
    middle = now()
    in_stages(by_hand, lambda stage: eval(codes[stage], vars(fastai_accum)))
    seconds = middle - start, now() - middle
    return [
        megabytes(budget),
        "; ".join(map(in_short, codes)),
        f"{seconds[0]:.1f} s",
        f"{seconds[0] / seconds[1]:.2f}×",
    ]


def run() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):  # the plans' tables
        quiet(text).to_budget(TIGHT)
        firsts = [first_update(*each) for each in FIRST_UPDATES]
        jobs = ("tabular", tabular, 1e6), ("text classifier", text, TIGHT)
        plans = [[name, *(planning(make, each) for each in (ROOMY, tight, 1))] for name, make, tight in jobs]
        staged = list(map(stages, (ROOMY, TIGHT)))
    return [
        table(["", "budget", "chosen", "planning, in updates", "with the first update", "a later update"], firsts),
        table(["`to_budget`", "with room", "in a tight budget", "refusing"], plans),
        table(["three stages within", "chosen", "time", "over the same by hand"], staged),
    ]
