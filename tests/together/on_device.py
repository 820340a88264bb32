"""Tests of an accelerator: `pytest on_device.py --device cuda`, `mps`, or `standin` as `test_devices.py` does.

The reference is plain fastai on the CPU in float64, with the real large batch.
"""

import copy
import warnings
from contextlib import contextmanager
from functools import partial
from itertools import combinations

import keyword_models
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Adam, Callback, CrossEntropyLossFlat, OptimWrapper, accuracy, load_learner
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientClip
from fastcore.basics import defaults
from loss_cases import CASES, COUPLED, PROBLEMS
from pair_cases import OURS, Case
from resuming import noisy_mlp, resumed_pair
from support import (
    ClassesFirst,
    CpuMixedPrecision,
    SkipValidation,
    Watch,
    classes,
    learner,
    mlp,
    padded_tokens,
    randn,
    said,
    weights,
)
from torch import nn
from vision_models import cnn, images
from wording import refuses

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ChunkOutputLayer,
    GradientNoiseScale,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    Resumable,
    RotateLayers,
    TokenNormalize,
    unroll,
    widen,
)
from fastai_accum.measure import meter
from fastai_accum.model import in_place
from fastai_accum.utils.devices import total_memory
from fastai_accum.utils.trials import IN_TRIAL

CLOSE = 1e-4  # float32 against float64, over several updates
FILLINGS = {
    "gathered": (4, lambda: AccumulateGradients(16)),
    "one-pass": (16, lambda: MicroBatch(4)),
    "general": (16, lambda: MicroBatch(4, whole_loss=True)),
}
fillings = pytest.mark.parametrize("bs, filling", FILLINGS.values(), ids=FILLINGS)


@pytest.fixture(scope="module")
def device(request):
    name = request.config.getoption("--device")
    if name == "standin":
        pytest.importorskip("stand_in")
    return torch.device(name, 0)


@pytest.fixture
def stand_in(device):
    "For what only it can be made to do."
    if device.type != "standin":
        pytest.skip("needs the stand-in")
    module = pytest.importorskip("stand_in")
    memory = module.BACKEND.memory
    yield module
    module.BACKEND.memory, module.BACKEND.in_tf32 = memory, set()


@pytest.fixture(autouse=True)
def _in_true_float32(device, monkeypatch):
    monkeypatch.setattr(defaults, "use_cuda", None)  # or fastai moves every batch to the CPU
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


@pytest.fixture
def on_device(device):
    "Like `learner`, in float32 and with the batches on the device."

    def moved(tensor):
        return (tensor.float() if tensor.is_floating_point() else tensor).to(device)

    def make(model, data, bs, loss, cbs=(), **options):
        batches = list(zip(*(moved(tensor).split(bs) for tensor in data), strict=True))
        learn = learner(copy.deepcopy(model).float(), batches, None, loss, cbs, **options)
        learn.dls._device = device
        learn.model.to(device)
        if isinstance(learn.loss_func, nn.Module):
            learn.loss_func.float().to(device)
        return learn

    return make


def error(ours, reference, start):
    expected = weights(reference.model).cpu().double()
    return float((weights(ours.model).cpu().double() - expected).norm() / (expected - weights(start)).norm())


def assert_alike(ours, make_reference, start, tolerance=CLOSE):
    ours.fit_one_cycle(2, 0.02)
    (reference := make_reference()).fit_one_cycle(2, 0.02)
    assert error(ours, reference, start) < tolerance
    assert ours.recorder.values[-1][0] == pytest.approx(reference.recorder.values[-1][0], rel=tolerance)


REFUSED = [{"AccumulateGradients", "MicroBatch"}, {"MicroBatch", "TruncateBPTT"}]
REFUSED += [
    {"StepInBackward", other}
    for other in ("AccumulateGradients", "AccumulateBatchNorm", "TruncateBPTT", "GradientNoiseScale")
]
SETS = [names for count in (1, 2) for names in combinations(OURS, count) if set(names) not in REFUSED]


