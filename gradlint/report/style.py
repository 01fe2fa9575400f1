"""Styled lines, and the only way from them to a terminal or HTML, so that text from users' code stays text."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from typing import Literal

Style = Literal["", "error", "note", "frame", "bold", "good", "warning"]
Line = list[tuple[Style, str]]

_ANSI = {"error": "1;31", "note": "1;36", "frame": "1;34", "bold": "1", "good": "32", "warning": "33"}
# Jupyter's variables follow its theme; the fallbacks can be read on white and on black.
_CSS = {
    "error": "font-weight:bold;color:var(--jp-error-color1,#e5484d)",
    "note": "font-weight:bold;color:var(--jp-info-color1,#0797b9)",
    "frame": "color:var(--jp-brand-color1,#3b82f6)",
    "bold": "font-weight:bold",
    "good": "color:var(--jp-success-color1,#30a46c)",
    "warning": "color:var(--jp-warn-color0,#d97706)",
}
# JupyterLab gives a <pre> in an output the font of prose, which would move the marks from under their code.
_BLOCK_CSS = "font-family:var(--jp-code-font-family,monospace);white-space:pre;overflow-x:auto;line-height:1.35"


def printable(text: str) -> str:
    """`text` with escapes for what would act on a terminal, reorder a line or break an encoder."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def width(text: str) -> int:
    """How many columns of a terminal the printable `text` takes."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def indented(texts: Iterable[str], columns: int = 2) -> list[Line]:
    return [[("", " " * columns + text.expandtabs(4))] for text in texts]


def to_terminal(lines: Iterable[Line], color: bool) -> str:
    def paint(style: Style, text: str) -> str:
        return f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if color and style and text else text

    return "".join("".join(paint(style, printable(text)) for style, text in line).rstrip() + "\n" for line in lines)


def to_html(lines: Iterable[Line]) -> str:
    from html import escape

    def paint(style: Style, text: str) -> str:
        return f'<span style="{_CSS[style]}">{text}</span>' if style and text else text

    body = "\n".join("".join(paint(style, escape(printable(text))) for style, text in line) for line in lines)
    # MathJax skips <pre>, so a `$` in the user's code stays a `$`.
    return f'<pre class="gradlint" style="{_BLOCK_CSS}">{body}</pre>'
