"""`gradlint probe FILE.py:NAME`: build the model, make batches for it, and train it for a few steps."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradlint.trial.model_spec import LARGEST_LIMITS, Argument, Input, ModelSpec
from gradlint.trial.training import ModelError, Trial

if TYPE_CHECKING:
    from gradlint.observe.observer import Observer

__all__ = ["ModelError", "run_model"]


def run_model(spec: ModelSpec, steps: int, device: str, observer: Observer) -> None:
    """Raises ModelError where the command line does not fit the model; any other exception is the model's own."""
    torch.manual_seed(0)
    model = build(spec).to(device)
    model.train()
    _check_call(model.forward, spec.inputs, f"`{spec.name}` does not take these inputs", "--input")
    observer.adopt(model, "", expect=True)
    trial = Trial(model)
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        batch = [(given.name, make_input(given, model, generator).to(device)) for given in spec.inputs]
        inputs = [tensor for name, tensor in batch if name is None]
        trial.update(trial.forward(*inputs, **{name: tensor for name, tensor in batch if name is not None}))


def build(spec: ModelSpec) -> nn.Module:
    target: object = _import(spec.path)
    for part in spec.name.split("."):
        if not hasattr(target, part):
            close = difflib.get_close_matches(part, dir(target), n=1)
            raise ModelError(f"{spec.path} has no `{spec.name}`" + (f"; did you mean `{close[0]}`?" if close else ""))
        target = getattr(target, part)
    if isinstance(target, nn.Module):
        if spec.arguments:
            raise ModelError(f"`{spec.name}` is a model that is already built, so it takes no --arg")
        return target
    if not callable(target):
        raise ModelError(f"`{spec.name}` is {type(target).__name__}, not a model class or a function that builds one")
    _check_call(target, spec.arguments, f"`{spec.name}` cannot be built", "--arg")
    model = target(
        *(given.value for given in spec.arguments if given.name is None),
        **{given.name: given.value for given in spec.arguments if given.name is not None},
    )
    if not isinstance(model, nn.Module):
        raise ModelError(f"`{spec.name}` gave {type(model).__name__}, not a torch.nn.Module")
    return model


def make_input(given: Input, model: nn.Module, generator: torch.Generator) -> Tensor:
    if given.dtype == "bool":
        mask = torch.rand(given.shape, generator=generator, device="cpu") < 0.5
        # Attention over a row that is all masked gives NaN, and either value may be the one that masks.
        if given.shape and given.shape[-1] > 1:
            mask[..., 0], mask[..., -1] = True, False
        return mask
    if given.dtype in LARGEST_LIMITS:
        tables = [part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        limit = given.limit or min(*tables or [2], LARGEST_LIMITS[given.dtype])
        return torch.randint(limit, given.shape, generator=generator, dtype=getattr(torch, given.dtype), device="cpu")
    if given.dtype == "float":
        floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        dtype = next(floats, torch.get_default_dtype())
    else:
        dtype = getattr(torch, given.dtype)
    # Not below zero, so that a model which takes the log or the root of an image stays finite.
    return torch.rand(given.shape, generator=generator, dtype=dtype, device="cpu")


def _check_call(function: Callable[..., object], given: Sequence[Input | Argument], problem: str, flag: str) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*(one for one in given if one.name is None), **{one.name: one for one in given if one.name})
    except TypeError as error:
        raise ModelError(
            f"{problem}: {error}. Give one {flag} for each of ({', '.join(signature.parameters)})"
        ) from None


def _import(path: Path) -> ModuleType:
    """Import the file as its own project would: within its package, or else beside its neighbours."""
    if not path.is_file():
        raise ModelError(f"{path}: no such file")
    path = Path(os.path.abspath(path))
    sys.argv = [str(path)]
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    sys.path[:0] = [str(root), os.getcwd()]
    if root != path.parent and path.stem.isidentifier():
        # Last, so that a module of the package cannot hide one of the standard library.
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    name = f"{path.stem}_" if path.stem in sys.modules else path.stem
    found = importlib.util.spec_from_file_location(name, path)
    if found is None or found.loader is None:
        raise ModelError(f"{path} cannot be imported")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
