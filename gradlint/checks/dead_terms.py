"""GRD1xx and GRD3xx, where a whole term of the loss is cut off from what it should train."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from gradlint.checks.blame import WRITES, blame, first_cut
from gradlint.checks.diagnosis import Diagnosis
from gradlint.checks.evidence import Evidence, ancestors, union
from gradlint.flow.trace import Sink
from gradlint.flow.values import MARKS, OUTSIDE, Cut, Tensor

_SUMS = ("add", "sub")
_PASSES = ("linear", "clone", "move", "cast", "view", "gather")
_CUTS = ("cut", "detached", "no_grad")


def dead_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    search = _Search(evidence)
    for sink in evidence.sinks:
        if sink.loss.cuts > MARKS:
            yield from search.sink(sink)


class _Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.phantoms = evidence.where(lambda leaf: leaf.kind == "phantom" and leaf.proven)
        self.unproven = evidence.where(lambda leaf: not leaf.proven) | OUTSIDE

    def sink(self, sink: Sink) -> Iterator[Diagnosis]:
        evidence = self.evidence
        applied = evidence.applied(sink)
        # What unseen code may train keeps a term alive, but is no proof that the term is meant for it.
        all_known = applied >= 0 and not applied & self.phantoms and evidence.sees_all_optimizers
        unseen = (evidence.trace.escaped | (0 if all_known else self.unproven)) & ~evidence.held
        alive = applied | OUTSIDE | (unseen if sink.inputs is None else 0)
        meant = applied if sink.inputs is not None else applied & ~evidence.stand_ins
        for term, whole in _terms(sink, alive):
            cut = first_cut(evidence, term, meant | (0 if evidence.trace.whole_program else OUTSIDE), sink)
            if cut is not None and not cut.in_init and not self._intended(cut, term, whole, alive):
                yield blame(evidence, cut, self._victims(cut, sink) & meant, sink, term)
        # After a write into a model, the arguments and the unknown loss function are not what the term is for.
        for term, _ in _terms(sink, alive & ~self.unproven) if sink.certain else ():
            cut = first_cut(evidence, term, meant & ~self.unproven, sink)
            if cut is not None and cut.rule in WRITES and cut.target & term.live and not cut.in_init:
                yield blame(evidence, cut, self._victims(cut, sink) & meant, sink, term)

    def _victims(self, cut: Cut, sink: Sink) -> int:
        """A line in a loop cuts many times."""
        return union(each.leaves for each in self.evidence.trace.cuts_in(sink.loss.cuts) if each.site == cut.site)

    def _intended(self, cut: Cut, term: Tensor, whole: Tensor | None, alive: int) -> bool:
        if whole is None:
            return False
        # `x - x.detach()` and its relatives: the same value is in the loss with its history.
        if any(node in self.live_terms for node in _summands(cut.source)):
            return True
        if cut.rule in WRITES:
            return False
        # A baseline is subtracted as it is, while a term that is meant to count has a weight.
        if whole.op == "sub" and term is not whole.parents[0] and term.op in _CUTS:
            return True
        return any(other.live & alive and other.cuts & cut.bit for other in whole.parents if other is not term)

    @cached_property
    def live_terms(self) -> set[Tensor]:
        seen: set[Tensor] = set()
        for sink in self.evidence.trace.sinks:
            stack = [sink.loss]
            while stack:
                node = stack.pop()
                if node.live and node not in seen:
                    seen.add(node)
                    stack += _summed(node, -1)
        return seen


def _summands(source: Tensor) -> Iterator[Tensor]:
    yield source
    for node in ancestors(source, lambda node: node.op in (*_SUMS, *_PASSES, "either")):
        yield from node.parents


def _summed(node: Tensor, alive: int) -> tuple[Tensor, ...]:
    """The operands in which a node is linear."""
    if node.op in (*_SUMS, *_PASSES, "sums", "either"):
        return node.parents
    living = tuple(parent for parent in node.parents if parent.live & alive & ~OUTSIDE) or tuple(
        parent for parent in node.parents if parent.live & alive
    )
    if len(living) == 1 and (node.op == "mul" or (node.op == "div" and living[0] is node.parents[0])):
        return living
    return ()


def _terms(sink: Sink, alive: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each dead term, and the sum that it is a part of."""
    if not sink.loss.live & alive:
        if sink.certain:
            yield sink.loss, None
        return
    seen: set[Tensor] = set()
    stack = [(sink.loss, sink.certain)]  # with whether it is sure to be a scalar
    while stack:
        node, scalar = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        parts = _summed(node, alive)
        living = [part for part in parts if part.live & alive]
        stack += ((part, scalar and node.op != "sums") for part in reversed(living))
        if node.op not in (*_SUMS, "linear"):
            continue
        for part in parts:
            if not part.live & alive and part.cuts > MARKS and _is_term(part, living, scalar, sink):
                yield part, node


def _is_term(part: Tensor, living: list[Tensor], scalar: bool, sink: Sink) -> bool:
    """In `(prediction - target).mean()` the target is no term."""
    if scalar:
        return True
    if sink.certain:
        return bool(part.grade) and all(other.grade for other in living)
    return bool(part.grade) and union(other.grade for other in living) >= 2
