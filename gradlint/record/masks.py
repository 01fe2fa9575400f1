"""Sets of trainables are integers, with one bit for each, since every operation takes their union."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

EVERYTHING = -1


def union(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total


def indices(mask: int) -> Iterator[int]:
    """The positions of the bits in a finite set, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
