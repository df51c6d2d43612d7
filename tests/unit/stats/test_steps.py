import numpy as np
import pytest

from lockstep._stats.steps import find_steps


def noisy(levels, seed, noise=0.015):
    return [*np.asarray(levels) * np.random.default_rng(seed).lognormal(0, noise, len(levels))]


@pytest.mark.parametrize("seed", range(8))
def test_a_step_of_a_tenth_is_found_at_its_report_and_none_in_a_flat_series(seed):
    at = 8 + 3 * seed
    assert find_steps(noisy([2.0] * at + [2.2] * (40 - at), seed)) == [(at, pytest.approx(1.1, abs=0.025))]
    assert find_steps(noisy([2.0] * 40, seed)) == []


def test_a_regression_and_its_fix_are_two_steps():
    assert [at for at, _ in find_steps(noisy([1] * 15 + [1.3] * 10 + [1] * 15, 0))] == [15, 25]


@pytest.mark.parametrize("values", [[], [1.0], [1.0] * 30, [1.0] * 14 + [3.0] + [1.0] * 15, [1.0] * 15 + [1.01] * 15])
def test_an_outlier_or_a_tiny_change_is_no_step(values):
    assert find_steps(values) == []
