"""The code in snippets/*.md gives exactly the findings that its comments announce.

Each `##` section is a project. A block is `main.py` unless its fence names a file, and has the usual imports.
"""

import re
from pathlib import Path

import pytest

from gradlint.workspace import analyse

IMPORTS = "import copy, math, torch, numpy as np, torch.nn.functional as F; from torch import nn\n"


def sections():
    for page in sorted(Path(__file__).with_name("snippets").glob("*.md")):
        for section in page.read_text(encoding="utf-8").split("\n## ")[1:]:
            blocks = re.findall(r"^```python ?(\S*)\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)
            files = {name or "main.py": IMPORTS + text for name, text in blocks}
            yield pytest.param(files, id=f"{page.stem}: {section.splitlines()[0]}")


@pytest.mark.parametrize("files", list(sections()))
def test_snippet(files, tmp_path):
    assert files
    expected = set()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        for number, line in enumerate(text.splitlines(), 1):
            expected |= {(name, number, *mark) for mark in re.findall(r"# (error|note): (GRD\d+)", line)}
    found = analyse(sorted(tmp_path.iterdir()), jobs=1).findings
    assert {(Path(f.location.path).name, f.location.line, f.severity, f.rule) for f in found} == expected, found
