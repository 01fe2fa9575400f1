"""Lists, tuples, iterators and dicts."""

from __future__ import annotations

from gradlint.record.cut_kinds import CutKind
from gradlint.static import (
    attributes,
    branches,
    calls,
    classes,
    contents,
    graph,
    modules,
    opaque,
    ownership,
    tensors,
    writes,
)
from gradlint.static.python.values import (
    ANY_KEY,
    CONTENT,
    FALSE,
    ITEMS,
    MISSING,
    NONE,
    SPENT,
    TRUE,
    Arguments,
    Constant,
    Dictionary,
    Instance,
    Items,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
    is_true,
)
from gradlint.static.run import Run
from gradlint.static.values import Kind, ModuleValue, Op, OptimizerValue, Tensor

_LONGEST = 400
EMPTY = Items((), True)


def pair(run: Run, first: Value, second: Value) -> Sequence:
    return Sequence("tuple", (first, second), True, run.clock)


def iterator(run: Run, values: tuple[Value, ...], exact: bool, site: Site) -> Sequence:
    made = Sequence("iterator", values, exact, run.clock)
    made.slots[SPENT], made.site = FALSE, site
    return made


def items(run: Run, value: Value, site: Site) -> Items:
    """What iterating over a value gives."""
    match value:
        case Sequence():
            return EMPTY if is_true(value.slots.get(SPENT)) else value.items
        case Dictionary():
            return Items(tuple(_key_value(key) for key in value.slots), not value.open)
        case Tensor():
            return Items((tensors.index(run, value, NONE, site),), False)
        case Unknown():
            return Items((opaque.part(value, "*"),), False)
        case Union():
            found = [items(run, option, site) for option in value.options if type(option) is not Constant]
            if len(found) == 1:
                return found[0]
            return Items(tuple(dict.fromkeys(branches.perhaps(run, v) for each in found for v in each.values)), False)
        case Instance():
            if (method := classes.bound_member(run, value, "__iter__")) is not None:
                result = calls.call(run, method, Arguments([], {}, site))
                if result is not value:
                    return items(run, result, site)
            elif ITEMS in value.slots:
                return items(run, value.slots[ITEMS], site)
            elif value.cls is not None and value.cls.record:
                return Items(tuple(value.slots.values()), True)
            return Items((Unknown(holds=opaque.reach(run, [value])),), False)
        case Constant(value=None):
            return EMPTY
    return Items((Unknown(),), False)


def consume(run: Run, value: Value, site: Site) -> Items:
    """Iterate to the end, which uses an iterator up."""
    found = items(run, value, site)
    spend(run, value)
    return found


def spend(run: Run, value: Value) -> None:
    if type(value) is Sequence and value.kind == "iterator":
        run.store(value, SPENT, TRUE)


def copy(run: Run, kind: str, value: Value, site: Site) -> Sequence:
    found = consume(run, value, site)
    return Sequence(kind, found.values, found.exact and kind != "set", run.clock)


def replace(run: Run, sequence: Sequence, values: tuple[Value, ...], exact: bool) -> None:
    if len(values) > _LONGEST:
        values, exact = (branches.join(run, values),), False
    run.store(sequence, CONTENT, Items(values, exact and sequence.born >= run.widening))


def extend(run: Run, sequence: Sequence, values: tuple[Value, ...], exact: bool) -> None:
    old = sequence.items
    for value in values:
        _put_into(run, sequence, value)
    replace(run, sequence, old.values + values, exact and old.exact and sequence.kind != "set")


def _put_into(run: Run, container: Sequence | Dictionary, value: Value) -> None:
    owner = container.owner
    ownership.note_store(run, value, owner[1] if owner else "", owner[0] if owner else None)
    if owner is not None:
        ownership.adopt(value, owner[0], "*" if owner[1] == ITEMS else owner[1] + ".*")


def thin(run: Run, sequence: Sequence) -> None:
    """Some items were removed, and it is not known which."""
    replace(run, sequence, tuple(branches.perhaps(run, value) for value in sequence.items.values), False)


def key_of(value: Value) -> object:
    if type(value) is Constant and not isinstance(value.value, slice):
        return value.value
    if type(value) is Sequence and value.kind == "tuple" and value.items.exact:
        keys = tuple(key_of(item) for item in value.items.values)
        return ANY_KEY if any(key is ANY_KEY for key in keys) else keys
    return ANY_KEY


