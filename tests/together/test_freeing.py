"""A learner that is dropped gives its model's memory back, however its last fit ended."""

import gc
import weakref
from contextlib import suppress

import pytest
import torch.nn.functional as F
from support import RaiseAt, classes, learner
from torch import nn

from fastai_accum import CheckpointActivations, ChunkOutputLayer, MicroBatch, StepInBackward

CALLBACKS = {
    "general route": lambda: [MicroBatch(2, whole_loss=True)],
    "parts": lambda: [MicroBatch(2, modules="1")],
    "steps": lambda: [MicroBatch(2), StepInBackward()],
    "chunks": lambda: [MicroBatch(2), ChunkOutputLayer(), CheckpointActivations()],
}


@pytest.mark.parametrize("event", [None, "after_pred", "before_backward", "after_step"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_dropped_learner_is_freed(name, event):
    blocks = [nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(nn.Linear(5, 7), *blocks, nn.Linear(7, 3)).double()
    learn = learner(model, classes(24), 6, F.cross_entropy, CALLBACKS[name]())
    learn.dls.valid = []  # which would replace the last training batch's results
    with suppress(KeyboardInterrupt):
        learn.fit(1, cbs=[RaiseAt(event, 2, KeyboardInterrupt)] if event else [])
    trained = weakref.ref(learn.model[1])
    del learn
    gc.collect()
    gc.collect()  # for what the first one's graphs held
    assert trained() is None
