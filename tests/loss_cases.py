"""Every separable loss of torch and fastai, and losses as users write them, each with a model and data."""

from functools import partial

import torch
import torch.nn.functional as F
from fastai import losses
from support import EXACT, EXACT_FLOAT32, ClassesFirst, classes, mlp, padded_tokens, randn
from torch import nn

N = 37
WEIGHT = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def _vectors(target, last=None, outputs=3):
    return lambda: (nn.Sequential(mlp(outputs), last or nn.Identity()), (randn(N, 5), target()))


def _pixels(ignore=None):
    target = torch.randint(3, (N, 4, 3))
    if ignore is not None:
        target[torch.rand(N, 4, 3) < torch.rand(N, 1, 1)] = ignore
    return nn.Conv2d(2, 3, 1).double(), (randn(N, 2, 4, 3), target)


def _signs(*shape):
    return randn(*shape).sign()


PROBLEMS = {
    "classes": lambda: (mlp(), classes()),
    "log classes": lambda: (nn.Sequential(mlp(), nn.LogSoftmax(1)), classes()),
    "some ignored": lambda: (mlp(), (randn(N, 5), torch.randint(3, (N,)).where(torch.arange(N) % 11 < 5, -100))),
    "tokens": lambda: (ClassesFirst(), padded_tokens()),
    "tokens last": lambda: (mlp(), padded_tokens()),
    "pixels": _pixels,
    "void pixels": partial(_pixels, 255),
    "real": _vectors(lambda: randn(N, 3)),
    "binary": _vectors(lambda: (randn(N, 3) > 0).double()),
    "probabilities": _vectors(lambda: (randn(N, 3) > 0).double(), nn.Sigmoid()),
    "distribution": _vectors(lambda: randn(N, 3).softmax(1), nn.LogSoftmax(1)),
    "signs": _vectors(lambda: _signs(N, 3)),
    "label lists": _vectors(lambda: torch.stack([torch.randperm(3) for _ in range(N)]).where(torch.arange(3) < 2, -1)),
    "with variance": lambda: (mlp(), (randn(N, 5), randn(N, 3), randn(N, 3).exp())),
    "pairs": lambda: (mlp(), (randn(N, 5), randn(N, 3), _signs(N))),
    "ranked": lambda: (mlp(), (randn(N, 5), randn(N, 3), _signs(N, 3))),
    "triplets": lambda: (mlp(), (randn(N, 5), randn(N, 3), randn(N, 3))),
}

# (problem, module, function, keywords)
TORCH = [
    ("classes", nn.CrossEntropyLoss, F.cross_entropy, {}),
    ("classes", nn.CrossEntropyLoss, F.cross_entropy, {"weight": WEIGHT}),
    (
        "classes",
        nn.CrossEntropyLoss,
        F.cross_entropy,
        {"weight": WEIGHT * torch.tensor([0, 1, 1]), "label_smoothing": 0.2},
    ),
    ("classes", nn.CrossEntropyLoss, F.cross_entropy, {"ignore_index": 1}),
    ("tokens", nn.CrossEntropyLoss, F.cross_entropy, {"weight": WEIGHT, "label_smoothing": 0.1}),
    ("void pixels", nn.CrossEntropyLoss, F.cross_entropy, {"weight": WEIGHT, "ignore_index": 255}),
    ("distribution", nn.CrossEntropyLoss, F.cross_entropy, {"weight": WEIGHT}),
    ("log classes", nn.NLLLoss, F.nll_loss, {"weight": WEIGHT, "ignore_index": 0}),
    ("classes", nn.MultiMarginLoss, F.multi_margin_loss, {"weight": WEIGHT, "p": 2}),
    ("real", nn.MSELoss, F.mse_loss, {}),
    ("real", nn.L1Loss, F.l1_loss, {}),
    ("real", nn.SmoothL1Loss, F.smooth_l1_loss, {"beta": 0.5}),
    ("real", nn.HuberLoss, F.huber_loss, {"delta": 0.5}),
    ("binary", nn.PoissonNLLLoss, F.poisson_nll_loss, {"full": True}),
    ("binary", nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, {"weight": WEIGHT, "pos_weight": WEIGHT}),
    ("binary", nn.MultiLabelSoftMarginLoss, F.multilabel_soft_margin_loss, {"weight": WEIGHT}),
    ("probabilities", nn.BCELoss, F.binary_cross_entropy, {"weight": WEIGHT}),
    ("distribution", nn.KLDivLoss, F.kl_div, {"reduction": "batchmean"}),
    ("signs", nn.SoftMarginLoss, F.soft_margin_loss, {}),
    ("signs", nn.HingeEmbeddingLoss, F.hinge_embedding_loss, {"margin": 0.5}),
    ("label lists", nn.MultiLabelMarginLoss, F.multilabel_margin_loss, {}),
    ("with variance", nn.GaussianNLLLoss, F.gaussian_nll_loss, {"full": True}),
    ("pairs", nn.CosineEmbeddingLoss, F.cosine_embedding_loss, {"margin": 0.1}),
    ("ranked", nn.MarginRankingLoss, F.margin_ranking_loss, {"margin": 0.1}),
    ("triplets", nn.TripletMarginLoss, F.triplet_margin_loss, {"swap": True}),
    ("triplets", nn.TripletMarginWithDistanceLoss, F.triplet_margin_with_distance_loss, {"margin": 2.0}),
]

