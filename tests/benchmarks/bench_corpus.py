"""The findings on the pinned corpus, against those that have been read and judged. Exits with 1 on any difference."""

import csv
import json
import subprocess
import sys

from corpus import CHECK, HERE, corpus

MOST_FALSE_ERRORS, MOST_NOTES = 5, 30


def main():
    folder = corpus()
    done = subprocess.run([*CHECK, "--no-cache", "--output-format", "json", "."], cwd=folder, stdout=subprocess.PIPE)
    found = {
        (each["location"]["path"], str(each["location"]["line"]), each["rule"], each["severity"]): each["message"]
        for each in json.loads(done.stdout)["findings"]
    }
    with open(HERE / "corpus_findings.tsv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    judged = {(row["path"], row["line"], row["rule"], row["severity"]): row["verdict"] for row in rows}
    for key in sorted(found.keys() - judged.keys()):
        print("new, and not judged:", *key, found[key])
    for key in sorted(judged.keys() - found.keys()):
        print("gone:", *key)
    errors = [judged.get(key) for key in found if key[3] == "error"]
    false, notes = len(errors) - errors.count("bug"), len(found) - len(errors)
    lines = sum(path.read_bytes().count(b"\n") for path in folder.rglob("*.py"))
    print(f"{lines:,} lines: {errors.count('bug')} real bugs, {false} false errors, {notes} notes")
    return int(done.returncode > 1 or found.keys() != judged.keys() or false > MOST_FALSE_ERRORS or notes > MOST_NOTES)


if __name__ == "__main__":
    sys.exit(main())
