import re
from fnmatch import fnmatchcase

import pytest
from observer.support import examples, line_of, observe, summary, write

CORRECT, BROKEN = examples("correct.md"), examples("broken.md")


@pytest.mark.parametrize("title", CORRECT)
def test_correct_code_is_quiet(title, tmp_path):
    seen, error = observe(write(tmp_path, CORRECT[title]))
    if error:
        raise error
    tolerated = re.findall(r"# note (GRD\d+)", CORRECT[title])
    assert [found for found in summary(seen) if found[1] == "error" or found[0] not in tolerated] == []
    assert seen.backward_passes


@pytest.mark.parametrize("title", BROKEN)
def test_a_bug_is_one_error_on_its_line(title, tmp_path):
    script = write(tmp_path, BROKEN[title])
    [(rule, victim)] = re.findall(r"# (GRD\d+) (\S+)", BROKEN[title])
    seen, error = observe(script)
    if error and not seen.crash_explained:
        raise error
    assert [found[:3] for found in summary(seen)] == [(rule, "error", line_of(script, f"# {rule}"))], summary(seen)
    [finding] = seen.findings
    assert any(fnmatchcase(name, victim) for name in finding.victims), finding.victims
    assert "retain_graph" not in finding.help
