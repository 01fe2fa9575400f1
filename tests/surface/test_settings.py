"""Settings, flags and the choice of files."""

import os
import sys
from pathlib import Path

import pytest
from surface.support import BROKEN, GRADLINT, LINE, REPOSITORY, git, notebook, spawn

import gradlint
from gradlint.record import catalog
from gradlint.settings.config import KEYS, load_settings

ALL = set(catalog.rules())
WRITES = {"GRD101", "GRD102", "GRD103", "GRD104"}
BUG = f"train.py:{LINE} GRD102"


@pytest.mark.parametrize(
    ("table", "flags", "rules"),
    [
        ("", {}, ALL),
        ('select = ["GRD1"]', {}, WRITES | {"GRD001"}),
        ('select = ["data-write", "grd201"]\nignore = ["GRD001"]', {}, {"GRD101", "GRD201"}),
        ('select = ["GRD101"]\nextend-select = ["GRD201"]', {}, {"GRD001", "GRD101", "GRD201"}),
        ('ignore = ["GRD1"]', {}, ALL - WRITES),
        ('select = ["ALL", "GRD102"]\nignore = ["GRD1"]', {}, ALL - WRITES | {"GRD102"}),
        ('select = ["GRD102"]\nignore = ["vector-to-parameters"]', {}, {"GRD001"}),
        ('ignore = ["GRD102"]', {"select": ["GRD1"]}, WRITES | {"GRD001"}),
        ('ignore = ["GRD102"]', {"extend_select": ["GRD102"]}, ALL),
        ('ignore = ["GRD102"]', {"ignore": ["GRD101"]}, ALL - {"GRD101", "GRD102"}),
    ],
)
def test_rules_are_chosen_as_in_ruff(project, table, flags, rules):
    project.write("pyproject.toml", f"[tool.gradlint]\n{table}")
    assert load_settings(**flags).rules == rules


@pytest.mark.parametrize(
    ("flags", "reported"),
    [
        (["--select", "GRD3,GRD102"], True),
        (["--select", "GRD3"], False),
        (["--select", "GRD3", "--extend-select", "vector-to-parameters"], True),
        (["--ignore", "GRD101", "--ignore", "GRD102"], False),
        (["--per-file-ignores", "{a,train}.py:GRD1"], False),
        (["--per-file-ignores", "other.py:GRD102,train.py:GRD101"], True),
        (["--extend-per-file-ignores", "!src/**:GRD102"], False),
        (["--allow", "m?x"], False),
        (["--allow", "net.*"], True),
        (["--config", "ignore = ['GRD102']"], False),
    ],
)
def test_flags(project, flags, reported):
    project.write("train.py")
    assert project.found(*flags) == [BUG] * reported


def test_the_closest_settings_apply_to_each_file_from_any_folder(project, monkeypatch):
    for name in ("train.py", "old/train.py", "old/new/train.py", "old/other/train.py", "tests/train.py"):
        project.write(name)
    project.write("pyproject.toml", '[tool.gradlint.per-file-ignores]\n"tests/*" = ["GRD102"]')
    project.write("old/gradlint.toml", 'ignore = ["GRD1"]')
    project.write("old/pyproject.toml", "[tool.gradlint]")
    project.write("old/new/.gradlint.toml", "")
    project.write("old/other/pyproject.toml", "not = [ours, and broken")
    assert project.found() == [f"old/new/{BUG}", BUG]
    assert len(project.found("--isolated")) == 5
    assert project.found("--config", "old/gradlint.toml") == []
    monkeypatch.chdir("tests")
    assert project.found("..") == [f"../old/new/{BUG}", f"../{BUG}"]


def test_allow_adds_up_and_matches_the_tail_of_a_name(project):
    project.write("gradlint.toml", 'allow = ["head.*"]')
    settings = load_settings(allow=["codes[0]"])
    assert all(map(settings.allows, ["head.bias", "model.head.0.weight", "codes[0]"]))
    assert not any(map(settings.allows, ["overhead.bias", "head", "codes[1]"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("selct = []", "unknown setting `selct`; did you mean `select`?"),
        ("per_file_ignores = {}", "did you mean `per-file-ignores`?"),
        ("[lint]\nselect = []", "these keys go one level up"),
        ("[tool.gradlint]\nselect = []", "settings go at the top level"),
        ('select = ["GRD120"]', "unknown rule `GRD120`; did you mean `GRD1"),
        ('ignore = ["data_write"]', "did you mean `data-write`?"),
        ('ignore = ["E501"]', "`gradlint explain` lists the rules"),
        ('ignore = [""]', "unknown rule ``"),
        ('per-file-ignores = {"a.py" = ["frozn"]}', "did you mean `frozen`?"),
        ('select = "GRD1"', "`select` must be a list of strings"),
        ('[per-file-ignores]\na.py = ["GRD1"]', "must map quoted patterns"),
        ('force-exclude = "yes"', "must be true or false"),
        ('output-format = "xml"', "must be one of full, concise"),
        ('exclude = ["a[b"]', "bad pattern `a[b`"),
        ("select = [", "is not valid TOML"),
        (b"# caf\xe9", "is not valid TOML"),
    ],
)
def test_bad_settings_name_the_file_and_the_cause(project, content, message):
    project.write("train.py")
    project.write("gradlint.toml", content)
    done = project.run("check", "--exit-zero")
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("error: gradlint.toml") and message in done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--select", "GRD9"], "--select: unknown rule `GRD9`"),
        (["--per-file-ignores", "a.py"], "is not PATTERN:RULE"),
        (["--config", "missing.toml"], "cannot read the settings in missing.toml"),
        (["--config", "select = GRD1"], "neither a file nor a TOML"),
        (["--config", "a.toml", "--isolated"], "--isolated cannot be used"),
        (["--jobs", "0"], "--jobs"),
    ],
)
def test_bad_flags(project, flags, message):
    done = project.run("check", *flags)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def checked(*paths):
    return set(gradlint.check(paths or ".", cache=False).files)


