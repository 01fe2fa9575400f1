"""Cuts that harm a trainable which still gets some gradient."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradlint.observe.code.syntax import callee
from gradlint.observe.ledger import PassEntry
from gradlint.observe.terms import identities, terms_of
from gradlint.observe.values import ONLY_TRAINABLES, CutSite, TracedValue, union
from gradlint.observe.verdicts.case import Case
from gradlint.observe.verdicts.cuts import blame, cause_of, is_explicit, suspicion


@dataclass
class _Dead:
    passes: list[PassEntry] = field(default_factory=list)
    victims: int = 0
    misled: int = 0  # what the term trains instead
    others: set[CutSite] = field(default_factory=set)


def dead(case: Case) -> None:
    """A term of a loss that depends on a trainable, and trains nothing."""
    found: dict[CutSite, _Dead] = {}
    leftovers: set[CutSite] = set()
    targets: set[CutSite] = set()
    for one in case.passes:
        intended = case.intended(one) & case.meant & one.wanted
        useful = _useful(case, one)
        alive = union(term.site.bit for term in terms_of(one.root) if term.live and term.site)
        for term in terms_of(one.root) if one.scalar else ():
            cuts = [cut for cut in term.last if term.cuts[cut] & intended]
            if term.live & useful:
                targets.update(cuts)
                continue
            old = one.old_cuts if one.root.live & useful else set()
            leftovers.update(old.intersection(cuts))
            cuts = [cut for cut in cuts if cut not in old and not _is_bookkeeping(cut, term)]
            cuts = [
                cut for cut in cuts if not cut.scored and term.cuts[cut] & intended & ~_served(case, cut, term, one)
            ]
            # `loss - (loss - cap).detach()` changes the value of a live term, and is no term itself.
            targets.update(cut for cut in cuts if cut.scalars & alive)
            if cuts:
                cut = min(cuts, key=suspicion)
                entry = found.setdefault(cut, _Dead())
                entry.passes += [one] * (one not in entry.passes)
                entry.victims |= union(term.cuts[other] for other in cuts if other.group == cut.group) & intended
                entry.misled |= term.live
                entry.others.update(cuts)
    blamed = {cause_of(case, cut) for cut in case.blamed_cuts}
    for cut, entry in found.items():
        if cut in leftovers or cause_of(case, cut) in blamed or entry.others & case.blamed_cuts:
            case.claimed |= entry.misled * (cut not in leftovers)
            continue
        victims = case.open(entry.victims) or (entry.victims & ~case.allowed) * bool(entry.victims & case.fed)
        if not victims or (cut in targets and is_explicit(cut)):
            continue  # the constant half of a divergence from a target, such as the entropy of a teacher
        if entry.misled and is_explicit(cut) and not entry.misled & (case.ledger.held | _stand_ins(case, entry.misled)):
            continue  # a probe on detached features, whose fault is to be in no optimizer
        count = len(entry.passes)
        blame(
            case,
            cut,
            victims,
            "term",
            backward=entry.passes[-1].site,
            others=entry.others,
            observed=f"the term was {'of no use' if entry.misled else 'a constant'} in {count} backward pass"
            + "es" * (count > 1),
        )
        blamed.add(cause_of(case, cut))
        case.claimed |= entry.misled & ~case.updated


def _useful(case: Case, one: PassEntry) -> int:
    """The trainables whose gradients from this pass are, or may yet be, put to use."""
    if one.kind == "grad":
        return -1
    if not one.intended and not case.ledger.hand_updated:
        return ~case.where(lambda leaf: leaf.loaded and not leaf.is_parameter, ~one.applied)
    # The last gradients of a run are still there. Those of the same line's earlier passes show what becomes of them.
    alike = [other for other in case.passes if other.site is one.site] if one.pending else []
    wasted = union(other.got & ~other.pending for other in alike) & ~union(other.applied for other in alike)
    return one.applied | one.pending & case.ledger.held & ~wasted | one.intended | case.ledger.hand_updated


def _served(case: Case, cut: CutSite, term: TracedValue, one: PassEntry) -> int:
    """The trainables that the loss behind `cut` trains in a backward pass of its own."""
    served = 0
    for other in case.passes:
        if other.site is not one.site and _differentiates(other, cut, term):
            by_hand = case.ledger.assigned | case.ledger.hand_updated
            used = _useful(case, other) if other.kind == "backward" else by_hand * (not other.creates_graph)
            served |= (other.applied | other.pending) & used
    return served


def _differentiates(one: PassEntry, cut: CutSite, term: TracedValue) -> bool:
    """Its loss has what `cut` took as a part, or is a part of that, or is its mean."""
    root = one.root
    parts = union(part.site.bit for part in (root, *terms_of(root)) if part.live and part.site)
    if root.site is one.site:  # several losses in one call
        parts = root.scalars
    if cut.scalars & parts or (cut.source and cut.source.bit & root.scalars):
        return True
    return term.loss_like and not set(term.linear_in).isdisjoint(identities(root))


def _stand_ins(case: Case, mask: int) -> int:
    return case.where(lambda leaf: leaf.loaded or case.looks_fixed(leaf), mask)


def _is_bookkeeping(cut: CutSite, term: TracedValue) -> bool:
    """A running average, or a plain copy of weights, is meant to be a constant."""
    if cut.group not in ("write", "rewrap") or cut.second_order:
        return False
    return cut.blends or not (cut.had_graph or term.live)


def weakened(case: Case) -> None:
    """Cuts inside a term that is still alive. Most are meant, so each kind needs evidence of its own."""
    passes = [one for one in case.passes if one.kind == "backward"]
    for cut in sorted({cut for one in passes for cut in one.root.last}, key=suspicion):
        seen = [one for one in passes if cut in one.root.last]
        victims = case.open(union(one.root.cuts[cut] & case.intended(one) for one in seen) & case.meant)
        if not victims or cut in case.blamed_cuts:
            continue
        site, fresh = seen[-1].site, not any(cut in one.old_cuts for one in seen)
        by_hand = victims & case.ledger.assigned or cut.written & case.ledger.read  # the chain rule, done by the code
        if (
            cut.group in ("write", "rewrap")
            and cut.second_order
            and cut.written
            and victims & case.ledger.stepped
            and not by_hand
        ):
            blame(
                case, cut, victims, "second-order", backward=site, observed="the update was made with create_graph=True"
            )
        elif (
            cut.had_graph
            and cut.written & case.ledger.got_gradient
            and fresh
            and len(seen) > 1
            and not cut.blends
            and not by_hand
        ):
            blame(case, cut, victims, "path", backward=site, observed="the weights are written anew for every pass")
        elif (
            cut.group == "gradient"
            and cut.of_input
            and cut.added
            and fresh
            and not cut.deliberate
            and not cut.forced_at
        ):
            blame(case, cut, victims, "path", backward=site, observed="the derivative goes straight into the loss")
        elif cut.group == "sample" and fresh and not (cut.deliberate or cut.scored) and _is_latent(case, cut, seen[-1]):
            blame(case, cut, victims, "path", backward=site, observed="the loss uses the sample, and not its log_prob")
        elif only := victims & _only_penalised(case, cut, passes):
            blame(case, cut, only, "penalty", backward=site, observed=case.in_every_step("only the penalty's gradient"))


def _is_latent(case: Case, cut: CutSite, one: PassEntry) -> bool:
    """The sample goes into a misfit, or into a decoder while its distribution is held to a prior."""
    terms = [term for term in terms_of(one.root) if cut in term.last]
    if any(term.loss_like for term in terms):
        return True
    sites = (site for site in case.lineage.sites if site.live & cut.sources and site.calls)
    decoded = any(term.live & ~cut.sources for term in terms)
    return decoded and any(callee(case.syntax.node(site.calls[0])) == "kl_divergence" for site in sites)


def _only_penalised(case: Case, cut: CutSite, passes: list[PassEntry]) -> int:
    """Cut off from the data, and reached only by a term that is made of trainables alone."""
    terms = [term for one in passes for term in terms_of(one.root)]
    from_data = union(term.live for term in terms if term.ingredients != ONLY_TRAINABLES)
    cut_off = union(term.cuts.get(cut, 0) for term in terms if term.ingredients != ONLY_TRAINABLES)
    return cut_off & ~from_data & ~case.ledger.assigned & ~case.ledger.overwritten & case.ledger.connected
