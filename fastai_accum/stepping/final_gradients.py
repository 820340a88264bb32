"""A backward pass that hands over each gradient once nothing more will be added, and then frees it"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from fastai_accum.model.node import SplitNode
from fastai_accum.utils.graphs import TrueGradient, may_go_backward_itself, nodes_behind
from fastai_accum.utils.torch_private import backward_pass_id, graph_number


def hides_uses(loss: Tensor) -> bool:
    return any(may_go_backward_itself(node, (TrueGradient, SplitNode)) for node in nodes_behind(loss.grad_fn))


_SHARE = 1 / 64  # of the weights, whose gradients are handed over together: a step for each would be slow


class FinalGradients:
    "One backward pass. `use` gets some of the `parameters` at a time, while no other of them has a gradient."

    def __init__(
        self,
        parameters: list[Tensor],
        use: Callable[[list[Tensor]], None],
        first_reads: Mapping[Tensor, int],  # the number of the newest graph node when each was first read
    ) -> None:
        self._waiting, self._use, self._first_reads = dict.fromkeys(parameters), use, first_reads
        self._nodes_left = Counter[Tensor]()  # that each parameter still waits for
        self._ready: list[Tensor] = []
        self._enough = _SHARE * sum(each.nbytes for each in parameters)
        self._pass: int | None = None

    def run(self, loss: Tensor, go_backward: Callable[[], None], is_early: bool) -> None:
        with ExitStack() as stack:
            stack.enter_context(loss.register_hook(self._begin))
            nodes = nodes_behind(loss.grad_fn) if is_early else {}
            by_age = sorted((node for node in nodes if not hasattr(node, "variable")), key=graph_number)
            for node in nodes:
                if getattr(node, "variable", None) in self._waiting:
                    stack.enter_context(node.register_hook(partial(self._accumulated, node.variable)))
                    read = self._first_reads.get(node.variable, math.inf)
                    last_readers = by_age[(oldest := bisect_left(by_age, read, key=graph_number)) : oldest + 1]
                    for reader in last_readers:
                        stack.enter_context(reader.register_hook(partial(self._passed, node.variable)))
                    self._nodes_left[node.variable] = 1 + len(last_readers)
            go_backward()
        self._ready += self._waiting
        self._waiting.clear()
        self._hand_over()

    def _begin(self, _: Tensor) -> None:
        self._pass = backward_pass_id()

    def _accumulated(self, parameter: Tensor, *_: Any) -> None:
        if parameter not in self._waiting:
            raise ValueError(
                f"A block uses a weight of shape {tuple(parameter.shape)} that is not among its own parameters, "
                "so StepInBackward took its gradient before it was complete. Register it in that block too: "
                "block.shared = weight."
            )
        self._passed(parameter)

    def _passed(self, parameter: Tensor, *_: Any) -> None:
        if backward_pass_id() != self._pass:
            return
        self._nodes_left[parameter] -= 1
        if not self._nodes_left[parameter]:
            del self._waiting[parameter]
            self._ready.append(parameter)
            if sum(each.nbytes for each in self._ready) >= self._enough:
                self._hand_over()

    def _hand_over(self) -> None:
        ready, self._ready = self._ready, []
        unfinished = {each: each.grad for each in self._waiting if each.grad is not None}
        for parameter in unfinished:
            parameter.grad = None
        self._use([each for each in ready if each.grad is not None])
        for parameter in [*ready, *unfinished]:
            parameter.grad = unfinished.get(parameter)
