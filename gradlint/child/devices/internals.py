"""The private parts of torch that emulation needs."""

from __future__ import annotations

from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

parse_to = _C._nn._parse_to


def modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def slip_under_modes(mode: object) -> None:
    """Beneath all of the others, so that each `with` block still pops the mode that it pushed.

    From torch 2.5 on, `with torch.device(...)` alone puts itself at the very bottom, and insists on staying there.
    """
    from torch.utils._device import DeviceContext

    above = [_C._pop_torch_function_stack() for _ in dropwhile(lambda other: isinstance(other, DeviceContext), modes())]
    for pushed in (mode, *reversed(above)):
        _C._push_on_torch_function_stack(pushed)


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a tensor that has no memory of its own on the CPU. torch keeps one Python object for each storage."""
    with _C.DisableTorchFunction():
        try:
            while _C._functorch.is_functorch_wrapped_tensor(tensor):
                tensor = _C._functorch.get_unwrapped(tensor)
            if not tensor.is_cpu or _C._dispatch_keys(tensor).has(_C.DispatchKey.Python):
                return None
            return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
        except (RuntimeError, NotImplementedError, ValueError):
            return None
