"""The targets of an assignment, a `for` or a `del`."""

from __future__ import annotations

from gradlint.source import ir
from gradlint.static.python import attributes, branches, containers, iteration, scopes, subscripts
from gradlint.static.python.state import State
from gradlint.static.python.values import MISSING, Constant, Instance, Sequence, Value


def assign(run: State, target: ir.Expr, value: Value) -> None:
    if type(target) is ir.Name:
        if type(value) is not Constant:
            run.on_variable(target, value)
        scopes.assign(run, target.name, value)
    elif type(target) is ir.Attribute:
        attributes.assign(run, run.evaluate(target.value), target.name, value, run.frame.site)
    elif type(target) is ir.Subscript:
        holder = run.evaluate(target.value)
        subscripts.set_item(run, holder, run.evaluate(target.index), value, run.frame.site)
        run.on_subscript(target, holder)
    elif type(target) is ir.Display:
        for each, item in zip(target.items, _unpack(run, target.items, value), strict=True):
            assign(run, each.value if type(each) is ir.Starred else each, item)


def _unpack(run: State, targets: tuple[ir.Expr, ...], value: Value) -> list[Value]:
    star = next((index for index, target in enumerate(targets) if type(target) is ir.Starred), None)
    if star is None:
        return iteration.unpack(run, value, len(targets), run.frame.site)
    found = iteration.items(run, value, run.frame.site)
    end = len(found.values) - (len(targets) - star - 1)
    if found.exact and end >= star:
        return [*found.values[:star], Sequence("list", found.values[star:end], True, run.clock), *found.values[end:]]
    values = [branches.join(run, found.values)] * len(targets)
    values[star] = Sequence("list", found.values, False, run.clock)
    return values


def delete(run: State, target: ir.Expr) -> None:
    if type(target) is ir.Display:
        for each in target.items:
            delete(run, each)
    elif type(target) is ir.Subscript:
        containers.delete_item(run, run.evaluate(target.value), run.evaluate(target.index))
    elif type(target) is ir.Attribute and isinstance(holder := run.evaluate(target.value), Instance):
        run.store(holder, target.name, MISSING)
