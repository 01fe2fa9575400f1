"""File patterns with ruff's meaning: one matches a file's name, or its path from the folder of the settings."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

_PIECE = re.compile(r"(?:(?<=/)|^)\*\*/|\*+|\[[!^]?\]?[^\]]*\]|\\.|.", re.DOTALL)


@dataclass(frozen=True)
class Glob:
    _name: re.Pattern[str] | None
    _path: re.Pattern[str]

    @classmethod
    def parse(cls, pattern: str, folder: Path) -> Glob:
        """Raises ValueError."""
        if not pattern:
            raise ValueError("it is empty")
        parts = os.path.normpath(pattern).replace(os.sep, "/").split("/")
        while parts and parts[0] in (".", ".."):
            folder = folder.parent if parts.pop(0) == ".." else folder
        rest = _translate("/".join(parts))
        # The folder is escaped, since its own name may hold brackets or braces.
        start = re.escape(folder.as_posix().rstrip("/")) + ("/" if parts else "")
        base = "" if os.path.isabs(pattern) else start
        try:
            name = None if "/" in pattern else re.compile(rest, re.DOTALL)
            return cls(name, re.compile(base + rest, re.DOTALL))
        except re.error as error:
            raise ValueError(error.msg) from error

    def matches(self, path: Path) -> bool:
        return bool((self._name and self._name.fullmatch(path.name)) or self._path.fullmatch(path.as_posix()))


def _translate(pattern: str) -> str:
    regex: list[str] = []
    braces = 0
    for piece in _PIECE.findall(pattern):
        if piece == "**/":
            regex.append("(?:.*/)?")
        elif piece[0] == "*":
            regex.append(".*")
        elif piece == "?":
            regex.append(".")
        elif piece == "[":
            raise ValueError("a `[` is never closed")
        elif piece[0] == "[":
            opening, members = ("[^", piece[2:-1]) if piece[1] in "!^" else ("[", piece[1:-1])
            regex.append(opening + "-".join(map(re.escape, re.split("-+", members))) + "]")
        elif piece == "{":
            braces += 1
            regex.append("(?:")
        elif braces and piece == ",":
            regex.append("|")
        elif braces and piece == "}":
            braces -= 1
            regex.append(")")
        else:
            regex.append(re.escape(piece[-1]))
    if braces:
        raise ValueError("a `{` is never closed")
    return "".join(regex)
