"""Tiny Hugging Face models with their collators, and plain fastai on them."""

import copy

import peft
import torch
import transformers as hf
from fastai.basics import DataLoaders, Learner, noop
from fastai.callback.progress import ProgressCallback
from support import OPTIMIZERS
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fastai_accum import hf_learner

WORDS = 30
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, **SMALL}
BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, **TEXT}


def collate(items):
    "Pads as Hugging Face's collators do."

    def column(name):
        values = [item[name] for item in items]
        return pad_sequence(values, True, -100 * (name == "labels")) if values[0].ndim == 1 else torch.stack(values)

    return hf.BatchEncoding({name: column(name) for name in items[0]})


def sentence():
    ids = torch.randint(3, WORDS, (int(torch.randint(4, 12, ())),))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def answered():
    item = sentence()
    return item | {
        "labels": item["input_ids"].where(torch.arange(len(item["input_ids"])) >= torch.randint(3, ()), -100)
    }


def masked():
    item = sentence()
    is_masked = (torch.rand(len(item["input_ids"])) < 0.3).index_fill(0, torch.tensor(1), True)
    return item | {
        "labels": item["input_ids"].where(is_masked, -100),
        "input_ids": item["input_ids"] * ~is_masked + 1 * is_masked,
    }


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"tie_word_embeddings": True} | options))


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def clip():
    vision = {"image_size": 8, "patch_size": 4, **SMALL}
    return hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=vision, projection_dim=8))


def gemma():
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(num_key_value_heads=2, head_dim=8, final_logit_softcapping=0.5, **TEXT))


TASKS = {
    "causal": (llama, answered),
    "capped": (gemma, answered),
    "LoRA": (lora, answered),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)), masked),
    "sequence to sequence": (t5, lambda: sentence() | {"labels": sentence()["input_ids"]}),
    "classification": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(num_labels=3, **BERT)),
        lambda: sentence() | {"labels": torch.randint(3, ())},
    ),
    "CLIP": (clip, lambda: sentence() | {"pixel_values": torch.randn(3, 8, 8, dtype=torch.float64)}),
}


def task(name, count=21):
    "A float64 model, and its items."
    make, item = TASKS[name]
    return make().double(), [item() for _ in range(count)]


def torch_loader(items, bs=8, **options):
    return torch.utils.data.DataLoader(items, bs, collate_fn=collate, **options)


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def ours(model, train, cbs=(), valid=None, **options):
    options = {"cbs": list(cbs), "opt_func": OPTIMIZERS["sgd"], "lr": 0.05, **options}
    return quiet(hf_learner(copy.deepcopy(model), train, train if valid is None else valid, **options))


class _Glued(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch, **({} if "labels" in batch else {"return_loss": True})).loss


def reference(model, loader, cbs=()):
    "Plain fastai, with the glue that it needs."
    batches = [(dict(batch), batch["input_ids"]) for batch in loader]
    dls = DataLoaders(batches, batches)
    dls._device = torch.device("cpu")
    return quiet(
        Learner(dls, _Glued(copy.deepcopy(model)), lambda loss, _: loss, OPTIMIZERS["sgd"], 0.05, cbs=list(cbs))
    )