def _key_value(key: object) -> Value:
    if isinstance(key, tuple):
        return Sequence("tuple", tuple(_key_value(each) for each in key), True, 0)
    return Unknown() if key is ANY_KEY else Constant(key)


def put(run: Run, dictionary: Dictionary, key: object, value: Value) -> None:
    if key is ANY_KEY:
        dictionary.open = True
        value = branches.join(run, (dictionary.slots.get(ANY_KEY, MISSING), value))
    run.store(dictionary, key, value)


def _lookup(run: Run, dictionary: Dictionary, key: object) -> Value | None:
    slots = dictionary.slots
    found = list(slots.values()) if key is ANY_KEY else [slots[k] for k in (key, ANY_KEY) if k in slots]
    return branches.join(run, found) if found else None


def new_dict(run: Run, call: Arguments) -> Dictionary:
    made = Dictionary(run.clock)
    _update(run, made, call)
    return made


def _update(run: Run, dictionary: Dictionary, call: Arguments) -> None:
    for source in call.args[:1]:
        merge_into(run, dictionary, source, call.site)
    for key, value in call.keywords.items():
        put(run, dictionary, key, value)
    dictionary.open |= call.loose


def merge_into(run: Run, dictionary: Dictionary, source: Value, site: Site) -> None:
    if isinstance(source, Instance) and ITEMS in source.slots:
        source = source.slots[ITEMS]
    if type(source) is Dictionary:
        dictionary.open |= source.open
        for key, value in list(source.slots.items()):
            _put_into(run, dictionary, value)
            put(run, dictionary, key, value)
    elif type(source) is Sequence:
        found = consume(run, source, site)
        dictionary.open |= not found.exact
        for entry in found.values:
            name, value = unpack(run, entry, 2, site)
            put(run, dictionary, key_of(name), value)
    elif type(source) is Union:
        for option in source.options:
            for value in contents.parts(option) if type(option) is Dictionary else items(run, option, site).values:
                put(run, dictionary, ANY_KEY, value)
    elif type(source) is not Constant:
        put(run, dictionary, ANY_KEY, branches.join(run, items(run, source, site).values))


def unpack(run: Run, value: Value, count: int, site: Site) -> list[Value]:
    if type(value) is Unknown:
        return [opaque.part(value, index) for index in range(count)]
    if type(value) is Union:
        rows = [unpack(run, option, count, site) for option in value.options if type(option) is not Constant]
        return [branches.join(run, column) for column in zip(*rows, strict=True)] or [Unknown()] * count
    if type(value) is Tensor:
        return [tensors.index(run, value, NONE, site) for _ in range(count)]
    found = items(run, value, site)
    if len(found.values) == count and (found.exact or type(value) is Sequence):
        return list(found.values)
    return [branches.join(run, found.values) for _ in range(count)]


def get_item(run: Run, value: Value, key: Value, site: Site) -> Value:
    match value:
        case Tensor():
            return tensors.index(run, value, key, site)
        case Sequence():
            return _sequence_item(run, value, key)
        case Dictionary():
            found = _lookup(run, value, key_of(key))
            if found is None and value.factory is not None:
                found = calls.call(run, value.factory, Arguments([], {}, site))
                put(run, value, key_of(key), found)
            return Unknown() if found is None else found
        case Unknown():
            if graph.operands(run, (key,)) and type(key) is not Unknown:
                return tensors.index(run, graph.derive(run, Op.OTHER, [graph.node_of(run, value)], site), key, site)
            return opaque.part(value, "*" if key_of(key) is ANY_KEY else key_of(key))
        case Union():
            return branches.over(run, value, lambda option: get_item(run, option, key, site))
        case Instance():
            return _instance_item(run, value, key, site)
        case Constant(value=str() as text) if type(key) is Constant and isinstance(key.value, slice):
            return Constant(text[key.value]) if _is_plain(key.value) else Unknown()
    return Unknown()


def _is_plain(span: slice) -> bool:
    return span.step != 0 and all(bound is None or type(bound) is int for bound in (span.start, span.stop, span.step))


