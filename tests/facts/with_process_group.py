"""The facts about torch.distributed. test_torch_truth.py runs this in a process of its own, which has a group."""

import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
import torch.distributed.nn
from torch import nn

from gradlint.record.facts import TORCH


def check_gather(name):
    x, out = torch.rand(2, 2, requires_grad=True), torch.zeros(2, 2)
    takes_a_list = name == "all_gather"
    with torch.set_grad_enabled(takes_a_list):  # on gloo, the others refuse to run with gradients on
        getattr(dist, name)([out] if takes_a_list else out, x)
    assert torch.equal(out, x), name
    assert not out.requires_grad, name


def check_passes_gradient(path, function):
    assert path in TORCH["differentiable"]
    x = torch.rand(2, 2, requires_grad=True)
    function(x).sum().backward()
    assert x.grad.all(), path


def check_no_effect(name, *arguments):
    assert f"torch.distributed.{name}" in TORCH["no_effect"]
    x = torch.rand(2, 2, requires_grad=True)
    hidden = x * 2
    assert getattr(dist, name)(hidden, *arguments) is None
    hidden.sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 2]], name


def check_data_parallel():
    assert "torch.nn.parallel.DistributedDataParallel" in TORCH["wrappers"]
    model = nn.Linear(2, 2)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(torch.ones(2)).sum().backward()
    assert model.weight.grad.all()


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for gather in (path.rpartition(".")[2] for path in TORCH["gathers"]):
    if hasattr(dist, gather):
        check_gather(gather)
check_passes_gradient("torch.distributed.nn.*", dist.nn.all_reduce)
check_passes_gradient(
    "torch.distributed._functional_collectives.*",
    lambda x: dist._functional_collectives.all_to_all_single_autograd(x, None, None, dist.group.WORLD),
)
check_no_effect("all_reduce")
check_no_effect("broadcast", 0)
check_data_parallel()
os._exit(0)  # taking a gloo group down can hang
