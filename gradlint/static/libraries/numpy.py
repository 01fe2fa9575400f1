"""NumPy and the libraries that work on its arrays. A value that goes through them loses its history."""

from __future__ import annotations

from gradlint.record.cut_kinds import CutKind
from gradlint.record.facts import NUMPY
from gradlint.static import graph
from gradlint.static.libraries.registry import Library
from gradlint.static.libraries.torch import tensors, writes
from gradlint.static.python.values import Arguments, Value
from gradlint.static.run import Run
from gradlint.static.values import Kind, Tensor


def _call(run: Run, path: str, call: Arguments) -> Value:
    name = path.rpartition(".")[2]
    if name in NUMPY["shape_only"] or ".random." in path:
        return graph.constant(run, call.site, Kind.ARRAY)
    result = tensors.leave_torch(run, CutKind.ARRAY, path, call)
    filled = call.get(0 if name in NUMPY["fill_their_first"] else -1, *sorted(NUMPY["output_keywords"]))
    if type(filled) is Tensor and type(result) is Tensor:
        writes.in_place(run, filled, "put_", [result], call.site)
    return result


LIBRARIES = [Library(("cv2", "librosa", "numpy", "scipy", "skimage", "sklearn"), other_calls=_call)]
