"""One sample in pieces gives plain fastai's update, and whatever needs all positions stays whole."""

import copy
import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers
from fastai.vision.all import Callback, ConvLayer, Hook, create_unet_model, resnet18
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT, Watch, error, learner, profiled_peak, randn, weights
from test_budget import figures, peak_of
from torch import nn

from fastai_accum import (
    AccumulateGradients,
    AccumulationWarning,
    CheckpointActivations,
    ChunkOutputLayer,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
)


def mean_square(output, _):
    return (output - 1).square().mean()


def fitted(model, x, cbs=(), bs=1, loss=mean_square, y=None):
    learn = learner(model.double(), (x, torch.zeros(len(x)) if y is None else y), bs, loss, cbs)
    learn.fit(1, 0.01)
    return learn


def in_pieces(model, x, pieces=4, others=(), shared=list, **options):
    "Return the names of the parts that ran in pieces, once the update has proved exact."
    ours = fitted(model, x, [callback := CheckpointActivations(pieces=pieces), *others, *shared()], **options)
    reference = fitted(model, x, shared(), **options)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(list(ours.model.buffers()), list(reference.model.buffers()))
    assert not any("forward" in vars(each) for each in ours.model.modules())
    return callback.plan.in_pieces


class Around(nn.Module):
    "A wide MLP over the channels, with `function` applied in its middle."

    def __init__(self, function=torch.tanh):
        super().__init__()
        self.first, self.function, self.last = nn.Conv1d(2, 16, 1), function, nn.Conv1d(16, 2, 1)

    def forward(self, x):
        return self.last(self.function(self.first(x)).tanh())


CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
LAYERS = {
    "same": lambda n: CONVOLUTIONS[n](4, 4, 3, padding=1),
    "reflected": lambda n: CONVOLUTIONS[n](4, 4, 3, padding=1, padding_mode="replicate"),
    "dilated": lambda n: CONVOLUTIONS[n](4, 4, 3, padding=2, dilation=2),
    "unpadded": lambda n: CONVOLUTIONS[n](4, 4, (3, *[1] * (n - 1))),
    "strided": lambda n: CONVOLUTIONS[n](4, 4, 3, 2, 1),
    "by three": lambda n: CONVOLUTIONS[n](4, 4, 3, 3, 1),
    "circular": lambda n: CONVOLUTIONS[n](4, 4, (3, *[1] * (n - 1)), padding="same", padding_mode="circular"),
    "pooled": lambda n: getattr(nn, f"MaxPool{n}d")(2, ceil_mode=True),
    "enlarged": lambda n: nn.Upsample(scale_factor=2),
    "stretched": lambda n: nn.Upsample(
        scale_factor=2, mode=["linear", "bilinear", "trilinear"][n - 1], align_corners=True
    ),
    "in place": lambda n: nn.ReLU(inplace=True),
    "groups": lambda n: nn.GroupNorm(2, 4),
    "batch": lambda n: getattr(nn, f"BatchNorm{n}d")(4),
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.lists(st.sampled_from(list(LAYERS)), max_size=4), st.integers(60, 140), st.integers(2, 5))
def test_random_stacks_of_convolutions(dims, names, length, pieces):
    torch.manual_seed(0)
    layers = [each for name in names for each in (LAYERS[name](dims), nn.Softplus())]
    model = nn.Sequential(CONVOLUTIONS[dims](2, 4, 1), nn.Tanh(), CONVOLUTIONS[dims](4, 4, 1), nn.SiLU(), *layers)
    in_pieces(model, randn(2, 2, length, *[3] * (dims - 1)), pieces)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolutions_go_in_strips_up_to_the_pooling(dims):
    layers = [each for name in ("same", "strided", "same") for each in (LAYERS[name](dims), nn.GELU())]
    model = nn.Sequential(*layers, getattr(nn, f"AdaptiveAvgPool{dims}d")(1), nn.Flatten(), nn.Linear(4, 3))
    assert in_pieces(model, randn(2, 4, *[3] * (dims - 1), 131)) == ("0 to 5",)


class Rescaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


NEED_ALL = {
    "a mean": lambda x: x - x.mean(-1, keepdim=True),
    "a running sum": lambda x: x.cumsum(-1),
    "the position": lambda x: x + torch.arange(x.shape[-1]) / 50,
    "the length": lambda x: x * x.shape[-1] ** -0.5,
    "a mean that hides NaN": lambda x: x - x.nanmean(-1, keepdim=True),
    "a mirror": lambda x: x + x.flip(-1),
    "the gradient's norm": Rescaled.apply,
}


@pytest.mark.parametrize("name", NEED_ALL)
def test_a_part_that_sees_all_positions_stays_whole(name):
    assert "the whole model" not in in_pieces(Around(NEED_ALL[name]), randn(2, 2, 64))


def test_a_reach_that_dead_units_hide_is_found():
    model = Around(lambda x: x + F.avg_pool1d(F.relu(x - 30), 5, 1, 2))
    x = torch.cat([randn(1, 2, 96), 100 * randn(1, 2, 96)])
    assert in_pieces(model, x) == ("the whole model",)


