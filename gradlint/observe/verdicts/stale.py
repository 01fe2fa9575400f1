"""Tensors with a graph that outlive the step in which they were computed."""

from __future__ import annotations

import ast

from gradlint.observe.code.frames import CallSite, UserCall
from gradlint.observe.code.syntax import attributes_stored, callee, container, reads, targets, within
from gradlint.observe.ledger import PassEntry
from gradlint.observe.values import WITH_DATA, ReuseSite
from gradlint.observe.verdicts.case import Case, Remark
from gradlint.record.finding import Location


def used_late(case: Case) -> None:
    seen: set[ReuseSite] = set()
    for one in reversed(case.passes):
        late = [r for r, outdated in one.live_reuses.items() if outdated and (r in one.repeated or r in one.carried)]
        for reuse in sorted(set(late) - seen, key=lambda reuse: reuse.site.order):
            if victims := case.open(one.live_reuses[reuse]):
                blame(case, reuse, victims, one, "its graph was part of a later backward pass")
        seen.update(late)
    for reuse in list(case.lineage.reuses.values()):
        is_snapshot = reuse.cloned or reuse.compared or reuse.ingredients == WITH_DATA or reuse.site.ticks > 1
        if reuse in seen or is_snapshot or reuse.most_updates < 2 or not case.open(reuse.outdated):
            continue
        if not any(
            reuse in one.root.upstream.all_reuses for one in case.passes if one.root.upstream
        ):  # detached on purpose
            observed = f"the same values were read after {reuse.most_updates} updates"
            blame(case, reuse, case.open(reuse.outdated), None, observed)


def blame(
    case: Case, reuse: ReuseSite, victims: int, one: PassEntry | None, observed: str, *, crashed: bool = False
) -> None:
    who = case.subject(victims)
    kept = _kept_on_module(case, reuse.site)
    call = shared_frame(reuse.site, one.site if one else reuse.used_at)
    statement = case.syntax.statement(call) if call else None
    location = kept[0] if kept else case.syntax.of_statement(call) if call else None
    name = kept[1] if kept else case.names.computed.get(reuse.site) or _target(statement)
    what = f"`{name}`" if name else "a tensor"
    related: list[Remark] = [("computed here", reuse.site)] * (case.statement(reuse.site) != location)
    related += [("used again here", reuse.used_at), case.origin(victims)]
    if one is not None:
        related.append(("this backward pass " + ("fails" if crashed else "goes through the old graph"), one.site))
    if one is not None and one.carried & {reuse} and not (kept and kept[2]):
        stored = None if kept or call is None else _later_store(case, call)
        if not kept and (carrier := _carrier(case, reuse, one)):
            stored, what = case.syntax.of_statement(carrier), f"`{_target(case.syntax.statement(carrier))}`"
        case.report(
            "GRD203",
            "error",
            victims,
            stored or location,
            f"{what} is carried into the next step with its graph, so "
            + (
                "backward runs into the freed graph of an earlier step"
                if crashed
                else f"{who} gets gradients of old steps"
            ),
            label="kept here with its graph",
            related=[("computed here", stored and location), *related],
            observed=observed,
        )
        return
    if reuse.anchor and reuse.cloned:
        message = f"{what} still has a graph, so its gradient cancels that of {who}, with which it is compared"
        help = "make the snapshot with `.detach().clone()`"
    else:
        outcome = "the second backward pass finds its graph freed" if crashed else "never sees an update"
        message, help = f"{what} is computed from {who} once, and {outcome}", ""
    case.report(
        "GRD201" if kept else "GRD202",
        "note" if one is None and reuse.scalar else "error",
        victims,
        location,
        message,
        label="computed only once",
        related=related,
        observed=observed,
        help=help,
        status="stale",
    )


def _kept_on_module(case: Case, site: CallSite) -> tuple[Location, str, bool] | None:
    """The statement that stores the tensor in an attribute, the attribute, and whether it is a memo."""
    for call in site.calls:
        node, scope = case.syntax.statement(call), case.syntax.scope(call)
        if node is None or scope is None or isinstance(scope, ast.Module):
            continue
        if any("cache" in callee(decorator) for decorator in scope.decorator_list):
            return case.syntax.of_node(call.filename, node), scope.name, True
        names = {ast.unparse(container(target)) for target in targets(node)}
        later = [
            n for n in within(scope) if isinstance(n, ast.stmt) and n.lineno > node.lineno and not hasattr(n, "body")
        ]
        for store in (node, *(n for n in later if reads(n, names))):
            if stored := attributes_stored(store):
                is_memo = any(isinstance(target, ast.Subscript) for target in targets(store))
                guarded = isinstance(case.syntax.file(call.filename).parents.get(store), ast.If)
                return case.syntax.of_node(call.filename, store), f"self.{stored[0]}", is_memo and guarded
        if names and not any(isinstance(n, ast.Return) for n in later):
            return None
    return None


def shared_frame(made: CallSite, used: CallSite | None) -> UserCall | None:
    """The call behind `made` in the innermost function that also leads to `used`."""
    shared = made.calls[-1] if made.calls else None
    for call, other in zip(reversed(made.calls), reversed(used.calls if used else ()), strict=False):
        if call.code is not other.code:
            break
        shared = call
        if call is not other:
            break
    return shared


def _carrier(case: Case, reuse: ReuseSite, one: PassEntry) -> UserCall | None:
    """`baseline = 0.9 * baseline + 0.1 * value` after the backward pass: its result is what the next step uses."""
    if reuse.used_at is None or reuse.used_at is reuse.site:
        return None
    use, backward = shared_frame(reuse.used_at, one.site), shared_frame(one.site, reuse.used_at)
    if use is None or backward is None or use.code is not backward.code or use.span[0] <= backward.span[1]:
        return None
    return use if _target(case.syntax.statement(use)) else None


def _later_store(case: Case, call: UserCall) -> Location | None:
    """`bank.append(z)` after `z = ...`, unless the statement feeds itself, as a recurrence does."""
    node, scope = case.syntax.statement(call), case.syntax.scope(call)
    names = {ast.unparse(target) for target in targets(node)}
    if node is None or scope is None or isinstance(node, ast.AugAssign) or reads(node, names):
        return None
    for other in within(scope):
        match other:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append" | "appendleft" | "extend"), args=[value])):
                pass
            case ast.Assign(value=value):
                pass
            case _:
                continue
        plain = value.elts if isinstance(value, ast.Tuple) else [value]
        if other.lineno > node.lineno and any(isinstance(v, ast.Name) and v.id in names for v in plain):
            return case.syntax.of_node(call.filename, other)
    return None


def _target(statement: ast.stmt | None) -> str:
    found = targets(statement)
    return ast.unparse(container(found[0])) if len(found) == 1 else ""
