"""The static check from end to end."""

from __future__ import annotations

import traceback


def describe_crash(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"a bug in gradlint: {type(error).__name__}: {error}{where}\nGRADLINT_DEBUG=1 shows the traceback to report."
