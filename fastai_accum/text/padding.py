"""Find where each sample's content lies, and cut a micro-batch to that"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, starmap
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastai_accum.batch.rows import Batch, Spans
from fastai_accum.loss.stock import DEFAULT_IGNORE_INDEX
from fastai_accum.utils.nests import leaves_beside, map_leaves, map_tensors, tensors_in, with_tensors


class _Part(NamedTuple):
    name: str
    tensor: Tensor
    is_input: bool

    @property
    def is_tokens(self) -> bool:
        return self.tensor.ndim == 2 and not self.tensor.is_floating_point()

    @property
    def dims(self) -> tuple[int, ...]:
        "Return the dimensions that would hold the tensor's positions."
        shape, is_mask = self.tensor.shape, self.name.endswith("mask") or self.tensor.dtype == torch.bool
        return (-2, -1) if is_mask and len(shape) > 2 and shape[-2] == shape[-1] else (1,) * (len(shape) > 1)


def _stacked_parts(batch: Batch) -> list[_Part]:
    "Return the tensors of `batch` in the order of `tensors_in`, without those in a list of samples."
    parts: list[_Part] = []
    for is_input, all_axes, nests in zip((True, False), batch.axes, (batch.xb, batch.yb), strict=True):
        for axes, nest in zip(all_axes, nests, strict=True):
            named = [(key, axes[key], nest[key]) for key in nest] if isinstance(axes, Mapping) else [("", axes, nest)]
            for name, own, value in named:
                leaves = leaves_beside(own, value)
                parts += [_Part(str(name), leaf, is_input) for leaf in leaves if isinstance(leaf, Tensor)]
    return parts + [_Part("", tensor, False) for tensor in tensors_in(batch.data[2])]


def _content(part: _Part, is_first: bool, pad_idx: int, ignored: Sequence[int]) -> Tensor | None:
    name, tensor = part.name, part.tensor.as_subclass(Tensor)
    if name.endswith(("position_ids", "token_type_ids")) or part.dims != (1,):
        return None
    if name.endswith("mask") or (tensor.is_floating_point() and part.is_input):
        return tensor != 0
    if name.endswith("labels") or not part.is_input:
        return torch.stack([tensor.long() != each for each in ignored]).all(0) if part.is_tokens else None
    is_token = (tensor != pad_idx) & (tensor.long() != DEFAULT_IGNORE_INDEX)
    if is_first or name.endswith("input_ids"):
        return is_token
    return torch.where(((tensor == 0) | (tensor == 1)).all(), tensor != 0, is_token)


class Sequences:
    "The padded sequences of a large batch."

    def __init__(self, batch: Batch) -> None:
        self._parts, self._samples = _stacked_parts(batch), batch.samples
        tokens = [part for part in self._parts if part.is_tokens and part.tensor.shape[1]]
        if not tokens:
            raise ValueError(
                "pad_idx needs token ids of shape (samples, length), but the batch has none. Leave pad_idx out."
            )
        shortest: dict[int, int] = {}  # for each length, that of the sequence which it belongs to
        for length in sorted({part.tensor.shape[1] for part in tokens}):
            shortest[length] = shortest.get(length - 1, length)
        self.lengths = list(dict.fromkeys(shortest[part.tensor.shape[1]] for part in tokens if part.is_input))
        found = [shortest.get(part.tensor.shape[part.dims[0]]) if part.dims else None for part in self._parts]
        # Which sequence each tensor belongs to. Batches that agree in this can be cut alike.
        self.form = tuple(self.lengths.index(length) if length in self.lengths else None for length in found)
        self.cut_dims: dict[tuple[int, int], int] = {}  # by a tensor of the prediction and its dimension: the sequence

    def spans(
        self,
        pad_idx: int,
        ignored: Sequence[int],  # the target values that do not count
    ) -> list[Spans]:  # where each sample's content lies
        first = next(part for part in self._parts if part.is_tokens)
        device, ends = first.tensor.device, []
        for sequence, length in enumerate(self.lengths):
            start, stop = (torch.full((self._samples,), end, device=device) for end in (length, 1))
            for part in compress(self._parts, [each == sequence for each in self.form]):
                if (content := _content(part, part is first, pad_idx, ignored)) is not None:
                    content = content.reshape(*content.shape[:2], -1).any(2).to(device)
                    positions = torch.arange(content.shape[1], device=device)
                    start = start.minimum(positions.where(content, length).amin(1))
                    stop = stop.maximum((content * (positions + 1)).amax(1) - (content.shape[1] - length))
            ends.append(torch.stack([start.minimum(stop - 1), stop], 1))
        return [tuple(map(tuple, sample)) for sample in torch.stack(ends, 1).tolist()]

    def gaps(self, kept: Spans) -> list[tuple[int, int]]:
        "Return how many positions of each sequence lie before those that are `kept`, and how many after."
        return [(start, length - stop) for (start, stop), length in zip(kept, self.lengths, strict=True)]

    def padded(self, pred: Any, kept: Spans) -> Any:
        "Return `pred` with zeros where padding was cut."
        if not kept or not (found := self.cut_dims):
            return pred
        gaps = self.gaps(kept)

        def pad(index: int, tensor: Tensor) -> Tensor:
            own = [gaps[found[index, dim]] if (index, dim) in found else (0, 0) for dim in range(tensor.ndim)]
            return F.pad(tensor, [side for gap in reversed(own) for side in gap]) if any(map(any, own)) else tensor

        return with_tensors(pred, starmap(pad, enumerate(tensors_in(pred))))

    def cut(self, batch: Batch, kept: Spans) -> Batch:
        "Return `batch`, which is some rows of the large batch, with only the positions `kept`."
        remaining = iter(zip(self._parts, self.form, strict=True))

        def cut_leaf(leaf: Any) -> Any:
            part, sequence = next(remaining) if isinstance(leaf, Tensor) else (None, None)
            if part is None or sequence is None:
                return leaf
            start, stop = kept[sequence]
            for dim in part.dims:
                leaf = leaf.narrow(dim, start, leaf.shape[dim] - (self.lengths[sequence] - stop) - start)
            return leaf.contiguous()  # losses and models flatten with `view`

        xb, yb = map_leaves(lambda _, leaf: cut_leaf(leaf), batch.axes, (batch.xb, batch.yb))
        return batch.with_data((xb, yb, map_tensors(cut_leaf, batch.data[2])), batch.samples, rows=batch.rows)


def covering(samples: Iterable[Spans]) -> Spans:
    "Return the positions that all of these `samples` need together."
    return tuple(
        (min(starts), max(stops)) for own in zip(*samples, strict=True) for starts, stops in [zip(*own, strict=True)]
    )


def count_positions(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def pack(spans: Sequence[Spans], most: int) -> list[slice]:
    "Cut `spans`, longest first, into groups of at most `most` positions, so that they take the least work in all."
    overhead = most / 8  # of a micro-batch, in positions; without it every sample would run alone
    best: list[tuple[float, int]] = [(0.0, 0)]  # for the first so many spans: the work, and the last group's start
    for end, needed in enumerate(spans, start=1):
        choices: list[tuple[float, int]] = []
        for first in reversed(range(end)):
            needed = needed if spans[first] == needed else covering([needed, spans[first]])
            if (positions := (end - first) * count_positions(needed)) > most and choices:
                break
            choices.append((best[first][0] + positions + overhead, first))
        best.append(min(choices))
    groups, end = [], len(spans)
    while end:
        groups.append(slice(best[end][1], end))
        end = best[end][1]
    return groups[::-1]
