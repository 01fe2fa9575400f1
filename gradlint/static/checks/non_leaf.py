"""GRD401: what is kept is the result of an operation on a parameter, and the parameter itself is lost."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Hint
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors
from gradlint.static.values import OUTSIDE, Instance, Leaf, Site, Tensor


def non_leaf_parameters(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for node, store in trace.attributes:
        leaf = _lost_leaf(evidence, node)
        if leaf is None or store.owner is None or not store.in_init or leaf.born < store.owner.born:
            continue
        if store.owner.is_module and not _is_temporary(evidence, leaf, store.owner, store.name):
            yield _report(node, leaf, store.name, "so the module does not register it, and it never trains", None)
    for node, _, _, site in trace.kept:
        if (leaf := _lost_leaf(evidence, node, held=True)) is not None:
            yield _report(node, leaf, "", "and an optimizer takes only leaves", ("raises", site))
    for node in trace.asked:
        leaf = _lost_leaf(evidence, node)
        if leaf is not None and leaf.bit & evidence.filled and not leaf.name and node not in trace.retained:
            yield _report(node, leaf, "", "so its `.grad` stays None", None)


def _is_temporary(evidence: Evidence, leaf: Leaf, owner: Instance, name: str) -> bool:
    """A real parameter takes its place, or it is state that the code resets and differentiates by, as a context is."""
    trace, final = evidence.trace, owner.slots.get(name)
    if name in trace.reassigned or (type(final) is Tensor and final.leaf is not None):
        return True
    asked = any(sink.inputs is not None and sink.inputs & leaf.bit for sink in trace.sinks)
    return leaf.kind == "bare" and (asked or bool(leaf.bit & trace.refilled))


def _lost_leaf(evidence: Evidence, node: Tensor, *, held: bool = False) -> Leaf | None:
    """The one trainable that a node is made of, if nothing else keeps it."""
    leaves = list(evidence.trace.members(node.live))
    if len(leaves) != 1 or node.site is None or node.live & OUTSIDE:
        return None
    leaf = leaves[0]
    if leaf.kind not in ("parameter", "bare") or leaf.doubtful or leaf.copied:
        return None
    if not held and (leaf.owner is not None or (leaf.name and leaf.bit & (evidence.held | evidence.trace.escaped))):
        return None
    sure = all(each.op not in ("either", "unknown", "part") for each in ancestors(node, lambda each: each.live))
    return leaf if sure else None


def _report(node: Tensor, leaf: Leaf, name: str, effect: str, use: tuple[str, Site] | None) -> Diagnosis:
    assert node.site is not None
    name = name or (node.stores[-1].name if node.stores else "")
    leaf.name = name if leaf.owner is None and name.isidentifier() else leaf.name
    moved = all(each.op in ("move", "leaf") for each in ancestors(node, lambda each: each.live))
    subject = f"`{name}`" if name.isidentifier() else "this"
    what = "wherever the move changes its device or type, " if moved else ""
    message = f"{what}{subject} is a copy of a parameter and not a leaf, {effect}"
    hints: frozenset[Hint] = frozenset({"other-device"} if moved else ())
    help = "" if leaf.kind == "parameter" else "make the tensor on its device, and call `.requires_grad_()` last"
    related = [("the parameter", leaf.site)] if leaf.site and leaf.site.start != node.site.start else []
    return Diagnosis(
        "GRD401", node.site, message, "not a leaf", leaf.bit, [*related, *filter(None, [use])], help, hints=hints
    )
