"""Text to a libcst tree."""

from __future__ import annotations

import ast
import re
import threading
import warnings

import libcst

from gradlint.source.parser.depth import plainly_shallow, too_deep
from gradlint.source.text import Source, Unreadable

_PYTHON_2 = re.compile(r"""\s*(?:(?:print|exec)\s+[\w'">]|except\s+[\w.]+\s*,\s*\w+\s*:|raise\s+\w+\s*,)""")


def parse(source: Source) -> libcst.Module:
    """Raises Unreadable."""
    plain = plainly_shallow(source.text)
    if not plain and (excess := too_deep(source.text)):
        offset, reason = excess
        raise Unreadable(f"past gradlint's limits: {reason}", source.locate(offset, offset + 1))
    try:
        return libcst.parse_module(source.text) if plain else _on_a_large_stack(source.text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # also failed validations, and Rust's panics, which are no Exception
        raise _explain(source, error) from error


def _on_a_large_stack(text: str) -> libcst.Module:
    """Code within the limits can take more than the usual 8 MiB."""
    from concurrent.futures import ThreadPoolExecutor

    usual = threading.stack_size(64 * 2**20)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(libcst.parse_module, text).result()
    finally:
        threading.stack_size(usual)


def _explain(source: Source, error: BaseException) -> Unreadable:
    """libcst lists the tokens that it expected, and gives no place for a tokenizer's error. Python says it better."""
    message = str(getattr(error, "message", error))
    placed = isinstance(error, libcst.ParserSyntaxError) and not message.startswith("tokenizer error")
    line, column = (error.raw_line, error.raw_column + 1) if placed else (1, 1)  # type: ignore[attr-defined]
    reason = "invalid syntax" if placed else message.removeprefix("tokenizer error: ")
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source.text)
        reason = f"libcst, the parser that gradlint uses, rejects this valid code ({reason[:200]})"
    except SyntaxError as better:
        # An older Python also stops at new syntax that is fine, well before the real mistake.
        if better.lineno and not (placed and _parses_through(source, better.lineno, line)):
            line, column, reason = better.lineno, better.offset or 1, better.msg
    except (ValueError, RecursionError, MemoryError):
        pass

    plain = Source(source.path, source.text)
    offset = plain.offset(line, column)
    offset = len(source.text.rstrip()) if offset is None or offset >= len(source.text) else offset
    if _PYTHON_2.match(plain.line(line) or ""):
        reason += " (this looks like Python 2)"
    if source.cells:
        reason = re.sub(r" \(detected at line \d+\)| on line \d+", "", reason)  # those count the joined cells
    return Unreadable(reason, source.locate(offset, offset))


def _parses_through(source: Source, early: int, late: int) -> bool:
    """Whether libcst read on past the statement at line `early`, before it stopped at line `late`."""
    from gradlint.source.statements import statements

    plain = Source(source.path, source.text)
    first, last = plain.offset(early) or 0, plain.offset(late) or len(source.text)
    # libcst reports the token after the one that it could not take, which may start the next statement.
    return sum(first < statement.start <= last for statement in statements(plain) if statement.code) > 1
