"""What the engine is told about a model that has been passed through `fully_shard`"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch.distributed as dist
from fastai.learner import Learner
from fastai.torch_core import to_device
from fastcore.basics import noop
from torch import Tensor

from fastai_accum.core.callback import WindowCallback, for_every_learner, refuse, running
from fastai_accum.core.engine import Engine
from fastai_accum.core.micro_batch import MicroBatch
from fastai_accum.core.setup import Setup
from fastai_accum.distributed.sharded_passes import ShardedPasses, blocks_to_split
from fastai_accum.distributed.sharing import SharedProcesses
from fastai_accum.distributed.turns import ShardedReplicas, Turns
from fastai_accum.loss.terms import Count, total
from fastai_accum.model.norms import is_accumulating
from fastai_accum.model.wrappers import is_fully_sharded, refuse_unsupported
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.fastai_private import SET_DEVICE
from fastai_accum.utils.torch_private import gradient_hooks_of, is_sharded


class ShardedProcesses(SharedProcesses):
    "The processes of a sharded model. FSDP averages their gradient in every backward pass."

    is_sharded = True

    def __init__(self, engine: Engine, passes: ShardedPasses) -> None:
        super().__init__(engine)
        self._passes, self._turns = passes, passes.turns
        self._turns.before_resharding = self._tell_listeners

    def _tell_listeners(self) -> None:
        for listener in self.engine.listeners:
            listener.before_weights_go()

    @contextmanager
    def around_fit(self) -> Iterator[None]:
        with overridden(self.engine.learn.model, to=noop):  # fastai would bring offloaded weights back
            yield

    @contextmanager
    def around_epochs(self) -> Iterator[None]:
        if self.engine.replicas.count > 1:
            self._start_alike(self._turns.host)
        yield

    def parameters(self) -> list[Tensor]:
        return self._passes.parameters

    def agreed(self, divisor: Count) -> Count:
        return self._turns.agreed(float(divisor))

    def before_step(self) -> None:
        self._turns.reshard()

    def end_batch(self) -> None:
        super().end_batch()
        self._turns.meet()  # the metrics gather without asking
        if self.engine.learn.training or not self.engine.router.is_summing:
            self._turns.reshard()
            self._turns.divisor = None
            self._passes.drop_unfinished_gradients()

    def average(self, parameters: list[Tensor]) -> None:
        "Average the gradients that FSDP has not, such as those of a loss's own parameters."
        self._passes.drop_unused_gradients(self.engine.replicas, self.engine.router.is_spare)
        self._turns.reshard()  # callbacks look for the gradients on the model's parameters
        replicas, others = self.engine.replicas, [each for each in parameters if not is_sharded(each)]
        everyones = replicas.exchange_tensors([each.grad for each in others], self.engine.device) if others else []
        for parameter, *gradients in zip(others, *everyones, strict=True):
            found = [each for each in gradients if each is not None]
            parameter.grad = total([each / replicas.count for each in found]) if found else None


def _obstacle_in(learn: Learner) -> str | None:
    model, splitting = learn.model, running(learn, MicroBatch)
    for callback in learn.cbs:
        if fix := callback.run and isinstance(callback, WindowCallback) and callback._needs_whole_model:
            return f"{type(callback).__name__}: {fix}"
    if splitting and (splitting._pad_idx is not None or splitting._split or splitting._modules is not None):
        return "MicroBatch's pad_idx, split or modules, since it is always split block by block. Leave those out."
    if splitting and not splitting._size:
        return "an automatic micro-batch size. Give one, as in MicroBatch(4), or call learn.to_budget(memory)."
    if any(map(is_accumulating, model.modules())):
        return "accumulating BatchNorm layers. Call revert_batchnorm(learn.model) before to_sharded."
    if any(chain.from_iterable(gradient_hooks_of(list(model.parameters())))):
        return "gradient hooks on parameters, which would see partial gradients. Use a Callback's before_step."
    meshes: set[Any] = {getattr(each, "device_mesh", None) for each in model.parameters()} - {None}
    if any(mesh.size() != dist.get_world_size() for mesh in meshes):
        return "a mesh that leaves out some of the processes. Shard over all of them."
    return None


def refuse_old_torch(cls: type) -> None:
    if not all(hasattr(cls, name) for name in ("reset_iter_state", "set_reduce_scatter_unused_params")):
        raise ValueError("A sharded model needs a newer FSDP than this torch has. Upgrade to torch 2.14.")


@contextmanager
def _batches_on_device(engine: Engine) -> Iterator[None]:
    "Send batches to the device that computes. fastai would send them to where offloaded weights are kept."
    with overridden(engine.learn, **{SET_DEVICE: partial(to_device, device=device_of(engine.learn.model))}):
        yield


@for_every_learner
def _if_sharded(learn: Learner) -> Setup:
    if not is_fully_sharded(model := learn.model):
        return Setup()
    refuse_old_torch(type(model))
    refuse_unsupported(model)
    refuse(learn, "A sharded model", "DistributedTrainer", "GANTrainer", "NonNativeMixedPrecision", "ParallelTrainer")
    refuse(learn, "A sharded model", *["LRFinder"] * (dist.get_world_size() > 1))
    if obstacle := _obstacle_in(learn):
        raise ValueError(f"A sharded model cannot work with {obstacle}")
    passes = ShardedPasses(Turns(model))
    return Setup(
        modules=blocks_to_split,
        replicas=lambda _: ShardedReplicas(passes.turns),
        processes=partial(ShardedProcesses, passes=passes),
        on_model=(passes.attached, _batches_on_device),
    )
