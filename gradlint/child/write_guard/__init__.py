"""Keeps a probe from replacing someone's `best.pt` with a five-step model.

Checkpoints, and every change to a file that was there before the run, go to a scratch folder. The script cannot
tell: it reads back what it wrote, and what it deleted is gone. This guards against accidents, and is no sandbox.
"""

from __future__ import annotations

import _io
import io
import os
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradlint.observe import patching

if TYPE_CHECKING:
    from gradlint.child.write_guard.calls import Calls

# Variables that name a cache, each with the folders in it that are one. The rest of a `_HOME` may hold anything.
_CACHES = {
    "XDG_CACHE_HOME": [""],
    "HF_HOME": ["hub", "datasets", "modules", "xet"],
    "HF_HUB_CACHE": [""],
    "HF_DATASETS_CACHE": [""],
    "TORCH_HOME": ["hub"],
    "TORCH_EXTENSIONS_DIR": [""],
    "TORCHINDUCTOR_CACHE_DIR": [""],
    "TRITON_CACHE_DIR": [""],
}

_calls: Calls | None = None
_undo: list[tuple[dict[str, Any], str, Any]] = []


def install(folder: str, projects: Sequence[str]) -> None:
    """Guard files for the rest of the process. A cache folder is exempt, unless it holds one of `projects`."""
    global _calls
    from gradlint.child.write_guard import libraries
    from gradlint.child.write_guard.calls import Calls
    from gradlint.child.write_guard.journal import is_within
    from gradlint.child.write_guard.overlay import Overlay

    homes = [os.path.realpath(project) for project in projects if project]
    calls = _calls = Calls(Overlay(folder, [c for c in _caches() if not any(is_within(home, c) for home in homes)]))

    def init(file: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) < 4 and kwargs.get("opener") is None:
            kwargs["opener"] = calls.opener
        _io.FileIO.__init__(file, *args, **kwargs)

    replacements: dict[int, Any] = {id(io.FileIO): patching.subclass(io.FileIO, "io", __init__=init)}
    for real, function in calls.replacements().items():
        standin = replacements[id(real)] = patching.Builtin(real, function, "io" if real is _io.open else "os")
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if real in able:
                able.add(standin)
    _replace_everywhere(replacements)
    libraries.install(calls)


def _replace_everywhere(replacements: dict[int, Any]) -> None:
    """Put each replacement wherever a module holds the object of that id."""
    # Besides `os`, `io` and `builtins`, any module that has said `from os import remove`, as `bz2` does for `open`.
    for name, module in list(sys.modules.items()):
        if name not in ("posix", "_io"):
            namespace = getattr(module, "__dict__", {})
            for key, value in list(namespace.items()):
                if id(value) in replacements:
                    _undo.append((namespace, key, value))
                    namespace[key] = replacements[id(value)]
    # Python 3.13's `Path.glob` keeps its own references, in a class.
    if globber := getattr(sys.modules.get("glob"), "_StringGlobber", None):
        for name in ("scandir", "lstat"):
            if id(getattr(globber, name, None)) in replacements:
                setattr(globber, name, getattr(os, name))


def checkpoint_path(name: Any) -> Any:
    """Where to write the checkpoint that the script calls `name`."""
    return name if _calls is None else _calls.to_write(name, fate="checkpoint")


def discard(folder: str) -> None:
    """Cleans up after a run whose gradlint was killed. It lifts the guard, so the process must not go on."""
    from gradlint.child.write_guard.journal import settle

    for namespace, key, value in _undo:
        namespace[key] = value
    settle(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _caches() -> list[str]:
    import getpass

    folders = [os.path.expanduser(name) for name in ("~/.cache", "~/Library/Caches", "~/.triton", "~/.nv")]
    for variable, parts in _CACHES.items():
        if value := os.environ.get(variable):
            folders += [os.path.join(os.path.expanduser(value), part) for part in parts]
    try:
        folders.append(os.path.join(os.environ.get("TMPDIR") or "/tmp", f"torchinductor_{getpass.getuser()}"))
    except (KeyError, OSError):  # a container's user may have no name
        folders.append(os.path.join(os.environ.get("TMPDIR") or "/tmp", f"torchinductor_uid_{os.getuid()}"))
    return [os.path.realpath(folder) for folder in folders]
