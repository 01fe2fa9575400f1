"""From a real autograd graph to a file, with the verdicts given by hand."""

import graphlib
import random
import re
import shutil
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from gradlint.observe.sketch import GraphRecorder
from gradlint.picture import check_destination, write_picture
from gradlint.picture.collapse import MOST_BOXES, collapse
from gradlint.picture.diagram import Diagram, DrawnCut, LossBox, OperationBox, TrainableBox, behind
from gradlint.record.finding import Finding, Location, Parameter, Probe, Report

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw(file, loss=None, trainables=None, starved="lost", path="train.py"):
    """Gives the report. `starved` lies behind a cut on line 7 of `path`."""
    if loss is None:
        trainables = {"weight": torch.ones(2, requires_grad=True)}
        loss = trainables["weight"].sum()
    recorder = GraphRecorder()
    recorder.record(SimpleNamespace(kind="backward", roots=[loss], trainables=trainables, cuts=[]))
    at = Location(path, 7, 1, 7, 2)
    rows = [Parameter(name, tuple(tensor.shape), "trains") for name, tensor in trainables.items()]
    report = Report(
        (Finding("GRD304", "error", "observed", "", "", at, victims=(starved,)),),
        Probe("cpu", 1, "finished", (*rows, Parameter(starved, (3,), "no-gradient", blamed=at))),
    )
    return write_picture(Path(file), recorder.sketch({}), report)


@needs_dot
@pytest.mark.parametrize(
    "name", ['a" ]; b [label="c', "<b>bold</b>", r"\N \G \l end\\", "&amp; &#65;", "größe[名]", "{a|b}", "a\\"]
)
def test_the_users_text_stays_text(name):
    draw("graph.svg", starved=name, path=f"{name}.py")
    picture = ElementTree.parse("graph.svg")
    lines = [" ".join(text.text.split()) for text in picture.iterfind(".//{*}text")]
    assert name in lines and f"{name}.py:7" in lines
    assert len(picture.findall(".//{*}g[@class='node']")) == 4


@needs_dot
def test_control_characters_are_spelled_out():
    draw("graph.svg", starved="a\x00\x1b[0m\udc80")
    assert r"a\x00\x1b[0m\udc80" in [text.text for text in ElementTree.parse("graph.svg").iterfind(".//{*}text")]


@needs_dot
def test_png():
    assert draw("graph.PNG").probe.notices == ("The graph is in graph.PNG.",)
    assert Path("graph.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_same_graph_gives_the_same_file():
    draw("first.dot")
    draw("second.dot")
    assert Path("first.dot").read_text() == Path("second.dot").read_text()


def test_a_deep_model_collapses_to_patterns():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)) for _ in range(300)))
    trainables = {f"blocks.{name}": parameter for name, parameter in model.named_parameters()}
    draw("graph.dot", model(torch.ones(1, 2)).sum(), trainables)
    source = Path("graph.dot").read_text()
    assert len(set(re.findall(r"^\t(\w+) \[", source, re.MULTILINE))) <= MOST_BOXES + 2
    assert "blocks.*" in source and "lost" in source and "style=dashed" in source


def test_without_graphviz_the_dot_file_is_written_over_nothing_of_the_users(monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("graph.dot").write_text("digraph mine {}")
    for _ in range(2):
        report = draw("graph.svg")
    assert report.failure is None
    assert report.probe.notices[0].startswith("Graphviz is not installed, so the graph is in graph-2.dot")
    assert sorted(path.name for path in Path().iterdir()) == ["graph-2.dot", "graph.dot"]
    assert Path("graph.dot").read_text() == "digraph mine {}"


def test_a_picture_that_cannot_be_written_is_a_failure_beside_the_findings():
    report = draw("missing/graph.dot")
    assert report.errors and report.failure.startswith("could not write missing/graph.dot")


def test_bad_destinations_are_refused_before_the_run(monkeypatch):
    Path("folder.svg").mkdir()
    for name, cause in [("graph.pdf", "must end in"), ("missing/graph.svg", "no folder"), ("folder.svg", "a folder")]:
        with pytest.raises(ValueError, match=cause):
            check_destination(Path(name))
    monkeypatch.setitem(sys.modules, "torchviz", None)
    with pytest.raises(ValueError, match="torchviz"):
        check_destination(Path("graph.svg"))


def test_a_row_of_victims_becomes_one_box():
    victims = [TrainableBox([f"encoder.{index}.w"], (), "starved") for index in range(9)]
    loss = LossBox("loss", (), [])
    small = collapse(Diagram(victims, [], [loss], [DrawnCut("no_grad", True, victims, [loss])]))
    assert [len(leaf.names) for leaf in small.trainables] == [9]
    assert small.cuts[0].inputs == small.trainables


def names_behind(inputs):
    return {name for item in behind(inputs) for name in getattr(item, "names", ())}


@pytest.mark.parametrize("seed", range(20))
def test_collapsing_keeps_what_reaches_the_loss_and_what_does_not(seed):
    chance = random.Random(seed)

    def chain(prefix, health):
        nodes = [TrainableBox([f"{prefix}.{index}.w"], (), health) for index in range(chance.randint(1, 40))]
        for _ in range(200):
            nodes.append(OperationBox(Counter(["Add"]), [nodes[-1], chance.choice(nodes)]))
        return nodes

    live, dead = chain("head", "trains"), chain("encoder", "starved")
    leaves, operations = (
        [one for one in live + dead if isinstance(one, kind)] for kind in (TrainableBox, OperationBox)
    )
    cut = DrawnCut("detach", True, [dead[-1]], [chance.choice(live[-200:])])
    small = collapse(Diagram(leaves, operations, [LossBox("loss", (), [live[-1]])], [cut]))

    assert len(small.trainables) + len(small.operations) < MOST_BOXES
    assert names_behind(small.losses[0].inputs) == names_behind([live[-1]])
    assert names_behind(small.cuts[0].inputs) >= names_behind([dead[-1]])
    assert small.cuts[0].entries[0] in small.operations
    assert sum(one.kinds.total() for one in small.operations) == 400
    graphlib.TopologicalSorter({one: one.inputs for one in small.operations}).prepare()
