"""Plain dataclasses to JSON values and back. The annotations say what to rebuild, so a new field needs no code here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum, EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_json(value: object) -> Any:
    """`value` as dicts, lists and scalars. A mapping whose keys are not all strings becomes a list of pairs."""
    match value:
        case Enum():
            return value.name
        case tuple() | list():
            return [to_json(item) for item in value]
        case set() | frozenset():
            return sorted(map(to_json, value), key=repr)
        case Mapping() if all(type(key) is str for key in value):
            return {key: to_json(item) for key, item in value.items()}
        case Mapping():
            return to_json(list(value.items()))
    if is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in fields(value) if field.init}
    return value


def from_json(kind: type[T], data: Any) -> T:
    """The `kind` that `to_json` turned into `data`. A field that `data` lacks takes its default."""
    return cast(T, _rebuilt(kind, data))


def _rebuilt(annotation: Any, data: Any) -> Any:
    if data is None:
        return None
    if get_origin(annotation) in (Union, UnionType):
        annotation = _only_choice(get_args(annotation), data)
    if isinstance(annotation, EnumType):
        return annotation[data]
    if isinstance(data, list | dict) and annotation is not Any:
        return _container(annotation, data)
    return data


def _container(annotation: Any, data: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple and ... not in arguments:
        return tuple(_rebuilt(kind, item) for kind, item in zip(arguments, data, strict=True))
    if origin in (tuple, list, set, frozenset):
        return origin(_rebuilt(arguments[0], item) for item in data)
    if origin in (dict, Mapping):
        pairs = data.items() if isinstance(data, dict) else data
        return {_rebuilt(arguments[0], key): _rebuilt(arguments[1], item) for key, item in pairs}
    if isinstance(annotation, type) and is_dataclass(annotation):
        return annotation(**{name: _rebuilt(_annotations(annotation)[name], item) for name, item in data.items()})
    raise TypeError(f"cannot read {annotation} from JSON")


def _only_choice(choices: tuple[Any, ...], data: Any) -> Any:
    """The member of a union that `data` is. JSON tells scalars apart by itself, and nothing else."""
    others = [choice for choice in choices if choice is not NoneType]
    if len(others) == 1:
        return others[0]
    if isinstance(data, list | dict):
        raise TypeError(f"JSON cannot tell which of {others} a value is")
    return Any


@cache
def _annotations(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
