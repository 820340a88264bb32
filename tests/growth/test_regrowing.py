"""Growth beside saved files, a second learner, a GAN and a budget."""

import copy
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import Adam, Callback, DataLoader, DataLoaders, ProgressCallback, SaveModelCallback, noop
from fastai.vision.gan import FixedGANSwitcher, GANLearner
from support import Watch, classes, learner, profiled_peak, randn, weights
from torch import nn
from wording import warns

from fastai_accum import AccumulateGradients, GrowNetwork, MicroBatch, Resumable, deepen, widen


class Residual(nn.Sequential):
    def __init__(self, width, hidden=6):
        super().__init__(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))

    def forward(self, x):
        return x + super().forward(x)


def network(outputs=3, hidden=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(Residual(5, hidden)), nn.Linear(5, outputs)).double()


def deeper(model):
    deepen(model[0], len(model[0]) + 1)


def wider(model):
    torch.manual_seed(0)
    widen(model[0][0][0], model[0][0][0].out_features + 2)


GROWTHS = {
    "deeper": lambda: [GrowNetwork(deeper, [2, 5, 10], warmup=2)],
    "two callbacks": lambda: [GrowNetwork(wider, [3, 9]), GrowNetwork(deeper, [1, 5], warmup=2)],
    "on a plateau": lambda: [GrowNetwork(deeper, "plateau", patience=1, min_delta=9, times=2)],
}
DATA = classes(48)


def fresh(name, *cbs):
    return learner(network(), DATA, 4, F.cross_entropy, [AccumulateGradients(16), *GROWTHS[name](), *cbs], opt=Adam)


@pytest.mark.parametrize("name", GROWTHS)
@pytest.mark.parametrize("epoch", [1, pytest.param(2, marks=pytest.mark.long), 3])
def test_start_epoch_needs_no_surgery(name, epoch):
    unbroken, resumed = fresh(name), fresh(name)
    unbroken.fit_one_cycle(5, cbs=SaveModelCallback(every_epoch=True, with_opt=True))
    resumed.load(f"model_{epoch - 1}").fit_one_cycle(5, start_epoch=epoch)
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    assert resumed.grow_network.grown_at == unbroken.grow_network.grown_at


@pytest.mark.parametrize("name", GROWTHS)
def test_resumable_needs_no_surgery(name):
    unbroken, steps = fresh(name), count()

    def crash(_):
        if next(steps) == 8:
            raise RuntimeError("crash")

    unbroken.fit_one_cycle(5)
    with pytest.raises(RuntimeError, match="crash"):
        fresh(name, Resumable("run", every=1), Callback(after_step=crash)).fit_one_cycle(5)
    (resumed := fresh(name, Resumable("run", every=1), Callback(after_step=crash))).fit_one_cycle(5)
    assert torch.equal(weights(resumed.model), weights(unbroken.model)) and next(steps) < 20


def test_a_loaded_growth_is_not_made_again_and_a_foreign_file_grows_nothing():
    first, second = fresh("deeper"), fresh("deeper")
    with warns("growth not reached", 10, 6):
        first.fit(2)
    first.save("grown", with_opt=False)
    learner(network(hidden=9), DATA, 4, F.cross_entropy).save("foreign", with_opt=False)
    with pytest.raises(RuntimeError, match="size mismatch"):
        second.load("foreign", with_opt=False)
    assert len(second.model[0]) == 1 and second.grow_network.grown_at == []
    second.load("grown", with_opt=False).fit(2)
    assert len(second.model[0]) == 4 and second.grow_network.grown_at == [2, 5, 10]


@pytest.mark.parametrize("name", ["deeper", "on a plateau"])
def test_one_callback_grows_each_learner_once(name):
    (grow,), (first, second) = GROWTHS[name](), (learner(network(), DATA, 16, F.cross_entropy) for _ in range(2))
    for each in first, second, first, second:
        each.fit(5, cbs=grow)
    assert len(first.model[0]) > 2 and torch.equal(weights(first.model), weights(second.model))
    third = learner(first.model, DATA, 16, F.cross_entropy)
    third.model = first.model
    third.fit(5, cbs=grow)
    assert len(third.model[0]) == len(second.model[0])


