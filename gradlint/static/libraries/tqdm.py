"""tqdm. A progress bar is the iterable that it wraps."""

from __future__ import annotations

from gradlint.static.libraries import effects
from gradlint.static.libraries.registry import Library
from gradlint.static.python.values import Arguments, External, Unknown, Value
from gradlint.static.run import Run


def _bar(run: Run, call: Arguments) -> Value:
    return call.get(0, "iterable") or Unknown()


def _range(run: Run, call: Arguments) -> Value:
    return run.call(External("builtins.range"), call)


LIBRARIES = [
    Library(
        ("tqdm",), {"tqdm": _bar, "trange": _range, "tqdm().*": effects.only_looks, "tqdm.write": effects.only_looks}
    )
]
