"""The pinned corpus, installed on first use. GRADLINT_CORPUS names a folder that already has it."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE.parents[1] / ".bench"
CHECK = [sys.executable, "-m", "gradlint", "check", "--isolated", "--no-respect-gitignore"]


def corpus():
    folder = Path(os.environ.get("GRADLINT_CORPUS") or WORK / "corpus").resolve()
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, "-r", HERE / "corpus.txt"], check=True)
    return folder
