"""Changes to a project that leave what it does as it is. Each takes the syntax trees by file name, and edits them."""

import ast
import builtins
import copy
import re
import symtable
from collections import Counter

import numpy
import torch

DEFINITIONS = ast.FunctionDef | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom
# What libraries call on a user's objects, and what a user calls on theirs.
LIBRARY_NAMES = {
    *dir(builtins),
    *("apply", "setup_context", "right_inverse", "weight", "bias", "running_mean", "running_var", "param_groups"),
    *(
        name
        for thing in (
            *(dict, list, set, str, numpy.ndarray, torch.Tensor, torch.nn.Linear(1, 1), torch.nn.Conv1d(1, 1, 1)),
            *(torch.optim.Optimizer, torch.distributions.Normal(0, 1), torch.autograd.function.FunctionCtx),
            *(torch.amp.GradScaler, torch.utils.hooks.RemovableHandle, torch.nn.MultiheadAttention(1, 1)),
        )
        for name in dir(thing)
    ),
}


def nodes_of(trees, kind):
    return [node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, kind)]


def bound_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg


def rename_variables(trees):
    """Keywords, class fields and what other modules import keep their names, which are interfaces."""
    kept = {node.arg for node in nodes_of(trees, ast.keyword)} | set(dir(builtins))
    kept |= {node.attr for node in nodes_of(trees, ast.Attribute)}
    kept |= {node.asname or node.name for node in nodes_of(trees, ast.alias)}
    kept |= {node.name for node in nodes_of(trees, DEFINITIONS)}
    _rename(trees, {name for tree in trees.values() for name in bound_names(tree)} - kept, "v")


def rename_attributes(trees):
    stored = {node.attr for node in nodes_of(trees, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    _rename(trees, _own_names(trees, stored), "a")


def rename_definitions(trees):
    """Functions, methods and classes."""
    _rename(trees, _own_names(trees, {node.name for node in nodes_of(trees, DEFINITIONS)}), "d")


def _own_names(trees, names):
    """Those of `names` that no library knows, and that no string stands for, as in `getattr` or `"bias" in name`."""
    kept = LIBRARY_NAMES | _from_libraries(trees) | {node.arg for node in nodes_of(trees, ast.keyword)}
    kept |= {file.removesuffix(".py") for file in trees}
    strings = [node.value for node in nodes_of(trees, ast.Constant) if isinstance(node.value, str)]
    words = {word for text in strings if " " not in text for word in re.findall(r"\w+", text)}
    parts = [word for word in words if len(word) > 2]
    return {name for name in names - kept - words if not name.endswith("__") and not any(p in name for p in parts)}


def _from_libraries(trees):
    """The names in all imports other than those of the project's own files."""
    names = set()
    for node in nodes_of(trees, IMPORTS):
        for alias in node.names:
            if f"{getattr(node, 'module', alias.name)}.py" not in trees:
                names |= {*alias.name.split("."), alias.asname}
    return names


def _rename(trees, names, prefix):
    new = {name: f"{prefix}_{number}" for number, name in enumerate(sorted(names))}
    libraries = _from_libraries(trees)
    for node in nodes_of(trees, ast.AST):
        match node:
            case ast.Name():
                node.id = new.get(node.id, node.id)
            case ast.arg():
                node.arg = new.get(node.arg, node.arg)
            case ast.Attribute() if ast.unparse(node).partition(".")[0] not in libraries:
                node.attr = new.get(node.attr, node.attr)
            case ast.FunctionDef() | ast.ClassDef() | ast.alias():
                node.name = new.get(node.name, node.name)
            case ast.Global() | ast.Nonlocal():
                node.names = [new.get(name, name) for name in node.names]


def alias_imports(trees):
    for tree in trees.values():
        new = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and (node.asname or "." not in node.name):
                node.asname = new.setdefault(node.asname or node.name, f"m{len(new)}")
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = new.get(node.id, node.id)


def swap_arms(trees):
    """`if a: x` becomes `if not a: pass`, `else: x`, and so on for every `if`."""
    for node in nodes_of(trees, ast.If | ast.IfExp):
        negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
        node.test = node.test.operand if negated else ast.UnaryOp(ast.Not(), node.test)
        node.body, node.orelse = node.orelse or [ast.Pass()], node.body


def wrap_in_main(trees):
    tree = trees["train.py"]
    imports = [node for node in tree.body if isinstance(node, IMPORTS)]
    wrapper, guard = ast.parse("def entry(): pass\nif __name__ == '__main__': entry()").body
    wrapper.body = [node for node in tree.body if node not in imports]
    if shared := sorted({name for node in nodes_of({"": tree}, ast.Global) for name in node.names}):
        wrapper.body.insert(0, ast.Global(shared))
    tree.body = [*imports, wrapper, guard]


def move_definitions(trees):
    """Each class and function goes to a file of its own, if it needs only imports, constants and others that go."""
    for file, tree in list(trees.items()):
        constants = _constants(tree)
        shared = [node for node in tree.body if isinstance(node, IMPORTS)] + constants
        moving = _movable(tree, constants)
        modules = {node.name: f"{file.removesuffix('.py')}_part{number}" for number, node in enumerate(moving)}
        imports = {name: f"from {module} import {name}" for name, module in modules.items()}
        for node in moving:
            needed = ast.parse("\n".join(imports[name] for name in sorted(_free_names(node) & modules.keys()))).body
            trees[f"{modules[node.name]}.py"] = ast.Module([*copy.deepcopy(shared), *needed, node], [])
            [tree.body[tree.body.index(node)]] = ast.parse(imports[node.name]).body


def _constants(tree):
    """The top-level statements that bind names once and for all, to numbers and strings."""
    bindings = Counter(bound_names(tree))
    plain = ast.Constant | ast.Tuple | ast.Load | ast.UnaryOp | ast.USub
    return [
        node
        for node in tree.body
        if isinstance(node, ast.Assign)
        and all(isinstance(part, plain) for part in ast.walk(node.value))
        and all(isinstance(target, ast.Name | ast.Tuple) for target in node.targets)
        and all(bindings[name] == 1 for name in bound_names(node))
    ]


def _movable(tree, constants):
    others = [node for node in tree.body if not isinstance(node, DEFINITIONS) and node not in constants]
    staying = {name for node in others for name in bound_names(node)}
    moving = [node for node in tree.body if isinstance(node, DEFINITIONS)]
    while stuck := [node for node in moving if _free_names(node) & staying or nodes_of({"": node}, ast.Global)]:
        staying |= {node.name for node in stuck}
        moving = [node for node in moving if node not in stuck]
    return moving


def _free_names(definition):
    """The globals that `definition` reads."""
    pending, names = [symtable.symtable(ast.unparse(definition), "<definition>", "exec")], set()
    while pending:
        table = pending.pop()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        pending += table.get_children()
    return names - {definition.name}


RENAMES = (rename_variables, rename_attributes, rename_definitions)
# In an order in which they can be combined.
RESHAPES = (swap_arms, alias_imports, move_definitions, wrap_in_main)
