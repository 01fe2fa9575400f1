"""A file as Python text, and the way back from an offset in that text to a place in the file."""

from __future__ import annotations

import io
import tokenize
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gradlint.finding import Location


class Unreadable(Exception):
    """The file cannot be analysed; it becomes a GRD001 at `location`."""

    def __init__(self, reason: str, location: Location) -> None:
        super().__init__(reason, location)
        self.reason = reason
        self.location = location


@dataclass(frozen=True)
class Source:
    """`text` has no BOM and ends its lines with LF alone. For a notebook it is the code cells, joined and masked."""

    path: str
    text: str
    cells: tuple[tuple[int, int], ...] = ()  # for a notebook: (first line in `text`, cell number), ascending

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.text.split("\n"))]

    def locate(self, start: int, end: int) -> Location:
        """The location of `text[start:end]`."""
        starts = self._line_starts
        line, end_line = bisect_right(starts, start), bisect_right(starts, end)
        column, end_column = start - starts[line - 1] + 1, end - starts[end_line - 1] + 1
        if not self.cells:
            return Location(self.path, line, column, end_line, end_column)
        first, cell = self.cells[max(bisect_right(self.cells, line, key=lambda entry: entry[0]) - 1, 0)]
        return Location(self.path, line - first + 1, column, end_line - first + 1, end_column, cell)


def read_bytes(path: str) -> bytes:
    """The file's content. Raises Unreadable."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise Unreadable(error.strerror or str(error), Location(path, 1, 1, 1, 1)) from error


def decode(path: str, data: bytes) -> Source:
    """Raises Unreadable."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding)
    except (SyntaxError, UnicodeDecodeError) as error:
        raise Unreadable(str(error), Location(path, 1, 1, 1, 1)) from error
    return Source(path, text.replace("\r\n", "\n").replace("\r", "\n"))
