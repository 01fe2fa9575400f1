"""Makes a large diagram small enough to read, without hiding what is starved or where it is cut."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from typing import TypeVar

from gradlint.picture.diagram import Diagram, LossBox, Node, OperationBox, TrainableBox, behind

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
    return len(diagram.trainables) + len(diagram.operations) + len(diagram.losses)


def _stems(diagram: Diagram) -> Iterator[Callable[[str], str]]:
    """Ways to name a group of trainables, each coarser than the last."""

    def cut_to(depth: int, name: str) -> str:
        return ".".join(pattern(name).split(".")[:depth])

    yield lambda name: name
    yield pattern
    yield lambda name: pattern(name).rpartition(".")[0] or pattern(name)
    deepest = max((name.count(".") for trainable in diagram.trainables for name in trainable.names), default=0)
    yield from (partial(cut_to, depth) for depth in range(deepest - 1, -1, -1))


def _without_dead_ends(diagram: Diagram) -> Diagram:
    reached = _outlets(diagram, _inputs_first(diagram))
    trainables = [trainable for trainable in diagram.trainables if reached[trainable] or trainable.health != "trains"]
    kept = {*trainables, *(operation for operation in diagram.operations if reached[operation]), *diagram.losses}
    cuts = [replace(cut, entries=[entry for entry in cut.entries if entry in kept]) for cut in diagram.cuts]
    return replace(
        diagram, trainables=trainables, operations=[one for one in diagram.operations if one in kept], cuts=cuts
    )


def _bundled(diagram: Diagram) -> Diagram:
    """Many trainables with one verdict that lead only into the same cuts share a box, in place of a long row."""
    users: list[OperationBox | LossBox] = [*diagram.operations, *diagram.losses]
    live = {item for user in users for item in user.inputs}
    cut_inputs = [set(cut.inputs) for cut in diagram.cuts]
    alike = defaultdict(list)
    for trainable in diagram.trainables:
        feeds = tuple(trainable in inputs for inputs in cut_inputs)
        if any(feeds) and trainable not in live:
            alike[feeds, trainable.health, trainable.remark].append(trainable)
    box_of: dict[object, TrainableBox] = {}
    for trainables in alike.values():
        if len(trainables) > MOST_ABREAST:
            box_of |= dict.fromkeys(
                trainables, replace(trainables[0], names=[name for one in trainables for name in one.names])
            )
    cuts = [replace(cut, inputs=_once(box_of.get(item, item) for item in cut.inputs)) for cut in diagram.cuts]
    return replace(
        diagram, trainables=_once(box_of.get(trainable, trainable) for trainable in diagram.trainables), cuts=cuts
    )


def _inputs_first(diagram: Diagram) -> list[OperationBox]:
    graph = {one: [item for item in one.inputs if isinstance(item, OperationBox)] for one in diagram.operations}
    return list(TopologicalSorter(graph).static_order())


def _outlets(diagram: Diagram, order: list[OperationBox]) -> dict[Node, int]:
    """For each node, the losses and cuts that it leads to, as bits."""
    reached: dict[Node, int] = defaultdict(int)
    for bit, inputs in enumerate([loss.inputs for loss in diagram.losses] + [cut.inputs for cut in diagram.cuts]):
        for item in inputs:
            reached[item] |= 1 << bit
    for operation in reversed(order):
        for item in operation.inputs:
            reached[item] |= reached[operation]
    return reached


def _sources(diagram: Diagram, order: list[OperationBox], box_of: dict[Node, Node]) -> dict[Node, int]:
    """For each node, the boxes of trainables and the cuts that lead to it, as bits."""
    bits = {box: 1 << number for number, box in enumerate(_once(box_of.values()))}
    sources = defaultdict(int, {trainable: bits[box] for trainable, box in box_of.items()})
    for bit, cut in enumerate(diagram.cuts, len(bits)):
        for entry in cut.entries:
            if isinstance(entry, OperationBox):
                sources[entry] |= 1 << bit
    for operation in order:
        for item in operation.inputs:
            sources[operation] |= sources[item]
    return sources


def _grouped(diagram: Diagram, stem: Callable[[str], str], by_inputs: bool) -> Diagram:
    """Trainables with one stem and one verdict share a box. So do operations that have the same boxes and cuts behind
    them and the same ends ahead, such as all the steps of an RNN: the picture then has no cycle and no false path.
    """
    trainables: dict[Hashable, TrainableBox] = {}
    box_of: dict[Node, Node] = {}
    for trainable in diagram.trainables:
        name = trainable.names[0]
        key = stem(name), bool(name), trainable.health, trainable.remark
        box = box_of[trainable] = trainables.setdefault(key, replace(trainable, names=[]))
        box.names += trainable.names

    order = _inputs_first(diagram)
    sources, ahead = _sources(diagram, order, box_of), _outlets(diagram, order)
    operations: dict[Hashable, OperationBox] = {}
    for operation in order:
        behind_it = sources[operation] if by_inputs else None
        shared = operations.setdefault((behind_it, ahead[operation]), OperationBox(Counter()))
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
            entries=_once(losses[entry] if isinstance(entry, LossBox) else box_of[entry] for entry in cut.entries),
        )
        for cut in diagram.cuts
    ]
    remark = f"{len(order):,} operations, collapsed"
    grouped = Diagram(
        [*trainables.values()], [*operations.values()], [*losses.values()], cuts, [*diagram.remarks, remark]
    )
    _absorb_feeders(grouped)
    return grouped


def _simplified(diagram: Diagram) -> Diagram:
    """Drops the edges that a longer path implies, and cuts that would lead from a box into itself."""
    for operation in diagram.operations:
        implied = behind(item for one in operation.inputs if isinstance(one, OperationBox) for item in one.inputs)
        operation.inputs = [one for one in operation.inputs if one not in implied]
    _absorb_feeders(diagram)
    for cut in diagram.cuts:
        cut.inputs = [one for one in cut.inputs if one not in cut.entries] or cut.inputs
    return diagram


def _absorb_feeders(diagram: Diagram) -> None:
    """A box that only prepares a weight for one other, as a transpose does, joins that other."""
    pinned = _at_a_loss_or_cut(diagram)
    users = defaultdict(list)
    for operation in diagram.operations:
        for item in operation.inputs:
            users[item].append(operation)
    feeders = {
        one: users[one][0]
        for one in diagram.operations
        if one not in pinned and len(users[one]) == 1 and _takes_one_trainable(one)
    }
    for feeder, user in feeders.items():
        user.kinds.update(feeder.kinds)
        user.inputs = _once(feeder.inputs[0] if item is feeder else item for item in user.inputs)
    diagram.operations = [one for one in diagram.operations if one not in feeders]


def _at_a_loss_or_cut(diagram: Diagram) -> set[object]:
    found: set[object] = {item for loss in diagram.losses for item in loss.inputs}
    return found.union(item for cut in diagram.cuts for item in (*cut.inputs, *cut.entries))


def _takes_one_trainable(operation: OperationBox) -> bool:
    return len(operation.inputs) == 1 and isinstance(operation.inputs[0], TrainableBox)


def _once(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))
