import re

import pytest
from rule_pages import OVERVIEW, example, marked_lines, overview

from gradlint.record.catalog import RULES_FOLDER, find_rule, rules

HEADINGS = ["What it finds", "Why it matters", "Broken", "Fixed", "When it is intended"]
ROOT = OVERVIEW.parents[1]


def test_pages_and_docs_list_the_same_rules():
    names = [rule.name for rule in rules().values()]
    assert list(rules()) == sorted(rules())
    assert sorted(page.stem for page in RULES_FOLDER.glob("*.md")) == sorted(names)
    assert re.findall(r"^\| (GRD\d+) \| \[(.+?)\]", OVERVIEW.read_text(), re.MULTILINE) == [
        *zip(rules(), names, strict=True)
    ]


def test_the_overview_is_current():
    assert OVERVIEW.read_text() == overview(), "run `python tests/rule_pages.py`"


def test_every_code_that_the_source_reports_has_a_page_and_the_other_way_round():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "gradlint").rglob("*.py"))
    assert set(re.findall(r'"(GRD\d{3})"', source)) == set(rules())


@pytest.mark.parametrize("code", rules())
def test_page_has_the_common_layout(code):
    rule = rules()[code]
    assert find_rule(rule.name) is find_rule(code.lower()) is rule
    assert rule.page.startswith(f"# {code}: {rule.name}\n")
    assert re.findall(r"^## (.*)", rule.page, re.MULTILINE) == HEADINGS
    assert max(map(len, rule.page.splitlines())) <= 88
    assert len(marked_lines(example(code, "Broken"))) == 1
    assert marked_lines(example(code, "Fixed")) == []


@pytest.mark.parametrize("code", rules())
def test_advice_never_hides_the_bug(code):
    rule = rules()[code]
    advice = rule.help + rule.page.split("\n## Fixed\n")[1]
    assert not re.search(r"retain_graph|requires_grad = True|loss\.requires_grad", advice)
