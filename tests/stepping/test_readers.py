"""Whatever needs a gradient or an old weight gets it, or stops the fit before a wrong update."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, Adam, Callback, Learner, Optimizer, OptimWrapper, sgd_step
from fastai.callback.training import GradientClip
from support import EXACT, classes, error, learner, profiled_peak, weights
from test_step_in_backward import Net, stepped_error, wide
from torch import nn
from wording import refuses, warns

from fastai_accum import MicroBatch, StepInBackward

pytestmark = pytest.mark.long(one_in=7)


def stepping(*cbs, model=None, **options):
    return learner(model or Net(), classes(), 16, F.cross_entropy, [MicroBatch(4), StepInBackward(), *cbs], **options)


def assert_stops_unharmed(learn, cause):
    start = weights(learn.model)
    with refuses("needs the whole gradient", cause):
        learn.fit(1)
    assert torch.equal(weights(learn.model), start) and all(each.grad is None for each in learn.model.parameters())


class ClipLater(GradientClip):
    def before_step(self):
        if self.epoch:
            super().before_step()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def swallowing(model):
    with contextlib.suppress(Exception):
        clip(model)


USES = {
    "clips": clip,
    "clips by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "logs": lambda model: [each.grad.norm() for each in model.parameters() if each.grad is not None],
    "scales through data": lambda model: model.first.weight.grad.data.mul_(2),
    "drops one": lambda model: setattr(model.first.bias, "grad", None),
    "zeroes": lambda model: model.zero_grad(set_to_none=False),
    "freezes": lambda model: model.first.requires_grad_(False),
    "goes backward": lambda model: model.first.bias.sum().backward(),
    "catches the error": swallowing,
    "decays a weight": lambda model: model.first.weight.data.mul_(0.9),
    "replaces a weight": lambda model: setattr(model.first.weight, "data", model.first.weight.data.clone()),
}


@pytest.mark.parametrize("event", ["after_backward", "before_step"])
@pytest.mark.parametrize("name", USES)
def test_a_callback_is_stopped_before_a_weight_moves(name, event):
    learn = stepping(Callback(**{event: lambda cb: USES[name](cb.learn.model)}))
    assert_stops_unharmed(learn, f"Callback.{event}")


def test_a_subclass_that_starts_later_is_stopped_then():
    ours, plain = stepping(ClipLater(0.01), model=(model := Net())), learner(model, classes(), 16, F.cross_entropy)
    plain.dls = ours.dls
    with refuses("needs the whole gradient", "ClipLater.before_step"):
        ours.fit(2)
    plain.fit(1)
    assert error(ours, plain, model) < EXACT


def test_a_reader_after_the_step_is_stopped_after_one_right_update():
    model, data = Net(), classes(16)
    reader = Callback(after_step=lambda cb: USES["logs"](cb.learn.model))
    ours, plain = (learner(model, data, 16, F.cross_entropy, cbs) for cbs in ([StepInBackward(), reader], []))
    with refuses("needs the whole gradient", "Callback.after_step"):
        ours.fit(2)
    plain.fit(1)
    assert error(ours, plain, model) < EXACT


def test_callbacks_that_need_no_gradient_go_on():
    def after_step(callback):
        learn = callback.learn
        learn.model.to("cpu"), learn.opt.zero_grad(), copy.deepcopy(learn.model), learn.save("latest")
        learn.model.first.weight.data.clamp_(-0.3, 0.3)

    assert stepped_error(Net(), shared=lambda: [Callback(after_step=after_step)]) < EXACT


def test_clipping_that_is_added_in_mid_fit():
    def add(callback):
        callback.learn.add_cbs([GradientClip(0.01)] * (callback.epoch == 1))

    assert stepped_error(Net(), shared=lambda: [Callback(before_epoch=add)]) < EXACT


class ClippedSGD(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1000)
        super().step()


def hook_on(learn):
    learn.opt.opt.register_step_pre_hook(lambda *_: clip(learn.model))


def with_hook(learn):
    learn.create_opt()
    hook_on(learn)


def with_wrapper(learn):
    learn.create_opt()
    learn.opt.step = partial(lambda step: (clip(learn.model), step()), learn.opt.step)


def with_closure(learn):
    learn.opt_func = partial(Optimizer, cbs=[lambda *_, **__: clip(learn.model), sgd_step])


def with_own_step(learn):
    learn.__class__ = type("Clipping", (Learner,), {"_step": lambda self: (clip(self.model), self.opt.step())})


OPTIMIZERS = {
    "hook": (with_hook, "a hook on the optimizer"),
    "late hook": (lambda learn: learn.add_cb(Callback(before_train=lambda _: hook_on(learn))), "a hook on the"),
    "wrapper": (with_wrapper, "a wrapper around"),
    "closure": (with_closure, "this optimizer"),
    "subclass": (lambda learn: setattr(learn, "opt_func", partial(OptimWrapper, opt=ClippedSGD)), "this optimizer"),
    "built": (lambda learn: setattr(learn, "opt", OptimWrapper(learn.model.parameters(), ClippedSGD)), "cannot try"),
    "learner": (with_own_step, "overrides Learner._step"),
}
TORCH_ADAM = partial(OptimWrapper, opt=torch.optim.Adam)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_clipping_in_the_optimizer_is_stopped_too(name):
    change, cause = OPTIMIZERS[name]
    change(learn := stepping(opt=TORCH_ADAM))
    assert_stops_unharmed(learn, cause)


def test_a_torch_optimizer_built_by_hand_with_a_scheduler():
    def fit(learn):
        learn.opt = OptimWrapper(opt=torch.optim.AdamW(learn.model.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(learn.opt.opt, 0.8)
        learn.fit(2, cbs=Callback(after_step=lambda _: scheduler.step()))

    assert stepped_error(Net(), fit=fit) < EXACT


def tight_budget(learn):
    return int(3.5 * weights(learn.model).nbytes)


@pytest.mark.long
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [with_hook, lambda learn: learn.add_cb(ClipLater())], ids=["hook", "subclass"])
def test_the_budget_does_not_choose_it_where_it_cannot_be_sure(change, when):
    learn = wide(opt=Adam if change is not with_hook else TORCH_ADAM)
    start, budget = weights(learn.model), int(tight_budget(learn) * (1.05 if change is with_hook else 1))
    if when == "after":
        assert "StepInBackward" in learn.to_budget(budget).within_budget.plan.code
    change(learn)
    with refuses("nothing fits"):
        learn.fit(1) if when == "after" else learn.to_budget(budget)
    assert torch.equal(weights(learn.model), start)


@pytest.mark.long
def test_the_refusal_says_how_to_have_it_anyway():
    learn, plain = wide(Callback(after_step=lambda _: None), opt=Adam), wide(opt=Adam)
    with pytest.raises(ValueError, match=r"Callback.after_step may use the gradients.*add StepInBackward\(\)"):
        learn.to_budget(tight_budget(learn))
    learn.add_cb(StepInBackward()).to_budget(tight_budget(learn)).fit(1), plain.fit(1)
    assert error(learn, plain, wide().model) < EXACT


class Reading(nn.Module):
    "A block that also multiplies by a later block's weight, without a gradient."

    def __init__(self, block, later, how):
        super().__init__()
        self.block, self.later, self.how = block, [later], how

    def forward(self, x):
        weight = self.later[0].layer.weight
        with torch.no_grad():
            weight = weight.detach() if self.how == "detach" else weight.data if self.how == "data" else weight * 2
        return self.block(x) @ weight


@pytest.mark.parametrize("clipping", [[], [0.05]])
@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("how", ["detach", "data", "no_grad"])
def test_a_weight_waits_for_an_earlier_block_that_reads_it_without_a_gradient(how, size, clipping):
    model = Net(range(4))
    model.blocks[1] = Reading(model.blocks[1], model.blocks[3], how)
    assert stepped_error(model, size, shared=lambda: list(map(GradientClip, clipping))) < EXACT


def test_the_other_weights_do_not_wait_with_it():
    learn = wide(MicroBatch(4), StepInBackward(), opt=SGD)
    learn.model.blocks[0] = Reading(learn.model.blocks[0], learn.model.blocks[15], "detach")
    assert profiled_peak(lambda: learn.fit(1)) < 0.42 * weights(learn.model).nbytes


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_hook_that_reads_an_updated_weight_is_stopped_and_the_advice_works(is_copied):
    class Feedback(Net):
        def forward(self, x):
            weight, hidden = self.blocks[2].layer.weight.detach(), self.first(x)
            weight = weight.clone() if is_copied else weight
            if hidden.requires_grad:
                hidden.register_hook(lambda gradient: gradient @ weight)
            return self.blocks[2](self.blocks[1](hidden))[:, :3]

    if is_copied:
        assert stepped_error(Feedback()) < EXACT
    else:
        with pytest.raises(ValueError, match="A hook reads a weight"), warns("half an update", 8, 14):
            stepping(model=Feedback()).fit(1)
