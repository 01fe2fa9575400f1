"""Evaluating expressions."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from gradlint.source import ir
from gradlint.static import attributes, branches, calls, conditions, containers, loops, operators, scopes, statements
from gradlint.static.python.values import (
    FALSE,
    NONE,
    TRUE,
    Arguments,
    Constant,
    Deferred,
    Dictionary,
    FunctionValue,
    GuardTest,
    Sequence,
    Unknown,
    Value,
    is_true,
)
from gradlint.static.run import Run
from gradlint.static.values import Tensor

_LONGEST_DISPLAY = 200  # longer ones are tables of data
_FREEZES = re.compile(r"(?<!un)(freez|frozen)", re.IGNORECASE)


def evaluate(run: Run, node: ir.Expr) -> Value:
    return _EVALUATORS[type(node)](run, node)


def condition(run: Run, node: ir.Expr) -> Value:
    """A switch that is there to freeze something stays undecided when it is on, since the cut is what was asked for."""
    value = evaluate(run, node)
    asked = is_true(value) and isinstance(node, ir.Name | ir.Attribute) and _FREEZES.search(node.name)
    return Unknown() if asked else value


def _const(run: Run, node: ir.Const) -> Value:
    value = node.value
    return NONE if value is None else TRUE if value is True else FALSE if value is False else Constant(value)


def _name(run: Run, node: ir.Name) -> Value:
    scope = run.frame.scope
    value = scope.slots.get(node.name)
    if value is None or type(value) is Deferred:
        value = scopes.lookup(run, scope, node.name)
    if type(value) is Tensor:
        value.read = True
    return value


def _attribute(run: Run, node: ir.Attribute) -> Value:
    return attributes.load(run, evaluate(run, node.value), node.name, run.site(node))


def _subscript(run: Run, node: ir.Subscript) -> Value:
    return containers.get_item(run, evaluate(run, node.value), evaluate(run, node.index), run.site(node))


def _slice(run: Run, node: ir.Slice) -> Value:
    bounds = [evaluate(run, bound) for bound in node.bounds]
    known = [bound.value for bound in bounds if type(bound) is Constant]
    return Constant(slice(*known) if len(known) == 3 else slice(..., ...))


def _spread(run: Run, nodes: tuple[ir.Expr, ...]) -> tuple[list[Value], bool]:
    """The items of a display or the positional arguments of a call, and whether those are exact."""
    values: list[Value] = []
    exact = True
    for node in nodes:
        if type(node) is ir.Starred:
            found = containers.consume(run, evaluate(run, node.value), run.frame.site)
            values += found.values
            exact = exact and found.exact
        else:
            values.append(_EVALUATORS[type(node)](run, node))
    return values, exact


def call(run: Run, node: ir.Call, discarded: bool = False) -> Value:
    callee = node.callee
    target = evaluate(run, callee.value if type(callee) is ir.Attribute else callee)
    args, exact = _spread(run, node.args)
    made = Arguments(args, {}, run.site(node), not exact, discarded)
    for name, argument in node.keywords:
        value = evaluate(run, argument)
        if name is not None:
            made.keywords[name] = value
        elif type(value) is Dictionary:
            made.loose |= value.open
            made.keywords.update((key if type(key) is str else "**", item) for key, item in value.slots.items())
        else:
            made.loose, made.keywords["**"] = True, value
    if type(callee) is ir.Attribute:
        return calls.method(run, target, callee.name, made)
    return calls.call(run, target, made)


def _binary(run: Run, node: ir.Binary) -> Value:
    return operators.binary(run, node.operator, evaluate(run, node.left), evaluate(run, node.right), run.site(node))


def _unary(run: Run, node: ir.Unary) -> Value:
    if node.operator == "not":
        return conditions.negation(run, condition(run, node.operand))
    return operators.unary(run, node.operator, evaluate(run, node.operand), run.site(node))


def _logical(run: Run, node: ir.Logical) -> Value:
    left = condition(run, node.left)
    known = branches.truth(run, left)
    if known is not None:
        return condition(run, node.right) if known is (node.operator == "and") else left
    right = condition(run, node.right)
    if type(right) is Constant and bool(right.value) is (node.operator == "or") and type(right.value) is bool:
        return right
    return left if is_true(right) or right is FALSE else branches.join(run, (left, right))


def _compare(run: Run, node: ir.Compare) -> Value:
    return conditions.compare(run, node.operator, evaluate(run, node.left), evaluate(run, node.right), run.site(node))


def _conditional(run: Run, node: ir.Conditional) -> Value:
    test = condition(run, node.test)
    known = branches.truth(run, test)
    guards = run.guards

    def arm(passed: bool) -> Value:
        run.guards += (GuardTest(run.frame.scope.file, node.test, run.frame.statement, passed, known is not None),)
        try:
            return evaluate(run, node.then if passed else node.otherwise)
        finally:
            run.guards = guards

    return branches.any_of(run, (True, False), arm) if known is None else arm(known)


def _display(run: Run, node: ir.Display) -> Value:
    if len(node.items) > _LONGEST_DISPLAY:
        return Sequence(node.kind, (Unknown(),), False, run.clock)
    values, exact = _spread(run, node.items)
    return Sequence(node.kind, tuple(values), exact, run.clock)


def _dict(run: Run, node: ir.DictDisplay) -> Value:
    made = Dictionary(run.clock)
    made.open = len(node.pairs) > _LONGEST_DISPLAY
    for key, value in () if made.open else node.pairs:
        if key is None:
            containers.merge_into(run, made, evaluate(run, value), run.frame.site)
        else:
            containers.put(run, made, containers.key_of(evaluate(run, key)), evaluate(run, value))
    return made


def _walrus(run: Run, node: ir.Walrus) -> Value:
    value = evaluate(run, node.value)
    statements.assign(run, node.target, value)
    return value


def _yield(run: Run, node: ir.Yield) -> Value:
    value, frame = evaluate(run, node.value), run.frame
    if frame.on_yield is not None:
        frame.on_yield(value)
        return NONE
    values: tuple[Value, ...] = (value,)
    if node.delegates:
        found = containers.consume(run, value, frame.site)
        values, frame.left_early = found.values, frame.left_early or not found.exact
    if run.undecided_since(frame.scope.born):
        values = tuple(branches.perhaps(run, each) for each in values)
    frame.left_early |= run.undecided_since(frame.scope.born) or run.widening > frame.scope.born
    frame.yielded += values
    return NONE


def _text(run: Run, node: ir.Text) -> Value:
    parts = [evaluate(run, part) for part in node.parts]
    known = [str(part.value) for part in parts if type(part) is Constant]
    return Constant("".join(known)) if len(known) == len(parts) else Unknown()


_EVALUATORS: dict[type, Callable[[Run, Any], Value]] = {
    ir.Const: _const,
    ir.Name: _name,
    ir.Opaque: lambda run, node: Unknown(),
    ir.Attribute: _attribute,
    ir.Subscript: _subscript,
    ir.Slice: _slice,
    ir.Starred: lambda run, node: evaluate(run, node.value),
    ir.Call: call,
    ir.Binary: _binary,
    ir.Unary: _unary,
    ir.Logical: _logical,
    ir.Compare: _compare,
    ir.Conditional: _conditional,
    ir.Display: _display,
    ir.DictDisplay: _dict,
    ir.Comprehension: lambda run, node: loops.comprehension(run, node),
    ir.Walrus: _walrus,
    ir.Yield: _yield,
    ir.Text: _text,
    ir.Lambda: lambda run, node: FunctionValue(node.function, run.frame.scope),
}
