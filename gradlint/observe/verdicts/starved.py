"""Trainables that got no gradient at all."""

from __future__ import annotations

import ast

from gradlint.observe.code.syntax import attributes_stored, callee, start_of
from gradlint.observe.ledger import TrainableEntry
from gradlint.observe.values import CutSite, union
from gradlint.observe.verdicts import dropped
from gradlint.observe.verdicts.case import Case, Remark
from gradlint.observe.verdicts.cuts import blame_starved, is_explicit


def starving(case: Case) -> int:
    ledger = case.ledger
    # `round` and its kin keep the graph, and pass on zeros.
    flattened = case.fed & ~ledger.nonzero & ~ledger.connected & ~ledger.overwritten
    return case.open(case.meant & (~case.fed | flattened))


def cut_off(case: Case) -> None:
    starved = starving(case)
    if not case.optimizers and not case.updates_seen:
        # With nothing to say what should train, weights that are computed and then loaded say it.
        loads = [cut for cut in case.ledger.reached if cut.had_graph and cut.written]
        starved |= case.open(union(cut.sources for cut in loads) & ~case.fed)
    cuts = dict(case.ledger.reached)
    for cut in {cut for one in case.passes for cut in one.root.cuts}:
        # A GAN detaches its fakes for the critic's loss, which says nothing about the generator's.
        cuts[cut] = union(one.root.cuts.get(cut, 0) & one.wanted & case.intended(one) for one in case.passes)
        if not case.optimizers:
            cuts[cut] = case.ledger.reached.get(cut, 0)
    copies = case.where(lambda leaf: _follows_another(case, leaf), starved)
    case.claimed |= copies & union(sources for cut, sources in cuts.items() if is_explicit(cut))
    starved = case.open(starved)
    cuts = {cut: sources for cut, sources in cuts.items() if sources & starved}
    for one in case.passes:
        here = {cut: sources for cut, sources in cuts.items() if cut in one.root.cuts}
        if here and case.open(starved):
            blame_starved(case, case.open(starved), cuts if one is case.passes[-1] else here, "starves", one.site)
    blame_starved(case, case.open(starved), cuts, "starves", case.passes[-1].site)


def _follows_another(case: Case, leaf: TrainableEntry) -> bool:
    """A target network: a copy of something that trains."""
    return any(cut.written & leaf.bit and cut.sources & case.updated for cut in list(case.lineage.cuts.values()))


def unreached(case: Case) -> None:
    """No cut was seen to reach a loss."""
    starved = starving(case) & ~case.fed
    starved &= case.where(lambda leaf: leaf.current or not leaf.name, starved)
    if not starved:
        return
    backward = case.passes[-1].site
    _lost_in_function(case, starved & case.ledger.connected)
    if not any(one.root.live & case.meant for one in case.passes):
        blame_unseen_return(case, case.open(starved))
    _not_asked_for(case, case.open(starved))
    _only_copied(case, case.open(starved))
    dropped.explain(case, case.open(starved))
    _bypassed(case, case.open(starved))
    _mistaken(case, case.open(starved))
    for used in (True, False):
        group = case.where(lambda leaf: bool(leaf.uses) == used, case.open(starved))  # noqa: B023
        for victims in case.grouped(group, lambda leaf: leaf.model_id):
            who, first = case.subject(victims), case.each(victims)[0]
            related: list[Remark] = [("used here", first.first_use), (f"does not reach {who}", backward)]
            why = f"what is computed from {who.it} does not reach the loss" if used else f"nothing uses {who.it}"
            why = "the cause is unknown" if case.half_blind else why
            nothing_trains = used and not case.fed & case.meant and not case.ledger.connected & case.meant
            case.report(
                "GRD501",
                "error" if nothing_trains else "note",
                victims,
                first.site,
                f"{who} received no gradient: {why}",
                label="made here",
                related=related,
                observed=case.in_every_step("no gradient"),
                status="no-gradient" if used or case.half_blind else "unused",
            )


def blame_unseen_return(case: Case, starved: int, crashed: bool = False) -> None:
    """The loss depends on nothing that trains, and values left torch by a way that lineage could not follow back."""
    cuts: dict[CutSite, int] = {}
    for cut in list(case.lineage.cuts.values()):
        if cut.group == "escape" and cut.sources & starved:
            cuts[cut] = cut.sources
    blame_starved(case, starved, cuts, "crash" if crashed else "starves", case.passes[-1].site)


def _not_asked_for(case: Case, starved: int) -> None:
    """`backward(inputs=...)` names only a part of what the optimizer that steps next holds."""
    for one in reversed(case.passes):
        left_out = case.open(starved & one.root.live & one.intended & ~one.wanted) * (one.kind == "backward")
        holder = case.holder(left_out)
        if holder is not None and holder.held & one.wanted:
            who = case.subject(left_out)
            case.report(
                "GRD501",
                "error" if case.complete and not all(map(case.looks_fixed, case.each(left_out))) else "note",
                left_out,
                one.site,
                f"{who.starves}: the `inputs` of this backward pass leave {who.it} out",
                label="only its `inputs` get gradients",
                related=[case.origin(left_out)],
                observed=case.in_every_step("no gradient"),
                help="give `inputs` all that the optimizer holds, or take what should stay fixed out of the optimizer",
                status="no-gradient",
            )


