import numpy as np
import pytest

from lockstep._check.ties import only_ties_differ


@pytest.mark.parametrize(("picked", "ties"), [([2, 1], True), ([1, 3], False), ([1, 1], False), ([1, -2], False)])
def test_indices_may_differ_only_where_values_tie(picked, ties):
    values = np.array([[0.0, 5.0, 5.0, 4.0]])
    assert only_ties_differ(np.array([picked]), np.array([[1, 2]]), values, -1, 1e-4) is ties
