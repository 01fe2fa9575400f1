"""`gradlint probe --graph`, read back from the picture that Graphviz drew."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from gradlint.picture.collapse import MOST_BOXES
from gradlint.picture.drawing import GREY, RED

pytestmark = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")

RNN = """\
import torch
from torch import nn

embed, cell, head = nn.Linear(2, 4), nn.RNNCell(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*embed.parameters(), *cell.parameters(), *head.parameters()], lr=0.1)
for step in range(2):
    state = None
    for x in torch.randn(250, 3, 2):
        with torch.no_grad():
            features = embed(x)
        state = cell(features, state)
    optimizer.zero_grad()
    head(state).square().mean().backward()
    optimizer.step()
"""
GAN = """\
import torch
from torch import nn

maker, critic = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Linear(2, 1, bias=False)
makes, judges = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (maker, critic))
for step in range(3):
    fake = maker(torch.randn(8, 2))
    judges.zero_grad()
    (critic(fake.detach()).mean() - critic(torch.randn(8, 2)).mean()).backward()
    judges.step()
    makes.zero_grad()
    (-critic(fake).mean()).backward()
    makes.step()
"""


def picture(folder, script):
    """The exit status, each box's text and fill, and each dashed edge's colour and text."""
    (folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "gradlint", "probe", "--graph", "graph.svg", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert "The graph is in graph.svg" in done.stdout, done.stdout + done.stderr
    boxes, dashed = [], []
    for group in ElementTree.parse(folder / "graph.svg").iterfind(".//{*}g"):
        text = " ".join(" ".join(line.text for line in group.iterfind("{*}text")).split())
        if group.get("class") == "node" and text:
            boxes.append((text, group.find("{*}polygon").get("fill")))
        elif group.get("class") == "edge" and (line := group.find("{*}path")).get("stroke-dasharray"):
            dashed.append((line.get("stroke"), text))
    return done.returncode, boxes, dashed


def test_a_long_rnn_collapses_and_shows_its_cut(tmp_path):
    status, boxes, dashed = picture(tmp_path, RNN)
    assert status == 1
    assert len(boxes) <= MOST_BOXES and any("TanhBackward0 x250" in text for text, _ in boxes)
    assert {text for text, fill in boxes if fill == RED} == {
        "embed.weight (4, 2) no gradient, train.py:10",
        "embed.bias (4) no gradient, train.py:10",
    }
    assert ("cell.weight_hh (4, 4)", "lightblue") in boxes
    # One edge from each starved tensor, and one onward from where they meet.
    assert sorted(dashed) == [(RED, ""), (RED, ""), (RED, "GRD305 no_grad train.py:10")]


def test_two_losses_share_one_picture(tmp_path):
    status, boxes, dashed = picture(tmp_path, GAN)
    texts = [text for text, _ in boxes]
    assert status == 0
    assert [texts.count(text) for text in ("loss train.py:9", "loss train.py:12", "TanhBackward0")] == [1, 1, 1]
    assert dashed == [(GREY, ".detach() train.py:9")]
