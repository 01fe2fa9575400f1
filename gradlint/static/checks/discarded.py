"""GRD310 and GRD103: a part of the loss, or a new weight, is computed and then dropped."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.finding import Hint
from gradlint.static.checks import names
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, union
from gradlint.static.values import OUTSIDE, Stage


def discarded_results(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.trace
    for tensor, site, function in trace.dropped:
        victims = tensor.live & ~OUTSIDE
        if function is not None:
            message = f"the result of `{function}.apply` is dropped, so its backward never runs"
        elif tensor.stage and any(sink.time > tensor.born and sink.feeds & victims for sink in evidence.passes):
            message = "this sum is dropped, so the term that it adds never reaches the loss"
        else:
            continue
        yield Diagnosis("GRD310", site, message, "nothing keeps the result", victims, yields=False, about_victims=False)


def lost_writes(evidence: Evidence) -> Iterator[Diagnosis]:
    message = "state_dict() gives a new dict, so this assignment does not change the model"
    help = "write into the tensor with `.copy_(value)`, or keep the dict and pass it to `load_state_dict`"
    for site in evidence.trace.lost_writes:
        label, hints = "the model never sees this", frozenset[Hint]({"no-effect"})
        yield Diagnosis("GRD103", site, message, label, 0, (), help, hints=hints, yields=False, about_victims=False)


def forgotten_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    """Nothing at all is done with a loss, and its model has no other."""
    logged = union(cut.trainables for cut in evidence.trace.cuts if cut.source.stage is Stage.LOSS)
    return _left_out(evidence, ~logged)


def logged_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    """A loss that is only logged is a metric, unless its model has no other, and no cut explains that."""
    return _left_out(evidence, -1)


def _left_out(evidence: Evidence, among: int) -> Iterator[Diagnosis]:
    hungry = evidence.held & ~evidence.fed & ~evidence.excused & among
    for loss in evidence.trace.losses if hungry and evidence.sees_all_optimizers else ():
        sink = next((s for s in evidence.backwards if s.loops and s.loops[-1].began < loss.born < s.time), None)
        victims = loss.live & hungry
        if sink is not None and victims and loss.site is not None and loss not in evidence.in_losses:
            who = names.phrase(evidence.trace, victims, "never receives", "never receive")
            message = f"{who} a gradient: this loss is computed, but no backward pass gets it"
            related = [*evidence.origins(victims), ("leaves that term out", sink.site)]
            yield Diagnosis("GRD310", loss.site, message, "never added to the loss", victims, related)


def replaced_terms(evidence: Evidence) -> Iterator[Diagnosis]:
    """`loss = ...` where `loss += ...` was meant."""
    for old, site in evidence.trace.unread:
        later = next((s for s in evidence.backwards if s.time > old.born and s.feeds & old.live), None)
        if later is not None and old not in evidence.in_losses and old.stores[-1].site != site:
            victims, name = old.live & ~OUTSIDE, old.stores[-1].name
            message = f"this replaces `{name}` before anything has used it, so the earlier term is lost"
            related = [("the term that is lost", old.stores[-1].site), ("leaves that term out", later.site)]
            help = f"add the terms up: `{name} = {name} + ...`"
            yield Diagnosis("GRD310", site, message, "replaced", victims, related, help, about_victims=False)
