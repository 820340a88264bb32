"""Cut a packed row at its documents' edges, and give each piece its own images"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

from torch import Tensor, nn

from fastai_accum.core.setup import Split
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX


def _edges(batch: Mapping[str, Any]) -> list[int] | None:
    "Return where the documents of a packed row begin and end, or None if the batch is no such row."
    ids, positions, labels = batch["input_ids"], batch.get("position_ids"), batch.get("labels")
    is_like = [isinstance(each, Tensor) and each.shape == ids.shape for each in (positions, labels)]
    if len(ids) != 1 or not is_like[0] or batch.get("attention_mask") is not None:
        return None
    is_start = (batch["position_ids"] == 0) & (labels == DEFAULT_IGNORE_INDEX if is_like[1] else True)
    starts = (is_start[0, 1:].nonzero().flatten() + 1).tolist()
    return [0, *starts, ids.shape[1]] if starts else None


def _shares(is_marked: Sequence[Tensor], length: int) -> list[int] | None:
    "Return where each sample's share of `length` items begins, going by its marked tokens."
    runs = [int(each[0]) + int((each[1:] & ~each[:-1]).sum()) for each in is_marked]
    tokens = [int(each.sum()) for each in is_marked]
    for counts in runs * (sum(runs) == length), tokens:
        if (total := sum(counts)) and not any(count * length % total for count in counts):
            return [each * length // total for each in accumulate(counts, initial=0)]
    return None


def _media(batch: Mapping[str, Any], config: Any, samples: Sequence[Tensor]) -> dict[str, list[int]]:
    "Return the `_shares` of every entry that holds images or videos."
    found, ids = {}, batch["input_ids"]
    for kind in "image", "video":
        token, own = getattr(config, f"{kind}_token_id", None), {}
        for name, value in batch.items() if token is not None else ():
            is_own = kind == "video" if "video" in name else kind == "image" and ("image" in name or "pixel" in name)
            if is_own and isinstance(value, Tensor | list) and getattr(value, "shape", None) not in (ids.shape, ()):
                own[name] = value
        # These have a row for each sample already, padded to the most images.
        if "image_sizes" not in own and any(getattr(x, "ndim", 0) > 4 and len(x) == len(ids) for x in own.values()):
            continue
        for name, value in own.items():
            if shares := _shares([each.eq(token) for each in samples if token is not None], len(value)):
                found[name] = shares
    return found


def _samples(batch: Mapping[str, Any]) -> tuple[list[int] | None, Sequence[Tensor]]:
    edges, ids = _edges(batch), batch["input_ids"]
    return edges, ids[0].tensor_split(edges[1:-1]) if edges else ids


def _cut(config: Any, parts: tuple[Any, ...], size: int) -> Iterator[tuple[Any, ...]]:
    batch, *targets = parts
    (edges, samples), shape = _samples(batch), batch["input_ids"].shape
    media = _media(batch, config, samples)

    def piece(first: int, last: int, name: str, value: Any) -> Any:
        if name in media:
            return value[media[name][first] : media[name][last]] if media[name][first] < media[name][last] else None
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        if edges and name.startswith("cu_seq_lens"):  # flash attention's own list of the edges
            return value[(value >= edges[first]) & (value <= edges[last])] - edges[first]
        if value.ndim == 3 and value.shape[1:] == shape and name == "position_ids":  # in time, height and width
            return value[..., edges[first] : edges[last]] if edges else value[:, first:last]
        if edges and value.shape[:2] == shape:
            return value[:, edges[first] : edges[last]]
        return value[first:last] if len(value) == len(samples) else value

    for first, last in pairwise([*range(0, len(samples), size), len(samples)]):
        keywords = {name: piece(first, last, name, value) for name, value in batch.items()}
        yield keywords, *(piece(first, last, "", each) for each in targets)


def split_for(model: nn.Module, xb: tuple[Any, ...]) -> Split | None:
    "Return a function that cuts batches like `xb`, or None if they can be cut by their rows."
    batch, config = xb[0], getattr(model, "config", None)
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor) or ids.ndim != 2:
        return None
    if batch.keys() <= {"input_ids", "attention_mask", "labels"}:  # far quicker
        return None
    edges, samples = _samples(batch)
    is_uneven = any(each != list(range(len(ids) + 1)) for each in _media(batch, config, samples).values())
    return partial(_cut, config) if edges or is_uneven else None


def without_padding(model: nn.Module, batch: Mapping[str, Any], logits: Any) -> Any:
    "Return a vision-language model's `logits` with zeros at the padding, where they depend on which rows have images."
    mask, has_images = batch.get("attention_mask"), hasattr(getattr(model, "config", None), "image_token_id")
    is_alike = isinstance(mask, Tensor) and isinstance(logits, Tensor) and logits.shape[:-1] == mask.shape
    return logits * cast(Tensor, mask)[..., None] if has_images and is_alike else logits
