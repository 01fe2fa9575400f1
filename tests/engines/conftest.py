import pytest
from engines import known_misses


@pytest.fixture(autouse=True)
def _plain_runs(monkeypatch):
    monkeypatch.setenv("GRADLINT_DEBUG", "1")  # a fault of the observer is raised
    monkeypatch.setattr("sys.dont_write_bytecode", True)


@pytest.fixture(autouse=True)
def _expect_known_misses(request):
    """A listed test must fail, and only in the listed way: a miss that turns into a false error is news."""
    key = known_misses.key_of(request.node)
    for table, failure in known_misses.FAILURES.items():
        if reason := known_misses.listed()[table].get(key):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=failure, strict=True))
