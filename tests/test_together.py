"""Our callbacks with each other, in mixed precision, compiled, interrupted and exported."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import Datasets, GradientClip, Learner
from hypothesis import given
from hypothesis import strategies as st
from loss_cases import CASES
from support import (
    EXACT,
    OPTIMIZERS,
    ClassesFirst,
    CpuMixedPrecision,
    RaiseAt,
    Watch,
    classes,
    error,
    learner,
    mlp,
    padded_tokens,
    trained_pair,
    weights,
)
from torch import nn

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    RotateLayers,
    TokenNormalize,
)


def block(norm=False):
    return nn.Sequential(nn.Conv1d(4, 4, 1, bias=not norm), nn.BatchNorm1d(4) if norm else nn.Identity(), nn.Tanh())


class Tagger(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(5, 4, 1), *(block(norm) for _ in range(3)), nn.Conv1d(4, 3, 1)).double()

    def forward(self, x):
        return self.body(x.mT)


def deepen(model):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.body.insert(1, IdentityBlock(block()))


TOKEN_LOSSES = [name for name, (problem, _, _) in CASES.items() if problem == "tokens" and "sum" not in name]
# These change the update by design, so the reference has them too, on its real large batches.
SHARED = {
    "grow": lambda: GrowNetwork(deepen, 1, warmup=1),
    "rotate": lambda: RotateLayers(0.7, seed=0),
    "clip": lambda: GradientClip(0.3),
}


@given(st.data(), st.sampled_from(TOKEN_LOSSES), st.sampled_from(list(OPTIMIZERS)), st.booleans(), st.booleans())
def test_any_combination_in_any_order(data, name, opt, norm, split):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    size, batches = draw(st.integers(1, 4)), draw(st.integers(2, 4))
    model, samples = Tagger(norm), padded_tokens(draw(st.integers(5, 20)), shortest=1)
    shared = [SHARED[key] for key in sorted(draw(st.sets(st.sampled_from(list(SHARED)))))]
    extras = draw(
        st.lists(st.sampled_from([CheckpointActivations, ExplainRetainGraph, GradientNoiseScale]), unique=True)
    )
    cbs = [MicroBatch(size) if split else AccumulateGradients(n_batches=batches), *(make() for make in shared + extras)]
    cbs = draw(st.permutations(cbs + [AccumulateBatchNorm(exact=True)] * norm))
    ours = learner(model, samples, size * batches if split else size, CASES[name][1], cbs, opt=OPTIMIZERS[opt])
    reference = learner(
        model, samples, size * batches, CASES[name][1], [make() for make in shared], opt=OPTIMIZERS[opt]
    )
    for learn in ours, reference:
        learn.fit_one_cycle(3, 0.02)
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict(), rtol=1e-8, atol=1e-10)


def everything():
    return [
        AccumulateGradients(8),
        TokenNormalize(),
        AccumulateBatchNorm(),
        CheckpointActivations(),
        ExplainRetainGraph(),
        GradientNoiseScale(),
        GrowNetwork(deepen, 0, warmup=3),
        RotateLayers(0.7),
    ]


EVENTS = [
    "before_epoch",
    "before_train",
    "before_batch",
    "after_pred",
    "after_loss",
    "before_backward",
    "after_backward",
    "before_step",
    "after_step",
    "after_batch",
    "after_train",
    "before_validate",
    "after_validate",
    "after_epoch",
    "after_fit",
]


@pytest.mark.parametrize("event", EVENTS)
def test_an_interrupt_at_any_event_leaves_nothing_behind(event):
    x, y = padded_tokens()
    learn = learner(Tagger(norm=True).float(), (x.float(), y), 4, F.cross_entropy, [CpuMixedPrecision(torch.bfloat16)])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(2, cbs=[*everything(), RaiseAt(event, 1 if event == "after_fit" else 2, KeyboardInterrupt)])
    assert "_with_events" not in vars(learn) and not torch.is_autocast_enabled("cpu")
    for module in learn.model.modules():
        assert not type(module).__name__.startswith("Accum") and not {"forward", "_statistics"} & vars(module).keys()
        assert not module._forward_hooks and not module._forward_pre_hooks
    for parameter in learn.model.parameters():
        assert parameter.requires_grad and not parameter._backward_hooks
        assert parameter.grad is None or not parameter.grad.any()


def test_export_with_every_callback():
    x, y = padded_tokens(32, shortest=1)
    x = x.float()
    dls = Datasets(list(range(32)), [[x.__getitem__], [y.__getitem__]], splits=[range(24), range(24, 32)]).dataloaders(
        4, num_workers=0
    )
    learn = Learner(dls, Tagger(norm=True).float(), nn.CrossEntropyLoss(), cbs=everything())
    learn.fit(2)
    learn.export()
    torch.save((x, y, learn.model(x)), "expected.pt")
    script = f"""
