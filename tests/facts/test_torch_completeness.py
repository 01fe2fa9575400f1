"""No public operation, layer, optimizer or distribution of torch is missing from the table, or in the wrong group."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from facts import survey
from facts.support import IS_CURRENT, last_name
from torch import distributions, nn

from gradlint.record.facts import TORCH, effect, layer_group, traits

pytestmark = pytest.mark.filterwarnings("ignore")

PASSING = {None, "differentiable", "linear", "losses", "moves", "ranked", "reductions", "sums"}
# The effects that an operation may have, given what it was seen to do.
ALLOWED = {
    "passes": PASSING | {"saves_operands", "saves_result"},
    "view": {"list_rewraps", "moves", "pairwise", "reshapes", "splits", "transposes", "views"},
    "raises": {None},  # in backward, so nothing is cut silently
    "zero": {"non_differentiable", "overwrites"},
    "no graph": {"detaches", "factories", "non_differentiable", "rewraps"},
    "python": {"descriptions", "non_differentiable", "to_array", "to_python"},
    "factory": {"factories"},
}

# Calls of a 3 x 3 matrix, where the generic ones do not fit or show an accident.
BY_HAND = {
    "addbmm": lambda f, x: f(x, x[None], x[None]),
    "addmv": lambda f, x: f(x[0], x, x[1]),
    "affine_grid": lambda f, x: f(x[None, :2], (1, 1, 2, 2)),
    "as_strided_scatter": lambda f, x: f(x, x[0] * 2, (3,), (1,)),
    "as_subclass": lambda f, x: f(x, torch.Tensor),
    "batch_norm": lambda _, x: F.batch_norm(x, None, None, training=True),
    "bernoulli": lambda f, x: f(x),
    "coalesce": lambda f, x: f(x.to_sparse()),
    "cosine_embedding_loss": lambda f, x: f(x, x.flip(0), torch.ones(3)),
    "ctc_loss": lambda f, x: f(x[:, None].log_softmax(2), torch.tensor([[1]]), [3], [1]),
    "fake_quantize_per_tensor_affine": lambda f, x: f(x, 0.1, 0, -128, 127),
    "fill_": lambda f, x: f(x, 1),
    "fold": lambda f, x: f(x[:1], (1, 3), 1),
    "glu": lambda f, x: f(x[:, :2]),
    "grad_dtype": lambda f, x: f(x.detach().requires_grad_()),
    "index_put": lambda f, x: f(x, (torch.tensor([0]),), torch.ones(3)),
    "nonzero_static": lambda _, x: torch.nonzero_static(x, size=2),
    "numpy": lambda _, x: x.numpy(force=True),
    "poisson_nll_loss": lambda _, x: F.poisson_nll_loss(x, x.detach()),
    "slice_scatter": lambda f, x: f(x, torch.ones(1, 3), 0, 0, 1),
    "sparse_coo_tensor": lambda f, x: f([[0, 1, 2]], x[0]),
    "type": lambda f, x: f(x, torch.float64),
    "vander": lambda f, x: f(x[0]),
    "view_as_complex": lambda f, x: f(x.flatten()[:8].view(4, 2)),
    "torch.sparse.log_softmax": lambda f, x: f(x.to_sparse(), 1),
    "torch.sparse.softmax": lambda f, x: f(x.to_sparse(), 1),
    "torch.sparse.sum": lambda f, x: f(x.to_sparse()),
}

# What no generic call fits. Nothing is known of these, so the table must say nothing either.
UNTRIED = {
    "integers only, which have no graph": """
        bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor gcd lcm one_hot
        unravel_index
    """,
    "no tensor": "assert_int_or_pair broadcast_shapes can_cast from_file from_numpy frombuffer promote_types",
    "refuse a tensor that has a graph": "apply map map2 resize_ resize_as_ register_post_accumulate_grad_hook",
    "removed, and only raise": "align_tensors eig lstsq reinforce solve symeig",
    "need a device": "ipu mtia pin_memory record_stream grouped_mm scaled_grouped_mm scaled_mm",
    "sparse or nested": """
        ccol_indices col_indices crow_indices hsmm hspmm indices is_coalesced resize_as_sparse row_indices saddmm
        sampled_addmm smm sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_mask sparse_resize
        sparse_resize_and_clear spdiags spsolve sspaddmm to_padded_tensor values
    """,
    "quantized": """
        choose_qparams_optimized empty_quantized fake_quantize_per_channel_affine int_repr q_per_channel_axis
        q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qscheme quantize_per_channel
        quantize_per_tensor quantize_per_tensor_dynamic
    """,
    "many arguments that must agree": """
        convolution embedding_bag embedding_renorm float_power_ gru gru_cell instance_norm istft ldexp_ ldl_solve lstm
        lstm_cell lu_solve lu_unpack max_unpool1d max_unpool2d max_unpool3d multi_head_attention_forward ormqr rnn_relu
        rnn_relu_cell rnn_tanh rnn_tanh_cell segment_reduce solve_triangular
    """,
}
UNTRIED_NAMES = {name for names in UNTRIED.values() for name in names.split()}
# What they do depends on a device, on the form of their argument or on the version. test_torch_truth.py tries them.
TRIED_ELSEWHERE = {"asarray", "cuda", "new", "set_", "xpu"}


def behaviour(path, function):
    name = last_name(path)
    if call := BY_HAND.get(path) or BY_HAND.get(name) or BY_HAND.get(name.removesuffix("_")):
        leaf = survey.matrix()
        x = leaf.clone()
        return survey.outcome(call(function, x), x, leaf)
    return survey.behaviour(function) or survey.behaviour(function, torch.complex64)


@pytest.fixture(scope="module")
def seen():
    operations = survey.operations().items()
    return {path: behaviour(path, function) for path, function in operations if last_name(path) not in TRIED_ELSEWHERE}


def agrees(path, did):
    name, listed = last_name(path), effect(path, is_real=True)
    if did == "view" and name.endswith("_"):  # it gave back the tensor that it changed
        return listed is None or name.startswith("logical_")
    if listed is None and did in ("zero", "no graph") and name != "resize_as_":
        return "ignores_first_operand" in traits(name)
    if listed is None and did == "python":
        return "bookkeeping" in traits(name)
    return listed in ALLOWED[did] or name == "resize_as_"


def test_each_operation_does_what_the_table_says(seen):
    assert len(seen) > 1200
    assert {path: (did, effect(path)) for path, did in seen.items() if did and not agrees(path, did)} == {}


def test_what_keeps_the_graph_and_sends_zeros_is_marked_so(seen):
    flat = {last_name(path) for path, did in seen.items() if did == "zero" and not path.endswith("_")}
    assert flat - TORCH["ignores_first_operand"] == TORCH["zero_gradient"] | TORCH["flat_if_real"]


def test_the_operations_that_were_not_tried_are_the_listed_ones(seen):
    untried = {path for path, did in seen.items() if did is None}
    names = {path: {last_name(path), last_name(path).removesuffix("_")} for path in untried}
    assert {path for path in untried if not names[path] & UNTRIED_NAMES or effect(path)} == set()
    if IS_CURRENT:
        stale = UNTRIED_NAMES - set().union(*names.values())
        assert stale == {"align_tensors", "ldexp_"}  # for older releases


def test_whatever_gives_values_and_indices_is_ranked():
    kinds = {name: kind for name, kind in vars(torch.return_types).items() if not name.startswith("_")}
    pairs = {name for name, kind in kinds.items() if getattr(kind, "__match_args__", ()) == ("values", "indices")}
    assert {name.removesuffix("_out") for name in pairs} == TORCH["ranked"]


def subclasses(package, base):
    return {name for name, cls in vars(package).items() if inspect.isclass(cls) and issubclass(cls, base)}


def test_every_class_of_torch_nn_has_a_group():
    bases = {"Container", "Module", "RNNBase", "RNNCellBase"}
    stacks = {"TransformerDecoder", "TransformerEncoder"}  # they hold copies of whatever layer they are given
    missing = {name for name in subclasses(nn, nn.Module) if not layer_group(name, affine=True)}
    missing -= TORCH["lists"] | TORCH["dicts"] | {last_name(path) for path in TORCH["wrappers"]}
    assert missing == bases | stacks


def test_every_optimizer_is_listed():
    assert subclasses(torch.optim, torch.optim.Optimizer) - TORCH["optimizers"] == {"Optimizer"}


def test_every_distribution_with_rsample_is_listed():
    names = subclasses(distributions, distributions.Distribution)
    able = {name for name in names if getattr(distributions, name).has_rsample is not False}
    assert able - TORCH["reparameterised"] == {"Independent", "TransformedDistribution"}  # as what they wrap


def test_every_initialiser_is_listed():
    names = {name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")}
    assert names == TORCH["initialisers"]


@pytest.mark.parametrize("name", sorted(TORCH["dicts"]))
def test_every_key_that_a_container_refuses_is_listed(name):
    refused = {key for key in dir(getattr(nn, name)()) if not key.startswith(("_", "register_"))}
    assert refused <= TORCH["reserved_keys"]


def test_every_differentiable_collective_is_known_to_be():
    from torch.distributed.nn import functional

    names = [name for name, function in vars(functional).items() if inspect.isfunction(function)]
    assert "all_reduce" in names
    for package in ("torch.distributed.nn", "torch.distributed.nn.functional"):
        assert {effect(f"{package}.{name}") for name in names} == {"differentiable"}
