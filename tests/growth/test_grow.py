import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import Adam, OptimWrapper, SaveModelCallback, params, ranger
from support import EXACT, OPTIMIZERS, RaiseAt, Watch, classes, error, learner, loader, mlp, randn, weights
from torch import nn
from vision_models import cnn, images
from wording import warns

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    GrowNetwork,
    IdentityBlock,
    MicroBatch,
    RotateLayers,
    widen,
)

TORCH_ADAM = partial(OptimWrapper, opt=torch.optim.AdamW, weight_decay=0.1)
EVERY_OPTIMIZER = {**OPTIMIZERS, "torch": TORCH_ADAM, "ranger": partial(ranger, k=2)}


def seeded_block(model, width):
    "In float32, like any layer that a user makes."
    with torch.random.fork_rng():
        torch.manual_seed(len(model))
        return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))


def add_below(model):
    model.insert(0, seeded_block(model, 5))


def wrap(model):
    return nn.Sequential(seeded_block(model, 5), *model)


def plain_loop(model, batches, at, warmup, aside=None):
    "fastai's Adam and its weight-decay rules, in plain PyTorch."

    def groups(parameters):
        return [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
        ]

    def step(batch, trained):
        F.cross_entropy(model(batch[0]), batch[1]).backward(inputs=trained)
        optimizer.step()
        model.zero_grad()

    model, new, until = copy.deepcopy(model), [], 0
    optimizer = torch.optim.AdamW(groups(list(model.parameters())), 0.05, (0.9, 0.99), 1e-5, 0.1)
    for update, batch in enumerate(batches):
        if update in at:
            add_below(model)
            new, until = list(model[0].double().parameters()), 0 if aside else update + warmup
            for group in groups(new):
                optimizer.add_param_group(group)
            for extra in (aside * warmup)[:warmup] if aside else []:
                step(extra, new)
        step(batch, new if update < until else list(model.parameters()))
    return model


def assert_close(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=EXACT, atol=EXACT)


FILLINGS = {
    "none": (16, list),
    "gathered": (4, lambda: [AccumulateGradients(16)]),
    "split": (16, lambda: [MicroBatch(5)]),
}


@pytest.mark.long(one_in=7)
@pytest.mark.parametrize("filling", FILLINGS)
@pytest.mark.parametrize("grow", [add_below, wrap])
@pytest.mark.parametrize("at, warmup", [([2], 0), ([0], 2), ([2, 6], 3)])
def test_against_add_param_group(at, warmup, grow, filling):
    model, data, (bs, cbs) = mlp(), classes(), FILLINGS[filling]
    learn = learner(model, data, bs, F.cross_entropy, [GrowNetwork(grow, at, warmup=warmup), *cbs()], opt=Adam, wd=0.1)
    learn.fit(4)
    assert_close(learn.model, plain_loop(model, list(loader(data, 16)) * 4, at, warmup))
    assert all(parameter.requires_grad for parameter in learn.model.parameters())


@pytest.mark.parametrize("filling", FILLINGS)
def test_a_warm_up_on_other_data_uses_up_neither_epoch_nor_schedule(filling):
    model, data, other, (bs, cbs) = mlp(), classes(), classes(32), FILLINGS[filling]

    def grown():
        return learner(
            model,
            data,
            bs,
            F.cross_entropy,
            [*cbs(), GrowNetwork(add_below, 2, warmup=5, dl=loader(other, bs))],
            opt=Adam,
            wd=0.1,
        )

    learn, scheduled, plain = grown(), grown(), learner(model, data, 16, F.cross_entropy, opt=Adam)
    learn.fit(2)
    assert_close(learn.model, plain_loop(model, list(loader(data, 16)) * 2, [2], 5, list(loader(other, 16))))
    for each in scheduled, plain:
        each.fit_one_cycle(2)
    assert scheduled.recorder.lrs == plain.recorder.lrs


def test_growing_by_hand_between_fits():
    model, data = mlp(), classes()
    learn = learner(model, data, 16, F.cross_entropy, opt=Adam, wd=0.1)
    learn.fit(1)
    learn.grow(add_below)
    learn.fit(1)
    assert_close(learn.model, plain_loop(model, list(loader(data, 16)) * 2, [3], 0))


