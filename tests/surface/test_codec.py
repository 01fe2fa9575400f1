import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from surface.support import seeded

from gradlint.record.codec import from_json, to_json
from gradlint.record.finding import Finding, Location, Skipped


class Colour(Enum):
    RED = frozenset({1})
    BLUE = frozenset({2})


@dataclass(frozen=True)
class Everything:
    pair: tuple[int, Location]
    places: dict[tuple[str, int], Location | None]
    names: Mapping[str, list[frozenset[int]]]
    colour: Colour | None
    scalar: int | str | None
    finding: Finding
    skipped: tuple[Skipped, ...]


def through_json(value):
    return from_json(type(value), json.loads(json.dumps(to_json(value))))


@seeded
@given(st.builds(Everything, finding=st.builds(Finding, victims=..., related=..., hints=...)))
def test_a_value_comes_back_as_it_was(value):
    assert through_json(value) == value


def test_a_missing_field_takes_its_default_and_a_derived_one_is_worked_out_again():
    @dataclass
    class Row:
        anything: Any
        added_later: tuple[int, ...] = (1,)
        derived: int = field(init=False, default=7)

    assert from_json(Row, {"anything": {"a": [1]}}) == Row({"a": [1]}) == through_json(Row({"a": [1]}))


def test_a_union_that_json_cannot_tell_apart_is_refused():
    @dataclass
    class Row:
        either: Location | Skipped

    with pytest.raises(TypeError, match="cannot tell"):
        through_json(Row(Location("a.py", 1, 1, 1, 1)))
