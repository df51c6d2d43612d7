"""Writes Resize as weighted sums of gathered rows, one axis at a time."""

import math
from collections.abc import Callable

import numpy as np

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value, array_of, shape_of
from lockstep_proto._tensors import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# A filter reaches this many elements to each side.
_REACHES = {"linear": 1, "cubic": 2}


def _positions(coordinates: str, size: int, new_size: int, scale: np.float32) -> Array:
    """Returns where each output element lies in the input. As in ONNX Runtime, this is computed in float32."""
    places: Array = np.arange(new_size, dtype=np.float32)
    if coordinates == "asymmetric":
        return np.asarray(places / scale)
    if coordinates == "align_corners":
        return np.asarray(places * (size - 1) / max(new_size - 1, 1))
    if coordinates == "pytorch_half_pixel" and new_size == 1:
        return places
    if coordinates not in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
        raise NotRewritable
    shift = size / 2 * (1 - new_size / (scale * size)) if coordinates == "half_pixel_symmetric" else 0
    return np.asarray((places + 0.5) / scale - 0.5 + shift)


def _cubic(distances: Array, a: float) -> Array:
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (((distances - 5) * distances + 8) * distances - 4)
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def _taps(add: Builder, positions: Array, size: int, scale: float) -> tuple[Array, Array]:
    """Returns the elements that each position blends, and their weights, with one row for each tap."""
    mode = add.attribute("mode")
    # Against aliasing, the filter is stretched to cover all that shrinks into one element.
    stretch = 1 / min(scale, 1) if add.attribute("antialias", 0) else 1
    reach = math.ceil(_REACHES[mode] * stretch)
    taps = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(taps - positions.astype(np.float64)) / stretch
    weights = _cubic(distances, add.attribute("cubic_coeff_a", -0.75)) if mode == "cubic" else (1 - distances).clip(0)
    if add.attribute("exclude_outside", 0):
        weights *= (taps >= 0) & (taps < size)
    is_used = weights.any(axis=1)
    return taps.clip(0, size - 1)[is_used], (weights / weights.sum(axis=0))[is_used]


def resize(add: Builder) -> list[Value]:
    x = add.input(0)
    shape = shape_of(x)
    dtype = add.node.inputs[0].dtype.numpy()
    wanted = array_of(add.input(3) or add.input(2))
    wanted = wanted if wanted.size else array_of(add.input(2))
    is_nearest = add.attribute("mode", "nearest") == "nearest"
    if add.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" or not (is_nearest or dtype.kind == "f"):
        raise NotRewritable
    for axis, amount in zip(add.attribute("axes", range(len(shape))), wanted, strict=True):
        axis %= len(shape)
        size = shape[axis]
        is_scale = wanted.dtype.kind == "f"
        scale = np.float32(amount) if is_scale else np.float32(amount) / np.float32(size)
        # In float64, 10 times the float32 that is nearest to 0.7 would round down to 6.
        new_size = int(np.float32(size) * scale) if is_scale else int(amount)
        positions = _positions(add.attribute("coordinate_transformation_mode", "half_pixel"), size, new_size, scale)
        if scale == 1:
            continue
        if is_nearest:
            nearest = _ROUNDINGS[add.attribute("nearest_mode", "round_prefer_floor")](positions)
            x = add("Gather", x, add.constant(nearest.clip(0, size - 1)), axis=axis)
            continue
        parts = []
        for taps, weights in zip(*_taps(add, positions, size, float(scale)), strict=True):
            factors = add.constant(weights.reshape(-1, *[1] * (len(shape) - axis - 1)), dtype)
            parts.append(add("Mul", add("Gather", x, add.constant(taps), axis=axis), factors))
        x = add.sum(parts)
    return [x]
