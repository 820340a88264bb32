"""hf_learner against plain fastai with glue, on whole batches."""

import copy
import math
import re
import subprocess
import sys
from array import array
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import DataLoader, Perplexity, accuracy, load_learner
from fastai.callback import schedule  # noqa: F401
from keyword_models import TASKS, WORDS, collate, llama, ours, reference, sentence, task, torch_loader
from real_models import RealRows, Wired, own_loss
from support import (
    EXACT_FLOAT32,
    CpuMixedPrecision,
    RaiseAt,
    SkipValidation,
    Watch,
    classes,
    error,
    learner,
    mlp,
    profiled_peak,
    recorded_losses,
    weights,
)
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from wording import refuses

from fastai_accum import AccumulateGradients, CheckpointActivations, ChunkOutputLayer, MicroBatch, hf_learner
from fastai_accum.utils.sizes import read_bytes
from fastai_accum.utils.trials import IN_TRIAL

LANGUAGE = ["causal", "capped", "LoRA", "masked", "sequence to sequence"]


def assert_exact(learn, expected, model, fit=lambda learn: learn.fit_one_cycle(2, 0.05)):
    "Hugging Face's losses are float32."
    fit(learn), fit(expected)
    assert error(learn, expected, model) < EXACT_FLOAT32
    torch.testing.assert_close(recorded_losses(learn), recorded_losses(expected), rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("cbs", [list, lambda: [MicroBatch(3)]], ids=["whole", "split"])
def test_tasks(name, cbs):
    model, items = task(name)
    learn = ours(model, torch_loader(items), cbs())
    assert_exact(learn, reference(model, torch_loader(items)), model)
    assert type(learn.model) is type(model) and learn.model.state_dict().keys() == model.state_dict().keys()


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("name", LANGUAGE)
@pytest.mark.parametrize(
    "bs, cbs", [(2, lambda: [AccumulateGradients(8)]), (8, lambda: [MicroBatch(3, pad_idx=0)])], ids=["gathered", "cut"]
)
def test_language_models_in_chunks(name, bs, cbs):
    model, items = task(name)
    learn = ours(model, torch_loader(items, bs), [*cbs(), ChunkOutputLayer()])
    assert_exact(learn, reference(model, torch_loader(items)), model)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


LOADERS = {
    "fastai's": lambda items: DataLoader(items, bs=8, create_batch=collate),
    "dictionaries": lambda items: DataLoader(items, bs=8, create_batch=lambda items: dict(collate(items))),
    "a list": lambda items: list(torch_loader(items)),
    "a stream": lambda items: torch_loader(Stream(items)),
    "a batch sampler": lambda items: torch_loader(items, 1, batch_sampler=[range(8), range(8, 16), range(16, 21)]),
    "workers": lambda items: torch_loader(items, num_workers=1),
}


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_loaders(make):
    model, items = task("causal")
    assert_exact(ours(model, make(items), [MicroBatch(3)]), reference(model, torch_loader(items)), model)


def test_a_shuffled_loader_is_shuffled_and_stays_the_users():
    model, items = task("causal")
    dl, first = torch_loader(items, 21, shuffle=True), Watch("before_batch", lambda learn: learn.yb[0])
    ours(model, dl, [first]).fit(2)
    assert not torch.equal(*first.seen) and first.seen[0].sum() == first.seen[1].sum() and dl.collate_fn is collate


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("name", LANGUAGE)
@pytest.mark.parametrize("cbs", [list, lambda: [MicroBatch(2), ChunkOutputLayer()]], ids=["whole", "split"])
def test_the_validation_loss_and_perplexity_are_per_token(name, cbs):
    model, items = task(name)
    expected = float(model.eval()(**collate(items)).loss.detach())
    found = ours(model, torch_loader(items, 5), cbs(), metrics=Perplexity()).validate()
    assert list(found) == pytest.approx([expected, math.exp(expected)], rel=1e-5)


@pytest.mark.parametrize("cbs", [list, lambda: [MicroBatch(3)]], ids=["whole", "split"])
def test_metrics_and_get_preds_have_logits_and_labels(cbs):
    model, items = task("classification")
    learn, batch = ours(model, torch_loader(items), cbs(), metrics=accuracy), collate(items)
    output = model.eval()(**batch)
    assert list(learn.validate()) == pytest.approx(
        [output.loss.item(), accuracy(output.logits, batch["labels"]).item()]
    )
    torch.testing.assert_close(learn.get_preds(), (output.logits, batch["labels"]))
    unlabelled = torch_loader([{name: item[name] for name in ("input_ids", "attention_mask")} for item in items])
    torch.testing.assert_close(learn.get_preds(dl=unlabelled)[0], output.logits)


def test_a_loss_of_the_users_gets_logits_and_labels():
    model, items = task("classification")
    learn = ours(model, torch_loader(items), [MicroBatch(3)], loss_func=nn.CrossEntropyLoss())
    assert_exact(learn, reference(model, torch_loader(items)), model)
    assert learn.get_preds(with_loss=True)[2].shape == (len(items),)


def test_validation_does_not_hold_the_whole_batchs_logits():
    model, ids = llama(vocab_size=4000), torch.randint(4000, (16, 64))
    learn = ours(model, [{"input_ids": ids, "labels": ids}], [MicroBatch(1)], metrics=Perplexity())
    assert profiled_peak(learn.validate) < 0.4 * ids.numel() * 4000 * 4


def test_lr_find_leaves_the_weights():
    model, items = task("causal")
    learn = ours(model, torch_loader(items), [MicroBatch(3), ChunkOutputLayer()])
    learn.lr_find(num_it=30, end_lr=1, show_plot=False)
    assert len(learn.recorder.losses) > 20 and all(map(torch.equal, learn.model.parameters(), model.parameters()))


def moved(learn, model):
    start = model.state_dict()
    return {name for name, each in learn.model.named_parameters() if not torch.equal(each, start[name])}


def test_freeze_trains_the_head_and_unfreeze_leaves_an_adapters_base_frozen():
    model, items = task("classification")
    learn = ours(model, torch_loader(items), [MicroBatch(3)], train_bn=False)
    learn.freeze()
    learn.fit(1)
    assert {name.split(".")[-3:][0] for name in moved(learn, model)} == {"pooler", "classifier"}
    model, items = task("LoRA")
    (learn := ours(model, torch_loader(items), [MicroBatch(3)])).fine_tune(1)
    assert moved(learn, model) == {name for name, _ in model.named_parameters() if "lora_" in name}


def test_bfloat16_is_as_near_the_truth_as_it_is_without_us():
    model, items = task("causal")
    dl, half = torch_loader(items), partial(CpuMixedPrecision, torch.bfloat16)
    learners = ours(model.float(), dl, [MicroBatch(3), ChunkOutputLayer(), half()]), reference(model, dl, [half()])
    for learn in *learners, (truth := reference(model, dl)):
        learn.fit(2)
    assert 0 < error(learners[0], truth, model) < 2 * error(learners[1], truth, model)


def test_resuming():
    model, items = task("causal")

    def make(*cbs):
        return ours(model, torch_loader(items, 2), [AccumulateGradients(8), *cbs])

    with pytest.raises(KeyboardInterrupt):
        (first := make(RaiseAt("before_epoch", 2, KeyboardInterrupt))).fit_one_cycle(2, 0.05)
    first.save("half")
    (second := make().load("half")).fit_one_cycle(2, 0.05, start_epoch=1)
    (expected := reference(model, torch_loader(items))).fit_one_cycle(2, 0.05)
    assert error(second, expected, model) < EXACT_FLOAT32


def test_the_model_is_saved_and_generates_as_ever():
    model, items = task("causal")
    (learn := ours(model, torch_loader(items)).to_budget("1GB")).fit(1)
    learn.model.save_pretrained("tuned")
    again, ids = type(model).from_pretrained("tuned"), items[0]["input_ids"][None]
    assert again.config.use_cache and all(map(torch.equal, again.parameters(), learn.model.parameters()))
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (again, learn.model)))


