import json
import subprocess
import sys

import pytest

MODELS = """\
from dataclasses import dataclass

import torch
from torch import nn

@dataclass
class Output:
    shares: torch.Tensor
    extras: dict

class Tagger(nn.Module):
    def __init__(self, vocab, cut=False):
        super().__init__()
        self.cut = cut
        self.words, self.pixels = nn.Embedding(vocab, 8), nn.LazyConv2d(8, 3)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, tokens, image, *, mask):
        context = self.pixels(image).mean((2, 3))[:, None]
        if self.cut:
            context = context.detach()
        hidden = self.words(tokens) + context
        hidden, weights = self.attention(hidden, hidden, hidden, key_padding_mask=mask)
        return Output(self.head(hidden).softmax(-1), {"pooled": self.norm(hidden), "map": weights.detach()})

def build(**options):
    return Tagger(50, **options)
"""
INPUTS = ["--input", "2x6:int", "--input", "2x3x8x8", "--input", "mask=2x6:bool"]


@pytest.fixture
def probe(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)

    def probe(*arguments):
        command = [sys.executable, "-m", "gradlint", "probe", "--output-format", "json", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)

    return probe


def test_a_correct_class_is_quiet(probe):
    done = probe(*INPUTS, "--arg", "vocab=50", "--steps", "3", "--device", "emulate", "models.py:Tagger")
    report = json.loads(done.stdout)
    assert (done.returncode, report["findings"]) == (0, []), done.stderr
    assert (report["probe"]["steps"], report["probe"]["device"]) == (3, "emulated-cuda")
    statuses = {row["name"]: row["status"] for row in report["probe"]["parameters"]}
    assert set(statuses.values()) == {"trains"}
    assert len(statuses) == 11 and "attention.out_proj.bias" in statuses


def test_a_cut_in_a_factorys_model_is_blamed(probe):
    done = probe(*INPUTS, "--arg", "cut=true", "models.py:build")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["rule"], finding["severity"]) == (1, "GRD304", "error")
    assert MODELS.splitlines()[finding["location"]["line"] - 1].strip() == "context = context.detach()"
    assert finding["evidence"] != "static" and all(name.startswith("pixels") for name in finding["victims"])


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (["--input", "2,6"], "sizes joined by `x`"),
        (INPUTS[:2], "Give one --input for each of (tokens, image, mask)"),
        (["--input", "2x6", *INPUTS[2:]], "crashed at models.py:23 with RuntimeError"),
    ],
)
def test_inputs_that_do_not_fit_are_a_failure(probe, inputs, cause):
    done = probe(*inputs, "models.py:build")
    assert done.returncode == 2
    assert cause in done.stderr
