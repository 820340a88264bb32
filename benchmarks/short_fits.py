"""Short fits

A whole fit, with its set-up and the test of the model, against a bare loop that makes the same updates. Both have fused
AdamW and a model of their own. The tools take turns, and the first round is left out. Each round is a first fit: the
model is tested anew.

- ResNet-18: 64×64 images, micro-batch 8, window 32, with `exact=False` for stock BatchNorm; 9 rounds.
- distilgpt2: a window of 8 × 64 tokens at micro-batch 1; 3 rounds. It is under `hf_learner`, except where a plain
  `Learner` has a loss function that returns the model's own.
- The small Llama has 4 blocks of width 32, and takes 4 × 12 tokens at a time; 21 rounds. Its time is mostly Python's.
- Own loss: a small CNN on 28×28 images, micro-batch 8, window 64; 9 rounds. It is `sum / len`, and in the last row
  also appends to a list.

The second table is one fit of distilgpt2 on 128 shuffled paragraphs of Python's documentation, cut at 128 tokens: four
updates of 32, at micro-batch 4. fastai's `GradientAccumulation` gets each micro-batch padded to its own longest.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from common import interleaved, ratio, table
from models import PADDING, CausalLM, collate_pair, noise_images, own_loss, paragraphs, small_cnn
from peers import Job, bare_loop, gathering, splitting, stock_fastai, taking_turns, with_hf_learner
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from fastai_accum import ChunkOutputLayer, MicroBatch
from fastai_accum.model.verdicts import forget_tests


class SmallLlama(CausalLM):
    def __init__(self) -> None:
        nn.Module.__init__(self)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.gpt = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))


def against_bare_loop(model: nn.Module, job: Job, tool: Callable[..., None], rounds: int) -> str:
    copies = [copy.deepcopy(model) for _ in range(2)]

    def run(own: Callable[..., None], model: nn.Module) -> None:
        forget_tests(model)
        own(job, model, lambda: None)
        model.zero_grad()

    seconds = interleaved({"bare": partial(run, bare_loop, copies[0]), "ours": partial(run, tool, copies[1])}, rounds)
    return ratio(seconds["ours"], seconds["bare"])


def uneven_text(model: nn.Module, job: Job) -> str:
    tools = {
        "`GradientAccumulation`": stock_fastai,
        "`MicroBatch(4, pad_idx=…)`, with a loss that returns the model's": partial(splitting, pad_idx=PADDING),
        "the same under `hf_learner`": partial(
            with_hf_learner, prepare=lambda learn: learn.add_cb(MicroBatch(4, pad_idx=PADDING))
        ),
    }
    turns = taking_turns({name: partial(tool, job, copy.deepcopy(model)) for name, tool in tools.items()})
    stock, *ours = map(sum, turns.values())
    rows = [[name, f"{stock / own:.2f}×"] for name, own in zip(list(tools)[1:], ours, strict=True)]
    return table(["four updates of uneven text", "speed over `GradientAccumulation`"], rows)


def run() -> list[str]:
    def images(updates: int, shape: tuple[int, ...], window: int, loss: Any = F.cross_entropy) -> Job:
        return Job(list(zip(*noise_images(updates * window, shape), strict=True)), loss, 8, window)

    def text(updates: int, words: int, length: int, size: int, window: int, extras: Any = list) -> tuple[Job, Any]:
        job = Job(list(torch.randint(words, (updates * window, length))), own_loss, size, window, collate_pair)
        return job, partial(with_hf_learner, prepare=lambda learn: learn.add_cbs([MicroBatch(size), *extras()]))

    def by_len(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(pred, y, reduction="sum") / len(y)

    def logging(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        sizes.append(len(y))
        return by_len(pred, y)

    def chunks() -> list[Any]:
        return [ChunkOutputLayer()]

    sizes: list[int] = []
    gpt, (tokens, chunked) = CausalLM(), text(3, 50000, 64, 1, 8, chunks)
    resnet, digits = torchvision.models.resnet18(num_classes=10), partial(images, 20, (1, 28, 28), 64)
    cases = {
        ("ResNet-18, `AccumulateGradients`", 2): (
            resnet,
            images(2, (3, 64, 64), 32),
            partial(gathering, exact=False),
            9,
        ),
        ("ResNet-18, `MicroBatch`", 2): (resnet, images(2, (3, 64, 64), 32), partial(splitting, exact=False), 9),
        ("distilgpt2, `MicroBatch`", 3): (gpt, *text(3, 50000, 64, 1, 8), 3),
        ("and `ChunkOutputLayer`", 3): (gpt, tokens, chunked, 3),
        ("and a loss that returns the model's", 3): (gpt, tokens, partial(splitting, extras=chunks), 3),
        ("small Llama, 4 micro-batches", 1): (SmallLlama(), *text(1, 64, 12, 4, 16), 21),
        ("small Llama, 8 micro-batches", 1): (SmallLlama(), *text(1, 64, 12, 4, 32), 21),
        ("small Llama, 16 micro-batches", 1): (SmallLlama(), *text(1, 64, 12, 4, 64), 21),
        ("own loss, `AccumulateGradients`", 20): (small_cnn(), digits(by_len), gathering, 9),
        ("own loss, `MicroBatch`", 20): (small_cnn(), digits(by_len), splitting, 9),
        ("own loss that logs, `MicroBatch`", 20): (small_cnn(), digits(logging), splitting, 9),
    }
    rows = [[*title, against_bare_loop(*case)] for title, case in cases.items()]
    uneven = uneven_text(gpt, Job(paragraphs()[:128], own_loss, 4, 32, collate_pair))
    return [table(["whole fit", "updates", "time against the bare loop"], rows), uneven]
