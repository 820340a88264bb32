"""Learners whose saved files are kept in `stored/`. `python stored_files.py FOLDER` writes a new set.

The exports name `deepen` and `KeywordModel` in this module, so they must stay.
"""

import sys
from pathlib import Path

import torch
from fastai.basics import Datasets, ItemGetter, Learner, noop
from fastai.callback.progress import ProgressCallback
from torch import nn

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ChunkOutputLayer,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    RotateLayers,
    TokenNormalize,
    TruncateBPTT,
    convert_batchnorm,
    hf_learner,
)


def block():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh())


def deepen(model):
    model.insert(1, IdentityBlock(block()))


# With the keyword learner below, they hold every class of ours that a file can name.
CALLBACKS = {
    "gathering": lambda: [
        AccumulateGradients(8),
        TokenNormalize(),
        AccumulateBatchNorm(),
        GrowNetwork(deepen, 1, warmup=4),
        RotateLayers(0.5, seed=0),
        TruncateBPTT(2),
    ],
    "splitting": lambda: [MicroBatch(2), CheckpointActivations(), ExplainRetainGraph(), GradientNoiseScale()],
}
INPUTS = torch.linspace(0, 99, 32 * 4 * 3).sin().view(32, 4, 3)
TARGETS = INPUTS.roll(1, -1)


def new_learner(name, path="."):
    torch.manual_seed(0)
    norm = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.BatchNorm2d(1), nn.Flatten(1, 2))
    model = nn.Sequential(block(), block(), block(), norm, nn.Linear(3, 3))
    pairs, parts = list(zip(INPUTS, TARGETS, strict=True)), [range(24), range(24, 32)]
    dls = Datasets(pairs, [[ItemGetter(0)], [ItemGetter(1)]], splits=parts).dataloaders(
        4, shuffle=False, num_workers=0, device="cpu"
    )
    model = convert_batchnorm(model) if name == "splitting" else model
    learn = Learner(dls, model, nn.MSELoss(), cbs=CALLBACKS[name](), path=path, model_dir=".")
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


class KeywordModel(nn.Module):
    "Called as Hugging Face's models are. It stands in for them, so that the files do not hang on their release."

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 3), nn.Linear(3, 40)
        self.norms = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4))
        self.norms[0](INPUTS)  # it comes with trained statistics, and the other does not

    def forward(self, input_ids, labels):
        logits = self.head(self.norms(self.embed(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


IDS = (20 + 19 * INPUTS[..., 0]).long()
KEYWORD_BATCHES = [{"input_ids": ids, "labels": ids.roll(1, 1)} for ids in IDS.split(8)]


def keyword_learner(path="."):
    torch.manual_seed(0)
    cbs = [MicroBatch(2), ChunkOutputLayer("head"), AccumulateBatchNorm(freeze=True)]
    learn = hf_learner(KeywordModel(), KEYWORD_BATCHES, KEYWORD_BATCHES, cbs=cbs, path=path, model_dir=".")
    learn.logger = noop
    return learn.remove_cb(ProgressCallback).to_budget("10MB")


def budget_learner(path="."):
    "Its budget needs a smaller micro-batch and checkpoints. Up to 0.4.0 the plan also had AccumulateBatchNorm."
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh(), nn.Conv1d(4, 4, 1), nn.Tanh()) for _ in range(12)]
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Upsample(6000), *blocks, nn.AdaptiveAvgPool1d(3))
    learn = Learner(new_learner("gathering").dls, model, nn.MSELoss(), path=path, model_dir=".")
    learn.logger = noop
    return learn.remove_cb(ProgressCallback).to_budget("2.5MB")


def write(folder):
    learn = keyword_learner(folder)
    learn.fit(1, 0.01)
    learn.save("keywords")
    learn.export("keywords.pkl")
    torch.save(torch.tensor(learn.validate()[0]), Path(folder) / "keywords_loss.pt")
    for name in [*CALLBACKS, "budget"]:
        learn = budget_learner(folder) if name == "budget" else new_learner(name, folder)
        learn.fit(1, 0.01)
        learn.save(name)
        learn.export(f"{name}.pkl")
        torch.save(learn.model.eval()(INPUTS).detach(), Path(folder) / f"{name}_outputs.pt")


if __name__ == "__main__":
    import stored_files  # so that the exports name this module, and not __main__

    Path(sys.argv[1]).mkdir(exist_ok=True)
    stored_files.write(sys.argv[1])
