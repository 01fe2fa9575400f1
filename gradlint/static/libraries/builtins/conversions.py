"""The built-in functions that compute or convert a value, and those that do nothing to a graph."""

from __future__ import annotations

from gradlint.record.cut_kinds import CutKind
from gradlint.static import graph
from gradlint.static.libraries import effects
from gradlint.static.libraries.registry import BaseClass, Handler, Library
from gradlint.static.libraries.torch import tensors
from gradlint.static.python import branches, iteration
from gradlint.static.python.values import NONE, Arguments, Constant, Unknown, Value, verdict
from gradlint.static.run import Run
from gradlint.static.values import Op


def _number(name: str) -> Handler:
    def convert(run: Run, call: Arguments) -> Value:
        first = call.get(0)
        if type(first) is Constant:
            return first if type(first.value).__name__ == name else Unknown()
        return tensors.leave_torch(run, CutKind.NUMBER, f"{name}()", call)

    return convert


def _arithmetic(run: Run, call: Arguments) -> Value:
    nodes = graph.operands(run, call.args)
    return graph.derive(run, Op.OTHER, nodes, call.site, nodes[0].kind) if nodes else Unknown()


def _str(run: Run, call: Arguments) -> Value:
    first = call.get(0)
    return Constant(str(first.value)) if type(first) is Constant else Unknown()


_CALLS: dict[str, Handler] = {
    "builtins.abs": _arithmetic,
    "builtins.bool": lambda run, call: verdict(branches.truth(run, call.get(0))),
    "builtins.dict": iteration.new_dict,
    "builtins.float": _number("float"),
    "builtins.int": _number("int"),
    "builtins.open().*": effects.only_looks,
    "builtins.pow": _arithmetic,
    "builtins.print": lambda run, call: NONE,
    "builtins.round": _arithmetic,
    "builtins.str": _str,
    "builtins.*": effects.only_looks,
}

LIBRARIES = [Library(("builtins",), _CALLS, {"object": BaseClass()})]
