"""Short fits

A whole fit, with its set-up and the examination of the model, against a bare loop that makes the same updates. Both
have fused AdamW and a model of their own. The tools take turns, and the first round is left out.

- ResNet-18: 64×64 images, micro-batch 8, window 32, stock BatchNorm; 9 rounds.
- distilgpt2: a window of 8 × 64 tokens at micro-batch 1; 3 rounds.
- The small Llama has 4 blocks of width 32, and takes 4 × 12 tokens at a time; 21 rounds. Its time is mostly Python's.
- Own loss: a small CNN on 28×28 images, micro-batch 8, window 64; 9 rounds. It is `sum / len`, and in the last row
  also appends to a list, which keeps it on the general route.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from common import interleaved, ratio, table
from models import CausalLM, collate_pair, noise_images, own_loss, small_cnn
from peers import Job, bare_loop, gathering, splitting, with_hf_learner
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from fastai_accum import MicroBatch


class SmallLlama(CausalLM):
    def __init__(self) -> None:
        nn.Module.__init__(self)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.gpt = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))


def against_bare_loop(model: nn.Module, job: Job, tool: Callable[..., None], rounds: int) -> str:
    copies = [copy.deepcopy(model) for _ in range(2)]

    def run(own: Callable[..., None], model: nn.Module) -> None:
        own(job, model, lambda: None)
        model.zero_grad()

    seconds = interleaved({"bare": partial(run, bare_loop, copies[0]), "ours": partial(run, tool, copies[1])}, rounds)
    return ratio(seconds["ours"], seconds["bare"])


def run() -> list[str]:
    def images(updates: int, shape: tuple[int, ...], window: int, loss: Any = F.cross_entropy) -> Job:
        return Job(list(zip(*noise_images(updates * window, shape), strict=True)), loss, 8, window)

    def text(updates: int, words: int, length: int, size: int, window: int) -> tuple[Job, Any]:
        job = Job(list(torch.randint(words, (updates * window, length))), own_loss, size, window, collate_pair)
        return job, partial(with_hf_learner, prepare=lambda learn: learn.add_cb(MicroBatch(size)))

    def by_len(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(pred, y, reduction="sum") / len(y)

    def logging(pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        sizes.append(len(y))
        return by_len(pred, y)

    sizes: list[int] = []
    resnet, digits = torchvision.models.resnet18(num_classes=10), partial(images, 20, (1, 28, 28), 64)
    cases = {
        ("ResNet-18, `AccumulateGradients`", 2): (resnet, images(2, (3, 64, 64), 32), gathering, 9),
        ("ResNet-18, `MicroBatch`", 2): (resnet, images(2, (3, 64, 64), 32), splitting, 9),
        ("distilgpt2, `MicroBatch`", 3): (CausalLM(), *text(3, 50000, 64, 1, 8), 3),
        ("small Llama, 4 micro-batches", 1): (SmallLlama(), *text(1, 64, 12, 4, 16), 21),
        ("small Llama, 8 micro-batches", 1): (SmallLlama(), *text(1, 64, 12, 4, 32), 21),
        ("small Llama, 16 micro-batches", 1): (SmallLlama(), *text(1, 64, 12, 4, 64), 21),
        ("own loss, `AccumulateGradients`", 20): (small_cnn(), digits(by_len), gathering, 9),
        ("own loss, `MicroBatch`", 20): (small_cnn(), digits(by_len), splitting, 9),
        ("own loss that logs, `MicroBatch`", 20): (small_cnn(), digits(logging), splitting, 9),
    }
    rows = [[*title, against_bare_loop(*case)] for title, case in cases.items()]
    return [table(["whole fit", "updates", "time against the bare loop"], rows)]
