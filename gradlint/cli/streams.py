"""Standard output and error, whatever they are: a terminal, a closed pipe, or a stream that only takes ASCII."""

from __future__ import annotations

import os
import sys
from typing import Literal, TextIO

from gradlint.report.style import Line, indented, to_terminal
from gradlint.settings.config import UsageError


def wants_color(stream: TextIO | None, choice: str = "auto") -> bool:
    if choice != "auto":
        return choice == "always"
    if os.environ.get("NO_COLOR"):
        return False
    return os.environ.get("FORCE_COLOR", "") not in ("", "0") or is_terminal(stream)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def write(stream: TextIO | None, text: str | bytes) -> None:
    """A reader that has gone away is no failure; a full disk is. Raises UsageError."""
    if stream is None:  # the descriptor was closed before Python started
        return
    data = text if isinstance(text, bytes) else text.encode(stream.encoding or "utf-8", "backslashreplace")
    try:
        stream.flush()
        stream.buffer.write(data)
        stream.buffer.flush()
    except OSError as error:
        # Python flushes again on exit, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is not sys.stderr:
            raise UsageError(f"cannot write to standard output: {error.strerror}") from error


def complain(kind: Literal["error", "warning"], message: str) -> None:
    first, *rest = message.rstrip().split("\n")
    lines: list[Line] = [[(kind, kind), ("", f": {first}")], *indented(rest)]
    write(sys.stderr, to_terminal(lines, wants_color(sys.stderr)))


def tell(message: str) -> None:
    """One line on standard error."""
    write(sys.stderr, to_terminal([[("", message)]], color=False))
