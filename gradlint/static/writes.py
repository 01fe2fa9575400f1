"""Changes to a tensor that exists: writes in place, `.data =`, `requires_grad`, and wrapping it as a new leaf."""

from __future__ import annotations

from typing import Literal

from gradlint.record.cut_kinds import EXPLICIT, CutKind
from gradlint.record.facts import TORCH
from gradlint.static import branches, graph, training
from gradlint.static.python.values import Site, Value
from gradlint.static.run import Run
from gradlint.static.trace import OverwriteEvent
from gradlint.static.values import FROM_GRAD, MARKS, OUTSIDE, CutEvent, Kind, Op, Tensor, TrainableState

_OPERATIONS = {"add_": Op.ADD, "sub_": Op.SUB, "mul_": Op.MUL, "div_": Op.DIV}


def in_place(run: Run, handle: Tensor, name: str, sources: list[Tensor], site: Site) -> Tensor:
    """`handle.name(*sources)`, where the name ends in an underscore; `__setitem__` is `put_`."""
    node = handle.now or handle
    base = handle.base or handle
    if name == "detach_":
        handle.now = graph.cut(run, CutKind.DETACH, ".detach_()", node, site)
        return handle
    if (differentiated := _gradient_of(handle)) is not None:
        if name == "zero_":
            training.clear(run, differentiated.alias, site)
        elif any(source is not run.blank for source in sources):
            run.set_gradient(differentiated.alias or differentiated.live)
        return handle
    untracked = _through_data(handle) or run.region is not None
    how = "a write under no_grad" if run.region and not _through_data(handle) else "a write through .data"
    if handle.alias and (untracked or node.live):
        if not untracked and run.building is None:
            run.trace.refilled |= handle.alias
        if name in ("fill_", "put_"):
            fix_values(run, handle.alias)
        keeps = name not in TORCH["overwrites"] or handle.op == Op.VIEW
        write(run, handle.alias, sources, CutKind.DATA_WRITE, how, site, keeps=keeps)
        return handle
    old = base.now or base
    if untracked:
        if run.region is None:
            dropped = _drop_history(run, sources, 0, CutKind.DATA_WRITE, how, site, base)
        else:
            dropped = graph.derive(run, Op.OTHER, sources, site).cuts
        base.now = Tensor(Op.WRITE, (old,), old.live, old.cuts | dropped, old.kind, old.site, old.born)
        if run.region is None:
            # Autograd does record the write, but only for the detached tensor.
            handle.now = graph.derive(run, Op.OTHER, [node, *sources], site)
        elif handle is not base:
            handle.now = Tensor(Op.WRITE, (node,), node.live, node.cuts | dropped, node.kind, node.site, node.born)
        return handle
    if old.live > OUTSIDE:
        run.trace.overwrites.append(OverwriteEvent(old, site, run.tick(), run.path))
    whole = name in TORCH["overwrites"] and handle is base and not run.undecided_since(node.born)
    op = _OPERATIONS.get(name, Op.LINEAR if name in ("put_", "copy_") else Op.OTHER)
    result = graph.derive(run, op, sources if whole else [node, *sources], site)
    if name == "put_":
        result.stage = max(each.stage for each in result.parents)
    elif name[:-1] in TORCH["non_differentiable"]:
        result = graph.cut(run, CutKind.DISCRETE, f"`{name}`", result, site)
    handle.now = result
    if handle is not base:
        base.now = graph.derive(run, Op.OTHER, [old, result], site)
        base.now.stage = result.stage
    return handle


def _gradient_of(handle: Tensor) -> Tensor | None:
    base = handle.base or handle
    return base.parents[0] if base.op == Op.GRAD else None


def _through_data(handle: Tensor) -> bool:
    while handle.base is not None and handle.op != Op.DETACHED and handle.parents:
        handle = handle.parents[0]
    return handle.op == Op.DETACHED


def fix_values(run: Run, trainables: int) -> None:
    """A layer that is made in a call and then filled with constants is a fixed filter."""
    for trainable in run.trace.members(trainables):
        trainable.loaded |= trainable.in_forward is not None


def set_data(run: Run, handle: Tensor, value: Value, site: Site) -> None:
    if type(value) is Tensor and value.op == Op.DETACHED and value.base is (handle.base or handle):
        return
    source = graph.node_of(run, value)
    if _gradient_of(handle) is not None:
        in_place(run, handle, "copy_", [source], site)
        return
    if handle.alias:
        write(run, handle.alias, [source], CutKind.DATA_WRITE, "assigning to .data", site, keeps=False)
        return
    old = handle.now or handle
    dropped = _drop_history(run, [source], 0, CutKind.DATA_WRITE, "assigning to .data", site, handle)
    handle.now = Tensor(Op.WRITE, (old,), old.live, old.cuts | dropped, old.kind, old.site, old.born)


def write(
    run: Run, target: int, sources: list[Tensor], cut_kind: CutKind, how: str, site: Site, *, keeps: bool
) -> None:
    """Give trainables new values, which bring no history. Unless it `keeps` them, the old values are gone."""
    dropped = _drop_history(run, sources, target, cut_kind, how, site, None)
    own_weights = all(
        cut.kind is CutKind.STATE_READ and cut.trainables & target
        for each in sources
        for cut in run.trace.cuts_in(each.cuts)
    )
    computed = not own_weights or any(each.live or each.cuts & MARKS for each in sources)
    several = bool(target & (target - 1))
    for trainable in run.trace.members(target):
        weak = keeps or (several and cut_kind is CutKind.DATA_WRITE) or run.undecided_since(trainable.born)
        old = (trainable.tensor.now or trainable.tensor).cuts
        graph.restate(run, trainable, (old if weak else 0) | dropped)
        if sources and any(source is not run.blank for source in sources):
            trainable.loaded = True
            trainable.updated |= run.calling is not None or (run.training and computed)
    if any(source.cuts & FROM_GRAD for source in sources) and not any(source.live & ~target for source in sources):
        training.updated_by_hand(run, target, site)


