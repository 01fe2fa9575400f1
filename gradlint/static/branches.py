"""Conditions, and running both sides of one that cannot be decided."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from gradlint.static import graph, opaque
from gradlint.static.python.values import (
    MISSING,
    Bound,
    ClassValue,
    Constant,
    Dictionary,
    External,
    FunctionValue,
    Instance,
    Items,
    Sequence,
    Union,
    Unknown,
    Value,
)
from gradlint.static.run import Changes, Exit, Frame, Run
from gradlint.static.values import Op, OptimizerValue, Tensor

T = TypeVar("T")

_MOST_OPTIONS = 24
_PLAIN = (Tensor, Constant, Unknown)


def truth(run: Run, value: Value | None) -> bool | None:
    match value:
        case Constant():
            return bool(value.value)
        case Unknown():
            if value.opposite in run.assumed:
                return not run.assumed[value.opposite]
            return run.assumed.get(value)
        case Sequence():
            items = value.items
            return True if value.kind == "iterator" else bool(items.values) if items.exact else None
        case Dictionary():
            return None if value.open else bool(value.slots)
        case FunctionValue() | ClassValue() | Bound() | OptimizerValue():
            return True
        case Instance():
            return True if value.is_module and not value.layer.endswith(("List", "Dict", "Sequential")) else None
    return None


def join(run: Run, values: Iterable[Value]) -> Value:
    """A value that stands for any of these."""
    found: dict[object, Value] = {}
    for value in values:
        for option in value.options if type(value) is Union else (value,):
            found[_identity(option)] = option
    found.pop(MISSING, None)
    if len(found) < 2:
        return found.popitem()[1] if found else Unknown()
    run.spend(len(found) // 8)
    plain = [value for value in found.values() if type(value) in _PLAIN]
    others = [value for value in found.values() if type(value) not in _PLAIN]
    if len(plain) > 1:
        plain = _join_plain(run, plain)
    if len(others) > 1 and (merged := _join_tuples(run, others)) is not None:
        others = [merged]
    distinct = others + plain
    if len(distinct) > _MOST_OPTIONS:
        lost = opaque.reach(run, distinct, escapes=True)
        run.escape(lost)
        return Unknown(holds=lost)
    return distinct[0] if len(distinct) == 1 else Union(tuple(distinct))


def _identity(value: Value) -> object:
    if type(value) is Constant and value is not MISSING and type(value.value) is not slice:
        return type(value.value), value.value
    return value.path if type(value) is External else value


def _join_plain(run: Run, values: list[Value]) -> list[Value]:
    # What may be a model keeps its identity.
    models: list[Value] = []
    rest: list[Value] = []
    for value in values:
        root = (value.root or value) if type(value) is Unknown else None
        is_model = root is not None and (root.holds or (root.trainable is not None and root.trainable.proven))
        (models if is_model else rest).append(value)
    if any(type(value) is Tensor for value in rest):
        return [*models, graph.either(run, list(dict.fromkeys(graph.node_of(run, value) for value in rest)))]
    unknowns = [value for value in rest if type(value) is Unknown]
    if len(rest) < 2 or not unknowns:
        return [*models, *(rest if len(rest) < 2 else [Unknown()])]
    live = 0
    for unknown in unknowns:
        live |= unknown.live
    merged = Unknown(live, unknowns[0].root or unknowns[0])
    return [*models, merged]


def _join_tuples(run: Run, values: list[Value]) -> Value | None:
    tuples = [value for value in values if type(value) is Sequence and value.kind == "tuple" and value.items.exact]
    if len(tuples) < len(values) or len({(len(each.items.values), each.fields) for each in tuples}) > 1:
        return None
    columns = zip(*(each.items.values for each in tuples), strict=True)
    merged = Sequence("tuple", tuple(join(run, column) for column in columns), True, run.clock)
    merged.fields = tuples[0].fields
    return merged


def perhaps(run: Run, value: Value) -> Value:
    """An item that may not be there."""
    if type(value) is Tensor and not (value.op == Op.EITHER and run.blank in value.parents):
        return graph.either(run, [value.now or value, run.blank])
    if type(value) is Sequence and value.kind == "tuple" and not value.fields:
        items = tuple(perhaps(run, item) for item in value.items.values)
        return Sequence("tuple", items, value.items.exact, run.clock)
    return value


def _join_slot(run: Run, holder: object, values: list[Value]) -> Value:
    first = values[0]
    if all(value is first for value in values):
        return first
    if type(first) is Items:
        contents = [value for value in values if type(value) is Items]
        if all(each.exact and len(each.values) == len(first.values) for each in contents):
            return Items(tuple(join(run, column) for column in zip(*(c.values for c in contents), strict=True)), True)
        everywhere = set(first.values).intersection(*(each.values for each in contents))
        anywhere = dict.fromkeys(item for each in contents for item in each.values)
        run.fuel -= len(anywhere) // 4
        return Items(tuple(item if item in everywhere else perhaps(run, item) for item in anywhere), False)
    if type(holder) is Dictionary and MISSING in values:
        holder.open = True
        return perhaps(run, join(run, values))
    return join(run, values)


def fork(run: Run, arms: Iterable[T], action: Callable[[T], Exit]) -> Exit:
    """Run each arm from the same state, and go on with all their results joined."""
    outer_journal, outer_path = run.journal, run.path
    outcomes: list[tuple[Exit, Changes]] = []
    starts: list[int] = []
    began = run.tick()
    for arm in arms:
        run.journal, run.path = {}, (*outer_path, run.tick())
        run.trace.forks[run.clock] = began
        starts.append(run.clock)
        region = run.region
        try:
            ending = action(arm)
        finally:
            journal, run.journal, run.path = run.journal, outer_journal, outer_path
        run.region = region
        changes: Changes = {}
        for (holder, key), old in journal.items():
            changes[holder, key] = holder.slots.get(key, MISSING)
            if old is MISSING:
                holder.slots.pop(key, None)
            else:
                holder.slots[key] = old
        outcomes.append((ending, changes))
    result = min(ending for ending, _ in outcomes)
    for start, (ending, changes) in zip(starts, outcomes, strict=True):
        if result < ending:
            run.frame.arms.append((start, ending >= Exit.RETURN))
        if result < ending < Exit.RAISE:
            run.frame.left_early = True
            (run.frame.returned if ending is Exit.RETURN else run.frame.jumped).append(changes)
    merge(run, [changes for ending, changes in outcomes if ending is result])
    return result


def any_of(run: Run, choices: Collection[T], action: Callable[[T], Value]) -> Value:
    """The result of doing something with one of the choices."""
    if len(choices) < 2:
        return join(run, map(action, choices))
    results: list[Value] = []

    def arm(choice: T) -> Exit:
        results.append(action(choice))
        return Exit.NORMAL

    fork(run, choices, arm)
    return join(run, results)


def with_any(run: Run, choices: Collection[T], action: Callable[[T], object]) -> None:
    """Do something with one of the choices, for its effects."""

    def arm(choice: T) -> Exit:
        action(choice)
        return Exit.NORMAL

    fork(run, choices, arm)


def maybe(run: Run, action: Callable[[], Value]) -> Value:
    """Do something that may also not happen."""
    return any_of(run, (True, False), lambda happens: action() if happens else MISSING)


def rejoin(run: Run, frame: Frame, since: int, *, returned: bool) -> None:
    """The branches that left an iteration or a function early have now skipped all that they skip."""
    for start, has_returned in frame.arms:
        if start > since and (returned or not has_returned):
            run.trace.skips.setdefault(start, run.clock)


def merge(run: Run, outcomes: list[Changes]) -> None:
    """Give each slot the join of what the outcomes left in it."""
    for holder, key in dict.fromkeys(slot for changes in outcomes for slot in changes):
        old = holder.slots.get(key, MISSING)
        run.store(holder, key, _join_slot(run, holder, [changes.get((holder, key), old) for changes in outcomes]))


def over(run: Run, union: Union, action: Callable[[Value], Value]) -> Value:
    """Do something with each option. None is left out: the code would have tested for it."""
    results = [action(option) for option in union.options if type(option) is not Constant]
    return join(run, results)
