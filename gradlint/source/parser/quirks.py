"""Valid Python that libcst rejects, respelled with the same meaning and the same length."""

from __future__ import annotations

import re

from gradlint.source.lexer import DEPTH_CHANGE, tokens

# `(x): int = 1`, and a backslash with nothing before it on its line.
_QUIRK = re.compile(r"\n[ \t]*+(?P<whole>\([( ]*+(?P<target>[\w.\[\]]++)[) ]*\)(?=[ \t]*+:(?!=))|\\(?=\n))")


def for_libcst(text: str) -> str:
    found = {match.start("whole") - 1: match for match in _QUIRK.finditer("\n" + text)}
    if not found:
        return text
    pieces, done, depth, starts_statement = [], 0, 0, True
    for kind, start, _ in tokens(text):
        match = found.get(start) if starts_statement else None
        if match and match["whole"].count("(") == match["whole"].count(")"):
            pieces += [text[done:start], (match["target"] or "").ljust(len(match["whole"]))]
            done = start + len(match["whole"])
        depth += DEPTH_CHANGE.get(kind, 0)
        starts_statement = (kind == "newline" and not depth) or (kind == "continuation" and starts_statement)
    return "".join([*pieces, text[done:]])
