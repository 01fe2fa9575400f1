"""What a run showed, as plain data. It needs no torch, so it can cross to the process that reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from gradlint.record.finding import Finding, ListedCut, Location, Parameter, Related, Skipped

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """How far the run has got."""

    backward_passes: int  # `backward` and `autograd.grad` calls that have ended, nested ones aside
    optimizer_steps: tuple[int, ...]  # for each place that builds optimizers, the steps they took; 0 for an idle one
    in_step: bool = False  # inside `optimizer.step`, as an LBFGS closure is: a poor moment to stop


@dataclass(frozen=True)
class SeenTrainable:
    """What the merge needs to know of one row of the table, beyond its status."""

    name: str
    places: tuple[Location, ...]  # the user's calls that made it, innermost first
    optimized: bool  # an optimizer that stepped holds it, or the code updates it by hand


@dataclass(frozen=True)
class Sighting:
    """A line at which the run saw values of trainables lose their history."""

    places: tuple[Location, ...]  # the user's calls, innermost first
    rule: str
    sources: tuple[str, ...]
    reached_loss: bool


@dataclass(frozen=True)
class Observation:
    findings: tuple[Finding, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    cuts: tuple[ListedCut, ...] = ()  # those that no finding blames
    steps: int = 0  # of the busiest optimizer, or backward passes where none stepped
    backward_passes: int = 0
    crash_explained: bool = False
    notices: tuple[str, ...] = ()
    device: str = "cpu"  # where the trainables are, as torch itself names it
    trainables: tuple[SeenTrainable, ...] = ()
    sightings: tuple[Sighting, ...] = ()
    ran: tuple[Location, ...] = ()  # the user's expressions that were seen at work on tensors
    complete: bool = False  # the code ran to its end
    lost_graph: bool = False  # the run ended with a loss that does not require grad
    skipped: tuple[Skipped, ...] = ()

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for finding in data["findings"]:
            finding["hints"] = sorted(finding["hints"])
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Observation:
        return _revived(
            cls,
            data,
            {
                "findings": tuple(map(_finding, data["findings"])),
                "parameters": tuple(map(_parameter, data["parameters"])),
                "cuts": tuple(
                    ListedCut(Location(**cut["location"]), cut["operation"], tuple(cut["sources"]))
                    for cut in data["cuts"]
                ),
                "ran": tuple(Location(**place) for place in data["ran"]),
                "skipped": tuple(Skipped(**row | {"location": Location(**row["location"])}) for row in data["skipped"]),
                "notices": tuple(data["notices"]),
                "trainables": tuple(SeenTrainable(**row | {"places": _places(row)}) for row in data["trainables"]),
                "sightings": tuple(
                    Sighting(**row | {"places": _places(row), "sources": tuple(row["sources"])})
                    for row in data["sightings"]
                ),
            },
        )


def _revived(kind: Callable[..., T], data: dict[str, Any], converted: dict[str, Any]) -> T:
    return kind(**data | converted)


def _places(row: dict[str, Any]) -> tuple[Location, ...]:
    return tuple(Location(**place) for place in row["places"])


def _finding(data: dict[str, Any]) -> Finding:
    return _revived(
        Finding,
        data,
        {
            "location": Location(**data["location"]),
            "victims": tuple(data["victims"]),
            "related": tuple(Related(item["label"], Location(**item["location"])) for item in data["related"]),
            "hints": frozenset(data["hints"]),
        },
    )


def _parameter(data: dict[str, Any]) -> Parameter:
    blamed = data["blamed"] and Location(**data["blamed"])
    return _revived(Parameter, data, {"shape": tuple(data["shape"]), "blamed": blamed})
