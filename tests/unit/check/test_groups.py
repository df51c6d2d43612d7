from lockstep._check.groups import agreeing_groups, mismatches
from lockstep._render.sentences import sentence


def described(groups, anchor=None):
    return "; ".join(map(sentence, mismatches(groups, anchor)))


def test_the_odd_one_out_is_named_even_if_it_is_the_reference():
    groups = agreeing_groups(["a", "b", "c"], {frozenset("bc")}, {})
    assert described(groups) == "a differs from b and c"
    assert described(groups, "a") == "b and c differ from a (they agree with each other)"


def test_backends_of_one_engine_do_not_outvote_the_reference():
    groups = agreeing_groups(["a", "b", "c"], {frozenset("bc")}, {"a": "x", "b": "y", "c": "y"})
    assert described(groups) == "b and c differ from a (they agree with each other)"
