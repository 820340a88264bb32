"""A budget in one line

`learn.to_budget` on five learners with Adam, each at four budgets: 2% above its least, a third and two thirds of the
way from there to the whole batch's peak, and 10% above that peak. Each fit makes three updates, and validates.

- The peak is the profiler's, from before `to_budget` to the end of the fit, plus the weights.
- The time is that of the second and third update, over that of the quickest setting by hand that keeps the same
  budget. Those settings are `MicroBatch` with the whole batch, a half, a quarter and an eighth of it, and the first and
  the last of these with `CheckpointActivations()`. Each is timed once, so a ratio may be off by half.

The second table has 200 seeded random learners, from `tests/budget/random_learners.py`. Each has a random budget, and
work that grows after the plan has been made. A learner is wrong if its weights differ from plain fastai's by more than
1e-9 of their movement in float64, or 1e-3 in float32. It is refused if `to_budget` finds no plan, and stopped if the
grown work does not fit at any size.
"""

import contextlib
import io
import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from common import DEVICE, megabytes, now, profiled_peak, table
from fastai.vision.all import (
    Callback,
    CategoryBlock,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoader,
    DataLoaders,
    ImageBlock,
    IndexSplitter,
    Learner,
    MaskBlock,
    ProgressCallback,
    accuracy,
    aug_transforms,
    foreground_acc,
    noop,
    resnet18,
    resnet50,
    unet_learner,
    vision_learner,
)
from fastai.vision.gan import GANLearner, basic_critic, basic_generator
from models import CausalLM, collate_pair, own_loss, paragraphs

from fastai_accum import CheckpointActivations, MicroBatch
from fastai_accum.utils.sizes import read_bytes

BATCHES = 3  # in an epoch, with one more for validation


def pictures(
    second_block: Any, get_y: Callable[[int], Any], side: int, bs: int, batches: int = BATCHES, **options: Any
) -> Any:
    images = np.random.default_rng(0).integers(256, size=((batches + 1) * bs, side, side, 3), dtype=np.uint8)
    block = DataBlock(
        (ImageBlock, second_block),
        get_x=images.__getitem__,
        get_y=get_y,
        splitter=IndexSplitter(range(bs)),
        **options,
    )
    return block.dataloaders(range(len(images)), bs=bs, num_workers=0, device=DEVICE)


def loaders(items: list[Any], bs: int, **options: Any) -> Any:
    parts = items[bs : (BATCHES + 1) * bs], items[:bs]
    return DataLoaders(*(DataLoader(part, bs=bs, **options) for part in parts), device=DEVICE)


def resnet() -> Any:
    dls = pictures(CategoryBlock, lambda index: index % 10, 80, 16, batch_tfms=aug_transforms(size=64))
    return vision_learner(dls, resnet50, pretrained=False, metrics=accuracy)


def unet() -> Any:
    dls = pictures(MaskBlock(["ground", "thing"]), lambda _: np.eye(32, dtype=np.uint8), 32, 8)
    return unet_learner(dls, resnet18, pretrained=False, metrics=foreground_acc)


def vit() -> Any:
    items = [(torch.randn(3, 160, 160), index % 10) for index in range((BATCHES + 1) * 16)]
    model = timm.create_model("vit_tiny_patch16_224", num_classes=10, img_size=160)
    return Learner(loaders(items, 16), model, CrossEntropyLossFlat(), metrics=accuracy)


def gan() -> Any:
    items = [(torch.randn(100), torch.randn(3, 32, 32)) for _ in range((BATCHES + 1) * 64)]
    losses = lambda fake, *_: -fake.mean(), lambda real, fake: fake.mean() - real.mean()
    return GANLearner(loaders(items, 64), basic_generator(32, 3), basic_critic(32, 3), *losses, switch_eval=False)


def distilgpt2() -> Any:
    return Learner(loaders(paragraphs(64), 8, create_batch=collate_pair), CausalLM().train(), own_loss)


LEARNERS = {
    "ResNet-50, 16 × 64 px": resnet,
    "U-Net, 8 × 32 px": unet,
    "ViT-Tiny, 16 × 160 px": vit,
    "GAN, 64 × 32 px": gan,
    "distilgpt2, 8 × 64 tokens": distilgpt2,
}


