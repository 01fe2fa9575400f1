"""Text to a libcst tree."""

from __future__ import annotations

import libcst

from gradlint.finding import Location
from gradlint.source.text import Source, Unreadable


def parse(source: Source) -> libcst.Module:
    """Raises Unreadable."""
    try:
        return libcst.parse_module(source.text)
    except libcst.ParserSyntaxError as error:
        line, column = error.raw_line, error.raw_column + 1
        raise Unreadable(error.message, Location(source.path, line, column, line, column)) from error
