"""Makes a large diagram small enough to read, without hiding what is starved or where it is cut."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from typing import TypeVar

from gradlint.picture.diagram import Diagram, Leaf, Loss, Operation, behind

MOST_BOXES = 40
MOST_GROUPS = 24  # once it is collapsed, as its boxes are larger
MOST_ABREAST = 4

Item = TypeVar("Item")


def collapse(diagram: Diagram) -> Diagram:
    """The most detailed view that fits."""
    diagram = _bundled(_without_dead_ends(diagram))
    if _boxes(diagram) <= MOST_BOXES:
        return diagram
    for stem in _stems(diagram):
        smaller = _grouped(diagram, stem, by_inputs=True)
        if _boxes(smaller) <= MOST_GROUPS:
            return _simplified(smaller)
    return _simplified(_grouped(diagram, lambda name: "", by_inputs=False))


def pattern(name: str) -> str:
    """`blocks.3.gate` and `blocks.4.gate` are both `blocks.*.gate`."""
    return re.sub(r"(?<=[.\[])\d+(?=[.\]]|$)", "*", name)


def _boxes(diagram: Diagram) -> int:
    return len(diagram.leaves) + len(diagram.operations) + len(diagram.losses)


def _stems(diagram: Diagram) -> Iterator[Callable[[str], str]]:
    """Ways to name a group of leaves, each coarser than the last."""

    def cut_to(depth: int, name: str) -> str:
        return ".".join(pattern(name).split(".")[:depth])

    yield lambda name: name
    yield pattern
    yield lambda name: pattern(name).rpartition(".")[0] or pattern(name)
    deepest = max((name.count(".") for leaf in diagram.leaves for name in leaf.names), default=0)
    yield from (partial(cut_to, depth) for depth in range(deepest - 1, -1, -1))


def _without_dead_ends(diagram: Diagram) -> Diagram:
    reached = _outlets(diagram, _inputs_first(diagram))
    leaves = [leaf for leaf in diagram.leaves if reached[leaf] or leaf.health != "trains"]
    kept = {*leaves, *(operation for operation in diagram.operations if reached[operation]), *diagram.losses}
    cuts = [replace(cut, entries=[entry for entry in cut.entries if entry in kept]) for cut in diagram.cuts]
    return replace(diagram, leaves=leaves, operations=[one for one in diagram.operations if one in kept], cuts=cuts)


def _bundled(diagram: Diagram) -> Diagram:
    """Many leaves with one verdict that lead only into the same cuts share a box, or they would stand in one row."""
    users: list[Operation | Loss] = [*diagram.operations, *diagram.losses]
    live = {item for user in users for item in user.inputs}
    cut_inputs = [set(cut.inputs) for cut in diagram.cuts]
    alike = defaultdict(list)
    for leaf in diagram.leaves:
        feeds = tuple(leaf in inputs for inputs in cut_inputs)
        if any(feeds) and leaf not in live:
            alike[feeds, leaf.health, leaf.remark].append(leaf)
    box_of: dict[object, Leaf] = {}
    for leaves in alike.values():
        if len(leaves) > MOST_ABREAST:
            box_of |= dict.fromkeys(leaves, replace(leaves[0], names=[name for one in leaves for name in one.names]))
    cuts = [replace(cut, inputs=_once(box_of.get(item, item) for item in cut.inputs)) for cut in diagram.cuts]
    return replace(diagram, leaves=_once(box_of.get(leaf, leaf) for leaf in diagram.leaves), cuts=cuts)


def _inputs_first(diagram: Diagram) -> list[Operation]:
    graph = {one: [item for item in one.inputs if isinstance(item, Operation)] for one in diagram.operations}
    return list(TopologicalSorter(graph).static_order())


def _outlets(diagram: Diagram, order: list[Operation]) -> dict[Leaf | Operation, int]:
    """For each node, the losses and cuts that it leads to, as bits."""
    reached: dict[Leaf | Operation, int] = defaultdict(int)
    for bit, inputs in enumerate([loss.inputs for loss in diagram.losses] + [cut.inputs for cut in diagram.cuts]):
        for item in inputs:
            reached[item] |= 1 << bit
    for operation in reversed(order):
        for item in operation.inputs:
            reached[item] |= reached[operation]
    return reached


def _grouped(diagram: Diagram, stem: Callable[[str], str], by_inputs: bool) -> Diagram:
    """Leaves with one stem and one verdict share a box. So do operations that have the same boxes and cuts behind
    them and the same ends ahead, such as all the steps of an RNN: the picture then has no cycle and no false path.
    """
    leaves: dict[Hashable, Leaf] = {}
    box_of: dict[Leaf | Operation, Leaf | Operation] = {}
    marks: dict[Leaf | Operation | Loss, int] = defaultdict(int)
    bits: dict[Leaf, int] = {}
    for leaf in diagram.leaves:
        name = leaf.names[0]
        box = leaves.setdefault((stem(name), bool(name), leaf.health, leaf.remark), replace(leaf, names=[]))
        box.names += leaf.names
        box_of[leaf] = box
        marks[leaf] = bits.setdefault(box, 1 << len(bits))
    for bit, cut in enumerate(diagram.cuts, len(bits)):
        for entry in cut.entries:
            if isinstance(entry, Operation):
                marks[entry] |= 1 << bit

    order = _inputs_first(diagram)
    ahead = _outlets(diagram, order)
    operations: dict[Hashable, Operation] = {}
    for operation in order:
        for item in operation.inputs:
            marks[operation] |= marks[item]
        shared = operations.setdefault((by_inputs and marks[operation], ahead[operation]), Operation(Counter()))
        shared.kinds.update(operation.kinds)
        shared.inputs += [box_of[item] for item in operation.inputs if box_of[item] is not shared]
        box_of[operation] = shared
    for shared in operations.values():
        shared.inputs = _once(shared.inputs)

    losses = {loss: replace(loss, inputs=_once(box_of[item] for item in loss.inputs)) for loss in diagram.losses}
    cuts = [
        replace(
            cut,
            inputs=_once(box_of[item] for item in cut.inputs),
            entries=_once(losses[entry] if isinstance(entry, Loss) else box_of[entry] for entry in cut.entries),
        )
        for cut in diagram.cuts
    ]
    remark = f"{len(order):,} operations, collapsed"
    grouped = Diagram([*leaves.values()], [*operations.values()], [*losses.values()], cuts, [*diagram.remarks, remark])
    _absorb_feeders(grouped)
    return grouped


def _simplified(diagram: Diagram) -> Diagram:
    """Drops the edges that a longer path implies, and cuts that would lead from a box into itself."""
    for operation in diagram.operations:
        implied = behind(item for one in operation.inputs if isinstance(one, Operation) for item in one.inputs)
        operation.inputs = [one for one in operation.inputs if one not in implied]
    _absorb_feeders(diagram)
    for cut in diagram.cuts:
        cut.inputs = [one for one in cut.inputs if one not in cut.entries] or cut.inputs
    return diagram


def _absorb_feeders(diagram: Diagram) -> None:
    """A box that only prepares a weight for one other, as a transpose does, joins that other."""
    pinned: set[object] = {item for loss in diagram.losses for item in loss.inputs}
    pinned.update(item for cut in diagram.cuts for item in (*cut.inputs, *cut.entries))
    users = defaultdict(list)
    for operation in diagram.operations:
        for item in operation.inputs:
            users[item].append(operation)
    feeders = {
        one: users[one][0]
        for one in diagram.operations
        if one not in pinned and len(users[one]) == 1 and len(one.inputs) == 1 and isinstance(one.inputs[0], Leaf)
    }
    for feeder, user in feeders.items():
        user.kinds.update(feeder.kinds)
        user.inputs = _once(feeder.inputs[0] if item is feeder else item for item in user.inputs)
    diagram.operations = [one for one in diagram.operations if one not in feeders]


def _once(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))
