"""Starts the script in a process of its own, and sees to it that the run ends and leaves nothing behind."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

import gradlint
from gradlint.child.write_guard.journal import Changes, settle
from gradlint.launch import processes
from gradlint.launch.ranks import Ranks
from gradlint.launch.session import JOB_VARIABLE, Job, ProcessResult, Session
from gradlint.record.finding import Stopped

T = TypeVar("T")

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(gradlint.__file__)), "child", "startup")

_POLL = 0.01
_TIME_TO_ANSWER = 10.0  # for a process that was asked to stop
_TIME_TO_EXIT = 10.0  # for Python's own shutdown, once the script has finished


@dataclass(frozen=True)
class Outcome:
    results: list[ProcessResult]
    stop: Stopped | None  # why the processes were asked to stop, if they were
    statuses: list[int]  # for each rank, the exit status of its script; negative for a signal, 0 if gradlint ended it
    changes: Changes
    old_python: str | None = None  # the interpreter's version, where it is too old to start the job


class Launch:
    """A context manager. The script runs, and its time counts, while the body of the `with` does other work."""

    def __init__(self, job: Job, python: str, timeout: float, ranks: Ranks) -> None:
        """Starts the script. Raises OSError if that cannot be done."""
        self._ranks = ranks
        self._deadline = time.monotonic() + timeout
        self._interrupts = 0
        self._busy = False
        with ExitStack() as stack:
            self._session = Session(self._ranks.make_folder())
            stack.callback(self._clean_up)
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                        stack.callback(signal.signal, number, signal.signal(number, self._interrupt))
            self._session.write(f"rank-{self._ranks.index}", os.getpid())
            job_file = self._session.write(f"job-{self._ranks.index}", job)
            # In a session of its own, the script does not get the terminal's Ctrl-C, which it might swallow.
            self._child = subprocess.Popen(
                [python, os.path.join(STARTUP_FOLDER, "sitecustomize.py")],
                env=os.environ | {JOB_VARIABLE: job_file, "PYTHONUNBUFFERED": "1"},
                stdout=2,
                start_new_session=True,
            )
            self._supervisor = threading.Thread(target=self._supervise)
            self._supervisor.start()
            stack.callback(self._abandon)
            self._undo = stack.pop_all()

    def __enter__(self) -> Launch:
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def meanwhile(self, work: Callable[[], T]) -> T | None:
        """What `work` gives, done while the script runs. None if a second Ctrl-C cut it short."""
        try:
            self._busy = True
            done = work()
            self._busy = False
        except KeyboardInterrupt:
            return None
        finally:
            self._busy = False
        return done

    def wait(self) -> Outcome | None:
        """None on a rank that leaves the report to another."""
        self._supervisor.join()
        if not self._ranks.reports:
            return None
        statuses = [self._status_of(index) for index in range(self._ranks.count)]
        session = self._session
        changes = settle(session.folder)
        return Outcome(session.results(), session.stop_reason(), statuses, changes, session.read("old-python"))

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupts += 1
        if self._busy and self._interrupts > 1:
            raise KeyboardInterrupt

    def _abandon(self) -> None:
        self._interrupts += 2
        self._supervisor.join()

    def _clean_up(self) -> None:
        if self._ranks.reports:
            shutil.rmtree(self._session.folder, ignore_errors=True)

    def _should_stop(self) -> bool:
        if self._interrupts:
            self._session.ask_to_stop("interrupted")
        elif time.monotonic() > self._deadline:
            self._session.ask_to_stop("timeout")
        return self._session.stop_reason() is not None

    def _supervise(self) -> None:
        child, session = self._child, self._session
        try:
            while child.poll() is None and not self._should_stop() and child.pid not in session.pids("final"):
                time.sleep(_POLL)
            self._wait_until(lambda: child.poll() is not None or self._should_stop(), _TIME_TO_EXIT)
            if child.poll():
                session.ask_to_stop("crash")
            if session.stop_reason() is not None:
                self._wait_until(self._all_answered, _TIME_TO_ANSWER)
        finally:
            status = child.poll()
            if status is None:
                processes.end([child.pid, *processes.descendants(child.pid)])
            # After a segfault there is no tree to walk. Watched orphans in other groups exit when the session goes.
            processes.end_group(child.pid)
            child.wait()
            session.write(f"status-{self._ranks.index}", status or 0)

    def _all_answered(self) -> bool:
        self._child.poll()
        silent = self._session.pids("interim") - self._session.pids("final")
        return not any(map(processes.is_running, silent))

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline and self._interrupts < 2:
            time.sleep(_POLL)

    def _status_of(self, index: int) -> int:
        session = self._session

        def ended() -> bool:
            pid = session.read(f"rank-{index}")
            gone = pid is not None and not processes.is_running(pid)
            return gone or session.read(f"status-{index}") is not None

        while not ended() and not self._should_stop():
            time.sleep(_POLL)
        self._wait_until(ended, _TIME_TO_ANSWER + _TIME_TO_EXIT)
        return int(session.read(f"status-{index}") or 0)
