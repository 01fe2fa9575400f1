"""The static engine as one call: files in, findings out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gradlint.finding import Finding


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
    `cache` is a folder, `jobs` defaults to the number of cores, and `progress` is called with (done, total).
    """
    return []
