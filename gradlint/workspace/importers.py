"""The files around those that are checked: what they import, and what imports them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from gradlint.source.project import Project
from gradlint.source.text import Unreadable, decode

# Text is enough to find imports, and a hundred times faster than a parse. A match in a string does no harm.
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*(?:from[ \t]*(\.*)[ \t]*([\w.]*)[ \t]+)?import\b[ \t]*(\([^)]*\)|(?:[^\n#;\\]|\\\n)*)",
    re.MULTILINE,
)
_NAME = re.compile(r"(?:^|[,(])(?:\s|\\|#.*\n)*([\w.]+)")
_MOST_IMPORTERS = 200  # the nearest ones, so that a commit to a module that all others use stays quick


def imports_of(project: Project, path: str) -> set[str]:
    try:
        text = decode(path, project.data(path)).text
    except Unreadable:
        return set()
    found = {project.find(path, path, level, name) for level, name in _modules(text) if name or level}
    return {each for each in found if each is not None and each.endswith(".py") and each != path}


def _modules(text: str) -> Iterator[tuple[int, str]]:
    for match in _IMPORT.finditer(text):
        dots, module, names = match.groups()
        if dots is None:
            yield from ((0, name) for name in _NAME.findall(names))
        else:
            yield len(dots), module
            yield from ((len(dots), f"{module}.{name}".lstrip(".")) for name in _NAME.findall(names))


def with_their_imports(project: Project, paths: Iterable[str]) -> list[str]:
    found = list(paths)
    seen = set(found)
    for path in found:
        more = sorted(imports_of(project, path) - seen)
        seen.update(more)
        found += more
    return found


def importers_of(project: Project, paths: Sequence[str], others: Iterable[str]) -> list[str]:
    """Those of `others` from which imports lead to one of `paths`, nearest first."""
    waiting = {path: _text(project, path) for path in sorted(set(others) - set(paths))}
    imports: dict[str, set[str]] = {}
    found: list[str] = []
    wave = set(paths)
    while wave and waiting and len(found) < _MOST_IMPORTERS:
        stems = {_stem(path) for path in wave}
        reached = []
        for path, data in waiting.items():
            if b"from . " in data or b"from .. " in data or any(stem in data for stem in stems):
                if path not in imports:
                    imports[path] = imports_of(project, path)
                if imports[path] & wave:
                    reached.append(path)
        for path in reached:
            del waiting[path]
        found += reached
        wave = set(reached)
    return found[:_MOST_IMPORTERS]


def _text(project: Project, path: str) -> bytes:
    try:
        return project.data(path)
    except Unreadable:
        return b""


def _stem(path: str) -> bytes:
    folder, name = os.path.split(os.path.splitext(path)[0])
    return os.fsencode(os.path.basename(folder) if name == "__init__" else name)
