"""Rules as users name them in settings, flags and comments: by code, prefix or name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache

from gradlint.record import catalog


class UnknownRule(ValueError):
    def __init__(self, selector: str) -> None:
        names = [text for rule in catalog.rules().values() for text in (rule.code, rule.name)]
        hint = suggestion(selector.upper() if selector[-1:].isdigit() else selector.lower(), names)
        if re.fullmatch(r"(?!G)[A-Z]+\d+", selector):  # another linter's code, such as E501
            hint = ""
        super().__init__(f"unknown rule `{selector}`; {hint or '`gradlint explain` lists the rules'}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A question that offers the closest of `choices`, or nothing if none is close."""
    from difflib import SequenceMatcher

    def closeness(choice: str) -> tuple[float, int]:
        ratio = SequenceMatcher(None, word[:100], choice).ratio()
        shared = sum(word[:length] == choice[:length] for length in range(len(choice)))
        if len(word) > 2 and word in choice:
            ratio = max(ratio, 0.7)
        return ratio, shared

    best = max(choices, key=closeness, default=None)
    return f"did you mean `{best}`?" if best is not None and closeness(best)[0] >= 0.6 else ""


def with_hint(message: str, hint: str) -> str:
    return f"{message}; {hint}" if hint else message


@cache
def codes(selector: str) -> frozenset[str]:
    """The rules that `selector` names. Raises UnknownRule."""
    if rule := catalog.find_rule(selector):
        return frozenset({rule.code})
    prefix = "GRD" if selector.upper() == "ALL" else selector.upper()
    found = frozenset(code for code in catalog.rules() if prefix.startswith("GRD") and code.startswith(prefix))
    if not found:
        raise UnknownRule(selector)
    return found


def choose(enabled: frozenset[str], select: Sequence[str], ignore: Sequence[str]) -> frozenset[str]:
    """`enabled` after one layer of settings. As in ruff the more specific selector wins, and `ignore` wins a tie."""
    changes = [(_specificity(selector), False, selector) for selector in select]
    changes += [(_specificity(selector), True, selector) for selector in ignore]
    for _, ignored, selector in sorted(changes):
        enabled = enabled - codes(selector) if ignored else enabled | codes(selector)
    return enabled


def _specificity(selector: str) -> int:
    if selector.upper() == "ALL":
        return 0
    return len(catalog.UNREADABLE) if catalog.find_rule(selector) else len(selector)
