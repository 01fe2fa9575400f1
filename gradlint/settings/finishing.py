"""From what either engine found to what the user is told: settings, comments, fingerprints and relative paths."""

from __future__ import annotations

import hashlib
import os
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gradlint.record.catalog import UNREADABLE
from gradlint.record.finding import Finding, Location, Probe, Related, Report, Skipped, in_order
from gradlint.report.excerpt import shown_lines
from gradlint.report.words import place
from gradlint.settings.config import Settings
from gradlint.settings.suppressions import Suppressions
from gradlint.source.root import project_of
from gradlint.source.statements import Statement, essence, statements
from gradlint.source.text import load

SILENCED_CRASH = "the script crashed, and the finding that explains it is silenced by a comment or the settings"


def finish(report: Report, settings: Settings, contents: Mapping[Path, bytes] | None = None) -> Report:
    """`report` as the user gets it. `contents` stands in for files on disk. Raises UsageError on bad settings."""
    files = _Files(contents or {})
    kept = [
        finding
        for finding in _fingerprinted(report.findings, files, settings)
        if _is_reported(finding, files, settings)
    ]
    failure = report.failure
    crashed = report.probe is not None and report.probe.stopped == "crash"
    if crashed and failure is None and report.errors and not any(finding.severity == "error" for finding in kept):
        failure = SILENCED_CRASH
    problems = [problem for file in files.values() for problem in file.problems()]
    return replace(
        report,
        findings=tuple(sorted(map(_relative_finding, kept), key=lambda finding: finding.location.order)),
        probe=report.probe and _relative_probe(report.probe),
        failure=failure,
        warnings=tuple(dict.fromkeys((*report.warnings, *problems))),
        files=_relative_paths(report.files),
        lines=_source_lines(kept, files),
        skipped=_finished_skipped(report),
    )


def _fingerprinted(findings: Iterable[Finding], files: _Files, settings: Settings) -> Iterator[Finding]:
    """Silenced findings are numbered too, so that silencing one does not change the fingerprint of the next."""
    repeats: Counter[tuple[str, ...]] = Counter()
    for finding in sorted(findings, key=lambda finding: (finding.location.order, finding.rule)):
        file = files[finding.location.path]
        statement = None if finding.rule == UNREADABLE else file.statement_at(finding.location)
        identity = (finding.rule, file.name_in_project(settings), *file.identity(statement))
        repeats[identity] += 1
        digest = hashlib.sha256("\0".join((*identity, str(repeats[identity]))).encode("utf-8", "surrogatepass"))
        scope, code = (statement.scope, statement.code) if statement else ("", "")
        yield replace(finding, fingerprint=digest.hexdigest()[:32], scope=scope, statement=code)


def _is_reported(finding: Finding, files: _Files, settings: Settings) -> bool:
    file = files[finding.location.path]
    local = settings.for_path(file.path)
    if not local.reports(finding.rule, file.path) or (finding.victims and all(map(local.allows, finding.victims))):
        return False
    return finding.rule == UNREADABLE or not file.suppressions.silences(
        finding.rule, file.statement_at(finding.location)
    )


def _source_lines(findings: Iterable[Finding], files: _Files) -> dict[tuple[str, int | None, int], str]:
    return {
        (relative(at.path), at.cell, number): text
        for finding in findings
        for at in (finding.location, *(related.location for related in finding.related))
        for number in shown_lines(at)
        if (source := files[at.path].source) and (text := source.line(number, at.cell)) is not None
    }


def _finished_skipped(report: Report) -> tuple[Skipped, ...]:
    """With an entry for all code that could not be checked, even where the settings hide its finding."""
    unchecked = [
        Skipped("unreadable-file" if finding.severity == "error" else "fault", finding.message, finding.location)
        for finding in report.findings
        if finding.rule == UNREADABLE
    ]
    # What a class's own analysis excused may have been proved by a script, or by the run.
    blamed = {finding.location.order[:3] for finding in report.findings}
    standing = [each for each in report.skipped if not (each.excused and each.location.order[:3] in blamed)]
    return in_order(replace(each, location=_relative_location(each.location)) for each in (*standing, *unchecked))


