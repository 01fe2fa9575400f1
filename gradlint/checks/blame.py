"""From a loss to the cut that is to blame, and the words for it."""

from __future__ import annotations

from typing import cast

from gradlint.checks import names
from gradlint.checks.diagnosis import Diagnosis
from gradlint.checks.evidence import Evidence, union
from gradlint.finding import Hint
from gradlint.flow.trace import Sink
from gradlint.flow.values import DEEPCOPY, Cut, Site, Tensor

WRITES = ("GRD101", "GRD102", "GRD103", "GRD104")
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
    "sample()": "draw with `rsample()`, or train through `log_prob` of the sample",
    DEEPCOPY: "keep the changed weights in a dict and call torch.func.functional_call(model, weights, inputs)",
    "dist.all_gather": "use torch.distributed.nn.functional.all_gather, or put this rank's own tensor back in the list",
}


def first_cut(evidence: Evidence, node: Tensor, leaves: int) -> Cut | None:
    """The cut between a node and some trainables. Of several, that of the first operand: a prediction, not a target."""
    cuts = [cut for cut in evidence.trace.cuts_in(node.cuts) if cut.leaves & leaves]
    # A copy of a model is harmless until something is written into it.
    wanted = union(cut.bit for cut in [cut for cut in cuts if cut.how != DEEPCOPY] or cuts)
    while (parent := next((each for each in node.parents if each.cuts & wanted), None)) is not None:
        node = parent
    return next(evidence.trace.cuts_in(node.cuts & wanted), None)


def blame(evidence: Evidence, cut: Cut, victims: int, sink: Sink, term: Tensor | None = None) -> Diagnosis:
    """The victims get no gradient at all or, with a `term`, none from that."""
    trace = evidence.trace
    who = names.phrase(trace, victims)
    reason = _REASONS[cut.rule].format(cut.how)
    related: list[tuple[str, Site | None]] = evidence.origins(victims)
    if cut.source.op != "leaf" and cut.rule != "GRD305":
        source = next((each for each in (cut.source, *cut.source.parents) if each.live & victims), cut.source)
        outside = source.site is not None and not _inside(source.site, cut.site) and source.op != "leaf"
        related += [(f"depends on {who}", source.site)] if outside else []
    related.append(("gradient is switched off here", cut.region))
    if term is None or term is sink.loss:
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
        cut.site,
        message,
        "the graph is cut here",
        victims,
        related,
        _HELP.get(cut.how, ""),
        hints=cast("frozenset[Hint]", cut.hints),
        stand_ins=cut.target | union(each.live for each in forced) | _new_leaves(evidence, cut),
        yields=False,
        about_victims=term is None,
    )


def _new_leaves(evidence: Evidence, cut: Cut) -> int:
    return evidence.where(lambda leaf: leaf.copied and leaf.tensor.cuts & cut.bit)


def _inside(inner: Site, outer: Site) -> bool:
    return inner.file is outer.file and outer.start <= inner.start and inner.end <= outer.end
