"""GRD201 to GRD203: a copy derived from a trainable is used after that trainable has been stepped."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors, union
from gradlint.static.python.values import Site
from gradlint.static.trace import PassEvent
from gradlint.static.values import OUTSIDE, Kind, Op, Store, Tensor

_MOST = 8
_UNSURE = (Op.UNSEEN, Op.INPUT, Op.PART)
_HOLDS_OPERANDS = (Op.VIEW, Op.TRANSPOSE, Op.MOVE, Op.CAST, Op.GATHER)


def stale_tensors(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for sink in evidence.passes:
        if sink.certain and sink.loops:
            for node, trainables in _from_earlier_steps(evidence, sink):
                yield from _report(evidence, node, trainables, sink.site, sink)
        elif not sink.certain and trace.built:
            for node in _boundary(sink.loss, trace.built, -1):
                kept = [store for store in node.stores if store.in_init and store.name not in trace.reassigned]
                if kept and (trainables := copied(node, -1) & ~evidence.excused):
                    yield from _report(evidence, node, trainables, sink.site, None)
    yield from _outside_the_loss(evidence)


def _from_earlier_steps(evidence: Evidence, sink: PassEvent) -> Iterator[tuple[Tensor, int]]:
    steps = [s for s in evidence.steps if s.time < sink.time and not evidence.exclusive(s, sink)]
    # What is older than a step of this same iteration is another rule's matter.
    steps = [step for step in steps if step.time < sink.loops[-1].began and not step.of_many]
    for step in steps[-6:]:
        stepped = step.trainables & ~OUTSIDE
        if step.optimizer is not None and step.optimizer.site is None and not evidence.trace.whole_program:
            stepped = evidence.where(lambda trainable: trainable.proven and not trainable.copied)
        for node in _boundary(sink.loss, step.time, stepped if sink.inputs is None else stepped & sink.inputs):
            if trainables := copied(node, stepped):
                yield node, trainables


def _boundary(loss: Tensor, time: int, trainables: int) -> list[Tensor]:
    """A few nodes from before some time that the loss is sure to be computed from."""
    trainables &= ~OUTSIDE
    nodes = list(ancestors(loss, lambda node: node.live & trainables and not node.alias and node.born >= time))
    old: dict[Tensor, list[Tensor]] = {}

    def behind(node: Tensor) -> list[Tensor]:
        return [node] if node.born < time and node.live & trainables and not node.alias else old.get(node, [])

    for node in sorted(nodes, key=lambda node: node.born):
        parents = node.parents
        if node.op == Op.UNSEEN and not any(each.op == Op.TRAINABLE for each in parents):
            # Unless it is a model, it may be what detaches them.
            parents = tuple(each for each in parents if each.op in (Op.LAYER, Op.LOSS) and each.born > time)
        # Of alternatives, an old one may be the one that never happens.
        if not _is_comparison(node, time) and (node.op != Op.EITHER or all(map(behind, parents))):
            old[node] = list(dict.fromkeys(each for parent in parents for each in behind(parent)))[:_MOST]
    return behind(loss)


def _is_comparison(node: Tensor, time: int) -> bool:
    """Whether a snapshot is set against its live source."""
    if node.op not in (Op.SUB, Op.LOSS, Op.REDUCTION) or len(node.parents) != 2:
        return False
    old, new = sorted(node.parents, key=lambda each: (bool(each.alias), each.born))
    return old.born < time and bool(old.live & new.live & ~OUTSIDE) and _of_parameters_alone(old)


def _of_parameters_alone(node: Tensor) -> bool:
    return not any(each.op in (Op.LAYER, Op.LOSS, *_UNSURE) for each in ancestors(node, lambda each: each.live))


def copied(node: Tensor, trainables: int) -> int:
    """The trainables of which a node is sure to hold a copy."""
    if node.op == Op.EITHER:
        each = [_copied(parent, trainables) for parent in node.parents]
        return union(each) if all(each) else 0
    return _copied(node, trainables)


def _copied(node: Tensor, trainables: int) -> int:
    def refers(each: Tensor) -> bool:
        return each.op in _HOLDS_OPERANDS or each.kind is Kind.DISTRIBUTION

    held = [node, *(parent for each in ancestors(node, refers) for parent in each.parents)]
    copies = [each for each in held if not (refers(each) or each.alias or each.op == Op.CLONE)]
    seen: set[Tensor] = set()
    found = 0
    for copy in copies:
        sure = ancestors(copy, lambda each: each.live & trainables and each.op not in _UNSURE, seen)
        found |= union(each.alias for each in sure if each.op == Op.TRAINABLE)
    return found & trainables


def _outside_the_loss(evidence: Evidence) -> Iterator[Diagnosis]:
    if not evidence.backwards:
        return
    start = evidence.backwards[0].time
    stepped = union(step.trainables for step in evidence.steps) & evidence.fed
    uses = evidence.trace.late_uses
    snapshots = {parent for use in uses if sum(bool(each.live) for each in use.parents) > 1 for parent in use.parents}
    for use in uses:
        living = [parent for parent in use.parents if parent.live & stepped]
        if len(living) > 1 or len(use.parents) < 2 or use.op in (*_HOLDS_OPERANDS, Op.REDUCTION, Op.SUB, *_UNSURE):
            continue
        for node in living:
            is_set_up = node.stores and node not in snapshots and evidence.trace.stored[_store(node).site] < start
            if is_set_up and _of_parameters_alone(node) and (trainables := copied(node, stepped)):
                yield from _report(evidence, node, trainables, use.site, None)


def _store(node: Tensor, sink: PassEvent | None = None) -> Store:
    """An attribute outlives a variable, and a caller's variable outlives a helper's, if it was set before the use."""
    stores = [store for store in node.stores if sink is None or store.time < sink.time] or node.stores
    return min(stores, key=lambda store: (store.owner is None, store.depth if store.owner is None else 0))


def _carrier(old: Tensor, sink: PassEvent) -> Tensor | None:
    """What an earlier iteration computed from `old` after its step, and left for this one."""
    began = sink.loops[-1].began
    if old.born < sink.loops[-1].loop_began:
        return None
    nodes = ancestors(sink.loss, lambda node: node.live & old.live and node.born > old.born)
    left = (node for node in nodes if node.born < began and node.stores)
    return next((node for node in left if old in ancestors(node, lambda each: each.born >= old.born)), None)


def _report(
    evidence: Evidence, node: Tensor, trainables: int, use: Site | None, sink: PassEvent | None
) -> Iterator[Diagnosis]:
    trace = evidence.trace
    kept = next((each for each in ancestors(node, lambda each: each.live & trainables) if each.stores), None)
    if kept is None:
        return
    store = _store(_carrier(kept, sink) or kept, sink) if sink else _store(kept)
    if store.owner is not None and not store.in_init and trainables & trace.escaped:
        return  # Unseen code that is given the model may reset it.
    who, name = names.phrase(trace, trainables), f"`{store.name}`" if store.name[:1].isidentifier() else "this tensor"
    related = [*evidence.origins(trainables), (f"uses the old {name}", use)]
    again = any(store.time < step.time < trace.stored[store.site] for step in evidence.steps)
    if sink is not None and again and not store.in_init:
        message = f"{name} is carried into the next step with its graph, which leads to old values of {who}"
        yield Diagnosis(
            "GRD203", store.site, message, "stored with its graph", trainables, related, about_victims=False
        )
        return
    rule, when = ("GRD202", "before the loop") if store.owner is None else ("GRD201", "once")
    when = "once, in __init__" if store.in_init else when
    message = f"{name} is computed {when}, and does not follow {who} as training goes on"
    yield Diagnosis(rule, store.site, message, "computed once", trainables, related, about_victims=False)