def relative(path: str, start: str | Path = ".") -> str:
    """`path` from the working directory, with `/`. Names such as `<string>` are not paths, and stay."""
    if cell := _running_cell(path):
        return cell
    if path.startswith("<") or not path:
        return path
    try:
        plain, real = os.path.relpath(path, start), None
        if plain.startswith(os.pardir):
            # The working directory is always a resolved path, while `path` may lead to it through a link.
            real = os.path.relpath(os.path.realpath(path), os.path.realpath(start))
    except ValueError:  # another drive
        return Path(path).as_posix()
    return (real if real and not real.startswith(os.pardir) else plain).replace(os.sep, "/")


def _running_cell(path: str) -> str | None:
    """`In[3]` for the made-up file under which a running IPython or Jupyter compiled that cell."""
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    name_of = getattr(shell and shell.compile, "format_code_name", None)  # older releases have none
    named = name_of and name_of(path)
    return named[1] if named else None


class _File:
    def __init__(self, name: str, data: bytes | None) -> None:
        self.path = Path(os.path.abspath(name))
        self.source = load(name, data)

    @cached_property
    def statements(self) -> list[Statement]:
        return statements(self.source) if self.source else []

    @cached_property
    def suppressions(self) -> Suppressions:
        return Suppressions(self.statements)

    def problems(self) -> list[str]:
        if self.source is None or "suppressions" not in vars(self):
            return []
        places = [(self.source.locate(offset, offset), problem) for offset, problem in self.suppressions.problems]
        return [f"{place(_relative_location(at), column=False)}: {problem}" for at, problem in places]

    def statement_at(self, location: Location) -> Statement | None:
        offset = self.source.offset(location.line, location.column, location.cell) if self.source else None
        if offset is None:
            return None
        index = bisect_right(self.statements, offset, key=lambda statement: statement.start) - 1
        return self.statements[index] if index >= 0 else None

    def identity(self, statement: Statement | None) -> tuple[str, ...]:
        """What tells a statement from the others, wherever it moves. The engines' spans and words play no part."""
        return self._identities[statement.start] if statement else ()

    @cached_property
    def _identities(self) -> dict[int, tuple[str, ...]]:
        seen: Counter[tuple[str, str]] = Counter()
        identities: dict[int, tuple[str, ...]] = {}
        for statement in self.statements:
            key = statement.scope, essence(statement.code)
            seen[key] += 1
            identities[statement.start] = (*key, str(seen[key]))
        return identities

    def name_in_project(self, settings: Settings) -> str:
        """The path from the top of the repository, so that it is the same from any working directory."""
        return relative(str(self.path), project_of(self.path.parent) or settings.root)


class _Files(dict[str, _File]):
    def __init__(self, contents: Mapping[Path, bytes]) -> None:
        self._contents = contents

    def __missing__(self, name: str) -> _File:
        self[name] = _File(name, self._contents.get(Path(os.path.abspath(name))))
        return self[name]


def _relative_paths(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{relative(path)}/" if path.endswith(("/", os.sep)) else relative(path) for path in paths)


def _relative_location(location: Location) -> Location:
    return replace(location, path=relative(location.path))


def _relative_finding(finding: Finding) -> Finding:
    related = tuple(Related(related.label, _relative_location(related.location)) for related in finding.related)
    return replace(finding, location=_relative_location(finding.location), related=related)


def _relative_probe(probe: Probe) -> Probe:
    return replace(
        probe,
        parameters=tuple(
            replace(row, blamed=row.blamed and _relative_location(row.blamed)) for row in probe.parameters
        ),
        cuts=tuple(replace(cut, location=_relative_location(cut.location)) for cut in probe.cuts),
        diverted=_relative_paths(probe.diverted),
        created=_relative_paths(probe.created),
    )
