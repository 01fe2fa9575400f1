"""What an expression can stand for.

Sets of trainables and sets of cuts are integers, one bit a member, since every operation takes their union.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from gradlint.record.cut_kinds import (
    RULES,
    CutKind,
)
from gradlint.source import ir
from gradlint.source.project import LoweredFile

# The lowest bit of `live`: an argument of the code under analysis, which may or may not have a graph.
OUTSIDE = 1
# The lowest bits of `cuts` are marks that travel in the same way as cuts do.
FROM_GRAD = 1  # computed from a gradient
SECOND_ORDER = 2  # computed from a gradient that has a graph
MARKS = FROM_GRAD | SECOND_ORDER


DEEPCOPY = "copy.deepcopy"
STATE_DICT = "state_dict()"


class Site(NamedTuple):
    file: LoweredFile
    start: int
    end: int


class Iteration(NamedTuple):
    loop_began: int
    began: int


class Value:
    __slots__ = ()


@dataclass(slots=True, eq=False)
class Const(Value):
    value: object


NONE = Const(None)
TRUE = Const(True)
FALSE = Const(False)
MISSING = Const(object())  # an empty slot


class Unknown(Value):
    """Anything at all. Parts of it have the same `root`, which gets a trainable if it is used as a model."""

    __slots__ = ("cleared", "holds", "hooks", "leaf", "live", "name", "node", "opposite", "optimizer", "parts", "root")

    def __init__(self, live: int = 0, root: Unknown | None = None, holds: int = 0) -> None:
        self.live = live
        self.root = root
        self.holds = holds  # the trainables that it was given, and so may use
        self.parts: dict[object, Value] | None = None
        self.leaf: Leaf | None = None
        self.node: Tensor | None = None
        self.optimizer: Optimizer | None = None
        self.hooks: tuple[Value, ...] = ()
        self.cleared = False  # `zero_grad()` was called on it
        self.opposite: Unknown | None = None  # what `not` gives
        self.name = ""


@dataclass(slots=True, eq=False)
class External(Value):
    """Something from outside the project, by its dotted name."""

    path: str


class Kind(Enum):
    TENSOR = auto()
    MAYBE = auto()  # made of tensors, but perhaps a tuple or some other object
    NUMBER = auto()
    ARRAY = auto()
    DISTRIBUTION = auto()


class Store(NamedTuple):
    """An assignment of a tensor that has a graph."""

    time: int
    site: Site
    name: str
    owner: Instance | None  # whose attribute it went into
    in_init: bool
    depth: int  # of calls


class Tensor(Value):
    """A node of the graph, and a handle: after a change in place, `now` is the node that it stands for.

    `live` holds the trainables that gradient would reach from here, and `cuts` the cuts that the value came through.
    `grade` is 1 for a reduction, such as a mean, and 2 for the result of a loss function.
    """

    __slots__ = (
        "alias", "base", "born", "cuts", "grade", "kind", "leaf", "live", "now", "op", "parents", "read", "site",
        "stores",
    )  # fmt: skip

    def __init__(
        self, op: str, parents: tuple[Tensor, ...], live: int, cuts: int, kind: Kind, site: Site | None, born: int
    ) -> None:
        self.op = op
        self.parents = parents
        self.live = live
        self.cuts = cuts
        self.kind = kind
        self.site = site
        self.born = born
        self.grade = 0
        self.alias = 0  # the trainables whose memory it shares
        self.base: Tensor | None = None  # the tensor whose memory it shares
        self.now: Tensor | None = None
        self.leaf: Leaf | None = None  # the trainable that it is
        self.stores: tuple[Store, ...] = ()
        self.read = False  # from a variable


@dataclass(eq=False)
class Leaf:
    """A trainable. A `phantom` stands for all the parameters of a model that cannot be seen."""

    bit: int
    kind: Literal["layer", "parameter", "bare", "phantom"]
    site: Site | None
    born: int
    tensor: Tensor
    name: str = ""
    owner: tuple[Instance, str] | None = None
    requires_grad: bool = True
    doubtful: bool = False  # it may be frozen
    proven: bool = True  # for a phantom: it was used as only a model is
    copied: bool = False  # made from another tensor or model
    loaded: bool = False  # given its values, rather than drawn at random
    restored: bool = False  # from a checkpoint
    was_loss: bool = False  # a loss on which requires_grad was set
    updated: bool = False  # changed by hand while training
    wanted: bool = False  # its gradient is asked for
    in_init: bool = False
    in_forward: Instance | None = None  # the module whose call made it
    call_began: int = 0  # when that call began
    placed: bool = False  # it was made on some device or with some dtype, so moving it may do nothing
    depth: int = 0  # of the call in which it got its name
    loops: tuple[Iteration, ...] = ()


@dataclass(eq=False)
class Cut:
    bit: int
    kind: CutKind
    how: str  # the operation, as the user wrote it
    site: Site
    leaves: int  # the trainables on the far side
    source: Tensor
    statement: Site
    time: int
    region: Site | None = None  # the no_grad block
    in_init: bool = False
    in_forward: bool = False
    target: int = 0  # the trainables that it wrote into
    hints: frozenset[str] = frozenset()
    forced: bool = False  # its result is a loss on which requires_grad is set

    @property
    def rule(self) -> str:
        return "GRD309" if self.forced else RULES[self.kind]

    @property
    def proven(self) -> bool:
        """An argument is no proof of a graph, but the result of a loss function is."""
        return self.leaves > OUTSIDE or self.source.grade == 2


class Mutable(Value):
    """Its slots are changed through `Run.store`, so that a branch can be undone."""

    __slots__ = ("born", "slots")

    def __init__(self, born: int) -> None:
        self.born = born
        self.slots: dict[object, Value] = {}


@dataclass(slots=True, eq=False)
class Items(Value):
    """The content of a sequence. Unless `exact`, each value stands for any number of items, in any order."""

    values: tuple[Value, ...]
    exact: bool


CONTENT = "<content>"
ITEMS = "<items>"  # the slot for the content of a Sequential, a ModuleList and the like
SPENT = "<spent>"
ANY_KEY = Const("<any>")  # the slot of all keys that are not known


class Sequence(Mutable):
    __slots__ = ("drawn_from", "fields", "kind", "owner", "site")

    def __init__(self, kind: str, values: tuple[Value, ...], exact: bool, born: int) -> None:
        self.born = born
        self.slots = {CONTENT: Items(values, exact)}
        self.kind = kind
        self.fields: tuple[str, ...] = ()
        self.drawn_from: Sequence | None = None  # the used-up iterator that a comprehension made it from
        self.site: Site | None = None
        self.owner: tuple[Instance, str] | None = None

    @property
    def items(self) -> Items:
        content = self.slots[CONTENT]
        assert isinstance(content, Items)
        return content


class Dictionary(Mutable):
    __slots__ = ("factory", "misses", "open", "owner", "state_of")

    def __init__(self, born: int) -> None:
        super().__init__(born)
        self.open = False  # it may have other keys
        self.factory: Value | None = None
        self.state_of: Value | None = None  # the model whose `state_dict()` it is
        self.misses: tuple[int, ...] = ()  # the `in` tests that have failed
        self.owner: tuple[Instance, str] | None = None


class Scope(Mutable):
    """Variables. The scope of a `lazy` module runs a top-level statement only when its name is first needed."""

    __slots__ = ("file", "lazy", "outer", "parent", "stars")

    def __init__(self, file: LoweredFile, parent: Scope | None, born: int) -> None:
        self.born = born
        self.slots = {}
        self.file = file
        self.parent = parent
        self.lazy = False
        self.outer: tuple[tuple[str, bool], ...] = ()
        self.stars: tuple[ir.Import, ...] = ()


@dataclass(slots=True, eq=False)
class Deferred(Value):
    """An import or a class that nothing has used yet, so that no other file need be read."""

    statement: ir.Import | ir.Class
    scope: Scope
    value: Value | None = None


@dataclass(slots=True, eq=False)
class Package(Value):
    """A module of the project, by its file, or by its folder if it has no file."""

    path: str


@dataclass(slots=True, eq=False)
class Function(Value):
    node: ir.Function
    scope: Scope
    owner: Class | None = None
    style: str = "method"  # or static, class, property, cached, context
    mode: GradMode | None = None
    memoised: bool = False


@dataclass(eq=False)
class Class(Value):
    node: ir.Class
    scope: Scope
    lineage: list[Class]  # itself, then its bases in the project
    externals: list[str]  # its bases outside the project; "?" for one that is not known
    statements: dict[str, ir.Stmt]  # what binds each member
    members: dict[str, Value] = field(default_factory=dict)  # those that have been needed
    record: bool = False  # a dataclass or a named tuple
    layer: str = ""  # the class of torch.nn that it derives from
    unseen_base: bool = False


class Instance(Mutable):
    """An object of one of the project's classes, or of a class of torch.nn, whose name is then its `layer`."""

    __slots__ = (
        "cls", "depth", "guesses", "hooks", "is_module", "layer", "name", "owner", "resting", "roused", "shallow",
        "site", "stored_at", "wild",
    )  # fmt: skip

    def __init__(self, cls: Class | None, layer: str, is_module: bool, site: Site, born: int) -> None:
        super().__init__(born)
        self.cls = cls
        self.layer = layer
        self.is_module = is_module
        self.site = site
        self.name = ""
        self.depth = 0  # of the call in which it got its name
        self.owner: tuple[Instance, str] | None = None
        self.hooks: tuple[tuple[str, Value], ...] = ()
        self.resting = False  # `eval()` was called on it
        self.roused = False  # `train()` was
        self.stored_at: dict[str, Site] = {}
        self.guesses: dict[str, Value] = {}  # for attributes that nothing was seen to set
        self.wild = False  # attributes were set by names that are not known
        self.shallow = False  # its code is not followed, to save time


