"""Where values are kept, which gives trainables their names and findings their places."""

from __future__ import annotations

from gradlint.static import contents, graph, modules
from gradlint.static.python.values import Dictionary, Instance, Sequence, Union, Unknown, Value
from gradlint.static.run import Run
from gradlint.static.trace import Replacement
from gradlint.static.values import OUTSIDE, Op, Store, Tensor, TrainableState


def name(run: Run, value: Value, variable: str) -> None:
    """The outermost variable that something is assigned to names it."""
    named: Instance | TrainableState | None = None
    if type(value) is Tensor:
        named = graph.single_trainable(run, value)
        if named is None:
            note_store(run, value, variable, None)
    elif isinstance(value, Instance):
        named = value
    elif type(value) is Unknown:
        if value.root is None and not value.name:
            value.name = variable
    elif type(value) is Sequence:
        note_store(run, value, variable, None)
    if named is not None and not _is_kept(named) and (not named.name or len(run.stack) < named.depth):
        named.name, named.depth = variable, len(run.stack)


def adopt(value: Value, owner: Instance, attribute: str, depth: int = 0) -> None:
    """The first object to keep something is its owner."""
    if isinstance(value, Instance):
        if value.owner is None and not _owns(value, owner):
            value.owner = (owner, attribute)
    elif type(value) is Tensor:
        trainable = (value.now or value).trainable
        if trainable is not None and not _is_kept(trainable):
            trainable.owner = (owner, attribute)
        for parent in value.parents if value.op == Op.EITHER and depth < 3 else ():
            adopt(parent, owner, attribute, depth + 1)
    elif type(value) is Unknown:
        if value.root is None and not value.name:
            value.name = attribute
    elif depth < 3:
        if isinstance(value, Sequence | Dictionary) and value.owner is None:
            value.owner = (owner, attribute)
        for part in contents.parts(value):
            adopt(part, owner, attribute if type(value) is Union else f"{attribute}.*", depth + 1)


def _is_kept(part: Instance | TrainableState) -> bool:
    """The weight in `nn.Linear(2, 3).weight` is not kept by its layer."""
    if part.owner is None:
        return False
    owner = part.owner[0]
    return isinstance(part, Instance) or owner.cls is not None or bool(owner.name) or owner.owner is not None


def _owns(instance: Instance, other: Instance) -> bool:
    while other is not instance and other.owner is not None:
        other = other.owner[0]
    return other is instance


def note_store(run: Run, value: Value, name: str, owner: Instance | None, depth: int = 0) -> None:
    if type(value) is Tensor:
        node = value.now or value
        if node.live > OUTSIDE and node.op != Op.TRAINABLE:
            site = run.frame.site
            in_init = owner is not None and run.building is owner
            store = Store(run.tick(), site, name, owner, in_init, len(run.stack))
            node.stores = (*node.stores[:7], store)
            run.trace.stored[site] = store.time
            if owner is not None:
                run.trace.attributes.append((node, store))
    elif depth < 2 and type(value) is Sequence:
        for part in value.items.values[:8]:
            note_store(run, part, name, owner, depth + 1)


def note_unread(run: Run, old: Tensor) -> None:
    """A loss is replaced by another, right where it was computed."""
    here = not run.undecided_since(old.born) and bool(run.loops) and run.loops[-1].began < old.born
    if here and old.now is None and len(old.stores) == 1 and old.stores[0].name != "_":
        run.trace.unread.append((old, run.frame.site))


def note_replacement(run: Run, old: Value, new: Value) -> None:
    if run.trace.optimizers and old is not new and (before := _trainables(run, old)):
        after = _trainables(run, new)
        run.trace.replacements.append(Replacement(before, after & ~before, run.frame.site, run.tick()))


def _trainables(run: Run, value: Value) -> int:
    if type(value) is Tensor:
        return value.alias if (value.now or value).op == Op.TRAINABLE else 0
    return modules.trainables_of(run, value) if isinstance(value, Instance) and value.is_module else 0
