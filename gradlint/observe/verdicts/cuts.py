"""Turns a cut into a finding: which of several is to blame, the place to edit, and the words."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from gradlint.observe.code.frames import CallSite, UserCall
from gradlint.observe.code.syntax import Function, callee
from gradlint.observe.values import CutSite
from gradlint.observe.verdicts.case import Case, Remark
from gradlint.record.finding import Location, Severity

Harm = Literal["starves", "term", "penalty", "second-order", "path", "crash", "reduction"]

# Most suspect first: nobody cuts by accident with no_grad, or on purpose with vector_to_parameters.
_SUSPICION = ("checkpoint", "write", "rewrap", "escape", "tensor", "detach", "gradient", "flat", "sample", "discrete")
_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_ON_PURPOSE = re.compile(r"freez|frozen|detach|stop_?grad|fine_?tun|trainable|warm_?up|train_(?!step|loop|epoch|one)")
_COUNTER = re.compile(r"epoch|step|iter|round|warm|start|\b(i|t|it|e|ep)\b")
_HELP = {
    "sample()": "draw it with `rsample()`, or train on `log_prob` of the sample as REINFORCE does",
    "all_gather": "put this rank's own tensor back into the gathered list, or use torch.distributed.nn.all_gather",
    "Variable(...)": "use the tensor itself: Variable is no longer needed, and it detaches what it wraps",
    "copy.deepcopy": "train the model itself, or run it on changed weights with torch.func.functional_call",
    ".grad": "get the gradients with torch.autograd.grad(..., create_graph=True)",
}


@dataclass(frozen=True)
class Region:
    call: UserCall  # the first expression in it, in the frame that opens it
    opener: Location


def suspicion(cut: CutSite) -> tuple[bool, bool, bool, int]:
    """Sorts the likeliest culprit first."""
    rank = _SUSPICION.index(cut.group) if cut.group in _SUSPICION else len(_SUSPICION)
    is_copy = cut.group in ("write", "rewrap") and not cut.computed
    return cut.foreign and cut.group != "checkpoint", cut.bypassed, not cut.second_order, rank + 5 * is_copy


def is_explicit(cut: CutSite) -> bool:
    """Whoever wrote it knew that it cuts."""
    return cut.group in ("detach", "no-grad", "function")


def region_of(case: Case, cut: CutSite) -> Region | None:
    for call in cut.site.calls if cut.group == "no-grad" else ():
        node, file = case.syntax.node(call), case.syntax.file(call.filename)
        for above in file.ancestors(node) if node else ():
            openers = [item.context_expr for item in above.items] if isinstance(above, ast.With) else []
            for opener in above.decorator_list if isinstance(above, Function) else openers:
                if callee(opener) in _SWITCHES:
                    return Region(call, case.syntax.of_node(call.filename, opener))
            if isinstance(above, Function):
                break
    return None


def location_of(case: Case, cut: CutSite) -> Location | None:
    if region := region_of(case, cut):
        return case.syntax.of_call(region.call)
    if cut.group == "no-grad" and cut.region is not None and cut.region.calls:
        statement = case.syntax.statement(cut.region.calls[0])
        if isinstance(statement, ast.Expr) and callee(statement.value) == "set_grad_enabled":
            return case.statement(cut.region)
    if cut.group == "write":
        return case.statement(cut.site)
    if cut.exit is not None and case.statement(cut.exit) == case.statement(cut.site):
        return case.at(cut.exit)
    return case.at(cut.site)


def cause_of(case: Case, cut: CutSite) -> object:
    """Equal for cuts that one edit removes."""
    if region := region_of(case, cut):
        return region.opener
    location = case.statement(cut.site)
    return location.order[:3] if location else cut


def conditions(case: Case, site: CallSite) -> Iterator[ast.expr]:
    """The tests that had to hold for the code to come here."""
    for call in site.calls:
        node, file = case.syntax.node(call), case.syntax.file(call.filename)
        for above in file.ancestors(node) if node else ():
            if isinstance(above, ast.If | ast.IfExp):
                yield above.test
            elif isinstance(above, ast.With):
                for item in above.items:
                    if callee(item.context_expr) not in _SWITCHES[:2]:
                        yield item.context_expr


def is_schedule(test: ast.expr) -> bool:
    """Like `epoch < warmup`: it may well come out the other way later in the run."""
    comparisons = [node for node in ast.walk(test) if isinstance(node, ast.Compare)]
    orderings = [node for node in comparisons if isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)]
    return any(_COUNTER.search(ast.unparse(node).lower()) for node in orderings)


def is_option(test: ast.expr) -> bool:
    return is_schedule(test) or bool(_ON_PURPOSE.search(ast.unparse(test).lower()))


def doubt_about(case: Case, cut: CutSite) -> str:
    """Why the cut may be meant, whatever it does."""
    if cut.foreign and cut.group != "checkpoint":
        return "a library makes this cut, perhaps on purpose"
    for test in conditions(case, cut.site) if is_explicit(cut) else ():
        if is_schedule(test) and (not case.complete or cut.ticks < case.steps):
            return f"it depends on `{ast.unparse(test)}`, which may change later in the run"
        if is_option(test) and not is_schedule(test):
            return f"it depends on `{ast.unparse(test)}`, so it may be meant"
    return ""


def _reason(cut: CutSite) -> str:
    operation = cut.operation
    match cut.group:
        case "write" if cut.rule == "GRD101":
            return f"{operation} writes values and drops their history"
        case "write":
            return f"{operation} copies values and drops their history"
        case "rewrap":
            return f"{operation} makes a new leaf, with no history"
        case "tensor":
            return f"{operation} copies values into a tensor that has no history"
        case "escape":
            return f"{operation} gives {'an array' if cut.rule == 'GRD303' else 'a plain number'}, which has no history"
        case "detach":
            return f"{operation} cuts the way to the loss"
        case "no-grad":
            return f"the way to the loss runs under {operation}"
        case "gradient" if operation == ".grad":
            return ".grad has no graph of its own"
        case "gradient":
            return "without create_graph=True the result of autograd.grad is a constant"
        case "checkpoint":
            return "a reentrant checkpoint records nothing when none of its inputs requires grad"
        case "function":
            return f"{operation} runs without a graph, and only its arguments get gradients"
    return f"{operation} has no gradient"


def _before(case: Case, cut: CutSite, victims: int) -> CallSite | None:
    """The last statement before the cut that still had a graph."""
    here = case.statement(cut.site)
    if cut.source is not None and case.statement(cut.source) != here:
        return cut.source
    earlier = [site for site in case.lineage.sites if site.live & victims and site.order < cut.order]
    earlier.sort(key=lambda site: -site.order)
    return next((site for site in earlier[:8] if case.statement(site) != here), None) if cut.computed else None


def blame(
    case: Case,
    cut: CutSite,
    victims: int,
    harm: Harm,
    *,
    backward: CallSite | None,
    others: Iterable[CutSite] = (),
    doubt: str = "",
    observed: str = "",
) -> None:
    who, reason, rule = case.subject(victims), _reason(cut), cut.rule
    location, forced = location_of(case, cut), case.statement(cut.forced_at)
    whole_loss = any(leaf.site is cut.forced_at and not any(n != 1 for n in leaf.shape) for leaf in case.leaves)
    if forced and whole_loss and forced == case.statement(cut.site):
        rule, reason = "GRD309", f"{reason}, and requires_grad=True only silences autograd's error"
    message = {
        "starves": who.starves,
        "term": f"a term of the loss never trains {who}",
        "penalty": f"{who} {who.verb('learns', 'learn')} from a penalty alone, never from the data",
        "second-order": f"{who} {who.verb('gets', 'get')} no gradient through the inner update",
        "path": f"{who} {who.verb('misses', 'miss')} part of {who.verb('its', 'their')} gradient",
        "crash": f"the backward pass fails, as nothing leads from the loss to {who}",
        "reduction": f"DistributedDataParallel fails, waiting for a gradient of {who}",
    }[harm]
    region = region_of(case, cut)
    related: list[Remark] = [case.origin(victims)] if victims else []
    related.append((f"depends on {who}", _before(case, cut, victims)))
    if cut.earlier is not None and case.statement(cut.earlier.site) != case.statement(cut.site):
        related.append(("its history is already gone here", location_of(case, cut.earlier)))
    if cut.group == "no-grad":
        related.append(("gradients are switched off here", region.opener if region else cut.region))
    if cut.exit is not None:
        related.append(("the value leaves torch here", cut.exit))
    rest = [other for other in others if other is not cut and other.group == cut.group]
    related += [("it is cut here as well", location_of(case, other)) for other in rest[:3]]
    if forced and cut.group != "gradient":
        related.append(("made to require grad again, which hides the cut", cut.forced_at))
    related.append((f"does not reach {who}" if harm in ("starves", "crash") else "the loss is used here", backward))
    doubt = doubt or doubt_about(case, cut)
    severity: Severity = "note" if doubt and harm not in ("crash", "reduction") else "error"
    case.blamed_cuts |= {cut, *rest}
    case.report(
        rule,
        severity,
        victims,
        location,
        f"{message}: {reason}",
        label="the graph is cut here",
        related=related,
        observed="; ".join(filter(None, [observed, doubt * (severity == "note")])),
        help=_HELP.get(cut.operation, "") if rule == cut.rule else "",
        status="no-gradient" if harm in ("starves", "crash") and cut.group != "flat" else None,
    )


def blame_starved(case: Case, starved: int, cuts: dict[CutSite, int], harm: Harm, backward: CallSite | None) -> None:
    """One finding for each cause, with every trainable in the first cause that covers it."""
    ordered = sorted(cuts, key=suspicion)
    causes: dict[object, list[CutSite]] = {}
    for cut in ordered:
        causes.setdefault(cause_of(case, cut), []).append(cut)
    for group in causes.values():
        victims = case.where(lambda leaf: any(cuts[cut] & leaf.bit for cut in group), starved)  # noqa: B023
        if not victims:
            continue
        starved &= ~victims
        if group[0].group == "no-grad":
            group.sort(key=list(case.lineage.cuts.values()).index)
        holder = case.holder(victims)
        idles = holder is not None and not holder.held & case.updated  # nothing that its optimizer holds trains
        fixed = is_explicit(group[0]) and not idles and all(map(case.looks_fixed, case.each(victims)))
        blame(
            case,
            group[0],
            victims,
            harm,
            backward=backward,
            others=[cut for cut in ordered if cuts[cut] & victims],
            doubt="it looks like a network that is meant to stay fixed" * fixed,
            observed=case.in_every_step("no gradient") if harm == "starves" else "",
        )
