"""Comments that silence findings: ruff's `noqa`, and gradlint's own, which `ruff --fix` leaves alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gradlint.record import catalog
from gradlint.settings import selection
from gradlint.source.statements import Statement

_CODES = r"(?:\s*+:\s*+(?P<codes>(?:[A-Z]++\d++[\s,]*+)*+))?"
_NOQA = re.compile(rf"#\s*+(?P<file>gradlint\s*+:\s*+)?(?i:noqa)(?![\w-]){_CODES}")
_IGNORE = re.compile(r"#\s*+gradlint\s*+:\s*+(?P<verb>[\w-]*+)(?P<rest>[^#]*+)")
_WORD = re.compile(r"[\w-]++")
_SELECTORS = re.compile(r"\s*+\[([^\]]*+)\]")


class Suppressions:
    """What the comments of one file silence. `problems` holds (offset of the statement, what is wrong)."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.problems: list[tuple[int, str]] = []
        self._everywhere: set[str] = set()
        self._by_start: dict[int, set[str]] = {}
        # Comments above a statement, and a definition's decorators, share one set with it.
        rules: set[str] = set()
        for statement in statements:
            for comment in statement.comments:
                rules |= self._read(comment, statement)
            self._by_start[statement.start] = rules
            if statement.code and not statement.code.startswith("@"):
                rules = set()

    def silences(self, rule: str, statement: Statement | None) -> bool:
        return rule in self._everywhere or (statement is not None and rule in self._by_start[statement.start])

    def _read(self, comment: str, statement: Statement) -> set[str]:
        """The rules that `comment` silences in its statement. Those for the whole file are noted on the way."""
        rules: set[str] = set()
        for match in _NOQA.finditer(comment):
            named = selection.codes("ALL") if match["codes"] is None else self._noqa(match["codes"], statement)
            if match["codes"] == "" and (word := _WORD.match(comment, match.end())) and catalog.find_rule(word[0]):
                self.problems.append((statement.start, f"`noqa` needs codes; write `# gradlint: ignore[{word[0]}]`"))
            if match["file"]:
                self._silence_file(named, "noqa", statement)
            elif statement.code:
                rules |= named
        for match in _IGNORE.finditer(comment):
            if match["verb"] == "ignore":
                rules |= self._ignore(match["rest"], statement)
            elif match["verb"] == "file-ignore":
                self._silence_file(self._ignore(match["rest"], statement), "file-ignore", statement)
            elif match["verb"].lower() != "noqa" and match["rest"].startswith(("[", "=")):
                self.problems.append((statement.start, "unknown comment; write `# gradlint: ignore[RULE]`"))
        return rules

    def _silence_file(self, rules: Iterable[str], verb: str, statement: Statement) -> None:
        if statement.code:
            self.problems.append((statement.start, f"`gradlint: {verb}` is for a whole file: give it its own line"))
        else:
            self._everywhere.update(rules)

    def _noqa(self, listed: str, statement: Statement) -> frozenset[str]:
        known = selection.codes("ALL")
        ours = re.findall(r"(?<![A-Z])GRD\d+", listed)
        for code in ours:
            if code not in known:
                problem = f"`noqa` needs whole codes, and `{code}` is not one"
                if any(whole.startswith(code) for whole in known):
                    problem += f"; `# gradlint: ignore[{code}]` takes a prefix"
                self.problems.append((statement.start, problem))
        return known.intersection(ours)

    def _ignore(self, rest: str, statement: Statement) -> set[str]:
        listed = _SELECTORS.match(rest)
        if listed is None:
            # Without its brackets a list of rules must not turn into "all rules".
            if rest.strip():
                self.problems.append((statement.start, "rules go in brackets: `# gradlint: ignore[RULE]`"))
                return set()
            return set(selection.codes("ALL"))
        rules: set[str] = set()
        for selector in listed[1].replace(",", " ").split():
            try:
                rules |= selection.codes(selector)
            except selection.UnknownRule as error:
                self.problems.append((statement.start, str(error)))
        return rules
