"""`AccumulateBatchNorm(freeze=True)`, and the running statistics of `InstanceNorm`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, params
from real_models import RealRows
from support import EXACT, SkipValidation, error, learner, randn
from torch import nn
from vision_models import cnn, images
from wording import refuses, warns

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    MicroBatch,
)

FILLINGS = [
    (4, lambda: AccumulateGradients(16)),
    (16, lambda: MicroBatch(3)),
    (16, lambda: MicroBatch(3, whole_loss=True)),
]
fillings = pytest.mark.parametrize("bs, filling", FILLINGS)


def pretrained():
    "A body with trained statistics but, like many published weights, no count of batches; and a new head."
    layers = cnn()
    model = nn.Sequential(layers[:5], layers[5:])
    model[0](3 * randn(8, 2, 4, 4) + 1)
    for layer in model[0][1], model[0][4]:
        layer.num_batches_tracked.zero_()
    return model


def by_layers(model):
    return list(map(params, model))


def fine_tuner(model, data, bs, cbs):
    return learner(model, data, bs, F.cross_entropy, cbs, splitter=by_layers)


def frozen_by_hand(model, data):
    return fine_tuner(model, data, 16, [Callback(before_train=lambda self: self.learn.model[0].eval())])


def assert_alike(ours, reference, model):
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())
    torch.testing.assert_close(dict(ours.model[0].named_buffers()), dict(model[0].named_buffers()), rtol=0, atol=0)


@pytest.mark.long(one_in=3)
@fillings
def test_the_body_keeps_its_statistics_through_unfreezing_and_later_fits(bs, filling):
    model, data = pretrained(), images(32)
    ours, reference = fine_tuner(model, data, bs, [filling()]), frozen_by_hand(model, data)
    ours.fine_tune(1, 0.05, cbs=AccumulateBatchNorm(exact=True, freeze=True))
    reference.fine_tune(1, 0.05)
    ours.fit(1, cbs=AccumulateBatchNorm(exact=True, freeze=True))
    reference.fit(1)
    assert_alike(ours, reference, model)
    assert ours.model.train()[0][1].training and type(ours.model[0][1]) is nn.BatchNorm2d


@pytest.mark.parametrize("way", ["pickled", "resumed"])
def test_new_layers_stay_new_in_another_process(way):
    model, data = pretrained(), images(32)
    first, second = (
        fine_tuner(model, data, 4, [AccumulateGradients(16), AccumulateBatchNorm(True, freeze=True)]) for _ in range(2)
    )
    first.fit(1)
    if way == "pickled":
        second = pickle.loads(pickle.dumps(first))
        second.fit(1)
    else:
        first.save("first")
        second.load("first").fit(2, start_epoch=1)
    (reference := frozen_by_hand(model, data)).fit(2)
    assert_alike(second, reference, model)


def test_a_dry_run_does_not_decide_what_is_new():
    model, data = pretrained(), images(32)
    untrained = copy.deepcopy(model)
    untrained[0][1].reset_running_stats()
    ours = fine_tuner(untrained, data, 4, [AccumulateGradients(16), AccumulateBatchNorm(True, freeze=True)])
    assert ours.check_accumulation().exact
    ours.model.load_state_dict(model.state_dict())
    for learn in ours, (reference := frozen_by_hand(model, data)):
        learn.fit(1)
    assert_alike(ours, reference, model)


def test_nothing_to_freeze_is_said():
    with warns("nothing to freeze"):
        learner(cnn(), images(16), 4, F.cross_entropy, [MicroBatch(2), AccumulateBatchNorm(freeze=True)]).fit(1)
    with refuses("bad freeze"):
        AccumulateBatchNorm(freeze="body")


@pytest.mark.long(one_in=4)
@fillings
@pytest.mark.parametrize("others", ["alone", "checkpoints", "exact BatchNorm"])
def test_instance_norms_running_statistics_move_once(others, bs, filling):
    model = cnn(nn.InstanceNorm2d, track_running_stats=True, affine=True)
    model[4] = model[1]  # a layer that is called twice moves twice
    model[-2] = model[-2] if others == "exact BatchNorm" else nn.Identity()
    cbs = [filling(), AccumulateBatchNorm(others == "exact BatchNorm")]
    cbs += [CheckpointActivations("1")] * (others == "checkpoints")
    ours = learner(model, images(36), bs, F.cross_entropy, cbs)
    ours.model[3].register_forward_pre_hook(rows := RealRows())
    ours.fit(2, cbs=SkipValidation())  # where torch 2.6 rounds the statistics anew
    assert rows.most <= 4
    reference = learner(model, ours.dls.train.new(bs=16), None, F.cross_entropy)
    reference.fit(2)
    assert error(ours, reference, model) < EXACT
    torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict())
