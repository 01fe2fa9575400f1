"""Both commands on the labelled cases: `bench_accuracy.py [check|probe] [CASES]`. Exits with 1 on a missed target."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from labelled_cases import CASES, projects

TARGETS = {"check": (".", {"caught": 0.75}), "probe": ("train.py", {"caught": 0.9, "observed": 0.8})}


def judge(command, project):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(project.folder, Path(scratch, "project"))
        line = [sys.executable, "-m", "gradlint", command, "--output-format", "json", TARGETS[command][0]]
        done = subprocess.run(line, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode not in (0, 1):
        return ["failed"]
    found = json.loads(done.stdout)["findings"]
    errors = [each for each in found if each["severity"] == "error"]
    if not project.broken:
        return ["false error"] if errors else ["noted"] if found else []
    hits = [e for e in errors if project.blames_a_culprit(*(e["location"][k] for k in ("path", "line", "end_line")))]
    marks = {
        "caught": hits,
        "missed": not hits,
        "observed": any(each["evidence"] != "static" and each["victims"] for each in hits),
        "stray": len(errors) > len(hits),
    }
    return [mark for mark, holds in marks.items() if holds]


def score(command, cases):
    every = projects(cases)
    broken, tally = sum(project.broken for project in every), Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for project, marks in zip(every, pool.map(partial(judge, command), every), strict=True):
            tally.update(marks)
            for mark in set(marks) - {"caught", "observed"}:
                print(f"  {project.name}: {mark}")
    print(
        f"{command}: of {broken} bugs {tally['caught']} caught, {tally['observed']} observed, "
        f"{tally['stray']} with another error; of {len(every) - broken} correct projects "
        f"{tally['false error']} with an error, {tally['noted']} with a note; {tally['failed']} failed runs"
    )
    reached = all(tally[mark] >= share * broken for mark, share in TARGETS[command][1].items())
    return reached and not tally["false error"] and not tally["failed"]


if __name__ == "__main__":
    results = [score(command, sys.argv[2] if sys.argv[2:] else CASES) for command in sys.argv[1:2] or TARGETS]
    sys.exit(not all(results))
