"""Trade memory for time, in finding the statistics layer by layer"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from fastai_accum.batchnorm.program import CUTS_PER_LAYER, Program


class Step(NamedTuple):
    "One run of a stretch of every piece's program. Each field is the number of a cut."

    start: int
    target: int  # just before a layer, or the end
    held: tuple[int, ...]  # afterwards
    gradient: int = 0  # where it is held before a backward step
    next_gradient: int = 0  # and afterwards


@dataclass(frozen=True)
class Schedule:
    "All the solver's steps for one batch."

    forward: list[Step]
    output: Step
    backward: list[Step]  # none if there is no room for them
    work: float  # in forward passes
    peak: float  # in bytes


class _Scheduler:
    def __init__(self, program: Program, micro_batches: float, room: float) -> None:
        self.program, self.micro_batches, self.room = program, micro_batches, room
        self.end, self.held = len(program.places) - 1, [0]
        self.work = self.peak = 0.0

    def _bytes(self, cut: int) -> float:
        return self.micro_batches * self.program.bytes_in(self.program.live[cut])

    def _distance(self, start: int, stop: int) -> float:
        return (self.program.places[stop] - self.program.places[start]) / self.program.places[-1]

    def _fitting(self, cuts: list[int], horizon: int, room: float) -> tuple[list[int], float]:
        "Return those `cuts` that fit into `room` for the steps up to `horizon`, and their bytes. The first is free."
        program = self.program
        uses = Counter(number for cut in cuts for number in program.live[cut])
        size = self.micro_batches * program.bytes_in(uses)

        def worth(index: int) -> float:
            before, cut, after = *cuts[index - 1 : index + 1], (cuts[index + 1 : index + 2] or [horizon])[0]
            own = program.bytes_in(number for number in program.live[cut] if uses[number] == 1)
            steps = (after - cut + 1) if after == horizon else after - cut
            return self._distance(before, cut) * steps / (own or 0.1 * program.bytes_in(program.live[cut]) or 1)

        while size > room and cuts[1:]:
            live = program.live[cuts.pop(min(range(1, len(cuts)), key=worth))]
            uses.subtract(live)
            size -= self.micro_batches * program.bytes_in(number for number in live if not uses[number])
        return cuts, size

    def step(self, target: int, gradient: int = 0, next_gradient: int = 0) -> Step:
        program, start = self.program, max(cut for cut in self.held if cut <= target)
        working = 2.0 * max(program.sizes)
        if gradient:
            working += program.made_before[gradient] - program.made_before[target]
            working += max(self._bytes(gradient), self._bytes(next_gradient))
        elif target == self.end:
            working += self._bytes(target)  # its gradient
        last, horizon = (target - 2, target - 2) if gradient else (target, self.end)
        new = [cut for cut in range(start + 1, min(last + 1, self.end)) if cut % CUTS_PER_LAYER < 2]
        earlier = [cut for cut in self.held if cut <= max(0, last)]
        # What this step starts from stays until its last micro-batch has run.
        self.held, size = self._fitting(earlier + new, horizon, self.room - working)
        self.work += self._distance(start, target) + 2 * self._distance(target, gradient or target)
        self.peak = max(self.peak, size + working)
        return Step(start, target, tuple(self.held), gradient, next_gradient)

    def next_gradient(self, target: int, gradient: int) -> int:
        "Return the nearest cut after `target` whose gradients leave room for the rest."
        allowed = max(self.room / 2, self._bytes(gradient))
        cuts = (cut for cut in range(target + 1, gradient + 1) if self._bytes(cut) <= allowed)
        return next(cuts)


def schedule(
    program: Program,
    micro_batches: float,  # like that one, in the window
    room: float,  # in bytes
) -> Schedule:
    "Return the steps that find every layer's statistics with the least work that `room` allows."
    scheduler = _Scheduler(program, micro_batches, room)
    layers = range(1, scheduler.end - 1, CUTS_PER_LAYER)
    forward = [scheduler.step(cut) for cut in layers]
    work, peak = scheduler.work, scheduler.peak
    output, backward, gradient = scheduler.step(scheduler.end), [], scheduler.end
    for cut in reversed(layers):
        x = program.at_layer(cut).args[0]
        if not getattr(x, "is_detached", True):  # or nothing needs its sums
            backward.append(scheduler.step(cut, gradient, gradient := scheduler.next_gradient(cut, gradient)))
    if program.output is None or scheduler.peak > room:
        return Schedule(forward, output, [], work, peak)
    return Schedule(forward, output, backward, scheduler.work, scheduler.peak)
