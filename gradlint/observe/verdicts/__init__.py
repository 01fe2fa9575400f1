"""From the ledger and the lineage of a run to findings. Each check claims the trainables that it explains."""

from __future__ import annotations

from dataclasses import replace

from gradlint.observe.verdicts import crashes, dropped, frozen, order, stale, starved, table, terms, unapplied, zeros
from gradlint.observe.verdicts.case import Case, Failure, Refusal
from gradlint.record.observation import Observation

# The order settles which cause gets a trainable that several could claim.
_CHECKS = (
    unapplied.replaced,
    starved.cut_off,
    terms.dead,
    terms.weakened,
    stale.used_late,
    order.misordered,
    unapplied.left_out,
    dropped.discarded,
    dropped.left_aside,
    frozen.meant_to_train,
    starved.unreached,
    zeros.always_zero,
)


def judge(
    case: Case, error: BaseException | None, failure: Failure | None, refusal: Refusal | None, notices: tuple[str, ...]
) -> Observation:
    case.half_blind = bool(notices)
    explained = error is not None and crashes.explain(case, error, failure, refusal)
    if case.passes:
        for check in _CHECKS:
            check(case)
    if error is not None and not explained:
        explained = crashes.follows_from_findings(case, error)
    lost_graph = error is not None and failure is not None and "does not require grad" in failure.message
    return replace(table.observation(case, explained, notices), complete=case.complete, lost_graph=lost_graph)
