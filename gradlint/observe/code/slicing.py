"""Def-use over the user's source: which escapes from torch a Python number or an array was computed from."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gradlint.observe.code.frames import CallSite
from gradlint.observe.code.syntax import Function, ParsedFile, Syntax, callee, container, within
from gradlint.record.facts import NUMPY, TORCH

_NOT_VALUES = TORCH["descriptions"] | {"isinstance", "len", "range", "type"}
_FILLERS = {"append", "extend", "insert", "add", "update", "setdefault", "appendleft", "fill"}
_Part = int | str | None  # the item of a tuple, or the key of a dict, that is wanted


def is_legacy_constructor(node: ast.AST | None) -> bool:
    """`torch.FloatTensor(...)` and its kin, whose results no mode or patch can see."""
    return isinstance(node, ast.Call) and callee(node).endswith("Tensor") and callee(node) != "Tensor"


@dataclass(frozen=True)
class _Want:
    file: ParsedFile
    node: ast.AST
    candidates: frozenset[CallSite]
    part: _Part = None
    needs_constructor: bool = False


class Slicer:
    """One backward slice, from the expression at `entry`."""

    def __init__(self, syntax: Syntax, entry: CallSite, escapes: Iterable[CallSite], tensors: set[ast.AST]) -> None:
        self.syntax = syntax
        self.entry = entry
        self.tensors = tensors  # expressions known to give tensors, which lineage follows better than we can
        self.escapes = frozenset(escapes)
        self.at: dict[ast.AST | None, list[tuple[CallSite, int]]] = defaultdict(list)
        for site in self.escapes:
            for depth, call in enumerate(site.calls):
                self.at[syntax.node(call)].append((site, depth))
        names = {call.filename for site in (entry, *self.escapes) for call in site.calls}
        self.files = [syntax.file(name) for name in sorted(names)]

    def find(self, starts: Iterable[ast.AST], *, through_constructor: bool = False) -> set[CallSite]:
        file = self.syntax.file(self.entry.calls[0].filename)
        pending = [_Want(file, node, self.escapes, None, through_constructor) for node in starts]
        seen: set[_Want] = set()
        found: set[CallSite] = set()
        while pending and len(seen) < 5000:
            want = pending.pop()
            if want in seen or (want.node in self.tensors and not want.needs_constructor):
                continue
            seen.add(want)
            if want.needs_constructor and is_legacy_constructor(want.node):
                want = replace(want, needs_constructor=False)
            here = [(site, depth) for site, depth in self.at.get(want.node, ()) if site in want.candidates]
            if not want.needs_constructor:
                found.update(site for site, depth in here if depth == 0)
            pending += self._returns(want, [(site, depth) for site, depth in here if depth])
            if not any(depth == 0 for _, depth in here) or isinstance(want.node, ast.Call):
                pending += self._sources(want)
        return found

    def _returns(self, want: _Want, inside: list[tuple[CallSite, int]]) -> Iterator[_Want]:
        """Into the functions that this call ran when something escaped."""
        for site, depth in inside:
            call = site.calls[depth - 1]
            scope, file = self.syntax.scope(call), self.syntax.file(call.filename)
            if call.code.co_name == "<lambda>" and (node := self.syntax.node(call)):
                body = next((n.body for n in file.ancestors(node) if isinstance(n, ast.Lambda)), node)
                yield replace(want, file=file, node=body, candidates=frozenset({site}))
            elif isinstance(scope, Function) and not call.code.co_name.startswith("<"):
                for end in within(scope):
                    if isinstance(end, ast.Return | ast.Yield) and end.value is not None:
                        yield replace(want, file=file, node=end.value, candidates=frozenset({site}))

    def _sources(self, want: _Want) -> Iterator[_Want]:
        node = want.node
        whole = replace(want, part=None)
        match node:
            case ast.Name():
                yield from self._definitions(want, node.id)
            case ast.Attribute() if node.attr in _NOT_VALUES:
                return
            case ast.Attribute():
                for file in self.files:
                    for store in ast.walk(file.tree):
                        yield from self._stored(replace(want, file=file), store, ast.Attribute, node.attr)
                if not (isinstance(node.value, ast.Name) and node.value.id == "self"):
                    yield replace(whole, node=node.value)
            case ast.Subscript(slice=ast.Constant(value=int() | str() as key)):
                yield replace(want, node=node.value, part=key)
            case ast.Subscript():
                yield replace(whole, node=node.value)
            case ast.Tuple() if isinstance(want.part, int) and -len(node.elts) <= want.part < len(node.elts):
                yield replace(whole, node=node.elts[want.part])
            case ast.Dict():
                for key_node, value in zip(node.keys, node.values, strict=True):
                    if want.part is None or not isinstance(key_node, ast.Constant) or key_node.value == want.part:
                        yield replace(whole, node=value)
            case ast.IfExp():
                yield from (replace(want, node=branch) for branch in (node.body, node.orelse))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                yield replace(whole, node=node.elt)
            case ast.Call() if callee(node) in _NOT_VALUES | NUMPY["shape_only"]:
                return
            case ast.Call():
                receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
                for part in (*receiver, *node.args, *(keyword.value for keyword in node.keywords)):
                    yield replace(whole, node=part)
            case ast.JoinedStr() | ast.Lambda():
                return
            case _:
                yield from (replace(whole, node=n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))

    def _definitions(self, want: _Want, name: str) -> Iterator[_Want]:
        scope = want.file.scope(want.node)
        while True:
            found = [source for node in within(scope) for source in self._stored(want, node, ast.Name, name)]
            yield from found
            if isinstance(scope, ast.Module):
                return
            parameters = [arg.arg for arg in (*scope.args.posonlyargs, *scope.args.args)]
            if name in (*parameters, *(arg.arg for arg in scope.args.kwonlyargs)):
                yield from self._arguments(want, scope, parameters, name)
                return
            if found:
                return
            scope = want.file.scope(scope)

    def _arguments(self, want: _Want, function: Function, parameters: list[str], name: str) -> Iterator[_Want]:
        """Out to the call that is running `function`."""
        for inner, outer in zip(self.entry.calls, self.entry.calls[1:], strict=False):
            call = self.syntax.node(outer)
            if self.syntax.scope(inner) is not function or not isinstance(call, ast.Call):
                continue
            passed = dict(zip((p for p in parameters if p not in ("self", "cls")), call.args, strict=False))
            passed |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
            if name in passed:
                yield replace(want, file=self.syntax.file(outer.filename), node=passed[name])

    def _stored(self, want: _Want, node: ast.AST, kind: type[ast.expr], name: str) -> Iterator[_Want]:
        """What `node` puts into the variable or attribute `name`."""

        def is_it(target: ast.expr) -> bool:
            return isinstance(target, kind) and callee(target) == name

        def assigned(target: ast.expr, value: ast.expr) -> Iterator[_Want]:
            match target:
                case ast.Tuple() | ast.List():
                    for index, item in enumerate(target.elts):
                        if any(is_it(part) for part in ast.walk(item) if isinstance(part, ast.expr)):
                            yield replace(want, node=value, part=index)
                case ast.Subscript() if is_it(container(target)):
                    key = target.slice
                    if not isinstance(want.part, str) or not isinstance(key, ast.Constant) or key.value == want.part:
                        yield replace(want, node=value, part=None)
                case _ if is_it(target):
                    yield replace(want, node=value)

        match node:
            case ast.Assign():
                for target in node.targets:
                    yield from assigned(target, node.value)
            case ast.AugAssign() if node in self.tensors and not want.needs_constructor:
                return
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
                yield from assigned(node.target, node.value)
            case ast.For() | ast.comprehension():
                yield from (replace(found, part=None) for found in assigned(node.target, node.iter))
            case ast.Call() if any(is_it(container(filled)) for filled in _filled_by(node)):
                for part in (*node.args, *(keyword.value for keyword in node.keywords)):
                    yield replace(want, node=part, part=None)


def _filled_by(call: ast.Call) -> Iterator[ast.expr]:
    """The containers and arrays that a call writes its arguments into."""
    yield from (keyword.value for keyword in call.keywords if keyword.arg in NUMPY["output_keywords"])
    if isinstance(call.func, ast.Attribute) and call.func.attr in _FILLERS:
        yield call.func.value
    elif callee(call) in NUMPY["fill_their_first"]:
        yield from call.args[:1]
