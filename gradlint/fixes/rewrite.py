"""One file's bytes and findings in, its fixed bytes out."""

from __future__ import annotations

import io
import tokenize
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import libcst as cst

from gradlint.fixes.containers import register_container
from gradlint.fixes.keywords import create_graph, non_reentrant
from gradlint.fixes.leaf import wrap_last
from gradlint.fixes.proofs import forces_a_loss
from gradlint.fixes.stack import stack_tensors
from gradlint.fixes.tree import Edit, Fix, Tree
from gradlint.record.finding import Finding

FIXERS: dict[str, Callable[[Tree, Finding], Fix | None]] = {
    "GRD301": stack_tensors,
    "GRD307": create_graph,
    "GRD308": non_reentrant,
    "GRD401": wrap_last,
    "GRD402": register_container,
}


@dataclass(frozen=True)
class Rewritten:
    data: bytes
    encoding: str
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]


def rewrite(data: bytes, findings: Sequence[Finding]) -> Rewritten | None:
    """libcst finds the places, and the edits are spliced into the text, so that every other byte stays as it was."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding)
        if text.encode(encoding) != data:
            return None
        return _rewrite(Tree(text), encoding, findings)
    except (SyntaxError, UnicodeError, cst.ParserSyntaxError, RecursionError):
        # libcst's metadata recurses, and gives up on some valid code, such as a 400-branch `elif`.
        return None


def _rewrite(tree: Tree, encoding: str, findings: Sequence[Finding]) -> Rewritten | None:
    edits: list[Edit] = []
    fixed, warnings = [], []
    for finding in sorted(findings, key=lambda finding: finding.location.order):
        if finding.rule.startswith("GRD3") and forces_a_loss(tree):
            continue
        fix = FIXERS[finding.rule](tree, finding)
        if fix is None or any(new.overlaps(old) for new in fix.edits for old in edits):
            continue
        edits += fix.edits
        fixed.append(finding)
        if fix.warning:
            warnings.append(f"{finding.location.path}:{finding.location.line}: {fix.warning}")
    if not edits:
        return None
    text, end = "", 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        text += tree.text[end : edit.start] + edit.text
        end = edit.end
    text += tree.text[end:]
    cst.parse_module(text)
    return Rewritten(text.encode(encoding), encoding, tuple(fixed), tuple(warnings))
