"""Every private torch API that the observer leans on, and a start-up test that they still mean what we think."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_C: Any = torch._C

# Inside this block no mode and no tensor subclass sees what we do.
unseen: Any = _C.DisableTorchFunction
transforms_active: Any = _C._are_functorch_transforms_active
# False in `Function.forward` and in inference mode, but true under `no_grad`.
forward_grad_enabled: Any = _C._is_fwd_grad_enabled
MODULE_APPLY = "_apply"  # the method behind Module.to, .cuda and .float
MODULE_CALL = "_call_impl"  # the method that runs `forward`
UNPICKLING = "_rebuild"  # how the names of the functions that `torch.load` makes tensors with begin
ENGINE = "_engine_run_backward"  # in torch.autograd: what both `backward` and `grad` end in
# Functions that a mode is shown, by name.
GRAD_SWITCH = "_set_grad_enabled"
FOREACH = "_foreach"  # how the names of those that take lists of tensors begin
FOREACH_OVERWRITES = ("_foreach_copy_", "_foreach_zero_")
BOOKKEEPING = (
    *("_cudnn_rnn_flatten_weight", "_has_compatible_shallow_copy_type", "_is_view", "_make_subclass"),
    *("_record_function_enter_new", "_record_function_exit"),
)


def push_mode(mode: TorchFunctionMode) -> None:
    _C._push_on_torch_function_stack(mode)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take `mode` off this thread's stack, wherever it is in it."""
    above = []
    found = False
    while not found and _C._len_torch_function_stack():
        top = _C._pop_torch_function_stack()
        if top is mode:
            found = True
        else:
            above.append(top)
    for other in reversed(above):
        push_mode(other)
    return found


def is_top_mode(mode: TorchFunctionMode) -> bool:
    depth = _C._len_torch_function_stack()
    return bool(depth) and _C._get_function_stack_at(depth - 1) is mode


def eager_only() -> Any:
    """A context in which compiled functions run as they were written."""
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return import_module("torch._dynamo").config.patch(disable=True)


def node_of(tensor: torch.Tensor) -> Any:
    """`grad_fn`, which raises for a view of a trainable that was made, and then written to, under no_grad."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, without communication."""
    return tensor if type(tensor) is torch.Tensor else getattr(tensor, "_local_tensor", tensor)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its own parameters, buffers and children. A subclass may override the public ways to list them."""
    state = vars(module)
    return state.get("_parameters", {}), state.get("_buffers", {}), state.get("_modules", {})


def sharded_original(frames: Iterable[FrameType]) -> torch.Tensor | None:
    """When FSDP2 is making the gathered stand-in of a parameter, the sharded parameter that optimizers hold."""
    frame = next((frame for frame in islice(frames, 8) if frame.f_code.co_name == "init_unsharded_param"), None)
    original = frame and getattr(frame.f_locals.get("self"), "sharded_param", None)
    return original if isinstance(original, torch.Tensor) else None


def saved_tensor_fault(node: Any) -> str | None:
    """The error that `node` raises on reading what it saved for backward, if any."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            try:
                getattr(node, name)
            except RuntimeError as error:
                return str(error)
    return None


@cache
def self_test() -> str | None:
    """Why lineage cannot work on this torch, or None when it can."""
    seen: list[str] = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    spy = Spy()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.ones(2, requires_grad=True, device="cpu")
            view: Any = leaf.view(2)
            push_mode(spy)
            try:
                on_top = is_top_mode(spy)
                leaf.detach()
                with unseen():
                    leaf.sum()
            finally:
                removed = remove_mode(spy)
            view.grad_fn.metadata["mark"] = True
            checks = {
                "the stack of function modes": on_top and removed,
                "the autograd engine's entry": hasattr(torch.autograd, ENGINE),
                "function modes": seen == ["detach"],
                "node metadata": (view * 2).grad_fn.next_functions[0][0].metadata.get("mark"),
                "view bases": base_of(view) is leaf,
                "version counters": version_of(leaf.detach().clone().add_(1)) == 1,
                "the state of function transforms": transforms_active() is False,
            }
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return next((f"{what} changed in torch {torch.__version__}" for what, holds in checks.items() if not holds), None)
