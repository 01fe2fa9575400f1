"""What the picture shows: the recorded graphs as one, with the report's verdicts on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from gradlint.record.finding import Finding, Location, Parameter, Report
from gradlint.report.words import place
from gradlint.settings.finishing import relative

MOST_INTENDED_CUTS = 8

Health = Literal["trains", "idle", "starved"]


@dataclass(eq=False)
class Leaf:
    names: list[str]
    shape: tuple[int, ...]
    health: Health = "trains"
    remark: str = ""


@dataclass(eq=False)
class Operation:
    kinds: Counter[str]
    inputs: list[Leaf | Operation] = field(default_factory=list)


@dataclass(eq=False)
class Loss:
    label: str
    shape: tuple[int, ...]
    inputs: list[Leaf | Operation]


@dataclass(eq=False)
class DrawnCut:
    label: str
    blamed: bool
    inputs: list[Leaf | Operation] = field(default_factory=list)
    entries: list[Leaf | Operation | Loss] = field(default_factory=list)  # where its values join the live graph


@dataclass
class Diagram:
    leaves: list[Leaf] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    cuts: list[DrawnCut] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def diagram_of(graphs: list[dict[str, Any]], report: Report) -> Diagram:
    builder = _Builder(report)
    for graph in graphs:
        builder.add_graph(graph)
    builder.add_verdicts()
    return builder.diagram


def behind(inputs: Iterable[Leaf | Operation]) -> set[Leaf | Operation]:
    """`inputs`, and all that they are computed from."""
    pending, found = list(inputs), set()
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += item.inputs if isinstance(item, Operation) else ()
    return found


class _Builder:
    def __init__(self, report: Report) -> None:
        self.diagram = Diagram()
        self._findings = report.findings
        self._rows = {row.name: row for row in (report.probe.parameters if report.probe else ())}
        self._leaves: dict[str, Leaf] = {}
        self._nodes: dict[int, Leaf | Operation] = {}
        self._cuts: dict[Finding | str, DrawnCut] = {}

    def add_graph(self, graph: dict[str, Any]) -> None:
        nodes = self._nodes
        leaves, new = ([one for one in graph[kind] if one["node"] not in nodes] for kind in ("leaves", "operations"))
        operations = {one["node"]: Operation(Counter([one["name"]])) for one in new}
        nodes.update({leaf["node"]: self._leaf(leaf["name"], tuple(leaf["shape"])) for leaf in leaves})
        nodes.update(operations)
        for one in new:
            operations[one["node"]].inputs = [nodes[index] for index in one["inputs"]]
        label = f"loss\n{relative(graph['path'])}:{graph['line']}" if _is_script(graph["path"]) else "loss"
        losses = [
            Loss(label, tuple(root["shape"]), [] if root["node"] is None else [nodes[root["node"]]])
            for root in graph["roots"]
        ]
        self.diagram.operations += operations.values()
        self.diagram.losses += losses
        for seen in graph["cuts"]:
            at = Location(**seen["location"])
            cut = self._cut(replace(at, path=relative(at.path)), seen["operation"])
            if seen["source"] is None:
                cut.inputs += [self._leaf(name) for name in seen["sources"] if name in self._rows]
            else:
                cut.inputs.append(nodes[seen["source"]])
            cut.entries += losses[:1] if seen["entry"] is None else [nodes[seen["entry"]]]

    def add_verdicts(self) -> None:
        for row in self._rows.values():
            if self._health(row) == "starved" or row.status not in ("trains", "frozen"):
                self._leaf(row.name)
        for finding in self._findings:
            # What leaves torch as a float or an array may have a line, but no node, to show for it.
            if finding.rule.startswith(("GRD1", "GRD30")) and finding.severity == "error":
                self._cuts.setdefault(finding, DrawnCut(_label(finding), True, [], [*self.diagram.losses[:1]]))
            # Nor is there a graph under no_grad, or more than one pass through the line on record.
            if cut := self._cuts.get(finding):
                shown = behind(cut.inputs)
                victims = [self._leaf(name) for name in self._rows if _names(finding, name)]
                cut.inputs += [leaf for leaf in victims if leaf not in shown and (leaf.health != "trains" or not shown)]
        # One without inputs is from trainables that are gone, such as a model that only gave initial values.
        intended = [cut for cut in self._cuts.values() if cut.inputs and not cut.blamed]
        self.diagram.cuts = [cut for cut in self._cuts.values() if cut.blamed] + intended[:MOST_INTENDED_CUTS]
        if left_out := len(intended[MOST_INTENDED_CUTS:]):
            self.diagram.remarks.append(f"cuts that no finding blames: {left_out} more, which --show-cuts lists")

    def _cut(self, at: Location, operation: str) -> DrawnCut:
        for finding in self._findings:
            blamed = finding.location
            if (blamed.path, blamed.cell) == (at.path, at.cell) and blamed.line <= at.line <= blamed.end_line:
                return self._cuts.setdefault(finding, DrawnCut(_label(finding, operation), True))
        label = f"{operation}\n{place(at, column=False)}"
        return self._cuts.setdefault(label, DrawnCut(label, False))

    def _leaf(self, name: str, shape: tuple[int, ...] = ()) -> Leaf:
        if name and name in self._leaves:
            return self._leaves[name]
        leaf = self._leaves[name] = Leaf([name], shape, "idle")
        if row := self._rows.get(name):
            leaf.shape, leaf.health = row.shape, self._health(row)
            if row.status != "trains":
                leaf.remark = row.detail or row.status.replace("-", " ")
                leaf.remark += f", {place(row.blamed, column=False)}" if row.blamed else ""
        self.diagram.leaves.append(leaf)
        return leaf

    def _health(self, row: Parameter) -> Health:
        if row.status == "trains":
            return "trains"
        blamed = row.status == "non-finite" or any(_names(finding, row.name) for finding in self._findings)
        return "starved" if blamed or row.blamed else "idle"


def _names(finding: Finding, name: str) -> bool:
    """A victim may be a whole module, or a pattern such as `blocks.*.gate`."""
    patterns = [victim.replace("[", "[[]") for victim in finding.victims]
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _label(finding: Finding, operation: str = "") -> str:
    return f"{finding.rule} {operation}".rstrip() + f"\n{place(finding.location, column=False)}"


def _is_script(path: str) -> bool:
    # A notebook's frames do not number their lines by cell.
    return path.endswith(".py")