@dataclass(slots=True, eq=False)
class Bound(Value):
    """A callable with some arguments given: a bound method or a partial."""

    callee: Value
    args: tuple[Value, ...]
    keywords: dict[str, Value] | None = None


@dataclass(slots=True, eq=False)
class Method(Value):
    """A method that the interpreter implements itself."""

    receiver: Value
    name: str


@dataclass(slots=True, eq=False)
class Super(Value):
    receiver: Value
    after: Class


@dataclass(slots=True, eq=False)
class Union(Value):
    options: tuple[Value, ...]


@dataclass(slots=True, eq=False)
class GradMode(Value):
    """`no_grad()` and its relatives, as a context manager or a decorator."""

    enabled: bool
    site: Site


@dataclass(slots=True, eq=False)
class Context(Value):
    """A call of a `@contextmanager` function, which runs when it is entered."""

    function: Function
    call: Call


@dataclass(eq=False)
class Optimizer(Value):
    site: Site | None
    born: int
    holds: int = 0  # what it may hold
    surely: int = 0  # what it holds for certain
    exact: bool = True  # it holds nothing else
    escaped: bool = False  # code that cannot be seen may step it
    label: str = "optimizer"
    loops: tuple[Iteration, ...] = ()
    hooks: tuple[Value, ...] = ()
    given: set[Value] = field(default_factory=set)  # alternatives may share an iterator


