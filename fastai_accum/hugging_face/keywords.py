"""Call a Hugging Face model with a dictionary, and read what it returns"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any, cast

import torch
from fastai.data.load import DataLoader
from fastcore.basics import noop
from torch import Tensor, nn
from torch.utils.data import RandomSampler, SequentialSampler

from fastai_accum.batch.axes import count_samples
from fastai_accum.batch.rows import Batch
from fastai_accum.hugging_face.cutting import split_for
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX, CountingLabels
from fastai_accum.model.blocks import outermost
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.torch_private import registries
from fastai_accum.utils.trials import trial_mode


def _signature(forward: Callable[..., Any]) -> tuple[set[str], bool]:
    "Return the names that `forward` takes, and whether it takes any other."
    parameters = inspect.signature(forward).parameters
    return set(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


@cache
def _taken_by(*kinds: Any) -> set[str]:
    "Return the keywords of a nest of models. An adapter or a compiler hands them on to the model inside it."
    signatures = [_signature(each.forward) for each in kinds]
    return signatures[0][0].union(*(own for own, _ in takewhile(itemgetter(1), signatures)))


def _outermost_kinds(model: Any) -> list[Any]:
    found = [type(model)]
    while len(found) < 3 and (model := next(iter(registries(model)[2].values()), None)) is not None:
        found.append(type(model))
    return found


_ITEMS, _COUNTED = "num_items_in_batch", "counted_in_num_items"


def _with_counted(batch: dict[str, Any]) -> dict[str, Any]:
    "Add a mask of the labels that `num_items_in_batch` counts, from which any piece can make its own count."
    count, labels = batch.get(_ITEMS), batch.get("labels")
    if count is None or not isinstance(labels, Tensor) or labels.ndim != 2:
        return batch
    counted = labels != DEFAULT_IGNORE_INDEX
    if counted.sum() != count:
        counted[:, 0] = False  # which a causal model does not predict
    return batch | {_COUNTED: counted} if counted.sum() == count else batch


def as_keywords(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    "Turn a lone dictionary into the keywords of the model's call. This is a forward pre-hook."
    if kwargs or len(args) != 1 or not isinstance(args[0], Mapping):
        return None
    taken = _taken_by(*_outermost_kinds(model))
    has_cache = "use_cache" in taken and getattr(getattr(model, "config", None), "use_cache", True)
    options = ({"use_cache": False} if has_cache else {}) | ({"return_loss": True} if "return_loss" in taken else {})
    keywords = {**options, **args[0]}
    if _COUNTED in keywords:
        keywords[_ITEMS] = keywords.pop(_COUNTED).sum()
    return (), keywords


def read_output(output: Any) -> tuple[Tensor | None, Any]:
    "Return the loss and the logits. Without an entry of that name, the logits are the first tensor with rows."
    if isinstance(output, dict) and "logits" in output:  # far quicker
        return output.get("loss"), output.get("logits")
    values = list(output.values()) if isinstance(output, Mapping) else tensors_in(output)
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    loss = named.get("loss") if named else next((each for each in values[:1] if not each.ndim), None)
    logits = tuple(value for name, value in named.items() if name.endswith("_logits") and isinstance(value, Tensor))
    first = next((each for each in values if isinstance(each, Tensor) and each.ndim), None)
    return loss, named.get("logits", logits if logits[1:] else first)


def label_names(batch: Mapping[str, Any]) -> list[str]:
    "Return the keys of the labels in `batch`, by the convention of Hugging Face's Trainer."
    return [name for name in batch if "label" in name or name in ("start_positions", "end_positions")]


def skipped_labels(model: nn.Module, batch: Mapping[str, Any]) -> int | None:
    "Return how many of a row's first labels the loss leaves out, or None if it is no cross-entropy over them."
    whole, name = Batch((batch,), (), len(batch[label_names(batch)[0]])), label_names(batch)[0]
    split = split_for(model, (batch,))
    (one,) = next(iter(split((batch,), 1))) if split else whole.take([0]).xb
    one[name] = one[name].clamp(min=0)
    with torch.no_grad(), trial_mode(), CountingLabels() as seen:
        model(one)
    counted = seen.counted
    return None if counted is None or (skipped := one[name].numel() - int(counted.sum())) not in (0, 1) else skipped


class ByBlocks:
    "A splitter: a group for each item of the model's outermost lists of modules, and for what lies between."

    def __init__(self, model: nn.Module) -> None:
        self._frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}

    def __call__(self, model: nn.Module) -> list[list[Tensor]]:
        lists = outermost([each for each in model.modules() if isinstance(each, nn.ModuleList)])
        block_of = {parameter: block for each in lists for block in each.children() for parameter in block.parameters()}
        trained = [each for name, each in unwrapped(model).named_parameters() if name not in self._frozen]
        return [list(group) for _, group in groupby(trained, block_of.get)]


def with_targets(batch: Any) -> tuple[Any, ...]:
    "Return a dictionary of keywords as a fastai batch, with its labels as the targets."
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"hf_learner needs batches that are dictionaries of the model's keywords, but got a "
            f"{type(batch).__name__}. For (inputs, targets), use Learner."
        )
    labels = [batch[name] for name in label_names(batch) if batch[name] is not None]
    return _with_counted(dict(batch)), *(labels or [torch.arange(count_samples((batch,), ()))])


def _collated(collate: Callable[[Any], Any], items: Any) -> tuple[Any, ...]:
    return with_targets(collate(items))


def pairing(dl: Any) -> Any:
    "Return a loader like `dl`, whose batches have been through `with_targets`."
    if isinstance(dl, DataLoader):
        return dl.new(create_batch=partial(_collated, dl.create_batch), retain=noop, n=dl.n)
    if not isinstance(dl, torch.utils.data.DataLoader):
        if not isinstance(dl, Sequence):
            raise ValueError(
                f"hf_learner needs torch or fastai loaders, or lists of batches, not a {type(dl).__name__}."
            )
        return DataLoader(dl, bs=None, create_batch=with_targets, retain=noop)
    collate, sampler = partial(_collated, dl.collate_fn), cast(Any, dl.sampler)
    is_shuffled = type(sampler) is RandomSampler and not (sampler.replacement or sampler.generator)
    is_usual = (is_shuffled or type(sampler) is SequentialSampler) and len(sampler) == len(sampler.data_source)
    if type(dl) is torch.utils.data.DataLoader and dl.batch_size and is_usual and dl.worker_init_fn is None:
        same = {name: getattr(dl, name) for name in ("num_workers", "pin_memory", "timeout", "drop_last")}
        return DataLoader(dl.dataset, dl.batch_size, shuffle=is_shuffled, create_batch=collate, retain=noop, **same)
    twin = copy.copy(dl)
    twin.collate_fn, twin.new, twin.to = collate, partial(noop, twin), noop
    return twin
