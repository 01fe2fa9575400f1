"""The labelled cases, as they are and mechanically rewritten: a rule must not depend on how the code is spelled."""

import ast
import builtins
import copy
from functools import cache

import pytest
from labelled_cases import projects

from gradlint.workspace import analyse

# Their rules are GRD501 and GRD502, which only a run can show.
RUN_TIME_ONLY = {"attention-output-adapter/broken", "probe-then-finetune/broken", "probe-then-unfreeze/broken"}
every_project = pytest.mark.parametrize("project", projects(), ids=lambda project: project.name)


@cache
def findings_in(folder):
    return analyse(sorted(folder.glob("*.py")), jobs=1).findings


@every_project
def test_bugs_are_blamed_on_their_line_and_correct_code_is_quiet(project):
    found = findings_in(project.folder)
    if not project.broken or project.name in RUN_TIME_ONLY:
        assert found == []
        return
    assert found
    for finding in found:
        at = finding.location
        assert finding.severity == "error"
        assert project.blames_a_culprit(at.path.removeprefix(f"{project.folder}/"), at.line, at.end_line)


def bound_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg


def rename_variables(trees):
    """Keywords, class fields and what other modules import keep their names, which are interfaces."""
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    kept = {node.arg for node in nodes if isinstance(node, ast.keyword)} | set(dir(builtins))
    kept |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    kept |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    kept |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    kept |= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    names = sorted({name for tree in trees.values() for name in bound_names(tree)} - kept)
    new = {name: f"v{number}" for number, name in enumerate(names)}
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = new.get(node.arg, node.arg)


def alias_imports(trees):
    for tree in trees.values():
        new = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and (node.asname or "." not in node.name):
                node.asname = new.setdefault(node.asname or node.name, f"m{len(new)}")
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = new.get(node.id, node.id)


def wrap_in_main(trees):
    tree = trees["train.py"]
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    wrapper, guard = ast.parse("def entry(): pass\nif __name__ == '__main__': entry()").body
    wrapper.body = [node for node in tree.body if node not in imports]
    tree.body = [*imports, wrapper, guard]


def move_definitions(trees):
    """Every class and function that needs only imports, and others like it, goes to a module of its own."""
    tree = trees["train.py"]
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    staying = {name for node in tree.body if not hasattr(node, "name") for name in bound_names(node)}
    for node in [node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]:
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - set(bound_names(node))
        if used & staying:
            staying.add(node.name)
            continue
        module = f"part_{node.name.lower()}"
        trees[f"{module}.py"] = ast.Module([*copy.deepcopy(imports), node], [])
        imports.append(ast.parse(f"from {module} import {node.name}").body[0])
        tree.body[tree.body.index(node)] = imports[-1]
    # A definition may use one that comes later in the file.
    for name, moved in trees.items():
        if name.startswith("part_"):
            later = [each for each in imports[len(moved.body) - 1 :] if f"{each.module}.py" != name]
            moved.body[-1:-1] = later


def statement_at(tree, location):
    """The innermost statement in which a finding ends."""
    around = [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno <= location.end_line <= n.end_lineno]
    return around[-1]


@pytest.mark.parametrize("rewrite", [rename_variables, alias_imports, wrap_in_main, move_definitions])
@every_project
def test_rewritten_code_gives_the_same_findings(project, rewrite, tmp_path):
    trees = {path.name: ast.parse(path.read_bytes()) for path in project.folder.glob("*.py")}
    expected = {
        (found.rule, found.severity, statement_at(trees[found.location.path.rpartition("/")[2]], found.location))
        for found in findings_in(project.folder)
    }
    rewrite(trees)
    written, origins = {}, {}
    for name, tree in trees.items():
        text = ast.unparse(tree)
        (tmp_path / name).write_text(text, encoding="utf-8")
        written[str(tmp_path / name)] = again = ast.parse(text)
        old, new = ([node for node in ast.walk(each) if isinstance(node, ast.stmt)] for each in (tree, again))
        origins.update(zip(new, old, strict=True))
    assert expected == {
        (found.rule, found.severity, origins[statement_at(written[found.location.path], found.location)])
        for found in findings_in(tmp_path)
    }
