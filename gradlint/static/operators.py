"""Arithmetic on anything, and methods of strings."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from gradlint.static import branches, calls, classes, containers, graph, tensors, writes
from gradlint.static.python.values import (
    ITEMS,
    Arguments,
    Constant,
    Dictionary,
    Instance,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
)
from gradlint.static.run import Run
from gradlint.static.values import Kind, Op, Tensor

_ARITHMETIC: dict[str, Callable[[Any, Any], object]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod,
}  # fmt: skip
_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_STRING_METHODS = frozenset(
    {
        "endswith", "find", "lower", "partition", "removeprefix", "removesuffix", "replace", "rpartition", "rsplit",
        "split", "startswith", "strip", "upper",
    }
)  # fmt: skip
_LARGEST = 2**40
_LONGEST = 200


def binary(run: Run, symbol: str, left: Value, right: Value, site: Site) -> Value:
    kinds = type(left), type(right)
    if Union in kinds:
        if type(left) is Union:
            return branches.join(run, [binary(run, symbol, option, right, site) for option in left.options])
        assert type(right) is Union
        return branches.join(run, [binary(run, symbol, left, option, site) for option in right.options])
    if type(left) is Constant and type(right) is Constant:
        return _constant(symbol, left.value, right.value)
    if type(left) is Constant and type(left.value) is str:
        return Unknown()
    if isinstance(left, Instance) and (method := classes.bound_member(run, left, f"__{_NAMES.get(symbol)}__")):
        return calls.call(run, method, Arguments([right], {}, site))
    if (Sequence in kinds and (symbol != "*" or Tensor not in kinds or Constant in kinds)) or Dictionary in kinds:
        return _combine(run, symbol, left, right, site)
    if Tensor in kinds or any(type(value) is Unknown and graph.live_of(value) for value in (left, right)):
        return tensors.binary(run, symbol, left, right, site)
    return Unknown()


def _constant(symbol: str, left: Any, right: Any) -> Value:
    if isinstance(left, str) and symbol == "%":
        plain = left.count("%") == 1 and ("%d" in left or "%s" in left) and isinstance(right, int | str)
        return Constant(left.replace("%d", "%s") % right) if plain else Unknown()
    texts = isinstance(left, str) and isinstance(right, str) and len(left) < _LONGEST
    numbers = all(isinstance(each, int | float) and abs(each) < _LARGEST for each in (left, right))
    try:
        return Constant(_ARITHMETIC[symbol](left, right)) if texts or numbers else Unknown()
    except (ArithmeticError, KeyError, TypeError):
        return Unknown()


def _combine(run: Run, symbol: str, left: Value, right: Value, site: Site) -> Value:
    if Dictionary in (type(left), type(right)):
        merged = containers.new_dict(run, Arguments([left], {}, site))
        containers.merge_into(run, merged, right, site)
        return merged
    sequence, other = (left, right) if type(left) is Sequence else (right, left)
    assert type(sequence) is Sequence
    found = sequence.items
    if symbol == "*":
        times = other.value if type(other) is Constant else None
        if found.exact and type(times) is int and times * len(found.values) <= 8:
            return Sequence(sequence.kind, found.values * times, True, run.clock)
        return Sequence(sequence.kind, found.values, False, run.clock)
    if symbol in ("-", "&"):
        kept = tuple(branches.perhaps(run, value) for value in containers.items(run, left, site).values)
        return Sequence(sequence.kind, kept, False, run.clock)
    first, second = containers.items(run, left, site), containers.items(run, right, site)
    made = Sequence(sequence.kind, (), True, run.clock)
    containers.replace(run, made, first.values + second.values, first.exact and second.exact and not run.widening)
    return made


def update(run: Run, symbol: str, old: Value, value: Value, site: Site) -> Value:
    """`old += value` and the like."""
    if type(old) is Sequence and old.kind != "tuple" and symbol in ("+", "|"):
        found = containers.consume(run, value, site)
        containers.extend(run, old, found.values, found.exact)
        return old
    if isinstance(old, Instance) and ITEMS in old.slots:
        calls.method(run, old, "extend", Arguments([value], {}, site))
        return old
    if type(old) is Tensor and old.kind is Kind.TENSOR and (old.op != Op.EITHER or old.alias) and symbol in _NAMES:
        return writes.in_place(run, old, _NAMES[symbol] + "_", graph.operands(run, (value,)), site)
    return binary(run, symbol, old, value, site)


def unary(run: Run, symbol: str, operand: Value, site: Site) -> Value:
    if type(operand) is Constant and isinstance(operand.value, int | float) and symbol == "-":
        return Constant(-operand.value)
    nodes = graph.operands(run, (operand,))
    if not nodes:
        return Unknown()
    return graph.derive(run, Op.OTHER if symbol == "~" else Op.LINEAR, nodes, site, nodes[0].kind)


def string_method(run: Run, text: str, name: str, call: Arguments) -> Value:
    args = [containers.key_of(value) for value in call.args]
    if call.keywords or call.loose or not all(isinstance(each, str | int | tuple) for each in args):
        return Unknown()
    if name == "format" and text.count("{") == text.count("{}") == len(args):
        return Constant(text.replace("}", "}}").replace("{}}", "{}").format(*args))
    try:
        result = getattr(text, name)(*args) if name in _STRING_METHODS and len(text) < _LONGEST else None
    except (TypeError, ValueError, OverflowError):
        return Unknown()
    if isinstance(result, list | tuple):
        return Sequence("list", tuple(map(Constant, result)), True, run.clock)
    return Unknown() if result is None else Constant(result)