def gan(cbs=(), **options):
    torch.manual_seed(1)
    batches = [(randn(8, 5), randn(8, 5) + 2) for _ in range(8)]
    losses = lambda fake, *_: F.softplus(-fake).mean(), lambda real, fake: (F.softplus(-real) + F.softplus(fake)).mean()
    dls = DataLoaders(DataLoader(batches, bs=None), DataLoader(batches[:1], bs=None))
    learn = GANLearner(dls, network(5), network(1), *losses, cbs=list(cbs), opt_func=Adam, **options)
    learn.remove_cb(ProgressCallback).logger = noop
    return learn


def both_larger(model):
    for each in model.generator, model.critic:
        deeper(each)
        wider(each)


@pytest.mark.parametrize("critic_steps", [1, 3])
@pytest.mark.parametrize("at", [2, 3])
def test_a_gan_grows_with_its_old_layers_held(at, critic_steps):
    def state(learn):
        halves = learn.model.generator, learn.model.critic
        old = [
            part for each in halves for part in (each[1].weight, each[0][0][0].weight[:6], each[0][0][2].weight[:, :6])
        ]
        trains = [[each.requires_grad for each in half.parameters()] for half in halves]
        return (
            torch.cat([each.detach().flatten() for each in old]),
            trains[not learn.gan_trainer.gen_mode],
            trains[learn.gan_trainer.gen_mode],
        )

    watch = Watch("after_pred", state)
    learn = gan([GrowNetwork(both_larger, at, warmup=5), watch], switcher=FixedGANSwitcher(critic_steps))
    learn.fit(2, 1e-2)
    seen = watch.seen
    assert all(torch.equal(each[0], seen[at][0]) for each in seen[at : at + 6])
    assert not any(any(each[2]) for each in seen) and all(all(each[1]) for each in seen[at + 5 :])
    assert not torch.equal(seen[-1][0], seen[at][0])
    assert all(
        each[0][1][2].weight.all() and each[0][0][2].weight.all()
        for each in (learn.model.generator, learn.model.critic)
    )


def test_a_gan_with_one_network_grown_and_split_batches_trains_as_with_whole_ones():
    pair = [
        gan([GrowNetwork(lambda model: deeper(model.generator), 3, warmup=4), *cbs]) for cbs in ([], [MicroBatch(3)])
    ]
    for each in pair:
        each.fit(2, 1e-2)
    torch.testing.assert_close(*(weights(each.model) for each in pair), rtol=0, atol=1e-10)


def large(depth):
    data = randn(64, 50, 5), torch.arange(64) % 3
    model = nn.Sequential(nn.Sequential(Residual(5, 2000)), nn.Flatten(), nn.Linear(250, 3)).double()
    return learner(model, data, 16, F.cross_entropy, [GrowNetwork(lambda model: deepen(model[0], depth), 2)], opt=Adam)


def test_a_run_that_would_outgrow_its_budget_is_told_before_it_starts():
    learn = large(12)
    before, grow = copy.deepcopy(learn.model), learn.grow_network
    with pytest.raises(ValueError, match=r"outgrow the budget.*smallest budget that would"):
        learn.to_budget("8MB")
    learn.remove_cb(grow).to_budget("8MB")
    with pytest.raises(ValueError, match="outgrow the budget"):
        learn.fit(1, cbs=grow)
    assert torch.equal(weights(learn.model), weights(before)) and grow.grown_at == []


def test_a_run_that_grows_within_its_budget_is_exact():
    torch.manual_seed(0)
    ours = large(4)
    torch.manual_seed(0)
    plain = large(4)
    assert profiled_peak(lambda: ours.to_budget("12MB").fit(1, 1e-3)) < 12e6 < profiled_peak(lambda: plain.fit(1, 1e-3))
    assert "once grown" in ours.within_budget.plan.rows
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=1e-10)


def test_a_plan_that_only_the_grown_model_needs_is_used_from_the_start_if_a_fit_cannot_add_it():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Sequential(Residual(5, 2000)), nn.Linear(5, 3)).double()
        return learner(model, classes(8), 2, F.cross_entropy, [GrowNetwork(lambda model: deepen(model[0], 12), 2)])

    ours, plain = build(), build()
    assert "StepInBackward" in ours.to_budget("6.2MB").within_budget.plan.code
    for learn in ours, plain:
        learn.fit(2, 1e-3)
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=1e-10)
