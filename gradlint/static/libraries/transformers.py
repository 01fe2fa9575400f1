"""Hugging Face Transformers: a subclass of its trainer, and the settings of its models."""

from __future__ import annotations

from gradlint.static.libraries import effects
from gradlint.static.libraries.registry import BaseClass, Library
from gradlint.static.libraries.torch import autograd
from gradlint.static.python import classes, functions
from gradlint.static.python.values import Instance, Site
from gradlint.static.run import Run
from gradlint.static.values import OUTSIDE


def _train(run: Run, trainer: Instance, site: Site) -> None:
    result = functions.call_with_unknowns(run, classes.bound_member(run, trainer, "compute_loss"), site, [], OUTSIDE)
    autograd.returned_loss(run, result, run.last_return or site)


_TRAINER = BaseClass(
    is_harmless=False,
    methods={"log": effects.only_looks},
    attributes={"accelerator": "accelerate.Accelerator()"},
    entry="compute_loss",
    train=_train,
)
_OTHER = BaseClass(is_harmless=False, attributes={"config": ""})

LIBRARIES = [
    Library(("transformers",), bases={"Trainer": _TRAINER, "Seq2SeqTrainer": _TRAINER, "transformers.*": _OTHER})
]