def deepen_and_widen(model):
    widen(model[0], 6, model[1], model[3])
    model.insert(3, IdentityBlock(nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6))))


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("opt", EVERY_OPTIMIZER)
def test_nothing_old_moves_by_a_bit_in_the_warm_up(opt):
    def state(learn):
        layers = learn.model[0], learn.model[1], learn.model[-7], learn.model[-6], learn.model[-2], learn.model[-1]
        corners = [tensor[(slice(4),) * tensor.ndim] for layer in layers for tensor in layer.state_dict().values()]
        return torch.cat([tensor.flatten() for tensor in corners]), learn.model[-1].weight.grad is None

    watch = Watch("after_step", state)
    cbs = [GrowNetwork(deepen_and_widen, 3, warmup=5), AccumulateGradients(16), AccumulateBatchNorm(), watch]
    learn = learner(
        cnn(), images(), 4, F.cross_entropy, cbs, opt=EVERY_OPTIMIZER[opt], wd=None if opt == "torch" else 0.1
    )
    learn.fit(4)
    before, *during, after = watch.seen[2:9]
    assert all(torch.equal(values, before[0]) and no_gradient for values, no_gradient in during)
    assert not torch.equal(after[0], before[0])
    assert learn.model[3].gate != 0 and learn.model[4].weight[:, 4:].abs().min() > 0
    assert learn.model[3].block[1].num_batches_tracked == 9  # once per window: it joined AccumulateBatchNorm
    assert type(learn.model[3].block[1]) is nn.BatchNorm2d


def test_no_backward_work_below_the_lowest_trained_layer():
    watch = Watch("after_pred", lambda learn: learn.model[:3](learn.x).requires_grad)
    grow = GrowNetwork(lambda model: model.append(seeded_block(model, 3)), 1, warmup=1)
    learner(mlp(), classes(), 16, F.cross_entropy, [grow, watch]).fit(1)
    assert watch.seen == [True, False, True]


@pytest.mark.parametrize("opt", [Adam, TORCH_ADAM])
def test_widening_keeps_outputs_and_optimizer_state(opt):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 5), nn.Tanh(), nn.Linear(5, 3)
    )
    x, y = images()
    learn = learner(model.double(), (x, y), 16, F.cross_entropy, opt=opt)
    learn.fit(1)
    states = getattr(learn.opt, "opt", learn.opt).state
    outputs, old = learn.model(x), copy.deepcopy(states[learn.model[4].weight])

    def grow(model):
        widen(model[0], 4, model[1], model[4])
        widen(model[4], 7, model[6])
        widen(model[6], 5)

    learn.grow(grow)
    torch.testing.assert_close(learn.model(x)[:, :3], outputs, rtol=0, atol=1e-13)
    assert F.cross_entropy(learn.model(x), y) < F.cross_entropy(outputs, y) + 0.04
    states = getattr(learn.opt, "opt", learn.opt).state
    for name, value in states[learn.model[4].weight].items():
        assert torch.equal(value[:5, :48], old[name]) and not value[5:].any() if name != "step" else value == 3
    assert set(states) == set(learn.model.parameters())
    new_units = learn.model[0].weight[3].clone()
    learn.fit(1, wd=0)
    assert not torch.equal(learn.model[0].weight[3], new_units)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ((nn.Linear(2, 4), 4), "at least 5"),
        ((nn.Linear(2, 4), 6, nn.LayerNorm(4)), "cannot keep"),
        ((nn.Conv1d(4, 4, 1, groups=2), 6), "cannot keep"),
        ((nn.Linear(2, 4), 6, nn.Linear(8, 1)), "does not read"),
        ((nn.Linear(2, 4), 6, nn.BatchNorm1d(4)), "also give"),
    ],
)
def test_what_cannot_be_widened(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        widen(*arguments)
    assert len(arguments[0].weight) == 4


@pytest.mark.parametrize("opt", [Adam, TORCH_ADAM])
def test_groups_schedules_removals_and_the_users_freezing(opt):
    def replace_head(model):
        model[2] = nn.Linear(8, 3)
        model.append(seeded_block(model, 3))

    rates = Watch("before_step", lambda learn: [hypers["lr"] for hypers in learn.opt.hypers])
    by_layer = lambda model: [params(layer) for layer in model if params(layer)]  # noqa: E731
    learn = learner(mlp(), classes(), 16, F.cross_entropy, opt=opt, splitter=by_layer)
    learn.fit(1)
    learn.freeze()
    frozen, removed = learn.model[0].weight.clone(), learn.model[2].weight
    learn.fit_one_cycle(2, slice(0.01, 0.1), cbs=[GrowNetwork(replace_head, 2, warmup=1), rates])
    assert torch.equal(learn.model[0].weight, frozen) and not learn.model[0].weight.requires_grad
    assert [list(map(id, group)) for group in learn.opt.param_lists] == [
        list(map(id, group)) for group in by_layer(learn.model)
    ]
    assert removed not in getattr(learn.opt, "opt", learn.opt).state
    assert [len(seen) for seen in rates.seen] == [2, 2, 3, 3, 3, 3] and rates.seen[2] != rates.seen[3]


def test_growth_on_a_plateau():
    grow = GrowNetwork(add_below, "plateau", patience=2, times=2)
    learn = learner(mlp(), classes(), 16, F.cross_entropy, [grow])
    learn.fit(12, 0.0)
    assert grow.grown_at == [9, 18] and len(learn.model) == 5
    improving = GrowNetwork(add_below, "plateau")
    learner(mlp(), classes(), 16, F.cross_entropy, [improving]).fit(5, 0.01)
    assert improving.grown_at == []


def test_save_load_and_resume():
    model, data = mlp(), classes()

    def fresh():
        return learner(
            model,
            data,
            4,
            F.cross_entropy,
            [AccumulateGradients(16), GrowNetwork(add_below, [2, 6], warmup=2)],
            opt=Adam,
        )

    unbroken, resumed = fresh(), fresh()
    unbroken.fit_one_cycle(4, cbs=SaveModelCallback(every_epoch=True, with_opt=True))
    resumed.grow(add_below)
    resumed.load("model_1").fit_one_cycle(4, start_epoch=2)
    assert_close(resumed.model, unbroken.model)


def test_lr_find_checks_and_the_best_model():
    grow = GrowNetwork(add_below, 4)
    learn = learner(mlp(), classes(), 16, F.cross_entropy, [grow])
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    assert learn.check_accumulation().exact and grow.grown_at == []
    learn.fit(2, cbs=SaveModelCallback(min_delta=100))
    grown = weights(learn.model)
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    assert grow.grown_at == [4] and torch.equal(weights(learn.model), grown)


def half_done(model):
    widen(model[0], 9, model[2])
    model[2].bias.data.zero_()
    del model[1]
    raise RuntimeError("half done")


@pytest.mark.parametrize(
    "grow, raised, cause",
    [
        (half_done, RuntimeError, "half done"),
        (lambda model: model.append(nn.ReLU()), ValueError, "added no parameter"),
        (lambda model: nn.Linear(5, 3), ValueError, "none of the old"),
        (lambda model: 7, ValueError, "returned a int"),
        (lambda model: model.append(nn.Linear(3, 3)), ValueError, "splitter leaves out the new parameter 3.weight"),
    ],
)
def test_a_failed_growth_leaves_the_learner_as_it_was(grow, raised, cause):
    model, data = mlp(), classes(32)
    learn, plain = (
        learner(model, data, 16, F.cross_entropy, opt=Adam, splitter=lambda m: params(m[:3])) for _ in range(2)
    )
    with pytest.raises(raised, match=cause):
        learn.fit(2, cbs=GrowNetwork(grow, 2))
    learn.fit(1)
    plain.fit(2)
    assert len(learn.model) == 3 and error(learn, plain, model) < EXACT


def test_an_interrupted_warm_up_thaws():
    learn = learner(cnn(), images(), 16, F.cross_entropy, [GrowNetwork(deepen_and_widen, 1, warmup=9)])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=RaiseAt("after_loss", 3, KeyboardInterrupt))
    assert all(p.requires_grad and not p._post_accumulate_grad_hooks for p in learn.model.parameters())
    assert all(module.training for module in learn.model.modules())