@pytest.mark.parametrize("noise, is_cut", [(nn.Dropout(), True), (nn.Dropout1d(), False)])
def test_only_a_mask_for_each_number_may_be_drawn_in_pieces(noise, is_cut):
    "The loss is linear in the last bias and weight, so their gradients give it back only if each mask is drawn again."
    model, found = Around(noise), []

    def note(learn):
        found.append((learn.loss, sum((each * each.grad).sum() for each in learn.model.last.parameters())))

    cbs = [callback := CheckpointActivations(pieces=4), Watch("before_step", note)]
    fitted(model, randn(2, 2, 64), cbs, loss=lambda output, _: output.sum())
    torch.testing.assert_close(*map(torch.stack, zip(*found, strict=True)), check_dtype=False)
    assert ("the whole model" in callback.plan.in_pieces) == is_cut


def test_a_layer_that_starts_to_see_all_positions_is_noticed():
    def shared():
        return [Callback(before_batch=lambda own: own.model.function.train(own.training and own.iter > 1))]

    assert in_pieces(Around(nn.BatchNorm1d(16)), randn(4, 2, 64), shared=shared) == ("the whole model",)


def test_a_hook_inside_a_part_sees_the_whole_sample():
    learn = learner(Around().double(), (randn(3, 2, 64), torch.zeros(3)), 1, mean_square)
    late = Watch("after_step", lambda learn: Hook(learn.model.first, lambda *call: seen.append(call[2].shape[-1])))
    seen = []
    learn.fit(1, cbs=[callback := CheckpointActivations(pieces=4), late])
    assert set(seen) == {64} and callback.plan.in_pieces


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(2, 8, 3, 2, 1), nn.GELU(), nn.Conv1d(8, 8, 3, 1, 1), nn.GELU()),
        lambda: Around(lambda x: F.interpolate(F.avg_pool1d(x, 4), x.shape[-1])),  # local only at multiples of 4
        Around,
    ],
)
def test_samples_of_other_lengths(make):
    model, callback = make().double(), CheckpointActivations(pieces=4)
    batches = [(randn(1, 2, length), torch.zeros(1)) for length in (128, 131, 5, 301, 128)]
    ours, reference = (learner(model, batches, None, mean_square, cbs) for cbs in ([callback], []))
    for each in ours, reference:
        each.fit(1)
    assert error(ours, reference, model) < EXACT and callback.plan.in_pieces


@pytest.mark.parametrize("size", [1, 2])
def test_with_micro_batches_and_exact_batchnorm(size):
    model = nn.Sequential(ConvLayer(2, 2, ndim=1), Around(), ConvLayer(2, 2, ndim=1), Around())
    assert in_pieces(model, randn(8, 2, 64), others=[MicroBatch(size)], bs=4) == ("1", "3")


def test_with_accumulation():
    model, x = Around(), randn(8, 2, 64)
    ours = fitted(model, x, [AccumulateGradients(4), CheckpointActivations(pieces=4)])
    assert error(ours, fitted(model, x, bs=4), model) < EXACT and ours.checkpoint_activations.plan.in_pieces


@pytest.mark.long
def test_fastais_u_net():
    model = create_unet_model(resnet18, 2, (70, 70), pretrained=False)
    assert any("layers.11 to" in each for each in in_pieces(model, randn(2, 3, 70, 70)))


class VolumeUNet(nn.Module):
    "A 3D U-Net of two levels, whose `forward` does the pooling and the skip connection itself."

    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = (
            nn.Sequential(nn.Conv3d(inputs, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 4, 3, padding=1), nn.ReLU())
            for inputs in (1, 4, 8)
        )
        self.classes = nn.Conv3d(4, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        enlarged = F.interpolate(self.bottom(F.max_pool3d(skip, 2)), scale_factor=2)
        return self.classes(self.up(torch.cat([enlarged, skip], 1)))


def test_a_3d_u_net_goes_in_strips_as_a_whole():
    torch.manual_seed(0)
    x, y = randn(2, 1, 96, 4, 4), torch.randint(2, (2, 96, 4, 4))
    assert in_pieces(VolumeUNet(), x, loss=F.cross_entropy, y=y) == ("the whole model",)


def llama(depth=2):
    sizes = {"vocab_size": 1000, "hidden_size": 16, "intermediate_size": 256, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=depth, use_cache=False, **sizes))
    for layer in model.modules():
        if hasattr(layer, "variance_epsilon"):  # it computes in float32, where rounding depends on the shape
            layer.__class__, layer.eps, layer.normalized_shape = nn.RMSNorm, 1e-6, (16,)
    return model


def next_token(output, y):
    return F.cross_entropy(output.logits.flatten(0, 1), y.flatten())


