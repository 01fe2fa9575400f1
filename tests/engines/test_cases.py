"""The labelled cases in both engines, as they are and rewritten: how code is spelled must not decide what is found."""

import ast
from pathlib import Path

import pytest
from engines.rewrites import RENAMES, RESHAPES
from engines.support import ENGINES, ask, forbid_errors, require
from labelled_cases import projects

# A run costs more than an analysis, so the observer gets the rewrites in two lots. That also shows that they run.
REWRITES = {
    "static": {rewrite.__name__: (rewrite,) for rewrite in (*RENAMES, *RESHAPES)},
    "observer": {"rename_all": RENAMES, "reshape_all": RESHAPES},
}


ANSWERS = {}


def as_written(engine, project):
    if (engine, project) not in ANSWERS:
        ANSWERS[engine, project] = ask(engine, project.folder / "train.py")
    return ANSWERS[engine, project]


def variants():
    """Each project as it is, and then its rewrites, which so find the first answer in the same process's cache."""
    for project in projects():
        for engine in ENGINES:
            yield pytest.param(engine, project, (), id=f"{engine}: {project.name}")
            for name, rewrites in REWRITES[engine].items():
                yield pytest.param(engine, project, rewrites, id=f"{engine}: {project.name}: {name}")


@pytest.mark.parametrize(("engine", "project", "rewrites"), list(variants()))
def test_case(engine, project, rewrites, tmp_path):
    if rewrites:
        check_against_the_original(engine, project, rewrites, tmp_path)
    else:
        check_against_the_label(engine, project)


def check_against_the_label(engine, project):
    answer = as_written(engine, project)
    found = answer.findings
    if not project.broken:
        forbid_errors(found)
        assert (found, answer.crash) == ((), None)
        return
    require(found, found)
    for finding in found:
        at = finding.location
        assert finding.severity == "error"
        assert project.blames_a_culprit(Path(at.path).name, at.line, at.end_line)
    if engine == "observer":
        [finding] = found
        assert finding.victims


def check_against_the_original(engine, project, rewrites, folder):
    before = as_written(engine, project)
    trees = {path.name: ast.parse(path.read_bytes()) for path in project.folder.glob("*.py")}
    expected = {(finding.rule, statement_of(finding, trees)): finding.severity for finding in before.findings}
    for rewrite in rewrites:
        rewrite(trees)
    written, origins = write(trees, folder)
    after = ask(engine, folder / "train.py")
    found = {(finding.rule, origins[statement_of(finding, written)]): finding.severity for finding in after.findings}

    assert (after.crash, after.backward_passes, after.steps) == (before.crash, before.backward_passes, before.steps)
    if not project.broken:
        forbid_errors(after.findings)
    # A name may make the difference between an error and a note, and no other.
    require(found.keys() == expected.keys() if rewrites[0] in RENAMES else found == expected, after.findings)


def write(trees, folder):
    """The trees of the files as written, and for each of their statements the one in `trees` that it came from."""
    written, origins = {}, {}
    for name, tree in trees.items():
        text = ast.unparse(tree)
        (folder / name).write_text(text, encoding="utf-8")
        written[name] = ast.parse(text)
        origins.update(zip(statements(written[name]), statements(tree), strict=True))
    return written, origins


def statements(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def statement_of(finding, trees):
    """The innermost statement in which a finding ends."""
    at = finding.location
    return [node for node in statements(trees[Path(at.path).name]) if node.lineno <= at.end_line <= node.end_lineno][-1]


@pytest.mark.parametrize("rewrite", [*RENAMES, *RESHAPES])
def test_a_rewrite_changes_many_of_the_cases(rewrite):
    def changes(project):
        trees = {path.name: ast.parse(path.read_bytes()) for path in project.folder.glob("*.py")}
        before = list(map(ast.unparse, trees.values()))
        rewrite(trees)
        return before != list(map(ast.unparse, trees.values()))

    sample = projects()[::5]
    assert sum(map(changes, sample)) > len(sample) / 4
