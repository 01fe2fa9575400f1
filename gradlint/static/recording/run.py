"""What every part of the recording needs to know of a trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import overload

from gradlint.record.finding import Location
from gradlint.record.masks import union
from gradlint.static import contents
from gradlint.static.python.values import Site
from gradlint.static.trace import ClearEvent, Event, PassEvent, Path, StepEvent, Trace
from gradlint.static.values import OUTSIDE, Tensor, TrainableState


@overload
def at(site: Site) -> Location: ...
@overload
def at(site: Site | None) -> Location | None: ...
def at(site: Site | None) -> Location | None:
    return None if site is None else site.file.source.locate(site.start, site.end)


def within(inner: Path, outer: Path) -> bool:
    """Whether an event in the branches `outer` happens whenever one in `inner` does."""
    return inner[: len(outer)] == outer


def ancestors(start: Tensor, follow: Callable[[Tensor], object], seen: set[Tensor] | None = None) -> Iterator[Tensor]:
    """A node and those that it was computed from, as far as `follow` holds for them."""
    seen = set() if seen is None else seen
    stack = [start]
    while stack:
        node = stack.pop()
        if node not in seen and follow(node):
            seen.add(node)
            yield node
            stack += reversed(node.parents)


def live_ancestors(start: Tensor) -> Iterator[Tensor]:
    return ancestors(start, lambda node: node.live)


class TracedRun:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        limit = trace.judged_until or float("inf")
        self.passes = [one for one in trace.passes if one.time < limit]
        self.backwards = [one for one in self.passes if one.certain]
        self.steps = [event for event in trace.events if type(event) is StepEvent and event.time < limit]
        self.held = union(optimizer.holds for optimizer in trace.optimizers)
        self.wanted = self.where(lambda each: each.wanted)
        self.fed = union(one.feeds for one in trace.passes) & ~OUTSIDE
        self.filled = union(one.feeds for one in self.passes if one.accumulates) & ~OUTSIDE
        self.unseen_models = self.where(lambda each: each.kind == "unseen" and each.proven)
        self.unproven = self.where(lambda each: not each.proven)
        self.unapplied = self.filled & ~(self.held | self.wanted | self.unseen_models | self.unproven)

    @cached_property
    def sees_all_optimizers(self) -> bool:
        return self.trace.complete and bool(self.backwards) and all(each.exact for each in self.trace.optimizers)

    def where(self, test: Callable[[TrainableState], object]) -> int:
        return union(trainable.bit for trainable in self.trace.trainables if test(trainable))

    @cached_property
    def updated(self) -> int:
        """What a step may apply a gradient to."""
        elsewhere = union(optimizer.holds for optimizer in self.trace.optimizers if optimizer.escaped)
        return (union(step.trainables for step in self.steps) | elsewhere) & self.fed

    @cached_property
    def meant(self) -> int:
        trace = self.trace
        if trace.subject is not None and not self.backwards:
            return contents.registered(trace.subject) & self.where(lambda each: each.in_init and not each.copied)
        meant = union(optimizer.surely for optimizer in trace.optimizers)
        meant |= self.held & ~self.unseen_models & self.where(lambda each: not (each.copied or each.restored))
        meant |= self.wanted & self.where(lambda each: not each.loops and not (each.owner and trace.optimizers))
        if any(optimizer.site is None for optimizer in trace.optimizers):
            meant |= self.where(lambda each: each.kind == "parameter" and each.owner and not each.copied)
        return meant & ~self.unproven & ~self._replaced_in_set_up()

    def _replaced_in_set_up(self) -> int:
        began = min((one.loops[0].began for one in self.backwards if one.loops), default=0)
        return union(each.old for each in self.trace.replacements if each.new and each.time < began)

    @cached_property
    def in_losses(self) -> set[Tensor]:
        """Every node that a loss is computed from, with or without a cut in between."""
        seen: set[Tensor] = set()
        for one in self.trace.passes:
            seen.update(ancestors(one.loss, lambda node: node.live or node.cuts, seen))
        return seen

    @cached_property
    def _lasting(self) -> int:
        """Everything but the copies that are made while training, and that no optimizer has."""
        called = not self.trace.whole_program
        made = self.where(lambda each: each.copied and (each.loops or each.in_forward or (called and not each.in_init)))
        return ~(made & ~self.held & ~self.wanted) & ~OUTSIDE

    def intended(self, one: PassEvent) -> int:
        """What the gradient of this loss is meant for. Negative where no optimizer in sight limits it."""
        if one.inputs is not None:
            return one.inputs & ~OUTSIDE
        if not one.certain or not (self.trace.optimizers or self.trace.whole_program):
            return self._lasting
        intended, pending = self.wanted, self._lasting
        for event in self._events_after(one):
            if type(event) is StepEvent:
                unknown = event.optimizer is not None and event.optimizer.site is None
                intended |= pending if unknown else pending & event.trainables
                pending &= ~event.trainables
            elif type(event) is ClearEvent and within(one.path, event.path):
                pending &= ~event.trainables
        unknown = any(optimizer.site is None and optimizer.born < one.time for optimizer in self.trace.optimizers)
        return intended | (pending if unknown else pending & self.held)

    def _events_after(self, one: PassEvent) -> list[Event]:
        events = [event for event in self.trace.events if event.time > one.time and not self.exclusive(event, one)]
        if not self.trace.whole_program and not one.loops:
            # A method that makes one step is called again, so what came before it comes after it too.
            events += [event for event in self.trace.events if event.time < one.time]
        return events

    def between(self, first: Event, last: Event) -> list[Event]:
        return [event for event in self.trace.events if first.time < event.time < last.time]

    def next_step(self, one: PassEvent) -> StepEvent | None:
        """The first step of an optimizer after a backward pass."""
        return next((step for step in self.steps if step.time > one.time and step.optimizer is not None), None)

    def exclusive(self, one: Event, other: Event) -> bool:
        """Whether they are in different arms of one branching, or the first is in an arm that skips the second."""
        first, second = (one, other) if one.time < other.time else (other, one)
        forks, skips = self.trace.forks, self.trace.skips
        if any(skips.get(arm, 0) >= second.time for arm in first.path if arm not in second.path):
            return True
        return next((forks[a] == forks[b] for a, b in zip(first.path, second.path, strict=False) if a != b), False)
