"""Where a project starts."""

from __future__ import annotations

import os
from enum import IntEnum
from itertools import takewhile
from pathlib import Path


class Root(IntEnum):
    """What a folder is the top of. Each kind counts as those before it too."""

    SETTINGS = 1
    IMPORTS = 2
    REPOSITORY = 3


_MARKERS = {
    ".git": Root.REPOSITORY,
    "pyproject.toml": Root.IMPORTS,
    "setup.py": Root.IMPORTS,
    # These may lie in any subfolder, whose code still imports from above.
    "setup.cfg": Root.SETTINGS,
    "gradlint.toml": Root.SETTINGS,
    ".gradlint.toml": Root.SETTINGS,
}


def is_root(folder: str | Path, kind: Root) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name, marks in _MARKERS.items() if marks >= kind)


def project_of(folder: Path) -> Path | None:
    """The top of the repository around `folder`, or else the closest folder with a project's files."""
    above = list(takewhile(_may_be_a_project, (folder, *folder.parents)))
    return next((each for kind in (Root.REPOSITORY, Root.SETTINGS) for each in above if is_root(each, kind)), None)


def _may_be_a_project(folder: Path) -> bool:
    return not is_shared(folder) and folder.name not in ("site-packages", "dist-packages")


def is_shared(folder: Path) -> bool:
    """Whether `folder` holds unrelated things, even if it has a `.git` for dotfiles or a stray pyproject.toml."""
    shared = [os.path.expanduser("~"), "/tmp", "/private/tmp", "/var/tmp", "/home", "/Users"]
    shared += [os.environ.get(name, "") for name in ("TMPDIR", "TEMP")]
    return folder == folder.parent or folder in (Path(name) for name in shared if name)
