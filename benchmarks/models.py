"""Models and data that several benchmarks share."""

import gzip
import os
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from fastai.basics import DataLoader, default_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.resnet import BasicBlock
from transformers import AutoModelForCausalLM, AutoTokenizer, CLIPConfig, CLIPModel, MixtralConfig, MixtralForCausalLM


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def small_cnn() -> nn.Module:
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in [(1, 16), (16, 32), (32, 64)]]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def noise_images(count: int, shape: tuple[int, ...] = (1, 28, 28)) -> tuple[Tensor, Tensor]:
    return torch.randn(count, *shape), torch.randint(10, (count,))


def small_resnet(norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Module:
    "Three residual blocks, with nine normalisation layers."

    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        shortcut = (
            nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs)) if stride > 1 else None
        )
        return BasicBlock(inputs, outputs, stride, shortcut, norm_layer=norm)

    stem = [nn.Conv2d(1, 16, 3, 2, 1, bias=False), norm(16), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, block(16, 16, 1), block(16, 32, 2), block(32, 64, 2), *head)


@cache
def fashion_mnist(part: str) -> tuple[Tensor, Tensor]:
    "Zalando Research's Fashion-MNIST, `train` or `t10k`, from Debian's package dataset-fashion-mnist."
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(name: str, header: int) -> Tensor:
        return torch.frombuffer(
            bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())[header:]), dtype=torch.uint8
        )

    return (read("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


def in_colour(images: Tensor, side: int) -> Tensor:
    return nn.functional.interpolate(images, side, mode="bilinear").expand(-1, 3, -1, -1)


DISTILGPT2, PADDING = "distilbert/distilgpt2", 0


@cache
def paragraphs(longest: int = 128, model: str = DISTILGPT2) -> list[Tensor]:
    "The paragraphs of Python's documentation as the model's tokens, shuffled."
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = sorted({" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")})
    random.Random(0).shuffle(texts)
    return [torch.tensor(ids[:longest]) for ids in tokenizer(texts).input_ids if len(ids) > 1]


def collate_pair(items: list[Any]) -> tuple[dict[str, Tensor], Tensor]:
    "Items are token ids, or dictionaries with those and perhaps `labels`."
    items = [item if isinstance(item, dict) else {"input_ids": item} for item in items]
    ids = pad_sequence([item["input_ids"] for item in items], batch_first=True, padding_value=-1)
    labels = pad_sequence([item.get("labels", item["input_ids"]) for item in items], True, -100)
    return {"input_ids": ids.where(ids >= 0, PADDING), "attention_mask": (ids >= 0).long(), "labels": labels}, labels


def text_loader(items: list[Tensor], bs: int) -> Any:
    return DataLoader(items, bs=bs, create_batch=collate_pair, device=default_device())


class CausalLM(nn.Module):
    def __init__(self, name: str = DISTILGPT2) -> None:
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, batch: dict[str, Tensor]) -> Any:
        return self.gpt(**batch, use_cache=False)


class ContrastiveModel(nn.Module):
    def __init__(self, width: int, image_layers: int, text_layers: int, side: int, patch: int) -> None:
        super().__init__()
        tower = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        text = {"num_hidden_layers": text_layers, "vocab_size": 1000, "bos_token_id": 1, "eos_token_id": 2, **tower}
        vision = {"num_hidden_layers": image_layers, "image_size": side, "patch_size": patch, **tower}
        self.clip = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=width))

    def forward(self, batch: dict[str, Tensor]) -> Any:
        return self.clip(**batch, return_loss=True)


class Experts(nn.Module):
    "A tiny Mixtral, whose loss includes its router's."

    def __init__(self) -> None:
        super().__init__()
        sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
        config = MixtralConfig(router_aux_loss_coef=0.5, experts_implementation="eager", **sizes, **heads)
        self.mixtral = MixtralForCausalLM(config)

    def forward(self, ids: Tensor) -> Any:
        return self.mixtral(ids, labels=ids, output_router_logits=True, use_cache=False)


def own_loss(output: Any, _: Tensor) -> Any:
    return output["loss"]
