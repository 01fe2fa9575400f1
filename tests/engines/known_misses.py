"""What an engine is known to get wrong. known_misses.toml lists each such test, which is then a strict xfail.

`PYTHONPATH=tests python -m engines.known_misses` runs the tests and prints the list as it should be now, with the
reasons that are already given. `--write` saves it. Other arguments go to pytest, such as `-k static`.
"""

import json
import sys
import tomllib
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest
from engines.support import FalseError, Missed

FILE = Path(__file__).with_suffix(".toml")
FAILURES = {"misses": Missed, "false-errors": FalseError}
HEADER = "# Each test here is a strict xfail, with its reason. known_misses.py says how to refresh the list.\n"


@cache
def listed():
    return tomllib.loads(FILE.read_text(encoding="utf-8"))


def key_of(item):
    """The id of a test's parameters, which names the engine and the code."""
    return item.callspec.id if hasattr(item, "callspec") else item.name


class Refresher:
    """A pytest plugin. A test that `-k` leaves out keeps its entry, and a new entry has what the engine said."""

    def __init__(self):
        self.tables = {table: dict(listed()[table]) for table in FAILURES}
        self.broken = []

    @pytest.hookimpl(tryfirst=True)  # before -k deselects
    def pytest_collection_modifyitems(self, items):
        keys = set(map(key_of, items))
        for reasons in self.tables.values():
            for gone in reasons.keys() - keys:
                del reasons[gone]

    def pytest_runtest_makereport(self, item, call):
        key = key_of(item)
        if call.excinfo and not call.excinfo.errisinstance(tuple(FAILURES.values())):
            self.broken.append(item.nodeid)
        elif call.when == "call":
            for table, failure in FAILURES.items():
                if call.excinfo and call.excinfo.errisinstance(failure):
                    self.tables[table].setdefault(key, str(call.excinfo.value))
                else:
                    self.tables[table].pop(key, None)

    def text(self):
        lines = [HEADER]
        for table, reasons in self.tables.items():
            lines.append(f"\n[{table}]\n")
            lines += [f"{json.dumps(key)} = {json.dumps(reasons[key])}\n" for key in sorted(reasons)]
        return "".join(lines)


def main(arguments):
    refresher = Refresher()
    options = [argument for argument in arguments if argument != "--write"]
    with redirect_stdout(sys.stderr):
        status = pytest.main([str(FILE.parent), "-q", "--runxfail", "--tb=no", "-rN", *options], plugins=[refresher])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)
    if "--write" in arguments:
        FILE.write_text(refresher.text(), encoding="utf-8")
    else:
        print(refresher.text(), end="")
    if refresher.broken:
        sys.exit("\n".join(["These fail in a way that cannot be listed:", *refresher.broken]))


if __name__ == "__main__":
    main(sys.argv[1:])
