"""Replacements that pass for the built-in function or class that they replace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Builtin:
    """Like a C function, and unlike a Python one, it does not become a method when it is put in a class."""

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
