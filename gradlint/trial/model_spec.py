"""What the model form of the probe is told on the command line. Standard library only: both processes parse it."""

from __future__ import annotations

import ast
import difflib
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

INPUT_HELP = (
    "For FILE.py:NAME, an input of the model, as [NAME=]SHAPE[:DTYPE[:LIMIT]]: "
    "4x3x32x32, 2x16:int:1000, mask=2x16:bool. Repeat it for several."
)
ARG_HELP = "For FILE.py:NAME, an argument of the class or factory, as [NAME=]VALUE: depth=2. Repeat it for several."

MOST_DIMENSIONS = 16
MOST_ELEMENTS = 2**30

# From the spellings that we accept to the attribute of torch. `float` follows the model's own precision.
_DTYPES = {
    "float": "float",
    "float32": "float32",
    "float64": "float64",
    "double": "float64",
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
    "complex64": "complex64",
    "complex128": "complex128",
    "int": "int64",
    "long": "int64",
    "int64": "int64",
    "int32": "int32",
    "uint8": "uint8",
    "bool": "bool",
}
LARGEST_LIMITS = {"int64": 2**63 - 1, "int32": 2**31, "uint8": 256}

# A shell user writes `bias=false`, and as a string that would be true.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_COUNT = re.compile(r"[0-9]{1,19}")
_TARGET = re.compile(r"(?P<path>.+\.py):(?P<name>[^/\\]*)", re.DOTALL)


class SpecError(ValueError):
    """Bad usage; the text is a finished message."""


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str = "float"
    limit: int | None = None  # integers are drawn from range(limit)
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> Input:
        name, rest = _split_name(text)
        try:
            shape, *options = rest.split(":")
            if len(options) > 2:
                raise SpecError("it has too many colons")
            dtype = _dtype(options[0]) if options else "float"
            return cls(_shape(shape), dtype, _limit(options[1], dtype) if options[1:] else None, name)
        except SpecError as error:
            raise SpecError(f"--input {text!r}: {error}") from None


@dataclass(frozen=True)
class Argument:
    value: object
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> Argument:
        """The value is a Python literal, or else plain text."""
        name, value = _split_name(text)
        if value.lower() in _WORDS:
            return cls(_WORDS[value.lower()], name)
        try:
            with warnings.catch_warnings(action="ignore"):
                return cls(ast.literal_eval(value), name)
        except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
            if re.search(r"""^\s*["']|[(\[{]""", value):
                raise SpecError(
                    f"--arg {text!r}: the value is not a Python literal; to pass an object, probe a function "
                    "that builds the model"
                ) from None
            return cls(value, name)


@dataclass(frozen=True)
class ModelSpec:
    path: Path
    name: str  # may be dotted, as in `Net.tiny`
    inputs: tuple[Input, ...] = ()
    arguments: tuple[Argument, ...] = ()

    @classmethod
    def parse(cls, target: str, inputs: Sequence[str] = (), arguments: Sequence[str] = ()) -> ModelSpec:
        """The model that the command line describes. Raises SpecError."""
        match = _TARGET.fullmatch(target)
        if not match or not all(part.isidentifier() for part in match["name"].split(".")):
            raise SpecError(f"{target!r} does not name a model: write FILE.py:NAME, such as models.py:Net")
        spec = cls(
            Path(match["path"]), match["name"], tuple(map(Input.parse, inputs)), tuple(map(Argument.parse, arguments))
        )
        _reject_repeats("--input", [given.name for given in spec.inputs])
        _reject_repeats("--arg", [given.name for given in spec.arguments])
        return spec


def is_model_target(text: str) -> bool:
    """Whether `text` is meant as FILE.py:NAME, well formed or not."""
    return _TARGET.fullmatch(text) is not None


def _split_name(text: str) -> tuple[str | None, str]:
    name, equals, rest = text.partition("=")
    return (name, rest) if equals and name.isidentifier() else (None, text)


def _shape(text: str) -> tuple[int, ...]:
    if text == "scalar":
        return ()
    sizes = text.split("x")
    if not all(map(_COUNT.fullmatch, sizes)):
        raise SpecError("a shape is sizes joined by `x`, such as 4x3x32x32, or the word `scalar`")
    if len(sizes) > MOST_DIMENSIONS:
        raise SpecError(f"a shape has at most {MOST_DIMENSIONS} dimensions")
    shape = tuple(map(int, sizes))
    if 0 in shape:
        raise SpecError("an empty batch would give no gradient; every size must be at least 1")
    if math.prod(shape) > MOST_ELEMENTS:
        raise SpecError(f"an input has at most {MOST_ELEMENTS:,} elements; a small batch is enough")
    return shape


def _dtype(text: str) -> str:
    if text in _DTYPES:
        return _DTYPES[text]
    close = difflib.get_close_matches(text, _DTYPES, n=1)
    advice = f"did you mean {close[0]}?" if close else f"use one of {', '.join(_DTYPES)}"
    raise SpecError(f"{text!r} is not a dtype; {advice}")


def _limit(text: str, dtype: str) -> int:
    if dtype not in LARGEST_LIMITS:
        raise SpecError("only an integer input takes a limit, as in 2x16:int:1000")
    if not _COUNT.fullmatch(text) or not 1 <= int(text) <= LARGEST_LIMITS[dtype]:
        raise SpecError(f"the limit must be a whole number from 1 to {LARGEST_LIMITS[dtype]}")
    return int(text)


def _reject_repeats(flag: str, names: Sequence[str | None]) -> None:
    for name in names:
        if name is not None and names.count(name) > 1:
            raise SpecError(f"{flag} {name} is given twice")
