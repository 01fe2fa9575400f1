"""Libraries that open files in C++ or Rust, where the guard cannot see. They are handed the right path instead."""

from __future__ import annotations

import functools
import os
import posix
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from gradlint.child.imports import after_import
from gradlint.child.write_guard.calls import Calls, naming, place_of_descriptor
from gradlint.observe import patching


@dataclass(frozen=True)
class Native:
    module: str
    function: str
    use: Literal["read", "write", "update", "checkpoint", "by-mode"]
    position: int  # of the path among the arguments
    keyword: str


NATIVES = (
    Native("torch.serialization", "save", "checkpoint", 1, "f"),
    Native("torch.serialization", "load", "read", 0, "f"),
    Native("torch.jit", "load", "read", 0, "f"),
    Native("torch.jit", "RecursiveScriptModule.save", "checkpoint", 1, "f"),
    Native("torch.package.package_exporter", "PackageExporter.__init__", "checkpoint", 1, "f"),
    Native("torch.package.package_importer", "PackageImporter.__init__", "read", 1, "file_or_buffer"),
    Native("torch.export", "save", "checkpoint", 1, "f"),
    Native("torch.export", "load", "read", 0, "f"),
    Native("safetensors", "serialize_file", "checkpoint", 1, "filename"),
    Native("safetensors", "safe_open", "read", 0, "filename"),
    Native("tokenizers", "Tokenizer.save", "write", 1, "path"),
    Native("tokenizers", "Tokenizer.from_file", "read", 0, "path"),
    Native("sqlite3", "connect", "update", 0, "database"),
    Native("h5py", "File.__init__", "by-mode", 1, "name"),
    Native("cv2", "imwrite", "write", 0, "filename"),
    Native("cv2", "imread", "read", 0, "filename"),
)


def install(calls: Calls) -> None:
    for native in NATIVES:
        after_import(native.module, functools.partial(_patch, calls, native))

    def reexport(torch: ModuleType) -> None:
        """Only matters where torch was imported before the guard."""
        vars(torch).update(save=torch.serialization.save, load=torch.serialization.load)

    after_import("torch", reexport)


def _patch(calls: Calls, native: Native, module: ModuleType) -> None:
    *classes, name = native.function.split(".")
    try:
        owner = functools.reduce(getattr, classes, module)
        real = getattr(owner, name)
    except AttributeError:  # another version, or the user's own module of that name
        return

    def route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        position, keyword = native.position, native.keyword
        if keyword in kwargs:
            return args, kwargs | {keyword: _route(calls, native, kwargs[keyword], args, kwargs)}
        if position < len(args):
            args = (*args[:position], _route(calls, native, args[position], args, kwargs), *args[position + 1 :])
        return args, kwargs

    @functools.wraps(real, updated=())
    def routed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = route(args, kwargs)
        return real(*args, **kwargs)

    replacement: Callable[..., Any] = routed
    if isinstance(real, type):
        with suppress(TypeError):  # most Rust classes cannot be subclassed
            replacement = patching.subclass(real, native.module, __new__=lambda _, *a, **k: routed(*a, **k))
    elif classes and native.position == 0:
        replacement = staticmethod(routed)
    with suppress(TypeError, AttributeError):  # an immutable class
        setattr(owner, name, replacement)


def _route(calls: Calls, native: Native, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    use = native.use
    if not isinstance(name, str | bytes | os.PathLike):
        if use == "checkpoint":
            with suppress(AttributeError, OSError, ValueError):  # not a file on disk
                calls.overlay.discard_later(place_of_descriptor(name.fileno()))
        return name
    if use == "update":
        return _route_database(calls, os.fsdecode(name), bool(kwargs.get("uri")))
    if use == "by-mode":
        mode = kwargs.get("mode") or "".join(args[native.position + 1 :][:1]) or "r"
        use = "read" if mode == "r" else "write" if mode == "w" else "update"
    with naming(name):
        try:
            if use == "read":
                return calls.to_read(name)
            return calls.to_write(name, use == "update", fate="checkpoint" if use == "checkpoint" else "kept")
        except (FileNotFoundError, NotADirectoryError):
            # Where the disk agrees that the folder is missing, the library fails in its own way, as scripts expect.
            if _is_really_missing(os.path.dirname(os.path.abspath(name))):
                return name
            raise


def _route_database(calls: Calls, name: str, uri: bool) -> Any:
    from urllib.parse import quote, unquote, urlsplit

    if name == ":memory:" or (uri and ("mode=memory" in name or name.startswith("file::memory:"))):
        return name
    parts = urlsplit(name) if uri and name.startswith("file:") else None
    path = unquote(parts.path) if parts else name
    try:
        if parts and "mode=ro" in parts.query:
            place = calls.to_read(path)
        else:
            before = calls.to_read(path) if os.path.exists(path) else path
            place = calls.to_write(path, keep_content=True)
            _copy_log(before, place)
    except (FileNotFoundError, NotADirectoryError):
        if _is_really_missing(os.path.dirname(os.path.abspath(path))):
            return name
        raise
    return f"file:{quote(place)}?{parts.query}" if parts else place


def _copy_log(database: str, copy: str) -> None:
    """Copy the write-ahead log too, since the latest rows may be nowhere else."""
    if database != copy and os.path.exists(f"{database}-wal"):
        shutil.copyfile(f"{database}-wal", f"{copy}-wal")


def _is_really_missing(folder: Any) -> bool:
    return not posix.access(folder, os.F_OK)