def test_an_adapter_is_saved():
    model, items = task("LoRA")
    (learn := ours(model, torch_loader(items), [MicroBatch(3)])).fit(1)
    learn.model.save_pretrained("adapter")
    again, ids = peft.PeftModel.from_pretrained(copy.deepcopy(model).unload(), "adapter"), items[0]["input_ids"][None]
    torch.testing.assert_close(again(ids).logits, learn.model(ids).logits)


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("make", [torch_loader, *LOADERS.values()], ids=["torch's", *LOADERS])
def test_export(make):
    model, items = task("classification")
    learn = ours(model, make(items), [MicroBatch(3)])
    learn.export()
    dl = torch_loader(items)
    torch.testing.assert_close(load_learner("export.pkl").get_preds(dl=dl), learn.get_preds(dl=dl))


def test_the_self_check_and_the_report():
    model, items = task("causal")
    learn = ours(model, torch_loader(items), [MicroBatch(3), ChunkOutputLayer()])
    assert learn.check_accumulation().exact and learn.memory_report().peak > 0


def test_to_budget_chunks_a_large_vocabulary_and_keeps_the_budget():
    model, ids = llama(vocab_size=8000), torch.randint(8000, (8, 256))
    batches = [{"input_ids": ids, "labels": ids}] * 2
    learn = ours(model, batches, metrics=Perplexity())
    assert profiled_peak(lambda: learn.to_budget("20MB").fit(1)) < 20e6
    (expected := reference(model, batches)).fit(1)
    assert "ChunkOutputLayer()" in learn.within_budget.plan.code and error(learn, expected, model) < 1e-4


