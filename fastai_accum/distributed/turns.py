"""Keep the processes of a sharded model in step, when they have different work to do"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import IntEnum
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from fastcore.basics import noop

from fastai_accum.loss.recording import unrecorded
from fastai_accum.loss.terms import stand_in_loss
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.utils.attributes import overridden
from fastai_accum.utils.devices import device_of
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.snapshot import WITH_GATHERED_PARAMETERS, leaving_no_trace
from fastai_accum.utils.torch_private import (
    CALL_OVERRIDE,
    DisableTorchFunction,
    begins_fsdp_backward,
    is_sharded,
    own_call,
)
from fastai_accum.utils.trials import IN_TRIAL, trial_mode


class _Wish(IntEnum):
    TRIAL = 0
    FORWARD = 1
    GUESS = 2  # at a denominator
    BACKWARD = 3
    MEETING = 4


@cache
def host_group(world: Any) -> Any:
    "Return a group of the same processes over gloo, so that their messages do not wait for an accelerator."
    return dist.new_group(backend="gloo")


def _out_of_step(how: str) -> ValueError:
    return ValueError(
        f"The processes of a sharded model must run the same blocks, but {how}. If the model skips blocks at random, "
        "draw that from a generator with the same seed in every process. Otherwise shard only the blocks that always "
        "run, with to_sharded(blocks=…)."
    )


class Turns:
    "Decides which pass the processes that hold the shards of `model` make next, since all must make each."

    def __init__(self, model: Any) -> None:
        self.model, self.host = model, Replicas(host_group(dist.group.WORLD))
        self.divisor: float | None = None  # that all the processes weigh the pieces of this update by
        self.before_resharding: Callable[[], None] = noop
        self.before_backward: Callable[[], None] = noop  # a borrowed one too
        self._call: Callable[..., Any] = noop
        self._latest: Any = None  # the arguments of this process's latest pass with a graph

    @contextmanager
    def attached(self) -> Iterator[None]:
        "Within this block every call of the model waits for its turn."
        model, self._call = self.model, own_call(self.model)
        with ExitStack() as stack:
            stack.enter_context(overridden(model, **{CALL_OVERRIDE: partial(self._forward)}))
            WITH_GATHERED_PARAMETERS.update(model.modules())
            for name, unit in model.named_modules():
                if name and is_fully_sharded(unit):
                    stack.enter_context(
                        overridden(unit, **{CALL_OVERRIDE: partial(self._in_step, name, own_call(unit))})
                    )
            # The loss may need the output layer, and so may whoever reads the logits after the backward pass.
            model.set_reshard_after_backward(False, recurse=False)
            stack.callback(model.set_reshard_after_backward, True, recurse=False)
            stack.callback(self._reset)  # which also tidies up after an error
            # Or the processes would have to use the same parameters.
            model.set_reduce_scatter_unused_params(True)
            stack.callback(model.set_reduce_scatter_unused_params, False)
            yield

    def _reset(self) -> None:
        with suppress(AttributeError):  # FSDP has nothing to reset before its first pass, as in a fit that is skipped
            self.model.reset_iter_state()

    def reshard(self) -> None:
        if self._is_gathered:
            self.before_resharding()
            self.model.reshard()

    @property
    def _is_gathered(self) -> bool:
        return not all(map(is_sharded, self.model.parameters()))

    def meet(self, value: Any = None) -> list[Any]:
        "Return every process's `value`, once none wants another pass."
        return self._wait(_Wish.MEETING, value)

    def agreed(self, divisor: float) -> float:
        "Return the first `divisor` that any process has proposed for this update."
        if self.divisor is None:
            self._wait(_Wish.GUESS, divisor)
        return cast(float, self.divisor)

    def wait_for_backward(self, units: list[str]) -> None:
        "Wait until no process wants anything before a backward pass, which here goes through these `units`."
        everyones = self._wait(_Wish.BACKWARD, units, self._latest)
        if odd := set().union(*everyones) - set(units).intersection(*everyones):
            raise _out_of_step(f"only some of them use the result of {min(odd)}")

    def _in_step(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        "Make the `call` if every process has come to the place of this `name`. Otherwise raise in all of them."
        with unrecorded(), DisableTorchFunction():
            names = sorted(set(self.host.exchange(name)))
        if names[1:]:
            raise _out_of_step(f"one has come to {names[0]} and another to {names[1]}")
        return call(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        is_trial = IN_TRIAL.get() is not None
        self._wait(_Wish.TRIAL if is_trial else _Wish.FORWARD, arguments=(args, kwargs))
        if torch.is_grad_enabled() and not is_trial:
            self._latest = args, kwargs
        return self._run(args, kwargs, has_graph=torch.is_grad_enabled() and not is_trial)

    def _run(self, args: Any, kwargs: Any, has_graph: bool) -> Any:
        try:
            with DisableTorchFunction():  # a trace of the loss must not see FSDP's own work
                self.model.unshard()
            with nullcontext() if has_graph else torch.no_grad():
                output = self._call(*args, **kwargs)
            self._in_step("the model's end", noop)
        except BaseException:
            self._reset()
            raise
        with DisableTorchFunction():
            self.model.unshard()
        return output

    def _wait(self, wish: _Wish, value: Any = None, arguments: Any = None) -> list[Any]:
        "Help the others until `wish` is served. Return the `value` of every process that has the same wish."
        while True:
            with DisableTorchFunction():
                wishes, values, are_gathered = zip(*self.host.exchange((wish, value, self._is_gathered)), strict=True)
            if len(set(are_gathered)) > 1:  # as after a `state_dict` on one of them
                self.reshard()
            if (first := min(wishes)) is _Wish.GUESS:
                self.divisor = values[wishes.index(first)] if self.divisor is None else self.divisor
            if first is _Wish.BACKWARD:
                self.before_backward()
            if first is not _Wish.GUESS and len(set(wishes)) > 1:
                with unrecorded():
                    self._help(first, wish, self._borrowed(arguments, wishes.index(first)))
            if wish is first:
                return [value for value, theirs in zip(values, wishes, strict=True) if theirs is wish]

    def _borrowed(self, arguments: Any, lender: int) -> Any:
        with DisableTorchFunction():
            own = arguments if self.host.rank == lender else None
            return map_tensors(torch.clone, self.host.exchange_tensors(own, device_of(self.model))[lender])

    def _help(self, served: _Wish, own: _Wish, arguments: Any) -> None:
        "Take part in a pass that others want. A backward pass needs a forward pass first, which all must make."
        if own is served is not _Wish.BACKWARD:
            return
        is_trial, goes_backward = served is _Wish.TRIAL, served is _Wish.BACKWARD and own is not served
        with (
            leaving_no_trace(self.model),
            trial_mode() if is_trial else nullcontext(),
            may_fail() if is_trial else nullcontext(),  # where the lender's fails too
            torch.set_grad_enabled(goes_backward),
        ):
            output = self._run(arguments[0], arguments[1], has_graph=goes_backward)
            if goes_backward:
                loss = stand_in_loss(output)
                del output
                begins_fsdp_backward(self.model, loss)
                loss.backward(torch.zeros_like(loss))


class ShardedReplicas(Replicas):
    "Replicas that make the passes which others want while they wait for them."

    def __init__(self, turns: Turns) -> None:
        super().__init__(dist.group.WORLD)
        self._turns = turns

    def _gather(self, value: Any) -> list[Any]:
        return self._turns.meet(value)
