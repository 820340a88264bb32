"""RotateLayers

A GPT-2 of 12 blocks and width 128 with Adam, on batches of 4 × 64 tokens, at `fraction=0.25`. Memory is the most that
the blocks' gradients and optimizer state held over 100 updates. The callback's own cost is its time between updates.
The fine-tune is distilgpt2 with its embeddings frozen, for 40 updates of 4 paragraphs of Python's documentation cut at
48 tokens, one cycle up to 0.0003; the loss is per token on 100 other paragraphs, for one seed. The last
quarter is the last block and the layer below it, 22% of the blocks' parameters.
"""

import cProfile
import pstats
from functools import partial
from typing import Any

import torch
from common import DEVICE, interleaved, megabytes, quiet_learner, ratio, table
from fastai.basics import Adam, Callback
from models import CausalLM, own_loss, paragraphs, text_loader
from transformers import GPT2Config, GPT2LMHeadModel

from fastai_accum import RotateLayers, TokenNormalize


def transformer(updates: int, *callbacks: Any) -> Any:
    ids = torch.randint(256, (4, 64), device=DEVICE)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=128, n_head=4, n_positions=64, use_cache=False))
    loss = lambda output, y: torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), y.flatten())  # noqa: E731
    return quiet_learner(model, [(ids, ids)] * updates, loss, callbacks, opt_func=Adam)


def held_by_blocks(updates: int, *callbacks: Any) -> int:
    learn, held = transformer(updates, *callbacks), []

    def note(_: Callback) -> None:
        tensors = [
            value for p in learn.model.transformer.h.parameters() for value in [p.grad, *learn.opt.state[p].values()]
        ]
        held.append(sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor)))

    learn.fit(1, cbs=Callback(after_step=note))
    return max(held)


def own_share() -> float:
    profile = cProfile.Profile()
    profile.runcall(transformer(20, RotateLayers(0.25)).fit, 1)
    times = pstats.Stats(profile).get_stats_profile()
    return times.func_profiles["before_update"].cumtime / times.total_tt


def fine_tune(way: str) -> list[str]:
    torch.manual_seed(0)
    model, items = CausalLM(), paragraphs(48)
    body = model.gpt.transformer
    frozen = [
        body.wte,
        body.wpe,
        *([*body.h[:4], body.h[4].ln_1, body.h[4].attn, body.h[4].mlp.c_fc] if "last" in way else []),
    ]
    for module in frozen:
        module.requires_grad_(False)
    callbacks = [TokenNormalize()] + [RotateLayers(0.25, every=5, seed=0)] * way.startswith("`Rot")
    learn = quiet_learner(
        model, text_loader(items[100:260], 4), own_loss, callbacks, text_loader(items[:100], 4), opt_func=Adam
    )
    if way != "no training":
        learn.fit_one_cycle(1, 3e-4)
    return [way, f"{learn.validate()[0]:.3f}"]


def run() -> list[str]:
    full, rotated = held_by_blocks(3), held_by_blocks(100, RotateLayers(0.25))
    seconds = interleaved(
        {"full": partial(transformer(8).fit, 1), "ours": partial(transformer(8, RotateLayers(0.25)).fit, 1)}, 5
    )
    rows = [
        ["gradients and optimizer state", f"{rotated / full:.3f}× ({megabytes(rotated)} of {megabytes(full)})"],
        ["updates per second", ratio(seconds["full"], seconds["ours"])],
        ["the callback's share of the time", f"{own_share():.1%}"],
    ]
    ways = ["no training", "all blocks", "`RotateLayers(0.25, every=5)`", "the last quarter"]
    return [table(["", "against full training"], rows), table(["fine-tune", "validation loss"], map(fine_tune, ways))]
