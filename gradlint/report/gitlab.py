"""GitLab's Code Quality report."""

from __future__ import annotations

import hashlib

from gradlint.record.finding import Finding, Report
from gradlint.report.json import dumps
from gradlint.report.words import from_checkout, message_with_cell, story


def render(report: Report) -> str:
    issues = [_issue(finding) for finding in report.findings]
    if report.failure is not None:
        # An empty list would read as "all fixed".
        issues.append(
            {
                "check_name": "gradlint-failure",
                "description": f"gradlint failed: {report.failure}",
                "severity": "blocker",
                "fingerprint": hashlib.sha256(b"gradlint-failure").hexdigest()[:32],
                "location": {"path": _path(report.files[0]) if report.files else ".", "lines": {"begin": 1}},
            }
        )
    return dumps(issues)


def _issue(finding: Finding) -> dict[str, object]:
    at = finding.location
    in_cell = at.cell is not None
    return {
        "check_name": finding.rule,
        "description": f"{finding.rule}: {message_with_cell(finding)}",
        "content": {"body": "\n".join(story(finding))},
        "severity": "major" if finding.severity == "error" else "info",
        "fingerprint": finding.fingerprint,
        "location": {
            "path": _path(at.path),
            "lines": {"begin": 1, "end": 1} if in_cell else {"begin": at.line, "end": at.end_line},
        },
    }


def _path(path: str) -> str:
    return from_checkout(path, "CI_PROJECT_DIR")
