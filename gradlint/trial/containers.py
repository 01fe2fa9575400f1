"""The tensors inside a model, a batch or an output, however they are nested."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution, Transform


def walk(root: object, enters: Callable[[object], bool]) -> Iterator[object]:
    """`root` and all that it holds, in order and once each. `enters` says which containers to look into."""
    pending = [root]
    seen: dict[int, object] = {}  # holds what it has seen, so that no id is used twice
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            if enters(thing):
                pending += reversed(list(_contents(thing)))


def _contents(container: Any) -> Iterable[object]:
    if isinstance(container, nn.Module):
        return [vars(container)]
    if isinstance(container, Mapping):
        return container.values()
    if isinstance(container, list | tuple | set | deque):
        return container
    if dataclasses.is_dataclass(container):
        return (getattr(container, field.name, None) for field in dataclasses.fields(container))
    return list(vars(container).values())


def holds_state(thing: object) -> bool:
    """Whether a model may keep its state in it. Not any mapping: one may read a whole data set from disk."""
    return isinstance(thing, nn.Module | dict | list | tuple | set | deque)


def holds_outputs(thing: object) -> bool:
    kinds = (Mapping, list, tuple, Distribution, Transform, SimpleNamespace)
    return isinstance(thing, kinds) or dataclasses.is_dataclass(thing)


def mapped(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """`batch` with `function` of each tensor in it, in new containers."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, dict):
        items = copy.copy(batch)
        for key, item in batch.items():
            items[key] = mapped(function, item)
        return items
    if type(batch) in (list, tuple):
        return type(batch)(mapped(function, item) for item in batch)
    return batch
