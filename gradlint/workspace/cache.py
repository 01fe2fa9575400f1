"""Results on disk. One is valid while every file that it read, every import, and gradlint itself are unchanged.

The cache is disposable: whatever cannot be read or written is simply worked out again.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from gradlint.record.catalog import RULES_FOLDER
from gradlint.record.finding import Finding, Location, Related
from gradlint.source.project import Project
from gradlint.workspace.results import Claim, Result

_PACKAGE = Path(__file__).resolve().parent.parent
_DECIDING = ("diagnose", "record", "source", "static", "workspace")


@cache
def _own_digest() -> str:
    """Of all that decides a result, so that an editable install is safe too."""
    digest = hashlib.blake2b(repr((sys.version_info[:2], _libcst_version())).encode(), digest_size=8)
    files = [path for folder in _DECIDING for path in (_PACKAGE / folder).rglob("*.py")]
    for path in sorted([*files, *RULES_FOLDER.rglob("*.toml")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _libcst_version() -> list[str]:
    """From its folder's name, since importing it takes longer than a cached run."""
    from importlib.util import find_spec

    spec = find_spec("libcst")
    folder = Path(spec.origin).parent.parent if spec and spec.origin else _PACKAGE
    return sorted(name for name in os.listdir(folder) if name.startswith("libcst-"))


class Cache:
    def __init__(self, folder: Path, project: Project) -> None:
        self.folder = folder
        self.project = project

    def _entry(self, path: str) -> Path:
        return self.folder / f"{hashlib.blake2b(os.fsencode(path), digest_size=12).hexdigest()}.json"

    def get(self, path: str) -> Result | None:
        project = self.project
        try:
            checksum, _, body = self._entry(path).read_bytes().partition(b"\n")
            if checksum != _checksum(body):
                return None
            data = json.loads(body)
        except (OSError, ValueError):
            return None
        imports = {(script, importer, level, name): found for script, importer, level, name, found in data["imports"]}
        if any(project.digest(each) != digest for each, digest in data["digests"].items()):
            return None
        if any(project.find(*query) != found for query, found in imports.items()):
            return None
        return Result(tuple(map(_claim, data["claims"])), frozenset(data["cleared"]), data["digests"], imports)

    def put(self, path: str, result: Result) -> None:
        if not all(result.digests.values()) or any(each in self.project.contents for each in result.digests):
            return
        data = {
            "claims": [asdict(claim) for claim in result.claims],
            "cleared": sorted(result.cleared),
            "digests": result.digests,
            "imports": [[*query, found] for query, found in result.imports.items()],
        }
        body = json.dumps(data, default=sorted).encode()
        entry = self._entry(path)
        draft = entry.with_suffix(f".{os.getpid()}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(body) + b"\n" + body)
            os.replace(draft, entry)
        except OSError:
            with suppress(OSError):
                draft.unlink()


def _checksum(body: bytes) -> bytes:
    """It changes with gradlint, as well as with the entry."""
    return hashlib.blake2b(body + _own_digest().encode(), digest_size=12).hexdigest().encode()


def _claim(data: dict[str, Any]) -> Claim:
    finding = data["finding"]
    finding["location"] = Location(**finding["location"])
    finding["related"] = tuple(Related(each["label"], Location(**each["location"])) for each in finding["related"])
    finding["victims"], finding["hints"] = tuple(finding["victims"]), frozenset(finding["hints"])
    return Claim(Finding(**finding), tuple(map(tuple, data["doubts"])))