def _instance_item(run: Run, instance: Instance, key: Value, site: Site) -> Value:
    if instance.cls is not None and instance.cls.record and isinstance(key_of(key), str):
        return attributes.load(run, instance, str(key_of(key)), site)
    if not (instance.cls and instance.cls.record) and (method := classes.bound_member(run, instance, "__getitem__")):
        return calls.call(run, method, Arguments([key], {}, site))
    content = instance.slots.get(ITEMS)
    if content is None:
        return get_item(run, Sequence("tuple", items(run, instance, site).values, False, run.clock), key, site)
    if instance.layer == "Sequential" and type(content) is Dictionary and not isinstance(key_of(key), str):
        content = Sequence("list", tuple(content.slots.values()), not content.open, run.clock)
    found = get_item(run, content, key, site)
    if type(found) is not Sequence or not instance.is_module:
        return found
    piece = ModuleValue(None, instance.layer, site, run.tick())
    piece.slots[ITEMS] = found
    return piece


def _sequence_item(run: Run, sequence: Sequence, key: Value) -> Value:
    found = sequence.items
    position = key.value if type(key) is Constant else None
    if isinstance(position, slice):
        if found.exact and _is_plain(position):
            return Sequence(sequence.kind, found.values[position], True, run.clock)
        return Sequence(sequence.kind, tuple(branches.perhaps(run, v) for v in found.values), False, run.clock)
    if found.exact and isinstance(position, int) and -len(found.values) <= position < len(found.values):
        return found.values[position]
    return branches.join(run, found.values)


def set_item(run: Run, target: Value, key: Value, value: Value, site: Site) -> None:
    match target:
        case Tensor():
            if not (type(value) is Tensor and value.base is (target.base or target) and value.now is not None):
                writes.in_place(run, target, "put_", graph.operands(run, (value,)), site)
                if target.now is not None and not target.alias:
                    target.now.cuts |= graph.node_of(run, key).cuts
        case Sequence():
            _set_sequence_item(run, target, key, value, site)
        case Dictionary():
            if isinstance(target.origin, OptimizerValue):
                target.origin.exact &= key_of(key) != "params"
            elif target.origin is not None and target.born > run.frame.began:
                _assign_into_state_dict(run, target.origin, value, site)
            _put_into(run, target, value)
            put(run, target, key_of(key), value)
        case Unknown():
            if type(value) is Tensor and (node := graph.node_of(run, target)).kind is Kind.MAYBE:
                node.now = graph.derive(run, Op.UNSEEN, [node, value.now or value], site, Kind.MAYBE)
            opaque.set_part(run, target, "*" if key_of(key) is ANY_KEY else key_of(key), value)
        case Union():
            for option in target.options:
                set_item(run, option, key, value, site)
        case Instance():
            if (method := classes.bound_member(run, target, "__setitem__")) is not None:
                calls.call(run, method, Arguments([key, value], {}, site))
            elif ITEMS in target.slots:
                ownership.note_replacement(run, get_item(run, target, key, site), value)
                ownership.adopt(value, target, "*" if key_of(key) is ANY_KEY else str(key_of(key)))
                set_item(run, target.slots[ITEMS], key, value, site)
            else:
                attributes.store(
                    run, target, key.value if type(key) is Constant and type(key.value) is str else None, value, site
                )


def _assign_into_state_dict(run: Run, model: Value, value: Value, site: Site) -> None:
    """`model.state_dict()[key] = value` changes a dict that is thrown away at once."""
    sources = graph.operands(run, (value,))
    writes.write(
        run,
        modules.trainables_of(run, model),
        sources,
        CutKind.STATE_WRITE,
        "assigning into state_dict()",
        site,
        keeps=True,
    )


def _set_sequence_item(run: Run, sequence: Sequence, key: Value, value: Value, site: Site) -> None:
    found = sequence.items
    position = key.value if type(key) is Constant else None
    _put_into(run, sequence, value)
    if found.exact and isinstance(position, int) and -len(found.values) <= position < len(found.values):
        values = list(found.values)
        values[position] = value
        run.store(sequence, CONTENT, Items(tuple(values), True))
    elif isinstance(position, slice):
        thin(run, sequence)
        extend(run, sequence, items(run, value, site).values, False)
    else:
        replace(run, sequence, tuple(branches.join(run, (old, value)) for old in found.values or (value,)), found.exact)


