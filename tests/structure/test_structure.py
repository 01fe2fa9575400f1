"""What keeps the source easy to find one's way in. import-linter holds the layers."""

import ast
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = sorted((ROOT / "gradlint").rglob("*.py"))
BRANCHES = ast.If | ast.IfExp | ast.For | ast.While | ast.ExceptHandler | ast.match_case | ast.Assert


@cache
def definitions(kind):
    return [node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind)]


def complexity(function):
    """McCabe's, counting boolean operators and comprehensions."""
    nodes = list(ast.walk(function))
    operators = sum(len(node.values) - 1 for node in nodes if isinstance(node, ast.BoolOp))
    clauses = sum(1 + len(node.ifs) for node in nodes if isinstance(node, ast.comprehension))
    return 1 + sum(isinstance(node, BRANCHES) for node in nodes) + operators + clauses


def test_few_functions_are_complex():
    functions = definitions(ast.FunctionDef)
    too_complex = [function.name for function in functions if complexity(function) > 15]
    assert len(too_complex) <= 0.01 * len(functions), too_complex


def test_no_folder_holds_more_than_twenty_modules():
    assert [folder for folder, count in Counter(path.parent for path in MODULES).items() if count > 20] == []


def test_a_rule_is_named_in_at_most_three_files():
    codes = Counter(code for path in MODULES for code in set(re.findall(r"GRD\d{3}", path.read_text(encoding="utf-8"))))
    assert {code: count for code, count in codes.items() if count > 3} == {}


def test_no_two_public_classes_have_one_name():
    names = Counter(node.name for node in definitions(ast.ClassDef) if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


PAGE = """\
+++
code = "GRD499"
summary = "Two optimizers step one trainable"
help = "give it to only one of them"
+++
"""
TRAINING = """\
import torch
net = torch.nn.Linear(4, 1)
first = torch.optim.SGD(net.parameters(), lr=0.1)
second = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(9):
    net.zero_grad()
    net(torch.ones(4)).sum().backward()
    first.step()
    second.step()
"""


def test_the_rule_in_the_manual_needs_only_its_page_and_its_function(tmp_path):
    manual = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Adding a rule")[1]
    copy, project = tmp_path / "copy", tmp_path / "project"
    for folder in ("gradlint", "rules"):
        shutil.copytree(ROOT / folder, copy / folder)
    (copy / "rules" / "stepped-twice.md").write_text(PAGE)
    (copy / "gradlint/diagnose/rules/twice.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    project.mkdir()
    (project / "train.py").write_text(TRAINING)
    done = subprocess.run(
        [sys.executable, "-m", "gradlint", "probe", "--output-format", "json", "train.py"],
        cwd=project,
        env=os.environ | {"PYTHONPATH": str(copy)},
        capture_output=True,
        text=True,
    )
    assert re.findall(r'"(?:rule|evidence)": "(\w+)"', done.stdout) == ["GRD499", "both"], done.stderr
