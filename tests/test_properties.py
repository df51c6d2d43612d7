"""What must hold for any input. Hypothesis draws the same examples on every run."""

import contextlib

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lockstep._base.errors import UsageError
from lockstep._check import blocks
from lockstep._check import compare as comparing
from lockstep._check.compare import compare, rms
from lockstep._check.fingerprint import take_fingerprint
from lockstep._config.distributions import parse_distributions
from lockstep._engines.backends import parse_backend, parse_backends
from lockstep._workload.data.generate import draw
from lockstep_proto._tensors import DTYPES, array_sha256, decode, encode

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
TENSORS = arrays.arrays(st.sampled_from(sorted(DTYPES)), SHAPES)


@st.composite
def outputs(draw):
    """Finite floats whose channels have very different sizes."""
    shape, random = draw(arrays.array_shapes(max_dims=4, max_side=9)), np.random.default_rng(draw(st.integers(0, 9999)))
    scales = 10.0 ** random.integers(-3, 4, shape[-1]) * 10.0 ** draw(st.integers(-15, 15))
    return (random.standard_normal(shape) * scales).astype(np.float32), random


@given(TENSORS)
def test_a_tensor_comes_back_bit_for_bit_whatever_its_layout(array):
    for stored in (array, np.asarray(array, order="F"), array.astype(array.dtype.newbyteorder(">"))):
        found = decode(bytes(encode(stored)), array.dtype.name, array.shape)
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert array_sha256(stored) == array_sha256(array)


@given(TENSORS, st.integers(-8, 8).filter(bool))
def test_bytes_of_another_length_are_refused(array, change):
    assume(array.nbytes + change >= 0)
    with pytest.raises(ValueError, match="bytes are no"):
        decode(bytes(array.nbytes + change), array.dtype.name, array.shape)


def made_of(*words):
    return st.lists(st.sampled_from(words) | st.characters(), max_size=9).map("".join)


@given(made_of("tvm", "onnxruntime", "grpc://", "stock", "mcpu", "wheel=", "model=", "~", "0.1", "80", *"=:,@'[]"))
def test_any_backend_text_is_read_or_refused(text):
    with contextlib.suppress(UsageError):
        assert parse_backend(text).text in text


@given(
    st.text(min_size=1).filter(lambda label: not {*label} & {*"=:\0"}),
    st.text(min_size=1).filter(lambda value: not {*value} & {*"'\0"}),
    st.booleans(),
)
def test_a_label_and_a_quoted_value_come_back_as_they_were(label, value, is_stock):
    first, second = parse_backends([f"{label}=tvm:mcpu='{value}',stock={is_stock}"] * 2)
    assert (first.label, first.options) == (label, {"mcpu": value, "stock": str(is_stock).lower()})
    assert second.label == f"{label}#2"


@given(made_of("x:", "normal(", "choice(", "__import__(", "'os'", "size=", "{}", "1e999", "-1", "**", *"()[],;.*0"))
def test_any_rng_text_is_drawn_from_or_refused(text):
    with contextlib.suppress(UsageError):
        for found in parse_distributions([text]).values():
            assert draw(found, np.random.RandomState(0), (2, 3)).shape == (2, 3)


@given(st.from_regex(r"[\w/:.]+", fullmatch=True), st.floats(-1e9, 1e9), st.floats(0, 1e9), st.integers(0, 99))
def test_rng_draws_what_numpy_would(name, mean, deviation, seed):
    found = parse_distributions([f"{name}:normal({mean!r}, scale={deviation!r}, size={{}})"])[name]
    expected = np.random.RandomState(seed).normal(mean, abs(deviation), 5)
    assert np.array_equal(draw(found, np.random.RandomState(seed), [5]), expected)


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
    assert (exact, numbers) == (whole[0], pytest.approx(whole[1], rel=1e-9, abs=0))
