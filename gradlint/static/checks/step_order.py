"""GRD405: the gradients are there, and the optimizer never applies them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, union, within
from gradlint.static.trace import ClearEvent, PassEvent, StepEvent
from gradlint.static.values import OUTSIDE


def cleared_before_step(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for optimizer in trace.optimizers if trace.complete else ():
        steps = [step for step in evidence.steps if step.optimizer is optimizer]
        victims = optimizer.holds & evidence.filled & ~evidence.excused
        culprits = [_last_word(evidence, step, victims) for step in steps]
        if not victims or any(type(culprit) is PassEvent for culprit in culprits):
            continue
        for step, clear in zip(steps, culprits, strict=True):
            sink = next((s for s in reversed(evidence.backwards) if s.time < step.time), None)
            if type(clear) is ClearEvent and sink is not None and sink.time < clear.time and sink.feeds & victims:
                yield _cleared(evidence, sink, clear, step, victims)
                break


def cleared_just_before_step(evidence: Evidence) -> Iterator[Diagnosis]:
    """Backward, `zero_grad()` and `step()` in a row need no knowledge of what the optimizer holds."""
    events = evidence.trace.events
    for sink, clear, step in zip(events, events[1:], events[2:], strict=False):
        if (
            type(sink) is not PassEvent
            or type(clear) is not ClearEvent
            or type(step) is not StepEvent
            or step.optimizer is None
        ):
            continue
        in_a_row = step.last_unseen < clear.time and within(step.path, clear.path) and within(clear.path, sink.path)
        if clear.optimizer is step.optimizer and sink.certain and in_a_row:
            others = [each for each in evidence.steps if each.site == step.site]
            if not any(type(_last_word(evidence, each, -1)) is PassEvent for each in others):
                yield _cleared(evidence, sink, clear, step, sink.feeds & (step.trainables or ~OUTSIDE))


def _cleared(evidence: Evidence, sink: PassEvent, clear: ClearEvent, step: StepEvent, victims: int) -> Diagnosis:
    who = names.phrase(evidence.trace, victims, "never changes", "never change")
    message = f"{who}: the gradients are cleared between backward and the step"
    related = [("fills the gradients", sink.site), ("finds none", step.site)]
    return Diagnosis("GRD405", clear.site, message, "clears them", victims, related, about_victims=False)


def _last_word(evidence: Evidence, step: StepEvent, trainables: int) -> PassEvent | ClearEvent | None:
    """What decides the gradients that a step finds."""
    for event in reversed(evidence.trace.events):
        if event.time > step.time or evidence.exclusive(event, step):
            continue
        if type(event) is PassEvent and event.accumulates and event.feeds & trainables:
            return event
        clears = type(event) is ClearEvent and (not trainables & ~event.trainables or event.optimizer is step.optimizer)
        if clears and type(event) is ClearEvent and within(step.path, event.path):
            return event
    return None


def never_steps(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    if not evidence.sees_all_optimizers:
        return
    stepped = union(event.trainables for event in trace.events if type(event) is StepEvent)
    # Outside a script the caller may step it, unless this code plainly takes on that job for its other optimizers.
    cleared = [event.optimizer for event in trace.events if type(event) is ClearEvent and stepped]
    for optimizer in (each for each in trace.optimizers if trace.whole_program or each in cleared):
        victims = optimizer.surely & ~stepped & ~evidence.excused & ~evidence.wanted
        sink = next((s for s in evidence.backwards if s.loops and s.accumulates and s.feeds & victims), None)
        if sink is not None and optimizer.site is not None and not optimizer.escaped:
            who = names.phrase(trace, victims & sink.feeds, "never changes", "never change")
            message = f"{who}: nothing calls `step()` on this optimizer"
            related = [("fills the gradients", sink.site)]
            help = "call `step()` on it after `backward()`"
            yield Diagnosis("GRD405", optimizer.site, message, "never steps", victims & sink.feeds, related, help)
