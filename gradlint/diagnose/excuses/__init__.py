"""Why something that looks like a bug may be meant. An excuse is a named function with a reason.

It is given the record, the victims, and the piece of evidence that the rule has in hand. Its name, with hyphens, is
the `reason` that `--show-skipped` prints.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gradlint.record.record import Record

Evidence = TypeVar("Evidence", contravariant=True)
E = TypeVar("E")


@dataclass(frozen=True)
class Excuse(Generic[Evidence]):
    name: str
    reason: str
    covers: Callable[[Record, int, Evidence], int]  # the victims for which it holds
    only_lowers: bool = False  # the finding stays, as a note


def spares(reason: str) -> Callable[[Callable[[Record, int, E], int]], Excuse[E]]:
    """Marks a function that returns the victims that are to be left out of the finding."""
    return lambda test: Excuse(_name(test), reason, test)


def withholds(reason: str) -> Callable[[Callable[[Record, int, E], object]], Excuse[E]]:
    """Marks a function that returns whether the whole finding is to be withheld."""
    return lambda test: Excuse(_name(test), reason, _for_all(test))


def lowers(reason: str) -> Callable[[Callable[[Record, int, E], object]], Excuse[E]]:
    """Marks a function that returns whether the finding is to be only a note."""
    return lambda test: Excuse(_name(test), reason, _for_all(test), only_lowers=True)


def _name(test: Callable[..., object]) -> str:
    return test.__name__.replace("_", "-")


def _for_all(test: Callable[[Record, int, E], object]) -> Callable[[Record, int, E], int]:
    return lambda record, victims, evidence: victims if test(record, victims, evidence) else 0