def _only_copied(case: Case, starved: int) -> None:
    """An optimizer steps a model of which only copies, made again and again, ever get a gradient."""
    for cut in list(case.lineage.cuts.values()):
        if cut.operation == "copy.deepcopy" and cut.ticks > 1 and cut.written & case.ledger.got_gradient:
            holder = case.holder(victims := case.open(starved & cut.sources))
            if holder is not None and holder.steps > 1 and not holder.held & case.fed:
                blame_starved(case, victims, {cut: victims}, "starves", case.passes[-1].site)


def _lost_in_function(case: Case, starved: int) -> None:
    for site, (function, given) in list(case.tracer.functions.items()):
        if victims := case.open(starved & given):
            who, name = case.subject(victims), function.__name__
            case.report(
                "GRD501",
                "error",
                victims,
                case.syntax.of_return(function, "backward") or site,
                f"{who.starves}: {name}.backward returns None for {who.it}",
                label="the gradient stops here",
                related=[case.origin(victims), ("it is applied here", site)],
                observed=case.in_every_step("no gradient"),
                help=f"return a gradient from {name}.backward for each argument of forward that should train",
                status="no-gradient",
            )


def _mistaken(case: Case, starved: int) -> None:
    """`self.norm1` called twice, where a `self.norm2` of the same shape is never mentioned."""
    unused = case.where(lambda leaf: not leaf.uses and leaf.site and leaf.site.calls, starved)
    for victims in case.grouped(unused, lambda leaf: _attribute(case, leaf)):
        first = case.each(victims)[0]
        if (found := _attribute(case, first)) is None:
            continue
        filename, holder, name = found
        uses = [n for n in ast.walk(case.syntax.file(filename).tree) if isinstance(n, ast.Attribute) and n.attr == name]
        if any(isinstance(use.ctx, ast.Load) for use in uses):
            continue
        for twins in case.grouped(case.fed & ~victims, lambda leaf: _attribute(case, leaf)):
            other = _attribute(case, case.each(twins)[0])
            if other is None or other[1] is not holder:
                continue
            alike = {leaf.shape for leaf in case.each(twins)} == {leaf.shape for leaf in case.each(victims)}
            if alike and (repeat := _second_call(holder, other[2])) and _ran(case, repeat):
                who = case.subject(victims)
                case.report(
                    "GRD501",
                    "error",
                    victims,
                    case.syntax.of_node(filename, repeat),
                    f"{who.starves}: `self.{name}` is never used, and "
                    f"`self.{other[2]}`, which has the same shape, is used twice",
                    label=f"was `self.{name}` meant?",
                    related=[case.origin(victims)],
                    observed=case.in_every_step("no gradient"),
                    help=f"call `self.{name}` here; if the weights are meant to be shared, remove it",
                    status="unused",
                )
                break


def _attribute(case: Case, leaf: TrainableEntry) -> tuple[str, ast.ClassDef, str] | None:
    """The innermost `self.name = ...` that made it, with its file and class."""
    for call in leaf.site.calls if leaf.site else ():
        statement = case.syntax.statement(call)
        if statement is not None and (stored := attributes_stored(statement)):
            holder = next(
                (n for n in case.syntax.file(call.filename).ancestors(statement) if isinstance(n, ast.ClassDef)), None
            )
            return (call.filename, holder, stored[0]) if holder else None
    return None


def _second_call(holder: ast.ClassDef, name: str) -> ast.Call | None:
    for method in holder.body:
        calls = sorted((n for n in ast.walk(method) if isinstance(n, ast.Call) and callee(n) == name), key=start_of)
        if len(calls) > 1:
            return calls[-1]
    return None


def _ran(case: Case, node: ast.Call) -> bool:
    return any(
        case.syntax.node(call) is node
        for site in case.lineage.sites
        for call in site.calls
        if call.span[1] == node.end_lineno
    )


def _bypassed(case: Case, starved: int) -> None:
    """A wrapper was put in a layer's place, and its parent goes on using the layer's weights without calling it."""
    unused = case.where(lambda leaf: not leaf.uses and leaf.attached_at and leaf.replaces, starved)
    for victims in case.grouped(unused, lambda leaf: leaf.attached_at and leaf.attached_at[0]):
        first = case.each(victims)[0]
        inner = case.where(lambda leaf: leaf.uses and leaf.current, first.replaces)
        forward = getattr(getattr(type(first.module()), "forward", None), "__code__", None)
        ran = any(call.code is forward for site in case.lineage.sites for call in site.calls)
        if first.attached_at and inner and forward and not ran:
            who, wrapper = case.subject(victims), type(first.module()).__name__
            case.report(
                "GRD501",
                "error",
                victims,
                case.statement(first.attached_at[0]),
                f"{who.starves}: {wrapper}.forward is never called, "
                f"and {case.subject(inner)} {case.subject(inner).be} used directly",
                label="the wrapper is put in place here",
                related=[case.origin(victims), ("this goes round it", case.each(inner)[0].first_use)],
                observed=case.in_every_step("no gradient"),
                help="put the change into the weight itself, with torch.nn.utils.parametrize or a `weight` property",
                status="unused",
            )