def test_a_llamas_mlps_go_in_pieces_and_its_attention_does_not():
    ids = torch.randint(1000, (2, 96))
    found = in_pieces(llama(), ids, others=[ChunkOutputLayer()], loss=next_token, y=ids)
    assert found == ("model.layers.0.mlp", "model.layers.1.mlp")


def test_the_whole_fit_takes_less_memory():
    model, x = nn.Sequential(Around(), nn.AdaptiveAvgPool1d(1)), randn(2, 2, 20_000)
    whole, cut = (profiled_peak(lambda n=n: fitted(model, x, [CheckpointActivations(pieces=n)])) for n in (1, 8))
    assert cut < 0.5 * whole


def long_samples(length, cbs=()):
    torch.manual_seed(0)
    model = nn.Sequential(Around(), nn.AdaptiveAvgPool1d(1)).double()
    return learner(model, (randn(4, 2, length), torch.zeros(4)), 2, mean_square, cbs)


def test_a_budget_takes_pieces_last_and_its_refusal_names_a_size_that_fits():
    ours, reference = long_samples(20_000), long_samples(20_000)
    start, least = copy.deepcopy(ours.model), figures(ours)[0]
    assert peak_of(ours, lambda: ours.to_budget(least).fit(1)) <= least
    reference.fit(1)
    assert "pieces=8" in ours.within_budget.plan.code and error(ours, reference, start) < EXACT
    assert "pieces" not in long_samples(20_000).to_budget(4 * least).within_budget.plan.code
    with pytest.raises(ValueError, match=r"largest activations is .* about (\d+)% as many") as refusal:
        long_samples(20_000).to_budget(least // 2)
    share = int(re.search(r"(\d+)% as many", str(refusal.value))[1])
    long_samples(200 * share).to_budget(least // 2).fit(1)
    assert share > 30


def test_offloading_does_nothing_on_a_cpu():
    model, x = nn.Sequential(Around(), Around(), Around()), randn(2, 2, 64)
    ours, plain = (fitted(model, x, [CheckpointActivations(offload=each)]) for each in (True, False))
    assert torch.equal(weights(ours.model), weights(plain.model))
    assert ours.checkpoint_activations.plan == plain.checkpoint_activations.plan


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"pieces": 0}, "at least 1"),
        ({"offload": "yes"}, "True or False"),
        ({"pieces": 2, "memory": "1GB"}, "to_budget"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        CheckpointActivations(**options)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it does not tell whether a graph may break")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_keeps_its_logits_in_chunks_and_its_blocks_compiled(fullgraph):
    torch.compiler.reset()
    model, ids, seen = llama(1).double(), torch.randint(1000, (3, 600)), []
    ours = learner(
        model,
        (ids, ids),
        1,
        next_token,
        [ChunkOutputLayer(), Watch("after_pred", lambda learn: type(learn.pred.logits))],
    )
    ours.model = torch.compile(
        ours.model, backend=lambda graph, _: seen.append(graph.code) or graph.forward, fullgraph=fullgraph
    )
    with pytest.warns(AccumulationWarning, match="fullgraph") if fullgraph else nullcontext():
        ours.fit(1, 0.01)
    assert error(ours, fitted(model, ids, loss=next_token, y=ids), model) < EXACT
    assert any("silu" in each for each in seen) and (ours.watch.seen[0] is torch.Tensor) == fullgraph


def test_predictions_are_made_in_pieces_too_and_there_batchnorm_allows_it():
    model, x = nn.Sequential(Around(nn.BatchNorm1d(16)), nn.AdaptiveAvgPool1d(1)), randn(2, 2, 20_000)
    ours, reference = fitted(model, x, [CheckpointActivations(pieces=8)]), fitted(model, x)
    torch.testing.assert_close(ours.get_preds()[0], reference.get_preds()[0], rtol=0, atol=1e-12)
    assert profiled_peak(ours.get_preds) < 0.7 * profiled_peak(reference.get_preds)
    assert not any("forward" in vars(each) for each in ours.model.modules())


@pytest.mark.parametrize("is_sequence", [False, True])
def test_a_part_that_grows_a_layer_that_sees_all_positions(is_sequence):
    def grow(model):
        block = IdentityBlock(nn.Softmax(-1))
        model.insert(1, block) if is_sequence else setattr(model, "function", block)

    model, x = Around(nn.Identity()), randn(4, 2, 64)
    model = nn.Sequential(model.first, nn.Tanh(), model.last) if is_sequence else model
    ours, reference = (
        fitted(model, x, [GrowNetwork(grow, 1), *cbs]) for cbs in ([CheckpointActivations(pieces=4)], [])
    )
    torch.testing.assert_close(weights(ours.model), weights(reference.model), rtol=0, atol=1e-13)
    assert ours.checkpoint_activations.plan.in_pieces


def test_a_layer_that_needs_a_contiguous_input():
    model = nn.Sequential(transformers.Conv1D(32, 4), nn.GELU(), transformers.Conv1D(4, 32))
    assert in_pieces(model, randn(4, 64, 4), bs=2) == ("0 to 2",)
