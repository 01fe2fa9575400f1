"""What the run has done to files so far. Every process appends to one log, and replays what the others wrote.

The guard replaces functions of `os` and `io`, so this package calls the originals, in `posix` and `_io`.
"""

from __future__ import annotations

import _io
import json
import os
import posix
import re
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

# What becomes of something that the run really created. Only the first kind is still there afterwards.
Fate = Literal["kept", "temporary", "checkpoint"]

Action = Literal["link", "forget", "create", "move", "rename", "rename-folder"]

_NUMBERED_CHECKPOINT = re.compile(r"(checkpoint|ckpt|step|epoch|iter)s?[-_=]?\d+", re.IGNORECASE)
_MOST_FILES_LISTED = 10  # of one new folder


@dataclass(frozen=True)
class Changes:
    """Absolute paths. A folder's ends with a slash."""

    diverted: tuple[str, ...] = ()
    created: tuple[str, ...] = ()


def lineage(path: str) -> Iterator[str]:
    """`/a/b`, then `/a`."""
    while path and path != "/":
        yield path
        path = path.rpartition("/")[0]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class Journal:
    def __init__(self, folder: str) -> None:
        # From a path as the script sees it to where its content is, or to None if the script deleted it.
        self.links: dict[str, str | None] = {}
        self.names: dict[str, set[str]] = {}  # for a folder, the names in it that are in `links`
        self.shown_as: dict[str, str] = {}  # `links`, the other way round
        self.created: dict[str, Fate] = {}
        self._file = os.path.join(folder, "journal")
        self._replayed = 0
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()
        self._log: int | None = None

    def catch_up(self) -> None:
        try:
            if posix.stat(self._file).st_size == self._replayed:
                return
            with self._lock, _io.FileIO(self._file) as file:
                file.seek(self._replayed)
                for line in file.read().split(b"\n")[:-1]:  # the last one is empty, or still being written
                    self._apply(*json.loads(line))
                    self._replayed += len(line) + 1
        except FileNotFoundError:
            return

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Keeps other threads and processes out. No descriptor is held in between, since a script may close it."""
        import fcntl

        with self._lock:
            if self._log is not None:  # a signal handler or a finalizer, in the middle of a change
                yield
                return
            log = self._log = posix.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                fcntl.flock(log, fcntl.LOCK_EX)
                self.catch_up()
                yield
            finally:
                self._log = None
                fcntl.flock(log, fcntl.LOCK_UN)  # closing would not do, if a fork has copied the descriptor
                posix.close(log)

    def record(self, action: Action, path: str, to: str | None) -> None:
        assert self._log is not None, "only while `changing`"
        posix.write(self._log, json.dumps([action, path, to]).encode() + b"\n")
        self.catch_up()

    def _apply(self, action: str, path: str, to: str | None) -> None:
        if action == "link":
            self._unlink(path)
            self._link(path, to)
        elif action == "forget":  # all that is under `path`
            for child in self._under(path):
                self._unlink(child)
        elif action == "create":
            self.created[path] = "temporary" if to == "temporary" else "checkpoint" if to == "checkpoint" else "kept"
        elif action == "move" and to:  # in the script's view, with all that is under `path`
            for child in self._under(path):
                self._link(to + child[len(path) :], self._unlink(child))
        elif to:
            self._renamed(path, to, is_folder=action == "rename-folder")

    def _renamed(self, place: str, to: str, is_folder: bool) -> None:
        """Follow a rename on disk."""

        def moved(places: Collection[str]) -> list[str]:
            if is_folder:
                return [other for other in places if is_within(other, place)]
            return [place] if place in places else []

        self.created.pop(to, None)
        for old in moved(self.created):
            fate = self.created.pop(old)
            self.created[to + old[len(place) :]] = "kept" if fate == "temporary" and old == place else fate
        for old in moved(self.shown_as):
            self._apply("link", self.shown_as[old], to + old[len(place) :])

    def is_new(self, path: str) -> bool:
        """Whether the run created it, or a folder that it is in."""
        return any(part in self.created for part in lineage(path))

    def _link(self, path: str, to: str | None) -> None:
        self.links[path] = to
        folder, name = os.path.split(path)
        self.names.setdefault(folder, set()).add(name)
        if to is not None:
            self.shown_as[to] = path

    def _unlink(self, path: str) -> str | None:
        to = self.links.pop(path, None)
        folder, name = os.path.split(path)
        self.names.get(folder, set()).discard(name)
        self.shown_as.pop(to or "", None)
        return to

    def _under(self, path: str) -> list[str]:
        folders = [folder for folder in self.names if is_within(folder, path)]
        return [os.path.join(folder, name) for folder in folders for name in self.names[folder]]


def settle(folder: str) -> Changes:
    """After the run, and outside the guard: removes what was only meant for its duration, and tells the rest."""
    journal = Journal(folder)
    journal.catch_up()
    created = journal.created
    diverted = _diverted(journal)
    leftovers = [path for path, fate in created.items() if fate != "kept"]
    # What is left of `checkpoint-4/` without its weights would pass for the one to resume from.
    for numbered in _numbered_checkpoints(journal, diverted):
        diverted = {path for path in diverted if not is_within(path, numbered)} | {numbered + "/"}
        leftovers.append(numbered)
    for path in leftovers:
        _remove(path)
    shown = [path for path in diverted if "temporary" not in map(created.get, lineage(path.rstrip("/")))]
    return Changes(tuple(sorted(shown)), tuple(sorted(_kept(journal, folder))))


def _diverted(journal: Journal) -> set[str]:
    """What the script wrote or deleted, and the disk does not show afterwards."""
    found = {
        _marked(path, path if os.path.lexists(path) else to or path)
        for path, to in journal.links.items()
        if to is not None or (os.path.lexists(path) and not journal.is_new(path))
    }
    for path, fate in journal.created.items():
        elsewhere = path in journal.links or path in journal.shown_as
        if fate == "checkpoint" and os.path.lexists(path) and not elsewhere:
            found.add(_marked(path, path))
    return found


def _numbered_checkpoints(journal: Journal, diverted: set[str]) -> list[str]:
    """The new folders with names like `checkpoint-4` that something was diverted from, the innermost first."""
    folders = {part for path in diverted for part in lineage(os.path.dirname(path.rstrip("/")))}
    return [
        part
        for part in sorted(folders, reverse=True)
        if journal.is_new(part) and _is_folder(part) and _NUMBERED_CHECKPOINT.search(os.path.basename(part))
    ]


def _kept(journal: Journal, scratch: str) -> Iterator[str]:
    """What the run created and is still there."""
    for path in journal.created:
        if not journal.is_new(os.path.dirname(path)) and not is_within(path, scratch) and os.path.lexists(path):
            yield from _listing(path)


def _remove(path: str) -> None:
    with suppress(OSError):
        if _is_folder(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def _marked(path: str, content: str) -> str:
    """`path`, with a slash at its end if `content` is a folder."""
    return f"{path}/" if _is_folder(content) else path


def _is_folder(place: str) -> bool:
    return os.path.isdir(place) and not os.path.islink(place)


def _listing(path: str) -> list[str]:
    files: list[str] = []
    if not os.path.islink(path):
        for folder, _, names in os.walk(path):
            files += (os.path.join(folder, name) for name in names)
            if len(files) > _MOST_FILES_LISTED:
                return [path + "/"]
    return files or [_marked(path, path)]
