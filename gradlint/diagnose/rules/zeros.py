"""A gradient was exactly zero at every step. Only a run shows this."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.diagnose.case import Case, Diagnosis
from gradlint.diagnose.excuses import events, unseen
from gradlint.diagnose.rules import Turn, rule
from gradlint.record.record import Record

FEWEST_STEPS = 3  # LoRA's first factor wakes at the second step, and what lies behind a zero gate at the third
_ZERO = "a gradient of exactly zero"


@rule(Turn.LAST)
def always_zero(case: Case) -> Iterator[Diagnosis]:
    record = case.record
    if not record.observed or (record.steps and sum(step.count for step in record.steps) < FEWEST_STEPS):
        return
    zero = record.where(lambda each: each.zeros and each.zeros.passes >= FEWEST_STEPS, case.open(record.meant))
    if not zero or not (record.steps or record.updated):
        return
    # A gate that is shut explains all that lies behind it.
    if clamped := record.where(lambda each: each.zeros and each.zeros.clamp, zero):
        for victims in record.grouped(clamped, lambda each: each.used_at):
            yield from _clamped(case, victims)
        return
    for victims in record.grouped(zero, lambda each: each.model):
        matrices = _deadlocked(record, victims)
        yield from _held_at_zero(case, victims, matrices) if matrices else _without_cause(case, victims)


def _clamped(case: Case, victims: int) -> Iterator[Diagnosis]:
    first = case.record.first(victims)
    if first.zeros and (verdict := case.weigh("zero", victims, first.used_at, [unseen.set_by_the_code], None)):
        yield verdict.report(
            "GRD503",
            f"{verdict.who} never {verdict.who.verb('moves', 'move')}: {first.zeros.clamp} is flat at the first value",
            "the gradient is zero here",
            [case.origin(victims)],
            observed=case.in_every_step(_ZERO),
            help="start it inside the range, or bound it smoothly with sigmoid or softplus",
            status="zero-gradient",
        )


def _deadlocked(record: Record, victims: int) -> int:
    """Several matrices that all hold zeros; unless one line makes them all, as for one factor of each LoRA pair."""
    matrices = record.where(lambda each: each.zeros and each.zeros.values_too and len(each.shape or ()) > 1, victims)
    places = {each.made_at for each in record.each(matrices)}
    owners = {each.name.rpartition(".")[0] for each in record.each(matrices)}
    return matrices if matrices.bit_count() > 1 and (len(places) > 1 or len(owners) == 1) else 0


def _held_at_zero(case: Case, victims: int, matrices: int) -> Iterator[Diagnosis]:
    first, *others = case.record.each(matrices)
    location = (first.zeros.initialised_at if first.zeros else None) or first.made_at
    if verdict := case.weigh("zero", victims, location, [unseen.set_by_the_code], None):
        yield verdict.report(
            "GRD503",
            f"the gradient of {verdict.who} is exactly zero: weights that all start at zero hold each other there",
            "starts at zero",
            [("this starts at zero too", other.made_at) for other in others[:2]],
            observed=case.in_every_step(_ZERO),
            help="start only one factor of a product at zero, and the others at random",
            status="zero-gradient",
        )


def _without_cause(case: Case, victims: int) -> Iterator[Diagnosis]:
    excuses = (unseen.set_by_the_code, events.idle_bias, events.may_wake_later)
    if verdict := case.weigh("zero", victims, case.record.first(victims).made_at, excuses, None):
        message = f"the gradient of {verdict.who} is exactly zero: no cause was found"
        yield verdict.report("GRD503", message, "made here", observed=case.in_every_step(_ZERO), status="zero-gradient")
