"""GRD309: requires_grad forced on a loss, where the cut that it hides was not found."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence


def forced_requires_grad(evidence: Evidence) -> Iterator[Diagnosis]:
    for sink in evidence.backwards:
        trainable = sink.loss.trainable
        if trainable is None or not trainable.was_loss or trainable.wanted or trainable.bit & evidence.held:
            continue
        victims = evidence.held & evidence.applied(sink) & ~evidence.fed
        if victims and trainable.site is not None:
            who = names.phrase(evidence.trace, victims, "gets", "get")
            message = f"{who} no gradient: the loss has no history, and requires_grad only hides that"
            related = [("reaches nothing but the loss itself", sink.site)]
            yield Diagnosis("GRD309", trainable.site, message, "this makes the loss a leaf", victims, related)
