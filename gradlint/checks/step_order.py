"""GRD405: the gradients are there, and the optimizer never applies them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks import names
from gradlint.checks.diagnosis import Diagnosis
from gradlint.checks.evidence import Evidence, union, within
from gradlint.flow.trace import Clear, Sink, Step


def cleared_before_step(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for optimizer in trace.optimizers if trace.complete else ():
        steps = [step for step in evidence.steps if step.optimizer is optimizer]
        victims = optimizer.holds & evidence.filled & ~evidence.excused
        culprits = [_last_word(evidence, step, victims) for step in steps]
        if not victims or any(type(culprit) is Sink for culprit in culprits):
            continue
        for step, clear in zip(steps, culprits, strict=True):
            sink = next((s for s in reversed(evidence.backwards) if clear and s.time < clear.time), None)
            if clear is not None and sink is not None and sink.feeds & victims:
                who = names.phrase(trace, victims, "never changes", "never change")
                message = f"{who}: the gradients are cleared between backward and the step"
                related = [("fills the gradients", sink.site), ("finds none", step.site)]
                yield Diagnosis("GRD405", clear.site, message, "clears them", victims, related)
                break


def _last_word(evidence: Evidence, step: Step, leaves: int) -> Sink | Clear | None:
    """What decides the gradients that a step finds."""
    for event in reversed(evidence.trace.events):
        if event.time > step.time or evidence.exclusive(event, step):
            continue
        if type(event) is Sink and event.accumulates and event.feeds & leaves:
            return event
        if type(event) is Clear and within(step.path, event.path) and not leaves & ~event.leaves:
            return event
    return None


def never_steps(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    if not trace.whole_program or not evidence.sees_all_optimizers:
        return
    stepped = union(step.leaves for step in evidence.steps)
    for optimizer in trace.optimizers:
        victims = optimizer.surely & ~stepped & ~evidence.excused & ~evidence.wanted
        sink = next((s for s in evidence.backwards if s.loops and s.accumulates and s.feeds & victims), None)
        if sink is not None and optimizer.site is not None and not optimizer.escaped:
            who = names.phrase(trace, victims & sink.feeds, "never changes", "never change")
            message = f"{who}: nothing calls `step()` on this optimizer"
            related = [("fills the gradients", sink.site)]
            help = "call `step()` on it after `backward()`"
            yield Diagnosis("GRD405", optimizer.site, message, "never steps", victims & sink.feeds, related, help)