def test_to_budget_leaves_logits_that_are_read():
    model, ids = llama(vocab_size=8000), torch.randint(8000, (4, 64))

    def loss(logits, y):
        return F.cross_entropy(logits.mT, y) + logits.softmax(1).square().mean()

    learn = ours(model, [{"input_ids": ids, "labels": ids}], loss_func=loss).to_budget("40MB")
    learn.fit(1)
    assert "Chunk" not in learn.within_budget.plan.code


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, features, label):
        return F.cross_entropy(logits := self.net(features), label), logits


def test_any_model_that_takes_keywords():
    model, data = OwnModel(), classes()
    dl = torch.utils.data.DataLoader([{"features": x, "label": y} for x, y in zip(*data, strict=True)], 16)
    assert_exact(
        ours(model, dl, [MicroBatch(3)], metrics=accuracy), learner(model.net, data, 16, F.cross_entropy), model
    )


@pytest.mark.parametrize("start", [lambda learn: learn.fit(1), lambda learn: learn.to_budget("1GB")])
def test_batches_without_labels_are_named(start):
    with refuses("no labels"):
        start(ours(llama(), torch_loader([sentence() for _ in range(4)])))


@pytest.mark.parametrize("dl, cause", [([(1, 2)], "dictionaries"), (iter([]), "loaders")])
def test_other_batches_are_named(dl, cause):
    with pytest.raises(ValueError, match=cause):
        hf_learner(llama(), dl).fit(1)


def test_an_update_whose_labels_are_all_ignored_leaves_the_weights():
    model, ids = llama(), torch.randint(WORDS, (4, 5))
    (learn := ours(model, [{"input_ids": ids, "labels": ids * 0 - 100}], [MicroBatch(2)])).fit(1)
    assert torch.equal(weights(learn.model), weights(model))


@pytest.mark.long
def test_transformers_is_not_imported():
    subprocess.run(
        [sys.executable, "-c", "import sys, fastai_accum; assert 'transformers' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("name", ["causal", "classification"])
def test_with_checkpoints_the_models_own_loss_takes_one_pass(name):
    model, items = task(name, 8)
    learn = ours(model, torch_loader(items), [MicroBatch(1), CheckpointActivations("*.layer*.0"), SkipValidation()])
    learn.model.get_input_embeddings().register_forward_pre_hook(rows := RealRows())
    learn.fit(1)
    assert list(rows.seen) == [1] * (1 + 8)  # the first places the checkpoints


def test_a_loss_that_returns_the_models_own_takes_one_pass_without_padding_or_logits(monkeypatch):
    monkeypatch.setattr("fastai_accum.core.router.SMALL_PREDICTIONS", 100)  # as the logits of a real model are large
    model, items = task("causal", 16)
    learn = reference(model, torch_loader(items), [MicroBatch(2, pad_idx=0), ChunkOutputLayer(), SkipValidation()])
    learn.model, learn.loss_func = Wired(lambda m, batch: m.net(**batch), net=learn.model.model), own_loss
    positions = array("q")
    learn.model.net.lm_head.register_forward_pre_hook(
        lambda _, xb: None if IN_TRIAL.get() or not torch.is_grad_enabled() else positions.append(xb[0].shape[1])
    )
    assert_exact(learn, reference(model, torch_loader(items)), model, lambda learn: learn.fit(1))
    lengths = [sorted((len(item["input_ids"]) for item in part), reverse=True) for part in (items[:8], items[8:])]
    assert list(positions) == [length for own in lengths for length in own[::2]]


@pytest.mark.long
def test_the_least_budget_covers_the_sample_with_the_most_targets():
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=6000, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    )
    ids = torch.randint(6000, (4, 140))
    batches = [
        {"input_ids": ids, "labels": ids.where(torch.arange(140) < torch.tensor([[9], [140], [129], [9]]), -100)}
    ]
    with refuses("nothing fits") as refusal:
        ours(model, batches).to_budget(1)
    least, learn = re.findall(r"that would is ([\d.]+ \w+)", str(refusal.value))[0], ours(model, batches)
    assert weights(model).nbytes + profiled_peak(lambda: learn.to_budget(least).fit(1)) <= read_bytes(least)
