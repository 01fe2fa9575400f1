"""GRD1xx and GRD3xx, where a whole term of the loss is cut off from what it should train."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from gradlint.record.cut_kinds import CutKind
from gradlint.static.checks import terms
from gradlint.static.checks.blame import ON_PURPOSE, WRITES, blame, first_cut
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors, union
from gradlint.static.checks.terms import Term
from gradlint.static.trace import PassEvent
from gradlint.static.values import MARKS, OUTSIDE, CutEvent, Op, Stage, Tensor

_CUTS = (Op.CUT, Op.DETACHED, Op.NO_GRAD)


def dead_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    search = _Search(evidence)
    for sink in evidence.passes:
        if sink.loss.cuts > MARKS and not _never_happens(evidence, sink):
            yield from search.explicit(sink)
            yield from search.after_writes(sink)


def _never_happens(evidence: Evidence, sink: PassEvent) -> bool:
    """A loop that both trains and evaluates guards its backward pass, in some way that was not decided."""
    works = any(other.site == sink.site and other.loss.live for other in evidence.backwards)
    return sink.certain and not sink.loss.live and bool(sink.path) and works


class _Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.unproven = evidence.where(lambda trainable: not trainable.proven) | OUTSIDE

    def _alive(self, sink: PassEvent) -> int:
        """What unseen code may train keeps a term alive, but is no proof that the term is meant for it."""
        evidence = self.evidence
        applied = evidence.applied(sink)
        if sink.inputs is not None:
            return applied | OUTSIDE
        all_known = applied >= 0 and not applied & evidence.unseen_models and evidence.sees_all_optimizers
        unseen = (evidence.trace.escaped | (0 if all_known else self.unproven)) & ~evidence.held
        forced = (
            0
            if sink.certain
            else evidence.where(lambda trainable: trainable.kind == "bare" and trainable.tensor.cuts > MARKS)
        )
        return (applied | unseen | OUTSIDE) & ~forced

    def explicit(self, sink: PassEvent) -> Iterator[Diagnosis]:
        evidence, alive = self.evidence, self._alive(sink)
        meant = evidence.applied(sink)
        wanted = meant if evidence.trace.whole_program else meant | OUTSIDE
        found = [(term, first_cut(evidence, term.node, wanted, sink)) for term in terms.dead(sink, alive)]
        # `x - x.detach()`: the same value is in the loss with its history. What goes with it is a straight-through.
        detached = [node for term, _ in found for node in terms.summands(term.node) if node.op == Op.DETACHED]
        cancelled = {source for node in detached for source in node.parents if source in self.live_terms}
        for term, cut in found:
            if cut is None or not self._may_be_blamed(cut, term) or not self._is_proof(cut, term, sink):
                continue
            if term.whole is None or not self._intended(cut, term, cancelled):
                yield blame(evidence, cut, self._victims(cut, sink) & meant, sink, term.node)

    def after_writes(self, sink: PassEvent) -> Iterator[Diagnosis]:
        """After a write into a model, the arguments and the unknown loss function are not what the term is for."""
        meant = self.evidence.applied(sink) & ~self.unproven
        for term in terms.dead(sink, self._alive(sink) & ~self.unproven) if sink.certain else ():
            cut = first_cut(self.evidence, term.node, meant, sink)
            if (
                cut is not None
                and cut.rule in WRITES
                and cut.target & term.node.live
                and self._may_be_blamed(cut, term)
            ):
                yield blame(self.evidence, cut, self._victims(cut, sink) & meant, sink, term.node)

    def _may_be_blamed(self, cut: CutEvent, term: Term) -> bool:
        """First values are no path. Nor is a copy that has a loss of its own, beside an original that has one too."""
        return not cut.in_init and not (
            cut.kind is CutKind.DEEP_COPY and term.whole is None and cut.trainables & self.evidence.fed
        )

    def _victims(self, cut: CutEvent, sink: PassEvent) -> int:
        """A line in a loop cuts many times."""
        return union(each.trainables for each in self.evidence.trace.cuts_in(sink.loss.cuts) if each.site == cut.site)

    def _is_proof(self, cut: CutEvent, term: Term, sink: PassEvent) -> bool:
        # A term that has a graph, and whose data some earlier step made, lacks an optimizer and not a path.
        if term.node.live > OUTSIDE and cut.rule not in WRITES and sink.loops and cut.time < sink.loops[-1].loop_began:
            return False
        if term.whole is None:
            return cut.proven if sink.certain else self._is_meant_as_a_loss(cut, term.node)
        if not cut.proven:
            predictions = {each for node in term.living for each in _inputs(node, predictions_only=True)}
            return not predictions.isdisjoint(_inputs(cut.source))
        if self.evidence.applied(sink) >= 0 or cut.rule not in ON_PURPOSE:
            return True
        # With no optimizer in sight, it may be the loss of a reference model.
        cut_off = union(each.trainables for each in self.evidence.trace.cuts_in(term.node.cuts)) & ~OUTSIDE
        known = cut_off & ~self.unproven or cut_off
        return not known or any(node.live & known for node in term.living)

    def _is_meant_as_a_loss(self, cut: CutEvent, result: Tensor) -> bool:
        """All that a function returns is cut. A metric would not be made to require grad, nor be a `forward`'s."""
        if any(sink.loss.live and sink.loss is not result for sink in self.evidence.passes):
            return False
        if result.live:
            return cut.rule not in ON_PURPOSE and bool(result.stage)
        return cut.rule == "GRD301" and cut.source.stage is Stage.LOSS and cut.in_forward

    def _intended(self, cut: CutEvent, term: Term, cancelled: set[Tensor]) -> bool:
        if not self.live_terms.isdisjoint(terms.losses_in(cut.source)):
            return True
        if cancelled and not cancelled.isdisjoint(ancestors(cut.source, lambda node: node.live)):
            return True
        # `hard + soft - soft.detach()`: the value of one function of a prediction, with the gradient of another.
        softened = {node for soft in cancelled for node in ancestors(soft, lambda node: node.live)}
        if cut.rule == "GRD306" and not softened.isdisjoint((cut.source, *cut.source.parents)):
            return True
        if cut.rule in WRITES or term.whole is None:
            return False
        # A baseline is subtracted as it is, while a term that is meant to count has a weight.
        if term.whole.op == Op.SUB and term.node is not term.whole.parents[0] and term.node.op in _CUTS:
            return True
        return any(node.cuts & cut.bit for node in term.living)

    @cached_property
    def live_terms(self) -> set[Tensor]:
        trace = self.evidence.trace
        training = (sink for sink in trace.passes if sink.accumulates or sink.feeds & trace.set_by_hand)
        return {node for sink in training for node in terms.live(sink.loss)}


def _inputs(node: Tensor, *, predictions_only: bool = False) -> Iterator[Tensor]:
    """The arguments that a node is computed from."""
    for each in ancestors(node, lambda each: each.live):
        if predictions_only and each.op == Op.LOSS:
            yield from _inputs(each.parents[0])
        elif each.op == Op.INPUT and not predictions_only:
            yield each