def quiet(make: Callable[[], Any], unfreezes: bool = False) -> Any:
    torch.manual_seed(0)
    learn = make().remove_cb(ProgressCallback)
    learn.model.to(DEVICE)
    learn.logger = noop
    if unfreezes:
        learn.unfreeze()
    return learn


class Measured(NamedTuple):
    peak: int
    seconds: float
    learn: Any


def measured(make: Callable[[], Any], prepare: Callable[[Any], Any]) -> Measured:
    learn, ends = quiet(make, unfreezes=True), list[float]()

    def run() -> None:
        torch.autograd._enable_record_function(False)  # the profiler is to note only the allocations
        try:
            prepare(learn)
            learn.fit(1, 1e-4, cbs=Callback(after_batch=lambda _: ends.append(now())))
        finally:
            torch.autograd._enable_record_function(True)

    held = sum(tensor.nbytes for tensor in {*learn.model.parameters(), *learn.model.buffers()})
    return Measured(held + profiled_peak(run), ends[BATCHES - 1] - ends[0], learn)


def by_hand(make: Callable[[], Any]) -> dict[str, Measured]:
    bs, found = quiet(make).dls.train.bs, {}
    for parts, checkpoints in (1, False), (2, False), (4, False), (8, False), (1, True), (8, True):
        cbs = [MicroBatch(bs // parts)] * (parts > 1) + [CheckpointActivations()] * checkpoints
        name = f"{bs // parts}{' with checkpoints' * checkpoints}"
        found[name] = measured(make, lambda learn, cbs=cbs: learn.add_cbs(cbs))._replace(learn=None)
    return found


def least(make: Callable[[], Any]) -> float:
    try:
        quiet(make, unfreezes=True).to_budget(1)
    except ValueError as error:
        return read_bytes(re.findall(r"that would is ([\d.]+ \w+)", str(error))[0])
    raise AssertionError("one byte was enough")


def in_short(code: str) -> str:
    return code.replace("CheckpointActivations()", "checkpoints")[1:-1] or "nothing"


def row(name: str, budget: int, settings: dict[str, Measured]) -> list[str]:
    try:
        peak, seconds, learn = measured(LEARNERS[name], lambda learn: learn.to_budget(budget))
    except ValueError:
        return [name, megabytes(budget), "it stops with an error", "", "", ""]
    times, plan = {key: each.seconds for key, each in settings.items() if each.peak <= budget}, learn.within_budget.plan
    best = min(times, key=times.__getitem__, default=None)
    against = f"{seconds / times[best]:.2f}× of {best}" if best else "none fits"
    return [name, megabytes(budget), in_short(plan.code), f"{peak / budget:.3f}", f"{plan.peak / peak:.2f}", against]


def rows_of(name: str) -> list[list[str]]:
    settings, lowest = by_hand(LEARNERS[name]), 1.02 * least(LEARNERS[name])
    whole = max(lowest, next(iter(settings.values())).peak)
    budgets = [lowest, *(lowest + (whole - lowest) * share for share in (1 / 3, 2 / 3)), 1.1 * whole]
    return [row(name, int(budget), settings) for budget in budgets]


def random_learners(count: int = 200) -> str:
    tests = Path(__file__).parents[1] / "tests"
    sys.path += [str(tests), str(tests / "budget")]
    import_module("conftest")  # it lets fastai's recorder take float64
    learners = import_module("random_learners")
    outcomes, rows = list(map(learners.outcome_of, range(count))), []
    for growth in [*learners.GROWTHS, "all"]:
        own = [each for each in outcomes if growth in (each.growth, "all")]
        endings = [sum(each.ending == ending for each in own) for ending in ("trained", "refused", "stopped")]
        faults = sum(each.share > 1 for each in own), sum(each.is_wrong for each in own)
        rows.append([growth, *endings, *faults, f"{max((each.share for each in own), default=0):.3f}"])
    return table(["later", "trained", "refused", "stopped", "over", "wrong", "highest peak / budget"], rows)


def run() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):  # the plans' tables
        rows = [each for name in LEARNERS for each in rows_of(name)]
    header = ["learner", "budget", "chosen", "peak / budget", "forecast / peak", "time over the best by hand"]
    return [table(header, rows), random_learners()]
