"""`deepen` and `widen` on stock models: the outputs stay, the result is stock, and the new weights learn."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from fastai.vision.all import (
    SGD,
    Adam,
    AdaptiveConcatPool2d,
    ConvLayer,
    Flatten,
    Mish,
    ResBlock,
    XResNet,
    create_head,
    noop,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import classes, learner, mlp, randn, weights
from torch import nn
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.resnet import BasicBlock, Bottleneck

from fastai_accum import GrowNetwork, IdentityBlock, MicroBatch, deepen, hf_learner, widen


def pictures(side=32, count=8):
    return randn(count, 3, side, side), torch.arange(count) % 3


def trained(model, data=None):
    "A few updates move the weights and the statistics off their first values, which would hide mistakes."
    learn = learner(model.double(), data or pictures(), 4, F.cross_entropy, opt=Adam)
    learn.fit(1, 1e-3)
    return learn


def outputs(learn, x, training=False):
    torch.manual_seed(0)
    return copy.deepcopy(learn.model).train(training)(x).detach()


def assert_learns(learn, known):
    "Every parameter that is new moves, including all that start at zero."
    new = {name: each.detach().clone() for name, each in learn.model.named_parameters() if each not in known}
    learn.fit(2, 1e-2, wd=0)
    still = [name for name, old in new.items() if torch.equal(learn.model.get_parameter(name), old)]
    assert new and not [name for name in still if "key.bias" not in name]  # the softmax cancels that one


def small_resnet(block, depth):
    return torchvision.models.ResNet(block, [depth, 1, 1, 1], num_classes=3, width_per_group=64)


def timm_resnet(depth, **options):
    return timm.models.ResNet(timm.models.resnet.BasicBlock, [1, depth, 1, 1], 3, channels=(64, 16, 16, 16), **options)


STACKS = {
    "torchvision's ResNet": (lambda n: small_resnet(BasicBlock, n), "layer1"),
    "torchvision's bottlenecks": (lambda n: small_resnet(Bottleneck, n), "layer1"),
    "torchvision's ViT": (
        lambda n: torchvision.models.VisionTransformer(32, 8, n, 2, 16, 32, num_classes=3),
        "encoder.layers",
    ),
    "torchvision's ConvNeXt": (
        lambda n: torchvision.models.ConvNeXt([CNBlockConfig(8, None, n)], num_classes=3),
        "features.1",
    ),
    "timm's ResNet": (timm_resnet, "layer2"),
    "timm's SE-ResNet": (lambda n: timm_resnet(n, block_args={"attn_layer": "se"}), "layer2"),
    "timm's ViT": (
        lambda n: timm.models.VisionTransformer(32, 8, num_classes=3, embed_dim=16, depth=n, num_heads=2),
        "blocks",
    ),
    "timm's ConvNeXt": (
        lambda n: timm.models.ConvNeXt(num_classes=3, depths=(n, 1, 1, 1), dims=(8, 8, 8, 8)),
        "stages.0.blocks",
    ),
    "xresnet": (lambda n: XResNet(ResBlock, 1, [1, n, 1, 1], p=0, n_out=3, widen=0.25), "5"),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_deepened_model_is_stock_and_gives_the_same_outputs(name):
    (build, path), x = STACKS[name], randn(5, 3, 32, 32) + 1
    learn = trained(build(2))
    known, before = set(learn.model.parameters()), [outputs(learn, x, mode) for mode in (False, True)]
    learn.grow(lambda model: deepen(model.get_submodule(path), 5))
    stock = build(5).double()
    stock.load_state_dict(learn.model.state_dict())
    torch.testing.assert_close(stock.eval()(x), before[0], rtol=0, atol=1e-12)
    torch.testing.assert_close(outputs(learn, x, training=True), before[1], rtol=0, atol=1e-12)
    assert_learns(learn, known)


SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
LANGUAGE_MODELS = {
    "Llama": (transformers.LlamaForCausalLM, "model.layers", {}),
    "Qwen2": (transformers.Qwen2ForCausalLM, "model.layers", {"num_key_value_heads": 2}),
    "GPT-2": (transformers.GPT2LMHeadModel, "transformer.h", {"bos_token_id": 0, "eos_token_id": 0}),
    "BERT": (transformers.BertForMaskedLM, "bert.encoder.layer", {}),
}


def language_learner(name):
    kind, _, options = LANGUAGE_MODELS[name]
    torch.manual_seed(0)
    ids = torch.randint(3, 40, (8, 7))
    loader = torch.utils.data.DataLoader([{"input_ids": row, "labels": row} for row in ids], 4)
    learn = hf_learner(kind(kind.config_class(**SIZES, **options)).double(), loader, loader)
    learn.remove_cb(learn.progress).logger = noop
    learn.fit(2, 1e-2)
    return learn, ids


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_deepened_hugging_face_model_reloads_and_generates(name, tmp_path):
    (learn, ids), (kind, path, _) = language_learner(name), LANGUAGE_MODELS[name]
    known, before = set(learn.model.parameters()), learn.model.eval()(ids).logits
    learn.grow(lambda model: deepen(model.get_submodule(path), 5))
    torch.testing.assert_close(learn.model.eval()(ids).logits, before, rtol=0, atol=1e-9)
    assert known < set(learn.model.parameters())
    assert_learns(learn, known)
    learn.model.save_pretrained(tmp_path)
    stock = kind.from_pretrained(tmp_path, dtype=torch.float64)
    assert len(stock.get_submodule(path)) == 5
    torch.testing.assert_close(stock(ids).logits, learn.model.eval()(ids).logits)
    if name != "BERT":
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        cached, plain = learn.model.generate(ids[:1], **options), stock.generate(ids[:1], use_cache=False, **options)
        torch.testing.assert_close(cached.logits, plain.logits)


@pytest.mark.parametrize("name", ["Qwen2", "BERT"])
def test_a_growth_that_fails_later_leaves_the_configuration_and_the_norms(name):
    (learn, ids), path = language_learner(name), LANGUAGE_MODELS[name][1]
    before, config = learn.model.eval()(ids).logits, learn.model.config.to_dict()
    with pytest.raises(ValueError, match="returned a int"):
        learn.grow(lambda model: deepen(model.get_submodule(path), 4) or 7)
    assert learn.model.config.to_dict() == config and torch.equal(learn.model.eval()(ids).logits, before)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer_is_deepened_in_a_split_fit(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(5, 8), encoder, nn.Flatten(), nn.Linear(32, 3)).double()
    data, found = (randn(16, 4, 5), torch.arange(16) % 3), []
    for cbs in [], [MicroBatch(3)]:
        grow = GrowNetwork(lambda model: deepen(model[1].layers, 3), 2, warmup=1)
        found.append(learner(model, data, 8, F.cross_entropy, [grow, *cbs]))
        found[-1].fit(3)
    assert [type(each) for each in found[1].model[1].layers] == [type(layer)] * 3
    torch.testing.assert_close(*(weights(each.model) for each in found), rtol=0, atol=1e-11)


@pytest.mark.parametrize("block", [lambda: ConvLayer(4, 4), lambda: ResBlock(1, 4, 4, act_cls=Mish)])
def test_a_block_that_cannot_pass_its_input_on_gets_a_gate(block):
    learn = trained(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(block()), create_head(4, 3, [8], ps=0)))
    known, before = set(learn.model.parameters()), outputs(learn, x := randn(3, 3, 9, 9))
    learn.grow(lambda model: deepen(model[1], 3))
    assert [type(each) for each in learn.model[1][1:]] == [IdentityBlock] * 2
    assert torch.equal(outputs(learn, x), before)
    assert_learns(learn, known)


class FirstTwo(nn.Module):
    def __init__(self, averages=False):
        super().__init__()
        self.blocks, self.averages = nn.ModuleList(IdentityBlock(nn.Linear(5, 5)) for _ in range(2)), averages

    def forward(self, x):
        for block in self.blocks if self.averages else self.blocks[:2]:
            x = block(x)
        return x / len(self.blocks) if self.averages else x


@pytest.mark.parametrize(
    "model, grow, cause",
    [
        (FirstTwo, lambda model: deepen(model.blocks, 3), "calls only 2 blocks"),
        (lambda: FirstTwo(averages=True), lambda model: deepen(model.blocks, 3), "would change the model's outputs"),
        (FirstTwo, lambda model: deepen(model.blocks, 2), "at least 3"),
        (FirstTwo, lambda model: deepen(model, 3), "not a FirstTwo"),
        (mlp, lambda model: deepen(model, 4), "keeps the shape.*IdentityBlock"),
    ],
)
def test_what_cannot_be_deepened_leaves_the_learner(model, grow, cause):
    learn = trained(model(), classes(8))
    before = weights(learn.model)
    with pytest.raises(ValueError, match=cause):
        learn.grow(grow)
    assert torch.equal(weights(learn.model), before)
    learn.fit(1)


def test_deepen_outside_a_grow_function_names_the_way():
    with pytest.raises(ValueError, match=r"learn\.grow"):
        deepen(mlp(), 5)


class Wired(nn.Module):
    "Its `layers` are joined by `wiring(x, *layers)`. The first is the one to widen."

    def __init__(self, wiring, *layers):
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, x):
        return self.wiring(x, *self.layers)


def conv(inputs=3, outputs=4):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def pooled(x):
    return x.mean((2, 3))


def chain(*layers):
    return Wired(lambda x, *each: nn.Sequential(*each)(x), *layers)


def shuffled(x):
    return x.roll(1, 1)


WIRINGS = {
    "fastai's pooling": lambda: chain(
        conv(), nn.BatchNorm2d(4), nn.ReLU(), AdaptiveConcatPool2d(), Flatten(), nn.Linear(8, 3)
    ),
    "fastai's head": lambda: chain(conv(), nn.ReLU(inplace=True), create_head(4, 3, [6], ps=0)),
    "flattening": lambda: chain(conv(), nn.ReLU(), nn.AdaptiveMaxPool2d(2), Flatten(), nn.Linear(16, 3)),
    "channels last": lambda: Wired(
        lambda x, a, b: b(F.adaptive_avg_pool2d(a(x), 2).permute(0, 2, 3, 1).flatten(1)), conv(), nn.Linear(16, 3)
    ),
    "concatenation": lambda: Wired(
        lambda x, a, b, c, d: pooled(d(c(torch.cat([x, a(x).relu(), b(x)], 1)))),
        conv(),
        conv(),
        nn.BatchNorm2d(11),
        conv(11, 3),
    ),
    "two readers": lambda: Wired(
        lambda x, a, b, c: pooled(b(h := a(x))) * c(pooled(h)), conv(), conv(4, 3), nn.Linear(4, 3)
    ),
    "residual sums": lambda: chain(
        conv(), nn.ReLU(), BasicBlock(4, 4), ResBlock(1, 4, 4), create_head(4, 3, [6], ps=0)
    ),
    "a layer added to its input": lambda: Wired(
        lambda x, a, b, c: pooled(c((h := a(x)) + b(h.tanh()))), conv(), conv(4), conv(4, 3)
    ),
    "a gated MLP": lambda: Wired(
        lambda x, a, b, c: c(F.silu(a(pooled(x))) * b(pooled(x))), nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 3)
    ),
    "squeeze and excitation": lambda: chain(
        conv(), timm.layers.SEModule(4, rd_channels=4, act_layer=nn.Tanh), create_head(4, 3, [6], ps=0)
    ),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_widen_finds_the_readers_and_the_layout(name):
    learn, x = trained(WIRINGS[name](), pictures(6)), 3 * randn(5, 3, 7, 7)
    before = [outputs(learn, x, mode) for mode in (False, True)]
    learn.grow(lambda model: widen(model.layers[0], 7))
    torch.testing.assert_close([outputs(learn, x, mode) for mode in (False, True)], before, rtol=0, atol=1e-12)
    units = learn.model.layers[0].weight[4:].clone()
    learn.fit(2, 1e-2, wd=0)
    assert len(units) == 3 and not torch.equal(learn.model.layers[0].weight[4:], units)


def test_units_that_are_dead_on_the_batch_keep_their_readers():
    learn = trained(WIRINGS["fastai's pooling"](), pictures(6))
    learn.model.layers[1].bias.data[[0, 2]] = -50
    before = outputs(learn, x := 500 * randn(5, 3, 6, 6))
    learn.grow(lambda model: widen(model.layers[0], 7))
    torch.testing.assert_close(outputs(learn, x), before, rtol=1e-12, atol=0)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.permutations([1, 2, 3]),
    st.integers(0, 2),
    st.integers(1, 4),
    st.lists(st.integers(1, 3), min_size=1, max_size=2),
)
def test_any_order_of_flattening_keeps_the_outputs_and_the_optimizers_state(order, place, units, steps):
    def wiring(x, first, other, last):
        parts = [x, other(x)]
        parts.insert(place, first(x).tanh())
        return last(torch.cat(parts, 1).permute(0, *order).flatten(1))

    data = randn(8, 3, 2, 3), torch.arange(8) % 3
    learn = trained(Wired(wiring, conv(3, units), conv(3, 2), nn.Linear(6 * (units + 5), 3)), data)
    before, state = outputs(learn, data[0]), learn.opt.state[learn.model.layers[2].weight]["grad_avg"]

    def grow(model):
        for step in steps:
            widen(model.layers[0], len(model.layers[0].weight) + step)

    learn.grow(grow)
    torch.testing.assert_close(outputs(learn, data[0]), before, rtol=0, atol=1e-12)
    weight = learn.model.layers[2].weight
    now = learn.opt.state[weight]["grad_avg"]
    assert torch.equal(now[weight != 0], state.flatten()) and not now[weight == 0].any()


def test_a_llamas_mlps_are_widened_and_its_residual_stream_is_not():
    learn, ids = language_learner("Llama")
    before, layers = learn.model.eval()(ids).logits, learn.model.model.layers
    for layer in layers[0].mlp.down_proj, layers[0].self_attn.q_proj:
        with pytest.raises(ValueError, match="cannot keep"):
            learn.grow(lambda _, layer=layer: widen(layer, 32))

    def grow(_):
        for layer in layers:
            widen(layer.mlp.gate_proj, 40)
            widen(layer.mlp.up_proj, 40)

    learn.grow(grow)
    assert layers[1].mlp.down_proj.weight.shape == (16, 40)
    torch.testing.assert_close(learn.model.eval()(ids).logits, before, rtol=0, atol=1e-12)


UNWIDENABLE = {
    "LayerNorm": lambda: Wired(lambda x, a, b, c: c(b(pooled(a(x)))), conv(), nn.LayerNorm(4), nn.Linear(4, 3)),
    "GroupNorm": lambda: chain(conv(), nn.GroupNorm(2, 4, affine=False), create_head(4, 3)),
    "a softmax": lambda: chain(conv(), nn.Softmax(1), create_head(4, 3)),
    "a rotation": lambda: Wired(lambda x, a, b: b(shuffled(pooled(a(x)))), conv(), nn.Linear(4, 3)),
    "halves": lambda: Wired(lambda x, a, b: b(F.glu(pooled(a(x)))), conv(), nn.Linear(2, 3)),
    "a mean into the output": lambda: Wired(
        lambda x, a, b: b(h := pooled(a(x))) * h.mean(1, True), conv(), nn.Linear(4, 3)
    ),
    "a depthwise convolution": lambda: chain(conv(), nn.Conv2d(4, 4, 1, groups=4), create_head(4, 3)),
}


@pytest.mark.parametrize("name", UNWIDENABLE)
def test_widen_refuses_where_the_outputs_cannot_be_kept(name):
    learn, twin = (trained(copy.deepcopy(model), pictures(6)) for model in [UNWIDENABLE[name]()] * 2)
    twin.model.load_state_dict(learn.model.state_dict())
    with pytest.raises(ValueError, match=r"cannot keep|would change"):
        learn.grow(lambda model: widen(model.layers[0], 8))
    assert torch.equal(weights(learn.model), weights(twin.model)) and learn.model.layers[0].out_channels == 4
    learn.fit(1)


def test_named_readers_are_checked_and_need_no_batch_where_the_layout_is_plain():
    learn = trained(mlp(), classes(8))
    with pytest.raises(ValueError, match="does not read"):
        learn.grow(lambda model: widen(model[0], 9, model[0]))
    before = outputs(learn, x := randn(3, 5))
    widen(learn.model[0], 9, learn.model[2])
    torch.testing.assert_close(outputs(learn, x), before)
    model = WIRINGS["fastai's pooling"]()
    with pytest.raises(ValueError, match=r"learn\.grow"):
        widen(model.layers[0], 7, model.layers[1], model.layers[5])


@pytest.mark.parametrize("opt", [SGD, Adam])
def test_old_values_that_have_moved_stay_bit_for_bit_in_the_warm_up(opt):
    learn = learner(WIRINGS["channels last"]().double(), pictures(6), 4, F.cross_entropy, opt=opt, wd=0.1)
    learn.fit(1)
    before = learn.model.layers[1].weight.detach().clone()
    learn.fit(2, cbs=GrowNetwork(lambda model: widen(model.layers[0], 7), 0, warmup=4))
    after = learn.model.layers[1].weight.view(3, 4, 7)
    assert torch.equal(after[..., :4].flatten(1), before) and after[..., 4:].all()


def test_a_layer_of_another_type_that_the_function_has_just_added_is_run_too():
    learn = trained(mlp(), classes(8))
    learn.grow(lambda model: widen(model.append(nn.Linear(3, 3))[2], 5))
    assert learn.model[3].weight.shape == (3, 5) and learn.model[3].weight.dtype == torch.float64
