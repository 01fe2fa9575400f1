"""Two ways to run code for these tests: the real command, and a fork, which saves importing torch again."""

import json
import os
import pickle
import socket
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

import gradlint
from gradlint.launch.processes import is_running

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
PROBE = [sys.executable, "-m", "gradlint", "probe"]
JSON = ["--output-format", "json"]

# A correct model and its step, for scripts whose point lies elsewhere.
SETUP = """\
import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

def step():
    optimizer.zero_grad()
    loss = net(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""

# `gate` never learns, and the rest does: one run shows both that a bug is found and that nothing else is blamed.
# Lines that a test looks for end with a comment.
GATED = """\
import torch
from torch import nn

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        gate = self.gate(x).sigmoid().detach()  # culprit
        return self.head(self.body(x) * gate)
"""
HEALTHY = GATED.replace(".detach()  # culprit", "")


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def line_of(path, mark="culprit"):
    (line,) = [number for number, text in enumerate(path.read_text().splitlines(), 1) if text.endswith(f"# {mark}")]
    return line


@dataclass
class Probed:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        return json.loads(self.stdout)

    @property
    def run(self):
        return self.report["probe"]

    @property
    def statuses(self):
        return {row["name"]: row["status"] for row in self.run["parameters"]}

    def assert_quiet(self):
        assert self.status == 0, self.stdout + self.stderr
        assert self.report["findings"] == []
        assert set(self.statuses.values()) == {"trains"}

    def assert_blames(self, path, rule, victim):
        """One error, on the line that `path` marks, which the run itself showed."""
        assert self.status == 1, self.stdout + self.stderr
        (finding,) = [finding for finding in self.report["findings"] if finding["severity"] == "error"]
        assert (finding["rule"], Path(finding["location"]["path"]).name) == (rule, path.name)
        assert finding["location"]["line"] == line_of(path)
        assert finding["evidence"] in ("observed", "both")
        assert any(victim in name for name in finding["victims"]), finding["victims"]

    def assert_only_the_gate_starves(self, path):
        """For the model in GATED."""
        self.assert_blames(path, "GRD304", "gate")
        assert len(self.report["findings"]) == 1, self.stdout
        statuses = {".".join(name.split(".")[-2:]): status for name, status in self.statuses.items()}
        assert len(statuses) == len(self.statuses), self.statuses
        assert statuses == {
            f"{layer}.{part}": "no-gradient" if layer == "gate" else "trains"
            for layer in ("gate", "body", "head")
            for part in ("weight", "bias")
        }

    def assert_fails(self, *words):
        """Exit status 2, with a report and a reason that holds `words`."""
        assert self.status == 2, self.stdout + self.stderr
        for word in words:
            assert word in self.report["failure"]
        assert self.report["failure"].splitlines()[0] in self.stderr
        assert str(Path(gradlint.__file__).parent) not in self.stderr


def environment(**more):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    offline = {"GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return os.environ | offline | {"OMP_NUM_THREADS": "1"} | more


def needs(*libraries):
    """Unlike `importorskip`, it does not spend seconds on importing what only the script uses."""
    missing = [name for name in libraries if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def run(command, folder, env=None, **options):
    options = {"stdin": subprocess.DEVNULL} if "input" not in options else options
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=280,
        **options,
    )
    return Probed(done.returncode, done.stdout, done.stderr)


def probe(folder, *arguments, **options):
    return run([*PROBE, *JSON, *arguments], folder, **options)


def start(command, folder, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **{"env": environment()} | pipes | options)


def ended(process):
    output = process.communicate(timeout=120)
    return Probed(process.returncode, *output)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def assert_all_ended(pid_file, count):
    pids = list(map(int, pid_file.read_text().split()))
    assert len(pids) == count
    wait_for(lambda: not any(map(is_running, pids)), 10)


def snapshot(folder):
    """Everything under `folder`: a file's bytes, a link's target, or None for a folder."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in folder.rglob("*")
    }


def forked(function, *arguments):
    """`function(*arguments)` in a process of its own, so that its patches end with it."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pytest-xdist has a thread
        pid = os.fork()
    if pid == 0:
        try:
            try:
                answer = pickle.dumps((True, function(*arguments)))
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            with os.fdopen(writer, "wb") as pipe:
                pipe.write(answer)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    worked, value = pickle.loads(answer)
    if not worked:
        pytest.fail(value, pytrace=False)
    return value
