"""Notes the autograd graph down as plain data before backward frees it. The picture is drawn from that, later."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict
from itertools import count
from types import FrameType
from typing import TYPE_CHECKING, Any

from gradlint.observe.code.frames import is_user_file

if TYPE_CHECKING:
    from torch import Tensor

    from gradlint.observe.observer import Backward

MOST_LOSSES = 4
_NUMBER, _numbers = object(), count()


class GraphRecorder:
    """Keeps the latest graph of each line that calls backward, so that a GAN shows both of its losses."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[str, str, int], dict[str, Any]] = {}
        self._problem = ""

    def record(self, backward: Backward) -> None:
        key = (backward.kind, *_caller())
        if key in self._graphs or sum(kind == backward.kind for kind, *_ in self._graphs) < MOST_LOSSES:
            try:
                self._graphs[key] = _note_down(backward) | {"path": key[1], "line": key[2]}
            except Exception as error:  # a picture is not worth the user's run
                self._problem = f"{type(error).__name__}: {error}"

    def sketch(self, names: Mapping[int, str]) -> dict[str, Any]:
        """The graphs as plain data. `names` holds the final name of each trainable, by its id."""
        recorded = list(self._graphs.items())
        graphs = [graph for key, graph in recorded if key[0] == "backward"] or [graph for _, graph in recorded]
        # A cut knows its sources by the names that they had then.
        renamed = {name: names.get(key, name) for graph in graphs for key, name in graph["names"]}
        return {
            "problem": self._problem,
            "graphs": [
                {
                    **graph,
                    "names": [],
                    "leaves": [leaf | {"name": renamed.get(leaf["name"], "")} for leaf in graph["leaves"]],
                    "cuts": [
                        cut | {"sources": [renamed.get(name, name) for name in cut["sources"]]} for cut in graph["cuts"]
                    ],
                }
                for graph in graphs
            ],
        }


def _caller() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def _note_down(backward: Backward) -> dict[str, Any]:
    names = {id(tensor): name for name, tensor in backward.trainables.items()}
    order: list[Any] = []  # holding the nodes keeps their Python wrappers, and so their hashes, alive
    numbers: dict[Any, int] = {}

    def number(node: Any) -> int | None:
        if node is not None and node not in numbers:
            # Kept on the node, so that two losses which share a part of their graphs agree on it.
            numbers[node] = node.metadata.setdefault(_NUMBER, next(_numbers))
            order.append(node)
        return numbers.get(node)

    roots = [{"node": number(root.grad_fn), "shape": _shape(root)} for root in backward.roots]
    cuts = [
        {
            "location": asdict(cut.location),
            "operation": cut.operation,
            "sources": list(cut.sources),
            "source": number(cut.source_node),
            "entry": cut.entry_node,
        }
        for cut in backward.cuts
    ]
    operations, leaves = [], []
    for node in order:  # grows as it goes; recursion would not survive a long RNN
        index = numbers[node]
        inputs = [number(child) for child, _ in node.next_functions if child is not None]
        if type(node).__name__ == "AccumulateGrad":
            leaves.append({"node": index, "name": names.get(id(node.variable), ""), "shape": _shape(node.variable)})
        else:
            operations.append({"node": index, "name": type(node).__name__, "inputs": inputs})
    cuts = [cut | {"entry": numbers.get(cut["entry"])} for cut in cuts]
    return {"roots": roots, "operations": operations, "leaves": leaves, "cuts": cuts, "names": list(names.items())}


def _shape(tensor: Tensor) -> list[int]:
    return [] if tensor.is_nested else list(tensor.shape)
