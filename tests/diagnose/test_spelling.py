"""Scripts that differ only in a name or a size, under the observer."""

import pytest
from observer.support import observe, summary, write

IN_A_LIST = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.NAME = nn.Linear(4, 4), [nn.Linear(4, 3)]
    def forward(self, x):
        return self.NAME[0](self.first(x))
net = Net()
fit(net.parameters(), lambda: F.cross_entropy(net(batch()), labels()))
"""
LEFT_ASIDE = """
net = mlp(4, 3)
optimizer = Adam(net.parameters())
for _ in range(4):
    optimizer.zero_grad()
    out = net(batch())
    task, penalty = F.cross_entropy(out, labels()), out.pow(2).mean()
    NAME = task + penalty
    task.backward()
    optimizer.step()
"""
NO_STEP = """
import torch
net = torch.nn.Linear(4, 3)
adam = torch.optim.Adam(net.parameters())
NAME = torch.optim.lr_scheduler.StepLR(adam, 10)
for _ in range(4):
    adam.zero_grad()
    net(torch.ones(4)).mean().backward()
    NAME.step()
"""


def verdicts(folder, code):
    seen, error = observe(write(folder, code))
    assert error is None
    return [found[:2] for found in summary(seen)]


@pytest.mark.parametrize(
    ("code", "name", "expected"),
    [
        (IN_A_LIST, "output_layers", ("GRD402", "error")),
        (IN_A_LIST, "target_layers", ("GRD402", "note")),
        (LEFT_ASIDE, "total", ("GRD310", "error")),
        (LEFT_ASIDE, "value_total", ("GRD310", "error")),
        (LEFT_ASIDE, "state_cost", ("GRD310", "error")),
        (LEFT_ASIDE, "logged_total", ("GRD310", "note")),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_name_never_erases_a_finding(tmp_path, code, name, expected):
    assert verdicts(tmp_path, code.replace("NAME", name)) == [expected]


@pytest.mark.parametrize("name", ["scheduler", "decay"])
def test_a_scheduler_is_known_by_its_class(tmp_path, name):
    script = tmp_path / "train.py"
    script.write_text(NO_STEP.replace("NAME", name))
    assert [found[:2] for found in summary(observe(script)[0])] == [("GRD405", "error")]


@pytest.mark.parametrize("use", ["mlp_out * torch.ones(8)", "mlp_out * torch.ones(9)", "mlp_out @ torch.ones(30, 3)"])
def test_a_weight_that_is_left_out_is_an_error_at_any_size(tmp_path, use):
    _, operator, made = use.split(" ", 2)
    code = f"""
weight = {made}.requires_grad_()
net = mlp(4, len(weight))
fit(net.parameters(), lambda: F.cross_entropy(net(batch()) {operator} weight, labels()))
"""
    assert verdicts(tmp_path, code) == [("GRD404", "error")]


def test_a_tensor_of_the_size_of_a_batch_is_a_note(tmp_path):
    code = """
net, noise = mlp(4, 3), torch.randn(8, 4, requires_grad=True)
fit(net.parameters(), lambda: F.cross_entropy(net(batch() + noise), labels()))
"""
    assert verdicts(tmp_path, code) == [("GRD404", "note")]
