"""The built-in functions that look into objects."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.static import attributes, branches, conditions, opaque
from gradlint.static.python.values import (
    MISSING,
    NONE,
    Arguments,
    ClassValue,
    Constant,
    External,
    Instance,
    Sequence,
    Super,
    Unknown,
    Value,
    options,
    text_of,
)
from gradlint.static.run import Run
from gradlint.static.values import OUTSIDE, Kind, Op, Tensor


def _getattr(run: Run, call: Arguments) -> Value:
    holder, name, default = call.get(0) or NONE, text_of(call.get(1)), call.get(2)
    if name is None:
        return branches.join(run, [_any_attribute(run, option) for option in options(holder)])
    present = True if default is None else conditions.has_attribute(run, holder, name)
    if default is not None and present is False:
        return default
    value = attributes.load(run, holder, name, call.site)
    return value if present or default is None or type(value) is Unknown else branches.join(run, (value, default))


def _any_attribute(run: Run, holder: Value) -> Value:
    if type(holder) is Unknown:
        return opaque.part(holder, "*")
    if isinstance(holder, Instance) and holder.has_unknown_names and None in holder.slots and len(holder.slots) < 3:
        return holder.slots[None]
    return Unknown(holds=opaque.reach(run, [holder]))


def _setattr(run: Run, call: Arguments) -> Value:
    attributes.assign(run, call.get(0) or NONE, text_of(call.get(1)), call.get(2) or NONE, call.site)
    return NONE


def _delattr(run: Run, call: Arguments) -> Value:
    holder, name = call.get(0), text_of(call.get(1))
    if isinstance(holder, Instance) and name is not None:
        run.store(holder, name, MISSING)
    return NONE


def _hasattr(run: Run, call: Arguments) -> Value:
    return conditions.verdict(conditions.has_attribute(run, call.get(0) or NONE, text_of(call.get(1))))


def _isinstance(run: Run, call: Arguments) -> Value:
    return conditions.verdict(conditions.is_instance(run, call.get(0) or NONE, call.get(1) or NONE))


def _super(run: Run, call: Arguments) -> Value:
    frame = run.frame
    after = call.get(0) or (frame.function.owner if frame.function else None)
    receiver = call.get(1) or frame.receiver
    return Super(receiver, after) if receiver is not None and type(after) is ClassValue else Unknown()


def _type(run: Run, call: Arguments) -> Value:
    first = call.get(0)
    if isinstance(first, Instance):
        return first.cls or External(f"torch.nn.{first.layer}")
    if (
        type(first) is Tensor
        and first.kind is Kind.TENSOR
        and first.op not in (Op.EITHER, Op.TRAINABLE)
        and first.live != OUTSIDE
    ):
        return External("torch.Tensor")
    if type(first) is Constant:
        return External(f"builtins.{type(first.value).__name__}")
    return External(f"builtins.{first.kind}") if type(first) is Sequence and not first.fields else Unknown()


def _id(run: Run, call: Arguments) -> Value:
    first = call.get(0)
    return Constant(first.trainable.bit) if type(first) is Tensor and first.trainable is not None else Unknown()


HANDLERS: dict[str, Callable[[Run, Arguments], Value]] = {
    "bool": lambda run, call: conditions.verdict(branches.truth(run, call.get(0))),
    "delattr": _delattr,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "id": _id,
    "isinstance": _isinstance,
    "object.__setattr__": _setattr,
    "setattr": _setattr,
    "str": lambda run, call: Constant(str(v.value)) if type(v := call.get(0)) is Constant else Unknown(),
    "super": _super,
    "type": _type,
    "vars": lambda run, call: Unknown(holds=opaque.reach(run, call.args)),
}
