"""The workers of a pool import the same files. Reading another's IR takes a twentieth of the time to parse again."""

from __future__ import annotations

import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path

from gradlint.source import ir
from gradlint.source.parser import to_ir
from gradlint.source.text import Source
from gradlint.workspace.cache import write_whole


def to_shared_ir(folder: Path, source: Source) -> ir.Module:
    """As `to_ir`. `folder` must be private to this run, since a pickle is code."""
    entry = folder / hashlib.blake2b(os.fsencode(source.path) + source.text.encode(), digest_size=16).hexdigest()
    module: ir.Module
    try:
        module = pickle.loads(entry.read_bytes())
    except OSError:
        module = to_ir(source)
        with suppress(RecursionError):
            write_whole(entry, pickle.dumps(module, pickle.HIGHEST_PROTOCOL))
    return module
