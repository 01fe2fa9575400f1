"""Values that are written into a tensor, or wrapped in a new leaf, without their history."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradlint.observe import torch_private
from gradlint.observe.code.frames import CallSite
from gradlint.observe.ledger import TrainableEntry, shape_of
from gradlint.observe.lineage import Inputs, Lineage
from gradlint.observe.values import WITH_CONSTANTS, TracedValue, Upstream, join, next_serial, union
from gradlint.record.cut_kinds import (
    NEW_TENSORS,
    OUT_OF_TORCH,
    CutKind,
)

_ABSORBED = NEW_TENSORS | OUT_OF_TORCH | {CutKind.DETACH, CutKind.NO_GRAD}
_BY_CALLER = {
    "vector_to_parameters": (CutKind.VECTOR_WRITE, "vector_to_parameters"),
    "load_state_dict": (CutKind.STATE_WRITE, "load_state_dict"),
}


@dataclass(frozen=True)
class InPlace:
    """The latest in-place write of one site to tensors of one shape, for explaining autograd's version check."""

    site: CallSite
    shapes: tuple[tuple[int, ...], ...]  # of the tensor written, and of its base
    version: int
    serial: int
    overwrote: int  # the serial of the value that was there


class Writes:
    def __init__(self, lineage: Lineage) -> None:
        self.lineage = lineage
        self.ledger = lineage.ledger
        self.in_place: dict[tuple[CallSite, tuple[int, ...], int], InPlace] = {}

    def note(self, site: CallSite, tensor: Tensor, overwrote: int) -> None:
        shapes = shape_of(tensor), shape_of(torch_private.base_of(tensor))
        version = torch_private.version_of(tensor)
        # Low versions are kept apart, since autograd's message names the one that it expected.
        self.in_place[site, shapes[1], min(version, 4)] = InPlace(site, shapes, version, next_serial(), overwrote)

    def behind(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory this one writes to, through views, `.data` and `.detach()`."""
        for _ in range(8):
            if id(tensor) in self.ledger.by_id:
                break
            base = torch_private.base_of(tensor)
            value = self.lineage.plain(base)
            original = value.alias() if value is not None and value.alias is not None else None
            if original is None:
                return base
            tensor = original
        return tensor

    def write(
        self, target: Tensor, inputs: Inputs, site: CallSite, spelling: str, *, whole: bool, copies: bool
    ) -> None:
        """`inputs` went into `target` behind autograd's back. `whole` says that nothing of its content is left."""
        lineage, ledger = self.lineage, self.ledger
        route = lineage.sites.route()
        if route.distributed or torch_private.MODULE_APPLY in route.functions:
            return
        made = lineage.combine(inputs, site)
        self.note_gradient_use(made)
        trainable = ledger.by_id.get(id(target)) if torch_private.node_of(target) is None else None
        old = lineage.value(target)
        if trainable is not None:
            trainable.initialised_at = trainable.initialised_at if trainable.uses else site
            self._note_trainable(
                trainable, made, copies, restores="load_state_dict" in route.functions and not made.upstream
            )
        kind, spelling = next(
            (_BY_CALLER[f] for f in route.functions if f in _BY_CALLER), (CutKind.DATA_WRITE, spelling)
        )
        own = trainable.bit if trainable else old.live if old else 0
        upstream = self.upstream_after(made, inputs, own, kind, spelling, relabel=trainable is not None)
        if upstream is not None and (cut := lineage.cuts.get((site, kind, spelling))) is not None:
            cut.written |= trainable.bit if trainable else 0
            cut.blends |= not whole or cut in made.cuts or bool(own & (made.live | union(made.cuts.values())))
        if not whole and old is not None:
            upstream = join(old.upstream, upstream)
        if trainable is not None:
            trainable.set_upstream(upstream)
            ledger.carrying_cuts |= trainable.bit if upstream else 0
        elif old is not None:
            lineage.attach(target, old.with_upstream(join(old.upstream, upstream) if old.live else upstream))
        elif upstream is not None:
            lineage.attach(target, TracedValue(0, upstream, site, ledger.tick, WITH_CONSTANTS))

    def note_gradient_use(self, made: TracedValue) -> None:
        """The gradients behind `made` have been put to use."""
        self.ledger.gradient_used |= union(mask for cut, mask in made.cuts.items() if cut.kind is CutKind.GRADIENT)

    def _note_trainable(self, trainable: TrainableEntry, made: TracedValue, copies: bool, restores: bool) -> None:
        ledger = self.ledger
        from_gradient = any(cut.kind is CutKind.GRADIENT and mask & trainable.bit for cut, mask in made.cuts.items())
        if from_gradient or (trainable.passes_with_gradient and made.second_order):
            ledger.hand_updated |= trainable.bit
            ledger.consume(trainable.bit)
            ledger.update(trainable.bit)
        elif restores:
            trainable.loaded |= not trainable.uses  # later on, it is the run's own checkpoint
        elif trainable.uses and ledger.backward_passes and (copies or made.live or made.upstream):
            if (made.live | union(made.cuts.values())) != trainable.bit:  # a clamp or a renorm of itself is no update
                ledger.overwritten |= trainable.bit
        elif copies:
            trainable.loaded = True

    def upstream_after(
        self, made: TracedValue, inputs: Inputs, own: int, kind: CutKind, spelling: str, *, relabel: bool
    ) -> Upstream | None:
        """What a weight carries once `made` is put into it.

        With `relabel`, the write takes the blame from a detach or a no_grad before it: it would cut without them.
        """
        assert made.site is not None
        kept = {cut: mask for cut, mask in made.cuts.items() if cut.kind is not CutKind.GRADIENT or not relabel}
        absorbed = [cut for cut in made.last if relabel and cut.kind in _ABSORBED]
        sources = made.live | union(kept.pop(cut) for cut in absorbed)
        last = {cut: tick for cut, tick in made.last.items() if cut in kept}
        if not made.second_order:
            sources &= ~own
        if sources:
            cut = self.lineage.cut_site(made.site, kind, spelling, sources)
            cut.earlier = cut.earlier or next(iter(absorbed), None)
            cut.source = cut.source or next((v.site for _, v in inputs if v.live and not v.is_trainable), None)
            cut.computed |= any(not value.is_trainable for _, value in inputs)
            cut.had_graph |= any(value.live and not value.is_trainable for _, value in inputs)
            cut.had_graph |= any(gone.site is cut.site and gone.source is not None for gone in absorbed)
            cut.second_order |= made.second_order
            if self.lineage.keep_nodes:
                cut.source_node = next(
                    (torch_private.node_of(t) for t, _ in inputs if isinstance(t, Tensor) and torch_private.node_of(t)),
                    None,
                )
            kept[cut] = kept.get(cut, 0) | sources
            last = {cut: made.tick} | last
        return Upstream(kept, last) if kept else None
