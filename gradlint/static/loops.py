"""Loops. A short one runs item by item; in any other, each iteration stands for any number of them."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.source import ir
from gradlint.static import branches, containers, expressions, statements
from gradlint.static.python.values import (
    NONE,
    SPENT,
    Dictionary,
    Items,
    Iteration,
    Scope,
    Sequence,
    Unknown,
    Value,
    is_true,
)
from gradlint.static.run import Exit, Run
from gradlint.static.values import Tensor

Body = Callable[[Value], Exit]
_QUICKLY = 4  # items that a quick run takes one by one


def iterate(run: Run, items: Items, body: Body, *, carries: bool = True) -> tuple[Exit, bool]:
    """How the loop ended, and whether each item had its own iteration."""
    outer = run.loops, run.widening, run.frame.jumped
    began, frame = run.tick(), run.frame
    queue, exact = list(reversed(items.values)), items.exact or not carries
    if not items.exact:
        run.inexact.add(began)
    # The second iteration shows what the first one left behind.
    again = not exact and len(queue) == 1 and run.thorough
    ending, done = Exit.NORMAL, 0
    try:
        while queue and ending < Exit.BREAK:
            run.spend(1)
            fuel, passes = run.fuel, len(run.trace.passes)
            run.loops = (*outer[0], Iteration(began, run.tick()))
            run.widening = outer[1] if exact else run.clock
            frame.jumped = []
            ending = body(queue.pop())
            branches.rejoin(run, frame, began, returned=False)
            if frame.jumped:
                branches.merge(run, [{}, *frame.jumped])
                exact = exact and not queue
            cost, done = fuel - run.fuel + 1, done + 1
            if again and cost * 3 < run.fuel and (run.building is None or len(run.trace.passes) > passes):
                queue.append(_afresh(run, items.values[0]))
            elif len(queue) > 1 and (cost * len(queue) * 3 > run.fuel or (done >= _QUICKLY and not run.thorough)):
                queue, exact = [branches.join(run, queue)], False
            again = False
    finally:
        run.loops, run.widening, frame.jumped = outer
    return ending, exact


def repeat(run: Run, action: Callable[[], object]) -> None:
    """A loop that a framework runs."""

    def body(item: Value) -> Exit:
        action()
        return Exit.NORMAL

    iterate(run, Items((NONE,), False), body)


def _afresh(run: Run, item: Value) -> Value:
    """The next item is as unknown as the last, but not the same."""
    if type(item) is Unknown:
        return Unknown(item.live, item.root, item.holds) if item.trainable is None else item
    if type(item) is Sequence and item.kind == "tuple" and not item.fields:
        return Sequence("tuple", tuple(_afresh(run, each) for each in item.items.values), item.items.exact, run.clock)
    return item


def for_loop(run: Run, statement: ir.For) -> Exit:
    source = expressions.evaluate(run, statement.source)
    items = containers.items(run, source, run.frame.site)
    if not run.trace.whole_program and _calls_backward(statement.body, 2):
        items = Items(tuple(_as_data(run, value) for value in items.values), items.exact)
    if type(source) is Sequence and source.kind == "iterator":
        items = Items(tuple(_lazily(run, value) for value in items.values), items.exact)

    def body(item: Value) -> Exit:
        run.frame.statement = statement
        statements.assign(run, statement.target, item)
        return statements.execute(run, statement.body)

    left_early, run.frame.left_early = run.frame.left_early, False
    ending, _ = iterate(run, items, body)
    if ending is not Exit.BREAK and not run.frame.left_early:
        containers.spend(run, source)
    run.frame.left_early |= left_early
    return _finish(run, ending, statement.otherwise, items.exact)


def _finish(run: Run, ending: Exit, otherwise: ir.Block, certain: bool) -> Exit:
    if ending is Exit.RETURN and certain:
        return ending
    if ending is Exit.BREAK or not otherwise:
        return Exit.NORMAL
    return branches.fork(run, [(), otherwise], lambda block: statements.execute(run, block))


def _calls_backward(block: ir.Block, depth: int) -> bool:
    for statement in block:
        match statement:
            case ir.Evaluate(value=ir.Call(callee=ir.Attribute(name="backward"))):
                return True
            case ir.If() if depth and any(_calls_backward(body, depth - 1) for _, body in statement.arms):
                return True
            case ir.With() | ir.Try() if depth and _calls_backward(statement.body, depth - 1):
                return True
    return False


def _as_data(run: Run, item: Value) -> Value:
    """What a training loop goes over is data, and has no graph."""
    if type(item) is Sequence and item.kind == "tuple" and not item.fields:
        return Sequence("tuple", tuple(_as_data(run, each) for each in item.items.values), item.items.exact, run.clock)
    return Unknown() if type(item) is Unknown and item.live else item


def _lazily(run: Run, item: Value) -> Value:
    """A generator was run in advance. What it computed is in truth no older than the iteration that gets it."""
    if type(item) is Sequence and item.kind == "tuple" and not item.fields:
        return Sequence("tuple", tuple(_lazily(run, each) for each in item.items.values), item.items.exact, run.clock)
    return branches.perhaps(run, item) if type(item) is Tensor and item.live and not item.alias else item


def while_loop(run: Run, statement: ir.While) -> Exit:
    def body(item: Value) -> Exit:
        run.frame.statement = statement
        if branches.truth(run, expressions.evaluate(run, statement.test)) is False:
            return Exit.BREAK
        return statements.execute(run, statement.body)

    ending, _ = iterate(run, Items((NONE,), False), body)
    return _finish(run, ending, statement.otherwise, type(statement.test) is ir.Const)


def comprehension(run: Run, node: ir.Comprehension) -> Value:
    frame, site = run.frame, run.site(node)
    results: list[Value] = []
    spent: list[Sequence] = []
    exact = True

    def clause(index: int, surely: bool) -> None:
        nonlocal exact
        if index == len(node.clauses):
            value = expressions.evaluate(run, node.element)
            results.append(value if surely else branches.perhaps(run, value))
            exact = exact and surely
            return
        current = node.clauses[index]

        def body(item: Value) -> Exit:
            statements.assign(run, current.target, item)
            tests = []
            for test in current.tests:
                tests.append(branches.truth(run, expressions.evaluate(run, test)))
                if tests[-1] is False:
                    return Exit.NORMAL
            clause(index + 1, surely and None not in tests)
            return Exit.NORMAL

        source = expressions.evaluate(run, current.source)
        if len(node.clauses) == 1 and type(source) is Sequence and is_true(source.slots.get(SPENT)):
            spent.append(source)
        items = containers.consume(run, source, site)
        exact = each_once(run, items, body) and exact

    outer, frame.scope = frame.scope, Scope(frame.scope.file, frame.scope, run.clock)
    try:
        clause(0, True)
    finally:
        frame.scope = outer
    if node.kind == "iterator":
        return containers.iterator(run, tuple(results), exact, site)
    made = Sequence("list" if node.kind == "dict" else node.kind, tuple(results), exact, run.clock)
    if node.kind != "dict":
        made.drawn_from = spent[0] if spent else None
        return made
    dictionary = Dictionary(run.clock)
    containers.merge_into(run, dictionary, made, site)
    return dictionary


def each_once(run: Run, items: Items, body: Body) -> bool:
    """For loops that carry nothing from one iteration to the next. Answers whether the items were exact."""
    return iterate(run, items, body, carries=False)[1] and items.exact
