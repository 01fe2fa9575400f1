"""Every entry of rules/models, against the library that it describes."""

import importlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from gradlint.record.facts import FRAMEWORKS, TORCH, layer_group

pytestmark = pytest.mark.filterwarnings("ignore")
TESTED = set()


def each(*groups):
    TESTED.update(groups)
    return pytest.mark.parametrize("name", sorted(name for group in groups for name in TORCH[group]))


def leaf():
    return torch.tensor([[0.3, 0.6], [0.8, 0.4]], requires_grad=True)


def apply(name, x):
    """The operation, with whatever other arguments it needs."""
    other = torch.full((2, 2), 0.5)
    arguments = {
        ((2, 2), (2, 1)): "as_strided",
        ((2, 2),): "broadcast_to expand view reshape new_empty new_ones new_zeros",
        (other,): "expand_as view_as reshape_as dist allclose eq equal ge greater gt isclose le less logical_and "
        "logical_or lt ne",
        (0, 1): "moveaxis movedim select swapaxes swapdims transpose",
        (0, 0, 1): "narrow",
        (0, (1, 2)): "unflatten",
        (0, 1, 1): "unfold",
        (0,): "unsqueeze logsumexp cummax cummin max median min mode sort log_softmax softmax",
        (1, 0): "permute",
        (1,): "kthvalue topk multinomial split",
        (2,): "chunk tensor_split pow",
        ((2, 2), 1.0): "new_full",
    }
    given = next((values for values, names in arguments.items() if name in names.split()), ())
    if name in ("cat", "concat", "concatenate", "hstack", "stack", "vstack"):
        return getattr(torch, name)([x, other])
    if name in ("dot", "bucketize", "searchsorted"):
        return getattr(torch, name)(x[0], x[1] if name == "dot" else other[0])
    if hasattr(x, name):
        found = getattr(x, name)
        return found(*given) if callable(found) else found
    return (getattr(torch, name, None) or getattr(torch.linalg, name))(x, *given)


def gradient(result, x):
    return torch.autograd.grad(result.sum(), x)[0] if result.requires_grad else torch.zeros_like(x)


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@each("views", "transposes", "reshapes")
def test_views_share_memory_and_pass_gradient_on(name):
    x = leaf()
    result = apply(name, x)
    assert shares_memory(result, x)
    assert gradient(result, x).any()
    if name in TORCH["transposes"]:
        assert not result.is_contiguous()


@each("reshapes")
def test_reshapes_copy_what_is_not_contiguous(name):
    x = torch.ones(2, 3).t()
    arguments = {"reshape": (-1,), "reshape_as": (torch.ones(6),)}.get(name, ())
    assert not shares_memory(getattr(x, name)(*arguments), x)


@each("moves")
def test_moves_give_the_tensor_itself_or_a_copy_that_is_no_leaf(name):
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        there = leaf().cuda()
    elif name == "cpu":
        x = leaf()
        assert x.cpu() is x
        return
    else:
        arguments = {"to": (torch.half,), "type": (torch.half,), "type_as": (torch.ones(1).half(),)}.get(name, ())
        there = getattr(leaf().detach().double().requires_grad_() if name == "float" else leaf(), name)(*arguments)
        assert getattr(there, name)(*arguments) is there
    assert there.requires_grad
    assert not there.is_leaf


@each("linear", "sums")
def test_linear_operations_have_the_same_gradient_everywhere(name):
    x, y = leaf(), (leaf() * 7).detach().requires_grad_()
    assert gradient(apply(name, x), x).any()
    assert torch.equal(gradient(apply(name, x), x), gradient(apply(name, y), y))


@each("sums", "reductions")
def test_reductions_give_fewer_values(name):
    x = leaf()
    assert apply(name, x).numel() < x.numel()
    assert gradient(apply(name, x), x).any()


@each("splits")
def test_splits_give_several_tensors(name):
    assert [part.requires_grad for part in apply(name, leaf())] == [True, True]


