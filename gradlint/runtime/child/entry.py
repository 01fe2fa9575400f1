"""Sets up the process that gradlint started, and each Python process that the script starts in turn."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from importlib.util import find_spec
from types import ModuleType, TracebackType
from typing import Any

from gradlint.runtime import devices, guard, processes
from gradlint.runtime.child import compilers, program, trackers
from gradlint.runtime.child.watcher import Watcher
from gradlint.runtime.imports import after_import
from gradlint.runtime.session import Job, Session

_NO_TORCH = """torch is not installed for {python}
Install it there, or name the Python of your training environment with --python PATH."""


def run_main(job_file: str, startup_folder: str) -> None:
    watcher = _prepare(job_file, main=True)
    job = watcher.job
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup_folder, os.environ.get("PYTHONPATH")]))
    os.environ |= compilers.ENVIRONMENT | trackers.environment(watcher.session) | devices.environment(job.device)
    os.environ["MPLBACKEND"] = "agg"  # `plt.show()` would wait for its window to be closed
    processes.adopt_orphans()
    watcher.announce()
    program.enter(job)
    if find_spec("torch") is None:
        watcher.fail(_NO_TORCH.format(python=sys.executable))
    try:
        program.run(job, lambda: watcher.observer)
    except program.CannotRun as error:
        watcher.fail(str(error))
    except BaseException as error:
        watcher.ended_with(error)
        raise


def join(job_file: str) -> None:
    """In a process that the script started: a spawned rank, a DataLoader worker, or any other Python."""
    if any("multiprocessing.resource_tracker" in argument for argument in sys.orig_argv):
        warnings.filterwarnings("ignore", "resource_tracker")  # it takes a run that was cut short for a leak
        return
    watcher = _prepare(job_file, main=False)
    print_exception = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        watcher.ended_with(error)
        print_exception(kind, error, traceback)

    def watch_targets(module: ModuleType) -> None:
        """multiprocessing catches what its target raises, so that it never comes to the hook above."""
        run = module.BaseProcess.run

        def watched(process: Any) -> None:
            try:
                run(process)
            except BaseException as error:
                watcher.ended_with(error)
                raise

        module.BaseProcess.run = watched

    sys.excepthook = excepthook
    after_import("multiprocessing.process", watch_targets)


def _prepare(job_file: str, main: bool) -> Watcher:
    folder, name = os.path.split(job_file)
    session = Session(folder)
    watcher = Watcher(session, Job(**session.read(name)), main)
    if not watcher.job.allow_writes:
        guard.install(folder, projects=[watcher.job.home, watcher.job.path])
    trackers.switch_off(session)
    after_import("torch", watcher.observe)
    # Handlers run last to first, and after the script's threads have ended: all of its work comes before this one.
    atexit.register(watcher.exiting)
    return watcher
