import pytest

from gradlint.record.names import subject

MODEL = [f"net.blocks.{index}.{part}" for index in range(5) for part in ("gate.weight", "out.weight", "out.bias")]


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (MODEL, "`net.blocks.*`"),
        (MODEL[:1], "`net.blocks.0.gate.weight`"),
        (MODEL[1:3], "`net.blocks.0.out.*`"),
        (MODEL[::3], "`net.blocks.*.gate.weight`"),
        (MODEL[:6], "`net.blocks.0.*` and `net.blocks.1.*`"),
        (MODEL[:12], "`net.blocks.0.*`, `net.blocks.1.*` and 2 more"),
        (["hops['a'].weight", "hops['b'].weight"], "`hops[*]`"),
    ],
)
def test_a_glob_never_covers_what_is_not_meant(names, text):
    assert str(subject(names, [*MODEL, "mix"])) == text
