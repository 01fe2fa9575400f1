"""Valid Python that libcst rejects, respelled with the same meaning and the same length."""

from __future__ import annotations

import re

from gradlint.source.lexer import tokens

_BRACKETED_TARGET = re.compile(r"\n[ \t]*+(\(([\w.]++)\))[ \t]*+:(?!=)")


def for_libcst(text: str) -> str:
    """`(x): int = 1` loses its parentheses."""
    found = {match.start(1) - 1: match[2] for match in _BRACKETED_TARGET.finditer("\n" + text)}
    if not found:
        return text
    pieces, done, depth = [], 0, 0
    for token in tokens(text):
        if token.start in found and not depth:
            pieces += [text[done : token.start], found[token.start], "  "]
            done = token.start + len(found[token.start]) + 2
        depth += (token.kind == "open") - (token.kind == "close")
    return "".join([*pieces, text[done:]])
