"""GRD403: a layer or a parameter is made anew at every call."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Severity
from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence
from gradlint.static.python.values import Instance, Site
from gradlint.static.values import Op, TrainableState


def built_in_forward(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    if not trace.complete:
        return
    lost = evidence.filled & ~evidence.held & ~evidence.excused & ~evidence.wanted
    made: dict[Site, int] = {}
    filled = {trainable.site for trainable in trace.trainables if trainable.loaded}
    for trainable in trace.members(lost):
        if trainable.kind in ("layer", "parameter") and trainable.site not in filled and not trainable.copied:
            site = _construction(evidence, trainable)
            if site is not None:
                made[site] = made.get(site, 0) | trainable.bit
    for site, victims in made.items():
        trainable = next(trace.members(victims))
        kept = _outermost(evidence, trainable).owner is not None
        # What a module makes on its first call and keeps is fine, if that call comes before the optimizer is built.
        if kept and not evidence.backwards:
            continue
        who = names.phrase(trace, victims) if kept or trainable.name else "this layer"
        why = "it is made in `forward`, after the optimizer was built" if kept else "it is made anew at every call"
        severity: Severity = "note" if _random_features(evidence, trainable) else "error"
        yield Diagnosis("GRD403", site, f"{who} never trains: {why}", "new random weights", victims, severity=severity)


def _random_features(evidence: Evidence, trainable: TrainableState) -> bool:
    """A loss compares what it makes of the model's output with what it makes of the data."""
    for node in evidence.in_losses if trainable.in_forward is None else ():
        sides = [side for side in node.parents if side.live & trainable.bit] if node.op in (Op.LOSS, Op.SUB) else []
        if {bool(side.live & evidence.held) for side in sides} == {True, False}:
            return True
    return False


def _since(evidence: Evidence, trainable: TrainableState) -> int | None:
    """When the call or the training step began in which it was made."""
    if trainable.in_forward is not None:
        return trainable.call_began
    built = min((step.optimizer.born for step in evidence.steps if step.optimizer), default=None)
    for sink in evidence.backwards if evidence.sees_all_optimizers and built is not None else ():
        step = sink.loops[-1] if sink.loops else None
        if (
            step is not None
            and step in trainable.loops
            and sink.feeds & trainable.bit
            and (built or 0) < step.loop_began
        ):
            # A fresh random network for each step is a known way to optimize an input.
            optimizers = evidence.trace.optimizers
            fed = [each for each in optimizers if each.holds & sink.feeds] or optimizers
            return None if all(map(evidence.holds_only_inputs, fed)) else step.began
    return None


def _outermost(evidence: Evidence, trainable: TrainableState) -> Instance | TrainableState:
    """The largest thing that was made with it."""
    since = _since(evidence, trainable) or 0
    made: Instance | TrainableState = trainable
    while made.owner is not None and made.owner[0].born > since:
        made = made.owner[0]
    return made


def _construction(evidence: Evidence, trainable: TrainableState) -> Site | None:
    return None if _since(evidence, trainable) is None else _outermost(evidence, trainable).site
