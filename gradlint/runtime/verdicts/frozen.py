"""Parameters that are frozen although the code means to train them. Freezing alone says nothing."""

from __future__ import annotations

import math

from gradlint.finding import Severity
from gradlint.runtime.verdicts.case import Case, Remark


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
        files = {call.filename for site in case.lineage.sites for call in site.calls}
        blame(case, victims, "error", why, [("this has no effect", case.syntax.of_store(files, first.misspelt))])
    _forced(case, case.open(frozen))
    for record in case.optimizers:
        never = case.open(frozen & record.held & ~case.ledger.offered) * bool(record.steps)
        plain = case.where(lambda leaf: not leaf.is_parameter and not leaf.frozen_at, never)
        if plain:
            who = case.subject(plain)
            case.report(
                "GRD502",
                "error",
                plain,
                record.site,
                f"{who} never {who.verb('trains', 'train')}: the {record.kind} holds a tensor that does not require grad",
                label="it is given to the optimizer here",
                observed=case.in_every_step("no gradient"),
                help="make it with `requires_grad=True`, or wrap it in nn.Parameter",
                status="frozen",
            )
        elif record.frozen_steps > 1 and (victims := case.open(frozen & record.held)):
            sure = case.complete and not record.fed_steps and not any(map(case.looks_fixed, case.each(victims)))
            sure = sure or not case.updated
            why = f"the {record.kind} goes on stepping, and all that it holds is frozen"
            blame(case, victims, "error" if sure else "note", why, [("this step changes nothing", record.stepped_at)])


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
            f"{who} never {who.verb('receives', 'receive')} a gradient: the loss has no graph, as all behind it is "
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
