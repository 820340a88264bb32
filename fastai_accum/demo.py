"""One small language model, trained four ways"""

import argparse
import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from fastai.callback.core import Callback, CancelFitException, CancelValidException, TrainEvalCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.optimizer import SGD
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from fastai_accum.core.accumulate import AccumulateGradients
from fastai_accum.measure.meter import measure_memory

_WINDOW, _MICRO_BATCH = 32, 4
_FEWEST_PARAGRAPHS, _MOST_PARAGRAPHS, _MOST_BYTES = 2 * _WINDOW, 1500, 192
_MOST_CHARACTERS = 5_000_000
_UPDATES, _BUDGET = 40, "12MB"
_PADDING = -100


class _ByteModel(nn.Module):
    "Predicts the next byte from the last eight."

    def __init__(self, width: int = 16, context: int = 8, hidden: int = 96) -> None:
        super().__init__()
        self.context = context
        self.embed = nn.Embedding(256, width)
        self.head = nn.Sequential(nn.Linear(width * context, hidden), nn.GELU(), nn.Linear(hidden, 256))

    def forward(self, ids: Tensor) -> Tensor:
        contexts = nn.functional.pad(ids, (self.context - 1, 0)).unfold(1, self.context, 1)
        logits: Tensor = self.head(self.embed(contexts).flatten(2))
        return logits


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=_PADDING)


def _paragraphs(text: str) -> list[Tensor]:
    for separator in (r"\n\s*\n", r"\n"):
        pieces = [" ".join(piece.split()).encode()[:_MOST_BYTES] for piece in re.split(separator, text)]
        pieces = [piece for piece in pieces if len(piece) > 1]
        if len(pieces) >= _FEWEST_PARAGRAPHS:
            order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))[:_MOST_PARAGRAPHS]
            return [torch.tensor(list(pieces[index])) for index in order.tolist()]
    raise ValueError(f"it has {len(pieces)} lines of text, and the demo needs at least {_FEWEST_PARAGRAPHS}")


def _collate(paragraphs: list[Tensor]) -> tuple[Tensor, Tensor]:
    ids = pad_sequence(paragraphs, batch_first=True, padding_value=_PADDING)
    return ids[:, :-1].clamp(min=0), ids[:, 1:]


def _learner(paragraphs: list[Tensor], batch_size: int, callbacks: list[Callback], budget: str | None) -> Any:
    held_out = len(paragraphs) // 10
    parts = paragraphs[held_out:], paragraphs[:held_out]
    dls = DataLoaders(*(DataLoader(part, bs=batch_size, create_batch=_collate) for part in parts), device="cpu")
    torch.manual_seed(0)
    # Without the default callbacks: fastai's Recorder cannot smooth a float64 loss.
    callbacks = [TrainEvalCallback(), Callback(before_validate=_skip_validation), *callbacks]
    optimizer = partial(SGD, mom=0.9)
    learn: Any = Learner(dls, _ByteModel().double(), _loss, optimizer, lr=0.2, cbs=callbacks, default_cbs=False)
    with redirect_stdout(io.StringIO()):  # the plan comes after the table
        return learn.to_budget(budget) if budget else learn


def _skip_validation(_: Callback) -> None:
    raise CancelValidException


def _stop(_: Callback) -> None:
    raise CancelFitException


def _train(make_learner: Callable[[], Any]) -> tuple[Any, int, Tensor]:
    "The trained learner, the peak memory and the change in the weights."
    with measure_memory(torch.device("cpu")) as memory:
        make_learner().fit(1, cbs=Callback(after_step=_stop))
    learn = make_learner()
    start = parameters_to_vector(learn.model.parameters()).detach()
    learn.fit(math.ceil(_UPDATES / math.ceil(learn.dls.train.n / _WINDOW)))
    return learn, memory.peak, parameters_to_vector(learn.model.parameters()).detach() - start


@torch.no_grad()
def _validation_loss(learn: Any) -> float:
    ids, targets = _collate(learn.dls.valid.dataset)
    return float(_loss(learn.model(ids), targets))


def main(arguments: Sequence[str] | None = None) -> None:
    "Train four ways and print the comparison."
    parser = argparse.ArgumentParser("python -m fastai_accum", description=main.__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text to train on (default: Python's documentation)"
    )
    path = parser.parse_args(arguments).text
    try:
        if path is None:
            text = "\n\n".join(topics.values())
        else:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_MOST_CHARACTERS)
        paragraphs = _paragraphs(text)
    except UnicodeDecodeError:
        parser.error(f"cannot use {path}: it is not UTF-8 text. Save it as UTF-8.")
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {path}: {getattr(error, 'strerror', error)}.")
    print(f"A byte-level language model on {len(paragraphs)} paragraphs, in float64.\n")
    print(f"{'':44}{'valid loss':>11}{'peak memory':>13}{'error':>10}")
    small = f"batch of {_MICRO_BATCH}"
    runs: dict[str, tuple[int, list[Callback], str | None]] = {
        f"real batch of {_WINDOW}": (_WINDOW, [], None),
        f"{small}, fastai's GradientAccumulation({_WINDOW})": (_MICRO_BATCH, [GradientAccumulation(_WINDOW)], None),
        f"{small}, AccumulateGradients({_WINDOW})": (_MICRO_BATCH, [AccumulateGradients(_WINDOW)], None),
        f'batch of {_WINDOW}, to_budget("{_BUDGET}")': (_WINDOW, [], _BUDGET),
    }
    reference = None
    for name, settings in runs.items():
        learn, peak, change = _train(partial(_learner, paragraphs, *settings))
        reference = change if reference is None else reference
        gap = float((change - reference).norm() / reference.norm())
        verdict = "" if change is reference else "  exact" if gap < 1e-9 else "  not exact"
        print(f"{name:46}{_validation_loss(learn):9.4f}{peak / 1e6:10.1f} MB{gap:10.1e}{verdict}", flush=True)
    print("\nerror: the distance of the trained weights from the real batch's, over the distance those moved.")
    print(f"\nThe plan that to_budget made:\n{learn.within_budget.plan}")
