"""Puts a model back as it was after a trial run.

A deep copy would be simpler, but torch refuses to copy the very tensors that gradlint looks for, those with a graph.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradlint.observe import torch_private
from gradlint.trial.containers import holds_state, walk


class Restorer(ExitStack):
    """On exit, undoes all that happened to what it was told to `keep`."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, object] = {}

    def keep(self, *things: object) -> None:
        """Tensors, and modules and containers with all that they hold. The tensors start without gradients."""
        for thing in walk(things, holds_state):
            if id(thing) in self._kept:
                continue
            self._kept[id(thing)] = thing
            if isinstance(thing, Tensor):
                self._keep_tensor(thing)
            elif isinstance(thing, dict):
                self.callback(_refill_dict, thing, dict(thing))
            elif isinstance(thing, list | deque | set):
                self.callback(_refill, thing, list(thing))

    def keep_leaves_of(self, loss: Tensor) -> None:
        """Keep every tensor whose gradient backward will fill, even those that the model does not hold."""
        pending: list[Any] = [loss.grad_fn]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node).__name__ == "AccumulateGrad":
                self.keep(node.variable)
            pending += (child for child, _ in node.next_functions)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if tensor.is_inference() or not tensor.is_leaf:
            return
        # Without this, a backward pass that the caller has yet to run would find its saved weights "modified".
        self.enter_context(torch_private.preserved_version(tensor))
        self.callback(_reset, tensor, tensor.data, tensor.data.clone(), tensor.grad, tensor.requires_grad)
        tensor.grad = None


@contextmanager
def forked_randomness() -> Iterator[None]:
    """Forks the generators of torch, Python and NumPy, without starting CUDA or importing NumPy for it."""
    with ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        stack.enter_context(torch.random.fork_rng(devices=list(gpus), device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        yield


def _reset(tensor: Tensor, memory: Tensor, values: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    # An in-place write of a computed value gives a buffer a graph.
    if not tensor.is_leaf:
        tensor.detach_()
    if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta:
        # Back into the same memory, which views and tied weights share. An expanded tensor refuses any write.
        if not torch.equal(memory, values):
            distinct = tuple(slice(None) if stride else slice(1) for stride in memory.stride())
            memory[distinct].copy_(values[distinct])
        tensor.data = memory
    elif tensor.is_sparse:
        tensor.data = values
    tensor.grad = gradient
    tensor.requires_grad_(requires_grad)


def _refill_dict(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    if list(container) != list(items) or any(container[key] is not value for key, value in items.items()):
        container.clear()
        container.update(items)


def _refill(container: list[Any] | deque[Any] | set[Any], items: list[Any]) -> None:
    if len(container) != len(items) or any(now is not then for now, then in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
