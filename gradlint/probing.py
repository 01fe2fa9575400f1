"""The probe from end to end: run the script, check it meanwhile, and merge the two into one report."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradlint import checking
from gradlint.catalog import rules
from gradlint.config import Settings, UsageError
from gradlint.finding import Finding, Location, Probe, Report, Stopped
from gradlint.finishing import finish, relative
from gradlint.merge import combine, merge
from gradlint.model_spec import ModelSpec, SpecError, is_model_target
from gradlint.report.words import place
from gradlint.runtime.child.program import locate
from gradlint.runtime.launcher import Outcome, Run
from gradlint.runtime.observation import Observation
from gradlint.runtime.ranks import Ranks
from gradlint.runtime.session import Crash, Job, Result
from gradlint.source.selection import UNREADABLE
from gradlint.source.text import Unreadable, decode, read_bytes


@dataclass(frozen=True)
class Request:
    target: str
    arguments: tuple[str, ...] = ()
    module: bool = False
    inputs: tuple[str, ...] = ()
    model_arguments: tuple[str, ...] = ()
    steps: int = 5
    timeout: float = 300.0
    device: str = "auto"
    python: str | None = None
    allow_writes: bool = False
    show_cuts: bool = False
    graph: Path | None = None


def probe(request: Request, settings: Settings) -> Report | None:
    """The finished report, or None on a rank that leaves it to another. Raises UsageError."""
    if os.name != "posix":
        raise UsageError("the probe runs on Linux and macOS; on Windows, use WSL")
    job, python, ranks = _job(request, settings), _python(request.python), Ranks.from_environment()
    static = Report()

    def check(path: str) -> None:
        nonlocal static
        static = checking.static_findings([Path(path)], settings, with_imports=True)

    if job.form == "notebook":
        try:
            source = decode(job.path, read_bytes(job.path))
        except Unreadable as error:
            report = Report((_unreadable(error.reason, error.location),), Probe("cpu", 0, "crash"))
            return finish(report, settings) if ranks.reports else None
        job = replace(job, text=source.text, cells=[list(cell) for cell in source.cells])

    try:
        with Run(job, python, request.timeout, ranks) as run:
            checked = not (job.path and ranks.reports) or run.meanwhile(lambda: check(job.path))
            outcome = run.wait()
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror or error}") from error
    if outcome is None:
        return None
    if not job.path and (script := next((result.script for result in outcome.results if result.main), "")):
        check(script)
    if not checked:
        static = Report(warnings=("the static check was interrupted",))

    report, sketch = judge(request, job, outcome, static, ranks)
    report = finish(report, settings)
    if request.graph is not None:
        from gradlint.picture import write_picture

        report = write_picture(request.graph, sketch, report)
    return report


def judge(
    request: Request, job: Job, outcome: Outcome, static: Report, ranks: Ranks
) -> tuple[Report, dict[str, Any] | None]:
    """The unfinished report, and the sketch of the graph."""
    seen = [(result, Observation.from_json(result.observation)) for result in outcome.results if result.observation]
    # A launcher that only starts its ranks, or a DataLoader worker, may build the model and never train it.
    trained = [(result, found) for result, found in seen if found.backward_passes or found.crash_explained]
    witnesses = trained or [(result, found) for result, found in seen if result.main][:1]
    observations = [found for _, found in witnesses] or [Observation()]
    whole = combine(observations) if len(observations) > 1 else observations[0]
    merged = merge(static.findings, whole, allow=tuple(job.allow))

    stopped = _stopped(outcome)
    findings = list(merged.findings)
    failure = next((result.failure for result in outcome.results if result.failure), None)
    crash = _crash(outcome) if stopped == "crash" else None
    if failure is None and crash is not None and crash.syntax_column:
        at = _location(job, crash.path, crash.line, crash.syntax_column)
        if not any(found.rule == UNREADABLE and found.location.path == at.path for found in findings):
            findings.append(_unreadable(crash.summary, at))
    elif failure is None and stopped == "crash" and not merged.crash_explained:
        failure = _crash_message(request, job, outcome, crash)
    elif failure is None and stopped != "crash" and not merged.backward_passes:
        failure = _nothing_seen(request, job, outcome, stopped)

    emulated = job.device == "emulate" or any(result.emulated for result in outcome.results)
    device = "emulated-cuda" if emulated else merged.device
    notices = [*merged.notices, *(notice for result in outcome.results for notice in result.notices)]
    if len(trained) > 1:
        notices.append(f"Merged over {len(trained)} ranks.")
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
    sketch = next((result.sketch for result, _ in witnesses if result.sketch), None)
    return replace(static, findings=tuple(findings), probe=run, failure=failure or static.failure), sketch


def _job(request: Request, settings: Settings) -> Job:
    target = request.target
    job = Job(
        "module",
        target,
        list(request.arguments),
        steps=request.steps,
        device=request.device,
        allow=list(settings.allow),
        allow_writes=request.allow_writes,
        graph=request.graph is not None,
        home=os.getcwd(),
    )
    is_model = not request.module and is_model_target(target) and not os.path.exists(target)
    if (request.inputs or request.model_arguments) and not is_model:
        raise UsageError(f"--input and --arg are for a model, named as FILE.py:NAME, and `{target}` is not one")
    if request.module:
        if target.endswith(".py") or "/" in target or not all(target.split(".")):
            raise UsageError(f"-m takes the name of a module, such as `package.train`, and `{target}` is not one")
        return job
    path = target
    if is_model:
        if request.arguments:
            raise UsageError(f"`{request.arguments[0]}` comes after {target}; options go before it")
        try:
            path = str(ModelSpec.parse(target, request.inputs, request.model_arguments).path)
        except SpecError as error:
            raise UsageError(str(error)) from None
        job = replace(job, form="model", inputs=list(request.inputs), arguments=list(request.model_arguments))
    else:
        job = replace(job, form="notebook" if target.lower().endswith(".ipynb") else "script")
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder; name the training script, or a module with -m")
    if not os.path.isfile(path):
        launcher = os.path.basename(path).startswith(("python", "torchrun")) and shutil.which(path)
        raise UsageError(f"{path}: no such file" + "; name the script itself, with no interpreter" * bool(launcher))
    path = os.path.abspath(path)
    return replace(job, path=path, allow=list(settings.for_path(Path(path)).allow))


def _python(given: str | None) -> str:
    """Never resolves links: a virtual environment's Python is a link, and its place is what selects the packages."""
    if given is None:
        return sys.executable
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if found is None:
        raise UsageError(f"--python: {given} is neither a Python interpreter nor a virtual environment")
    return os.path.abspath(found)


