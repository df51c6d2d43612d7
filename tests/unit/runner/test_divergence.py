import numpy as np

from lockstep._runner.scenarios.generation.divergence import first_divergent_token

REFERENCE = np.float32([[[9, 0, 0], [0, 5, 4], [7, 0, 7 - 1e-5]]] * 2)
FED = REFERENCE.argmax(-1)


def changed(*places):
    logits = REFERENCE.copy()
    for place, value in places:
        logits[place] = value
    return first_divergent_token(logits, REFERENCE, FED)


def test_the_same_choices_do_not_part():
    assert changed(((0, 1, 2), 4.9)) is None


def test_a_swap_within_rounding_is_a_tie():
    found = changed(((0, 2, 2), 7.00001))
    assert (found.step, found.is_tie) == (2, True)


def test_the_earliest_step_of_any_row_counts_and_a_wide_gap_is_no_tie():
    found = changed(((0, 2, 2), 7.00001), ((1, 1, 2), 6))
    assert (found.step, found.row, found.gap, found.is_tie) == (1, 1, 1, False)


def test_a_large_error_is_no_tie_even_where_the_reference_has_one():
    assert not changed(((0, 2, 2), 20)).is_tie
