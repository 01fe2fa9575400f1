"""Finds PyTorch code that silently cuts the autograd graph.

The names in `__all__` are the public API, and every module is private. torch is imported only on use.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` for it would slow down the start of every pytest run
if TYPE_CHECKING:
    from gradlint.commands.assert_trains import assert_trains
    from gradlint.commands.check import check
    from gradlint.commands.watch import watch
    from gradlint.record.finding import Finding, Location, Report

__version__ = "0.1.0"
__all__ = ["Finding", "Location", "Report", "assert_trains", "check", "watch"]

_HOMES = {
    "Finding": "record.finding",
    "Location": "record.finding",
    "Report": "record.finding",
    "assert_trains": "commands.assert_trains",
    "check": "commands.check",
    "watch": "commands.watch",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'gradlint' has no attribute {name!r}")
        return getattr(import_module(f"gradlint.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
