"""Count what a fit holds besides activations: weights, gradients, optimizer state and the batch"""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from fastai.learner import Learner
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastai_accum.batch.rows import Batch
from fastai_accum.measure.dry_run import collator_of
from fastai_accum.measure.meter import Usage, measure_memory
from fastai_accum.measure.quantised import scales_of
from fastai_accum.model.shards import gathered_bytes
from fastai_accum.model.wrappers import find_wrapper
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.deferred import Deferred
from fastai_accum.utils.devices import device_of, free_memory, training_device
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import distributed_trainer, optimized
from fastai_accum.utils.nests import operands, tensors_in
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import leaving_no_trace
from fastai_accum.utils.torch_private import local_part


def optimizer_tensors(opt: Any) -> list[Tensor]:
    "Return the state of a fastai optimizer, or of the torch one that it wraps."
    return [] if opt is None else tensors_in(opt.state_dict())


def usable_memory(learn: Learner) -> int:
    "Return what the learner holds on its device and what is free there, less a margin for a fragmented heap."
    device = training_device(learn)
    parameters = list(learn.model.parameters())
    held = [*parameters, *(each.grad for each in parameters), *optimizer_tensors(learn.opt)]
    return int(0.85 * free_memory(device)) + bytes_in(
        each for each in held if each is not None and each.device.type == device.type and not is_lazy(each)
    )


class OptimizerCost(NamedTuple):
    "What an optimizer takes, in bytes for each byte of parameters."

    state: float
    for_largest: float  # temporaries of a step that takes the parameters one by one
    for_all: float  # and of one that takes them together


def _stepped_once(opt_func: Any, values: list[Tensor]) -> Any:
    samples = list(map(nn.Parameter, values))
    assert callable(opt_func)
    trial = opt_func(samples, lr=1e-3)
    if set(optimized(trial)) != set(samples):
        raise ValueError("it would step the real weights")
    for sample in samples:
        sample.grad = torch.ones_like(sample)
    trial.step()
    return trial


@lru_cache(maxsize=64)  # or the stand-ins would be made again within a fit, on top of its state
def _scratch_of_step(opt_func: Any, count: int, device: torch.device) -> float:
    trial = _stepped_once(opt_func, [torch.ones(64, 64, device=device) for _ in range(count)])
    with measure_memory(device) as usage:
        trial.step()
    return usage.peak / optimized(trial)[0].nbytes


