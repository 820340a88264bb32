"""Long sequences and per-sample gradients

A GRU decoder of width 256 with attention over 32 encoder outputs, on batches of 64. Memory is the peak of one forward
and backward pass, less the gradients; truncation uses chunks of 20. Per-sample gradients are for 256 images through the
small CNN, against a loop of single-sample backward passes.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import DEVICE, interleaved, megabytes, peak_bytes, quiet_learner, ratio, table
from models import noise_images, small_cnn
from torch import nn

from fastai_accum import unroll


def plain_loop(step: Any, state: torch.Tensor, length: int) -> tuple[Any, torch.Tensor]:
    total = 0
    for t in range(length):
        state, loss = step(state, t)
        total = total + loss
    return total, state


LOOPS = {"plain loop": plain_loop, "`unroll`": unroll, "`truncate=True`": partial(unroll, chunk=20, truncate=True)}


def decoding() -> str:
    encoder, decoder, head = (
        module.to(DEVICE) for module in (nn.Linear(64, 256), nn.GRUCell(256, 256), nn.Linear(256, 256))
    )
    x, y = torch.randn(64, 32, 64, device=DEVICE), torch.randint(256, (4000, 64), device=DEVICE)

    def update(loop: Any, length: int) -> None:
        memory = encoder(x).tanh()

        def step(state: torch.Tensor, t: int) -> tuple[torch.Tensor, torch.Tensor]:
            context = (memory @ state[..., None]).softmax(1).mT @ memory
            state = decoder(context[:, 0], state)
            return state, F.cross_entropy(head(state), y[t])

        loop(step, memory[:, -1], length)[0].backward()

    seconds = interleaved({name: partial(update, loop, 400) for name, loop in LOOPS.items()}, 3)
    rows = [
        [name, 400, megabytes(peak_bytes(partial(update, loop, 400))), ratio(seconds[name], seconds["plain loop"])]
        for name, loop in LOOPS.items()
    ]
    rows.append(["`truncate=True`", 4000, megabytes(peak_bytes(partial(update, LOOPS["`truncate=True`"], 4000))), ""])
    return table(["", "steps", "memory", "time"], rows)


def per_sample() -> str:
    x, y = (tensor.to(DEVICE) for tensor in noise_images(256))
    learn = quiet_learner(small_cnn(), [(x, y)], nn.CrossEntropyLoss())

    def loop() -> list[torch.Tensor]:
        parameters = list(learn.model.parameters())
        rows = [
            torch.autograd.grad(F.cross_entropy(learn.model(x[i : i + 1]), y[i : i + 1]), parameters)
            for i in range(256)
        ]
        return list(map(torch.stack, zip(*rows, strict=True)))

    seconds = interleaved({"loop": loop, "ours": partial(learn.per_sample_grads, (x, y))}, 5)
    return table(["", "time against the loop"], [["`per_sample_grads`", ratio(seconds["ours"], seconds["loop"])]])


def run() -> list[str]:
    return [decoding(), per_sample()]
