"""Say what the least budget is, and what would lower it"""

import math
from contextlib import suppress
from functools import partial
from operator import attrgetter

import torch
import torch.distributed as dist
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper

from fastai_accum.budget.ladder import Choice, Ladder, Rung, may_step_in_backward
from fastai_accum.budget.sizing import advice_for
from fastai_accum.measure.held import LOADING, bucket_bytes, optimizer_cost, optimizer_state, usable_memory
from fastai_accum.measure.peaks import training_only, ways_to_freeze
from fastai_accum.model.blocks import blocks_of
from fastai_accum.model.wrappers import is_fully_sharded
from fastai_accum.rotation.rotate import RotateLayers
from fastai_accum.stepping.obstacles import possible_readers
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.sizes import bytes_in, show_bytes, show_need


def _with_other_optimizers(learn: Learner, peak: float) -> dict[str, float]:
    trained = [each for each in learn.model.parameters() if each.requires_grad]
    state, size = optimizer_cost(learn).state, bytes_in(trained)
    eight_bits = 2.04 * sum(each.numel() for each in trained) / max(size, 1)  # two moments, and their scales
    adafactor = optimizer_state(learn, partial(OptimWrapper, opt=torch.optim.Adafactor))
    others = {"an 8-bit Adam": eight_bits, "torch's Adafactor": adafactor}
    return {name: peak - (state - other) * size for name, other in others.items()}


def _with_more_processes(learn: Learner, least: Choice) -> dict[str, float]:
    parameters = list(learn.model.parameters())
    trained = bytes_in(each for each in parameters if each.requires_grad)
    held = bytes_in(parameters) + trained * (1 + optimizer_cost(learn).state)
    now, working = 1, trained * least.rung.steps
    if is_fully_sharded(learn.model):
        now = dist.get_world_size()
    else:  # what FSDP gathers and sends
        blocks = [bytes_in(block.parameters()) for block in blocks_of(learn.model)]
        working += 3 * (bytes_in(parameters) - sum(blocks)) + 5 * max(blocks)
    return {
        f"to_sharded on {count} processes, for each,": least.peak - held * (1 - now / count) + working
        for count in (2 * now, 8 * now)
    }


def _with_fewer_layers(ladder: Ladder, least: Choice) -> dict[str, float]:
    learn, found, ceiling = ladder.learn, {}, usable_memory(ladder.learn)
    for name, trained in ways_to_freeze(learn).items():
        with training_only(learn, trained), may_fail():
            frozen = Ladder(learn, least.peak)
            found[name] = min(
                frozen.least_on(rung, ceiling).peak for rung in (Rung(), least.rung._replace(steps=False))
            )
    if not any(isinstance(each, RotateLayers) or is_a(each, "GANTrainer") for each in learn.cbs):
        with suppress(ValueError):  # there is nothing to rotate
            saving, plain = RotateLayers(0.25).forecast(learn), least
            if least.rung.steps:
                plain = ladder.least_on(least.rung._replace(steps=False), ceiling)
            found["RotateLayers(0.25)"] = plain.peak - saving.full + saving.rotated
    return found


def refusal(ladder: Ladder) -> str:
    "Return the message for a budget that no plan fits."
    learn, least = ladder.learn, ladder.least()
    # The room decides whether large outputs are held whole, so look again with the room that this budget would leave.
    if (least.size or least.cause == "validation") and least.peak < math.inf:
        again = Ladder(learn, least.peak).least_on(least.rung, usable_memory(learn))
        least = max(least, again, key=attrgetter("peak"))
    parameters = list(learn.model.parameters())
    trained = bytes_in(each for each in parameters if each.requires_grad)
    state = trained * (optimizer_cost(learn).state + (not least.rung.steps))
    sentences = [
        f"No plan fits {show_bytes(ladder.budget)}. The smallest budget that would is {show_need(least.peak)}, set by "
        f"{least.cause}. The weights take {show_bytes(bytes_in(parameters))}, the gradients and the optimizer's state "
        f"{show_bytes(state)}, and the batch of {ladder.training.samples} takes {show_bytes(ladder.training.nbytes)}."
    ]
    if ladder.is_set:
        sentences.append("That is with the sizes that your callbacks set: without them, it may be less.")
    if least.cause == LOADING:
        sentences.append(advice_for(LOADING, ladder.training.samples))
    if (readers := possible_readers(learn)) and may_step_in_backward(learn):
        sentences.append(
            f"StepInBackward was not tried, because {readers[0]} may use the gradients. If it does not, add "
            "StepInBackward() to the callbacks yourself."
        )
    measured = {} if ladder.replicas.count > 1 else _with_fewer_layers(ladder, least)
    estimated = _with_other_optimizers(learn, least.peak) | (
        {} if bucket_bytes(learn) else _with_more_processes(learn, least)
    )
    for peaks, about in (measured, ""), (estimated, "about "):
        lower = {name: peak for name, peak in peaks.items() if peak < 0.95 * least.peak}
        sentences += [f"With {name} it would be {about}{show_need(peak)}." for name, peak in lower.items()]
    return " ".join(sentences)
