"""GRD309: requires_grad forced on a loss, where the cut that it hides was not found."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence


def forced_requires_grad(evidence: Evidence) -> Iterator[Diagnosis]:
    for sink in evidence.backwards:
        leaf = sink.loss.leaf
        if leaf is None or not leaf.was_loss or leaf.wanted or leaf.bit & evidence.held:
            continue
        victims = evidence.held & evidence.applied(sink) & ~evidence.fed
        if victims and leaf.site is not None:
            who = names.phrase(evidence.trace, victims, "gets", "get")
            message = f"{who} no gradient: the loss has no history, and requires_grad only hides that"
            related = [("reaches nothing but the loss itself", sink.site)]
            yield Diagnosis("GRD309", leaf.site, message, "this makes the loss a leaf", victims, related)
