"""Both engines write the same record of one script."""

import runpy
import sys

import pytest
from observer.support import line_of, write

from gradlint.observe.observer import Observer
from gradlint.observe.recording import record_of as observed_record
from gradlint.observe.recording.crashes import CrashEvidence
from gradlint.observe.recording.cuts import Cuts
from gradlint.observe.recording.run import ObservedRun
from gradlint.record.cut_kinds import CutKind
from gradlint.source.project import Project
from gradlint.static.entries import EntryPoint
from gradlint.static.recording import record_of as static_record
from gradlint.static.recording.run import TracedRun

SCRIPT = """
body, head, extra = nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False), nn.Linear(4, 1, bias=False)
optimizer = SGD([body.weight, head.weight, extra.weight], lr=0.1)  # built
for step in range(9):
    hidden = body(batch())
    task = head(hidden).square().mean()  # task
    side = extra(hidden.detach()).square().mean()  # side
    size = hidden.square().mean()  # size
    idle = torch.tensor([hidden.max()]).sum()  # idle
    optimizer.zero_grad()
    (task + side + size + idle).backward()  # backward
    optimizer.step()  # step
"""


def read(script):
    project = Project({})
    return static_record(TracedRun(EntryPoint(project.load(str(script)), None).trace(project, thorough=True)))


def run(script):
    observer = Observer()
    observer.start()
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        observer.stop()
    seen = ObservedRun(observer.tracer, observer.syntax, observer.namer, finished=True, causes_known=True)
    return observed_record(seen, Cuts(seen), CrashEvidence())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("engine", [read, run])
def test_each_term_is_kept_with_what_it_reaches_and_what_it_is_cut_from(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script = write(tmp_path, SCRIPT)
    record = engine(script)

    def names(mask):
        return {each.name for each in record.each(mask)}

    backward, [step] = record.passes[-1], record.steps
    terms = {
        term.location.line: (names(term.live), [(path.cut.kind, names(path.sources)) for path in term.paths])
        for term in backward.terms
    }
    assert terms == {
        line_of(script, "# task"): ({"body.weight", "head.weight"}, []),
        line_of(script, "# side"): ({"extra.weight"}, [(CutKind.DETACH, {"body.weight"})]),
        line_of(script, "# size"): ({"body.weight"}, []),
        line_of(script, "# idle"): (set(), [(CutKind.NEW_TENSOR, {"body.weight"})]),
    }
    assert backward.location.line == line_of(script, "# backward")
    assert (step.location.line, step.optimizer.location.line) == (line_of(script, "# step"), line_of(script, "# built"))
    assert (
        names(record.meant)
        == names(record.fed)
        == names(step.updates)
        == {"body.weight", "head.weight", "extra.weight"}
    )
