"""Seeded random learners whose work grows in mid-fit, each trained under a random budget and by plain fastai."""

import contextlib
import io
import random
import tempfile
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fastai.basics import SGD, Adam, Callback, OptimWrapper, params
from fastai.callback.tracker import SaveModelCallback
from support import EXACT, error, learner, profiled_peak, weights
from torch import nn

from fastai_accum.utils.errors import Refusal


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.LSTM(width, width, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


def mlp(width):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


IMAGE_BLOCKS = {
    "GroupNorm": lambda n: Residual(nn.Conv2d(n, n, 3, padding=1), nn.GroupNorm(2, n), nn.SiLU()),
    "BatchNorm": lambda n: Residual(nn.Conv2d(n, n, 1, bias=False), nn.BatchNorm2d(n), nn.Tanh()),
    "ConvNeXt": lambda n: Residual(nn.Conv2d(n, n, 5, padding=2, groups=n), ChannelsLast(mlp(n))),
}
SEQUENCE_BLOCKS = {
    "MLP": lambda n: Residual(mlp(n)),
    "transformer": lambda n: nn.TransformerEncoderLayer(n, 2, 2 * n, 0.0, "gelu", batch_first=True),
    "LSTM": Recurrent,
}
OPTIMIZERS = [partial(SGD, mom=0.9), partial(Adam, eps=1e-2), partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-2)]
GROWTHS = ["more layers", "larger inputs", "a perceptual loss", "unfreezing", "loading the best model", "lr_find"]


class Network(nn.Module):
    "Only the first `depth` blocks run."

    def __init__(self, kind, width, blocks, depth):
        super().__init__()
        self.takes_images, self.depth = kind in IMAGE_BLOCKS, depth
        self.stem = nn.Conv2d(3, width, 1) if self.takes_images else nn.Linear(3, width)
        self.blocks = nn.ModuleList((IMAGE_BLOCKS | SEQUENCE_BLOCKS)[kind](width) for _ in range(blocks))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks[: self.depth]:
            x = block(x)
        return self.head(x.mean((2, 3)) if self.takes_images else x.mean(1))


class Loss(nn.Module):
    "With `is_perceptual`, it also compares the features that a frozen network gives."

    def __init__(self, is_contrastive, dtype):
        super().__init__()
        layers = (
            nn.Unflatten(1, (3, 1)),
            nn.Upsample(400),
            nn.Conv1d(3, 16, 1),
            nn.Tanh(),
            nn.Conv1d(16, 16, 1),
            nn.Tanh(),
        )
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1)).requires_grad_(False).to(dtype)
        self.is_contrastive, self.is_perceptual = is_contrastive, False

    def forward(self, pred, y):
        loss = F.cross_entropy(pred @ y.T, torch.arange(len(y))) if self.is_contrastive else F.mse_loss(pred, y)
        return loss + F.mse_loss(self.features(pred), self.features(y)) if self.is_perceptual else loss


class Growing(Callback):
    "Changes the work before the last update, in the middle of an epoch."

    def __init__(self, growth):
        self.growth = growth

    def before_batch(self):
        if self.learn.training and (self.learn.epoch, self.learn.iter) == (1, 1):
            self.learn.model.depth = len(self.learn.model.blocks)
            self.learn.model.requires_grad_()
            if self.growth == "a perceptual loss":
                self.learn.loss_func.is_perceptual = True


def allocations_peak(run):
    "The same as `profiled_peak`, and quicker, as the operations are not recorded."

    def unrecorded():
        torch.autograd._enable_record_function(False)
        try:
            run()
        finally:
            torch.autograd._enable_record_function(True)

    return profiled_peak(unrecorded)


class Outcome(NamedTuple):
    kind: str
    growth: str
    ending: str  # "trained", "refused" by `to_budget`, or "stopped" by an error in mid-fit
    share: float  # the peak over the budget, less the search for the least budget that a refusal makes
    is_wrong: bool
    said: str


def outcome_of(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind, growth = draw.choice([*IMAGE_BLOCKS, *SEQUENCE_BLOCKS]), draw.choice(GROWTHS)
    dtype, bs, blocks = draw.choice([torch.float32, torch.float64]), draw.randint(6, 14), draw.randint(2, 3)
    model = Network(kind, draw.choice([8, 16, 24]), blocks, 1 if growth == "more layers" else blocks).to(dtype)
    if growth == "unfreezing":
        model.stem.requires_grad_(False), model.blocks[:-1].requires_grad_(False)
    side = (
        draw.randint(10, 16)
        if kind in IMAGE_BLOCKS
        else draw.randint(8, 12)
        if kind == "LSTM"
        else draw.randint(40, 80)
    )

    def batch(side):
        shape = (3, side, side) if kind in IMAGE_BLOCKS else (side, 3)
        return torch.randn(bs, *shape, dtype=dtype), torch.randn(bs, 3, dtype=dtype)

    batches = [batch(side), batch(side * (1 + (growth == "larger inputs")))]
    is_contrastive, opt = draw.random() < 0.3, draw.choice(OPTIMIZERS)
    is_stock = growth != "a perceptual loss" and not is_contrastive
    loss = nn.MSELoss() if is_stock else Loss(is_contrastive, dtype)

    def make(folder):
        cbs = [Growing(growth), *[SaveModelCallback()] * (growth == "loading the best model")]
        splitter = lambda model: [params(model)]  # noqa: E731
        return learner(model, batches, None, loss, cbs, opt, path=folder, splitter=splitter, lr=0.01)

    def train(learn):
        learn.fit(1 if growth == "lr_find" else 2)
        if growth == "lr_find":
            learn.lr_find(end_lr=0.01, num_it=6, show_plot=False, suggest_funcs=None)

    def train_within():
        nonlocal ending, said
        try:
            train(ours.to_budget(budget))
        except ValueError as refusal:
            ending, said = "stopped" if "within_budget" in vars(ours) else "refused", str(refusal)
            if not isinstance(refusal, Refusal) and "No plan fits" not in said:
                raise

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        ours, reference, held = make(folder), make(folder), weights(model).nbytes
        whole = held + allocations_peak(lambda: train(reference))
        budget, ending, said = int(5 * held + draw.uniform(0.2, 1.1) * max(0, whole - 4 * held)), "trained", ""
        peak = held + allocations_peak(train_within)
    allowed = EXACT if dtype == torch.float64 else 1e-3
    is_wrong = ending == "trained" and not error(ours, reference, model) < allowed
    return Outcome(kind, growth, ending, peak / budget * (ending != "refused"), is_wrong, said)
