"""The callback that steps each block as its gradient is finished"""

from collections.abc import Iterator
from contextlib import contextmanager

from fastai.learner import Learner
from torch import Tensor

from fastai_accum.core.callback import WindowCallback, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.core.setup import Listener, Setup
from fastai_accum.model.blocks import blocks_of
from fastai_accum.model.norms import batchnorm_layers, is_accumulating
from fastai_accum.model.wrappers import find_wrapper, unwrapped
from fastai_accum.stepping.obstacles import clips, obstacle_in_optimizer
from fastai_accum.stepping.stepper import Stepper
from fastai_accum.utils.fastai_private import STEP, distributed_trainer, is_dry_run, takes_steps


def obstacle_in(learn: Learner) -> str | None:
    "Return what `StepInBackward` cannot work with in `learn`, and the fix."
    splitting = running(learn, MicroBatch)
    for callback in learn.cbs:
        if fix := callback.run and isinstance(callback, WindowCallback) and callback._needs_whole_gradient:
            return f"{type(callback).__name__}: {fix}"
    if any(map(is_accumulating, batchnorm_layers(learn.model).values())):
        return "converted BatchNorm layers, which need the whole backward pass. Call revert_batchnorm(learn.model)."
    if splitting and (splitting._whole_loss is False or splitting._pad_idx is not None or splitting._split):
        return (
            "MicroBatch's whole_loss=False, pad_idx or split, because it splits the batch inside each of the model's "
            "blocks. Use a plain MicroBatch(size)."
        )
    if find_wrapper(learn.model) or distributed_trainer(learn):
        return "several processes, which average the whole gradient. Use learn.to_sharded() instead, or one process."
    if len({each.norm_type for each in learn.cbs if clips(each)}) > 1:
        return "clipping by two kinds of norm. Keep one GradientClip."
    return None if is_dry_run(learn) else obstacle_in_optimizer(learn)


class StepInBackward(WindowCallback):
    "Update each block of the model during the backward pass, and free its gradient straight away."

    _conflicts = ("NonNativeMixedPrecision", "ParallelTrainer")
    _frees_gradients = True
    _needs_whole_model = "sharding has divided the gradient already. Leave it out."
    _stateattrs = ("_zeroed",)

    def _setup(self, is_fit: bool) -> Setup:
        if is_fit and (obstacle := obstacle_in(self.learn)):
            raise ValueError(f"StepInBackward cannot work with {obstacle}")
        splitting = running(self.learn, MicroBatch)
        return Setup(
            modules=blocks_of if splitting and splitting._modules is None else None, contexts=(self._stepping,)
        )

    @contextmanager
    def _stepping(self, engine: Engine) -> Iterator[Listener | None]:
        learn = engine.learn
        if not takes_steps(learn) and STEP in vars(learn):  # check_accumulation wants the gradient itself
            yield None
            return
        zeroed: set[Tensor] = vars(self).setdefault("_zeroed", set()) if engine.is_real_fit else set()
        zeroed.update(each for each in learn.model.parameters() if each.grad is not None)

        def named() -> dict[str, Tensor]:
            return dict(unwrapped(learn.model).named_parameters())

        kept = engine.bookmark.keep("zeroed", lambda: [name for name, each in named().items() if each in zeroed])
        zeroed.update(each for name, each in named().items() if name in (kept or ()))
        with Stepper(engine, zeroed).attached() as listener:
            yield listener
