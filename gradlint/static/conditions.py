"""Comparisons and tests of type. An undecided test gives the same value each time, so that two of them can agree."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from gradlint.static import branches, classes, containers, graph, opaque, tensors
from gradlint.static.python.values import (
    FALSE,
    TRUE,
    ClassValue,
    Constant,
    Dictionary,
    External,
    Instance,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
    is_none,
    options,
)
from gradlint.static.run import Run
from gradlint.static.values import OUTSIDE, Kind, Op, OptimizerValue, Tensor

_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq, "is": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_NEGATED = {"!=": "==", "is not": "is", "not in": "in"}
_PLAIN_TYPES = frozenset({"bool", "dict", "float", "int", "list", "set", "str", "tuple"})


def verdict(known: bool | None) -> Value:
    return Unknown() if known is None else TRUE if known else FALSE


def negation(run: Run, value: Value) -> Value:
    known = branches.truth(run, value)
    if known is not None or type(value) is not Unknown:
        return verdict(None if known is None else not known)
    if value.opposite is None:
        value.opposite = Unknown()
        value.opposite.opposite = value
    return value.opposite


def compare(run: Run, symbol: str, left: Value, right: Value, site: Site) -> Value:
    if symbol in _NEGATED:
        result = compare(run, _NEGATED[symbol], left, right, site)
        return result if type(result) is Tensor else negation(run, result)
    if symbol == "in":
        return verdict(containers.contains(run, right, left, site.start))
    if type(left) is Constant and type(right) is Constant:
        try:
            return verdict(_ORDERS[symbol](left.value, right.value))
        except TypeError:
            return Unknown()
    if type(left) is Unknown and type(right) is Constant and (left.live or graph.live_of(left)) <= OUTSIDE:
        return opaque.test(left, (symbol, containers.key_of(right)))
    if is_none(right):
        return verdict(_is_none(run, left))
    if isinstance(left, External | ClassValue) and isinstance(right, External | ClassValue) and symbol in ("is", "=="):
        return verdict(_same_class(left, right))
    if symbol == "is":
        distinct = isinstance(left, Instance) and isinstance(right, Instance) and not run.widening
        return verdict(True if left is right else False if distinct else None)
    if Tensor in (type(left), type(right)) and not any(isinstance(containers.key_of(v), str) for v in (left, right)):
        return tensors.compare(run, symbol, left, right, site)
    return Unknown()


def _is_none(run: Run, value: Value) -> bool | None:
    if type(value) is Union:
        return _agreed([_is_none(run, option) for option in value.options])
    if type(value) is Tensor:
        if value.op == Op.EITHER:
            return _agreed([_is_none(run, parent) for parent in value.parents])
        return None if value.op == Op.GRAD or (value.kind is Kind.MAYBE and value.op != Op.LAYER) else False
    if type(value) is Constant:
        return value.value is None
    return None if type(value) in (Unknown, External) else False


def _same_class(left: External | ClassValue, right: External | ClassValue) -> bool | None:
    if type(left) is not External or type(right) is not External:
        return left is right
    names = [each.path.rpartition(".")[2] for each in (left, right)]
    if names[0] == names[1]:
        return True
    is_plain = left.path.startswith(("builtins.", "torch.nn.")) and right.path.startswith(("builtins.", "torch."))
    return False if is_plain else None


def _agreed(answers: list[bool | None]) -> bool | None:
    return answers[0] if len(set(answers)) == 1 else None


def is_instance(run: Run, value: Value, kind: Value) -> bool | None:
    if type(value) is Union:
        return _agreed([is_instance(run, option, kind) for option in value.options])
    if type(kind) is Sequence:
        answers = [is_instance(run, value, each) for each in kind.items.values]
        return True if True in answers else None if None in answers or not kind.items.exact else False
    if type(value) is Tensor and (value.kind is not Kind.TENSOR or value.op == Op.EITHER or value.live == OUTSIDE):
        return None
    if type(kind) is ClassValue:
        if isinstance(value, Instance):
            return value.cls is not None and kind in value.cls.lineage
        return False if type(value) in (Constant, Tensor, Dictionary) else None
    return _is_external(run, value, kind.path) if type(kind) is External else None


def _is_external(run: Run, value: Value, path: str) -> bool | None:
    name = path.rpartition(".")[2]
    closed = path.startswith("torch.") or (path.startswith("builtins.") and name in _PLAIN_TYPES)
    match value:
        case Constant():
            return any(base.__name__ == name for base in type(value.value).__mro__) or (False if closed else None)
        case Sequence():
            return value.kind == name or (False if closed else None)
        case Dictionary():
            return name in ("dict", "Mapping") or (False if closed else None)
        case Tensor():
            if name == "Parameter":
                trainable = graph.single_trainable(run, value)
                return trainable is not None and trainable.kind != "bare"
            return name == "Tensor" or (False if closed and name != "Variable" and "Tensor" not in name else None)
        case Instance():
            if value.is_module and name in ("Module", value.layer):
                return True
            abstract = name.startswith("_") or name.endswith("Base") or name in value.layer
            return False if closed and not abstract and not classes.has_unseen_base(value) else None
        case OptimizerValue():
            return name == "Optimizer" or (False if path.startswith("builtins.") else None)
    return None


def has_attribute(run: Run, value: Value, name: str | None) -> bool | None:
    answers: list[bool | None] = []
    for option in options(value):
        if not isinstance(option, Instance) or name is None:
            return None
        if name in option.slots or (option.cls is not None and classes.defines(option.cls, name)):
            answers.append(True)
        else:
            sure = run.trace.whole_program and not classes.has_unseen_base(option) and not option.has_unknown_names
            answers.append(False if sure and (option.cls is not None or name in ("weight", "bias")) else None)
    return _agreed(answers)
