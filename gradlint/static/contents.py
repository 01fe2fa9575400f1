"""What containers and modules hold, found without running any code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradlint.static.python.values import ITEMS, Dictionary, Instance, Sequence, Union, Value
from gradlint.static.values import Op, Tensor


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
        if isinstance(value, Instance) and value.is_module and into_modules:
            for key, item in value.slots.items():
                stack += parts(item) if key == ITEMS else (item,)
        elif type(value) is Tensor:
            stack += value.parents if value.op == Op.EITHER else ()
        elif plain or type(value) is Union:
            stack += parts(value)


def trainables_in(container: Value) -> int:
    """The tensors in a container, and the parameters of the modules in it."""
    trainables = 0
    for part in _walk(container, plain=True, into_modules=False):
        trainables |= registered(part, bare=type(part) is Tensor) if isinstance(part, Instance | Tensor) else 0
    return trainables


def registered(module: Value, *, bare: bool = False) -> int:
    trainables = 0
    for value in _walk(module, plain=False):
        if type(value) is Tensor and value.trainable is not None and (bare or value.trainable.kind != "bare"):
            trainables |= value.trainable.bit
    return trainables


def modules_in_plain_containers(module: Instance) -> Iterator[Instance]:
    for key, item in module.slots.items():
        if key != ITEMS and isinstance(item, Sequence | Dictionary):
            yield from (part for part in _walk(item, plain=True) if isinstance(part, Instance))
