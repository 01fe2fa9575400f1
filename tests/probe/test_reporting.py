"""Settings, comments, baselines and formats serve the probe as they serve the check."""

import json
import os
import pty
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from probe.support import CASES, JSON, PROBE, environment, line_of, probe, run, write

# Only a run can see these cuts: the name of the method is data.
HIDDEN = """
    import sys
    import torch

    cut = sys.argv[1]
    first = torch.ones(2, requires_grad=True)
    second = torch.ones(2, requires_grad=True)
    third = torch.ones(2, requires_grad=True)
    bias = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([first, second, third, bias], lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        a = getattr(first * 2, cut)()  # culprit
        b = getattr(second * 2, cut)()  # noqa: GRD304
        c = getattr(third * 2, cut)()
        (a * b * c * bias).sum().backward()
        optimizer.step()
        print("the script's own output")
"""


@pytest.fixture
def script(tmp_path):
    write(tmp_path / "gradlint.toml", 'allow = ["third"]')
    return write(tmp_path / "train.py", HIDDEN)


def test_the_founding_bug_as_a_user_sees_it(tmp_path):
    folder = shutil.copytree(CASES / "core-blend-by-vector" / "broken", tmp_path / "project")
    done = run([*PROBE, "train.py"], folder)
    assert done.status == 1
    for words in ("error[GRD102]", "--> train.py:", "= observed:", "functional_call", "Parameters (cpu, ", "1 error."):
        assert words in done.stdout


def test_comments_settings_and_baselines(tmp_path, script):
    recording = probe(tmp_path, "--write-baseline", "known.json", "train.py", "detach")
    assert (recording.status, recording.report["baselined"]) == (0, 1)
    assert "the script's own output" in recording.stderr

    write(script, "# moved\n", HIDDEN.replace("  # noqa: GRD304", "  # new"))
    done = probe(tmp_path, "--baseline", "known.json", "train.py", "detach")
    (finding,) = done.report["findings"]
    assert (done.status, done.report["baselined"]) == (1, 1)
    assert (finding["location"]["line"], finding["evidence"]) == (line_of(script, "new"), "observed")


def test_flags_that_silence_and_the_list_of_cuts(tmp_path, script):
    done = probe(tmp_path, "--allow", "first,second,third", "--show-cuts", "train.py", "detach")
    assert (done.status, done.report["findings"]) == (0, [])
    assert line_of(script) in [cut["location"]["line"] for cut in done.run["cuts"]]


def sarif_line(text):
    (result,) = json.loads(text)["runs"][0]["results"]
    return result["locations"][0]["physicalLocation"]["region"]["startLine"]


FORMATS = {
    "concise": lambda text, line: text.startswith(f"train.py:{line}:"),
    "github": lambda text, line: text.startswith("::error ") and f"line={line}," in text,
    "gitlab": lambda text, line: [issue["check_name"] for issue in json.loads(text)] == ["GRD304"],
    "sarif": lambda text, line: sarif_line(text) == line,
    "junit": lambda text, line: len(list(ElementTree.fromstring(text).iter("failure"))) == 1,
}


@pytest.mark.parametrize("name", FORMATS)
def test_standard_output_holds_the_report_alone(tmp_path, script, name):
    done = run([*PROBE, "--output-format", name, "--exit-zero", "train.py", "detach"], tmp_path)
    assert done.status == 0
    assert FORMATS[name](done.stdout, line_of(script)), done.stdout
    assert "own output" not in done.stdout


def test_a_terminal_gets_its_cursor_back(tmp_path):
    write(tmp_path / "train.py", r"print('\x1b[?25l50%', end=''); raise SystemExit")
    ours, theirs = pty.openpty()
    subprocess.run([*PROBE, *JSON, "train.py"], cwd=tmp_path, env=environment(TERM="xterm"), stderr=theirs, check=False)
    shown = os.read(ours, 10_000)
    os.close(ours), os.close(theirs)
    assert shown.index(b"\x1b[?25l") < shown.index(b"\x1b[?25h")
