"""Growing a network

Does a model that starts small and is deepened reach the full model's validation loss sooner? Every run is one cycle
with Adam, at the best of five learning rates for the full model on the first seed. Time is the clock's, with the
growth and without validation. Figures are the mean and standard deviation of three seeds.

- The language model is a Llama of width 64 on the bytes of Python's documentation, in batches of 16 × 64. The full
  one has 8 blocks and makes 600 updates. The small one has 2.
- The ResNet has three stages of widths 16, 32 and 64, on Fashion-MNIST in batches of 64. The full one has 5 blocks
  in each stage and makes 300 updates. The small one has 2.

A model grows after 60% of its updates. The warm-up is a twentieth of them. A cycle has to run to its end, so each
way is run at two lengths. Its time to the full model's loss is interpolated between those, by the logarithm of the
time, and is given as a bound where that loss lies outside them.

The last table adds two classes to a ResNet that was trained on the other eight. Their names sort among the old ones.
"""

import math
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from common import DEVICE, loader, now, quiet_learner, table
from fastai.basics import Adam, CategoryBlock, DataBlock, Learner, TransformBlock, noop
from fastai.callback.progress import ProgressCallback
from models import fashion_mnist
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from transformers import LlamaConfig, LlamaForCausalLM

from fastai_accum import GrowNetwork, deepen

SEEDS = 3
TEXT = torch.tensor(list("".join(topics.values()).encode()))
CHUNKS = TEXT[: len(TEXT) // 1300 * 1300].view(-1, 1300)


def llama(depth: int) -> nn.Module:
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=depth, use_cache=False, **sizes))


def text(updates: int | None) -> list[Any]:
    "Return batches for so many `updates`, or with None those for validation, which is every twentieth chunk."
    chunks = CHUNKS[(torch.arange(len(CHUNKS)) % 20 == 0) == (updates is None)]
    windows = chunks.unfold(1, 65, 1 if updates else 65).flatten(0, 1)
    rows = windows[torch.randint(len(windows), (16 * updates,))] if updates else windows
    return [(each[:, :-1], each[:, 1:]) for each in rows.split(16)]


def next_byte_loss(output: Any, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(output.logits.flatten(0, 1), y.flatten())


def resnet(depth: int, classes: int = 10) -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        first = BasicBlock(inputs, width, 2, shortcut) if inputs < width else BasicBlock(width, width)
        blocks = nn.Sequential(first, *(BasicBlock(width, width) for _ in range(depth - 1)))
        for block in blocks:
            nn.init.zeros_(block.bn2.weight)  # as in xresnet, or the full model would start at a disadvantage
        return blocks

    stem, stages = [nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()], map(stage, (16, 16, 32), (16, 32, 64))
    return nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def images(updates: int | None) -> list[Any]:
    x, y = fashion_mnist("train" if updates else "t10k")
    rows = torch.randperm(len(x))[: 64 * updates] if updates else torch.arange(4000)
    return [(x[each], y[each]) for each in rows.split(64)]


class Task(NamedTuple):
    model: Callable[[int], nn.Module]
    stacks: Callable[[Any], list[Any]]
    depth: int
    batches: Callable[[int | None], list[Any]]
    loss: Callable[..., Tensor]
    updates: int
    rates: tuple[float, ...]
    grown: tuple[float, float]  # the lengths of a grown model's two runs, over the full model's updates


TASKS = {
    "language model": Task(
        llama,
        lambda model: [model.model.layers],
        8,
        text,
        next_byte_loss,
        600,
        (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2),
        (0.7, 1.1),
    ),
    "ResNet": Task(
        resnet,
        lambda model: list(model[3:6]),
        5,
        images,
        nn.CrossEntropyLoss(),
        300,
        (1e-3, 3e-3, 1e-2, 2e-2, 4e-2),
        (0.9, 1.4),
    ),
}


def train(task: Task, way: str, length: float, rate: float, seed: int) -> tuple[float, float]:
    "Return the seconds and the validation loss of one run."

    def grow(model: nn.Module) -> None:
        for stack in task.stacks(model):
            deepen(stack, task.depth)

    torch.manual_seed(seed)
    updates, model = round(length * task.updates), task.model(task.depth if way == "full" else 2)
    growth = GrowNetwork(grow, round(0.6 * updates), warmup=updates // 20 * ("warm-up" in way))
    learn = quiet_learner(model, task.batches(updates), task.loss, [growth] * way.startswith("grown"), opt_func=Adam)
    start = now()
    learn.fit_one_cycle(1, rate)
    return now() - start, learn.validate(dl=task.batches(None))[0]


def speed_up(full: tuple[float, float], short: tuple[float, float], long: tuple[float, float]) -> str:
    "Return the full model's time over that in which a way reaches its loss."
    if not long[1] <= full[1] <= short[1]:
        return f"over {full[0] / short[0]:.2f}×" if short[1] < full[1] else f"under {full[0] / long[0]:.2f}×"
    seconds = math.exp(np.interp(full[1], (long[1], short[1]), np.log((long[0], short[0]))))
    return f"{full[0] / seconds:.2f}×"


def summary(runs: list[tuple[float, float]]) -> str:
    seconds, losses = zip(*runs, strict=True)
    return f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f} in {statistics.mean(seconds):.0f} s"


def compare(name: str, task: Task) -> str:
    tuned = {rate: train(task, "full", 1, rate, 0) for rate in task.rates}
    rate = min(tuned, key=lambda each: tuned[each][1])
    full = [tuned[rate], *(train(task, "full", 1, rate, seed) for seed in range(1, SEEDS))]
    rows = [["the full model", "", summary(full), ""]]
    for way, both in ("grown", task.grown), ("grown, with a warm-up", task.grown), ("small, never grown", (0.9, 1.8)):
        short, long = ([train(task, way, each, rate, seed) for seed in range(SEEDS)] for each in both)
        rows.append([way, summary(short), summary(long), ", ".join(map(speed_up, full, short, long))])
    return table([f"{name}, at a rate of {rate:g}", "loss: shorter run", "longer run", "speed-up, by seed"], rows)


def adding_classes() -> str:
    names = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
    x, y = fashion_mnist("t10k")

    def loaders(classes: int) -> Any:
        block = DataBlock((TransformBlock, CategoryBlock), get_x=x.__getitem__, get_y=lambda row: names[y[row]])
        return block.dataloaders((y < classes).nonzero()[:, 0].tolist(), bs=64, num_workers=0, device=DEVICE)

    def right() -> str:
        seen, labels = (each[:4000] for each in fashion_mnist("train"))
        guesses = torch.cat([learn.model.eval()(x).argmax(1).cpu() for (x,) in loader([seen[labels < 8]], 250)])
        hits = [learn.dls.vocab[int(a)] == names[b] for a, b in zip(guesses, labels[labels < 8], strict=True)]
        return f"{100 * statistics.mean(hits):.2f}"

    learn = Learner(loaders(8), resnet(1, 8).to(DEVICE)).remove_cb(ProgressCallback)
    learn.logger = noop
    learn.fit_one_cycle(2, 1e-2)
    before = right()
    learn.add_classes(loaders(10))
    return table(
        ["old classes' accuracy, %", "before", "after, with no training"], [["`add_classes`", before, right()]]
    )


def run() -> list[str]:
    return [*map(compare, TASKS, TASKS.values()), adding_classes()]
