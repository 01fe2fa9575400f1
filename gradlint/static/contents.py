"""What containers and modules hold, found without running any code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradlint.static.values import ITEMS, Dictionary, Instance, Sequence, Tensor, Union, Value


def parts(value: Value) -> Iterable[Value]:
    if type(value) is Sequence:
        return value.items.values
    if type(value) is Dictionary:
        return value.slots.values()
    return value.options if type(value) is Union else ()


def _walk(value: Value, *, plain: bool, into_modules: bool = True) -> Iterator[Value]:
    """A value and all that is in it. Unless `plain`, only what a module would register."""
    seen: set[Value] = set()
    stack = [value]
    while stack:
        value = stack.pop()
        if value in seen:
            continue
        seen.add(value)
        yield value
        if type(value) is Instance and value.is_module and into_modules:
            for key, item in value.slots.items():
                stack += parts(item) if key == ITEMS else (item,)
        elif type(value) is Tensor:
            stack += value.parents if value.op == "either" else ()
        elif plain or type(value) is Union:
            stack += parts(value)


def trainables_in(container: Value) -> int:
    """The tensors in a container, and the parameters of the modules in it."""
    leaves = 0
    for part in _walk(container, plain=True, into_modules=False):
        leaves |= registered(part, bare=type(part) is Tensor) if isinstance(part, Instance | Tensor) else 0
    return leaves


def registered(module: Value, *, bare: bool = False) -> int:
    leaves = 0
    for value in _walk(module, plain=False):
        if type(value) is Tensor and value.leaf is not None and (bare or value.leaf.kind != "bare"):
            leaves |= value.leaf.bit
    return leaves


def modules_in_plain_containers(module: Instance) -> Iterator[Instance]:
    for key, item in module.slots.items():
        if key != ITEMS and isinstance(item, Sequence | Dictionary):
            yield from (part for part in _walk(item, plain=True) if type(part) is Instance)
