"""One epoch of the same job in each tool, and a way to have them take turns."""

import logging
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import greenlet
import lightning
import torch
import transformers
import trl
from common import DEVICE, now, quiet_learner
from fastai.basics import Callback, DataLoader, OptimWrapper, Recorder, noop, to_device
from fastai.callback.progress import ProgressCallback
from fastai.callback.training import GradientAccumulation
from torch import nn
from torch.utils.data import default_collate

from fastai_accum import AccumulateGradients, MicroBatch, hf_learner

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
Tick = Callable[[], None]  # called after every optimizer step


@dataclass
class Job:
    items: Sequence[Any]
    loss: Callable[[Any, Any], torch.Tensor]
    micro_batch: int
    window: int
    collate: Callable[[list[Any]], Any] = default_collate  # to (inputs, targets)
    optimizer: Callable[..., Any] = ADAMW
    fastai_loader: bool = False
    epochs: int = 1
    token_loss: Any = None  # for the Trainer, which counts tokens for a `compute_loss_func`

    @property
    def steps(self) -> int:
        return self.window // self.micro_batch

    def loader(self, bs: int | None = None) -> Any:
        return torch.utils.data.DataLoader(self.items, bs or self.micro_batch, collate_fn=self.collate)


def bare_loop(job: Job, model: nn.Module, tick: Tick) -> None:
    optimizer, loader = job.optimizer(model.to(DEVICE).train().parameters()), job.loader()
    for _ in range(job.epochs):
        for index, batch in enumerate(loader, start=1):
            x, y = to_device(batch, DEVICE)
            (job.loss(model(x), y) / job.steps).backward()
            if index % job.steps == 0 or index == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                tick()


def with_fastai(job: Job, model: nn.Module, tick: Tick, bs: int, cbs: list[Any]) -> None:
    dl = DataLoader(job.items, bs=bs, device=DEVICE) if job.fastai_loader else job.loader(bs)
    optimizer = job.optimizer(model.to(DEVICE).parameters())
    cbs, lr = [*cbs, Callback(after_step=lambda _: tick())], optimizer.defaults["lr"]
    learn = quiet_learner(model, dl, job.loss, cbs, opt_func=OptimWrapper(opt=optimizer), lr=lr)
    if next(model.parameters()).dtype == torch.float64:
        learn.remove_cb(Recorder)  # it cannot smooth a float64 loss
    learn.fit(job.epochs)


def stock_fastai(job: Job, model: nn.Module, tick: Tick) -> None:
    with_fastai(job, model, tick, job.micro_batch, [GradientAccumulation(job.window)] * (job.steps > 1))


def gathering(job: Job, model: nn.Module, tick: Tick, extras: Callable[[], list[Any]] = list, **options: Any) -> None:
    with_fastai(job, model, tick, job.micro_batch, [AccumulateGradients(job.window, **options), *extras()])


def splitting(job: Job, model: nn.Module, tick: Tick, extras: Callable[[], list[Any]] = list, **options: Any) -> None:
    size = {} if options.keys() & {"memory", "n_tokens"} else {"size": job.micro_batch}
    with_fastai(job, model, tick, job.window, [MicroBatch(**size | options), *extras()])


def with_lightning(job: Job, model: nn.Module, tick: Tick) -> None:
    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            return job.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            optimizer = job.optimizer(self.parameters())
            optimizer.register_step_post_hook(lambda *_: tick())
            return optimizer

    # barebones is Lightning's own setting for measuring it against other loops.
    trainer = lightning.Trainer(max_epochs=job.epochs, accumulate_grad_batches=job.steps, devices=1, barebones=True)
    trainer.fit(Task().train(), job.loader())


class _ForTrainer(nn.Module):
    def __init__(self, model: nn.Module, job: Job) -> None:
        super().__init__()
        self.model, self.job = model, job

    def forward(self, x: Any, labels: Any = None) -> Any:
        logits = self.model(x)
        return {"logits": logits} if labels is None else {"loss": self.job.loss(logits, labels)}


def trainer_arguments(job: Job, sampling: str) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.steps,
        "num_train_epochs": job.epochs,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "train_sampling_strategy": sampling,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