@each("ranked")
def test_ranked_operations_give_values_with_a_graph_and_indices_without(name):
    result = apply(name, leaf())
    assert (result.values.requires_grad, result.indices.requires_grad) == (True, False)


@each("saves_result", "saves_operands")
def test_what_backward_needs_cannot_be_changed_in_place(name):
    operand = leaf() + 0
    result = apply(name, operand)
    (result if name in TORCH["saves_result"] else operand).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@each("non_differentiable")
def test_non_differentiable_operations(name):
    x = leaf()
    result = apply(name, x)
    assert isinstance(result, bool) or not gradient(result, x).any()


@each("integer_types")
def test_a_cast_to_an_integer_type_cuts(name):
    assert not leaf().to(getattr(torch, name)).requires_grad


@each("to_python")
def test_values_that_leave_torch(name):
    assert isinstance(apply(name, leaf().sum()), float)


@each("descriptions")
def test_descriptions_do_not_depend_on_values(name):
    x = leaf().detach()
    before = apply(name, x)
    x.mul_(3)
    assert apply(name, x) == before
    assert not isinstance(before, torch.Tensor)


@each("factories")
def test_factories_give_no_graph(name):
    x = leaf()
    arguments = {"full": ((2,), 1.0), "linspace": (0, 1, 2), "logspace": (0, 1, 2), "randint": (3, (2,))}
    if name.startswith("new_"):
        result = apply(name, x)
    elif name.endswith("_like"):
        result = getattr(torch, name)(x, *([2] if name in ("full_like", "randint_like") else []))
    else:
        result = getattr(torch, name)(*arguments.get(name, (2,)))
    assert not result.requires_grad


@each("rewraps", "list_rewraps")
def test_rewraps(name):
    make = getattr(torch, name, None) or getattr(leaf(), name)
    x = leaf().to(make([1.0]).dtype)
    assert not make([x.sum(), x.mean()]).requires_grad
    assert make(x).requires_grad == (name in TORCH["list_rewraps"])


@each("overwrites")
def test_overwrites_forget_the_old_values(name):
    arguments = {"copy_": (torch.ones(2),), "fill_": (1,), "set_": (torch.ones(2),)}.get(name, ())
    assert getattr(torch.full((2,), torch.nan), name)(*arguments).isfinite().all()


@each("losses")
def test_losses(name):
    x, target = leaf(), torch.full((2, 2), 0.5)
    if name == "kl_divergence":
        result = distributions.kl_divergence(distributions.Normal(x, 1), distributions.Normal(target, 1))
    else:
        result = getattr(F, name)(x, target)
    assert gradient(result, x).any()


def build(name):
    cls = getattr(nn, name)
    if name.startswith("Transformer"):
        return cls(4, 2)
    parameters = inspect.signature(cls.__init__).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    if name == "Unflatten":
        return cls(0, (1, 2))
    return cls(*[4] * (2 if name in ("GRU", "LSTM", "RNN") else len(needed)))


@each("weighted", "weight_only", "composite", "paired", "plain")
def test_the_parameters_of_layers(name):
    names = [each for each, _ in build(name).named_parameters()]
    expected = {"weighted": ["weight", "bias"], "weight_only": ["weight"], "plain": []}
    assert names == expected[layer_group(name)] if layer_group(name) in expected else len(names) > 2


@each("paired")
def test_paired_layers_give_a_pair(name):
    inputs = [torch.ones(3, 4)] * (3 if name == "MultiheadAttention" else 1)
    result = build(name)(*inputs)
    assert isinstance(result, tuple)
    assert len(result) == 2


@each("plain_families")
def test_families_without_parameters(name):
    family = [each for each in dir(nn) if name in each and inspect.isclass(getattr(nn, each))]
    assert family
    assert all(not hasattr(getattr(nn, each), "reset_parameters") for each in family)


@each("optimizers")
def test_optimizers(name):
    assert issubclass(getattr(torch.optim, name), torch.optim.Optimizer)


@each("reparameterised")
def test_reparameterised_distributions(name):
    assert getattr(distributions, name).has_rsample


def test_every_group_is_tested():
    assert set(TORCH) == TESTED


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