def test_at_that_is_never_reached_warns_and_counts_on():
    learn = learner(mlp(), classes(), 16, F.cross_entropy, [GrowNetwork(add_below, 4)])
    with warns("growth not reached", 4, 3):
        learn.fit(1)
    learn.fit(1)
    assert len(learn.model) == 4


def test_new_blocks_join_a_rotation():
    block = lambda: IdentityBlock(nn.Linear(5, 5))  # noqa: E731
    model = nn.Sequential(block(), block(), nn.Linear(5, 3)).double()
    active = Watch("before_step", lambda learn: [each.gate.requires_grad for each in learn.model[:-1]])
    cbs = [
        RotateLayers(0.5),
        GrowNetwork(lambda model: model.insert(0, block()).insert(0, block()), 2, warmup=1),
        active,
    ]
    learn = learner(model, (randn(32, 5), torch.arange(32) % 3), 4, F.cross_entropy, cbs)
    learn.fit(1)
    assert active.seen[2] == [True, True, False, False]
    assert [sum(seen) for seen in active.seen] == [1, 1, 2, 2, 2, 2, 2, 2]
    assert all(parameter.requires_grad for parameter in learn.model.parameters())


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"at": -1}, "at least 0"),
        ({"at": 0.5}, "whole"),
        ({"at": []}, "empty"),
        ({"at": [2, 3], "warmup": 2}, "further apart"),
        ({"at": 1, "dl": []}, "warmup too"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        GrowNetwork(add_below, **arguments)
