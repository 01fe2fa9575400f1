"""What else can go wrong with a value on its way. A field that an engine cannot know keeps its default."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gradlint.record.cuts import Guard
from gradlint.record.finding import Location


class Keeper(Enum):
    VARIABLE = auto()
    ATTRIBUTE = auto()
    INIT = auto()  # an attribute, set in `__init__`


@dataclass(frozen=True)
class Reuse:
    """A tensor with a graph is used after the trainables that it was computed from have been updated."""

    location: Location | None  # the statement that keeps it
    name: str
    sources: int
    keeper: Keeper
    used_at: Location | None
    carried: bool = False  # each step computes it anew, and leaves it to the next
    computed_at: Location | None = None
    pass_at: Location | None = None  # a backward pass that goes through its old graph
    fails: bool = False  # that pass raised
    snapshot: bool = False  # it is a clone or an activation, or is compared with a newer value
    cancels: bool = False  # it is a clone that is compared with its own source
    scalar: bool = False
    observed: str = ""


class Drop(Enum):
    SUM = auto()  # a sum stands alone as a statement
    FUNCTION = auto()  # so does `Function.apply`
    REPLACED = auto()  # its variable is set again before any use
    ASIDE = auto()  # it is added to a total, and backward is called on the other addend
    FORGOTTEN = auto()  # it is a loss, and nothing at all is done with it
    UNUSED = auto()  # whatever is done with it does not lead to a loss
    STATE_DICT = auto()  # it is assigned into the dict that `state_dict()` gave
    REBOUND = auto()  # it is an updated weight, and only a variable gets it


@dataclass(frozen=True)
class Dropped:
    """A result that goes nowhere."""

    how: Drop
    location: Location | None
    sources: int
    name: str = ""  # of its variable, or of the Function
    computed_at: Location | None = None
    total_at: Location | None = None
    pass_at: Location | None = None  # the backward pass that goes without it
    is_term: bool = True
    guards: tuple[Guard, ...] = ()  # conditions under which it may yet be used


@dataclass(frozen=True)
class Overwrite:
    """What a backward pass needs has been changed in place."""

    location: Location | None
    victims: int
    pass_at: Location | None
    needed_at: Location | None = None
    stepped: int = 0  # the trainables that changed, if an optimizer's step did it
    observed: str = ""


@dataclass(frozen=True)
class SharedGraph:
    """A backward pass failed on a graph that an earlier one had freed."""

    entry_at: Location | None  # where the shared part goes into the first loss, if that is not meant to train it
    victims: int
    shared_at: Location | None
    first_at: Location | None
    second_at: Location | None
    first_is_grad: bool


class Need(Enum):
    """What needs a leaf."""

    MODULE = auto()
    OPTIMIZER = auto()
    GRAD = auto()  # code that reads `.grad`


@dataclass(frozen=True)
class NonLeaf:
    """The result of an operation on trainables stands where a leaf is needed."""

    location: Location | None
    sources: int
    need: Need
    name: str = ""
    source_is_lost: bool = True  # nothing keeps the trainable itself
    only_moved: bool = False  # the operation does nothing where the device and the type are right already
    temporary: bool = False  # the code replaces it, resets it, or differentiates by it
    fails_at: Location | None = None
    observed: str = ""


class Obstacle(Enum):
    RETURNS_NONE = auto()  # the `backward` of the Function `name` does
    WRAPPER_BYPASSED = auto()  # the `forward` of the class `name` is never called, and `others` are used directly
    TWIN_CALLED = auto()  # the attribute `name` is never used, and `other_name` twice


@dataclass(frozen=True)
class DeadEnd:
    """A reason, other than a cut, why some trainables got no gradient."""

    obstacle: Obstacle
    location: Location | None
    victims: int
    name: str
    other_name: str = ""
    others: int = 0
    related_at: Location | None = None
