"""A budget in one line

`learn.to_budget` on five learners with Adam, each at four budgets: 2% above its least, a third and two thirds of the
way from there to the whole batch's peak, and 10% above that peak.

- The peak is the profiler's, from before `to_budget` to the end of a fit with its validation, plus the weights.
  ResNet-50's fit is `fine_tune` with `aug_transforms`, and its other figures are those after unfreezing.
- The time is an update's, once the first ones have passed, against the quickest setting that keeps the same budget.
  The settings are the four largest powers of two as the micro-batch, with and without `CheckpointActivations()`, and
  with the same kind of `AccumulateBatchNorm` as ours where BatchNorm is split. The quickest is timed again, in turns
  with ours.
- The error is the first gradient's against plain fastai's in float32, with dropout off. With BatchNorm it is
  mostly rounding, which flips a few ReLUs, unless the plan estimates the statistics.
  The section "Exact BatchNorm" measures it in float64.
"""

import contextlib
import io
import itertools
import re
import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import timm
import torch
from common import DEVICE, megabytes, now, profiled_peak, table
from fastai.vision.all import (
    Callback,
    CancelFitException,
    CancelValidException,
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
    set_seed,
    unet_learner,
    vision_learner,
)
from fastai.vision.gan import GANLearner, basic_critic, basic_generator
from models import CausalLM, collate_pair, own_loss, paragraphs
from peers import taking_turns
from torch import nn
from torch.nn.utils import parameters_to_vector

from fastai_accum import AccumulateBatchNorm, CheckpointActivations, MicroBatch
from fastai_accum.utils.sizes import read_bytes

BATCHES = 2  # in an epoch, with one more for validation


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


def fine_tuned_resnet() -> Any:
    dls = pictures(CategoryBlock, lambda index: index % 10, 128, 16, batch_tfms=aug_transforms(size=96))
    learn = vision_learner(dls, resnet50, pretrained=False, metrics=accuracy)
    learn.freeze()
    return learn


def unet() -> Any:
    dls = pictures(MaskBlock(["ground", "thing"]), lambda _: np.eye(64, dtype=np.uint8), 64, 8)
    return unet_learner(dls, resnet18, pretrained=False, metrics=foreground_acc)


def vit() -> Any:
    items = [(torch.randn(3, 224, 224), index % 10) for index in range((BATCHES + 1) * 16)]
    model = timm.create_model("vit_tiny_patch16_224", num_classes=10)
    return Learner(loaders(items, 16), model, CrossEntropyLossFlat(), metrics=accuracy)


def gan() -> Any:
    items = [(torch.randn(100), torch.randn(3, 64, 64)) for _ in range((BATCHES + 1) * 64)]
    losses = lambda fake, *_: -fake.mean(), lambda real, fake: fake.mean() - real.mean()
    return GANLearner(loaders(items, 64), basic_generator(64, 3), basic_critic(64, 3), *losses, switch_eval=False)


def distilgpt2() -> Any:
    return Learner(loaders(paragraphs(64), 16, create_batch=collate_pair), CausalLM().train(), own_loss)


LEARNERS = {
    "ResNet-50, 16 × 96 px": fine_tuned_resnet,
    "U-Net, 8 × 64 px": unet,
    "ViT-Tiny, 16 × 224 px": vit,
    "GAN, 64 × 64 px": gan,
    "distilgpt2, 16 × 64 tokens": distilgpt2,
}


def quiet(make: Callable[[], Any], unfreezes: bool = False) -> Any:
    torch.manual_seed(0)
    learn = make().remove_cb(ProgressCallback)
    learn.model.to(DEVICE)
    learn.logger = noop
    if unfreezes:
        learn.unfreeze()
    return learn


def profiled(learn: Any, run: Callable[[], Any]) -> int:
    return sum(tensor.nbytes for tensor in {*learn.model.parameters(), *learn.model.buffers()}) + profiled_peak(run)


def whole_fit(make: Callable[[], Any], budget: int) -> tuple[int, list[Any]]:
    "Its peak, and the plan of each of its parts."
    learn, plans = quiet(make), []

    def run() -> None:
        learn.to_budget(budget).add_cb(Callback(before_fit=lambda _: plans.append(learn.within_budget.plan)))
        learn.fine_tune(1, 1e-4) if make is fine_tuned_resnet else learn.fit(1 + (make is gan), 1e-4)

    return profiled(learn, run), plans


def updates(learn: Any, count: int, tick: Callable[[], None]) -> None:
    done = itertools.count(1)

    def note(_: Callback) -> None:
        tick()
        if next(done) >= count:
            raise CancelFitException

    def skip(_: Callback) -> None:
        raise CancelValidException

    learn.fit(count, 1e-4, cbs=Callback(after_step=note, before_validate=skip))


