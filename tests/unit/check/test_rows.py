import numpy as np
import pytest

from lockstep._check.rows import reordered_like


@pytest.mark.parametrize("rows", [40, 4000])
def test_rows_are_matched_within_their_own_batch_item(rows):
    reference = np.random.default_rng(4).random((2, rows, 6))
    assert np.array_equal(reordered_like(reference[:, ::-1], reference), reference)
    assert not np.array_equal(reordered_like(reference[::-1], reference), reference)
