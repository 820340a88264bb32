"""Fine-tuning jobs

- Python's calls are those of the fifth update of a Llama of 12 blocks of width 16, in 8 micro-batches of 8 tokens.
- bfloat16: the error of one gradient of a small MLP, against the same weights and samples in float64.
- Losses on logits: a Llama of width 32 with 8,000 words, on 16 rows of 64 tokens, under `MicroBatch(2)` and
  `ChunkOutputLayer`. The reference or teacher is a second Llama. Peaks are the profiler's, of a whole fit.
- DPO on SmolLM2-135M, all of it trained, with a frozen copy as the reference: 4 pairs to an update, one pair at a time.
  Prompts and answers are paragraphs of Python's documentation, cut at 48 tokens. TRL's checkpoints, clipping and
  bfloat16 are off. The error is that of one update under SGD, against TRL's. Times are under fused AdamW, in 4 turns.
  Peaks are of a fit of two updates, without the two models' weights.
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import datasets
import torch
import torch.nn.functional as F
import trl
from common import DEVICE, loader, megabytes, profiled_peak, quiet_learner, table
from fastai.basics import SGD, Callback, OptimWrapper, noop
from fastai.callback.progress import ProgressCallback
from language_models import SMOL
from models import CausalLM, paragraphs
from peers import Job, Tick, quartiles, taking_turns, trainer_arguments, with_a_trainer
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl.trainer.dpo_trainer import DataCollatorForPreference

from fastai_accum import AccumulateGradients, ChunkOutputLayer, MicroBatch, hf_learner


def llama(words: int, width: int, depth: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=words, use_cache=False, **sizes)).to(DEVICE)


def learner(model: nn.Module, batches: list[Any], cbs: list[Any], **options: Any) -> Any:
    learn = hf_learner(model, batches, cbs=cbs, **{"opt_func": SGD, **options})
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def python_calls() -> str:
    def counted(run: Callable[[Any], None]) -> float:
        events, updates = list[str](), count(1)
        run(lambda *_: sys.setprofile((lambda _, event, __: events.append(event)) if next(updates) == 4 else None))
        return events.count("call") / 8

    def bare(tick: Tick) -> None:
        optimizer = SGD(model.parameters(), 1e-3)
        for window in ids:
            for row in window.split(1):
                (model(input_ids=row, labels=row).loss / 8).backward()
            optimizer.step()
            tick()
            optimizer.zero_grad()

    def ours(tick: Tick) -> None:
        batches = [{"input_ids": window, "labels": window} for window in ids]
        learner(model, batches, [MicroBatch(1), Callback(after_step=tick)]).fit(1, 1e-3)

    model, ids = llama(64, 16, 12), torch.randint(64, (6, 8, 8), device=DEVICE)
    plain, split = counted(bare), counted(ours)
    rows = [
        ["bare loop", f"{plain:,.0f}", ""],
        ["`hf_learner`, `MicroBatch(1)`", f"{split:,.0f}", f"{split / plain:.2f}×"],
    ]
    return table(["", "Python's calls per micro-batch", ""], rows)


def bfloat16() -> str:
    def gradient(samples: int, dtype: torch.dtype, bs: int, *cbs: Any) -> Tensor:
        found: list[Tensor] = []
        note = Callback(before_step=lambda own: found.extend(each.grad.double() + 0 for each in own.model.parameters()))
        dl = loader((x[:samples].to(dtype), y[:samples]), bs)
        quiet_learner(copy.deepcopy(model).to(dtype), dl, lambda p, y: F.cross_entropy(p.float(), y), [*cbs, note]).fit(
            1
        )
        return parameters_to_vector(found)

    def errors(samples: int) -> list[str]:
        true, half = gradient(samples, torch.float64, samples), partial(gradient, samples, torch.bfloat16)
        found = half(samples), half(samples, MicroBatch(1)), half(1, AccumulateGradients(samples))
        return [f"{(each - true).norm() / true.norm():.4f}" for each in found]

    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).bfloat16()
    x, y = torch.randn(1024, 8).bfloat16(), torch.randint(2, (1024,))
    header = ["bfloat16, micro-batches", "error: the real batch", "`MicroBatch`", "`AccumulateGradients`"]
    return table(header, [[f"{samples:,}", *errors(samples)] for samples in (64, 256, 1024)])


def scores(logits: Tensor, labels: Tensor) -> Tensor:
    each = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0)).squeeze(2)
    return (each * (labels[:, 1:] >= 0)).sum(1)


def dpo(reference: nn.Module, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
    with torch.no_grad():
        before = scores(reference(ids, use_cache=False).logits, labels)
    chosen, rejected = (scores(logits, labels) - before).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def distillation(teacher: nn.Module, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
    with torch.no_grad():
        taught = (teacher(ids).logits / 2).softmax(-1)
    return F.kl_div((logits / 2).log_softmax(-1), taught, reduction="batchmean")


def losses_on_logits() -> str:
    def row(name: str, loss: Any) -> list[str]:
        ways = [], [MicroBatch(2), ChunkOutputLayer()]
        learners = [learner(copy.deepcopy(start), [batch], cbs, loss_func=partial(loss, other)) for cbs in ways]
        plain, ours = (profiled_peak(partial(learn.fit, 1, 1.0)) for learn in learners)
        before, expected, found = (
            parameters_to_vector(each.parameters()) for each in (start, *(learn.model for learn in learners))
        )
        error = (found - expected).norm() / (expected - before).norm()
        return [name, f"{error:.0e}", megabytes(plain), f"{ours / plain:.2f}×"]

    start, other, ids = llama(8000, 32, 2), llama(8000, 32, 2), torch.randint(8000, (16, 64))
    batch = {"input_ids": ids, "labels": ids, "label_ids": ids}
    rows = [row("DPO", dpo), row("distillation", distillation)]
    return table(["", "error", "the unsplit batch's peak", "ours over it"], rows)


def with_dpo_trainer(reference: nn.Module, job: Job, model: nn.Module, tick: Tick) -> None:
    class Prepared(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    def make_trainer(folder: str, optimizers: Any) -> Any:
        plain = {"gradient_checkpointing": False, "bf16": False, "max_length": None}
        arguments = trl.DPOConfig(folder, **plain, **trainer_arguments(job, "sequential"))
        items, tokenizer = datasets.Dataset.from_list(list(job.items)), AutoTokenizer.from_pretrained(SMOL)
        return Prepared(
            model, reference, arguments, train_dataset=items, processing_class=tokenizer, optimizers=optimizers
        )

    with_a_trainer(job, model, tick, make_trainer)


def in_pairs(batch: tuple[Any, ...], size: int) -> Any:
    "Rows of chosen answers stand on rows of rejected ones. Each pair is cut to its own length."
    keywords, *targets = batch
    for rows in torch.arange(len(targets[0])).view(2, -1).split(size, dim=1):
        kept = rows.flatten(), slice(int(keywords["attention_mask"][rows.flatten()].sum(1).max()))
        yield {name: each[kept] for name, each in keywords.items()}, *(each[kept] for each in targets)


def with_ours(is_by_pair: bool, reference: nn.Module, job: Job, model: nn.Module, tick: Tick) -> None:
    def collate(items: list[Any]) -> dict[str, Tensor]:
        batch = DataCollatorForPreference(pad_token_id=0)(items)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        answers = ids.where(batch["completion_mask"] > 0, -100)
        return {"input_ids": ids, "attention_mask": mask, "answer_labels": answers, "label_ids": ids}

    filling = MicroBatch(1, split=in_pairs, rescale=lambda _, y, __: len(y) // 2) if is_by_pair else MicroBatch(2)
    dl = torch.utils.data.DataLoader(job.items, job.window, collate_fn=collate)
    options = {"loss_func": partial(dpo, reference), "opt_func": partial(OptimWrapper, opt=job.optimizer)}
    learn = learner(model, dl, [filling, ChunkOutputLayer(), Callback(after_step=lambda _: tick())], **options)
    learn.fit(job.epochs, job.optimizer.keywords["lr"])


def beside_trl() -> str:
    def moved(tool: Any) -> Tensor:
        tool(replace(job, epochs=1, optimizer=partial(torch.optim.SGD, lr=1.0)), model := copy.deepcopy(start), noop)
        return parameters_to_vector(model.parameters()).detach() - parameters_to_vector(start.parameters()).detach()

    start, texts = CausalLM(SMOL).gpt, [each.tolist() for each in paragraphs(48, SMOL)]
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    job = Job([dict(zip(names, texts[3 * n : 3 * n + 3], strict=True)) for n in range(4)], dpo, 1, 4, epochs=4)
    reference = copy.deepcopy(start).requires_grad_(False).eval().to(DEVICE)
    tools = {
        "TRL's `DPOTrainer`": partial(with_dpo_trainer, copy.deepcopy(reference)),  # which it changes
        "`MicroBatch(2)`": partial(with_ours, False, reference),
        "`MicroBatch(1)`, split by pairs": partial(with_ours, True, reference),
    }
    theirs, *others = map(moved, tools.values())
    errors = ["", *(f"{(each - theirs).norm() / theirs.norm():.0e}" for each in others)]
    del theirs, others
    peaks = [
        profiled_peak(partial(tool, replace(job, epochs=2), copy.deepcopy(start), noop)) for tool in tools.values()
    ]
    seconds = taking_turns({name: partial(tool, job, copy.deepcopy(start)) for name, tool in tools.items()})
    first = next(iter(seconds.values()))
    times = [quartiles(each, first) * (each is not first) for each in seconds.values()]
    return table(
        ["DPO on SmolLM2-135M", "error", "time over TRL's", "peak"],
        zip(tools, errors, times, map(megabytes, peaks), strict=True),
    )


def run() -> list[str]:
    return [python_calls(), bfloat16(), losses_on_logits(), beside_trl()]
