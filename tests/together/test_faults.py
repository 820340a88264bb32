"""An error or Ctrl-C at any event leaves nothing behind."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import CpuMixedPrecision, RaiseAt, learner, padded_tokens, weights
from tagger import Tagger, deepen

from fastai_accum import (
    AccumulateBatchNorm,
    AccumulateGradients,
    CheckpointActivations,
    ExplainRetainGraph,
    GradientNoiseScale,
    GrowNetwork,
    MicroBatch,
    RotateLayers,
    TokenNormalize,
    TruncateBPTT,
)

ALONE = {
    "AccumulateGradients": lambda: [AccumulateGradients(8)],
    "MicroBatch": lambda: [MicroBatch(2, whole_loss=True)],
    "TokenNormalize": lambda: [TokenNormalize()],
    "AccumulateBatchNorm": lambda: [MicroBatch(2), AccumulateBatchNorm()],
    "GrowNetwork": lambda: [GrowNetwork(deepen, 0, warmup=3)],
    "RotateLayers": lambda: [RotateLayers(0.7, seed=0)],
    "CheckpointActivations": lambda: [CheckpointActivations("blocks")],
    "TruncateBPTT": lambda: [TruncateBPTT(2)],
    "ExplainRetainGraph": lambda: [ExplainRetainGraph()],
    "GradientNoiseScale": lambda: [MicroBatch(2), GradientNoiseScale()],
}
CALLBACKS = ALONE | {
    "all": lambda: [ALONE[name]()[-1] for name in ALONE if name != "MicroBatch"] + [CpuMixedPrecision(torch.bfloat16)]
}
ONCE = [
    "before_fit",
    "before_epoch",
    "before_train",
    "after_train",
    "before_validate",
    "after_validate",
    "after_epoch",
    "after_fit",
]
REPEATED = [
    "before_batch",
    "after_pred",
    "after_loss",
    "before_backward",
    "after_backward",
    "before_step",
    "after_step",
    "after_batch",
]


class InTheFitItself(RaiseAt):
    remove_on_fetch = True  # so it is left out of the pass that plans checkpoints


def assert_nothing_remains(learn):
    assert "_with_events" not in vars(learn) and not torch.is_autocast_enabled("cpu")
    assert learn.loss_func is F.cross_entropy and "accumulate" not in vars(learn.recorder.loss)
    for module in learn.model.modules():
        assert not type(module).__name__.startswith("Accum") and not {"forward", "_statistics"} & vars(module).keys()
        assert not module._forward_hooks and not module._forward_pre_hooks
    for parameter in learn.model.parameters():
        assert parameter.requires_grad and not parameter._backward_hooks and not parameter._post_accumulate_grad_hooks
        assert parameter.grad is None or not parameter.grad.any()


@pytest.mark.long(one_in=3)
@pytest.mark.parametrize("event", ONCE + REPEATED)
@pytest.mark.parametrize("name", CALLBACKS)
def test_after_a_fault_the_next_fit_is_a_fresh_learners(name, event):
    x, y = padded_tokens(12, length=4, shortest=1)
    data, norms = (x.float(), y), int(name in ("AccumulateBatchNorm", "GrowNetwork", "all"))
    learn = learner(Tagger(norms).float(), data, 4, F.cross_entropy)
    for exception in RuntimeError, KeyboardInterrupt:
        with pytest.raises(exception, match="stop"):
            learn.fit(1, cbs=[*CALLBACKS[name](), InTheFitItself(event, 1 + (event in REPEATED), exception)])
        assert_nothing_remains(learn)
    fresh = learner(copy.deepcopy(learn.model), data, 4, F.cross_entropy)
    for each in learn, fresh:
        each.fit(1, cbs=CALLBACKS[name](), reset_opt=True)
    assert torch.equal(weights(learn.model), weights(fresh.model))
