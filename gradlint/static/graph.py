"""Building the graph: what depends on which trainable, and through which cuts."""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.record.cut_kinds import (
    OUT_OF_TORCH,
    CutKind,
)
from gradlint.static.run import Run
from gradlint.static.values import (
    MARKS,
    OUTSIDE,
    SECOND_ORDER,
    Const,
    Cut,
    Dictionary,
    Instance,
    Kind,
    Leaf,
    Sequence,
    Site,
    Tensor,
    Union,
    Unknown,
    Value,
)

_DEEPEST = 4  # levels of containers


def node_of(run: Run, value: Value) -> Tensor:
    """The node that a value stands for at this moment."""
    if type(value) is Tensor:
        return value.now or value
    if type(value) is Unknown:
        live = live_of(value)
        if value.node is None or (value.node.live != live and value.node.now is None):
            value.node = Tensor("input", (), live, 0, Kind.MAYBE, None, 0)
        return value.node.now or value.node
    if type(value) is Const:
        return run.blank
    return derive(run, "gather", operands(run, (value,)), None, Kind.MAYBE)


def live_of(unknown: Unknown) -> int:
    """A part of a model may be one of its parameters."""
    root = unknown.root or unknown
    live = unknown.live if root.live else unknown.live | root.holds
    return live | root.leaf.bit if root.leaf is not None and root.leaf.proven else live


