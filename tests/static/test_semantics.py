"""Programs that differ in a way that should not matter get the same verdict, and what is not followed is recorded."""

import textwrap

import pytest

from gradlint.workspace import analyse

IMPORTS = "import sys, somelib, torch, torch.nn.functional as F; from torch import nn\n"


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "main.py").write_text(IMPORTS + textwrap.dedent(text))
        return tmp_path / "main.py"

    return write


@pytest.fixture
def found(write):
    return lambda text: sorted((each.rule, each.severity) for each in analyse([write(text)], jobs=1).findings)


SWITCHED = """
    class Net(nn.Module):
        def __init__(self, freeze_stem, frozen_body):
            super().__init__()
            self.stem, self.body, self.head = (nn.Linear(4, 4) for _ in range(3))
            self.freeze_stem, self.frozen_body = freeze_stem, frozen_body

        def forward(self, x):
            with torch.set_grad_enabled(not self.freeze_stem):
                first = self.stem(x)
            second = self.body(x).detach() if self.frozen_body else self.body(x)
            return self.head(first * second)

    net = Net(True, True)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for x, y in loader:
        F.mse_loss(net(x), y).backward()
        optimizer.step()
"""


@pytest.mark.xfail(strict=True, reason="the name of a switch does not lower an error yet")
def test_a_switch_that_says_it_freezes_lowers_an_error_to_a_note(found):
    assert found(SWITCHED) == [("GRD304", "note"), ("GRD305", "note")]
