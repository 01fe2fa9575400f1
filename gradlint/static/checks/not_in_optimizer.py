"""GRD404: a trainable gets gradients, and no optimizer applies them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Severity
from gradlint.static.checks import names, terms
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors, root_of, union
from gradlint.static.values import OUTSIDE, Op, OptimizerValue, TrainableState


def spent_iterators(evidence: Evidence) -> Iterator[Diagnosis]:
    for trainables, made, optimizer in evidence.trace.spent:
        if optimizer.site is not None:
            who = names.phrase(evidence.trace, trainables & ~optimizer.holds or trainables)
            who = who if trainables & ~optimizer.holds else f"some of {who}"
            message = f"this optimizer leaves out {who}: it is given an iterator that is already used up"
            related = [("an iterator, which can be read only once", made)]
            help = "make the iterator a list: `list(...)`"
            yield Diagnosis(
                "GRD404", optimizer.site, message, "gets no items", trainables, related, help, about_victims=False
            )


def _neglected(evidence: Evidence) -> int:
    if not evidence.sees_all_optimizers or not evidence.trace.optimizers:
        return 0
    real = evidence.where(lambda trainable: trainable.kind != "unseen")
    return evidence.filled & real & ~evidence.held & ~evidence.wanted


def replaced(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    neglected = _neglected(evidence) & ~trace.escaped
    for old, new, site, time in trace.replacements:
        step = next((s for s in evidence.steps if s.time > time and s.trainables & old and s.optimizer), None)
        if step is None or step.optimizer is None or step.optimizer.born > time or not (victims := new & neglected):
            continue
        if any(sink.time > time and sink.feeds & old & ~evidence.unseen_models for sink in trace.passes):
            continue
        who = names.phrase(trace, victims, "never trains", "never train")
        message = f"{who}: the optimizer was built earlier, and still holds the parameters that this replaces"
        related = [("holds the old parameters", step.optimizer.site), *evidence.origins(victims)]
        yield Diagnosis("GRD404", site, message, "replaced after the optimizer was built", victims, related)


def left_out(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    neglected = _neglected(evidence) & ~evidence.excused
    if not trace.whole_program and trace.subject is None:
        return
    groups: dict[tuple[OptimizerValue, bool], int] = {}
    alone = _alone_in_a_term(evidence) if neglected else 0
    for trainable in trace.members(neglected):
        sink = next(sink for sink in evidence.passes if sink.accumulates and sink.feeds & trainable.bit)
        step = next((s for s in evidence.steps if s.time > sink.time and s.optimizer is not None), None)
        if step is not None and step.optimizer is not None and step.optimizer.site is not None:
            sure = _verdict(evidence, trainable, step.optimizer, alone)
            if sure is not None:
                groups[step.optimizer, sure] = groups.get((step.optimizer, sure), 0) | trainable.bit
    for (optimizer, sure), victims in sorted(groups.items(), key=lambda group: not group[0][1]):
        assert optimizer.site is not None
        who = names.phrase(trace, victims, "gets gradients, but is", "get gradients, but are")
        label = f"leaves out {names.phrase(trace, victims)}"
        related = evidence.origins(victims)
        severity: Severity = "error" if sure else "note"
        yield Diagnosis("GRD404", optimizer.site, f"{who} in no optimizer", label, victims, related, severity=severity)


def _verdict(evidence: Evidence, trainable: TrainableState, optimizer: OptimizerValue, alone: int) -> bool | None:
    """True where the code shows that it is meant to train, and None where it shows that it is not."""
    if trainable.kind != "bare" and not optimizer.holds & (evidence.fed | evidence.excused):
        return True  # the optimizer was built for another model than the one that runs
    if trainable.copied or trainable.loops or _resting(trainable):
        return None
    if trainable.kind == "bare":
        return None if trainable.loaded or trainable.in_forward or trainable.depth > 1 or not trainable.name else False
    if trainable.bit & alone:
        return True
    # A checkpoint that the trained parts are loaded from too is a run to resume, not a model to keep fixed.
    if trainable.restored and not any(each.restored for each in evidence.trace.members(evidence.held)):
        return None
    if trainable.kind == "parameter" and not _upstream_only(evidence, trainable):
        return not trainable.loaded and not _fits_an_input(evidence, trainable, optimizer)
    if trainable.owner is None or not any(map(_is_main_weight, evidence.trace.members(evidence.held))):
        return False
    root = root_of(trainable.owner[0])
    trained = {root_of(other.owner[0]) for other in evidence.trace.members(evidence.held) if other.owner is not None}
    if (
        root not in trained
        and not getattr(root, "set_to_train", False)
        and not any(root.cls and root.cls is each.cls for each in trained)
    ):
        return False
    return not _upstream_only(evidence, trainable) or (root in trained and trainable.born > optimizer.born)


def _fits_an_input(evidence: Evidence, trainable: TrainableState, optimizer: OptimizerValue) -> bool:
    """It is part of a network of several weights, and all that the optimizer holds is outside any network."""
    if trainable.owner is None or not evidence.holds_only_inputs(optimizer):
        return False
    root = root_of(trainable.owner[0])
    return not getattr(root, "set_to_train", False) and any(
        each is not trainable and each.owner is not None and root_of(each.owner[0]) is root
        for each in evidence.trace.trainables
    )


def _is_main_weight(trainable: TrainableState) -> bool:
    """Tuning only biases, norms or added parameters is a method."""
    return (
        trainable.kind == "layer"
        and trainable.owner is not None
        and trainable.owner[1] != "bias"
        and "Norm" not in getattr(trainable.owner[0], "layer", "")
    )


def _alone_in_a_term(evidence: Evidence) -> int:
    """What some loss depends on, where that loss trains nothing else."""
    others = evidence.held | evidence.wanted | evidence.excused | OUTSIDE
    found = (node for sink in evidence.backwards if sink.accumulates for node in terms.live(sink.loss))
    losses = [node for node in found if node.op == Op.LOSS]
    useful = {node.site for node in losses if node.live & others}
    return union(node.live for node in losses if node.site not in useful)


def _resting(trainable: TrainableState) -> bool:
    owner = trainable.owner
    while owner is not None and not getattr(owner[0], "in_eval_mode", False):
        owner = owner[0].owner
    return owner is not None


def _upstream_only(evidence: Evidence, trainable: TrainableState) -> bool:
    """Whether it is part of a backbone, whose features a trained layer takes as they are."""
    sink = next(sink for sink in evidence.passes if sink.feeds & trainable.bit)
    nodes = list(ancestors(sink.loss, lambda node: node.live & trainable.bit))
    uses = [node for node in nodes if any(parent.alias & trainable.bit for parent in node.parents) and not node.alias]
    if trainable.owner is None or any(node.live & evidence.held for node in uses):
        return False
    layers = [node for node in nodes if node.op == Op.LAYER]
    return bool(union(parent.alias for node in layers for parent in node.parents) & evidence.held)
