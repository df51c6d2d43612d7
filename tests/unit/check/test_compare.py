import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lockstep._check import blocks
from lockstep._check import compare as comparing
from lockstep._check.compare import compare, rms
from lockstep._check.fingerprint import take_fingerprint
from unit.strategies import TENSORS

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.standard_normal((1, 64, 128, 128)).astype(np.float32)


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


def rounded(array, seed=1):
    """As another float32 engine would give it."""
    return (array * (1 + 1e-6 * np.random.default_rng(seed).standard_normal(array.shape))).astype(array.dtype)


def detector(score=0.5):
    boxes = np.random.default_rng(2).uniform(0, 640, (1, 4, 8400))
    scores = np.random.default_rng(3).uniform(0, 0.001, (1, 80, 8400))
    scores[0, np.arange(30), np.arange(30) * 7] = score
    return np.concatenate([boxes, scores], 1).astype(np.float32)


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (np.roll(IMAGE, 1), "rel_rms"),
        (IMAGE.transpose(0, 1, 3, 2), "rel_rms"),
        (-IMAGE, "rel_rms 2 "),
        (changed(IMAGE, (0, 5, 6, 7), IMAGE[0, 5, 6, 7] + 0.05), "far off for their channel, worst at [0, 5, 6, 7]"),
        (changed(IMAGE, (0, 1, 2, 3), np.nan), "[0, 1, 2, 3]: nan"),
        (changed(IMAGE, (0, 1, 2, 3), np.inf), "[0, 1, 2, 3]: inf"),
        (changed(IMAGE, (0, 1, 2, 3), -3e38), "huge"),
        (IMAGE[0], "shape is 64x128x128, not 1x64x128x128"),
        (IMAGE.astype(np.float64), "dtype is float64, not float32"),
    ],
    ids=["rolled", "transposed", "negated", "one element", "nan", "inf", "huge", "shape", "dtype"],
)
def test_faults_are_caught(output, reason):
    assert reason in compare(output, IMAGE, 1e-4).difference


@pytest.mark.parametrize("score", [0.5, 0.005])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_erased_scores_beside_coordinates_are_caught_though_rel_rms_passes(score, axes):
    reference = detector(score).transpose(axes)
    found = compare(np.where(reference == np.float32(score), 0, rounded(reference)), reference, 1e-4)
    assert found.rel_rms < 1e-4
    assert found.difference.startswith("30 of")


def test_erasing_every_small_value_is_caught():
    reference = np.float32(np.random.default_rng(0).uniform(0.5, 1, (84, 500)) * ([[300]] * 4 + [[0.003]] * 80))
    found = compare(np.where(reference < 1, 0, reference), reference, 1e-4)
    assert found.rel_rms < 1e-4
    assert found.difference.startswith("40000 of")


@pytest.mark.parametrize("reference", [IMAGE, detector(), np.float32(3).reshape(()), IMAGE * np.float32(1e-30)])
def test_rounding_agrees(reference):
    assert compare(np.asarray(rounded(reference)), reference, 1e-4).difference is None


def test_noise_in_a_dead_channel_agrees():
    reference = changed(np.maximum(IMAGE, 0), (0, 3), 0)
    noisy = np.maximum(reference + 2e-6 * RANDOM.standard_normal(IMAGE.shape), 0).astype(np.float32)
    assert compare(noisy, reference, 1e-4).difference is None


def test_figures():
    found = compare(np.array([3.0, 5.0]), np.array([3.0, 4.0]), 1.0)
    assert found.rel_rms == pytest.approx(0.2)
    assert found.max_abs == 1.0
    assert found.cosine == pytest.approx(29 / (5 * 34**0.5))
    assert rms(np.array([3, np.nan, 4, -1e38])) == pytest.approx(12.5**0.5)


def test_matching_masks_do_not_hide_an_error():
    reference = np.array([1, 2, -3e38, np.inf, np.nan], np.float32)
    assert compare(reference.copy(), reference, 1e-4).difference is None
    assert compare(changed(reference, 0, 1.5), reference, 1e-4).difference
    assert compare(changed(reference, 3, -np.inf), reference, 1e-4).difference


def test_tiny_doubles_do_not_vanish():
    assert compare(np.array([2e-200]), np.array([1e-200]), 1e-4).rel_rms == pytest.approx(1)


def test_integers_are_exact_beyond_what_a_double_holds():
    assert compare(np.array([2**60 + 1]), np.array([2**60]), 0.5).difference
    assert compare(np.array([True, False]), np.array([True, True]), 0.9).difference


def test_an_all_zero_reference_takes_the_absolute_error():
    zeros = np.zeros(100, np.float32)
    assert compare(zeros + np.float32(1e-6), zeros, 1e-4).difference is None
    assert compare(changed(zeros, 4, 5e-4), zeros, 1e-4).difference


@st.composite
def outputs(draw):
    """Finite floats whose channels have very different sizes."""
    shape, random = draw(arrays.array_shapes(max_dims=4, max_side=9)), np.random.default_rng(draw(st.integers(0, 9999)))
    scales = 10.0 ** random.integers(-3, 4, shape[-1]) * 10.0 ** draw(st.integers(-15, 15))
    return (random.standard_normal(shape) * scales).astype(np.float32), random


@given(TENSORS)
def test_every_tensor_agrees_with_itself(array):
    assert compare(array, array.copy(), 0).difference is None


@given(outputs())
def test_rounding_agrees_and_rel_rms_is_its_formula(drawn):
    reference, random = drawn
    output = (reference * (1 + 2e-6 * random.uniform(-1, 1, reference.shape))).astype(np.float32)
    found, wide = compare(output, reference, 1e-4), reference.astype(np.float64)
    assert found.difference is None
    assert found.rel_rms == pytest.approx(np.linalg.norm(output - wide) / np.linalg.norm(wide), rel=1e-9)


@given(outputs(), st.sampled_from([np.nan, np.inf, -np.inf, 3e38, None]))
def test_one_special_value_or_one_negated_peak_is_found_and_placed(drawn, value):
    reference, output = drawn[0], drawn[0].copy()
    place = np.unravel_index(np.abs(reference).argmax(), reference.shape)
    output[place] = -output[place] if value is None else value
    assert f"at {[*map(int, place)]}" in compare(output, reference, 1e-4).difference


@given(outputs(), st.integers(1, 40), st.sampled_from([0, 1e-6, 0.03, 1, np.nan]))
def test_the_size_of_the_blocks_changes_nothing(drawn, elements, fault):
    reference, random = drawn
    output = reference.copy()
    output.flat[random.integers(0, output.size, 2)] *= 1 + fault

    def results():
        found, kept = compare(output, reference, 1e-4), take_fingerprint(np.tile(output, 30), unordered=False)
        numbers = [found.rel_rms, found.max_abs, found.cosine or 0, rms(output) or 0, kept.rms]
        return (found.difference, kept.special_sha256, kept.sample), numbers

    assume(output.size < 60)
    whole = results()
    with pytest.MonkeyPatch.context() as patch:
        for module in (blocks, comparing):
            patch.setattr(module, "ELEMENTS", elements)
        exact, numbers = results()
    assert exact == whole[0]
    assert numbers == pytest.approx(whole[1], rel=1e-9, abs=0)
