"""The rule for one layer, and the pairing of tensors."""

import numpy as np
import pytest

from lockstep._check.layers.pairing import is_mended, paired_by_values, suspect_pairs
from lockstep._check.layers.rule import LIMITS, RIGHT, LayerError, NoiseSum, layer_error
from lockstep._onnx.layered.model import Layer

RANDOM = np.random.default_rng(0)
CLEAN = RANDOM.standard_normal((8, 500)).astype(np.float32)


def fails(found, clean=CLEAN, noise=None, precision="float32", codes=""):
    return layer_error(found, clean, noise, LIMITS[precision], codes).fails


def with_value(array, value):
    changed = array.copy()
    changed[3, 7] = value
    return changed


@pytest.mark.parametrize(
    ("precision", "dtype", "ulp"), [("float32", np.float32, 2**-23), ("float16", np.float16, 2**-10)]
)
def test_a_few_ulps_pass_and_forty_do_not(precision, dtype, ulp):
    assert not fails((CLEAN * (1 + ulp / 2)).astype(dtype), precision=precision)
    assert fails((CLEAN * (1 + 40 * ulp)).astype(dtype), precision=precision)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_one_wrong_element_fails_and_is_placed(value):
    error = layer_error(with_value(CLEAN, value), CLEAN, None, LIMITS["float32"])
    assert error.fails
    assert error.worst.startswith("at [3, 7]: ")


def test_noise_excuses_only_the_elements_that_it_moves():
    noise = with_value(np.full_like(CLEAN, 1e-7), 1.0)
    assert not fails(with_value(CLEAN, 0), noise=noise)
    assert fails(np.roll(with_value(np.roll(CLEAN, 1, 1), 0), -1, 1), noise=noise)


def test_masks_hide_no_error_beside_them():
    masked = np.where(np.arange(500) < 400, np.float32(-1e9), CLEAN)
    assert fails(np.where(masked < -1e8, masked, masked * 1.001), masked)


def test_what_the_layer_itself_cannot_give_is_left_out():
    assert not fails(with_value(CLEAN, 0), with_value(CLEAN, np.nan))
    half = CLEAN.astype(np.float16)
    assert not fails(with_value(half, np.inf), with_value(CLEAN, 7e4), precision="float16")
    assert fails(with_value(half, -np.inf), with_value(CLEAN, 7e4), precision="float16")


@pytest.mark.parametrize(
    ("shift", "codes", "is_wrong"),
    [(0, "of floats", False), (0.02, "of floats", True), (0.2, "of integers", False), (0.5, "of integers", True)],
)
def test_codes_are_judged_against_the_unrounded_value(shift, codes, is_wrong):
    unrounded = 100 * CLEAN
    assert fails(np.clip(np.rint(unrounded - shift), -128, 127).astype(np.int8), unrounded, codes=codes) == is_wrong


def test_a_label_may_differ_only_where_noise_changes_it():
    labels = np.zeros((8, 500), np.int64)
    noise = NoiseSum(labels)
    noise.add(with_value(labels, 2))
    assert not fails(with_value(labels, 9), labels, noise.rms)
    assert fails(np.roll(with_value(labels, 1), 1), labels, noise.rms)


def test_tensors_are_paired_by_their_values_whatever_their_names_and_shapes():
    first, second = CLEAN, CLEAN[::-1].copy()
    ours = {"p": second.ravel() * 1.01, "q": first.astype(np.float16), "r": -first}
    assert paired_by_values(ours, {"a": first, "b": second, "c": first**2}) == {"a": "q", "b": "p"}


def test_only_a_failure_that_is_read_by_another_may_be_a_wrong_pair():
    layers = {name: Layer(name, (), (source,)) for source, name in zip("xabc", "abcd", strict=True)}
    wrong = LayerError(0.5, 99)
    assert suspect_pairs(layers, {"a": wrong, "b": RIGHT, "c": wrong, "d": wrong}, ()) == {"c"}
    assert is_mended(wrong, LayerError(0.01, 0.5))
    assert not is_mended(wrong, LayerError(0.4, 0.5))
