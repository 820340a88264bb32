"""A few numbers that tell whether two processes, or two runs, hold the same thing"""

import math
import sys
import zlib
from collections.abc import Iterator, Mapping, Sized
from itertools import takewhile
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from fastai.learner import Learner
from fastcore.foundation import L
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastai_accum.utils.torch_private import DisableTorchFunction, has_own_dispatch, local_part

Summary: TypeAlias = list[float]

_MOST_VALUES, _MOST_TEXTS, _MOST_ENTRIES, _FEWEST_VALUES = 2**20, 2**17, 2**10, 64
_PLAIN = (str, PurePath, int, float, np.generic)


def _thinned(array: Any, most: int) -> Any:
    "Return a view of a tensor or an array with at most `most` values."
    while math.prod(array.shape) > most:
        array = array[(slice(None),) * int(np.argmax(array.shape)) + (slice(None, None, 2),)]
    return array


def _spaced(entries: Any, most: int) -> Any:
    return entries[:: math.ceil(len(entries) / most) or 1]


def _is_arrow_table(value: Any) -> bool:
    "Return whether `value` is one of the tables in which Hugging Face's datasets keep their rows."
    return "pyarrow" in sys.modules and isinstance(value, sys.modules["pyarrow"].Table)


def _leaves(value: Any, most: int, depth: int = 5) -> Iterator[Any]:
    "Yield about `most` of the numbers and texts in `value`, as arrays or one by one. No code of the user's runs."
    if isinstance(value, Tensor):
        part = local_part(value)
        if part.layout == torch.strided and not (part.is_meta or is_lazy(part) or has_own_dispatch(type(part))):
            part = _thinned(part.detach(), most).cpu()
            yield (part.double() if part.is_floating_point() else part).numpy()
    elif isinstance(value, np.ndarray):
        yield from (
            _leaves(_spaced(value.ravel(), _MOST_TEXTS).tolist(), most, depth)
            if value.dtype.kind in "OU"
            else [_thinned(value, most)]
        )
    elif isinstance(value, _PLAIN):
        yield value
    elif depth and (entries := _entries(value)):
        if all(isinstance(each, _PLAIN) for each in _spaced(entries, 16)):
            yield from (each for each in _spaced(entries, min(most, _MOST_TEXTS)) if isinstance(each, _PLAIN))
            return
        entries = _spaced(entries, min(most, _MOST_ENTRIES))
        for entry in entries:
            yield from _leaves(entry, max(_FEWEST_VALUES, most // len(entries) // 4), depth - 1)


def _entries(value: Any) -> Any:
    "Return what a container holds, as a sequence. Any other object is taken to hold nothing."
    if isinstance(value, pd.DataFrame):
        return [column.to_numpy() for _, column in value.items()]
    if isinstance(value, pd.Series | pd.Index):
        return [value.to_numpy()]
    if _is_arrow_table(value):
        return [value.slice(row, 1).to_pylist() for row in _spaced(range(len(value)), _MOST_ENTRIES // 4)]
    if isinstance(value, Mapping):
        return list(value.values())
    return value.items if type(value) is L else value if isinstance(value, list | tuple | range) else ()


_ROW = 1021


def _weights(count: int) -> Any:
    "Return four columns of irregular numbers, the same on every machine."
    return np.cos(np.arange(1, count + 1)[:, None] ** 2 * np.sqrt([2, 3, 5, 7])) * 2**0.5


def _shared_folder(paths: list[str]) -> str:
    first, last = (pick(paths, default="").split("/")[:-1] for pick in (min, max))
    return "/".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False)))


def summarise(value: Any) -> Summary:
    "Return a checksum of the integers and texts in `value`, the length of its floats, and four weighted sums of them."
    checksum, texts, floats, numbers = 0, [], [np.zeros(0)], []
    with DisableTorchFunction():
        for leaf in _leaves(value, _MOST_VALUES):
            if isinstance(leaf, str | PurePath):
                texts.append(str(leaf).replace("\\", "/"))
            elif isinstance(leaf, float | np.floating):
                numbers.append(leaf)
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
                floats.append(leaf.ravel())
            else:
                checksum = zlib.crc32(leaf.tobytes() if isinstance(leaf, np.ndarray) else str(leaf).encode(), checksum)
    folder = _shared_folder([text for text in texts if "/" in text])
    checksum = zlib.crc32("\0".join(text.removeprefix(folder) for text in texts).encode(errors="replace"), checksum)
    # asinh keeps a column of large numbers from hiding the others.
    values = np.arcsinh(np.nan_to_num(np.concatenate([*floats, numbers]).astype(float), nan=0.5, posinf=9, neginf=-9))
    rows = np.pad(values, (0, -len(values) % _ROW)).reshape(-1, _ROW)
    sums = ((rows @ _weights(_ROW)) * _weights(len(rows))).sum(0)
    return [checksum, float(np.linalg.norm(values)), *sums.tolist()]


def are_alike(first: Summary, second: Summary, tolerance: float = 1e-4) -> bool:
    "Return whether two summaries are of values that differ by less than about `tolerance` of their size."
    gap = max(abs(a - b) for a, b in zip(first[1:], second[1:], strict=True))
    return first[0] == second[0] and gap <= tolerance * first[1]


_COLLECTIONS = (list, tuple, range, Tensor, np.ndarray, pd.DataFrame, pd.Series, pd.Index)
_NO_DATA = (nn.Module, Learner, type, ModuleType, FunctionType, MethodType)
_MOST_OBJECTS, _DEEPEST, _LONGEST_GROUP = 2000, 7, 64


def _length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # a tensor of one number, or a loader of a stream
        return None


def _is_collection(value: Any) -> bool:
    return isinstance(value, _COLLECTIONS) or _is_arrow_table(value)


def _is_cache(value: Any) -> bool:
    "Return whether `value` is a list with gaps, which fills as the samples are loaded."
    return isinstance(value, list) and any(each is None for each in _spaced(value, _MOST_ENTRIES))


def _parts(value: Any) -> dict[Any, Any]:
    "Return what to look at next: an object's attributes, or the members of a short container."
    if isinstance(value, list | tuple | dict):
        return {} if len(value) > _LONGEST_GROUP else value if isinstance(value, dict) else dict(enumerate(value))
    return {} if _is_collection(value) or isinstance(value, _NO_DATA) else getattr(value, "__dict__", {})


def summarise_data(dl: Any) -> dict[str, Summary]:
    "Return a summary of each collection that says which samples the loader `dl` reads, by the way to it."
    roots = {"dataset": getattr(dl, "dataset", dl)}
    if isinstance(dl, torch.utils.data.DataLoader):
        roots["sampler"] = getattr(dl.batch_sampler, "sampler", dl.sampler)
    found: dict[str, Summary] = {}
    seen: dict[int, Any] = {}
    pending = [(name, each, _length(each)) for name, each in roots.items()]
    for path, held, length in pending:
        value = held.items if type(held) is L else held
        if id(value) in seen or len(seen) > _MOST_OBJECTS or path.count(".") > _DEEPEST:
            continue
        seen[id(value)], own = value, _length(value)
        if _is_collection(value) and own and own == (length or own) and not _is_cache(value):
            found[path] = summarise(value)
        inner = length if isinstance(value, list | tuple | dict) else own or length
        pending += [
            (f"{path}.{key}", each, inner) for key, each in _parts(value).items() if not isinstance(each, _PLAIN)
        ]
    return found


def have_same_data(first: Mapping[str, Summary], second: Mapping[str, Summary]) -> bool:
    "Return whether two results of `summarise_data` agree wherever both have found a collection."
    return all(are_alike(first[path], second[path]) for path in first.keys() & second.keys())
