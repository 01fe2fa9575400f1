"""The optimizers of a trace, and their steps."""

from __future__ import annotations

from itertools import pairwise

from gradlint.record.masks import EVERYTHING, union
from gradlint.record.trainables import Optimizer, Step
from gradlint.static.python.values import Site
from gradlint.static.recording.run import TracedRun, at, within
from gradlint.static.trace import ClearEvent, PassEvent, StepEvent
from gradlint.static.values import OUTSIDE, OptimizerValue


class TracedOptimizers(dict[OptimizerValue, Optimizer]):
    def __init__(self, run: TracedRun) -> None:
        self._run = run
        trace = run.trace
        steps = [event for event in trace.events if type(event) is StepEvent]
        stepped, by_caller = {step.optimizer for step in steps}, self._left_to_the_caller(steps)
        for value in trace.optimizers:
            later = value.escaped or value in by_caller or value in stepped
            self[value] = Optimizer(value.label, at(value.site), value.holds, value.surely, may_step_later=later)
            self[value].may_be_cleared = value.escaped or value.of_the_project
        for value in filter(None, stepped - self.keys()):  # a framework's stand-in for one that was not found
            self[value] = Optimizer(value.label, None, 0, 0)
        for lost, made, value in trace.spent:
            self[value].exhausted |= lost & ~value.holds or lost
            self[value].iterator_at = at(made)

    def _left_to_the_caller(self, steps: list[StepEvent]) -> set[OptimizerValue]:
        """Outside a script a caller may step one, unless this code clears it, and plainly steps its others."""
        trace = self._run.trace
        if trace.whole_program:
            return set()
        takes_on = any(step.trainables for step in steps)
        cleared = {event.optimizer for event in trace.events if type(event) is ClearEvent and takes_on}
        return set(trace.optimizers) - cleared

    def steps(self) -> list[Step]:
        by_place: dict[tuple[OptimizerValue, Site], list[StepEvent]] = {}
        for event in self._run.steps:
            if event.optimizer is not None:
                by_place.setdefault((event.optimizer, event.site), []).append(event)
        steps = []
        for (optimizer, site), events in by_place.items():
            step = Step(self[optimizer], at(site), 0, count=len(events))
            step.reapplied = union(self._reapplied(first, second) for first, second in pairwise(events))
            for event in events:
                self._add(step, event)
            steps.append(step)
        return steps

    def _reapplied(self, first: StepEvent, second: StepEvent) -> int:
        """What gets a gradient between two steps, with nothing in between that could clear the earlier one."""
        if second.of_many or self._run.exclusive(first, second):
            return 0
        between = self._run.between(first, second)
        cleared = union(event.trainables or EVERYTHING for event in between if type(event) is ClearEvent)
        filled = union(event.feeds for event in between if type(event) is PassEvent and event.accumulates)
        return first.trainables & second.trainables & filled & ~cleared

    def _add(self, step: Step, event: StepEvent) -> None:
        run = self._run
        graded = step.optimizer.holds & run.filled
        decisive = self._last_word(event, graded or EVERYTHING)
        if type(decisive) is PassEvent:
            step.updates |= graded or decisive.feeds
        if type(decisive) is not ClearEvent or step.cleared:
            return
        backward = next((one for one in reversed(run.backwards) if one.time < event.time), None)
        if backward is None or backward.time > decisive.time:
            return
        step.in_a_row = self._in_a_row(backward, decisive, event)
        if step.in_a_row or backward.feeds & graded:
            step.cleared = graded or backward.feeds & (event.trainables or ~OUTSIDE)
            step.cleared_at, step.filled_at = at(decisive.site), at(backward.site)

    def _last_word(self, step: StepEvent, trainables: int) -> PassEvent | ClearEvent | None:
        """What decides the gradients that a step finds."""
        for event in reversed(self._run.trace.events):
            if event.time > step.time or self._run.exclusive(event, step):
                continue
            if type(event) is PassEvent and event.accumulates and event.feeds & trainables:
                return event
            if type(event) is not ClearEvent or not within(step.path, event.path):
                continue
            if not trainables & ~event.trainables or event.optimizer is step.optimizer:
                return event
        return None

    def _in_a_row(self, backward: PassEvent, clear: ClearEvent, step: StepEvent) -> bool:
        """Backward, `zero_grad()` and `step()` with nothing between need no knowledge of what the optimizer holds."""
        surely = step.last_unseen < clear.time and within(step.path, clear.path) and within(clear.path, backward.path)
        return surely and self._run.between(backward, step) == [clear] and clear.optimizer is step.optimizer
