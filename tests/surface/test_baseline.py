"""Baselines and fingerprints: a finding stays the same finding while the code around it changes."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from surface.support import BROKEN, CULPRIT, LINE, LOOP, MARKDOWN, SETUP, notebook

import gradlint
from gradlint.record.finding import Probe
from gradlint.settings.baseline import read_baseline
from gradlint.settings.config import load_settings
from gradlint.settings.finishing import finish
from gradlint.source.statements import essence

# Written by version 0.1.0. Never rewrite it: users' repositories hold files like it.
VERSION_1 = Path(__file__).with_name("baseline-v1.json").read_text()
WRITE, READ = ("check", "--write-baseline", "known.json"), ("--baseline", "known.json")
EDITS = {
    "moved": '"""Docs."""\n\n\n' + BROKEN,
    "commented": BROKEN.replace(CULPRIT, f"{CULPRIT}  # why"),
    "formatted": BROKEN.replace(CULPRIT, "vector_to_parameters(\n        (mix*2),\n        net.parameters(),\n    )"),
    "crlf and tabs": BROKEN.replace("\n", "\r\n").replace("    ", "\t"),
    "guarded": SETUP + 'if __name__ == "__main__":\n' + textwrap.indent(LOOP, "    "),
}


def entries():
    return [(row["path"], row["rule"]) for row in json.loads(Path("known.json").read_text())["findings"]]


@pytest.mark.parametrize("edit", EDITS)
def test_a_finding_stays_known_and_keeps_its_fingerprint(project, edit):
    project.write("train.py")
    [before] = project.findings()
    assert project.run(*WRITE).status == 0
    project.write("train.py", EDITS[edit].encode())
    [after] = project.findings()
    assert after["fingerprint"] == before["fingerprint"]
    done = project.run("check", *READ)
    assert (done.status, done.out) == (0, "No new findings in 1 file (1 finding in the baseline).\n")


def test_a_finding_that_moves_into_a_function_or_another_cell_stays_known(project):
    project.write("train.py")
    project.write("train.ipynb", notebook(BROKEN))
    project.run(*WRITE)
    project.write("train.py", "def main():\n" + textwrap.indent(BROKEN, "    ") + "main()\n")
    project.write("train.ipynb", notebook(MARKDOWN, SETUP, LOOP))
    assert (len(project.found()), project.found(*READ)) == (2, [])


def test_a_new_finding_fails_even_as_a_copy_of_a_known_one(project):
    project.write("train.py")
    project.run(*WRITE)
    project.write("train.py", BROKEN + BROKEN)
    project.write("other.py")
    assert project.found(*READ) == [f"other.py:{LINE} GRD102", f"train.py:{LINE + 12} GRD102"]
    assert project.run("check", *READ).status == 1
    assert len({finding["fingerprint"] for finding in project.findings()}) == 3


def test_silencing_one_of_two_equal_statements_keeps_the_others_fingerprint(project):
    project.write("train.py", BROKEN + BROKEN)
    second = project.findings()[1]
    project.write("train.py", BROKEN.replace(CULPRIT, f"{CULPRIT}  # noqa") + BROKEN)
    assert project.findings() == [second]


def test_the_working_directory_plays_no_part(project, monkeypatch):
    project.write("src/train.py")
    [before] = project.findings()
    project.run(*WRITE)
    monkeypatch.chdir("src")
    assert project.findings()[0]["fingerprint"] == before["fingerprint"]
    assert project.found("--baseline", "../known.json") == []


def test_a_fingerprint_is_the_same_from_either_engine_and_in_every_release(project):
    project.write("train.py")
    report = gradlint.check()
    [static] = report.findings
    observed = replace(static, evidence="observed", message="other words", location=replace(static.location, column=9))
    [again] = finish(replace(report, findings=(observed,)), load_settings()).findings
    assert static.fingerprint == again.fingerprint == "eead2f92d5a05fbfffbb7684867669fb"


def test_a_formatter_changes_no_essence_and_an_edit_does():
    assert essence("f( 'a', .5, 1E+5, 0XFF, 1_000., )") == essence('f("a", 0.5, 1e5, 0xff, 1000.0)')
    assert len({essence(code) for code in ("f(a)", "f(b)", "f(a.b)", "f(a[0])", "f(a[10])", "f(a[1.5])")}) == 6


def test_a_version_1_file_is_read_and_written_back_unchanged(project):
    project.write("train.py")
    project.write("src/old.py", "print 'x'")
    project.write("src/models.py", "class Net:\n  def forward(self):\n    self.unused = nn.Linear(4, 4)\n")
    known = project.write("known.json", VERSION_1)
    assert (len(project.found()), project.found(*READ)) == (2, [])
    project.run(*WRITE)
    assert known.read_text() == VERSION_1


def test_writing_again_drops_only_what_is_known_to_be_gone(project):
    for name in ("fixed.py", "deleted.py", "unchecked.py", "train.py"):
        project.write(name)
    project.run(*WRITE)
    project.write("fixed.py", SETUP)
    Path("deleted.py").unlink()
    project.run(*WRITE, "fixed.py")
    assert entries() == [("train.py", "GRD102"), ("unchecked.py", "GRD102")]
    project.run(*WRITE, "--select", "GRD3")
    assert len(entries()) == 2
    project.write("train.py", BROKEN.replace(CULPRIT, f"{CULPRIT}  # noqa"))
    project.run(*WRITE)
    assert entries() == [("unchecked.py", "GRD102")]


def test_a_probe_keeps_the_entries_of_a_check(project):
    project.write("train.py")
    project.run(*WRITE)
    known, quiet_run = (
        read_baseline("known.json"),
        replace(gradlint.check(), findings=(), probe=Probe("cpu", 1, "steps")),
    )
    assert known.updated(quiet_run, load_settings()).entries == known.entries != ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("import torch", "not valid JSON"),
        ('{"lr": 0.1}', "is not a gradlint baseline"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "upgrade gradlint"),
        (VERSION_1.replace('"version": 1', '"version": "1"'), "not a whole number"),
        (VERSION_1.replace('"rule": "GRD001", ', ""), "entry 2 needs"),
        (VERSION_1.replace("\n  ]", "\n<<<<<<< HEAD\n  ]"), "merge conflict"),
    ],
    ids=["code", "other json", "later version", "odd version", "damaged", "conflict"],
)
@pytest.mark.parametrize("flag", ["--baseline", "--write-baseline"])
def test_a_bad_baseline_is_told_and_never_overwritten(project, flag, content, message):
    project.write("train.py")
    known = project.write("known.json", content)
    done = project.run("check", flag, "known.json")
    assert (done.status, known.read_text()) == (2, content)
    assert message in done.err


def test_a_missing_baseline_and_a_report_in_its_place(project):
    project.write("train.py")
    assert "make it with --write-baseline" in project.run("check", *READ).err
    project.run(*WRITE)
    assert project.run("check", *READ, "--output-file", "known.json").status == 2
    assert entries() == [("train.py", "GRD102")]
