"""A file as Python text, and the way back from an offset in that text to a place in the file."""

from __future__ import annotations

import io
import linecache
import os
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
    unmasked: str | None = None  # what the user wrote, at the same offsets, where `text` differs from it

    @property
    def written(self) -> str:
        return self.text if self.unmasked is None else self.unmasked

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

    def offset(self, line: int, column: int = 1, cell: int | None = None) -> int | None:
        """The inverse of `locate`, or None if the file has no such line. A column past the line's end is its end."""
        starts = self._line_starts
        first, stop = 1, len(starts)
        if cell is not None:
            index = bisect_right(self.cells, cell, key=lambda entry: entry[1]) - 1
            if index < 0 or self.cells[index][1] != cell:
                return None
            first = self.cells[index][0]
            stop = self.cells[index + 1][0] if index + 1 < len(self.cells) else stop
        line += first - 1
        if not first <= line < stop:
            return None
        return min(starts[line - 1] + max(column, 1), starts[line]) - 1

    def line(self, number: int, cell: int | None = None) -> str | None:
        """A line as the user wrote it, or None if there is none."""
        start = self.offset(number, 1, cell)
        if start is None:
            return None
        end = self.text.find("\n", start)
        return self.written[start : end if end >= 0 else None]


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


def load(path: str, data: bytes | None = None) -> Source | None:
    """The text at a finding's `path`, or None if it cannot be had. IPython keeps its cells only in `linecache`."""
    if data is None and not os.path.lexists(path):
        lines = linecache.getlines(path)
        return Source(path, "".join(lines)) if lines else None
    try:
        return decode(path, read_bytes(path) if data is None else data)
    except Unreadable:
        return None
