"""Random layouts and models against the reference. Set `RANDOM_MODELS=10000` to draw more."""

import os

import pytest
import torch
from random_models import LAYOUTS, MIXERS, STATEFUL, RandomModel
from real_models import WINDOW
from support import EXACT, said

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.errors import Refusal


@pytest.mark.long(one_in=8)
@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("RANDOM_MODELS", 200))), 1026, 1260}))
def test_a_random_model(seed):
    torch.manual_seed(seed)
    drawn = RandomModel.draw(seed)
    setup, layout = drawn.setup(), LAYOUTS[drawn.layout]
    is_coupled = bool(set(drawn.layers) & {*MIXERS, *STATEFUL})

    def outcome(bs, callback):
        (gap, rows), _ = said(setup.error, bs, callback, validates=False, compares_buffers=bs == WINDOW)
        return gap < EXACT, rows

    try:
        is_exact, _ = outcome(drawn.size, AccumulateGradients(WINDOW))
    except Refusal:  # its batches cannot be joined
        assert is_coupled or drawn.loss == "root" or drawn.has_own_loss or "count of rows" in drawn.layers, str(drawn)
    else:
        # Only the collator could take an irregular batch apart, so the model's test sees less of it.
        assert is_exact or layout.depends_on_padding or (is_coupled and not layout.is_regular), str(drawn)

    is_exact, rows = outcome(WINDOW, MicroBatch(drawn.size))
    assert is_exact and (rows <= max(drawn.size, 2) or not layout.is_regular), str(drawn)
