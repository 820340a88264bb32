"""The cases of `model/test_in_place.py` that need a feature."""

import torch.nn.functional as F
from support import (
    EXACT,
    Retrace,
    Trained,
    error,
    learner,
)
from test_in_place import Tied, added, matrices, tokens, ways  # noqa: F401

from fastai_accum import CheckpointActivations, RotateLayers


@ways
def test_with_our_checkpoints_and_rotation(way, added):  # noqa: F811
    (cbs, bs), model, data, trained = way(), Tied(), tokens(), Trained()
    cbs += [CheckpointActivations("blocks.?"), RotateLayers(0.5, layers="blocks.?", seed=0), trained]
    (ours := learner(model, data, bs, F.cross_entropy, cbs)).fit(3)
    (reference := learner(model, data, 16, F.cross_entropy, [Retrace(trained)])).fit(3)
    assert error(ours, reference, model) < EXACT and added == matrices(ours)
