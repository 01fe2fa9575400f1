"""What several checks need to know of a trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from operator import or_

from gradlint.static.python.values import Instance, Site
from gradlint.static.trace import ClearEvent, Event, PassEvent, Path, StepEvent, Trace
from gradlint.static.values import OUTSIDE, ModuleValue, OptimizerValue, Tensor, TrainableState


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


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


def root_of(instance: Instance) -> Instance:
    """The outermost module that it is a part of."""
    while instance.owner is not None and isinstance(instance.owner[0], ModuleValue):
        instance = instance.owner[0]
    return instance


class Evidence:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        limit = trace.judged_until or float("inf")
        self.passes = [sink for sink in trace.passes if sink.time < limit]
        self.backwards = [sink for sink in self.passes if sink.certain]
        self.steps = [event for event in trace.events if type(event) is StepEvent and event.time < limit]
        self._applied: dict[PassEvent, int] = {}

    def where(self, test: Callable[[TrainableState], object]) -> int:
        return union(trainable.bit for trainable in self.trace.trainables if test(trainable))

    @cached_property
    def fed(self) -> int:
        """What some gradient may reach."""
        return union(sink.feeds for sink in self.trace.passes) & ~OUTSIDE

    @cached_property
    def filled(self) -> int:
        """What gets a `.grad`, which is of no use unless something applies it."""
        return union(sink.feeds for sink in self.passes if sink.accumulates) & ~OUTSIDE

    @cached_property
    def held(self) -> int:
        return union(optimizer.holds for optimizer in self.trace.optimizers)

    @cached_property
    def unseen_models(self) -> int:
        """Models whose code cannot be seen."""
        return self.where(lambda trainable: trainable.kind == "unseen" and trainable.proven)

    @cached_property
    def wanted(self) -> int:
        return self.where(lambda trainable: trainable.wanted)

    @cached_property
    def excused(self) -> int:
        """What is frozen, or changes in some way that needs no gradient from a loss in sight."""
        trace = self.trace
        odd = self.where(
            lambda trainable: (
                trainable.may_be_frozen or trainable.updated or not trainable.requires_grad or not trainable.proven
            )
        )
        return odd | trace.escaped | trace.set_by_hand

    @cached_property
    def stand_ins(self) -> int:
        """Copies made while training, which no optimizer has."""
        called = not self.trace.whole_program
        made = self.where(
            lambda trainable: (
                trainable.copied and (trainable.loops or trainable.in_forward or (called and not trainable.in_init))
            )
        )
        return made & ~self.held & ~self.wanted

    @cached_property
    def sees_all_optimizers(self) -> bool:
        trace = self.trace
        return trace.complete and bool(self.backwards) and all(optimizer.exact for optimizer in trace.optimizers)

    @cached_property
    def in_losses(self) -> set[Tensor]:
        """Every node that a loss is computed from, with or without a cut in between."""
        seen: set[Tensor] = set()
        for sink in self.trace.passes:
            seen.update(ancestors(sink.loss, lambda node: node.live or node.cuts, seen))
        return seen

    def applied(self, sink: PassEvent) -> int:
        """The trainables that the gradient of this loss is meant for, as far as the code shows."""
        if sink not in self._applied:
            self._applied[sink] = self._find_applied(sink)
        return self._applied[sink]

    def _find_applied(self, sink: PassEvent) -> int:
        everything = ~self.stand_ins & ~OUTSIDE
        if sink.inputs is not None:
            return sink.inputs & ~OUTSIDE
        applied, pending = self.wanted, everything
        if not sink.certain or not (self.trace.optimizers or self.trace.whole_program):
            return everything
        events = [event for event in self.trace.events if event.time > sink.time and not self.exclusive(event, sink)]
        if not self.trace.whole_program and not sink.loops:
            # A method that makes one step is called again, so what came before it comes after it too.
            events += [event for event in self.trace.events if event.time < sink.time]
        for event in events:
            if type(event) is StepEvent:
                unknown = event.optimizer is not None and event.optimizer.site is None
                applied |= pending & (everything if unknown else event.trainables)
                pending &= ~event.trainables
            elif type(event) is ClearEvent and within(sink.path, event.path):
                pending &= ~event.trainables
        if any(optimizer.site is None and optimizer.born < sink.time for optimizer in self.trace.optimizers):
            applied |= pending & ~self.held
        return applied | pending & self.held

    def exclusive(self, one: Event, other: Event) -> bool:
        """Whether they are in different arms of one branching, or the first is in an arm that skips the second."""
        first, second = (one, other) if one.time < other.time else (other, one)
        forks, skips = self.trace.forks, self.trace.skips
        if any(skips.get(arm, 0) >= second.time for arm in first.path if arm not in second.path):
            return True
        return next((forks[a] == forks[b] for a, b in zip(first.path, second.path, strict=False) if a != b), False)

    def holds_only_inputs(self, optimizer: OptimizerValue) -> bool:
        """What it trains is an image, a latent or the like, and no part of a network."""
        weights = self.where(
            lambda trainable: (
                trainable.kind != "bare" and trainable.owner and isinstance(trainable.owner[0], ModuleValue)
            )
        )
        return not optimizer.holds & (weights | self.unseen_models)

    def optimizer_of(self, trainables: int) -> OptimizerValue | None:
        return next((each for each in self.trace.optimizers if each.holds & trainables and each.site is not None), None)

    def origins(self, trainables: int) -> list[tuple[str, Site | None]]:
        """Where the first of some trainables is made, as a related location."""
        trainable = next(
            (trainable for trainable in self.trace.members(trainables) if trainable.site is not None), None
        )
        optimizer = self.optimizer_of(trainables)
        if trainable is None:
            return []
        if optimizer is None or optimizer.site is None:
            return [("made here", trainable.site)]
        at = optimizer.site.file.source.locate(optimizer.site.start, optimizer.site.end)
        same_file = trainable.site is not None and trainable.site.file is optimizer.site.file and at.cell is None
        if same_file:
            return [(f"trained by the {optimizer.label} on line {at.line}", trainable.site)]
        return [("made here", trainable.site), (f"this {optimizer.label} is meant to train it", optimizer.site)]
