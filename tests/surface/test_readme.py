"""The README shows real output, and the manual's links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from labelled_cases import CASES

ROOT = Path(__file__).resolve().parents[2]


def test_the_first_screen_is_what_the_demo_prints(tmp_path):
    folder = shutil.copytree(CASES / "core-blend-by-vector" / "broken", tmp_path / "project")
    command = [sys.executable, "-m", "gradlint", "probe", "--device", "cpu", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert f"$ gradlint probe train.py\n{done.stdout}```" in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings
