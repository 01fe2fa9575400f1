"""`check --fix` and `check --diff` as the user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from rule_pages import example

from gradlint.cli import main

BROKEN = example("GRD402", "Broken")
FIXED = BROKEN.replace("[nn.Linear(4, 2), nn.Linear(2, 1)]", "nn.ModuleList([nn.Linear(4, 2), nn.Linear(2, 1)])")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(BROKEN)
    return Path("train.py")


def check(*arguments, stdin=None):
    result = CliRunner().invoke(main, ["check", "--jobs", "1", *arguments], input=stdin)
    assert isinstance(result.exception, SystemExit | None)
    return result


@pytest.mark.parametrize("code", ["GRD301", "GRD307", "GRD308", "GRD401", "GRD402"])
def test_the_fixed_script_learns(script, code):
    script.write_text(example(code, "Broken"))
    assert check("--fix", "--unsafe-fixes").exit_code == 0
    names = {}
    exec("import torch; torch.manual_seed(0)\n" + script.read_text(), names)
    assert names["loss"] < 0.01


def test_fix_says_what_it_did_and_warns_of_old_checkpoints(script):
    result = check("--fix", "--unsafe-fixes")
    assert script.read_text() == FIXED
    assert "Fixed 1 error in 1 file." in result.stderr
    assert "train.py:8: `layers` adds to the keys of state_dict()" in result.stderr


@pytest.mark.parametrize(("flag", "status"), [("--fix", 1), ("--diff", 0)])
def test_nothing_is_fixed_without_unsafe_fixes(script, flag, status):
    result = check(flag)
    assert (result.exit_code, script.read_text()) == (status, BROKEN)
    assert "1 hidden fix can be enabled with --unsafe-fixes" in result.stderr


def test_the_setting_allows_fixes_and_the_flag_overrides_it(script):
    Path("gradlint.toml").write_text("unsafe-fixes = true\n")
    check("--fix", "--no-unsafe-fixes")
    assert script.read_text() == BROKEN
    check("--fix")
    assert script.read_text() == FIXED


def test_diff_prints_a_patch_and_changes_nothing(script):
    command = [sys.executable, "-m", "gradlint", "check", "--diff", "--unsafe-fixes"]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, script.read_text()) == (1, BROKEN)
    subprocess.run(["git", "apply", "-p0"], input=done.stdout, check=True)
    assert script.read_text() == FIXED
    again = check("--diff", "--unsafe-fixes")
    assert (again.exit_code, again.stdout) == (0, "")


def test_code_from_standard_input_goes_to_standard_output(script):
    result = check("--fix", "--unsafe-fixes", "--stdin-filename", "train.py", stdin=BROKEN)
    assert (result.exit_code, result.stdout, script.read_text()) == (0, FIXED, BROKEN)
    assert check("--fix", "--unsafe-fixes", "-", stdin="x = (\n").stdout == "x = (\n"


def test_what_is_left_is_reported(script):
    Path("other.py").write_text(example("GRD102", "Broken"))
    result = check("--fix", "--unsafe-fixes", "--output-format", "json")
    assert (result.exit_code, script.read_text()) == (1, FIXED)
    assert [finding["rule"] for finding in json.loads(result.stdout)["findings"]] == ["GRD102"]


def test_what_is_silenced_is_not_fixed(script):
    check("--fix", "--unsafe-fixes", "--ignore", "GRD402")
    check("--write-baseline", "old.json")
    assert check("--fix", "--unsafe-fixes", "--baseline", "old.json").exit_code == 0
    assert script.read_text() == BROKEN
    script.write_text(silenced := BROKEN.replace("# <- never learn", "# noqa: GRD402"))
    check("--fix", "--unsafe-fixes")
    assert script.read_text() == silenced


def test_a_file_that_is_only_imported_is_not_changed(script):
    model, training = BROKEN.split("\n\nx = ")
    Path("model.py").write_text(model)
    script.write_text(f"import torch\nfrom model import Model\n\nx = {training}")
    check("--fix", "--unsafe-fixes", "train.py")
    assert Path("model.py").read_text() == model
    check("--fix", "--unsafe-fixes", "model.py")
    assert "nn.ModuleList" in Path("model.py").read_text()


def test_a_read_only_file_is_named_and_the_others_are_fixed(script):
    Path("locked.py").write_text(BROKEN)
    Path("locked.py").chmod(0o444)
    result = check("--fix", "--unsafe-fixes")
    assert (result.exit_code, script.read_text(), Path("locked.py").read_text()) == (2, FIXED, BROKEN)
    assert "locked.py was not fixed: it is read-only" in result.stderr
    assert "GRD402" in result.stdout


@pytest.mark.parametrize(
    ("encoding", "first_line", "line_end"),
    [("utf-8-sig", "", "\r\n"), ("latin-1", "# coding: latin-1\n", "\n"), ("utf-8", "type Größe = int\n", "\n")],
)
def test_the_analyzer_and_the_fixer_agree_on_places_in_any_file(script, encoding, first_line, line_end):
    def written(code):
        code = code.replace("self.layers =", 'größe = "ü"; self.layers =').replace("    ", "\t")
        return (first_line + code).replace("\n", line_end).encode(encoding)

    script.write_bytes(written(BROKEN))
    check("--fix", "--unsafe-fixes")
    assert script.read_bytes() == written(FIXED)