@pytest.mark.long(one_in=4)
@pytest.mark.parametrize(
    "names, is_general", [(names, False) for names in SETS] + [(names, True) for names in SETS if "MicroBatch" in names]
)
def test_every_callback_and_pair(names, is_general, on_device):
    case = Case(names)
    cbs = [MicroBatch(3, whole_loss=True) if is_general and type(cb) is MicroBatch else cb for cb in case.callbacks(16)]
    ours = on_device(case.model, case.data, 16 // case.batches_per_window, F.mse_loss, cbs)
    assert_alike(ours, lambda: learner(case.start, case.data, 16, F.mse_loss, case.retrace()), case.start)


def test_a_budget_is_for_fastais_default_device_when_the_loaders_name_none(device, monkeypatch):
    for module in "fastai.callback.core", "fastai.learner", "fastai_accum.utils.devices":
        monkeypatch.setattr(f"{module}.default_device", lambda: device)
    model, (x, y) = mlp(), classes(64)
    dl = torch.utils.data.DataLoader(list(zip(x.float(), y, strict=True)), 16)
    ours = learner(copy.deepcopy(model).float(), dl, None, F.cross_entropy)
    del ours.dls._device
    assert ours.to_budget("50%").within_budget.plan.budget == int(total_memory(device) / 2)
    assert ours.model[0].weight.device == device
    assert_alike(ours, lambda: learner(model, (x, y), 16, F.cross_entropy), model)


@fillings
@pytest.mark.parametrize("opt", [Adam, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_resuming_with_the_devices_random_state(opt, bs, filling, on_device, device):
    def build():
        torch.get_device_module(device).set_rng_state(random_state, device)
        return on_device(noisy_mlp(), classes(64), bs, F.cross_entropy, [filling(), Resumable("run", 2)], opt=opt)

    random_state = torch.get_device_module(device).get_rng_state(device)
    unbroken, resumed = resumed_pair(build, stops=[4, 4])
    assert torch.equal(weights(unbroken.model).cpu(), weights(resumed.model).cpu())


@fillings
@pytest.mark.parametrize("name", ["plain function", "own masked", "own mean and sum, in place", "own unseen sum"])
def test_losses_that_are_proved_replayed_or_checked(name, bs, filling, on_device):
    problem, loss, _ = CASES[name]
    model, data = PROBLEMS[problem]()
    assert_alike(on_device(model, data, bs, loss, [filling()]), lambda: learner(model, data, 16, loss), model)


def test_a_coupled_loss_and_samples_that_meet(on_device):
    problem, loss = COUPLED["rmse"]
    model, data = PROBLEMS[problem]()
    model = nn.Sequential(model, nn.Softmax(0), mlp(inputs=3))
    assert_alike(on_device(model, data, 16, loss, [MicroBatch(4)]), lambda: learner(model, data, 16, loss), model)


def tagged_ids(n=32):
    _, y = padded_tokens(n, shortest=1)
    return nn.Sequential(nn.Embedding(9, 5), ClassesFirst()).double(), (torch.randint(1, 9, y.shape) * (y >= 0), y)


@pytest.mark.parametrize("size", [{"size": 4}, {"n_tokens": 12}])
def test_padding_is_cut(size, on_device):
    model, data = tagged_ids()
    ours, lengths = on_device(model, data, 16, F.cross_entropy, [MicroBatch(pad_idx=0, **size)]), set()
    ours.model.register_forward_pre_hook(lambda _, xb: lengths.add(xb[0].shape[1]))
    assert_alike(ours, lambda: learner(model, data, 16, F.cross_entropy), model)
    assert len(lengths) > 2


@fillings
@pytest.mark.parametrize("momentum", [0.1, None])
def test_sliding_batchnorm_trains_as_on_the_cpu(momentum, bs, filling, on_device):
    model, data = cnn(momentum=momentum), images(32)
    ours = on_device(model, data, bs, F.cross_entropy, [filling(), AccumulateBatchNorm()])
    assert_alike(ours, lambda: learner(model, data, bs, F.cross_entropy, [filling(), AccumulateBatchNorm()]), model)


@pytest.mark.parametrize("name", ["causal", "LoRA"])
def test_hf_learner_with_chunks_and_gradients_in_place(name, device, monkeypatch):
    monkeypatch.setitem(in_place.LEAST_BYTES, device.type, 0)
    model, items = keyword_models.task(name, 16)
    batches = [keyword_models.collate(items[start : start + 8]) for start in (0, 8)]
    ours = keyword_models.ours(copy.deepcopy(model).float(), batches, [MicroBatch(2), ChunkOutputLayer()])
    ours.dls.to(device)
    assert_alike(ours, lambda: keyword_models.reference(model, batches), model)
    assert weights(ours.model).device.type == device.type


@fillings
def test_the_learners_methods(bs, filling, on_device, tmp_path):
    model, data = mlp(), classes(32)
    ours = on_device(model, data, bs, F.cross_entropy, [filling(), GradientNoiseScale()], metrics=accuracy)
    reference = learner(model, data, 16, F.cross_entropy, metrics=accuracy)
    assert ours.check_accumulation().exact and ours.memory_report().params == weights(ours.model).nbytes
    assert ours.bs_find() == 32
    ours.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    assert_alike(ours, lambda: reference, model)
    assert list(ours.validate()) == pytest.approx(list(reference.validate()), rel=CLOSE)
    found, expected = (learn.get_preds(dl=learn.dls.valid, reorder=False)[0] for learn in (ours, reference))
    torch.testing.assert_close(found, expected.float())


def test_per_sample_gradients(on_device):
    model, data = mlp(), classes(4)
    found = on_device(model, data, 4, F.cross_entropy).per_sample_grads()
    expected = [
        torch.autograd.grad(F.cross_entropy(model(x), y), model[0].weight)[0] for x, y in zip(*data, strict=True)
    ]
    torch.testing.assert_close(found["0.weight"].cpu(), torch.stack(expected).float())


def test_resuming_and_exporting(on_device, device):
    model, data = cnn(), images(32)
    unbroken, resumed = (
        on_device(model, data, 4, F.cross_entropy, [AccumulateGradients(16), AccumulateBatchNorm()]) for _ in range(2)
    )
    unbroken.fit(2, cbs=Callback(after_epoch=lambda self: self.learn.epoch or self.learn.save("first")))
    resumed.load("first", device=device, weights_only=False).fit(2, start_epoch=1)
    assert error(resumed, unbroken, model) < 1e-6
    resumed.dls.new_empty = partial(getattr, learner(model, data, 4, F.cross_entropy), "dls")
    resumed.export()
    assert torch.equal(weights(load_learner("export.pkl").model), weights(resumed.model).cpu())


def heavy():
    "About 50 kB for each sample."
    return nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 3)).double(), (randn(32, 64, 5), randn(32, 64, 3))


def test_a_budget_splits_and_keeps_the_update(on_device):
    model, data = heavy()
    ours = on_device(model, data, 16, F.mse_loss)
    ours.to_budget(ours.memory_report(forecasts=False).peak // 2)
    assert_alike(ours, lambda: learner(model, data, 16, F.mse_loss), model)
    assert 1 < ours.micro_batch.micro_size <= 8


def test_with_no_budget_the_free_memory_is_one(on_device, stand_in):
    stand_in.BACKEND.memory, (model, data) = 400_000, heavy()
    ours = on_device(model, data, 16, F.mse_loss, [MicroBatch()])
    assert_alike(ours, lambda: learner(model, data, 16, F.mse_loss), model)
    assert 1 < ours.micro_batch.micro_size <= 8 and 1 < ours.bs_find() <= 8


def test_mixup_is_drawn_once_for_the_large_batch(on_device):
    model, data = mlp(), classes(32)
    ours, reference = (
        on_device(model, data, 16, CrossEntropyLossFlat(), [MixUp(), *cbs]) for cbs in ([MicroBatch(4)], [])
    )
    for learn in ours, reference:
        torch.manual_seed(1)
        learn.fit(2)
    assert error(ours, reference, model) < CLOSE


class Autocast(CpuMixedPrecision):
    def before_fit(self):
        super().before_fit()
        self.autocast = torch.autocast(self.learn.dls.device.type, self.dtype)


@fillings
def test_recomputing_runs_under_the_devices_autocast(bs, filling, on_device):
    model, data, seen = ClassesFirst(), padded_tokens(32), set()
    cbs = [filling(), CheckpointActivations("body"), GradientClip(0.1), Autocast(torch.bfloat16)]
    ours = on_device(model, data, bs, F.cross_entropy, cbs)
    ours.model.body[0].register_forward_hook(lambda *call: None if IN_TRIAL.get() else seen.add(call[2].dtype))
    assert_alike(ours, lambda: learner(model, data, 16, F.cross_entropy, [GradientClip(0.1)]), model, 3e-2)
    assert seen == {torch.bfloat16}


# Random numbers in a replay


class Noisy(nn.Module):
    "Takes lengths on the CPU first, as a packed sequence does. Every run notes the mask that it drew."

    def __init__(self, draw):
        super().__init__()
        self.layer, self.draw = nn.Linear(5, 3), draw

    def forward(self, lengths, x):
        mask = self.draw(x)
        if torch.is_grad_enabled() and self.training:
            MASKS.setdefault(tuple(x[:, 0].tolist()), []).append(mask.cpu())
        return self.layer(x * mask).tanh()


class WithLengths(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.noisy = Noisy(draw)

    def forward(self, x):
        return self.noisy(torch.ones(len(x)), x)[None]  # so that a trial must find the samples' axis


MASKS = {}
REPLAYS = {
    "checkpoint": lambda: [AccumulateGradients(8), CheckpointActivations("noisy")],
    "general route": lambda: [MicroBatch(4, whole_loss=True)],
    "both": lambda: [MicroBatch(4, whole_loss=True), CheckpointActivations("noisy")],
    "gathered": lambda: [AccumulateGradients(8)],
}


@pytest.fixture(params=["generator", "recurrent layer", "second device"])
def draw(request, device):
    if request.param == "generator":
        return lambda x: torch.empty_like(x).exponential_()
    if device.type == "cuda" and request.param == "recurrent layer":
        layer = nn.RNN(5, 5, 2, dropout=0.5).to(device).requires_grad_(False)
        return lambda x: layer(x[None])[0][0]
    backend = request.getfixturevalue("stand_in").BACKEND
    if request.param == "recurrent layer":
        return lambda x: backend.recurrent_mask(x.shape)
    return lambda x: torch.empty(x.shape).exponential_(generator=backend.generators[1]).to(device)


@pytest.mark.parametrize("name", REPLAYS)
def test_a_replay_draws_what_the_first_run_drew(name, draw, on_device, monkeypatch):
    def loss(pred, y):
        return F.cross_entropy(pred[0], y) + pred.std()

    x, y = classes(16)
    y[[0, 1, 9]] = -100
    ours = on_device(WithLengths(draw), (x, y), 8 if "general" in name or name == "both" else 4, loss, REPLAYS[name]())
    clear = Callback(before_epoch=lambda _: MASKS.clear())  # the first epoch's trials draw for themselves
    monkeypatch.setattr("fastai_accum.utils.snapshot._MOST_ITEMS", 0)  # or the notes would be taken back
    ours.fit(2, cbs=[clear, SkipValidation()])
    assert max(map(len, MASKS.values())) > 1
    assert all(torch.equal(mask, masks[0]) for masks in MASKS.values() for mask in masks)


def test_unroll_with_its_state_on_the_cpu(draw, device):
    def gradient(loop):
        torch.manual_seed(0)
        weight = torch.ones(4, 5, device=device, requires_grad=True)
        loss = loop(
            lambda state, _: (state + 1, (weight * draw(torch.ones_like(weight))).square().sum()), torch.ones(1)
        )
        return torch.autograd.grad(loss, weight)[0].sum() / loss.detach()

    # The loss is a square of the weights, so this ratio is 2 only if backward saw the masks that forward did.
    assert float(gradient(lambda *args: unroll(*args, 6, chunk=2)[0])) == pytest.approx(2)


# Waiting for the device


@contextmanager
def cuda_transfers():
    "CUDA reports an upload as a sync."
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [("sync", each.filename) for each in caught if "synchroniz" in str(each.message)]


@pytest.fixture
def transfers(device, request):
    "Those of a fit's second epoch."
    counting = cuda_transfers if device.type == "cuda" else request.getfixturevalue("stand_in").counting_transfers

    def count(learn):
        context, found = counting(), []
        start = Callback(before_train=lambda self: self.learn.epoch and found.append(context.__enter__()))
        stop = Callback(after_train=lambda self: self.learn.epoch and context.__exit__(None, None, None))
        learn.fit(2, cbs=[start, stop, SkipValidation()])
        return found[0]

    return count


QUIET = {
    "class weights": lambda: (mlp(), classes(32), nn.CrossEntropyLoss(torch.rand(3)), []),
    "ignored targets": lambda: (mlp(), classes(32), CrossEntropyLossFlat(ignore_index=1), [TokenNormalize()]),
    "own loss": lambda: (*PROBLEMS[CASES["own masked"][0]](), CASES["own masked"][1], []),
    "BatchNorm": lambda: (cnn(), images(32), F.cross_entropy, [AccumulateBatchNorm()]),
    "checkpoints": lambda: (mlp(), classes(32), F.cross_entropy, [CheckpointActivations("0")]),
    "noise scale": lambda: (mlp(), classes(32), F.cross_entropy, [GradientNoiseScale()]),
}


@pytest.mark.parametrize("name", QUIET)
@pytest.mark.parametrize("way", FILLINGS)
def test_a_micro_batch_neither_waits_nor_uploads(name, way, on_device, transfers):
    def at(size):
        model, data, loss, cbs = QUIET[name]()
        filling = AccumulateGradients(16) if way == "gathered" else MicroBatch(size, whole_loss=way == "general")
        data = [tensor[:32] for tensor in data]
        return transfers(on_device(model, data, size if way == "gathered" else 16, loss, [filling, *cbs]))

    many, few = at(1), at(4)
    if (name, way) == ("own loss", "one-pass"):  # what a summed loss of the user's divides by is read from each piece
        assert len(many) - len(few) <= 3 * (32 - 8), many
    else:
        assert len(many) == len(few) > 0, many


def test_cutting_padding_uploads_once_for_each_batch(on_device, transfers):
    model, data = tagged_ids()
    many, few = (transfers(on_device(model, data, 16, F.cross_entropy, [MicroBatch(n, pad_idx=0)])) for n in (2, 4))
    assert len(many) == len(few), many


def test_a_window_in_tokens_waits_once_for_each_micro_batch(on_device, transfers):
    model, data = tagged_ids()
    many, few = (
        transfers(on_device(model, data, bs, F.cross_entropy, [AccumulateGradients(n_tokens=10_000)])) for bs in (2, 4)
    )
    assert len(many) - len(few) == 16 - 8, many


@pytest.mark.parametrize("exact", [False, True])
def test_a_batchnorm_layer_neither_waits_nor_uploads(exact, on_device, transfers):
    def with_layers(count):
        model = nn.Sequential(*(nn.BatchNorm1d(5, momentum=None) for _ in range(count)), mlp())
        cbs = [MicroBatch(4), AccumulateBatchNorm(exact, **{"max_passes": 2} if exact else {})]
        return said(transfers, on_device(model, classes(32), 16, F.cross_entropy, cbs))[0]

    assert len(with_layers(5)) <= len(with_layers(3))


# State and arithmetic


def test_parked_state_leaves_the_device_and_comes_back_widened(on_device, device):
    def grow(model):
        for block in model:
            widen(block[0], 10, block[2])

    def note(learn):
        state = learn.opt.state
        return {
            (p.requires_grad, each.device.type) for p in state for each in state[p].values() if torch.is_tensor(each)
        }

    model, places = nn.Sequential(*(mlp(5) for _ in range(4))), Watch("before_step", note)
    cbs = [RotateLayers(0.3, layers="?", park=True, seed=0), GrowNetwork(grow, 5, warmup=0), places]
    ours = on_device(model, classes(96), 8, F.cross_entropy, cbs, opt=Adam)
    ours.fit(1)
    assert ours.model[0][0].out_features == 10 and set().union(*places.seen) == {(True, device.type), (False, "cpu")}


class Centred(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        return x - self.share * x.mean(0)


@pytest.mark.parametrize("rounded", ["CONVOLUTIONS", "PRODUCTS"])
def test_tf32_is_rounding_but_hides_no_real_error(rounded, on_device, stand_in):
    def learn(share, **options):
        model[-2] = Centred(share)
        return on_device(model, data, 15, F.cross_entropy, [MicroBatch(3, whole_loss=False, **options)])

    stand_in.BACKEND.in_tf32, model, data = getattr(stand_in, rounded), cnn(nn.Identity), images(30)
    plain, mixed = learn(0).check_accumulation(), learn(0.2, exact=False).check_accumulation()
    assert plain.exact and plain.error > 1e-5 and "TF32" in repr(plain)
    assert not mixed.exact and mixed.error < 3e-2
    with refuses("model needs the whole batch", "affect each other"):
        learn(0.02).fit(1)


def test_tf32_is_no_reason_to_keep_samples_together_or_padding_whole(on_device, stand_in):
    stand_in.BACKEND.in_tf32, (model, data), rows = stand_in.PRODUCTS, tagged_ids(), set()
    ours = on_device(model, data, 16, F.cross_entropy, [MicroBatch(2, pad_idx=0)])
    ours.model.register_forward_pre_hook(lambda _, xb: None if IN_TRIAL.get() else rows.add(xb[0].shape))
    assert_alike(ours, lambda: learner(model, data, 16, F.cross_entropy), model, 5e-3)
    assert max(rows) == (2, 6) and (2, 2) in rows


@pytest.mark.parametrize("name", ["class weights", "ignored targets"])
@pytest.mark.parametrize("way", ["gathered", "split"])
def test_an_update_waits_once_beside_the_recorders_own(name, way, on_device, transfers):
    def at(bs, *filling):
        model, data, loss, cbs = QUIET[name]()
        return transfers(on_device(model, [each[:32] for each in data], bs, loss, [*filling, *cbs * bool(filling)]))

    ours = at(4, AccumulateGradients(16)) if way == "gathered" else at(16, MicroBatch(4))
    assert len(ours) <= len(at(16)) + 2, ours


@pytest.mark.parametrize("pieces", [1, 4])
def test_offloaded_inputs_leave_the_device_and_give_the_same_update(on_device, device, pieces):
    blocks = [nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)) for _ in range(24)]
    model, data = nn.Sequential(*map(IdentityBlock, blocks)).double(), (randn(2, 500, 8), randn(2, 500, 8))
    peaks = []
    for offload in False, True:
        ours = on_device(model, data, 1, F.mse_loss, [CheckpointActivations(IdentityBlock, offload=offload)])
        with meter.measure_memory(device) as usage:
            ours.fit(1)
        peaks.append(usage.peak)
    assert peaks[1] < 0.6 * peaks[0]
    ours = on_device(model, data, 1, F.mse_loss, [CheckpointActivations(offload=True, pieces=pieces)])
    assert_alike(ours, lambda: learner(model, data, 1, F.mse_loss), model)


def test_offloading_is_refused_before_any_update_if_main_memory_is_too_small(on_device, monkeypatch):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)) for _ in range(4)))
    learn = on_device(model, (randn(2, 500, 8), randn(2, 500, 8)), 1, F.mse_loss)
    monkeypatch.setattr("fastai_accum.checkpointing.activations.free_memory", lambda _: 1000)
    with pytest.raises(ValueError, match=r"in main memory, where 1\.0 kB is free"):
        learn.fit(1, cbs=CheckpointActivations(offload=True))
    assert torch.equal(weights(learn.model).cpu(), weights(model))
