import numpy as np

from lockstep._check.truth import farther_side, majority
from lockstep._render.sentences import sentence

Y = np.float32([1, 2, 3])


def test_the_farther_side_is_blamed_with_all_that_are_as_far():
    blame = farther_side({"a": -Y, "b": Y, "c": -Y}, ["a", "b"], Y, "the truth", 5)
    assert sentence(blame) == "a and c are probably wrong: the truth is nearer to b"


def test_a_truth_that_is_far_from_both_blames_neither():
    assert farther_side({"a": Y + 1, "b": Y + 2}, ["a", "b"], Y, "the truth", 5) is None


def test_an_overflow_is_the_farther_side():
    assert farther_side({"a": Y + 1, "b": Y * np.inf}, ["a", "b"], Y, "the truth", 5).backends == ["b"]


def test_two_engines_outvote_one():
    assert majority([["a", "b"], ["c"]], {"a": "x", "b": "y", "c": "z"}).backends == ["c"]


def test_two_backends_of_one_engine_do_not():
    assert majority([["a", "b"], ["c"]], {"a": "x", "b": "x", "c": "z"}) is None
