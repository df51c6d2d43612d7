import numpy as np
import pytest

from lockstep._check.loss import lost_in, pooled

Y = np.float32([1, -2, 3, 5])


@pytest.mark.parametrize("mask", [-65504, -1e4, -np.inf])
def test_each_precision_may_have_its_own_mask_value(mask):
    lost = lost_in(np.float32([*(Y * 1.1), mask]), np.float32([*Y, -1e9]))
    assert (lost.rel_rms, lost.not_finite) == (pytest.approx(0.1, rel=1e-5), 0)


def test_a_lost_mask_and_an_overflow_count():
    assert lost_in(np.float32([*Y, 0]), np.float32([*Y, -1e9])).rel_rms == pytest.approx(1)
    assert lost_in(np.float32([1, -2, 3, np.inf]), Y).not_finite == 1


def test_sets_are_pooled_and_labels_counted():
    assert pooled([lost_in(Y, Y), lost_in(Y / 1e3, -Y / 1e3)]).rel_rms == pytest.approx(2e-3, rel=1e-3)
    labels = lost_in(np.int64([1, 900, 3]), np.int64([1, 2, 3]))
    assert (labels.rel_rms, labels.equal_labels, labels.labels) == (None, 2, 3)
