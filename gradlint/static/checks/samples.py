"""GRD306: a latent variable is drawn with `sample()`, so that only its prior term trains the encoder."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.record.cut_kinds import CutKind
from gradlint.static.checks import names
from gradlint.static.checks.blame import blame
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, ancestors
from gradlint.static.values import Op


def unreparameterised_samples(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for sink in evidence.backwards:
        for cut in trace.cuts_in(sink.loss.cuts & ~trace.scored):
            victims = cut.trainables & evidence.applied(sink) & sink.feeds & ~evidence.excused
            if cut.kind is not CutKind.SAMPLE or not victims or (sink.loops and cut.time < sink.loops[-1].began):
                continue
            graph = list(ancestors(sink.loss, lambda node: node.live))
            decoded = any(node.op == Op.LAYER and node.cuts & cut.bit and not node.live & victims for node in graph)
            if decoded and any(node.op == Op.LOSS and cut.source in node.parents for node in graph):
                message = f"{names.phrase(trace, victims, 'gets', 'get')} no gradient through this draw: use rsample()"
                yield replace(blame(evidence, cut, victims, sink), message=message, about_victims=False)
