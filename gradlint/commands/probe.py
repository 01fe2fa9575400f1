"""The probe from end to end: run the script, check it meanwhile, and merge the two into one report."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from gradlint.commands.probe_request import ProbeRequest, interpreter, job_for
from gradlint.launch.launcher import Launch
from gradlint.launch.ranks import Ranks
from gradlint.record.finding import Probe, Report
from gradlint.settings.config import Settings, UsageError
from gradlint.settings.finishing import finish
from gradlint.source.text import Unreadable, decode, read_bytes

__all__ = ["ProbeRequest", "probe"]


def probe(request: ProbeRequest, settings: Settings) -> Report | None:
    """The finished report, or None on a rank that leaves it to another. Raises UsageError."""
    if os.name != "posix":
        raise UsageError("the probe runs on Linux and macOS; on Windows, use WSL")
    job, python, ranks = job_for(request, settings), interpreter(request.python), Ranks.from_environment()
    static = Report()

    def check(paths: list[str]) -> None:
        from gradlint.commands.check import static_findings

        nonlocal static
        # No pool: the script needs the cores, and this process has a thread by now, which forking does not survive.
        # No cache: the check hides behind torch's start-up, and a probe should leave nothing in the project.
        files = [Path(path) for path in paths]
        static = static_findings(files, settings, with_imports=True, use_cache=False, jobs=1)

    if job.form == "notebook":
        try:
            source = decode(job.path, read_bytes(job.path))
        except Unreadable as error:
            report = Report((error.finding(),), Probe("cpu", 0, "crash"))
            return finish(report, settings) if ranks.reports else None
        job = replace(job, text=source.text, written=source.written, cells=[list(cell) for cell in source.cells])

    try:
        run = Launch(job, python, request.timeout, ranks)
    except OSError as error:
        raise UsageError(f"cannot start the script: {error.filename or python}: {error.strerror or error}") from error
    with run:
        checked = not (job.path and ranks.reports) or run.meanwhile(lambda: check([job.path]))
        from gradlint.commands.probe_report import judge, witnesses  # here, so that it loads while the script runs

        outcome = run.wait()
    if outcome is None:
        return None
    # Only the run knows where a module is, or which script a launcher went on to start.
    scripts = {result.script for result in witnesses(outcome) if os.path.isfile(result.script)}
    if not checked:
        static = Report(warnings=("the static check was interrupted",))
    elif scripts - {job.path}:
        check(sorted(filter(None, scripts | {job.path})))

    report = finish(judge(request, job, outcome, static, ranks), settings)
    if request.graph is not None:
        from gradlint.picture import write_picture

        sketch = next((result.sketch for result in witnesses(outcome) if result.sketch), None)
        report = write_picture(request.graph, sketch, report)
    return report
