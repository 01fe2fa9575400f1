"""Calls out of the project: to torch, to the standard library, to NumPy, and to code that nothing is known about."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.record.cut_kinds import CutKind
from gradlint.record.facts import OPERATIONS
from gradlint.static import (
    branches,
    calls,
    classes,
    containers,
    contents,
    copies,
    graph,
    iteration,
    opaque,
    reflection,
    torch_calls,
    writes,
)
from gradlint.static.python.values import (
    NONE,
    Arguments,
    Bound,
    Constant,
    Context,
    Dictionary,
    External,
    Instance,
    Sequence,
    Unknown,
    Value,
    text_of,
)
from gradlint.static.run import NoGradRegion, Run, Suspended
from gradlint.static.values import MARKS, GradMode, Kind, Op, Stage, Tensor

Handler = Callable[[Run, Arguments], Value]

_ARRAY_LIBRARIES = frozenset({"numpy", "scipy", "cv2", "sklearn", "skimage", "librosa"})
_SHAPE_ONLY = ("_like", ".shape", ".zeros", ".ones", ".empty", ".arange", ".eye", ".size")
_FILL_THEIR_FIRST = frozenset({"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"})
_NO_TENSORS = frozenset(
    {
        "argparse",
        "datetime",
        "inspect",
        "json",
        "logging",
        "os",
        "pathlib",
        "re",
        "sys",
        "time",
        "warnings",
        "matplotlib",
    }
)
_NAMED_TUPLE = "collections.namedtuple()"


def call(run: Run, path: str, arguments: Arguments) -> Value:
    package = path.partition(".")[0]
    if package == "torch":
        return torch_calls.call(run, path, arguments)
    short = path.removeprefix("builtins.")
    handler = _HANDLERS.get(short) or iteration.HANDLERS.get(short) or reflection.HANDLERS.get(short)
    if handler is not None:
        return handler(run, arguments)
    name = path.rpartition(".")[2]
    if package in _NO_TENSORS or package == "builtins":
        return Unknown()
    if package in ("math", "statistics"):
        return _leave_torch(run, CutKind.NUMBER, path, arguments, Kind.NUMBER)
    if package in _ARRAY_LIBRARIES:
        if path.endswith(_SHAPE_ONLY) or ".random." in path:
            return graph.constant(run, arguments.site, Kind.ARRAY)
        result = _leave_torch(run, CutKind.ARRAY, path, arguments, Kind.ARRAY)
        filled = arguments.get(0 if name in _FILL_THEIR_FIRST else -1, "out", "output", "dst")
        if type(filled) is Tensor and type(result) is Tensor:
            writes.in_place(run, filled, "put_", [result], arguments.site)
        return result
    if package == "tqdm" and name in ("tqdm", "trange") and arguments.args:
        return arguments.args[0] if name == "tqdm" else iteration.HANDLERS["range"](run, arguments)
    if path.startswith("einops.") and name.islower():
        return graph.derive(run, Op.OTHER, graph.operands(run, arguments.args), arguments.site)
    return opaque.call_function(run, name, arguments)


def _leave_torch(run: Run, cut_kind: CutKind, how: str, call: Arguments, kind: Kind) -> Value:
    if any(isinstance(value, Instance) or calls.site_of(value) for value in call.values):
        return opaque.call_function(run, "", call)  # such as an optimizer of SciPy's, with its objective
    nodes = [node for node in graph.operands(run, call.values) if node.live or node.cuts]
    if not nodes:
        return Unknown()
    # What has a graph but may not be a tensor, such as a size that a model was asked for, is no proof.
    known = [node for node in nodes if node.kind is not Kind.MAYBE or node.stage or node.cuts > MARKS]
    if kind is Kind.ARRAY and any(node.live for node in nodes):
        # NumPy refuses a tensor that has a graph, so either it has none, or NumPy only calls the tensor's own methods.
        return graph.derive(run, Op.UNSEEN, nodes, call.site, Kind.MAYBE)
    source = known[0] if len(known) == 1 else graph.derive(run, Op.OTHER, known, call.site, kind)
    result = graph.cut(run, cut_kind, how, source, call.site, kind)
    result.stage = max(result.stage, Stage(OPERATIONS.get(how.rpartition(".")[2]) in ("sums", "reductions")))
    return result


def _number(name: str) -> Handler:
    def convert(run: Run, call: Arguments) -> Value:
        first = call.get(0)
        if type(first) is Constant:
            return first if type(first.value).__name__ == name else Unknown()
        return _leave_torch(run, CutKind.NUMBER, f"{name}()", call, Kind.NUMBER)

    return convert


def _arithmetic(run: Run, call: Arguments) -> Value:
    nodes = graph.operands(run, call.args)
    return graph.derive(run, Op.OTHER, nodes, call.site, nodes[0].kind) if nodes else Unknown()


def _shallow_copy(run: Run, call: Arguments) -> Value:
    first = call.get(0) or NONE
    return calls.method(run, first, "copy", call.having()) if type(first) in (Sequence, Dictionary) else first


def _defaultdict(run: Run, call: Arguments) -> Value:
    made = containers.new_dict(run, call.shifted(1))
    made.factory = call.get(0)
    return made


def _namedtuple(run: Run, call: Arguments) -> Value:
    given = call.get(1, "field_names") or NONE
    text = text_of(given)
    names = [Constant(name) for name in text.replace(",", " ").split()] if text else contents.parts(given)
    return Bound(External(_NAMED_TUPLE), (Sequence("tuple", tuple(names), True, run.clock),))


def _make_named_tuple(run: Run, call: Arguments) -> Value:
    fields = tuple(text_of(name) or "" for name in contents.parts(call.args[0]))
    if not fields or not all(fields):
        return opaque.call_function(run, "", call.shifted(1))
    return classes.named_tuple(run, fields, call.shifted(1))


def _enter_context(run: Run, call: Arguments) -> Value:
    """The `with` around an ExitStack puts back the gradient mode, and whatever the manager has changed."""
    manager = call.get(0)
    if type(manager) is GradMode and not run.path:
        run.region = None if manager.enabled else NoGradRegion(manager.site, run.frame)
    elif type(manager) is Context:

        def suspend(value: Value) -> None:
            raise Suspended(run.frame)

        outer = run.journal, run.path
        run.journal, run.path = {}, (*run.path, run.tick())
        run.trace.forks[run.clock] = run.clock
        try:
            calls.run_function(run, manager.function, manager.call, suspend)
        finally:
            run.entered.append(run.journal)
            run.journal, run.path = run.journal | outer[0], outer[1]
    return Unknown()


def _choice(run: Run, call: Arguments) -> Value:
    return branches.join(run, containers.items(run, call.get(0) or NONE, call.site).values)


_HANDLERS: dict[str, Handler] = {
    "float": _number("float"),
    "int": _number("int"),
    "abs": _arithmetic,
    "pow": _arithmetic,
    "round": _arithmetic,
    "print": lambda run, call: NONE,
    "dict": lambda run, call: containers.new_dict(run, call),
    "collections.OrderedDict": lambda run, call: containers.new_dict(run, call),
    "collections.defaultdict": _defaultdict,
    "collections.namedtuple": _namedtuple,
    _NAMED_TUPLE: _make_named_tuple,
    "contextlib.ExitStack": lambda run, call: External("contextlib.ExitStack()"),
    "contextlib.ExitStack().enter_context": _enter_context,
    "copy.copy": _shallow_copy,
    "copy.deepcopy": lambda run, call: copies.Copier(run, call.site).copy(call.get(0) or NONE),
    "dataclasses.field": lambda run, call: containers.new_dict(run, call),
    "functools.partial": lambda run, call: Bound(call.get(0) or NONE, tuple(call.args[1:]), call.keywords),
    "functools.wraps": lambda run, call: Unknown(),
    "random.choice": _choice,
    "types.SimpleNamespace": lambda run, call: containers.new_dict(run, call),
    "typing.cast": lambda run, call: call.get(1) or Unknown(),
}
