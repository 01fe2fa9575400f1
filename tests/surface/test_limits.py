"""The limits of nesting, which stand between a user's file and a segfault in libcst."""

import ast
import io
import tokenize

import pytest
from hypothesis import given
from hypothesis import strategies as st
from surface.support import REPOSITORY, seeded

from gradlint.source.lexer import tokens
from gradlint.source.parser import depth
from gradlint.source.parser.depth import MOST_BRACKETS, MOST_BRANCHES, MOST_OPERATORS, plainly_shallow, too_deep

CHAINS = {
    "sum": lambda n: "x = " + " + ".join("a" * n),
    "power": lambda n: "x = " + " ** ".join("a" * n),
    "minus": lambda n: "x = " + "-" * n + "a",
    "not": lambda n: "x = " + "not " * n + "a",
    "attribute": lambda n: "x = a" + ".b" * n,
    "call": lambda n: "x = a" + "()" * n,
    "strings": lambda n: "x = (" + '"a"\n' * n + ")",
    "conditional": lambda n: "x = " + "a if b else " * n + "c",
    "lambda": lambda n: "x = " + "lambda a, b: " * n + "a",
    "default": lambda n: "x = " + "lambda a=" * n + "1" + ": 1" * n,
    "comprehension": lambda n: "x = [a " + "for a, b in c " * n + "]",
    "continued": lambda n: "x = " + " + \\\n".join("a" * n),
    "field": lambda n: 'x = f"{' + "+".join("a" * n) + '}"',
}
NESTS = {
    "list": lambda n: "x = " + "[" * n + "]" * n,
    "call": lambda n: "x = " + "f(\n" * n + ")" * n,
    "unclosed": lambda n: "x = " + "(" * n,
}


@pytest.mark.parametrize("kind", CHAINS)
def test_a_chain_is_refused_only_past_the_limit(kind):
    assert too_deep(CHAINS[kind](MOST_OPERATORS - 5)) is None
    assert not plainly_shallow(CHAINS[kind](MOST_OPERATORS - 5))
    assert "operators" in too_deep(CHAINS[kind](MOST_OPERATORS + 5))[1]


@pytest.mark.parametrize("kind", NESTS)
def test_brackets_are_refused_only_past_the_limit(kind):
    assert too_deep(NESTS[kind](MOST_BRACKETS)) is None
    assert not plainly_shallow(NESTS[kind](MOST_BRACKETS + 1))
    assert "brackets" in too_deep(NESTS[kind](MOST_BRACKETS + 1))[1]


def test_branches_count_by_the_chain_and_not_by_the_file():
    def chain(length):
        return "if a:\n    pass\n" + "elif b:\n    pass\n" * length

    assert too_deep(chain(MOST_BRANCHES) * 3) is None
    assert "`elif`" in too_deep(chain(MOST_BRANCHES + 1))[1]


@pytest.mark.parametrize(
    "text",
    [
        "x = [" + "-1.5, " * 20_000 + "]",
        "x = {" + "'a': dict(b=(1, 2), c=[3]),\n" * 5000 + "}",
        "x = '" + "(+" * 10_000 + "'",
        "# " + "(+" * 10_000,
    ],
    ids=["numbers", "table", "string", "comment"],
)
def test_wide_code_passes_the_quick_screen(text):
    assert plainly_shallow(text) and too_deep(text) is None


def _compound(inner):
    shapes = ["{}+{}", "({},{})", "[{},{}]", "({})({})", "({})[{}]", "(lambda a,b={}:{})", "[a for a,b in({})if({})]"]
    return st.builds(str.format, st.sampled_from(shapes), inner, inner)


@seeded
@given(st.recursive(st.sampled_from(["a", "-a", "a.b.c", "'(,'", "1"]), _compound, max_leaves=30), st.integers(4, 40))
def test_the_quick_screen_passes_nothing_that_the_exact_count_refuses(expression, limit):
    ast.parse(expression)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(depth, "MOST_OPERATORS", limit)
        patch.setattr(depth, "_PLAIN_OPERATORS", limit)
        assert not (plainly_shallow(expression) and too_deep(expression))


def test_the_lexer_finds_the_comments_that_python_finds():
    for path in (REPOSITORY / "gradlint" / "source").rglob("*.py"):
        text = path.read_text()
        theirs = [t.string for t in tokenize.generate_tokens(io.StringIO(text).readline) if t.type == tokenize.COMMENT]
        assert [text[start:end] for kind, start, end in tokens(text) if kind == "comment"] == theirs


@pytest.mark.parametrize("literal", ['f"{d["#"]}"', "f'{x:#>{w}} {{'", 'f"""{x # why\n}"""', r'rb"\"#"', "t'{x!r}#'"])
def test_a_string_is_one_token_whatever_it_holds(literal):
    assert next(tokens(literal + " + 1")) == ("string", 0, len(literal))
