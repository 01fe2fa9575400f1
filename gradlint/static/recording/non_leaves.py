"""Results of an operation on a trainable that are kept in its place, while the trainable itself is lost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.record.events import Need, NonLeaf
from gradlint.record.trainables import Trainable
from gradlint.static.python.values import Instance
from gradlint.static.recording.run import TracedRun, at, live_ancestors
from gradlint.static.values import OUTSIDE, ModuleValue, Op, Tensor, TrainableState


def non_leaves(run: TracedRun, recorded: list[Trainable]) -> Iterator[NonLeaf]:
    """The user knows a lost trainable only by the name of what is kept, so it gets that name in `recorded`."""
    for found in (*_on_modules(run), *_in_optimizers(run), *_asked_for_grad(run)):
        trainable = recorded[found.sources.bit_length() - 1]
        trainable.name = found.name or trainable.name
        yield found


def _on_modules(run: TracedRun) -> Iterator[NonLeaf]:
    for node, store in run.trace.attributes:
        if not store.in_init or not isinstance(store.owner, ModuleValue):
            continue
        state = _source(run, node)
        if state is not None and _is_lost(run, state) and state.born > store.owner.born:
            temporary = _is_temporary(run, state, store.owner, store.name)
            yield replace(_non_leaf(node, Need.MODULE, store.name), temporary=temporary)


def _in_optimizers(run: TracedRun) -> Iterator[NonLeaf]:
    for node, site in run.trace.non_leaves:
        if _source(run, node) is not None:
            yield replace(_non_leaf(node, Need.OPTIMIZER), fails_at=at(site))


def _asked_for_grad(run: TracedRun) -> Iterator[NonLeaf]:
    for node in run.trace.asked:
        state = _source(run, node)
        if state and state.bit & run.filled and not (state.owner or state.name or node in run.trace.retained):
            yield _non_leaf(node, Need.GRAD)


def _source(run: TracedRun, node: Tensor) -> TrainableState | None:
    """The one hand-made trainable that a node is sure to be computed from."""
    if node.live.bit_count() != 1 or node.live & OUTSIDE or node.site is None:
        return None
    state = next(run.trace.members(node.live))
    if state.kind not in ("parameter", "bare") or state.may_be_frozen or state.copied:
        return None
    return None if any(each.op in (Op.EITHER, Op.UNSEEN, Op.PART) for each in live_ancestors(node)) else state


def _is_lost(run: TracedRun, state: TrainableState) -> bool:
    return state.owner is None and not (state.name and state.bit & (run.held | run.trace.escaped))


def _is_temporary(run: TracedRun, state: TrainableState, owner: Instance, name: str) -> bool:
    """Whether a real parameter takes its place, or it is state that the code resets and differentiates by."""
    trace, final = run.trace, owner.slots.get(name)
    if name in trace.reassigned or (type(final) is Tensor and final.trainable is not None):
        return True
    asked = any(one.inputs is not None and one.inputs & state.bit for one in trace.passes)
    return state.kind == "bare" and (asked or bool(state.bit & trace.refilled))


def _non_leaf(node: Tensor, need: Need, name: str = "") -> NonLeaf:
    name = name or (node.stores[-1].name if node.stores else "")
    only_moved = all(each.op in (Op.MOVE, Op.TRAINABLE) for each in live_ancestors(node))
    return NonLeaf(at(node.site), node.live, need, name if name.isidentifier() else "", only_moved=only_moved)
