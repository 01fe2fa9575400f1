"""Phrases that several formats share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from gradlint.record import catalog
from gradlint.record.finding import Finding, Location


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Sequence[str], most: int) -> str:
    """The first `most` of `names`, and how many more there are."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def place(location: Location, column: bool = True) -> str:
    cell = "" if location.cell is None else f"cell {location.cell}:"
    line = f"{location.path}:{cell}{location.line}"
    return f"{line}:{location.column}" if column else line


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
    return lines + [f"{heading}: {text}" for heading, text in remarks(finding)]


def remarks(finding: Finding) -> list[tuple[str, str]]:
    """(heading, text) of what the run observed, why it is only a note, and the help, where the finding has them."""
    texts = {"observed": finding.observed, "doubt": finding.doubt, "help": finding.help}
    return [(heading, text) for heading, text in texts.items() if text]


def message_with_cell(finding: Finding) -> str:
    """The message for a format that cannot point into a notebook's cell."""
    at = finding.location
    return finding.message if at.cell is None else f"{finding.message} ({place(at)})"
