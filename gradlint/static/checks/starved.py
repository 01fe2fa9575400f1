"""GRD1xx and GRD3xx, where every path from a trainable to a loss is cut."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.record.cut_kinds import CutKind
from gradlint.static import contents
from gradlint.static.checks.blame import ON_PURPOSE, WRITES, blame, first_cut
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, union
from gradlint.static.python.values import Instance, Site
from gradlint.static.trace import PassEvent
from gradlint.static.values import SECOND_ORDER, CutEvent, TrainableState


def starved(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    if not trace.complete or not trace.cuts:
        return
    hungry = _meant_to_train(evidence) & ~evidence.fed & ~evidence.excused & ~trace.exposed
    # What is replaced in the set-up lacks nothing. The copy of its values only starts its successor off.
    began = min((sink.loops[0].began for sink in evidence.backwards if sink.loops), default=0)
    hungry &= ~union(each.old for each in trace.replacements if each.new and each.time < began)
    causes: dict[Site, tuple[CutEvent, PassEvent, int]] = {}
    for sink in evidence.passes:
        while (cut := first_cut(evidence, sink.loss, hungry & evidence.applied(sink), sink)) is not None:
            victims = cut.trainables & hungry if _suffers(evidence, cut, sink) else 0
            hungry &= ~cut.trainables
            first, at, earlier = causes.get(cut.site, (cut, sink, 0))
            causes[cut.site] = first, at, earlier | victims
    for cut, sink, victims in causes.values():
        if victims:
            diagnosis = blame(evidence, cut, victims, sink)
            pretrained = cut.rule in ON_PURPOSE and all(map(_pretrained, trace.members(victims)))
            # A checkpoint may be loaded into a class from anywhere.
            unsure = cut.rule == "GRD305" and not trace.whole_program and not _only_parameters(evidence, cut)
            if not pretrained and not unsure:
                yield diagnosis
            elif sink.certain and not any(map(_resting, trace.members(victims))):
                yield replace(diagnosis, severity="note")


def _meant_to_train(evidence: Evidence) -> int:
    trace = evidence.trace
    if trace.subject is not None and not evidence.backwards:
        return contents.registered(trace.subject) & evidence.where(
            lambda trainable: trainable.in_init and not trainable.copied
        )
    surely = union(optimizer.surely for optimizer in trace.optimizers)
    unseen_models = evidence.held & evidence.where(lambda trainable: trainable.kind == "unseen")
    asked = evidence.where(
        lambda trainable: trainable.wanted and (trainable.owner is None or not trace.optimizers) and not trainable.loops
    )
    unseen = 0
    if any(optimizer.site is None for optimizer in trace.optimizers):
        unseen = evidence.where(
            lambda trainable: trainable.kind == "parameter" and trainable.owner and not trainable.copied
        )
    return (
        surely
        | (evidence.held & ~unseen_models & evidence.where(lambda trainable: not _pretrained(trainable)))
        | asked
        | unseen
    )


def _suffers(evidence: Evidence, cut: CutEvent, sink: PassEvent) -> bool:
    """Without an optimizer in sight, a layer behind a detach is more likely frozen on purpose than not."""
    if sink.certain:
        return True
    if cut.rule in ON_PURPOSE:
        return bool(sink.loss.live) and _only_parameters(evidence, cut)
    return cut.rule != "GRD306" or cut.kind is CutKind.SAMPLE


def _only_parameters(evidence: Evidence, cut: CutEvent) -> bool:
    together = [each for each in evidence.trace.cuts if each is cut or (cut.region and each.region == cut.region)]
    stopped = evidence.trace.members(union(each.trainables for each in together))
    return all(each.kind == "parameter" or not each.proven for each in stopped)


def _pretrained(trainable: TrainableState) -> bool:
    return trainable.kind == "unseen" or trainable.copied or trainable.restored or _resting(trainable)


def _resting(trainable: TrainableState) -> bool:
    """Whether it is in a part of a model that is put in evaluation mode by itself."""
    owner: Instance | None = trainable.owner[0] if trainable.owner else None
    while owner is not None and not getattr(owner, "in_eval_mode", False):
        owner = owner.owner[0] if owner.owner else None
    return owner is not None


def written_fast_weights(evidence: Evidence) -> Iterator[Diagnosis]:
    """Weights computed with create_graph=True are meant to be differentiated, also when they replace their source."""
    for sink in evidence.backwards:
        stepped = union(step.trainables for step in evidence.steps if step.optimizer and step.time > sink.time)
        for cut in evidence.trace.cuts_in(sink.loss.cuts if sink.accumulates else 0):
            second_order = cut.rule in WRITES and cut.kind is not CutKind.DEEP_COPY and cut.source.cuts & SECOND_ORDER
            if second_order and cut.target & sink.feeds and (victims := cut.source.live & stepped):
                diagnosis = blame(evidence, cut, victims, sink, sink.loss)
                message = diagnosis.message.replace("no gradient from this loss", "no gradient through the inner step")
                yield replace(diagnosis, message=message, yields=True)
