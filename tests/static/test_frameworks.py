"""Every entry of rules/models/frameworks.toml, against the library that it describes."""

import importlib
import inspect

import pytest
import torch
from torch import nn

from gradlint.record.facts import FRAMEWORKS

pytestmark = pytest.mark.filterwarnings("ignore")


def framework_methods():
    return [(group, name, path) for group, table in FRAMEWORKS.items() for name in table for path in table[name]]


@pytest.mark.parametrize(("group", "name", "path"), framework_methods())
def test_frameworks(group, name, path):
    package, _, class_name = path.rpartition(".")
    pytest.importorskip(package.partition(".")[0])
    cls = getattr(importlib.import_module(package), class_name)
    parameters = list(inspect.signature(getattr(cls, name)).parameters)
    if group == "returns":
        assert "loss" in getattr(cls, name).__doc__
        return
    if class_name == "LightningModule":
        assert parameters[1] == "loss"
        return
    framework = cls(
        **{"Accelerator": {"cpu": True}, "Fabric": {"accelerator": "cpu"}}.get(class_name, {"device": "cpu"})
    )
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if group == "backward":
        getattr(framework, name)(model(torch.ones(2)).sum())
    elif name == "scale":
        framework.scale(model(torch.ones(2)).sum()).backward()
    elif "optimizer" in name:
        assert getattr(framework, name)(optimizer).param_groups[0]["params"][0] is model.weight
        return
    else:
        getattr(framework, name)(model)(torch.ones(2)).sum().backward()
    assert model.weight.grad.any()
