"""Building the graph: what depends on which trainable, and through which cuts."""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.record.cut_kinds import OUT_OF_TORCH, CutKind
from gradlint.static.python.values import Constant, Dictionary, Instance, Sequence, Site, Union, Unknown, Value
from gradlint.static.run import Run
from gradlint.static.values import MARKS, OUTSIDE, SECOND_ORDER, CutEvent, Kind, Op, Stage, Tensor, TrainableState

_DEEPEST = 4  # levels of containers


def node_of(run: Run, value: Value) -> Tensor:
    """The node that a value stands for at this moment."""
    if type(value) is Tensor:
        return value.now or value
    if type(value) is Unknown:
        live = live_of(value)
        if value.node is None or (value.node.live != live and value.node.now is None):
            value.node = Tensor(Op.INPUT, (), live, 0, Kind.MAYBE, None, 0)
        return value.node.now or value.node
    if type(value) is Constant:
        return run.blank
    return derive(run, Op.GATHER, operands(run, (value,)), None, Kind.MAYBE)


def live_of(unknown: Unknown) -> int:
    """A part of a model may be one of its parameters."""
    root = unknown.root or unknown
    live = unknown.live if root.live else unknown.live | root.holds
    return live | root.trainable.bit if root.trainable is not None and root.trainable.proven else live


