"""The batch, the loss and the step that gradlint makes, under plain torch."""

import dataclasses
import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gradlint.trial.model_form import build, make_input
from gradlint.trial.model_spec import Input, ModelSpec
from gradlint.trial.training import ModelError, Trial


class Heads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.first, self.second, self.pack = nn.Linear(4, 4), nn.Linear(4, 4), pack

    def forward(self, x):
        return self.pack(self.first(x), self.second(x))


@dataclasses.dataclass
class Output:
    logits: object
    extras: object = None


def step(model, *inputs, steps=1, loss=None):
    trial = Trial(model, loss)
    for _ in range(steps):
        trial.update(trial.forward(*inputs))
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, None, "text", [b], a.argmax(1)),
        lambda a, b: {"a": a, "more": {"b": b.sum()}, "empty": a[:0]},
        lambda a, b: Output(a, Output(b.double())),
        lambda a, b: namedtuple("Pair", "a b")(a, SimpleNamespace(b=b)),
        lambda a, b: torch.distributions.Independent(torch.distributions.Normal(a, b.exp()), 1),
        lambda a, b: torch.complex(a, b).conj(),
        lambda a, b: (a.to_sparse(), b.masked_fill(torch.eye(4).bool(), -torch.inf)),
        lambda a, b: (a.softmax(1), nn.functional.layer_norm(b, [4])),
        lambda a, b: (a, -a, b, -b),
    ],
    ids=["tuple", "dict", "dataclass", "named", "distribution", "complex", "sparse", "normalised", "opposite"],
)
def test_every_output_sends_back_a_gradient(pack):
    for name, gradient in step(Heads(pack), torch.randn(4, 4)).items():
        assert 1e-3 < gradient.norm() < 1e3, name


def test_layers_that_start_at_zero_wake_up():
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4))
    nn.init.zeros_(model[1].weight)
    assert not step(model, torch.randn(4, 4))["0.weight"].any()
    assert step(model, torch.randn(4, 4))["0.weight"].any()


def test_a_huge_gradient_does_not_blow_the_weights_up():
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    step(model, torch.randn(4, 4) * 1e20, steps=5)
    assert 0 < (model.weight - before).norm() <= 0.051


def test_sparse_gradients():
    assert step(nn.Embedding(5, 2, sparse=True), torch.tensor([1, 1]))["weight"].to_dense()[1].any()


@pytest.mark.parametrize(
    ("pack", "loss", "cause"),
    [
        (lambda a, b: None, None, "returned NoneType with no tensor"),
        (lambda a, b: a, lambda output: output, r"one element, not shape \(4, 4\)"),
        (lambda a, b: a, lambda output: 1.0, "one element, not float"),
    ],
)
def test_what_cannot_be_a_loss_is_named(pack, loss, cause):
    with pytest.raises(ModelError, match=cause):
        step(Heads(pack), torch.randn(4, 4), loss=loss)


def test_inputs_suit_the_model():
    model = nn.Sequential(nn.Embedding(50, 2), nn.Embedding(7, 2)).double()

    def made(text):
        return make_input(Input.parse(text), model, torch.Generator().manual_seed(0))

    assert (made("2x3").shape, made("2x3").dtype, made("scalar:half").dtype) == ((2, 3), torch.float64, torch.float16)
    assert made("500:int").unique().tolist() == list(range(7))
    assert made("500:uint8:20").unique().tolist() == list(range(20))
    assert made("50x2:bool").sum(1).tolist() == [1] * 50


@pytest.fixture
def built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo" / "__init__.py").touch()
    (tmp_path / "zoo" / "sizes.py").write_text("WIDTH = 3")
    (tmp_path / "zoo" / "nets.py").write_text(
        "from torch import nn\n"
        "from .sizes import WIDTH\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, width, bias=True): super().__init__(width, 1, bias)\n"
        "    @classmethod\n"
        "    def tiny(cls): return cls(WIDTH)\n"
        "ready = Net(5)\n"
        "def pair(): return ready, None\n"
    )
    yield lambda target, *arguments: build(ModelSpec.parse(target, (), arguments))
    for name in ("zoo", "zoo.sizes", "zoo.nets"):
        sys.modules.pop(name, None)


def test_a_model_is_a_class_a_factory_or_already_built(built):
    net = built("zoo/nets.py:Net", "2", "bias=false")
    assert (net.in_features, net.bias) == (2, None)
    assert (built("zoo/nets.py:Net.tiny").in_features, built("zoo/nets.py:ready").in_features) == (3, 5)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("missing.py:Net", "no such file"),
        ("zoo/nets.py:Nte", "did you mean `Net`"),
        ("zoo/nets.py:Net", r"missing a required argument: 'width'. Give one --arg for each of \(width, bias\)"),
        ("zoo/nets.py:Net 2 depth=2", "unexpected keyword argument 'depth'"),
        ("zoo/nets.py:ready 2", "takes no --arg"),
        ("zoo/nets.py:WIDTH", "is int, not a model"),
        ("zoo/nets.py:pair", "gave tuple, not a torch.nn.Module"),
    ],
)
def test_what_is_not_a_model_is_named(built, command, cause):
    with pytest.raises(ModelError, match=cause):
        built(*command.split())
