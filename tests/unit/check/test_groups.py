from lockstep._check.groups import agreeing_groups, describe_split


def test_the_odd_one_out_is_named_even_if_it_is_the_reference():
    groups = agreeing_groups(["a", "b", "c"], {frozenset("bc")})
    assert describe_split(groups, None) == "a differs from b and c"
    assert describe_split(groups, "a") == "b and c differ from a (they agree with each other)"
