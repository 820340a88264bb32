"""Tests that both processes of a gloo group run in step. `test_ceiling.py` launches them."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import EXACT, error, learner, randn
from test_budget import peak_of, per_token, sequences, with_batchnorm
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo", timeout=timedelta(seconds=120))
RANK = dist.get_rank()


def pair(model, batches):
    "This process's learner, with half of each batch, and the reference with all of it."
    ours = learner(model, [tuple(each.chunk(2)[RANK] for each in batch) for batch in batches], None, F.cross_entropy)
    ours.model = DistributedDataParallel(ours.model)
    return ours, learner(model, batches, None, F.cross_entropy)


def everyones(value):
    dist.all_gather_object(values := [None, None], value)
    return values


@pytest.mark.parametrize("has_batchnorm", [False, True])
def test_the_smaller_budget_decides_for_both(has_batchnorm):
    model = with_batchnorm(depth=2).model if has_batchnorm else per_token(1)
    batch = (randn(16, 5, 200), torch.randint(3, (16, 200))) if has_batchnorm else sequences(16)
    ours, reference = pair(model, [batch, batch])
    assert peak_of(ours, lambda: ours.to_budget("1GB" if RANK else "1.2MB").fit(1)) <= 1.2e6
    first, second = everyones(ours.within_budget.plan)
    assert (first.code, first.budget) == (second.code, 1.2e6) and first.size
    reference.fit(1)
    assert error(ours, reference, model) < EXACT


def test_both_are_refused_with_the_same_figure():
    ours, _ = pair(per_token(1), [sequences(8, 100 + 300 * RANK)])
    with pytest.raises(ValueError, match="No plan fits") as refusal:
        ours.to_budget("1GB" if RANK else "100kB")
    assert len(set(everyones(str(refusal.value).split(", set by")[0]))) == 1


def test_work_that_grows_on_one_process_is_cut_there():
    model, batches = per_token(2), [sequences(16, 100)] * 2
    ours, reference = pair(model, batches)

    def wasteful(_, inputs):
        if RANK and ours.iter:
            inputs[0].repeat(1, 30, 1)

    ours.iter = 0
    ours.model.module.body[1].register_forward_pre_hook(wasteful)
    assert peak_of(ours, lambda: ours.to_budget("3MB").fit(1)) <= 3e6
    reference.fit(1)
    assert error(ours, reference, model) < EXACT
