"""A diagram as DOT. torchviz draws the graph; what does not learn, and the cuts, are laid over it."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

from gradlint.picture.collapse import pattern
from gradlint.picture.diagram import Diagram, DrawnCut, LossBox, Node, OperationBox, TrainableBox

SIGNATURE = "Drawn by gradlint"
RED, GREY = "#c62828", "#757575"
LONGEST_LINE = 80
_TRAINABLE_STYLES = {
    "trains": {},
    "idle": {"fillcolor": "white", "color": GREY},
    "starved": {"fillcolor": RED, "color": RED, "fontcolor": "white"},
}


@dataclass(eq=False)
class _Tensor:
    """As much of a tensor as torchviz asks for. The real graph is gone, and was too deep for torchviz's recursion."""

    shape: tuple[int, ...] = ()
    grad_fn: Any = None

    def size(self) -> tuple[int, ...]:
        return self.shape

    def _is_view(self) -> bool:
        return False


def draw(diagram: Diagram) -> str:
    dot, names = _drawn_by_torchviz(diagram)
    for box in diagram.trainables:
        dot.node(names[box], _text(_trainable_label(box)), **{"fillcolor": "lightblue"} | _TRAINABLE_STYLES[box.health])
    for loss in diagram.losses:
        dot.node(names[loss], _text(loss.label))
    users: list[OperationBox | LossBox] = [*diagram.operations, *diagram.losses]
    for user in users:
        dot.edges((names[one], names[user]) for one in user.inputs if isinstance(one, TrainableBox))
    for number, cut in enumerate(diagram.cuts):
        _draw_cut(dot, cut, f"cut{number}", names)
    # In a column, since side by side they would make the picture too wide to read.
    used = {one for user in users for one in user.inputs} | {one for cut in diagram.cuts for one in cut.inputs}
    for upper, lower in pairwise(box for box in diagram.trainables if box not in used):
        dot.edge(names[upper], names[lower], style="invis")

    dot.comment = SIGNATURE
    dot.graph_attr = {"fontname": "monospace", "fontsize": "10", "ranksep": "0.3", "pad": "0.15"}
    dot.graph_attr["label"] = _text("\n".join(["", *diagram.remarks]) if diagram.remarks else "")
    dot.edge_attr = {"fontname": "monospace", "fontsize": "10", "arrowsize": "0.7"}
    return _renumbered(dot.source)


def _drawn_by_torchviz(diagram: Diagram) -> tuple[Any, dict[object, str]]:
    """The boxes and the edges between operations as a Graphviz graph, and the name that each box has in it."""
    # torchviz labels a node with the name of its class.
    nodes: dict[object, Any] = {one: type(_text(_operation_label(one)), (), {})() for one in diagram.operations}
    nodes |= {box: _Tensor(box.shape) for box in diagram.trainables}

    def functions(inputs: list[Node]) -> list[Any]:
        return [nodes[one] for one in inputs if isinstance(one, OperationBox)]

    for operation in diagram.operations:
        nodes[operation].next_functions = [(function, 0) for function in functions(operation.inputs)]
    for loss in diagram.losses:
        nodes[loss] = _Tensor(loss.shape, next(iter(functions(loss.inputs)), None))
    stumps = [_Tensor(grad_fn=function) for cut in diagram.cuts for function in functions(cut.inputs)]
    with warnings.catch_warnings(action="ignore"):  # of torchviz's use of distutils
        from torchviz import make_dot  # type: ignore[import-untyped]

        dot = make_dot((*(nodes[one] for one in (*diagram.losses, *diagram.trainables)), *stumps))

    # The stumps served only to have the severed parts drawn.
    unwanted = {str(id(stump)) for stump in stumps}
    dot.body = [line for line in dot.body if not unwanted.intersection(_ends(line))]
    return dot, {item: str(id(node)) for item, node in nodes.items()}


def _draw_cut(dot: Any, cut: DrawnCut, joint: str, names: dict[object, str]) -> None:
    colour = RED if cut.blamed else GREY
    style = {"style": "dashed", "color": colour, "fontcolor": colour, "penwidth": "2" if cut.blamed else "1"}
    sources, entries = ([*dict.fromkeys(names[one] for one in side)] for side in (cut.inputs, cut.entries))
    label = _text("".join(f"  {line}\n" for line in cut.label.split("\n"))).replace("\\n", "\\l")
    if len(sources) != 1:
        dot.node(joint, "", shape="point", color=colour, fillcolor=colour, height="0.08")
        for source in sources:
            dot.edge(source, joint, arrowhead="none", **style)
        sources = [joint]
    for index, entry in enumerate(entries):
        dot.edge(sources[0], entry, label if index == 0 else None, **style)


def _operation_label(operation: OperationBox) -> str:
    total = operation.kinds.total()
    if total == 1:
        return next(iter(operation.kinds))
    common = operation.kinds.most_common(3)
    lines = [kind if count == 1 else f"{kind} x{count:,}" for kind, count in common]
    rest = total - sum(count for _, count in common)
    return "\n".join([*lines, f"and {rest:,} more"] if rest else lines)


def _trainable_label(trainable: TrainableBox) -> str:
    if len(trainable.names) == 1:
        lines = [trainable.names[0], f"({', '.join(map(str, trainable.shape))})"]
    else:
        lines = [_common_name(trainable.names), f"({len(trainable.names):,} tensors)"]
    return "\n".join(filter(None, [*lines, trainable.remark]))


def _common_name(names: list[str]) -> str:
    if not any(names):
        return ""
    for spellings in (names, [pattern(name) for name in names]):
        if len(set(spellings)) == 1:
            return spellings[0]
        if len({spelling.rpartition(".")[0] for spelling in spellings}) == 1:
            break
    levels = zip(*(spelling.split(".") for spelling in spellings), strict=False)
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels)]
    return ".".join([*shared, "*"]).replace("*.*", "*") if shared else f"{names[0]}, ..."


def _text(text: str) -> str:
    """`text` as a label that shows just that: Graphviz reads backslashes, entities and a leading `<` as markup."""
    lines = []
    for line in text.split("\n"):
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        if len(line) > LONGEST_LINE:
            line = f"{line[: LONGEST_LINE // 2]}...{line[-LONGEST_LINE // 2 :]}"
        for char in '&\\<>"':
            line = line.replace(char, "&#92;&#92;" if char == "\\" else f"&#{ord(char)};")
        lines.append(line)
    return "\\n".join(lines)


def _ends(statement: str) -> tuple[str, ...]:
    match = re.match(r"\t(\w+)(?: -> (\w+))?", statement)
    return tuple(filter(None, match.groups())) if match else ()


def _renumbered(source: str) -> str:
    """torchviz names nodes by their addresses; the same run should give the same file."""
    numbers: dict[str, str] = {}

    def renumber(start: re.Match[str]) -> str:
        return re.sub(r"\b\d+", lambda address: numbers.setdefault(address[0], f"n{len(numbers)}"), start[0])

    return re.sub(r"^\t\w+(?: -> \w+)?", renumber, source, flags=re.MULTILINE)
