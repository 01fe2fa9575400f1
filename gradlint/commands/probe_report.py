"""From what the processes handed in to one report, with the reason if the run showed nothing."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace

from gradlint.commands.probe_request import ProbeRequest
from gradlint.diagnose.merge import combine, merge
from gradlint.launch.launcher import Outcome
from gradlint.launch.ranks import Ranks
from gradlint.launch.session import Crash, Job, ProcessResult
from gradlint.record.catalog import UNREADABLE
from gradlint.record.finding import Location, Probe, Report, Stopped
from gradlint.record.observation import Observation
from gradlint.report.words import place
from gradlint.settings.finishing import relative
from gradlint.source.text import Unreadable

_MAGICS_SKIPPED = "The probe skips `!` lines, and magics other than %cd, %env and %run."


def witnesses(outcome: Outcome) -> list[ProcessResult]:
    """A launcher that only starts its ranks, or a DataLoader worker, may build the model and never train it."""
    trained = [
        result
        for result in outcome.results
        if result.observation and (result.observation.backward_passes or result.observation.crash_explained)
    ]
    return trained or [result for result in outcome.results if result.main][:1]


def judge(request: ProbeRequest, job: Job, outcome: Outcome, static: Report, ranks: Ranks) -> Report:
    """The report, not yet finished."""
    observations = [result.observation for result in witnesses(outcome) if result.observation]
    whole = combine(observations) if len(observations) > 1 else observations[0] if observations else Observation()
    merged = merge(static.findings, whole, allow=tuple(job.allow))

    stopped, crash = _stopped(outcome), _crash(outcome)
    if stopped == "finished" and crash is not None and not merged.backward_passes:
        stopped = "crash"  # of a worker that the script did not look after
    findings = list(merged.findings)
    failure = next((result.failure for result in outcome.results if result.failure), None)
    if failure is None and stopped == "crash" and crash is not None and crash.syntax_column:
        at = _location(job, crash.path, crash.line, crash.syntax_column)
        if not any(
            (found.rule, found.severity, found.location.path) == (UNREADABLE, "error", at.path) for found in findings
        ):
            findings.append(Unreadable(crash.summary, at).finding())
    elif failure is None and stopped == "crash" and not merged.crash_explained:
        failure = _crash_message(request, job, outcome, crash)
    elif failure is None and stopped != "crash" and not merged.backward_passes:
        failure = _nothing_seen(request, job, outcome, stopped)

    emulated = job.device == "emulate" or any(result.emulated for result in outcome.results)
    device = "emulated-cuda" if emulated else merged.device
    notices = [*merged.notices, *(notice for result in outcome.results for notice in result.notices)]
    if len(observations) > 1:
        are_ranks = len({result.rank for result in witnesses(outcome)}) == len(observations)
        notices.append(f"Merged over {len(observations)} {'ranks' if are_ranks else 'processes'}.")
    if ranks.everywhere > ranks.count:
        notices.append(f"This report covers the {ranks.count} of {ranks.everywhere} ranks that ran on this machine.")
    if job.device.startswith("cuda") and device == "cpu" and merged.backward_passes:
        notices.append("The script kept its parameters on the CPU, although a GPU was there for it.")
    if stopped == "timeout" and merged.backward_passes:
        notices.append(f"The time-out of {request.timeout:g} s came first{_whereabouts(job, outcome)}.")
    run = Probe(
        device,
        merged.steps,
        stopped,
        merged.parameters,
        merged.cuts if request.show_cuts else (),
        outcome.changes.diverted,
        outcome.changes.created,
        tuple(dict.fromkeys(notices)),
    )
    skipped = (*static.skipped, *merged.skipped)
    return replace(static, findings=tuple(findings), probe=run, failure=failure or static.failure, skipped=skipped)


def _stopped(outcome: Outcome) -> Stopped:
    if any(outcome.statuses) or not any(result.main for result in outcome.results):
        return outcome.stop or "crash"
    ends = {result.stopped for result in outcome.results if result.main}
    return "finished" if ends == {"finished"} else outcome.stop or "finished"


def _crash(outcome: Outcome) -> Crash | None:
    """Where a process that the script started has crashed, the script's own exception only passes that on."""
    crashes = [(result.main, result.crash) for result in outcome.results if result.crash]
    return next((crash for main, crash in crashes if not main and crash.path), crashes[0][1] if crashes else None)


def _crash_message(request: ProbeRequest, job: Job, outcome: Outcome, crash: Crash | None) -> str:
    name = request.target
    if crash is not None:
        where = f" at {_place(job, crash.path, crash.line)}" if crash.path else ""
        verb = "ended" if crash.summary.startswith("exit") else "crashed"
        advice = crash.advice or _MAGICS_SKIPPED * (job.text != job.written)
        return f"{name} {verb}{where} with {crash.summary}" + f"\n{advice}" * bool(advice)
    if outcome.old_python:
        return f"the probe needs Python 3.11 or later, and {request.python} is Python {outcome.old_python}"
    status = next(filter(None, outcome.statuses), 0)
    if not outcome.results:
        return f"{request.python or sys.executable} did not start as a Python interpreter (exit status {status})"
    if status >= 0:
        return f"{name} ended with exit status {status}"
    advice = "\nThe system does that to a process that takes too much memory." * (-status == signal.SIGKILL)
    return f"{name} was killed by signal {-status} ({signal.strsignal(-status)}){advice}"


def _nothing_seen(request: ProbeRequest, job: Job, outcome: Outcome, stopped: Stopped) -> str:
    name = request.target
    if stopped == "timeout":
        return (
            f"no backward pass seen: {name} timed out after {request.timeout:g} s{_whereabouts(job, outcome)}\n"
            "If it only needs longer to get going, raise --timeout."
        )
    if stopped == "interrupted":
        return f"no backward pass seen: {name} was interrupted{_whereabouts(job, outcome)}"
    if stopped == "steps":
        return f"no backward pass seen: {name} steps its optimizer without calling backward() or autograd.grad()"
    if not any(result.observation for result in outcome.results):
        return f"no backward pass seen: {name} finished without importing torch"
    hint = "To probe a model that has no training script, use `gradlint probe --input SHAPE FILE.py:NAME`."
    return f"no backward pass seen: {name} finished without calling backward() or autograd.grad()\n{hint}"


def _whereabouts(job: Job, outcome: Outcome) -> str:
    result = next((result for result in outcome.results if result.path), None)
    return f", at {_place(job, result.path, result.line)}" if result else ""


def _location(job: Job, filename: str, line: int, column: int = 1) -> Location:
    path, cell, line = job.locate(filename, line)
    return Location(path, line, column, line, column, cell)


def _place(job: Job, filename: str, line: int) -> str:
    at = _location(job, filename, line)
    return place(replace(at, path=relative(at.path)), column=False)
