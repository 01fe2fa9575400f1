"""Calls of anything, and running the project's functions."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.source import ir
from gradlint.static import (
    attributes,
    branches,
    classes,
    containers,
    expressions,
    graph,
    library,
    modules,
    opaque,
    operators,
    statements,
    tensors,
    training,
)
from gradlint.static.python.values import (
    ANY_KEY,
    NONE,
    Arguments,
    Bound,
    ClassValue,
    Constant,
    Context,
    Dictionary,
    External,
    FunctionValue,
    Instance,
    Method,
    Scope,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
)
from gradlint.static.run import Exit, Frame, NoGradRegion, Run, Suspended
from gradlint.static.values import OUTSIDE, GradMode, ModuleValue, OptimizerValue, Tensor

_DEEPEST = 48
_MOST_CALLEES = 8
_MOST_RECURSIONS = 8  # calls below one outermost call
_CHEAP = 20  # statements
_OF_TENSORS = frozenset(
    {
        "F", "Parameter", "add_module", "backward", "data", "grad", "nn", "no_grad", "register_parameter",
        "requires_grad", "requires_grad_", "step", "super",
    }
)  # fmt: skip


def call(run: Run, callee: Value, arguments: Arguments) -> Value:
    if type(callee) is External:
        return library.call(run, callee.path, arguments)
    if type(callee) is Bound:
        merged = arguments.shifted(0, *callee.args)
        if callee.keywords:
            merged.keywords = callee.keywords | arguments.keywords
        return call(run, callee.callee, merged)
    match callee:
        case FunctionValue():
            return Context(callee, arguments) if callee.style == "context" else run_function(run, callee, arguments)
        case Instance():
            if (own := classes.bound_member(run, callee, "__call__")) is not None:
                return call(run, own, arguments)
            if callee.is_module:
                return modules.call_module(run, callee, arguments)
            return opaque.call_unknown(run, attributes.inherited(run, callee), arguments)
        case ClassValue():
            return classes.instantiate(run, callee, arguments)
        case Unknown():
            return opaque.call_unknown(run, callee, arguments)
        case Method():
            return method(run, callee.receiver, callee.name, arguments)
        case Union():
            return _each(run, callee, arguments, lambda option: call(run, option, arguments))
        case Tensor():
            return opaque.tensor_method(run, callee.now or callee, "__call__", arguments)
        case GradMode() if arguments.args:
            return with_grad_mode(arguments.args[0], callee)
    return opaque.call_function(run, "", arguments)


def method(run: Run, receiver: Value, name: str, arguments: Arguments) -> Value:
    match receiver:
        case External():
            return library.call(run, f"{receiver.path}.{name}", arguments)
        case Tensor():
            return tensors.method(run, receiver, name, arguments)
        case Unknown():
            return opaque.method(run, receiver, name, arguments)
        case Sequence() if name not in receiver.fields:
            return containers.sequence_method(run, receiver, name, arguments)
        case Dictionary():
            return containers.dict_method(run, receiver, name, arguments)
        case OptimizerValue():
            return training.optimizer_method(run, receiver, name, arguments)
        case Union():
            return _each(run, receiver, arguments, lambda option: method(run, option, name, arguments))
        case Constant(value=str() as text):
            return operators.string_method(run, text, name, arguments)
        case Constant():
            return opaque.method(run, Unknown(), name, arguments)
    found = attributes.load(run, receiver, name, arguments.site)
    if type(found) is Method and isinstance(found.receiver, Instance):
        return attributes.builtin_method(run, found.receiver, found.name, arguments)
    if type(found) is Method and type(found.receiver) is ClassValue:
        return classes.apply_function(run, found.receiver, arguments)
    return call(run, found, arguments)


def _each(run: Run, union: Union, arguments: Arguments, action: Callable[[Value], Value]) -> Value:
    choices = [option for option in union.options if type(option) is not Constant]
    if len(choices) > (_MOST_CALLEES if run.thorough else 3):
        return opaque.call_function(run, "", arguments, opaque.reach(run, choices))
    return branches.any_of(run, choices, action)


def with_grad_mode(function: Value, mode: GradMode) -> Value:
    if type(function) is Bound:
        return Bound(with_grad_mode(function.callee, mode), function.args, function.keywords)
    if type(function) is not FunctionValue:
        return function
    return FunctionValue(function.node, function.scope, function.owner, function.style, mode, function.memoised)


def run_function(
    run: Run, function: FunctionValue, arguments: Arguments, on_yield: Callable[[Value], None] | None = None
) -> Value:
    node = function.node
    receiver = arguments.args[0] if function.owner is not None and arguments.args else None
    if function.memoised:
        key = (node, *(containers.key_of(each) if type(each) is Constant else each for each in arguments.values))
        if key not in run.memos:
            run.memos[key] = _run_body(run, function, arguments, receiver, on_yield)
        return run.memos[key]
    if on_yield is not None or function.scope.file is run.file or not _is_plumbing(run, node, arguments, receiver):
        return _run_body(run, function, arguments, receiver, on_yield)
    if not run.thorough or node in run.fruitless:
        return Unknown()
    fuel, before = run.fuel, run.trace.size
    result = _run_body(run, function, arguments, receiver, None)
    if fuel - run.fuel > _CHEAP and run.trace.size == before and type(result) in (Unknown, Constant):
        run.fruitless.add(node)
    return result


def _run_body(
    run: Run,
    function: FunctionValue,
    arguments: Arguments,
    receiver: Value | None,
    on_yield: Callable[[Value], None] | None,
) -> Value:
    node = function.node
    subject = arguments.get(1 if receiver is not None and node.name != "forward" and arguments.args[1:] else 0)
    if _cannot_follow(run, node, receiver if node.name == "__init__" else subject):
        return opaque.call_function(run, node.name, arguments)
    scope = Scope(function.scope.file, function.scope, run.tick())
    scope.outer = node.outer
    frame = Frame(scope, function, receiver, node, on_yield=on_yield, subject=subject)
    outer, region = run.frame, run.region
    run.stack.append(outer)
    run.frame = frame
    run.trace.executed.add(node)
    try:
        _bind(run, node, scope, arguments)
        if function.mode is not None:
            run.region = None if function.mode.enabled else region or NoGradRegion(function.mode.site, frame)
        ending = statements.execute(run, node.body)
    except Suspended as suspended:
        if suspended.frame is not frame:
            raise
        return NONE
    finally:
        run.frame = outer
        run.stack.pop()
        if function.mode is not None:
            run.region = region
    branches.rejoin(run, frame, 0, returned=True)
    if frame.returned:
        branches.merge(run, [{}, *frame.returned] if ending is not Exit.RAISE else frame.returned)
    if node.generator:
        return containers.iterator(run, tuple(frame.yielded), not frame.left_early, arguments.site)
    if not frame.results and (ending is Exit.RAISE or not node.body):
        # A subclass is meant to supply it, or the path that works was not seen.
        return NONE if node.name == "__init__" else opaque.call_function(run, node.name, arguments)
    results = frame.results if ending is not Exit.NORMAL else [*frame.results, NONE]
    return results[0] if len(results) == 1 else branches.join(run, results)


def _is_plumbing(run: Run, node: ir.Function, arguments: Arguments, receiver: Value | None) -> bool:
    """Whether a call has no sign of anything to do with tensors, as most of a large library's have not."""
    if not node.words.isdisjoint(_OF_TENSORS):
        return False
    given = [value for value in arguments.values if value is not receiver and type(value) is not Constant]
    plain = (Unknown, External, ClassValue, Sequence, Dictionary)
    return (
        all(type(value) in plain for value in given) and not opaque.reach(run, given) and not graph.operands(run, given)
    )


