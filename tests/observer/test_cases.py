"""The labelled projects under fixtures/, judged by the run alone."""

import json
from pathlib import Path

import pytest
from observer.support import observe, summary

CASES = Path(__file__).parents[2] / "fixtures" / "cases"


def scripts(kind):
    found = sorted(CASES.glob(f"*/{kind}/train.py"))
    assert found
    return pytest.mark.parametrize("script", found, ids=lambda script: script.parents[1].name)


@pytest.fixture(autouse=True)
def _leave_no_bytecode(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)


@scripts("clean")
def test_a_correct_project_is_quiet(script):
    seen, error = observe(script)
    assert (error, summary(seen)) == (None, [])


@scripts("broken")
def test_a_broken_project_has_one_error_on_a_culprit_line(script):
    seen, error = observe(script)
    [finding] = seen.findings
    at = finding.location
    lines = {f"{Path(at.path).relative_to(script.parent)}:{line}" for line in range(at.line, at.end_line + 1)}
    assert lines & set(json.loads((script.parents[1] / "case.json").read_text())["culprit"]), summary(seen)
    assert finding.severity == "error" and finding.victims
    assert seen.crash_explained == (error is not None)
