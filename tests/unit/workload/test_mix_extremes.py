"""The sizes that a symbolic build is told of, beyond those that are timed."""

import numpy as np

from lockstep._workload.mix import Mix


def extremes(sampled, others):
    requests = [{"x": np.zeros(shape)} for shape in sampled]
    mix = Mix(requests, [({"x": shape}, 1) for shape in (*sampled, *others)], {})
    return [shapes["x"] for shapes in mix.unsampled_extremes()]


def test_the_shortest_and_the_longest_are_added_if_the_sample_lacks_them():
    assert extremes([(1, 3), (1, 6)], [(1, 2), (1, 4), (1, 9), (1, 12)]) == [(1, 2), (1, 12)]
    assert extremes([(1, 3), (1, 6)], [(1, 4)]) == []


def test_so_is_a_shape_in_which_two_sizes_part_that_the_sample_has_equal():
    assert extremes([(2, 2), (9, 9)], [(4, 4), (4, 5)]) == [(4, 5)]
