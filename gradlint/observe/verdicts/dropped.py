"""Results that are computed with a graph and then go nowhere."""

from __future__ import annotations

import ast
import re

from gradlint.observe.code.frames import CallSite, UserCall
from gradlint.observe.code.syntax import callee, container, reads, targets, within
from gradlint.observe.verdicts.case import Case
from gradlint.observe.verdicts.cuts import conditions, is_schedule
from gradlint.record.finding import Location

_FOR_SHOW = re.compile(r"log(?!it|_?p|_?lik)|report|show|display|print|monitor|metric|running|val|stat")


def _is_statement(case: Case, call: UserCall) -> bool:
    node = case.syntax.node(call)
    return node is not None and isinstance(case.syntax.file(call.filename).parents.get(node), ast.Expr)


def _is_overwritten(case: Case, call: UserCall) -> bool:
    """The next statement that mentions its target assigns it anew."""
    statement = case.syntax.statement(call)
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Name):
        return False
    block = getattr(case.syntax.file(call.filename).parents[statement], "body", [])
    for later in block[block.index(statement) + 1 :] if statement in block and target.id != "_" else ():
        if reads(later, {target.id}) or isinstance(later, ast.AugAssign):
            return False
        if target.id in map(ast.unparse, targets(later)):
            return True
    return False


def discarded(case: Case) -> None:
    """An expression that stands alone as a statement, although all that it does is give a result."""
    for site in case.lineage.sites:
        victims = site.live & case.meant & ~case.allowed
        if not victims or not site.calls:
            continue
        node = case.syntax.node(site.calls[0])
        if not _is_statement(case, site.calls[0]):
            lost = site.scalar_live and site.ticks > 1 and not site.bit & case.ledger.reached_scalars
            if not lost or not _is_overwritten(case, site.calls[0]):
                continue
            what = "this is assigned over before anything reads it"
        elif site in case.tracer.functions and callee(node) == "apply":
            what = (
                f"the result of {case.tracer.functions[site][0].__name__}.apply is dropped, so its backward never runs"
            )
        elif site.scalar_live and site.ticks > 1 and (isinstance(node, ast.BinOp) or callee(node) in ("add", "sub")):
            what = "this sum is computed and dropped"
        else:
            continue
        victims = victims & ~case.fed or victims
        case.report(
            "GRD310",
            "error",
            victims,
            site,
            f"part of the loss never trains {case.subject(victims)}: {what}",
            label="nothing keeps the result",
            related=[("this does not include it", case.passes[-1].site)],
            observed="no backward pass went through it",
        )


def left_aside(case: Case) -> None:
    """`total = task + penalty`, and then `task.backward()`."""
    reached = case.ledger.reached_scalars
    for site, addends in list(case.lineage.sums.items()):
        if site.bit & reached or site.ticks < 2 or not site.calls:
            continue
        for kept, lost in (addends, addends[::-1]):
            one = next((one for one in case.passes if one.kind == "backward" and one.root.site is kept.site), None)
            victims = lost.live & case.meant & ~case.allowed
            if (
                one is None
                or not victims
                or lost.scalars & reached
                or victims & case.claimed
                or _is_statement(case, site.calls[0])
            ):
                continue
            name = " ".join(map(ast.unparse, targets(case.syntax.statement(site.calls[0])))).lower()
            if not name or _FOR_SHOW.search(name) or any(map(is_schedule, conditions(case, one.site))):
                continue
            victims = victims & ~case.fed or victims
            case.report(
                "GRD310",
                "error",
                victims,
                one.site,
                f"a term of the loss never trains {case.subject(victims)}: backward is not called on the sum",
                label="this differentiates only one term",
                related=[("the term that is left out", lost.site), ("the sum", site)],
                observed="no backward pass went through the sum",
                help="call `backward()` on the sum",
            )


def explain(case: Case, starved: int, crashed: bool = False) -> None:
    """Why what was computed from trainables that got no gradient never came to the loss."""
    sites = sorted((site for site in case.lineage.sites if site.live & starved and site.calls), key=lambda s: -s.order)
    for site in sites:
        if (victims := case.open(site.live & starved)) and (place := _into_state_dict(case, site)):
            who = case.subject(victims)
            case.report(
                "GRD103",
                "error",
                victims,
                place,
                f"{who.starves}: state_dict() gives a new dict, and assigning into it does not change the model",
                label="the model never sees this",
                related=[
                    case.origin(victims),
                    (f"depends on {who}", site),
                    (f"does not reach {who}", case.passes[-1].site),
                ],
                observed="" if crashed else case.in_every_step("no gradient"),
                status="no-gradient",
            )
    for site in sites:
        victims = case.open(site.live & starved)
        final = all(other.order <= site.order for other in sites if other.live & victims)
        if not victims or not final or (call := _thrown_away(case, site, victims)) is None:
            continue
        who = case.subject(victims)
        what = "the loss term" if site.scalar_live & victims else "the result"
        case.report(
            "GRD310",
            "error",
            victims,
            case.syntax.of_call(call),
            f"{who.starves}: {what} computed from {who.it} is dropped",
            label="this never reaches the loss",
            related=[case.origin(victims), (f"does not reach {who}", case.passes[-1].site)],
            observed="" if crashed else case.in_every_step("no gradient"),
            status="no-gradient",
        )


def _thrown_away(case: Case, site: CallSite, victims: int) -> UserCall | None:
    returned = None
    for call in site.calls:
        statement, scope = case.syntax.statement(call), case.syntax.scope(call)
        if statement is None or scope is None or isinstance(statement, ast.Return):
            continue
        if _is_statement(case, call):
            return call if call is site.calls[0] and site.ticks > 1 and not site.operation.endswith("_") else None
        found = targets(statement)
        name = {target.id for target in found if isinstance(target, ast.Name) and not target.id.startswith("_")}
        if not name or len(name) < len(found) or (len(name) > 1 and returned is None):
            return None
        if _is_overwritten(case, call):
            return call
        readers = [n for n in within(scope) if isinstance(n, ast.stmt) and n is not statement and reads(n, name)]
        if any(isinstance(n, ast.If) and is_schedule(n.test) for n in readers):
            return None
        is_term = bool(site.scalar_live & victims)
        if any(isinstance(n, ast.Return) for n in readers) and is_term and returned is None:
            returned = call
            continue
        return (
            returned or call
            if (is_term or not readers) and not any(map(case.looks_fixed, case.each(victims)))
            else None
        )
    return None


def _into_state_dict(case: Case, site: CallSite) -> Location | None:
    for call in site.calls:
        statement, scope = case.syntax.statement(call), case.syntax.scope(call)
        if statement is None or scope is None:
            continue
        assignments = [node for node in within(scope) if isinstance(node, ast.Assign)]
        dicts = {ast.unparse(t) for node in assignments if callee(node.value) == "state_dict" for t in targets(node)}
        loaded = any(callee(node) in ("load_state_dict", "functional_call") for node in within(scope))
        names = {ast.unparse(target) for target in targets(statement)}
        for node in assignments:
            for target in targets(node) if node is statement or reads(node.value, names) else ():
                holder = container(target)
                named = ast.unparse(holder) in dicts and not loaded
                if holder is not target and (callee(holder) == "state_dict" or named):
                    return case.syntax.of_node(call.filename, node)
    return None
