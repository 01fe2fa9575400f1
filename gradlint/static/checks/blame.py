"""From a loss to the cut that is to blame, and the words for it."""

from __future__ import annotations

from typing import cast

from gradlint.record.cut_kinds import CutKind
from gradlint.record.finding import Hint
from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, union
from gradlint.static.python.values import Site
from gradlint.static.trace import PassEvent
from gradlint.static.values import CutEvent, Kind, Op, Tensor

WRITES = ("GRD101", "GRD102", "GRD103", "GRD104")
ON_PURPOSE = ("GRD304", "GRD305")  # what people write when they mean to stop gradient
_CLOSE = 7  # lines
_REASONS = {
    "GRD101": "{} copies values and drops their history",
    "GRD102": "{} copies values and drops their history",
    "GRD103": "{} does not carry history into the model",
    "GRD104": "{} makes a new leaf that has no history",
    "GRD301": "{} copies values and drops their history",
    "GRD302": "{} gives a Python number, which has no history",
    "GRD303": "{} gives an array, which has no history",
    "GRD304": "{} drops the history",
    "GRD305": "it is used under {}",
    "GRD306": "{} has no gradient",
    "GRD307": "{} gives gradients that have no history",
    "GRD308": "{} records nothing unless an input requires grad",
    "GRD309": "{} makes a new leaf that has no history",
}
_HELP = {
    "state_dict()": "go over `parameters()` or `named_parameters()`, whose tensors keep their history",
    "sample()": "draw with `rsample()`, or train through `log_prob` of the sample",
    "copy.deepcopy": "keep the changed weights in a dict and call torch.func.functional_call(model, weights, inputs)",
    "dist.all_gather": "use torch.distributed.nn.functional.all_gather, or put this rank's own tensor back in the list",
}


def first_cut(evidence: Evidence, node: Tensor, trainables: int, sink: PassEvent) -> CutEvent | None:
    """The cut between a node and some trainables. Of several, that of the first operand: a prediction, not a target."""
    every = list(evidence.trace.cuts_in(node.cuts))
    cuts = [cut for cut in every if cut.trainables & trainables and not _feeds_a_target(cut, every)]
    # A sample whose `log_prob` is taken trains through that.
    cuts = [cut for cut in cuts if not (cut.source.kind is Kind.DISTRIBUTION and cut.bit & evidence.trace.scored)]
    # A copy may have an optimizer of its own, unless all of them are in sight.
    trained_elsewhere = evidence.trace.escaped | evidence.held if evidence.sees_all_optimizers else -1
    cuts = [cut for cut in cuts if cut.kind is not CutKind.DEEP_COPY or not cut.target & trained_elsewhere]
    since = sink.loops[-1].began if sink.loops else 0

    def rank(cut: CutEvent) -> tuple[bool, ...]:
        # A copy of a model is harmless until something is written into it.
        return not cut.proven, cut.in_init, cut.kind is CutKind.DEEP_COPY, cut.time < since

    best = min(map(rank, cuts), default=())
    wanted = union(cut.bit for cut in cuts if rank(cut) == best)
    # A cut further up, which a live path goes round, is not to blame.
    while parent := next((each for each in node.parents if each.cuts & wanted and not each.live & trainables), None):
        node = parent
    own = node.cuts & wanted & ~union(parent.cuts for parent in node.parents)
    return max(evidence.trace.cuts_in(own or node.cuts & wanted), key=_directness, default=None)


def _directness(cut: CutEvent) -> tuple[bool, int]:
    """Of the cuts that a written weight carries, the first write."""
    return (True, -cut.time) if cut.rule in WRITES else (False, cut.time)


def _with_its_region(cut: CutEvent) -> Site:
    """From the `no_grad` to the statement, where they are close: either one is the place to edit."""
    site, region = cut.site, cut.region
    if region is None or region.file is not site.file or region.start > site.start:
        return site
    close = site.file.source.text.count("\n", region.start, site.end) < _CLOSE
    return Site(site.file, region.start, site.end) if close else site


def _feeds_a_target(write: CutEvent, cuts: list[CutEvent]) -> bool:
    """Whether it fills a model that is then used without gradient on purpose, as a moving average is."""
    later = [cut for cut in cuts if cut.time > write.time] if write.target else []
    return any(cut.rule in ON_PURPOSE and cut.trainables & write.target for cut in later)


def blame(evidence: Evidence, cut: CutEvent, victims: int, sink: PassEvent, term: Tensor | None = None) -> Diagnosis:
    """The victims get no gradient at all or, with a `term`, none from that."""
    trace = evidence.trace
    who = names.phrase(trace, victims)
    reason = _REASONS[cut.rule].format(cut.how)
    related: list[tuple[str, Site | None]] = evidence.origins(victims)
    if cut.rule != "GRD305":
        computed = (
            each for each in (cut.source, *cut.source.parents) if each.live & victims and each.op != Op.TRAINABLE
        )
        sources = (each.site for each in computed if each.site is not None and not _inside(each.site, cut.statement))
        related.append((f"depends on {who}", next(sources, None)))
    site = _with_its_region(cut)
    related.append(("gradient is switched off here", cut.region if site is cut.site else None))
    if term is None or term is sink.loss or (sink.certain and not victims & evidence.fed):
        fate = ("never receives a gradient", "never receive a gradient")
        if victims & evidence.fed:
            fate = ("gets no gradient from this loss", "get no gradient from this loss")
        message = f"{names.phrase(trace, victims, *fate)}: {reason}"
        related.append((f"does not reach {who}", sink.site))
    else:
        message = f"a term of the loss gives {who} no gradient: {reason}"
        related += [("this term is a constant", term.site)] if term.site and not _inside(cut.site, term.site) else []
        related.append(("only the other terms are trained on", sink.site))
    forced = [each for each in trace.forced if each.cuts & cut.bit and each.live & sink.loss.live]
    related += [("this hides the cut from autograd", each.site) for each in forced[:1]]
    return Diagnosis(
        cut.rule,
        site,
        message,
        "the graph is cut here",
        victims,
        related,
        _HELP.get(cut.how, ""),
        hints=cast("frozenset[Hint]", cut.hints),
        stand_ins=cut.target | _new_leaves(evidence, cut),
        yields=term is None,
        about_victims=term is None,
    )


def _new_leaves(evidence: Evidence, cut: CutEvent) -> int:
    made_here = union(each.bit for each in evidence.trace.cuts if each.site == cut.site)
    return evidence.where(lambda trainable: trainable.tensor.cuts & made_here)


def _inside(inner: Site, outer: Site) -> bool:
    return inner.file is outer.file and outer.start <= inner.start and inner.end <= outer.end
