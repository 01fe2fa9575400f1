"""Going over the items of any value."""

from __future__ import annotations

from gradlint.static.python import branches, classes, containers
from gradlint.static.python.state import State
from gradlint.static.python.values import (
    ANY_KEY,
    EMPTY,
    NONE,
    Arguments,
    Constant,
    Dictionary,
    Instance,
    Items,
    Sequence,
    Site,
    Tracked,
    Union,
    Unknown,
    Value,
    objects_among,
    options,
    parts,
)


def items(run: State, value: Value, site: Site) -> Items:
    """What iterating over a value gives."""
    match value:
        case Sequence():
            return EMPTY if value.is_spent else value.items
        case Dictionary():
            return Items(tuple(map(containers.key_value, value.slots)), not value.open)
        case Tracked():
            return Items((run.get_item(value, NONE, site),), False)
        case Unknown():
            return Items((value.part("*"),), False)
        case Union():
            return _union_items(run, value, site)
        case Instance():
            return _instance_items(run, value, site)
        case Constant(value=None):
            return EMPTY
    return Items((Unknown(),), False)


def _union_items(run: State, union: Union, site: Site) -> Items:
    found = [items(run, option, site) for option in objects_among(union)]
    if len(found) == 1:
        return found[0]
    return Items(tuple(dict.fromkeys(branches.some_of(run, (value for each in found for value in each.values)))), False)


def _instance_items(run: State, instance: Instance, site: Site) -> Items:
    source = classes.call_special(run, instance, "__iter__", site)
    if source is None:
        source = containers.content_of(instance)
        if source is instance and instance.cls is not None and instance.cls.record:
            return Items(tuple(instance.slots.values()), True)
    if source is instance:
        return Items((Unknown(holds=run.holdings([instance])),), False)
    return items(run, source, site)


def consume(run: State, value: Value, site: Site) -> Items:
    """The same as `items`, and an iterator is used up."""
    found = items(run, value, site)
    containers.use_up(run, value)
    return found


def collect(run: State, kind: str, value: Value, site: Site) -> Sequence:
    """`list(value)` and the like."""
    found = consume(run, value, site)
    return Sequence(kind, found.values, found.exact and kind != "set", run.clock)


def unpack(run: State, value: Value, count: int, site: Site) -> list[Value]:
    if type(value) is Unknown:
        return [value.part(index) for index in range(count)]
    if type(value) is Union:
        rows = [unpack(run, option, count, site) for option in objects_among(value)]
        return [branches.join(run, column) for column in zip(*rows, strict=True)] or [Unknown()] * count
    if isinstance(value, Tracked):
        return [run.get_item(value, NONE, site) for _ in range(count)]
    found = items(run, value, site)
    if len(found.values) == count and (found.exact or type(value) is Sequence):
        return list(found.values)
    return [branches.join(run, found.values) for _ in range(count)]


def new_dict(run: State, call: Arguments) -> Dictionary:
    made = Dictionary(run.clock)
    update(run, made, call)
    return made


def update(run: State, dictionary: Dictionary, call: Arguments) -> None:
    """`dictionary.update(...)`."""
    if call.args:
        merge_into(run, dictionary, call.args[0], call.site)
    for key, value in call.keywords.items():
        containers.put(run, dictionary, key, value)
    if call.loose:
        containers.open_up(run, dictionary)


def merge_into(run: State, dictionary: Dictionary, source: Value, site: Site) -> None:
    """Add the entries of a mapping, or some pairs."""
    source = containers.content_of(source)
    exact = True
    if type(source) is Dictionary:
        exact = not source.open
        for key, value in list(source.slots.items()):
            run.on_item(dictionary, value)
            containers.put(run, dictionary, key, value)
    elif type(source) is Sequence:
        found = consume(run, source, site)
        exact = found.exact
        for entry in found.values:
            name, value = unpack(run, entry, 2, site)
            containers.put(run, dictionary, containers.key_of(name), value)
    elif type(source) is not Constant:
        for option in options(source):
            for value in parts(option) if type(option) is Dictionary else items(run, option, site).values:
                containers.put(run, dictionary, ANY_KEY, value)
    if not exact:
        containers.open_up(run, dictionary)
