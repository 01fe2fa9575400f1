"""Tokens, for what needs less than a tree.

`tokenize` will not do: it stops at broken code and at syntax newer than the running Python, and it splits f-strings
differently from 3.12 on, which would change fingerprints.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<string>(?P<prefix>[rbuftRBUFT]{0,2})(?P<quote>'''|\"\"\"|'|"))
      | (?P<number>(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d+)?\w*)
      | (?P<word>\w+)
      | (?P<open>[(\[{]) | (?P<close>[)\]}])
      | (?P<newline>\n) | (?P<continuation>\\\n)
      | (?P<operator>\S)""",
    re.VERBOSE,
)
_BODY = {
    quote: re.compile(body, re.DOTALL)
    for mark in "'\""
    for quote, body in (
        (mark, rf"(?:[^\\\n{mark}]++|\\.)*+{mark}?"),
        (mark * 3, rf"(?:[^\\{mark}]++|\\.|{mark}(?!{mark * 2}))*+(?:{mark * 3})?"),
    )
}
_IN_TEMPLATE = re.compile(r"""\\[^{}]|\{\{?|\}|'''|\"\"\"|['"\n]""", re.DOTALL)
DEPTH_CHANGE = {"open": 1, "close": -1}  # of brackets, by the kind of token
_DEEPEST = 500  # past any nesting that Python takes; each level of an f-string reads all that it holds again


class Token(NamedTuple):
    kind: str  # the name of a group of _TOKEN
    start: int
    end: int


def tokens(text: str, start: int = 0) -> Iterator[Token]:
    """Every token from `start` on, whatever the text. A string is one token, with all that is nested in it."""
    while match := _TOKEN.search(text, start):
        kind = match.lastgroup or ""
        start = _string_end(text, match) if kind == "string" else match.end()
        yield Token(kind, match.start(), start)


def fields(text: str, string: Token) -> Iterator[Token]:
    """The tokens of the code in an f-string or a t-string, each field in its braces. Another string has none."""
    opening = _TOKEN.match(text, string.start)
    if opening is None or not _is_template(opening["prefix"]):
        return
    for start, end in _Template(text, opening).fields:
        depth = 0
        for token in tokens(text, start):
            if token.start >= end:
                break
            depth += DEPTH_CHANGE.get(token.kind, 0)
            yield token
        yield from repeat(Token("close", end, end), depth)


def _is_template(prefix: str) -> bool:
    """Whether a string with this prefix holds code."""
    return any(letter in "ftFT" for letter in prefix)


def _string_end(text: str, opening: re.Match[str]) -> int:
    return _Template(text, opening).end if _is_template(opening["prefix"]) else _plain_end(text, opening)


class _Template:
    """An f-string or a t-string, read to its `end`. `fields` holds the span of the code in each of its own fields."""

    def __init__(self, text: str, opening: re.Match[str]) -> None:
        self.end = opening.end()
        self.fields: list[tuple[int, int]] = []
        # Each entry is a quote (in a string's text), ":" (in a format spec) or "{" and "(" (in a field's code).
        self._stack = [opening["quote"]]
        self._field: tuple[int, int] | None = None  # the outermost open one: its start, and its place in the stack
        while self._stack:
            if self._field_has_ended():
                self._close_field()
            in_code = self._stack[-1] in "{("
            match = (_TOKEN if in_code else _IN_TEMPLATE).search(text, self.end)
            if match is None or len(self._stack) > _DEEPEST:
                self.end = len(text)
                self._close_field()
                return
            self.end = match.end()
            if in_code:
                self._read_code(text, match)
            else:
                self._read_text(match)

    def _field_has_ended(self) -> bool:
        if self._field is None:
            return False
        _, depth = self._field
        return len(self._stack) <= depth or self._stack[depth] == ":"

    def _close_field(self) -> None:
        if self._field is not None:
            self.fields.append((self._field[0], self.end))
            self._field = None

    def _read_code(self, text: str, match: re.Match[str]) -> None:
        if match.lastgroup == "string" and _is_template(match["prefix"]):
            self._stack.append(match["quote"])
        elif match.lastgroup == "string":
            self.end = _plain_end(text, match)
        elif match.lastgroup == "open":
            self._stack.append("(")
        elif match.lastgroup == "close":
            self._stack.pop()
        elif match[0] == ":" and self._stack[-1] == "{":
            self._stack[-1] = ":"

    def _read_text(self, match: re.Match[str]) -> None:
        piece, inside = match[0], self._stack[-1]
        if piece == "{" or (piece == "{{" and inside == ":"):
            self._field = self._field or (match.start(), len(self._stack))
            self._stack.append("{")
            self.end = match.start() + 1
        elif inside == ":":
            if piece == "}":
                self._stack.pop()
        elif piece.startswith(inside):
            self.end = match.start() + len(self._stack.pop())
        elif piece == "\n" and len(inside) == 1:  # the string was never closed
            self.end = match.start()
            self._stack.clear()


def _plain_end(text: str, opening: re.Match[str]) -> int:
    body = _BODY[opening["quote"]].match(text, opening.end())
    return body.end() if body else opening.end()
