"""The labelled projects in fixtures/cases, and how a report on one is judged."""

import json
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).resolve().parents[1] / "fixtures" / "cases"
WIDEST_SPAN = 8  # lines; a finding that covers a whole function locates nothing


@dataclass(frozen=True)
class Project:
    folder: Path

    @property
    def name(self):
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def broken(self):
        return self.folder.name == "broken"

    @property
    def culprits(self):
        label = json.loads((self.folder.parent / "case.json").read_text(encoding="utf-8"))
        return [(path, int(line)) for path, line in (place.rsplit(":", 1) for place in label["culprit"])]

    def blames_a_culprit(self, path, line, end_line):
        narrow = end_line - line < WIDEST_SPAN
        return narrow and any(path == file and line <= number <= end_line for file, number in self.culprits)


def projects(cases=CASES):
    return [Project(script.parent) for script in sorted(Path(cases).glob("*/*/train.py"))]
