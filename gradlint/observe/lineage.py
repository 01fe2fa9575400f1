"""Carries values through operations, and notices where a live path ends.

A tensor with a graph keeps its value on its node, so the two die together. Other tensors are looked up by identity.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from gradlint.observe import terms, torch_private
from gradlint.observe.code.frames import CallSite, CallSites
from gradlint.observe.ledger import Ledger
from gradlint.observe.operations import Operation
from gradlint.observe.values import (
    ONLY_TRAINABLES,
    WITH_CONSTANTS,
    WITH_DATA,
    CutSite,
    ReuseSite,
    TracedValue,
    Upstream,
    after_cut,
    join,
    next_serial,
)
from gradlint.record import facts
from gradlint.record.cut_kinds import (
    NEW_TENSORS,
    OUT_OF_TORCH,
    CutKind,
)

Inputs = list[tuple[Any, TracedValue]]

_INERT = frozenset({type(None), bool, int, str, slice, torch.dtype, torch.device})
_SAME_VALUE = OUT_OF_TORCH | {CutKind.DETACH}
_DRAWS = facts.TORCH["draws"] | {"sample()"}


class Lineage:
    def __init__(self, ledger: Ledger, sites: CallSites) -> None:
        self.ledger = ledger
        self.sites = sites
        self.cuts: dict[tuple[CallSite, CutKind, str], CutSite] = {}
        self.reuses: dict[CallSite, ReuseSite] = {}
        self.sums: dict[
            CallSite, tuple[TracedValue, TracedValue]
        ] = {}  # the latest addends, where two live scalars are added
        self.keep_nodes = False
        self.switched_off: CallSite | None = None  # where gradients were last switched off
        self._key = object()  # each observer has stamps of its own
        self._plain: dict[int, tuple[weakref.ref[Tensor], TracedValue]] = {}

    # Where values are kept.

    def value(self, tensor: Tensor) -> TracedValue | None:
        node = torch_private.node_of(tensor)
        if node is not None:
            stamp: TracedValue | None = node.metadata.get(self._key)
            if stamp is None and (known := self.plain(tensor)) is not None and known.live:
                return known
            return stamp or self.of_node(node)
        trainable = self.ledger.by_id.get(id(tensor))
        if trainable is None:
            known = self.plain(tensor)
            if known is not None or not (tensor.requires_grad or type(tensor) is torch.nn.Parameter):
                return known
            if torch_private.base_of(tensor).requires_grad and torch_private.base_of(tensor) is not tensor:
                return None  # a view made under no_grad claims to require grad
            trainable = self.ledger.entry(tensor)
        return trainable.value if tensor.requires_grad else trainable.frozen_value

    def plain(self, tensor: Tensor) -> TracedValue | None:
        known = self._plain.get(id(tensor))
        return None if known is None else known[1]

    def stamp_of(self, node: Any) -> TracedValue | None:
        value: TracedValue | None = node.metadata.get(self._key)
        return value

    def of_node(self, start: Any) -> TracedValue:
        """The value of a node that we did not see being made, from the graph behind it."""
        pending = [start]
        found: dict[Any, TracedValue] = {}
        while pending:
            node = pending[-1]
            known = self.stamp_of(node)
            if hasattr(node, "variable"):
                known = self.value(node.variable) or TracedValue(0, None, None, self.ledger.tick, WITH_CONSTANTS)
            if known is None:
                before = [source for source, _ in node.next_functions if source is not None]
                if missing := [source for source in before if source not in found]:
                    pending += missing
                    continue
                known = self.combine([(None, found[source]) for source in before], None, WITH_CONSTANTS)
                known.cloned = type(node).__name__.startswith("Clone")
                node.metadata[self._key] = known
            found[pending.pop()] = known
        return found[start]

    def attach(self, tensor: Tensor, value: TracedValue) -> None:
        node = torch_private.node_of(tensor)
        if node is not None:
            node.metadata[self._key] = value
            if tensor._base is not None and id(tensor._base) in self.ledger.by_id:
                self.remember(tensor, value)  # a view of a trainable gets a new node with each update
        else:
            self.remember(tensor, value)

    def remember(self, tensor: Tensor, value: TracedValue) -> None:
        key, plain = id(tensor), self._plain
        plain[key] = weakref.ref(tensor, lambda _: plain.pop(key, None)), value

    def forget(self, tensor: Tensor) -> None:
        self._plain.pop(id(tensor), None)

    def forget_aliases_of(self, *tensors: Tensor) -> None:
        for _, value in list(self._plain.values()):
            if value.alias is not None and any(value.alias() is tensor for tensor in tensors):
                value.alias = None
        for tensor in tensors:
            self.forget(tensor)

    def forget_all(self) -> None:
        self._plain.clear()

    # Reading the arguments of an operation.

    def gather(self, arguments: Any, inputs: Inputs, others: list[Any], depth: int = 0) -> None:
        """Sort arguments into tracked tensors, and untracked tensors, floats and arrays."""
        for argument in arguments:
            if type(argument) in _INERT:
                continue
            if isinstance(argument, Tensor):
                value = self.value(argument)
                if value is None:
                    others.append(argument)
                else:
                    inputs.append((argument, value))
            elif isinstance(argument, list | tuple):
                if argument and depth < 3:
                    # A long list of numbers is data; its ends are enough to tell where it came from.
                    long = len(argument) > 64 and not isinstance(argument[0], Tensor)
                    self.gather((argument[0], argument[-1]) if long else argument, inputs, others, depth + 1)
            elif type(argument) is float:
                if argument:  # zero is what a sum starts from
                    others.append(argument)
            elif type(argument).__module__ == "numpy":
                others.append(argument)

    def use(self, inputs: Inputs, site: CallSite, operation: Operation, first: Any = None) -> None:
        """Note that the inputs were used, and mark those that have outlived a backward pass or an update."""
        tick, by_id = self.ledger.tick, self.ledger.by_id
        marked = False
        for index, (tensor, value) in enumerate(inputs):
            if value.is_trainable:
                trainable = by_id.get(id(tensor))
                if trainable is not None and operation.role != "alias" and not (operation.in_place and tensor is first):
                    trainable.uses += 1
                    if trainable.first_use is None and torch.is_grad_enabled():
                        trainable.first_use, trainable.first_used = site, next_serial()
                        trainable.as_input = operation.takes_data and (tensor is first or operation.loss_like)
                continue
            logged = operation.role == "escape" and value.ingredients == WITH_DATA  # `loss.item()` after the step
            if value.tick != tick and value.live and value.site and not logged and not _follows_its_trainable(tensor):
                inputs[index] = tensor, self._reused(tensor, value, site)
                marked = True
            elif value.upstream is not None and value.upstream.all_reuses:
                marked = True
            if value.first_use is None:
                value.first_use = site
        if operation.applies_weights:
            for tensor, value in inputs:
                if tensor is not first and value.ingredients < WITH_DATA and torch.is_grad_enabled():
                    self.ledger.weights |= value.live
        elif len(inputs) == 2 and operation.compares:
            (_, one), (_, other) = inputs
            if one.live and other.live and max(one.ingredients, other.ingredients) < WITH_DATA:
                self.ledger.compared |= one.live ^ other.live
            if marked:
                self._compare(one, other)
                self._compare(other, one)
        elif len(inputs) == 2 and operation.linearity == "multiply":
            (left, one), (right, other) = inputs
            if (
                one.is_trainable
                and other.is_trainable
                and one.live
                and other.live
                and left.numel() == right.numel() > 1
            ):
                self.ledger.compared |= one.live ^ other.live  # an inner product of two weights

    def reuse(self, value: TracedValue, site: CallSite, scalar: bool) -> ReuseSite:
        assert value.site is not None
        reuse = self.reuses.get(value.site) or self.reuses.setdefault(value.site, ReuseSite(value.site))
        reuse.live |= value.live
        reuse.ingredients, reuse.scalar, reuse.cloned = value.ingredients, scalar, value.cloned
        reuse.first_use, reuse.used_at = value.first_use, site
        updated, latest = self.ledger.updated_since(value.tick)
        if updated & value.live:
            count, seen = value.updates_seen
            if latest != seen:
                value.updates_seen = count + 1, latest
                reuse.most_updates = max(reuse.most_updates, count + 1)
            reuse.outdated |= updated & value.live
        return reuse

    def _reused(self, tensor: Tensor, value: TracedValue, site: CallSite) -> TracedValue:
        reuse = self.reuse(value, site, tensor.numel() == 1)
        upstream = value.upstream or Upstream()
        return value.with_upstream(
            Upstream(
                upstream.cuts,
                upstream.last,
                upstream.live_reuses | {reuse: (value.tick, value.live)},
                upstream.all_reuses | {reuse},
            )
        )

    def _compare(self, old: TracedValue, new: TracedValue) -> None:
        if old.upstream is None:
            return
        behind = new.live | (new.upstream.sources if new.upstream else 0)
        for reuse in old.upstream.all_reuses:
            if behind & reuse.live and not (new.upstream and reuse in new.upstream.all_reuses):
                reuse.compared = True
                if old.site is reuse.site and max(old.ingredients, new.ingredients) < WITH_DATA:
                    reuse.anchor = True

    # Making the values of its results.

    def combine(self, inputs: Inputs, site: CallSite | None, ingredients: int = ONLY_TRAINABLES) -> TracedValue:
        live, scalars, upstream, second_order = 0, 0, None, False
        for _, value in inputs:
            live |= value.live
            scalars |= value.scalars
            if value.upstream is not None:
                upstream = join(upstream, value.upstream)
                if value.upstream.last and not value.live:
                    ingredients = WITH_DATA if value.ingredients == WITH_DATA else max(ingredients, WITH_CONSTANTS)
            if value.ingredients > ingredients:
                ingredients = value.ingredients
            second_order = second_order or value.second_order
        made = TracedValue(live, upstream, site, self.ledger.tick, ingredients)
        made.second_order, made.scalars = second_order, scalars
        return made

    def derive(self, operation: Operation, inputs: Inputs, others: list[Any], site: CallSite) -> TracedValue:
        ingredients = WITH_DATA if operation.takes_data else ONLY_TRAINABLES
        if others and not ingredients and any(isinstance(other, Tensor) and other.numel() > 1 for other in others):
            ingredients = WITH_DATA if "products" in operation.traits else WITH_CONSTANTS
        made = self.combine(inputs, site, ingredients)
        made.loss_like = operation.loss_like
        made.cloned = operation.name == "clone" or (inputs[0][1].cloned and all(value.cloned for _, value in inputs))
        if made.upstream is not None:
            _note_fate(operation, inputs, made)
        return made

    def produce(
        self, operation: Operation, inputs: Inputs, args: tuple[Any, ...], out: Tensor, made: TracedValue
    ) -> None:
        """Attach `made` to a result that has kept whatever graph its inputs had."""
        if operation.linearity:
            terms.follow(operation, inputs, args, out, made)
        if made.live or made.upstream is not None:
            self.attach(out, made)
        if made.live and made.site is not None:
            self.note_result(made.site, out, made, operation.name)
            adds = operation.linearity == "add" and len(inputs) == 2 and made.scalars & made.site.bit
            if adds and all(value.live and value.tick == made.tick and not value.is_trainable for _, value in inputs):
                self.sums[made.site] = inputs[0][1], inputs[1][1]
            if self.keep_nodes:
                for cut in made.last:
                    cut.entry_node = cut.entry_node or out.grad_fn

    def note_result(self, site: CallSite, out: Tensor, made: TracedValue, operation: str) -> None:
        if site.last_tick != made.tick:
            site.last_tick = made.tick
            site.ticks += 1
        site.live |= made.live
        site.order, site.operation = made.serial, operation
        if out.numel() == 1:
            site.scalar_live |= made.live
            made.scalars |= site.bit

    def cut_site(self, site: CallSite, kind: CutKind, operation: str, sources: int) -> CutSite:
        cut = self.cuts.get((site, kind, operation))
        if cut is None:
            cut = CutSite(site, kind, operation, self.sites.route().foreign)
            self.cuts[site, kind, operation] = cut
        cut.sources |= sources
        cut.order = next_serial()
        if cut.last_tick != self.ledger.tick:
            cut.last_tick = self.ledger.tick
            cut.ticks += 1
        return cut

    def sever(self, made: TracedValue, cut: CutSite, inputs: Inputs) -> TracedValue:
        """The value that is left of `made` after `cut`."""
        # The logged value of the last step's loss is as old as that loss.
        tick = inputs[0][1].tick if cut.kind in _SAME_VALUE and not inputs[0][1].is_trainable else made.tick
        dead = TracedValue(0, after_cut(made.upstream, cut, made.live, tick), cut.site, made.tick, made.ingredients)
        cut.scalars |= made.scalars
        for earlier in made.last if cut.kind is CutKind.FLAT else ():
            earlier.bypassed |= earlier is not cut and not made.cuts[earlier] & ~made.live
        dead.loss_like, dead.second_order = made.loss_like, made.second_order
        if len(inputs) == 1 and cut.kind in _SAME_VALUE | NEW_TENSORS:
            source = inputs[0][1]
            dead.linear_in, dead.loss_like, dead.is_trainable = (
                terms.identities(source),
                source.loss_like,
                source.is_trainable,
            )
        elif len(inputs) == 1 and cut.kind is CutKind.NO_GRAD:
            dead.is_trainable = made.cloned and inputs[0][1].is_trainable
        cut.source = cut.source or next(
            (value.site for _, value in inputs if value.live and not value.is_trainable), None
        )
        if self.keep_nodes:
            sources = (
                torch_private.node_of(tensor) for tensor, value in inputs if value.live and isinstance(tensor, Tensor)
            )
            cut.source_node = next(filter(None, sources), None)
        return dead

    def lose(self, operation: Operation, inputs: Inputs, out: Tensor, made: TracedValue) -> TracedValue:
        """The value of a result that has no graph, although an input had."""
        assert made.site is not None
        if operation.role == "rewrap":
            spelling = operation.name if operation.name.startswith("new") else f"torch.{operation.name}"
            cut = self.cut_site(made.site, CutKind.NEW_TENSOR, f"{spelling}(...)", made.live)
        elif not torch.is_grad_enabled():
            cut = self._in_region(operation, out, made)
        elif out.is_floating_point() or out.is_complex():
            cut = self.cut_site(made.site, CutKind.FLAT, operation.spelling, made.live)
        else:
            spelling = f"the index from {operation.name}" if operation.effect == "ranked" else operation.spelling
            spelling = "sample()" if operation.name == "multinomial" else spelling
            cut = self.cut_site(made.site, CutKind.DISCRETE, spelling, made.live)
        return self.sever(made, cut, inputs)

    def _in_region(self, operation: Operation, out: Tensor, made: TracedValue) -> CutSite:
        assert made.site is not None
        region = self.switched_off
        for cut, tick in made.last.items():
            # The rest of a computation under no_grad belongs to its first expression.
            if tick == made.tick and cut.kind in (CutKind.NO_GRAD, CutKind.SAMPLE) and cut.region is region:
                cut.sources |= made.live
                return cut
        name = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
        if region is made.site and "sample" in self.sites.route().functions:
            kind = CutKind.SAMPLE if out.is_floating_point() and operation.name != "bernoulli" else CutKind.DISCRETE
            cut = self.cut_site(made.site, kind, "sample()", made.live)
        else:
            cut = self.cut_site(made.site, CutKind.NO_GRAD, name, made.live)
        cut.region = region
        return cut


def mark_deliberate(value: TracedValue, *kinds: CutKind) -> None:
    for cut in value.last:
        cut.deliberate |= cut.kind in kinds


def _note_fate(operation: Operation, inputs: Inputs, made: TracedValue) -> None:
    """A gradient that is fed to a layer is a constant by design. So is a sample that meets its own distribution."""
    for cut in made.last:
        if cut.operation in _DRAWS and not cut.scored:
            cut.scored = _scores(operation, inputs, cut)
        if cut.kind is CutKind.GRADIENT:
            cut.deliberate |= operation.applies_weights or "lookups" in operation.traits
            if made.live and (operation.linearity in ("add", "subtract") or operation.takes_data):
                cut.added |= any(cut in value.last and not value.live for _, value in inputs)
        elif cut.kind is CutKind.SAMPLE:
            drawn = any(cut in value.last and not value.live for _, value in inputs)
            cut.deliberate |= drawn and bool(made.live & cut.sources)


def _scores(operation: Operation, inputs: Inputs, cut: CutSite) -> bool:
    """Two factors depend on a sample, and just one of them on its distribution too."""
    if operation.linearity != "multiply" and operation.name != "dot" and "products" not in operation.traits:
        return False
    return {bool(value.live & cut.sources) for _, value in inputs if cut in value.cuts} == {True, False}


def _follows_its_trainable(tensor: Any) -> bool:
    """A view of a trainable shows its updates, until a cast gives the trainable other memory."""
    base = torch_private.base_of(tensor) if isinstance(tensor, Tensor) else tensor
    if base is tensor or base.grad_fn is not None:
        return False
    return type(torch_private.local_part(base)) is not type(base) or base.untyped_storage() is tensor.untyped_storage()
