"""A project folder to run the command in, and the code that these tests put there."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from gradlint.cli import main

REPOSITORY = Path(__file__).parents[2]
GRADLINT = [sys.executable, "-m", "gradlint"]
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

SETUP = """\
import torch
from torch.nn.utils import vector_to_parameters

net = torch.nn.Linear(2, 1)
mix = torch.ones(3, requires_grad=True)
optimizer = torch.optim.SGD([mix], lr=0.1)
"""
CULPRIT = "vector_to_parameters(mix * 2, net.parameters())"
LOOP = f"""\
for step in range(3):
    optimizer.zero_grad()
    {CULPRIT}
    loss = net(torch.ones(2)).sum()
    loss.backward()
    optimizer.step()
"""
BROKEN = SETUP + LOOP
LINE = 9  # of the culprit


@dataclass
class Result:
    status: int
    out: str
    err: str


class Project:
    def __init__(self, root):
        self.root = root

    def write(self, name, content=BROKEN):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def run(self, *arguments, stdin=None):
        """The command, in this process."""
        done = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        return Result(done.exit_code, done.stdout, done.stderr)

    def findings(self, *arguments, stdin=None):
        done = self.run("check", "--output-format", "json", *arguments, stdin=stdin)
        assert done.status in (0, 1), done.err
        return json.loads(done.out)["findings"]

    def found(self, *arguments, stdin=None):
        """Each finding as `path:line RULE`."""
        findings = self.findings(*arguments, stdin=stdin)
        return [f"{found['location']['path']}:{found['location']['line']} {found['rule']}" for found in findings]


def spawn(*command, **options):
    """Any command, in a process of its own."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    done = subprocess.run(list(map(os.fspath, command)), text=True, errors="replace", timeout=600, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def git(*arguments, **options):
    return spawn("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, **options)


def notebook(*cells, **metadata):
    """A notebook's bytes. A string is a code cell, and a dict is a cell as it stands."""
    cells = [
        cell if isinstance(cell, dict) else {"cell_type": "code", "source": cell.splitlines(keepends=True)}
        for cell in cells
    ]
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}, indent=1).encode()


MARKDOWN = {"cell_type": "markdown", "source": ["# Not code (\n"]}
