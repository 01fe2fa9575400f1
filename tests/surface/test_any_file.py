"""Whatever a file holds, it is analysed at the right columns or it is a GRD001, and the others are still checked."""

import codecs
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from surface.support import BROKEN, CULPRIT, GRADLINT, LINE, LOOP, SETUP, notebook, seeded, spawn
from surface.test_limits import CHAINS, NESTS

from gradlint.source.parser import to_ir
from gradlint.source.parser.depth import MOST_BRACKETS, MOST_BRANCHES, MOST_OPERATORS
from gradlint.source.text import MOST_CODE, Source, Unreadable, decode, decode_python
from gradlint.workspace import shared_ir

NEW_SYNTAX = """
type Pair[T] = tuple[T, T]
def first[T](pair: Pair[T]) -> T:
    return f"{pair["a"]:>{10}}"
"""
SAME_CODE = {
    "bom": (codecs.BOM_UTF8 + BROKEN.encode(), LINE, 5),
    "crlf": (BROKEN.replace("\n", "\r\n").encode(), LINE, 5),
    "cr": (BROKEN.replace("\n", "\r").encode(), LINE, 5),
    "no final newline": (BROKEN.rstrip().encode(), LINE, 5),
    "tabs": (BROKEN.replace("    ", "\t").encode(), LINE, 2),
    "latin-1": (("# coding: latin-1\n" + BROKEN.replace(CULPRIT, f"'é'; {CULPRIT}")).encode("latin-1"), LINE + 1, 10),
    "shift-jis": (("#!/bin/env python\n# -*- coding: sjis -*- 学習\n" + BROKEN).encode("sjis"), LINE + 2, 5),
    "wide characters": (BROKEN.replace(CULPRIT, f"学 = '🙂'; {CULPRIT}").encode(), LINE, 14),
    "false line ends": (("'\u2028\x85\x1c'  # \x0b\u2029\n\x0c\n" + BROKEN).encode(), LINE + 2, 5),
    "new syntax": ((BROKEN + NEW_SYNTAX).encode(), LINE, 5),
    "bracketed target": (("(x): int = 1\n" + BROKEN).encode(), LINE + 1, 5),
}


@pytest.mark.parametrize("kind", SAME_CODE)
def test_the_way_a_file_is_saved_changes_only_the_place(project, kind):
    data, line, column = SAME_CODE[kind]
    project.write("train.py", data)
    [finding] = project.findings()
    span = {"line": line, "column": column, "end_line": line, "end_column": column + len(CULPRIT)}
    assert (finding["rule"], finding["location"]) == ("GRD102", {"path": "train.py", **span})


def test_names_and_paths_need_not_be_ascii(project):
    project.write("données d'été/学習.py", BROKEN.replace("mix", "混合"))
    [finding] = project.findings()
    assert (finding["location"]["path"], finding["victims"]) == ("données d'été/学習.py", ["混合"])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("output_format", ["full", "concise", "json", "sarif", "github", "gitlab", "junit"])
def test_a_path_need_not_be_utf_8(project, output_format, capfd):
    for name in (b"caf\xe9/sub/tr\xe8s.py", b"src/train.py", b"runs/train.py"):
        project.write(os.fsdecode(name))
    project.write(".gitignore", "runs/")
    done = project.run("check", "--output-format", output_format)
    assert (done.status, done.err, capfd.readouterr().err) == (1, "", "")
    assert "/sub/tr" in done.out and "src/train.py" in done.out and "runs/train.py" not in done.out


