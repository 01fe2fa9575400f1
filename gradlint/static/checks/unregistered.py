"""GRD402: a module keeps layers or trainable tensors where `parameters()` does not find them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Hint
from gradlint.static import contents
from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, union
from gradlint.static.python.values import Dictionary, Instance, Sequence, Value, options, parts
from gradlint.static.values import ModuleValue, Tensor


def unregistered(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    if not trace.complete or (evidence.backwards and not evidence.held):
        return
    used = evidence.filled & ~evidence.held & ~evidence.excused & ~evidence.wanted
    lost = used & evidence.where(
        lambda trainable: trainable.in_init and not trainable.copied and not trainable.restored
    )
    for module in trace.modules if lost else ():
        if module.cls is None or any("parameters" in cls.statements for cls in module.cls.lineage):
            continue
        for name, site in module.stored_at.items():
            for value in options(module.slots.get(name) or module):
                own = union(
                    trainable.bit for trainable in trace.members(_hidden(value) & lost) if trainable.born > module.born
                )
                if own and (victims := own & ~_registered(evidence)):
                    what, help, hints = _advice(value)
                    who = names.phrase(trace, victims, "never trains", "never train")
                    message = f"{who}: a module does not register {what}, so `parameters()` leaves it out"
                    related = evidence.origins(victims)
                    yield Diagnosis("GRD402", site, message, "not registered", victims, related, help, hints=hints)


def _hidden(value: Value) -> int:
    if type(value) is Tensor:
        trainable = (value.now or value).trainable
        return trainable.bit if trainable is not None and trainable.kind == "bare" else 0
    return contents.trainables_in(value) if isinstance(value, Sequence | Dictionary) else 0


def _registered(evidence: Evidence) -> int:
    """What the outermost modules do register. One that sits in a plain container is not among them."""
    hidden = {part for module in evidence.trace.modules for part in contents.modules_in_plain_containers(module)}
    roots = [
        module
        for module in evidence.trace.modules
        if module.owner is None or not isinstance(module.owner[0], ModuleValue)
    ]
    return union(contents.registered(root) for root in roots if root not in hidden and root.cls is not None)


def _advice(value: Value) -> tuple[str, str, frozenset[Hint]]:
    if type(value) is Tensor:
        return "a plain tensor", "wrap it in nn.Parameter", frozenset()
    kind = value.kind if type(value) is Sequence else "dict"
    suffix = "Dict" if kind == "dict" else "List"
    items = [option for part in parts(value) for option in options(part)]
    if all(isinstance(item, Instance) and isinstance(item, ModuleValue) for item in items):
        return f"a plain {kind}", f"use nn.Module{suffix}", frozenset({"all-modules"})
    if all(
        type(item) is Tensor and item.trainable is not None and item.trainable.kind == "parameter" for item in items
    ):
        return f"a plain {kind}", f"use nn.Parameter{suffix}", frozenset({"all-parameters"})
    return f"a plain {kind}", "", frozenset()
