"""A loss as a sum of terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradlint.static.checks.evidence import ancestors
from gradlint.static.trace import PassEvent
from gradlint.static.values import MARKS, OUTSIDE, Op, Stage, Tensor

_SUMS = (Op.ADD, Op.SUB, Op.LINEAR)
_PASSES = (*_SUMS, Op.CLONE, Op.MOVE, Op.CAST, Op.VIEW, Op.GATHER, Op.EITHER)


class Term(NamedTuple):
    node: Tensor
    whole: Tensor | None  # the sum that it is a part of; None if it is all of the loss
    living: list[Tensor]  # the other parts of that sum


def summands(node: Tensor) -> Iterator[Tensor]:
    yield node
    for each in ancestors(node, lambda each: each.op in _PASSES):
        yield from each.parents


def losses_in(node: Tensor) -> Iterator[Tensor]:
    """Its summands, also where they are stacked and then summed."""
    for each in summands(node):
        yield each
        for stacked in each.parents if each.op == Op.SUM else ():
            yield from (part for part in summands(stacked) if part.stage)


def _summed(node: Tensor, alive: int) -> tuple[Tensor, ...]:
    """The operands in which a node is linear."""
    if node.op in _PASSES or node.op == Op.SUM:
        return node.parents
    living = [each for each in node.parents if each.live & alive & ~OUTSIDE]
    living = living or [each for each in node.parents if each.live & alive]
    if len(living) == 1 and (node.op == Op.MUL or (node.op == Op.DIV and living[0] is node.parents[0])):
        return (living[0],)
    return ()


def live(loss: Tensor) -> set[Tensor]:
    """Every sum and every term that has a graph."""
    seen: set[Tensor] = set()
    stack = [loss]
    while stack:
        node = stack.pop()
        if node.live and node not in seen:
            seen.add(node)
            stack += _summed(node, -1)
    return seen


def dead(sink: PassEvent, alive: int) -> Iterator[Term]:
    """The terms that came through a cut, and that reach none of the trainables `alive`."""
    if not sink.loss.live & alive:
        yield Term(sink.loss, None, [])
        return
    seen: set[Tensor] = set()
    stack = [(sink.loss, sink.certain)]  # with whether it is sure to be a scalar
    while stack:
        node, scalar = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        parts = _summed(node, alive)
        living = [part for part in parts if part.live & alive]
        stack += ((part, scalar and node.op != Op.SUM) for part in reversed(living))
        for part in parts if node.op in _SUMS else ():
            if not part.live & alive and part.cuts > MARKS and (scalar or _are_losses(part, living, sink)):
                yield Term(part, node, living)


def _are_losses(part: Tensor, living: list[Tensor], sink: PassEvent) -> bool:
    """In `(prediction - target).mean()` the target is no term."""
    if not part.stage:
        return False
    if sink.certain:
        return all(other.stage for other in living)
    return any(other.stage is Stage.LOSS or (other.stage and other.live > OUTSIDE) for other in living)
