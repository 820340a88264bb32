"""Find the whole batch's statistics exactly: by the solver, or else by repeating the passes until they settle"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastai_accum.batchnorm.normalising import Normalise, Position
from fastai_accum.batchnorm.passes import WindowStatistics
from fastai_accum.batchnorm.program import Program, Recorder
from fastai_accum.batchnorm.schedule import Schedule, schedule
from fastai_accum.batchnorm.solver import Solver
from fastai_accum.batchnorm.statistics import Moments, Site, pool, share_moments, share_sums
from fastai_accum.core.engine import Engine
from fastai_accum.loss.terms import Count
from fastai_accum.measure.meter import note_freed
from fastai_accum.utils.attributes import swapped
from fastai_accum.utils.devices import autocast_dtype
from fastai_accum.utils.errors import Refusal, may_fail
from fastai_accum.utils.graphs import TrueGradient, may_go_backward_itself, nodes_behind
from fastai_accum.utils.nests import operands
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.tolerances import tolerance
from fastai_accum.utils.torch_private import BatchNorm, as_edges


@dataclass(frozen=True)
class BatchNormOptions:
    "These are the settings of `AccumulateBatchNorm`. Without that callback the statistics are exact."

    is_asked_for: bool = False
    exact: bool = True
    tolerance: float | None = None
    max_passes: int | None = None
    passes: list[int] = field(default_factory=list)  # it gets the number of passes that each update has taken


_FORWARD = 0.4  # the time of a forward pass, over that of a whole one


def passes_for(plan: Schedule | None, layers: int) -> float:
    "Return about how long an update takes with this `plan` of the solver's, or without one, in ordinary passes."
    repeated = min(2 * layers + 1, 4 + layers / 4.5)
    return repeated if plan is None else _FORWARD * (1 + plan.work) + (1 if plan.backward else 0.7 * repeated)


def _scratch(program: Program) -> int:
    "Return about how many bytes an operation takes beside its activations, with a margin for the loss."
    weights = operands([argument for each in program.operations for argument in each.args])
    return 3 * max(program.sizes) + max((each.nbytes for each in weights), default=0)


def _distance(old: Moments, new: Moments, eps: float) -> Tensor:
    "Return the largest change: that of a mean in standard deviations, or that of a variance as a share."
    variance = new.variance + eps
    changes = (new.mean - old.mean) * variance.rsqrt(), (new.variance - old.variance) / variance
    return torch.cat(changes).abs().max()


class ExactStatistics(WindowStatistics):
    "Finds the exact statistics for one call of `module`. `solved` tells for each module whether its solver works."

    is_exact = True

    def __init__(
        self,
        engine: Engine,
        module: nn.Module,
        layers: list[BatchNorm],
        options: BatchNormOptions,
        solved: dict[nn.Module, bool],
    ) -> None:
        super().__init__(engine, {layer: [] for layer in layers}, Position(True, 1, 1))
        self.module, self.options, self._solved = module, options, solved
        self._rounding = tolerance(
            autocast_dtype(engine.device), *(each.dtype for each in islice(module.parameters(), 1))
        )
        self._allowed = options.tolerance or self._rounding.statistics
        self._programs: dict[int, Program | None] | None = None  # while the first pass is recorded
        self._solver: Solver | None = None
        self._passes, self._cannot_sweep = 0, False

    def piece(self, index: int, run: Callable[[], Any]) -> Any:
        if self._programs is None:
            return super().piece(index, run)
        recorder = Recorder()
        with torch.compiler.set_stance("force_eager"), swapped(self.position, recorder=recorder), recorder:
            output = super().piece(index, run)
        self._programs[index] = recorder.program(output)
        return output

    def settle(self, run: Callable[[int], None], samples: list[int]) -> None:
        def forward() -> None:
            self._passes += 1
            run(len(samples))
            share_moments(self.sites(), self.replicas, self._is_spare)

        programs = self._programs = {} if self._solved.get(self.module, self.options.max_passes != 1) else None
        forward()
        self._programs, plan = None, self._plan(programs or {})
        self._say_cost(passes_for(plan, len(self.sites())))
        if plan:
            with self._trying_solver():
                solver = Solver(self.module, cast(Any, programs), plan, self.position)
                solver.find_moments(partial(self._share, share_moments))
                self._solver = solver
        if self._solver and self.module in self._solved:
            return
        if self._solver:  # the first time, a real pass shows whether it is right, and needs the room
            self._solver.release()
        passes = self._settle_moments(forward)
        self._solved[self.module] = not self._solver or passes == 1
        self._solver = self._solver if passes == 1 else None

    def _trying_solver(self) -> AbstractContextManager[Any]:
        "Return a context in which the solver may fail, unless that would leave other processes waiting."
        return may_fail(even_for_memory=True) if self.replicas.count == 1 else nullcontext()

    def _plan(self, programs: Mapping[int, Program | None]) -> Schedule | None:
        "Return the solver's schedule, if all pieces call the layers in one order and repeated passes are slower."
        found, sites, plan = [each for each in programs.values() if each], len(self.sites()), None
        are_alike = len(found) == len(programs) and len({(*each.sites, each.output is None) for each in found}) == 1
        if are_alike and len(found[0].sites) == sites:
            largest = max(found, key=lambda each: each.made_before[-1])
            pieces = sum(each.made_before[-1] for each in found) / largest.made_before[-1]
            plan = schedule(largest, pieces, self._room(largest, pieces))
            plan = plan if passes_for(plan, sites) < passes_for(None, sites) else None
        everyones = self.replicas.exchange(plan and (len(plan.forward), len(plan.backward)))
        return plan if len(set(everyones)) == 1 else None

    def _room(self, program: Program, pieces: float) -> float:
        "Return the bytes that the solver may use: those of one piece's graph, and those of the gradients."
        zeros = self.engine.splitter.spare.collect()
        # A gradient that is a view of a larger buffer would free nothing, and its owner counts on it.
        views = {each for each, zero in zeros.items() if zero.untyped_storage().nbytes() > zero.nbytes}
        own = [
            each
            for each in self.module.parameters()
            if each.requires_grad and each.grad is None and id(each) not in views
        ]
        note_freed(zeros.pop(id(each)) for each in own if id(each) in zeros)
        rows = 2 * pieces * bytes_in(buffer for layer in self.layers for buffer in layer.buffers())
        left = 0.95 * (self.engine.splitter.sizing.room() or 0) - _scratch(program) - rows
        return max(program.saved_bytes, left) + bytes_in(own)

    def _share(self, share: Callable[..., None], site: Site) -> None:
        if self.replicas.count > 1:
            share({key: each for key, each in self.sites().items() if each is site}, self.replicas, self._is_spare)

    def _say_cost(self, passes: float) -> None:
        if not self.options.is_asked_for and self.engine.learn.training and not self.replicas.rank:
            self.engine.warnings.say(
                "batchnorm",
                f"BatchNorm gets the whole batch's exact statistics, which takes about {passes:.0f} times as long. "
                "AccumulateBatchNorm() estimates them in one pass, and with freeze=True keeps the pretrained ones.",
            )

    def _moved(self, before: Mapping[Site, Moments]) -> list[float]:
        "Return how far each site's moments are from those `before`, as the first process has found it."
        eps = [each.eps for each in self.layers]
        changes = [
            _distance(before[site], pool(site.rows.values()), eps[number])
            for (number, _), site in self.sites().items()
            if site in before
        ]
        own = torch.stack(changes).nan_to_num(0).tolist() if changes else []
        return cast(list[float], self.replicas.exchange(own)[0])

    def _is_done(self, change: float, previous: float) -> bool:
        is_rounding = previous <= change < self._rounding.step**0.5 and self.options.tolerance is None
        if change <= self._allowed or is_rounding:
            return True
        if self._passes < (self.options.max_passes or 3 * len(self.sites()) + 10):
            return False
        found = f"BatchNorm's statistics still changed by {change:.1g} after {self._passes} passes"
        found += f", with tol={self._allowed:g}"
        if not self.options.max_passes:
            raise Refusal(f"{found}. To accept that, add AccumulateBatchNorm(exact=True, max_passes={self._passes}).")
        self.engine.warnings.once("passes", f"{found}, so the update is approximate. Raise max_passes or tol.")
        return True

    def _settle_moments(self, forward: Callable[[], None]) -> int:
        "Go forward until no mean or variance moves. Each pass settles one more layer at least. Return their number."
        change = math.inf
        for passes in count(1):
            before = {site: site.held or pool(site.rows.values()) for site in self.sites().values()}
            for site in before:
                site.begin_replay()
            forward()
            changes = self._moved(before)
            previous, change = change, max(changes, default=0)
            is_done = self._is_done(change, previous if passes > 1 or not self._solver else 0)
            for site, own in zip(before, changes, strict=False):
                is_settled = own <= min(self._allowed, self._rounding.statistics) or (
                    is_done and self._solver and passes == 1
                )
                site.held = before[site] if is_settled else pool(site.rows.values()) if is_done else None
            if is_done:
                break
        return passes

    def known_output(self, index: int) -> Any:
        if self._solver and self._solver.programs[index].output is not None:
            return self._solver.output(index)
        self._passes += not index
        return None

    def end_forward(self) -> None:
        super().end_forward()
        if self._solver and not (self._solver.schedule.backward and self.module is self.engine.learn.model):
            self._solver.release()

    def backward(self, seeds: list[list[Tensor | None]], run: Callable[[Any], Any]) -> Any:
        "Repeat the backward pass until no layer's sums move. With the solver's sums, the first is the last."
        solver, self._solver, sites = self._solver, None, self.sites()
        sweeps, change = True, math.inf
        for site in sites.values():
            site.sum_rows = {}
        if solver and solver.schedule.backward:
            with self._trying_solver():
                solver.find_sums(seeds, partial(self._share, share_sums))
                sweeps = False
        del solver
        while True:
            for site in sites.values():
                site.begin_replay()
            before, self._passes = [site.sums for site in sites.values()], self._passes + 1
            self.position.anchor = torch.zeros((), device=self.engine.device, requires_grad=True) if sweeps else None
            found = run(self._sweep if sweeps else None)
            self._check_moments()
            share_sums(sites, self.replicas, self._is_spare)
            previous, change = change, self._sums_moved(before)
            is_done = self._is_done(change, previous)
            if is_done and not sweeps:
                self.options.passes.extend([self._passes] * self.options.is_asked_for)
                return found
            is_close = change * min(1.0, max(0.1, change / (previous or 1))) <= self._allowed
            sweeps, found = not (is_done or is_close or self._cannot_sweep), None
            change = math.inf if self._cannot_sweep and self.position.anchor is not None else change

    def _sweep(self, outputs: list[Tensor], seeds: list[Tensor]) -> None:
        "Go backward through the layers alone. A reentrant checkpoint would go on to the weights."
        nodes = nodes_behind([each.grad_fn for each in outputs])
        self._cannot_sweep |= any(may_go_backward_itself(node, (Normalise, TrueGradient)) for node in nodes)
        if outputs and not self._cannot_sweep:
            torch.autograd.backward(as_edges(outputs), seeds, inputs=as_edges(cast(Tensor, self.position.anchor)))

    def _sums_moved(self, before: list[Tensor | None]) -> float:
        "Return how far the backward sums have moved. All layers count together, since one layer's may be zero."
        pairs = [
            (site.sums, old) for site, old in zip(self.sites().values(), before, strict=False) if site.sums is not None
        ]
        sums = [
            torch.cat([each.flatten() for each in side])
            for side in zip(*((new, new if old is None else new - old) for new, old in pairs), strict=True)
        ]
        own = float((sums[1].norm() / sums[0].norm().clamp(min=1e-30)).nan_to_num(0)) if sums else 0.0
        return cast(float, self.replicas.exchange(own)[0])

    def _check_moments(self) -> None:
        "Raise unless the latest real pass has found the moments that the loss was taken with."
        moved = self._moved({site: site.held for site in self.sites().values() if site.held})
        if max(moved, default=0) > max(self._allowed, self._rounding.step**0.5) and not self.options.max_passes:
            self._solved[self.module] = False
            raise Refusal(
                "The model computed something else in this batch's last pass than in its first, so BatchNorm's "
                "statistics are not exact. It may choose its path by a value that depends on them. To accept an "
                "estimate, add AccumulateBatchNorm()."
            )

    def end_backward(self, factor: Count) -> None:
        self.leave_layers()
