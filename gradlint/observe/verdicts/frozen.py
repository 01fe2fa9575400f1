"""Parameters that are frozen although the code means to train them. Freezing alone says nothing."""

from __future__ import annotations

import ast
import math

from gradlint.observe.code.syntax import flag_set_by
from gradlint.observe.ledger import OptimizerSite
from gradlint.observe.verdicts.case import Case, Remark
from gradlint.observe.verdicts.cuts import conditions, is_option
from gradlint.record.finding import Severity


def meant_to_train(case: Case) -> None:
    frozen = case.open(case.where(lambda leaf: not leaf.requires_grad))
    for victims in case.grouped(case.where(lambda leaf: leaf.passed_over, frozen), lambda leaf: leaf.passed_over):
        why = "the loop that should unfreeze {it} only goes over what already requires grad"
        blame(case, victims, "error", why, [("this skips whatever is frozen", case.each(victims)[0].passed_over)])
    misspelt = case.where(lambda leaf: leaf.misspelt and leaf.uses, case.open(frozen))
    for victims in case.grouped(misspelt, lambda leaf: (leaf.misspelt, leaf.frozen_at)):
        first = case.each(victims)[0]
        on_module = first.misspelt == "requires_grad"
        why = f"setting `{first.misspelt}` on a {'module' if on_module else 'tensor'} only makes a new attribute"
        blame(
            case, victims, "error", why, [("this has no effect", case.syntax.of_store(case.filenames, first.misspelt))]
        )
    _forced(case, case.open(frozen))
    for record in case.optimizers:
        never = case.open(frozen & record.held & ~case.ledger.seen_by_step) * bool(record.steps)
        plain = case.where(lambda leaf: not leaf.is_parameter and not leaf.frozen_at, never)
        if plain:
            who = case.subject(plain)
            case.report(
                "GRD502",
                "error",
                plain,
                record.site,
                f"{who} never {who.verb('trains', 'train')}: "
                f"the {record.kind} holds a tensor that does not require grad",
                label="it is given to the optimizer here",
                observed=case.in_every_step("no gradient"),
                help="make it with `requires_grad=True`, or wrap it in nn.Parameter",
                status="frozen",
            )
        elif record.frozen_steps > 1 and (victims := case.open(frozen & record.held)):
            sure = not case.updated or _is_final(case, victims) or _trained_in_vain(case, record)
            why = f"the {record.kind} goes on stepping, and all that it holds is frozen"
            blame(case, victims, "error" if sure else "note", why, [("this step changes nothing", record.stepped_at)])
        for group in record.groups if len(record.groups) > 1 else ():
            if group and group == case.open(group & never) and _is_final(case, group):
                why = f"the {record.kind} has a parameter group for {{it}} alone, and nothing unfreezes {{it}}"
                blame(case, group, "error", why, [("given a group here", record.site)])


def _trained_in_vain(case: Case, record: OptimizerSite) -> bool:
    """A loss is still differentiated for this optimizer alone, after a freeze that no condition asked for."""
    passes = [one for one in case.passes if one.kind == "backward" and one.intended == record.held]
    idle = [one for one in passes if not one.got & record.held and not one.applied]
    sites = {leaf.frozen_at for leaf in case.each(record.held) if leaf.frozen_at}
    tests = [test for site in sites for test in conditions(case, site) if "__name__" not in ast.unparse(test)]
    guarded = any(not isinstance(test, ast.Call) or is_option(test) for test in tests)
    return len(idle) > 1 and bool(record.held & case.updated) and not guarded


def _is_final(case: Case, frozen: int) -> bool:
    """No option or schedule asked for the freeze, and no line of the source could undo it."""
    leaves = case.each(frozen)
    site = leaves[0].frozen_at
    if site is None or any(map(case.looks_fixed, leaves)) or any(is_option(test) for test in conditions(case, site)):
        return False
    thawed = {
        case.syntax.statement(leaf.thawed_at[0].calls[0])
        for leaf in case.leaves
        if leaf.thawed_at and leaf.thawed_at[0].calls
    }
    for filename in case.filenames:
        for node in ast.walk(case.syntax.file(filename).tree):
            flag = flag_set_by(node)
            if (
                flag is not None
                and getattr(flag, "value", None) is not False
                and not (case.complete and node in thawed)
            ):
                return False
    return True


def _forced(case: Case, frozen: int) -> None:
    """Everything is frozen, and the loss was made to require grad so that backward would not complain."""
    one = case.passes[-1]
    forced = case.where(lambda leaf: leaf.maker == "marked" and math.prod(leaf.shape) == 1, one.root.live)
    victims = case.where(lambda leaf: leaf.uses, frozen & case.ledger.held)
    if forced and forced == one.root.live and victims and not forced & (case.ledger.held | case.ledger.read):
        who = case.subject(victims)
        case.report(
            "GRD309",
            "error",
            victims,
            case.statement(case.each(forced)[0].site),
            f"{who.starves}: the loss has no graph, as all behind it is "
            "frozen, and requires_grad=True only silences autograd's error",
            label="backward stops here",
            related=[("frozen here", case.each(victims)[0].frozen_at), case.origin(victims)],
            observed=case.in_every_step("no gradient"),
            help="remove this, and unfreeze what should train with `requires_grad_(True)`",
            status="frozen",
        )


def blame(case: Case, victims: int, severity: Severity, why: str, related: list[Remark]) -> None:
    who, first = case.subject(victims), case.each(victims)[0]
    case.report(
        "GRD502",
        severity,
        victims,
        case.statement(first.frozen_at) or first.site,
        f"{who} {who.verb('stays', 'stay')} frozen: {why.replace('{it}', who.it)}",
        label="frozen here",
        related=[*related, case.origin(victims)],
        observed="still frozen at the last step",
        status="frozen",
    )
