"""The rules and their pages, read from the `rules` folder."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

UNREADABLE = "GRD001"  # the one rule that is about a file, and not about training

_PACKAGE = Path(__file__).resolve().parents[1]
RULES_FOLDER = _PACKAGE / "_rules" if (_PACKAGE / "_rules").is_dir() else _PACKAGE.parent / "rules"


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    summary: str
    help: str  # what to write instead, where a finding has nothing more specific to say

    @property
    def page(self) -> str:
        return (RULES_FOLDER / f"{self.name}.md").read_text(encoding="utf-8")


@cache
def rules() -> dict[str, Rule]:
    """Every rule by its code, in order."""
    index = tomllib.loads((RULES_FOLDER / "index.toml").read_text(encoding="utf-8"))
    return {code: Rule(code, **entry) for code, entry in index.items()}


def find_rule(code_or_name: str) -> Rule | None:
    wanted = code_or_name.lower()
    return next((rule for rule in rules().values() if wanted in (rule.code.lower(), rule.name)), None)