@lru_cache(maxsize=1024)
def _state_of_shape(opt_func: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> float:
    sample = torch.ones(shape, dtype=dtype, device=device)
    return bytes_in(optimizer_tensors(_stepped_once(opt_func, [sample]))) / sample.nbytes


def optimizer_state(learn: Learner, opt_func: Any) -> float:
    "Return the bytes of state that `opt_func` keeps for each byte of the parameters that train."
    sizes, device = Counter[tuple[tuple[int, ...], torch.dtype]](), device_of(learn.model)
    for each in learn.model.parameters():
        if each.requires_grad and not is_lazy(each) and each.numel():
            most = 256 if each.ndim > 1 else 256**2
            sizes[(*(min(length, most) for length in each.shape[:2]), *each.shape[2:]), each.dtype] += each.nbytes
    total = 0.0
    for (shape, dtype), size in (sizes := sizes or Counter({((32, 32), torch.float32): 1})).items():
        total += size * _state_of_shape(opt_func, shape, dtype, device)
    return total / sizes.total()


def optimizer_cost(learn: Learner) -> OptimizerCost:
    "Return what the learner's optimizer takes, as steps on small stand-ins for the weights show."
    device = device_of(learn.model)

    with may_fail(even_for_memory=True):
        of_two, of_three = (_scratch_of_step(learn.opt_func, count, device) for count in (2, 3))
        return OptimizerCost(
            optimizer_state(learn, learn.opt_func), max(0, 3 * of_two - 2 * of_three), of_three - of_two
        )
    return OptimizerCost(2, 3, device.type != "cpu")  # it is built already, or for this model alone: assume Adam


def bucket_bytes(learn: Learner) -> int:
    "Return the size of the copy of the gradients that `DistributedDataParallel` holds, or will hold."
    is_distributed = find_wrapper(learn.model) is not None or distributed_trainer(learn) is not None
    return is_distributed * bytes_in(parameter for parameter in learn.model.parameters() if parameter.requires_grad)


class LoadingCost(NamedTuple):
    "What a loader takes to make a batch. The figures are in bytes for each byte of that batch."

    peak: float = 1
    kept: float = 0  # by the loader while the batch is in use, such as images before their transforms
    leaves_garbage: bool = False  # fastai's transforms leave their intermediate results in reference cycles
    sample_bytes: float = 0  # of one sample in the batch, if the transforms may be given a few samples at a time


def measure_loading(load: Callable[[], Any], device: torch.device) -> tuple[Any, LoadingCost]:
    "Return the batch that `load` makes, and its cost. `load` returns the batch, and then what the loader would keep."
    gc.collect(1)
    with measure_memory(device) as usage:
        batch, *_kept = load()
        size, with_garbage = max(1, bytes_in(tensors_in(batch))), usage.current
        gc.collect(1)
    return batch, LoadingCost(max(1, usage.peak / size), max(0, usage.current / size - 1), with_garbage > usage.current)


def loading_cost(dl: Any, device: torch.device) -> LoadingCost:
    "Return what `dl` takes to load two samples. If it cannot give those, only the batch itself counts."
    with leaving_no_trace(), may_fail(even_for_memory=True):
        collator = collator_of(dl)
        assert collator is not None

        def load() -> tuple[Any, ...]:
            raw = collator.collate(items := [collator.load(0), collator.load(1)])
            return collator.transform(raw), raw, items

        return measure_loading(load, device)[1]
    return LoadingCost()


_UNSEEN = 2**15  # bytes. The copies of torch's random state are made where the meter cannot see them

STEPPING, LOADING = "the optimizer's step", "loading a batch"


class HeldMemory:
    "The memory that a learner holds between its batches. `loading` tells what its loader takes."

    def __init__(self, learn: Learner, loading: LoadingCost, user: Learner | None = None) -> None:
        self.learn, self.device = learn, device_of(learn.model)
        self._user = user or learn  # whose optimizer and processes count, if `learn` is a dry run's
        self._optimizer, self.loading = optimizer_cost(self._user), loading

    def _parameters(self) -> list[Tensor]:
        listed = [*self.learn.model.parameters(), *(optimized(self.learn.opt) if self.learn.opt else [])]
        return [parameter for parameter in dict.fromkeys(listed) if not is_lazy(parameter)]

    def missing_gradients(self) -> list[Tensor]:
        "Return the parameters whose gradient the next backward pass will make, and keep."
        return [] if any(getattr(each, "_frees_gradients", False) for each in self.learn.cbs) else self._to_train()

    def _to_train(self) -> list[Tensor]:
        return [each for each in self._parameters() if self.learn.training and each.requires_grad and each.grad is None]

    def _stepped(self) -> list[Tensor]:
        "Return the parameters that fastai's step will move: all that have a gradient tensor, frozen or not."
        return [*(each for each in self._parameters() if each.grad is not None), *self._to_train()]

    def present(self) -> int:
        "Return the bytes of weights, gradients and optimizer state. Buffers count twice: a second try needs a copy."
        parameters = self._parameters()
        held = [*parameters, *(each.grad for each in parameters), *optimizer_tensors(self._user.opt)]
        held += [scale for each in parameters if not each.is_floating_point() for scale in scales_of(each)]
        buffers = [buffer for buffer in self.learn.model.buffers() if not is_lazy(buffer)]
        for_others = bucket_bytes(self._user) + gathered_bytes(self.learn.model)
        unseen = _UNSEEN * (self.device.type == "cpu")
        return bytes_in(held, self.device) + 2 * bytes_in(buffers, self.device) + for_others + unseen

    def resident(self) -> int:
        "Return the bytes of weights, gradients and optimizer state after the next step."
        state = math.ceil(self._optimizer.state * bytes_in(self._stepped(), self.device))
        to_come = max(0, state - bytes_in(optimizer_tensors(self._user.opt), self.device))
        return self.present() + bytes_in(self.missing_gradients(), self.device) + to_come

    def left_by(self, usage: Usage, others: Iterable[Tensor] = ()) -> int:
        "Return the bytes that a measured batch has left behind, less the gradients and the `others`."
        dense = operands([*(each.grad for each in self._parameters()), *others])
        known = {id(local_part(each).untyped_storage()) for each in dense if not isinstance(each, Deferred)}
        return sum(size for key, (size, *_) in list(usage.alive.items()) if key not in known)

    def collect_garbage(self) -> None:
        "Free what the loader's transforms have left in reference cycles, which would pile up over several batches."
        if self.loading.leaves_garbage:
            gc.collect(1)

    def batch(self, batch: Batch) -> int:
        "Return the bytes of `batch`, with what the loader keeps for it, and the batch before, which `enumerate` holds."
        # fastai's GAN keeps the latest batch that it has generated, on the CPU.
        generated = self.device.type == "cpu" and any(is_a(each, "GANTrainer") for each in self.learn.cbs)
        # The targets may be one of the inputs, under another type.
        sizes = {(each.data_ptr(), each.shape): each.nbytes for each in operands(tensors_in((batch.xb, batch.yb)))}
        return math.ceil(sum(sizes.values()) * (2 + generated + self.loading.kept))

    def between_batches(self, batch: Batch) -> dict[str, float]:
        "Return the peaks that follow the work on `batch`, while the learner still holds that batch."
        held, cost = self.resident() + self.batch(batch), self._optimizer
        sizes = [bytes_in([parameter], self.device) for parameter in self._stepped()]
        step = cost.for_largest * max(sizes, default=0) + cost.for_all * sum(sizes)
        return {LOADING: held + batch.nbytes * self.loading.peak} | (
            {STEPPING: held + step} if self.learn.training else {}
        )
