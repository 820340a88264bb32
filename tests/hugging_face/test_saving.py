"""Adapters on a frozen or quantised base: `learn.save`, `learn.load` and `Resumable`."""

import datasets
import peft
import pytest
import torch
from fastai.basics import Adam, set_seed
from keyword_models import collate, llama, ours, quiet, task, torch_loader
from resuming import check_resuming
from support import weights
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


def adapted(base, *cbs, seed=0):
    set_seed(seed)
    llama(hidden_size=64, intermediate_size=64).save_pretrained("base")
    options = {"quantization_config": BitsAndBytesConfig(**BASES[base]), "device_map": "cpu"} if BASES[base] else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1)
    model, items = peft.get_peft_model(LlamaForCausalLM.from_pretrained("base", **options), config), task("LoRA")[1]
    return quiet(
        hf_learner(model, torch_loader(items, shuffle=True), torch_loader(items[:4]), opt_func=Adam, cbs=list(cbs))
    )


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


def test_resuming_on_a_stream_of_datasets():
    def build():
        model, items = task("LoRA")
        rows = datasets.Dataset.from_dict({"index": range(len(items))}).to_iterable_dataset(3)
        dl = torch.utils.data.DataLoader(rows, 2, collate_fn=lambda rows: collate([items[r["index"]] for r in rows]))
        cbs = [AccumulateGradients(n_tokens=20), UpdatesPerEpoch(4), Resumable("run", 2)]
        return ours(model, dl, cbs, torch_loader(items[:4]))

    check_resuming(build, stops=[4, 4, 4])


@pytest.mark.parametrize("base", ["float", "4 bits", "8 bits"])
def test_resuming(base):
    check_resuming(lambda: adapted(base, Resumable("run", 2), *[MicroBatch(4)] * (base != "8 bits")), stops=[4, 4])
