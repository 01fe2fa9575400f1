"""GRD403: a layer or a parameter is made anew at every call."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Severity
from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence
from gradlint.static.values import Instance, Leaf, Site


def built_in_forward(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    if not trace.complete:
        return
    lost = evidence.filled & ~evidence.held & ~evidence.excused & ~evidence.wanted
    made: dict[Site, int] = {}
    filled = {leaf.site for leaf in trace.leaves if leaf.loaded}
    for leaf in trace.members(lost):
        if leaf.kind in ("layer", "parameter") and leaf.site not in filled and not leaf.copied:
            site = _construction(evidence, leaf)
            if site is not None:
                made[site] = made.get(site, 0) | leaf.bit
    for site, victims in made.items():
        leaf = next(trace.members(victims))
        kept = _outermost(evidence, leaf).owner is not None
        # What a module makes on its first call and keeps is fine, if that call comes before the optimizer is built.
        if kept and not evidence.backwards:
            continue
        who = names.phrase(trace, victims) if kept or leaf.name else "this layer"
        why = "it is made in `forward`, after the optimizer was built" if kept else "it is made anew at every call"
        severity: Severity = "note" if _random_features(evidence, leaf) else "error"
        yield Diagnosis("GRD403", site, f"{who} never trains: {why}", "new random weights", victims, severity=severity)


def _random_features(evidence: Evidence, leaf: Leaf) -> bool:
    """A loss compares what it makes of the model's output with what it makes of the data."""
    for node in evidence.in_losses if leaf.in_forward is None else ():
        sides = [side for side in node.parents if side.live & leaf.bit] if node.op in ("loss", "sub") else []
        if {bool(side.live & evidence.held) for side in sides} == {True, False}:
            return True
    return False


def _since(evidence: Evidence, leaf: Leaf) -> int | None:
    """When the call or the training step began in which it was made."""
    if leaf.in_forward is not None:
        return leaf.call_began
    built = min((step.optimizer.born for step in evidence.steps if step.optimizer), default=None)
    for sink in evidence.backwards if evidence.sees_all_optimizers and built is not None else ():
        step = sink.loops[-1] if sink.loops else None
        if step is not None and step in leaf.loops and sink.feeds & leaf.bit and (built or 0) < step.loop_began:
            # A fresh random network for each step is a known way to optimize an input.
            optimizers = evidence.trace.optimizers
            fed = [each for each in optimizers if each.holds & sink.feeds] or optimizers
            return None if all(map(evidence.holds_only_inputs, fed)) else step.began
    return None


def _outermost(evidence: Evidence, leaf: Leaf) -> Instance | Leaf:
    """The largest thing that was made with it."""
    since = _since(evidence, leaf) or 0
    made: Instance | Leaf = leaf
    while made.owner is not None and made.owner[0].born > since:
        made = made.owner[0]
    return made


def _construction(evidence: Evidence, leaf: Leaf) -> Site | None:
    return None if _since(evidence, leaf) is None else _outermost(evidence, leaf).site
