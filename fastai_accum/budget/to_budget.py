"""One line that fits a learner into the memory you name"""

from collections.abc import Hashable
from dataclasses import replace
from typing import cast

from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastai.torch_core import rank_distrib
from fastcore.basics import patch

from fastai_accum.budget.advice import refusal
from fastai_accum.budget.choices import BudgetPlan, Plan, plan_of, show_plan
from fastai_accum.budget.ladder import Ladder, may_step_in_backward, sets_size, users_callbacks
from fastai_accum.budget.sizing import Limits, sized_by
from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.core.loaders import batch_size
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.core.setup import Setup
from fastai_accum.measure.held import bucket_bytes, usable_memory
from fastai_accum.measure.peaks import unfrozen
from fastai_accum.model.sizing import Sizing
from fastai_accum.model.verdicts import forget_tests
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.stepping.obstacles import possible_readers
from fastai_accum.text.trimming import TokenSizing
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.devices import training_device
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import is_dry_run
from fastai_accum.utils.messages import true_or_false
from fastai_accum.utils.sizes import read_bytes, show_bytes


def _need_of(learn: Learner) -> Hashable:
    "Return a value that changes with anything that a plan is made for."
    users, dl = users_callbacks(learn), learn.dls.train
    is_gan = any(is_a(callback, "GANTrainer") for callback in users)  # it freezes one half or the other
    parameters = [(id(each), each.dtype, is_gan or each.requires_grad) for each in learn.model.parameters()]
    objects = map(id, [*users, dl, learn.opt_func, learn.loss_func])
    return hash((*parameters, *objects, batch_size(dl), bucket_bytes(learn)))


def _refuse_stock_accumulation(learn: Learner) -> None:
    for callback in learn.cbs:
        if isinstance(callback, GradientAccumulation):
            raise ValueError(
                "fastai's GradientAccumulation does not always give the large batch's update, and to_budget can "
                "take its place. Remove it with learn.remove_cb(GradientAccumulation), and give the loaders "
                f"bs={callback.n_acc}. To keep your loaders, add AccumulateGradients({callback.n_acc}) instead."
            )


class WithinBudget(WindowCallback):
    "Keeps the plan of `to_budget`, and makes a new one for a fit that needs something else."

    order = 100  # its sizing takes the place of any other
    _counts_updates, _is_for_budget, _exact = False, True, True
    _stateattrs = ("_plans",)

    def __init__(self, memory: int | None, exact: bool = True) -> None:
        self._memory, self._exact = memory, exact
        self.plan: BudgetPlan | None = None

    def _plan_for(self, learn: Learner, opening: str | None = "") -> Plan | None:
        "Return the plan for `learn` as it is now. If none fits, raise an error with this `opening`, if one is given."
        plans: dict[Hashable, Plan] = vars(self).setdefault("_plans", {})
        _refuse_stock_accumulation(learn)
        known = plans.get(need := _need_of(learn))
        if known and not (known.rung.steps and (possible_readers(learn) or not may_step_in_backward(learn))):
            return known
        own, budget = running(learn, MicroBatch), self._memory or usable_memory(learn)
        ladder = Ladder(learn, min(budget, (own and own._memory) or budget))
        try:
            if choice := ladder.first_that_fits():
                self._plans = dict([*plans.items()][-1:]) | {need: plan_of(ladder, choice, self._exact)}
                return self._plans[need]
            if opening is not None:
                raise ValueError(opening + refusal(ladder))
        finally:
            forget_tests(learn.model)  # they have seen only a few samples
        return None

    def _first_plan(self, learn: Learner) -> None:
        "Plan for `learn`, and for its unfrozen model too, and show the table. If no plan fits, nothing changes."
        plan, rows = cast(Plan, self._plan_for(learn)), {}
        if not is_fully_sharded(learn.model) and (unfreezing := unfrozen(learn)):
            with unfreezing, may_fail():
                later = self._plan_for(learn, opening=None)
                row = f"cbs={later.table.code}, {show_bytes(later.table.peak)}" if later else "will not fit"
                rows = {} if later and later.table.code == plan.table.code else {"once unfrozen": row}
        self._adopt(learn, plan)
        self.plan = replace(plan.table, rows=plan.table.rows | rows)
        if not rank_distrib():
            show_plan(self.plan)

    def _adopt(self, learn: Learner, plan: Plan) -> None:
        learn.remove_cbs([each for each in learn.cbs if getattr(each, "_is_for_budget", False) and each is not self])
        vars(learn).update({callback.name: callback for callback in learn.cbs})  # one of the user's may share a name
        for callback in plan.callbacks:
            vars(callback)["_is_for_budget"] = True
        learn.add_cbs([*plan.callbacks, *[self] * (self not in learn.cbs)])
        self.plan = plan.table

    def _arrange(self, is_fit: bool) -> None:
        learn, before = self.learn, self.plan
        if is_fit and not is_dry_run(learn):
            plan = cast(Plan, self._plan_for(learn))
            if not all(each in learn.cbs for each in plan.callbacks) or (before and before.code != plan.table.code):
                self._adopt(learn, plan)
            if before and (before.code, before.size) != (plan.table.code, plan.table.size) and not rank_distrib():
                print(
                    f"to_budget now uses cbs={plan.table.code}, with a forecast peak of {show_bytes(plan.table.peak)}."
                )
        elif any(isinstance(each, MicroBatch) or sets_size(each) for each in users_callbacks(learn)):  # added since
            learn.remove_cbs([each for each in learn.cbs if isinstance(each, MicroBatch) and each._is_for_budget])

    def _setup(self, is_fit: bool) -> Setup:
        learn, plans = self.learn, vars(self).get("_plans", {})
        if self.plan is None or is_fully_sharded(learn.model):
            return Setup()
        plan, own = plans.get(_need_of(learn)), running(learn, MicroBatch)
        options = {"planned": plan.limits if plan else Limits(self.plan.size), "spare": plan.spare if plan else 1}
        if any(map(sets_size, users_callbacks(learn))):
            options["fixed"] = (
                TokenSizing(own._n_tokens) if own and own._n_tokens else Sizing(own._size if own else None)
            )
        return sized_by(learn, self.plan.budget, dict(plan.loading) if plan else {}, **options)


@patch  # type: ignore[untyped-decorator]
def to_budget(
    self: Learner,
    memory: int | str | None = None,  # Bytes, "8GB", or "50%" of the device's memory; None is what is free, less 15%
    exact: bool = True,  # False allows BatchNorm's statistics to be estimated, if the batch has to be split
) -> Learner:
    "Add the callbacks that keep every fit within `memory`, and show what they are."
    budget = None if memory is None else read_bytes(memory, training_device(self))
    WithinBudget(budget, true_or_false("exact", exact))._first_plan(self)
    return self
