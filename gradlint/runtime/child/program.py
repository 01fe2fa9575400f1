"""Runs a script, module, notebook or model as its own `__main__`, the way that `python` or Jupyter would."""

from __future__ import annotations
import __future__

import ast
import builtins
import inspect
import linecache
import os
import runpy
import sys
from bisect import bisect_right
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gradlint.runtime import devices
from gradlint.runtime.session import Job

if TYPE_CHECKING:
    from gradlint.runtime.observer import Observer


class CannotRun(Exception):
    """The command line names something that cannot be run. The text is a finished message."""


def enter(job: Job) -> None:
    """Gives the process the arguments, the import path and the working directory that the program expects."""
    if job.form == "model":
        return
    if job.form == "notebook":
        os.chdir(os.path.dirname(job.path))
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(job.path)) if job.form == "script" else os.getcwd())
    sys.argv = ["-m" if job.form == "module" else job.target, *job.arguments]
    sys.orig_argv = [sys.orig_argv[0], *["-m"] * (job.form == "module"), job.target, *job.arguments]


def run(job: Job, observer: Callable[[], Observer | None]) -> None:
    # runpy would take the module away again on return, while threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    match job.form:
        case "script":
            _run_script(job, main)
        case "module":
            _run_module(job)
        case "notebook":
            _run_notebook(job, main)
        case "model":
            _run_model(job, observer)


def locate(job: Job, filename: str, line: int) -> tuple[str, int | None, int]:
    """The path, the cell and the line there, for a line of running code."""
    if job.form == "notebook" and filename == job.path and job.cells:
        first, cell = job.cells[max(bisect_right(job.cells, line, key=lambda entry: entry[0]) - 1, 0)]
        return filename, cell, line - first + 1
    return os.path.abspath(filename), None, line


def _run_script(job: Job, main: ModuleType) -> None:
    vars(main).update(__file__=job.path, __cached__=None, __loader__=SourceFileLoader("__main__", job.path))
    with open(job.path, "rb") as file:
        source = file.read()
    exec(compile(source, job.path, "exec", dont_inherit=True), vars(main))


def _run_module(job: Job) -> None:
    parts = job.target.split(".")
    for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
        spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
        if spec is None or (name != job.target and spec.submodule_search_locations is None):
            raise CannotRun(f"no module named `{job.target}` for {sys.executable}")
    if spec and spec.submodule_search_locations is not None and find_spec(f"{job.target}.__main__") is None:
        raise CannotRun(f"`{job.target}` is a package without a `__main__` module, so it cannot be run")
    runpy._run_module_as_main(job.target)  # type: ignore[attr-defined]  # the function behind `python -m`


def _run_notebook(job: Job, main: ModuleType) -> None:
    lines = [line + "\n" for line in job.text.split("\n")]
    linecache.cache[job.path] = (len(job.text), None, lines, job.path)  # with no time, it is never read again
    vars(builtins).update(display=_display)
    starts = [first - 1 for first, _ in job.cells] or [0]
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    loop = None
    # One cell at a time, as each may begin with a `__future__` import, and an early one trains before a late one fails.
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        code = compile("\n" * start + "".join(lines[start:end]), job.path, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        result = eval(code, vars(main))
        if code.co_flags & inspect.CO_COROUTINE:
            import asyncio

            loop = loop or asyncio.new_event_loop()
            loop.run_until_complete(result)


def _display(*objects: object, **options: Any) -> None:
    for shown in objects:
        print(shown)


def _run_model(job: Job, observer: Callable[[], Observer | None]) -> None:
    import torch  # noqa: F401  # the observer starts with it, and must see all of the model's code

    from gradlint.model_spec import ModelSpec
    from gradlint.runtime.model_form import ModelError, run_model

    spec, watching = ModelSpec.parse(job.target, job.inputs, job.arguments), observer()
    assert watching is not None
    try:
        run_model(spec, job.steps, devices.for_model(job.device), watching)
    except ModelError as error:
        raise CannotRun(str(error)) from None
