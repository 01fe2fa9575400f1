"""`gradlint.assert_trains`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from gradlint.report.words import some

if TYPE_CHECKING:
    from torch import Tensor, nn

    from gradlint.record.finding import Parameter

STEPS = 5
_MOST_NAMED = 10


def assert_trains(
    model: nn.Module,
    *inputs: object,
    loss: Callable[[Any], Tensor] | None = None,
    frozen: Iterable[str | nn.Module | Tensor] | str | nn.Module | Tensor = (),
) -> None:
    """Trains `model` on `inputs` for a few steps, and then puts it back as it was.

    Raises AssertionError, with gradlint's report, if that shows an error, if a parameter does not train, or if one in
    `frozen` does. `frozen` takes names and globs as in `named_parameters()`, submodules, and parameters. `loss` maps
    the model's output to a scalar; by default it is a random projection of all the tensors in the output.
    """
    __tracebackhide__ = True
    from gradlint.commands.rehearsal import rehearse, select

    fixed = select(model, frozen)
    report, rows = rehearse(model, inputs, loss, STEPS, allow=fixed)
    if report.exit_status:
        raise AssertionError(f"{type(model).__name__} does not train\n\n{report}")
    if faults := _faults(rows, fixed):
        raise AssertionError("\n".join([*faults, "", str(report)]))


def _faults(rows: Mapping[str, Parameter], fixed: Iterable[str]) -> list[str]:
    frozen = set(fixed)
    idle = [f"{name} ({row.status})" for name, row in rows.items() if name not in frozen and row.status != "trains"]
    moving = [name for name, row in rows.items() if name in frozen and row.status == "trains"]
    kinds = {"does not train, and is not listed in `frozen`": idle, "trains, although it is listed in `frozen`": moving}
    return [f"{fault}: {some(names, _MOST_NAMED)}" for fault, names in kinds.items() if names]
