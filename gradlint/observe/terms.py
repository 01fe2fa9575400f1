"""Follows a loss as a sum of terms, so that a term with no path to anything that trains can be told from a target."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradlint.observe.operations import Operation
from gradlint.observe.values import ONLY_TRAINABLES, TracedValue, join

MOST_TERMS = 64
MOST_LINEAR_SOURCES = 8


def terms_of(value: TracedValue) -> tuple[TracedValue, ...]:
    return value.terms or (value,)


def follow(
    operation: Operation, inputs: list[tuple[Any, TracedValue]], args: tuple[Any, ...], out: Tensor, made: TracedValue
) -> None:
    """Give `made`, the value of `out`, its terms. `inputs` pairs each tracked argument with its value."""
    linearity = operation.linearity
    if linearity in ("add", "subtract", "join"):
        _add(operation, inputs, out, made)
        return
    main = inputs[0]
    if linearity != "keep":
        live = [pair for pair in inputs if pair[1].live]
        main = live[0] if live else max(inputs, key=lambda pair: pair[1].terms is not None)
        weights = [pair for pair in inputs if pair is not main]
        if len(live) > 1 or any(value.last and not _is_scalar(weight) for weight, value in weights):
            return
        if linearity == "divide" and main[0] is not args[0]:
            return
        if any(type(factor) in (int, float) and factor == 0 for factor in args):
            made.terms = (
                TracedValue(made.live, None, made.site, made.tick, made.ingredients),
            )  # switched off on purpose
            return
    value = main[1]
    made.terms, made.loss_like, made.straight_through = value.terms, value.loss_like, value.straight_through
    made.linear_in = identities(value)
    made.weighted = linearity == "multiply" and any(type(factor) is float for factor in args)


def identities(value: TracedValue) -> tuple[int, ...]:
    return (value.serial, *value.linear_in[:MOST_LINEAR_SOURCES])


def _is_scalar(operand: Any) -> bool:
    return not isinstance(operand, Tensor) or operand.numel() == 1


def _add(operation: Operation, inputs: list[tuple[Any, TracedValue]], out: Tensor, made: TracedValue) -> None:
    values = [value for _, value in inputs]
    made.linear_in = tuple(serial for value in values[:MOST_LINEAR_SOURCES] for serial in identities(value)[:4])
    made.loss_like = any(value.loss_like for value in values)
    if out.numel() != 1 and made.upstream is None and not any(value.terms for value in values) and not made.loss_like:
        return  # a residual connection
    dead = [(operand, value) for operand, value in inputs if not value.live and value.last]
    if operation.linearity == "join":
        # Item assignment fills a vector of terms one by one, and its first input is that vector.
        parts = inputs[1:] if operation.in_place and len(inputs) > 1 else inputs
        splits = all(_is_scalar(operand) or value.loss_like for operand, value in parts)
    elif out.numel() == 1:
        splits = True
    else:
        loss_like = made.loss_like and all(value.loss_like or _is_scalar(operand) for operand, value in dead)
        splits = (loss_like and operation.linearity == "add") or all(value.weighted for _, value in dead)
    if not splits:
        return
    terms = [term for value in values for term in terms_of(value)]
    if dead and made.live:
        alive = {serial for value in values if value.live for serial in identities(value)}
        alive.update(serial for term in terms if term.live for serial in identities(term))
        made.straight_through = any(alive.intersection(value.linear_in) for _, value in dead)
        if made.straight_through or any(value.straight_through for value in values):
            # A straight-through estimate or a baseline: the constant sets the value, and its twin the gradient.
            terms = [term for term in terms if term.live]
    made.terms = _folded(terms)


def _folded(terms: list[TracedValue]) -> tuple[TracedValue, ...]:
    """One term for each kind: a penalty that is summed over every parameter stays one."""
    kinds: dict[tuple[Any, ...], TracedValue] = {}
    for term in terms:
        key = (tuple(term.last), bool(term.last) and bool(term.live) and term.live, term.ingredients == ONLY_TRAINABLES)
        if (known := kinds.get(key)) is None:
            kinds[key] = term
        elif term.live & ~known.live or term.last:
            kinds[key] = _both(known, term)
    return tuple(kinds.values())[:MOST_TERMS]


def _both(first: TracedValue, second: TracedValue) -> TracedValue:
    both = first.with_upstream(join(first.upstream, second.upstream))
    both.live |= second.live
    return both
