"""The facts in `rules/models`, which say what each name means."""

from __future__ import annotations

import tomllib
from typing import Any

from gradlint.record.catalog import RULES_FOLDER


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((RULES_FOLDER / "models" / name).read_text(encoding="utf-8"))


TORCH: dict[str, frozenset[str]] = {group: frozenset(names) for group, names in _read("torch.toml").items()}
FRAMEWORKS: dict[str, dict[str, list[str]]] = _read("frameworks.toml")

_LAYER_GROUPS = ("weighted", "weight_only", "paired", "composite", "plain")
_NOT_OPERATIONS = (*_LAYER_GROUPS, "plain_families", "optimizers", "reparameterised", "integer_types")

OPERATIONS = {name: group for group, names in TORCH.items() if group not in _NOT_OPERATIONS for name in names}
_LAYERS = {name: group for group in _LAYER_GROUPS for name in TORCH[group]}


def layer_group(name: str) -> str | None:
    """What kind of layer a class of torch.nn is."""
    if name in _LAYERS:
        return _LAYERS[name]
    if name.endswith("Loss") and not name.startswith("Adaptive"):
        return "loss"
    return "plain" if any(family in name for family in TORCH["plain_families"]) else None
