"""Gradients that were exactly zero at every step."""

from __future__ import annotations

from gradlint.observe.ledger import TrainableEntry
from gradlint.observe.operations import CLAMPS
from gradlint.observe.verdicts.case import Case

FEWEST_STEPS = 3  # LoRA's first factor wakes at the second step, and what lies behind a zero gate at the third


def always_zero(case: Case) -> None:
    ledger = case.ledger
    if sum(record.steps for record in case.optimizers) < FEWEST_STEPS and not ledger.hand_updated:
        return
    zero = case.where(
        lambda leaf: leaf.passes_with_zeros >= FEWEST_STEPS,
        case.open(case.meant & ~ledger.nonzero & ~ledger.overwritten),
    )
    observed = case.in_every_step("a gradient of exactly zero")
    for victims in case.grouped(case.where(_is_clamped, zero), lambda leaf: case.at(leaf.first_use)):
        who, first = case.subject(victims), case.each(victims)[0]
        assert first.first_use is not None
        case.report(
            "GRD503",
            "error",
            victims,
            first.first_use,
            f"{who} never {who.verb('moves', 'move')}: {first.first_use.operation} is flat at the first value",
            label="the gradient is zero here",
            related=[case.origin(victims)],
            observed=observed,
            help="start it inside the range, or bound it smoothly with sigmoid or softplus",
            status="zero-gradient",
        )
    if zero & case.claimed:
        return  # a gate that is shut explains all that lies behind it
    blank = case.open(zero) & case.names.all_zero
    for victims in case.grouped(case.open(zero), lambda leaf: leaf.model_id):
        matrices = case.where(lambda leaf: len(leaf.shape) > 1, victims & blank)
        deadlocked = len(case.each(matrices)) > 1 and not _switched_off(case, matrices)
        # A bias before a normalisation, like that of attention's keys, has no effect and is no fault.
        if all(len(leaf.shape) == 1 and case.names.of(leaf).endswith("bias") for leaf in case.each(victims)):
            continue
        who, first = case.subject(victims), case.each(matrices if deadlocked else victims)[0]
        why = "weights that all start at zero hold each other there" if deadlocked else "no cause was found"
        case.report(
            "GRD503",
            "error" if deadlocked else "note",
            victims,
            first.initialised_at if deadlocked and first.initialised_at else first.site,
            f"the gradient of {who} is exactly zero: {why}",
            label="starts at zero" if deadlocked else "made here",
            related=[("this starts at zero too", leaf.site) for leaf in case.each(matrices)[1:3]],
            observed=observed,
            help="start only one factor of a product at zero, and the others at random" * deadlocked,
            status="zero-gradient",
        )


def _is_clamped(leaf: TrainableEntry) -> bool:
    use = leaf.first_use
    return use is not None and use.operation in CLAMPS and use.live == leaf.bit


def _switched_off(case: Case, matrices: int) -> bool:
    """One factor of each pair is random, as in LoRA, so that the zeros come from somewhere else."""
    owners = {leaf.module() for leaf in case.each(matrices)}
    return len(owners) > 1 and len({leaf.site.calls[:1] for leaf in case.each(matrices) if leaf.site}) < 2
