"""What containers and modules hold, found without running any code."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.static.python.values import ITEMS, Dictionary, Instance, Sequence, Union, Value, parts
from gradlint.static.values import ModuleValue, Op, Tensor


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
        if type(value) is ModuleValue and into_modules:
            for key, item in value.slots.items():
                stack += parts(item) if key == ITEMS else (item,)
        elif type(value) is Tensor and value.op is Op.EITHER:
            stack += value.parents
        elif plain or type(value) is Union:
            stack += parts(value)


def trainables_in(container: Value) -> int:
    """The tensors in a container, and the parameters of the modules in it."""
    trainables = 0
    for part in _walk(container, plain=True, into_modules=False):
        if isinstance(part, ModuleValue | Tensor):
            trainables |= registered(part, bare=type(part) is Tensor)
    return trainables


def registered(module: Value, *, bare: bool = False) -> int:
    """The trainables that `parameters()` finds; with `bare`, also those that are no nn.Parameter."""
    trainables = 0
    for value in _walk(module, plain=False):
        if type(value) is Tensor and value.trainable is not None and (bare or value.trainable.kind != "bare"):
            trainables |= value.trainable.bit
    return trainables


def modules_in_plain_containers(module: Instance) -> Iterator[ModuleValue]:
    for key, item in module.slots.items():
        if key != ITEMS and isinstance(item, Sequence | Dictionary):
            yield from (part for part in _walk(item, plain=True) if type(part) is ModuleValue)