def operands(run: Run, values: Iterable[Value], depth: int = 0) -> list[Tensor]:
    """The nodes in some values, and in the containers among them."""
    found: list[Tensor] = []
    for value in values:
        if type(value) is Tensor:
            found.append(value.now or value)
        elif type(value) is Unknown:
            if value.node is not None or live_of(value):
                found.append(node_of(run, value))
        elif type(value) is Const or depth > _DEEPEST:
            continue
        elif type(value) is Sequence:
            run.spend(len(value.items.values) // 4)
            found += operands(run, value.items.values, depth + 1)
        elif type(value) is Dictionary or (type(value) is Instance and not value.is_module and depth < 2):
            run.spend(len(value.slots) // 4)
            found += operands(run, value.slots.values(), depth + 1)
        elif type(value) is Union:
            run.spend(len(value.options) // 2)
            found.append(either(run, [node_of_parts(run, option, depth + 1) for option in value.options]))
    return found


def node_of_parts(run: Run, value: Value, depth: int) -> Tensor:
    parts = operands(run, (value,), depth)
    return parts[0] if len(parts) == 1 else derive(run, "gather", parts, None, Kind.MAYBE)


def derive(run: Run, op: str, parents: list[Tensor], site: Site | None, kind: Kind = Kind.TENSOR) -> Tensor:
    """The result of an operation that passes gradient on, unless gradient is switched off."""
    live = cuts = grade = 0
    reduced, late = True, False
    for parent in parents:
        if parent.live or parent.cuts:
            live |= parent.live
            cuts |= parent.cuts
            if parent.grade > grade:
                grade = parent.grade
            elif not parent.grade and parent.kind is not Kind.NUMBER:
                reduced = False
            if parent.born < run.last_step and parent.live > OUTSIDE and not parent.alias:
                late = True
    run.clock += 1
    result = Tensor(op, tuple(parents), live, cuts, kind, site, run.clock)
    if reduced or op == "add":
        result.grade = grade
    if late and (run.calling or run.in_training_loop):
        run.trace.late_uses.append(result)
    if live and run.region is not None and site is not None:
        return _without_grad(run, result)
    return result


def _without_grad(run: Run, result: Tensor) -> Tensor:
    region = run.region
    assert region is not None
    stopped = Tensor("no_grad", result.parents, 0, result.cuts & ~SECOND_ORDER, result.kind, result.site, result.born)
    stopped.grade = result.grade
    if result.live > OUTSIDE:
        statement = region.frame.site
        if region.cut is None or region.cut.site != statement:
            region.cut = run.new_cut(region.kind, region.how, statement, result, 0)
            region.cut.region = region.site
        region.cut.leaves |= result.live
        region.cut.source = result
        stopped.cuts |= region.cut.bit
    return stopped


def view(run: Run, op: str, handle: Tensor, site: Site) -> Tensor:
    """A tensor that shares the memory of another."""
    result = derive(run, op, [handle.now or handle], site, Kind.TENSOR if handle.kind is Kind.MAYBE else handle.kind)
    result.alias, result.base = handle.alias, handle.base or handle
    return result


def either(run: Run, nodes: list[Tensor]) -> Tensor:
    """One of several nodes, from branches or from the items of a container. No parent is itself such a node."""
    choices = dict.fromkeys(each for node in nodes for each in (node.parents if node.op == "either" else (node,)))
    run.fuel -= len(choices) // 16
    result = Tensor("either", tuple(choices), 0, 0, nodes[0].kind, None, run.tick())
    kinds = set()
    shared = True
    for node in nodes:
        if node is not run.blank:
            result.live |= node.live
            result.cuts |= node.cuts
            result.alias |= node.alias
            result.grade = max(result.grade, node.grade)
            shared = shared and bool(node.alias)
            kinds.add(node.kind)
    result.kind = kinds.pop() if len(kinds) == 1 else Kind.MAYBE
    if not shared:
        result.alias = 0
    return result


def constant(run: Run, site: Site | None, kind: Kind = Kind.TENSOR) -> Tensor:
    return Tensor("constant", (), 0, 0, kind, site, run.tick())


def cut(run: Run, cut_kind: CutKind, how: str, source: Tensor, site: Site, kind: Kind = Kind.TENSOR) -> Tensor:
    """The same value without its history."""
    result = Tensor("cut", (source,), 0, source.cuts & ~SECOND_ORDER, kind, site, run.tick())
    result.grade = source.grade
    if source.live:
        result.cuts |= run.new_cut(cut_kind, how, site, source, source.live).bit
    elif cut_kind in OUT_OF_TORCH:
        # In `x.detach().numpy()` the detach is a formality. The cause is the way out of torch.
        for earlier in cuts_of_this_statement(run, source):
            if earlier.kind is CutKind.DETACH and earlier.site.start == site.start:
                earlier.kind, earlier.how, earlier.site = cut_kind, how, site
    return result


def cuts_of_this_statement(run: Run, source: Tensor) -> list[Cut]:
    if source.cuts <= MARKS:
        return []
    statement = run.frame.site
    return [earlier for earlier in run.trace.cuts[-4:] if earlier.bit & source.cuts and earlier.statement == statement]


def phantom(run: Run, unknown: Unknown) -> Leaf:
    root = unknown.root or unknown
    if root.leaf is None:
        root.leaf = run.new_leaf("phantom", None)
        root.leaf.proven, root.leaf.name, root.leaf.born, root.leaf.in_forward = False, root.name, 0, None
    return root.leaf


def current(run: Run, leaves: int) -> list[Tensor]:
    run.spend(leaves.bit_count() // 16)
    return [leaf.tensor.now or leaf.tensor for leaf in run.trace.members(leaves)]


def restate(run: Run, leaf: Leaf, cuts: int | None = None) -> None:
    """Let later uses of a trainable see that it was frozen, unfrozen or written."""
    old = leaf.tensor.now or leaf.tensor
    live = leaf.bit if leaf.requires_grad else 0
    now = leaf.tensor.now = Tensor("leaf", (), live, old.cuts if cuts is None else cuts, old.kind, leaf.site, old.born)
    now.alias, now.grade, now.leaf = leaf.bit, old.grade, leaf


def single_leaf(run: Run, value: Value) -> Leaf | None:
    """The trainable that a value is, rather than one that it was computed from."""
    return (value.now or value).leaf if type(value) is Tensor else None
