"""How deep a file may be. libcst's parser recurses in native code, and too deep a tree is a segfault."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gradlint.source.lexer import DEPTH_CHANGE, Token, fields, tokens

MOST_BRACKETS = 200  # Python's own limit
MOST_OPERATORS = 2500
MOST_BRANCHES = 1000
_PLAIN_OPERATORS = 1000
_PLAIN_BRANCHES = 250

_PROSE = re.compile(
    r"""(\#[^\n]*+
      | '''(?:[^\\']++|\\.|'(?!''))*+''' | \"\"\"(?:[^\\"]++|\\.|"(?!""))*+\"\"\"
      | '(?:[^\\'\n]++|\\.)*+'? | "(?:[^\\"\n]++|\\.)*+"?)""",
    re.VERBOSE | re.DOTALL,
)
_ROUND = bytes.maketrans(b"[{]}", b"(())")
_COMMAS = bytes.maketrans(b"()", b",,")
_INNERMOST = re.compile(rb"\([^()]*+\)")
_TABLE_LEVELS = 20
_KEYWORDS = {"and", "or", "not", "if", "for", "lambda", "await", "yield", "as"}


def too_deep(text: str) -> tuple[int, str] | None:
    """The offset at which `text` passes a limit of nesting, and which limit."""
    return _deep_branches(text) or _deep_expression(text)


def plainly_shallow(text: str) -> bool:
    """True of nearly every real file, and found at the speed of `re`: no statement comes near a limit."""
    if text.count("elif") > _PLAIN_BRANCHES:
        return False
    parts = _PROSE.split(text)
    for index in [index for index in range(1, len(parts), 2) if len(parts[index]) > MOST_BRACKETS]:
        if parts[index - 1][-2:].lower().rstrip("r").endswith(("f", "t")):
            literal = parts[index]
            if len(literal) > _PLAIN_OPERATORS or sum(map(literal.count, "([{")) > MOST_BRACKETS:
                return False
    code = "s".join(parts[::2]).replace("\\\n", "").encode("utf-8", "replace").translate(_ROUND, b" \t")
    lines = code.split()
    depth = size = brackets = first = 0
    for stop, line in enumerate(lines, 1):
        opened = line.count(40)
        depth, size, brackets = depth + opened - line.count(41), size + len(line), brackets + opened
        if depth <= 0 or stop == len(lines):
            if (size > _PLAIN_OPERATORS or brackets > MOST_BRACKETS) and not _only_wide(b"".join(lines[first:stop])):
                return False
            depth, size, brackets, first = 0, 0, 0, stop
    return True


def _only_wide(statement: bytes) -> bool:
    """Whether a long statement is a table: few levels of brackets, and short items in each."""
    # A way down the tree crosses one item at each level, and one more for each keyword that has commas of its own.
    crossed, longest = statement.count(b"lambda") + statement.count(b"for"), 0
    for _ in range(_TABLE_LEVELS):
        crossed, longest = crossed + 1, max(longest, *map(len, statement.translate(_COMMAS).split(b",")))
        if b"(" not in statement:
            return crossed * longest <= _PLAIN_OPERATORS
        statement = _INNERMOST.sub(b"_", statement)
    return False


def _deep_branches(text: str) -> tuple[int, str] | None:
    if text.count("elif") <= MOST_BRANCHES:
        return None
    chains: list[int] = []  # the indent of each `elif` that the current line lies behind
    depth, line_start = 0, 0
    for kind, start, end in tokens(text):
        depth = max(depth + DEPTH_CHANGE.get(kind, 0), 0)
        if kind == "newline" and not depth:
            line_start = end
        elif line_start >= 0 and kind != "comment":
            indent, word, line_start = start - line_start, text[start:end], -1
            ended = indent + 1 if word in ("elif", "else") else indent  # those carry on the chain at their own indent
            while chains and chains[-1] >= ended:
                chains.pop()
            if word == "elif":
                chains.append(indent)
                if len(chains) > MOST_BRANCHES:
                    return start, f"more than {MOST_BRANCHES:,} `elif` branches in one chain"
    return None


@dataclass
class _Level:
    """An upper bound for the height of the tree inside one pair of brackets."""

    finished: int = 0  # of the items before the last comma
    operators: int = 0  # in this item
    operand: int = 0  # of the operand that is being read: each `.name`, call and index adds one
    tallest: int = 0  # of this item's operands
    headers: int = 0  # each `lambda` before its `:` and `for` before its `in`, where a comma does not end the item

    @property
    def height(self) -> int:
        return max(self.finished, self.operators + max(self.tallest, self.operand))

    def add_operator(self) -> None:
        self.operators, self.tallest, self.operand = self.operators + 1, max(self.tallest, self.operand), 0

    def read(self, text: str, last: Token, token: Token) -> None:
        """Takes in a token that is no bracket, and does not end the item."""
        piece = text[token.start : token.end]
        if piece == "." or token.kind == last.kind == "string":
            self.operand += 1
        elif piece in (":", "in"):
            self.headers = max(self.headers - 1, 0)
        elif piece in _KEYWORDS or (
            token.kind == "operator" and piece not in ",=" and not _is_doubled(text, last, token)
        ):
            self.add_operator()
            if piece in ("lambda", "for"):
                self.headers += 1


def _deep_expression(text: str) -> tuple[int, str] | None:
    levels = [_Level()]
    last = Token("newline", 0, 0)
    for token in _code_tokens(text):
        kind, start, end = token
        if kind == "newline" and len(levels) > 1:
            continue
        if kind == "open":
            levels.append(_Level())
        elif kind == "close" and len(levels) > 1:
            inner = levels.pop().height
            levels[-1].operand = max(levels[-1].operand, inner) + 1
        elif kind == "newline":
            levels[-1] = _Level()
        elif text[start:end] in (",", ";") and not levels[-1].headers:
            levels[-1] = _Level(finished=levels[-1].height)
        else:
            levels[-1].read(text, last, token)
        if len(levels) > MOST_BRACKETS + 1:
            return start, f"brackets are nested more than {MOST_BRACKETS} deep"
        if levels[-1].height > MOST_OPERATORS:
            return start, f"an expression chains more than {MOST_OPERATORS:,} operators, calls or strings"
        last = token
    return None


def _code_tokens(text: str) -> Iterator[Token]:
    """The tokens without comments and continuations. After an f-string come its fields, as code in brackets."""
    readers = [tokens(text)]
    while readers:
        token = next(readers[-1], None)
        if token is None:
            readers.pop()
        elif token.kind not in ("comment", "continuation"):
            yield token
            if token.kind == "string" and "{" in text[token.start : token.end]:
                readers.append(fields(text, token))


def _is_doubled(text: str, last: Token, token: Token) -> bool:
    return last.end == token.start and text[last.start : token.end] in ("**", "//", "<<", ">>")
