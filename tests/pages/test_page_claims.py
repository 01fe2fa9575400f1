"""What the pages say beyond their two examples: the other spellings of a mistake, and the idioms that are fine."""

import contextlib
import runpy

import pytest
import torch

import gradlint

pytestmark = pytest.mark.filterwarnings("ignore")

SCRIPT = """\
import copy
import math

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

x, y = torch.randn(16, 4), torch.randn(16, 1)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
{before}
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.05)
for step in range(5):
    optimizer.zero_grad()
    h = encoder(x)
    {middle}
    loss = (head(h) - y).square().mean()
    {late}
    loss.backward()
    optimizer.step()
    {after}
"""
SPARE = "spare = nn.Linear(4, 4).requires_grad_(False)"
TEACHER = "teacher = copy.deepcopy(encoder)"
TAUGHT = "with torch.no_grad(): target = teacher(x)\nloss = loss + (h - target).square().mean()"

MISTAKES = [
    ("GRD101", {"before": SPARE, "middle": "spare.bias.data[:] = h.mean(0)\nh = spare(x)"}),
    ("GRD101", {"before": SPARE, "middle": "spare.bias.data.add_(h.mean(0))\nh = spare(x)"}),
    ("GRD101", {"before": SPARE, "middle": "with torch.no_grad(): spare.bias.copy_(h[0])\nh = spare(x)"}),
    ("GRD103", {"before": SPARE, "middle": "spare.state_dict()['bias'] = h.mean(0)\nh = spare(x)"}),
    ("GRD104", {"middle": "h = Variable(h)"}),
    ("GRD104", {"middle": "h = copy.deepcopy(encoder)(x)"}),
    ("GRD203", {"before": "mean = torch.zeros(4)", "middle": "mean = 0.9 * mean + 0.1 * h.mean(0)\nh = h - mean"}),
    ("GRD301", {"middle": "h = torch.tensor(h)"}),
    ("GRD301", {"middle": "h = x.new_tensor(h)"}),
    ("GRD301", {"late": "loss = loss + torch.Tensor([h.mean(), h.std()]).sum()"}),
    ("GRD301", {"late": "loss = loss + torch.FloatTensor([h.mean(), h.std()]).sum()"}),
    ("GRD301", {"late": "loss = loss + torch.as_tensor([h.mean(), h.std()]).sum()"}),
    ("GRD302", {"late": "loss = loss + float(h.std())"}),
    ("GRD302", {"late": "loss = loss + math.log(h.std())"}),
    ("GRD302", {"late": "loss = loss + sum(h.std(0).tolist())"}),
    ("GRD304", {"middle": "h = h.data"}),
    ("GRD304", {"late": "loss = loss + h.detach().square().mean()"}),
    ("GRD305", {"middle": "with torch.inference_mode(): g = encoder(x)\nh = g.clone()"}),
    ("GRD305", {"before": "@torch.no_grad()\ndef embed(x): return encoder(x)", "middle": "h = embed(x)"}),
    ("GRD306", {"middle": "h = h.long().float()"}),
    ("GRD306", {"middle": "h = (h > 0).float()"}),
    ("GRD306", {"middle": "h = h.round()"}),
    ("GRD306", {"middle": "h = h.sign()"}),
    ("GRD306", {"middle": "h = torch.distributions.Normal(h, 1).sample()"}),
    ("GRD310", {"late": "loss.add(h.square().mean())"}),
    ("GRD311", {"middle": "h = h.exp()\nh[0] = 0"}),
    ("GRD311", {"middle": "h = h.tanh()\nh.mul_(2)"}),
]
IDIOMS = {
    "initialisation": {"before": "head.weight.data = encoder.weight[:1] * 0.5"},
    "clamping": {"after": "head.weight.data = head.weight.clamp(-1, 1)"},
    "moving average": {"before": TEACHER, "late": TAUGHT, "after": "teacher.bias.data.lerp_(encoder.bias, 0.1)"},
    "hand-written update": {
        "before": "gain = torch.ones(4, requires_grad=True)",
        "middle": "h = h * gain",
        "after": "gain.data -= 0.1 * gain.grad\ngain.grad = None",
    },
    "restoring weights": {
        "middle": "saved = parameters_to_vector(head.parameters())",
        "after": "if step == 2: vector_to_parameters(saved, head.parameters())",
    },
    "target network": {"before": TEACHER, "late": TAUGHT, "after": "teacher.load_state_dict(encoder.state_dict())"},
    "new parameter from old": {"before": "head.bias = nn.Parameter(encoder.bias[:1] * 2)"},
    "view": {"before": "tied = encoder.weight.t()", "middle": "h = h @ tied"},
    "snapshot": {"before": "start = head.bias.detach().clone()", "late": "loss = loss + (head.bias - start).norm()"},
    "through time": {"middle": "for _ in range(3): h = encoder(h).tanh()"},
    "start of a sum": {"late": "loss = torch.tensor(0.0) + loss"},
    "logged": {"before": "seen = []", "late": "seen += [loss.item(), torch.tensor([loss]), h.detach().numpy()]"},
    "weighing a live term": {"late": "loss = loss + h.std() / (1 + h.std().item())"},
    "indices from NumPy": {"middle": "h = h[np.argsort(h.detach().numpy()[:, 0])]"},
    "straight-through": {"middle": "h = h + (h.round() - h).detach()"},
    "frozen encoder": {"before": "encoder.requires_grad_(False)", "middle": "h = h.detach()"},
    "mask": {"middle": "h = h * (h > 0).float()"},
    "policy gradient": {
        "middle": "policy = torch.distributions.Normal(h, 1)\nh = policy.sample()",
        "late": "loss = loss + loss.detach() * policy.log_prob(h).mean()",
    },
    "adversarial example": {
        "middle": "z = x.clone().requires_grad_()\n(push,) = torch.autograd.grad(encoder(z).square().sum(), z)\n"
        "h = encoder(x + 0.1 * push.sign())"
    },
    "checkpoint after a trainable": {"middle": "h = checkpoint(encoder, h, use_reentrant=True)"},
    "harmless writes": {"middle": "h = nn.ReLU(inplace=True)(h)", "late": "loss += h.mean()"},
    "cast in the forward pass": {"middle": "h = (h.double() * encoder.bias.double()).float()"},
    "starts at zero": {"before": "nn.init.zeros_(head.weight)"},
}


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """The rules that `check` reports, and those that a watch of the run does."""
    monkeypatch.chdir(tmp_path)

    def findings(before="", crashes=False, **in_loop):
        lines = {slot: in_loop.get(slot, "").replace("\n", "\n    ") for slot in ("middle", "late", "after")}
        path = tmp_path / "train.py"
        path.write_text(SCRIPT.format(before=before, **lines))
        torch.manual_seed(0)
        with contextlib.suppress(*[RuntimeError] * crashes), gradlint.watch() as run:
            runpy.run_path(str(path))
        assert run.report.failure is None
        return [[finding.rule for finding in report.findings] for report in (gradlint.check(path), run.report)]

    return findings


@pytest.mark.parametrize(("code", "parts"), MISTAKES, ids=[f"{code}-{[*p.values()][-1]}" for code, p in MISTAKES])
def test_other_spellings_are_found(findings, code, parts):
    checked, watched = findings(**parts, crashes=code in ("GRD203", "GRD311"))
    assert watched == [code]
    assert checked == [code]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_what_is_intended_is_not_reported(findings, idiom):
    assert findings(**IDIOMS[idiom]) == [[], []]
