"""Calling any value, and making objects."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.static.python import attributes, branches, classes, containers, functions
from gradlint.static.python.state import State
from gradlint.static.python.values import (
    Arguments,
    Bound,
    ClassValue,
    Constant,
    Context,
    Dictionary,
    External,
    Foreign,
    FunctionValue,
    Instance,
    Method,
    Union,
    Unknown,
    Value,
    objects_among,
)

_MOST_CALLEES = 8
_MOST_CALLEES_QUICKLY = 3


def call(run: State, callee: Value, arguments: Arguments) -> Value:
    match callee:
        case Bound():
            merged = arguments.shifted(0, *callee.args)
            if callee.keywords:
                merged.keywords = callee.keywords | arguments.keywords
            return call(run, callee.callee, merged)
        case FunctionValue() if callee.style == "context":
            return Context(callee, arguments)
        case FunctionValue():
            return functions.run_function(run, callee, arguments)
        case Instance() if (own := classes.bound_member(run, callee, "__call__")) is not None:
            return call(run, own, arguments)
        case ClassValue():
            return instantiate(run, callee, arguments)
        case Method():
            return run.call_method(callee.receiver, callee.name, arguments)
        case Union():
            return _each(run, callee, arguments, lambda option: call(run, option, arguments))
    return run.call_outside(callee, arguments)


def method(run: State, receiver: Value, name: str, arguments: Arguments) -> Value:
    """`receiver.name(...)`."""
    match receiver:
        case External() | Foreign() | Unknown() | Dictionary() | Constant():
            return run.call_method(receiver, name, arguments)
        case Union():
            return _each(run, receiver, arguments, lambda option: method(run, option, name, arguments))
    return call(run, attributes.load(run, receiver, name, arguments.site), arguments)


def _each(run: State, union: Union, arguments: Arguments, action: Callable[[Value], Value]) -> Value:
    choices = objects_among(union)
    if len(choices) > (_MOST_CALLEES if run.thorough else _MOST_CALLEES_QUICKLY):
        return run.call_unseen(
            arguments, "too-many-choices", f"this call could go to any of {len(choices)} objects", choices
        )
    return branches.any_of(run, choices, action)


def instantiate(run: State, cls: ClassValue, arguments: Arguments) -> Value:
    if cls.defines("__new__"):
        return run.call_unseen(arguments, "dynamic-access", f"`{cls.node.name}` has a `__new__` of its own", [])
    if classes.is_named_tuple(cls) and not cls.statements.keys() - classes.fields(cls):
        return named_tuple(run, tuple(classes.fields(cls)), arguments)
    made = run.new_object(cls, arguments)
    if isinstance(made, Instance) and not made.shallow:
        outer, run.building = run.building, made
        try:
            _initialise(run, made, cls, arguments)
        finally:
            run.building = outer
    return made


def _initialise(run: State, instance: Instance, cls: ClassValue, arguments: Arguments) -> None:
    if not cls.record or "__init__" in cls.statements:
        call(run, classes.bound_member(run, instance, "__init__") or Method(instance, "__init__"), arguments)
        return
    for index, name in enumerate(classes.fields(cls)):
        given = arguments.get(index, name)
        if given is None and not arguments.loose:
            given = _default(run, cls, name, arguments)
        attributes.store(run, instance, name, given or Unknown(), arguments.site)
    if not cls.unseen_base:
        functions.call_with_unknowns(run, classes.bound_member(run, instance, "__post_init__"), arguments.site, [], 0)


def _default(run: State, cls: ClassValue, name: str, arguments: Arguments) -> Value | None:
    """The default of a field. `dataclasses.field(...)` gives the dict of its arguments."""
    value = classes.member(run, cls.lineage, name)
    if type(value) is not Dictionary:
        return value
    factory = value.slots.get("default_factory")
    return value.slots.get("default") if factory is None else call(run, factory, arguments.having())


def named_tuple(run: State, fields: tuple[str, ...], arguments: Arguments) -> Value:
    if arguments.loose or not fields or not all(fields):
        return run.call_unseen(arguments, "dynamic-access", "the fields of this named tuple are not known", [])
    made = containers.new_tuple(run, *(arguments.get(at, name) or Unknown() for at, name in enumerate(fields)))
    made.fields = fields
    return made
