"""Language models

Timed as in "Speed and memory beside the peers", with fused AdamW. Each epoch is one window, so that every tool makes
the same updates. TRL's `SFTTrainer` has its chunked loss on, and its default checkpoints and bfloat16 off. Peaks are
the profiler's, over a whole fit of two updates, without the weights.

- distilgpt2: a window of 8 × 64 tokens; 5 turns. `MicroBatch` and `AccumulateGradients` add gradients in place. The
  first window, with set-up and the model's test, is at micro-batch 2 and against the bare loop's later ones.
- SmolLM2-135M: a window of 16 pairs of paragraphs of Python's documentation, each cut at 64 tokens; the first is the
  prompt, and has no labels; 5 turns. The peers take 4 samples at a time, with their ways to save padding that keep
  the update. `to_budget` is given the lowest of their peaks. LoRA has rank 16, on every linear layer.
- The logits' share: one sample of 1,024 tokens through two of SmolLM2's blocks, with its 49,152 words and plain SGD.
  It is the peak, less that of the same fit on the hidden states.
"""

import contextlib
import copy
import io
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import peft
import torch
from common import megabytes, profiled_peak, quiet_learner, table
from models import CausalLM, collate_pair, own_loss, paragraphs
from peers import (
    Job,
    bare_loop,
    gathering,
    quartiles,
    taking_turns,
    with_hf_learner,
    with_sft_trainer,
    with_trainer,
)
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from fastai_accum import AccumulateGradients, ChunkOutputLayer, MicroBatch
from fastai_accum.utils.sizes import bytes_in

SMOL = "HuggingFaceTB/SmolLM2-135M"


def timed(model: nn.Module, job: Job, tools: dict[str, Any]) -> dict[str, list[float]]:
    return taking_turns({name: partial(tool, job, copy.deepcopy(model)) for name, tool in tools.items()})


def peak(model: nn.Module, job: Job, tool: Any) -> int:
    return profiled_peak(partial(tool, replace(job, epochs=2), copy.deepcopy(model), lambda: None))


def small_micro_batches() -> str:
    model, columns = CausalLM(), {}
    for size, masked in [(1, 0), (2, 0), (1, 0.6)]:
        is_counted = torch.arange(64) >= 64 * masked
        items = [{"input_ids": ids, "labels": ids.where(is_counted, -100)} for ids in torch.randint(50000, (8, 64))]
        split = partial(with_hf_learner, prepare=lambda learn, size=size: learn.add_cb(MicroBatch(size)))
        chunked = partial(
            with_hf_learner, prepare=lambda learn, size=size: learn.add_cbs([MicroBatch(size), ChunkOutputLayer()])
        )
        tools = {"bare loop": bare_loop, "Trainer": with_trainer, "SFTTrainer": with_sft_trainer}
        tools |= {"`AccumulateGradients`": gathering, "`MicroBatch`": split, "and `ChunkOutputLayer`": chunked}
        seconds = timed(model, Job(items, own_loss, size, 8, collate_pair, epochs=5), tools)
        bare, title = seconds["bare loop"], f"micro-batch {size}" + f", {masked:.0%} masked" * bool(masked)
        columns[title] = [quartiles(bare, times) * (times is not bare) for times in seconds.values()]
        if size == 2:
            first = [f"{times[0] / statistics.median(bare[1:]):.2f}×" for times in seconds.values()]
    columns["time of the first window"] = first
    return table(["distilgpt2: speed over the bare loop's", *columns], zip(seconds, *columns.values(), strict=True))


def prompts_and_answers(title: str, model: nn.Module) -> str:
    texts = paragraphs(64, SMOL)
    items = [
        {"input_ids": torch.cat([prompt, answer]), "labels": torch.cat([torch.full_like(prompt, -100), answer])}
        for prompt, answer in zip(texts[:16], texts[16:32], strict=True)
    ]
    job = Job(items, own_loss, 4, 16, collate_pair, epochs=5)
    tools = {
        "Trainer, `batch_rebalance`": partial(with_trainer, sampling="batch_rebalance"),
        "SFTTrainer, `batch_rebalance`": partial(with_sft_trainer, sampling="batch_rebalance"),
        "SFTTrainer, `padding_free`": partial(with_sft_trainer, padding_free=True),
    }
    peaks = {name: peak(model, job, tool) for name, tool in tools.items()}
    budget, peers = min(peaks.values()) + bytes_in(model.parameters()), list(tools)
    tools["`to_budget`"] = ours = partial(with_hf_learner, prepare=lambda learn: learn.to_budget(budget))
    peaks["`to_budget`"], seconds = peak(model, job, ours), timed(model, job, tools)
    typical = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    fastest, tokens = min(peers, key=typical.__getitem__), sum(len(item["input_ids"]) for item in items)
    rows = [
        [
            name,
            f"{tokens / typical[name]:.0f}",
            quartiles(seconds[fastest], seconds[name]) * (name != fastest),
            megabytes(peaks[name]),
        ]
        for name in tools
    ]
    return table([title, "tokens/s", "speed over the fastest peer's", "peak"], rows)


def with_lora() -> nn.Module:
    model = CausalLM(SMOL)
    model.gpt = peft.get_peft_model(model.gpt, peft.LoraConfig("CAUSAL_LM", r=16, target_modules="all-linear"))
    return model


class TwoBlocks(nn.Module):
    def __init__(self, loss: str) -> None:
        super().__init__()
        config = AutoConfig.from_pretrained(SMOL, num_hidden_layers=2, dtype=torch.float32)
        self.gpt, self.loss = AutoModelForCausalLM.from_config(config), loss

    def forward(self, ids: torch.Tensor) -> Any:
        if self.loss == "own":
            return self.gpt(ids, labels=ids, use_cache=False).loss
        hidden = self.gpt.model(ids, use_cache=False).last_hidden_state[0]
        if self.loss == "none":
            return hidden.mean()
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=128, chunking_method=None)
        return nn.functional.linear_cross_entropy(hidden[:-1], self.gpt.lm_head.weight, ids[0, 1:], options=options)


def logits_share() -> str:
    ids = torch.randint(49152, (1, 1024))

    def share(loss: str, extras: Any = list) -> int:
        learners = (
            quiet_learner(TwoBlocks(each), [(ids, ids)] * 2, lambda pred, _: pred, [AccumulateGradients(2), *cbs])
            for each, cbs in [(loss, extras()), ("none", [])]
        )
        with_logits, without = (profiled_peak(partial(learn.fit, 1)) for learn in learners)
        return with_logits - without

    shares = {
        "the model as it is": share("own"),
        "rewritten with torch's `linear_cross_entropy`": share("torch's"),
        "`ChunkOutputLayer`": share("own", lambda: [ChunkOutputLayer()]),
    }
    plain = shares["the model as it is"]
    return table(
        ["logits' share", "memory", ""], [[name, megabytes(n), f"{n / plain:.2f}×"] for name, n in shares.items()]
    )


def run() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):  # the plans' tables
        return [
            small_micro_batches(),
            prompts_and_answers("SmolLM2-135M", CausalLM(SMOL)),
            prompts_and_answers("with LoRA", with_lora()),
            logits_share(),
        ]
