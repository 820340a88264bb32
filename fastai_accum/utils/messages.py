"""Warnings that come once, and checks of arguments"""

import numbers
import warnings
from typing import Any


class AccumulationWarning(UserWarning):
    "Training goes on, but its updates may not be those of the large batch that was asked for."


class Warnings:
    "Gives one warning for each topic, and keeps them for `check_accumulation`."

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.given: dict[str, str] = {}

    def once(self, topic: str, message: str) -> None:
        if topic not in self.given:
            if not self.quiet:
                warnings.warn(message, AccumulationWarning, stacklevel=2)
            self.given[topic] = message

    def say(self, topic: str, message: str) -> None:
        "Print `message` once. It is no warning, since nothing is wrong."
        if topic not in (said := vars(self).setdefault("said", set())) and not self.quiet:
            said.add(topic)
            print(message)


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    "`value` as an `int`, or an error that names the argument."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def true_or_false(name: str, value: Any) -> bool:
    "Return `value`, or raise an error that names the argument."
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value


def names(text: str) -> frozenset[str]:
    "The words of `text`, for a long table of names."
    return frozenset(text.split())


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
