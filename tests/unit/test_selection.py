"""What `lazy`, `share` and their variables select."""

import random

import pytest

import rankgroups as rg
from rankgroups._layout import selection


@pytest.mark.parametrize(
    ("text", "taken"),
    [
        ("", ""),
        ("False", ""),
        ("1", "abc"),
        ("a, b", "ab"),
        ("-a", "bc"),
        ("true,-a,-c", "b"),
        ("a,b,-a", "b"),
    ],
)
def test_a_variable_and_an_argument_select_alike(text, taken):
    chosen = selection.from_text(text, "X")
    assert ("".join(filter(chosen.has, "abc")), bool(chosen)) == (taken, bool(taken))
    items = [item.strip() for item in text.split(",") if item.strip("- ") in tuple("abc")]
    assert selection.from_argument(items or bool(taken), "x", "abc") == chosen


@pytest.mark.parametrize("text", ["2", "a,,b", "a,", "-", "-1", "a,1", "0,a"])
def test_a_bad_variable_is_refused(text):
    with pytest.raises(rg.LayoutError, match=f"X is '{text}'; set it to"):
        selection.from_text(text, "X")


def test_a_label_that_begins_with_a_dash_is_still_that_label():
    assert selection.from_argument(["-a"], "x", ["-a", "a"]).only == {"-a"}


def test_any_labels_can_be_written_in_a_variable():
    rng = random.Random(0)
    parts = ["-", ",", " ", "%41", "1", "0", "true", "é", "\n", "a", "'", "٣"]
    for _ in range(2000):
        labels = {
            "".join(rng.choices(parts, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 3))
        }
        assert selection.from_text(selection.to_text(labels), "X").only == labels
