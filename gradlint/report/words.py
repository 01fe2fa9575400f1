"""Phrases that several formats share."""

from __future__ import annotations

import os
from pathlib import Path

from gradlint.record import catalog
from gradlint.record.finding import Finding, Location


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def place(location: Location, column: bool = True) -> str:
    cell = "" if location.cell is None else f"cell {location.cell}:"
    return f"{location.path}:{cell}{location.line}" + f":{location.column}" * column


def from_checkout(path: str, variable: str) -> str:
    """`path` from the checkout that a CI service names in `variable`, as a job may run in a folder below it."""
    checkout, absolute = os.environ.get(variable), Path(os.path.abspath(path))
    if checkout and absolute.is_relative_to(top := os.path.realpath(checkout)):
        return absolute.relative_to(top).as_posix()
    return path


def rule_name(code: str) -> str:
    return catalog.rules()[code].name


def story(finding: Finding) -> list[str]:
    """What follows the message in a format that shows no code."""
    lines = [f"{place(related.location)}: {related.label}" for related in finding.related]
    lines += [f"observed: {finding.observed}"] * bool(finding.observed)
    return lines + [f"help: {finding.help}"] * bool(finding.help)
