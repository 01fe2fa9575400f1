"""Trainables under the names that the user knows them by."""

from __future__ import annotations

from gradlint.static.python.values import Instance
from gradlint.static.trace import Trace
from gradlint.static.values import TrainableState

_MOST = 3


def of_instance(instance: Instance) -> str:
    if instance.owner is not None:
        root = instance
        while root.owner is not None:
            root = root.owner[0]
        if not instance.name or (root.name and instance.depth > root.depth):
            return _below(*instance.owner)
    return instance.name or (instance.cls.node.name if instance.cls else getattr(instance, "layer", ""))


def _below(owner: Instance, attribute: str) -> str:
    return ".".join(part for part in (of_instance(owner), *attribute.split(".")) if not part.startswith("<"))


def of_leaf(trainable: TrainableState) -> str:
    if trainable.kind == "unseen":
        return f"{trainable.name}.*" if trainable.name else ""
    return trainable.name or ("" if trainable.owner is None else _below(*trainable.owner))


def of_leaves(trace: Trace, trainables: int) -> list[str]:
    """A few names. Many parameters of one module go under its name."""
    members = list(trace.members(trainables))
    members = [trainable for trainable in members if trainable.proven] or members
    full = list(dict.fromkeys(name for name in map(of_leaf, members) if name))
    others = {
        of_leaf(trainable)
        for trainable in trace.trainables
        if not trainable.bit & trainables and trainable.kind != "unseen"
    } - set(full)
    return list(dict.fromkeys(_widest(name, full, others) for name in full))


def _widest(name: str, victims: list[str], others: set[str]) -> str:
    parts = name.split(".")
    for length in range(1, len(parts)):
        prefix = ".".join(parts[:length]) + "."
        several = sum(victim.startswith(prefix) for victim in victims) > 1
        if several and not any(other.startswith(prefix) for other in others):
            return prefix.removesuffix("*.") + "*"
    return name


def phrase(trace: Trace, trainables: int, singular: str = "", plural: str = "") -> str:
    """The names in a sentence, and the verb that goes with them."""
    found = [f"`{name}`" for name in of_leaves(trace, trainables)] or ["the model"]
    if len(found) > _MOST:
        found[_MOST - 1 :] = [f"{len(found) - _MOST + 1} more"]
    text = found[0] if len(found) == 1 else f"{', '.join(found[:-1])} and {found[-1]}"
    verb = singular if len(found) == 1 else plural
    return f"{text} {verb}" if verb else text