TREE = ["a.py", "gen_a.py", "src/a.py", "src/gen/b.py", "src/deep/gen_c.py", "gen/d.py", ".hidden/e.py", "venv/f.py"]


@pytest.mark.parametrize(
    "setting",
    [
        "",
        'exclude = ["gen"]',
        'extend-exclude = ["gen_*.py"]',
        'extend-exclude = ["src/gen", "./a.py"]',
        'extend-exclude = ["src/*.py"]',
        'extend-exclude = ["**/gen/**", "{x,.hidden}"]',
        'extend-exclude = ["[!a-c].py", "src/"]',
    ],
)
def test_patterns_pick_the_files_that_ruff_picks(project, setting):
    for name in TREE:
        project.write(name, "")
    project.write("gradlint.toml", setting)
    project.write("ruff.toml", setting)
    listed = spawn(sys.executable, "-m", "ruff", "check", "--show-files").out.split()
    assert checked() == {os.path.relpath(path) for path in listed if path.endswith(".py")} != set()


def test_what_git_ignores_is_skipped_unless_it_is_named(project):
    git("init")
    for name in ("a.py", "runs/b.py", "src/c_gen.py", "src/keep_gen.py", "src/local.py", "private.py"):
        project.write(name)
    project.write("n.ipynb", notebook())
    project.write(".gitignore", "runs/\n*_gen.py\n!keep_gen.py\n")
    project.write("src/.gitignore", "/local.py\n")
    project.write(".git/info/exclude", "private.py\n")
    known = git("ls-files", "--others", "--exclude-standard", "*.py", "*.ipynb").out.split()
    assert checked() == set(known) == {"a.py", "n.ipynb", "src/keep_gen.py"}
    assert checked("src") == {"src/keep_gen.py"}
    assert checked("runs", "private.py") == {"runs/b.py", "private.py"}
    assert len(project.found("--no-respect-gitignore")) == 6


def test_environments_are_skipped_whatever_their_name(project):
    for name in ("a.py", "py311/lib/b.py", "py311/pyvenv.cfg", "ml/lib/c.py", "ml/conda-meta/history"):
        project.write(name, "")
    project.write(".ipynb_checkpoints/n-checkpoint.ipynb", notebook())
    assert checked() == {"a.py"}


def test_a_named_file_is_excluded_only_by_force(project):
    project.write("old/train.py")
    project.write("gradlint.toml", 'extend-exclude = ["old"]')
    assert project.found("old/train.py") == [f"old/{BUG}"]
    assert project.found("old/train.py", "--force-exclude") == []
    assert project.found("--force-exclude", "--stdin-filename", "old/new.py", stdin=BROKEN) == []
    assert project.found("--isolated", "--exclude", "train.py") == []
    assert project.found("--isolated", "--extend-exclude", "x,old") == []


def test_a_named_file_needs_no_suffix_and_is_checked_once(project):
    project.write("bin/train")
    assert project.found("bin/train", "./bin/../bin/train", "bin") == [f"bin/train:{LINE} GRD102"]


def test_standard_input_stands_in_for_a_file(project):
    on_disk = project.write("src/train.py", "")
    assert project.found("-", stdin=BROKEN) == [f"-:{LINE} GRD102"]
    assert project.found("--stdin-filename", "src/train.py", stdin=BROKEN) == [f"src/{BUG}"]
    assert project.found("--stdin-filename", "new.ipynb", "-", stdin=notebook(BROKEN)) == [f"new.ipynb:{LINE} GRD102"]
    assert "vector_to_parameters(mix * 2" in project.run("check", "-", stdin=BROKEN).out
    assert (project.found(), on_disk.read_text()) == ([], "")


def test_the_cache_hides_from_git_and_can_be_moved_or_refused(project):
    git("init")
    project.write("train.py")
    project.run("check", "--no-cache")
    assert sorted(os.listdir()) == [".git", "train.py"]
    project.run("check")
    assert Path(".gradlint_cache").is_dir()
    project.run("check", "--cache-dir", "build/cache")
    assert os.listdir("build/cache")
    assert git("status", "--porcelain").out == "?? train.py\n"


def test_a_cache_among_the_users_files_does_not_hide_them_from_git(project):
    project.write("src/train.py")
    project.run("check", "--cache-dir", "src")
    assert not Path("src/.gitignore").exists()


def test_the_report_is_the_same_whatever_the_jobs_the_cache_and_the_order(project):
    names = [f"train{number}.py" for number in range(40)]
    for name in names:
        project.write(name, BROKEN + "# padding\n" * 2000)
    pooled = spawn(*GRADLINT, "check", "--jobs", "2")
    assert pooled.out.count("error[GRD102]") == len(names)
    assert pooled == project.run("check") == project.run("check", "--no-cache", "--jobs", "1", *reversed(names))


def test_the_manual_lists_every_setting():
    page = (REPOSITORY / "docs" / "settings.md").read_text()
    assert [key for key in KEYS if f"| `{key}` |" not in page] == []


@pytest.mark.parametrize(("marker", "found"), [("gradlint.toml", 1), ("setup.cfg", 1), ("setup.py", 0)])
def test_imports_are_sought_above_a_subfolders_settings_but_not_above_its_package(project, marker, found):
    project.write("loading.py", "from torch.nn.utils import vector_to_parameters\n")
    project.write("runs/train.py", BROKEN.replace("torch.nn.utils", "loading"))
    project.write(f"runs/{marker}", "")
    assert len(project.findings()) == found
