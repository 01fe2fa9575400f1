"""`copy.deepcopy`. The copy of a trainable is a new one, and no gradient passes from it to the original."""

from __future__ import annotations

from gradlint.record.cut_kinds import CutKind
from gradlint.static import graph, opaque, ownership
from gradlint.static.python.values import (
    CONTENT,
    Bound,
    Dictionary,
    Instance,
    Items,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
)
from gradlint.static.run import Run
from gradlint.static.values import DEEPCOPY, OUTSIDE, CutEvent, Kind, Op, Tensor, TrainableState


class Copier:
    def __init__(self, run: Run, site: Site) -> None:
        self.run = run
        self.site = site
        self.copies: dict[Value, Value] = {}
        self.cut: CutEvent | None = None

    def copy(self, value: Value) -> Value:
        if value not in self.copies:
            self.copies[value] = self._copy(value)
        return self.copies[value]

    def _copy(self, value: Value) -> Value:
        run = self.run
        match value:
            case Tensor():
                return self._tensor(value.now or value)
            case Instance():
                return self._instance(value)
            case Sequence():
                sequence = self.copies[value] = Sequence(value.kind, (), True, run.clock)
                sequence.fields = value.fields
                sequence.slots[CONTENT] = Items(tuple(map(self.copy, value.items.values)), value.items.exact)
                return sequence
            case Dictionary():
                dictionary = self.copies[value] = Dictionary(run.clock)
                dictionary.open, dictionary.factory = value.open, value.factory
                dictionary.slots = {key: self.copy(item) for key, item in value.slots.items()}
                return dictionary
            case Union():
                return Union(tuple(map(self.copy, value.options)))
            case Bound():
                return Bound(value.callee, tuple(map(self.copy, value.args)), value.keywords)
            case Unknown():
                return self._unknown(value)
        return value

    def _instance(self, original: Instance) -> Instance:
        run = self.run
        run.fuel -= 1
        made = type(original)(original.cls, original.layer, self.site, run.tick())
        self.copies[original] = made
        made.hooks, made.in_eval_mode, made.stored_at = original.hooks, original.in_eval_mode, dict(original.stored_at)
        made.shallow, made.has_unknown_names = original.shallow, original.has_unknown_names
        for key, item in original.slots.items():
            made.slots[key] = self.copy(item)
            ownership.adopt(made.slots[key], made, key if type(key) is str else "*")
        return made

    def _tensor(self, node: Tensor) -> Value:
        run = self.run
        if node.trainable is not None:
            return self._leaf(node.trainable).tensor
        if node.op == Op.EITHER:
            return graph.either(run, [graph.node_of(run, self.copy(parent)) for parent in node.parents])
        if node is run.blank:
            return node
        return graph.cut(run, CutKind.DEEP_COPY, DEEPCOPY, node, self.site, node.kind)

    def _leaf(self, original: TrainableState) -> TrainableState:
        run = self.run
        trainable = run.new_trainable(original.kind, self.site)
        trainable.requires_grad, trainable.may_be_frozen, trainable.proven = (
            original.requires_grad,
            original.may_be_frozen,
            original.proven,
        )
        trainable.loaded = original.loaded
        # Layers that are cloned while a model is built are layers like any other.
        builder = run.building if run.building is not None and run.building.is_module else None
        trainable.copied = builder is None or not run.loops or run.loops[-1].loop_began < builder.born
        if original.requires_grad and original.proven and trainable.copied:
            if self.cut is None:
                source = Tensor(Op.GATHER, (), 0, 0, Kind.MAYBE, self.site, run.clock)
                self.cut = run.new_cut(CutKind.DEEP_COPY, DEEPCOPY, self.site, source, 0)
            self.cut.trainables |= original.bit
            self.cut.target |= trainable.bit
            graph.restate(run, trainable, self.cut.bit)
        else:
            graph.restate(run, trainable)
        return trainable

    def _unknown(self, original: Unknown) -> Unknown:
        root = original.root or original
        made = Unknown(original.live & OUTSIDE)
        if root.trainable is not None and root.trainable.proven and original is root:
            made.live, made.trainable = 0, self._leaf(root.trainable)
        elif root.holds:
            self.run.escape(opaque.reach(self.run, [original]))
        return made