def steady(learners: list[Any]) -> list[float]:
    "The seconds of each one's update, as they take turns. A GAN's updates are of two kinds."
    is_gan = isinstance(learners[0], GANLearner)
    runs = {str(number): partial(updates, learn, 8 if is_gan else 4) for number, learn in enumerate(learners)}
    return [statistics.mean(each[4:]) if is_gan else min(each[2:]) for each in taking_turns(runs).values()]


def grid(make: Callable[[], Any]) -> dict[tuple[int, bool], tuple[int, float]]:
    "The peak and a rough time of each size, without checkpoints and with."
    bs, found = quiet(make).dls.train.bs, {}
    for setting in itertools.product([2**power for power in range(bs.bit_length())][-4:], [False, True]):
        learn, ends = by_hand(make, *setting), []
        run = partial(updates, learn, 3 if isinstance(learn, GANLearner) else 2, lambda ends=ends: ends.append(now()))
        found[setting] = profiled(learn, run), ends[-1] - ends[0]
    return found


def has_batchnorm(learn: Any) -> bool:
    return any(isinstance(layer, nn.BatchNorm2d) for layer in learn.model.modules())


def by_hand(make: Callable[[], Any], size: int, checkpoints: bool, exact: bool = False) -> Any:
    learn = quiet(make, unfreezes=True)
    splitting = [MicroBatch(size), *[AccumulateBatchNorm(exact)] * has_batchnorm(learn)] * (size < learn.dls.train.bs)
    return learn.add_cbs([*splitting, *[CheckpointActivations()] * checkpoints])


def least(make: Callable[[], Any]) -> float:
    try:
        quiet(make, unfreezes=True).to_budget(1)
    except ValueError as error:
        size, unit = re.findall(r"that would is ([\d.]+) (\w+)", str(error))[0]
        return read_bytes(f"{size}{unit}")
    raise AssertionError("one byte was enough")


def first_gradient(make: Callable[[], Any], budget: int | None) -> Any:
    learn = quiet(make, unfreezes=True)
    for layer in learn.model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    if budget:
        learn.to_budget(budget)
    set_seed(0)
    learn.dls.train.rng.seed(0)
    updates(learn, 1, noop)
    # Adam's first average is a share of the gradient, which `StepInBackward` never holds whole.
    states = [learn.opt.state.get(each, {}) for each in learn.model.parameters()]
    return parameters_to_vector(each["grad_avg"] for each in states if "grad_avg" in each).double()


plain_gradient = cache(partial(first_gradient, budget=None))


def row(name: str, make: Callable[[], Any], budget: int, settings: dict[Any, tuple[int, float]]) -> list[Any]:
    peak, plans = whole_fit(make, budget)
    learn = quiet(make, unfreezes=True).to_budget(budget)
    code, bs = learn.within_budget.plan.code, learn.dls.train.bs
    is_exact = has_batchnorm(learn) and "AccumulateBatchNorm()" not in code
    fitting = [setting for setting, (needed, _) in settings.items() if needed <= budget]
    best = min(fitting, key=lambda each: (is_exact and each[0] < bs, settings[each][1]), default=None)
    seconds, *theirs = steady([learn, by_hand(make, *best, is_exact)] if best else [learn])
    against = f"{seconds / theirs[0]:.2f}× of {best[0]}{' with checkpoints' * best[1]}" if best else ""
    ours, reference = first_gradient(make, budget), plain_gradient(make)
    figures = [f"{peak / budget:.3f}", f"{max(plan.peak for plan in plans) / peak:.2f}", against]
    return [
        name,
        megabytes(budget),
        in_short(code),
        *figures,
        f"{float((ours - reference).norm() / reference.norm()):.0e}",
    ]


def in_short(code: str) -> str:
    code = code.replace("AccumulateBatchNorm()", "estimated BatchNorm").replace(
        "CheckpointActivations()", "checkpoints"
    )
    return code.replace("AccumulateBatchNorm(exact=True)", "exact BatchNorm")[1:-1] or "nothing"


def rows_of(name: str, make: Callable[[], Any]) -> list[list[Any]]:
    settings, lowest = grid(make), 1.02 * least(make)
    whole = settings[max(settings)[0], False][0]
    budgets = [lowest, *(lowest + (whole - lowest) * share for share in (1 / 3, 2 / 3)), 1.1 * whole]
    return [row(name, make, int(budget), settings) for budget in budgets]


def run() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):  # the plans' tables
        rows = [each for name, make in LEARNERS.items() for each in rows_of(name, make)]
    header = [
        "learner",
        "budget",
        "chosen",
        "peak / budget",
        "forecast / peak",
        "time against the best",
        "error",
    ]
    return [table(header, rows)]
