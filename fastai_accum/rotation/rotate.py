"""Choosing which layers train, and freeing the rest"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.engine import Engine
from fastai_accum.core.parameters import drop_state, move_state
from fastai_accum.core.setup import Listener, Setup
from fastai_accum.measure.held import optimizer_cost
from fastai_accum.model.blocks import outermost, repeated_blocks, select
from fastai_accum.model.wrappers import unwrapped
from fastai_accum.utils.fastai_private import optimized
from fastai_accum.utils.messages import whole_number
from fastai_accum.utils.sizes import bytes_in, show_bytes


def _size(parameters: set[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _fitting_parts(module: nn.Module, rotated: set[Tensor], most: float) -> list[set[Tensor]]:
    "Return the module's parameters as one unit, or by child if they are more than may train at once."
    whole = rotated.intersection(module.parameters())
    if _size(whole) <= most:
        return [whole]
    parts = [part for child in module.children() for part in _fitting_parts(child, rotated, most)]
    return [rotated.intersection(module.parameters(recurse=False)), *parts]


def _draws(units: list[set[Tensor]], most: float, seed: int) -> Iterator[set[Tensor]]:
    "Deal the units from a shuffled deck, so that each has a turn before any has another."
    generator, sizes = random.Random(seed), list(map(_size, units))
    deck: list[int] = []
    while True:
        hand: list[int] = []
        held = 0
        for _ in range(2):  # a deck that runs out is followed by the next
            deck = deck or generator.sample(range(len(units)), len(units))
            for index in list(deck):
                if index not in hand and (not hand or held + sizes[index] <= most):
                    hand.append(index)
                    deck.remove(index)
                    held += sizes[index]
            if deck:
                break
        yield set().union(*(units[index] for index in hand))


@dataclass(frozen=True, repr=False)
class RotationForecast:
    "Bytes of gradients and optimizer state."

    full: int  # When everything trains
    rotated: int  # At most, under rotation

    def __repr__(self) -> str:
        return (
            f"Gradients and optimizer state: {show_bytes(self.full)} now, at most {show_bytes(self.rotated)} with "
            "rotation. The weights stay, and so do most activations: MicroBatch and CheckpointActivations cut those."
        )


class RotateLayers(WindowCallback):
    "Train only a `fraction` of the layers' parameters at a time, and pick new layers every `every` updates."

    _conflicts = ("GANTrainer", "NonNativeMixedPrecision")
    _update_settings = ("_fraction", "_every")

    def __init__(
        self,
        fraction: float,  # The most that trains at once, as a share of the layers' parameters
        *,
        every: int = 1,  # Updates between draws
        layers: Any = None,  # Modules, classes or names such as "h.*.mlp"; None finds the repeated blocks
        always: Any = (),  # Modules, classes, parameters or names within the layers that always train
        seed: int | None = None,  # For the draw; None takes torch's initial seed
        park: bool = False,  # Keep a resting layer's optimizer state in host memory instead of dropping it
    ) -> None:
        if isinstance(fraction, bool) or not isinstance(fraction, int | float) or not 0 < fraction <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
        self._fraction, self._every = float(fraction), whole_number("every", every)
        self._layers, self._always, self._park = layers, always, park
        self._seed = torch.initial_seed() if seed is None else whole_number("seed", seed, least=None)
        self._updates = 0

    def forecast(self, learn: Learner) -> RotationForecast:
        "What rotating would save on `learn`, without running anything."
        units, most = self._units(learn.model, lambda parameter: parameter.requires_grad)
        rotated, trained = set().union(*units), [p for p in learn.model.parameters() if p.requires_grad]
        active = max(most, *map(_size, units)) / _size(rotated) * bytes_in(rotated)
        per_byte = 1 + optimizer_cost(learn).state
        return RotationForecast(
            round(per_byte * bytes_in(trained)), round(per_byte * (bytes_in(trained) - bytes_in(rotated) + active))
        )

    def _units(self, model: nn.Module, is_trainable: Callable[[Tensor], bool]) -> tuple[list[set[Tensor]], float]:
        "Return the sets of parameters that take turns, and how many values may train at once."
        model = unwrapped(model)
        chosen = repeated_blocks(model) if self._layers is None else select(model, self._layers, "layers")
        layers = outermost([layer for layer in chosen if isinstance(layer, nn.Module)])
        inside = {module for layer in layers for module in layer.modules()}
        # A weight that is tied to one outside the layers trains with that one.
        constant = {p for module in model.modules() if module not in inside for p in module.parameters(recurse=False)}
        for part in select(model, self._always, "always"):
            constant.update(part.parameters() if isinstance(part, nn.Module) else [part])
        rotated: set[Tensor] = {
            p for layer in layers for p in layer.parameters() if is_trainable(p) and p not in constant
        }
        if not rotated:
            raise ValueError(
                "RotateLayers found no repeated, trainable layers to rotate. Call learn.unfreeze(), or name the "
                'layers, as in RotateLayers(0.25, layers="blocks.*").'
            )
        most = self._fraction * _size(rotated) * (1 + 1e-9)
        return [part for layer in layers for part in _fitting_parts(layer, rotated, most) if part], most

    def _setup(self, is_fit: bool) -> Setup:
        if is_fit:  # refuse before anything has acted
            self._units(self.learn.model, lambda parameter: parameter.requires_grad)
        return Setup(contexts=(self._rotating,))

    def _for_reference(self, batches: int) -> "RotateLayers":
        return self

    @contextmanager
    def _rotating(self, engine: Engine) -> Iterator[Listener]:
        learn, updates = self.learn, 0
        if state := engine.bookmark.keep("rotation", lambda: {"updates": updates, "seed": self._seed}):
            updates, self._seed = state["updates"], state["seed"]
        else:
            updates = self._updates or engine.skipped_updates()
        self._seed = engine.replicas.exchange(self._seed)[0]
        rotated: set[Tensor] = set()
        resting: set[Tensor] = set()
        trainable: list[int] = []  # the parameters that the draws were made for
        draws: Iterator[set[Tensor]] = iter(())

        def before_update() -> None:
            nonlocal draws, rotated, resting, trainable
            if engine.freezer.is_warming_up:  # what is new trains without a break
                return
            engine.freezer.stop_frozen_from_drifting()
            now = [id(parameter) for parameter in learn.model.parameters() if parameter.requires_grad]
            is_new, trainable = now != trainable, now
            if is_new:  # as after `unfreeze`, or growth
                units, most = self._units(learn.model, engine.freezer.is_trainable)
                rotated = set().union(*units)
                draws = islice(_draws(units, most, self._seed), updates // self._every, None)
                if (largest := max(map(_size, units))) > most:
                    engine.warnings.once(
                        "fraction",
                        f"One layer alone holds {largest / _size(rotated):.0%} of the rotated parameters, more than "
                        f"fraction={self._fraction:g}. It will train by itself in its turn, so you save less memory "
                        "than you asked for. Name smaller layers with layers=, or raise fraction.",
                    )
            was_resting, resting = resting, rotated - next(draws) if is_new or not updates % self._every else resting
            engine.freezer.hold("rotation", resting)
            for parameter in resting - was_resting:
                if self._park:
                    move_state(learn.opt, parameter, torch.device("cpu"))
                else:
                    drop_state(learn.opt, parameter)
            for parameter in (was_resting - resting) & set(optimized(learn.opt)) if self._park else ():
                move_state(learn.opt, parameter, parameter.device)

        def after_update() -> None:
            nonlocal updates
            updates += 1
            engine.freezer.hold("rotation", ())  # so that it shows if the user freezes or thaws a layer

        engine.freezer.stop_frozen_from_drifting()
        try:
            yield Listener(before_update=before_update, after_update=after_update)
        finally:
            self._updates = updates if engine.is_real_fit else self._updates
            for parameter in resting:
                if parameter.device.type != "cpu":  # parked state would not fit, and cannot stay where it is
                    drop_state(learn.opt, parameter)
