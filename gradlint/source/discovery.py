"""Which files lie under a folder, and which project a file belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

SUFFIXES = (".py", ".ipynb")
_PROJECT_FILES = ("pyproject.toml", "gradlint.toml", ".gradlint.toml", "setup.py", "setup.cfg")
_ENVIRONMENT_FILES = ("pyvenv.cfg", "conda-meta")
_MOST_LOOSE_ENTRIES = 2000  # in a folder that nothing marks as a project


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    locked: list[Path] = field(default_factory=list)  # folders that cannot be listed


def is_environment(folder: Path) -> bool:
    """Whether `folder` is a virtual or conda environment. One made in the project's own folder does not count."""

    def holds(*names: str) -> bool:
        return any(os.path.exists(os.path.join(folder, name)) for name in names)

    return holds(*_ENVIRONMENT_FILES) and not holds(".git", *_PROJECT_FILES)


def walk(
    top: Path,
    excluded: Callable[[Path], bool],
    *,
    gitignore: bool = True,
    parent_ignores: bool = True,
    most_entries: int | None = None,
) -> Listing | None:
    """The Python files and notebooks under `top`; None past `most_entries`. Links to folders are not followed."""
    import rignore

    listing, errors, entries = Listing(), list[BaseException](), 0

    # The files are gathered here because the walker cannot yield a name that is not UTF-8.
    # It also swallows whatever this function raises.
    def prune(path: Path) -> bool:
        nonlocal entries
        entries += 1
        try:
            if errors or (most_entries is not None and entries > most_entries):
                return True
            if not os.path.isdir(path):
                if path.name.endswith(SUFFIXES) and not excluded(path):
                    listing.files.append(path)
                return True
            if os.path.islink(path) or excluded(path) or is_environment(path):
                return True
            return not can_list(path)
        except BaseException as error:
            errors.append(error)
            return True

    def can_list(folder: Path) -> bool:
        if not os.access(folder, os.R_OK | os.X_OK):
            listing.locked.append(folder)
        return folder not in listing.locked

    if not can_list(top):
        return listing
    walker = rignore.walk(
        top,
        ignore_hidden=False,
        read_ignore_files=gitignore,
        read_git_ignore=gitignore,
        read_git_exclude=gitignore,
        read_global_git_ignore=gitignore,
        read_parents_ignores=gitignore and parent_ignores,
        require_git=repository_of(top) is not None,  # only then does it stop at the top of the repository
        should_exclude_entry=prune,
    )
    while True:
        try:
            next(walker)
        except StopIteration:
            break
        except (OSError, ValueError):
            continue  # a bad line in an ignore file, which git skips too, or such a name
    if errors:
        raise errors[0]
    listing.files.sort()
    return None if most_entries is not None and entries > most_entries else listing


def repository_of(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), None)


def project_of(folder: Path) -> Path | None:
    """The top of the repository around `folder`, or else the closest folder with a project's files."""
    closest = None
    for above in (folder, *folder.parents):
        if _is_shared(above) or above.name in ("site-packages", "dist-packages"):
            break
        if os.path.exists(above / ".git"):
            return above
        if closest is None and any(os.path.isfile(above / name) for name in _PROJECT_FILES):
            closest = above
    return closest


def surroundings(folders: Iterable[Path]) -> dict[Path, bool]:
    """The folders in which importers of the code in `folders` may lie, and whether each is surely a project."""
    cwd, found = Path.cwd(), dict[Path, bool]()
    for folder in set(folders):
        if project := project_of(folder):
            found[project] = True
            continue
        while os.path.isfile(folder / "__init__.py") and folder != folder.parent:
            folder = folder.parent
        found.setdefault(folder, False)
        if folder.is_relative_to(cwd) and not _is_shared(cwd):
            found.setdefault(cwd, False)
    return found


def files_around(folder: Path, is_project: bool, excluded: Callable[[Path], bool], gitignore: bool) -> list[Path]:
    """The files of one of `surroundings`. Of a shared or large folder that is no project, only its own."""
    listing = None
    if not _is_shared(folder):
        listing = walk(folder, excluded, gitignore=gitignore, most_entries=None if is_project else _MOST_LOOSE_ENTRIES)
    if listing is not None:
        return listing.files
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(SUFFIXES))
    except OSError:
        return []
    return [folder / name for name in names[:_MOST_LOOSE_ENTRIES] if not excluded(folder / name)]


def _is_shared(folder: Path) -> bool:
    """Whether `folder` holds unrelated things, even if it has a `.git` for dotfiles or a stray pyproject.toml."""
    shared = [os.path.expanduser("~"), "/tmp", "/private/tmp", "/var/tmp", "/home", "/Users"]
    shared += [os.environ.get(name, "") for name in ("TMPDIR", "TEMP")]
    return folder == folder.parent or folder in (Path(name) for name in shared if name)
