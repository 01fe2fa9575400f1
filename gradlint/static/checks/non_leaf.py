"""GRD401: what is kept is the result of an operation on a parameter, and the parameter itself is lost."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Hint
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors
from gradlint.static.python.values import Instance, Site
from gradlint.static.values import OUTSIDE, ModuleValue, Op, Tensor, TrainableState


def non_leaf_parameters(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for node, store in trace.attributes:
        trainable = _lost_leaf(evidence, node)
        if trainable is None or store.owner is None or not store.in_init or trainable.born < store.owner.born:
            continue
        if isinstance(store.owner, ModuleValue) and not _is_temporary(evidence, trainable, store.owner, store.name):
            yield _report(node, trainable, store.name, "so the module does not register it, and it never trains", None)
    for node, site in trace.non_leaves:
        if (trainable := _lost_leaf(evidence, node, held=True)) is not None:
            yield _report(node, trainable, "", "and an optimizer takes only leaves", ("raises", site))
    for node in trace.asked:
        trainable = _lost_leaf(evidence, node)
        if (
            trainable is not None
            and trainable.bit & evidence.filled
            and not trainable.name
            and node not in trace.retained
        ):
            yield _report(node, trainable, "", "so its `.grad` stays None", None)


def _is_temporary(evidence: Evidence, trainable: TrainableState, owner: Instance, name: str) -> bool:
    """A real parameter takes its place, or it is state that the code resets and differentiates by, as a context is."""
    trace, final = evidence.trace, owner.slots.get(name)
    if name in trace.reassigned or (type(final) is Tensor and final.trainable is not None):
        return True
    asked = any(sink.inputs is not None and sink.inputs & trainable.bit for sink in trace.passes)
    return trainable.kind == "bare" and (asked or bool(trainable.bit & trace.refilled))


def _lost_leaf(evidence: Evidence, node: Tensor, *, held: bool = False) -> TrainableState | None:
    """The one trainable that a node is made of, if nothing else keeps it."""
    trainables = list(evidence.trace.members(node.live))
    if len(trainables) != 1 or node.site is None or node.live & OUTSIDE:
        return None
    trainable = trainables[0]
    if trainable.kind not in ("parameter", "bare") or trainable.may_be_frozen or trainable.copied:
        return None
    if not held and (
        trainable.owner is not None or (trainable.name and trainable.bit & (evidence.held | evidence.trace.escaped))
    ):
        return None
    sure = all(each.op not in (Op.EITHER, Op.UNSEEN, Op.PART) for each in ancestors(node, lambda each: each.live))
    return trainable if sure else None


def _report(node: Tensor, trainable: TrainableState, name: str, effect: str, use: tuple[str, Site] | None) -> Diagnosis:
    assert node.site is not None
    name = name or (node.stores[-1].name if node.stores else "")
    trainable.name = name if trainable.owner is None and name.isidentifier() else trainable.name
    moved = all(each.op in (Op.MOVE, Op.TRAINABLE) for each in ancestors(node, lambda each: each.live))
    subject = f"`{name}`" if name.isidentifier() else "this"
    what = "wherever the move changes its device or type, " if moved else ""
    message = f"{what}{subject} is a copy of a parameter and not a leaf, {effect}"
    hints: frozenset[Hint] = frozenset({"other-device"} if moved else ())
    help = "" if trainable.kind == "parameter" else "make the tensor on its device, and call `.requires_grad_()` last"
    related = [("the parameter", trainable.site)] if trainable.site and trainable.site.start != node.site.start else []
    return Diagnosis(
        "GRD401", node.site, message, "not a leaf", trainable.bit, [*related, *filter(None, [use])], help, hints=hints
    )