def _cannot_follow(run: Run, node: ir.Function, subject: Value | None) -> bool:
    """Recursion is followed while it goes down into a structure that is known."""
    if len(run.stack) > _DEEPEST:
        return True
    if node not in run.trace.executed:
        return False
    running = [frame for frame in (*run.stack, run.frame) if frame.function and frame.function.node is node]
    if not running:
        return False
    if not isinstance(subject, Instance):
        running[0].recursions += 1
        if running[0].recursions > _MOST_RECURSIONS:
            return True
    structures = (Instance, ModuleValue, Sequence, Dictionary) if run.thorough else (Instance, ModuleValue)
    descends = all(type(frame.subject) in structures and frame.subject is not subject for frame in running)
    return len(running) > 4 or not descends


def _bind(run: Run, node: ir.Function, scope: Scope, arguments: Arguments) -> None:
    slots, args = scope.slots, arguments.args
    keywords = dict(arguments.keywords)
    rest = keywords.pop("**", None)
    taken = 0
    for parameter in node.parameters:
        value: Value
        if parameter.kind == "positional" and taken < len(args) and parameter.name not in keywords:
            value = args[taken]
            taken += 1
        elif parameter.kind == "*":
            value = Sequence("tuple", tuple(args[taken:]), not arguments.loose or rest is not None, run.clock)
            taken = len(args)
        elif parameter.kind == "**":
            value = Dictionary(run.clock)
            value.slots.update(keywords.items())
            value.open = arguments.loose
            if rest is not None:
                value.slots[ANY_KEY] = rest
        elif parameter.name in keywords:
            value = keywords.pop(parameter.name)
        elif parameter.default is not None and not arguments.loose:
            value = expressions.evaluate(run, parameter.default)
        else:
            value = _left_out(run, arguments, rest, parameter)
        slots[parameter.name] = value


def _left_out(run: Run, arguments: Arguments, rest: Value | None, parameter: ir.Param) -> Value:
    """An argument that may have come with `*` or `**`."""
    if rest is not None:
        return opaque.part(rest, parameter.name) if type(rest) is Unknown else rest
    if (
        arguments.loose
        and arguments.args
        and parameter.default is None
        and not isinstance(arguments.args[-1], Instance)
    ):
        last = arguments.args[-1]
        return Unknown(last.live, last.root or last) if type(last) is Unknown else last
    return Unknown()


def parameters_of(callee: Value | None) -> tuple[ir.Param, ...]:
    """Those that are not bound yet."""
    if type(callee) is Bound:
        return parameters_of(callee.callee)[len(callee.args) :]
    return callee.node.parameters if type(callee) is FunctionValue else ()


def site_of(callee: Value | None) -> Site | None:
    if type(callee) is Bound:
        return site_of(callee.callee)
    return Site(callee.scope.file, callee.node.start, callee.node.end) if type(callee) is FunctionValue else None


def unknown_arguments(callee: Value | None, site: Site, args: list[Value], live: int = OUTSIDE) -> Arguments:
    """The arguments of a call that cannot be seen. Defaults are not trusted: any caller may give another value."""
    made = Arguments(list(args), {}, site)
    for parameter in parameters_of(callee)[len(args) :]:
        unknown = Unknown(live)
        unknown.name = parameter.name
        if parameter.kind == "*":
            made.loose = True
            made.args += () if made.keywords else (unknown,)
        elif parameter.kind == "**":
            made.loose, made.keywords["**"] = True, unknown
        elif parameter.kind == "positional":
            made.args.append(unknown)
        else:
            made.keywords[parameter.name] = unknown
    return made


def call_with_unknowns(run: Run, callee: Value | None, site: Site, args: list[Value], live: int = OUTSIDE) -> Value:
    return NONE if callee is None else call(run, callee, unknown_arguments(callee, site, args, live))
