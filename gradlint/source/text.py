"""A file as Python text, and the way back from an offset in that text to a place in the file."""

from __future__ import annotations

import codecs
import errno
import linecache
import os
import re
import stat
import tokenize
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gradlint.record import catalog
from gradlint.record.catalog import UNREADABLE
from gradlint.record.finding import Finding, Location
from gradlint.source import limits
from gradlint.source.quirks import for_libcst

_SURROGATE = re.compile("[\ud800-\udfff]")


class Unreadable(Exception):
    """The file cannot be analysed; it becomes a GRD001 at `location`."""

    def __init__(self, reason: str, location: Location) -> None:
        super().__init__(reason, location)
        self.reason = reason
        self.location = location

    def finding(self) -> Finding:
        message = f"this file is not checked: {self.reason}"
        return Finding(UNREADABLE, "error", "static", message, catalog.rules()[UNREADABLE].help, self.location)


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
        cell, own_line = self.cell_line(line)
        return Location(self.path, own_line, column, own_line + end_line - line, end_column, cell)

    def cell_line(self, line: int) -> tuple[int | None, int]:
        """For a line of `text`: its cell, if this is a notebook, and its number there."""
        if not self.cells:
            return None, line
        first, cell = self.cells[max(bisect_right(self.cells, line, key=lambda entry: entry[0]) - 1, 0)]
        return cell, max(line - first + 1, 1)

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
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise _unreadable(path, "not a regular file")
        # No encoding takes more than four bytes a character.
        if status.st_size > (limits.MOST_NOTEBOOK if is_notebook(path) else 4 * limits.MOST_CODE):
            raise _too_large(path, is_notebook(path))
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise _unreadable(path, why_unreadable(path, error)) from error


def why_unreadable(path: str, error: OSError) -> str:
    if error.errno == errno.ELOOP:
        return "a loop of symbolic links"
    if error.errno == errno.ENOENT and os.path.islink(path):
        return "a symbolic link to a file that does not exist"
    return error.strerror or str(error)


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def decode(path: str, data: bytes) -> Source:
    """A Python file or, by its suffix, a notebook. Raises Unreadable."""
    if is_notebook(path):
        text, written, cells = _joined_cells(path, data)
    else:
        text = written = _normalised(_python_text(path, data))
        cells = ()
    if len(text) > limits.MOST_CODE:
        raise _too_large(path)
    text = for_libcst(text)
    source = Source(path, text, cells, None if text == written else written)
    if (at := text.find("\0")) >= 0:
        raise Unreadable("a null character, which Python code cannot hold", source.locate(at, at + 1))
    return source


def _python_text(path: str, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise _unreadable(path, "the file is UTF-16 or UTF-32, which Python cannot read; save it as UTF-8")
    if b"\0" in data[:1024]:
        raise _unreadable(path, "a binary file: it holds null bytes")
    body = data.removeprefix(codecs.BOM_UTF8)
    # Only the cookie matters here, and `tokenize` would reject other bytes on the lines around it.
    head = [line.decode("ascii", "ignore").encode() for line in body[:4096].splitlines(keepends=True)[:2]]
    encoding = "utf-8"
    try:
        encoding, _ = tokenize.detect_encoding(iter(head).__next__)
        return body.decode(encoding if len(body) == len(data) else "utf-8")
    except UnicodeDecodeError as error:
        before = _normalised(body[: error.start].decode("utf-8", "replace"))
        reason = (
            f"byte 0x{body[error.start]:02x} is not valid {error.encoding}; "
            "save the file as UTF-8, or name its encoding in a `# coding:` line"
        )
        raise Unreadable(reason, Source(path, before).locate(len(before), len(before))) from error
    except SyntaxError as error:
        raise _unreadable(path, f"{error.msg}, in the `# coding:` line") from error
    except (LookupError, ValueError) as error:
        raise _unreadable(path, f"`{encoding}`, in the `# coding:` line, cannot decode this file") from error


def _joined_cells(path: str, data: bytes) -> tuple[str, str, tuple[tuple[int, int], ...]]:
    from gradlint.source import notebook

    try:
        found = notebook.code_cells(data)
    except notebook.Malformed as error:
        raise Unreadable(str(error), Location(path, error.line, error.column, error.line, error.column)) from error
    if sum(len(cell) for _, cell in found) > limits.MOST_CODE:
        raise _too_large(path)
    masked, written, cells, line = [], [], [], 1
    for number, raw in found:
        cell = _normalised(raw).removeprefix("\ufeff").removesuffix("\n") + "\n"
        code = notebook.mask(cell)
        opening = "if True:\n" * notebook.is_indented(code)
        masked += [opening, code]
        written += [opening, cell]
        cells.append((line + bool(opening), number))
        line += bool(opening) + cell.count("\n")
    return "".join(masked), "".join(written), tuple(cells)


def _normalised(text: str) -> str:
    if not text.isascii():
        text = _SURROGATE.sub("\ufffd", text)  # JSON can spell one, and libcst cannot take it
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unreadable(path: str, reason: str) -> Unreadable:
    return Unreadable(reason, Location(path, 1, 1, 1, 1))


def _too_large(path: str, with_outputs: bool = False) -> Unreadable:
    most, what = (limits.MOST_NOTEBOOK, "notebook") if with_outputs else (limits.MOST_CODE, "code")
    return _unreadable(path, f"past gradlint's limits: more than {most // 2**20} MiB of {what}")


def load(path: str, data: bytes | None = None) -> Source | None:
    """The text at a finding's `path`, or None if it cannot be had. IPython keeps its cells only in `linecache`."""
    if data is None and not os.path.lexists(path):
        lines = linecache.getlines(path)
        return Source(path, "".join(lines)) if lines else None
    try:
        return decode(path, read_bytes(path) if data is None else data)
    except Unreadable:
        return None
