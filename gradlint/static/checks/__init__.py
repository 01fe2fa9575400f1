"""The static rules. Each check is a generator that reads what a run of the interpreter found out."""

from __future__ import annotations

from gradlint.static.checks.built_in_forward import built_in_forward
from gradlint.static.checks.dead_terms import dead_terms
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.discarded import (
    discarded_results,
    forgotten_terms,
    logged_terms,
    lost_writes,
    replaced_terms,
)
from gradlint.static.checks.evidence import Evidence
from gradlint.static.checks.forced import forced_requires_grad
from gradlint.static.checks.non_leaf import non_leaf_parameters
from gradlint.static.checks.not_in_optimizer import left_out, replaced, spent_iterators
from gradlint.static.checks.overwritten import stepped_too_early, written_in_place
from gradlint.static.checks.samples import unreparameterised_samples
from gradlint.static.checks.stale import stale_tensors
from gradlint.static.checks.starved import starved, written_fast_weights
from gradlint.static.checks.step_order import cleared_before_step, cleared_just_before_step, never_steps
from gradlint.static.checks.unregistered import unregistered

# A cause comes before the checks that would report its effects.
CHECKS = (
    non_leaf_parameters,
    replaced_terms,
    dead_terms,
    forgotten_terms,
    starved,
    written_fast_weights,
    unreparameterised_samples,
    forced_requires_grad,
    stale_tensors,
    stepped_too_early,
    written_in_place,
    discarded_results,
    logged_terms,
    lost_writes,
    spent_iterators,
    replaced,
    unregistered,
    built_in_forward,
    left_out,
    cleared_before_step,
    cleared_just_before_step,
    never_steps,
)


def diagnose(evidence: Evidence) -> list[Diagnosis]:
    """One diagnosis for each cause."""
    found: list[Diagnosis] = []
    explained = 0
    for check in CHECKS:
        involved = 0
        for diagnosis in check(evidence):
            if diagnosis.yields and not diagnosis.victims & ~explained:
                continue
            if all(diagnosis.site != earlier.site for earlier in found):
                found.append(diagnosis)
            involved |= diagnosis.victims | diagnosis.stand_ins
        explained |= involved
    return found
