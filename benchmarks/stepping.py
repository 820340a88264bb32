"""A step in the backward pass

A Llama of 16 blocks of width 512, with 4,000 words and a tied head, in float32. A batch is 8 micro-batches of one row
of 32 tokens. The peak is the weights plus what torch's profiler saw in a whole fit of two updates. The error is that of
one update under SGD, against plain fastai on the real batch. Times are under Adam, in 5 rounds: of the second and third
update, and of the whole fit of three, whose first update also examines the model.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import DEVICE, interleaved, megabytes, now, profiled_peak, quiet_learner, ratio, table
from fastai.basics import SGD, Adam, Callback, noop
from fastai.callback.progress import ProgressCallback
from fastai.callback.training import GradientClip
from torch import nn
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaForCausalLM

from fastai_accum import MicroBatch, StepInBackward, hf_learner


class OwnLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids).loss


def llama(width: int = 512) -> nn.Module:
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 43 // 16,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
    }
    return LlamaForCausalLM(LlamaConfig(vocab_size=4000, tie_word_embeddings=True, **sizes)).to(DEVICE)


def run() -> list[str]:
    def ours(make: Callable[[], list[Any]], opt: Any, updates: int) -> Any:
        batches = [{"input_ids": ids, "labels": ids}] * updates
        learn = hf_learner(copy.deepcopy(start), batches, cbs=[MicroBatch(1), *make()], opt_func=opt, lr=0.1)
        learn.logger = noop
        return learn.remove_cb(ProgressCallback)

    def peak(make: Callable[[], list[Any]], opt: Any) -> str:
        return f"{1 + profiled_peak(partial(ours(make, opt, 2).fit, 1, 1e-4)) / size:.2f}×"

    def error(make: Callable[[], list[Any]]) -> str:
        clipping = [each for each in make() if isinstance(each, GradientClip)]
        plain = quiet_learner(OwnLoss(copy.deepcopy(start)), [(ids, ids)], lambda loss, _: loss, clipping)
        moved = []
        for learn in ours(make, SGD, 1), plain:
            learn.fit(1, 10.0)  # a long step, so that the weights' own rounding does not show
            moved.append(parameters_to_vector(learn.model.parameters()) - parameters_to_vector(start.parameters()))
        return f"{(moved[0] - moved[1]).norm() / moved[1].norm():.0e}"

    start = llama()
    ids, size = torch.randint(4000, (8, 32), device=DEVICE), sum(each.nbytes for each in start.parameters())
    ways = {
        "`MicroBatch(1)`": list,
        "with `StepInBackward`": lambda: [StepInBackward()],
        "and `GradientClip`": lambda: [StepInBackward(), GradientClip()],
    }
    steps: dict[str, list[float]] = {name: [] for name in ways}
    learners = {name: ours(make, Adam, 3) for name, make in ways.items()}
    for name, learn in learners.items():
        learn.add_cb(Callback(after_step=lambda _, own=steps[name]: own.append(now())))
    fits = interleaved({name: partial(learn.fit, 1, 1e-4) for name, learn in learners.items()}, 5, warm_up=False)
    later = {name: [end - first for first, end in zip(own[::3], own[2::3], strict=True)] for name, own in steps.items()}
    rows = [
        [
            name,
            error(make),
            peak(make, SGD),
            peak(make, Adam),
            *(ratio(each[name], each["`MicroBatch(1)`"]) for each in (later, fits)),
        ]
        for name, make in ways.items()
    ]
    header = [f"weights of {megabytes(size)}", "error", "peak, SGD", "peak, Adam", "time of an update", "of the fit"]
    return [table(header, rows)]
