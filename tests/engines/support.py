"""Both engines behind one call, and the two ways in which an engine can be wrong."""

from dataclasses import dataclass
from pathlib import Path

from observer.support import observe

from gradlint.record.finding import Finding
from gradlint.workspace import analyse

ENGINES = ("static", "observer")


class Missed(AssertionError):
    """A bug is not reported, or not as it should be."""


class FalseError(AssertionError):
    """Correct code is given an error."""


@dataclass(frozen=True)
class Answer:
    findings: tuple[Finding, ...]
    # How the run went; the analyzer leaves these as they are.
    crash: type | None = None  # one that a finding explains
    backward_passes: int = 0
    steps: int = 0


def ask(engine, script):
    """What `engine` says of the project in the folder of `script`."""
    if engine == "static":
        findings = analyse(sorted(script.parent.glob("*.py")), jobs=1).findings
        assert not [finding.message for finding in findings if finding.rule == "GRD001"]
        return Answer(findings)
    seen, error = observe(script)
    if error and not seen.crash_explained:
        raise error
    assert seen.crash_explained == (error is not None)
    return Answer(seen.findings, error and type(error), seen.backward_passes, seen.steps)


def said(findings):
    """The findings in a few words, as the reason for a failure."""
    places = [f"{f.severity} {f.rule} at {Path(f.location.path).name}:{f.location.line}" for f in findings]
    return f"gives {', '.join(places) or 'nothing'}"


def forbid_errors(findings):
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise FalseError(f"{said(errors)}: {errors[0].message}")


def require(condition, findings):
    if not condition:
        raise Missed(said(findings))
