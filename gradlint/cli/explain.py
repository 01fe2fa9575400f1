"""`gradlint explain`."""

from __future__ import annotations

import sys

import click

from gradlint.cli.streams import wants_color, write
from gradlint.record import catalog
from gradlint.report.style import Line, to_terminal
from gradlint.settings import selection
from gradlint.settings.config import UsageError


@click.command(short_help="Show a rule's page, or list the rules.")
@click.argument("rule", required=False, default="ALL")
def explain(rule: str) -> None:
    """Show the page of RULE, given by code or name: the mistake, a broken example and its fix.

    Without RULE, or with a prefix such as GRD3, list the rules.
    """
    found = catalog.find_rule(rule)
    write(sys.stdout, to_terminal(_page(found) if found else _listing(rule), wants_color(sys.stdout)))


def _page(rule: catalog.Rule) -> list[Line]:
    lines: list[Line] = []
    in_code = False
    for line in rule.page.splitlines():
        fence = line.startswith("```")
        in_code ^= fence
        lines.append([("frame" if fence else "bold" if line.startswith("#") and not in_code else "", line)])
    return lines


def _listing(selector: str) -> list[Line]:
    try:
        rules = [catalog.rules()[code] for code in sorted(selection.codes(selector))]
    except selection.UnknownRule as error:
        raise UsageError(str(error)) from error
    width = max(len(rule.name) for rule in rules)
    return [[("bold", rule.code), ("", f"  {rule.name:<{width}}  {rule.summary}")] for rule in rules]
