"""What a check reports, in the interpreter's terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradlint.record.catalog import rules
from gradlint.record.finding import Finding, Hint, Location, Related, Severity
from gradlint.static.checks import names
from gradlint.static.python.values import Site
from gradlint.static.trace import Trace


@dataclass(frozen=True)
class Diagnosis:
    rule: str
    site: Site
    message: str
    label: str
    victims: int
    related: Sequence[tuple[str, Site | None]] = ()
    help: str = ""  # if not the rule's own
    severity: Severity = "error"
    hints: frozenset[Hint] = frozenset()
    stand_ins: int = 0  # the trainables that get gradient in the victims' place
    yields: bool = True  # it is left out if an earlier diagnosis explains all its victims
    about_victims: bool = True  # a run in which the victims do train disproves it

    def finding(self, trace: Trace) -> Finding:
        related = {site: label for label, site in reversed(self.related) if site is not None and site != self.site}
        return Finding(
            self.rule,
            self.severity,
            "static",
            self.message,
            self.help or rules()[self.rule].help,
            locate(self.site),
            self.label,
            tuple(names.of_leaves(trace, self.victims)),
            tuple(Related(label, locate(site)) for site, label in reversed(related.items())),
            hints=self.hints,
        )


def locate(site: Site) -> Location:
    return site.file.source.locate(site.start, site.end)
