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
        elif to:  # a rename on disk

            def moved(places: Collection[str]) -> list[str]:
                if action == "rename":
                    return [path] * (path in places)
                return [place for place in places if is_within(place, path)]

            self.created.pop(to, None)
            for old in moved(self.created):
                fate = self.created.pop(old)
                self.created[to + old[len(path) :]] = "kept" if fate == "temporary" and old == path else fate
            for old in moved(self.shown_as):
                self._apply("link", self.shown_as[old], to + old[len(path) :])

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

    def is_new(path: str) -> bool:
        return any(part in created for part in lineage(path))

    diverted = {
        _marked(path, path if os.path.lexists(path) else to or path)
        for path, to in journal.links.items()
        if to is not None or (os.path.lexists(path) and not is_new(path))
    }
    leftovers = [path for path, fate in created.items() if fate != "kept"]
    for path in leftovers:
        elsewhere = path in journal.links or path in journal.shown_as
        if created[path] == "checkpoint" and os.path.lexists(path) and not elsewhere:
            diverted.add(_marked(path, path))
    # What is left of `checkpoint-4/` without its weights would pass for the one to resume from.
    for part in sorted({part for path in diverted for part in lineage(os.path.dirname(path.rstrip("/")))})[::-1]:
        if is_new(part) and _is_folder(part) and _NUMBERED_CHECKPOINT.search(os.path.basename(part)):
            diverted = {path for path in diverted if not is_within(path, part)} | {part + "/"}
            leftovers.append(part)
    for path in leftovers:
        with suppress(OSError):
            shutil.rmtree(path) if _is_folder(path) else os.unlink(path)
    tops = [path for path in created if not is_new(os.path.dirname(path)) and not is_within(path, folder)]
    kept = filter(os.path.lexists, tops)
    return Changes(
        tuple(sorted(path for path in diverted if "temporary" not in map(created.get, lineage(path.rstrip("/"))))),
        tuple(sorted(listed for path in kept for listed in _listing(path))),
    )


def _marked(path: str, content: str) -> str:
    return path + "/" * _is_folder(content)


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
