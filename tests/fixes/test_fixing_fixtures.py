"""Every labelled case goes through `check --fix`, and each script that it changes is then run."""

import ast
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from gradlint.cli import main

CASES = Path(__file__).resolve().parents[2] / "fixtures" / "cases"
# One for each rewrite. Any other case may be fixed too, and is held to the same standard.
MUST_BE_FIXED = {
    "router-load-balancing",
    "unrolled-deblurring",
    "memory-saving-finetune",
    "committee-gate-placement",
    "summary-token",
    "basket-graph-hops",
}


def projects(side):
    return pytest.mark.parametrize("project", sorted(CASES.glob(f"*/{side}")), ids=lambda path: path.parent.name)


def sources(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


@pytest.fixture
def fixed(project, tmp_path, monkeypatch):
    """Fixes a copy of the project once more, and gives its sources."""
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))

    def fixed():
        result = CliRunner().invoke(main, ["check", "--fix", "--unsafe-fixes", "--no-cache", "--jobs", "1"])
        assert result.exit_code in (0, 1), result.output
        assert isinstance(result.exception, SystemExit | None)
        return sources(Path.cwd())

    return fixed


def is_healthy(project, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "argv", ["train.py"])
    loaded = set(sys.modules)
    try:
        with torch.random.fork_rng(devices=[]):
            names = runpy.run_path("train.py", run_name="__main__")
            return eval(json.loads((project.parent / "case.json").read_text())["healthy"], {"torch": torch, **names})
    finally:
        local = {path.stem for path in project.iterdir()}  # the next case may have a `model.py` too
        for name in sys.modules.keys() - loaded:
            if name.partition(".")[0] in local:
                del sys.modules[name]


@projects("broken")
def test_a_broken_case_is_healed_or_left_alone(project, fixed, monkeypatch):
    after = fixed()
    if after == sources(project):
        assert project.parent.name not in MUST_BE_FIXED
        return
    for code in after.values():
        ast.parse(code)
    assert fixed() == after
    assert is_healthy(project, monkeypatch)


@projects("clean")
def test_a_correct_case_is_not_changed(project, fixed):
    assert fixed() == sources(project)