import sys, torch
sys.path[:0] = {sys.path!r}
from fastai.basics import DataLoaders, load_learner
learn, (x, y, expected) = load_learner("export.pkl"), torch.load("expected.pt")
batches = list(zip(x.split(4), y.split(4)))
torch.testing.assert_close(learn.get_preds(dl=batches)[0], expected)
learn.dls = DataLoaders(batches, batches)
learn.fit(1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


FILLINGS = [(4, lambda: AccumulateGradients(16)), (16, lambda: MicroBatch(4))]


@pytest.mark.parametrize("bs, filling", FILLINGS)
@pytest.mark.parametrize("loss", [F.cross_entropy, lambda pred, y: F.cross_entropy(pred, y) + pred.tanh().mean()])
def test_float16_scales_between_windows_and_clips_unscaled(loss, bs, filling):
    model, (x, y) = ClassesFirst().float(), padded_tokens()

    def shared():
        return [CpuMixedPrecision(torch.float16, init_scale=64.0, growth_interval=2), GradientClip(0.1)]

    ours, reference = trained_pair(model, (x.float(), y), loss, [filling()], bs, shared=shared)
    assert error(ours, reference, model) < 5e-3
    assert ours.scaler.get_scale() == reference.scaler.get_scale() == 64 * 2**3
    assert ours.recorder.values[-1][0] == pytest.approx(reference.recorder.values[-1][0], rel=1e-3)


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_an_overflow_skips_its_own_window_only(bs, filling):
    model, (x, y) = mlp().float(), classes(48)
    x = x.float()
    x[21, 0] = 1e6
    kept, precision = [*range(16), *range(32, 48)], lambda: CpuMixedPrecision(torch.float16, init_scale=64.0)
    ours = learner(model, (x, y), bs, F.cross_entropy, [filling(), precision()])
    reference = learner(model, (x[kept], y[kept]), 16, F.cross_entropy, [precision()])
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < 5e-3 and ours.scaler.get_scale() == 32


def test_a_half_precision_sum_over_many_tokens_does_not_overflow():
    x, y = padded_tokens(4, 100_000, shortest=90_000)
    shown = Watch("before_step", lambda learn: float(learn.loss))
    learn = learner(ClassesFirst().half(), (x.half(), y), 1, F.cross_entropy, [AccumulateGradients(4), shown])
    expected = F.cross_entropy(copy.deepcopy(learn.model).double()(x), y).item()
    learn.fit(1)
    assert shown.seen == pytest.approx([expected], rel=2e-3) and weights(learn.model).isfinite().all()


@pytest.mark.parametrize("bs, filling", FILLINGS)
def test_a_compiled_model_trains_alike_without_recompiling(bs, filling):
    torch.compiler.reset()
    model, data, graphs = ClassesFirst(), padded_tokens(32), []
    ours, reference = learner(model, data, bs, F.cross_entropy, [filling()]), learner(model, data, 16, F.cross_entropy)
    ours.model = torch.compile(ours.model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT and len(graphs) <= 2  # training and validation


def test_several_processes_are_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match="Distributed training is not supported"):
        learner(mlp(), classes(), 4, F.cross_entropy, [AccumulateGradients(8)]).fit(1)