@dataclass(slots=True, eq=False)
class Call:
    """The arguments of one call. With `loose` there may be more of them."""

    args: list[Value]
    keywords: dict[str, Value]
    site: Site
    loose: bool = False
    discarded: bool = False  # nothing is done with the result

    def get(self, index: int, *names: str) -> Value | None:
        if 0 <= index < len(self.args):
            return self.args[index]
        return next((self.keywords[name] for name in names if name in self.keywords), None)

    @property
    def values(self) -> list[Value]:
        return [*self.args, *self.keywords.values()] if self.keywords else self.args

    def having(self, *args: Value) -> Call:
        """A call at the same place with other arguments."""
        return Call(list(args), {}, self.site)

    def shifted(self, drop: int, *first: Value) -> Call:
        return Call([*first, *self.args[drop:]], self.keywords, self.site, self.loose, self.discarded)


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Union) else (value,)


def is_true(value: Value | None) -> bool:
    return isinstance(value, Const) and value.value is True


def is_false(value: Value | None) -> bool:
    return isinstance(value, Const) and value.value is False


def is_none(value: Value | None) -> bool:
    return value is None or (isinstance(value, Const) and value.value is None)


def text_of(value: Value | None) -> str | None:
    return value.value if isinstance(value, Const) and isinstance(value.value, str) else None
