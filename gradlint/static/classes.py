"""The project's classes. A member is evaluated when it is first needed."""

from __future__ import annotations

from gradlint.source import ir
from gradlint.source.project import bindings
from gradlint.static import attributes, calls, decorators, expressions, graph, modules, opaque, scopes, training
from gradlint.static.python.values import (
    Arguments,
    Bound,
    ClassValue,
    Constant,
    Deferred,
    Dictionary,
    External,
    FunctionValue,
    Instance,
    Scope,
    Sequence,
    Unknown,
    Value,
)
from gradlint.static.run import Run
from gradlint.static.trace import DroppedResult
from gradlint.static.values import OUTSIDE, ModuleValue, Op, Tensor

# Bases that bring no trainables, and use none of their subclass's behind its back.
_HARMLESS = frozenset(
    {
        "ABC", "Dataset", "Generic", "IterableDataset", "LightningModule", "NamedTuple", "Protocol", "ScriptModule",
        "_Loss", "_WeightedLoss", "object",
    }
)  # fmt: skip


def _statements(node: ir.Class, scope: Scope) -> dict[str, ir.Stmt]:
    if node not in scope.file.members:
        members = scope.file.members[node] = {}
        for name, statement in bindings(node.body):
            is_accessor = type(statement) is ir.Function and any(
                decorators.last_name(each, scope) in ("setter", "deleter") for each in statement.decorators
            )
            members[f"{name}.setter" if is_accessor else name] = statement
    return scope.file.members[node]


def define(run: Run, node: ir.Class, scope: Scope) -> ClassValue:
    cls = ClassValue(node, scope, [], [], _statements(node, scope))
    lineage = [cls]
    with run.apart(scope):
        for expression in node.bases:
            base = expressions.evaluate(run, expression.value if type(expression) is ir.Subscript else expression)
            if type(base) is ClassValue:
                # A base that two others share comes after both.
                lineage = [each for each in lineage if each not in base.lineage] + base.lineage
                cls.externals += base.externals
                cls.record |= base.record
            else:
                cls.externals.append(base.path if type(base) is External else "?")
    cls.lineage = lineage
    names = [path.rpartition(".")[2] for path in cls.externals]
    in_torch = [name for name, path in zip(names, cls.externals, strict=True) if path.startswith("torch.nn")]
    cls.layer = next((name for name in in_torch if name != "Module" and modules.is_layer(name)), "")
    if not cls.layer and (in_torch or "LightningModule" in names or (names and defines(cls, "forward"))):
        cls.layer = "" if is_function(cls) else "Module"
    cls.unseen_base = any(name not in _HARMLESS and not (name in in_torch and modules.is_layer(name)) for name in names)
    cls.record |= "NamedTuple" in names or any(decorators.last_name(d, scope) == "dataclass" for d in node.decorators)
    return cls


def is_function(cls: ClassValue) -> bool:
    """Whether it is an autograd.Function."""
    return any(path.startswith("torch.autograd") and path.endswith("Function") for path in cls.externals)


def is_optimizer(cls: ClassValue) -> bool:
    return any(path.startswith("torch.optim") and "lr_scheduler" not in path for path in cls.externals)


def has_unseen_base(instance: Instance) -> bool:
    return instance.shallow or (instance.cls is not None and instance.cls.unseen_base)


def defines(cls: ClassValue, name: str) -> bool:
    return any(name in each.statements for each in cls.lineage)


def member(run: Run, lineage: list[ClassValue], name: str) -> Value | None:
    for cls in lineage:
        if name in cls.members:
            return cls.members[name]
        if name in cls.statements:
            cls.members[name] = Unknown()
            value = cls.members[name] = _evaluate(run, cls, cls.statements[name])
            return value
    return None


def _evaluate(run: Run, cls: ClassValue, statement: ir.Stmt) -> Value:
    if type(statement) is ir.Function and not statement.decorators:
        return FunctionValue(statement, cls.scope, cls)
    with run.apart(cls.scope):
        match statement:
            case ir.Function():
                return decorators.define(run, statement, cls.scope, cls)
            case ir.Class() | ir.Import():
                return scopes.resolve(run, Deferred(statement, cls.scope))
            case ir.Assign(value=ir.Name(name=name)) if cls.statements.get(name, statement) is not statement:
                return member(run, [cls], name) or Unknown()
            case ir.Assign(targets=(ir.Name(name=name),), value=ir.Call()) if "enum.Enum" in cls.externals:
                return Constant(f"{cls.node.name}.{name}")
            case ir.Assign(targets=(ir.Name(), *_)):
                return expressions.evaluate(run, statement.value)
    return Unknown()


