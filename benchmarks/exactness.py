"""Exactness beside the peers

The error of each tool against its own large batch: the distance between the two runs' weights, over the distance that
the large batch moved them. One epoch of SGD in float64, with windows of 16 and micro-batches of 4, on a two-layer
network and random data. Below 1e-9 is exact, and shown in bold.

The bare loop divides each loss by the number of micro-batches. Lightning has `accumulate_grad_batches`. The Trainer has
`gradient_accumulation_steps`, and for tokens a `compute_loss_func` that divides by its `num_items_in_batch`. Ours have
nothing added. A peer's user can mend some rows by hand, such as by
multiplying a summed loss back.
The last two rows are Hugging Face's `CLIPModel` and Mixtral, both tiny, with their own losses.
"""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import DEVICE, table
from models import ContrastiveModel, Experts, own_loss
from peers import OURS, PEERS, Job, stock_fastai
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


def token_loss(pred: Tensor, y: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(pred.flatten(0, 1), y.flatten(), **options)


def trainers_token_loss(outputs: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
    return token_loss(outputs["logits"], labels, reduction="sum") / num_items_in_batch


def contrastive(pred: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(pred @ y.T, torch.arange(len(y), device=y.device))


def cases() -> dict[str, Job]:
    def job(x: Any, y: Tensor, loss: Any, **options: Any) -> Job:
        items = list(zip(x.double() if isinstance(x, Tensor) else x, y, strict=True))
        return Job(items, loss, 4, 16, optimizer=partial(torch.optim.SGD, lr=0.05), **options)

    x, y, sequences = torch.randn(48, 5), torch.randint(3, (48,)), torch.randn(48, 12, 5)
    padded = torch.randint(3, (48, 12)).where(torch.arange(12) < torch.randint(1, 13, (48, 1)), -100)
    emptied = padded.index_fill(0, torch.arange(4, 8), -100)
    weight = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64, device=DEVICE)
    ids, images = torch.randint(3, 50, (48, 8)), torch.randn(48, 3, 8, 8).double()
    pairs = [{"input_ids": words, "pixel_values": image} for words, image in zip(ids, images, strict=True)]
    return {
        "mean loss": job(x, y, F.cross_entropy),
        "short last window": job(x[:38], y[:38], F.cross_entropy),
        "padded tokens": job(sequences, padded, token_loss, token_loss=trainers_token_loss),
        "class weights": job(x, y, partial(F.cross_entropy, weight=weight)),
        "summed loss": job(x, y, partial(F.cross_entropy, reduction="sum")),
        "a micro-batch all ignored": job(sequences, emptied, token_loss, token_loss=trainers_token_loss),
        "BatchNorm": job(x, y, F.cross_entropy),
        "coupled loss": job(x, torch.randn(48, 3).double(), contrastive),
        "CLIP": job(pairs, y, own_loss),
        "router loss": job(list(ids), y, own_loss),
    }


def row(name: str, job: Job) -> list[str]:
    norm = nn.BatchNorm1d(8) if name == "BatchNorm" else nn.Identity()
    others = {"CLIP": partial(ContrastiveModel, 16, 1, 1, 8, 4), "router loss": Experts}
    start = others.get(name, lambda: nn.Sequential(nn.Linear(5, 8), norm, nn.Tanh(), nn.Linear(8, 3)))().double()

    def change(tool: Any, job: Job) -> Tensor:
        tool(job, model := copy.deepcopy(start), lambda: None)
        return (parameters_to_vector(model.parameters()).cpu() - parameters_to_vector(start.parameters())).detach()

    def cell(tool: Any, reference_tool: Any) -> str:
        reference = change(reference_tool, replace(job, micro_batch=job.window))
        error = float((change(tool, job) - reference).norm() / reference.norm())
        return f"**{error:.0e}**" if error < 1e-9 else "NaN" if math.isnan(error) else f"{error:.0e}"

    ours = [cell(tool, stock_fastai) for tool in OURS.values()]
    return [name, *(cell(tool, tool) for tool in PEERS.values()), *ours]


def run() -> list[str]:
    return [table(["", *PEERS, *OURS], (row(name, job) for name, job in cases().items()))]
