"""GRD311: what a backward pass needs has been changed in place. Only cases in which torch is sure to raise."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors, union, within
from gradlint.static.trace import PassEvent
from gradlint.static.values import OUTSIDE, Op, Tensor

_PRODUCTS = (Op.LAYER, Op.MATMUL, Op.MUL)


def _graph(sink: PassEvent) -> Iterator[Tensor]:
    """The nodes that a backward pass is sure to visit."""
    wanted = ~OUTSIDE if sink.inputs is None else sink.inputs & ~OUTSIDE
    return ancestors(sink.loss, lambda node: node.live & wanted and node.op not in (Op.EITHER, Op.UNSEEN))


def _saved(node: Tensor) -> list[Tensor]:
    """A product keeps each factor for the gradient of the others."""
    if node.op == Op.SAVES_OPERANDS:
        return list(node.parents[:1])
    if node.op not in _PRODUCTS:
        return []
    if node.op == Op.LAYER:
        inputs = [each for each in node.parents if each.op != Op.TRAINABLE]
        weights = [each for each in node.parents if each.op == Op.TRAINABLE]
        return (inputs if any(w.live for w in weights) else []) + (weights[:1] * any(i.live > OUTSIDE for i in inputs))
    factors = node.parents[:2]
    return [each for each in factors if any(other.live > OUTSIDE for other in factors if other is not each)]


def stepped_too_early(evidence: Evidence) -> Iterator[Diagnosis]:
    for sink in evidence.backwards:
        yield from islice(_early_steps(evidence, sink), 1)


def _early_steps(evidence: Evidence, sink: PassEvent) -> Iterator[Diagnosis]:
    since = sink.loops[-1].began if sink.loops else 0
    for step in evidence.steps:
        together = within(sink.path, step.path) or within(step.path, sink.path)
        if step.optimizer is None or not since < step.time < sink.time or not together:
            continue
        if evidence.exclusive(step, sink) or step.of_many:
            continue
        stepped = step.optimizer.surely & union(s.feeds for s in evidence.backwards if s.time < step.time)
        for node in _graph(sink):
            changed = union(each.alias for each in _saved(node)) & stepped if since < node.born < step.time else 0
            if changed:
                who = names.phrase(evidence.trace, changed)
                message = f"this step changes {who} in place, and a later backward pass needs the old values"
                related = [("computed with the old values", node.site), ("raises", sink.site)]
                yield Diagnosis("GRD311", step.site, message, "steps too early", changed, related, about_victims=False)


def written_in_place(evidence: Evidence) -> Iterator[Diagnosis]:
    written = {overwrite.old: overwrite for overwrite in reversed(evidence.trace.overwrites)}
    for sink in evidence.backwards if written else ():
        for node in _graph(sink):
            for needed in [node] if node.op == Op.SAVES_RESULT else _saved(node):
                write = written.get(needed)
                if write is not None and node.born < write.time < sink.time and within(sink.path, write.path):
                    message = "this changes a tensor in place, and the backward pass needs its old values"
                    related = [("keeps the tensor for backward", node.site), ("raises", sink.site)]
                    help = "use the out-of-place form, such as `x = x + y`, or change a `.clone()`"
                    victims = node.live & ~OUTSIDE
                    yield Diagnosis(
                        "GRD311", write.site, message, "written in place", victims, related, help, about_victims=False
                    )
