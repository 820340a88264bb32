"""Padded text

distilgpt2 with SGD on the same 128 shuffled paragraphs of Python's documentation, cut at 128 tokens: four windows of 32
at micro-batch 4. The peers pad each micro-batch to its own longest paragraph. Our time includes the tests that
`pad_idx` makes on a fit's first window. The output layer's memory is the peak of one micro-batch of hidden
states through a vocabulary of 50,257, less the layer's accumulated gradient.
"""

import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from common import DEVICE, interleaved, megabytes, peak_bytes, quiet_learner, ratio, table
from fastai.callback.training import GradientAccumulation
from models import END_OF_TEXT, DistilGPT2, collate_text, own_loss, paragraphs, text_loader
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from fastai_accum import MicroBatch


def trainer_epoch(model: nn.Module, items: list[torch.Tensor]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=8,
            num_train_epochs=1,
            optim="sgd",
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        trainer = Trainer(model, arguments, collate_text, items)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def speed() -> str:
    items, model = paragraphs()[:128], DistilGPT2()
    runs = {
        "ours": partial(
            quiet_learner(model, text_loader(items, 32), own_loss, [MicroBatch(4, pad_idx=END_OF_TEXT)]).fit, 1
        ),
        "fastai's `GradientAccumulation`": partial(
            quiet_learner(model, text_loader(items, 4), own_loss, [GradientAccumulation(32)]).fit, 1
        ),
        "Hugging Face `Trainer`": partial(trainer_epoch, model.gpt, items),
    }
    seconds = interleaved(runs, 2, warm_up=False)
    return table(
        ["tokens per second of `MicroBatch(4, pad_idx=…)` against", ""],
        ([name, ratio(seconds[name], seconds["ours"])] for name in list(runs)[1:]),
    )


def output_layer(rows: int) -> list[str]:
    weight = torch.randn(50257, 768, device=DEVICE, requires_grad=True)
    hidden, y = torch.randn(rows, 768, device=DEVICE, requires_grad=True), torch.randint(50257, (rows,), device=DEVICE)
    weight.grad = torch.zeros_like(weight)
    peaks = [
        peak_bytes(lambda options=options: F.linear_cross_entropy(hidden, weight, y, options=options).backward())
        for options in (None, nn.LinearCrossEntropyOptions())
    ]
    return [str(rows), *map(megabytes, peaks)]


def run() -> list[str]:
    return [
        speed(),
        table(["tokens in a micro-batch", "plain output layer", "chunked"], map(output_layer, [512, 2048])),
    ]