def delete_item(run: Run, target: Value, key: Value) -> None:
    if type(target) is Sequence:
        if type(key) is Constant and key.value == slice(None):
            run.store(target, CONTENT, EMPTY)
        else:
            thin(run, target)
    elif type(target) is Dictionary:
        if key_of(key) is not ANY_KEY:
            run.store(target, key_of(key), MISSING)
        for name, value in list(target.slots.items()) if key_of(key) is ANY_KEY else ():
            target.open = True
            run.store(target, name, branches.perhaps(run, value))


def contains(run: Run, container: Value, item: Value, at: int) -> bool | None:
    key = key_of(item)
    if isinstance(container, Instance) and ITEMS in container.slots:
        container = container.slots[ITEMS]
    if type(container) is Dictionary:
        if not container.slots and not container.open:
            container.misses += (at,)
            return False
        if key is ANY_KEY:
            # A test that failed, after which the dict was filled, is that of a memo, and a memo is made to be hit.
            return True if at in container.misses and container.slots else None
        return None if container.open else key in container.slots
    if type(container) is Sequence and container.items.exact:
        keys = [key_of(value) for value in container.items.values]
        if key is not ANY_KEY and key in keys:
            return True
        return False if not keys or (key is not ANY_KEY and not any(each is ANY_KEY for each in keys)) else None
    if type(container) is Constant and isinstance(container.value, str) and isinstance(key, str):
        return key in container.value
    return None


def sequence_method(run: Run, sequence: Sequence, name: str, call: Arguments) -> Value:
    first = call.get(0) or NONE
    if name in ("append", "add", "appendleft", "insert"):
        extend(run, sequence, tuple(call.args[-1:]), name == "append")
        if sequence.kind == "deque":
            thin(run, sequence)
    elif name in ("extend", "update"):
        found = consume(run, first, call.site)
        extend(run, sequence, found.values, found.exact)
    elif name == "clear":
        run.store(sequence, CONTENT, EMPTY)
    elif name in ("pop", "popleft", "remove", "discard"):
        found = sequence.items
        if name == "pop" and found.exact and found.values and not call.args:
            replace(run, sequence, found.values[:-1], True)
            return found.values[-1]
        thin(run, sequence)
        return branches.join(run, found.values)
    elif name in ("sort", "reverse"):
        replace(run, sequence, sequence.items.values, False)
    elif name in ("copy", "union", "difference", "intersection", "_replace"):
        more = [value for other in call.values for value in items(run, other, call.site).values]
        exact = sequence.items.exact and name == "copy"
        return Sequence(sequence.kind, (*sequence.items.values, *more), exact, run.clock)
    elif name not in ("index", "count"):
        return opaque.call_function(run, name, call.shifted(0, sequence))
    return Unknown()


def dict_method(run: Run, dictionary: Dictionary, name: str, call: Arguments) -> Value:
    key = key_of(call.get(0) or NONE)
    exact = not dictionary.open
    match name:
        case "items":
            pairs = tuple(pair(run, _key_value(each), value) for each, value in dictionary.slots.items())
            return Sequence("list", pairs, exact, run.clock)
        case "values":
            return Sequence("list", tuple(dictionary.slots.values()), exact, run.clock)
        case "keys":
            return copy(run, "list", dictionary, call.site)
        case "get" | "pop" | "setdefault":
            found, default = _lookup(run, dictionary, key), call.get(1, "default") or NONE
            certain = exact and key is not ANY_KEY
            if found is None:
                result = default if exact else branches.join(run, (default, Unknown()))
            else:
                result = found if certain else branches.join(run, (found, default))
            if name == "pop":
                delete_item(run, dictionary, call.get(0) or NONE)
            elif name == "setdefault":
                set_item(run, dictionary, call.get(0) or NONE, result, call.site)
            return result
        case "update":
            _update(run, dictionary, call)
        case "clear":
            for each in list(dictionary.slots):
                run.store(dictionary, each, MISSING)
        case "copy":
            return new_dict(run, call.having(dictionary))
        case _:
            return branches.join(run, (*dictionary.slots.values(), Unknown()))
    return NONE
