"""Runs a notebook's cells from top to bottom, in one namespace and without Jupyter."""

from __future__ import annotations
import __future__

import ast
import builtins
import inspect
import linecache
import os
import re
import runpy
import sys
from typing import Any

from gradlint.launch.session import Job

# The magics that later cells depend on. All others, and `!` lines, have been masked and do nothing.
_MAGIC = re.compile(r"(?P<indent>[ \t]*)%(?P<name>cd|env|set_env|run)[ \t]+(?P<rest>[^\s-].*)")


def run(job: Job, namespace: dict[str, Any]) -> None:
    shown = [line + "\n" for line in job.text.split("\n")]
    linecache.cache[job.path] = (len(job.text), None, shown, job.path)  # with no time, it is never read again
    vars(builtins).update(display=_display, _gradlint_magic=_magic)
    lines = list(map(_with_magic, shown, job.written.split("\n")))
    # An indented cell has been given a line of its own to open the block.
    starts = [first - 2 if shown[first - 2] == "if True:\n" else first - 1 for first, _ in job.cells] or [0]
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    loop = None
    # One cell at a time, as each may begin with a `__future__` import, and an early one trains before a late one fails.
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        code = compile("\n" * start + "".join(lines[start:end]), job.path, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        result = eval(code, namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            import asyncio

            loop = loop or asyncio.new_event_loop()
            loop.run_until_complete(result)


def _with_magic(masked: str, written: str) -> str:
    magic = _MAGIC.fullmatch(written)
    if magic is None or masked.strip() != "0":  # the same words in a string, or in a cell of another language
        return masked
    return f"{magic['indent']}_gradlint_magic({magic['name']!r}, {magic['rest'].strip()!r}, globals())\n"


def _magic(name: str, rest: str, namespace: dict[str, Any]) -> None:
    import shlex

    def value(match: re.Match[str]) -> str:
        try:
            return str(eval(match[1] or match[2], namespace))
        except Exception:  # IPython leaves it as it is, too
            return match[0]

    rest = re.sub(r"\$?\{([^{}]+)\}|\$(\w+)", value, rest)
    if name == "cd":
        try:
            os.chdir(os.path.expanduser(rest.strip("'\"")))
        except OSError as error:  # such as Colab's /content; Jupyter says so and goes on
            print(error)
    elif name == "run":
        before, sys.argv = sys.argv, shlex.split(rest)
        path = os.path.abspath(sys.argv[0] if os.path.isfile(sys.argv[0]) else f"{sys.argv[0]}.py")
        sys.path.insert(0, os.path.dirname(path))
        made = runpy.run_path(path, run_name="__main__") if path.endswith(".py") else {}
        namespace.update({key: item for key, item in made.items() if not key.startswith("__")})
        sys.argv = before
    elif assignment := re.fullmatch(r"(\w+)(?:\s*=\s*|\s+)(.*)", rest):
        os.environ[assignment[1]] = assignment[2]


def _display(*objects: object, **options: Any) -> None:
    for shown in objects:
        print(shown)
