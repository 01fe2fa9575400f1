"""Gradients that an optimizer holds, and that never come to its step."""

from __future__ import annotations

import ast

from gradlint.observe.code.frames import CallSite
from gradlint.observe.code.syntax import callee, targets
from gradlint.observe.ledger import OptimizerSite, PassEntry
from gradlint.observe.verdicts.case import Case
from gradlint.observe.verdicts.cuts import is_option


def misordered(case: Case) -> None:
    for record in case.optimizers:
        graded = case.open(
            record.held & case.ledger.got_gradient & ~case.ledger.hand_updated & ~case.ledger.gradient_used
        )
        if not graded:
            continue
        who = case.subject(graded)
        mine = [one for one in case.passes if one.kind == "backward" and one.got & graded and one.finite]
        never = graded & ~case.updated & ~case.ledger.overwritten & case.ledger.seen_by_step
        if record.cleared_steps and not graded & case.updated:
            _cleared(case, record, graded, record.cleared_at, mine[-1].site if mine else None)
        elif record.steps > 1 and (lost := _always_cleared(case, never)):
            _cleared(case, record, never, lost.cleared_at, lost.site)
        elif not record.steps and not graded & case.updated and len(mine) > 1:
            _never_steps(case, record, graded, mine[-1].site, len(mine))
        elif record.steps:
            wasted = [one for one in mine if one.cleared_at and not one.applied and not one.intended & ~record.held]
            alike = [one for one in mine if wasted and one.site is wasted[-1].site]
            wasted = [one for one in wasted if one in alike]
            if len(wasted) > 1 and 2 * len(wasted) >= len(alike) and wasted[-1].intended:
                case.report(
                    "GRD405",
                    "error",
                    graded,
                    case.statement(wasted[-1].cleared_at),
                    f"some backward passes never train {who}: their gradients are cleared before any step",
                    label="this clears them",
                    related=[("these gradients are lost", wasted[-1].site), ("the step", record.stepped_at)],
                    observed=f"{len(wasted)} of {len(alike)} backward passes were lost",
                    help="call `zero_grad()` only after `step()`, so that gradients add up until then",
                )


def _cleared(
    case: Case, record: OptimizerSite, victims: int, clear: CallSite | None, backward: CallSite | None
) -> None:
    who = case.subject(victims)
    case.report(
        "GRD405",
        "error",
        victims,
        case.statement(clear),
        f"{who} {who.be} never updated: the gradients are cleared between backward and the step",
        label="this clears them",
        related=[("the gradients arrive here", backward), ("this finds none", record.stepped_at)],
        observed=case.in_every_step("no gradient at the step"),
        status="not-updated",
    )


def _always_cleared(case: Case, never: int) -> PassEntry | None:
    """A part of what the optimizer holds gets all its gradients before a `zero_grad()` that no schedule asks for."""
    lost = [one for one in case.passes if one.kind == "backward" and one.got & never and one.cleared_at]
    clear = lost[-1].cleared_at if len(lost) > 1 else None
    if clear is None or not clear.calls or callee(case.syntax.node(clear.calls[0])) != "zero_grad":
        return None
    # A loss that is switched on later may be the one that trains it.
    return None if _has_schedule(case) else lost[-1]


def _has_schedule(case: Case) -> bool:
    nodes = (node for filename in case.filenames for node in ast.walk(case.syntax.file(filename).tree))
    return any(isinstance(node, ast.If | ast.IfExp) and is_option(node.test) for node in nodes)


def _never_steps(case: Case, record: OptimizerSite, victims: int, backward: CallSite, passes: int) -> None:
    who = case.subject(victims)
    if _has_step_call(case, record) and not (case.complete and not case.updates_seen and _was_cleared(case)):
        return  # it is waiting for its turn
    if not case.complete and passes < 8:
        return
    case.report(
        "GRD405",
        "note" if _has_step_call(case, record) else "error",
        victims,
        record.site,
        f"{who} {who.be} never updated: the {record.kind} never steps",
        label="`step()` is never called on it",
        related=[("the gradients arrive here", backward)],
        observed=f"no step after {passes} backward passes",
        help="call its `step()` after `backward()`",
        status="not-updated",
    )


def _was_cleared(case: Case) -> bool:
    return any(one.cleared_at for one in case.passes)


def _has_step_call(case: Case, record: OptimizerSite) -> bool:
    """Whether the source has a call of `step` that may be this optimizer's."""
    if record.site is None or not record.site.calls:
        return True
    names = {callee(target) for target in targets(case.syntax.statement(record.site.calls[0]))} - {""}
    file = case.syntax.file(record.site.calls[0].filename)
    loads = [n for n in ast.walk(file.tree) if isinstance(getattr(n, "ctx", None), ast.Load) and callee(n) in names]
    is_variable = all(isinstance(t, ast.Name) for t in targets(case.syntax.statement(record.site.calls[0])))
    passed_on = not is_variable or any(not isinstance(file.parents[node], ast.Attribute) for node in loads)
    # In a run that has ended, a line that stepped another optimizer has had its chance to step this one.
    stepped = [other.stepped_at for other in case.optimizers if case.complete and other.stepped_at]
    taken = {case.syntax.node(site.calls[0]) for site in stepped if site.calls and not _has_schedule(case)}
    for filename in case.filenames:
        for node in set(ast.walk(case.syntax.file(filename).tree)) - taken:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "step":
                receiver = callee(node.func.value)
                given = {receiver, *map(callee, node.args)}  # `scaler.step(optimizer)`
                if names & given or (passed_on and not (given & _optimizer_names(case) or "sched" in receiver)):
                    return True
    return not names


def _optimizer_names(case: Case) -> set[str]:
    sites = [record.site for record in case.optimizers if record.site and record.site.calls]
    return {callee(target) for site in sites for target in targets(case.syntax.statement(site.calls[0]))}
