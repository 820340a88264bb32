"""Long runs

- Resuming is timed from building the learner to the end of the first update, for a small MLP on 400,000 samples in
  batches of 16, so that both places lie in one reading of the data; 15 rounds. Python's start and the imports are
  left out: they take seconds, and are the same for both. What grows is the recorder's list of losses, and the indices
  that a torch sampler gives up one by one.
- The saved run is of distilgpt2 with a LoRA adapter of rank 8, under Adam.
- The cost between saves is the median time of an update of a small CNN on 28×28 images, in batches of 64. Fits of 30
  updates with and without `Resumable` take turns; 21 rounds. That is too noisy to show a hundredth, so the time that is
  added is also taken on a model of six weights, and given as a share of the CNN's update. Alone, `Resumable` also
  fires fastai's events in this library's quicker way, which shows on the tiny model.
"""

import contextlib
import io
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from common import interleaved, loader, megabytes, now, quiet_learner, ratio, table
from fastai.basics import Adam, Callback, DataLoader
from models import CausalLM, noise_images, small_cnn
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from fastai_accum import MicroBatch, Resumable, UpdatesPerEpoch, hf_learner


class Stateful(IterableDataset):
    def __init__(self, items: Any) -> None:
        self.items, self.at = items, 0

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.at += 1
            yield self.items[self.at % len(self.items)]

    def state_dict(self) -> dict[str, int]:
        return {"at": self.at}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.at = state["at"]


def time_to_resume(make_loader: Callable[[], Any], path: str) -> list[str]:
    def until_after(updates: int) -> None:
        def stop(callback: Callback) -> None:
            if callback.train_iter == updates:
                raise KeyboardInterrupt

        model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        cbs = [UpdatesPerEpoch(20_000), Resumable(str(updates), every=updates), Callback(after_step=stop)]
        learn = quiet_learner(model, make_loader(), F.cross_entropy, cbs, opt_func=Adam, path=path)
        with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(io.StringIO()):
            learn.fit_one_cycle(1)

    seconds = interleaved({"early": partial(until_after, 100), "late": partial(until_after, 10_000)}, 15)
    return [
        *(f"{1000 * statistics.median(each):.0f} ms" for each in seconds.values()),
        ratio(seconds["late"], seconds["early"]),
    ]


def checkpoint_size(path: str) -> list[str]:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    model, ids = peft.get_peft_model(CausalLM().gpt, config), torch.randint(50_000, (2, 16))
    batches = [{"input_ids": ids, "labels": ids}]
    learn = hf_learner(model, batches, batches, cbs=Resumable("lora"), path=path)
    with learn.no_bar(), learn.no_logging():
        learn.fit(2)
    needed = 3 * sum(each.nbytes for each in model.parameters() if each.requires_grad)
    size = Path(path, "models/lora/fit1-end.pt").stat().st_size
    return [
        megabytes(sum(each.nbytes for each in model.parameters())),
        megabytes(needed),
        megabytes(size),
        f"{size / needed:.2f}×",
    ]


def cost_between_saves(others: Callable[[], list[Callback]]) -> list[str]:
    def fit(model: nn.Module, data: Any, saves: bool) -> float:
        times, cbs = [], [*others(), *[Resumable("run", every="1h")] * saves]
        with tempfile.TemporaryDirectory() as path:
            learn = quiet_learner(model, data, F.cross_entropy, cbs, path=path)
            learn.fit(1, cbs=Callback(after_step=lambda _: times.append(now())))
        return statistics.median(later - earlier for earlier, later in pairwise(times))

    def in_turns(model: nn.Module, data: Any) -> list[list[float]]:
        rounds = [{saves: fit(model, data, saves) for saves in (True, False)[:: (-1) ** turn]} for turn in range(21)]
        return [[each[saves] for each in rounds] for saves in (True, False)]

    real = in_turns(small_cnn(), loader(noise_images(30 * 64, (1, 28, 28)), 64))
    tiny = in_turns(nn.Linear(2, 2), [(torch.randn(64, 2), torch.randint(2, (64,)))] * 100)
    added = statistics.median(ours - plain for ours, plain in zip(*tiny, strict=True))
    return [ratio(*real), f"{1e6 * added:+.0f} µs", f"{added / statistics.median(real[1]):+.1%}"]


def run() -> list[str]:
    items = TensorDataset(torch.randn(400_000, 8), torch.randint(2, (400_000,)))
    loaders = {
        "indexed, fastai's loader": lambda: DataLoader(items, 16, shuffle=True),
        "indexed, torch's loader": lambda: torch.utils.data.DataLoader(items, 16, shuffle=True),
        "a stream with `state_dict`": lambda: torch.utils.data.DataLoader(Stateful(items), 16),
    }
    with tempfile.TemporaryDirectory() as path:
        times = [[name, *time_to_resume(make, f"{path}/{index}")] for index, (name, make) in enumerate(loaders.items())]
        size = checkpoint_size(path)
    costs = [
        ["alone", *cost_between_saves(list)],
        ["with `MicroBatch(16)`", *cost_between_saves(lambda: [MicroBatch(16)])],
    ]
    return [
        table(["time to resume", "at update 100", "at update 10,000", "ratio"], times),
        table(["model", "adapter and optimizer state", "saved run", "ratio"], [size]),
        table(["`Resumable` between saves", "time of an update, over that without it", "added", "as a share"], costs),
    ]
