"""The lowering works out positions itself. Python's own parser is the judge."""

import argparse
import ast
import dataclasses
import typing
from pathlib import Path

import pytest
from labelled_cases import CASES

from gradlint.source import ir
from gradlint.source.project import Project

AWKWARD = """\
x = (  # f(comment) [a].b
    ((f)) ("(", ')' ")", f"{g(1)!r:>{w.x}} {{h()}}", *a, k=(yield_), **b,
    ) . attr [ 1 : , ... ] \\
    (lambda q=p(), *r: q . s (r)))
größe = über.größe("é")[ñ] if not a.b else [c(d) for d in e.f if g[0]]
with (a.b() as c, d() as (e, f)): g.h()
match a.b:
    case C(x=[1, *rest]) | {"k": (v.w as z)} if t(z): u.v()
"""
KINDS = {ast.Call: ir.Call, ast.Attribute: ir.Attribute, ast.Subscript: ir.Subscript, ast.BinOp: ir.Binary}


def nodes(value):
    if isinstance(value, tuple):
        for item in value:
            yield from nodes(item)
    elif dataclasses.is_dataclass(value):
        yield value
        for field in dataclasses.fields(value):
            yield from nodes(getattr(value, field.name))


def check(path, contents):
    file = Project(contents).load(str(path))
    lines = file.source.text.split("\n")

    def column(line, offset):
        return len(lines[line - 1].encode()[:offset].decode()) + 1

    true = {
        (KINDS[type(n)], n.lineno, column(n.lineno, n.col_offset), n.end_lineno, column(n.end_lineno, n.end_col_offset))
        for n in ast.walk(ast.parse(file.source.text))
        if type(n) in KINDS
    }
    # The IR has a few nodes of its own, for what `match` binds.
    ours = [n for n in nodes(file.module.body) if type(n) in KINDS.values() and getattr(n, "index", 0) is not ir.OPAQUE]
    places = [(type(node), file.source.locate(node.start, node.end)) for node in ours]
    found = {(kind, at.line, at.column, at.end_line, at.end_column) for kind, at in places}
    assert found <= true
    return len(found)


def test_awkward_layout():
    assert check("/awkward.py", {"/awkward.py": AWKWARD.encode()}) >= 20


@pytest.mark.parametrize("module", [argparse, dataclasses, typing])
def test_the_standard_library(module):
    assert check(Path(module.__file__), {}) > 300


def test_the_fixtures():
    assert sum(check(path, {}) for path in CASES.glob("*/broken/*.py")) > 3000
