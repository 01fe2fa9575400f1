"""The causes of autograd's own errors."""

from __future__ import annotations

import re
import traceback

from gradlint.observe.code.frames import CallSite
from gradlint.observe.ledger import PassEntry
from gradlint.observe.values import TracedValue, union
from gradlint.observe.verdicts import dropped, frozen, stale, starved, unapplied
from gradlint.observe.verdicts.case import Case, Failure, Refusal, Remark
from gradlint.observe.verdicts.cuts import blame_starved, suspicion

_CHANGED = re.compile(r"\[\S+ \[([\d, ]*)\]\].*? is at version (\d+); expected version (\d+)", re.DOTALL)


def explain(case: Case, error: BaseException, failure: Failure | None, refusal: Refusal | None) -> bool:
    text = "\n".join(str(link) for link in _chain(error) if isinstance(link, RuntimeError | ValueError))
    if failure is not None and failure.message in text:
        if "a second time" in text:
            _second_backward(case, failure.record)
        elif "inplace operation" in text:
            _changed_in_place(case, failure)
        elif "does not require grad" in text or "not have been used in the graph" in text:
            _no_graph(case, failure.record)
    elif refusal is not None and "can't optimize a non-leaf" in text:
        _non_leaf(case, refusal)
    elif refusal is not None and "empty parameter list" in text:
        _nothing_to_optimize(case, refusal[0])
    elif "Expected to have finished reduction" in text:
        _unfinished_reduction(case)
    return any(finding.severity == "error" for finding in case.findings)


def follows_from_findings(case: Case, error: BaseException) -> bool:
    """A hand-written update has tripped over a `.grad` of None."""
    if case.tracer.missing_gradient is None or "NoneType" not in str(error):
        return False
    value, site = case.tracer.missing_gradient
    lines = {(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)}
    if not site.calls or not any(
        code is site.calls[0].code and abs(line - site.calls[0].span[0]) < 3 for code, line in lines
    ):
        return False
    if wrapped := case.open(case.where(lambda leaf: leaf.wrapped and not value.is_trainable, value.live)):
        unapplied.non_leaf(case, wrapped, "its .grad is None")
    elif not value.is_trainable and case.open(value.live):
        help = "update the trainable in place under torch.no_grad(), as in `w -= lr * w.grad`"
        _computed(case, value, "the code reads `.grad` of", ("its .grad is None", site), help)
    elif value.is_trainable and case.passes:
        blame_starved(case, case.open(value.live), dict(case.ledger.reached), "starves", case.passes[-1].site)
    names = set(case.victims(value.live))
    return any(finding.severity == "error" and names & set(finding.victims) for finding in case.findings)


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def _second_backward(case: Case, one: PassEntry) -> None:
    observed = "backward went through a graph that an earlier pass had freed"
    wrapped = case.where(lambda leaf: leaf.wrapped, union(reuse.live for reuse in one.repeated))
    # A move saves nothing for backward, so it is to blame only when nothing else is old.
    if wrapped and all(reuse.live & wrapped for reuse in one.repeated):
        unapplied.non_leaf(case, wrapped, observed)
        return
    old = [reuse for reuse in one.live_reuses if reuse in one.repeated or reuse in one.carried]
    if old:
        reuse = min(old, key=lambda reuse: (bool(reuse.live & wrapped), reuse.cloned, reuse.site.order))
        stale.blame(case, reuse, reuse.live, one, observed, crashed=True)
        return
    earlier = next(
        (p for p in reversed(case.passes) if p is not one and not p.retains and p.root.live & one.root.live), None
    )
    if earlier is None:
        return
    shared = min(one.live_reuses, key=lambda reuse: -reuse.site.order, default=None)
    victims = (shared.live if shared else one.root.live) & earlier.root.live
    # The generator's output, say, that the critic's loss should have had detached.
    entry = shared.first_use if shared and earlier.intended and not victims & earlier.intended else None
    call = entry and stale.shared_frame(entry, earlier.site)
    if earlier.kind == "grad":
        help = "pass `create_graph=True` if the gradient is part of the loss; otherwise run the forward pass again"
    else:
        help = "detach what the first loss should not train, or add the losses and call backward once"
    case.report(
        "GRD307" if earlier.kind == "grad" else "GRD203",
        "error",
        victims,
        case.syntax.of_call(call) if call else earlier.site,
        f"two backward passes share the graph of {case.subject(victims)}, and the first one frees it",
        label="this takes the graph into the first loss" if call else "this frees the graph",
        related=[
            ("the shared part", shared.site if shared else None),
            ("the first pass", earlier.site),
            ("this one fails", one.site),
        ],
        observed=observed,
        help=help,
    )


