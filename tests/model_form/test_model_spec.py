import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlint.trial.model_spec import MOST_ELEMENTS, Argument, Input, ModelSpec, SpecError, is_model_target

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4x3x32x32", Input((4, 3, 32, 32))),
        ("8", Input((8,))),
        ("scalar:double", Input((), "float64")),
        ("2x16:int", Input((2, 16), "int64")),
        ("2x16:long:1000", Input((2, 16), "int64", 1000)),
        ("mask=2x16:bool", Input((2, 16), "bool", name="mask")),
    ],
)
def test_inputs(text, expected):
    assert Input.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "sizes joined by `x`"),
        ("4,3", "sizes joined by `x`"),
        ("4x-3", "sizes joined by `x`"),
        ("4x²", "sizes joined by `x`"),
        ("9" * 5000, "sizes joined by `x`"),
        ("4x0", "at least 1"),
        ("99999x99999", "at most 1,073,741,824 elements"),
        ("1x" * 16 + "1", "at most 16 dimensions"),
        ("4:flaot", "did you mean float?"),
        ("4:100", "use one of"),
        ("4:float:3", "only an integer input"),
        ("4:int:0", "from 1 to"),
        ("4:uint8:257", "from 1 to 256"),
        ("4:int:3:3", "too many colons"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_input_names_itself_and_the_cause(text, cause):
    with pytest.raises(SpecError) as raised:
        Input.parse(text)
    assert str(raised.value).startswith(f"--input {text!r}: ")
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("64", Argument(64)),
        ("rate=1e-3", Argument(0.001, "rate")),
        ("sizes=[8, 4]", Argument([8, 4], "sizes")),
        ("bias=false", Argument(False, "bias")),
        ("norm=None", Argument(None, "norm")),
        ("act=gelu", Argument("gelu", "act")),
        ("name='10'", Argument("10", "name")),
        ("path=runs/a=b.pt", Argument("runs/a=b.pt", "path")),
        ("{'a=b': 1}", Argument({"a=b": 1})),
    ],
)
def test_arguments(text, expected):
    assert Argument.parse(text) == expected


@pytest.mark.parametrize("text", ["sizes=[8, 4", "act=nn.GELU()", "name='open", "x=" + "(" * 1000])
def test_what_is_meant_as_code_is_not_passed_as_text(text):
    with pytest.raises(SpecError, match="not a Python literal"):
        Argument.parse(text)


def test_targets():
    assert ModelSpec.parse(r"C:\src\net.py:Net.tiny") == ModelSpec(Path(r"C:\src\net.py"), "Net.tiny")
    assert not any(map(is_model_target, ["train.py", r"C:\train.py", "a.py:b/train.py"]))
    for bad in ["models.py:", "models.py:Net()", "models.py:1"]:
        assert is_model_target(bad)
        with pytest.raises(SpecError, match=r"write FILE\.py:NAME"):
            ModelSpec.parse(bad)
    with pytest.raises(SpecError, match="--input x is given twice"):
        ModelSpec.parse("m.py:Net", ["x=1", "x=2"])


@seeded
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 10**9), st.sampled_from([None, "ids", "é"]))
def test_any_shape_is_read_back(shape, limit, name):
    text = f"{name}=" * bool(name) + "x".join(map(str, shape)) + f":int:{limit}"
    assert Input.parse(text) == Input(tuple(shape), "int64", limit, name)


PIECES = [*"x=:0123456789-.,'\"[]{}()\\\0 \n", "int", "bool", "scalar", ".py:", "1e999", "\ud800", "9" * 30]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=10).map("".join))
def test_any_text_is_parsed_or_refused_in_words(text):
    for parse in (Input.parse, Argument.parse, ModelSpec.parse):
        try:
            parsed = parse(text)
        except SpecError as error:
            assert repr(text) in str(error)
        else:
            assert all(1 <= size <= MOST_ELEMENTS for size in getattr(parsed, "shape", ()))


def test_parsing_needs_no_torch():
    code = "import sys, gradlint.trial.model_spec; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