def _drop_history(
    run: Run, sources: list[Tensor], target: int, cut_kind: CutKind, how: str, site: Site, into: Tensor | None
) -> int:
    """The cuts that written values carry from now on."""
    source = Tensor(Op.GATHER, tuple(sources), 0, 0, Kind.TENSOR, site, run.clock)
    for each in sources:
        source.live |= each.live
        source.cuts |= each.cuts
    trainables, cuts = source.live, source.cuts & ~MARKS
    for earlier in list(run.trace.cuts_in(cuts)):
        if earlier.kind is CutKind.STATE_READ:
            cuts ^= earlier.bit  # Copying plain weights from model to model is what it is for.
        elif _serves_the_write(run, earlier):
            trainables |= earlier.trainables
            cuts ^= earlier.bit
    if into is not None and into.op == Op.BUFFER:
        return cuts
    if trainables > OUTSIDE and (trainables & ~target > OUTSIDE or (source.live and source.cuts & MARKS == MARKS)):
        made = run.new_cut(cut_kind, how, site, source, trainables)
        made.target = target
        cuts |= made.bit
    return cuts


def _serves_the_write(run: Run, cut: CutEvent) -> bool:
    """A detach in the same statement, or the no_grad around it, is only there to make the write legal."""
    if cut.kind not in EXPLICIT:
        return False
    return cut.statement == run.frame.site or (run.region is not None and cut.region == run.region.site)


def set_requires_grad(run: Run, handle: Tensor, flag: Value, site: Site) -> None:
    wanted = branches.truth(run, flag)
    node = handle.now or handle
    if node.alias and node.op in (Op.TRAINABLE, Op.EITHER):
        switch(run, node.alias, wanted, surely=node.op == Op.TRAINABLE)
        return
    if wanted is False:
        return
    # Nobody sets it on a result unless that has no graph, whatever an unknown loss function might have added.
    was_cut = node.cuts > MARKS and node.kind is Kind.MAYBE and not any(e.proven for e in run.trace.members(node.live))
    if (node.live > OUTSIDE or (node.live and node.op != Op.INPUT)) and not was_cut:
        return
    trainable = _leaf_from(run, "bare", node, site)
    trainable.may_be_frozen = wanted is None
    handle.now, handle.alias, handle.base, handle.trainable, trainable.tensor = (
        trainable.tensor,
        trainable.bit,
        None,
        trainable,
        handle,
    )


def switch(run: Run, trainables: int, wanted: bool | None, *, surely: bool = True) -> None:
    """Freeze or unfreeze trainables."""
    for trainable in run.trace.members(trainables):
        certain = (
            surely and wanted is not None and trainable.kind != "unseen" and not run.undecided_since(trainable.born)
        )
        if certain:
            trainable.requires_grad = bool(wanted)
        elif wanted is not trainable.requires_grad:
            trainable.requires_grad = trainable.may_be_frozen = True
        graph.restate(run, trainable)


def wrap(run: Run, kind: Literal["parameter", "bare"], how: str, data: Value, flag: Value, site: Site) -> Tensor:
    """`nn.Parameter(data)` or `Variable(data)`."""
    source = graph.node_of(run, data)
    wanted = branches.truth(run, flag)
    stripped = graph.cut(run, CutKind.VARIABLE if kind == "bare" else CutKind.NEW_PARAMETER, how, source, site)
    if source.live and kind == "bare" and wanted and source.stage:
        run.trace.cuts[-1].forced = True
    if kind == "bare" and wanted is False:
        return stripped
    trainable = _leaf_from(run, kind, stripped, site)
    trainable.may_be_frozen = wanted is None
    if wanted is False:
        trainable.requires_grad = False
        graph.restate(run, trainable)
    return trainable.tensor


def _leaf_from(run: Run, kind: Literal["parameter", "bare"], source: Tensor, site: Site) -> TrainableState:
    trainable = run.new_trainable(kind, site)
    trainable.tensor.cuts, trainable.tensor.stage = source.cuts & ~MARKS, source.stage
    earlier = [each for cut in run.trace.cuts_in(source.cuts) for each in run.trace.members(cut.trainables)]
    trainable.copied, trainable.was_loss = any(each.proven or kind == "bare" for each in earlier), source.stage > 0
    origins = _origins(source, 5)
    trainable.placed = bool(
        origins & {Op.PLACED, Op.MOVE, Op.CAST, Op.INPUT, Op.UNSEEN, Op.DETACHED, Op.TRAINABLE, Op.PART}
    )
    trainable.loaded = source.cuts > MARKS or bool(origins & {Op.INPUT, Op.UNSEEN, Op.PART, Op.LITERAL})
    if source.cuts > MARKS and kind == "bare":
        run.trace.forced.append(
            Tensor(Op.FORCED, (trainable.tensor,), trainable.bit, source.cuts, Kind.TENSOR, site, run.clock)
        )
    return trainable


def _origins(node: Tensor, depth: int) -> set[Op]:
    found = {node.op}
    # The first operand decides where a result lives; a scale of unknown origin does not.
    for parent in node.parents[:2] if depth else ():
        if not (parent.op == Op.INPUT and node.op in (Op.MUL, Op.DIV, Op.ADD, Op.SUB)):
            found |= _origins(parent, depth - 1)
    return found
