"""Encodes and hashes tensors. On the wire an array is a dtype name, a shape and its raw bytes."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from lockstep_proto._spill import LARGE_BYTES, forget, spill

Array = npt.NDArray[Any]
Tensors = Mapping[str, Array]

DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"] + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# This is NumPy's name for an array of strings. On the wire they are a flat JSON list, in ASCII.
TEXT = "object"


def _wire_dtype(name: str) -> "np.dtype[Any]":
    if name not in DTYPES:
        raise ValueError(f"tensors of type {name} cannot be sent; these can: {', '.join(sorted(DTYPES))}")
    return np.dtype(name).newbyteorder("<")


def encode(array: Array) -> memoryview:
    """Returns the array's bytes, copied only if it is not already row-major and little-endian."""
    if array.dtype.name == TEXT:
        return memoryview(json.dumps(array.ravel().tolist()).encode())
    flat = np.ascontiguousarray(array, dtype=_wire_dtype(array.dtype.name)).reshape(-1)
    return flat.view(np.uint8).data


def decode(data: bytes | bytearray | memoryview, dtype: str, shape: Sequence[int]) -> Array:
    """Returns an array that shares memory with `data`."""
    if dtype == TEXT:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(texts := json.loads(bytes(data)), list) and all(isinstance(text, str) for text in texts):
                return np.array(texts, TEXT).reshape(shape)
        raise ValueError(f"a tensor of dtype {TEXT} and shape {list(shape)} must be a flat JSON list of its strings")
    wire = _wire_dtype(dtype)
    if min(shape, default=0) < 0 or len(data) != math.prod(shape) * wire.itemsize:
        raise ValueError(f"{len(data)} bytes are no {dtype} tensor of shape {list(shape)}")
    return np.frombuffer(data, dtype=wire).reshape(shape).view(np.dtype(dtype))


def pieces(array: Array, size: int) -> Iterator[memoryview]:
    """Yields the array's bytes, `size` at a time."""
    data = encode(array)
    for start in range(0, len(data), size):
        yield data[start : start + size]
        forget(array)


def spilled(array: Array) -> Array:
    """Returns the same values, backed by a temporary file if the array is large."""
    is_small = array.nbytes < LARGE_BYTES or array.dtype.name == TEXT
    return array if is_small else decode(spill([encode(array)]), array.dtype.name, array.shape)


def array_sha256(array: Array) -> str:
    digest = hashlib.sha256()
    for piece in pieces(array, 16 << 20):
        digest.update(piece)
    return digest.hexdigest()


def hash_of_set(tensors: Iterable[tuple[str, str, Sequence[int], str]]) -> str:
    """Hashes a set of tensors, in any order. Each is given by its name, its dtype, its shape and its own hash."""
    rows = sorted([name, dtype, list(shape), sha256] for name, dtype, shape, sha256 in tensors)
    return hashlib.sha256(json.dumps(rows, separators=(",", ":")).encode()).hexdigest()


def set_sha256(arrays: Mapping[str, Array]) -> str:
    """Returns one hash of the names, dtypes, shapes and values of a set of tensors, whatever their order."""
    return hash_of_set((name, x.dtype.name, x.shape, array_sha256(x)) for name, x in arrays.items())
