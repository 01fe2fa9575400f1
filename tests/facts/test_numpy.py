"""rules/facts/numpy.toml, against real NumPy."""

import numpy as np
import pytest

from gradlint.record.facts import NUMPY


@pytest.mark.parametrize("name", sorted(NUMPY["fill_their_first"]))
def test_functions_that_write_into_their_first_argument(name):
    target, mask = np.zeros((2, 2)), np.eye(2, dtype=bool)
    places = {"at": ((0, 0),), "place": (mask,), "putmask": (mask,), "put": (0,), "put_along_axis": (mask * 1,)}
    axis = {"axis": 0} if name == "put_along_axis" else {}
    getattr(np.add if name == "at" else np, name)(target, *places.get(name, ()), 7.0, **axis)
    assert target[0, 0] == 7


@pytest.mark.parametrize("name", sorted(NUMPY["shape_only"]))
def test_functions_that_ignore_values(name):
    if name.endswith("_like") or name in ("shape", "size"):
        result = getattr(np, name)(np.full(3, np.nan))
        assert np.shape(result) == (3,) if name == "empty_like" else np.isfinite(result).all()
    else:
        assert len(getattr(np, name)(3)) == 3
