"""Lists, tuples, iterators and dicts: the operations that run none of the project's code."""

from __future__ import annotations

from gradlint.static.python import branches
from gradlint.static.python.state import OPEN, State
from gradlint.static.python.values import (
    ANY_KEY,
    CONTENT,
    EMPTY,
    FALSE,
    ITEMS,
    MISSING,
    SPENT,
    TRUE,
    Constant,
    Dictionary,
    Instance,
    Items,
    Sequence,
    Site,
    Unknown,
    Value,
    integer_of,
)

_LONGEST = 400


def new_tuple(run: State, *values: Value) -> Sequence:
    return Sequence("tuple", values, True, run.clock)


def iterator(run: State, values: tuple[Value, ...], exact: bool, site: Site) -> Sequence:
    made = Sequence("iterator", values, exact, run.clock)
    made.slots[SPENT], made.site = FALSE, site
    return made


def use_up(run: State, value: Value) -> None:
    if type(value) is Sequence and value.kind == "iterator":
        run.store(value, SPENT, TRUE)


def content_of(value: Value) -> Value:
    """The list or dict inside an object whose base class is one; else the value itself."""
    return value.slots.get(ITEMS, value) if isinstance(value, Instance) else value


def replace(run: State, sequence: Sequence, values: tuple[Value, ...], exact: bool) -> None:
    if len(values) > _LONGEST:
        values, exact = (branches.join(run, values),), False
    run.store(sequence, CONTENT, Items(values, exact and sequence.born >= run.widening))


def extend(run: State, sequence: Sequence, values: tuple[Value, ...], exact: bool) -> None:
    old = sequence.items
    for value in values:
        run.on_item(sequence, value)
    replace(run, sequence, old.values + values, exact and old.exact and sequence.kind != "set")


def thin(run: State, sequence: Sequence) -> None:
    """Remove some items, it is not known which."""
    replace(run, sequence, branches.some_of(run, sequence.items.values), False)


def slice_of(key: Value) -> slice | None:
    return key.value if type(key) is Constant and isinstance(key.value, slice) else None


def is_known(span: slice) -> bool:
    return span.step != 0 and all(bound is None or type(bound) is int for bound in (span.start, span.stop, span.step))


def _position(items: Items, key: Value) -> int | None:
    """The index of the one item that a key picks."""
    index = integer_of(key)
    return index if items.exact and index is not None and -len(items.values) <= index < len(items.values) else None


def sequence_item(run: State, sequence: Sequence, key: Value) -> Value:
    items = sequence.items
    if (span := slice_of(key)) is not None:
        if items.exact and is_known(span):
            return Sequence(sequence.kind, items.values[span], True, run.clock)
        return Sequence(sequence.kind, branches.some_of(run, items.values), False, run.clock)
    position = _position(items, key)
    return branches.join(run, items.values) if position is None else items.values[position]


def set_sequence_item(run: State, sequence: Sequence, key: Value, value: Value) -> None:
    items = sequence.items
    run.on_item(sequence, value)
    position = _position(items, key)
    if position is None:
        replace(run, sequence, tuple(branches.join(run, (old, value)) for old in items.values or (value,)), items.exact)
    else:
        values = list(items.values)
        values[position] = value
        run.store(sequence, CONTENT, Items(tuple(values), True))


def key_of(value: Value) -> object:
    """What a value is filed under in a dict."""
    if type(value) is Constant and not isinstance(value.value, slice):
        return value.value
    if type(value) is Sequence and value.kind == "tuple" and value.items.exact:
        keys = tuple(key_of(item) for item in value.items.values)
        return ANY_KEY if ANY_KEY in keys else keys
    return ANY_KEY


def key_value(key: object) -> Value:
    """The reverse of `key_of`."""
    if isinstance(key, tuple):
        return Sequence("tuple", tuple(key_value(each) for each in key), True, 0)
    return Unknown() if key is ANY_KEY else Constant(key)


def open_up(run: State, dictionary: Dictionary) -> None:
    """Let a dict have keys that are not known."""
    run.change(dictionary, OPEN, True)


def put(run: State, dictionary: Dictionary, key: object, value: Value) -> None:
    if key is ANY_KEY:
        open_up(run, dictionary)
        value = branches.join(run, (dictionary.slots.get(ANY_KEY, MISSING), value))
    run.store(dictionary, key, value)


def set_key(run: State, dictionary: Dictionary, key: Value, value: Value, site: Site) -> None:
    """`dictionary[key] = value`."""
    if dictionary.origin is not None:
        run.set_item(dictionary, key, value, site)
    run.on_item(dictionary, value)
    put(run, dictionary, key_of(key), value)


def lookup(run: State, dictionary: Dictionary, key: object) -> Value | None:
    slots = dictionary.slots
    found = list(slots.values()) if key is ANY_KEY else [slots[each] for each in (key, ANY_KEY) if each in slots]
    return branches.join(run, found) if found else None


def delete_item(run: State, target: Value, key: Value) -> None:
    match target:
        case Sequence() if slice_of(key) == slice(None):
            run.store(target, CONTENT, EMPTY)
        case Sequence():
            thin(run, target)
        case Dictionary() if key_of(key) is not ANY_KEY:
            run.store(target, key_of(key), MISSING)
        case Dictionary():
            for name, value in list(target.slots.items()):
                open_up(run, target)
                run.store(target, name, branches.perhaps(run, value))


def contains(container: Value, item: Value, at: int) -> bool | None:
    """`item in container`, for the test at the offset `at`."""
    key = key_of(item)
    match content := content_of(container):
        case Dictionary():
            return _has_key(content, key, at)
        case Sequence() if content.items.exact:
            keys = [key_of(value) for value in content.items.values]
            if key is not ANY_KEY and key in keys:
                return True
            return None if keys and (key is ANY_KEY or ANY_KEY in keys) else False
        case Constant(value=str() as text) if isinstance(key, str):
            return key in text
    return None


def _has_key(dictionary: Dictionary, key: object, at: int) -> bool | None:
    if not dictionary.slots and not dictionary.open:
        dictionary.misses += (at,)
        return False
    if key is ANY_KEY:
        # A test that failed, after which the dict was filled, is the test of a cache. The next one is taken to hit.
        return True if at in dictionary.misses and dictionary.slots else None
    return None if dictionary.open else key in dictionary.slots
