"""Analysing one file, with all that it imports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from gradlint.record.finding import Finding, Location
from gradlint.source import ir
from gradlint.source.project import LoweredFile, Project
from gradlint.source.text import Unreadable
from gradlint.static.checks import diagnose
from gradlint.static.checks.diagnosis import Diagnosis
from gradlint.static.checks.evidence import Evidence, union
from gradlint.static.entries import EntryPoint, entries
from gradlint.static.python.values import Instance, Site
from gradlint.static.values import TrainableState
from gradlint.workspace.results import Claim, Result


def analyse_root(project: Project, path: str) -> Result:
    project.forget()
    file = project.load(path)
    analysis = _Analysis(project)
    if isinstance(file, Unreadable):
        analysis.claims.append(Claim(file.finding()))
    else:
        analysis.run(file)
    digests = {each: project.digest(each) for each in sorted(project.read)}
    return Result(tuple(analysis.claims), frozenset(analysis.cleared), digests, dict(project.asked))


@dataclass
class _Analysis:
    project: Project
    claims: list[Claim] = field(default_factory=list)
    cleared: set[str] = field(default_factory=set)
    trained: set[ir.Function] = field(default_factory=set)  # what a script ran, with nothing unseen

    def run(self, file: LoweredFile) -> None:
        for entry in entries(file):
            if not entry.is_covered_by(self.trained):
                try:
                    self._entry(entry)
                except Exception as error:  # A fault in the interpreter must cost no more than this one entry.
                    self.claims.append(Claim(_gave_up(entry, error)))

    def _entry(self, entry: EntryPoint) -> None:
        if not entry.trains:
            quick = Evidence(entry.trace(self.project, thorough=False))
            if not quick.backwards and not diagnose(quick):
                return
        evidence = Evidence(entry.trace(self.project, thorough=True))
        trace, found = evidence.trace, diagnose(evidence)
        self.claims += (Claim(each.finding(trace), _doubts(evidence, each)) for each in found)
        if trace.whole_program and evidence.backwards:
            self._clear(evidence, found)
            if trace.complete and not trace.escaped and not evidence.held & evidence.unseen_models:
                self.trained |= trace.executed

    def _clear(self, evidence: Evidence, found: list[Diagnosis]) -> None:
        """A script that trains knows more than the analysis of one class or function can."""
        trace = evidence.trace
        victims = union(each.victims for each in found)
        meant = evidence.held | victims | trace.escaped | evidence.unseen_models
        if evidence.sees_all_optimizers and trace.optimizers:
            matter = {_key(cut.site) for cut in trace.cuts if cut.trainables & meant}
            self.cleared |= {_key(cut.site) for cut in trace.cuts} - matter
        fine = evidence.fed & evidence.held | evidence.where(
            lambda trainable: trainable.updated or not trainable.requires_grad
        )
        self.cleared |= {key for trainable in trace.members(fine & ~victims) for key in accumulate(_makers(trainable))}


def _key(site: Site) -> str:
    """By its end, which is the same for a statement with and without the `no_grad` before it."""
    return f"{site.file.path}:{site.end}"


def _makers(trainable: TrainableState, subject: Instance | None = None) -> Iterator[str]:
    """Where it is made, and where each object around it is. One class may serve several models."""
    part: TrainableState | Instance | None = trainable
    while part is not None and part is not subject and part.site is not None:
        yield f"<{_key(part.site)}"
        part = part.owner and part.owner[0]


def _doubts(evidence: Evidence, diagnosis: Diagnosis) -> tuple[tuple[str, ...], ...]:
    if evidence.trace.whole_program:
        return ()
    made = {
        "".join(_makers(trainable, evidence.trace.subject)) for trainable in evidence.trace.members(diagnosis.victims)
    } - {""}
    here = (_key(diagnosis.site),)
    return (here, tuple(sorted(made))) if made and diagnosis.about_victims else (here,)


def _gave_up(entry: EntryPoint, error: Exception) -> Finding:
    source = entry.file.source
    at = Location(source.path, 1, 1, 1, 1) if entry.node is None else source.locate(entry.node.start, entry.node.end)
    message = f"this code is not checked, through a fault in gradlint: {type(error).__name__}: {error}"
    return Finding("GRD001", "note", "static", message, "report this, with the code if you can", at)
