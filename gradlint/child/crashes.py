"""An exception that ended the script, in the user's terms."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType

import gradlint
from gradlint.launch.session import Crash
from gradlint.observe.code.frames import is_user_file

_OURS = os.path.dirname(os.path.abspath(gradlint.__file__)) + os.sep
_LONGEST_SUMMARY = 400


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def cause_of(error: BaseException) -> BaseException:
    """`error`, or the exception whose handler called `sys.exit(1)`, as those of Hydra and `mp.spawn` do."""
    cause = error.__context__
    if isinstance(error, SystemExit) and isinstance(cause, Exception) and type(cause).__module__ != "argparse":
        return cause
    return error


def innermost(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The first of `frames` that is the user's, as a path and a line."""
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next(((path, line) for path, line in places if is_user_file(path) and line), ("", 0))


def describe(error: BaseException, advice: str = "") -> Crash:
    if isinstance(error, SyntaxError) and error.filename and error.lineno and os.path.isfile(error.filename):
        return Crash(f"{type(error).__name__}: {error.msg}", error.filename, error.lineno, "", error.offset or 1)
    path, line = innermost(reversed(list(traceback.walk_tb(error.__traceback__))))
    if isinstance(error, SystemExit):
        return Crash(f"exit status {error.code}" if isinstance(error.code, int) else f"exit: {error.code}", path, line)
    lines = [text.strip() for text in _text(error).splitlines() if text.strip()]
    # torch wraps what a worker raised in that worker's whole traceback, which ends with the cause.
    first = lines[-1] if any("Traceback (most recent call last)" in text for text in lines) else "".join(lines[:1])
    summary = f"{type(error).__name__}: {first}" if first else type(error).__name__
    if len(summary) > _LONGEST_SUMMARY:
        summary = summary[:_LONGEST_SUMMARY] + "..."
    return Crash(summary, path, line, advice)


def show(error: BaseException) -> None:
    """Prints what Python would have, without gradlint's frames."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            os.write(2, f"{error.code}\n".encode(errors="backslashreplace"))
        return
    hide_our_frames(error)
    os.write(2, "".join(traceback.format_exception(error)).encode(errors="backslashreplace"))


def hide_our_frames(error: BaseException) -> None:
    """Take gradlint's frames out of its traceback and those of its causes, unless GRADLINT_DEBUG is set."""
    errors = [] if os.environ.get("GRADLINT_DEBUG") else [error]
    for each in errors:
        entries, entry = [], each.__traceback__
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        for kept in reversed(entries):
            if not kept.tb_frame.f_code.co_filename.startswith(_OURS):
                entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno or 0)
        each.with_traceback(entry)
        errors += [cause for cause in (each.__cause__, each.__context__) if cause and cause not in errors]


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
