"""The table of verdicts, on noise whose size is known."""

import numpy as np
import pytest

from lockstep._check.fingerprint import outputs_in, scales_in, take_fingerprint
from lockstep._check.rounding import Scales, noise_of
from lockstep._check.rule import Arrays, by_noise, by_tolerance

RANDOM = np.random.default_rng(0)
Y = RANDOM.standard_normal((8, 500)).astype(np.float32)
MASKED = np.where(np.arange(500) % 5 > 0, np.float32(-1e9), Y)
PIXELS = RANDOM.integers(1, 250, (3, 100, 100)).astype(np.uint8)


def moved(array, size, seed=1):
    return (array + size * np.random.default_rng(seed).standard_normal(array.shape)).astype(array.dtype)


def measured(runs):
    scales = Scales.of(runs[0])
    return [(noise_of(runs, scales, "y", 0), scales)]


def noise(array, size):
    return measured([moved(array, size, seed) for seed in range(10, 16)])


def outcome(output, reference, measurements, tolerance=1e-4):
    ruling = by_noise(Arrays(output, reference), tolerance, measurements)
    found = {"mismatch": ruling.comparison.difference, "weak": ruling.proves_little}
    remark = {"note": "explained", "undecided": "undecided"}[ruling.remark.severity] if ruling.remark else "agree"
    return next((name for name, value in found.items() if value), remark)


def stepped(count, by=1, seed=0):
    copy = PIXELS.copy()
    copy.flat[np.random.default_rng(seed).choice(copy.size, count, replace=False)] += by
    return copy


@pytest.mark.parametrize(
    ("error", "rounding", "wanted"),
    [
        (3e-5, 3e-5, "agree"),
        (1e-3, 1e-3, "explained"),
        (0.1, 0.1, "weak"),
        (5e-5, 1e-6, "mismatch"),
        (1e-3, 1e-4, "mismatch"),
        (0.3, 0.1, "mismatch"),
    ],
)
def test_the_table(error, rounding, wanted):
    assert outcome(moved(Y, error), Y, noise(Y, rounding)) == wanted


def test_a_small_error_asks_for_no_noise():
    assert outcome(moved(Y, 2e-6), Y, (pytest.fail("it was measured") for _ in "x")) == "agree"


@pytest.mark.parametrize(("error", "wanted"), [(5e-5, "agree"), (1e-3, "mismatch")])
def test_without_noise_the_tolerance_decides(error, wanted):
    assert outcome(moved(Y, error), Y, []) == wanted


def test_one_noisy_row_excuses_no_other():
    sizes = np.array([[1.0]] + [[1e-6]] * 7)
    assert outcome(Y * np.float32(1.01), Y, noise(Y, sizes)) == "mismatch"


def test_noisy_coordinates_excuse_no_erased_scores():
    sizes = np.array([[300.0]] * 4 + [[0.1]] * 4)
    reference = np.float32(np.abs(Y) * sizes)
    erased = np.where(sizes < 1, 0, moved(reference, sizes * 1e-3))
    assert outcome(erased, reference, noise(reference, sizes * 3e-3)) == "mismatch"


def test_noise_excuses_no_nan():
    assert outcome(np.where(Y > 3, np.nan, Y), Y, noise(Y, 0.1)) == "mismatch"


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38])
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize(("error", "wanted"), [(1e-6, "agree"), (1e-2, "mismatch")])
def test_masks_hide_no_error(mask, is_added, error, wanted):
    output, reference = (np.where(MASKED < -100, np.float32(mask) + is_added * y, y) for y in (moved(Y, error), Y))
    assert outcome(output, reference, noise(reference, 1e-6)) == wanted


@pytest.mark.parametrize("size", [1e9, 1e35])
def test_large_values_are_compared_too(size):
    output, reference = (np.where(MASKED < -100, np.float32(value), Y) for value in (size, 2 * size))
    assert outcome(output, reference, []) == "mismatch"


@pytest.mark.parametrize("offset", [1e5, np.array([[1e5], [3e4]] * 4)], ids=["one", "by channel"])
@pytest.mark.parametrize(
    ("signal", "wanted"), [(moved(Y, 1e-6), "agree"), (-Y, "mismatch")], ids=["rounded", "negated"]
)
def test_offsets_hide_no_error(offset, signal, wanted):
    assert outcome(np.float32(signal + offset), np.float32(Y + offset), []) == wanted


@pytest.mark.parametrize(
    ("output", "wanted"),
    [(stepped(3), "explained"), (stepped(3000), "mismatch"), (stepped(1, by=90), "mismatch")],
    ids=["few", "many", "one far"],
)
def test_pixels_may_round_the_other_way(output, wanted):
    assert outcome(output, PIXELS, measured([stepped(20, seed=seed) for seed in range(1, 7)])) == wanted


def test_integers_without_noise_are_exact():
    assert outcome(stepped(1), PIXELS, measured([PIXELS] * 6)) == "mismatch"


def test_a_given_tolerance_only_doubts_what_masks_hide():
    ruling = by_tolerance(Arrays(np.where(MASKED < -100, MASKED, -Y), MASKED), 1e-3)
    assert ruling.comparison.difference is None
    assert ruling.remark.severity == "warning"
    assert "without the values above" in ruling.remark.facts["difference"]


def test_what_masks_hide_is_undecided_where_the_noise_is_unknown():
    assert outcome(np.where(MASKED < -100, MASKED, moved(Y, 1e-3)), MASKED, []) == "undecided"


def test_large_values_beside_small_ones_need_their_own_noise():
    sizes = np.array([[300.0]] * 4 + [[0.5]] * 4)
    reference = np.float32((1 + np.tanh(Y) / 2) * sizes)
    scaled = np.float32(reference * np.where(sizes > 1, 1.06, 1))
    assert outcome(scaled, reference, noise(reference, sizes * 1e-3), 5e-2) == "mismatch"


def test_a_fingerprint_shows_a_lost_mask_that_its_sample_misses():
    reference = np.where(np.arange(1000) >= 900, np.float32(-1e4), np.tile(Y, (12, 2)))
    output = np.where(np.arange(96)[:, None] + np.arange(1000) * 96 == 950 * 96, 0, reference)
    new, old = (take_fingerprint(array, unordered=False) for array in (output, reference))
    [(found, _)] = noise(reference, 1e-6)
    assert by_noise(outputs_in(new, old, "float32"), 1e-4, [(found, scales_in(old, "float32"))]).comparison.difference


def test_rounding_to_float16_beside_an_offset_needs_no_noise():
    reference = 20 + Y / 3
    assert outcome(np.float32(np.float16(reference)), reference, [], 1e-2) == "agree"


def test_noise_near_the_largest_double_does_not_overflow():
    assert measured([np.array([1e308 * sign, 1]) for sign in (1, -1, 1)])[0][0].changed == 0.5
