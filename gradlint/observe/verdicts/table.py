"""The status of each trainable, and the rest of what is reported beside the findings."""

from __future__ import annotations

from gradlint.observe.code.frames import CallSite
from gradlint.observe.ledger import TrainableEntry
from gradlint.observe.verdicts.case import Case
from gradlint.observe.verdicts.cuts import location_of
from gradlint.record.finding import ListedCut, Location, Parameter, Status
from gradlint.record.observation import Observation, SeenTrainable, Sighting


def observation(case: Case, crash_explained: bool, notices: tuple[str, ...]) -> Observation:
    rows: dict[str, TrainableEntry] = {}
    for leaf in case.leaves:
        known = rows.get(name := case.names.of(leaf))
        if _is_listed(case, leaf) and (known is None or _weight(case, leaf) >= _weight(case, known)):
            rows[name] = leaf
    parameters = tuple(_row(case, name, leaf, crash_explained) for name, leaf in rows.items())
    cuts, sightings = _cuts(case)
    if broken := [leaf for leaf in rows.values() if not leaf.finite]:
        who = case.subject(sum(leaf.bit for leaf in broken))
        notices += (
            f"The latest gradient of {who} is not finite. torch.autograd.detect_anomaly() finds the operation.",
        )
    devices = [leaf.device for leaf in rows.values() if leaf.device not in ("cpu", "meta")]
    ran = {call for site in case.lineage.sites for call in site.calls}
    return Observation(
        tuple(case.findings),
        parameters,
        cuts,
        case.steps,
        case.ledger.backward_passes,
        crash_explained,
        notices,
        devices[0] if devices else "cpu",
        tuple(SeenTrainable(name, _places(case, leaf), bool(case.updated & leaf.bit)) for name, leaf in rows.items()),
        sightings,
        tuple(sorted({case.syntax.of_span(call.filename, call.span) for call in ran}, key=lambda at: at.order)),
    )


def _is_listed(case: Case, leaf: TrainableEntry) -> bool:
    if leaf in case.outcomes or case.ledger.hand_updated & leaf.bit:
        return True
    if case.bystanders & leaf.bit:
        return False
    if case.ledger.held & leaf.bit:
        return leaf.current or not leaf.name or bool(case.updated & leaf.bit)
    return leaf.current and (leaf.is_parameter or leaf.wrapped or case.is_bare(leaf) or leaf.hidden is not None)


def _weight(case: Case, leaf: TrainableEntry) -> tuple[bool, bool, bool]:
    """Of the trainables that had one name in turn, the row is for the one that says most."""
    return leaf in case.outcomes, leaf.passes_with_gradient > 0, leaf.current


def _row(case: Case, name: str, leaf: TrainableEntry, crashed: bool) -> Parameter:
    status, detail = _status(case, leaf)
    decided, blamed = case.outcomes.get(leaf, (None, None))
    if decided is not None:
        status, detail = decided, ""
    elif blamed is not None and status == "trains":
        detail = "its backward pass fails" if crashed else "gets a wrong gradient"
    return Parameter(name, leaf.shape, status, leaf.norm if leaf.finite else None, blamed, detail)


def _status(case: Case, leaf: TrainableEntry) -> tuple[Status, str]:
    ledger = case.ledger
    if not leaf.finite:
        return "non-finite", ""
    if not leaf.passes_with_gradient and not case.updated & leaf.bit:
        if not leaf.requires_grad:
            return "frozen", ""
        if ledger.overwritten & leaf.bit:
            return "no-gradient", "no gradient, set by the code"
        return "no-gradient" if leaf.uses else "unused", ""
    if not ledger.nonzero & leaf.bit and leaf.passes_with_gradient:
        return "zero-gradient", ""
    if case.updated & leaf.bit or not (case.updates_seen or case.optimizers):
        return "trains", ""
    if ledger.held & leaf.bit:
        return "trains", "gradient, no step yet"
    if (
        ledger.overwritten | ledger.gradient_used
    ) & ledger.read & leaf.bit or ledger.overwritten & ledger.differentiated & leaf.bit:
        return "trains", ""
    return "not-updated", "gradient, but in no optimizer"


def _calls(case: Case, site: CallSite | None) -> tuple[Location, ...]:
    return tuple(case.syntax.of_call(call) for call in site.calls) if site else ()


def _places(case: Case, leaf: TrainableEntry) -> tuple[Location, ...]:
    return _calls(case, leaf.site) + _calls(case, leaf.hidden.site if leaf.hidden else None)


def _cuts(case: Case) -> tuple[tuple[ListedCut, ...], tuple[Sighting, ...]]:
    intended: dict[tuple[Location, str], int] = {}
    sightings: dict[tuple[tuple[Location, ...], str, bool], int] = {}
    for cut in list(case.lineage.cuts.values()):
        if (location := location_of(case, cut)) is None:
            continue
        reached = case.ledger.reached.get(cut, 0)
        key = (location, *_calls(case, cut.site)[:1], *_calls(case, cut.exit)[:1]), cut.rule, bool(reached)
        sightings[key] = sightings.get(key, 0) | cut.sources
        if reached and cut not in case.blamed_cuts:
            intended[location, cut.operation] = intended.get((location, cut.operation), 0) | reached
    return (
        tuple(
            ListedCut(*key, tuple(case.victims(intended[key])))
            for key in sorted(intended, key=lambda key: key[0].order)
        ),
        tuple(
            Sighting(at, rule, tuple(case.victims(mask)), reached) for (at, rule, reached), mask in sightings.items()
        ),
    )