def with_a_trainer(job: Job, model: nn.Module, tick: Tick, make_trainer: Callable[[str, Any], Any]) -> None:
    optimizer = job.optimizer([each for each in model.to(DEVICE).parameters() if each.requires_grad])
    optimizer.register_step_post_hook(lambda *_: tick())
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, (optimizer, None))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def with_trainer(job: Job, model: nn.Module, tick: Tick, sampling: str = "sequential") -> None:
    def collate(items: list[Any]) -> Any:
        x, y = job.collate(items)
        return x if is_theirs else {"x": x, "labels": y}

    def make_trainer(folder: str, optimizers: Any) -> Any:
        arguments = transformers.TrainingArguments(folder, **trainer_arguments(job, sampling))
        return transformers.Trainer(
            model, arguments, collate, job.items, optimizers=optimizers, compute_loss_func=job.token_loss
        )

    is_theirs = hasattr(model, "gpt")
    model = model.gpt if is_theirs else _ForTrainer(model, job)
    with_a_trainer(job, model, tick, make_trainer)


def with_sft_trainer(job: Job, model: Any, tick: Tick, sampling: str = "sequential", **options: Any) -> None:
    "Its chunked loss is always on. Its default checkpoints and bfloat16 are off, as they are for the others."

    def make_trainer(folder: str, optimizers: Any) -> Any:
        plain = {"gradient_checkpointing": False, "bf16": False, "max_length": None}
        arguments = trl.SFTConfig(
            folder,
            dataset_kwargs={"skip_prepare_dataset": True},
            **plain,
            **trainer_arguments(job, sampling),
            **options,
        )
        items = datasets.Dataset.from_list([{name: each.tolist() for name, each in item.items()} for item in job.items])
        return trl.SFTTrainer(model.gpt, arguments, train_dataset=items, optimizers=optimizers)

    with_a_trainer(job, model, tick, make_trainer)


def with_hf_learner(job: Job, model: Any, tick: Tick, prepare: Callable[[Any], Any]) -> None:
    "`prepare` adds callbacks or a budget to a learner on whole windows."
    dl = torch.utils.data.DataLoader(job.items, job.window, collate_fn=lambda items: job.collate(items)[0])
    learn = hf_learner(model.gpt, dl, opt_func=partial(OptimWrapper, opt=job.optimizer), lr=1e-4)
    learn.logger = noop
    prepare(learn.remove_cb(ProgressCallback))
    learn.create_opt()
    learn.opt.opt.register_step_post_hook(lambda *_: tick())
    learn.fit(job.epochs)


FRAMEWORKS = {"stock fastai": stock_fastai, "Lightning": with_lightning, "Trainer": with_trainer}
PEERS = {"bare loop": bare_loop, **FRAMEWORKS}
OURS = {"`AccumulateGradients`": gathering, "`MicroBatch`": splitting}


def taking_turns(runs: dict[str, Callable[[Tick], None]], updates: int = 1) -> dict[str, list[float]]:
    """Seconds for each turn of so many `updates`. The first turn includes setting up.

    Each run is a coroutine and the order is shuffled, so a drift in the machine's speed hits all of them alike.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    scheduler, ticks = greenlet.getcurrent(), 0

    def tick() -> None:
        nonlocal ticks
        if (ticks := ticks + 1) % updates == 0:
            scheduler.switch()

    running, order = {name: greenlet.greenlet(partial(run, tick)) for name, run in runs.items()}, random.Random(0)
    while running:
        for name in order.sample(list(running), len(running)):
            start, ticks = now(), 0
            running[name].switch()
            if running[name].dead:
                del running[name]
            else:
                seconds[name].append(now() - start)
    return seconds


def quartiles(times: Sequence[float], baseline: Sequence[float]) -> str:
    "The median ratio of the turns after the first, with its quartiles."
    low, median, high = statistics.quantiles(
        ours / theirs for ours, theirs in zip(times[1:], baseline[1:], strict=True)
    )
    return f"{median:.2f}× ({low:.2f}–{high:.2f})"
