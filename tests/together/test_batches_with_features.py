"""The cases of `core/test_batches.py` that need a feature."""

import pytest
from real_models import WINDOW
from support import EXACT, said
from test_batches import graphs, time_first
from wording import refuses

from fastai_accum import MicroBatch


def split_in_time(batch, size):
    return zip(*(part.split(size, 1) for part in batch), strict=True)


def split_graphs(batch, size):
    x, edges, graph, labels = batch
    for start in range(0, len(labels), size):
        is_own = (graph >= start) & (graph < start + size)
        first = int(is_own.nonzero()[0])
        yield x[is_own], edges[:, is_own[edges[0]]] - first, graph[is_own] - start, labels[start : start + size]


@pytest.mark.parametrize("whole_loss", ["auto", True])
@pytest.mark.parametrize(
    "make, split",
    [*((lambda n=n: time_first(n), split_in_time) for n in (11, WINDOW, 2 * WINDOW)), (graphs, split_graphs)],
)
def test_another_layout_is_exact_and_split_takes_it(make, split, whole_loss):
    setup = make()
    assert said(setup.error, WINDOW, MicroBatch(3, whole_loss=whole_loss))[0][0] < EXACT
    assert setup.error(WINDOW, MicroBatch(3, split=split, whole_loss=whole_loss))[0] < EXACT
    assert setup.learner(WINDOW, MicroBatch(3, split=split, whole_loss=whole_loss)).check_accumulation().exact


@pytest.mark.parametrize("options", [{"split": 3}, {"split": split_graphs, "pad_idx": 0}])
def test_a_split_that_cannot_work(options):
    with refuses("bad split"):
        MicroBatch(3, **options)
