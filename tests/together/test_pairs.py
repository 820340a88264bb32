"""The pairs of callbacks that the manual lists are refused, and all others give the reference's weights."""

import ast
import importlib
import re
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import fastai
import pytest
import torch
import torch.nn.functional as F
from fastai.callback import all as theirs
from fastai.callback.channelslast import ChannelsLast
from fastai.callback.preds import MCDropoutCallback
from fastai.distributed import ParallelTrainer
from fastai.learner import SkipToEpoch
from fastai.test_utils import VerboseCallback
from fastai.vision import gan
from pair_cases import OURS, Case, WithLogits
from support import EXACT, OPTIMIZERS, CpuMixedPrecision, error, learner, loader, randn
from tagger import block
from torch import nn
from wording import refuses

import fastai_accum

PAGE = Path(__file__).parents[2] / "nbs" / "compatibility.md"
WINDOW = 16


def callbacks_in(cell):
    "Return the callbacks that a cell of the manual's table stands for."
    named = set(re.findall(r"`([A-Z]\w+)`", cell))
    return set(OURS) - named if cell.strip().startswith("all of ours except") else named


def refused_pairs():
    "Return the pairs that the manual lists, each as a set of two names."
    section = PAGE.read_text(encoding="utf-8").split("## What does not combine\n")[1].split("\n## ")[0]
    _, _, *rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    return {frozenset(pair) for these, those, _ in rows for pair in product(callbacks_in(these), callbacks_in(those))}


REFUSED = refused_pairs()
OUR_PAIRS = [(first, second) for index, first in enumerate(OURS) for second in list(OURS)[:index]]


def combine(first, second):
    return {first, second} not in REFUSED


def fastais_callbacks():
    "Return the names of all the callbacks in fastai's source."
    sources = [path.read_text(encoding="utf-8") for path in Path(fastai.__file__).parent.rglob("*.py")]
    classes = [
        node
        for text in sources
        if "Callback" in text
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef)
    ]
    shipped = {"Callback"}
    for _ in range(4):  # generations
        shipped |= {node.name for node in classes if shipped & set(map(ast.unparse, node.bases))}
    return shipped - {"Callback"}


def fit(learn):
    torch.manual_seed(1)
    learn.fit_one_cycle(2, 0.02)


def check(works, ours, make_reference, start, tolerance=EXACT, fit=fit):
    if not works:
        with refuses("callbacks conflict"):
            fit(ours)
        assert all(map(torch.equal, ours.model.parameters(), start.parameters()))
        return
    fit(ours)
    fit(reference := make_reference())
    assert error(ours, reference, start) < tolerance


