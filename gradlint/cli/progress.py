"""A progress bar for long runs, on a terminal only."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gradlint.cli.streams import is_terminal, write

_DELAY = 0.5  # seconds; a quicker run shows no bar
_INTERVAL = 0.1
_CLEAR = "\r\x1b[K"


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function to call with (done, total), and leaves no trace of the bar behind."""
    if quiet or not is_terminal(sys.stderr):
        yield None
        return
    due, drawn = time.monotonic() + _DELAY, False

    def draw(done: int, total: int) -> None:
        nonlocal due, drawn
        if time.monotonic() < due:
            return
        due, drawn, columns = time.monotonic() + _INTERVAL, True, 80
        with suppress(OSError):
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or columns
        filled = 30 * min(done, total) // max(total, 1)
        # A line that wraps cannot be redrawn.
        write(sys.stderr, _CLEAR + f"Checking {done:,}/{total:,} [{'#' * filled:-<30}]"[: columns - 1])

    try:
        yield draw
    finally:
        if drawn:
            write(sys.stderr, _CLEAR)
