"""GRD310: a part of the loss is computed, and then dropped."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks import names
from gradlint.checks.diagnosis import Diagnosis
from gradlint.checks.evidence import Evidence, ancestors
from gradlint.flow.values import OUTSIDE, Tensor


def discarded_results(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for tensor, site, function in trace.dropped:
        victims = tensor.live & ~OUTSIDE
        if function is not None:
            message = f"the result of `{function}.apply` is dropped, so its backward never runs"
        elif tensor.grade and any(sink.time > tensor.born and sink.feeds & victims for sink in evidence.sinks):
            message = "this sum is dropped, so the term that it adds never reaches the loss"
        else:
            continue
        yield Diagnosis("GRD310", site, message, "nothing keeps the result", victims, yields=False, about_victims=False)


def discarded_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    """A loss that no backward pass gets is a metric, unless it is lost at once or its model has no other."""
    trace = evidence.trace
    if not evidence.sees_all_optimizers:
        return
    seen: set[Tensor] = set()
    for each in trace.sinks:
        seen.update(ancestors(each.loss, lambda node: node.live or node.cuts, seen))
    used = {node.site for node in seen if node.op == "loss"}
    hungry = evidence.held & ~evidence.fed & ~evidence.excused
    for loss in trace.losses:
        sink = next((s for s in evidence.backwards if s.loops and s.loops[-1].began < loss.born < s.time), None)
        if sink is None or loss.site is None or loss.site in used:
            continue
        if victims := loss.live & hungry:
            who = names.phrase(trace, victims, "never receives", "never receive")
            message = f"{who} a gradient: this loss is computed, but no backward pass gets it"
            related = [*evidence.origins(victims), ("leaves that term out", sink.site)]
            yield Diagnosis("GRD310", loss.site, message, "never added to the loss", victims, related)
    for old, site in trace.unread:
        later = next((s for s in evidence.backwards if s.time > old.born and s.feeds & old.live), None)
        if later is not None and old not in seen and old.stores and old.stores[-1].site != site:
            victims, name = old.live & ~OUTSIDE, old.stores[-1].name
            message = f"this replaces `{name}` before anything has used it, so the earlier term is lost"
            related = [("the term that is lost", old.stores[-1].site), ("leaves that term out", later.site)]
            help = f"add the terms up: `{name} = {name} + ...`"
            yield Diagnosis("GRD310", site, message, "replaced", victims, related, help, about_victims=False)
