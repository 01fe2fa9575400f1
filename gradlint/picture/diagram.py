"""What the picture shows: the recorded graphs as one, with the report's verdicts on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from gradlint.record.catalog import rules
from gradlint.record.finding import Finding, Location, Parameter, Report
from gradlint.report.words import place
from gradlint.settings.finishing import relative

MOST_INTENDED_CUTS = 8

Health = Literal["trains", "idle", "starved"]


@dataclass(eq=False)
class TrainableBox:
    names: list[str]
    shape: tuple[int, ...]
    health: Health = "trains"
    remark: str = ""


@dataclass(eq=False)
class OperationBox:
    kinds: Counter[str]
    inputs: list[Node] = field(default_factory=list)


Node = TrainableBox | OperationBox


@dataclass(eq=False)
class LossBox:
    label: str
    shape: tuple[int, ...]
    inputs: list[Node]


@dataclass(eq=False)
class DrawnCut:
    label: str
    blamed: bool
    inputs: list[Node] = field(default_factory=list)
    entries: list[Node | LossBox] = field(default_factory=list)  # where its values join the live graph


@dataclass
class Diagram:
    trainables: list[TrainableBox] = field(default_factory=list)
    operations: list[OperationBox] = field(default_factory=list)
    losses: list[LossBox] = field(default_factory=list)
    cuts: list[DrawnCut] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def diagram_of(graphs: list[dict[str, Any]], report: Report) -> Diagram:
    builder = _Builder(report)
    for graph in graphs:
        builder.add_graph(graph)
    builder.add_verdicts()
    return builder.diagram


def behind(inputs: Iterable[Node]) -> set[Node]:
    """`inputs`, and all that they are computed from."""
    pending, found = list(inputs), set()
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            if isinstance(item, OperationBox):
                pending += item.inputs
    return found


class _Builder:
    def __init__(self, report: Report) -> None:
        self.diagram = Diagram()
        self._findings = report.findings
        self._rows = {row.name: row for row in report.probe.parameters} if report.probe else {}
        self._trainables: dict[str, TrainableBox] = {}
        self._nodes: dict[int, Node] = {}
        self._cuts: dict[Finding | str, DrawnCut] = {}

    def add_graph(self, graph: dict[str, Any]) -> None:
        self._add_nodes(graph)
        label = f"loss\n{relative(graph['path'])}:{graph['line']}" if _is_script(graph["path"]) else "loss"
        losses = [
            LossBox(label, tuple(root["shape"]), [] if root["node"] is None else [self._nodes[root["node"]]])
            for root in graph["roots"]
        ]
        self.diagram.losses += losses
        for seen in graph["cuts"]:
            at = Location(**seen["location"])
            cut = self._cut(replace(at, path=relative(at.path)), seen["operation"])
            if seen["source"] is None:
                cut.inputs += [self._trainable(name) for name in seen["sources"] if name in self._rows]
            else:
                cut.inputs.append(self._nodes[seen["source"]])
            cut.entries += losses[:1] if seen["entry"] is None else [self._nodes[seen["entry"]]]

    def _add_nodes(self, graph: dict[str, Any]) -> None:
        """Those that no earlier graph shares."""
        for leaf in graph["leaves"]:
            if leaf["node"] not in self._nodes:
                self._nodes[leaf["node"]] = self._trainable(leaf["name"], tuple(leaf["shape"]))
        new = [one for one in graph["operations"] if one["node"] not in self._nodes]
        operations = {one["node"]: OperationBox(Counter([one["name"]])) for one in new}
        self._nodes.update(operations)
        for one in new:
            operations[one["node"]].inputs = [self._nodes[index] for index in one["inputs"]]
        self.diagram.operations += operations.values()

    def add_verdicts(self) -> None:
        for row in self._rows.values():
            if self._health(row) == "starved" or row.status not in ("trains", "frozen"):
                self._trainable(row.name)
        for finding in self._findings:
            self._add_finding(finding)
        # One without inputs is from trainables that are gone, such as a model that only gave initial values.
        intended = [cut for cut in self._cuts.values() if cut.inputs and not cut.blamed]
        self.diagram.cuts = [cut for cut in self._cuts.values() if cut.blamed] + intended[:MOST_INTENDED_CUTS]
        if left_out := len(intended[MOST_INTENDED_CUTS:]):
            self.diagram.remarks.append(f"cuts that no finding blames: {left_out} more, which --show-cuts lists")

    def _add_finding(self, finding: Finding) -> None:
        # What leaves torch as a float or an array may have a line, but no node, to show for it.
        if rules()[finding.rule].blames_a_cut and finding.severity == "error":
            self._cuts.setdefault(finding, DrawnCut(_label(finding), True, [], [*self.diagram.losses[:1]]))
        # Nor is there a graph under no_grad, or more than one pass through the line on record.
        if cut := self._cuts.get(finding):
            shown = behind(cut.inputs)
            victims = [self._trainable(name) for name in self._rows if _names(finding, name)]
            cut.inputs += [box for box in victims if box not in shown and (box.health != "trains" or not shown)]

    def _cut(self, at: Location, operation: str) -> DrawnCut:
        for finding in self._findings:
            blamed = finding.location
            if (blamed.path, blamed.cell) == (at.path, at.cell) and blamed.line <= at.line <= blamed.end_line:
                return self._cuts.setdefault(finding, DrawnCut(_label(finding, operation), True))
        label = f"{operation}\n{place(at, column=False)}"
        return self._cuts.setdefault(label, DrawnCut(label, False))

    def _trainable(self, name: str, shape: tuple[int, ...] = ()) -> TrainableBox:
        if name and name in self._trainables:
            return self._trainables[name]
        trainable = self._trainables[name] = TrainableBox([name], shape, "idle")
        if row := self._rows.get(name):
            trainable.shape, trainable.health = row.shape, self._health(row)
            if row.status != "trains":
                trainable.remark = row.detail or row.status.replace("-", " ")
                trainable.remark += f", {place(row.blamed, column=False)}" if row.blamed else ""
        self.diagram.trainables.append(trainable)
        return trainable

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
