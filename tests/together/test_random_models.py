"""Random layouts and models against the reference. Set `RANDOM_MODELS=10000` to draw more."""

import os

import pytest
import torch
from random_models import LAYOUTS, MIXERS, STATEFUL, RandomModel
from real_models import WINDOW
from support import EXACT, said
from wording import refuses

from fastai_accum import AccumulateGradients, MicroBatch


def split_in_time(batch, size):
    return zip(batch[0].split(size, 1), *(part.split(size) for part in batch[1:]), strict=True)


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("RANDOM_MODELS", 40))), 1026, 1260}))
def test_a_random_model(seed):
    torch.manual_seed(seed)
    drawn = RandomModel.draw(seed)
    setup, layout = drawn.setup(), LAYOUTS[drawn.layout]
    is_coupled = bool(set(drawn.layers) & {*MIXERS, *STATEFUL})

    def outcome(bs, make):
        (gap, rows), messages = said(setup.error, bs, make(), validates=False, compares_buffers=bs == WINDOW)
        return gap < EXACT, rows, messages, setup.learner(bs, make()).check_accumulation()

    is_exact, _, messages, check = outcome(drawn.size, lambda: AccumulateGradients(WINDOW))
    # Only the collator could take an irregular batch apart, so the examination sees less of it.
    assert is_exact or messages or layout.depends_on_padding or (is_coupled and not layout.is_regular), str(drawn)
    assert check.exact == is_exact, f"{drawn}: {check}"
    is_plain = not (is_coupled or drawn.loss == "root" or drawn.has_own_loss)
    assert not (messages and is_plain), str(drawn)

    options = {"split": split_in_time} if drawn.layout == "time first" else {}
    if drawn.has_own_loss and not layout.is_regular:  # its inputs hold the targets, and so disagree in length
        with refuses("parts must be named"):
            setup.trained(WINDOW, MicroBatch(drawn.size))
        options = {"modules": ["embed", "layers", "head"]}
    is_exact, rows, messages, check = outcome(WINDOW, lambda: MicroBatch(drawn.size, **options))
    assert is_exact and check.exact and not messages and rows <= max(drawn.size, 2), str(drawn)
