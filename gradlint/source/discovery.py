"""Which files lie under a folder, and which lie around it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradlint.source.root import Root, is_root, is_shared, project_of

SUFFIXES = (".py", ".ipynb")
_ENVIRONMENT_FILES = ("pyvenv.cfg", "conda-meta")
_MOST_LOOSE_ENTRIES = 2000  # in a folder that nothing marks as a project


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    locked: list[Path] = field(default_factory=list)  # folders that cannot be listed


def is_environment(folder: Path) -> bool:
    """Whether `folder` is a virtual or conda environment. One made in the project's own folder does not count."""
    marked = any(os.path.exists(os.path.join(folder, name)) for name in _ENVIRONMENT_FILES)
    return marked and not is_root(folder, Root.SETTINGS)


def walk(
    top: Path,
    excluded: Callable[[Path], bool],
    *,
    gitignore: bool = True,
    parent_ignores: bool = True,
    most_entries: int | None = None,
) -> Listing | None:
    """The Python files and notebooks under `top`; None past `most_entries`. Links to folders are not followed."""
    walk = _Walk(excluded, gitignore, parent_ignores, most_entries)
    if walk.enters(top):
        walk.unignored(top, walk.prunes)
    while walk.awkward and not walk.stopped:
        folder, names = walk.awkward.pop()
        # What the walker cannot spell it cannot ignore either.
        children = [folder / name for name in names if not _is_utf_8(str(folder / name))]
        if _is_utf_8(str(folder)):
            children += walk.unignored(folder)
        for child in children:
            if not walk.prunes(child):
                walk.unignored(child, walk.prunes)
    if walk.error:
        raise walk.error
    walk.listing.files.sort()
    return None if walk.stopped else walk.listing


@dataclass
class _Walk:
    excluded: Callable[[Path], bool]
    gitignore: bool
    parent_ignores: bool
    entries_left: int | None
    listing: Listing = field(default_factory=Listing)
    # Folders with a name that is not UTF-8, which rignore's filter would drop with a complaint on standard error.
    awkward: list[tuple[Path, list[str]]] = field(default_factory=list)
    error: BaseException | None = None

    @property
    def stopped(self) -> bool:
        return self.error is not None or (self.entries_left is not None and self.entries_left < 0)

    def unignored(self, top: Path, prunes: Callable[[Path], bool] | None = None) -> list[Path]:
        """What git does not ignore under `top`: as deep as `prunes` lets it go, or else only its children."""
        import rignore

        in_repository = any(is_root(folder, Root.REPOSITORY) for folder in (top, *top.parents))
        walker = rignore.walk(
            top,
            ignore_hidden=False,
            read_ignore_files=self.gitignore,
            read_git_ignore=self.gitignore,
            read_git_exclude=self.gitignore,
            read_global_git_ignore=self.gitignore,
            read_parents_ignores=self.gitignore and self.parent_ignores,
            require_git=in_repository,  # only then does it stop at the top of the repository
            max_depth=None if prunes else 1,
            should_exclude_entry=prunes,
        )
        found: list[Path] = []
        while True:
            with suppress(OSError, ValueError):  # a bad line in an ignore file, which git skips too, or such a name
                found.extend(path for path in walker if path != top)
                return found

    def prunes(self, path: Path) -> bool:
        """Takes a file into the listing, and tells whether to stay out of a folder."""
        try:
            if self.stopped:
                return True
            if not os.path.isdir(path):
                if path.name.endswith(SUFFIXES) and not self.excluded(path):
                    self.listing.files.append(path)
                return True
            return os.path.islink(path) or self.excluded(path) or is_environment(path) or not self.enters(path)
        except BaseException as error:  # the walker would swallow it
            self.error = error
            return True

    def enters(self, folder: Path) -> bool:
        try:
            with os.scandir(folder) as scan:
                entries = list(scan)
        except OSError:
            self.listing.locked.append(folder)
            return False
        if self.entries_left is not None:
            self.entries_left -= len(entries)
        # A data set may hold a million files, each of which would cost a call from the walker.
        if not any(entry.name.endswith(SUFFIXES) or entry.is_dir(follow_symlinks=False) for entry in entries):
            return False
        names = [entry.name for entry in entries]
        if _is_utf_8("".join((str(folder), *names))):
            return True
        self.awkward.append((folder, names))
        return False


def _is_utf_8(name: str) -> bool:
    return name.isascii() or "\ufffd" not in os.fsencode(name).decode(errors="replace")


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
        if folder.is_relative_to(cwd) and not is_shared(cwd):
            found.setdefault(cwd, False)
    return found


def files_around(folder: Path, is_project: bool, excluded: Callable[[Path], bool], gitignore: bool) -> list[Path]:
    """The files of one of `surroundings`. Of a shared or large folder that is no project, only its own."""
    listing = None
    if not is_shared(folder):
        listing = walk(folder, excluded, gitignore=gitignore, most_entries=None if is_project else _MOST_LOOSE_ENTRIES)
    if listing is not None:
        return listing.files
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(SUFFIXES))
    except OSError:
        return []
    return [folder / name for name in names[:_MOST_LOOSE_ENTRIES] if not excluded(folder / name)]
