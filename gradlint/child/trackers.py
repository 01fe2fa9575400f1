"""Experiment trackers, switched off: a five-step run does not belong in anyone's dashboard."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from gradlint.child.imports import after_import
from gradlint.launch.session import Session
from gradlint.observe.patching import Patches


def environment(session: Session) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": session.path("comet"),
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": _mlflow_store(session),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",  # the Hugging Face Trainer's
    }


def switch_off(session: Session, patches: Patches) -> None:
    """Overrule what a script tells a tracker in its own code, which outranks the environment."""

    def wandb(module: ModuleType) -> None:
        if init := getattr(module, "init", None):
            disabled = functools.wraps(init)(lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))
            patches.set(module, "init", disabled)
        if login := getattr(module, "login", None):
            patches.set(module, "login", functools.wraps(login)(lambda *args, **kwargs: True))

    def mlflow(module: ModuleType) -> None:
        """Every client, and the fluent API, find their store through this function."""

        def resolve(*args: Any, **kwargs: Any) -> str:
            return _mlflow_store(session)

        for name in ("_resolve_tracking_uri", "get_tracking_uri"):
            patches.set(module, name, resolve)

    after_import("wandb", wandb)
    after_import("mlflow.tracking._tracking_service.utils", mlflow)


def _mlflow_store(session: Session) -> str:
    return f"file://{session.path('mlruns')}"
