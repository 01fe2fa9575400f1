"""The facts that every check reads, and the findings so far."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gradlint.observe.code.frames import CallSite
from gradlint.observe.code.syntax import Syntax
from gradlint.observe.ledger import OptimizerSite, PassEntry, TrainableEntry
from gradlint.observe.names import Names
from gradlint.observe.tracer import Tracer
from gradlint.observe.values import CutSite, TracedValue, union
from gradlint.record import names
from gradlint.record.catalog import rules
from gradlint.record.finding import Finding, Hint, Location, Related, Severity, Status, is_allowed

Refusal = tuple[CallSite, list[TracedValue]]
Remark = tuple[str, CallSite | Location | None]

_NOWHERE = Location("<unknown>", 1, 1, 1, 1)
# What people call the networks that they keep fixed. A name only ever lowers an error to a note.
_FIXED = re.compile(
    r"(?<![a-z])(teachers?|targets?|targ|ema|momentum|frozen|fixed|pretrained|ref|reference|old|shadow|template|"
    r"prior|perceptual|vgg\d*|lpips|oracle|simulator)(?![a-z])"
)


@dataclass(frozen=True)
class Failure:
    """A backward pass that raised."""

    record: PassEntry
    message: str
    overwritten: dict[int, int]  # as `Passes.overwritten` gives it


class Case:
    def __init__(self, tracer: Tracer, syntax: Syntax, names: Names, allow: tuple[str, ...], complete: bool) -> None:
        self.tracer, self.syntax, self.names, self.complete = tracer, syntax, names, complete
        self.ledger, self.lineage = tracer.ledger, tracer.lineage
        self.passes = self.ledger.passes
        self.optimizers = list(self.ledger.optimizers)
        self.leaves = list(self.ledger.trainables)
        self.findings: list[Finding] = []
        self.half_blind = False  # lineage has missed operations
        self.claimed = 0
        self.outcomes: dict[TrainableEntry, tuple[Status | None, Location]] = {}
        self.blamed_cuts: set[CutSite] = set()
        self.allowed = self.where(lambda leaf: is_allowed(names.of(leaf), allow)) if allow else 0

    @cached_property
    def filenames(self) -> set[str]:
        """The user's files that ran."""
        return {call.filename for site in self.lineage.sites for call in site.calls}

    # Sets of trainables.

    def where(self, test: Callable[[TrainableEntry], object], among: int = -1) -> int:
        return union(leaf.bit for leaf in self.each(among) if test(leaf))

    def each(self, mask: int) -> list[TrainableEntry]:
        return list(self.ledger.each(mask))

    def open(self, mask: int) -> int:
        """Those of `mask` that are still to be explained."""
        return mask & ~self.claimed & ~self.allowed

    @cached_property
    def updated(self) -> int:
        return self.ledger.stepped | self.ledger.hand_updated

    @cached_property
    def updates_seen(self) -> bool:
        return bool(self.ledger.hand_updated or any(record.steps for record in self.optimizers))

    @cached_property
    def fed(self) -> int:
        """It got a gradient, or is kept up to date some other way."""
        ledger = self.ledger
        return ledger.got_gradient | self.updated | ledger.overwritten | ledger.differentiated & ~ledger.seen_by_step

    @cached_property
    def meant(self) -> int:
        """The run shows that it is meant to train."""
        ledger = self.ledger
        meant = ledger.seen_by_step | ledger.expected | ledger.hand_updated
        trainable = self.where(lambda leaf: leaf.requires_grad)
        if not self.optimizers:
            families = {leaf.model_id for leaf in self.each(ledger.got_gradient) if leaf.model_id}
            meant |= self.where(lambda leaf: leaf.model_id in families or self.is_bare(leaf), trainable)
            if ledger.hand_updated:
                meant |= ledger.read & trainable
            elif not families and not meant & ledger.got_gradient:
                # Nothing but a forced loss got a gradient, so whatever is cut off from it is the model.
                cut_off = trainable & union(list(ledger.reached.values()))
                meant |= self.where(lambda leaf: leaf.current and not self.looks_fixed(leaf), cut_off)
        elif not self.updates_seen and self.complete:
            meant |= ledger.held & trainable
        return meant

    @cached_property
    def bystanders(self) -> int:
        """Made before we looked, and no part of it was touched since."""
        touched = (
            self.ledger.held | self.ledger.expected | self.ledger.got_gradient | self.where(lambda leaf: leaf.uses)
        )
        busy = {leaf.model_id or leaf for leaf in self.each(touched)}
        return self.where(lambda leaf: leaf.maker == "found" and (leaf.model_id or leaf) not in busy)

    def is_bare(self, leaf: TrainableEntry) -> bool:
        """A trainable that the user made by hand and keeps in a variable, and that is not a batch."""
        return leaf.maker in ("user", "marked") and leaf.current and not (leaf.model_id or leaf.loaded or leaf.as_input)

    def intended(self, one: PassEntry) -> int:
        """What a backward pass was run for."""
        return one.intended or self.meant | self.ledger.held

    def looks_fixed(self, leaf: TrainableEntry) -> bool:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.names.of(leaf)).lower()
        return bool(_FIXED.search(name)) or (leaf.in_eval and self._trains_in_training_mode)

    @cached_property
    def _trains_in_training_mode(self) -> bool:
        trained = self.each(self.updated or self.ledger.got_gradient)
        return any(not leaf.in_eval for leaf in trained if leaf.current)

    def holder(self, mask: int) -> OptimizerSite | None:
        return next((record for record in self.optimizers if record.ever_held & mask), None)

    def grouped(self, mask: int, key: Callable[[TrainableEntry], object]) -> Iterator[int]:
        groups: dict[object, int] = {}
        for leaf in self.each(mask):
            groups[key(leaf)] = groups.get(key(leaf), 0) | leaf.bit
        return iter(groups.values())

    # Words.

    def victims(self, mask: int) -> list[str]:
        return list(dict.fromkeys(map(self.names.of, self.each(mask))))

    def subject(self, mask: int) -> names.Subject:
        return names.subject(self.victims(mask), self._all_names)

    @cached_property
    def _all_names(self) -> list[str]:
        return self.victims(self.where(lambda leaf: leaf.current))

    @property
    def steps(self) -> int:
        return max((record.steps for record in self.optimizers), default=0) or self.ledger.backward_passes

    def in_every_step(self, what: str) -> str:
        unit = "step" if any(record.steps for record in self.optimizers) else "backward pass"
        plural = "" if self.steps == 1 else "es" if unit.endswith("s") else "s"
        return f"{what} in {self.steps} of {self.steps} {unit}{plural}" if self.steps else ""

    def origin(self, mask: int) -> Remark:
        """Where the first of these trainables is made, and by what it is trained."""
        leaf, holder = self.each(mask)[0], self.holder(mask)
        made, built = self.syntax.of_site(leaf.site), self.syntax.of_site(holder.site if holder else None)
        if holder is None or made is None or built is None:
            return f"`{self.names.of(leaf)}` is made here", made
        same_file = (made.path, made.cell) == (built.path, built.cell)
        where = f"on line {built.line}" if same_file else f"at {names.short_place(built)}"
        return f"trained by the {holder.kind} {where}", made

    # Findings.

    def at(self, place: CallSite | Location | None) -> Location | None:
        return self.syntax.of_site(place) if isinstance(place, CallSite) else place

    def statement(self, site: CallSite | None) -> Location | None:
        return self.syntax.of_statement(site.calls[0]) if site and site.calls else None

    def report(
        self,
        rule: str,
        severity: Severity,
        victims: int,
        place: CallSite | Location | None,
        message: str,
        *,
        label: str,
        related: Iterable[Remark] = (),
        observed: str = "",
        help: str = "",
        status: Status | None = None,
        hints: Iterable[Hint] = (),
    ) -> None:
        remarks = [Related(text, at) for text, where in related if (at := self.at(where)) is not None]
        location = self.at(place) or next((remark.location for remark in remarks), _NOWHERE)
        distinct = {
            remark.location: remark for remark in reversed(remarks) if not _is_within(remark.location, location)
        }
        finding = Finding(
            rule,
            severity,
            "observed",
            message,
            help or rules()[rule].help,
            location,
            label,
            tuple(self.victims(victims)),
            tuple(reversed(distinct.values())),
            observed,
            hints=frozenset(hints),
        )
        self.claimed |= victims
        for leaf in self.each(victims):
            self.outcomes.setdefault(leaf, (status, location))
        for index, known in enumerate(self.findings):
            if location is not _NOWHERE and known.location.order[:3] == location.order[:3]:
                if known.severity == severity:
                    self.findings[index] = replace(known, victims=tuple(dict.fromkeys(known.victims + finding.victims)))
                elif severity == "error":
                    self.findings[index] = finding
                return
        self.findings.append(finding)


def _is_within(inner: Location, outer: Location) -> bool:
    ends_within = (inner.end_line, inner.end_column) <= (outer.end_line, outer.end_column)
    return inner.order[:2] == outer.order[:2] and inner.order >= outer.order and ends_within
