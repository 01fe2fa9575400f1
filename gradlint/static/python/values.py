"""What an expression can stand for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradlint.source import ir
from gradlint.source.project import LoweredFile

if TYPE_CHECKING:
    from gradlint.static.values import GradMode, OptimizerValue, Tensor, TrainableState


class Site(NamedTuple):
    file: LoweredFile
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.file.source.text[self.start : self.end]


class GuardTest(NamedTuple):
    """The test of an `if` or a conditional expression, on which it depends that some code runs."""

    file: LoweredFile
    test: ir.Expr
    statement: ir.Spanned
    passed: bool  # False in the `else`
    decided: bool  # the other arm was ruled out

    @property
    def site(self) -> Site:
        """The test, or its statement where the test has no place of its own."""
        node = self.test if isinstance(self.test, ir.Spanned) else self.statement
        return Site(self.file, node.start, node.end)

    @property
    def text(self) -> str:
        return _text(self.file, self.test)


def _text(file: LoweredFile, node: ir.Expr) -> str:
    match node:
        case ir.Spanned():
            return file.source.text[node.start : node.end]
        case ir.Name():
            return node.name
        case ir.Logical():
            return f"{_text(file, node.left)} {node.operator} {_text(file, node.right)}"
    return "..."


class Iteration(NamedTuple):
    loop_began: int
    began: int


class Value:
    __slots__ = ()


@dataclass(slots=True, eq=False)
class Constant(Value):
    value: object


NONE = Constant(None)
TRUE = Constant(True)
FALSE = Constant(False)
MISSING = Constant(object())  # an empty slot


class Unknown(Value):
    """Anything at all. Parts of it have the same `root`, which gets a trainable if it is used as a model."""

    __slots__ = (
        "cleared",
        "holds",
        "hooks",
        "live",
        "name",
        "node",
        "opposite",
        "optimizer",
        "parts",
        "root",
        "trainable",
    )

    def __init__(self, live: int = 0, root: Unknown | None = None, holds: int = 0) -> None:
        self.live = live
        self.root = root
        self.holds = holds  # the trainables that it was given, and so may use
        self.parts: dict[object, Value] | None = None
        self.trainable: TrainableState | None = None
        self.node: Tensor | None = None
        self.optimizer: OptimizerValue | None = None
        self.hooks: tuple[Value, ...] = ()
        self.cleared = False  # `zero_grad()` was called on it
        self.opposite: Unknown | None = None  # what `not` gives
        self.name = ""


@dataclass(slots=True, eq=False)
class External(Value):
    """Something from outside the project, by its dotted name."""

    path: str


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
ANY_KEY = Constant("<any>")  # the slot of all keys that are not known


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
    __slots__ = ("factory", "misses", "open", "origin", "owner")

    def __init__(self, born: int) -> None:
        super().__init__(born)
        self.open = False  # it may have other keys
        self.factory: Value | None = None
        self.origin: Value | None = None  # the model whose `state_dict()` it is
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
class FunctionValue(Value):
    node: ir.Function
    scope: Scope
    owner: ClassValue | None = None
    style: str = "method"  # or static, class, property, cached, context
    mode: GradMode | None = None
    memoised: bool = False


@dataclass(eq=False)
class ClassValue(Value):
    node: ir.Class
    scope: Scope
    lineage: list[ClassValue]  # itself, then its bases in the project
    externals: list[str]  # its bases outside the project; "?" for one that is not known
    statements: dict[str, ir.Stmt]  # what binds each member
    members: dict[str, Value] = field(default_factory=dict)  # those that have been needed
    record: bool = False  # a dataclass or a named tuple
    layer: str = ""  # the class of torch.nn that it derives from
    unseen_base: bool = False


class Instance(Mutable):
    """An object of one of the project's classes, or of a class of torch.nn, whose name is then its `layer`."""

    __slots__ = (
        "cls",
        "depth",
        "guesses",
        "has_unknown_names",
        "hooks",
        "in_eval_mode",
        "is_module",
        "layer",
        "name",
        "owner",
        "set_to_train",
        "shallow",
        "site",
        "stored_at",
    )  # fmt: skip

    def __init__(self, cls: ClassValue | None, layer: str, site: Site, born: int) -> None:
        super().__init__(born)
        self.cls = cls
        self.layer = layer
        self.is_module = bool(layer)
        self.site = site
        self.name = ""
        self.depth = 0  # of the call in which it got its name
        self.owner: tuple[Instance, str] | None = None
        self.hooks: tuple[tuple[str, Value], ...] = ()
        self.in_eval_mode = False  # `eval()` was called on it
        self.set_to_train = False  # `train()` was
        self.stored_at: dict[str, Site] = {}
        self.guesses: dict[str, Value] = {}  # for attributes that nothing was seen to set
        self.has_unknown_names = False  # attributes were set by names that are not known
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
    after: ClassValue


@dataclass(slots=True, eq=False)
class Union(Value):
    options: tuple[Value, ...]


@dataclass(slots=True, eq=False)
class Context(Value):
    """A call of a `@contextmanager` function, which runs when it is entered."""

    function: FunctionValue
    call: Arguments


@dataclass(slots=True, eq=False)
class Arguments:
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

    def having(self, *args: Value) -> Arguments:
        """A call at the same place with other arguments."""
        return Arguments(list(args), {}, self.site)

    def shifted(self, drop: int, *first: Value) -> Arguments:
        return Arguments([*first, *self.args[drop:]], self.keywords, self.site, self.loose, self.discarded)


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Union) else (value,)


def is_true(value: Value | None) -> bool:
    return isinstance(value, Constant) and value.value is True


def is_false(value: Value | None) -> bool:
    return isinstance(value, Constant) and value.value is False


def is_none(value: Value | None) -> bool:
    return value is None or (isinstance(value, Constant) and value.value is None)


def text_of(value: Value | None) -> str | None:
    return value.value if isinstance(value, Constant) and isinstance(value.value, str) else None
