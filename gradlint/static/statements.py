"""Running statements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradlint.source import ir
from gradlint.static import (
    attributes,
    branches,
    calls,
    classes,
    containers,
    decorators,
    expressions,
    loops,
    operators,
    ownership,
    scopes,
)
from gradlint.static.python.values import (
    MISSING,
    Arguments,
    Constant,
    Context,
    Deferred,
    Dictionary,
    GuardTest,
    Instance,
    Sequence,
    Unknown,
    Value,
    options,
)
from gradlint.static.run import Exit, NoGradRegion, OutOfFuel, Run
from gradlint.static.trace import DroppedResult
from gradlint.static.values import OUTSIDE, GradMode, Op, Tensor


def execute(run: Run, block: ir.Block) -> Exit:
    frame = run.frame
    for statement in block:
        run.fuel -= 1
        if run.fuel < 0:
            raise OutOfFuel
        frame.statement, frame.block, frame.began = statement, block, run.clock
        ending = _EXECUTORS[type(statement)](run, statement)
        if ending:
            return ending
    return Exit.NORMAL


def assign(run: Run, target: ir.Expr, value: Value) -> None:
    if type(target) is ir.Name:
        if type(value) is not Constant:
            ownership.name(run, value, target.name)
        scopes.assign(run, target.name, value)
    elif type(target) is ir.Attribute:
        attributes.assign(run, expressions.evaluate(run, target.value), target.name, value, run.frame.site)
    elif type(target) is ir.Subscript:
        holder = expressions.evaluate(run, target.value)
        containers.set_item(run, holder, expressions.evaluate(run, target.index), value, run.frame.site)
        if _is_lost(run, target.value, holder):
            run.trace.lost_writes.append(run.frame.site)
        if type(holder) is Tensor and isinstance(target.value, ir.Name | ir.Attribute):
            owner = run.building if type(target.value) is ir.Attribute else None
            ownership.note_store(run, holder, target.value.name, owner)
    elif type(target) is ir.Display:
        _unpack(run, target.items, value)


def _is_lost(run: Run, node: ir.Expr, holder: Value) -> bool:
    """`model.state_dict()[key] = value`. With `+=` the tensor is changed in place, and the model with it."""
    is_fresh = type(holder) is Dictionary and holder.origin is not None and holder.born > run.frame.began
    named = type(node) is ir.Call and type(node.callee) is ir.Attribute and node.callee.name == "state_dict"
    return is_fresh and named and type(run.frame.statement) is ir.Assign


def _unpack(run: Run, targets: tuple[ir.Expr, ...], value: Value) -> None:
    star = next((index for index, target in enumerate(targets) if type(target) is ir.Starred), None)
    if star is None:
        values = containers.unpack(run, value, len(targets), run.frame.site)
    else:
        found = containers.items(run, value, run.frame.site)
        end = len(found.values) - (len(targets) - star - 1)
        if found.exact and end >= star:
            rest = Sequence("list", found.values[star:end], True, run.clock)
            values = [*found.values[:star], rest, *found.values[end:]]
        else:
            values = [branches.join(run, found.values)] * len(targets)
            values[star] = Sequence("list", found.values, False, run.clock)
    for target, item in zip(targets, values, strict=True):
        assign(run, target.value if type(target) is ir.Starred else target, item)


def _assign(run: Run, statement: ir.Assign) -> None:
    value = expressions.evaluate(run, statement.value)
    if run.widening and type(value) is Constant and type(statement.value) is ir.Binary:
        value = Unknown() if _counts(statement) else value
    frame, first = run.frame, statement.targets[0]
    if type(value) is Tensor and value.stage and type(first) is ir.Name:
        old = frame.scope.slots.get(first.name)
        if type(old) is Tensor and old.stage and not old.read and frame.losses.get(first.name) is frame.block:
            ownership.note_unread(run, old)
        frame.losses[first.name] = frame.block
    for target in statement.targets:
        assign(run, target, value)


def _counts(statement: ir.Assign) -> bool:
    """Whether it has the form of `n = n + 1`."""
    target, value = statement.targets[0], statement.value
    while type(value) is ir.Binary:
        if isinstance(value.right, ir.Name | ir.Attribute) and value.right.name == getattr(target, "name", None):
            return True
        value = value.left
    return type(value) is type(target) and getattr(value, "name", None) == getattr(target, "name", None)


def _update(run: Run, statement: ir.Update) -> None:
    old = expressions.evaluate(run, statement.target)
    new = operators.update(run, statement.operator, old, expressions.evaluate(run, statement.value), run.frame.site)
    # A loop that stands for any number of iterations leaves a counter at any value.
    assign(run, statement.target, Unknown() if type(new) is Constant and (run.widening or run.standing_in) else new)


def _evaluate(run: Run, statement: ir.Evaluate) -> None:
    node = statement.value
    value = expressions.call(run, node, True) if type(node) is ir.Call else expressions.evaluate(run, node)
    is_sum = type(value) is Tensor and value.op in (Op.ADD, Op.SUB) and value.site == run.frame.site
    if is_sum and type(value) is Tensor and value.live > OUTSIDE and (run.loops or run.stack):
        run.trace.dropped.append(DroppedResult(value, run.frame.site, None))


def _return(run: Run, statement: ir.Return) -> Exit:
    frame = run.frame
    value = expressions.evaluate(run, statement.value)
    if frame.function is not None and (frame.function.memoised or frame.function.style == "cached"):
        owner = frame.receiver if isinstance(frame.receiver, Instance) else None
        ownership.note_store(run, value, frame.function.node.name, owner)
    frame.results.append(value)
    if len(run.stack) == 1:
        run.last_return = frame.site
    return Exit.RETURN


def _delete(run: Run, statement: ir.Delete) -> None:
    target = statement.target
    for each in target.items if type(target) is ir.Display else (target,):
        if type(each) is ir.Subscript:
            containers.delete_item(run, expressions.evaluate(run, each.value), expressions.evaluate(run, each.index))
        elif type(each) is ir.Attribute and isinstance(holder := expressions.evaluate(run, each.value), Instance):
            run.store(holder, each.name, MISSING)


def _if(run: Run, statement: ir.If) -> Exit:
    arms: list[tuple[ir.Block, dict[Value, bool]]] = []
    outer = run.assumed
    failed: dict[Value, bool] = {}
    for test, body in statement.arms:
        value = expressions.condition(run, test)
        known = branches.truth(run, value)
        if known:
            arms.append((body, failed))
            break
        if known is None:
            arms.append((body, {**failed, value: True}))
            failed = {**failed, value: False}
    else:
        arms.append((statement.otherwise, failed))
    guards = run.guards

    def guarded(block: ir.Block) -> Exit:
        for test, body in statement.arms:
            run.guards += (GuardTest(run.frame.scope.file, test, statement, body is block, len(arms) == 1),)
            if body is block:
                break
        try:
            return execute(run, block)
        finally:
            run.guards = guards

    if len(arms) == 1:
        return guarded(arms[0][0])

    def arm(choice: tuple[ir.Block, dict[Value, bool]]) -> Exit:
        run.assumed = {**outer, **choice[1]}
        return guarded(choice[0])

    try:
        # An arm that only raises tells nothing about what follows.
        going_on = [choice for choice in arms if not (choice[0] and _raises(choice[0][0]))] or arms
        return arm(going_on[0]) if len(going_on) == 1 else branches.fork(run, going_on, arm)
    finally:
        run.assumed = outer


def _raises(statement: ir.Stmt) -> bool:
    return type(statement) is ir.Jump and statement.kind == "raise"


def _with(run: Run, statement: ir.With) -> Exit:
    manager = expressions.evaluate(run, statement.manager)
    frame, site, outer = run.frame, run.frame.site, run.region
    endings: list[Exit] = []
    entered = len(run.entered)

    def body(given: Value) -> None:
        inner, run.frame = run.frame, frame
        if run.region is not None and run.region is not outer:
            run.region = NoGradRegion(site, frame)
        try:
            if statement.target is not None:
                assign(run, statement.target, given)
            endings.append(execute(run, statement.body))
        finally:
            run.frame = inner

    try:
        modes = [option for option in options(manager) if type(option) is GradMode]
        if modes:
            off = len(modes) == len(options(manager)) and not any(mode.enabled for mode in modes)
            run.region = (outer or NoGradRegion(site, frame)) if off else None
        if type(manager) is Context:
            calls.run_function(run, manager.function, manager.call, body)
        elif isinstance(manager, Instance) and (enter := classes.bound_member(run, manager, "__enter__")) is not None:
            body(calls.call(run, enter, Arguments([], {}, site)))
            calls.method(run, manager, "__exit__", Arguments([], {}, site))
        if not endings:
            body(manager)
    finally:
        run.region = outer
    while len(run.entered) > entered:
        for (holder, key), old in run.entered.pop().items():
            run.store(holder, key, old)
    return min(endings)


def _try(run: Run, statement: ir.Try) -> Exit:
    ending = execute(run, statement.body)
    if ending is Exit.RAISE and statement.handlers:
        ending = execute(run, statement.handlers[0])
    return execute(run, statement.finally_) or ending


def _import(run: Run, statement: ir.Import) -> None:
    scope = run.frame.scope
    if statement.name != "*":
        deferred = Deferred(statement, scope)
        scopes.assign(run, statement.name, scopes.resolve(run, deferred) if run.path else deferred)
    elif statement not in scope.stars:
        scope.stars += (statement,)


def _function(run: Run, statement: ir.Function) -> None:
    scopes.assign(run, statement.name, decorators.define(run, statement, run.frame.scope, None))


def _class(run: Run, statement: ir.Class) -> None:
    deferred = Deferred(statement, run.frame.scope)
    eager = run.path or (statement.decorators and not run.frame.scope.lazy)
    value = scopes.resolve(run, deferred) if eager else deferred
    scopes.assign(run, statement.name, value)
    if eager:
        decorators.register(run, statement.decorators, value)


_EXECUTORS: dict[type, Callable[[Run, Any], Exit | None]] = {
    ir.Assign: _assign,
    ir.Declare: lambda run, statement: None,
    ir.Update: _update,
    ir.Evaluate: _evaluate,
    ir.Return: _return,
    ir.Jump: lambda run, statement: Exit[statement.kind.upper()],
    ir.Delete: _delete,
    ir.If: _if,
    ir.For: lambda run, statement: loops.for_loop(run, statement),
    ir.While: lambda run, statement: loops.while_loop(run, statement),
    ir.With: _with,
    ir.Try: _try,
    ir.Import: _import,
    ir.Function: _function,
    ir.Class: _class,
}