def bind(value: Value, receiver: Value, cls: ClassValue) -> Value:
    if type(value) is not FunctionValue or value.style == "static":
        return value
    if value.style == "class":
        return Bound(value, (cls,))
    return value if type(receiver) is ClassValue else Bound(value, (receiver,))


def bound_member(run: Run, instance: Instance, name: str) -> Value | None:
    if instance.cls is None or instance.shallow:
        return None
    value = member(run, instance.cls.lineage, name)
    return None if value is None else bind(value, instance, instance.cls)


def instantiate(run: Run, cls: ClassValue, call: Arguments) -> Value:
    if is_optimizer(cls):
        optimizer = training.build(run, cls.node.name, call.get(0, "params") or Unknown(), call.site)
        optimizer.exact &= not any(type(value) in (Instance, ModuleValue, Sequence) for value in call.values[1:])
        return optimizer
    if is_function(cls) or defines(cls, "__new__"):
        return opaque.call_function(run, "", call)
    if any(path.endswith("NamedTuple") for path in cls.externals) and not cls.statements.keys() - _fields(cls):
        return named_tuple(run, tuple(_fields(cls)), call)
    instance = (ModuleValue if cls.layer else Instance)(cls, cls.layer, call.site, run.tick())
    if isinstance(instance, ModuleValue):
        run.trace.modules.append(instance)
        if run.nesting >= run.deepest_nesting:
            instance.shallow = True
            attributes.inherited(run, instance).holds |= opaque.reach(run, call.values)
            return instance
    outer = run.building, run.nesting
    run.building, run.nesting = instance, run.nesting + instance.is_module
    try:
        _initialise(run, instance, cls, call)
    finally:
        run.building, run.nesting = outer
    return instance


def _initialise(run: Run, instance: Instance, cls: ClassValue, call: Arguments) -> None:
    initialiser = bound_member(run, instance, "__init__")
    if cls.record and "__init__" not in cls.statements:
        for index, name in enumerate(_fields(cls)):
            given = call.get(index, name) or (None if call.loose else _default(run, cls, name, call))
            attributes.store(run, instance, name, given or Unknown(), call.site)
        if not cls.unseen_base:
            calls.call_with_unknowns(run, bound_member(run, instance, "__post_init__"), call.site, [])
    elif initialiser is not None:
        calls.call(run, initialiser, call)
    else:
        attributes.builtin_method(run, instance, "__init__", call)


def _fields(cls: ClassValue) -> dict[str, None]:
    fields: dict[str, None] = {}
    for each in reversed(cls.lineage):
        for statement in each.node.body if each.record else ():
            match statement:
                case ir.Declare(name=name) | ir.Assign(targets=(ir.Name(name=name),)):
                    fields[name] = None
    return fields


def _default(run: Run, cls: ClassValue, name: str, call: Arguments) -> Value | None:
    value = member(run, cls.lineage, name)
    if type(value) is Dictionary and "default_factory" in value.slots:
        return calls.call(run, value.slots["default_factory"], call.having())
    return value.slots.get("default") if type(value) is Dictionary else value


def named_tuple(run: Run, fields: tuple[str, ...], call: Arguments) -> Value:
    made = Sequence("tuple", tuple(call.get(at, name) or Unknown() for at, name in enumerate(fields)), True, run.clock)
    if call.loose:
        return opaque.call_function(run, "", call)
    made.fields = fields
    return made


def apply_function(run: Run, cls: ClassValue, call: Arguments) -> Value:
    """`Function.apply`. What it does inside is its own affair: its `backward` makes up for any cut."""
    nodes = graph.operands(run, call.values)
    given = opaque.reach(run, [value for value in call.values if type(value) not in (Tensor, Sequence, Unknown)])
    run.escape(given)
    result = graph.derive(run, Op.OTHER, [*nodes, *graph.current(run, given)], call.site)
    in_place = any("mark_dirty" in each.node.words for each in cls.lineage)
    if call.discarded and in_place:
        run.escape(result.live)
    elif call.discarded and result.live > OUTSIDE and defines(cls, "backward"):
        run.trace.dropped.append(DroppedResult(result, call.site, cls.node.name))
    return result
