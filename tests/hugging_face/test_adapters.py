"""Adapters on a frozen or quantised base: their update, their budget and their files."""

import datasets
import peft
import pytest
import torch
from fastai.basics import SGD, Adam, set_seed
from keyword_models import collate, llama, ours, quiet, task, torch_loader
from resuming import check_resuming
from support import profiled_peak, weights
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from fastai_accum import AccumulateGradients, MicroBatch, Resumable, UpdatesPerEpoch, hf_learner

BASES = {
    "float": None,
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4 bits, twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8 bits": {"load_in_8bit": True},
}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    "On some CPUs bitsandbytes repacks its weights to evaluate, and gives no gradient through them afterwards."
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def adapted(base, *cbs, seed=0, dropout=0.1, width=64):
    set_seed(seed)
    llama(hidden_size=width, intermediate_size=width).save_pretrained("base")
    options = {"quantization_config": BitsAndBytesConfig(**BASES[base]), "device_map": "cpu"} if BASES[base] else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=dropout)
    model, items = peft.get_peft_model(LlamaForCausalLM.from_pretrained("base", **options), config), task("LoRA")[1]
    return quiet(
        hf_learner(model, torch_loader(items, shuffle=True), torch_loader(items[:4]), opt_func=Adam, cbs=list(cbs))
    )


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("base", BASES)
def test_save_and_load(base):
    (first := adapted(base)).fit(1, 0.01)
    first.save("trained")
    second = adapted(base, seed=1)  # another base, which the file replaces
    second.dls = first.dls
    second.load("trained")
    assert second.validate() == first.validate()
    for learn in first, second:
        set_seed(1)
        learn.dls.train.rng.seed(1)
        learn.fit(1, 0.01)
    assert torch.equal(weights(first.model), weights(second.model))


@pytest.mark.long
def test_resuming_on_a_stream_of_datasets():
    def build():
        model, items = task("LoRA")
        rows = datasets.Dataset.from_dict({"index": range(len(items))}).to_iterable_dataset(3)
        dl = torch.utils.data.DataLoader(rows, 2, collate_fn=lambda rows: collate([items[r["index"]] for r in rows]))
        cbs = [AccumulateGradients(n_tokens=20), UpdatesPerEpoch(4), Resumable("run", 2)]
        return ours(model, dl, cbs, torch_loader(items[:4]))

    check_resuming(build, stops=[4, 4, 4])


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("base", ["4 bits", "float", "8 bits"])
def test_resuming(base):
    check_resuming(lambda: adapted(base, Resumable("run", 2), *[MicroBatch(4)] * (base != "8 bits")), stops=[4, 4])


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("base", BASES)
def test_the_update_and_the_check(base):
    def trained(learn):
        return torch.cat([each.detach().flatten() for each in learn.model.parameters() if each.requires_grad])

    split, whole = adapted(base, MicroBatch(3), dropout=0), adapted(base, dropout=0)
    assert split.check_accumulation().exact
    start = trained(whole)
    for learn in split, whole:
        set_seed(0)
        learn.opt_func = SGD
        learn.fit(1, 1.0)
    assert (trained(split) - trained(whole)).norm() < 1e-4 * (trained(whole) - start).norm()


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize("base", BASES)
def test_the_budget_is_true(base):
    learn = adapted(base, width=320)
    learn.dls.train = learn.dls.valid = [learn.dls.train.one_batch()] * 2  # a forecast is for the first batch
    tensors = {each.data_ptr(): each.nbytes for each in learn.model.state_dict().values() if torch.is_tensor(each)}
    budget = int(0.9 * learn.to_budget("1GB").within_budget.plan.peak)
    plan = learn.to_budget(budget).within_budget.plan
    peak = sum(tensors.values()) + profiled_peak(lambda: learn.fit(1))
    assert plan.code != "[]" and peak <= budget and peak == pytest.approx(plan.peak, rel=0.1)
