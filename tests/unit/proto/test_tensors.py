import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lockstep_proto._tensors import DTYPES, array_sha256, decode, encode, set_sha256
from unit.strategies import TENSORS


@given(TENSORS)
def test_a_tensor_comes_back_bit_for_bit_whatever_its_layout(array):
    for stored in (array, np.asarray(array, order="F"), array.astype(array.dtype.newbyteorder(">"))):
        found = decode(bytes(encode(stored)), array.dtype.name, array.shape)
        assert found.dtype == array.dtype
        assert found.shape == array.shape
        assert found.tobytes() == array.tobytes()
        assert array_sha256(stored) == array_sha256(array)


@given(TENSORS, st.integers(-8, 8).filter(bool))
def test_bytes_of_another_length_are_refused(array, change):
    assume(array.nbytes + change >= 0)
    with pytest.raises(ValueError, match="bytes are no"):
        decode(bytes(array.nbytes + change), array.dtype.name, array.shape)


@pytest.mark.parametrize("dtype", sorted(DTYPES))
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_round_trip(dtype, shape):
    array = np.asarray(np.random.default_rng(0).uniform(0, 100, shape)).astype(dtype)
    np.testing.assert_array_equal(decode(bytes(encode(array)), dtype, shape), array, strict=True)


def test_the_wire_is_row_major_and_little_endian():
    assert bytes(encode(np.array([[1, 2], [3, 4]], ">u2").T)) == b"\1\0\3\0\2\0\4\0"


@pytest.mark.parametrize(("dtype", "shape"), [("float32", [3]), ("object", [1]), ("float32", [-1, -2])])
def test_what_does_not_fit_is_refused(dtype, shape):
    with pytest.raises(ValueError, match=dtype):
        decode(bytes(8), dtype, shape)


def test_a_set_hash_covers_names_dtypes_shapes_and_values():
    x = np.zeros(4, np.float32)
    sets = [{"a": x}, {"b": x}, {"a": x.view(np.int32)}, {"a": x.reshape(2, 2)}, {"a": x + 1}]
    assert len(set(map(set_sha256, sets))) == len(sets)
    assert set_sha256({"a": x, "b": x + 1}) == set_sha256({"b": x + 1, "a": x})