def operands(run: Run, values: Iterable[Value], depth: int = 0) -> list[Tensor]:
    """The nodes in some values, and in the containers among them."""
    found: list[Tensor] = []
    for value in values:
        if type(value) is Tensor:
            found.append(value.now or value)
        elif type(value) is Unknown:
            if value.node is not None or live_of(value):
                found.append(node_of(run, value))
        elif type(value) is Constant or depth > _DEEPEST:
            continue
        elif type(value) is Sequence:
            run.spend(len(value.items.values) // 4)
            found += operands(run, value.items.values, depth + 1)
        elif type(value) is Dictionary or (isinstance(value, Instance) and not value.is_module and depth < 2):
            run.spend(len(value.slots) // 4)
            found += operands(run, value.slots.values(), depth + 1)
        elif type(value) is Union:
            run.spend(len(value.options) // 2)
            found.append(either(run, [node_of_parts(run, option, depth + 1) for option in value.options]))
    return found


def node_of_parts(run: Run, value: Value, depth: int) -> Tensor:
    parts = operands(run, (value,), depth)
    return parts[0] if len(parts) == 1 else derive(run, Op.GATHER, parts, None, Kind.MAYBE)


def derive(run: Run, op: Op, parents: list[Tensor], site: Site | None, kind: Kind = Kind.TENSOR) -> Tensor:
    """The result of an operation that passes gradient on, unless gradient is switched off."""
    live, cuts, stage = 0, 0, Stage.ELEMENTS
    reduced, late = True, False
    for parent in parents:
        if parent.live or parent.cuts:
            live |= parent.live
            cuts |= parent.cuts
            if parent.stage > stage:
                stage = parent.stage
            elif not parent.stage and parent.kind is not Kind.NUMBER:
                reduced = False
            if parent.born < run.last_step and parent.live > OUTSIDE and not parent.alias:
                late = True
    run.clock += 1
    result = Tensor(op, tuple(parents), live, cuts, kind, site, run.clock)
    if reduced or op == Op.ADD:
        result.stage = stage
    if late and (run.calling or run.in_training_loop):
        run.trace.late_uses.append(result)
    if live and run.region is not None and site is not None:
        return _without_grad(run, result)
    return result


def _without_grad(run: Run, result: Tensor) -> Tensor:
    region = run.region
    assert region is not None
    stopped = Tensor(Op.NO_GRAD, result.parents, 0, result.cuts & ~SECOND_ORDER, result.kind, result.site, result.born)
    stopped.stage = result.stage
    if result.live > OUTSIDE:
        statement = region.frame.site
        if region.cut is None or region.cut.site != statement:
            region.cut = run.new_cut(region.kind, region.how, statement, result, 0)
            region.cut.region = region.site
        region.cut.trainables |= result.live
        region.cut.source = result
        stopped.cuts |= region.cut.bit
    return stopped


def view(run: Run, op: Op, handle: Tensor, site: Site) -> Tensor:
    """A tensor that shares the memory of another."""
    result = derive(run, op, [handle.now or handle], site, Kind.TENSOR if handle.kind is Kind.MAYBE else handle.kind)
    result.alias, result.base = handle.alias, handle.base or handle
    return result


def either(run: Run, nodes: list[Tensor]) -> Tensor:
    """One of several nodes, from branches or from the items of a container. No parent is itself such a node."""
    choices = dict.fromkeys(each for node in nodes for each in (node.parents if node.op == Op.EITHER else (node,)))
    run.fuel -= len(choices) // 16
    result = Tensor(Op.EITHER, tuple(choices), 0, 0, nodes[0].kind, None, run.tick())
    kinds = set()
    shared = True
    for node in nodes:
        if node is not run.blank:
            result.live |= node.live
            result.cuts |= node.cuts
            result.alias |= node.alias
            result.stage = max(result.stage, node.stage)
            shared = shared and bool(node.alias)
            kinds.add(node.kind)
    result.kind = kinds.pop() if len(kinds) == 1 else Kind.MAYBE
    if not shared:
        result.alias = 0
    return result


def constant(run: Run, site: Site | None, kind: Kind = Kind.TENSOR) -> Tensor:
    return Tensor(Op.CONSTANT, (), 0, 0, kind, site, run.tick())


def cut(run: Run, cut_kind: CutKind, how: str, source: Tensor, site: Site, kind: Kind = Kind.TENSOR) -> Tensor:
    """The same value without its history."""
    result = Tensor(Op.CUT, (source,), 0, source.cuts & ~SECOND_ORDER, kind, site, run.tick())
    result.stage = source.stage
    if source.live:
        result.cuts |= run.new_cut(cut_kind, how, site, source, source.live).bit
    elif cut_kind in OUT_OF_TORCH:
        # In `x.detach().numpy()` the detach is a formality. The cause is the way out of torch.
        for earlier in cuts_of_this_statement(run, source):
            if earlier.kind is CutKind.DETACH and earlier.site.start == site.start:
                earlier.kind, earlier.how, earlier.site = cut_kind, how, site
    return result


def cuts_of_this_statement(run: Run, source: Tensor) -> list[CutEvent]:
    if source.cuts <= MARKS:
        return []
    statement = run.frame.site
    return [earlier for earlier in run.trace.cuts[-4:] if earlier.bit & source.cuts and earlier.statement == statement]


def unseen_model(run: Run, unknown: Unknown) -> TrainableState:
    root = unknown.root or unknown
    if root.trainable is None:
        root.trainable = run.new_trainable("unseen", None)
        root.trainable.proven, root.trainable.name, root.trainable.born, root.trainable.in_forward = (
            False,
            root.name,
            0,
            None,
        )
    return root.trainable


def current(run: Run, trainables: int) -> list[Tensor]:
    run.spend(trainables.bit_count() // 16)
    return [trainable.tensor.now or trainable.tensor for trainable in run.trace.members(trainables)]


def restate(run: Run, trainable: TrainableState, cuts: int | None = None) -> None:
    """Let later uses of a trainable see that it was frozen, unfrozen or written."""
    old = trainable.tensor.now or trainable.tensor
    live = trainable.bit if trainable.requires_grad else 0
    now = trainable.tensor.now = Tensor(
        Op.TRAINABLE, (), live, old.cuts if cuts is None else cuts, old.kind, trainable.site, old.born
    )
    now.alias, now.stage, now.trainable = trainable.bit, old.stage, trainable


def single_trainable(run: Run, value: Value) -> TrainableState | None:
    """The trainable that a value is, rather than one that it was computed from."""
    return (value.now or value).trainable if type(value) is Tensor else None
