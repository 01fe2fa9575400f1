"""Tokens, for what needs less than a tree.

`tokenize` will not do: it stops at broken code and at syntax newer than the running Python, and it splits f-strings
differently from 3.12 on, which would change fingerprints.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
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
    spans: list[tuple[int, int]] = []
    if opening:
        _string_end(text, opening, spans)
    for start, end in spans:
        depth = 0
        for token in tokens(text, start):
            if token.start >= end:
                break
            depth += (token.kind == "open") - (token.kind == "close")
            yield token
        yield from [Token("close", end, end)] * depth


def _is_template(prefix: str) -> bool:
    """Whether a string with this prefix holds code."""
    return any(letter in "ftFT" for letter in prefix)


def _string_end(text: str, opening: re.Match[str], spans: list[tuple[int, int]] | None = None) -> int:
    """Where the string ends. `spans` collects where the code of each of its own fields starts and ends."""
    if not _is_template(opening["prefix"]):
        return _plain_end(text, opening)
    # Each entry is a quote (in a string's text), ":" (in a format spec) or "{" and "(" (in a field's code).
    stack, at = [opening["quote"]], opening.end()
    field: tuple[int, int] | None = None  # the outermost open one: its start, and its place in the stack
    while stack:
        if field and (len(stack) <= field[1] or stack[field[1]] == ":"):
            if spans is not None:
                spans.append((field[0], at))
            field = None
        in_code = stack[-1] in "{("
        match = (_TOKEN if in_code else _IN_TEMPLATE).search(text, at)
        if match is None or len(stack) > _DEEPEST:
            if field and spans is not None:
                spans.append((field[0], len(text)))
            return len(text)
        at, piece = match.end(), match[0]
        if in_code:
            if match.lastgroup == "string" and _is_template(match["prefix"]):
                stack.append(match["quote"])
            elif match.lastgroup == "string":
                at = _plain_end(text, match)
            elif match.lastgroup == "open":
                stack.append("(")
            elif match.lastgroup == "close":
                stack.pop()
            elif piece == ":" and stack[-1] == "{":
                stack[-1] = ":"
        elif piece == "{" or (piece == "{{" and stack[-1] == ":"):
            field = field or (match.start(), len(stack))
            stack.append("{")
            at = match.start() + 1
        elif stack[-1] == ":":
            if piece == "}":
                stack.pop()
        elif piece.startswith(stack[-1]):
            at = match.start() + len(stack.pop())
        elif piece == "\n" and len(stack[-1]) == 1:
            return match.start()
    return at


def _plain_end(text: str, opening: re.Match[str]) -> int:
    body = _BODY[opening["quote"]].match(text, opening.end())
    return body.end() if body else opening.end()
