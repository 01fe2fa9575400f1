"""Rewrites for the findings that have one plainly right answer. All of them change what trains, so all are unsafe."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import pkgutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gradlint.record.finding import Finding

# The function that fixes each rule's findings. They go by name, since a cached check does without libcst.
FIXERS = {
    "GRD301": "gradlint.fixes.stack:stack_tensors",
    "GRD307": "gradlint.fixes.keywords:create_graph",
    "GRD308": "gradlint.fixes.keywords:non_reentrant",
    "GRD401": "gradlint.fixes.wrapping:wrap_last",
    "GRD402": "gradlint.fixes.containers:register_container",
}


class FixError(Exception):
    """The file was left as it was; the text is a finished message."""


@dataclass(frozen=True)
class FileFix:
    path: Path
    before: bytes
    after: bytes
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...] = ()
    encoding: str = "utf-8"

    def diff(self) -> str:
        name = self.path.as_posix()
        old, new = (
            io.StringIO(data.decode(self.encoding), newline="").readlines() for data in (self.before, self.after)
        )
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
            for line in difflib.unified_diff(old, new, name, name)
        )

    def write(self) -> None:
        """Replace the file in one move, through any symbolic link. Raises FixError."""
        target = Path(os.path.realpath(self.path))
        try:
            status = target.stat()
            # A rename would replace a read-only file without complaint.
            if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
                raise FixError(f"{self.path} was not fixed: it is read-only")
            if target.read_bytes() != self.before:
                raise FixError(f"{self.path} was not fixed: it has changed since it was checked")
            _replace(target, self.after, status)
        except OSError as error:
            raise FixError(f"{self.path} was not fixed: {error.strerror or error}") from error


def plan(findings: Iterable[Finding], contents: Mapping[Path, bytes] | None = None) -> list[FileFix]:
    """What fixing `findings` would change, file by file. `contents` stands in for files on disk."""
    by_path: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.rule in FIXERS and finding.severity == "error" and finding.location.cell is None:
            by_path[finding.location.path].append(finding)
    if not by_path:
        return []

    from gradlint.fixes.rewrite import rewrite

    given = {os.path.abspath(path): data for path, data in (contents or {}).items()}
    fixes = []
    for path, found in sorted(by_path.items()):
        try:
            before = given.get(os.path.abspath(path)) or Path(path).read_bytes()
        except OSError:
            continue
        if done := rewrite(before, [(finding, pkgutil.resolve_name(FIXERS[finding.rule])) for finding in found]):
            fixes.append(FileFix(Path(path), before, done.data, done.findings, done.warnings, done.encoding))
    return fixes


def _replace(target: Path, data: bytes, status: os.stat_result) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=".gradlint-", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if hasattr(os, "chown"):
            with contextlib.suppress(PermissionError):
                os.chown(temporary, status.st_uid, status.st_gid)
        os.chmod(temporary, stat.S_IMODE(status.st_mode))
        os.replace(temporary, target)
    finally:
        Path(temporary).unlink(missing_ok=True)
