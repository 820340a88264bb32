"""Packed rows, images and counts, against plain fastai on the batch that the collator makes of the whole window."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from fastai.basics import accuracy
from keyword_models import SMALL, TEXT, collate, llama, ours, reference, task
from real_models import Rows
from support import EXACT_FLOAT32, error, said
from test_hugging_face import assert_exact
from torch.utils.data import DataLoader

from fastai_accum import AccumulateGradients, ChunkOutputLayer, MicroBatch

WAYS = {
    "gathered": lambda: (2, [AccumulateGradients(8)]),
    "one by one": lambda: (8, [MicroBatch(1)]),
    "split": lambda: (8, [MicroBatch(3), ChunkOutputLayer()]),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def pair(model, items, collator, way, **options):
    bs, cbs = way()
    learn = ours(model, DataLoader(items, bs, collate_fn=collator), cbs, **options)
    return learn, reference(model, DataLoader(items, 8, collate_fn=collator))


def documents(count=21):
    return [{"input_ids": item["input_ids"].tolist()} for item in task("causal", count)[1]]


def longest_input(layer):
    rows = Rows()
    layer.register_forward_pre_hook(lambda layer, xb: rows(layer, [xb[0].flatten(0, -2)]))
    return lambda: rows.most


@pytest.mark.long(one_in=5)
@ways
@pytest.mark.parametrize("keywords", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}])
def test_a_packed_row(way, keywords):
    model, items = llama(use_cache=False).double(), documents()
    learn, expected = pair(model, items, hf.DataCollatorWithFlattening(**keywords), way)
    longest = longest_input(learn.model.model.layers[0].mlp)
    assert_exact(learn, expected, model)
    assert longest() <= 4 * 11 < sum(len(item["input_ids"]) for item in items[:8])


def test_flash_attentions_edges_are_those_of_each_piece():
    def check(_, args, kwargs):
        starts = (kwargs["position_ids"][0] == 0).nonzero().flatten().tolist()
        agree.append(kwargs["cu_seq_lens_k"].tolist() == [*starts, kwargs["position_ids"].shape[1]])

    collator, agree = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True), []
    learn, _ = pair(llama(use_cache=False), documents(), collator, WAYS["split"])
    learn.model.model.register_forward_pre_hook(check, with_kwargs=True)
    learn.fit(1)
    assert agree and all(agree)


def test_a_metric_gets_the_packed_rows_logits():
    model, collator = llama(use_cache=False).double(), hf.DataCollatorWithFlattening()
    learn, _ = pair(model, items := documents(8), collator, WAYS["split"], metrics=accuracy)
    expected = model(**(row := collator(items)))
    is_right = (expected.logits[:, :-1].argmax(-1) == row["labels"][:, 1:])[row["labels"][:, 1:] >= 0]
    assert list(learn.validate()) == pytest.approx([expected.loss.item(), is_right.float().mean().item()])


def test_documents_that_attend_to_each_other_stay_whole():
    class Mixing(hf.LlamaForCausalLM):
        def forward(self, input_ids, labels, position_ids):
            return super().forward(input_ids, torch.ones_like(input_ids), position_ids, labels=labels, use_cache=False)

    model = Mixing(llama().config).double()
    learn, expected = pair(model, documents(), hf.DataCollatorWithFlattening(), WAYS["one by one"])
    said(assert_exact, learn, expected, model)


def test_a_loss_of_the_users_on_a_packed_row():
    def loss(logits, labels):
        return F.cross_entropy(logits[0, :-1], labels[0, 1:])

    model = llama(use_cache=False).double()
    learn, expected = pair(model, documents(), hf.DataCollatorWithFlattening(), WAYS["one by one"], loss_func=loss)
    said(learn.fit, 2), expected.fit(2)
    assert error(learn, expected, model) < EXACT_FLOAT32


@pytest.mark.long(one_in=5)
@ways
@pytest.mark.parametrize("count", [lambda y: (y != -100).sum(), lambda y: int((y[:, 1:] != -100).sum())])
def test_num_items_in_batch(way, count):
    def counting(items):
        return {**(batch := collate(items)), "num_items_in_batch": count(batch["labels"])}

    model, items = task("causal")
    assert_exact(*pair(model, items, counting, way), model)


IMAGE, START, END = 29, 28, 27
IMAGES = [2, 0, 1, 1, 0, 3, 0, 1] * 2 + [1, 0, 2]  # as many as there are rows in the first two batches


def llava():
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **SMALL)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_id=IMAGE)
    return hf.LlavaForConditionalGeneration(config), lambda: ([IMAGE] * 4, {"pixel_values": torch.randn(1, 3, 8, 8)})


def qwen():
    def image():
        height, width = (2 * torch.randint(1, 3, (2,))).tolist()
        parts = {"pixel_values": torch.randn(height * width, 24), "image_grid_thw": torch.tensor([[1, height, width]])}
        return [START, *[IMAGE] * (height * width // 4), END], parts

    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        text_config=TEXT | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    return hf.Qwen2VLForConditionalGeneration(config), image


def with_images(items):
    batch = dict(collate([text for text, _ in items]))
    images = [image for _, own in items for image in own]
    batch |= {name: torch.cat([image[name] for image in images]) for name in (images[0] if images else ())}
    return batch | ({"mm_token_type_ids": (batch["input_ids"] == IMAGE).int()} if "image_grid_thw" in batch else {})


def illustrated(make):
    (model, image), items = make(), []
    for count in IMAGES:
        images = [image() for _ in range(count)]
        ids = torch.tensor([3, *(token for tokens, _ in images for token in tokens), *torch.randint(3, 27, (4,))])
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.where(ids < END, -100)}
        items.append((text, [parts for _, parts in images]))
    return model.double(), items


@pytest.mark.long(one_in=5)
@ways
@pytest.mark.parametrize("make", [llava, qwen])
def test_images_go_with_their_rows(way, make):
    model, items = illustrated(make)
    learn, expected = pair(model, items, with_images, way)
    longest = longest_input(learn.model.model.language_model.layers[0].mlp)
    assert_exact(learn, expected, model)
    assert longest() < with_images(items[:8])["input_ids"].numel() * 0.6


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("name", ["packed", "llava", "qwen"])
def test_a_budget_and_the_check(name):
    if name == "packed":
        model, items, collator = llama(use_cache=False).double(), documents(), hf.DataCollatorWithFlattening()
    else:
        (model, items), collator = illustrated({"llava": llava, "qwen": qwen}[name]), with_images
    learn, expected = pair(model, items, collator, lambda: (8, []))
    learn.to_budget(int(0.8 * learn.to_budget("1GB").within_budget.plan.peak))
    assert_exact(learn, expected, model)
    assert learn.micro_batch.micro_size < 8 and learn.check_accumulation().exact


def test_pad_idx_beside_uneven_images():
    model, items = illustrated(llava)
    learn, expected = pair(model, items, with_images, lambda: (8, [MicroBatch(3, pad_idx=0)]))
    assert_exact(learn, expected, model)
