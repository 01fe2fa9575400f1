"""Text to the IR. libcst, and all that makes up for its limits, stays behind `to_ir`."""

from __future__ import annotations

from dataclasses import replace

from gradlint.source import ir
from gradlint.source.parser.lower import lower
from gradlint.source.parser.parse import parse
from gradlint.source.parser.quirks import for_libcst
from gradlint.source.text import Source


def to_ir(source: Source) -> ir.Module:
    """Raises Unreadable."""
    source = replace(source, text=for_libcst(source.text))
    return lower(parse(source), source.text)
