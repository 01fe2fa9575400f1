"""An optimizer holds a trainable whose gradients never come to its step."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.diagnose.case import Case, Diagnosis
from gradlint.diagnose.excuses import hints, optimizers, unseen
from gradlint.diagnose.rules import Turn, rule
from gradlint.record.cuts import Pass
from gradlint.record.masks import union
from gradlint.record.trainables import Optimizer

CLEARED_EXCUSES = (optimizers.may_be_refilled, hints.by_option_or_schedule)
NO_STEP_EXCUSES = (
    unseen.unseen_optimizer,
    *unseen.MAY_NEED_NO_GRADIENT,
    optimizers.may_step_later,
    optimizers.too_few_passes,
    optimizers.has_a_step_call,
)


@rule(Turn.STEP_ORDER)
def cleared_before_step(case: Case) -> Iterator[Diagnosis]:
    for step in case.record.steps:
        if not step.cleared:
            continue
        victims = case.open(step.cleared & ~union(other.updates for other in case.record.steps_of(step.optimizer)))
        if verdict := case.weigh("unstepped", victims, step.cleared_at, CLEARED_EXCUSES, step):
            yield verdict.report(
                "GRD405",
                f"{verdict.who.never_updated}: the gradients are cleared between backward and the step",
                "this clears them",
                [("the gradients arrive here", step.filled_at), ("this finds none", step.location)],
                observed=case.in_every_step("no gradient at the step"),
                status="not-updated",
            )


@rule(Turn.STEP_ORDER)
def never_steps(case: Case) -> Iterator[Diagnosis]:
    record = case.record
    for optimizer in record.optimizers:
        passes = [one for one in _passes_for(case, optimizer) if one.repeats]
        if not passes or optimizer.location is None or record.steps_of(optimizer):
            continue
        stepped = record.updated | union(step.optimizer.holds for step in record.steps)
        victims = case.open(optimizer.surely_holds & union(one.filled for one in passes) & ~stepped & ~record.grad_used)
        if verdict := case.weigh("unapplied", victims, optimizer.location, NO_STEP_EXCUSES, optimizer):
            yield verdict.report(
                "GRD405",
                f"{verdict.who.never_updated}: the {optimizer.label} never steps",
                "`step()` is never called on it",
                [("the gradients arrive here", passes[-1].location)],
                observed=f"no step after {len(passes)} backward passes",
                help="call its `step()` after `backward()`",
                status="not-updated",
            )


@rule(Turn.STEP_ORDER)
def accumulation_is_cleared(case: Case) -> Iterator[Diagnosis]:
    """Gradients are meant to add up over several passes, and `zero_grad()` comes before each of them."""
    record = case.record
    for step in record.steps:
        holds = step.optimizer.holds
        passes = _passes_for(case, step.optimizer)
        wasted = [one for one in passes if one.cleared_at and not one.applied and not one.stepped_next & ~holds]
        if not wasted or not wasted[-1].stepped_next:
            continue
        last = wasted[-1]
        lost, total = (sum(one.location == last.location for one in group) for group in (wasted, passes))
        victims = case.open(holds & record.filled & ~record.grad_used)
        if victims and lost > 1 and 2 * lost >= total:
            verdict = case.without_excuse("unstepped", victims, last.cleared_at)
            yield verdict.report(
                "GRD405",
                f"some backward passes never train {verdict.who}: their gradients are cleared before any step",
                "this clears them",
                [("these gradients are lost", last.location), ("the step", step.location)],
                observed=f"{lost} of {total} backward passes were lost",
                help="call `zero_grad()` only after `step()`, so that gradients add up until then",
            )


@rule(Turn.LAST)
def never_cleared(case: Case) -> Iterator[Diagnosis]:
    for step in case.record.steps:
        victims = step.reapplied & ~case.allowed
        if verdict := case.weigh("stale", victims, step.location, [optimizers.may_be_cleared], step):
            yield verdict.report(
                "GRD406",
                f"the gradients of {verdict.who} pile up: nothing clears them between one step and the next",
                "this applies the earlier gradients again",
                [("this adds to them", one.location) for one in _passes_for(case, step.optimizer)[-1:]],
                observed="backward found the gradients of the step before still there",
            )


def _passes_for(case: Case, optimizer: Optimizer) -> list[Pass]:
    return [one for one in case.record.passes if one.certain and one.finite and one.filled & optimizer.holds]
