"""The state of one run of the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from gradlint.record.cut_kinds import CutKind
from gradlint.source import ir
from gradlint.source.project import LoweredFile, Project
from gradlint.static.python.values import (
    MISSING,
    Arguments,
    FunctionValue,
    GuardTest,
    Instance,
    Iteration,
    Mutable,
    Scope,
    Site,
    Value,
)
from gradlint.static.trace import Path, Trace
from gradlint.static.values import CutEvent, Kind, Op, Tensor, TrainableState

Changes = dict[tuple[Mutable, object], Value]


class Exit(IntEnum):
    """How a block ended."""

    NORMAL = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3
    RAISE = 4


class OutOfFuel(Exception):
    """The run has taken all the steps that it may. Steps, not seconds, so that the result is always the same."""


class Suspended(Exception):
    """A context manager has been entered, and will not be left."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame


@dataclass(slots=True, eq=False)
class Frame:
    scope: Scope
    function: FunctionValue | None = None
    receiver: Value | None = None
    statement: ir.Spanned = field(default_factory=lambda: ir.Spanned(0, 0))
    results: list[Value] = field(default_factory=list)
    yielded: list[Value] = field(default_factory=list)
    on_yield: Callable[[Value], None] | None = None  # runs the body of a `with`
    returned: list[Changes] = field(default_factory=list)  # by branches that have returned
    arms: list[tuple[int, bool]] = field(default_factory=list)  # those branches, and whether each returned
    jumped: list[Changes] = field(default_factory=list)  # by branches that have left this iteration
    left_early: bool = False
    subject: Value | None = None  # the argument that a recursion goes down into
    block: ir.Block = ()
    losses: dict[str, ir.Block] = field(default_factory=dict)  # where each variable last got a loss
    recursions: int = 0
    began: int = 0  # when the statement did

    @property
    def site(self) -> Site:
        return Site(self.scope.file, self.statement.start, self.statement.end)


@dataclass(eq=False)
class NoGradRegion:
    """A stretch without gradient. Its cuts are blamed on the statements of the frame that opened it."""

    site: Site
    frame: Frame
    kind: CutKind = CutKind.NO_GRAD
    how: str = "no_grad"
    cut: CutEvent | None = None


class Run:
    """A `thorough` run goes round each loop more than once. A quick one only finds what to look at again."""

    def __init__(self, project: Project, file: LoweredFile, *, whole_program: bool, thorough: bool, fuel: int) -> None:
        self.project = project
        self.file = file
        self.thorough = thorough
        self.fuel = fuel
        self.trace = Trace(whole_program)
        self.clock = 1
        self.frame = Frame(Scope(file, None, 0))
        self.stack: list[Frame] = []
        self.scopes: dict[str, Scope] = {}
        self.fruitless: set[ir.Function] = set()  # what took long, and had nothing to do with training
        self.memos: dict[object, Value] = {}
        self.region: NoGradRegion | None = None
        self.journal: Changes = {}  # the old content of the slots that this branch has changed
        self.entered: list[Changes] = []  # the same for each manager on an ExitStack
        self.path: Path = ()
        self.guards: tuple[GuardTest, ...] = ()
        self.assumed: dict[Value, bool] = {}
        self.loops: tuple[Iteration, ...] = ()
        self.standing_in = False  # one call stands for any number of them, as the callers are unseen
        self.nesting = 0  # of modules in `__init__`
        self.deepest_nesting = 100
        self.last_return: Site | None = None  # of the outermost call
        self.widening = 0  # when the innermost iteration began that stands for any number of them
        self.building: Instance | None = None  # the innermost object in `__init__`
        self.calling: Instance | None = None  # the innermost module being called
        self.call_began = 0
        self.training = False  # set-up is over
        self.last_step = 0
        self.last_unseen = 0
        self.inexact: set[int] = set()  # the loops, by their start, whose items were not known one by one
        self.gradient_hooks: list[tuple[Arguments, list[Value]]] = []
        self.blank = Tensor(Op.CONSTANT, (), 0, 0, Kind.MAYBE, None, 0)

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    @property
    def in_training_loop(self) -> bool:
        passes = self.trace.passes
        return bool(passes and self.loops and passes[-1].loops) and passes[-1].loops[0][0] == self.loops[0][0]

    def set_gradient(self, trainables: int) -> None:
        """The code fills `.grad` by itself."""
        self.trace.set_by_hand |= trainables
        self.last_unseen = self.tick()

    def escape(self, trainables: int, reason: str = "unseen-code", message: str = "", site: Site | None = None) -> None:
        """Leave some trainables out of every verdict, since code that is not followed may train them."""
        self.trace.escaped |= trainables
        if trainables > 1:
            message = message or "a model is handed to code that cannot be seen"
            self.trace.add_gap(reason, message, site or self.frame.site, trainables & ~1)

    def spend(self, fuel: int) -> None:
        self.fuel -= fuel
        if self.fuel < 0:
            raise OutOfFuel

    def site(self, node: ir.Spanned) -> Site:
        return Site(self.frame.scope.file, node.start, node.end)

    @contextmanager
    def apart(self, scope: Scope) -> Iterator[None]:
        """Run code that in truth ran earlier, when its module was imported."""
        state = self.frame, self.path, self.region, self.loops, self.widening, self.building, self.calling
        self.frame, self.path, self.region, self.loops, self.widening = Frame(scope), (), None, (), 0
        self.building = self.calling = None
        try:
            yield
        finally:
            self.frame, self.path, self.region, self.loops, self.widening, self.building, self.calling = state

    @contextmanager
    def in_call_of(self, module: Instance) -> Iterator[None]:
        outer = self.calling, self.call_began
        if module.cls is not None:
            self.calling, self.call_began = module, self.tick()
        try:
            yield
        finally:
            self.calling, self.call_began = outer

    def store(self, holder: Mutable, key: object, value: Value) -> None:
        if self.path and holder.born < self.path[-1]:
            self.journal.setdefault((holder, key), holder.slots.get(key, MISSING))
        if value is MISSING:
            holder.slots.pop(key, None)
        else:
            holder.slots[key] = value

    def undecided_since(self, born: int) -> bool:
        """Whether what happens now to something of that age may also not happen."""
        return bool(self.path) and born < self.path[-1]

    def new_trainable(self, kind: Literal["layer", "parameter", "bare", "unseen"], site: Site | None) -> TrainableState:
        trainables = self.trace.trainables
        bit = 2 << len(trainables)
        tensor = Tensor(Op.TRAINABLE, (), bit, 0, Kind.TENSOR, site, self.tick())
        tensor.alias = bit
        trainable = TrainableState(
            bit, kind, site, tensor.born, tensor, in_init=self.building is not None, in_forward=self.calling
        )
        trainable.loops, trainable.call_began = self.loops, self.call_began
        tensor.trainable = trainable
        trainables.append(trainable)
        return trainable

    def new_cut(self, kind: CutKind, how: str, site: Site, source: Tensor, trainables: int) -> CutEvent:
        cuts = self.trace.cuts
        cuts.append(CutEvent(4 << len(cuts), kind, how, site, trainables, source, self.frame.site, self.tick()))
        cuts[-1].in_init = self.building is not None and self.building.is_module and not self.training
        cuts[-1].in_forward = self.calling is not None
        cuts[-1].guards = self.guards
        return cuts[-1]
