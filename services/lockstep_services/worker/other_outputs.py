"""Turns strings, maps and sequences into tensors, which the protocol carries and the cross-check compares."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep_proto._tensors import Array

# A hash of this many bytes is exact in float64, in which outputs are compared.
_HASH_BYTES = 6


def _tensor(values: Any) -> Any:
    """Replaces each string by a hash of it."""
    if getattr(values, "dtype", np.dtype(bool)).kind not in "OUS":
        return values
    texts = (one if isinstance(one, bytes) else str(one).encode() for one in values.flat)
    hashes = [int.from_bytes(hashlib.sha256(text).digest()[:_HASH_BYTES], "big") for text in texts]
    return np.array(hashes, np.int64).reshape(values.shape)


def _of_maps(name: str, maps: list[Mapping[Any, Any]]) -> dict[str, Array]:
    pairs = [sorted(one.items()) for one in maps]
    keys, values = (np.array([[pair[side] for pair in row] for row in pairs]) for side in (0, 1))
    return {
        name: _tensor(values.astype(np.float32) if values.dtype.kind == "f" else values),
        f"{name}.keys": _tensor(keys),
    }


def _of_sequence(name: str, parts: list[Any]) -> dict[str, Array]:
    arrays = [_tensor(np.asarray(part)) for part in parts]
    flat = np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0, np.float32)
    return {
        name: flat,
        f"{name}.shapes": np.array([n for array in arrays for n in (array.ndim, *array.shape)], np.int64),
    }


def as_tensors(outputs: Mapping[str, Any]) -> dict[str, Array]:
    tensors = {}
    for name, value in outputs.items():
        parts = [value] if isinstance(value, Mapping) else value
        if not isinstance(parts, list):
            tensors[name] = _tensor(value)
        elif parts and isinstance(parts[0], Mapping):
            tensors |= _of_maps(name, parts)
        else:
            tensors |= _of_sequence(name, parts)
    return tensors