def _stopped(outcome: Outcome) -> Stopped:
    if any(outcome.statuses) or not any(result.main for result in outcome.results):
        return outcome.stop or "crash"
    ends = {result.stopped for result in outcome.results if result.main}
    return "finished" if ends == {"finished"} else outcome.stop or "finished"


def _crash(outcome: Outcome) -> Crash | None:
    """Where a process that the script started has crashed, the script's own exception only passes that on."""
    crashes = [(result.main, result.crash) for result in outcome.results if result.crash]
    return next((crash for main, crash in crashes if not main and crash.path), crashes[0][1] if crashes else None)


def _crash_message(request: Request, job: Job, outcome: Outcome, crash: Crash | None) -> str:
    name = request.target
    if crash is not None:
        where = f" at {_place(job, crash.path, crash.line)}" if crash.path else ""
        verb = "ended" if crash.summary.startswith("exit") else "crashed"
        return f"{name} {verb}{where} with {crash.summary}" + f"\n{crash.advice}" * bool(crash.advice)
    if outcome.old_python:
        return f"the probe needs Python 3.11 or later, and {request.python} is Python {outcome.old_python}"
    status = next(filter(None, outcome.statuses), 0)
    if not outcome.results:
        return f"{request.python or sys.executable} did not start as a Python interpreter (exit status {status})"
    if status >= 0:
        return f"{name} ended with exit status {status}"
    advice = "\nThe system does that to a process that takes too much memory." * (-status == signal.SIGKILL)
    return f"{name} was killed by signal {-status} ({signal.strsignal(-status)}){advice}"


def _nothing_seen(request: Request, job: Job, outcome: Outcome, stopped: Stopped) -> str:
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
    result: Result | None = next((result for result in outcome.results if result.path), None)
    return f", at {_place(job, result.path, result.line)}" if result else ""


def _location(job: Job, filename: str, line: int, column: int = 1) -> Location:
    path, cell, line = locate(job, filename, line)
    return Location(path, line, column, line, column, cell)


def _place(job: Job, filename: str, line: int) -> str:
    at = _location(job, filename, line)
    return place(replace(at, path=relative(at.path)), column=False)


def _unreadable(reason: str, at: Location) -> Finding:
    return Finding(UNREADABLE, "error", "static", reason, rules()[UNREADABLE].help, at)
