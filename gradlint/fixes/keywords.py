"""The fixes that set one keyword argument."""

from __future__ import annotations

import re

import libcst as cst

from gradlint.fixes.tree import LINE_END, Edit, Fix, Tree, is_name, keyword
from gradlint.record.finding import Finding

_CHECKPOINT = "torch.utils.checkpoint.checkpoint"


def create_graph(tree: Tree, finding: Finding) -> Fix | None:
    call = tree.call_to(finding.location, "torch.autograd.grad")
    # `retain_graph` and `create_graph` are the fourth and fifth arguments.
    if call is None or _may_pass_by_position(call, 3):
        return None
    retain = keyword(call, "retain_graph")
    if retain and not is_name(retain.value, "True", "None"):
        return None  # the new graph runs through the old one, which must outlive this call
    return _set(tree, call, "create_graph", "True")


def non_reentrant(tree: Tree, finding: Finding) -> Fix | None:
    call = tree.call_to(finding.location, _CHECKPOINT)
    if call is None:
        call = tree.call_to(finding.location, f"{_CHECKPOINT}_sequential")
        if call is None or _may_pass_by_position(call, 3):
            return None
    return _set(tree, call, "use_reentrant", "False")


def _may_pass_by_position(call: cst.Call, index: int) -> bool:
    positional = [argument for argument in call.args if argument.keyword is None]
    return len(positional) > index or any(argument.star for argument in positional)


def _set(tree: Tree, call: cst.Call, name: str, value: str) -> Fix | None:
    if given := keyword(call, name):
        # Anything but a constant is a setting of the user's, which is not ours to override.
        if is_name(given.value, *{"True", "False", "None"} - {value}):
            return Fix((tree.replace(given.value, value),))
        return None
    if not call.args or any(argument.star == "**" for argument in call.args):
        return None
    last = call.args[-1]
    start, end = tree.span(last)
    close = tree.span(call)[1] - 1
    indent = LINE_END.split(tree.text[:start])[-1]
    line_end = LINE_END.search(tree.text, end, close)
    if line_end and indent.isspace() and re.match(r"[ \t]*,", tree.text[end:close]):
        # One argument a line: add a line, so that a comment stays with its argument.
        return Fix((Edit(line_end.end(), line_end.end(), f"{indent}{name}={value},{line_end[0]}"),))
    return Fix((Edit(end, end, f", {name}={value}"),))
