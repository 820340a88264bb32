import copy
import random
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from fastai.basics import Callback
from fastai.vision.all import Adam, OptimWrapper, SaveModelCallback, create_body, ranger
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT, OPTIMIZERS, RaiseAt, Watch, classes, learner, loader, weights
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from wording import warns

from fastai_accum import AccumulateGradients, MicroBatch, RotateLayers
from fastai_accum.model.blocks import repeated_blocks

TORCH_ADAM = partial(OptimWrapper, opt=torch.optim.Adam)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(5, width), nn.Linear(width, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def stack(widths=(4,) * 8):
    return nn.Sequential(*map(Block, widths), nn.Linear(5, 3)).double()


def active_blocks():
    return Watch(
        "before_step", lambda learn: [i for i, block in enumerate(learn.model[:-1]) if block.up.weight.grad is not None]
    )


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize(
    "bs, filling", [(16, list), (4, lambda: [AccumulateGradients(16)]), (16, lambda: [MicroBatch(5)])]
)
@pytest.mark.parametrize("opt", [partial(Adam, wd=0.0), partial(TORCH_ADAM, betas=(0.9, 0.99), eps=1e-5)])
@pytest.mark.parametrize("park", [False, True])
def test_against_a_plain_loop_with_the_same_draws(park, opt, bs, filling):
    model, data, active = stack(), classes(), active_blocks()
    learn = learner(
        model, data, bs, F.cross_entropy, [RotateLayers(0.25, every=2, park=park), *filling(), active], opt=opt
    )
    learn.fit(6)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters(), 0.05, (0.9, 0.99), 1e-5)
    for (x, y), blocks in zip(list(loader(data, 16)) * 6, active.seen, strict=True):
        trained = [parameter for index in [*blocks, -1] for parameter in plain[index].parameters()]
        for resting in set() if park else set(plain.parameters()) - set(trained):
            optimizer.state.pop(resting, None)
        F.cross_entropy(plain(x), y).backward(inputs=trained)
        optimizer.step()
        plain.zero_grad()
    torch.testing.assert_close(weights(learn.model), weights(plain), rtol=EXACT, atol=EXACT)
    assert active.seen[::2] == active.seen[1::2]
    assert sorted(index for blocks in active.seen[:8:2] for index in blocks) == list(range(8))


@pytest.mark.parametrize("opt", [OPTIMIZERS["sgd"], Adam, TORCH_ADAM, partial(ranger, k=3)])
def test_resting_layers_hold_nothing_and_do_not_move(opt):
    def state(learn):
        states = getattr(learn.opt, "opt", learn.opt).state
        holds = [any(map(torch.is_tensor, states.get(block.up.weight, {}).values())) for block in learn.model[:-1]]
        return [weights(block) for block in learn.model[:-1]], [index for index, held in enumerate(holds) if held]

    active, after = active_blocks(), Watch("after_step", state)
    learner(stack(), classes(), 4, F.cross_entropy, [RotateLayers(0.25), active, after], opt=opt, wd=0.1).fit(2)
    for blocks, (old, _), (new, holding) in zip(active.seen[1:], after.seen, after.seen[1:], strict=False):
        assert [index for index in range(8) if not torch.equal(old[index], new[index])] == blocks == holding


@pytest.mark.long
@settings(max_examples=25)
@given(st.lists(st.integers(4, 12), min_size=4, max_size=8), st.floats(0.3, 1), st.integers(0, 99))
def test_uneven_layers_stay_within_the_fraction_and_all_get_a_turn(widths, fraction, seed):
    active = Watch("before_step", lambda learn: {p for p in learn.model[:-1].parameters() if p.grad is not None})
    learn = learner(stack(widths), classes(12), 1, F.cross_entropy, [RotateLayers(fraction, seed=seed), active])
    learn.fit(1)
    total = len(weights(learn.model[:-1]))
    assert all(sum(p.numel() for p in seen) <= fraction * total + 1e-6 for seen in active.seen)
    assert set().union(*active.seen) == set(learn.model[:-1].parameters())


def test_a_layer_above_the_fraction_warns():
    with warns("layer above fraction"):
        learner(stack([2, 2, 99]), classes(), 16, F.cross_entropy, [RotateLayers(0.25)]).fit(1)


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize(
    "make, name, count",
    [
        (torchvision.models.resnet50, "Bottleneck", 16),
        (
            lambda: nn.Sequential(create_body(torchvision.models.resnet18()), nn.Sequential(nn.Linear(512, 2))),
            "BasicBlock",
            8,
        ),
        (lambda: timm.create_model("vit_tiny_patch16_224"), "Block", 12),
        (lambda: timm.create_model("convnext_atto"), "ConvNeXtBlock", 12),
        (lambda: GPT2LMHeadModel(GPT2Config(n_layer=3, n_embd=8, n_head=2)), "GPT2Block", 3),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), "Linear", 2),
    ],
)
def test_it_finds_the_blocks(make, name, count):
    assert [type(block).__name__ for block in repeated_blocks(make())] == [name] * count