CASES = {}
for index, (problem, module, function, keywords) in enumerate(TORCH):
    CASES[f"{module.__name__}-{index}"] = problem, module(**keywords), EXACT
    CASES[f"{function.__name__}-{index}"] = problem, partial(function, **keywords), EXACT
    CASES[f"{module.__name__}-{index}-sum"] = problem, module(**{**keywords, "reduction": "sum"}), EXACT

# The …Flat losses and DiceLoss compute in float32.
CASES |= {
    "plain function": ("tokens", F.cross_entropy, EXACT),
    "CrossEntropyLossFlat": ("tokens last", losses.CrossEntropyLossFlat(weight=WEIGHT.float()), EXACT_FLOAT32),
    "CrossEntropyLossFlat pixels": (
        "void pixels",
        losses.CrossEntropyLossFlat(axis=1, ignore_index=255),
        EXACT_FLOAT32,
    ),
    "FocalLoss": ("some ignored", losses.FocalLoss(weight=WEIGHT), EXACT),
    "FocalLossFlat": ("pixels", losses.FocalLossFlat(axis=1), EXACT_FLOAT32),
    "BCEWithLogitsLossFlat": ("binary", losses.BCEWithLogitsLossFlat(), EXACT_FLOAT32),
    "BCELossFlat": ("probabilities", losses.BCELossFlat(), EXACT_FLOAT32),
    "MSELossFlat": ("real", losses.MSELossFlat(), EXACT_FLOAT32),
    "L1LossFlat sum": ("real", losses.L1LossFlat(reduction="sum"), EXACT_FLOAT32),
    "LabelSmoothing": ("classes", losses.LabelSmoothingCrossEntropy(), EXACT),
    "LabelSmoothing weights": ("classes", losses.LabelSmoothingCrossEntropy(weight=WEIGHT), EXACT),
    "LabelSmoothing ignored": ("some ignored", losses.LabelSmoothingCrossEntropy(), EXACT),
    "LabelSmoothing sum": ("some ignored", losses.LabelSmoothingCrossEntropy(reduction="sum"), EXACT),
    "LabelSmoothingFlat": ("tokens last", losses.LabelSmoothingCrossEntropyFlat(), EXACT_FLOAT32),
    "DiceLoss": ("pixels", losses.DiceLoss(), EXACT_FLOAT32),
    "DiceLoss mean": ("pixels", losses.DiceLoss(reduction="mean"), EXACT_FLOAT32),
}


def _token_losses(pred, y):
    return F.cross_entropy(pred, y, reduction="none")


def _dice_per_sample(pred, y):
    scores = [2 * (p * t).sum() / (p.sum() + t.sum()) for p, t in zip(pred, y, strict=True)]
    return 1 - torch.stack(scores).mean()


def _in_place(pred, y):
    loss = F.cross_entropy(pred, y)
    loss *= 0.5
    loss += pred.square().sum() / 100
    return loss


OWN = {
    "wrapped": ("tokens last", lambda pred, y: F.cross_entropy(pred.flatten(0, 1), y.flatten())),
    "mean": ("real", lambda pred, y: (pred - y).abs().pow(1.5).mean()),
    "sum": ("real", lambda pred, y: (pred - y).square().sum() / 4),
    "sum by len": ("real", lambda pred, y: (pred - y).square().sum() / len(y)),
    "sum by two numbers": ("real", lambda pred, y: (pred - y).square().sum() / 2 / len(y)),
    "unseen sum": ("real", lambda pred, y: torch.dot((pred - y).flatten(), (pred - y).flatten()) / 9),
    "masked": ("tokens", lambda pred, y: _token_losses(pred, y).sum() / (y >= 0).sum()),
    "masked, clamped": ("tokens", lambda pred, y: _token_losses(pred, y).sum() / (y >= 0).sum().double().clamp(min=1)),
    "masked by item": ("tokens", lambda pred, y: _token_losses(pred, y).sum() / max((y >= 0).sum().item(), 1e-30)),
    "indexed": ("tokens", lambda pred, y: _token_losses(pred, y)[y >= 0].mean()),
    "two means": ("tokens", lambda pred, y: F.cross_entropy(pred, y, weight=WEIGHT) - 0.3 * pred.tanh().mean() + 1),
    "mean and sum, in place": ("tokens", _in_place),
    "loop over samples": ("probabilities", _dice_per_sample),
    "weighted mse": ("with variance", lambda pred, y, weight: F.mse_loss(pred, y, weight=weight)),
    "weighted l1": ("with variance", lambda pred, y, weight: F.l1_loss(pred, y, weight=weight)),
}
CASES |= {f"own {name}": (problem, loss, EXACT) for name, (problem, loss) in OWN.items()}


def dice_over_batch(pred, y):
    return 1 - 2 * (pred * y).sum() / (pred.sum() + y.sum())


def info_nce(pred, y):
    return F.cross_entropy(pred @ y.T, torch.arange(len(y)))


COUPLED = {
    "dice": ("probabilities", dice_over_batch),
    "info_nce": ("real", info_nce),
    "rmse": ("real", lambda pred, y: F.mse_loss(pred, y).sqrt()),
    "centred": ("real", lambda pred, y: F.mse_loss(pred - pred.mean(0), y)),
}
