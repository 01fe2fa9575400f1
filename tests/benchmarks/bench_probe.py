"""How much longer `gradlint probe` takes on a 3-step script than `python` does. Exits with 1 on a missed target."""

import compileall
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gradlint

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
# The last one has no optimizer, so torch starts sooner, and gradlint's own share is the largest.
SCRIPTS = ("core-concatenated-codes/clean", "core-blend-by-vector/broken", "core-average-by-data-add/clean")
MOST = 1.5
ROUNDS = 5


def measure(command, folder):
    """(wall, CPU) in seconds. The CPU time counts the script's process too."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != ("gradlint" in command and folder.name == "broken"):
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    # As pip does on install. A checkout under PYTHONDONTWRITEBYTECODE would be compiled anew at each start.
    compileall.compile_dir(Path(gradlint.__file__).parent, quiet=1)
    missed = False
    for script in SCRIPTS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(CASES / script, Path(scratch, script))
            # In turns, so that a busy machine slows both alike. The first round only warms the disk cache.
            rounds = [
                (*measure(["train.py"], folder), *measure(["-m", "gradlint", "probe", "train.py"], folder))
                for _ in range(ROUNDS + 1)
            ][1:]
        wall, cpu, probed_wall, probed_cpu = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{script}: python {wall:.2f} s, probe {probed_wall:.2f} s; "
            f"{probed_wall / wall:.2f} times the time (target: {MOST}), {probed_cpu / cpu:.2f} times the CPU"
        )
        missed |= probed_wall / wall > MOST
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
