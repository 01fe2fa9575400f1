"""Under torchrun every rank runs its own gradlint. Those on one machine share a session, and the first one reports."""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    index: int = 0  # among the ranks on this machine
    count: int = 1
    everywhere: int = 1

    @classmethod
    def from_environment(cls) -> Ranks:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        try:
            return cls(*(int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")))
        except (KeyError, ValueError):
            return cls()

    @property
    def reports(self) -> bool:
        return self.index == 0

    def make_folder(self) -> str:
        """A private folder that is the same for all of these ranks. Raises OSError."""
        if self.count == 1:
            return os.path.realpath(tempfile.mkdtemp(prefix="gradlint-"))
        # torchrun gives each rank LOGS/attempt_N/RANK/error.json, where LOGS is new for every launch.
        attempt = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
        names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
        launch = [attempt if "attempt" in attempt else os.getppid(), os.getuid(), *map(os.environ.get, names)]
        digest = hashlib.sha256(ascii(launch).encode()).hexdigest()[:24]
        folder = os.path.join(os.path.realpath(tempfile.gettempdir()), f"gradlint-{digest}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(f"{folder} is not a private folder of this user")
        return folder
