"""Loops. A short one runs item by item. Any other runs until an iteration adds nothing to what values depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradlint.source import ir
from gradlint.static.python import branches, containers, iteration, targets
from gradlint.static.python.plugin import Measure
from gradlint.static.python.state import Changes, Exit, Place, State, read
from gradlint.static.python.values import (
    NONE,
    Arguments,
    Constant,
    Dictionary,
    Instance,
    Items,
    Iteration,
    Scope,
    Sequence,
    Unknown,
    Value,
    parts,
)

Body = Callable[[Value], Exit]
_QUICKLY = 4  # items that a quick run takes one by one
_DEEPEST = 3  # levels of containers in which a change is noticed

# The summary of a value has one bit for each of these, and above them the bits of what it depends on.
_IS_TRUE, _IS_FALSE, _IS_NONE, _IS_OTHER = 1, 2, 4, 8
_FORM_BITS = 4
_FORMS = {True: _IS_TRUE, False: _IS_FALSE, None: _IS_NONE}


class _History:
    """What the iterations of a loop have left in each place that outlives them."""

    def __init__(self, measure: Measure, began: int) -> None:
        self.measure = measure
        self.began = began
        self.values: dict[Place, list[Value]] = {}
        self.bits: dict[tuple[object, ...], int] = {}  # of each place, and of each position in its value
        self.latest: dict[Place, int] = {}

    def add(self, places: Iterable[Place]) -> list[Value]:
        """Take in what an iteration has changed. Returns the values that have something new in them."""
        grown = []
        known: dict[Value, int] = {}
        for place in places:
            value = read(place)
            if not isinstance(value, Value):
                continue
            # Variables and attributes are few, but a loop can go on for ever adding keys and making objects.
            if isinstance(place[0], Scope | Instance):
                self.bits.setdefault((place,), 0)
            summaries: dict[tuple[object, ...], int] = {
                (place, position): self._summary(part, 1, known) for position, part in _positions(value)
            }
            self.latest[place] = summaries[place,] = self._summary(value, 0, known)
            self.values.setdefault(place, []).append(value)
            if any(bits & ~self.bits.get(key, bits) for key, bits in summaries.items()):
                grown.append(value)
            for key, bits in summaries.items():
                self.bits[key] = self.bits.get(key, 0) | bits
        return grown

    def _summary(self, value: Value, depth: int, known: dict[Value, int]) -> int:
        if type(value) is Constant and (value.value is None or type(value.value) is bool):
            return _FORMS[value.value]
        if value not in known:
            known[value] = _IS_OTHER | self.measure(value) << _FORM_BITS
            if depth < _DEEPEST:
                for part in self._parts(value):
                    known[value] |= self._summary(part, depth + 1, known)
        return known[value]

    def _parts(self, value: Value) -> Iterable[Value]:
        # The attributes of an object from before the loop are places of their own.
        if type(value) is Instance and value.born >= self.began:
            return value.slots.values()
        return value.values if type(value) is Items else parts(value)

    @property
    def has_dependencies(self) -> bool:
        return any(bits >> _FORM_BITS for bits in self.latest.values())

    def forgotten(self) -> list[Changes]:
        """The earlier values of the places that had something which they lack after the last iteration."""
        lost = (place for place, bits in self.latest.items() if self.bits[place,] & ~(bits | _IS_NONE | _IS_OTHER))
        return [{place: value} for place in lost for value in self.values[place][:-1]]


def _positions(value: Value) -> Iterable[tuple[object, Value]]:
    """The parts of a value that have an index or a key."""
    if type(value) is Sequence:
        value = value.items
    if type(value) is Items and value.exact:
        return enumerate(value.values)
    return value.slots.items() if type(value) is Dictionary or type(value) is Instance else ()


class _Loop:
    def __init__(self, run: State, body: Body) -> None:
        self.run = run
        self.body = body
        self.statement = run.frame.statement
        self.began = run.tick()
        self.ending = Exit.NORMAL
        self.cost = 0  # of the latest iteration
        self.jumped = False  # some arm left the latest iteration early

    def once(self, item: Value, exact: bool) -> None:
        run, frame = self.run, self.run.frame
        run.spend(1)
        fuel, outer = run.fuel, (run.loops, run.widening, frame.jumped)
        run.loops += (Iteration(self.began, run.tick()),)
        if not exact:
            run.widening = run.clock
        frame.jumped = []
        try:
            self.ending = self.body(item)
            branches.rejoin(run, frame, self.began, returned=False)
            self.jumped = bool(frame.jumped)
            if self.jumped:
                branches.merge(run, [{}, *frame.jumped])
        finally:
            run.loops, run.widening, frame.jumped = outer
        self.cost = fuel - run.fuel + 1

    def can_afford(self, iterations: int) -> bool:
        """Whether they would leave enough fuel for the rest of the program."""
        return self.cost * iterations * 3 < self.run.fuel

    def until_stable(self, item: Value, alone: bool) -> None:
        """Repeat the last item, which is `alone` if there was no other."""
        run, reserve = self.run, self.run.fuel // 2
        history = _History(run.measure(), self.began)
        history.add(self._watched(item))
        matters = history.has_dependencies or (alone and run.is_worth_repeating(self.began))
        if self.ending >= Exit.BREAK or not matters:
            return
        grown: list[Value] = []
        # A second iteration shows what the first one left behind. Later ones seldom matter, and get less of the fuel.
        while run.fuel > reserve and self.can_afford(1 if alone and not grown else 4):
            grown = history.add(self._watched(branches.through_tuples(run, item, self._another)))
            if not grown or self.ending >= Exit.BREAK:
                break
        else:
            run.frame.statement = self.statement
            run.lose_track(grown, "out-of-fuel", "this loop is too long to follow through all its iterations")
        for changes in history.forgotten():
            branches.merge(run, [{}, changes])

    def _another(self, item: Value) -> Value:
        """The next item is as unknown as the last, but not the same, unless the plug-in has found out what it is."""
        if type(item) is Unknown and (item.root is not None or self.run.holdings([item]) == item.holds):
            return Unknown(item.live, item.root, item.holds)
        return item

    def _watched(self, item: Value) -> Iterable[Place]:
        with self.run.watching(self.began) as journal:
            self.once(item, False)
        return journal


def iterate(run: State, items: Items, body: Body, *, carries: bool = True) -> tuple[Exit, bool]:
    """How the loop ended, and whether each item had its own iteration."""
    loop = _Loop(run, body)
    queue, done = list(reversed(items.values)), 0
    exact = counted = items.exact or not carries
    if not items.exact:
        run.inexact.add(loop.began)
    while queue and loop.ending < Exit.BREAK:
        item = queue.pop()
        if queue or counted or not run.thorough:
            loop.once(item, exact)
        else:
            loop.until_stable(item, alone=not done)
        done += 1
        if loop.jumped and queue:
            exact = False
        if len(queue) > 1 and _is_too_long(loop, done, len(queue)):
            queue, exact, counted = [branches.join(run, queue)], False, not carries
    return loop.ending, exact


def _is_too_long(loop: _Loop, done: int, left: int) -> bool:
    return not loop.can_afford(left) or (done >= _QUICKLY and not loop.run.thorough)


def each_once(run: State, items: Items, action: Callable[[Value], object]) -> bool:
    """Run a loop that carries nothing from one iteration to the next. Returns whether the items were exact."""

    def body(item: Value) -> Exit:
        action(item)
        return Exit.NORMAL

    return iterate(run, items, body, carries=False)[1] and items.exact


def repeat(run: State, action: Callable[[], object]) -> None:
    """Run a loop that is in a library."""

    def body(item: Value) -> Exit:
        action()
        return Exit.NORMAL

    iterate(run, Items((NONE,), False), body)


def for_loop(run: State, statement: ir.For) -> Exit:
    frame = run.frame
    source = run.evaluate(statement.source)
    items = run.loop_items(statement, source, iteration.items(run, source, frame.site))

    def body(item: Value) -> Exit:
        frame.statement = statement
        targets.assign(run, statement.target, item)
        return run.execute(statement.body)

    left_early, frame.left_early = frame.left_early, False
    ending, _ = iterate(run, items, body)
    if ending is not Exit.BREAK and not frame.left_early:
        containers.use_up(run, source)
    frame.left_early |= left_early
    return _finish(run, ending, statement.otherwise, items.exact)


def while_loop(run: State, statement: ir.While) -> Exit:
    def body(item: Value) -> Exit:
        run.frame.statement = statement
        if branches.truth(run, run.evaluate(statement.test)) is False:
            return Exit.BREAK
        return run.execute(statement.body)

    ending, _ = iterate(run, Items((NONE,), False), body)
    return _finish(run, ending, statement.otherwise, type(statement.test) is ir.Const)


def _finish(run: State, ending: Exit, otherwise: ir.Block, certain: bool) -> Exit:
    if ending is Exit.RETURN and certain:
        return ending
    if ending is Exit.BREAK or not otherwise:
        return Exit.NORMAL
    return branches.fork(run, [(), otherwise], run.execute)


class _Comprehension:
    def __init__(self, run: State, node: ir.Comprehension) -> None:
        self.run = run
        self.node = node
        self.results: list[Value] = []
        self.exact = True
        self.spent: Sequence | None = None  # its only source, if that was used up before

    def clause(self, index: int, surely: bool) -> None:
        run, node = self.run, self.node
        if index == len(node.clauses):
            value = run.evaluate(node.element)
            self.results.append(value if surely else branches.perhaps(run, value))
            self.exact &= surely
            return
        source = run.evaluate(node.clauses[index].source)
        if len(node.clauses) == 1 and type(source) is Sequence and source.is_spent:
            self.spent = source
        items = iteration.consume(run, source, run.site(node))
        if not each_once(run, items, lambda item: self._item(index, surely, item)):
            self.exact = False

    def _item(self, index: int, surely: bool, item: Value) -> None:
        run, clause = self.run, self.node.clauses[index]
        targets.assign(run, clause.target, item)
        for test in clause.tests:
            passes = branches.truth(run, run.evaluate(test))
            if passes is False:
                return
            surely &= passes is True
        self.clause(index + 1, surely)


def comprehension(run: State, node: ir.Comprehension) -> Value:
    frame, found = run.frame, _Comprehension(run, node)
    outer, frame.scope = frame.scope, Scope(frame.scope.file, frame.scope, run.clock)
    try:
        found.clause(0, True)
    finally:
        frame.scope = outer
    if node.kind == "iterator":
        return containers.iterator(run, tuple(found.results), found.exact, run.site(node))
    made = Sequence("list" if node.kind == "dict" else node.kind, tuple(found.results), found.exact, run.clock)
    made.drawn_from = found.spent
    return iteration.new_dict(run, Arguments([made], {}, run.site(node))) if node.kind == "dict" else made
