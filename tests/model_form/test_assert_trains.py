import copy
import random
import runpy

import numpy as np
import pytest
import torch
from rule_pages import example, marked_lines
from torch import nn

from gradlint import assert_trains


class Net(nn.Module):
    def __init__(self, between=lambda features: features):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.head = nn.Linear(8, 3)
        self.between, self.seen = between, []

    def forward(self, x):
        self.seen.append(random.random() + np.random.rand())
        return self.head(self.between(self.encoder(x))).softmax(1)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 4)


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as raised:
        assert_trains(*arguments, **options)
    return str(raised.value)


def test_standard_models_train(x):
    tokens = torch.randint(10, (2, 5))
    assert_trains(Net(), x)
    assert_trains(nn.LSTM(4, 3, num_layers=2), x)
    assert_trains(nn.Transformer(4, 2, 1, 1, 8, batch_first=True), x, x)
    assert_trains(nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.LayerNorm(4)), tokens)
    assert_trains(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).double(), x.double())


def test_a_cut_is_blamed_on_its_line(x):
    def cut(features):
        return features.detach()

    message = failure(Net(cut), x)
    assert "error[GRD304]" in message and "`encoder" in message
    assert f"test_assert_trains.py:{cut.__code__.co_firstlineno + 1}:" in message


def test_a_cut_that_crashes_backward_is_blamed_too(x):
    assert "error[GRD304]" in failure(Net(), x, loss=lambda output: output.detach().square().sum())


@pytest.mark.parametrize("code", ["GRD201", "GRD401", "GRD402", "GRD403", "GRD501"])
def test_faults_from_before_the_call_are_found(x, code, tmp_path):
    script = example(code, "Broken")
    (tmp_path / "net.py").write_text(script.split("\n\n\nx = ")[0])
    message = failure(runpy.run_path(str(tmp_path / "net.py"))["Model"](), x)
    assert f"[{code}]" in message
    if code != "GRD501":  # nothing saw the parameter being made
        assert f"net.py:{marked_lines(script)[0]}:" in message


@pytest.mark.parametrize("frozen", ["encoder", ["encoder.*"], ["*.0.weight", "encoder.1"], "module", "parameters"])
def test_frozen_excuses_what_it_names(x, frozen):
    for net in Net(torch.detach), Net():
        if net.between is not torch.detach:
            net.encoder.requires_grad_(False)
            assert "encoder.0.weight (frozen)" in failure(net, x)
        objects = {"module": net.encoder, "parameters": net.encoder.parameters()}
        assert_trains(net, x, frozen=objects.get(str(frozen), frozen))


def test_frozen_must_not_train(x):
    assert "trains, although it is listed in `frozen`: head.weight, head.bias" in failure(Net(), x, frozen=["head"])


def test_a_zero_gradient_fails(x):
    assert "encoder.0.weight (zero-gradient)" in failure(Net(lambda features: features * 0), x)


def test_what_is_wrong_with_the_call_is_no_assertion_error(x):
    with pytest.raises(ValueError, match="did you mean `encoder`"):
        assert_trains(Net(), x, frozen=["encodr"])
    with pytest.raises(ValueError, match="not part of the model"):
        assert_trains(Net(), x, frozen=[Net().head])
    with pytest.raises(TypeError, match="already built"):
        assert_trains(Net, x)
    with pytest.raises(ValueError, match="call it once first"):
        assert_trains(nn.LazyLinear(2), x)
    with pytest.raises(ValueError, match="no parameters"):
        assert_trains(nn.ReLU(), x.clone().requires_grad_())
    with pytest.raises(ValueError, match="all of them are frozen"):
        assert_trains(Net().requires_grad_(False), x)
    with pytest.raises(ValueError, match="meta device"):
        assert_trains(Net().to("meta"), x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        assert_trains(Net(), x[:, :3])


def test_the_surroundings_make_no_difference(x):
    with torch.no_grad():
        assert_trains(Net(), x)
    upstream, criterion = nn.Linear(4, 4), nn.Linear(3, 1)
    assert_trains(Net(), upstream(x).exp(), loss=lambda output: criterion(output).square().mean())
    assert upstream.weight.grad is None and criterion.weight.grad is None


def test_each_step_gets_a_batch_of_its_own(x):
    class Consuming(nn.Linear):
        def forward(self, batch):
            features = batch.pop("features")[0]
            features += self.bias
            return super().forward(features)

    for features in x, nn.Linear(4, 4)(x).exp():
        batch, values = {"features": [features]}, features.tolist()
        assert_trains(Consuming(4, 4), batch)
        assert batch["features"][0].tolist() == values


def test_other_models_stay_out_of_the_report(x):
    bystander = Net()
    assert "bystander" not in failure(Net(torch.detach), x)
    assert bystander.head.weight.grad is None


@pytest.mark.parametrize("between", [torch.clone, torch.detach], ids=["passes", "fails"])
def test_everything_is_put_back(x, between):
    net = Net(between).eval()
    net.head.bias.grad = gradient = torch.ones(3)
    pending = net.head.weight.square().sum()
    state, batch = copy.deepcopy(net.state_dict()), x.clone()
    randomness = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
    if between is torch.detach:
        failure(net, x)
    else:
        assert_trains(net, x)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    np.testing.assert_equal((torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]), randomness)
    assert torch.equal(x, batch) and net.seen == []
    assert not any(module.training for module in net.modules())
    assert net.head.weight.grad is None and net.head.bias.grad is gradient and gradient.tolist() == [1, 1, 1]
    pending.backward()
