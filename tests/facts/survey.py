"""Calls each public operation of torch with generic arguments, and says what became of the gradient."""

import inspect
import warnings
from enum import Enum
from functools import cache

import torch
import torch.nn.functional as F

MODULES = (torch, F, torch.linalg, torch.fft, torch.special, torch.sparse)
# Kernels of one backend, and parts of other operations. A model does not call them, and they trust their arguments.
KERNELS = (
    *("cudnn_", "miopen_", "mkldnn_", "fbgemm_", "quantized_", "native_", "batch_norm_", "sym_", "fused_moving_"),
    *("grid_sampler", "affine_grid_generator", "has_torch_function", "is_vulkan_available", "as_sparse_gradcheck"),
)

# X is the operand whose gradient is followed, T a constant like it, and BOTH a list of the two.
Given = Enum("Given", "X T BOTH ROW SHAPE MASK INDEX INDICES")
X, T, BOTH, ROW, SHAPE, MASK, INDEX, INDICES = Given
CALLS = (
    *((X,), (X, T), (X, T, T), (BOTH,), (X, SHAPE), (X, 2), (X, 1), (X, 0), (X, 0.3), (X, 0, 1), (X, 1, 0), (X, 2, 2)),
    *((X, 0.2, 0.7), (X, T, 0.3), (X, T, 0), (X, T, 0, 1), (X, 0, 0, 2), (X, 0, 2, 1), (X, (1, 1)), (X, (1, 0))),
    *((X, MASK), (X, MASK, T), (X, MASK, 0.3), (MASK, X, T), (X, INDEX), (INDEX, X), (X, INDICES), (X, INDEX, ROW)),
    *((X, 0, INDEX), (X, 0, INDICES), (X, 0, INDEX, T), (X, 0, INDICES, T), (X, 0, INDEX, 0.3), (X, ROW), (X, T, ROW)),
    *((X, 0, (1, 3)), (X, (2, 2), (2, 1)), (X, SHAPE, 0.3), (X, 0.3, True), (X, 2, 0, 0.3), (X, ROW, 0, 1), (2, X)),
    *((X, 0, INDEX, T, "mean"), (X, 0, INDICES, T, "sum"), ("ij,jk", X, T)),
)
SIZES = ((3,), (3, 3), ((3,), 0.3), (0, 1, 3), (3, (3,)), ((3,), (1,)), ((3,), (0,)))
SHAPES = ((3, 3), (3,), (), (3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3, 3))
# An operation is what the first of these says that any call of it showed: `x * 0` does not make `mul` flat.
PRECEDENCE = ("passes", "view", "raises", "zero", "no graph", "python")


def operations():
    """Each public operation, by its qualified name."""
    found = {f"torch.Tensor.{name}": _member(name) for name in dir(torch.Tensor) if _is_public(name)}
    for module in MODULES:
        for name, function in vars(module).items():
            if _is_public(name) and _is_operation(module, name, function):
                found[f"{module.__name__}.{name}"] = function
    return found


def _is_public(name):
    return not name.startswith(("_", *KERNELS)) and not name.endswith("_copy") and name != "backward"


def _is_operation(module, name, function):
    if module is torch:  # which also holds settings, such as `set_num_threads`
        return hasattr(torch._C._VariableFunctions, name) or name in torch.functional.__all__
    return inspect.isbuiltin(function) or (inspect.isfunction(function) and function.__module__ == module.__name__)


def _member(name):
    is_property = inspect.isdatadescriptor(inspect.getattr_static(torch.Tensor, name))

    def call(x, *args):
        if not x.requires_grad or (is_property and args):
            raise TypeError("not a call of this operand's member")
        return getattr(x, name) if is_property else getattr(x, name)(*args)

    return call


@cache
def _values(shape, dtype, seed):
    values = torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)) * 0.25 + 0.05
    if len(shape) == 2:
        return (values + values.mH) / 2 + 0.5 * torch.eye(3)  # positive definite
    return values


def matrix():
    return _values((3, 3), torch.float32, 1).clone().requires_grad_()


_MAKERS = {
    X: lambda x: x,
    T: lambda x: _values(x.shape, x.dtype, 9).clone(),
    BOTH: lambda x: [x, _values(x.shape, x.dtype, 9).clone()],
    ROW: lambda x: _values((3,), x.dtype, 8).clone(),
    SHAPE: lambda x: tuple(x.shape),
    MASK: lambda x: torch.arange(x.numel()).reshape(x.shape) % 2 == 0,
    INDEX: lambda x: torch.tensor([1, 0, 1]),
    INDICES: lambda x: torch.ones(x.shape, dtype=torch.long),
}


def results(function, shape, dtype):
    """(result, operand, the leaf behind it) for each generic call that does not raise."""
    for call in CALLS:
        leaf = _values(shape, dtype, 1).clone().requires_grad_()
        x = leaf.clone()
        arguments = [_MAKERS[given](x) if isinstance(given, Given) else given for given in call]
        try:
            result = function(*arguments)
        except Exception:
            continue
        yield result, x, leaf


def outcome(result, x, leaf):
    """The item of PRECEDENCE that one result shows."""
    parts = result if isinstance(result, tuple | list) else [result]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    live = [part for part in tensors if part.requires_grad]
    if not live:
        return "no graph" if tensors else "python"
    try:
        dense = [part.to_dense() for part in live]
        [grad] = torch.autograd.grad(dense, leaf, [torch.rand_like(part) + 0.5 for part in dense], allow_unused=True)
    except RuntimeError:
        return "raises"
    if grad is None or not grad.to_dense().any():
        return "zero"
    memory = x.untyped_storage().data_ptr()
    is_view = all(part.layout == torch.strided and part.untyped_storage().data_ptr() == memory for part in live)
    return "view" if is_view else "passes"


def _makes_a_tensor(function):
    for sizes in SIZES:
        try:
            if isinstance(function(*sizes), torch.Tensor):
                return True
        except Exception:
            continue
    return False


def behaviour(function, dtype=torch.float32):
    """One of PRECEDENCE, or "factory" if it takes only sizes, or None if no generic call fits."""
    seen = set()
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        for shape in SHAPES:
            for result in results(function, shape, dtype):
                seen.add(outcome(*result))
                if "passes" in seen:
                    return "passes"
            if seen & {"view", "python"}:  # neither is an accident of one shape
                break
        if not seen and _makes_a_tensor(function):
            return "factory"
    return next((outcome for outcome in PRECEDENCE if outcome in seen), None)
