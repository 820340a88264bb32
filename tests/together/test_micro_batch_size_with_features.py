"""The cases of `budget/test_micro_batch_size.py` that need another feature."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    EXACT,
    OPTIMIZERS,
    ClassesFirst,
    SkipValidation,
    Watch,
    error,
    learner,
    profiled_peak,
    randn,
    trained_pair,
    weights,
)
from test_micro_batch_size import limit
from torch import nn
from vision_models import cnn, images
from wording import refuses

from fastai_accum import AccumulateBatchNorm, MicroBatch


@pytest.mark.parametrize("failing_call", [3, 8])
def test_running_out_in_mid_window_loses_and_repeats_nothing(failing_call):
    model, data = cnn(), images(32)
    ours = learner(model, data, 16, F.cross_entropy, [MicroBatch(), AccumulateBatchNorm(exact=True)])
    reference = learner(model, data, 16, F.cross_entropy)
    calls, failures = limit(ours, 8), iter([True])

    def fail_once(*_):
        if len(calls) == failing_call and next(failures, False):
            raise torch.OutOfMemoryError("out of memory")

    ours.model.register_forward_hook(fail_once)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())


def wide():
    model = ClassesFirst()
    model.body = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).double()
    return model


def sequences(length, n=64):
    return randn(n, length, 5), torch.randint(3, (n, length))


def test_a_budget_holds_by_torchs_own_count_and_is_used():
    model, data = wide(), sequences(100)
    ours, reference = trained_pair(
        model, data, F.cross_entropy, [MicroBatch(memory="3MB")], 64, 64, opt=OPTIMIZERS["adam"]
    )
    assert error(ours, reference, model) < EXACT

    def peak(size):
        learn = learner(model, data, 64, F.cross_entropy, [MicroBatch(size)], opt=OPTIMIZERS["adam"])
        return profiled_peak(lambda: learn.fit(2, cbs=SkipValidation())) + weights(model).nbytes

    size = ours.micro_batch.micro_size
    assert 2e6 < peak(size) <= 3e6  # room is kept for an earlier batch and its prediction, which one batch has not


def test_longer_samples_are_measured_again():
    sizes = Watch("after_batch", lambda learn: learn.micro_batch.micro_size)
    learner(
        wide(), [sequences(50), sequences(200), sequences(50)], None, F.cross_entropy, [MicroBatch(memory="3MB"), sizes]
    ).fit(1)
    assert sizes.seen[0] > 3 * sizes.seen[1] and sizes.seen[2] > sizes.seen[1]


def test_a_budget_below_one_sample():
    learn = learner(wide(), sequences(1000, 4), 4, F.cross_entropy, [MicroBatch(memory="1MB")])
    with refuses("one sample does not fit", "1.0 MB"):
        learn.fit(1)


def test_a_budget_holds_for_text_that_is_longer_than_the_first_batchs():
    ids = torch.randint(1, 500, (64, 128))
    ids[1:32, 8:] = 0
    model, budget = nn.Sequential(nn.Embedding(500, 1024), nn.Linear(1024, 500)), 30e6
    cbs = [MicroBatch(memory=budget, pad_idx=0), SkipValidation()]
    learn = learner(model, (ids, ids), 32, lambda pred, y: F.cross_entropy(pred.mT, y, ignore_index=0), cbs)
    assert 0.5 * budget < weights(model).nbytes + profiled_peak(lambda: learn.fit(1)) <= budget