def _changed_in_place(case: Case, failure: Failure) -> None:
    one, found = failure.record, _CHANGED.search(failure.message)
    if found is None:
        return
    shape, version, expected = tuple(map(int, re.findall(r"\d+", found[1]))), int(found[2]), int(found[3])
    observed = f"backward found a saved tensor of shape {list(shape)} changed"
    outdated = union(one.live_reuses.values())
    is_weight = any(sorted(leaf.shape) == sorted(shape) for leaf in case.each(outdated))
    since = min((serial for serial in failure.overwritten.values() if serial <= one.root.serial), default=0)
    writes = [write for write in list(case.tracer.writes.in_place.values()) if write.serial > since]
    old = [reuse for reuse, mask in one.live_reuses.items() if mask and (reuse in one.repeated or reuse in one.carried)]
    victims = one.root.live & case.ledger.held or one.root.live
    if old and (is_weight or not writes):
        reuse = min(old, key=lambda reuse: reuse.site.order)
        stale.blame(case, reuse, one.live_reuses[reuse], one, observed, crashed=True)
    elif outdated and (is_weight or not writes) and (record := case.holder(outdated & case.ledger.stepped)):
        victims = victims & ~outdated or victims
        case.report(
            "GRD311",
            "error",
            victims,
            record.stepped_at,
            f"the backward pass for {case.subject(victims)} fails: this step changes {case.subject(outdated)} "
            "after the forward pass that used the old values",
            label="the weights change here",
            related=[
                *(("computed before the step", reuse.site) for reuse in list(one.live_reuses)[:2]),
                ("this fails", one.site),
            ],
            observed=observed,
            help="run the forward pass again after the step, or take every step after the last backward pass",
        )
    elif writes:
        write = max(
            writes,
            key=lambda w: (
                expected < w.version <= version,
                w.overwrote in failure.overwritten,
                shape in w.shapes or shape[::-1] in w.shapes,
                -w.version,
                w.serial,
            ),
        )
        case.report(
            "GRD311",
            "error",
            victims,
            case.statement(write.site),
            f"the backward pass for {case.subject(victims)} fails: this overwrites a tensor that it needs",
            label="changed in place here",
            related=[("this fails", one.site)],
            observed=observed,
            help="use the out-of-place form, such as `x = x + y` for `x += y`, or write to a clone",
        )


def _no_graph(case: Case, one: PassEntry) -> None:
    root, ledger = one.root, case.ledger
    asked = one.wanted & ~root.live if one.wanted != -1 else 0
    behind = union(root.cuts.values())
    victims = asked & behind or behind & (case.meant | ledger.held) or behind
    if cuts := {cut: root.cuts[cut] for cut in root.last if root.cuts[cut] & victims} or root.cuts:
        first = min(cuts, key=suspicion)
        blame_starved(case, victims & cuts[first] or cuts[first], cuts, "crash", one.site)
        case.claimed |= victims
        return
    trainable = case.where(lambda leaf: leaf.requires_grad and leaf.uses, asked or ledger.held or -1)
    dropped.explain(case, trainable, crashed=True)
    starved.blame_unseen_return(case, case.open(trainable), crashed=True)
    if case.findings:
        return
    frozen.meant_to_train(case)
    used = case.where(lambda leaf: not leaf.requires_grad and leaf.uses and leaf.frozen_at, asked or -1)
    if not case.findings and (victims := used & ledger.held or used):
        latest = max(case.each(victims), key=lambda leaf: leaf.frozen_when)
        same = case.where(lambda leaf: case.at(leaf.frozen_at) == case.at(latest.frozen_at), victims)
        frozen.blame(case, same, "error", "the loss depends on nothing that requires grad", [("this fails", one.site)])


def _non_leaf(case: Case, refusal: Refusal) -> None:
    site, values = refusal
    for value in values:
        if case.open(value.live) and case.where(lambda leaf: leaf.uses == 1, value.live) == value.live:
            unapplied.non_leaf(case, value.live, "the optimizer refused it", site)
        elif case.open(value.live):
            help = "give it the trainable itself, or start a new one with `.detach().clone().requires_grad_()`"
            _computed(case, value, "the optimizer is given", ("the optimizer refuses it", site), help)


def _computed(case: Case, value: TracedValue, what: str, failure: Remark, help: str) -> None:
    case.report(
        "GRD401",
        "error",
        value.live,
        value.site,
        f"{what} a tensor that is computed from {case.subject(value.live)}, and is not a leaf",
        label="this gives a computed tensor",
        related=[failure],
        help=help,
        status="not-updated",
    )


def _nothing_to_optimize(case: Case, site: CallSite) -> None:
    for victims in case.grouped(case.where(lambda leaf: leaf.wrapped), lambda leaf: leaf.site):
        unapplied.non_leaf(case, victims, "the optimizer got no parameters", site)
    unapplied.unregistered(case, case.open(case.where(lambda leaf: leaf.hidden and leaf.requires_grad)))


def _unfinished_reduction(case: Case) -> None:
    """DDP waits for a gradient of every parameter that requires one."""
    last = [one for one in case.passes if one.kind == "backward"][-1:]
    if not last:
        return
    families = {leaf.model_id for leaf in case.each(last[0].got)} - {0}
    missing = case.where(
        lambda leaf: leaf.model_id in families and leaf.requires_grad and not leaf.hidden, ~last[0].got
    )
    missing = case.where(lambda leaf: leaf.current, missing)
    blame_starved(case, missing, {c: s for c, s in last[0].root.cuts.items() if s & missing}, "reduction", last[0].site)
    if victims := missing & ~case.claimed:
        who, first = case.subject(victims), case.each(victims)[0]
        case.report(
            "GRD501",
            "error",
            victims,
            first.site,
            f"DistributedDataParallel fails, waiting for a gradient of {who}, which the loss does not use",
            label="made here",
            related=[("used here", first.first_use), (f"does not reach {who}", last[0].site)],
            help="remove or freeze it; if only some steps use it, pass `find_unused_parameters=True`",
            status="no-gradient" if first.uses else "unused",
        )
