import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sksa_train.model.per_layer import MAX_LAYERS, expand, parse

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
lists = st.lists(st.integers(0, 99999), max_size=3).map(lambda x: (str(x), x))
patterns = st.recursive(
    lists,
    lambda inner: (
        st.tuples(inner, inner).map(lambda x: (f"{x[0][0]} + {x[1][0]}", x[0][1] + x[1][1]))
        | st.tuples(inner, st.integers(0, 3)).map(lambda x: (f"({x[0][0]})*{x[1]}", x[0][1] * x[1]))
    ),
    max_leaves=5,
)


def test_the_published_pattern():
    assert expand("([128]*3+[16384])*6", 24) == (128, 128, 128, 16384) * 6


@pytest.mark.parametrize("pattern", ["[cksa]*3 + [sksa]", "3*[cksa,]+[sksa]", ["cksa", "cksa", "cksa", "sksa"]])
def test_a_period_repeats(pattern):
    assert expand(pattern, 8) == ("cksa", "cksa", "cksa", "sksa") * 2


@quick
@given(patterns)
def test_lists_add_and_multiply_as_in_python(case):
    text, value = case
    assert len(value) > MAX_LAYERS or parse(text) == value


@quick
@given(st.text("[]()+*, 0129aZ_-.²", max_size=24))
def test_any_text_gives_a_value_or_a_message(text):
    try:
        assert isinstance(parse(text), int | str | list)
    except ValueError as error:
        assert str(error).startswith(("has ", "uses ", "holds ", "expands ", "nests "))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", r"has '\(' where the end belongs"),
        ("[1]*99999999999", "more than 4096"),
        ("(([1]*4000)*4000)*4000", "more than 4096"),
        ("[1]*" + "9" * 5000, "more than 4096|where the end belongs"),
        ("[1]*9**9", "where a value belongs"),
        ("[" + "999999999*" * 9 + "9]", "too large"),
        ("(" * 5000, "nests deeper"),
        ("[1]+" * 20000, "longer than"),
        ("[[1]]", "list inside a list"),
        ("[1, 2, 3]", "3 entries for 4 layers"),
        ("[]", "0 entries"),
        ("", "has the end where"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        expand(text, 4)