@pytest.mark.parametrize("first, second", OUR_PAIRS)
def test_with_each_other(first, second):
    case = Case([first, second])
    ours = learner(case.model, case.data, WINDOW // case.batches_per_window, F.mse_loss, case.callbacks(WINDOW))
    works = combine(first, second)
    check(
        works,
        ours,
        lambda: learner(case.start, case.data, WINDOW, F.mse_loss, case.retrace()),
        case.start if works else case.model,
    )


def service(module, name, **attributes):
    "One of fastai's loggers, talking to a mock of its service."
    mocks = ["wandb", "comet_ml", "tensorboard", "torch.utils.tensorboard", "azureml.core.run", "azureml.exceptions"]
    added = {mock: MagicMock(**{"run.step": 0}) for mock in mocks}
    sys.modules.update(added)
    try:
        imported = importlib.import_module(f"fastai.callback.{module}")
    finally:
        for mock in added:
            del sys.modules[mock]
    cls, imported._format_config = getattr(imported, name), print  # which fails on a plain function as the loss
    imported.ignore_exceptions = lambda: suppress(Exception)  # which the newest fastcore has dropped
    if module == "comet":  # its __init__ raises a NameError
        callback = cls.__new__(cls)
        vars(callback).update(attributes)
        return [callback]
    return [cls(**attributes)]


class NonNativeOnTheCpu(theirs.NonNativeMixedPrecision):
    def before_fit(self):
        with patch.object(self.learn, "dls", SimpleNamespace(device=SimpleNamespace(type="cuda"))):
            super().before_fit()


def non_native():
    return [theirs.ModelToHalf(), NonNativeOnTheCpu(dynamic=False, loss_scale=16)]


# Every learner here has the first four.
THEIRS = dict.fromkeys(
    ["TrainEvalCallback", "Recorder", "CastToTensor", "ParamScheduler", "ProgressCallback"], list
) | {
    "ActivationStats": lambda: [theirs.ActivationStats(every=2)],
    "AzureMLCallback": lambda: service("azureml", "AzureMLCallback", azurerun=MagicMock()),
    "BnFreeze": lambda: [theirs.BnFreeze()],
    "ChannelsLast": lambda: [ChannelsLast()],
    "CollectDataCallback": lambda: [theirs.CollectDataCallback()],
    "CometCallback": lambda: service(
        "comet", "CometCallback", project_name="", log_model_weights=False, keep_experiment_running=False
    ),
    "CSVLogger": lambda: [theirs.CSVLogger()],
    "CutMix": lambda: [theirs.CutMix()],
    "EarlyStoppingCallback": lambda: [theirs.EarlyStoppingCallback(min_delta=9)],
    "FetchPredsCallback": lambda: [theirs.FetchPredsCallback()],
    "GatherPredsCallback": list,
    "GradientAccumulation": lambda: [theirs.GradientAccumulation(24)],
    "GradientClip": lambda: [theirs.GradientClip(0.1)],
    "HookCallback": lambda: [theirs.HookCallback()],
    "LRFinder": list,
    "MCDropoutCallback": lambda: [MCDropoutCallback()],
    "MixedPrecision": lambda: [CpuMixedPrecision(torch.float16, init_scale=64.0)],
    "MixHandler": lambda: [theirs.MixHandler()],
    "MixUp": lambda: [theirs.MixUp()],
    "ModelResetter": lambda: [theirs.ModelResetter()],
    "ModelToHalf": non_native,
    "NonNativeMixedPrecision": non_native,
    "ParallelTrainer": lambda: [ParallelTrainer(None)],
    "ReduceLROnPlateau": lambda: [theirs.ReduceLROnPlateau(min_delta=9)],
    "RNNCallback": lambda: [theirs.RNNCallback()],
    "RNNRegularizer": lambda: [theirs.RNNCallback(), theirs.RNNRegularizer(alpha=0.3, beta=0.2)],
    "SaveModelCallback": lambda: [theirs.SaveModelCallback(with_opt=True)],
    "ShortEpochCallback": lambda: [theirs.ShortEpochCallback(0.4)],
    "ShowGraphCallback": lambda: [theirs.ShowGraphCallback()],
    "SkipToEpoch": lambda: [SkipToEpoch(0)],
    "TensorBoardBaseCallback": lambda: service(
        "tensorboard", "TensorBoardCallback", trace_model=False, log_preds=False
    ),
    "TensorBoardCallback": lambda: service("tensorboard", "TensorBoardCallback", trace_model=False, log_preds=False),
    "TensorBoardProjectorCallback": lambda: service("tensorboard", "TensorBoardProjectorCallback"),
    "TerminateOnNaNCallback": lambda: [theirs.TerminateOnNaNCallback()],
    "TrackerCallback": lambda: [theirs.TrackerCallback()],
    "VerboseCallback": lambda: [VerboseCallback()],
    "WandbCallback": lambda: service("wandb", "WandbCallback", log_preds=False),
}
IN_HALF = ("MixedPrecision", "ModelToHalf", "NonNativeMixedPrecision")
IN_FLOAT32 = (*IN_HALF, "MixUp", "CutMix", "RNNRegularizer", "ShowGraphCallback")


def find_then_fit(learn):
    learn.lr_find(num_it=6, stop_div=False, show_plot=False, suggest_funcs=None)
    fit(learn)


def fit_then_predict(learn):
    fit(learn)
    x, _ = map(torch.cat, zip(*learn.dls.valid, strict=True))
    torch.testing.assert_close(learn.get_preds()[0], learn.model(x))


@pytest.mark.long(one_in=9)
@pytest.mark.parametrize("ours_name", OURS)
@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.filterwarnings("ignore:ChunkOutputLayer saves no memory, because std")  # from ActivationStats
def test_with_fastai(name, ours_name):
    case = Case([ours_name], torch.float32 if name in IN_FLOAT32 else torch.float64)
    case.model.is_recurrent, works = name.startswith("RNN"), combine(name, ours_name)

    def make(model, data, bs, cbs):
        for regulariser in cbs:
            if isinstance(regulariser, theirs.RNNRegularizer) and ours_name == "TruncateBPTT":
                regulariser.beta = 0  # it compares neighbouring steps, within a chunk only
        return learner(model, data, bs, F.mse_loss, cbs, progress=name in ("ProgressCallback", "ShowGraphCallback"))

    def make_reference():
        return make(case.start, case.data, WINDOW, [*THEIRS[name](), *case.retrace()])

    ours = make(case.model, case.data, WINDOW // case.batches_per_window, [*case.callbacks(WINDOW), *THEIRS[name]()])
    tolerance = 3e-2 if name in IN_HALF else 1e-4 if name in IN_FLOAT32 else EXACT
    run = {"LRFinder": find_then_fit, "GatherPredsCallback": fit_then_predict}.get(name, fit)
    with patch("fastprogress.fastprogress.ConsoleMasterBar.update_graph", create=True):
        check(works, ours, make_reference, case.start if works else case.model, tolerance, run)


class Network(nn.Module):
    "From (samples, length, 4) to the same shape."

    def __init__(self, case):
        super().__init__()
        self.blocks = nn.Sequential(block(case.norms), block()).double()
        self.head = WithLogits(4) if case.has_logits else nn.Identity()

    def forward(self, x):
        return self.head(self.blocks(x.mT).mT)


def add_block(model):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.generator.blocks.append(block().double())


GANS = {
    "GANTrainer": lambda: {"clip": 0.5, "gen_first": True},
    "FixedGANSwitcher": lambda: {"switcher": gan.FixedGANSwitcher(n_crit=2)},
    "AdaptiveGANSwitcher": lambda: {"switcher": gan.AdaptiveGANSwitcher(critic_thresh=0.0)},
    "GANDiscriminativeLR": lambda: {"cbs": [gan.GANDiscriminativeLR()]},
}


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("ours_name", OURS)
@pytest.mark.parametrize("name", GANS)
def test_with_a_gan(name, ours_name):
    case, data = Case([ours_name]), (randn(56, 4, 4), randn(56, 4, 4))
    start = gan.GANModule(Network(case), Network(case))

    def make(bs, cbs):
        plain, options = learner(start, data, bs, F.mse_loss), GANS[name]()
        options["cbs"] = [*cbs, *options.get("cbs", [])]
        plain.dls.valid = loader(data, WINDOW)  # a GAN validates in training mode
        networks = plain.model.generator, plain.model.critic
        learn = gan.GANLearner(plain.dls, *networks, gan._tk_mean, gan._tk_diff, opt_func=OPTIMIZERS["sgd"], **options)
        learn.logger, learn.metrics = plain.logger, []
        return learn.remove_cb(theirs.ProgressCallback)

    cbs = [fastai_accum.UpdatesPerEpoch(4)] if ours_name == "UpdatesPerEpoch" else case.callbacks(WINDOW)
    grows = ours_name == "GrowNetwork"
    ours = make(WINDOW // case.batches_per_window, [fastai_accum.GrowNetwork(add_block, 0)] if grows else cbs)
    if grows:  # the reference has the block from the start
        add_block(start)
    check(combine(name, ours_name), ours, lambda: make(WINDOW, []), start, fit=lambda learn: learn.fit(2, 0.02))


def test_every_callback_and_every_listed_pair_is_tested():
    exported = {name for name in fastai_accum.__all__ if hasattr(getattr(fastai_accum, name), "run_train")}
    tested = {*THEIRS, *GANS, "DistributedTrainer"}
    assert exported == set(OURS) and fastais_callbacks() == tested
    assert REFUSED.issubset(map(frozenset, [*OUR_PAIRS, *product(tested, OURS)]))
    # This is what `on_every_process.py` expects, on real processes.
    assert [name for name in OURS if not combine("DistributedTrainer", name)] == ["StepInBackward"]
