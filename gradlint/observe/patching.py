"""Replaces attributes of other people's modules and classes, in a way that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_MISSING = object()


class Patches(ExitStack):
    """Closing it puts back all that was `set`, the latest first."""

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner).get(name, _MISSING)
        setattr(owner, name, replacement)
        self.callback(_restore, owner, name, replacement, original)


def _restore(owner: Any, name: str, replacement: Any, original: Any) -> None:
    if vars(owner).get(name) is not replacement:
        return  # someone has wrapped ours, and theirs must go on working
    if original is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


class Builtin:
    """A replacement for a C function. Unlike a Python function, it does not become a method when put in a class."""

    def __init__(self, real: Callable[..., Any], function: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, real)
        self.__module__ = module  # where pickle will find this very object
        self._name, self._function = real.__name__, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def subclass(real: type, module: str, **members: Any) -> type:
    """A subclass to put in the place of `real`. `isinstance` takes every instance of `real` for one of its own."""

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is made else bool(super().__instancecheck__(instance))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real) if cls is made else bool(super().__subclasscheck__(other))

    made: type = Meta(real.__name__, (real,), {"__module__": module, "__doc__": real.__doc__, **members})
    return made
