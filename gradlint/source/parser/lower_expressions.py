"""libcst expressions to the IR, in one hand-written walk that also works out positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from sys import intern
from typing import Any, Literal

import libcst as cst

from gradlint.source import ir
from gradlint.source.parser.cursor import Cursor

OPERATORS = {
    "Add": "+", "Subtract": "-", "Multiply": "*", "Divide": "/", "FloorDivide": "//", "Modulo": "%", "Power": "**",
    "MatrixMultiply": "@", "LeftShift": "<<", "RightShift": ">>", "BitOr": "|", "BitAnd": "&", "BitXor": "^",
    "Plus": "+", "Minus": "-", "BitInvert": "~", "Not": "not", "And": "and", "Or": "or",
    "Equal": "==", "NotEqual": "!=", "LessThan": "<", "LessThanEqual": "<=", "GreaterThan": ">",
    "GreaterThanEqual": ">=", "In": "in", "NotIn": "not in", "Is": "is", "IsNot": "is not",
}  # fmt: skip
_KEYWORDS: dict[str, ir.Expr] = {"None": ir.NONE, "True": ir.Const(True), "False": ir.Const(False)}
_LONGEST_STRING = 200  # longer ones are prose, not keys


class ExpressionLowering(Cursor):
    """Each `_<NodeType>` method lowers one kind of node, and leaves its offset in `start`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.start = 0
        self.words: set[str] = set()
        self.imported_as: dict[str, str] = {}  # after `from a import b as c`, the word for `c` is `b`
        self.yields = False
        self._names = dict(_KEYWORDS)
        self._methods: dict[type, Callable[[Any], ir.Expr]] = {}

    def expression(self, node: Any) -> ir.Expr:
        method = self._methods.get(type(node))
        if method is None:
            method = self._methods[type(node)] = getattr(self, "_" + type(node).__name__)
        if not node.lpar:
            return method(node)
        start = self.take("(")
        for _ in node.lpar[1:]:
            self.take("(")
        lowered = method(node)
        for _ in node.rpar:
            self.take(")")
        self.start = start
        return lowered

    def skip(self, node: cst.BaseExpression) -> None:
        """Walk past an annotation, whose words say nothing about what the code does."""
        words, self.words = self.words, set()
        self.expression(node)
        self.words = words

    def word(self, name: cst.Name) -> str:
        value = intern(name.value)
        self.take(value)
        self.words.add(value)
        return value

    def _Name(self, node: cst.Name) -> ir.Expr:
        value = node.value
        self.start = self.take(value)
        lowered = self._names.get(value)
        if lowered is None:
            lowered = self._names[value] = ir.Name(intern(value))
        self.words.add(intern(self.imported_as.get(value, value)))
        return lowered

    def _Attribute(self, node: cst.Attribute) -> ir.Expr:
        value = self.expression(node.value)
        name = self.word(node.attr)
        return ir.Attribute(self.start, self.at, value, name)

    def _Call(self, node: cst.Call) -> ir.Expr:
        callee = self.expression(node.func)
        start = self.start
        self.take("(")
        args, keywords = self.arguments(node.args)
        self.take(")")
        self.start = start
        return ir.Call(start, self.at, callee, args, keywords)

    def arguments(self, nodes: Sequence[cst.Arg]) -> tuple[tuple[ir.Expr, ...], tuple[tuple[str | None, ir.Expr], ...]]:
        args: list[ir.Expr] = []
        keywords: list[tuple[str | None, ir.Expr]] = []
        for arg in nodes:
            if arg.keyword is not None:
                keywords.append((self.word(arg.keyword), self.expression(arg.value)))
            elif arg.star == "**":
                keywords.append((None, self.expression(arg.value)))
            elif arg.star == "*":
                args.append(ir.Starred(self.expression(arg.value)))
            else:
                args.append(self.expression(arg.value))
        return tuple(args), tuple(keywords)

    def _Subscript(self, node: cst.Subscript) -> ir.Expr:
        value = self.expression(node.value)
        start = self.start
        self.take("[")
        items = [self._index(element.slice) for element in node.slice]
        self.take("]")
        self.start = start
        return ir.Subscript(start, self.at, value, items[0] if len(items) == 1 else ir.Display("tuple", tuple(items)))

    def _index(self, node: Any) -> ir.Expr:
        if type(node) is cst.Index:
            return self.expression(node.value)
        return ir.Slice((self.optional(node.lower), self.optional(node.upper), self.optional(node.step)))

    def optional(self, node: cst.BaseExpression | None) -> ir.Expr:
        return ir.NONE if node is None else self.expression(node)

    def _Integer(self, node: cst.Integer) -> ir.Expr:
        self.start = self.take(node.value)
        try:
            return ir.Const(int(node.value, 0))
        except ValueError:
            return ir.OPAQUE

    def _Float(self, node: cst.Float) -> ir.Expr:
        self.start = self.take(node.value)
        return ir.Const(float(node.value))

    def _Imaginary(self, node: cst.Imaginary) -> ir.Expr:
        self.start = self.take(node.value)
        return ir.OPAQUE

    def _Ellipsis(self, node: cst.Ellipsis) -> ir.Expr:
        self.start = self.take("...")
        return ir.Const(...)

    def _SimpleString(self, node: cst.SimpleString) -> ir.Expr:
        value = node.value
        self.start = self.take(value)
        if len(value) > _LONGEST_STRING:
            return ir.OPAQUE
        return ir.Const(node.raw_value)

    def _ConcatenatedString(self, node: cst.ConcatenatedString) -> ir.Expr:
        left = self.expression(node.left)
        start = self.start
        right = self.expression(node.right)
        self.start = start
        return ir.Text((left, right))

    def _FormattedString(self, node: Any) -> ir.Expr:
        start = self.take(node.start)
        parts = self._string_parts(node.parts)
        self.take(node.end)
        self.start = start
        return ir.Text(tuple(parts))

    _TemplatedString = _FormattedString

    def _string_parts(self, nodes: Sequence[Any]) -> list[ir.Expr]:
        parts: list[ir.Expr] = []
        for part in nodes:
            if not hasattr(part, "expression"):
                self.take(part.value)
                parts.append(ir.Const(part.value))
                continue
            self.take("{")
            parts.append(self.expression(part.expression))
            if part.conversion:
                self.take("!" + part.conversion)
            if part.format_spec is not None:
                self.take(":")
                self._string_parts(part.format_spec)
            if part.conversion or part.format_spec or part.equal:
                parts.append(ir.OPAQUE)
            self.take("}")
        return parts

    def _BinaryOperation(self, node: cst.BinaryOperation | cst.BooleanOperation) -> ir.Expr:
        left = self.expression(node.left)
        start = self.start
        operator = OPERATORS[type(node.operator).__name__]
        self.take(operator)
        right = self.expression(node.right)
        self.start = start
        if operator in ("and", "or"):
            return ir.Logical(operator, left, right)
        return ir.Binary(start, self.at, operator, left, right)

    _BooleanOperation = _BinaryOperation

    def _UnaryOperation(self, node: cst.UnaryOperation) -> ir.Expr:
        operator = OPERATORS[type(node.operator).__name__]
        start = self.take(operator)
        operand = self.expression(node.expression)
        self.start = start
        if operator == "-" and type(operand) is ir.Const and isinstance(operand.value, int | float):
            return ir.Const(-operand.value)
        return ir.Unary(start, self.at, operator, operand)

    def _Comparison(self, node: cst.Comparison) -> ir.Expr:
        left = self.expression(node.left)
        start = self.start
        result: ir.Expr | None = None
        for target in node.comparisons:
            operator = OPERATORS[type(target.operator).__name__]
            for token in operator.split():
                self.take(token)
            right = self.expression(target.comparator)
            link = ir.Compare(start, self.at, operator, left, right)
            result, left = link if result is None else ir.Logical("and", result, link), right
        self.start = start
        return result or left

    def _IfExp(self, node: cst.IfExp) -> ir.Expr:
        then = self.expression(node.body)
        start = self.start
        self.take("if")
        test = self.expression(node.test)
        self.take("else")
        otherwise = self.expression(node.orelse)
        self.start = start
        return ir.Conditional(test, then, otherwise)

    def _elements(self, nodes: Sequence[cst.BaseElement]) -> tuple[ir.Expr, ...]:
        return tuple([self.expression(node if type(node) is cst.StarredElement else node.value) for node in nodes])

    def _StarredElement(self, node: cst.StarredElement) -> ir.Expr:
        start = self.take("*")
        value = self.expression(node.value)
        self.start = start
        return ir.Starred(value)

    def _Tuple(self, node: cst.Tuple) -> ir.Expr:
        first = self._elements(node.elements[:1])
        start = self.start
        rest = self._elements(node.elements[1:])
        self.start = start
        return ir.Display("tuple", first + rest)

    def _display(self, kind: Literal["list", "set"], brackets: str, nodes: Sequence[cst.BaseElement]) -> ir.Expr:
        start = self.take(brackets[0])
        items = self._elements(nodes)
        self.take(brackets[1])
        self.start = start
        return ir.Display(kind, items)

    def _List(self, node: cst.List) -> ir.Expr:
        return self._display("list", "[]", node.elements)

    def _Set(self, node: cst.Set) -> ir.Expr:
        return self._display("set", "{}", node.elements)

    def _Dict(self, node: cst.Dict) -> ir.Expr:
        start = self.take("{")
        pairs = [
            (self.expression(item.key) if type(item) is cst.DictElement else None, self.expression(item.value))
            for item in node.elements
        ]
        self.take("}")
        self.start = start
        return ir.DictDisplay(tuple(pairs))

    def _comprehension(self, kind: Literal["list", "set", "dict", "iterator"], brackets: str, node: Any) -> ir.Expr:
        start = self.take(brackets[0]) if brackets else None
        element: ir.Expr
        if hasattr(node, "elt"):
            element = self.expression(node.elt)
        elif hasattr(node, "key"):
            element = ir.Display("tuple", (self.expression(node.key), self.expression(node.value)))
        else:
            element = ir.Starred(self.expression(node.value))
        start = self.start if start is None else start
        clauses = []
        clause = node.for_in
        while clause is not None:
            if clause.asynchronous:
                self.take("async")
            self.take("for")
            target = self.expression(clause.target)
            self.take("in")
            source = self.expression(clause.iter)
            tests = []
            for test in clause.ifs:
                self.take("if")
                tests.append(self.expression(test.test))
            clauses.append(ir.Clause(target, source, tuple(tests)))
            clause = clause.inner_for_in
        if brackets:
            self.take(brackets[1])
        self.start = start
        return ir.Comprehension(start, self.at, kind, element, tuple(clauses))

    def _ListComp(self, node: cst.ListComp) -> ir.Expr:
        return self._comprehension("list", "[]", node)

    def _SetComp(self, node: cst.SetComp) -> ir.Expr:
        return self._comprehension("set", "{}", node)

    def _DictComp(self, node: cst.DictComp) -> ir.Expr:
        return self._comprehension("dict", "{}", node)

    _StarredDictComp = _DictComp

    def _GeneratorExp(self, node: cst.GeneratorExp) -> ir.Expr:
        return self._comprehension("iterator", "", node)

    def _NamedExpr(self, node: cst.NamedExpr) -> ir.Expr:
        target = self.expression(node.target)
        start = self.start
        value = self.expression(node.value)
        self.start = start
        return ir.Walrus(target, value)

    def _Await(self, node: cst.Await) -> ir.Expr:
        start = self.take("await")
        value = self.expression(node.expression)
        self.start = start
        return value

    def _Yield(self, node: cst.Yield) -> ir.Expr:
        start = self.take("yield")
        self.yields = True
        if isinstance(node.value, cst.From):
            self.take("from")
            lowered = ir.Yield(self.expression(node.value.item), True)
        else:
            lowered = ir.Yield(self.optional(node.value), False)
        self.start = start
        return lowered

    def _Lambda(self, node: cst.Lambda) -> ir.Expr:
        start = self.take("lambda")
        parameters = self.parameters(node.params)
        outside, self.words = self.words, set()
        value = self.expression(node.body)
        body = (ir.Return(self.start, self.at, value),)
        words, self.words = frozenset(self.words), outside
        outside |= words
        self.start = start
        return ir.Lambda(ir.Function(start, self.at, "<lambda>", parameters, body, (), words, (), False))

    def parameters(self, node: cst.Parameters) -> tuple[ir.Param, ...]:
        lowered = [self._parameter(param, "positional") for param in (*node.posonly_params, *node.params)]
        if isinstance(node.star_arg, cst.Param):
            lowered.append(self._parameter(node.star_arg, "*"))
        lowered += [self._parameter(param, "keyword") for param in node.kwonly_params]
        if node.star_kwarg is not None:
            lowered.append(self._parameter(node.star_kwarg, "**"))
        return tuple(lowered)

    def _parameter(self, node: cst.Param, kind: Literal["positional", "keyword", "*", "**"]) -> ir.Param:
        self.take(node.name.value)
        if node.annotation is not None:
            self.skip(node.annotation.annotation)
        default = None if node.default is None else self.expression(node.default)
        return ir.Param(intern(node.name.value), kind, default)
