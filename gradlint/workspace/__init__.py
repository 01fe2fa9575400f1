"""The static engine as one call: files in, findings out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gradlint.record.finding import Finding
from gradlint.source.project import Project
from gradlint.workspace.cache import Cache
from gradlint.workspace.importers import importers_of, with_their_imports
from gradlint.workspace.results import Result, combine
from gradlint.workspace.workers import results_of


def analyse(
    files: Sequence[Path],
    *,
    neighbours: Callable[[], Sequence[Path]] | None = None,
    with_imports: bool = False,
    contents: Mapping[Path, bytes] | None = None,
    cache: Path | None = None,
    jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Finding]:
    """The findings whose location, or a related one, is in `files`, sorted, with absolute paths.

    Imports are always followed. `neighbours` lists the rest of the project, which is searched for importers of `files`.
    `with_imports` also reports on the local modules that `files` import. `contents` stands in for files on disk.
    `cache` is a folder, `jobs` defaults to the cores, up to 8, and `progress` is called with (done, total).
    """
    project = Project({str(path): data for path, data in (contents or {}).items()})
    asked = sorted(set(map(str, files)))
    if with_imports:
        asked = with_their_imports(project, asked)
    roots = asked if neighbours is None or not asked else asked + importers_of(project, asked, map(str, neighbours()))
    store = None if cache is None else Cache(cache, project)
    results: dict[str, Result] = {}
    for path in roots if store else ():
        if store is not None and (cached := store.get(path)) is not None:
            results[path] = cached
    for path, result in results_of(project, sorted(set(roots) - set(results)), jobs):
        results[path] = result
        if store is not None:
            store.put(path, result)
        if progress is not None:
            progress(len(results), len(roots))
    wanted = set(asked)
    return [finding for finding in combine(results.values()) if _concerns(finding, wanted)]


def _concerns(finding: Finding, paths: set[str]) -> bool:
    return finding.location.path in paths or any(each.location.path in paths for each in finding.related)
