"""Defining a function, with what its decorators do to it."""

from __future__ import annotations

from gradlint.source import ir
from gradlint.static import calls, expressions
from gradlint.static.python.values import Arguments, ClassValue, FunctionValue, Scope, Value
from gradlint.static.run import Run
from gradlint.static.values import GradMode

_STYLES = {
    "staticmethod": "static", "classmethod": "class", "property": "property", "cached_property": "cached",
    "contextmanager": "context",
}  # fmt: skip
_GRAD_MODES = frozenset({"no_grad", "enable_grad", "inference_mode", "set_grad_enabled"})


def last_name(node: ir.Expr, scope: Scope) -> str:
    """`no_grad` for `@torch.no_grad()`, under whatever name it was imported, found without reading another file."""
    node = node.callee if type(node) is ir.Call else node
    if type(node) is not ir.Name:
        return node.name if type(node) is ir.Attribute else ""
    imports = (each for each in scope.file.bindings.get(node.name, ()) if type(each) is ir.Import)
    return next((each.member for each in imports if each.member), node.name)


def define(run: Run, node: ir.Function, scope: Scope, owner: ClassValue | None) -> Value:
    function = FunctionValue(node, scope, owner)
    for decorator in reversed(node.decorators):
        name = last_name(decorator, scope)
        if name in _STYLES:
            function.style = _STYLES[name]
        elif name in ("cache", "lru_cache"):
            function.memoised = True
        elif name in _GRAD_MODES:
            mode = expressions.evaluate(run, decorator)
            mode = mode if type(mode) is GradMode else calls.call(run, mode, Arguments([], {}, run.site(node)))
            function.mode = mode if type(mode) is GradMode else None
        elif _is_followed(run, decorator, name):
            wrapped = _apply(run, decorator, function)
            if type(wrapped) is FunctionValue:
                function = wrapped
    return function


def register(run: Run, nodes: tuple[ir.Expr, ...], value: Value) -> None:
    """A decorator of a class seldom changes it, but often files it in a registry."""
    for decorator in nodes:
        if _is_followed(run, decorator, last_name(decorator, run.frame.scope)):
            _apply(run, decorator, value)


def _is_followed(run: Run, decorator: ir.Expr, name: str) -> bool:
    """Those of libraries mostly write documentation, and reading them would take most of the time."""
    if run.trace.whole_program:
        return True
    return any(type(statement) is ir.Function for statement in run.frame.scope.file.bindings.get(name, ()))


def _apply(run: Run, decorator: ir.Expr, value: Value) -> Value:
    callee = expressions.evaluate(run, decorator)
    return value if calls.site_of(callee) is None else calls.call(run, callee, Arguments([value], {}, run.frame.site))
