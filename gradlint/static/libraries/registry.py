"""Libraries, and finding what they say about a qualified name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from gradlint.static import unseen
from gradlint.static.python.values import Arguments, ClassValue, Instance, Site, Unknown, Value
from gradlint.static.run import Run

Handler = Callable[[Run, Arguments], Value]
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class BaseClass:
    """A class of a library, from which the project's classes may derive."""

    is_module: bool = False
    is_harmless: bool = True  # it brings no trainables, and uses none of its subclass's behind its back
    methods: Mapping[str, Handler] = field(default_factory=dict)  # each gets the object as its first argument
    attributes: Mapping[str, str] = field(default_factory=dict)  # data; for an object of a library, its path
    differentiates: tuple[str, ...] = ()  # those of `methods` that run a backward pass
    entry: str = ""  # the method whose result the library differentiates
    train: Callable[[Run, Instance, Site], None] | None = None  # does what the library does with such an object


@dataclass(frozen=True, eq=False)
class Library:
    """A key is the end of a qualified name in one of `packages`, as `Fabric` is of `lightning.fabric.Fabric`.

    `Fabric().setup` is a method of what `Fabric(...)` gives, `Fabric().*` is any other, and `wandb.*` is all the rest.
    """

    packages: tuple[str, ...]
    calls: Mapping[str, Handler] = field(default_factory=dict)
    bases: Mapping[str, BaseClass] = field(default_factory=dict)
    other_calls: Callable[[Run, str, Arguments], Value] | None = None  # gets the qualified name


@cache
def libraries() -> tuple[Library, ...]:
    package = importlib.import_module(__name__.rpartition(".")[0])
    names = sorted(module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))
    return tuple(library for name in names for library in getattr(importlib.import_module(name), "LIBRARIES", ()))


@cache
def _libraries_of(package: str) -> list[Library]:
    return [library for library in libraries() if package in library.packages]


def _find(path: str, table: Callable[[Library], Mapping[str, _T]], ending: str = "") -> _T | None:
    """The entry with the longest key that a path ends in."""
    names = path.split(".")
    for start in range(len(names)):
        key = ".".join(names[start:]) + ending
        for library in _libraries_of(names[0]):
            if key in table(library):
                return table(library)[key]
    return None


def _rest_of(path: str) -> str:
    return path.partition(".")[0] + ".*"


@cache
def _handler(path: str) -> Handler | None:
    owner, _, name = path.rpartition(".")
    found = method(owner, name) if owner.endswith("()") else _find(path, lambda each: each.calls)
    other = next((each.other_calls for each in _libraries_of(path.partition(".")[0]) if each.other_calls), None)
    if found is None and other is not None:
        return lambda run, call: other(run, path, call)
    return found or _find(_rest_of(path), lambda each: each.calls)


@cache
def method(path: str, name: str) -> Handler | None:
    """What a method does, of an object that came from the call `path`."""
    return _find(path, lambda each: each.calls, f".{name}") or _find(path, lambda each: each.calls, ".*")


def call_external(run: Run, path: str, call: Arguments) -> Value:
    """The result of calling something outside the project. An unknown result keeps the name of the call."""
    handler = _handler(path)
    result = (
        unseen.call_function(run, call, f"`{path}` is not in the project") if handler is None else handler(run, call)
    )
    if type(result) is Unknown and result.root is None and not result.path:
        result.path = f"{path}()"
    return result


@cache
def base_class(path: str) -> BaseClass | None:
    return _find(path, lambda each: each.bases) or _find(_rest_of(path), lambda each: each.bases)


@cache
def frameworks() -> tuple[BaseClass, ...]:
    """The base classes whose objects a library trains."""
    return tuple(dict.fromkeys(base for library in libraries() for base in library.bases.values() if base.entry))


def bases_of(cls: ClassValue) -> list[BaseClass]:
    """What is known of a class's bases. One that no library knows may derive from a framework's class."""
    found = [base_class(path) for path in cls.externals]
    known = [base for base in found if base is not None]
    if cls.unseen_base and None in found:
        known += (base for base in frameworks() if cls.defines(base.entry))
    return known
