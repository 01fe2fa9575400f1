"""One list of findings from both engines, and one observation from several ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradlint.record.finding import Finding, Location, Parameter, Related, Severity, Status, is_allowed
from gradlint.record.names import reworded, subject
from gradlint.record.observation import Observation

# A trainable that works on one rank works; a fault of any other kind on one rank is a fault.
_PRECEDENCE: tuple[Status, ...] = (
    *("non-finite", "stale", "not-updated", "trains"),
    *("zero-gradient", "no-gradient", "unused", "frozen"),
)
_LEAVES_TORCH = ("GRD301", "GRD302", "GRD303")


def merge(
    static: Iterable[Finding], observation: Observation, allow: Sequence[str] = (), only_what_ran: bool = False
) -> Observation:
    """`observation` with the static findings that it confirms merged in, and those that it cannot judge added."""
    findings = list(observation.findings)
    kept = []
    for guess in static:
        index = _same_cause(guess, findings, observation)
        if index is not None:
            findings[index] = _joined(guess, findings[index])
        elif not _is_disproved(guess, observation, allow) and (_ran(guess, observation) or not only_what_ran):
            kept.append(guess)
    lines = {old.location: new.location for old, new in zip(observation.findings, findings, strict=True)}
    parameters = tuple(
        replace(row, blamed=row.blamed and lines.get(row.blamed, row.blamed)) for row in observation.parameters
    )
    # A loss without a graph that lineage could not trace: the analyzer follows floats and arrays further.
    bridged = observation.lost_graph and any(f.rule in _LEAVES_TORCH and _ran(f, observation) for f in kept)
    explained = observation.crash_explained or bridged
    return replace(observation, findings=(*findings, *kept), parameters=parameters, crash_explained=explained)


def _overlap(first: Location, second: Location) -> bool:
    same_file = (first.path, first.cell) == (second.path, second.cell)
    return same_file and first.line <= second.end_line and second.line <= first.end_line


def _touches(location: Location, places: Iterable[Location]) -> bool:
    return any(_overlap(location, place) for place in places)


def _story(finding: Finding) -> list[Location]:
    return [related.location for related in finding.related]


def _family(finding: Finding) -> str:
    """Rules that may name one cause from two sides."""
    return {"1": "cut", "3": "cut", "2": "stale", "4": "update"}.get(finding.rule[3], finding.rule)


def _same_cause(guess: Finding, findings: list[Finding], observation: Observation) -> int | None:
    if guess.rule == "GRD001":
        return None
    cut_here = {
        name for seen in observation.sightings if _touches(guess.location, seen.places) for name in seen.sources
    }
    made_here = {one.name for one in observation.trainables if _touches(guess.location, one.places[:1])}
    tests = (
        lambda seen: _overlap(guess.location, seen.location),
        lambda seen: (
            _family(seen) == _family(guess)
            and (_touches(guess.location, _story(seen)) or _touches(seen.location, _story(guess)))
        ),
        lambda seen: seen.rule == "GRD501" and _family(guess) == "cut" and cut_here & set(seen.victims),
        lambda seen: _family(seen) == _family(guess) == "update" and made_here & set(seen.victims),
    )
    return next((index for test in tests for index, seen in enumerate(findings) if test(seen)), None)


def _joined(guess: Finding, seen: Finding) -> Finding:
    # A cut or a new layer that the run only notes has a reason to be meant, and a second sighting does not undo it.
    doubted = seen.severity == "note" and (_family(seen) == "cut" or seen.rule == "GRD403")
    # That a whole network gets gradients and no update does not settle the analyzer's doubt whether it should train.
    doubted |= guess.severity == "note" and "presumed" in seen.hints
    severity: Severity = "error" if "error" in (guess.severity, seen.severity) and not doubted else "note"
    if seen.rule == "GRD501" and guess.rule != seen.rule:  # the run has the victims, and the analyzer the cause
        return replace(guess, severity=severity, evidence="both", victims=seen.victims, observed=seen.observed)
    agree = _overlap(guess.location, seen.location)
    related = seen.related
    if not agree and not _touches(guess.location, _story(seen)):
        related += (Related(guess.label or "part of the same cause", guess.location),)
    hints = guess.hints if agree and guess.rule == seen.rule else seen.hints
    return replace(seen, severity=severity, evidence="both", related=related, hints=hints)


def _ran(guess: Finding, observation: Observation) -> bool:
    made = (place for trainable in observation.trainables for place in trainable.places)
    return _touches(guess.location, observation.ran) or _touches(guess.location, made)


def _is_disproved(guess: Finding, observation: Observation, allow: Sequence[str]) -> bool:
    """The run went through the line, could have seen the harm, and saw none."""
    if guess.rule == "GRD001" or not observation.backward_passes or not _ran(guess, observation):
        return False
    if "no-effect" in guess.hints or ("other-device" in guess.hints and observation.device == "cpu"):
        return False
    trained = any(one.optimized for one in observation.trainables)
    if _family(guess) == "update":
        if (
            guess.rule == "GRD404"
            and guess.severity == "error"
            and not observation.complete
            and not observation.findings
        ):
            return False  # the optimizer may be built again later, from an iterator that is used up by then
        # Of a trainable that has not been used yet, the run knows nothing. The others it has judged itself.
        waiting = {row.name for row in observation.parameters if row.status in ("unused", "no-gradient")}
        made = {one.name for one in observation.trainables if _touches(guess.location, one.places)}
        return (trained or bool(observation.findings)) and all(is_allowed(name, allow) for name in made & waiting)
    if _family(guess) == "stale":
        return trained and observation.steps > 2
    if guess.rule == "GRD310":
        return False  # that a term is missing cannot always be seen in a run
    sightings = [seen for seen in observation.sightings if _touches(guess.location, seen.places)]
    lost = [seen for seen in sightings if not seen.reached_loss]
    if lost == sightings and (guess.rule in _LEAVES_TORCH or not observation.complete):
        # Lineage may have lost it outside torch, or it joins the loss only later in the run.
        return all(is_allowed(name, allow) for seen in lost for name in seen.sources)
    return True


def combine(observations: Sequence[Observation]) -> Observation:
    """What several ranks of one job saw, as if one process had seen it all."""
    rows: dict[str, Parameter] = {}
    for row in (row for seen in observations for row in seen.parameters):
        known = rows.setdefault(row.name, row)
        if _PRECEDENCE.index(row.status) < _PRECEDENCE.index(known.status):
            rows[row.name] = row
    findings: dict[tuple[str, Location], Finding] = {}
    for seen in observations:
        # A rank may lack data for an expert, or hold an empty shard, so the others have a say on what got nothing.
        starved = {row.name for row in seen.parameters if row.status in _PRECEDENCE[4:7]}
        for finding in seen.findings:
            victims = tuple(name for name in finding.victims if name not in starved or rows[name].status != "trains")
            if finding.victims and not victims and finding.severity == "note":
                continue
            first = findings.setdefault((finding.rule, finding.location), replace(finding, victims=()))
            first = finding if finding.severity == "error" and first.severity == "note" else first
            every = tuple(dict.fromkeys(first.victims + (victims or finding.victims)))
            findings[finding.rule, finding.location] = replace(first, victims=every)
    for key, finding in findings.items():
        if finding.rule in ("GRD501", "GRD503") and finding.severity == "note":
            who = subject(list(finding.victims), list(rows))
            findings[key] = replace(finding, message=reworded(finding.message, who))
    return Observation(
        tuple(findings.values()),
        tuple(rows.values()),
        tuple(dict.fromkeys(cut for seen in observations for cut in seen.cuts)),
        max(seen.steps for seen in observations),
        max(seen.backward_passes for seen in observations),
        any(seen.crash_explained for seen in observations),
        tuple(dict.fromkeys(notice for seen in observations for notice in seen.notices)),
        observations[0].device,
        tuple(dict.fromkeys(one for seen in observations for one in seen.trainables)),
        tuple(dict.fromkeys(one for seen in observations for one in seen.sightings)),
        tuple(dict.fromkeys(place for seen in observations for place in seen.ran)),
        all(seen.complete for seen in observations),
        any(seen.lost_graph for seen in observations),
        tuple(dict.fromkeys(one for seen in observations for one in seen.skipped)),
    )