def test_always_ties_and_the_users_freezing():
    model = stack([3] * 5)
    model[-1].weight = model[0].up.weight  # tied to the head
    model[2].up.weight = model[1].up.weight  # tied between two layers
    model[3].up.requires_grad_(False)
    moving = Watch(
        "before_step", lambda learn: {name for name, p in learn.model.named_parameters() if p.grad is not None}
    )
    learn = learner(model, classes(), 4, F.cross_entropy, [RotateLayers(0.3, layers=Block, always="4.down"), moving])
    learn.fit(1)
    assert set.intersection(*moving.seen) == {"0.up.weight", "4.down.weight", "4.down.bias", "5.bias"}
    assert set.union(*moving.seen) == {name for name, p in model.named_parameters() if p.requires_grad}
    assert all(("1.up.weight" in seen) == ("1.up.bias" in seen or "2.up.bias" in seen) for seen in moving.seen)
    assert not learn.model[3].up.weight.requires_grad


def test_the_draw_is_seeded_and_leaves_the_global_generators_alone():
    def draws(seed):
        active = active_blocks()
        learn = learner(stack(), classes(), [4] * 8 + [5], F.cross_entropy, [RotateLayers(0.25, seed=seed), active])
        states = torch.get_rng_state(), random.getstate()
        learn.fit(1)
        assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
        return active.seen

    assert draws(1) == draws(1) != draws(2)


def test_the_forecast_is_what_is_then_held():
    def held(learn):
        state = [value for each in learn.opt.state.values() for value in each.values()]
        return sum(t.nbytes for t in state + [p.grad for p in learn.model.parameters()] if torch.is_tensor(t))

    watch, rotate = Watch("after_step", held), RotateLayers(0.25)
    learn = learner(stack(), classes(), 4, F.cross_entropy, [watch], opt=Adam)
    forecast = rotate.forecast(learn)
    learn.fit(1)
    learn.fit(1, cbs=rotate)
    assert (forecast.full, forecast.rotated) == (max(watch.seen[:10]), max(watch.seen[10:]))
    assert "activations" in repr(forecast)


def test_resuming_and_interrupting():
    model, data = stack(), classes()
    unbroken, resumed = (
        learner(model, data, 8, F.cross_entropy, [RotateLayers(0.25, every=3, seed=0)], opt=Adam) for _ in range(2)
    )
    unbroken.fit(3, cbs=SaveModelCallback(every_epoch=True, with_opt=True))
    resumed.load("model_0").fit(3, start_epoch=1)
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), rtol=EXACT, atol=EXACT)
    with pytest.raises(KeyboardInterrupt):
        resumed.fit(1, cbs=RaiseAt("after_loss", 2, KeyboardInterrupt))
    assert all(parameter.requires_grad for parameter in resumed.model.parameters())
    assert resumed.check_accumulation().exact


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"fraction": 0}, "above 0"),
        ({"fraction": 25}, "at most 1"),
        ({"every": 0}, "at least 1"),
        ({"layers": "blocks.*"}, "not in the model"),
        ({"always": Block}, "no repeated"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        learner(stack(), classes(), 16, F.cross_entropy, [RotateLayers(**{"fraction": 0.5, **arguments})]).fit(1)


@pytest.mark.parametrize("event", ["before_epoch", "after_step"])
def test_rotation_follows_the_users_freezing_and_thawing(event):
    def change(callback):
        for index, block in enumerate(callback.learn.model):
            block.requires_grad_(index >= [6, 0, 4][callback.learn.epoch])

    watch = Watch(
        "before_step", lambda learn: (learn.epoch, learn.iter, [block[0].weight.requires_grad for block in learn.model])
    )
    model = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5)) for _ in range(8))).double()
    cbs = [RotateLayers(0.5, layers="?", every=2, seed=0), Callback(**{event: change}), watch]
    learner(model, classes(40), 8, F.cross_entropy, cbs).fit(3)
    for epoch, _, trained in (each for each in watch.seen if each[1]):
        assert sum(trained) == [1, 4, 2][epoch] and not any(trained[: [6, 0, 4][epoch]])