UNREADABLE = {
    "syntax": ("bad.py", b"x = 1\ndef f(:\n    pass\n", 2, "invalid syntax"),
    "after new syntax": ("bad.py", NEW_SYNTAX.encode() + b"\nx = 1\ny = = 2\n", 7, "invalid syntax"),
    "open string": ("bad.py", b"x = 1\ny = 'a\n", 2, "unterminated string"),
    "indent": ("bad.py", b"if x:\n        a\n    b\n", 3, "indent"),
    "conflict": ("bad.py", b"x = 1\n<<<<<<< HEAD\n", 2, "invalid syntax"),
    "python 2": ("bad.py", b"x = 1\nprint 'x', x\n", 2, "Python 2"),
    "no name": ("bad.py", "x = 1\na\u20ac = 1\n".encode(), 2, "invalid character"),
    "binary": ("bad.py", b"\x7fELF\x02\x01\x00\x00", 1, "binary"),
    "late null": ("bad.py", b"x = 1\n" * 500 + b"\0", 501, "null character"),
    "utf-16": ("bad.py", "x = 1\n".encode("utf-16"), 1, "UTF-16"),
    "latin-1": ("bad.py", b"x = 1\n\n\ny = 'caf\xe9'\n", 4, "byte 0xe9 is not valid utf-8"),
    "after a bom": ("bad.py", codecs.BOM_UTF8 + b"x = 1\n\xe9", 2, "byte 0xe9 is not valid utf-8"),
    "bom and coding": ("bad.py", codecs.BOM_UTF8 + b"# coding: latin-1\n", 1, "`# coding:` line"),
    "unknown coding": ("bad.py", b"# coding: uft-8\n", 1, "uft-8"),
    "no text coding": ("bad.py", b"# coding: hex\n", 1, "hex"),
    "long": ("bad.py", b"x = 1\n" * (MOST_CODE // 6 + 1), 1, "more than 2 MiB"),
    "sum": ("bad.py", b"\n" + CHAINS["sum"](10_000).encode(), 2, "more than 2,500 operators"),
    "lists": ("bad.py", NESTS["list"](5000).encode(), 1, "more than 200 deep"),
    "f-strings": ("bad.py", b'f"{' * 20_000, 1, "more than 200 deep"),
    "branches": ("bad.py", b"if a: pass\n" + b"elif b: pass\n" * 10_000, 1002, "more than 1,000 `elif`"),
    "cut notebook": ("bad.ipynb", b'{\n"cells": [', 2, "not valid JSON"),
    "other json": ("bad.ipynb", b"[1, 2]", 1, 'no list of "cells"'),
    "deep json": ("bad.ipynb", b"[" * 100_000, 1, "not valid JSON"),
    "notebook conflict": ("bad.ipynb", b"{\n<<<<<<< HEAD\n", 2, "merge conflict"),
    "odd cell": ("bad.ipynb", notebook({"cell_type": "code", "source": 3}), 1, '"source" of cell 1'),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_file_names_its_cause_and_spares_the_others(project, kind):
    name, data, line, cause = UNREADABLE[kind]
    project.write(name, data)
    project.write("train.py")
    bad, other = project.findings()
    assert (bad["rule"], bad["severity"], other["rule"]) == ("GRD001", "error", "GRD102")
    assert (bad["location"]["path"], bad["location"]["line"]) == (name, line)
    assert cause in bad["message"]


def test_links_and_special_files_are_told_and_never_followed_for_ever(project):
    project.write("train.py")
    os.symlink("loop.py", "loop.py")
    os.symlink("gone.py", "dangling.py")
    os.symlink("someone@host.1", ".#train.py")
    os.symlink(".", "again")
    os.symlink("train.py", "alias.py")
    os.mkfifo("pipe.py")
    messages = {found["location"]["path"]: found["message"].partition(": ")[2] for found in project.findings()}
    assert "vector_to_parameters" in messages.pop("train.py")
    assert messages == {
        "dangling.py": "a symbolic link to a file that does not exist",
        "loop.py": "a loop of symbolic links",
        "pipe.py": "not a regular file",
    }


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_code_at_the_limits_is_analysed(project, jobs, tmp_path):
    """In a process of its own, since the way to fail is a segfault. The padding makes it worth a pool."""
    deep = {f"chain_{kind}": make(MOST_OPERATORS - 5) for kind, make in CHAINS.items()}
    deep |= {f"nest_{kind}": NESTS[kind](MOST_BRACKETS) for kind in ("list", "call")}
    deep["branches"] = "if a: pass\n" + "elif b: pass\n" * MOST_BRANCHES + "else: " + deep["chain_sum"]
    for name, code in deep.items():
        project.write(f"{name}.py", BROKEN + code + "\n#" + "." * 60_000)
    done = spawn(
        *GRADLINT, "check", "--output-format", "concise", "--jobs", jobs, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert (done.status, done.err, os.listdir(tmp_path)) == (1, "", ["project"])
    assert [line.split(" ")[:2] for line in done.out.splitlines()[:-1]] == [
        [f"{name}:{LINE}:5:", "error[GRD102]"] for name in sorted(f"{name}.py" for name in deep)
    ]


def test_a_bug_is_found_in_the_last_of_400_branches(project):
    branches = "".join(f"elif sys.argv[1] == '{number}':\n    pass\n" for number in range(400))
    loop = "".join(f"    {line}\n" for line in LOOP.splitlines())
    project.write("train.py", f"{SETUP}import sys\nif len(sys.argv) < 2:\n    pass\n{branches}else:\n{loop}")
    assert project.found() == [f"train.py:{LINE + 804} GRD102"]


@pytest.fixture
def as_plain_user():
    """What to put before a command so that permissions hold for it."""
    if os.geteuid():
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    if not shutil.which("setpriv") or spawn(*prefix, "true").status:
        pytest.skip("root reads and writes everything")
    return prefix


def test_what_may_not_be_read_is_told_and_a_read_only_project_is_checked(project, as_plain_user):
    project.write("train.py")
    modes = {project.write("secret.py"): 0, project.write("locked/a.py").parent: 0, project.root: 0o555}
    for path, mode in modes.items():
        path.chmod(mode)
    done = spawn(*as_plain_user, *GRADLINT, "check", "--output-format", "concise")
    for path in reversed(modes):
        path.chmod(0o755)
    assert (done.status, done.err) == (1, "")
    locked, secret, bug, _, _ = done.out.splitlines()
    assert locked == "locked:1:1: error[GRD001] this file is not checked: it is a folder that cannot be listed"
    assert secret == "secret.py:1:1: error[GRD001] this file is not checked: Permission denied"
    assert "GRD102" in bug


def _cached(project):
    files = [path for path in (project.root / ".gradlint_cache").rglob("*") if path.is_file()]
    return [path for path in files if path.name not in (".gitignore", "CACHEDIR.TAG")]


def test_a_read_only_cache_does_no_harm(project, as_plain_user):
    project.write("train.py")
    project.run("check")
    project.write("train.py", "\n" + BROKEN)
    paths = [project.root / ".gradlint_cache", *(project.root / ".gradlint_cache").rglob("*")]
    for path in paths:
        path.chmod(0o555)
    done = spawn(*as_plain_user, *GRADLINT, "check")
    for path in paths:
        path.chmod(0o755)
    assert (done.status, done.err) == (1, "")
    assert f"train.py:{LINE + 1}:5" in done.out


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"\xff" * len(data), lambda data: b"[1]"],
    ids=["empty", "cut", "noise", "other json"],
)
def test_a_corrupt_cache_does_no_harm(project, damage):
    project.write("train.py")
    first = project.run("check")
    assert _cached(project)
    for path in _cached(project):
        path.write_bytes(damage(path.read_bytes()))
    assert project.run("check") == first


def test_a_file_in_place_of_the_cache_is_left_alone(project):
    project.write("train.py")
    mine = project.write(".gradlint_cache", "mine")
    assert project.found() == [f"train.py:{LINE} GRD102"]
    assert mine.read_text() == "mine"


def test_concurrent_runs_agree(project):
    for number in range(5):
        project.write(f"train{number}.py")
    runs = [subprocess.Popen([*GRADLINT, "check"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) for _ in range(3)]
    outputs = {run.communicate()[0].decode() for run in runs}
    assert outputs == {project.run("check").out} == {project.run("check", "--no-cache").out}
    assert [run.returncode for run in runs] == [1, 1, 1]


PIECES = [
    *("x", " = ", "\n", "\n  ", "\t", "\f", "\r", "\\\n", "(", ")", "[", "{", "}", "'", '"""', 'f"', "#", ":", ";"),
    *("if a:", "def f():", "lambda ", "é", "\ufeff", "\x1b", "\u2028", "# coding: ", "ascii", "(x): int", "1", "."),
]
MAGICS = ["%", "%%", "!", "?", "%time ", "%%time\n", "pip ", ">>> ", "... ", "\ud800"]


def _check_reading(path, data):
    try:
        source = decode(path, data)
        assert [len(line) for line in source.text.split("\n")] == [len(line) for line in source.written.split("\n")]
        to_ir(source)
    except Unreadable as error:
        at = error.location
        assert error.reason and 1 <= at.line <= at.end_line and at.column >= 1


@seeded
@given(st.binary(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=20).map(lambda p: "".join(p).encode()))
def test_any_bytes_are_code_or_unreadable(data):
    _check_reading("a.py", data)


@seeded
@given(st.lists(st.lists(st.sampled_from(PIECES + MAGICS * 2), max_size=10).map("".join), max_size=3))
def test_any_cells_are_code_or_unreadable(cells):
    _check_reading("a.ipynb", notebook(*cells))


@seeded
@given(st.text("ab é\n", max_size=30), st.data())
def test_a_location_leads_back_to_its_offset(text, data):
    source, offset = Source("a.py", text), data.draw(st.integers(0, len(text)))
    at = source.locate(offset, offset)
    assert source.offset(at.line, at.column) == offset
    assert source.line(at.line) == text.split("\n")[at.line - 1]


@pytest.mark.parametrize("kind", SAME_CODE)
def test_the_text_and_its_encoding_give_the_same_bytes_back(kind):
    text, encoding = decode_python(SAME_CODE[kind][0])
    assert text.encode(encoding) == SAME_CODE[kind][0]


def test_a_worker_reads_what_another_has_parsed_until_the_file_changes(tmp_path, monkeypatch):
    assert shared_ir.to_shared_ir(tmp_path, Source("a.py", "old")).words == {"old"}
    assert shared_ir.to_shared_ir(tmp_path, Source("a.py", "new")).words == {"new"}
    monkeypatch.delattr(shared_ir, "to_ir")
    assert shared_ir.to_shared_ir(tmp_path, Source("a.py", "old")).words == {"old"}
